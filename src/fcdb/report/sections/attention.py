"""Does the correct run attend more to the words that decide the answer?"""

from functools import partial

import pandas as pd

from fcdb.report.charts import Curves, series
from fcdb.report.exports import Cells, interval, number
from fcdb.report.paper_tables import TABLE_5
from fcdb.report.parts import DESCRIBED_ONLY, Claim, Figure, Section, Table
from fcdb.report.results import Results
from fcdb.report.style import BLUE, VERMILLION

_RULES = {"attention": "prompt", "paper_attention": "paper"}


def _shares(measure: str, title: str, results: Results, readout: str) -> Curves:
    lines = [
        series(f"{run} run", results.curve(measure, readout, run=run), colour, style)
        for run, colour, style in (("correct", BLUE, "-"), ("incorrect", VERMILLION, "--"))
    ]
    return Curves(title, "Deep keywords' share", lines)


def _papers_rule(results: Results, readout: str) -> Curves:
    papers = _shares("paper_deep_share", "The paper's rule", results, readout)
    if papers.numbers().round(6).equals(ATTENTION.chart(results, readout).numbers().round(6)):
        raise results.inapplicable()
    return papers


def _by_rule(results: Results) -> pd.DataFrame:
    findings = results.rows("findings").dropna(subset="estimate")
    findings = findings.assign(rule=findings["finding"].map(_RULES)).dropna(subset="rule")
    shares = results.saved("attention_rules", "curves", "tests")
    return results.matching(shares.merge(findings.drop(columns=["finding", "text"])))


def _cells(rows: pd.DataFrame) -> Cells:
    return [
        [
            "(the paper's rule)" if row.rule == "paper" else "(the prompt alone)",
            *(number(share, ".3f") for share in (row.share_correct, row.share_incorrect)),
            interval(row.estimate, row.low, row.high, "+.3f"),
            row.verdict,
        ]
        for row in rows.itertuples()
    ]


ATTENTION = Figure(
    "attention",
    "The mean over heads, in each block. Bands are 95% intervals. They are mostly differences "
    "between queries, so they can overlap though one run is higher in nearly every query.",
    partial(_shares, "deep_share", "Attention"),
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
        Figure(
            "paper_attention",
            "The paper's rule counts keywords in the answers too. An answer that repeats a keyword "
            "then draws attention to it, whether or not the answer is true. It is left out "
            "at a position where it equals the figure before.",
            _papers_rule,
        ),
        Table(
            "attention",
            "The deep share in the two runs",
            "The difference decides the verdict. It compares each query with itself over all "
            "blocks, so it can be small and steady where no single block on its own is "
            "significant. It leaves out neutral queries and counts related ones once, so it need "
            "not be the correct run's share minus the incorrect run's. Its range is a 95% "
            "interval.",
            ("Correct run", "Incorrect run", "Difference", "Verdict"),
            _by_rule,
            _cells,
        ),
        TABLE_5,
    ],
    claims=[
        Claim(
            "attention",
            "Deep share, correct run minus incorrect run",
            "Seen if the difference between the two runs of a query, averaged over all blocks, has "
            "its interval above 0.",
            "a shift of attention",
            {"seen": "A right answer raises the deciding words' share of attention by {}."},
            "+.3f",
        ),
        Claim(
            "paper_attention",
            "Deep share by the paper's rule, correct run minus incorrect run",
            DESCRIBED_ONLY,
            form="+.3f",
        ),
    ],
)
