"""The kinds of figure. A chart holds its numbers, so that its drawing and its CSV cannot differ."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from fcdb.report.style import (
    BLACK,
    BLUE,
    FIGURE_WIDTH,
    FONT_POINTS,
    GREY,
    LEGEND_ROW_HEIGHT,
    PALETTE,
    PLOT_HEIGHT,
    UNDEFINED,
    WHITE,
    legend_below,
    legend_rows,
    literal,
)

DEPTH = "Depth (0 = embedding, 1 = last layer)"
BAND_OPACITY = 0.2
MAX_LEGEND_CHARACTERS = 40
MAX_NUMBERED_CELLS = 36
MAX_TICKS = 10
# A scale that shrank to fit would paint noise in the strongest colours.
MIN_COLOUR_REACH = 0.25


@dataclass(frozen=True, eq=False)
class Chart(ABC):
    title: str

    @abstractmethod
    def numbers(self) -> pd.DataFrame:
        """Return everything that is drawn, as rows."""

    @abstractmethod
    def _draw(self, ax: Axes) -> None: ...

    @property
    def size(self) -> tuple[float, float]:
        """The width and height that it needs, in inches."""
        return FIGURE_WIDTH, PLOT_HEIGHT

    def at(self, place: str) -> Self:
        """Return the chart with a title that says where it was read."""
        return replace(self, title=f"{self.title} {place}")

    def draw(self, ax: Axes) -> Axes:
        self._draw(ax)
        ax.set_title(self.title, fontsize=FONT_POINTS, y=1)  # Without `y`, it is measured for.
        ax.spines[["top", "right"]].set_visible(False)
        return ax


class Series(NamedTuple):
    label: str
    rows: pd.DataFrame
    """With `low` and `high` it has a band, and with no `value` it is only that band."""
    colour: str
    style: str = "-"
    """A matplotlib format: a line's dashes, or a marker."""
    width: float = 1.6


def series(
    label: str,
    rows: pd.DataFrame,
    colour: str,
    style: str = "-",
    width: float = 1.6,
    *,
    value: str = "mean",
) -> Series:
    """Return a series of the column `value`, with any place, interval and count in `rows`."""
    kept = [c for c in ("layer", "depth", value, "low", "high", "n") if c in rows]
    return Series(label, rows[kept].rename(columns={value: "value"}), colour, style, width)


@dataclass(frozen=True, eq=False)
class Curves(Chart):
    """Lines with bands, or points."""

    ylabel: str
    lines: Sequence[Series]
    reference: float | None = None
    """The value that means no effect, which gets a dotted line."""
    x: str = "depth"
    xlabel: str = DEPTH
    ylim: tuple[float, float] | None = None
    shaded: tuple[float, float] | None = None
    log_scale: bool = False

    def numbers(self) -> pd.DataFrame:
        rows = pd.concat([line.rows.assign(series=line.label) for line in self.lines])
        return rows[["series", *rows.columns.drop("series")]].reset_index(drop=True)

    @property
    def size(self) -> tuple[float, float]:
        return FIGURE_WIDTH, PLOT_HEIGHT + LEGEND_ROW_HEIGHT * legend_rows(self._labels)

    @property
    def _labels(self) -> list[str]:
        return [literal(line.label, MAX_LEGEND_CHARACTERS) for line in self.lines]

    def _draw(self, ax: Axes) -> None:
        handles = [self._draw_series(ax, line) for line in self.lines]
        if self.reference is not None:
            ax.axhline(self.reference, color=GREY, lw=0.8, ls=":", zorder=0)
        if self.shaded:
            ax.axvspan(*self.shaded, color=GREY, alpha=0.1, lw=0)
        ax.set(xlabel=self.xlabel, ylabel=self.ylabel)
        if self.log_scale:
            ax.set_yscale("log")
            ax.yaxis.set_major_formatter("{x:g}")
        else:
            ax.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 2.5, 5, 10]))
        if self.x == "depth":
            ax.set(xlim=(0, 1), xticks=[0, 0.5, 1])
        else:
            ax.xaxis.set_major_locator(MaxNLocator(5, integer=self.x == "layer", min_n_ticks=1))
        if self.ylim:
            ax.set_ylim(*self.ylim)
        legend_below(ax, handles, self._labels)

    def _draw_series(self, ax: Axes, line: Series) -> Artist:
        rows, x = line.rows, line.rows[self.x].to_numpy(float)
        handle: Artist
        if "low" in rows:
            bounds = (rows[end].to_numpy(float) for end in ("low", "high"))
            opacity = BAND_OPACITY if line.width > 1 else BAND_OPACITY / 2
            handle = ax.fill_between(x, *bounds, color=line.colour, alpha=opacity, lw=0)
        if "value" in rows:
            is_marker = line.style.isalpha()
            [handle] = ax.plot(
                x,
                rows["value"].to_numpy(float),
                line.style,
                color=line.colour,
                lw=line.width,
                markersize=2.5 * line.width,
                clip_on=not is_marker,
                label=line.label,
            )
        return handle


