"""What in a database can be read, so that one damaged file stops only what depends on it."""

from collections.abc import Collection
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

import pyarrow.parquet as pq

from fcdb.errors import FcdbError
from fcdb.store.files import reading
from fcdb.store.folder import ExperimentFolder, experiment_folders
from fcdb.store.results import require_no_strays, result_files, result_tables
from fcdb.store.tables import read_every_row

# Each file of a plan part, and the views that read it.
_PLAN_FILES = {
    "queries.parquet": {"experiments", "queries"},
    "runs.parquet": {"runs", "tokens"},
    "partitions.parquet": set(),
}
_RECOMPUTE = "Delete it, and run `fcdb analyze` or `fcdb patch` to compute it again."


@dataclass
class Survey:
    tables: dict[ExperimentFolder, list[str]] = field(default_factory=dict)
    """Each readable experiment, with its readable result tables."""
    faults: list[FcdbError] = field(default_factory=list)


def survey(root: Path, experiment: str | None = None, in_use: Collection[str] = ()) -> Survey:
    """DuckDB ignores Parquet's checksums, so the files of the views `in_use` are read through."""
    found = Survey()
    for path in experiment_folders(root):
        if experiment not in (None, path.name):
            continue
        try:
            folder = ExperimentFolder(root, path.name)
            _ = folder.manifest
            parts = folder.plan_parts()
            for name, views in _PLAN_FILES.items():
                files = [part / name for part in parts]
                _require_readable(files, whole=not views.isdisjoint(in_use))
        except FcdbError as fault:
            found.faults.append(fault)
            continue
        found.tables[folder] = []
        for table in result_tables(folder):
            try:
                require_no_strays(folder, table)
                _require_readable(result_files(folder, table), table in in_use, remedy=_RECOMPUTE)
                found.tables[folder].append(table)
            except FcdbError as fault:
                found.faults.append(fault)
    return found


def _require_readable(files: list[Path], whole: bool, **advice: str) -> None:
    for file in files:
        with reading(file, **advice):
            status = file.stat()
            _check(file, whole, status.st_size, status.st_mtime_ns)


@lru_cache(maxsize=2**16)
def _check(file: Path, whole: bool, *version: int) -> None:
    (read_every_row if whole else pq.read_metadata)(file)
