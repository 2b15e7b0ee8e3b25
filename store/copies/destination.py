"""Where a copy is written. Each file is read back, and a new experiment is hidden until whole.

On a disk, a new experiment is built in `.copying/` and renamed. A bucket has no rename, so it is
built in place, under the marker that hides a folder until it has its manifest.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import google_crc32c

from fcdb.errors import StoreError
from fcdb.store.files import (
    atomic_write,
    discard,
    remove_abandoned_drafts,
    require_inside,
)
from fcdb.store.folder import ExperimentFolder
from fcdb.store.locations import Location
from fcdb.store.remote.snapshot import MANIFEST
from fcdb.store.storage import MARKER, Storage, blocks_of, storage_at


@dataclass
class Checksum:
    """The running size and CRC-32C of a stream of bytes."""

    size: int = 0
    value: int = 0

    @classmethod
    def of(cls, parts: Iterable[bytes]) -> "Checksum":
        for _ in (checksum := cls()).passing(parts):
            pass
        return checksum

    def passing(self, parts: Iterable[bytes]) -> Iterator[bytes]:
        """Yield `parts` unchanged, adding each to this checksum."""
        for part in parts:
            self.size, self.value = self.size + len(part), google_crc32c.extend(self.value, part)
            yield part


@dataclass(frozen=True)
class Destination:
    """A folder that a copy writes to. Each file is read back and checked."""

    folder: Location

    @property
    def storage(self) -> Storage:
        return storage_at(self.folder)

    def put(self, key: str, parts: Iterable[bytes]) -> None:
        """Store a file atomically. If it reads back differently, delete it and raise StoreError."""
        sent = Checksum()
        self.storage.put(key, sent.passing(parts))
        if not self._holds(key, sent):
            self.storage.delete([key])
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

    def _holds(self, key: str, sent: Checksum) -> bool:
        return Checksum.of(self.storage.get_uncached(key, sent.size)) == sent

    def _garbled(self, key: str) -> StoreError:
        return StoreError(
            f"{self.folder / key} did not arrive as it was sent, and has been deleted. Check the "
            "disk or the network, then run the same command to resume."
        )


def begin_hidden(target: ExperimentFolder, manifest: bytes) -> tuple[Destination, set[str]]:
    """Prepare a hidden folder for a new copy. Return it, and the keys of the files in it.

    The files of an earlier attempt are kept if it had the same `manifest`, and deleted otherwise.
    """
    root = target.root
    hidden = Destination(storage_at(root).hidden_folder(target.name))
    require_inside(hidden.folder / MARKER, root)
    remove_abandoned_drafts(hidden.folder)
    present = hidden.storage.list_keys()
    if MARKER in present and b"".join(hidden.storage.get_uncached(MARKER)) == manifest:
        return hidden, present - {MARKER}
    if present:
        hidden.put(MARKER, [b"clearing"])
        hidden.storage.delete(present - {MARKER})
    hidden.put(MARKER, [manifest])
    return hidden, set()


def publish(hidden: Destination, target: ExperimentFolder, manifest: bytes) -> None:
    """Write `manifest` to the finished copy in `hidden`, and make it visible as `target`."""
    hidden.put(MANIFEST, [manifest])
    storage_at(target.root).publish(target.name)
