"""Reading and writing result tables, and telling whether they still describe the stored data."""

import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import cache, partial
from typing import Any

import pandas as pd
import pyarrow as pa

from fcdb.errors import FcdbError, NotFoundError
from fcdb.store.checked_json import digest
from fcdb.store.files import atomic_write, cached_by_file, reading, require_inside
from fcdb.store.folder import ExperimentFolder
from fcdb.store.locations import Location
from fcdb.store.result_files import (
    PROVENANCE,
    SAVED_AT,
    USES_PROBES,
    Provenance,
    command_for,
    provenance_of,
    read_provenance,
    result_file,
    result_files,
    result_tables,
    saved_metadata,
)
from fcdb.store.saved_names import move_saved_table
from fcdb.store.tables import read_footer, read_table, table_writer

__all__ = [
    "METHOD_VERSION",
    "Provenance",
    "is_current",
    "is_saved",
    "is_stale",
    "outdated_patch_files",
    "pools_prompt_lengths",
    "read_provenance",
    "read_result",
    "result_tables",
    "table_version",
    "was_saved_earlier",
    "writing_result",
]

# Raise it when a definition changes, so that older results are computed again.
METHOD_VERSION = 2


def table_version(folder: ExperimentFolder, table: str) -> str:
    """Return a digest that changes whenever a table is made from something else, or grows."""
    described = []
    for file in result_files(folder, table):
        with reading(file):
            record = provenance_of(file)
            # A saved table has no record, and a batch of patches can lose rows.
            contents = file.stat().st_size if record else hashlib.sha256(file.read_bytes()).digest()
            described.append(repr((file.name, contents, record)))
    return digest(described)


def is_stale(folder: ExperimentFolder, table: str) -> bool:
    """Return whether a table was computed from other data than is stored, or by another method."""
    return _Staleness(folder).is_stale(table)


def is_current(folder: ExperimentFolder, record: Provenance) -> bool:
    """Return whether all that one file was computed from is still as it was."""
    return _Staleness(folder).is_current(record)


class _Staleness:
    """One look at an experiment. Many tables share their inputs, so each is judged once."""

    def __init__(self, folder: ExperimentFolder) -> None:
        self._folder, self._data_version = folder, cache(folder.data_version)
        self._version, self.is_stale = cache(partial(table_version, folder)), cache(self._is_stale)

    def _is_stale(self, table: str) -> bool:
        folder = self._folder
        if table == "patching":
            return bool(outdated_patch_files(folder))
        if is_saved(folder, table):
            has_ids = "query_id" in read_footer(result_file(folder, table)).columns
            return was_saved_earlier(folder, table) and not has_ids
        records = filter(None, map(provenance_of, result_files(folder, table)))
        return not all(map(self.is_current, records)) or pools_prompt_lengths(folder, table)

    def is_current(self, record: Provenance) -> bool:
        if record.parameters.get("method_version") != METHOD_VERSION:
            return False
        try:
            if trained_on := record.parameters.get("trained_on"):
                name, version = trained_on
                if ExperimentFolder(self._folder.root, name).data_version() != version:
                    return False
            return record.data_version in ("", self._data_version()) and all(
                self._version(table) == version and not self.is_stale(table)
                for table, version in record.inputs.items()
            )
        except FcdbError:  # What it was computed from has gone, or cannot be read.
            return False


def pools_prompt_lengths(folder: ExperimentFolder, table: str) -> bool:
    """Return whether this is a `patch_curves` that averages positions over unequal prompts.

    Version 0.2.0 wrote those. Raising `METHOD_VERSION` would have outdated every other result too.
    """
    is_made = table == "patch_curves" and read_provenance(folder, table) is not None
    return is_made and _has_uneven_positions(result_file(folder, table))


@cached_by_file(256)
def _has_uneven_positions(file: Location) -> bool:
    place = ["sweep", "metric", "position"]
    rows = read_table(file, columns=[*place, "n"], filters=[("position", ">=", 0)]).to_pandas()
    n_queries = rows[~rows["sweep"].str.startswith("checked")].groupby(place)["n"].max()
    return bool((n_queries.groupby(place[:2]).nunique() > 1).any())


def is_saved(folder: ExperimentFolder, table: str) -> bool:
    """Return whether the user saved this table."""
    return saved_metadata(result_file(folder, table)) is not None


def was_saved_earlier(folder: ExperimentFolder, table: str) -> bool:
    """Return whether the experiment has changed since the user saved this table."""
    if version := (saved_metadata(result_file(folder, table)) or {}).get(SAVED_AT):
        return version.decode() != folder.data_version()
    return len(folder.plan_parts()) > 1  # With no record, any growth may have come after it.


def outdated_patch_files(folder: ExperimentFolder) -> dict[Location, Provenance]:
    """Return those that used probes which have been fitted again since, or are due to be."""
    files = [f for f in result_files(folder, "patching") if f.stem.endswith(USES_PROBES)]
    records, judge = {file: provenance_of(file) for file in files}, _Staleness(folder)
    return {file: r for file, r in records.items() if r and not judge.is_current(r)}


def read_result(
    folder: ExperimentFolder, table: str, columns: list[str] | None = None, **equal_to: Any
) -> pd.DataFrame:
    filters = [(column, "=", value) for column, value in equal_to.items()] or None
    if not (files := result_files(folder, table)):
        raise NotFoundError(
            f"Experiment {folder.name!r} has no {table}. Run `{command_for(table)}`."
        )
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
    with atomic_write(file) as draft, table_writer(draft, schema) as writer:

        def append(frame: pd.DataFrame) -> None:
            if len(frame):
                absent = dict.fromkeys(name for name in schema.names if name not in frame)
                filled = frame.assign(**absent)
                writer.write_table(
                    pa.Table.from_pandas(filled, schema, preserve_index=False, nthreads=1)
                )

        yield append
        writer.add_key_value_metadata({PROVENANCE: json.dumps(asdict(provenance))})
        move_saved_table(folder, table)
