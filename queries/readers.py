"""Loading a query set from a file or from Python objects."""

import json
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from fcdb.errors import UsageError
from fcdb.queries.cells import plain_number
from fcdb.queries.formats import JsonNumber, Table, numbered, read_table
from fcdb.queries.mapping import AS_WRITTEN, OWN, candidates, check_map, choose, flattened
from fcdb.queries.misreads import require_meant_as_text
from fcdb.queries.schema import LabelledQuery, parse_rows

if TYPE_CHECKING:
    import pandas as pd

QuerySource: TypeAlias = "str | os.PathLike[str] | pd.DataFrame | Iterable[Mapping[str, Any]]"


@dataclass(frozen=True)
class QuerySet:
    queries: list[LabelledQuery]
    mapping: str = OWN
    """How its columns were read."""
    stem: str | None = None
    """Its file's name, without the folder or the suffix."""


def builtin_queries() -> list[LabelledQuery]:
    """The 300 model-written queries that ship with fcdb."""
    files = (Path(__file__).parent / "builtin").glob("*.jsonl")
    return sorted((q for file in files for q in load_queries(file).queries), key=lambda q: q.id)


def load_queries(
    source: "QuerySource | QuerySet | None", map: Mapping[str, str] | None = None
) -> QuerySet:
    """From a file, a DataFrame, a Hugging Face Dataset or a list of dicts, or the built-in set.

    `map` names the columns, as in {"prompt": "Question"}, where they are not recognised.
    With ":text" after its name, a column is text even if it looks like ids, indices or lists.
    """
    given = {role: str(name).removesuffix(AS_WRITTEN) for role, name in (map or {}).items()}
    as_written = [role for role, name in (map or {}).items() if str(name) != given[role]]
    check_map(given)
    if source is None and given:
        raise UsageError("--map describes a file of your own. Give that with --queries.")
    if source is None or isinstance(source, QuerySet):
        return source or QuerySet(builtin_queries())
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        table = read_table(path, lambda names: bool(candidates(names, given)))
        name, stem = str(path), path.stem
    else:
        table, name, stem = Table(numbered(_records(source))), "The query set", None
    records = (row for _, row in table.rows if isinstance(row, Mapping))
    found = (str(column) for row in records for column in flattened(row))
    columns = list(dict.fromkeys([*table.header, *found]))
    # If no row could be read, their faults say more than the lack of columns does.
    column_map = choose(name, columns, given) if columns else None
    queries = parse_rows(name, table.rows, column_map, is_spreadsheet=table.is_spreadsheet)
    (_restore_numbers if table.is_spreadsheet else _restore_json)(queries)
    assert column_map is not None
    require_meant_as_text(name, queries, column_map, as_written)
    return QuerySet(queries, str(column_map), stem)


def _records(source: Any) -> Iterable[Any]:
    import pandas as pd

    if isinstance(source, pd.DataFrame):
        if any(source.index.names) and not set(source.index.names) & set(source.columns):
            source = source.reset_index()
        if source.columns.has_duplicates:
            raise UsageError("The DataFrame has two columns of one name. Rename or drop one.")
        return list(source.astype(object).where(source.notna(), None).to_dict("records"))
    if isinstance(source, Mapping):
        raise UsageError(
            f"The queries are a dict, with the keys {', '.join(map(str, source))}. Give a list of "
            "rows, a DataFrame, or one split of a dataset, such as dataset['train']."
        )
    return list(source)


def _restore_numbers(queries: list[LabelledQuery]) -> None:
    """Make numbers of those of the user's own columns that hold nothing else."""
    for name in dict.fromkeys(name for query in queries for name in query.extras):
        values: list[Any] = [query.extras.get(name, "").strip() or None for query in queries]
        with suppress(ValueError):
            values = [None if text is None else plain_number(text) for text in values]
        for query, value in zip(queries, values, strict=True):
            query.extras[name] = value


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
