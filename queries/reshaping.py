"""Changing a stream's rows before their columns are read: unwrapping them, and ignoring some."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from fcdb.errors import QuerySetError
from fcdb.queries.files import file_format
from fcdb.queries.formats import IsHeader, Table, listed_rows
from fcdb.queries.mapping import as_options, require_columns
from fcdb.queries.paths import by_plain_name, cell_at, flattened, plain_name, split_names
from fcdb.queries.roles import UserMap
from fcdb.queries.schema import Row, RowError
from fcdb.queries.streams import RowStream, stream_rows


def reshaped(stream: RowStream, user: UserMap, is_a_row: IsHeader) -> RowStream:
    """Return the stream of the rows inside any wrapping object, without the ignored columns."""
    if (path := user.rows or _wrapped_list(stream, is_a_row)) and stream.opening.rows:
        require_columns(stream.name, stream.columns, [path])
        stream = stream_rows(
            stream.name, _inner_rows(chain(stream.opening.rows, stream.rest), path)
        )
    if user.ignore is None or not stream.opening.rows:
        return stream
    require_columns(stream.name, stream.columns, [user.ignore])
    names = {*map(plain_name, split_names(user.ignore, {*map(plain_name, stream.columns)}))}
    return _without(stream, lambda column: plain_name(column) in names)


def _wrapped_list(stream: RowStream, is_a_row: IsHeader) -> str | None:
    """Return the key under which a file that is one JSON object keeps its rows, if it does."""
    rows = stream.opening.rows
    if len(rows) != 1 or not rows[0][0].startswith("line") or stream.opening.is_spreadsheet:
        return None
    document = rows[0][1]
    if isinstance(document, RowError) or is_a_row(stream.columns):
        return None
    lists = {name: cell for name, cell in flattened(document).items() if isinstance(cell, list)}
    if len(document) == len(lists) == 1:
        return next(iter(lists))
    if file_format(Path(stream.name)) == "JSONL":  # Its one line is a row.
        return None
    # Beside other keys, a list of texts is more likely a row's own, as its choices are.
    found = [name for name, cell in lists.items() if any(isinstance(item, dict) for item in cell)]
    if len(found) > 1:
        ways = "\n".join(f"  {as_options({'rows': name})}" for name in found)
        raise QuerySetError(f"{stream.name} holds several lists of rows. Choose one:\n{ways}")
    return found[0] if found else None


def _inner_rows(rows: Iterable[Row], path: str) -> Iterator[Row]:
    for place, row in rows:
        items = row if isinstance(row, RowError) else cell_at(by_plain_name(row), path)
        if isinstance(items, list):
            yield from ((f"{place}, {item}", inner) for item, inner in listed_rows(items))
        else:
            yield place, row if isinstance(row, RowError) else RowError(f"{path} is not a list")


def _without(stream: RowStream, is_ignored: Callable[[Any], bool]) -> RowStream:
    def kept(row: Mapping[Any, Any], within: str = "") -> dict[Any, Any]:
        return {
            name: kept(cell, f"{within}{name}.") if isinstance(cell, Mapping) else cell
            for name, cell in row.items()
            if not is_ignored(f"{within}{name}")
        }

    def rows(given: Iterable[Row]) -> Iterator[Row]:
        return ((place, r if isinstance(r, RowError) else kept(r)) for place, r in given)

    def table(given: Table) -> Table:
        header = [name for name in given.header if not is_ignored(name)]
        return replace(given, rows=list(rows(given.rows)), header=header)

    return RowStream(
        stream.name, table(stream.opening), rows(stream.rest), lambda: table(stream.read_whole())
    )
