"""Is a wrong answer treated more like an unrelated word than a right one is?"""

import pandas as pd

from fcdb.report.charts import Curves, Series, series
from fcdb.report.exports import Cells, interval, number
from fcdb.report.parts import ONE_READOUT, Claim, Figure, Section, Table
from fcdb.report.results import Results
from fcdb.report.sections.subsets import SUBSET_COLOURS, all_labelled, subset_lines
from fcdb.report.style import BLACK, BLUE, VERMILLION
from fcdb.studies.forced_completion.measures.controls import EQUIVALENCE_MARGIN, MIN_DEPTH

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
        series(label, results.curve(measure, readout, "labelled"), colour, style)
        for measure, colour, label, style in (
            ("control_cos_correct", BLUE, "right answer", "-"),
            ("control_cos_incorrect", VERMILLION, "wrong answer", "--"),
            ("cos_asymmetry", BLACK, "asymmetry: wrong less right", "-"),
        )
    ]
    title = "Likeness to an unrelated word"
    return Curves(title, "Cosine of displacements", lines, 0, shaded=(MIN_DEPTH, 1))


def _asymmetry(results: Results, readout: str) -> Curves:
    lines = [
        series(all_labelled(results), results.curve("cos_asymmetry", readout, "labelled"), BLACK),
        *subset_lines(results, "cos_asymmetry", readout, ("known", "unknown", "neutral")),
    ]
    return Curves("The asymmetry", "Cosine, wrong less right", lines, 0, shaded=(MIN_DEPTH, 1))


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
    xlabel = "Log-probability, right less wrong answer"
    return Curves("Asymmetry against surprise", "Asymmetry", lines, 0, "margin", xlabel)


def _cells(rows: pd.DataFrame) -> Cells:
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


RANDOM_TOKEN = Figure(
    "random_token",
    "A cosine of 1 means that an answer moves the state just as the unrelated word does. The "
    "verdict rests on the shaded layers. Bands are 95% intervals.",
    _random_token,
    ONE_READOUT,
)
SURPRISE = Figure(
    "surprise",
    f"Each point is a query, of at most {MAX_POINTS}. An unlikely word is surprising whether or "
    "not it is false. If the points rise to the right, the asymmetry may be no more than that.",
    _surprise,
    ONE_READOUT,
)
SECTION = Section(
    "rejection",
    "Does it reject a wrong answer?",
    "The paper leaves open whether a model rejects a wrong answer or just goes along with any "
    "word that it is given, and proposes this test. The model is also made to say an unrelated "
    "word. Each of the three words moves the state from where the prompt left it, and that move is "
    "its *displacement*. The *asymmetry* is positive if the wrong answer's displacement is more "
    "like the unrelated word's than the right answer's is. It is read at the answer's start.",
    [
        RANDOM_TOKEN,
        Figure(
            "asymmetry",
            "The difference between the two answers, enlarged. Above 0, the wrong answer is the "
            "more like an unrelated word. *Known* queries are those whose answer the model knows.",
            _asymmetry,
            ONE_READOUT,
        ),
        SURPRISE,
        Table(
            "rejection",
            "Asymmetry in the later half of the layers",
            "The range is a 95% interval, SD is the standard deviation over queries, and p tests "
            "the asymmetry against 0. Each group counts once. Queries form a group if they share a "
            "prompt, if they have the same two answers with right and wrong reversed, or if they "
            "share a word that is right, or wrong, more often than chance would make it. No taste "
            "for words is subtracted here, so the groups can differ from those of the knowledge "
            "score. Neutral queries have no wrong answer, so they should show none. Choosing "
            "queries by what the model knows biases the test, so those rows are only descriptive.",
            ("Verdict", "Asymmetry", "SD", "p", "Queries", "Groups"),
            lambda results: results.rows("verdicts", measure="cosine"),
            _cells,
            ONE_READOUT,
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
