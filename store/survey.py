"""What in a database can be read, so that one damaged file stops only what depends on it."""

import os
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from fcdb.errors import FcdbError, UnreadableError
from fcdb.store.files import cached_by_file, reading
from fcdb.store.folder import ExperimentFolder, experiment_folders, is_experiment
from fcdb.store.locations import Location, read_ahead
from fcdb.store.parquet import read_every_row, read_footer
from fcdb.store.results import (
    USER_PREFIX,
    final_file,
    result_files,
    result_tables,
    saved_metadata,
    user_names,
)

# Each file of a plan part, and the views that read it.
_PLAN_FILES = {
    "queries.parquet": {"experiments", "queries"},
    "runs.parquet": {"runs", "tokens"},
    "partitions.parquet": set(),
}


@dataclass
class Survey:
    tables: dict[ExperimentFolder, dict[str, list[Location]]] = field(default_factory=dict)
    """Each readable experiment, with the files of its readable result tables, by view."""
    plan_parts: list[Location] = field(default_factory=list)
    committed: dict[str, list[int]] = field(default_factory=dict)
    faults: list[FcdbError] = field(default_factory=list)

    @property
    def table_names(self) -> set[str]:
        """The names of the result tables, and of their views where those differ."""
        tables = [table for of in self.tables.values() for table in of.items()]
        return {view for view, _ in tables} | {fs[0].parent.name for _, fs in tables if fs}


def survey(root: Location, experiment: str | None = None, in_use: Collection[str] = ()) -> Survey:
    """DuckDB ignores Parquet's checksums, so the files of the views `in_use` are read through."""
    found = Survey()
    for path in [root / experiment] if experiment else experiment_folders(root):
        if is_experiment(path):
            try:
                _add_experiment(found, ExperimentFolder(root, path.name), in_use)
            except FcdbError as fault:
                found.faults.append(fault)
    for path in root.glob(experiment or "[!.]*") if isinstance(root, Path) else ():
        if path.is_symlink() and not os.path.exists(path):  # noqa: PTH110 (It never raises.)
            message = f"The link {path} leads nowhere. Mount its disk, or delete the link."
            found.faults.append(UnreadableError(message))
    _rename_saved_views(found.tables.values())
    return found


def _add_experiment(found: Survey, folder: ExperimentFolder, in_use: Collection[str]) -> None:
    _ = folder.manifest
    parts = folder.plan_parts()
    read_ahead(read_footer, (part / name for part in parts for name in _PLAN_FILES))
    for name, views in _PLAN_FILES.items():
        _require_readable([part / name for part in parts], whole=not views.isdisjoint(in_use))
    found.committed[folder.name] = folder.committed()
    found.plan_parts += parts
    found.tables[folder], tables = {}, result_tables(folder)
    read_ahead(read_footer, (final_file(folder, table) for table in tables))
    for table in tables:
        try:
            is_in_use = table in in_use or USER_PREFIX + table in in_use
            _require_readable(files := result_files(folder, table), whole=is_in_use)
            found.tables[folder][table] = files
        except FcdbError as fault:
            found.faults.append(fault)


def _rename_saved_views(experiments: Collection[dict[str, list[Location]]]) -> None:
    """Give a saved table another view than a computed table of its name in another experiment."""
    computed = {table for of in experiments for table, files in of.items() if not are_saved(files)}
    for tables in experiments:
        for table in [t for t, files in tables.items() if t in computed and are_saved(files)]:
            name = next(name for name in user_names(table) if name not in {*tables, *computed})
            tables[name] = tables.pop(table)


def are_saved(files: list[Location]) -> bool:
    return all(file.name == "all.parquet" and saved_metadata(file) is not None for file in files)


_read_every_row_once = cached_by_file(2**16)(read_every_row)


def _require_readable(files: list[Location], whole: bool) -> None:
    for file in files:
        with reading(file):
            read_footer(file)
            if whole:
                _read_every_row_once(file)
