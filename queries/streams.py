"""Stream rows from files and Python objects, unwrap nested rows and drop ignored columns."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fcdb.errors import QuerySetError, UsageError
from fcdb.queries.cells import by_plain_name, cell_at, flattened, plain_name, split_names
from fcdb.queries.conll import conll_rows
from fcdb.queries.files import file_format, is_conll, open_text, translate_read_errors
from fcdb.queries.formats import (
    JSON_DECODER,
    IsHeader,
    ParsedRows,
    arrow_rows,
    as_row,
    listed_rows,
    numbered,
    parquet_rows,
    parquet_schema,
    read_table,
)
from fcdb.queries.mapping import require_columns
from fcdb.queries.messages import is_chat, without_arrow_padding
from fcdb.queries.roles import MESSAGES, TEXT, UserMap, as_options
from fcdb.queries.schema import MAX_PLAIN_TEXT_CHARACTERS, Row, RowError, require_few_columns
from fcdb.queries.token_columns import ClassNames, class_names

N_OPENING_ROWS = 32
# A JSON escape can take twelve characters for one, and a row has other columns too.
MAX_LINE_CHARACTERS = 20 * MAX_PLAIN_TEXT_CHARACTERS

if TYPE_CHECKING:
    import pandas as pd

BATCH_ROWS = 256


@dataclass(frozen=True)
class RowStream:
    """The first rows of a file or Python object, and an iterator over the rest."""

    name: str
    opening: ParsedRows
    """The first rows, or all of them if the format cannot be streamed."""
    rest: Iterator[Row]
    read_whole: Callable[[], ParsedRows]
    class_names: ClassNames = field(default_factory=dict)

    @cached_property
    def columns(self) -> list[str]:
        return column_names(self.name, self.opening)


def column_names(source: str, table: ParsedRows) -> list[str]:
    """Return the name of every column in any row, with dotted names for nested objects.

    `source` names the file in the error for too many columns.
    """
    rows = [row for _, row in table.rows if isinstance(row, Mapping)]
    require_few_columns(source, len(set(table.header).union(*rows)))
    found = (str(column) for row in rows for column in flattened(row))
    return list(dict.fromkeys([*table.header, *found]))


def stream_rows(name: str, rows: Iterator[Row], header: Sequence[str] = ()) -> RowStream:
    """Make a stream from an iterator of rows. Only the first `N_OPENING_ROWS` are read now."""
    opening = list(islice(rows, N_OPENING_ROWS))
    return RowStream(
        name, ParsedRows(opening, header), rows, lambda: ParsedRows([*opening, *rows], header)
    )


def stream_file(path: Path, header_tests: Sequence[IsHeader]) -> RowStream:
    """Open a file as a stream of rows. Text, CoNLL, JSON Lines and Parquet are read lazily.

    Each of `header_tests` says whether a line's cells are column names. A spreadsheet's header is
    the first line to pass a test, and the tests are tried in order until one finds a header.
    """
    if file_format(path) == "text":
        return stream_rows(str(path), _text_rows(path), header=[TEXT])
    if is_conll(path):
        lines = _lines(path, MAX_PLAIN_TEXT_CHARACTERS, with_blanks=True)
        return stream_rows(str(path), conll_rows(lines, is_conllu=file_format(path) == "CoNLL-U"))
    if (rows := _lazy_rows(path)) is not None:
        opening = ParsedRows(list(islice(rows, N_OPENING_ROWS)))
        names = class_names(parquet_schema(path)) if file_format(path) == "Parquet" else {}
        return RowStream(str(path), opening, rows, lambda: read_table(path, header_tests[0]), names)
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
    """Guess whether a file is JSON Lines: two consecutive early lines each look like `{...}`."""
    lines = (line for _, line in islice(_lines(path, MAX_LINE_CHARACTERS), N_OPENING_ROWS))
    ends = (line.lstrip()[0] + line.rstrip()[-1] if isinstance(line, str) else "" for line in lines)
    return ("{}", "{}") in pairwise(ends)


def _lines(
    path: Path, limit: int, *, with_blanks: bool = False
) -> Iterator[tuple[str, str | RowError]]:
    """Yield ("line N", text) for each non-blank line, with a RowError in place of a faulty text.

    A line of more than `limit` characters is faulty, and ends the stream. `with_blanks` yields
    the blank lines too.
    """
    # Escaping bytes that are not UTF-8 lets the error name the line.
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
                if with_blanks or (line and not line.isspace()):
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


def stream_object(source: Any) -> RowStream:
    """Stream rows from a Python object. Strings become a `text` column, and chats `messages`."""
    import pandas as pd

    items = _items(source)
    opening = list(islice(items, N_OPENING_ROWS))
    items = chain(opening, items)

    def is_missing(item: Any) -> bool:
        return pd.api.types.is_scalar(item) and bool(pd.isna(item))

    first = next((item for item in opening if not is_missing(item)), "")
    are_chats = isinstance(first, list) and (is_chat(first) or not first)
    if are_chats or isinstance(first, str):
        column = MESSAGES if are_chats else TEXT
        items = ({column: i if type(i) is str or not is_missing(i) else None} for i in items)
    # A dataset's features have an Arrow schema, and so has a table.
    features = None if isinstance(source, pd.DataFrame) else getattr(source, "features", None)
    schema = getattr(features, "arrow_schema", None) or getattr(source, "schema", None)
    return replace(stream_rows("The query set", numbered(items)), class_names=class_names(schema))


def _items(source: Any) -> Iterator[Any]:
    import duckdb
    import pandas as pd
    import pyarrow as pa

    if isinstance(source, pd.DataFrame):
        return _frame_rows(source)
    if isinstance(source, Mapping):
        raise UsageError(
            f"The queries are a dict, with the keys {', '.join(map(str, source))}. Give a list of "
            "rows, a DataFrame, or one split of a dataset, such as dataset['train']."
        )
    if isinstance(source, set | frozenset):
        raise UsageError("The queries are a set, whose order changes between runs. Sort it first.")
    if isinstance(source, duckdb.DuckDBPyRelation):
        source = pa.RecordBatchReader.from_stream(source)
    if isinstance(source, pa.Table | pa.RecordBatchReader):
        batches = source.to_batches(BATCH_ROWS) if isinstance(source, pa.Table) else source
        return iter(arrow_rows((row for b in batches for row in b.to_pylist()), source.schema))
    # fcdb does not depend on `datasets`. If the source is a Dataset, it is already imported.
    datasets = sys.modules.get("datasets")
    if datasets and isinstance(source, datasets.Dataset | datasets.IterableDataset):
        # Under a format or a transform, only the Dataset's own iterator knows what a row is.
        is_plain = isinstance(source, datasets.Dataset) and source.format["type"] is None
        rows = _dataset_rows(source.iter(BATCH_ROWS)) if is_plain else iter(source)
        if source.features is None:
            return (without_arrow_padding(row, dict.fromkeys(row)) for row in rows)
        return iter(arrow_rows(rows, source.features.arrow_schema))
    try:
        items: Iterator[Any] = iter(source)
    except TypeError as error:
        raise UsageError(
            f"The queries cannot be read from an object of type {type(source).__name__}. Give a "
            "path, a list of texts or of rows, a DataFrame or a Dataset."
        ) from error
    return items


def _frame_rows(frame: "pd.DataFrame") -> Iterator[dict[Any, Any]]:
    if any(frame.index.names) and not set(frame.index.names) & set(frame.columns):
        frame = frame.reset_index()
    if frame.columns.has_duplicates:
        raise UsageError("The DataFrame has two columns of one name. Rename or drop one.")
    for start in range(0, len(frame), BATCH_ROWS):
        batch = frame.iloc[start : start + BATCH_ROWS]
        for row in batch.astype(object).where(batch.notna(), None).to_dict("records"):
            # pandas holds a list as an array if it came from Arrow, as in `read_parquet`.
            arrays = [name for name, cell in row.items() if getattr(cell, "dtype", None) == "O"]
            yield without_arrow_padding(row, dict.fromkeys(arrays))


def _dataset_rows(batches: Iterable[Mapping[str, list[Any]]]) -> Iterator[dict[str, Any]]:
    for batch in batches:
        for cells in zip(*batch.values(), strict=True):
            yield dict(zip(batch, cells, strict=True))


def reshaped(stream: RowStream, user: UserMap, is_a_row: IsHeader) -> RowStream:
    """Return the stream with rows unwrapped from any outer object, and ignored columns removed.

    `is_a_row` tests an object's keys. If they are those of a row, the object is not unwrapped,
    unless `user.rows` names a list in it. `user` is the user's column mapping, and `user.ignore`
    names the columns to remove.
    """
    if (path := user.rows or _wrapped_list(stream, is_a_row)) and stream.opening.rows:
        require_columns(stream.name, stream.columns, [path])
        stream = stream_rows(
            stream.name, _inner_rows(chain(stream.opening.rows, stream.rest), path)
        )
    if user.ignore is None or not stream.opening.rows:
        return stream
    require_columns(stream.name, stream.columns, [user.ignore])
    names = {*map(plain_name, split_names(user.ignore, {*map(plain_name, stream.columns)}))}
    return _without_columns(stream, lambda column: plain_name(column) in names)


def _wrapped_list(stream: RowStream, is_a_row: IsHeader) -> str | None:
    """If the file is one JSON object that wraps a list of rows, return that list's key."""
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
    # If there are other keys, a list of texts is more likely a cell, such as a row's choices.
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


def _without_columns(stream: RowStream, is_ignored: Callable[[Any], bool]) -> RowStream:
    def kept(row: Mapping[Any, Any], within: str = "") -> dict[Any, Any]:
        return {
            name: kept(cell, f"{within}{name}.") if isinstance(cell, Mapping) else cell
            for name, cell in row.items()
            if not is_ignored(f"{within}{name}")
        }

    def rows(given: Iterable[Row]) -> Iterator[Row]:
        return ((place, r if isinstance(r, RowError) else kept(r)) for place, r in given)

    def table(given: ParsedRows) -> ParsedRows:
        header = [name for name in given.header if not is_ignored(name)]
        return replace(given, rows=list(rows(given.rows)), header=header)

    return replace(
        stream,
        opening=table(stream.opening),
        rest=rows(stream.rest),
        read_whole=lambda: table(stream.read_whole()),
    )
