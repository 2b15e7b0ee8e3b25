"""Reading an experiment's plan, and the commits that make its partitions visible.

The plan lists the queries, runs and partitions. It has one part for each ingest that added queries.
"""

import hashlib
import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from fcdb.store.arrays import Written
from fcdb.store.checked_json import digest, verified
from fcdb.store.files import cached_by_file, reading
from fcdb.store.format1 import RUN_OFFSETS, upgrade_runs
from fcdb.store.int8 import RecordedErrors
from fcdb.store.layout import LAST, Indices, Partition
from fcdb.store.locations import Location
from fcdb.store.manifest import Manifest
from fcdb.store.parquet import (
    PATH_LISTS,
    TOKEN_PREFIX,
    Among,
    read_footer,
    read_matching,
    read_table,
)


def columns_of(file: Location) -> dict[str, pa.DataType]:
    """Return the type of each column of one of the plan's files."""
    with reading(file):
        return read_footer(file).columns


def common_types(files: Iterable[Location]) -> dict[str, pa.DataType]:
    """Return, for each column of these files, a type that holds its values from all of them."""
    types: dict[str, pa.DataType] = {}
    for file in files:
        for name, kind in columns_of(file).items():
            types[name] = _common_type(types.get(name, kind), kind)
    return types


def _common_type(first: pa.DataType, second: pa.DataType) -> pa.DataType:
    if first == second:
        return first
    if pa.types.is_list(first) and pa.types.is_list(second):
        return pa.list_(_common_type(first.value_type, second.value_type))
    return pa.float64() if {first, second} == {pa.int64(), pa.float64()} else pa.string()


def as_lists(values: pa.Array, lengths: Indices) -> pa.ListArray:
    """Split one value for each token into a list for each run, given the runs' `lengths`."""
    return pa.ListArray.from_arrays(np.append(0, np.cumsum(lengths)).astype(np.int32), values)


def with_columns(rows: pa.Table, types: Mapping[str, pa.DataType]) -> pa.Table:
    """Return rows of the plan with these columns and types. A column that they lack is NULL.

    A list of labels for tokens has a NULL for each token, so `rows` must then have `n_tokens`.
    """
    columns = {}
    for name, kind in types.items():
        if name in rows.column_names:
            columns[name] = rows[name].cast(kind)
        elif name.startswith(TOKEN_PREFIX):
            lengths = rows["n_tokens"].to_numpy()
            columns[name] = as_lists(pa.nulls(int(lengths.sum()), kind.value_type), lengths)
        else:
            columns[name] = pa.nulls(len(rows), kind)
    return pa.table(columns)


def attention_readouts(readouts: Sequence[str]) -> list[str]:
    """Return the readouts for which `runs` records the offset of a row of attention weights.

    They are `readouts`, or only the last token if there are none.
    """
    return list(readouts) or [LAST]


def readout_columns(readouts: Sequence[str], row_readouts: Sequence[str]) -> list[str]:
    """Return the names of the columns of `runs` that locate each readout's token and values.

    `readouts` get a token position and an attention offset. `row_readouts` are those whose states
    are stored in a row of their own, and get that row's number.
    """
    return [
        *(f"{name}_position" for name in readouts),
        *(f"{name}_row" for name in row_readouts),
        *(f"{name}_pair_start" for name in attention_readouts(readouts)),
    ]


def offset_columns(manifest: Manifest) -> list[str]:
    """Return the columns of `runs` that say where a run's values are."""
    of_readouts = readout_columns(manifest.readouts, manifest.row_readouts)
    return ["query_id", "run", "partition", "n_tokens", "n_stem", *PATH_LISTS, *of_readouts]


def rows_in(partitions: Sequence[int], ids: Collection[str] | None = None) -> Among:
    """Return a filter for the rows in these partitions, and of the queries `ids` if given."""
    among = {"partition": pa.array(partitions, pa.int64())}
    return among if ids is None else among | {"query_id": pa.array(ids, pa.string())}


def read_runs(file: Location, columns: list[str], among: Among) -> pa.Table:
    """Read the rows of `runs` that match a filter from `rows_in`, in the current format."""
    present = columns_of(file)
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
