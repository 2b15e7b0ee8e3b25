"""Convert the values in a row's cells, and find cells by column name or dotted path."""

import ast
import csv
import json
import math
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

# No-break, fixed-width and narrow spaces. The ideographic space is ordinary in its scripts.
_SPACES = (0xA0, *range(0x2000, 0x200B), 0x202F, 0x205F)
# NUL, the soft hyphen, zero-width space, word joiner and byte-order mark. The zero-width joiner
# and non-joiner stay, because Persian words and emoji are spelled with them.
_INVISIBLE = (0, 0xAD, 0x200B, 0x2060, 0xFEFF)
_PLAIN_SPACES = dict.fromkeys(_SPACES, " ") | dict.fromkeys(_INVISIBLE, "")

_INDEXED = re.compile(r"(.+?)\.(-?\d+(?:\..*)?)")
_QUOTED = r"""(?:"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')"""
# NumPy prints a list with no commas, and Python would join its texts into one.
_NUMPY_LIST = re.compile(rf"\[\s*{_QUOTED}(?:\s+{_QUOTED})+\s*\]")
_NUMPY_MARKS = re.compile(rf"({_QUOTED})|array\(|,\s*dtype=\w+\)|(?<=\}})(\s+)(?=\{{)")


class JsonNumber(str):
    """A JSON number kept as its original text, so that an answer such as 1.50 keeps its zero."""


def with_plain_spaces(text: str) -> str:
    """Replace unusual spaces with ordinary ones, and remove zero-width characters."""
    return text.translate(_PLAIN_SPACES)


def _plain_number(text: str) -> int | float:
    """Parse a number, or raise ValueError if it would print differently, as 007 and 1.50 do."""
    number = int(text) if text.lstrip("-").isdigit() else float(text)
    if str(number) != text or (isinstance(number, float) and not math.isfinite(number)):
        raise ValueError(text)
    return number


def as_text(value: Any) -> str:
    """Return a cell's value as text. Lists, dicts and booleans become JSON."""
    if isinstance(value, dict | list | tuple | bool):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)


def comparable(value: Any) -> Any:
    """Normalise a number that may be an int, a float or a string, so that cells compare equal.

    A string that would print differently as a number, and any other value, is left unchanged.

    >>> [comparable(value) for value in (9, "9", 9.0, "09")]
    [9, 9, 9, '09']
    """
    if isinstance(value, str):
        with suppress(ValueError):
            value = _plain_number(value)
    return int(value) if isinstance(value, float) and value.is_integer() else value


def plain_name(header: object) -> str:
    """Normalise a column name to lower case, with underscores for spaces and hyphens.

    >>> plain_name(" Best Answer"), plain_name("deep-keywords")
    ('best_answer', 'deep_keywords')
    """
    text = str(header)
    if text.isascii() and text.isidentifier():  # A fast path, since this runs for every row.
        return text.lower()
    return re.sub(r"(?:\s|(?<!\.)-)+", "_", with_plain_spaces(text).strip().lower())


def flattened(row: Mapping[str, Any]) -> dict[str, Any]:
    """Return a row's cells, plus the cells of its nested objects under dotted names."""
    flat = dict(row)
    for name, value in row.items():
        if isinstance(value, Mapping):
            flat |= {f"{name}.{inner}": cell for inner, cell in flattened(value).items()}
    return flat


def by_plain_name(row: Mapping[str, Any]) -> dict[str, Any]:
    """Return a row's cells, including nested ones, keyed by their normalised names."""
    return {plain_name(name): value for name, value in flattened(row).items()}


def split_names(names: str, present: Collection[str] = ()) -> list[str]:
    """Split a comma-separated list of column names, unless it is itself a name in `present`.

    >>> split_names('A, B,"C, or D"'), split_names("A, B", present={"a,_b"})
    (['A', 'B', 'C, or D'], ['A, B'])
    """
    if "," not in names or plain_name(names) in present:
        return [names]
    return [name for name in next(csv.reader([names], skipinitialspace=True)) if name]


def join_names(names: Sequence[str]) -> str:
    """Join column names with commas, quoting as needed. This is the inverse of `split_names`."""
    if len(names) == 1:
        return names[0]
    return ",".join('"{}"'.format(n.replace('"', '""')) if "," in n else n for n in names)


def has_path(present: Collection[str], path: str) -> bool:
    """Return whether `path` names a column in `present`, or indexes into one, as "turns.0" does.

    `present` holds names that `plain_name` has normalised.
    """
    name = plain_name(path)
    indexed = _INDEXED.fullmatch(name)
    return name in present or bool(indexed and indexed[1] in present)


def cell_at(cells: Mapping[str, Any], path: str) -> Any:
    """Return the value at a dotted path, or None. `cells` is a result of `by_plain_name`.

    >>> cell_at({"turns": [{"text": "a"}, {"text": "b"}]}, "turns.-1.text")
    'b'
    """
    name = plain_name(path)
    if name in cells or not (indexed := _INDEXED.fullmatch(name)):
        return cells.get(name)
    entries, (index, _, rest) = structured(cells.get(indexed[1])), indexed[2].partition(".")
    entries = entries if isinstance(entries, list | tuple) else [entries]
    entry = entries[int(index)] if -len(entries) <= int(index) < len(entries) else None
    return cell_at(by_plain_name({"_": entry}), f"_.{rest}") if rest else entry


def structured(cell: Any) -> Any:
    """Parse a cell that holds a JSON or Python list or dict. Return any other cell unchanged.

    >>> structured("['a', 'b']"), structured("['a' 'b']"), structured("[a]")
    (['a', 'b'], ['a', 'b'], '[a]')
    """
    if hasattr(cell, "tolist"):
        return cell.tolist()
    if not isinstance(cell, str) or not (text := cell.strip()).startswith(("[", "{")):
        return cell
    if _NUMPY_LIST.fullmatch(text):
        text = f"[{', '.join(re.findall(_QUOTED, text))}]"
    with suppress(ValueError, RecursionError):
        return json.loads(text, parse_float=JsonNumber)
    literal = _NUMPY_MARKS.sub(lambda mark: mark[1] or ("," if mark[2] else ""), text)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return ast.literal_eval(literal)
    return cell
