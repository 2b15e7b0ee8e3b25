"""Showing scored tokens in their contexts, in a notebook or a terminal."""

import re

import pandas as pd

from fcdb.analysis.token_search import CLOSING, OPENING
from fcdb.frames import PrintableFrame
from fcdb.terminal import printable_lines

# pandas writes each cell of a page on a line of its own.
_MARKED = re.compile(f"{OPENING}([^{OPENING}{CLOSING}\n]*){CLOSING}")
_HIGHLIGHT = r'<mark style="white-space: pre">\1</mark>'
# Without the second, a notebook would read the text between two dollar signs as a formula.
_DISPLAY = (
    *("display.max_colwidth", None, "display.html.use_mathjax", False),
    *("display.expand_frame_repr", False),
)


class TopTokens(PrintableFrame):
    """A DataFrame that shows each context whole, and in a notebook highlights its token."""

    def __repr__(self) -> str:
        with pd.option_context(*_DISPLAY):
            return super().__repr__()

    def _repr_html_(self) -> str | None:
        with pd.option_context(*_DISPLAY):
            page = super()._repr_html_()  # pandas has escaped every cell.
        return page and _MARKED.sub(_HIGHLIGHT, printable_lines(page))


def in_reverse_video(line: str) -> str:
    """Return a line for a terminal, with its marked token highlighted."""
    return _MARKED.sub("\x1b[7m\\1\x1b[0m", line)
