"""Does the correct run attend more to the words that decide the answer?"""

import pandas as pd

from fcdb.report.charts import Curves, series
from fcdb.report.exports import Cells, interval
from fcdb.report.paper_tables import TABLE_5
from fcdb.report.parts import Claim, Figure, Section, Table
from fcdb.report.results import Results
from fcdb.report.style import BLUE, VERMILLION


def _attention(results: Results, readout: str) -> Curves:
    lines = [
        series(f"{run} run", results.curve("deep_share", readout, run=run), colour, style)
        for run, colour, style in (("correct", BLUE, "-"), ("incorrect", VERMILLION, "--"))
    ]
    return Curves("Attention", "Deep keywords' share", lines)


def _difference(results: Results) -> pd.DataFrame:
    rows = results.rows("findings", finding="attention").dropna(subset="estimate")
    return results.matching(rows.drop(columns="text"))


def _cells(rows: pd.DataFrame) -> Cells:
    [row] = rows.itertuples()
    return [["", interval(row.estimate, row.low, row.high, "+.3f"), row.verdict]]


ATTENTION = Figure(
    "attention",
    "The mean over heads, in each block. Bands are 95% intervals. They are mostly differences "
    "between queries, so they can overlap though one run is higher in nearly every query.",
    _attention,
)
SECTION = Section(
    "attention",
    "Does it attend to the deciding words?",
    "Each prompt has marked *deep keywords*, which decide the answer, and *surface keywords*, "
    "which do not. Of the attention that the answer pays to both kinds, the *deep share* goes to "
    "the first. The *correct run* is the one with the right answer forced, and the *incorrect "
    "run* has the wrong one.",
    [
        ATTENTION,
        Table(
            "attention",
            "The deep share, correct run less incorrect run",
            "This decides the verdict. Each query is compared with itself and averaged over all "
            "blocks, so it can find a small, steady difference that Table 5's tests of single "
            "blocks miss. The range is a 95% interval.",
            ("Difference", "Verdict"),
            _difference,
            _cells,
        ),
        TABLE_5,
    ],
    claims=[
        Claim(
            "attention",
            "Seen if the difference between the two runs of a query, averaged over all blocks, has "
            "its interval above 0.",
            "a shift of attention",
            {"seen": "A right answer attends more to the deciding words, by {}."},
            ".1%",
        )
    ],
)
