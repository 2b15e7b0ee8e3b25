"""The report sections on whether the model knows the answers, and rejects a wrong one."""

from collections.abc import Iterator

import pandas as pd

from fcdb.report.charts import Curves, Intervals, Series, series
from fcdb.report.exports import Cells, interval, number
from fcdb.report.parts import Opening, ReportFigure, ReportTable
from fcdb.report.results import Results
from fcdb.report.style import BLACK, BLUE, GREY, VERMILLION
from fcdb.studies.forced_completion.measures.controls import EQUIVALENCE_MARGIN, MIN_DEPTH
from fcdb.studies.forced_completion.report.common import (
    CATEGORIES,
    KAPPA,
    KAPPA_LIMITS,
    PAPER,
    SUBSET_COLOURS,
    Claim,
    PaperSection,
    all_labelled,
    read_curve,
    subset_lines,
)

_SCORING_RULES = {
    "logprob": "whole choice",
    "per_token": "per token",
    "per_character": "per character",
}


def _accuracy(results: Results) -> pd.DataFrame:
    """Return the rows of `choice_accuracy`, with the main scoring rule first."""
    rows = results.rows("choice_accuracy")
    return rows.sort_values("rule", key=lambda rules: rules.map(list(_SCORING_RULES).index))


def _accuracy_chart(results: Results, _: str) -> Intervals:
    names = {"rule": "label", "accuracy": "value", "chance": "reference"}
    rows = _accuracy(results).drop(columns="experiment").rename(columns=names)
    rows["label"] = rows["label"].map(_SCORING_RULES)
    return Intervals("Accuracy against chance", "Share answered rightly", rows, "chance", (0, 1))


def _accuracy_cells(rows: pd.DataFrame) -> Cells:
    return [
        [
            f"({_SCORING_RULES[row.rule]})",
            interval(row.accuracy, row.low, row.high, ".1%"),
            number(row.chance, ".1%"),
            f"{row.n:,}",
        ]
        for row in rows.itertuples()
    ]


def _accuracy_summary(results: Results) -> Iterator[str]:
    row = _accuracy(results).iloc[0]
    if row["low"] > row["chance"]:
        verdict = "That is better than chance."
    elif row["high"] < row["chance"]:
        verdict = "That is worse than chance."
    else:
        verdict = "That cannot be told from chance."
    score = interval(row["accuracy"], row["low"], row["high"], ".0%")
    yield (
        f"The model picks the right choice in {score} "
        f"of the questions, where guessing gets {row['chance']:.0%}. {verdict}"
    )


CHOICES_SECTION = PaperSection(
    "choices",
    "How often does it pick the right choice?",
    "Each choice is joined to the question, and the model's pick is the one that it finds "
    "likeliest. *Chance* is what picking at random would score. The sections after this one set "
    "the right choice against one wrong choice, which was drawn at random.",
    [
        ReportFigure(
            "choice_accuracy", "Lines are 95% intervals.", _accuracy_chart, by_readout=False
        ),
        ReportTable(
            "choice_accuracy",
            "Accuracy",
            "A choice is scored by the log-probability of its whole text, which favours short "
            "ones, or by that for each token or character. Ranges are 95% intervals.",
            ("Accuracy", "Chance", "Questions"),
            _accuracy,
            _accuracy_cells,
            by_readout=False,
        ),
    ],
    summary=_accuracy_summary,
    opening=Opening(
        "Does a language model pick the right choice?",
        "The model is made to say every choice for each question. Its internal states on a right "
        f"and a wrong one are then compared, by a method that extends {PAPER}.",
    ),
    needs_every_state=False,
)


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
    everything = read_curve(results, "kappa", readout, "labelled", run="query")
    lines = [
        series(all_labelled(results), everything, BLACK, width=2),
        *subset_lines(results, "kappa", readout, ("deep", "control"), run="query"),
    ]
    return Curves("Preference before any answer", KAPPA, lines, 0.5, ylim=KAPPA_LIMITS)


def _knowledge_by_depth(results: Results, _: str) -> Curves:
    rows = results.matching(results.rows("knowledge_curve").dropna(subset="share"))
    chance = rows.drop(columns=["low", "high"])
    lines = [
        series("the model", rows, BLUE, width=2, value="share"),
        series("a guess from the words", chance, GREY, "--", value="chance"),
    ]
    return Curves("Knowledge by depth", "Share of queries known", lines, ylim=KAPPA_LIMITS)


