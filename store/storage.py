"""Where an experiment's arrays and commits are kept: bytes under keys such as `commits/0.json`."""

import os
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from fcdb.store.files import atomic_write, reading, require_inside, sync_up


class Storage(Protocol):
    """The few operations that a disk and an object store share. No value changes in place."""

    def get(self, key: str) -> bytes: ...

    def size(self, key: str) -> int: ...

    def get_ranges(self, key: str, ranges: Iterable[tuple[int, int]]) -> Iterator[bytes]:
        """Yield the bytes of each (offset, length)."""

    def put(self, key: str, parts: Iterable[bytes]) -> None:
        """Store the parts end to end. The value appears whole and durably, or not at all."""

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

    def reading(self, key: str) -> AbstractContextManager[None]:
        return reading(self.folder / key)

    def move_from(self, other: "DiskStorage", key: str) -> None:
        """Take over a value from another folder on the same disk, without copying it."""
        target = (other.folder / key).replace(self._make_room(key))
        sync_up(target.parent, self.folder)

    def _make_room(self, key: str) -> Path:
        require_inside(target := self.folder / key, self.folder)
        target.parent.mkdir(parents=True, exist_ok=True)
        return target
