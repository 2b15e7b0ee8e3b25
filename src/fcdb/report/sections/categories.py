"""Do deep queries differ from neutral ones? This is the paper's §3.5."""

import pandas as pd

from fcdb.analysis.statistics import ALPHA
from fcdb.report.charts import Curves, Series
from fcdb.report.exports import NO_VALUE, Cells, interval, number
from fcdb.report.parts import DESCRIBED_ONLY, Claim, Figure, Section, Table
from fcdb.report.results import Results
from fcdb.report.sections.subsets import CATEGORIES
from fcdb.report.style import BLACK, PALETTE

_MEASURES = {
    "displacement_cos": "cosine of the displacements",
    "norm_ratio": "ratio of the displacements' lengths",
    "kappa": "κ in the correct run",
    "deep_share": "deep share in the correct run",
}


def _tests(results: Results) -> pd.DataFrame:
    rows = results.rows("tests", comparison="deep_vs_neutral").dropna(subset="p")
    rows = rows[rows["measure"].isin(_MEASURES)].sort_values(["readout", "measure", "layer"])
    return results.matching(rows.assign(depth=rows["layer"] / results.facts["n_layers"]))


def _chart(results: Results, readout: str) -> Curves:
    rows = results.matching(_tests(results), readout=readout)
    rows = rows.rename(columns={"superiority": "value"})
    columns = ["measure", "layer", "depth", "value", "p_fdr"]
    lines = [
        Series(label, chosen[columns], colour, style, 1.4)
        for (measure, label), colour, style in zip(
            _MEASURES.items(), PALETTE, ("-", "--", "-.", ":"), strict=False
        )
        if len(chosen := rows[rows["measure"] == measure])
    ]
    if len(clear := rows[rows["p_fdr"] < ALPHA]):
        lines.append(Series("significant", clear[columns], BLACK, "o", 1))
    return Curves("Deep against neutral", "Superiority of deep queries", lines, 0.5, ylim=(0, 1))


def _cells(rows: pd.DataFrame) -> Cells:
    return [
        [
            "",
            _MEASURES[row.measure].replace("correct run", f"{row.run} run"),
            *(number(mean, ".3f") for mean in (row.deep, row.neutral)),
            f"{row.n_significant}/{row.n_layers}",
            number(row.peak_superiority),
            NO_VALUE if pd.isna(at_0 := row.differs_at_layer0) else "yes" if at_0 else "no",
            interval(row.difference, row.low, row.high, "+.3f"),
        ]
        for row in rows.itertuples()
    ]


DEEP_AGAINST_NEUTRAL = Figure(
    "deep_against_neutral",
    "Dots mark the layers where the two kinds differ by the paper's test: Mann-Whitney's, "
    f"corrected across layers, at p < {ALPHA}. The measures are those of the sections above.",
    _chart,
)
SECTION = Section(
    "categories",
    "Do deep queries differ from neutral ones?",
    f"{CATEGORIES} The paper takes the neutral ones as its null. *Superiority* is the chance that "
    "a deep query has a higher value than a neutral one, so 0.5 is no difference. These tests "
    "count each query, as the paper's do, and give no verdict. A difference that is there already "
    "at layer 0, which sees one token, is one between the two kinds' words.",
    [
        DEEP_AGAINST_NEUTRAL,
        Table(
            "deep_against_neutral",
            "Deep queries against neutral ones",
            "Deep and neutral are means over the layers after 0, or for attention over all blocks. "
            "Significant layers are by the paper's test, out of those where the measure is "
            "defined, which can include layer 0. Superiority is the chance that a deep query has "
            "the higher value, at the layer where that is furthest from 0.5. “With the same "
            "answers” is deep minus neutral, among queries with the same two answers, with its 95% "
            "interval.",
            (
                *("Measure", "Deep", "Neutral", "Significant layers", "Superiority"),
                *("Differs at layer 0", "With the same answers"),
            ),
            lambda results: results.rows("deep_neutral"),
            _cells,
        ),
    ],
    claims=[
        Claim(
            "deep_neutral",
            "Cosine, deep minus neutral queries with the same answers",
            DESCRIBED_ONLY,
            form="+.3f",
        )
    ],
)
