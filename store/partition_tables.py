"""Result tables that have one file for each partition, such as `predictions` and `experts`.

A partition's rows depend only on its own tokens, so its file stays current as the experiment grows.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fcdb.store.folder import ExperimentFolder
from fcdb.store.locations import Location
from fcdb.store.materialize import Part, write_part
from fcdb.store.parquet import read_table
from fcdb.store.results import provenance_of, records_of, result_file
from fcdb.store.tables import TABLES, QueryCoverage, Table


def _stem(partition: int) -> str:
    return f"{partition:019d}"


def write_partition(
    folder: ExperimentFolder,
    table: Table,
    partition: int,
    rows: pd.DataFrame,
    parameters: Mapping[str, Any],
) -> None:
    """Commit the rows of all a partition's tokens. The caller must hold the lock."""
    # In a bucket, a paused writer's file can arrive after its experiment has been replaced.
    own = {"batch": _stem(partition), **parameters, "experiment_created": folder.manifest.created}
    write_part(folder, Part(table, None, own, {}, _stem(partition), uses_activations=False), rows)


def read_partition(folder: ExperimentFolder, table: Table, partition: int) -> pa.Table:
    """Return a partition's stored rows."""
    return read_table(result_file(folder, table.name, _stem(partition))).cast(table.schema)


def is_outdated(folder: ExperimentFolder, file: Location) -> bool:
    """Return whether a file was made by another method, or for an experiment that was replaced."""
    record = provenance_of(file)
    expected = {
        "method_version": TABLES[file.parent.name].version,
        "experiment_created": folder.manifest.created,
    }
    return record is None or any(record.parameters.get(n) != v for n, v in expected.items())


def stored_parameter(folder: ExperimentFolder, table: Table, parameter: str) -> dict[int, Any]:
    """Return a recorded parameter of each current file, by its partition's number."""
    return {
        int(record.parameters["batch"]): record.parameters[parameter]
        for file, record in records_of(folder, table.name).items()
        if not is_outdated(folder, file)
    }


def coverage_without(folder: ExperimentFolder, missing: Sequence[int]) -> QueryCoverage | None:
    """Return how many stored queries lie outside the `missing` partitions, or None if all do."""
    if not missing:
        return None
    n_lacking = len(pc.unique(folder.runs(missing, ["query_id"])["query_id"]))
    n_stored = folder.coverage().n_stored
    return QueryCoverage(n_stored - n_lacking, n_stored, is_outgrown=True)
