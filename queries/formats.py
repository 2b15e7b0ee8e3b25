"""Parse CSV, JSON, Parquet and Excel files into rows of named cells."""

import csv
import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from decimal import ROUND_HALF_UP, Decimal
from itertools import islice
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

from fcdb.errors import QuerySetError
from fcdb.queries.cells import JsonNumber, plain_name
from fcdb.queries.files import FORMATS, file_format, open_text, translate_read_errors
from fcdb.queries.messages import without_arrow_padding
from fcdb.queries.roles import MESSAGES, TEXT
from fcdb.queries.schema import (
    MAX_COLUMNS,
    MAX_PLAIN_TEXT_CHARACTERS,
    MAX_TEXT_CHARACTERS,
    NotText,
    Row,
    RowError,
    require_few_columns,
)
from fcdb.terminal import human_size

SEPARATORS = ",;\t|"
MAX_LINES_ABOVE_HEADER = 20
MAX_FILE_BYTES = 10**9
MAX_ROWS = 5_000_000
BATCH_BYTES = 2**23

# Tests whether a line's cells could be the column names.
IsHeader = Callable[[list[str]], bool]


@dataclass(frozen=True)
class ParsedRows:
    """The rows that were read from a query set, with its column names and CSV separator, if any.

    Each row is a location, such as "line 3", with either the cells by column name or a RowError.
    """

    rows: list[Row]
    header: Sequence[str] = ()
    is_spreadsheet: bool = False
    """Whether the source is CSV or Excel, where every cell is text and may have stray spaces."""
    above_header: Sequence[str] = ()
    """The cells of the widest line above the header."""
    separator: str | None = None


def read_table(path: Path, is_header: IsHeader) -> ParsedRows:
    """Read all the rows of a CSV, TSV, JSON, Parquet or Excel file.

    `is_header` tests whether the cells of a spreadsheet's line could be the column names. If no
    line passes, the result has no rows, and its header is a best guess for use in error messages.
    """
    readers = {
        **dict.fromkeys(("CSV", "TSV"), _read_csv),
        **dict.fromkeys(("JSON", "JSONL"), _read_json),
        "Parquet": _read_parquet,
        "Excel": _read_xlsx,
    }
    with translate_read_errors(path):
        require_size(path, path.stat().st_size)
        if reader := readers.get(file_format(path) or ""):
            return reader(path, is_header)
    raise QuerySetError(f"{path} is not a {', '.join(FORMATS)} file. Save it as one of these.")


def numbered(records: Iterable[Any], unit: str = "row") -> Iterator[Row]:
    """Yield a (location, row) pair for each record, with locations such as "row 3" from 1 on.

    A record that is not a mapping is replaced with a RowError.
    """
    return ((f"{unit} {number}", as_row(record)) for number, record in enumerate(records, 1))


def require_size(source: Path | str, n_bytes: int, n_rows: int = 0) -> None:
    """Raise QuerySetError if a source exceeds the fixed limit `MAX_FILE_BYTES` or `MAX_ROWS`."""
    if n_bytes > MAX_FILE_BYTES or n_rows > MAX_ROWS:
        raise QuerySetError(
            f"{source} is too large: the limit is {human_size(MAX_FILE_BYTES)} unpacked, and "
            f"{MAX_ROWS:,} rows. Split it, or drop the columns that you do not need. "
            "Plain texts in JSONL or Parquet have no limit."
        )


def as_row(value: object) -> Mapping[Any, Any] | RowError:
    """Return a mapping or a RowError unchanged, and for any other value return a RowError."""
    if isinstance(value, Mapping | RowError):
        return value
    return RowError(f"it is a {type(value).__name__}, not an object with named columns")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any] | RowError:
    cells: dict[str, Any] = {}
    for name, value in pairs:
        if name in cells:
            return RowError(f"it has two columns for {name!r}")
        cells[name] = value
    return cells


JSON_DECODER = json.JSONDecoder(
    parse_constant=lambda name: None if name == "NaN" else JsonNumber(name),
    parse_int=JsonNumber,
    parse_float=JsonNumber,
    object_pairs_hook=_without_repeats,
)
_SPACE = re.compile(r"\s*")


def _read_json(path: Path, _: IsHeader) -> ParsedRows:
    """Read a JSON array or a sequence of JSON values. Either may be named .json or .jsonl."""
    with open_text(path) as file:
        text = file.read(MAX_FILE_BYTES + 1)
    require_size(path, len(text))  # A compressed file does not say how large it is.
    rows: list[Row] = []
    place, line = 0, 1
    while gap := _SPACE.match(text, place):
        start, line = gap.end(), line + gap.group().count("\n")
        if start == len(text):
            break
        try:
            value, place = JSON_DECODER.raw_decode(text, start)
        except (json.JSONDecodeError, RecursionError) as error:
            rows.append((f"line {line}", RowError(f"it is not valid JSON ({error})")))
            # A broken one-line object affects only its line. After any other error, stop.
            place = text.find("\n{", start) if text[start] != "[" else -1
            n_valid = sum(isinstance(row, dict) for _, row in rows)
            if place < 0 or len(rows) > MAX_LINES_ABOVE_HEADER > n_valid:
                break
        else:
            if not rows and not text[place:].strip() and isinstance(value, list):
                return ParsedRows(list(listed_rows(value)))
            rows.append((f"line {line}", as_row({TEXT: value} if type(value) is str else value)))
        line += text.count("\n", start, place)
    return ParsedRows(rows)


