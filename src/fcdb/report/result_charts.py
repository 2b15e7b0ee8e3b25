"""Charts for any kind of experiment: principal components, attribution, and probes of a column."""

from dataclasses import dataclass
from itertools import cycle
from typing import Any

import duckdb
import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import PathCollection

from fcdb.analysis.attribution import attribution_key
from fcdb.analysis.statistics import ALPHA
from fcdb.errors import NotFoundError, UsageError
from fcdb.report.charts import Chart, Curves, HeatMap, series
from fcdb.report.style import (
    BLUE,
    FIGURE_WIDTH,
    LEGEND_ROW_HEIGHT,
    PALETTE,
    UNDEFINED,
    VERMILLION,
    legend_below,
    legend_rows,
    literal,
)
from fcdb.store.folder import ExperimentFolder
from fcdb.store.results import parts_of, read_part
from fcdb.store.staleness import Staleness, warn_unless_current

# Each colour of the palette, as a dot and as a triangle.
MAX_CLASSES = 2 * len(PALETTE)


_BY_HEAD = """
    SELECT block, head, avg(logit_diff) AS logit_diff FROM attribution
    WHERE component = 'head' GROUP BY ALL"""

_BY_SUBLAYER = """
    SELECT block, CASE WHEN component = 'mlp' THEN 'MLP' ELSE 'attention' END AS sublayer,
           sum(logit_diff) / count(DISTINCT query_id) AS logit_diff
    FROM attribution WHERE block IS NOT NULL GROUP BY ALL"""
_METRICS = {"balanced_accuracy": "Balanced accuracy", "r2": "R²"}

_DRAWN = {"score", "low", "high", "baseline", "chance", "p"}


@dataclass(frozen=True, eq=False)
class Scatter(Chart):
    """A scatter plot, coloured by a categorical or a continuous value."""

    xlabel: str
    ylabel: str
    rows: pd.DataFrame
    """The columns `x` and `y`, and the `value` that sets each point's colour."""
    quantity: str | None
    """The name of the column that `value` holds, or None to draw in one colour."""

    def numbers(self) -> pd.DataFrame:
        return self.rows

    @property
    def size(self) -> tuple[float, float]:
        return FIGURE_WIDTH + 1, 4 + LEGEND_ROW_HEIGHT * legend_rows(self._labels)

    @property
    def _is_scale(self) -> bool:
        values = self.rows["value"]
        return bool(pd.api.types.is_numeric_dtype(values) and values.nunique() > len(PALETTE))

    @property
    def _classes(self) -> list[Any]:
        """The most common values of a categorical column, sorted. They get their own colours."""
        commonest = self.rows["value"].value_counts().index[:MAX_CLASSES]
        is_number = pd.api.types.is_numeric_dtype(commonest)
        return [] if self._is_scale else sorted(commonest, key=lambda c: c if is_number else str(c))

    @property
    def _labels(self) -> list[str]:
        return [literal(f"{c:g}" if isinstance(c, float) else str(c)) for c in self._classes]

    def _draw(self, ax: Axes) -> None:
        rows, values = self.rows, self.rows["value"]
        area = float(np.clip(6000 / len(rows), 5, 30))

        def points(which: pd.Series, **style: Any) -> PathCollection:
            return ax.scatter(rows["x"][which], rows["y"][which], area, lw=0, alpha=0.8, **style)

        ax.set(xlabel=self.xlabel, ylabel=self.ylabel)
        if self.quantity is None:
            points(values.isna(), color=BLUE)
            return
        handles: list[Artist] = []
        labels = self._labels
        is_coloured = values.notna() if self._is_scale else values.isin(self._classes)
        looks = zip(self._classes, cycle(PALETTE), "o" * len(PALETTE) + "^" * len(PALETTE))
        for value, colour, marker in looks:
            handles.append(points(values.isin([value]), color=colour, marker=marker))
        if not is_coloured.all():
            handles.append(points(~is_coloured, color=UNDEFINED, zorder=0))
            labels.append("(others)" if values[~is_coloured].notna().any() else "(no value)")
        if self._is_scale:
            dots = points(is_coloured, c=values[is_coloured].astype(float), cmap="viridis")
            ax.figure.colorbar(dots, ax=ax, label=literal(self.quantity))
        if handles:
            legend_below(ax, handles, labels)


def attribution_map(
    folder: ExperimentFolder, run: str | None, name: str | None, heads: bool
) -> HeatMap:
    """Return a heat map of the stored mean attribution, by block and by head or sublayer.

    `name` is the name under which the attribution was stored, if any. `run` defaults to the only
    run that has one, or else `query`. Heads are shown if `heads` is true and any are stored.
    """
    stored = parts_of(folder, "attribution")
    every_run = sorted(folder.runs(folder.committed(), ["run"])["run"].unique().to_pylist())
    if not (runs := [run for run in every_run if attribution_key(run, name) in stored]):
        called = "" if name is None else f" named {name!r}"
        raise NotFoundError(f"{folder.name!r} has no attribution{called}. Run `fcdb attribute`.")
    run = run or ("query" if len(runs) > 1 else runs[0])
    if run not in runs:
        raise NotFoundError(f"The run {run!r} has no attribution. Choose from {', '.join(runs)}.")
    warn_unless_current(folder, "attribution", Staleness())
    with duckdb.connect() as connection:
        connection.register(
            "attribution", read_part(folder, "attribution", attribution_key(run, name))
        )
        if not heads or (rows := connection.sql(_BY_HEAD).df()).empty:
            rows = connection.sql(_BY_SUBLAYER).df()
    xlabel = "Head" if "head" in rows else ""
    return HeatMap.diverging(
        "Direct logit attribution", "Mean logit difference", rows, xlabel, "Block"
    )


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
    return chart.draw(ax)
