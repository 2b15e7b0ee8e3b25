"""Loading a query set from files or from Python objects."""

import json
import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from fcdb.errors import QuerySetError, UsageError
from fcdb.queries.cells import restore_numbers
from fcdb.queries.corpus import find_files
from fcdb.queries.formats import IsHeader, JsonNumber, Table, require_size
from fcdb.queries.mapping import (
    AS_WRITTEN,
    TEXT,
    ColumnMap,
    candidates,
    check_map,
    choose,
    fits_a_layout,
    is_plain_texts,
    list_columns,
    plain_name,
)
from fcdb.queries.misreads import require_meant_as_text
from fcdb.queries.objects import stream_object
from fcdb.queries.query_set import LabelledSet, QuerySet, RecordSet
from fcdb.queries.records import RecordStream
from fcdb.queries.schema import LabelledQuery, Row, parse_rows
from fcdb.queries.streams import RowStream, column_names, stream_file

if TYPE_CHECKING:
    import pandas as pd

QuerySource: TypeAlias = (
    "str | os.PathLike[str] | pd.DataFrame | Iterable[Mapping[str, Any]] | Iterable[str | None]"
)


def builtin_queries() -> list[LabelledQuery]:
    """Return the 300 model-written queries that ship with fcdb."""
    source = _open(Path(__file__).parent / "builtin" / "constraints", _header_tests({}))
    return sorted(_labelled_set(source, {}, ()).queries, key=lambda query: query.id)


def load_queries(
    source: "QuerySource | QuerySet | None", map: Mapping[str, str] | None = None
) -> QuerySet:
    """Return a labelled set, loaded whole, or a stream of plain texts. The opening rows decide.

    `source` is a file, a folder, a glob, a DataFrame, a Hugging Face Dataset, an iterable of dicts
    or of strings, or None for the built-in set. `map` names the columns, as in
    {"prompt": "Question"} or {"text": "body"}, where they are not recognised. With ":text" after
    its name, a column is text even if it looks like ids, indices or lists.

    >>> texts = load_queries(["The Seine flows through Paris."])
    >>> texts.kind, list(texts.queries)
    ('texts', [Record(id='q001', columns={'text': 'The Seine flows through Paris.'})])
    """
    given = {role: str(name).removesuffix(AS_WRITTEN) for role, name in (map or {}).items()}
    as_written = [role for role, name in (map or {}).items() if str(name) != given[role]]
    check_map(given)
    if source is None and given:
        raise UsageError("--map describes a file of your own. Give that with --queries.")
    if source is None:
        return LabelledSet(builtin_queries())
    if isinstance(source, QuerySet):
        return source
    opened = _open(source, _header_tests(given))
    if is_plain_texts(opened.first.columns, given):
        if TEXT not in given:
            _require_certain_header(opened.first)
        return _record_set(opened, "texts", {TEXT: TEXT} | given)
    return _labelled_set(opened, given, as_written)


def load_records(
    source: "QuerySource | RecordSet", map: Mapping[str, str] | None = None
) -> RecordSet:
    """Return a stream of any rows, each with all its columns under their own names.

    `source` is as for `load_queries`. `map` may name the column of ids, as in {"id": "key"}.

    >>> list(load_records([{"city": "Oslo", "rank": 1}]).queries)
    [Record(id='q001', columns={'city': 'Oslo', 'rank': 1})]
    """
    given = {role: str(name) for role, name in (map or {}).items()}
    if others := [role for role in given if role != "id"]:
        raise UsageError(
            f"Records keep their columns' names, so only id can be mapped. Remove {others[0]!r}."
        )
    if isinstance(source, RecordSet):
        return source
    if given:
        header_tests = [_has_column(given["id"])]
    else:
        header_tests = [*_header_tests({}), _has_column("id"), _has_a_name]
    opened = _open(source, header_tests)
    if not given:
        _require_certain_header(opened.first)
        _require_named_columns(opened.first)
    return _record_set(opened, "records", given)


@dataclass(frozen=True)
class _Source:
    name: str
    stem: str | None
    files: list[Path]
    first: RowStream
    """The first file that has rows, if any has."""
    later: Iterator[RowStream]


