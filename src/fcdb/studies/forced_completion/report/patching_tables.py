"""The tables of the report section on patching, other than the paper's Table 6."""

from typing import Any

import pandas as pd

from fcdb.analysis.statistics import ALPHA, MIN_QUERIES
from fcdb.report.exports import Cells, interval, number
from fcdb.report.parts import ReportTable
from fcdb.report.results import Results
from fcdb.studies.forced_completion.report.common import read_saved
from fcdb.studies.forced_completion.report.published import sweep_name


def sweep_label(sweep: str, variant: str, readout: str) -> str:
    """Return the row label for a sweep, its variant and its readout."""
    name = sweep_name(sweep, variant).replace("attribution", "estimate for")
    return f"({name}, at the end)" if readout == "end" else f"({name})"


def site_label(row: Any) -> str:
    """Describe a patched site, as in "block 3, head 5", from a row of a patching table."""
    places = {name: getattr(row, name, None) for name in ("layer", "head", "position")}
    words = (f"{name} {place:.0f}" for name, place in places.items() if pd.notna(place))
    return ", ".join(words).replace("layer", "block")


def _strongest_cells(rows: pd.DataFrame) -> Cells:
    return [
        [
            sweep_label(row.sweep, row.variant, row.readout),
            site_label(row),
            interval(row.recovery, row.low, row.high),
            interval(row.effect, row.effect_low, row.effect_high, "+.2f"),
            f"{row.n_sites:,}",
            f"{row.n:,}",
        ]
        for row in rows.itertuples()
    ]


def _checked_estimates(results: Results) -> pd.DataFrame:
    return results.matching(
        read_saved(results, "patch_top", "patch_curves").dropna(subset="exact_effect")
    )


def _estimate_cells(rows: pd.DataFrame) -> Cells:
    return [
        [
            sweep_label(row.sweep, row.variant, row.readout),
            site_label(row),
            interval(row.effect, row.effect_low, row.effect_high, "+.2f"),
            number(row.exact_effect, "+.2f"),
        ]
        for row in rows.itertuples()
    ]


def _direction_cells(rows: pd.DataFrame) -> Cells:
    cells = []
    for sweep, tests in rows.groupby(["sweep", "variant", "readout"]):
        top = next(tests.sort_values(["p", "layer"]).itertuples())
        cells.append(
            [
                sweep_label(*sweep),
                f"{(tests['p_fdr'] < ALPHA).sum()}/{len(tests)}",
                site_label(top),
                *map(number, (top.forward, top.backward)),
                interval(top.difference, top.low, top.high, "+.2f"),
                number(top.p_fdr, ".1g"),
            ]
        )
    return cells


STRONGEST_SITES = ReportTable(
    "patch_sweeps",
    "Each sweep's strongest site",
    "A site is one block, head or position, and a sweep tries each in turn. Each row is the point "
    "of the sweep's figure that is furthest from 0, leaving out patches from wrong into right. A "
    "sweep by position counts only the prompts of the commonest length. The effect is the change "
    "in the right answer's lead over the wrong one, in logits. Where there is no recovery, the "
    "figure shows the effect: recovery needs two runs that clearly differ, and at least "
    f"{MIN_QUERIES} queries, as an interval does. Ranges are 95% intervals, and do not allow for "
    "choosing the strongest. Attn is attention, and residual is the state.",
    ("Site", "Recovery", "Effect", "Sites tried", "Queries"),
    lambda results: read_saved(results, "patch_sweeps", "patch_curves"),
    _strongest_cells,
    by_readout=False,
)
ESTIMATES = ReportTable(
    "patch_estimates",
    "The largest estimates, beside real patches",
    "Both are the change in the right answer's lead over the wrong one, in logits. An estimate "
    "treats the model as linear, so trust the real patch where they differ.",
    ("Site", "Estimate", "Real patch"),
    _checked_estimates,
    _estimate_cells,
    by_readout=False,
)
DIRECTIONS = ReportTable(
    "patch_sites",
    "Where the two directions differ",
    "Each row shows the site with the least p, its recovery in each direction, and their "
    "difference with a plain 95% interval. Related queries count once here, so a recovery can "
    "differ from the figure's, which counts each query. The counts and p are corrected for false "
    "discoveries within one row, and the verdict over all rows together, so its count can differ.",
    (
        "Sites that differ",
        "Site with least p",
        "Right into wrong",
        "Wrong into right",
        "Difference",
        "p",
    ),
    lambda results: results.rows("patch_tests"),
    _direction_cells,
    by_readout=False,
)
