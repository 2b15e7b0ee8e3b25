"""Storage: bytes under keys such as `commits/0.json`, with locks, on a disk or in a bucket.

This module, `files.py`, `locations.py` and `remote/` are where a disk and a bucket differ. Code
above them works on either.
"""

import os
import shutil
import sys
import time
import uuid
from collections.abc import Collection, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Protocol, Self

from fcdb.store.files import (
    LENSES,
    atomic_write,
    files_under,
    lexists,
    names_in,
    reading,
    remove_abandoned_drafts,
    require_inside,
    subfolders,
    sync,
    sync_up,
)
from fcdb.store.locations import Location
from fcdb.store.locks import LOCKS, is_locked, locked, named_lock
from fcdb.store.remote.lease import Lease
from fcdb.store.remote.outages import N_REQUESTS
from fcdb.store.remote.path import RemotePath
from fcdb.store.remote.snapshot import ARRAYS, MANIFEST, UNTIL, is_unfinished

STAGING, COPYING = ".staging", ".copying"
# An experiment that is being built holds this file, and stays hidden until it has its manifest.
MARKER = UNTIL + MANIFEST
BLOCK_BYTES = 2**23
_POLL_SECONDS = 0.5


class Storage(Protocol):
    """A key-value store over a database's or an experiment's folder, with locks for writers."""

    n_parallel_requests: ClassVar[int]
    """How many reads or writes are worth having under way at once."""
    allows_late_writes: ClassVar[bool]
    """Whether a paused writer's request can still arrive after it has lost its lock."""

    def get(self, key: str) -> bytes: ...

    def size(self, key: str) -> int: ...

    def get_ranges(self, key: str, ranges: Iterable[tuple[int, int]]) -> Iterator[bytes]:
        """Yield the bytes of each (offset, length) range of the value stored under `key`."""

    def put(self, key: str, parts: Iterable[bytes]) -> None:
        """Store the parts end to end. The value appears whole and durably, or not at all."""

    def uncache(self, key: str) -> None:
        """Drop a value that was just written from the operating system's page cache."""

    def reading(self, key: str) -> AbstractContextManager[None]:
        """Turn a failure to read or decode this key's value into a StoreError that names it."""

    def get_uncached(self, key: str, size: int = 0) -> Iterator[bytes]:
        """Yield a value's bytes from the storage itself, bypassing caches and listings.

        `size` is the expected number of bytes, which lets a large value be fetched in blocks.
        """

    def list_keys(self) -> set[str]:
        """Return the key of every file in the folder, including an unpublished one's `MARKER`."""

    def delete(self, keys: Collection[str]) -> None: ...

    def refresh(self, *within: str) -> None:
        """Forget the cached listing of the subfolder `within`, so that others' writes are seen."""

    def refresh_if_replaced(self) -> None:
        """Forget this experiment's cached listing if it has been deleted or replaced."""

    # A database's names and locks

    def lock(self, name: str, *, with_folder: bool = False) -> AbstractContextManager[None]:
        """Hold the writer's lock on a name, such as an experiment's, or raise BlockingIOError.

        A dead writer's lock is free. On a disk, `with_folder` also locks the experiment under any
        other names that links give it, and clears what earlier writers left unfinished in it.
        """

    def locked_names(self) -> set[str]:
        """Return the names that a running writer has locked."""

    def wait_until_unlocked(self, name: str) -> None: ...

    def is_taken(self, name: str) -> bool:
        """Return whether `name` is unavailable for a new experiment in this database.

        It is if anything has that name, except an unfinished experiment that is still hidden.
        """

    def hidden_folder(self, name: str) -> Location:
        """Return the folder in which the new experiment `name` is built before it is published."""

    def hidden_names(self) -> set[str]:
        """Return the names under which an unpublished experiment may exist in `hidden_folder`."""

    def publish(self, name: str) -> None:
        """Make a hidden experiment that has its manifest visible, in one step."""

    def mount(self, connection: Any, current: Any) -> str:
        """Let a DuckDB connection read this database, and return the prefix of its files' paths.

        `current` is a function that returns the database's `Location`. A remote storage reads
        through it, so that a long-lived connection sees the latest listing of the files.
        """


