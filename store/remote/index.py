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
        columns = file.read(_SCHEMA.names, use_threads=False).cast(_SCHEMA).to_pydict().values()
    except (OSError, pa.ArrowException) as error:
        raise ValueError(str(error)) from error
    return {
        key: Indexed(Entry(size, version), content)
        for key, size, version, content in zip(*columns, strict=True)
        if key and not {"", ".", ".."}.intersection(key.split("/"))
    }
