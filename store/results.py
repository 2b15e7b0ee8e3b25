"""Reading and writing result tables, and telling whether they still describe the stored data."""

import json
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal

import pandas as pd
import pyarrow as pa

from fcdb.errors import FcdbError, NotFoundError
from fcdb.patching.coverage import coverage, has_unfinished_sweep
from fcdb.store.files import published, reading, require_inside, set_aside
from fcdb.store.folder import ExperimentFolder, digest
from fcdb.store.result_files import (
    PROVENANCE,
    SAVED_AT,
    USES_PROBES,
    Provenance,
    provenance_of,
    read_provenance,
    result_file,
    result_files,
    result_tables,
    saved_metadata,
)
from fcdb.store.tables import PATCH_SUMMARIES, read_table, table_writer

__all__ = [
    "METHOD_VERSION",
    "Provenance",
    "coverage",
    "input_version",
    "is_stale",
    "outdated_patch_files",
    "read_provenance",
    "read_result",
    "result_state",
    "result_tables",
    "stated_coverage",
    "writing_result",
]

# Raise it when a definition changes, so that older results are computed again.
METHOD_VERSION = 2
_PATCH_TABLES = ("patching", *PATCH_SUMMARIES)


def input_version(folder: ExperimentFolder, table: str) -> str:
    """Return a digest that changes whenever the data that `table` is computed from does."""
    if table in PATCH_SUMMARIES:
        return digest(_names_and_sizes(result_files(folder, "patching")))
    if table != "findings":
        return folder.data_version()
    transfers = [
        (file.name, repr(provenance_of(file))) for file in result_files(folder, "cross_transfer")
    ]
    patches = _names_and_sizes(result_files(folder, "patching"))
    return digest([folder.data_version(), patches, transfers])


def _names_and_sizes(files: list[Path]) -> list[tuple[str, int]]:
    described = []
    for file in files:
        with reading(file):
            described.append((file.name, file.stat().st_size))
    return described


def result_state(folder: ExperimentFolder, table: str) -> Literal["current", "stale", "partial"]:
    """Return whether a table is right, is due to be made again, or lacks queries added since."""
    try:
        if is_stale(folder, table):
            return "stale"
        return "partial" if _lacks_later_queries(folder, table) else "current"
    except FcdbError:  # It, or what it was computed from, cannot be read.
        return "stale"


def stated_coverage(folder: ExperimentFolder, table: str) -> tuple[int, int] | None:
    """Return the coverage of a table whose queries the user chose: patches, or a saved table."""
    try:
        if table in _PATCH_TABLES:
            return coverage(folder, "patching")
        return coverage(folder, table) if _is_saved(folder, table) else None
    except FcdbError:
        return None


def is_stale(folder: ExperimentFolder, table: str) -> bool:
    """Return whether a table was computed from other data than is stored, or by another method."""
    if table in _PATCH_TABLES and outdated_patch_files(folder):
        return True
    if table == "patching":
        return False
    if _is_saved(folder, table):
        return _was_saved_earlier(folder, table) and coverage(folder, table) is None
    if table == "findings":
        inputs = (t for t in result_tables(folder) if t != table and not _is_saved(folder, t))
        if any(is_stale(folder, name) for name in inputs):
            return True
    records = filter(None, map(provenance_of, result_files(folder, table)))
    return not all(_is_current(folder, table, record) for record in records)


def _is_current(folder: ExperimentFolder, table: str, record: Provenance) -> bool:
    if record.parameters.get("method_version") != METHOD_VERSION:
        return False
    try:
        if trained_on := record.parameters.get("trained_on"):
            name, version = trained_on
            if ExperimentFolder(folder.root, name).data_version() != version:
                return False
        return record.data_version == input_version(folder, table)
    except FcdbError:  # What it was computed from has gone, or cannot be read.
        return False


def _lacks_later_queries(folder: ExperimentFolder, table: str) -> bool:
    if table in _PATCH_TABLES:
        earlier = _of_earlier_data(folder, result_files(folder, "patching"))
        return bool(earlier) and has_unfinished_sweep(folder, earlier)
    if _is_saved(folder, table) and _was_saved_earlier(folder, table):
        counts = coverage(folder, table)
        return counts is not None and counts[0] < counts[1]
    return False


def _is_saved(folder: ExperimentFolder, table: str) -> bool:
    return saved_metadata(result_file(folder, table)) is not None


def _was_saved_earlier(folder: ExperimentFolder, table: str) -> bool:
    if version := (saved_metadata(result_file(folder, table)) or {}).get(SAVED_AT):
        return version.decode() != folder.data_version()
    return len(folder.plan_parts()) > 1  # With no record, any growth may have come after it.


def outdated_patch_files(folder: ExperimentFolder) -> dict[Path, Provenance]:
    """Return those that used probes which have been fitted again since, or are due to be."""
    files = [f for f in result_files(folder, "patching") if f.stem.endswith(USES_PROBES)]
    records = {file: provenance_of(file) for file in files}
    return {file: r for file, r in records.items() if r and not _is_current(folder, "patching", r)}


def _of_earlier_data(folder: ExperimentFolder, files: list[Path]) -> list[Path]:
    # Stored patches may record a digest of the partitions' numbers alone. That cannot tell two
    # experiments apart, but it does tell whether this one has grown.
    manifest = folder.manifest
    of_numbers = digest([manifest.settings.revision, manifest.lens, folder.committed()])
    current = (folder.data_version(), of_numbers)
    records = {file: provenance_of(file) for file in files}
    return [file for file, r in records.items() if r and r.data_version not in current]


def read_result(
    folder: ExperimentFolder, table: str, columns: list[str] | None = None, **equal_to: Any
) -> pd.DataFrame:
    filters = [(column, "=", value) for column, value in equal_to.items()] or None
    if not (files := result_files(folder, table)):
        command = {"patching": "patch", "cross_transfer": "transfer"}.get(table, "analyze")
        raise NotFoundError(f"Experiment {folder.name!r} has no {table}. Run `fcdb {command}`.")
    parts = (read_table(file, columns=columns, filters=filters) for file in files)
    return pa.concat_tables(parts).to_pandas()


@contextmanager
def writing_result(
    folder: ExperimentFolder,
    table: str,
    schema: pa.Schema,
    provenance: Provenance,
    name: str = "all",
) -> Iterator[Callable[[pd.DataFrame], None]]:
    """Yield a function that appends rows. They replace the old table together, at the end.

    NaN and absent columns become NULL. Notes may be added to `provenance` until then.
    """
    require_inside(file := result_file(folder, table, name), folder.path)
    with published(file) as draft, table_writer(draft, schema) as writer:

        def append(frame: pd.DataFrame) -> None:
            if len(frame):
                absent = dict.fromkeys(name for name in schema.names if name not in frame)
                filled = frame.assign(**absent)
                writer.write_table(
                    pa.Table.from_pandas(filled, schema, preserve_index=False, nthreads=1)
                )

        yield append
        writer.add_key_value_metadata({PROVENANCE: json.dumps(asdict(provenance))})
        if saved_metadata(file) is not None:  # The user had the name before fcdb did.
            warnings.warn(
                f"fcdb has a table {table!r} of its own. Yours is kept as {set_aside(file)}.",
                stacklevel=1,
            )
