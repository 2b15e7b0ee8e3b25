"""Charts for any kind of experiment: principal components, attribution, CKA and probes."""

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
from fcdb.report.charts import Chart, ColourScale, Curves, HeatMap, series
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


# The mean attribution to each head, or else to each block's attention and MLP.
BY_HEAD = """
    SELECT run, name, block, head, avg(logit_diff) AS logit_diff FROM attribution
    WHERE component = 'head' GROUP BY ALL"""
BY_SUBLAYER = """
    SELECT run, name, block,
           CASE WHEN component = 'mlp' THEN 'MLP' ELSE 'attention' END AS sublayer,
           sum(logit_diff) / count(DISTINCT query_id) AS logit_diff
    FROM attribution WHERE block IS NOT NULL GROUP BY ALL"""
METRICS = {"balanced_accuracy": "Balanced accuracy", "r2": "R²"}

# Probes that share a name differ in one of these columns.
PROBE_KEYS = ["probe", "method", "site", "readout", "pooled_over", "test_experiment"]
_DRAWN = {"score", "low", "high", "baseline", "chance", "p"}


def is_scale(values: pd.Series) -> bool:
    """Return whether a column is coloured on a continuous scale, and not by class."""
    return bool(pd.api.types.is_numeric_dtype(values) and values.nunique() > len(PALETTE))


def coloured_classes(values: pd.Series) -> list[Any]:
    """Return the most common values of a categorical column, sorted. They get their own colours."""
    commonest = values.value_counts().index[:MAX_CLASSES]
    is_number = pd.api.types.is_numeric_dtype(commonest)
    return [] if is_scale(values) else sorted(commonest, key=lambda c: c if is_number else str(c))


def class_label(value: Any) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value)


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
        return is_scale(self.rows["value"])

    @property
    def _classes(self) -> list[Any]:
        return coloured_classes(self.rows["value"])

    @property
    def _labels(self) -> list[str]:
        return [literal(class_label(value)) for value in self._classes]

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
    part = read_part(folder, "attribution", attribution_key(run, name))
    with duckdb.connect() as connection:
        connection.register("attribution", part.to_pandas().assign(name=name))
        if not heads or (rows := connection.sql(BY_HEAD).df()).empty:
            rows = connection.sql(BY_SUBLAYER).df()
    return attribution_chart("Direct logit attribution", rows)


def attribution_chart(title: str, rows: pd.DataFrame) -> HeatMap:
    """Return the heat map of one result's rows of `BY_HEAD` or `BY_SUBLAYER`."""
    across, xlabel = ("head", "Head") if "head" in rows else ("sublayer", "")
    cells = rows[["block", across, "logit_diff"]]
    return HeatMap.diverging(title, "Mean logit difference", cells, xlabel, "Block")


def comparison_chart(title: str, cka: pd.DataFrame, first: str, second: str) -> HeatMap:
    """Return the heat map of a matrix of CKA, whose rows are the layers of `first`."""
    cells = cka[::-1].rename_axis(
        index=f"Layer of {literal(first)}", columns=f"Layer of {literal(second)}"
    )
    return HeatMap(title, "Unbiased linear CKA", cells, ColourScale("magma", 0, 1))


def probe_labels(rows: pd.DataFrame) -> pd.Series:
    """Name the probe of each row of `column_probes`, so that those which share a name differ."""
    keys = rows.reindex(columns=PROBE_KEYS).astype(object).fillna("")
    varies = keys.groupby("probe").transform("nunique") > 1
    details = keys[varies.columns].where(varies, "").to_numpy().tolist()
    listed = [", ".join(filter(None, own)) for own in details]
    labels = [
        f"{name} ({text})" if text else name
        for name, text in zip(keys["probe"], listed, strict=True)
    ]
    return pd.Series(labels, rows.index, object)


def rows_of_probe(rows: pd.DataFrame, probe: pd.Series) -> pd.DataFrame:
    """Return those of a table's `rows` that belong to the probe of a row of `column_probes`."""
    keys = rows.reindex(columns=PROBE_KEYS).astype(object).fillna("")
    return rows[(keys == probe.reindex(PROBE_KEYS).fillna("")).all(axis=1)]


def probe_curves(result: xr.Dataset, ax: Axes | None = None) -> Axes:
    """Draw what `exp.probe` returned, and return the axes.

    The score has its 95% interval, and a dot at each layer whose corrected p-value is 0.05 or less.
    The baseline is dashed, and chance is dotted.
    """
    if not isinstance(result, xr.Dataset) or _DRAWN - set(result) or "layer" not in result.dims:
        raise UsageError("This draws the Dataset that exp.probe returns, with its layers.")
    scores = result.drop_dims("against", errors="ignore").to_dataframe().reset_index()
    named = ("target", "metric", "baseline_kind", "test_experiment")
    return probe_chart(scores.assign(**{name: result.attrs.get(name) for name in named})).draw(ax)


def probe_chart(rows: pd.DataFrame, compared: pd.DataFrame | None = None) -> Curves:
    """Return the chart of one probe's rows of `column_probes`.

    `compared` has any rows of `probe_baselines`, each baseline of which gets a line.
    """
    about, bare = rows.iloc[0].dropna(), rows.drop(columns=["low", "high"])
    # A line through one layer would not show.
    solid, dashed = ("-", "--") if len(rows) > 1 else ("s", "x")
    kind = about.get("baseline_kind", "no model")
    lines = [
        series("Probe", rows, BLUE, solid, value="score"),
        series(f"Baseline: {kind.replace('_', ' ')}", bare, VERMILLION, dashed, value="baseline"),
    ]
    others = () if compared is None else compared[compared["against"] != kind].groupby("against")
    for (name, own), colour in zip(others, cycle(PALETTE[2:])):
        label = f"Baseline: {name.replace('_', ' ')}"
        lines.append(series(label, own, colour, dashed, 1, value="baseline_score"))
    if (is_significant := rows["p"] <= ALPHA).any():
        lines.append(series(f"p ≤ {ALPHA}", bare[is_significant], BLUE, "o", 2, value="score"))
    title = f"Probe of {literal(about.get('target', 'a column'))}"
    if "test_experiment" in about:
        title += f", tested on {literal(about['test_experiment'])}"
    ylabel = METRICS.get(about.get("metric", ""), "Score")
    return Curves(title, ylabel, lines, reference=about["chance"], x="layer", xlabel="Layer")