def listed_rows(items: Sequence[Any]) -> Iterator[Row]:
    """Yield the rows of a list of objects, of texts, or of chats."""
    kinds = {type(item) for item in items if item is not None}
    column = TEXT if kinds == {str} else MESSAGES if kinds == {list} else None
    return numbered(items if column is None else ({column: item} for item in items), "item")


def _read_parquet(path: Path, _: IsHeader) -> ParsedRows:
    with _open_parquet(path) as file:
        require_size(path, _unpacked_bytes(file), file.metadata.num_rows)
        return ParsedRows(list(parquet_rows(path)), file.schema_arrow.names)


def parquet_rows(path: Path) -> Iterator[Row]:
    """Yield a Parquet file's rows, holding one batch at a time."""
    with _open_parquet(path) as file:
        n_fitting = BATCH_BYTES * file.metadata.num_rows // max(_unpacked_bytes(file), 1)
        batches = file.iter_batches(min(max(n_fitting, 1), 1024), use_threads=False)
        rows = (row for batch in batches for row in _widen_floats(batch).to_pylist())
        yield from numbered(arrow_rows(rows, file.schema_arrow))


def parquet_schema(path: Path) -> Any:
    with _open_parquet(path) as file:
        return file.schema_arrow


def arrow_rows(rows: Iterable[dict[str, Any]], schema: Any) -> Iterable[dict[str, Any]]:
    """Remove the null padding that Arrow adds to the chats in rows with this schema."""
    types = {field.name: field.type for field in schema if field.type.num_fields}
    return (without_arrow_padding(row, types) for row in rows) if types else rows


@contextmanager
def _open_parquet(path: Path) -> Iterator[Any]:
    import pyarrow.parquet as pq

    with translate_read_errors(path):
        try:
            # Without these options, Arrow holds a whole row group, which may be the whole file.
            with pq.ParquetFile(path, pre_buffer=False, buffer_size=2**20) as file:
                yield file
        except ValueError as error:
            raise QuerySetError(
                f"{path} is not a Parquet file ({error}). Export it again."
            ) from error


def _unpacked_bytes(file: Any) -> int:
    return sum(file.metadata.row_group(n).total_byte_size for n in range(file.num_row_groups))


def _widen_floats(batch: Any) -> Any:
    for place, column in enumerate(batch.columns):
        if column.type == "float":  # By way of text, or 1.1 would become 1.100000023841858.
            widened = column.cast("string").cast("double")
            batch = batch.set_column(place, batch.column_names[place], widened)
    return batch


@contextmanager
def _long_csv_cells() -> Iterator[None]:
    """Temporarily raise the csv module's limit on cell size, which is process-wide."""
    previous = csv.field_size_limit(MAX_PLAIN_TEXT_CHARACTERS)
    try:
        yield
    finally:
        csv.field_size_limit(previous)


def _read_csv(path: Path, is_header: IsHeader) -> ParsedRows:
    with _long_csv_cells(), open_text(path) as file:
        opening = list(islice(file, MAX_LINES_ABOVE_HEADER + 1))
        readings = {
            (number, separator): _first_cells(line, separator)
            for number, line in enumerate(opening, start=1)
            for separator in SEPARATORS
        }
        headers = [place for place, cells in readings.items() if is_header(cells)]
        if not headers:
            require_few_columns(str(path), max(len(readings.get((1, s), ())) for s in SEPARATORS))
            return ParsedRows([], _likeliest_header(readings.values()))
        header_line, usual = headers[0][0], "\t" if file_format(path) == "TSV" else ","
        # A header of one column reads alike with every separator.
        found = max(
            (place for place in headers if place[0] == header_line),
            key=lambda place: (len(readings[place]), place[1] == usual),
        )
        separator = found[1]
        require_few_columns(str(path), len(readings[found]))
        file.seek(0)
        lines = islice(file, header_line, None)
        reader = csv.reader(lines, delimiter=separator, strict=True, skipinitialspace=True)
        rows: list[Row] = []
        place = f"line {header_line + 1}"
        try:
            for cells in reader:
                if len(cells) > 2 and any(
                    _holds_a_row(cell, separator, len(cells)) for cell in cells
                ):
                    rows.append(
                        (place, RowError("an open quote swallows the next rows; double it"))
                    )
                rows += _grid_row(place, readings[found], cells)
                place = f"line {header_line + reader.line_num + 1}"
        except csv.Error as error:
            advice = (
                'close its quotes, write a cell that has quotes as """Hamlet"" is by", '
                f"and keep each cell under {MAX_PLAIN_TEXT_CHARACTERS:,} characters"
            )
            rows.append((place, RowError(f"it is not valid CSV ({error}); {advice}")))
    above = [readings[number, separator] for number in range(1, header_line)]
    return replace(_spreadsheet(rows, readings[found], above), separator=separator)


