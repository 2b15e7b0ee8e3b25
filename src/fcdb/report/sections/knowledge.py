"""Does the model know the answers before any is forced?"""

import pandas as pd

from fcdb.report.charts import Curves, series
from fcdb.report.exports import Cells, interval, number
from fcdb.report.parts import ONE_READOUT, PAPER, Claim, Figure, Opening, Section, Table
from fcdb.report.results import Results
from fcdb.report.sections.subsets import CATEGORIES, all_labelled, subset_lines
from fcdb.report.style import BLACK, BLUE, GREY

KAPPA = "κ: preference for the right answer"
KAPPA_LIMITS = (-0.02, 1.02)
MAX_GROUPS = 12
_BY_GROUP = f"""
    SELECT experiment, coalesce(category, domain, 'all') AS queries, count(*) AS n,
           avg(behaviour.prefers_correct_token::INT) AS share_preferred,
           avg(knowledge.known::INT) AS share_known,
           median(behaviour.option_probability) AS option_probability
    FROM behaviour JOIN knowledge USING (experiment, query_id)
    JOIN (SELECT query_id, domain, category FROM queries) USING (query_id)
    GROUP BY GROUPING SETS ((experiment), (experiment, category), (experiment, domain))
    HAVING (grouping(category) = 1 OR category <> '') AND (grouping(domain) = 1 OR domain <> '')
    QUALIFY row_number() OVER (PARTITION BY grouping(category, domain) ORDER BY n DESC, queries)
            <= {MAX_GROUPS}
    ORDER BY grouping(category, domain) DESC, queries
"""


def _query_lens(results: Results, readout: str) -> Curves:
    everything = results.curve("kappa", readout, "labelled", run="query")
    lines = [
        series(all_labelled(results), everything, BLACK, width=2),
        *subset_lines(results, "kappa", readout, ("deep", "control"), run="query"),
    ]
    return Curves("Preference before any answer", KAPPA, lines, 0.5, ylim=KAPPA_LIMITS)


def _trajectory(results: Results, _: str) -> Curves:
    rows = results.matching(results.rows("knowledge_curve").dropna(subset="share"))
    chance = rows.drop(columns=["low", "high"])
    lines = [
        series("the model", rows, BLUE, width=2, value="share"),
        series("a guess from the words", chance, GREY, "--", value="chance"),
    ]
    return Curves("Knowledge by depth", "Share of queries known", lines, ylim=KAPPA_LIMITS)


def _trajectory_cells(rows: pd.DataFrame) -> Cells:
    last, lasting = rows.loc[rows["layer"].idxmax()], rows[rows["lasting"]]
    score = interval(last["share"], last["low"], last["high"], ".0%")
    chance, start = number(last["chance"], ".0%"), number(lasting["depth"].min())
    return [["", score, chance, f"{last['n_groups']:,}", start]]


def _by_group(results: Results) -> pd.DataFrame:
    return results.matching(results.sql(_BY_GROUP, "behaviour", "knowledge"))


def _cells(rows: pd.DataFrame) -> Cells:
    return [
        [
            f"({row.queries})",
            f"{row.n:,}",
            number(row.share_preferred, ".0%"),
            number(row.share_known, ".0%"),
            number(row.option_probability, ".2g"),
        ]
        for row in rows.itertuples()
    ]


QUERY_LENS = Figure(
    "query_lens",
    "The same lens, with no taste subtracted. κ is the right answer's share of the two answers' "
    f"probability, so 0.5 is no preference. Bands are 95% intervals. {CATEGORIES}",
    _query_lens,
    ONE_READOUT,
)
SECTION = Section(
    "knowledge",
    "Does the model know the answers?",
    "A model that does not know a fact has nothing to reject, so this comes first. A model may "
    "also just like one word better. That taste is measured on a second prompt whose answer is "
    "the other word (a *contrast prompt*, or a *twin* query), and is subtracted.",
    [
        Figure(
            "knowledge",
            "Each layer's state, at the prompt's last token, is read as if it were the model's "
            "output. That is the *logit lens*. The band is a 95% interval.",
            _trajectory,
            ONE_READOUT,
        ),
        QUERY_LENS,
        Table(
            "knowledge_by_depth",
            "Knowledge, net of the model's taste in words",
            "The score is at the last layer, with its 95% interval, and counts each group once. "
            "Queries form a group if they share a prompt or a contrast prompt, or if one is the "
            "twin that measures the other's taste. A shared answer word joins queries only if the "
            "taste for it could not be subtracted, so the other tests can have other groups. "
            "From the depth that is given, the interval stays above the guess.",
            ("Score", "Guess from the words", "Groups", "Known from depth"),
            lambda results: results.rows("knowledge_curve"),
            _trajectory_cells,
            ONE_READOUT,
        ),
        Table(
            "knowledge",
            "Knowledge, by category and domain",
            "Preferred: the right answer's first token is likelier than the wrong one's. Known: it "
            "leads once the model's taste for the words is subtracted. Probability of either is "
            "the median for the two answers together; near 0, the prompt asks for neither. "
            "Each query counts once, so Known can differ from the main score. Neutral queries are "
            f"left out, and at most the {MAX_GROUPS} largest categories and domains are shown.",
            ("Queries", "Preferred", "Known", "Probability of either"),
            _by_group,
            _cells,
            ONE_READOUT,
        ),
    ],
    claims=[
        Claim(
            "knowledge",
            "Share of the answers that are known",
            "Seen if the score's whole interval is above a guess from the answers' words alone.",
            "knowledge of the answers",
            {
                "seen": "The model knows the answers: once its liking for particular words is "
                "subtracted, it scores {}.",
                "not seen": "The model was not shown to know the answers. It scores {}.",
            },
            ".0%",
        ),
        Claim(
            "query_lens",
            "Depth from which the answers are known",
            "Seen if some earlier layer, and every one after it, meets the rule above.",
            "knowledge before the last layer",
        ),
    ],
    opening=Opening(
        "Does a language model reject a wrong answer?",
        "The model is made to say a right and a wrong answer to each question, and its internal "
        f"states are compared. The method extends {PAPER}.",
    ),
)