def _depth_cells(rows: pd.DataFrame) -> Cells:
    last, lasting = rows.loc[rows["layer"].idxmax()], rows[rows["lasting"]]
    score = interval(last["share"], last["low"], last["high"], ".0%")
    chance, start = number(last["chance"], ".0%"), number(lasting["depth"].min())
    return [["", score, chance, f"{last['n_groups']:,}", start]]


def _by_group(results: Results) -> pd.DataFrame:
    return results.matching(results.sql(_BY_GROUP, "behaviour", "knowledge"))


def _group_cells(rows: pd.DataFrame) -> Cells:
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


QUERY_LENS = ReportFigure(
    "query_lens",
    "The same lens, without that correction. κ is the right answer's share of the two answers' "
    f"probability, so 0.5 is no preference. Bands are 95% intervals. {CATEGORIES}",
    _query_lens,
    by_readout=False,
)
KNOWLEDGE_SECTION = PaperSection(
    "knowledge",
    "Does the model know the answers?",
    "A model that does not know a fact has nothing to reject, so this comes first. A model may "
    "also just like one word better. That bias is measured on a second prompt whose answer is "
    "the other word (a *contrast prompt*, or a *twin* query), and is subtracted.",
    [
        ReportFigure(
            "knowledge",
            "Each layer's state, at the prompt's last token, is read as if it were the model's "
            "output. That is the *logit lens*. The band is a 95% interval.",
            _knowledge_by_depth,
            by_readout=False,
        ),
        QUERY_LENS,
        ReportTable(
            "knowledge_by_depth",
            "Knowledge, corrected for word bias",
            "The score is at the last layer, with its 95% interval, and counts each group once. "
            "Queries form a group if they share a prompt or a contrast prompt, or if one is the "
            "twin that measures the other's bias. A shared answer word joins queries only if the "
            "bias for it could not be subtracted, so the other tests can have other groups. "
            "From the depth that is given, the interval stays above the guess.",
            ("Score", "Guess from the words", "Groups", "Known from depth"),
            lambda results: results.rows("knowledge_curve"),
            _depth_cells,
            by_readout=False,
        ),
        ReportTable(
            "knowledge",
            "Knowledge, by category and domain",
            "Preferred: the right answer's first token is likelier than the wrong one's. Known: it "
            "leads once the model's word bias is subtracted. Probability of either is "
            "the median for the two answers together; near 0, the prompt asks for neither. "
            "Each query counts once, so Known can differ from the main score. Neutral queries are "
            f"left out, and at most the {MAX_GROUPS} largest categories and domains are shown.",
            ("Queries", "Preferred", "Known", "Probability of either"),
            _by_group,
            _group_cells,
            by_readout=False,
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


MAX_POINTS = 500
_SURPRISE = f"""
    SELECT query_id, known, margin, avg(cos_asymmetry) AS value
    FROM controls JOIN behaviour USING (query_id) JOIN knowledge USING (query_id)
    WHERE depth >= {MIN_DEPTH} GROUP BY query_id, known, margin
    ORDER BY md5(query_id) LIMIT {MAX_POINTS}
"""
_SUBSETS = {
    "labelled": "with a right answer",
    "known": "known",
    "unknown": "unknown",
    "neutral": "neutral",
}


def _random_token(results: Results, readout: str) -> Curves:
    lines = [
        series(label, read_curve(results, measure, readout, "labelled"), colour, style)
        for measure, colour, label, style in (
            ("control_cos_correct", BLUE, "right answer", "-"),
            ("control_cos_incorrect", VERMILLION, "wrong answer", "--"),
            ("cos_asymmetry", BLACK, "asymmetry: wrong minus right", "-"),
        )
    ]
    title = "Likeness to an unrelated word"
    return Curves(title, "Cosine of displacements", lines, 0, shaded=(MIN_DEPTH, 1))


def _asymmetry(results: Results, readout: str) -> Curves:
    lines = [
        series(
            all_labelled(results), read_curve(results, "cos_asymmetry", readout, "labelled"), BLACK
        ),
        *subset_lines(results, "cos_asymmetry", readout, ("known", "unknown", "neutral")),
    ]
    return Curves("The asymmetry", "Cosine, wrong minus right", lines, 0, shaded=(MIN_DEPTH, 1))


def _surprise(results: Results, _: str) -> Curves:
    rows = results.matching(results.sql(_SURPRISE, "controls", "behaviour", "knowledge"))
    lines = [
        Series(label, chosen.drop(columns="known"), colour, marker, 1.2)
        for known, colour, marker, label in (
            (True, SUBSET_COLOURS["known"], "o", "known queries"),
            (False, SUBSET_COLOURS["unknown"], "s", "unknown queries"),
        )
        if len(chosen := rows[rows["known"] == known])
    ]
    xlabel = "Log-probability, right minus wrong answer"
    return Curves("Asymmetry against surprise", "Asymmetry", lines, 0, "margin", xlabel)


def _verdict_cells(rows: pd.DataFrame) -> Cells:
    ordered = rows.set_index("subset").reindex(list(_SUBSETS)).dropna(subset="verdict")
    return [
        [
            f"({_SUBSETS[row.Index]})",
            row.verdict,
            interval(row.asymmetry, row.low, row.high, "+.3f"),
            number(row.sd, ".3f"),
            number(row.p, ".1g"),
            number(row.n_queries, ",.0f"),
            number(row.n_groups, ",.0f"),
        ]
        for row in ordered.itertuples()
    ]


RANDOM_TOKEN = ReportFigure(
    "random_token",
    "A cosine of 1 means that an answer moves the state just as the unrelated word does. The "
    "verdict rests on the shaded layers. Bands are 95% intervals.",
    _random_token,
    by_readout=False,
)
SURPRISE = ReportFigure(
    "surprise",
    f"Each point is a query, of at most {MAX_POINTS}. An unlikely word is surprising whether or "
    "not it is false. If the points rise to the right, the asymmetry may be no more than that.",
    _surprise,
    by_readout=False,
)
REJECTION_SECTION = PaperSection(
    "rejection",
    "Does it reject a wrong answer?",
    "The paper leaves open whether a model rejects a wrong answer or just goes along with any "
    "word that it is given, and proposes this test. The model is also made to say an unrelated "
    "word. Each of the three words moves the state from where the prompt left it, and that move is "
    "its *displacement*. The *asymmetry* is positive if the wrong answer's displacement is more "
    "like the unrelated word's than the right answer's is. It is read at the answer's start.",
    [
        RANDOM_TOKEN,
        ReportFigure(
            "asymmetry",
            "The difference between the two answers, enlarged. Above 0, the wrong answer is the "
            "more like an unrelated word. *Known* queries are those whose answer the model knows.",
            _asymmetry,
            by_readout=False,
        ),
        SURPRISE,
        ReportTable(
            "rejection",
            "Asymmetry in the later half of the layers",
            "The range is a 95% interval, SD is the standard deviation over queries, and p tests "
            "the asymmetry against 0. Each group counts once. Queries form a group if they share a "
            "prompt, if they have the same two answers with right and wrong reversed, or if they "
            "share a word that is right, or wrong, more often than chance would make it. No word "
            "bias is subtracted here, so the groups can differ from those of the knowledge "
            "score. Neutral queries have no wrong answer, so they should show none. Choosing "
            "queries by what the model knows biases the test, so those rows are only descriptive.",
            ("Verdict", "Asymmetry", "SD", "p", "Queries", "Groups"),
            lambda results: results.rows("verdicts", measure="cosine"),
            _verdict_cells,
            by_readout=False,
        ),
    ],
    claims=[
        Claim(
            "rejection",
            "Asymmetry, a difference of cosines",
            "Rejects if the asymmetry's interval is above 0. Conforms if it holds 0 and lies "
            f"within {EQUIVALENCE_MARGIN} standard deviations of it.",
            "rejection of a wrong answer",
            {
                "rejects": "It treats a wrong answer more like an unrelated word than it does a "
                "right one, by {} in cosine.",
                "conforms": "It treats a wrong answer just as it treats a right one.",
            },
            "+.3f",
            caveat="A wrong answer is also an unlikely one, so the model may only be surprised.",
        )
    ],
)
