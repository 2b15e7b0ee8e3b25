"""Reading query sets from files and from Python objects."""

import csv
import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO, TypeAlias

from fcdb.errors import QuerySetError
from fcdb.queries.schema import (
    MAX_TEXT_CHARACTERS,
    REQUIRED,
    Query,
    Row,
    RowError,
    column_name,
    missing_columns,
    parse_rows,
)

if TYPE_CHECKING:
    import pandas as pd

QuerySource: TypeAlias = "str | os.PathLike[str] | pd.DataFrame | Iterable[Mapping[str, Any]]"

SEPARATORS = ",;\t|"
MAX_LINES_ABOVE_HEADER = 20


def builtin_queries() -> list[Query]:
    """The 300 model-written queries that ship with fcdb."""
    files = (Path(__file__).parent / "builtin").glob("*.jsonl")
    return sorted((query for file in files for query in read_file(file)), key=lambda q: q.id)


def load_queries(source: "QuerySource | None") -> list[Query]:
    """Queries from a file, a DataFrame or a list of dicts. None gives the built-in set."""
    import pandas as pd

    if source is None:
        return builtin_queries()
    if isinstance(source, str | os.PathLike):
        return read_file(Path(source).expanduser())
    records: Any = source
    if isinstance(records, pd.DataFrame):
        records = records.astype(object).where(records.notna(), None).to_dict("records")
    rows = ((f"row {number}", _as_row(row)) for number, row in enumerate(records, start=1))
    return parse_rows("The query set", rows)


def read_file(path: Path) -> list[Query]:
    suffix = path.suffix.lower()
    try:
        with path.open(encoding="utf-8-sig") as file:
            if suffix in (".csv", ".tsv"):
                return _with_csv_numbers(parse_rows(str(path), _csv_rows(file)))
            if suffix in (".jsonl", ".ndjson"):
                queries = parse_rows(str(path), _jsonl_rows(file))
                return [replace(query, extras=_json_value(query.extras)) for query in queries]
    except UnicodeDecodeError as error:
        raise QuerySetError(
            f"{path} is not UTF-8 text. Save it as UTF-8 (in Excel, 'CSV UTF-8')."
        ) from error
    except OSError as error:
        raise QuerySetError(f"{path} cannot be read: {error.strerror}. Check the path.") from error
    raise QuerySetError(f"{path} is not a .csv, .tsv or .jsonl file. Save it as one of these.")


def _as_row(value: object) -> Mapping[Any, Any] | RowError:
    if isinstance(value, Mapping):
        return value
    return RowError(f"it is a {type(value).__name__}, not an object with named columns")


class _JsonNumber(str):
    """A number as it was written, so that an answer such as 1.50 keeps its zero."""


def _jsonl_rows(file: TextIO) -> Iterator[Row]:
    for number, line in enumerate(file, start=1):
        if not line.strip():
            continue
        try:
            row = _as_row(
                json.loads(
                    line,
                    parse_int=_JsonNumber,
                    parse_float=_JsonNumber,
                    object_pairs_hook=_without_repeats,
                )
            )
        except json.JSONDecodeError as error:
            row = RowError(f"it is not one whole JSON object ({error.msg}, column {error.colno})")
        except RowError as fault:
            row = fault
        yield f"line {number}", row


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    cells: dict[str, Any] = {}
    for name, value in pairs:
        if name in cells:
            raise RowError(f"it has two columns for {name!r}")
        cells[name] = value
    return cells


def _find_header(file: TextIO) -> tuple[int, str, list[str]]:
    """The line number, separator and names of the first line that has fcdb's columns."""
    closest: list[str] = []
    for number, line in enumerate(islice(file, MAX_LINES_ABOVE_HEADER + 1), start=1):
        for separator in SEPARATORS:
            cells = next(csv.reader([line[:MAX_TEXT_CHARACTERS]], delimiter=separator), [])
            names = [column_name(cell) for cell in cells]
            if set(REQUIRED) <= set(names):
                return number, separator, names
            named = [name for name in names if name]
            if len(closest) < 2 and len(named) > len(closest):
                closest = named
    raise missing_columns(file.name, closest)


def _csv_rows(file: TextIO) -> Iterator[Row]:
    header_line, separator, names = _find_header(file)
    reader = csv.reader(file, delimiter=separator, strict=True, skipinitialspace=True)
    place = f"line {header_line + 1}"
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield place, _csv_row(names, cells)
            place = f"line {header_line + reader.line_num + 1}"
    except csv.Error as error:
        advice = (
            'close its quotes, write a cell that has quotes as """Hamlet"" is by", '
            f"and keep each cell under {MAX_TEXT_CHARACTERS:,} characters"
        )
        yield place, RowError(f"it is not valid CSV ({error}); {advice}")


def _csv_row(names: list[str], cells: list[str]) -> Mapping[str, str] | RowError:
    n_named = max(place for place, name in enumerate(names, start=1) if name)
    if not n_named <= len(cells) <= len(names):
        return RowError(
            f"it has {len(cells)} cells, but the header has {len(names)}; "
            "give every column a cell, and quote text that holds the separator"
        )
    if [column_name(cell) for cell in cells] == names:
        return RowError("it repeats the header")
    try:
        return _without_repeats(
            [
                (name or f"column{place}", cell)
                for place, (name, cell) in enumerate(zip(names, cells, strict=False), start=1)
                if name or cell.strip()
            ]
        )
    except RowError as fault:
        return fault


def _with_csv_numbers(queries: list[Query]) -> list[Query]:
    """Make numbers of those of the user's own columns that hold nothing else."""
    for name in dict.fromkeys(name for query in queries for name in query.extras):
        values: list[Any] = [query.extras.get(name, "").strip() or None for query in queries]
        with suppress(ValueError):
            values = [None if text is None else _plain_number(text) for text in values]
        for query, value in zip(queries, values, strict=True):
            query.extras[name] = value
    return queries


def _plain_number(text: str) -> int | float:
    """A number only if it would be written the same way again: not 007, 1.50 or 1,000."""
    number = int(text) if text.lstrip("-").isdigit() else float(text)
    if str(number) != text or not math.isfinite(number):
        raise ValueError(text)
    return number


def _json_value(cell: Any) -> Any:
    if isinstance(cell, dict):
        return {name: _json_value(value) for name, value in cell.items()}
    if isinstance(cell, list):
        return [_json_value(value) for value in cell]
    return json.loads(cell) if isinstance(cell, _JsonNumber) else cell
