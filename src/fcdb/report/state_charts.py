"""Charts of the stored values themselves, which suit any kind of experiment."""

from dataclasses import dataclass
from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import PathCollection
from matplotlib.colors import Normalize

from fcdb.report.charts import Chart
from fcdb.report.style import (
    BLUE,
    FIGURE_WIDTH,
    LEGEND_ROW_HEIGHT,
    PALETTE,
    UNDEFINED,
    legend_below,
    legend_rows,
    literal,
)

# Each colour of the palette, as a dot and as a triangle.
MAX_CLASSES = 2 * len(PALETTE)
MAX_TICK_LABELS = 64
_INCHES_PER_LABEL = 0.16


@dataclass(frozen=True, eq=False)
class Scatter(Chart):
    """Points, coloured by a class or on a scale."""

    xlabel: str
    ylabel: str
    rows: pd.DataFrame
    """`x`, `y`, and the `value` that gives the colour."""
    quantity: str | None
    """The name of `value`, or None for one colour."""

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
        """The commonest values, in order."""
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


@dataclass(frozen=True, eq=False)
class Grid(Chart):
    """A matrix on a scale from 0, with a label for each row and column. NaN is grey."""

    quantity: str
    cells: pd.DataFrame
    """The names of its index and its columns label the axes."""
    highest: float
    """Where the scale ends."""
    colours: str

    def numbers(self) -> pd.DataFrame:
        return self.cells

    @property
    def size(self) -> tuple[float, float]:
        n_rows, n_columns = (min(max(n, 14), MAX_TICK_LABELS) for n in self.cells.shape)
        return 2.8 + _INCHES_PER_LABEL * n_columns, 1.8 + _INCHES_PER_LABEL * n_rows

    def _draw(self, ax: Axes) -> None:
        values, down, across = self.cells.to_numpy(float), self.cells.index, self.cells.columns
        scale = Normalize(0, self.highest)
        image = ax.imshow(values, self.colours, scale, aspect="auto", interpolation="none")
        ax.set(facecolor=UNDEFINED, xlabel=across.name, ylabel=down.name)
        extend = "max" if (values > self.highest + 1e-6).any() else "neither"
        ax.figure.colorbar(image, ax=ax, label=self.quantity, extend=extend)
        for axis, labels in ((ax.xaxis, across), (ax.yaxis, down)):
            is_text = isinstance(labels[0], str)
            step = -(-len(labels) // (MAX_TICK_LABELS if is_text else 13))
            texts = [literal(str(label), 16) for label in labels[::step]]
            turn = 90 if is_text and axis is ax.xaxis else 0
            axis.set_ticks(range(0, len(labels), step), texts, fontsize=8, rotation=turn)