@dataclass(frozen=True, eq=False)
class Intervals(Chart):
    """One estimate on each line, with its interval and the value that it is to be set against."""

    xlabel: str
    rows: pd.DataFrame
    """`label`, `value`, `low`, `high` and `reference`."""
    reference_label: str
    xlim: tuple[float, float] | None = None

    def numbers(self) -> pd.DataFrame:
        return self.rows

    @property
    def size(self) -> tuple[float, float]:
        return FIGURE_WIDTH, 1.3 + 0.28 * len(self.rows)

    def _draw(self, ax: Axes) -> None:
        rows, places = self.rows, np.arange(len(self.rows))
        ax.hlines(places, rows["low"].to_numpy(float), rows["high"].to_numpy(float), BLUE, lw=2)
        [dots] = ax.plot(rows["value"], places, "o", color=BLUE, clip_on=False)
        [marks] = ax.plot(rows["reference"], places, "|", color=GREY, ms=16, mew=2, clip_on=False)
        ax.set_yticks(places, [literal(label, 22) for label in rows["label"]])
        ax.set(xlabel=self.xlabel, ylim=(len(rows) - 0.4, -0.6))
        ax.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 2.5, 5, 10]))
        if self.xlim:
            ax.set_xlim(*self.xlim)
        legend_below(ax, [dots, marks], ["measured", self.reference_label])


@dataclass(frozen=True, eq=False)
class HeatMap(Chart):
    """Blue above `centre` and red below it. An undefined cell is grey."""

    quantity: str
    rows: pd.DataFrame
    """The first three columns are a cell's row, its column and its value."""
    xlabel: str
    ylabel: str
    centre: float = 0.0

    def numbers(self) -> pd.DataFrame:
        return self.rows

    def _draw(self, ax: Axes) -> None:
        down, across, value = self.rows.columns[:3]
        grid = self.rows.pivot(index=down, columns=across, values=value)
        values = grid.to_numpy(float)
        reach = np.abs(values - self.centre)[np.isfinite(values)].max(initial=MIN_COLOUR_REACH)
        low, high = self.centre - reach, self.centre + reach
        image = ax.imshow(values, "RdBu", aspect="auto", interpolation="none", vmin=low, vmax=high)
        ax.set(facecolor=UNDEFINED, xlabel=self.xlabel, ylabel=self.ylabel)
        scale = ax.inset_axes((1.04, 0, 0.05, 1))
        ax.figure.colorbar(
            image, cax=scale, label=self.quantity, ticks=[low, self.centre, high], format="%.2f"
        )
        for axis, labels, most in ((ax.xaxis, grid.columns, 6), (ax.yaxis, grid.index, MAX_TICKS)):
            is_text = isinstance(labels[0], str)
            step = -(-len(labels) // (MAX_TICKS if is_text else most))
            texts = [literal(label, 14) if is_text else f"{label:.0f}" for label in labels[::step]]
            axis.set_ticks(range(0, len(labels), step), texts)
        if isinstance(grid.columns[0], str) and sum(map(len, grid.columns)) > 20:
            for label in ax.get_xticklabels():
                label.set(rotation=35, ha="right", rotation_mode="anchor")
        if values.size <= MAX_NUMBERED_CELLS and values.shape[1] <= 5:
            for (row, column), cell in np.ndenumerate(values):
                if np.isfinite(cell):
                    colour = WHITE if abs(cell - self.centre) > 0.6 * reach else BLACK
                    ax.text(column, row, f"{cell:.2f}", ha="center", va="center", color=colour)


@dataclass(frozen=True, eq=False)
class Fan(Chart):
    """Pairs of arrows from one point, with a ring for each pair."""

    rows: pd.DataFrame
    """`depth`, `degrees` with its `low` and `high`, and `length_ratio`."""

    def numbers(self) -> pd.DataFrame:
        return self.rows

    @property
    def size(self) -> tuple[float, float]:
        return FIGURE_WIDTH, PLOT_HEIGHT + 2 * LEGEND_ROW_HEIGHT

    def _draw(self, ax: Axes) -> None:
        handles: list[Artist] = []
        for ring, (row, colour) in enumerate(zip(self.rows.itertuples(), PALETTE, strict=False), 1):
            half, *bounds = np.radians([row.degrees, row.low, row.high]) / 2
            arc = np.linspace(-half, half, 20)
            ax.plot(ring * np.cos(arc), ring * np.sin(arc), ":", color=colour, lw=1)
            for sign, length, style in ((-1, ring, "--o"), (1, ring * row.length_ratio, "-o")):
                x, y = length * np.cos([half, *bounds]), sign * length * np.sin([half, *bounds])
                [line] = ax.plot([0, x[0]], [0, y[0]], style, color=colour, markevery=[1], ms=4)
                ax.fill([0, *x[1:]], [0, *y[1:]], color=colour, alpha=BAND_OPACITY, lw=0)
            handles.append(line)
        ax.set_aspect("equal", adjustable="datalim")
        ax.set(xlabel="The direction that both share", ylabel="← wrong answer | right answer →")
        ax.set(xticks=[], yticks=[])
        labels = [f"depth {row.depth:.2f}: {row.degrees:.0f}°" for row in self.rows.itertuples()]
        legend_below(ax, handles, labels)