@dataclass(frozen=True)
class DiskStorage:
    """The `Storage` of a folder on a local or mounted disk."""

    folder: Path
    n_parallel_requests: ClassVar[int] = 1
    allows_late_writes: ClassVar[bool] = False

    def get(self, key: str) -> bytes:
        return (self.folder / key).read_bytes()

    def size(self, key: str) -> int:
        return (self.folder / key).stat().st_size

    def get_ranges(self, key: str, ranges: Iterable[tuple[int, int]]) -> Iterator[bytes]:
        with (self.folder / key).open("rb", buffering=0) as file:
            for offset, length in ranges:
                yield os.pread(file.fileno(), length, offset)

    def put(self, key: str, parts: Iterable[bytes]) -> None:
        target = self._make_room(key)
        with atomic_write(target, top=self.folder) as draft, draft.open("xb") as file:
            file.writelines(parts)

    def uncache(self, key: str) -> None:
        if sys.platform == "linux":
            with (self.folder / key).open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def reading(self, key: str) -> AbstractContextManager[None]:
        return reading(self.folder / key)

    def get_uncached(self, key: str, size: int = 0) -> Iterator[bytes]:
        return blocks_of(self.folder / key)

    def list_keys(self) -> set[str]:
        marker = [MARKER] if (self.folder / MARKER).exists() else []
        return {*files_under(self.folder), *marker}

    def delete(self, keys: Collection[str]) -> None:
        for key in keys:
            require_inside(self.folder / key, self.folder)
            (self.folder / key).unlink(missing_ok=True)

    def refresh(self, *within: str) -> None:
        """Do nothing, since a disk's listings are not cached."""

    def refresh_if_replaced(self) -> None:
        """Do nothing, since a disk's listings are not cached."""

    @contextmanager
    def lock(self, name: str, *, with_folder: bool = False) -> Iterator[None]:
        path = self.folder / name
        with ExitStack() as held:
            held.enter_context(locked(named_lock(self.folder, name), wait=name == LENSES))
            folders: list[Location] = [self.folder, self.folder / LENSES]
            if with_folder:
                real = path.resolve()
                held.enter_context(locked(real / ".lock"))
                # The ingest that made the folder has only the lock of its name.
                if path.is_symlink() and (creator := real.parent / LOCKS / real.name).exists():
                    held.enter_context(locked(creator))
                DiskStorage(path).clear_workers()
                folders += draft_folders(path)
            for folder in folders:
                remove_abandoned_drafts(folder)
            yield

    def locked_names(self) -> set[str]:
        locks = self.folder / LOCKS
        return {name for name in names_in(locks) if is_locked(locks / name)}

    def wait_until_unlocked(self, name: str) -> None:
        with locked(named_lock(self.folder, name), wait=True):
            return

    def is_taken(self, name: str) -> bool:
        return lexists(self.folder / name)

    def hidden_folder(self, name: str) -> Location:
        return self.folder / COPYING / name

    def hidden_names(self) -> set[str]:
        return set(names_in(self.folder / COPYING))

    def publish(self, name: str) -> None:
        (self.folder / COPYING / name).rename(self.folder / name)
        sync(self.folder)
        with suppress(OSError):  # Another copy may be under way.
            (self.folder / COPYING).rmdir()
        DiskStorage(self.folder / name).delete([MARKER])

    def mount(self, connection: Any, current: Any) -> str:
        return f"{self.folder}/"

    def for_worker(self) -> Self:
        """Return storage in a new staging folder, to which one of a cluster's workers writes.

        Its files become part of this folder only through `take_over`, so a late write does no harm.
        """
        return type(self)(self.folder / STAGING / uuid.uuid4().hex)

    def take_over(self, worker: Self, keys: Iterable[str]) -> None:
        """Move the files `keys` here from a worker's staging folder, then delete that folder."""
        for key in keys:
            target = (worker.folder / key).replace(self._make_room(key))
            sync_up(target.parent, self.folder)
        shutil.rmtree(worker.folder, ignore_errors=True)

    def clear_workers(self) -> None:
        """Delete the staging folders of a cluster's workers."""
        if (staging := self.folder / STAGING).is_symlink():
            staging.unlink()
        shutil.rmtree(staging, ignore_errors=True)

    def _make_room(self, key: str) -> Path:
        target = self.folder / key
        require_inside(target, self.folder)
        target.parent.mkdir(parents=True, exist_ok=True)
        return target


