"""How far, and in which directions, do the two answers move the state?"""

import numpy as np
import pandas as pd

from fcdb.report.charts import Curves, Fan, series
from fcdb.report.exports import Cells, interval, number
from fcdb.report.paper_tables import TABLE_2
from fcdb.report.parts import DESCRIBED_ONLY, Claim, Figure, Section, Table
from fcdb.report.results import Results
from fcdb.report.style import BLUE, GREEN, VERMILLION

PAPER_DEPTHS = (0.1, 0.35, 0.65, 1.0)
_LOWEST = """
    SELECT experiment, readout, layer, depth, mean, low, high, n FROM curves
    WHERE measure = 'displacement_cos' AND layer > 0 AND subset = 'all'
    QUALIFY row_number() OVER (PARTITION BY readout ORDER BY mean, layer) = 1
    ORDER BY readout
"""


def _geometry(results: Results, readout: str) -> Curves:
    lines = [
        series(label, results.curve(measure, readout), colour, style)
        for measure, colour, label, style in (
            ("trajectory_cos", BLUE, "cosine of the states", "--"),
            ("displacement_cos", VERMILLION, "cosine of the displacements", "-"),
            ("norm_ratio", GREEN, "ratio of the displacements' lengths", "-."),
        )
    ]
    return Curves("Geometry", "Right answer against wrong", lines, 1.0)


def _displacements(results: Results, readout: str) -> Fan:
    cosines, ratios = (results.curve(m, readout) for m in ("displacement_cos", "norm_ratio"))
    nearest = dict.fromkeys((cosines["depth"] - depth).abs().idxmin() for depth in PAPER_DEPTHS)
    rows = cosines.loc[list(nearest)]
    angles = np.degrees(np.arccos(rows[["mean", "high", "low"]].clip(-1, 1).to_numpy(float)))
    table = rows[["layer", "depth"]].assign(
        degrees=angles[:, 0],
        low=angles[:, 1],
        high=angles[:, 2],
        length_ratio=rows["layer"].map(ratios.set_index("layer")["mean"]),
    )
    return Fan("Displacements", table)


def _rotation_cells(rows: pd.DataFrame) -> Cells:
    return [
        ["", interval(row.mean, row.low, row.high), number(row.depth), f"{row.n:,}"]
        for row in rows.itertuples()
    ]


GEOMETRY = Figure(
    "geometry",
    "At 1, the two runs are alike. A lower cosine means a wider angle. Bands are 95% intervals.",
    _geometry,
)
DISPLACEMENTS = Figure(
    "displacements",
    "The paper's Figure 4A, from these data. Each pair of lines has the measured angle and ratio "
    "of lengths at one depth; the rings only keep the depths apart. Wedges are 95% intervals.",
    _displacements,
)
SECTION = Section(
    "geometry",
    "How do the two answers move the state?",
    "An answer's *displacement* is how it moves the state from where the prompt left it. The paper "
    "reports that the right and wrong answers' displacements are equally long (*isometry*), and "
    "point furthest apart at mid-depth (*rotation*). The cosines stay the same if the two labels "
    "are swapped, so they cannot depend on which answer is true.",
    [
        GEOMETRY,
        DISPLACEMENTS,
        Table(
            "rotation",
            "The widest angle between the displacements",
            "The lowest mean cosine after layer 0, with its 95% interval. The paper reports 0.65 "
            "to 0.80 at intermediate depth.",
            ("Lowest cosine", "Its depth", "Queries"),
            lambda results: results.matching(results.sql(_LOWEST, "curves").dropna(subset="mean")),
            _rotation_cells,
        ),
        TABLE_2,
    ],
    claims=[
        Claim("isometry", "Ratio of lengths furthest from 1", DESCRIBED_ONLY, form=".3f"),
        Claim("rotation", "Lowest cosine of the displacements", DESCRIBED_ONLY),
    ],
)
