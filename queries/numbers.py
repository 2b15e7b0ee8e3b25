"""Parse a spreadsheet's text columns as numbers, in various locales and with missing values."""

import re
import warnings
from collections.abc import Collection, Sequence
from contextlib import suppress
from decimal import Decimal
from itertools import islice
from typing import Any

from fcdb.errors import QuerySetError, spelled
from fcdb.queries.cells import as_text, comparable, plain_name
from fcdb.queries.roles import DecimalMark, UserMap, as_options

# What R, pandas, SQL and spreadsheets write in place of a number, in lower case.
_MISSING = frozenset(
    {"", "-", "--", "–", "—", "?", ".", "na", "n/a", "n.a.", "<na>", "nan", "null", "none", "\\n"}
    | {"-nan", "#n/a", "#div/0!", "#value!", "#num!", "#ref!"}
)
_INFINITY = re.compile(r"[+-]?inf(inity)?", re.IGNORECASE)
# Accountants write (3.50) or 3.50-. Without decimals, these are more likely labels or ranges.
_ACCOUNTING_NEGATIVE = re.compile(r"\((\d[\d., ]*[.,]\d+)\)|(\d[\d., ]*[.,]\d+)-")
# No-break spaces, the minus sign, and full-width digits and punctuation.
_PLAIN_FORMS = dict.fromkeys((0xA0, 0x2009, 0x202F), " ") | {0x2212: "-"}
_PLAIN_FORMS |= {code: chr(code - 0xFEE0) for code in range(0xFF01, 0xFF1A)}
_UNITS = "$€£¥₹%"
_UNIT = re.compile(f" ?[{_UNITS}] ?")


def _pattern(mark: str, between_thousands: str) -> re.Pattern[str]:
    # A leading zero makes a code, such as 007.
    whole = rf"0|[1-9]\d{{0,300}}|[1-9]\d{{0,2}}(?:[{between_thousands} '’]\d{{3}}){{1,9}}"  # noqa: RUF001
    # NumPy and Fortran write a whole number as "5.", but "5," is no number.
    fraction = r"\.\d*" if mark == "." else r",\d+"
    # Without its sign, a long exponent makes a code, such as 12E345.
    exponent = r"[eE](?:[+-]?\d{1,2}|-\d{3}|\+[0-2]\d\d)"
    number = rf"(?:(?:{whole})(?:{fraction})?|[{mark}]\d+)(?:{exponent})?"
    return re.compile(rf"[+-]?{number}", re.ASCII)


_PATTERNS: dict[DecimalMark, re.Pattern[str]] = {
    "point": _pattern(".", ","),
    "comma": _pattern(",", "."),
}
_TO_PYTHON = {
    "point": str.maketrans("", "", ", '’"),  # noqa: RUF001
    "comma": str.maketrans(",", ".", ". '’"),  # noqa: RUF001
}


class _Spelled:
    """A number that prints as it was written, so that 1.50 keeps its zero in a prompt."""

    written: str

    def __str__(self) -> str:
        return self.written


class _SpelledInt(_Spelled, int):
    pass


class _SpelledFloat(_Spelled, float):
    pass


def is_missing(cell: Any) -> bool:
    """Return whether a cell is empty or holds a missing-value marker such as NA."""
    return cell is None or (isinstance(cell, str) and cell.strip().lower() in _MISSING)


def is_number(cell: Any) -> bool:
    """Return whether a cell is an int, a float or a Decimal, and not a boolean."""
    return isinstance(cell, int | float | Decimal) and not isinstance(cell, bool)


def parse_number(written: str, mark: DecimalMark) -> int | float:
    """Return the number that a text spells with this decimal mark, or raise ValueError.

    >>> parse_number("1.25E+01", "point"), parse_number("1.234,50 €", "comma")
    (12.5, 1234.5)
    """
    text = _UNIT.sub("", written.translate(_PLAIN_FORMS), count=1).strip()
    if negative := _ACCOUNTING_NEGATIVE.fullmatch(text):
        text = f"-{negative[1] or negative[2]}"
    if not (_PATTERNS[mark].fullmatch(text) or _INFINITY.fullmatch(text)):
        raise ValueError(written)
    text = text.translate(_TO_PYTHON[mark])
    number = int(text) if text.lstrip("+-").isdigit() else float(text)
    if str(number) == written:
        return number
    result = _SpelledInt(number) if isinstance(number, int) else _SpelledFloat(number)
    result.written = written
    return result


def is_same_cell(first: Any, second: Any) -> bool:
    """Return whether two cells are equal, ignoring whether each was read as text or a number.

    >>> is_same_cell("2.50", 2.5), is_same_cell("NA", None), is_same_cell("2.50", "2.5")
    (True, True, False)
    """
    if first is None or second is None:
        return is_missing(first) and is_missing(second)
    if is_number(first) and is_number(second):
        return first == second or as_text(float(first)) == as_text(float(second))
    for text, number in ((first, second), (second, first)):
        if isinstance(text, str) and is_number(number):
            return any(is_same_cell(read, number) for [read] in _readings([text]).values())
    return as_text(comparable(first)) == as_text(comparable(second))


