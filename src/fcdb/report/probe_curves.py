"""The figure of a probe on any column."""

import xarray as xr
from matplotlib.axes import Axes

from fcdb.analysis.statistics import ALPHA
from fcdb.errors import UsageError
from fcdb.report.charts import Curves, series
from fcdb.report.plots import draw
from fcdb.report.style import BLUE, VERMILLION, literal

_METRICS = {"balanced_accuracy": "Balanced accuracy", "r2": "R²"}
_DRAWN = {"score", "low", "high", "baseline", "chance", "p"}


def probe_curves(result: xr.Dataset, ax: Axes | None = None) -> Axes:
    """Draw what `exp.probe` returned, and return the axes.

    The score has its 95% interval, and a dot at each layer whose corrected p-value is 0.05 or less.
    The baseline is dashed, and chance is dotted.
    """
    if not isinstance(result, xr.Dataset) or _DRAWN - set(result) or "layer" not in result.dims:
        raise UsageError("This draws the Dataset that exp.probe returns, with its layers.")
    rows, about = result.to_dataframe().reset_index(), result.attrs
    bare = rows.drop(columns=["low", "high"])
    # A line through one layer would not show.
    solid, dashed = ("-", "--") if len(rows) > 1 else ("s", "x")
    baseline = f"Baseline: {about.get('baseline_kind', 'no model').replace('_', ' ')}"
    lines = [
        series("Probe", rows, BLUE, solid, value="score"),
        series(baseline, bare, VERMILLION, dashed, value="baseline"),
    ]
    if (is_significant := rows["p"] <= ALPHA).any():
        lines.append(series(f"p ≤ {ALPHA}", bare[is_significant], BLUE, "o", 2, value="score"))
    title = f"Probe of {literal(about.get('target', 'a column'))}"
    if "test_experiment" in about:
        title += f", tested on {literal(about['test_experiment'])}"
    ylabel, chance = _METRICS.get(about.get("metric", ""), "Score"), rows["chance"].iloc[0]
    chart = Curves(title, ylabel, lines, reference=chance, x="layer", xlabel="Layer")
    return draw(chart, ax)
