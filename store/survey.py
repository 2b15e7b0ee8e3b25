"""What in a database can be read, so that one damaged file stops only what depends on it."""

from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

import pyarrow.parquet as pq

from fcdb.errors import FcdbError
from fcdb.store.arrays import reading
from fcdb.store.folder import ExperimentFolder, experiment_folders
from fcdb.store.results import result_files, result_tables

_PLAN_FILES = ("queries.parquet", "runs.parquet", "partitions.parquet")


@dataclass
class Survey:
    tables: dict[ExperimentFolder, list[str]] = field(default_factory=dict)
    """Each readable experiment, with its readable result tables."""
    faults: list[FcdbError] = field(default_factory=list)


def survey(root: Path, experiment: str | None = None) -> Survey:
    found = Survey()
    for path in experiment_folders(root):
        if experiment not in (None, path.name):
            continue
        try:
            folder = ExperimentFolder(root, path.name)
            _ = folder.manifest
            _require_readable([part / name for part in folder.plan_parts() for name in _PLAN_FILES])
        except FcdbError as fault:
            found.faults.append(fault)
            continue
        found.tables[folder] = []
        for table in result_tables(folder):
            try:
                remedy = "Delete it, and run `fcdb analyze` or `fcdb patch` to compute it again."
                _require_readable(result_files(folder, table), remedy=remedy)
                found.tables[folder].append(table)
            except FcdbError as fault:
                found.faults.append(fault)
    return found


def _require_readable(files: list[Path], **advice: str) -> None:
    for file in files:
        with reading(file, **advice):
            status = file.stat()
            _check_footer(file, status.st_size, status.st_mtime_ns)


@lru_cache(maxsize=2**16)
def _check_footer(file: Path, *version: int) -> None:
    pq.read_metadata(file)
