"""Formatting numbers for table cells, and exporting tables as CSV and LaTeX."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd

from fcdb.report.table_layout import (
    COLUMN_GAP,
    Body,
    Panel,
    count_lines,
    panels,
    pieces,
    text_width,
    with_minus_signs,
)
from fcdb.terminal import printable, spreadsheet_safe

Cells = list[list[str]]
NO_VALUE = "–"
# The text block of LaTeX's `article`, in points. Most journals' is larger.
LINE_WIDTH, PAGE_HEIGHT = 345, 550
FONT_SIZE, LINE_HEIGHT, CAPTION_SIZE, CAPTION_LINE_HEIGHT = 8, 10, 10, 12
# LaTeX stops if too many tables are waiting for a place on a page.
MAX_WAITING_TABLES = 16
_LATEX = str.maketrans(
    {char: f"\\{char}" for char in "&%$#_{}"}
    # After the \\ that ends a row, these would be read as its options.
    | {char: f"{{{char}}}" for char in "[]*"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "–": "--",
        "…": r"\dots{}",
        "−": "$-$",
        "±": r"$\pm$",
        "≤": r"$\le$",
        "κ": r"$\kappa$",
        "σ": r"$\sigma$",
        "δ": r"$\delta$",
        "α": r"$\alpha$",
    }
)


def number(value: Any, form: str = ".2f") -> str:
    """Return a number as text, with no minus sign if it rounds to zero.

    >>> number(-0.001), number(-0.001, "+.2f"), number(None)
    ('0.00', '+0.00', '–')
    """
    sign = "+" if form.startswith("+") else ""
    return NO_VALUE if pd.isna(value) else format(value, f"{sign}z{form.removeprefix('+')}")


def spread(mean: float, sd: float, form: str = ".2f") -> str:
    """Format a mean and a standard deviation as "mean ± sd"."""
    return NO_VALUE if pd.isna(mean) else f"{number(mean, form)} ± {number(sd, form)}"


def interval(value: float | None, low: float | None, high: float | None, form: str = ".2f") -> str:
    """Format an estimate, followed by its interval if it has one.

    >>> interval(0.5, 0.25, 0.75, ".0%"), interval(0.5, None, None)
    ('50% (25% to 75%)', '0.50')
    """
    if pd.isna(value) or pd.isna(low):
        return number(value, form)
    return f"{number(value, form)} ({number(low, form)} to {number(high, form)})"


def to_csv(rows: pd.DataFrame, digits: int | None = None) -> str:
    """Return rows as CSV, escaped so that a spreadsheet reads no cell as a formula.

    If `digits` is given, floats are rounded to that many significant digits.
    """
    cells = rows.astype(object).where(rows.notna(), None).to_numpy().tolist()
    if digits:
        cells = [[float(f"{c:.{digits}g}") if type(c) is float else c for c in r] for r in cells]
    text = io.StringIO()
    csv.writer(text).writerows(map(spreadsheet_safe, row) for row in [list(rows.columns), *cells])
    return "\ufeff" + text.getvalue()  # Without a byte-order mark, Excel garbles κ and ±.


def latex_text(text: str) -> str:
    r"""Escape text so that LaTeX prints it literally.

    >>> print(latex_text(r"50% of \input{x}"))
    50\% of \textbackslash{}input\{x\}
    """
    return printable(text).translate(_LATEX)


def to_latex(title: str, note: str, header: Sequence[str], *bodies: Body) -> str:
    """Return a table in 8-point type, with a rule after its header and each body.

    Cells wrap to fit the line. A table that is still too wide, or too long for a page, becomes
    several, each with the header and the columns that name its rows. The caption is `title`
    followed by `note`. Each of `bodies` is a group of rows with an optional heading.
    """
    header = [printable(cell) for cell in header]
    bodies = tuple(
        Body(printable(heading), [[printable(cell) for cell in row] for row in rows])
        for heading, rows in bodies
    )
    first_caption = f"{title}. {note}"
    # Every part leaves room for the longest caption, and for the space around it.
    n_caption_lines = 1 + count_lines(first_caption, LINE_WIDTH * FONT_SIZE / CAPTION_SIZE)
    n_lines = (PAGE_HEIGHT - CAPTION_LINE_HEIGHT * (n_caption_lines + 2)) // LINE_HEIGHT
    parts = panels(header, bodies, LINE_WIDTH)
    tables = [_tabular(page) for panel in parts for page in _pages(panel, n_lines)]
    lines = []
    for n, table in enumerate(tables, 1):
        part = f", part {n} of {len(tables)}" if len(tables) > 1 else ""
        caption = f"{title}{part}. {note}" if n == 1 else f"{title}{part}."
        lines += [r"\begin{table*}[tp]", r"\centering", rf"\caption{{{latex_text(caption)}}}"]
        lines += [rf"\smallskip\fontsize{{{FONT_SIZE}}}{{{LINE_HEIGHT}}}\selectfont"]
        lines += [rf"\setlength{{\tabcolsep}}{{{COLUMN_GAP / 2:g}pt}}", *table, r"\end{table*}", ""]
        if n % MAX_WAITING_TABLES == 0:
            lines.append(r"\clearpage")
    return "\n".join(lines)


def _pages(panel: Panel, n_lines: int) -> Iterator[Panel]:
    """Split a panel into pages of `n_lines` lines. A continued group repeats its heading."""

    def height(row: list[str]) -> int:
        return max(map(count_lines, row, panel.widths))

    page, used = list[Body](), height(panel.header)
    for heading, rows in panel.bodies:
        above = count_lines(heading, _heading_width(panel, heading)) if heading else 0
        whole = above + sum(map(height, rows))
        for n, row in enumerate(rows):
            # A short body moves to the next page whole.
            needed = height(row) if n else whole if whole < n_lines / 4 else above + height(row)
            if page and used + needed > n_lines:
                yield panel._replace(bodies=page)
                page, used = [], height(panel.header)
            if not n or not page:
                page.append(Body(heading, []))
                used += above
            page[-1].rows.append(row)
            used += height(row)
    yield panel._replace(bodies=page)


def _heading_width(panel: Panel, heading: str) -> float:
    """Return the width for a heading: that of all the columns, or more if the heading needs it."""
    columns = sum(panel.widths) + COLUMN_GAP * (len(panel.widths) - 1)
    return max(columns, min(text_width(heading), LINE_WIDTH - COLUMN_GAP))


def _tabular(panel: Panel) -> list[str]:
    """Return the lines of a LaTeX `tabular` environment for one panel."""
    columns = zip(panel.header, *(row for body in panel.bodies for row in body.rows), strict=True)
    widths = [
        width if max(map(text_width, cells)) > width + 0.01 else None
        for cells, width in zip(columns, panel.widths, strict=True)
    ]
    lines = [rf"\begin{{tabular}}{{{''.join(map(_column_type, widths))}}}", r"\hline"]
    for heading, rows in [Body("", [panel.header]), *panel.bodies]:
        texts = [" & ".join(map(_latex_cell, row, widths)) for row in rows]
        if heading:
            room = _heading_width(panel, heading)
            width = room if text_width(heading) > room else None
            spanning = rf"\multicolumn{{{len(widths)}}}{{{_column_type(width)}}}"
            texts.insert(0, rf"{spanning}{{\slshape {_latex_cell(heading, width)}}}")
        # `\raggedright` redefines the usual end of a row.
        lines += [rf"{text} \tabularnewline" for text in texts] + [r"\hline"]
    return [*lines, r"\end{tabular}"]


def _column_type(width: float | None) -> str:
    """Return a LaTeX column specification: wrapped at `width`, or unwrapped if that is None."""
    return "l" if width is None else f"p{{{width:.1f}pt}}"


def _latex_cell(text: str, width: float | None) -> str:
    """Return a cell as LaTeX. If it wraps at `width`, no number or interval is broken."""
    if width is None or not text:
        return latex_text(with_minus_signs(text))
    parts = []
    for piece in pieces(text):
        word = latex_text(with_minus_signs(piece.rstrip()))
        boxed = rf"\mbox{{{word}}}" if re.search(r"[- –]", piece.rstrip()) else word
        parts += [boxed, " " if piece.endswith(" ") else r"\allowbreak{}"]
    return r"\raggedright " + "".join(parts[:-1])