def read_number_columns(
    source: str,
    rows: Sequence[tuple[str, dict[str, Any]]],
    separator: str | None,
    user: UserMap,
    skip: Collection[str] = (),
) -> None:
    """Convert to numbers, in place, each column that holds only numbers and missing values.

    `rows` are pairs of a location in the file and a row. Other columns stay text, which is
    stripped, with None for a blank. The columns in `skip` are not changed. `separator` is the
    file's delimiter, where ";" suggests decimal commas. Raise QuerySetError if a column's decimal
    mark is ambiguous or conflicts with `user.decimal`.
    """
    names = dict.fromkeys(name for _, row in rows for name in row if name not in skip)
    texts = {name: [row.get(name, "").strip() or None for _, row in rows] for name in names}
    readings = {n: _readings(texts[n]) for n in names if plain_name(n) not in user.verbatim}
    # Spreadsheets separate cells with semicolons because their locale has decimal commas.
    has_decimal_commas = separator == ";" and any([*of] == ["comma"] for of in readings.values())
    for name in names:
        column, found = texts[name], readings.get(name, {})
        if user.decimal in found:
            column = found[user.decimal]
        elif name in readings and _is_ambiguous(column, found, user.decimal, has_decimal_commas):
            raise _ambiguity(source, name, [place for place, _ in rows], column)
        elif found:
            column = next(iter(found.values()))
        elif name in readings:
            _warn_of_stray_words(source, name, [place for place, _ in rows], column)
        for (_, row), value in zip(rows, column, strict=True):
            row[name] = value


def _readings(column: Sequence[str | None]) -> dict[DecimalMark, list[Any]]:
    """Parse a column as numbers under each decimal mark, and return the readings that succeed."""
    found: dict[DecimalMark, list[Any]] = {}
    for mark in _PATTERNS:
        with suppress(ValueError):
            found[mark] = [None if is_missing(c) else parse_number(str(c), mark) for c in column]
    written = "".join(filter(None, column)) if found else ""
    # Prices in several currencies are not one quantity.
    has_one_unit = sum(unit in written for unit in _UNITS) <= 1
    return found if has_one_unit and not all(map(is_missing, column)) else {}


def _is_ambiguous(
    column: Sequence[str | None],
    found: dict[DecimalMark, list[Any]],
    mark: DecimalMark | None,
    has_decimal_commas: bool,
) -> bool:
    if not found:  # It may mix the two marks.
        cells = (cell for cell in column if not is_missing(cell))
        return all(_readings([cell]) for cell in cells) and _mixes_marks(column)
    if mark is not None:  # The column does not fit the mark that was given.
        return True
    if len(found) == 1:  # 1,5 could also be a list of two labels.
        return "comma" in found and not has_decimal_commas
    has_commas = any("," in cell for cell in filter(None, column))
    return found["point"] != found["comma"] and (has_commas or has_decimal_commas)


def _warn_of_stray_words(
    source: str, name: str, places: Sequence[str], column: Sequence[str | None]
) -> None:
    """Warn if a column is all numbers, except for at most a tenth of its non-missing cells."""
    cells = zip(places, column, strict=True)
    words = ((p, cell) for p, cell in cells if not is_missing(cell) and not _readings([cell]))
    most = sum(not is_missing(cell) for cell in column) // 10
    few = list(islice(words, most + 1))
    if 0 < len(few) <= most:
        place, cell = few[0]
        message = (
            f"In {source}, column {name!r} is read as text and not as numbers, because of "
            f"{cell!r:.40} ({place}). Correct such cells, or give {as_options({'verbatim': name})}."
        )
        warnings.warn(spelled(message), stacklevel=1)


def _mixes_marks(column: Sequence[str | None]) -> bool:
    only = {tuple(_readings([cell])) for cell in column}
    return {("point",), ("comma",)} <= only


def _ambiguity(
    source: str, name: str, places: Sequence[str], column: Sequence[str | None]
) -> QuerySetError:
    cells = [(place, cell) for place, cell in zip(places, column, strict=True) if cell]
    examples = (next(((p, c) for p, c in cells if mark in c), None) for mark in ",.")
    shown = " and ".join(f"{cell[:40]!r} ({place})" for place, cell in filter(None, examples))
    return QuerySetError(
        f"In {source}, the numbers in column {name!r} are ambiguous, such as {shown}. Write them "
        "all with a decimal point and no other separator, or say how to read them:\n"
        "  `--map decimal=comma`  1.234,5 is 1234.5\n"
        "  `--map decimal=point`  1,234.5 is 1234.5\n"
        f"  {as_options({'verbatim': name})}  the column is text"
    )
