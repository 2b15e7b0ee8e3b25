"""Reading an experiment's plan, and the commits that make its partitions visible.

The plan lists the queries, runs and partitions. It has one part for each ingest that added queries.
"""

import hashlib
import json
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from fcdb.store.arrays import Written
from fcdb.store.checked_json import digest, verified
from fcdb.store.files import cached_by_file, reading
from fcdb.store.format1 import RUN_OFFSETS, upgrade_runs
from fcdb.store.int8 import RecordedErrors
from fcdb.store.layout import Partition
from fcdb.store.locations import Location
from fcdb.store.parquet import Among, read_footer, read_matching, read_table


def columns_of(part: Location, table: str) -> dict[str, pa.DataType]:
    """Return the column types of a table, such as "queries", in one part of the plan."""
    file = part / f"{table}.parquet"
    with reading(file):
        return read_footer(file).columns


def rows_in(partitions: Sequence[int], ids: Collection[str] | None = None) -> Among:
    """Return a filter for the rows in these partitions, and of the queries `ids` if given."""
    among = {"partition": pa.array(partitions, pa.int64())}
    return among if ids is None else among | {"query_id": pa.array(ids, pa.string())}


def read_runs(part: Location, columns: list[str], among: Among) -> pa.Table:
    """Read the runs of a plan part that match a filter from `rows_in`, in the current format."""
    file, present = part / "runs.parquet", columns_of(part, "runs")
    if "path_starts" in present:
        return read_matching(file, columns, among)
    needed = list(dict.fromkeys(name for name in columns + RUN_OFFSETS if name in present))
    return upgrade_runs(read_matching(file, needed, among)).select(columns)


def plan_digest(part: Location) -> str:
    """Return the SHA-256 digest of `queries.parquet` in `part`, a folder of the plan."""
    file = part / "queries.parquet"
    with reading(file):
        return _file_digest(file)


@cached_by_file(2**12)
def _file_digest(file: Location) -> str:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()


def partitions_in(part: Location) -> list[Partition]:
    file = part / "partitions.parquet"
    with reading(file):
        return _read_partitions(file)


@cached_by_file(2**12)
def _read_partitions(file: Location) -> list[Partition]:
    return [Partition.from_row(row) for row in read_table(file).to_pylist()]


class Commit(NamedTuple):
    """The contents of a partition's commit file: its number, and its shards' sizes and digests."""

    partition: int
    shards: Written
    digest: str
    experiment_created: str | None
    """The creation time of the experiment that this commit belongs to.

    It is recorded in a bucket, where a paused writer's commit can arrive after the experiment was
    replaced.
    """
    errors: RecordedErrors
    """The errors of int8 in this partition. Other experiments record none."""


@cached_by_file(2**16)
def read_commit(file: Location) -> Commit:
    record = verified(dict(json.loads(file.read_bytes())), required=False)
    shards = {"files": dict(record["files"]), "fingerprints": record.get("fingerprints", {})}
    created = record.get("experiment_created")
    errors = record.get("errors", {})
    return Commit(record["partition"], shards, shards_digest(record), created, errors)


def shards_digest(record: dict[str, Any]) -> str:
    """Return a digest of a commit's shards as they were first written, with every layer."""
    return str(record.get("first_digest") or digest([record["files"], record.get("fingerprints")]))
