"""The colours, sizes and labels that the figures have in common."""

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.transforms import ScaledTranslation

from fcdb.terminal import printable

# Okabe and Ito's palette, which stays distinct under colour blindness.
BLUE, VERMILLION, GREEN, ORANGE, PURPLE, SKY = (
    "#0072b2",
    "#d55e00",
    "#009e73",
    "#e69f00",
    "#cc79a7",
    "#56b4e9",
)
GREY, BLACK, WHITE, UNDEFINED = "#777777", "#000000", "#ffffff", "#bbbbbb"
PALETTE = (BLUE, VERMILLION, GREEN, ORANGE, PURPLE, SKY)
# What the page's dark theme puts in a colour's place. The others show on both backgrounds.
DARK = {
    BLUE: "#4da3e8",
    VERMILLION: "#ff8442",
    GREEN: "#2fc79b",
    ORANGE: "#f2cb4b",
    SKY: "#b5e2fa",
    GREY: "#a3a9b0",
    BLACK: "#e8eaed",
    WHITE: "#15181c",
    UNDEFINED: "#5a5f66",
}

# In inches. On a phone that is 390 px wide, 10-point text is then 11 px high.
FIGURE_WIDTH, PLOT_HEIGHT, LEGEND_ROW_HEIGHT = 4.5, 3.0, 0.19
FONT_POINTS = 10
MAX_LABEL_CHARACTERS = 24
LEGEND_LINE_CHARACTERS = 34
LEGEND_DROP_INCHES = 0.45


def literal(text: str, limit: int = MAX_LABEL_CHARACTERS) -> str:
    r"""Shorten and escape a user's text for a label, so that matplotlib reads no formula in it.

    >>> print(literal("$5 or $6"))
    \$5 or \$6
    """
    shown = printable(text)
    if len(shown) > limit:  # Names often differ only at their ends.
        shown = f"{shown[: limit // 2]}…{shown[1 - limit // 2 :]}"
    return shown.replace("$", r"\$")


def legend_rows(labels: list[str]) -> int:
    """Return the number of rows in a legend, which has two columns if the labels fit."""
    half = -(-len(labels) // 2)
    widths = (max(map(len, column), default=0) for column in (labels[:half], labels[half:]))
    return half if sum(widths) <= LEGEND_LINE_CHARACTERS else len(labels)


def legend_below(ax: Axes, handles: list[Artist], labels: list[str]) -> None:
    """Add a legend under the axes."""
    drop = ScaledTranslation(0, -LEGEND_DROP_INCHES, ax.figure.dpi_scale_trans)
    legend = ax.legend(
        handles,
        # Before 3.10, matplotlib leaves out a label that begins with an underscore.
        [label.replace("_", "-") for label in labels],
        loc="upper center",
        bbox_to_anchor=(0.45, 0),
        bbox_transform=ax.transAxes + drop,
        ncols=1 if legend_rows(labels) == len(labels) else 2,
        frameon=False,
        fontsize=FONT_POINTS,
        handlelength=1.8,
        columnspacing=1,
        labelspacing=0.3,
        borderpad=0,
    )
    for text, label in zip(legend.texts, labels, strict=True):
        text.set_text(label)
