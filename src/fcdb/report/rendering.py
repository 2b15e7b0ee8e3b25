"""Drawing a chart once, for its files and for the page."""

import io
import re
import warnings
from typing import NamedTuple

from markupsafe import Markup
from matplotlib import style
from matplotlib.figure import Figure

from fcdb.report.charts import Chart
from fcdb.report.style import DARK, FONT_POINTS

PRINT_DPI = 300
_SETTINGS = {"svg.fonttype": "none", "font.size": FONT_POINTS, "font.sans-serif": ["DejaVu Sans"]}
_NO_METADATA = dict.fromkeys(("Date", "Creator", "Format", "Type"))


class Drawing(NamedTuple):
    svg: str
    png: bytes

    @property
    def inline(self) -> Markup:
        """The SVG as part of a page, without the ids that every figure has alike."""
        element = re.sub(r'<g id="[^"]*"', "<g", self.svg[self.svg.index("<svg") :])
        return Markup(re.sub(r"\s*\n\s*", " ", element))  # matplotlib has escaped its text.


def render(chart: Chart, name: str) -> Drawing:
    """Draw a chart. `name` keeps the ids of its clip paths apart from other figures'."""
    svg, png = io.StringIO(), io.BytesIO()
    # From the defaults, since the dark theme knows only those colours.
    with style.context(["default", _SETTINGS | {"svg.hashsalt": name}]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # A browser has more fonts.
        figure = Figure(chart.size)
        chart.draw(figure.subplots())
        figure.tight_layout(pad=0.4)
        figure.set_layout_engine(None)  # Any engine makes `savefig` draw twice.
        figure.savefig(svg, format="svg", metadata=_NO_METADATA)
        figure.savefig(png, format="png", dpi=PRINT_DPI, pil_kwargs={"compress_level": 3})
    return Drawing(svg.getvalue(), png.getvalue())


def dark_rules() -> Markup:
    """Return the CSS that recolours the figures in the page."""
    # No `figure` in the selector: ticks and markers are copies, in a tree of their own.
    rules = (
        f'[style*="{part}: {light}"] {{ {part}: {dark} !important; }}'
        for light, dark in DARK.items()
        for part in ("fill", "stroke")
    )
    return Markup("\n".join(rules))
