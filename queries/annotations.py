"""Reading the labels that `annotate` is given, as a table of keys and typed columns."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fcdb.errors import QuerySetError, UsageError
from fcdb.queries.cells import as_text, plain_name, split_names
from fcdb.queries.column_types import typed_array
from fcdb.queries.readers import load_records
from fcdb.queries.roles import Map, UserMap
from fcdb.queries.schema import RowError, plain_value

_ID_NAMES = ("query_id", "id")
_PLACES = {
    "position": "position",
    "start": "start",
    "end": "end",
    "char_start": "start",
    "char_end": "end",
}


def read_annotations(source: Any, map: Map | None) -> pa.Table:
    """Return rows of labels, from a DataFrame or anything that `load_records` reads.

    The result begins with its keys: `query_id`, and any of `run`, `position`, `start` and `end`.
    Each other column holds booleans, integers, floats or texts, and an empty cell is NULL.
    """
    user = UserMap.of(map)
    if hasattr(source, "df") and not isinstance(source, pd.DataFrame):  # A DuckDB relation.
        source = source.df()
    if isinstance(source, pd.DataFrame):
        columns = _frame_columns(source, user)
    else:
        columns = _record_columns(source, map, user)
    keys = {"query_id": columns.pop("query_id")}
    for name in list(columns):
        if plain_name(name) == "run":
            keys["run"] = _as_texts(columns.pop(name))
        elif place := _PLACES.get(plain_name(name)):
            keys.setdefault(place, columns.pop(name))
    if "position" in keys:  # A selection from `tokens` has the offsets too.
        keys = {name: cells for name, cells in keys.items() if name not in ("start", "end")}
    if ("start" in keys) != ("end" in keys):
        raise QuerySetError(
            "A span of characters needs both `start` and `end`. Add the other, or if this column "
            "is a label, rename it."
        )
    for name in keys.keys() & _PLACES:
        keys[name] = _as_offsets(name, keys[name])
    for name, cells in keys.items():
        if cells.null_count:
            row = pc.index(cells.is_null(), True).as_py() + 1
            raise QuerySetError(f"Row {row:,} of the labels has no {name}. Fill it in.")
    labels = {name: cells for name, cells in columns.items() if cells.null_count < len(cells)}
    if not labels:
        raise QuerySetError("The labels have no column with a value, apart from their keys.")
    return pa.table(keys | labels)


def _id_column(names: Sequence[str], user: UserMap) -> str:
    by_plain_name: dict[str, str] = {}
    for name in names:
        if by_plain_name.setdefault(plain_name(name), name) is not name:
            raise QuerySetError(f"The labels have two columns named {name!r}. Rename or drop one.")
    for wanted in [user.columns["id"]] if "id" in user.columns else _ID_NAMES:
        if plain_name(wanted) in by_plain_name:
            return by_plain_name[plain_name(wanted)]
    raise QuerySetError(
        f"The labels have no column of query ids, only {', '.join(names):.200}. Add `query_id`, "
        "which the table `queries` has, or name the column with `--map id=COLUMN`."
    )


def _frame_columns(frame: pd.DataFrame, user: UserMap) -> dict[str, pa.Array]:
    if user.columns.keys() - {"id"}:
        raise UsageError("For a DataFrame of labels, `--map` can only set id and ignore.")
    if any(frame.index.names) and not {*frame.index.names} & {*frame.columns}:
        # xarray calls the dimension of the ids `query`.
        frame = frame.rename_axis(index={"query": "query_id"}).reset_index()
    if frame.empty:
        raise QuerySetError("The labels have no rows or no columns. Add a row for each label.")
    names = [str(name).strip() for name in frame.columns]
    id_column = _id_column(names, user)
    ignored = {plain_name(name) for name in split_names(user.ignore or "")}
    columns = {
        name: _from_pandas(name, frame.iloc[:, number])
        for number, name in enumerate(names)
        if plain_name(name) not in ignored or name == id_column
    }
    ids = _as_texts(columns.pop(id_column))
    return columns | {"query_id": ids}


def _from_pandas(name: str, cells: pd.Series) -> pa.Array:
    """Convert a column as `typed_array` does, but at once if it has a plain type already."""
    with suppress(pa.ArrowException, OverflowError, UnicodeError):
        array = pa.chunked_array([pa.array(cells, from_pandas=True)]).combine_chunks()
        array = array.dictionary_decode() if pa.types.is_dictionary(array.type) else array
        if pa.types.is_boolean(array.type):
            return array
        if pa.types.is_floating(array.type):
            return array.cast(pa.float64())
        if pa.types.is_integer(array.type):
            array.cast(pa.float64())  # It raises for a larger integer than an ingest stores.
            return array.cast(pa.int64())
        if pa.types.is_string(array.type) or pa.types.is_large_string(array.type):
            return _without_blanks(array.cast(pa.string()))
    try:
        values = [
            plain_value(name, cell) for cell in cells.astype(object).where(cells.notna(), None)
        ]
    except RowError as fault:
        raise QuerySetError(f"In the labels, {fault}. Correct it.") from None
    return _without_blanks(typed_array(values))


def _record_columns(source: Any, map: Map | None, user: UserMap) -> dict[str, pa.Array]:
    records = list(load_records(source, map).queries)
    names = list(dict.fromkeys(name for record in records for name in record.columns))
    id_column = _id_column(names, user)
    columns = {
        name: _without_blanks(typed_array([record.columns.get(name) for record in records]))
        for name in names
        if name != id_column
    }
    # A number that was read from a spreadsheet prints as it was written, so 1.10 stays 1.10.
    ids = [record.columns.get(id_column) for record in records]
    texts = pa.array([None if id is None else as_text(id).strip() for id in ids], pa.string())
    return columns | {"query_id": _without_blanks(texts)}


def _without_blanks(cells: pa.Array) -> pa.Array:
    if not pa.types.is_string(cells.type):
        return cells
    return pc.if_else(pc.equal(cells, ""), pa.scalar(None, pa.string()), cells)


def _as_texts(cells: pa.Array) -> pa.Array:
    return pc.utf8_trim_whitespace(cells.cast(pa.string()))


def _as_offsets(name: str, cells: pa.Array) -> pa.Array:
    with suppress(pa.ArrowException):
        numbers = cells.cast(pa.int64())
        if not pa.types.is_boolean(cells.type) and (pc.min(numbers).as_py() or 0) >= 0:
            return numbers
    raise QuerySetError(
        f"The column {name!r} says which tokens are labelled, so it must hold whole numbers from "
        "0. If it is a label, rename it."
    )
