"""Printing results to stdout."""

import csv
import json
import math
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from itertools import islice
from typing import TYPE_CHECKING, Any

from fcdb.errors import UsageError
from fcdb.terminal import Reporter, printable, printable_lines, spreadsheet_safe

if TYPE_CHECKING:
    import duckdb

MAX_TABLE_ROWS = 1000
BATCH_ROWS = 65_536
# The controls that JSON allows in a string, though they can drive a terminal or reorder a line.
_LEFT_UNESCAPED = re.compile("[\x7f-\x9f\u202a-\u202e\u2066-\u2069]")

Record = dict[str, Any]


def print_text(text: str) -> None:
    print(printable_lines(text))


def print_json(value: Any) -> None:
    print(_json(value))


def print_records(records: Sequence[Record], names: Sequence[str] | None = None) -> None:
    print(*table_lines(records, names), sep="\n")


def table_lines(records: Sequence[Record], names: Sequence[str] | None = None) -> list[str]:
    """Return the lines of an aligned table of the records, with no cell truncated."""
    columns = []
    for name in names or records[0]:
        values = [record[name] for record in records]
        numeric = any(type(value) in (int, float, Decimal) for value in values)
        cells = [printable(name), *map(_cell, values)]
        width = max(map(len, cells))
        cells.insert(1, "-" * width)
        columns.append([cell.rjust(width) if numeric else cell.ljust(width) for cell in cells])
    return ["  ".join(line).rstrip() for line in zip(*columns, strict=True)]


def print_rows(rows: Any, output: str) -> None:
    """Print a DataFrame or a DuckDB relation as a table, or as CSV, JSON or Parquet."""
    import duckdb
    import pyarrow as pa

    if isinstance(rows, duckdb.DuckDBPyRelation):
        return print_relation(rows, output)
    with duckdb.connect() as connection:
        table = pa.Table.from_pandas(rows, preserve_index=False)
        print_relation(connection.from_arrow(table), output)


def intervals(rows: Any, column: str, prefix: str) -> list[str]:
    """Return each row's value of `column` as text, with its interval if it has one.

    The bounds are read from the columns `{prefix}low` and `{prefix}high`.
    """
    figures = rows[[column, f"{prefix}low", f"{prefix}high"]].itertuples(index=False)
    return [
        f"{mean:+.3f} ({low:+.3f} to {high:+.3f})" if low < high else f"{mean:+.3f}"
        for mean, low, high in figures
    ]


def basis_of(rows: Any) -> str:
    """Return a phrase that says how many queries the rows' confidence intervals are based on."""
    from fcdb.analysis.statistics import MIN_QUERIES

    if (n_queries := rows["n"].max()) < MIN_QUERIES:
        return f"without intervals, which need {MIN_QUERIES} queries"
    return f"with 95% intervals over {n_queries:,} queries"


def confirm(question: str) -> None:
    """Ask on the terminal, and end the command unless the answer is yes."""
    import typer

    typer.confirm(printable(question), abort=True, err=True)


def print_relation(
    relation: "duckdb.DuckDBPyRelation", output: str, *, verbatim: bool = False
) -> None:
    """Stream a DuckDB relation to stdout in the format `output`: table, csv, json or parquet.

    In CSV, text that a spreadsheet would run as a formula is escaped, unless `verbatim`. A table
    shows only the first `MAX_TABLE_ROWS` rows.
    """
    # DuckDB 1.5 renamed the method. Arrow's own protocol would hold the whole result under 1.3.
    stream = getattr(relation, "to_arrow_reader", None) or relation.fetch_arrow_reader
    reader = stream(BATCH_ROWS)
    names = _distinct(reader.schema.names)
    batches = (batch.rename_columns(names) for batch in reader)
    records = (record for batch in batches for record in batch.to_pylist())
    if output == "parquet":
        _write_parquet(reader.schema.empty_table().rename_columns(names).schema, batches)
    elif output == "csv":
        _write_csv(names, records, verbatim)
    elif output == "json":
        print("[", end="")
        for number, record in enumerate(records):
            print(",\n" if number else "", _json(record), sep="", end="")
        print("]")
    else:
        print_records(list(islice(records, MAX_TABLE_ROWS)), names)
        if next(records, None) is not None:
            print(f"(the first {MAX_TABLE_ROWS:,} rows; --format csv gives them all)")


def _distinct(names: Sequence[str]) -> list[str]:
    """Return column names made unique with suffixes, since a join can repeat a name."""
    distinct: list[str] = []
    for name in names:
        while name in distinct:
            name += "_1"
        distinct.append(name)
    return distinct


def _cell(value: Any) -> str:
    if value is None:
        return "NULL"
    return f"{value:.6g}" if isinstance(value, float) else printable(str(value))


def _plain(value: Any) -> Any:
    """Replace the values that JSON lacks: NaN and infinity by None, and decimals by numbers."""
    if isinstance(value, dict):
        return {name: _plain(entry) for name, entry in value.items()}
    if isinstance(value, list):
        return [_plain(entry) for entry in value]
    if isinstance(value, Decimal):
        return int(value) if value == value.to_integral_value() else float(value)
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _json(value: Any) -> str:
    text = json.dumps(_plain(value), ensure_ascii=False, default=str)
    return _LEFT_UNESCAPED.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def _write_csv(names: list[str], records: Iterator[Record], verbatim: bool) -> None:
    n_guarded, is_terminal = 0, sys.stdout.isatty()

    def cell(value: Any) -> Any:
        nonlocal n_guarded
        if isinstance(value, str) and is_terminal:
            value = printable(value)
        if isinstance(value, str) and not verbatim:
            n_guarded += (safe := spreadsheet_safe(value)) != value
            return safe
        return _json(value) if isinstance(value, list | dict) else value

    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(map(cell, names))
    writer.writerows(map(cell, record.values()) for record in records)
    if n_guarded:
        Reporter().say(
            f"{n_guarded:,} cells got a leading ' so that a spreadsheet shows them as text. "
            "For the text as it is, use --format json, or --verbatim in fcdb sql."
        )


def _write_parquet(schema: Any, batches: Iterable[Any]) -> None:
    import pyarrow.parquet as pq

    if sys.stdout.isatty():
        raise UsageError("Parquet is binary. Send it to a file, with `> result.parquet`.")
    with pq.ParquetWriter(sys.stdout.buffer, schema) as writer:
        for batch in batches:
            writer.write_batch(batch)
