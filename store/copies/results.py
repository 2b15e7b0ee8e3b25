"""Copying result tables into an earlier copy, where someone may have added results of their own."""

from collections.abc import Iterator
from itertools import groupby

from fcdb.store.copies.destination import Checksum, Destination, blocks_of
from fcdb.store.files import reading, set_aside
from fcdb.store.folder import ExperimentFolder
from fcdb.store.locations import Location
from fcdb.store.patches import make_room_for
from fcdb.store.result_files import USES_PROBES, provenance_of, result_files, result_tables
from fcdb.store.results import is_current
from fcdb.store.saved_names import move_saved_table
from fcdb.store.tables import read_every_row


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
                    add(needed)
            ordered.update({f"results/{table}/{file.name}": file for file in files[table]})

    for table in files:
        add(table)
    return ordered


def checked_table(file: Location) -> Iterator[bytes]:
    """Check a Parquet file's own checksums, and return its bytes a block at a time."""
    with reading(file):
        read_every_row(file)
    return blocks_of(file)


def update_results(files: dict[str, Location], target: ExperimentFolder) -> list[Location]:
    """Bring a copy's results up to date. Return where its own have been put out of the way."""
    destination, kept = Destination(target.path), []
    # A writer in the source may have deleted a file since it was listed.
    files = {key: file for key, file in files.items() if file.exists()}
    for table, of_table in groupby(files.items(), lambda item: item[1].parent.name):
        if table == "patching":
            _update_patches(dict(of_table), target)
            continue
        for key, file in of_table:
            if (there := target.path / key).exists():
                if not _supersedes(file, there, target):
                    continue
                if _is_another_result(file, there):
                    kept.append(set_aside(there))
            destination.put(key, checked_table(file))
        if len(result_files(target, table)) > 1:  # One side's table may be the user's own.
            move_saved_table(target, table)
    return kept


def _update_patches(files: dict[str, Location], target: ExperimentFolder) -> None:
    """Add the source's batches. The copy's own rows stay, unless they would then be there twice."""
    arrived = [file for file in result_files(target, "patching") if _is_among(file, files)]
    names = {file.name for file in arrived}
    due = {k: f for k, f in files.items() if f.name not in names and not _is_outdated(f, target)}
    if due:
        make_room_for(target, list(due.values()), but=arrived)
    for key, file in due.items():
        Destination(target.path).put(key, checked_table(file))


def _is_among(batch: Location, files: dict[str, Location]) -> bool:
    # Buckets number their batches, so two databases can each have their own under one name.
    file = files.get(f"results/patching/{batch.name}")
    return file is not None and _are_equal(file, batch)


def _is_outdated(batch: Location, target: ExperimentFolder) -> bool:
    record = provenance_of(batch) if batch.stem.endswith(USES_PROBES) else None
    return record is not None and not is_current(target, record)


def _supersedes(file: Location, there: Location, target: ExperimentFolder) -> bool:
    record, other = provenance_of(file), provenance_of(there)
    if record is None or other is None:  # A table that the user saved, or a damaged one.
        return not _are_equal(file, there)
    if record == other and file.stat().st_size == there.stat().st_size:
        return False
    # The copy may have gone ahead, and then its own result is the one that describes it.
    return is_current(target, record)


def _is_another_result(file: Location, there: Location) -> bool:
    """Return whether `there` holds what `file` does not replace, and no command makes unasked."""
    record, other = provenance_of(file), provenance_of(there)
    if record is None or other is None:
        return True
    return "part" in other.parameters and record.parameters != other.parameters


def _are_equal(file: Location, other: Location) -> bool:
    return Checksum.of(blocks_of(file)) == Checksum.of(blocks_of(other))
