"""Fitting a table to a printed page by wrapping its cells and splitting it, never by shrinking it.

Lengths are in points, for text in LaTeX's 8-point Computer Modern.
"""

import re
import textwrap
import unicodedata
from collections.abc import Iterator, Sequence
from typing import NamedTuple

COLUMN_GAP = 6
# A longer word, such as a user's id, may be broken anywhere.
MAX_WORD_CHARACTERS = 16
# A column is at least wide enough for its longest cell to fit in about this many lines.
MAX_CELL_LINES = 3
MAX_LEAST_WIDTH = 100
# The widths of characters, rounded up.
_WIDTHS = {
    " !',-.:;[]fijl|": 2.9,
    "()Irst": 3.4,
    "$*/0123456789?aceogz{}–": 4.3,
    "Sbdhknpquvxy": 4.8,
    "#%@MWm…": 8.8,
}
_OTHER_WIDTH, _WIDE_WIDTH = 6.7, 9.0
_WIDTH_OF = {char: width for chars, width in _WIDTHS.items() for char in chars}
# An interval, a mean with its spread, and a bound each stay on one line.
_FIGURE = re.compile(r"\([-+\d.%e]+ to [-+\d.%e]+\)|[-\d.]+ ± [\d.]+|< [-\d.e]+")
_WORD = re.compile(rf"(?:{_FIGURE.pattern}) ?|[^ ]+ ?| ")


class Body(NamedTuple):
    """A group of a table's rows, with an optional heading that spans all the columns."""

    heading: str
    rows: list[list[str]]


class Panel(NamedTuple):
    """A subset of a table's columns that fits the width of the page, with each column's width."""

    header: list[str]
    bodies: list[Body]
    widths: list[float]


def pieces(text: str) -> Iterator[str]:
    """Yield the parts of a text between which a line may break.

    >>> list(pieces("by -0.2 (-0.3 to +0.1)")), list(pieces("smollm2-135m-instruct"))
    (['by ', '-0.2 ', '(-0.3 to +0.1)'], ['smollm2-', '135m-', 'instruct'])
    """
    for word in _WORD.findall(text):
        if len(word.strip()) <= MAX_WORD_CHARACTERS or _FIGURE.match(word) or _is_number(word):
            yield word
            continue
        for part in filter(None, re.split(r"(?<=[-_/,])(?! )", word)):
            yield from textwrap.wrap(
                part, MAX_WORD_CHARACTERS, drop_whitespace=False, break_on_hyphens=False
            )


def _is_number(word: str) -> bool:
    return re.fullmatch(r"[-+]?[\d,.]{1,24} ?", word) is not None


def text_width(text: str) -> float:
    """Return the approximate printed width of a text, in points."""
    return sum(_WIDTH_OF.get(char) or _other_width(char) for char in with_minus_signs(text))


def with_minus_signs(text: str) -> str:
    """Replace the hyphen of each negative number with a minus sign."""
    return re.sub(r"(?<![^ (])-(?=\d)", "−", text)


def _other_width(char: str) -> float:
    return _WIDE_WIDTH if unicodedata.east_asian_width(char) in ("W", "F") else _OTHER_WIDTH


def count_lines(text: str, width: float) -> int:
    """Return the number of lines that a text wraps to in a column that is `width` points wide."""
    n_lines, used = 1, 0.0
    for piece in pieces(text):
        if used and used + text_width(piece.rstrip()) > width:
            n_lines, used = n_lines + 1, 0.0
        used += text_width(piece)
    return n_lines


def panels(header: Sequence[str], bodies: Sequence[Body], line: float) -> list[Panel]:
    """Split a table's columns into as few panels as possible, each at most `line` points wide.

    Each panel repeats the first column or two, which identify the rows.
    """
    columns = list(zip(header, *(row for body in bodies for row in body.rows), strict=True))
    natural = [max(map(text_width, cells)) for cells in columns]
    least = [
        max(
            min(max(map(text_width, cells), default=0) / MAX_CELL_LINES, MAX_LEAST_WIDTH),
            *(text_width(piece.rstrip()) for cell in (title, *cells) for piece in pieces(cell)),
            0,
        )
        for title, *cells in columns
    ]

    def room(chosen: list[int]) -> float:
        return line - sum(least[column] + COLUMN_GAP for column in chosen)

    # The second column tells rows apart where the first cannot, as in a table of several measures.
    is_named = all(len({row[0] for row in body.rows}) == len(body.rows) for body in bodies)
    has_room = len(columns) > 2 and room([0, 1]) > max(line / 3, max(least[2:]) + COLUMN_GAP)
    keys = [0, 1] if has_room and not is_named else [0]
    groups = [[*keys]]
    for column in range(len(keys), len(columns)):
        if len(groups[-1]) > len(keys) and room([*groups[-1], column]) < 0:
            groups.append([*keys])
        groups[-1].append(column)
    # A last panel of one column would look lost, so the last two are evened out.
    while len(groups) > 1 and room([*groups[-1], groups[-2][-1]]) >= room(groups[-2][:-1]):
        groups[-1].insert(len(keys), groups[-2].pop())
    # Cells are widened before headers, since they set the height of every row.
    unwrapped = [max(map(text_width, cells), default=0) for _, *cells in columns]
    found = []
    for group in groups:
        values = group[len(keys) :] if len(groups) > 1 else group
        kept = (
            Body(heading, [[row[c] for c in group] for row in rows if any(row[c] for c in values)])
            for heading, rows in bodies
        )
        widths = _widths(group, room(group), least, unwrapped, natural)
        found.append(Panel([header[c] for c in group], [b for b in kept if b.rows], widths))
    return found


def _widths(group: list[int], spare: float, least: list[float], *aims: list[float]) -> list[float]:
    """Return the widths of the columns `group`, by sharing `spare` points among them.

    Each column starts at its `least` width, and grows towards each of `aims` in turn. The columns
    that need least are served first.
    """
    widths = {column: least[column] for column in group}
    for aim in aims:
        wanting = sorted(group, key=lambda column: aim[column] - widths[column])
        for n_left, column in zip(range(len(group), 0, -1), wanting, strict=True):
            given = max(min(aim[column] - widths[column], spare / n_left), 0)
            widths[column], spare = widths[column] + given, spare - given
    return list(widths.values())