@dataclass(frozen=True)
class RemoteStorage:
    """The `Storage` of a folder in a bucket, or of a read-only folder on a web server."""

    folder: RemotePath
    owner: str | None = None
    """If set, a value that was stored for this owner is kept, and `put` raises FileExistsError.

    Any attempt at a shard is as good as another, so the first stays and no late writer can
    change what a commit describes.
    """
    lease_holder: str | None = None
    """The holder id of the lease to write under, if another process holds that lease."""
    n_parallel_requests: ClassVar[int] = N_REQUESTS
    allows_late_writes: ClassVar[bool] = True

    def get(self, key: str) -> bytes:
        return (self.folder / key).read_bytes()

    def size(self, key: str) -> int:
        return (self.folder / key).stat().st_size

    def get_ranges(self, key: str, ranges: Iterable[tuple[int, int]]) -> Iterator[bytes]:
        file = self.folder / key
        return file.files.read_ranges(file.parts, file.entry, [(at, n) for at, n in ranges])

    def put(self, key: str, parts: Iterable[bytes]) -> None:
        file, holder = self.folder / key, self.lease_holder
        lease = Lease(file.files.client, file.parts[0], holder) if holder else None
        file.files.put(file.parts, list(parts), self.owner, lease)

    def uncache(self, key: str) -> None:
        """Do nothing, since an upload leaves nothing in the page cache."""

    def reading(self, key: str) -> AbstractContextManager[None]:
        return reading(self.folder / key)

    def get_uncached(self, key: str, size: int = 0) -> Iterator[bytes]:
        starts = range(0, size, BLOCK_BYTES) if size > BLOCK_BYTES else [0]
        for start in starts:
            stop = start + BLOCK_BYTES if len(starts) > 1 else None
            yield self.folder.files.client.get("/".join((self.folder / key).parts), start, stop)[0]

    def list_keys(self) -> set[str]:
        return {"/".join(parts) for parts in self.folder.files.walk(self.folder.parts)}

    def delete(self, keys: Collection[str]) -> None:
        self.folder.files.delete([(self.folder / key).parts for key in keys])

    def refresh(self, *within: str) -> None:
        self.folder.files.snapshot.forget(*self.folder.parts, *within)

    def refresh_if_replaced(self) -> None:
        self.folder.files.snapshot.notice_replacement(self.folder.name)

    def lock(self, name: str, *, with_folder: bool = False) -> AbstractContextManager[None]:
        return self.folder.files.leasing(name)

    def locked_names(self) -> set[str]:
        return self.folder.files.leased_names()

    def wait_until_unlocked(self, name: str) -> None:
        while Lease(self.folder.files.client, name).is_held():
            time.sleep(_POLL_SECONDS)
        self.refresh(name)

    def is_taken(self, name: str) -> bool:
        keys = RemoteStorage(self.folder / name).list_keys()
        return bool(keys) and not is_unfinished(keys)

    def hidden_folder(self, name: str) -> Location:
        return self.folder / name  # A bucket has no rename, so the marker alone hides it.

    def hidden_names(self) -> set[str]:
        return {folder.name for folder in subfolders(self.folder)} - {LENSES}

    def publish(self, name: str) -> None:
        RemoteStorage(self.folder / name).delete([MARKER])
        self.refresh(name)

    def mount(self, connection: Any, current: Any) -> str:
        from fcdb.store.mounted_files import mount

        return mount(connection, current)

    def for_worker(self) -> Self:
        """Return this storage for a cluster's worker, which writes under this process's lease."""
        return replace(self, lease_holder=self.folder.files.leases[self.folder.parts[0]].holder)

    def take_over(self, worker: Self, keys: Iterable[str]) -> None:
        """Refresh the listing, since a worker writes its values directly into place."""
        self.refresh(ARRAYS)

    def clear_workers(self) -> None:
        """Do nothing, since workers have no staging folders in a bucket."""


def storage_at(folder: Location, owner: str | None = None) -> DiskStorage | RemoteStorage:
    """Return the storage for a local or remote folder.

    `owner` tags the values that are written to a bucket. `put` then refuses to overwrite a value
    with the same tag. It is ignored on a disk.
    """
    return DiskStorage(folder) if isinstance(folder, Path) else RemoteStorage(folder, owner)


def blocks_of(file: Location) -> Iterator[bytes]:
    """Yield one version of a file, a block at a time."""
    with reading(file), file.open("rb") as opened:
        while block := opened.read(BLOCK_BYTES):
            yield block


def draft_folders(experiment: Location) -> list[Location]:
    """Return an experiment's folders in which a killed writer may have left temporary files."""
    results = experiment / "results"
    tables = [] if results.is_symlink() else subfolders(results)
    return [experiment, experiment / "plan", experiment / "commits", results, *tables]