def _first_cells(line: str, separator: str) -> list[str]:
    """Split a line into cells, and return at most `MAX_COLUMNS + 1`, with long ones truncated."""
    cells = next(csv.reader([line[:MAX_PLAIN_TEXT_CHARACTERS]], delimiter=separator), [])
    return [cell[:MAX_TEXT_CHARACTERS] for cell in cells[: MAX_COLUMNS + 1]]


def _spreadsheet(rows: list[Row], header: list[str], above: list[list[str]]) -> ParsedRows:
    widest = max(map(_named, above), key=len, default=[])
    return ParsedRows(rows, _named(header), is_spreadsheet=True, above_header=widest)


def _holds_a_row(cell: str, separator: str, n_cells: int) -> bool:
    """Return whether a TSV cell seems to contain whole rows, because a quote was left open.

    `n_cells` is the number of cells in the row that `cell` belongs to.
    """
    return (
        separator == "\t"
        and "\n" in cell
        and cell.partition("\n")[0].count("\t") >= n_cells - 2 > 0
    )


def _read_xlsx(path: Path, is_header: IsHeader) -> ParsedRows:
    from openpyxl import load_workbook

    try:
        with ZipFile(path) as archive:
            require_size(path, sum(member.file_size for member in archive.infolist()))
        book = load_workbook(path, read_only=True, data_only=True)
    except (BadZipFile, KeyError, ValueError) as error:
        raise QuerySetError(f"{path} is not an Excel workbook. Save it as .xlsx.") from error
    tables: dict[str, ParsedRows] = {}
    openings: list[list[str]] = []
    for sheet in book.worksheets:
        sheet.reset_dimensions()  # Some programs record a size that is too small.
        grid = enumerate(([*map(_displayed_text, cells)] for cells in sheet.iter_rows()), start=1)
        n_earlier = len(openings)
        for _, header in islice(grid, MAX_LINES_ABOVE_HEADER + 1):
            openings.append(header)
            if is_header(header):
                rows: list[Row] = []
                for number, cells in grid:
                    width = max(len(header), len(cells))
                    names, cells = (row + [""] * (width - len(row)) for row in (header, cells))
                    rows += _grid_row(f"row {number}", names, cells)
                tables[sheet.title] = _spreadsheet(rows, header, openings[n_earlier:-1])
                break
    book.close()
    if len(tables) > 1:
        raise QuerySetError(
            f"{path} has queries on several sheets: {', '.join(tables)}. Save one as its own file."
        )
    return next(iter(tables.values()), ParsedRows([], _likeliest_header(openings)))


def _displayed_text(cell: Any) -> str:
    """Return a cell's text as Excel displays it, or NotText if that cannot be determined."""
    value = cell.value
    if value is None or (isinstance(value, str) and cell.data_type != "e"):
        return value or ""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        if cell.number_format in ("General", "@"):
            return f"{value:.15g}"
        if digits := re.fullmatch(r"(0+)\.?(0*)", cell.number_format):
            rounded = Decimal(str(value)).quantize(Decimal(10) ** -len(digits[2]), ROUND_HALF_UP)
            return f"{rounded:0{len(digits[0])}f}"
    return NotText(value)


def _named(header: Sequence[str]) -> list[str]:
    return [name.strip() for name in header if name.strip()]


def _likeliest_header(lines: Collection[list[str]]) -> list[str]:
    """Guess the header for an error message: the first line with names and the usual width."""
    lines = [cells for cells in lines if len(_named(cells)) > 1] or [*filter(_named, lines)]
    # A title is narrower than the header, and a row with commas in its text is wider.
    widths = Counter(map(len, lines))
    usual = max(widths, key=lambda width: (widths[width], width), default=0)
    fitting = [_named(cells) for cells in lines if len(cells) == usual]
    # A spreadsheet pads its title to the table's width.
    return next((names for names in fitting if len(names) > 2), fitting[0] if fitting else [])


def _is_same_name(first: str, second: str) -> bool:
    return plain_name(first) == plain_name(second)


def _grid_row(place: str, header: list[str], cells: list[str]) -> Iterator[Row]:
    """Yield a spreadsheet line as a row or a RowError. Yield nothing if it is blank."""
    if not any(cell.strip() for cell in cells):
        return
    n_named = next(n for n in range(len(header), 0, -1) if header[n - 1].strip())
    if not n_named <= len(cells) <= len(header):
        advice = "give every column a cell, and quote text that holds the separator"
        yield (
            place,
            RowError(f"it has {len(cells)} cells, but the header has {len(header)}; {advice}"),
        )
    elif any(cell.strip() for cell in cells[n_named:]):
        advice = "name that column, or quote text that holds the separator"
        yield place, RowError(f"it has text beyond the header's last name; {advice}")
    elif len(cells) == len(header) and all(map(_is_same_name, cells, header)):
        yield place, RowError("it repeats the header")
    else:
        pairs = enumerate(zip(map(str.strip, header), cells, strict=False), start=1)
        named = [(name or f"column{n}", cell) for n, (name, cell) in pairs if name or cell.strip()]
        yield place, _without_repeats(named)
