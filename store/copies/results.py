"""Copying result tables into an earlier copy, where someone may have added results of their own."""

from collections.abc import Iterator
from contextlib import nullcontext

from fcdb.store.copies.destination import Checksum, Destination
from fcdb.store.files import reading, set_aside
from fcdb.store.folder import ExperimentFolder
from fcdb.store.locations import Location
from fcdb.store.materialize import (
    finish_commit,
    keys_in,
    move_saved_table,
    next_batch,
    remove_rows,
    replacing,
)
from fcdb.store.parquet import read_every_row
from fcdb.store.results import (
    BATCH_NAME,
    provenance_of,
    records_of,
    result_files,
    result_tables,
    stem_of,
)
from fcdb.store.staleness import Staleness
from fcdb.store.storage import blocks_of
from fcdb.store.tables import TABLES, Table


def files_in_order(folder: ExperimentFolder) -> dict[str, Location]:
    """Return every result file by its key, each after those that it was computed from."""
    files = {table: result_files(folder, table) for table in result_tables(folder)}
    ordered: dict[str, Location] = {}
    seen = set()

    def add(table: str) -> None:
        if table in files and table not in seen:
            seen.add(table)
            for record in filter(None, map(provenance_of, files[table])):
                for needed in record.inputs:
                    add(needed.partition("/")[0])
            ordered.update({f"results/{table}/{stem_of(f)}.parquet": f for f in files[table]})

    for table in files:
        add(table)
    return ordered


def checked_table(file: Location) -> Iterator[bytes]:
    """Check a Parquet file's own checksums, and return its bytes a block at a time."""
    with reading(file):
        read_every_row(file)
    return blocks_of(file)


def update_results(
    source: ExperimentFolder, files: dict[str, Location], target: ExperimentFolder
) -> list[Location]:
    """Copy the new and changed result `files` of `source` into `target`, an earlier copy.

    Files of `target` that hold a conflicting result are set aside. Return their new paths.
    """
    finish_commit(target)
    # A writer in the source may have deleted a file since it was listed.
    files = {key: file for key, file in files.items() if file.exists()}
    staleness, due, displaced = Staleness(), dict[str, Location](), list[Location]()
    tables = dict.fromkeys(file.parent.name for file in files.values())
    for name in tables:
        own = {key: file for key, file in files.items() if file.parent.name == name}
        if name in TABLES and TABLES[name].key and records_of(source, name):
            due |= _new_batches(TABLES[name], own, target, displaced)
            continue
        for key, file in own.items():
            if (there := target.path / key).exists():
                if not _supersedes(file, there, target, staleness.is_stale_file(source, file)):
                    continue
                if _is_another_result(file, there):
                    displaced += [there, *_orphaned_by(there, files, target)]
            due[key] = file
    displaced = list(dict.fromkeys(displaced))
    places = [target.path / key for key in due]
    is_replacement = bool(displaced) or any(place.exists() for place in places)
    kept = [set_aside(file, keep=True) for file in displaced]
    # New files can arrive one by one, but none may stand beside an old one that it replaces.
    with replacing(target, places, displaced) if is_replacement else nullcontext(places) as drafts:
        for file, draft in zip(due.values(), drafts, strict=True):
            key = f"results/{draft.parent.name}/{draft.name}"
            Destination(target.path).put(key, checked_table(file))
    for name in tables:
        if len(result_files(target, name)) > 1:  # One side's table may be the user's own.
            move_saved_table(target, name)
    return kept


def _new_batches(
    table: Table, files: dict[str, Location], target: ExperimentFolder, displaced: list[Location]
) -> dict[str, Location]:
    """Return those of the source's batch `files` that the copy `target` lacks.

    The copy's rows that have the same keys as rows of those batches are deleted first. The copy's
    batches whose parameters conflict with the source's are appended to `displaced`.
    """
    # Buckets number their batches, so two databases can each have their own under one name.
    arrived = [
        k for k, f in files.items() if (target.path / k).exists() and _are_equal(f, target.path / k)
    ]
    due = {key: file for key, file in files.items() if key not in arrived}
    if table.is_outdated:
        due = {key: file for key, file in due.items() if not table.is_outdated(target, file)}
    if not due:
        return {}
    incoming = [record.parameters for file in due.values() if (record := provenance_of(file))]
    taken, stems = keys_in(table, due.values()), {stem_of(file) for file in due.values()}
    numbers = [int(stem[:19]) for stem in stems if BATCH_NAME.fullmatch(stem)]
    for file, record in records_of(target, table.name).items():
        if f"results/{table.name}/{file.name}" in arrived:
            continue
        if table.conflicts and any(table.conflicts(record.parameters, p) for p in incoming):
            displaced.append(file)
            continue
        stem = ""
        if stem_of(file) in stems:
            number = max(next_batch(target, table), max(numbers, default=0) + 1)
            stem = f"{number:019d}{stem_of(file)[19:]}"
        remove_rows(target, table, file, taken, stem)
    return due


def _supersedes(file: Location, there: Location, target: ExperimentFolder, is_stale: bool) -> bool:
    """Return whether the source's result `file` should replace the file `there` in `target`.

    `is_stale` says whether `file` is stale in the source. A stale result, or one computed from
    other data than `target` has, replaces nothing, unless its table grows with the experiment. A
    table that the user saved is replaced if it differs.
    """
    record, other = provenance_of(file), provenance_of(there)
    if record is None or other is None:  # A table that the user saved, or a damaged one.
        return not _are_equal(file, there)
    if record == other and file.stat().st_size == there.stat().st_size:
        return False
    if (table := TABLES.get(file.parent.name)) and table.grows:
        return True
    # The copy may have gone ahead, and then its own result is the one that describes it.
    return not is_stale and record.data_version in ("", target.data_version())


def _is_another_result(file: Location, there: Location) -> bool:
    """Return whether the copy's file `there` must be set aside before `file` replaces it.

    It must if it is a keyed result with other parameters, or if either file has no provenance.
    """
    record, other = provenance_of(file), provenance_of(there)
    if record is None or other is None:
        return True
    return "part" in other.parameters and record.parameters != other.parameters


def _orphaned_by(
    there: Location, files: dict[str, Location], target: ExperimentFolder
) -> Iterator[Location]:
    """Yield the copy's files that belong to the same result as `there`, but are not in `files`.

    `there` is about to be replaced, and nothing from the source would replace these. For example, a
    probe that was fitted again without baselines would keep its old rows in `probe_baselines`.
    """
    table, record = TABLES.get(there.parent.name), provenance_of(there)
    if table and record and "part" in record.parameters:
        for other in (other for other in TABLES.values() if other.made_by == table.made_by):
            key = f"results/{other.name}/{there.name}"
            if key not in files and (file := target.path / key).exists() and provenance_of(file):
                yield file


def _are_equal(file: Location, other: Location) -> bool:
    return Checksum.of(blocks_of(file)) == Checksum.of(blocks_of(other))
