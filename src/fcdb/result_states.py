"""Whether each result table is current, stale or partial, and how many queries it covers."""

from typing import Literal

import pyarrow as pa
import pyarrow.compute as pc

from fcdb.errors import FcdbError
from fcdb.patching.coverage import outgrown_sweeps, patch_coverage
from fcdb.store.folder import ExperimentFolder
from fcdb.store.result_files import provenance_of, result_file, result_files
from fcdb.store.results import is_saved, is_stale, read_provenance, was_saved_earlier
from fcdb.store.tables import read_footer, read_table


def result_state(folder: ExperimentFolder, table: str) -> Literal["current", "stale", "partial"]:
    """Return whether a table is right, is due to be made again, or lacks queries added since."""
    try:
        if is_stale(folder, table):
            return "stale"
        if _is_of_patches(folder, table):
            return "partial" if outgrown_sweeps(folder) else "current"
        is_earlier = is_saved(folder, table) and was_saved_earlier(folder, table)
        counts = _saved_coverage(folder, table) if is_earlier else None
        return "partial" if counts and counts[0] < counts[1] else "current"
    except FcdbError:  # It, or what it was computed from, cannot be read.
        return "stale"


def stated_coverage(folder: ExperimentFolder, table: str) -> tuple[int, int] | None:
    """Return the queries covered and stored, for patches and for a table that the user saved.

    For a result of an unfinished ingest, they are the queries that were stored and planned.
    """
    try:
        records = filter(None, map(provenance_of, result_files(folder, table)))
        if partial := [r.parameters["coverage"] for r in records if "coverage" in r.parameters]:
            n_stored, n_planned = min(partial)
            return n_stored, n_planned
        if _is_of_patches(folder, table):
            return patch_coverage(folder)
        return _saved_coverage(folder, table) if is_saved(folder, table) else None
    except FcdbError:
        return None


def _is_of_patches(folder: ExperimentFolder, table: str) -> bool:
    record = read_provenance(folder, table)
    return table == "patching" or (record is not None and set(record.inputs) == {"patching"})


def _saved_coverage(folder: ExperimentFolder, table: str) -> tuple[int, int] | None:
    if "query_id" not in read_footer(file := result_file(folder, table)).columns:
        return None
    covered = read_table(file, columns=["query_id"])["query_id"].cast(pa.string())
    stored = pc.unique(folder.runs(folder.committed(), ["query_id"])["query_id"])
    return pc.sum(pc.is_in(stored, covered), min_count=0).as_py(), len(stored)
