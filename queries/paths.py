"""Finding a cell in a row by its column's name, or by a dotted path into objects and lists."""

import ast
import csv
import json
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

from fcdb.queries.cells import JsonNumber, with_plain_spaces

_INDEXED = re.compile(r"(.+?)\.(-?\d+(?:\..*)?)")
_QUOTED = r"""(?:"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')"""
# NumPy prints a list with no commas, and Python would join its texts into one.
_NUMPY_LIST = re.compile(rf"\[\s*{_QUOTED}(?:\s+{_QUOTED})+\s*\]")
_NUMPY_MARKS = re.compile(rf"({_QUOTED})|array\(|,\s*dtype=\w+\)|(?<=\}})(\s+)(?=\{{)")


def plain_name(header: object) -> str:
    """A column's name, however it was typed.

    >>> plain_name(" Best Answer"), plain_name("deep-keywords")
    ('best_answer', 'deep_keywords')
    """
    text = str(header)
    if text.isascii() and text.isidentifier():  # Most are, and each row of a corpus comes here.
        return text.lower()
    return re.sub(r"(?:\s|(?<!\.)-)+", "_", with_plain_spaces(text).strip().lower())


def flattened(row: Mapping[str, Any]) -> dict[str, Any]:
    """The cells, and under dotted names those of any nested objects."""
    flat = dict(row)
    for name, value in row.items():
        if isinstance(value, Mapping):
            flat |= {f"{name}.{inner}": cell for inner, cell in flattened(value).items()}
    return flat


def by_plain_name(row: Mapping[str, Any]) -> dict[str, Any]:
    return {plain_name(name): value for name, value in flattened(row).items()}


def split_names(names: str, present: Collection[str] = ()) -> list[str]:
    """Return the columns that a text lists, as a CSV line does. It may be one column's name.

    >>> split_names('A, B,"C, or D"'), split_names("A, B", present={"a,_b"})
    (['A', 'B', 'C, or D'], ['A, B'])
    """
    if "," not in names or plain_name(names) in present:
        return [names]
    return [name for name in next(csv.reader([names], skipinitialspace=True)) if name]


def join_names(names: Sequence[str]) -> str:
    """Return the text that `split_names` takes apart."""
    if len(names) == 1:
        return names[0]
    return ",".join('"{}"'.format(n.replace('"', '""')) if "," in n else n for n in names)


def has_path(present: Collection[str], path: str) -> bool:
    """Return whether a column, or the list that a path leads into, is among these plain names."""
    indexed = _INDEXED.fullmatch(name := plain_name(path))
    return name in present or bool(indexed and indexed[1] in present)


def cell_at(cells: Mapping[str, Any], path: str) -> Any:
    """Return the value at a path in the result of `by_plain_name`, or None.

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
    """Return the list or object that a text spells in JSON or Python, or else the cell itself.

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
    literal = _NUMPY_MARKS.sub(lambda mark: mark[1] or "," * bool(mark[2]), text)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return ast.literal_eval(literal)
    return cell
