"""Finding and removing what fcdb wrote and nothing uses: lenses, and the remains of stopped work.

A file counts only by a name that fcdb gives, so a user's own files stay, and so do results that
have been set aside, since a saved table cannot be computed again.
"""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass

from fcdb.errors import FcdbError, StoreError
from fcdb.store.annotations.writing import unused_files
from fcdb.store.arrays import GROUP
from fcdb.store.catalog_file import refresh_catalog
from fcdb.store.files import (
    LENSES,
    all_files_under,
    discard,
    drafts_in,
    is_out_of_reach,
    lexists,
    linked_folder,
    names_in,
    remove_abandoned_drafts,
    writing,
)
from fcdb.store.folder import ExperimentFolder, experiment_folders, is_valid_name
from fcdb.store.locations import Location
from fcdb.store.locks import LOCKS, is_locked
from fcdb.store.manifest import Manifest
from fcdb.store.remote.snapshot import MANIFEST, UNTIL, is_unfinished
from fcdb.store.storage import COPYING, MARKER, STAGING, draft_folders, storage_at
from fcdb.terminal import Reporter

_SET_ASIDE = r"\.set-aside-\d+"
_LENS = re.compile(rf"[0-9a-f]{{16}}({_SET_ASIDE})?")
_IN_LENS = re.compile(
    r"vocabulary\.parquet|lens\.zarr/((\w+/)?zarr\.json|\w+/c(/\d+)+)"
    rf"|(heads|neurons)-\w+-\d+\.parquet|{re.escape(UNTIL)}[\w.]+"
)
_REPAIRED = re.compile(rf"(commits/\d+\.json|{GROUP}/\w+/c(/\d+)+){_SET_ASIDE}")


@dataclass(frozen=True)
class Leftover:
    """A file or folder that fcdb wrote and no longer needs, with its size."""

    path: Location
    kind: str
    """A description, such as "unused lens"."""
    bytes: int


def clean(root: Location, *, dry_run: bool, reporter: Reporter) -> list[Leftover]:
    """Delete unused lenses and the remains of interrupted writes and repairs, and return them.

    Anything that a running writer may need is kept. With `dry_run`, nothing is deleted.
    """
    if not any(map(lexists, (root / LOCKS, root / LENSES))):
        return []  # fcdb has never written here.
    with writing(root, "Get write access to clean it."):
        found = []
        for folder in (root, root / LENSES, root / COPYING):
            found += _abandoned_drafts(folder)
            if not dry_run:
                remove_abandoned_drafts(folder)
        busy = names_being_written(root)
        names = {folder.name for folder in experiment_folders(root)} | storage_at(
            root
        ).hidden_names()
        for name in sorted(filter(is_valid_name, names)):
            if name in busy:
                reporter.say(f"Left alone: {name!r} is being written to.")
                continue
            try:
                found += _clean_experiment(ExperimentFolder(root, name), dry_run)
            except FcdbError as obstacle:
                reporter.say(f"Left alone: {obstacle}")
        with nullcontext() if dry_run else cleaning_lenses(root):
            for leftover in _unused_lenses(root, reporter):
                found.append(leftover)
                if not dry_run:
                    _remove(leftover.path)
    if not dry_run:
        refresh_catalog(root)
    return found


def names_being_written(root: Location) -> set[str]:
    """Return the names of the experiments that have a living writer, whether they exist or not."""
    return set(filter(is_valid_name, storage_at(root).locked_names()))


@contextmanager
def cleaning_lenses(root: Location) -> Iterator[None]:
    """Keep new writers waiting while unused lenses are removed.

    A new experiment's lens is stored before the manifest that names it. So a writer takes its own
    lock and then waits for this one, while a cleaning takes this one and then looks for writers.
    """
    with ExitStack() as held:
        try:
            held.enter_context(storage_at(root).lock(LENSES))
        except BlockingIOError as error:
            raise StoreError(f"Another process is cleaning {root}. Wait for it.") from error
        yield


def _clean_experiment(folder: ExperimentFolder, dry_run: bool) -> list[Leftover]:
    found = list(_in_experiment(folder))
    if not found or dry_run:
        return found
    with folder.lock():  # Taking it clears the drafts and the workers' files.
        due = list(_in_experiment(ExperimentFolder(folder.root, folder.name)))
        for leftover in due:
            _remove(leftover.path)
    return due + [each for each in found if each not in due and not lexists(each.path)]


def _in_experiment(folder: ExperimentFolder) -> Iterator[Leftover]:
    path, database = folder.path, storage_at(folder.root)
    draft = database.hidden_folder(folder.name)
    keys = storage_at(draft).list_keys()
    # A hidden folder that is not the experiment's own place may have its manifest already.
    is_ours = is_unfinished(keys) or (MARKER in keys and draft != path)
    if is_ours and not linked_folder(draft / MARKER, folder.root):
        yield _leftover(draft, "unfinished experiment")
    if not folder.exists() or path.is_symlink():
        return
    for inner in draft_folders(path):
        if not linked_folder(inner / "any", path):
            yield from _abandoned_drafts(inner)
    if (path / STAGING).is_dir():
        yield _leftover(path / STAGING, "cluster workers' files")
    activations, written = folder.activations(), set(folder.written())
    # A commit that is there may have been misplaced, and then its shards are worth keeping.
    unwritten = [p for p in folder.partitions() if p.number not in written]
    unwritten = [p for p in unwritten if not lexists(folder.commit_file(p.number))]
    shards = {f"{GROUP}/{name}" for p in unwritten for name in activations.shard_names(p)}
    for key, size in unused_files(folder).items():
        yield Leftover(path / key, "superseded labels", size)
    for key, size in all_files_under(path).items():
        if key in shards or _REPAIRED.fullmatch(key):
            kind = "uncommitted shard" if key in shards else "set aside by a repair"
            yield Leftover(path / key, kind, size)


def _abandoned_drafts(folder: Location) -> list[Leftover]:
    drafts = drafts_in(folder).items()
    return [_leftover(draft, "unfinished write") for draft, lock in drafts if not is_locked(lock)]


def _unused_lenses(root: Location, reporter: Reporter) -> list[Leftover]:
    if (root / LENSES).is_symlink():  # Other databases may share it.
        return []
    busy = names_being_written(root)
    storage_at(root).refresh()  # A writer may have finished since it was listed.
    try:
        used = {f.name: Manifest.read(f / MANIFEST).lens for f in experiment_folders(root)}
    except FcdbError as fault:
        reporter.say(f"The lenses are left alone, since one may be in use. {fault}")
        return []
    lost = {name for name in names_in(root) if is_out_of_reach(root / name)}
    if unknown := sorted((busy | lost) - used.keys()):
        reporter.say(f"The lenses are left alone, since {unknown[0]!r} may need one.")
        return []
    files: dict[str, dict[str, int]] = {}
    for key, size in all_files_under(root / LENSES).items():
        name, _, within = key.partition("/")
        if _LENS.fullmatch(name) and name not in used.values():
            files.setdefault(name, {})[within] = size
    found = []
    for name, sizes in sorted(files.items()):
        if foreign := [within for within in sizes if not _IN_LENS.fullmatch(within)]:
            reporter.say(f"Left alone: fcdb did not write {root / LENSES / name / foreign[0]}.")
        else:
            found.append(Leftover(root / LENSES / name, "unused lens", sum(sizes.values())))
    return found


def _leftover(folder: Location, kind: str) -> Leftover:
    return Leftover(folder, kind, sum(all_files_under(folder).values()))


def _remove(path: Location) -> None:
    if path.is_file():
        path.unlink()
    else:
        discard(path)
