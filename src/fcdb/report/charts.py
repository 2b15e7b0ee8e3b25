"""The basic chart types. Each holds its data, so that its drawing and its CSV always agree."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import MaxNLocator

from fcdb.report.style import (
    BLACK,
    BLUE,
    FIGURE_WIDTH,
    FONT_POINTS,
    GREY,
    LEGEND_ROW_HEIGHT,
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
# The most labels on one axis of a heat map.
MAX_TICKS, MAX_TOKEN_TICKS, MAX_LARGE_TICKS = 10, 40, 64
# The least half-width of a diverging scale, so that noise is not drawn in the strongest colours.
MIN_COLOUR_REACH = 0.25


@dataclass(frozen=True, eq=False)
class Chart(ABC):
    """The data of one figure, with the code that draws it."""

    title: str

    @abstractmethod
    def numbers(self) -> pd.DataFrame:
        """Return the data that the chart draws, as a table."""

    @abstractmethod
    def _draw(self, ax: Axes) -> None: ...

    @property
    def size(self) -> tuple[float, float]:
        """The width and height that the chart needs, in inches."""
        return FIGURE_WIDTH, PLOT_HEIGHT

    def at(self, place: str) -> Self:
        """Return a copy whose title ends with `place`, a phrase such as "at the answer's end"."""
        return replace(self, title=f"{self.title} {place}")

    def draw(self, ax: Axes | None = None) -> Axes:
        """Draw the chart on `ax`, or on new axes of the chart's own size, and return the axes."""
        if ax is None:
            from matplotlib import pyplot

            ax = pyplot.subplots(figsize=self.size, layout="constrained")[1]
        self._draw(ax)
        # Giving `y` spares matplotlib from measuring where the title fits.
        ax.set_title(self.title, fontsize=FONT_POINTS, y=1)
        ax.spines[["top", "right"]].set_visible(False)
        return ax


class Series(NamedTuple):
    """One line, band or set of points in a `Curves` chart."""

    label: str
    rows: pd.DataFrame
    """The x column, with `value` for a line, and `low` and `high` for a band."""
    colour: str
    style: str = "-"
    """A matplotlib format string, for a line style or a marker."""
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
    """Return a `Series` of the column `value`, keeping the layer, depth, interval and count.

    `rows` is a table of results. `style` is a matplotlib format string, and `width` the line width.
    """
    kept = [c for c in ("layer", "depth", value, "low", "high", "n") if c in rows]
    return Series(label, rows[kept].rename(columns={value: "value"}), colour, style, width)


@dataclass(frozen=True, eq=False)
class Curves(Chart):
    """A chart of lines with interval bands, or of points."""

    ylabel: str
    lines: Sequence[Series]
    reference: float | None = None
    """The y value that means no effect, which is drawn as a dotted line."""
    x: str = "depth"
    xlabel: str = DEPTH
    ylim: tuple[float, float] | None = None
    shaded: tuple[float, float] | None = None
    """A range of x to shade."""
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
    """A chart with a row for each estimate, showing its interval and a reference value."""

    xlabel: str
    rows: pd.DataFrame
    """The columns `label`, `value`, `low`, `high` and `reference`."""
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


class ColourScale(NamedTuple):
    """The matplotlib colour map of a heat map, and the values at its two ends."""

    colours: str
    low: float
    high: float
    centre: float | None = None
    """The value that means no effect, if the scale diverges."""


