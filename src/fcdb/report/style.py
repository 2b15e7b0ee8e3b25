"""What the figures have in common."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from fcdb.terminal import printable

# Okabe and Ito's palette, which stays distinct under colour blindness.
BLUE, VERMILLION, GREEN, ORANGE, PURPLE, SKY = (
    "#0072B2",
    "#D55E00",
    "#009E73",
    "#E69F00",
    "#CC79A7",
    "#56B4E9",
)
GREY, BLACK = "#777777", "#000000"
PALETTE = (BLUE, VERMILLION, GREEN, ORANGE, PURPLE, SKY)
FIGURE_SIZE = (5.6, 4.0)
MAX_LABEL_CHARACTERS = 24
MAX_NUMBERED_CELLS = 36
# A scale that shrank to fit would paint noise in the strongest colours.
MIN_COLOUR_REACH = 0.25


def literal(text: str) -> str:
    r"""A user's text as a label. Two dollar signs would otherwise make it a formula.

    >>> print(literal("$5 or $6"))
    \$5 or \$6
    """
    shown = text if len(text) <= MAX_LABEL_CHARACTERS else text[: MAX_LABEL_CHARACTERS - 1] + "…"
    return printable(shown).replace("$", r"\$")


def band(
    ax: Axes, curve: pd.DataFrame, colour: str, label: str, value: str = "mean", **line: Any
) -> None:
    """A curve over depth, with its interval."""
    ax.plot(curve["depth"], curve[value], color=colour, label=label, **line)
    ax.fill_between(curve["depth"], curve["low"], curve["high"], color=colour, alpha=0.18, lw=0)


def finish(ax: Axes, title: str, ylabel: str, chance: float | None = None) -> Axes:
    if chance is not None:
        ax.axhline(chance, color=GREY, lw=0.8, ls=":", zorder=0)
    ax.set(xlabel="Depth (0 = embedding, 1 = last block)", ylabel=ylabel, xlim=(0, 1))
    ax.set_title(title, fontsize=11)
    ax.spines[["top", "right"]].set_visible(False)
    legend_below(ax)
    return ax


def legend_below(ax: Axes) -> None:
    ax.legend(loc="upper center", bbox_to_anchor=(0.5, -0.2), ncols=3, frameon=False, fontsize=8)


def heat_map(ax: Axes, grid: pd.DataFrame, title: str, quantity: str, centre: float = 0.0) -> Axes:
    """Blue above `centre` and red below it. An undefined cell is grey."""
    values = grid.to_numpy(float)
    reach = np.abs(values - centre)[np.isfinite(values)].max(initial=MIN_COLOUR_REACH)
    limits = {"vmin": centre - reach, "vmax": centre + reach}
    image = ax.imshow(values, cmap="RdBu", aspect="auto", interpolation="none", **limits)
    ax.set_facecolor("#bbbbbb")
    ax.figure.colorbar(image, ax=ax, label=quantity)
    for axis, labels in ((ax.xaxis, grid.columns), (ax.yaxis, grid.index)):
        is_text = isinstance(labels[0], str)
        step = 1 if is_text else -(-len(labels) // 12)
        texts = [literal(label) if is_text else f"{label:.0f}" for label in labels[::step]]
        axis.set_ticks(range(0, len(labels), step), texts, fontsize=9 if len(texts) <= 12 else 5)
        axis.set_label_text(str(labels.name or ""))
    if isinstance(grid.columns[0], str) and len(grid.columns) > 3:
        ax.tick_params(axis="x", labelrotation=90)
    if values.size <= MAX_NUMBERED_CELLS and values.shape[1] <= 6:
        for (row, column), value in np.ndenumerate(values):
            if np.isfinite(value):
                colour = "white" if abs(value - centre) > 0.6 * reach else BLACK
                ax.text(column, row, f"{value:.2f}", ha="center", va="center", color=colour)
    ax.set_title(title, fontsize=11)
    return ax
