"""`catalog.duckdb.index`: a Parquet table of all files, with the text of each commit.

A web server cannot be listed, so there it is the listing. In a bucket it only spares a request for
each commit, and a row counts only while the bucket lists that very version of the file.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from fcdb.store.remote.client import Entry

INDEX = "catalog.duckdb.index"
COMMIT_KEY = re.compile(r"[^/]+/commits/\d+\.json")
_MAX_DEPTH = 32
_SCHEMA = pa.schema(
    {"key": pa.string(), "size": pa.int64(), "version": pa.string(), "content": pa.binary()}
)


class Indexed(NamedTuple):
    entry: Entry
    content: bytes | None


def encode_index(files: Mapping[str, Indexed]) -> bytes:
    rows = [
        {"key": key, **entry._asdict(), "content": content}
        for key, (entry, content) in sorted(files.items())
    ]
    table, sink = pa.Table.from_pylist(rows, _SCHEMA), pa.BufferOutputStream()
    pq.write_table(table, sink, compression="zstd", use_dictionary=False, write_page_checksum=True)
    return bytes(sink.getvalue())


def decode_index(data: bytes) -> dict[str, Indexed]:
    """Return the files by key. Raise ValueError on damage."""
    try:
        file = pq.ParquetFile(pa.BufferReader(data), page_checksum_verification=True)
        table = file.read(_SCHEMA.names, use_threads=False).cast(_SCHEMA)
    except (OSError, pa.ArrowException) as error:
        raise ValueError(str(error)) from error
    if any(table[name].null_count for name in ("key", "size", "version")):
        raise ValueError("a row lacks its key, size or version")
    return {
        key: Indexed(Entry(size, version), content)
        for key, size, version, content in zip(*table.to_pydict().values(), strict=True)
        if _is_safe(key)
    }


def _is_safe(key: str) -> bool:
    """Return whether a key from a stranger's index stays in the database, and can be a path."""
    parts = key.split("/")
    return key.isprintable() and len(parts) <= _MAX_DEPTH and not {"", ".", ".."} & {*parts}