@dataclass(frozen=True, eq=False)
class HeatMap(Chart):
    """A matrix of coloured cells, in which an undefined cell is grey.

    With a diverging scale it has the size of the report's other figures. With any other scale it
    grows, so that each row and column can be labelled.
    """

    quantity: str
    """The label of the colour bar."""
    cells: pd.DataFrame
    """The matrix. The names of its index and its columns label the axes."""
    scale: ColourScale
    rows: pd.DataFrame | None = None
    """The table that the matrix was pivoted from, which `numbers` returns if it is given."""
    tokens: Sequence[str] = ()
    """If the matrix has a row for each position, the token to show beside each position."""

    @classmethod
    def diverging(
        cls,
        title: str,
        quantity: str,
        rows: pd.DataFrame,
        xlabel: str,
        ylabel: str,
        centre: float = 0.0,
        tokens: Sequence[str] = (),
    ) -> Self:
        """Return a map that is blue above `centre` and red below it.

        `quantity` labels the colour bar. `tokens` labels the rows, if they are token positions.

        The first three columns of `rows` are each cell's row, column and value.
        """
        down, across, value = rows.columns[:3]
        cells = rows.pivot(index=down, columns=across, values=value)
        values = cells.to_numpy(float)
        reach = np.abs(values - centre)[np.isfinite(values)].max(initial=MIN_COLOUR_REACH)
        scale = ColourScale("RdBu", centre - reach, centre + reach, centre)
        cells = cells.rename_axis(index=ylabel, columns=xlabel)
        return cls(title, quantity, cells, scale, rows, tokens)

    def numbers(self) -> pd.DataFrame:
        return self.cells if self.rows is None else self.rows

    @property
    def size(self) -> tuple[float, float]:
        if self.scale.centre is None:
            n_rows, n_columns = (min(max(n, 14), MAX_LARGE_TICKS) for n in self.cells.shape)
            return 2.8 + 0.16 * n_columns, 1.8 + 0.16 * n_rows
        return FIGURE_WIDTH, max(PLOT_HEIGHT, 0.9 + 0.17 * min(len(self.tokens), MAX_TOKEN_TICKS))

    def _draw(self, ax: Axes) -> None:
        values, down, across = self.cells.to_numpy(float), self.cells.index, self.cells.columns
        colours, low, high, centre = self.scale
        image = ax.imshow(values, colours, aspect="auto", interpolation="none", vmin=low, vmax=high)
        ax.set(facecolor=UNDEFINED, xlabel=across.name, ylabel=down.name)
        has_text_columns = isinstance(across[0], str)
        if centre is None:
            extend = "max" if (values > high + 1e-6).any() else "neither"
            ax.figure.colorbar(image, ax=ax, label=self.quantity, extend=extend)
            _set_ticks(ax.xaxis, across, MAX_LARGE_TICKS, 13, 16)
            _set_ticks(ax.yaxis, down, MAX_LARGE_TICKS, 13, 16)
            ax.tick_params(labelsize=8)
            ax.tick_params("x", labelrotation=90 if has_text_columns else 0)
            return
        bar = ax.inset_axes((1.04, 0, 0.05, 1))
        ticks = [low, centre, high]
        ax.figure.colorbar(image, cax=bar, label=self.quantity, ticks=ticks, format="%.2f")
        _set_ticks(ax.xaxis, across, MAX_TICKS, 6, 14)
        _set_ticks(ax.yaxis, down, MAX_TICKS, MAX_TICKS, 14)
        if self.tokens:
            step = -(-len(down) // MAX_TOKEN_TICKS)
            labels = [f"{literal(t, 16)} {n:.0f}" for t, n in zip(self.tokens, down, strict=True)]
            ax.set_yticks(range(0, len(down), step), labels[::step])
        if has_text_columns and sum(map(len, across)) > 20:
            for label in ax.get_xticklabels():
                label.set(rotation=35, ha="right", rotation_mode="anchor")
        if values.size <= MAX_NUMBERED_CELLS and values.shape[1] <= 5:
            for (row, column), cell in np.ndenumerate(values):
                if np.isfinite(cell):
                    colour = WHITE if abs(cell - centre) > 0.6 * (high - centre) else BLACK
                    ax.text(column, row, f"{cell:.2f}", ha="center", va="center", color=colour)


def _set_ticks(
    axis: Axis, labels: pd.Index, max_texts: int, max_numbers: int, max_characters: int
) -> None:
    """Label evenly spaced cells on one axis of a heat map. Labels are texts or whole numbers.

    At most `max_texts` texts or `max_numbers` numbers are shown, and each text is shortened to
    `max_characters`.
    """
    is_text = isinstance(labels[0], str)
    step = -(-len(labels) // (max_texts if is_text else max_numbers))
    texts = [literal(x, max_characters) if is_text else f"{x:.0f}" for x in labels[::step]]
    axis.set_ticks(range(0, len(labels), step), texts)
