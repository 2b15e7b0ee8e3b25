"""Where an experiment's arrays and commits are kept: bytes under keys such as `commits/0.json`."""

import os
import shutil
import sys
import uuid
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol, Self

from fcdb.store.files import atomic_write, reading, require_inside, sync_up
from fcdb.store.locations import Location
from fcdb.store.remote.lease import Lease
from fcdb.store.remote.path import RemotePath
from fcdb.store.remote.snapshot import ARRAYS

STAGING = ".staging"


class Storage(Protocol):
    """The few operations that a disk and an object store share. No value changes in place."""

    def get(self, key: str) -> bytes: ...

    def size(self, key: str) -> int: ...

    def get_ranges(self, key: str, ranges: Iterable[tuple[int, int]]) -> Iterator[bytes]:
        """Yield the bytes of each (offset, length)."""

    def put(self, key: str, parts: Iterable[bytes]) -> None:
        """Store the parts end to end. The value appears whole and durably, or not at all."""

    def uncache(self, key: str) -> None:
        """Free any memory in which the system holds a value that has just been put."""

    def reading(self, key: str) -> AbstractContextManager[None]:
        """Turn a failure to read or decode this key's value into a StoreError that names it."""


@dataclass(frozen=True)
class DiskStorage:
    folder: Path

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

    def for_worker(self) -> Self:
        """Return a place where a cluster's worker can write, and harm nothing if it is late."""
        return type(self)(self.folder / STAGING / uuid.uuid4().hex)

    def take_over(self, worker: Self, keys: Iterable[str]) -> None:
        """Move a worker's values into place, without copying them."""
        for key in keys:
            target = (worker.folder / key).replace(self._make_room(key))
            sync_up(target.parent, self.folder)
        shutil.rmtree(worker.folder, ignore_errors=True)

    def clear_workers(self) -> None:
        if (staging := self.folder / STAGING).is_symlink():
            staging.unlink()
        shutil.rmtree(staging, ignore_errors=True)

    def _make_room(self, key: str) -> Path:
        require_inside(target := self.folder / key, self.folder)
        target.parent.mkdir(parents=True, exist_ok=True)
        return target


@dataclass(frozen=True)
class RemoteStorage:
    folder: RemotePath
    owner: str | None = None
    """If set, a value that was stored for this owner is kept, and `put` raises FileExistsError.

    Any attempt at a shard is as good as another, so the first stays and no late writer can
    change what a commit describes.
    """
    lease_holder: str | None = None
    """Whose lease to write under, if that is held by another process."""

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
        """An upload leaves nothing in memory."""

    def reading(self, key: str) -> AbstractContextManager[None]:
        return reading(self.folder / key)

    def for_worker(self) -> Self:
        """Return this same place, with leave to write under this process's lease."""
        return replace(self, lease_holder=self.folder.files.leases[self.folder.parts[0]].holder)

    def take_over(self, worker: Self, keys: Iterable[str]) -> None:
        """Learn of a worker's values, which are in place already."""
        self.folder.files.snapshot.forget(*self.folder.parts, ARRAYS)

    def clear_workers(self) -> None:
        """Workers leave nothing but shards."""


def storage_at(folder: Location, owner: str | None = None) -> DiskStorage | RemoteStorage:
    return DiskStorage(folder) if isinstance(folder, Path) else RemoteStorage(folder, owner)