def _open(source: QuerySource, header_tests: Sequence[IsHeader]) -> _Source:
    if not isinstance(source, str | os.PathLike):
        stream = stream_object(source)
        return _Source(stream.name, None, [], stream, iter(()))
    path = Path(source).expanduser()
    files, stem = find_files(path)
    streams = (stream_file(file, header_tests) for file in files)
    for first in streams:
        if first.opening.rows or (first.columns and not first.opening.is_spreadsheet):
            break
    return _Source(str(path), stem, files, first, streams)


def _header_tests(given: Mapping[str, str]) -> list[IsHeader]:
    if TEXT in given:
        return [_has_column(given[TEXT])]
    return [lambda names: bool(candidates(names, given)), _has_column(TEXT)]


def _has_column(column: str) -> IsHeader:
    return lambda names: plain_name(column) in map(plain_name, names)


def _has_a_name(names: list[str]) -> bool:
    return any(name.strip(" ,;\t|") for name in names)


def _require_certain_header(stream: RowStream) -> None:
    """Raise if the header could be a row of data that happens to hold a word such as `text`."""
    above, header = stream.opening.above_header, stream.opening.header
    if len(above) >= max(len(header), 2) and not fits_a_layout(header, {}):
        raise QuerySetError(
            f"{stream.name} has two lines that could be its header: {list_columns(above)}, and "
            f"{list_columns(header)}. Remove the lines above the header, or name one of its "
            "columns with --map."
        )


def _require_named_columns(stream: RowStream) -> None:
    """Raise if the header has gaps, as a line of group titles above the real header has."""
    header = stream.opening.header
    # pandas writes its index as a first column with no name.
    unnamed = [name for name in stream.columns if name not in (*header, "column1")]
    if stream.opening.is_spreadsheet and unnamed:
        raise QuerySetError(
            f"{stream.name} has no name for {unnamed[0]} in its header, {list_columns(header)}. "
            "Name every column, and remove any lines above the header."
        )


def _record_set(
    source: _Source, kind: Literal["texts", "records"], roles: dict[str, str]
) -> RecordSet:
    records = RecordStream(chain([source.first], source.later), roles)
    if not source.first.opening.rows:
        raise QuerySetError(f"{source.name} holds no queries. Add a row for each.")
    mapping = ColumnMap("plain texts" if kind == "texts" else "records", roles)
    return RecordSet(records, kind, str(mapping), source.stem)


def _labelled_set(
    source: _Source, given: Mapping[str, str], as_written: Collection[str]
) -> LabelledSet:
    rows: list[Row] = []
    header: list[str] = []
    for stream in chain([source.first], source.later):
        if stream.columns and not fits_a_layout(stream.columns, given):
            choose(stream.name, stream.columns, given)  # It raises, before a corpus is read whole.
        if not rows and len(source.files) > 1:
            require_size(source.name, sum(f.stat().st_size for f in source.files if f.exists()))
        table = stream.read_whole()
        prefix = f"{stream.name}, " if source.files and stream.name != source.name else ""
        rows += [(prefix + place, row) for place, row in table.rows]
        header += table.header
    columns = column_names(Table(rows, header))
    # If no row could be read, their faults say more than the lack of columns does.
    column_map = choose(source.name, columns, given) if columns else None
    is_spreadsheet = source.first.opening.is_spreadsheet
    queries = parse_rows(source.name, rows, column_map, is_spreadsheet=is_spreadsheet)
    if is_spreadsheet:
        restore_numbers([query.extras for query in queries])
    else:
        _restore_json(queries)
    assert column_map is not None
    require_meant_as_text(source.name, queries, column_map, as_written)
    return LabelledSet(queries, str(column_map), source.stem)


def _restore_json(queries: list[LabelledQuery]) -> None:
    for query in queries:
        query.extras.update(_json_value(query.extras))
    # A column with any text is text in every row, also in those that a later ingest adds.
    texts = {name for q in queries for name, cell in q.extras.items() if isinstance(cell, str)}
    for query in queries:
        for name in texts & query.extras.keys():
            if type(query.extras[name]) in (int, float):
                query.extras[name] = str(query.extras[name])


def _json_value(cell: Any) -> Any:
    if isinstance(cell, dict):
        return {name: _json_value(value) for name, value in cell.items()}
    if isinstance(cell, list):
        return [_json_value(value) for value in cell]
    return json.loads(cell) if isinstance(cell, JsonNumber) else cell
