"""A table's cells as text, as CSV and as LaTeX."""

import csv
import io
from collections.abc import Sequence
from typing import Any

import pandas as pd

from fcdb.terminal import printable, spreadsheet_safe

Cells = list[list[str]]
NO_VALUE = "–"
_FIT = r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"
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
    sign = "+" * form.startswith("+")
    return NO_VALUE if pd.isna(value) else format(value, f"{sign}z{form.removeprefix('+')}")


def spread(mean: float, sd: float, form: str = ".2f") -> str:
    return NO_VALUE if pd.isna(mean) else f"{number(mean, form)} ± {number(sd, form)}"


def interval(value: float | None, low: float | None, high: float | None, form: str = ".2f") -> str:
    """Return an estimate with its interval, if it has one.

    >>> interval(0.5, 0.25, 0.75, ".0%"), interval(0.5, None, None)
    ('50% (25% to 75%)', '0.50')
    """
    if pd.isna(value) or pd.isna(low):
        return number(value, form)
    return f"{number(value, form)} ({number(low, form)} to {number(high, form)})"


def to_csv(rows: pd.DataFrame, digits: int | None = None) -> str:
    """Return rows as CSV in which no cell is a formula to a spreadsheet."""
    cells = rows.astype(object).where(rows.notna(), None).to_numpy().tolist()
    if digits:
        cells = [[float(f"{c:.{digits}g}") if type(c) is float else c for c in r] for r in cells]
    text = io.StringIO()
    csv.writer(text).writerows(map(spreadsheet_safe, row) for row in [list(rows.columns), *cells])
    return "\ufeff" + text.getvalue()  # Without the mark, Excel garbles κ and ±.


def latex_text(text: str) -> str:
    r"""Return text that LaTeX prints as it is.

    >>> print(latex_text(r"50% of \input{x}"))
    50\% of \textbackslash{}input\{x\}
    """
    return printable(text).translate(_LATEX)


def to_latex(caption: str, header: Sequence[str], *bodies: Cells) -> str:
    """Return a table that shrinks to fit the line, with a rule after its header and each body."""
    lines = [r"\begin{table} % Needs the package graphicx.", r"\centering"]
    lines += [rf"\caption{{{latex_text(caption)}}}", _FIT]
    lines += [rf"\begin{{tabular}}{{{'l' * len(header)}}}", r"\hline"]
    for body in filter(None, ([list(header)], *bodies)):
        lines += [" & ".join(map(latex_text, row)) + r" \\" for row in body] + [r"\hline"]
    return "\n".join([*lines, r"\end{tabular}}", r"\end{table}", ""])
