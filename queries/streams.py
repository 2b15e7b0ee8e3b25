"""Reading a source's rows a few at a time, with its opening rows at hand."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, pairwise
from pathlib import Path

from fcdb.queries.files import file_format, open_text, translate_read_errors
from fcdb.queries.formats import (
    JSON_DECODER,
    IsHeader,
    Table,
    as_row,
    parquet_rows,
    read_table,
)
from fcdb.queries.paths import flattened
from fcdb.queries.roles import TEXT
from fcdb.queries.schema import MAX_PLAIN_TEXT_CHARACTERS, Row, RowError, require_few_columns

N_OPENING_ROWS = 32
# JSON may spell a character with twelve, and a row has other columns too.
MAX_LINE_CHARACTERS = 20 * MAX_PLAIN_TEXT_CHARACTERS


@dataclass(frozen=True)
class RowStream:
    """The rows of one file or Python object."""

    name: str
    opening: Table
    """The first rows, or all of them if the format cannot be streamed."""
    rest: Iterator[Row]
    read_whole: Callable[[], Table]

    @cached_property
    def columns(self) -> list[str]:
        return column_names(self.name, self.opening)


def column_names(source: str, table: Table) -> list[str]:
    """Return the name of every column in any row, with dotted names for nested objects."""
    rows = [row for _, row in table.rows if isinstance(row, Mapping)]
    require_few_columns(source, len(set(table.header).union(*rows)))
    found = (str(column) for row in rows for column in flattened(row))
    return list(dict.fromkeys([*table.header, *found]))


def stream_rows(name: str, rows: Iterator[Row], header: Sequence[str] = ()) -> RowStream:
    """Read the opening rows, and leave the rest unread."""
    opening = list(islice(rows, N_OPENING_ROWS))
    return RowStream(name, Table(opening, header), rows, lambda: Table([*opening, *rows], header))


def stream_file(path: Path, header_tests: Sequence[IsHeader]) -> RowStream:
    """Open a file. In a spreadsheet, the first test that some line passes finds the header."""
    if file_format(path) == "text":
        return stream_rows(str(path), _text_rows(path), header=[TEXT])
    if (rows := _lazy_rows(path)) is not None:
        opening = Table(list(islice(rows, N_OPENING_ROWS)))
        return RowStream(str(path), opening, rows, lambda: read_table(path, header_tests[0]))
    for is_header in header_tests:
        table = read_table(path, is_header)
        if table.rows or table.is_spreadsheet:
            break
    return RowStream(str(path), table, iter(()), lambda: table)


def _lazy_rows(path: Path) -> Iterator[Row] | None:
    format = file_format(path)
    if format == "Parquet":
        return parquet_rows(path)
    if format in ("JSON", "JSONL") and _has_an_object_a_line(path):
        return _json_rows(path)
    return None


def _has_an_object_a_line(path: Path) -> bool:
    """Within one JSON document, a comma would stand between two such lines."""
    lines = (line for _, line in islice(_lines(path, MAX_LINE_CHARACTERS), N_OPENING_ROWS))
    ends = (line.lstrip()[0] + line.rstrip()[-1] if isinstance(line, str) else "" for line in lines)
    return ("{}", "{}") in pairwise(ends)


def _lines(path: Path, limit: int) -> Iterator[tuple[str, str | RowError]]:
    """Yield each line that is not blank, or what is wrong with it, after its place."""
    # Escaping the bytes that are not UTF-8 lets a fault name its line.
    with translate_read_errors(path), open_text(path, errors="surrogateescape") as file:
        for number, ended in enumerate(iter(lambda: file.readline(limit + 1), ""), start=1):
            place, line = f"line {number}", ended.removesuffix("\n")
            if len(line) > limit:
                yield place, RowError(f"it is too long: the limit is {limit:,} characters")
                return
            # Files that were joined with `cat` keep their byte-order marks.
            line = line.removeprefix("\ufeff")
            try:
                line.encode()
            except UnicodeEncodeError:
                yield place, RowError("it is not UTF-8 text; save the file as UTF-8")
            else:
                if line and not line.isspace():
                    yield place, line


def _text_rows(path: Path) -> Iterator[Row]:
    for place, line in _lines(path, MAX_PLAIN_TEXT_CHARACTERS):
        yield place, line if isinstance(line, RowError) else {TEXT: line}


def _json_rows(path: Path) -> Iterator[Row]:
    # Arrow's reader would make timestamps of strings, and fails when a column changes its type.
    for place, line in _lines(path, MAX_LINE_CHARACTERS):
        try:
            row = line if isinstance(line, RowError) else as_row(JSON_DECODER.decode(line))
        except json.JSONDecodeError as error:
            row = RowError(f"it is not valid JSON ({error.msg}: column {error.colno})")
        except RecursionError:
            row = RowError("it is nested too deeply")
        yield place, row
