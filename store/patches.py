"""The `patching` table, which grows by a file for each batch."""

import time
from collections.abc import Collection
from dataclasses import replace

import pandas as pd

from fcdb.store.files import names_in, require_inside
from fcdb.store.folder import ExperimentFolder
from fcdb.store.locations import Location
from fcdb.store.result_files import BATCH_FILE, USES_PROBES, Provenance, provenance_of, result_files
from fcdb.store.results import METHOD_VERSION, outdated_patch_files, writing_result
from fcdb.store.tables import PATCHING, read_table

_TABLE = "patching"
_KEY = ["sweep", "variant", "readout", "reverse", "query_id"]
Key = tuple[str, str, str, bool, str]


def add_patches(folder: ExperimentFolder, rows: pd.DataFrame) -> None:
    suffix = USES_PROBES if (rows["sweep"] == "direction").any() else ""
    name = f"{_next_batch(folder):019d}{suffix}"
    provenance = Provenance(
        folder.data_version(), {"method_version": METHOD_VERSION, "batch": name}
    )
    with writing_result(folder, _TABLE, PATCHING, provenance, name) as append:
        append(rows)


def _next_batch(folder: ExperimentFolder) -> int:
    """Return a number for a batch's file that is above those of the earlier ones."""
    if not folder.is_remote:
        return time.time_ns()
    # A paused writer's batch then has the name of its successor's, and only one is kept.
    names = filter(BATCH_FILE.fullmatch, names_in(folder.path / "results" / _TABLE))
    return max((int(name[:19]) for name in names), default=0) + 1


def current_patches(folder: ExperimentFolder) -> set[Key]:
    files = set(result_files(folder, _TABLE)) - set(outdated_patch_files(folder))
    tables = (read_table(file, columns=_KEY).group_by(_KEY).aggregate([]) for file in files)
    return {key for table in tables for key in table.to_pandas().itertuples(False, None)}


def drop_outdated(folder: ExperimentFolder, due: Collection[Key]) -> None:
    """Delete the outdated rows that are about to be computed again, and keep the others."""
    for file, provenance in outdated_patch_files(folder).items():
        rows = read_table(file).to_pandas()
        kept = rows[~pd.MultiIndex.from_frame(rows[_KEY]).isin(due)]
        if kept.empty:
            require_inside(file, folder.path)
            file.unlink()
        elif len(kept) < len(rows):
            with writing_result(folder, _TABLE, PATCHING, provenance, file.stem) as append:
                append(kept)


def make_room_for(
    folder: ExperimentFolder, incoming: Collection[Location], but: Collection[Location]
) -> None:
    """Free the rows and the names that batches from another database are about to take."""
    tables = (read_table(file, columns=_KEY).group_by(_KEY).aggregate([]) for file in incoming)
    taken = {key for table in tables for key in table.to_pandas().itertuples(False, None)}
    names = {file.name for file in incoming}
    for file in (file for file in result_files(folder, _TABLE) if file not in but):
        rows, record = read_table(file).to_pandas(), provenance_of(file)
        kept = rows[~pd.MultiIndex.from_frame(rows[_KEY]).isin(taken)]
        taken.update(kept[_KEY].itertuples(False, None))  # A crash here can have left two.
        if len(kept) == len(rows) and file.name not in names:
            continue
        require_inside(file, folder.path)
        if len(kept) and record:
            number = max(_next_batch(folder), *(int(name[:19]) + 1 for name in names))
            name = f"{number:019d}{file.stem[19:]}"
            record = replace(record, parameters=record.parameters | {"batch": name})
            with writing_result(folder, _TABLE, PATCHING, record, name) as append:
                append(kept)
        file.unlink()
