"""The Parquet tables of an experiment's plan."""

from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from fcdb.store.arrays import reading

_TEXT, _NUMBER = pa.string(), pa.int64()

QUERIES = pa.schema(
    {
        "query_id": _TEXT,
        "prompt": _TEXT,
        "correct": _TEXT,
        "incorrect": _TEXT,
        "domain": _TEXT,
        "category": _TEXT,
        "status": _TEXT,
        "contrast_prompt": _TEXT,
        "deep_keywords": pa.list_(_TEXT),
        "surface_keywords": pa.list_(_TEXT),
        "missing_keywords": pa.list_(_TEXT),
        "correct_token": _TEXT,
        "incorrect_token": _TEXT,
        "control_token": _TEXT,
        "correct_token_id": _NUMBER,
        "incorrect_token_id": _NUMBER,
        "control_token_id": _NUMBER,
        "ordinal": _NUMBER,
        "partition": _NUMBER,
        "query_hash": _TEXT,
    }
)

# Each of these holds one entry per token. The `tokens` view unnests them under the second name.
TOKEN_LISTS = {"token_ids": "token_id", "texts": "text", "segments": "segment", "spans": "span"}

RUNS = pa.schema(
    {
        "query_id": _TEXT,
        "run": _TEXT,
        "n_tokens": _NUMBER,
        "n_stem": _NUMBER,
        "answer_position": _NUMBER,
        "partition": _NUMBER,
        "stem_start": _NUMBER,
        "tail_start": _NUMBER,
        "stem_pair_start": _NUMBER,
        "tail_pair_start": _NUMBER,
        "answer_row": _NUMBER,
        "end_row": _NUMBER,
        "token_ids": pa.list_(pa.int32()),
        "texts": pa.list_(_TEXT),
        "segments": pa.list_(_TEXT),
        "spans": pa.list_(_TEXT),
    }
)
RUN_SCALARS = [name for name in RUNS.names if name not in TOKEN_LISTS]

OK = "ok"


def table_writer(file: Path, schema: pa.Schema) -> pq.ParquetWriter:
    return pq.ParquetWriter(file, schema, compression="zstd", write_page_checksum=True)


def write_table(file: Path, table: pa.Table) -> None:
    with table_writer(file, table.schema) as writer:
        writer.write_table(table)


def read_table(file: Path, **selection: Any) -> pa.Table:
    with reading(file):
        return pq.read_table(file, partitioning=None, page_checksum_verification=True, **selection)
