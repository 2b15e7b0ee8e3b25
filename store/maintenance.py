"""Checking every stored byte, setting aside what is damaged, and removing experiments."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial

import numpy as np

from fcdb.errors import DamagedError, NotApplicableError, StoreError, UnreadableError
from fcdb.store.arrays import GROUP, Activations
from fcdb.store.files import (
    all_files_under,
    as_own_database,
    discard,
    lexists,
    linked_folder,
    names_in,
    reading,
    require_inside,
    set_aside,
)
from fcdb.store.folder import PLAN_FILES, ExperimentFolder, experiment_names, is_experiment
from fcdb.store.layout import Extent, Partition
from fcdb.store.lens import lens_files, read_lens
from fcdb.store.locations import Location, uncached
from fcdb.store.materialize import finish_commit, writing
from fcdb.store.model_record import ModelRecord
from fcdb.store.parquet import read_every_row
from fcdb.store.projections import projection_files
from fcdb.store.remote.snapshot import MANIFEST
from fcdb.store.report_files import delete_report_of
from fcdb.store.results import (
    JOURNAL,
    STAGED,
    TABLE_NAME,
    final_file,
    provenance_of,
    result_file,
    result_files,
    result_tables,
    stem_of,
)
from fcdb.terminal import Reporter


@dataclass(frozen=True)
class Damage:
    """A problem that `verify` found: its experiment, its message and whether it was repaired."""

    experiment: str
    message: str
    repaired: bool
    """Whether the damaged part was set aside, so that its command will compute it again."""
    kept_as: Location | None = None
    """Where the repair has put the file or folder that it took out of use."""


# A check, and the file to set aside if it finds damage, or None if that cannot be repaired.
_Check = tuple[Callable[[], object], Location | None]


def verify(folder: ExperimentFolder, *, repair: bool, reporter: Reporter) -> list[Damage]:
    """Read all of an experiment, and return the problems. `repair` sets damaged parts aside."""
    found = []
    with folder.lock() if repair else nullcontext(), uncached(folder.root):
        try:
            if repair:
                finish_commit(folder)
            checks = list(_checks(folder))
            strays = list(stray_files(folder))
        except StoreError as fault:
            return [Damage(folder.name, str(fault), repaired=False)]
        with reporter.progress(f"Verifying {folder.name}", len(checks)) as advance:
            for check, subject in checks:
                try:
                    check()
                except StoreError as fault:
                    if repair and subject and isinstance(fault, DamagedError):
                        found.append(_repair(folder, subject, fault))
                    else:
                        found.append(Damage(folder.name, str(fault), repaired=False))
                advance(1)
    messages = (f"fcdb did not write {path}, and ignores it. Move it elsewhere." for path in strays)
    return found + [Damage(folder.name, message, repaired=False) for message in messages]


def _repair(folder: ExperimentFolder, subject: Location, fault: DamagedError) -> Damage:
    try:
        is_shared = folder.manifest.lens and folder.lens_folder in (subject, subject.parent)
        require_inside(subject, folder.root if is_shared else folder.path)
    except StoreError as refusal:
        return Damage(folder.name, f"{fault} {refusal}", repaired=False)
    if folder.storage.allows_late_writes:  # An ingest then keeps the shards that it finds.
        damaged = (p for p in folder.partitions() if folder.commit_file(p.number) == subject)
        names = (name for each in damaged for name in folder.activations().shard_names(each))
        for shard in filter(lexists, (folder.path / GROUP / name for name in names)):
            set_aside(shard)
    kept_as = set_aside(subject) if subject.exists() else None
    return Damage(folder.name, str(fault), repaired=True, kept_as=kept_as)


def _checks(folder: ExperimentFolder) -> Iterator[_Check]:
    """Yield (check function, file to set aside if it fails, or None) for an experiment's data.

    Damage to the manifest, calibration, plan, labels or arrays' metadata raises at once instead.
    """
    activations = folder.activations()
    if folder.manifest.calibration:
        folder.calibration()
    for file in (part / name for part in folder.plan_parts() for name in PLAN_FILES):
        _read_table(file)
    for file in folder.annotation_files():
        _read_table(file)
    planned = {partition.number: partition for partition in folder.partitions()}
    folder.queries(["query_id"]), folder.runs([], ["query_id", "path_starts"])
    committed = folder.written()
    if not planned.keys() >= set(committed):
        raise DamagedError(f"{folder.path / 'plan'} lacks a part. Restore it from a copy.")
    activations.check_metadata(planned[committed[-1]].stop if committed else Extent())
    if folder.manifest.lens:
        yield partial(read_lens, folder.lens_folder), folder.lens_folder
    yield partial(ModelRecord.read, folder), None
    for file in (file for file in projection_files(folder).values() if file.exists()):
        yield partial(_read_table, file), file
    for number in committed:
        yield partial(_read_partition, activations, planned[number]), folder.commit_file(number)
    for table in result_tables(folder):
        yield partial(result_files, folder, table), None
        with suppress(StoreError):  # The check above reports a folder that cannot be listed.
            yield from ((partial(_read_table, file), file) for file in result_files(folder, table))


def _read_table(file: Location) -> None:
    with reading(file):
        read_every_row(file)


def _read_partition(activations: Activations, partition: Partition) -> None:
    for capture in activations.manifest.captures:
        places = np.arange(partition.start.along(capture), partition.stop.along(capture))
        if not np.isfinite(activations.take(capture, places)).all():
            raise DamagedError(
                f"The array {capture.name} has gaps in partition {partition.number}."
            )


def remove_experiment(folder: ExperimentFolder) -> None:
    """Delete an experiment, and the other experiments' results that compare them with it.

    The database's report is deleted too, unless it shows only other experiments. Raise StoreError
    if the folder is not an experiment, or contains another one.
    """
    if not is_experiment(folder.path):
        raise StoreError(f"{folder.path} is not an experiment, so fcdb leaves it alone.")
    with folder.lock(name_only=folder.path.is_symlink()):
        if inner := next(_experiments_within(folder.path), None):
            raise StoreError(
                f"{folder.path} holds another experiment, {inner}, which would go with it. Copy "
                f"that elsewhere if you need it, and remove it with `fcdb rm --db {inner.parent}`."
            )
        # These go first, because after a crash the command can be repeated only if the experiment
        # still exists.
        delete_report_of(folder.root, folder.name)
        for name in experiment_names(folder.root):
            if name != folder.name and not (folder.root / name).is_symlink():
                try:
                    _delete_results_about(folder, ExperimentFolder(folder.root, name))
                except (StoreError, OSError) as obstacle:
                    warnings.warn(
                        f"Any results that {name!r} has about {folder.name!r} stay, "
                        f"and are stale. {obstacle}",
                        stacklevel=4,
                    )
        discard(folder.path)


def _experiments_within(path: Location) -> Iterator[Location]:
    """Yield the experiments that deleting this folder would delete too."""
    keys = [] if path.is_symlink() else [key.split("/") for key in all_files_under(path)]
    for *parents, name, _ in (key for key in keys if key[1:] and key[-1] == MANIFEST):
        inner = as_own_database(path.joinpath(*parents)) / name
        if is_experiment(inner):
            yield inner


def _delete_results_about(removed: ExperimentFolder, other: ExperimentFolder) -> None:
    """Delete the results in `other` that compare it with `removed`, even under an older name."""
    version = None
    with suppress(StoreError):
        version = removed.data_version()

    def is_about_it(file: Location) -> bool:
        record = provenance_of(file)
        name, made_from = (record and record.other_experiment) or (stem_of(file), "")
        if not (record and record.other_experiment) and (record or name == "all"):
            return False
        return name == removed.name or (
            made_from == version and not is_experiment(other.root / name)
        )

    def find() -> list[Location]:
        tables = result_tables(other)
        return [
            file for table in tables for file in result_files(other, table) if is_about_it(file)
        ]

    if not find():
        return
    with writing(other, find, refreshes_catalog=False) as files:  # The removal refreshes it.
        for file in files:
            require_inside(file, other.path)
            for derived in (result_file(other, table) for table in result_tables(other)):
                quotes_it = (made := provenance_of(derived)) and file.parent.name in made.inputs
                if quotes_it and not linked_folder(derived, other.path):
                    derived.unlink()  # `analyze` makes it again.
            file.unlink(missing_ok=True)


def stray_files(folder: ExperimentFolder) -> Iterator[Location]:
    """Yield the files and folders among an experiment's data that fcdb did not write."""
    activations = folder.activations().only(folder.manifest.captures + folder.manifest.extending)
    arrays = list(activations.metadata_names())
    arrays += (name for each in folder.partitions() for name in activations.shard_names(each))
    files = {folder.path / GROUP / name for name in arrays}
    files.update(part / name for part in folder.plan_parts() for name in PLAN_FILES)
    files.update(map(folder.commit_file, folder.written()))
    tops = [folder.path / name for name in ("plan", "commits", GROUP, "results")]
    # The check of the lens reports a fault, and an imported experiment has no lens.
    with suppress(StoreError, NotApplicableError):
        files.update(folder.lens_folder / name for name in lens_files(folder.lens_folder))
        tops.append(folder.lens_folder / "lens.zarr")
    folders = {parent for file in files for parent in file.parents}
    results = folder.path / "results"
    files.add(results / JOURNAL)
    for table in filter(TABLE_NAME.fullmatch, _names(results)):
        folders.add(results / table)
        with suppress(UnreadableError):
            files.update(final_file(folder, table, stem_of(f)) for f in result_files(folder, table))

    def unknown_in(directory: Location) -> Iterator[Location]:
        for path in (directory / name for name in _names(directory)):
            if path in folders:
                yield from unknown_in(path)
            # Zarr writes a `.partial` file and renames it, so a crash can leave one.
            elif path not in files and path.suffix not in (".partial", STAGED) and lexists(path):
                yield path  # A bucket may still list the empty folder of a dropped array.

    for top in tops:
        yield from unknown_in(top)


def _names(directory: Location) -> list[str]:
    try:
        return names_in(directory)
    except UnreadableError:  # The checks of its files report that.
        return []
