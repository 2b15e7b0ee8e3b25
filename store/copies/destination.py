"""Where a copy is written. Each file is read back, and a new experiment is hidden until whole.

On a disk, a new experiment is built in `.copying/` and renamed. A bucket has no rename, so it is
built in place, under the marker that hides a folder until it has its manifest.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import google_crc32c

from fcdb.errors import StoreError
from fcdb.store.files import (
    atomic_write,
    discard,
    files_under,
    reading,
    remove_abandoned_drafts,
    require_inside,
    sync,
)
from fcdb.store.folder import ExperimentFolder
from fcdb.store.locations import Location
from fcdb.store.remote.path import RemotePath
from fcdb.store.remote.snapshot import MANIFEST, UNTIL
from fcdb.store.storage import storage_at

COPYING = ".copying"
MARKER = UNTIL + MANIFEST
BLOCK_BYTES = 2**23


def blocks_of(file: Location) -> Iterator[bytes]:
    """Yield one version of a file, a block at a time."""
    with reading(file), file.open("rb") as opened:
        while block := opened.read(BLOCK_BYTES):
            yield block


@dataclass
class Checksum:
    """The size and the CRC-32C of the bytes that have passed."""

    size: int = 0
    value: int = 0

    @classmethod
    def of(cls, parts: Iterable[bytes]) -> "Checksum":
        for _ in (checksum := cls()).passing(parts):
            pass
        return checksum

    def passing(self, parts: Iterable[bytes]) -> Iterator[bytes]:
        for part in parts:
            self.size, self.value = self.size + len(part), google_crc32c.extend(self.value, part)
            yield part


@dataclass(frozen=True)
class Destination:
    folder: Location

    def put(self, key: str, parts: Iterable[bytes]) -> None:
        """Store a file whole, and check that it arrived."""
        storage_at(self.folder).put(key, (sent := Checksum()).passing(parts))
        if not self._holds(key, sent):
            self.delete([key])
            raise self._garbled(key)

    def put_folder(self, key: str, files: Mapping[str, Location]) -> None:
        """Copy files into a new folder, which appears whole."""
        sent = {name: Checksum() for name in files}
        require_inside(self.folder / key, self.folder)
        with atomic_write(self.folder / key) as draft:
            for name, file in files.items():
                (draft / name).parent.mkdir(parents=True, exist_ok=True)
                with (draft / name).open("xb") as out:
                    out.writelines(sent[name].passing(blocks_of(file)))
        for name in files:
            if not self._holds(f"{key}/{name}", sent[name]):
                discard(self.folder / key)
                raise self._garbled(f"{key}/{name}")

    def get(self, key: str) -> bytes:
        return b"".join(self._stored(key))

    def keys(self) -> set[str]:
        if isinstance(folder := self.folder, RemotePath):
            return {"/".join(parts) for parts in folder.files.walk(folder.parts)}
        return {*files_under(folder), *[MARKER] * (folder / MARKER).exists()}

    def delete(self, keys: Collection[str]) -> None:
        if isinstance(folder := self.folder, RemotePath):
            return folder.files.delete([(folder / key).parts for key in keys])
        for key in keys:
            require_inside(folder / key, folder)
            (folder / key).unlink(missing_ok=True)

    def _holds(self, key: str, sent: Checksum) -> bool:
        return Checksum.of(self._stored(key, sent.size)) == sent

    def _stored(self, key: str, size: int = 0) -> Iterator[bytes]:
        """Yield what the destination itself has, whatever is cached or hidden."""
        if not isinstance(file := self.folder / key, RemotePath):
            yield from blocks_of(file)
            return
        starts = range(0, size, BLOCK_BYTES) if size > BLOCK_BYTES else [0]
        for start in starts:
            stop = start + BLOCK_BYTES if len(starts) > 1 else None
            yield file.files.client.get("/".join(file.parts), start, stop)[0]

    def _garbled(self, key: str) -> StoreError:
        return StoreError(
            f"{self.folder / key} did not arrive as it was sent, and has been deleted. Check the "
            "disk or the network, then run the same command to resume."
        )


def begin_hidden(target: ExperimentFolder, manifest: bytes) -> tuple[Destination, set[str]]:
    """Return the place for a new experiment, and what an earlier attempt at the same left there."""
    root = target.root
    hidden = Destination(root / COPYING / target.name if isinstance(root, Path) else target.path)
    require_inside(hidden.folder / MARKER, root)
    remove_abandoned_drafts(hidden.folder)
    if MARKER in (present := hidden.keys()) and hidden.get(MARKER) == manifest:
        return hidden, present - {MARKER}
    if present:
        hidden.put(MARKER, [b"clearing"])
        hidden.delete(present - {MARKER})
    hidden.put(MARKER, [manifest])
    return hidden, set()


def publish(hidden: Destination, target: ExperimentFolder, manifest: bytes) -> None:
    """Make a new experiment visible, in one step."""
    hidden.put(MANIFEST, [manifest])
    if isinstance(hidden.folder, Path) and isinstance(target.path, Path):
        hidden.folder.rename(target.path)
        sync(target.path.parent)
        with suppress(OSError):  # Another copy may be under way.
            hidden.folder.parent.rmdir()
    Destination(target.path).delete([MARKER])
    if isinstance(target.root, RemotePath):
        target.root.files.snapshot.forget(target.name)
