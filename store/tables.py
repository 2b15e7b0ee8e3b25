"""The Parquet tables that several stages share, and how any table is read and written."""

from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from fcdb.store.files import cached_by_file, reading

_TYPES = {
    "text": pa.string(),
    "int": pa.int64(),
    "bool": pa.bool_(),
    "vector": pa.list_(pa.float32()),
    "texts": pa.list_(pa.string()),
    "ids": pa.list_(pa.int32()),
    "": pa.float64(),
}


def schema(columns: str) -> pa.Schema:
    """From words of the form name:type. Without a type, a column is float64."""
    parts = (column.partition(":") for column in columns.split())
    return pa.schema({name: _TYPES[kind] for name, _, kind in parts})


QUERIES = schema("""
    query_id:text prompt:text correct:text incorrect:text domain:text category:text status:text
    contrast_prompt:text deep_keywords:texts surface_keywords:texts missing_keywords:texts
    correct_token:text incorrect_token:text control_token:text
    correct_token_id:int incorrect_token_id:int control_token_id:int
    statement:text label:bool response:text query_group:text
    ordinal:int partition:int query_hash:text
""")
RUNS = schema("""
    query_id:text run:text n_tokens:int n_stem:int answer_position:int partition:int
    stem_start:int tail_start:int stem_pair_start:int tail_pair_start:int answer_row:int end_row:int
    answer_pair_start:int end_pair_start:int
    token_ids:ids texts:texts segments:texts spans:texts
""")
PATCHING = schema("""
    query_id:text sweep:text variant:text reverse:bool readout:text metric:text
    layer:int head:int position:int source target patched recovery
    probe_change donor:text self_test:bool
""")
PATCH_SUMMARIES = ("patch_curves", "patch_bands", "patch_tests")

# Each of these holds one entry per token. The `tokens` view unnests them under the second name.
TOKEN_LISTS = {"token_ids": "token_id", "texts": "text", "segments": "segment", "spans": "span"}
RUN_SCALARS = [name for name in RUNS.names if name not in TOKEN_LISTS]

OK = "ok"


def table_writer(file: Path, schema: pa.Schema) -> pq.ParquetWriter:
    return pq.ParquetWriter(file, schema, compression="zstd", write_page_checksum=True)


def write_table(file: Path, table: pa.Table) -> None:
    with table_writer(file, table.schema) as writer:
        writer.write_table(table)


class Footer(NamedTuple):
    columns: dict[str, pa.DataType]
    metadata: dict[bytes, bytes]


@cached_by_file(2**16)
def read_footer(file: Path) -> Footer:
    footer = pq.read_metadata(file)
    columns = {field.name: field.type for field in footer.schema.to_arrow_schema()}
    ours = {key: text for key, text in (footer.metadata or {}).items() if key.startswith(b"fcdb")}
    return Footer(columns, ours)


def read_every_row(file: Path) -> None:
    """Check every page's checksum, a batch at a time."""
    with pq.ParquetFile(file, page_checksum_verification=True) as opened:
        for _ in opened.iter_batches():
            pass


def read_table(file: Path, **selection: Any) -> pa.Table:
    with reading(file):
        # Each of Arrow's threads would keep the memory that it had used.
        settings = {"partitioning": None, "page_checksum_verification": True, "use_threads": False}
        return pq.read_table(file, **settings, **selection)
