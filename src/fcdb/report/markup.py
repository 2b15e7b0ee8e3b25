"""Turning charts and texts into HTML, for the report and the explorer."""

import io
import re
import warnings
from pathlib import Path
from typing import NamedTuple

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup, escape
from matplotlib import style
from matplotlib.figure import Figure

from fcdb.report.charts import Chart
from fcdb.report.style import DARK, FONT_POINTS
from fcdb.report.table_layout import pieces

_SETTINGS = {"svg.fonttype": "none", "font.size": FONT_POINTS, "font.sans-serif": ["DejaVu Sans"]}
_NO_METADATA = dict.fromkeys(("Date", "Creator", "Format", "Type"))


class Drawing(NamedTuple):
    """A chart rendered as SVG and as PNG."""

    svg: str
    png: bytes

    @property
    def inline(self) -> Markup:
        """The SVG element to embed in a page, without the group ids that figures would share."""
        element = re.sub(r'<g id="[^"]*"', "<g", self.svg[self.svg.index("<svg") :])
        return Markup(re.sub(r"\s*\n\s*", " ", element))  # matplotlib has escaped its text.


def render(chart: Chart, name: str, dpi: int | None = None) -> Drawing:
    """Render a chart as SVG, and as PNG if `dpi` is given.

    `name` makes the SVG's clip-path ids unique in the page.
    """
    svg, png = io.StringIO(), io.BytesIO()
    # Ignore the user's style, since the dark theme can recolour only the default colours.
    with style.context(["default", _SETTINGS | {"svg.hashsalt": name}]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # A browser has more fonts.
        figure = Figure(chart.size)
        chart.draw(figure.subplots())
        figure.tight_layout(pad=0.4)
        figure.set_layout_engine(None)  # Any engine makes `savefig` draw twice.
        figure.savefig(svg, format="svg", metadata=_NO_METADATA)
        if dpi:
            figure.savefig(png, format="png", dpi=dpi, pil_kwargs={"compress_level": 3})
    return Drawing(svg.getvalue(), png.getvalue())


def _dark_rules() -> Markup:
    """Return the CSS rules that recolour the page's figures for the dark theme."""
    # No `figure` in the selector: ticks and markers are copies, in a tree of their own.
    rules = (
        f'[style*="{part}: {light}"] {{ {part}: {dark} !important; }}'
        for light, dark in DARK.items()
        for part in ("fill", "stroke")
    )
    return Markup("\n".join(rules))


def _with_code(text: str) -> Markup:
    """Escape text for HTML, and mark the parts between backticks as code."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(text))))


def _prose(text: str) -> Markup:
    """Convert fcdb's own text to HTML, with `code`, *defined terms* and [links](https://...)."""
    with_terms = re.sub(r"\*([^*]+)\*", r"<dfn>\1</dfn>", str(_with_code(text)))
    return Markup(re.sub(r"\[([^]]+)]\((https://[^)]+)\)", r'<a href="\2">\1</a>', with_terms))


def _wrappable(cell: str) -> Markup:
    """Convert a table cell to HTML that can wrap, but never inside a number or an interval."""
    parts = []
    for piece in pieces(cell):
        word = piece.rstrip(" ")
        kept = Markup("<span>{}</span>").format(word) if re.search("[- ]", word) else word
        parts += [kept, " " if word != piece else Markup("<wbr>")]
    return Markup().join(parts[:-1])


def environment(*folders: Path) -> Environment:
    """Return a loader of the templates in `folders` and of the report's, which escapes all text."""
    templates = Environment(
        loader=FileSystemLoader([*folders, Path(__file__).parent / "templates"]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"coded": _with_code, "prose": _prose, "wrappable": _wrappable}
    templates.globals["dark_rules"] = _dark_rules()
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    return templates
