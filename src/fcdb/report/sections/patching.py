"""Which parts of the model carry the difference between two runs?"""

from collections.abc import Iterator
from functools import partial
from itertools import cycle
from typing import NamedTuple

import numpy as np
import pandas as pd

from fcdb.report.charts import Chart, Curves, HeatMap, series
from fcdb.report.paper_tables import TABLE_6
from fcdb.report.parts import ONE_READOUT, PLACES, Claim, Figure, Section
from fcdb.report.results import Results
from fcdb.report.sections.patching_tables import DIRECTIONS, STRONGEST_SITES
from fcdb.report.style import PALETTE

_PARTS = {
    "residual": "The whole state entering one block",
    "attn": "What one block's attention adds",
    "mlp": "What one block's MLP (its feed-forward part) adds",
    "head": "One attention head's output",
    "span": "What several blocks in a row add",
    "direction": "The state's component along one direction that the legend names",
    "resample": "What one part adds in the correct run",
}
_UNDEFINED = "Any cell in a grey that is not on the scale has no value."
_SITES = {"residual": "the state", "attn": "attention", "mlp": "the MLP", "head": "heads"}


class Sweep(NamedTuple):
    name: str
    readout: str
    reverse: bool = False
    heads: bool = False

    @property
    def is_contrast(self) -> bool:
        return self.name.startswith("contrast")

    @property
    def site(self) -> str:
        return self.name.removeprefix("contrast_")


def _rows(results: Results, sweep: Sweep) -> pd.DataFrame:
    """Return a sweep's cells. `value` is their recovery, or their effect if none has one."""
    chosen = {"sweep": sweep.name, "readout": sweep.readout, "metric": "logit_diff"}
    rows = results.rows("patch_curves", **chosen, subset="all")
    if sweep.name == "resample" and rows["head"].notna().nunique() == 2:
        rows = rows[rows["head"].notna() == sweep.heads]
    if rows["head"].notna().any() and rows["reverse"].nunique() == 2:
        rows = rows[rows["reverse"] == sweep.reverse]
    if rows["recovery"].notna().any():
        return rows.assign(value=rows["recovery"], quantity="Recovery")
    rows = rows.assign(low=rows["effect_low"], high=rows["effect_high"])
    return rows.assign(value=rows["effect"], quantity="Change in logit difference")


def _title(sweep: Sweep, rows: pd.DataFrame) -> str:
    verb = "Tracing" if sweep.is_contrast else "Patching"
    what = (
        "Resampling" if sweep.name == "resample" else f"{verb} {_SITES.get(sweep.site, sweep.site)}"
    )
    return f"{what}{', reversed' * bool(rows['reverse'].all())}, {rows['n'].max():,} queries"


def _labels(rows: pd.DataFrame) -> pd.Series:
    directions = np.where(rows["reverse"], "wrong into right", "right into wrong")
    variants = rows["variant"].str.replace("_", " ")
    if (rows["sweep"] == "resample").all():
        return variants
    return (variants + ": " + directions).str.removeprefix(": ")


def heat_map(results: Results, sweep: Sweep) -> HeatMap:
    rows = _rows(results, sweep)
    if rows["head"].notna().any():
        down, ylabel = "head", "Head"
    elif rows["position"].notna().any():
        down, ylabel = "position", "Token's position"
    else:
        rows, down, ylabel = rows.assign(patch=_labels(rows)), "patch", ""
    cells = rows[[down, "layer", "value", "low", "high", "n"]]
    return HeatMap(_title(sweep, rows), rows["quantity"].iloc[0], cells, "Block", ylabel)


def _chart(sweep: Sweep, results: Results, _: str) -> Chart:
    rows = _rows(results, sweep)
    if rows[["head", "position"]].notna().any(axis=None):
        return heat_map(results, sweep)
    rows = rows.assign(label=_labels(rows)).sort_values(["variant", "reverse", "layer"])
    coloured = "variant" if rows["variant"].nunique() > 1 else "label"
    colours, lines = dict(zip(rows[coloured].unique(), cycle(PALETTE))), []
    for label, curve in rows.groupby("label", sort=False):
        colour, style = colours[curve[coloured].iloc[0]], "--" if curve["reverse"].all() else "-"
        lines.append(series(label, curve, colour, style, value="value"))
    return Curves(_title(sweep, rows), rows["quantity"].iloc[0], lines, 0, "layer", "Block")


def _caption(sweep: Sweep) -> str:
    part, place = _PARTS[sweep.site], PLACES[sweep.readout]
    if sweep.is_contrast:
        return (
            f"{part} is copied from the prompt into its contrast prompt, which has the other "
            f"answer.{' Queries are lined up by position.' * (not sweep.heads)} {_UNDEFINED}"
        )
    marks = _UNDEFINED if sweep.heads else "Bands are 95% intervals."
    if sweep.name == "resample":
        return (
            f"{part} is replaced by another query's, {place}. The logit difference is the right "
            f"answer's lead over the wrong one. {marks}"
        )
    if sweep.name == "direction":
        return f"{part} is swapped between the forced runs, or removed, {place}. {marks}"
    return f"{part} is copied between the forced runs, {place}. {marks}"


def _figures(results: Results) -> Iterator[Figure]:
    rows = results.rows("patch_curves")
    heads = rows["head"].notna()
    sweeps = rows[["sweep", "readout"]].assign(reverse=rows["reverse"] & heads, heads=heads)
    found = map(Sweep._make, sweeps.drop_duplicates().to_numpy().tolist())
    for sweep in sorted(found, key=lambda sweep: (sweep.is_contrast, [*_PARTS].index(sweep.site))):
        kind = "_heads" * (sweep.heads and sweep.name == "resample") + "_reversed" * sweep.reverse
        name = f"patching_{sweep.name}{kind}_{sweep.readout}"
        yield Figure(name, _caption(sweep), partial(_chart, sweep), ONE_READOUT)


SECTION = Section(
    "patching",
    "Does one place in the model carry the truth?",
    "*Patching* copies one part's output from one run into another. *Recovery* is 1 if that turns "
    "the second run's preference between the answers into the first's, and 0 if it changes "
    "nothing. A part that recovers as much from wrong into right as from right into wrong carries "
    "the forced word, and not its truth. *Tracing* copies between two prompts instead, and shows "
    "where the fact is looked up. A *block* is one of the model's layers, counted from 0.",
    [STRONGEST_SITES, DIRECTIONS, TABLE_6],
    _figures,
    [
        Claim(
            "patching",
            "Seen if some site recovers differently in the two directions, with p < 0.05 after "
            "correcting for all the sites tried.",
            "single parts that depend on the truth",
            {"seen": "Some single parts of the model act differently on right and wrong answers."},
        ),
        Claim(
            "span_patching",
            "The same rule, for several blocks in a row.",
            "a span of layers that carries the truth",
        ),
        Claim(
            "direction_patching",
            "The same rule, for one direction in the state. Inconclusive if a random direction "
            "does as much.",
            "a direction that carries the truth",
        ),
        Claim(
            "resample_patching", "Only described, since the forced word matters with any labels."
        ),
    ],
    needs_every_state=False,
)
