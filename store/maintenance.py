"""Checking every stored byte, marking what is damaged, and removing experiments."""

import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from fcdb.errors import DamagedError, StoreError
from fcdb.store.arrays import Activations
from fcdb.store.files import reading
from fcdb.store.folder import ExperimentFolder
from fcdb.store.layout import VARIABLES, Extent, Partition
from fcdb.store.lens import read_lens
from fcdb.store.results import require_no_strays, result_files, result_tables
from fcdb.store.tables import read_every_row
from fcdb.terminal import Reporter


@dataclass(frozen=True)
class Damage:
    experiment: str
    message: str
    repaired: bool
    """Whether it has been marked, so that the command which made it will make it again."""


# A check, and how to mark its subject as not yet computed, if that can be done.
_Check = tuple[Callable[[], object], Callable[[], object] | None]


def verify(folder: ExperimentFolder, *, repair: bool, reporter: Reporter) -> list[Damage]:
    found = []
    with folder.lock() if repair else nullcontext():
        try:
            checks = list(_checks(folder))
        except StoreError as fault:
            return [Damage(folder.name, str(fault), repaired=False)]
        with reporter.progress(f"Verifying {folder.name}", len(checks)) as advance:
            for check, mark in checks:
                try:
                    check()
                except StoreError as fault:
                    if repair and mark:
                        mark()
                    found.append(Damage(folder.name, str(fault), repair and mark is not None))
                advance(1)
    return found


def _checks(folder: ExperimentFolder) -> Iterator[_Check]:
    """Raises if the manifest, plan or array metadata is damaged, which nothing repairs."""
    activations = folder.activations()
    for file in (file for part in folder.plan_parts() for file in part.glob("[!.]*.parquet")):
        _read_table(file)
    planned = {partition.number: partition for partition in folder.partitions()}
    folder.queries(["query_id"]), folder.runs([])
    if not planned.keys() >= set(committed := folder.committed()):
        raise DamagedError(f"{folder.path / 'plan'} lacks a part. Restore it from a copy.")
    activations.check_metadata(planned[committed[-1]].stop if committed else Extent())
    yield partial(read_lens, folder.lens_folder), partial(_discard, folder.lens_folder)
    for number in committed:
        yield (
            partial(_read_partition, activations, planned[number]),
            folder.commit_file(number).unlink,
        )
    for table in result_tables(folder):
        yield partial(require_no_strays, folder, table), None
        for file in result_files(folder, table):
            yield partial(_read_table, file), file.unlink


def _read_table(file: Path) -> None:
    with reading(file):
        read_every_row(file)


def _read_partition(activations: Activations, partition: Partition) -> None:
    for variable in VARIABLES:
        places = np.arange(partition.start.along(variable), partition.stop.along(variable))
        if not np.isfinite(activations.take(variable, places)).all():
            raise DamagedError(
                f"{activations.path / variable.name} has gaps in partition {partition.number}."
            )


def remove_experiment(folder: ExperimentFolder) -> None:
    with folder.lock():
        _discard(folder.path)


def _discard(path: Path) -> None:
    """Take a folder out of sight in one step, then delete it. Of a link, only the link goes."""
    if path.exists():
        workshop = path.parent / f".draft-{uuid.uuid4().hex}"
        workshop.mkdir()
        path.rename(workshop / "unpublished")
        shutil.rmtree(workshop, ignore_errors=True)
