"""Choosing the type in which a user's column is stored, and converting its values to that type."""

from collections.abc import Sequence
from typing import Any, Literal

import pyarrow as pa

from fcdb.queries.cells import as_text
from fcdb.queries.numbers import is_missing, is_number

Kind = Literal["bool", "int", "float", "text", "missing"]


def kind_of(value: Any) -> Kind:
    if isinstance(value, bool):
        return "bool"
    if isinstance(value, int):
        return "int" if abs(value) < 2**53 else "text"  # A float cannot hold a larger integer.
    if is_number(value):
        return "float"
    return "missing" if is_missing(value) else "text"


def column_type(kinds: set[Kind], stored: pa.DataType | None) -> pa.DataType | None:
    """Return the type for a column's new values, or None if they are all NULL.

    Numbers and booleans keep their type, and a marker such as NA among them becomes NULL. Anything
    else is text. A column that is already stored as text stays text, so that it remains one column
    in SQL.
    """
    values = kinds - {"missing"}
    if not kinds or (not values and stored not in (None, pa.string())):
        return None
    if stored == pa.string() or not values:
        return pa.string()
    if values == {"bool"}:
        return pa.bool_()
    if values <= {"int", "float"}:
        return pa.float64() if "float" in values else pa.int64()
    return pa.string()


def stored_value(value: Any, kind: pa.DataType) -> Any:
    if kind == pa.string():
        return as_text(value)
    if is_missing(value):
        return None
    return float(value) if kind == pa.float64() else value


def typed_array(values: Sequence[Any]) -> pa.Array:
    """Return a column's values in the type that an ingest would give them."""
    kinds = {kind_of(value) for value in values if value is not None}
    kind = column_type(kinds, None) or pa.null()
    return pa.array(
        [None if value is None else stored_value(value, kind) for value in values], kind
    )
