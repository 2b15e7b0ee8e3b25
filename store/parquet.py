"""The Parquet tables that several stages share, and how any table is read and written."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from fcdb.store.files import cached_by_file, for_arrow, reading
from fcdb.store.locations import Location

_TYPES = {
    "text": pa.string(),
    "int": pa.int64(),
    "bool": pa.bool_(),
    "float32": pa.float32(),
    "vector": pa.list_(pa.float32()),
    "texts": pa.list_(pa.string()),
    "ids": pa.list_(pa.int32()),
    "ints": pa.list_(pa.int64()),
    "": pa.float64(),
}


def schema(columns: str) -> pa.Schema:
    """Build an Arrow schema from words of the form name:type. The default type is float64."""
    parts = (column.partition(":") for column in columns.split())
    return pa.schema({name: _TYPES[kind] for name, _, kind in parts})


# A study adds its own columns to QUERIES, and each readout adds some to RUNS.
QUERIES = schema(
    "query_id:text status:text n_truncated:int ordinal:int partition:int query_hash:text"
)
RUNS = schema("""
    query_id:text run:text n_tokens:int n_stem:int partition:int
    stem_start:int tail_start:int stem_pair_start:int tail_pair_start:int
    path_starts:ints path_lengths:ints path_pair_starts:ints
    token_ids:ids texts:texts segments:texts spans:texts
""")
PARTITIONS = schema("""
    partition:int token_start:int pair_start:int row_start:int n_tokens:int n_pairs:int n_rows:int
    needs:ints
""")

# Each of these holds one entry per token. The `tokens` view unnests them under the second name.
TOKEN_LISTS = {"token_ids": "token_id", "texts": "text", "segments": "segment", "spans": "span"}
# A column of `runs.parquet` with this prefix is a list too, which `tokens` unnests without it.
TOKEN_PREFIX = "token:"
# Two such lists locate each token in its run's text. Earlier releases did not store them.
CHARACTER_OFFSETS = ("char_start", "char_end")
PATH_LISTS = ["path_starts", "path_lengths", "path_pair_starts"]

# A generated run has these columns too, with the prefix. The view `responses` shows them.
RESPONSES = schema("""
    response:text finish_reason:text n_generated:int sum_logprob mean_logprob
    sum_entropy mean_entropy temperature top_p top_k:int stop:text
""")
RESPONSE_PREFIX = "responses:"
# A graded run has these, which are ordinary labels.
GRADES = schema("correct:bool is_refusal:bool")

OK = "ok"
# A filter of rows, which gives the values that some columns may have.
Among = dict[str, pa.Array]


def table_writer(file: Path, schema: pa.Schema) -> pq.ParquetWriter:
    coded = []
    for field in schema:
        is_list = pa.types.is_list(field.type)
        # Floats seldom repeat, so building a dictionary of them only wastes time.
        if not pa.types.is_floating(field.type.value_type if is_list else field.type):
            coded.append(f"{field.name}.list.element" if is_list else field.name)
    return pq.ParquetWriter(
        file, schema, compression="zstd", use_dictionary=coded, write_page_checksum=True
    )


def write_table(file: Path, table: pa.Table) -> None:
    with table_writer(file, table.schema) as writer:
        writer.write_table(table)


@dataclass(frozen=True, eq=False)
class Footer:
    """What a Parquet file's footer says: its columns, fcdb's metadata, and which have NULLs.

    `read_footer` returns the same object until the file changes, so it can be a cache's key.
    """

    columns: dict[str, pa.DataType]
    metadata: dict[bytes, bytes]
    empty: frozenset[str]
    """The columns that are NULL in every row."""
    with_gaps: frozenset[str]
    """The columns that are NULL in some row."""
    n_rows: int


@cached_by_file(2**16)
def read_footer(file: Location) -> Footer:
    footer = pq.read_metadata(for_arrow(file))
    columns = {field.name: field.type for field in footer.schema.to_arrow_schema()}
    ours = {key: text for key, text in (footer.metadata or {}).items() if key.startswith(b"fcdb")}
    n_nulls = dict.fromkeys(columns, 0)
    for rows in map(footer.row_group, range(footer.num_row_groups)):
        for chunk in map(rows.column, range(rows.num_columns)):
            if chunk.path_in_schema in n_nulls and chunk.statistics:
                n_nulls[chunk.path_in_schema] += chunk.statistics.null_count
    empty = frozenset(name for name, n in n_nulls.items() if 0 < n == footer.num_rows)
    with_gaps = frozenset(name for name, n in n_nulls.items() if n)
    return Footer(columns, ours, empty, with_gaps, footer.num_rows)


def read_batches(
    file: Location, columns: list[str], n_rows: int = 1024
) -> Iterator[pa.RecordBatch]:
    """Yield a table a few rows at a time, so that memory does not grow with it."""
    with reading(file), _opened(file) as opened:
        for group in range(opened.num_row_groups):
            yield from opened.iter_batches(n_rows, [group], columns, use_threads=False)


def read_row_groups(file: Location) -> Iterator[pa.Table]:
    with reading(file), _opened(file) as opened:
        for group in range(opened.num_row_groups):
            yield opened.read_row_group(group, use_threads=False)


def read_every_row(file: Location) -> None:
    """Read and discard every row of a Parquet file, to raise if a page's checksum is wrong."""
    with _opened(file) as opened:
        for group in range(opened.num_row_groups):  # pyarrow 18 fails on a file that has none.
            for _ in opened.iter_batches(row_groups=[group]):
                pass


def read_table(file: Location, **selection: Any) -> pa.Table:
    """Read a Parquet file, verifying its checksums. `selection` has `columns` and `filters`."""
    with reading(file):
        # Each of Arrow's threads would keep the memory that it had used.
        settings = {"partitioning": None, "page_checksum_verification": True, "use_threads": False}
        return pq.read_table(for_arrow(file), **settings, **selection)


def read_matching(file: Location, columns: list[str], among: Among) -> pa.Table:
    """Read the rows whose value in each column of `among` is one of those given for that column.

    Row groups are skipped by their range of the first such column. This takes half the time of
    `read_table` with `filters`, which starts Arrow's query engine.
    """
    key, needed = next(iter(among)), list(dict.fromkeys([*columns, *among]))
    with reading(file), _opened(file, pre_buffer=True) as opened:
        found, wanted = [], np.asarray(among[key])
        key_column = [column.path for column in opened.schema].index(key)
        for group in range(opened.num_row_groups):
            bounds = opened.metadata.row_group(group).column(key_column).statistics
            is_known = bounds is not None and bounds.has_min_max
            if is_known and not ((wanted >= bounds.min) & (wanted <= bounds.max)).any():
                continue
            rows = opened.read_row_group(group, needed, use_threads=False)
            is_kept = reduce(pc.and_, (pc.is_in(rows[name], among[name]) for name in among))
            found.append(rows if pc.all(is_kept).as_py() else rows.filter(is_kept))
        rows = pa.concat_tables(found) if found else opened.schema_arrow.empty_table()
        return rows.select(columns)


def _opened(file: Location, **options: Any) -> pq.ParquetFile:
    return pq.ParquetFile(for_arrow(file), page_checksum_verification=True, **options)
