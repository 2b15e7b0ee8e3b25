"""Do the model's own answers move its state as the forced ones do?"""

import pandas as pd

from fcdb.report.charts import Curves, series
from fcdb.report.exports import Cells, interval, number
from fcdb.report.parts import ONE_READOUT, Claim, Figure, Section, Table
from fcdb.report.results import Results
from fcdb.report.style import BLUE, VERMILLION

_MEASURES = ("cos_correct", "cos_incorrect", "forced_cos")


def _curves(results: Results) -> pd.DataFrame:
    rows = results.current_rows("generation_curves").dropna(subset="mean")
    return results.matching(rows.sort_values("layer"))


def _chart(results: Results, _: str) -> Curves:
    rows = _curves(results)
    lines = [
        series(f"own {subset} answers, with forced {forced}", curve, colour, style)
        for subset, colour in (("right", BLUE), ("wrong", VERMILLION))
        for measure, forced, style in (
            ("cos_correct", "right", "-"),
            ("cos_incorrect", "wrong", "--"),
        )
        if len(curve := rows[(rows["subset"] == subset) & (rows["measure"] == measure)])
    ]
    return Curves("Own answers against forced ones", "Cosine of displacements", lines, 1)


def _cells(rows: pd.DataFrame) -> Cells:
    cells = []
    for subset, own in rows[rows["layer"] > 0].groupby("subset"):
        forced = own[own["measure"] == "forced_cos"]
        widest = forced.loc[forced["mean"].idxmin()]
        there = own[own["layer"] == widest["layer"]].set_index("measure").reindex(_MEASURES)
        cosines = (interval(row.mean, row.low, row.high) for row in there.itertuples())
        label = f"({subset.replace('_', ', ')})"
        cells.append([label, number(widest["depth"]), *cosines, f"{widest['n']:,}"])
    return cells


SECTION = Section(
    "generation",
    "Do its own answers turn as the forced ones do?",
    "Here the model wrote its own answers. An answer's *displacement* is how it moves the state "
    "from where the prompt left it, and each is compared with those of the right and the wrong "
    "answer that were forced after the same prompt. An answer with the very tokens of a forced one "
    "has a cosine of 1 by construction. The others are called *reworded*.",
    [
        Figure("generation", "Bands are 95% intervals.", _chart, ONE_READOUT),
        Table(
            "generation",
            "Cosines where the forced answers point furthest apart",
            "Each row is one kind of the model's own answers. Ranges are 95% intervals.",
            ("Depth", "With forced right", "With forced wrong", "Between those two", "Answers"),
            _curves,
            _cells,
            ONE_READOUT,
        ),
    ],
    claims=[
        Claim(
            "generation",
            "Cosine of its own wrong answers with the forced wrong ones",
            "Only described, since a word pulls the state with any labels.",
        )
    ],
    shown_with="generation_curves",
)
