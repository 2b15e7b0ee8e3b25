"""Reading the Parquet tables of one plan part."""

import hashlib
from collections.abc import Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from fcdb.store.files import cached_by_file, reading
from fcdb.store.format1 import RUN_OFFSETS, upgrade_runs
from fcdb.store.layout import Partition
from fcdb.store.locations import Location
from fcdb.store.parquet import read_footer, read_table


def in_partitions(numbers: Sequence[int]) -> Any:
    """Return an Arrow expression for the rows of these partitions."""
    number = pc.field("partition")
    # The bounds let Parquet skip row groups.
    bounds = (number >= min(numbers, default=0)) & (number <= max(numbers, default=0))
    return bounds & number.isin(pa.array(numbers, pa.int64()))


def columns_of(part: Location, table: str) -> dict[str, pa.DataType]:
    with reading(file := part / f"{table}.parquet"):
        return read_footer(file).columns


def read_runs(part: Location, columns: list[str], wanted: Any) -> pa.Table:
    file, present = part / "runs.parquet", columns_of(part, "runs")
    if "path_starts" in present:
        return read_table(file, columns=columns, filters=wanted)
    needed = list(dict.fromkeys(name for name in columns + RUN_OFFSETS if name in present))
    return upgrade_runs(read_table(file, columns=needed, filters=wanted)).select(columns)


def plan_digest(part: Location) -> str:
    with reading(file := part / "queries.parquet"):
        return _file_digest(file)


@cached_by_file(2**12)
def _file_digest(file: Location) -> str:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()


def partitions_in(part: Location) -> list[Partition]:
    with reading(file := part / "partitions.parquet"):
        return _read_partitions(file)


@cached_by_file(2**12)
def _read_partitions(file: Location) -> list[Partition]:
    return [Partition.from_row(row) for row in read_table(file).to_pylist()]
