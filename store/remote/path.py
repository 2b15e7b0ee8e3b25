"""Paths in a remote database, with the subset of `pathlib.Path` that the store uses."""

import io
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import PurePosixPath
from typing import Any, Literal, NamedTuple, Self

from fcdb.store.remote.client import Entry
from fcdb.store.remote.files import BLOCK_BYTES, RemoteFiles


class Stat(NamedTuple):
    """The result of `RemotePath.stat`, which holds only the file's size in bytes, `st_size`."""

    st_size: int


@dataclass(frozen=True, order=True, repr=False)
class RemotePath:
    """The path of a file or folder in a remote database.

    It has no `__fspath__`, so that nothing can take it for a local folder named `s3:`. It pickles
    no credentials, since each process finds its own.
    """

    url: str
    """The database's URL."""
    parts: tuple[str, ...] = ()
    """The path's components, relative to the database."""
    files: RemoteFiles = field(default=None, compare=False)  # type: ignore[assignment]
    """The snapshot through which it is read, which the paths derived from it share."""

    def __post_init__(self) -> None:
        if self.files is None:
            object.__setattr__(self, "files", RemoteFiles(self.url))

    def __str__(self) -> str:
        return "/".join((self.url, *self.parts))

    def __repr__(self) -> str:
        return f"RemotePath({str(self)!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self.url, self.parts, self.files.version)

    def __truediv__(self, name: str) -> Self:
        return self.joinpath(name)

    def joinpath(self, *names: str) -> Self:
        added = (part for name in names for part in name.split("/") if part)
        return type(self)(self.url, (*self.parts, *added), self.files)

    def with_name(self, name: str) -> Self:
        return self.parent / name

    @property
    def name(self) -> str:
        return str(self).rpartition("/")[2]

    @property
    def stem(self) -> str:
        return PurePosixPath(self.name).stem

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def parent(self) -> Self:
        return type(self)(self.url, self.parts[:-1], self.files)

    @property
    def parents(self) -> tuple[Self, ...]:
        return (self.parent, *self.parent.parents) if self.parts else ()

    def resolve(self) -> Self:
        return self

    def is_symlink(self) -> bool:
        return False

    def names(self) -> list[str]:
        return self.files.snapshot.names(self.parts)

    def is_file(self) -> bool:
        return self.files.snapshot.listed(self.parts) is not None

    def is_dir(self) -> bool:
        return self.files.snapshot.has_files(self.parts)

    def exists(self) -> bool:
        return self.is_file() or self.is_dir()

    @property
    def entry(self) -> Entry:
        return self.files.require(self.parts)

    def stat(self) -> Stat:
        return Stat(self.entry.size)

    def read_bytes(self) -> bytes:
        return self.files.read(self.parts)

    def read_text(self, encoding: str = "utf-8", errors: str = "strict") -> str:
        return self.read_bytes().decode(encoding, errors)

    def open(self, mode: Literal["rb"] = "rb") -> "RemoteFile":
        return RemoteFile(self)

    def unlink(self, missing_ok: bool = False) -> None:
        if self.is_file():
            self.files.delete([self.parts])
        elif not missing_ok:
            _ = self.entry  # It raises FileNotFoundError.


def _unpickle(url: str, parts: tuple[str, ...], version: tuple[str, int]) -> RemotePath:
    return RemotePath(url, parts, _files_as_of(url, version))


@lru_cache(maxsize=4)
def _files_as_of(url: str, version: tuple[str, int]) -> RemoteFiles:
    """Return the view of the database at `url` that paths unpickled in this process share.

    `version` identifies the pickling process's snapshot, and is only a cache key. A new version
    gets a new listing, which is therefore no older than that snapshot.
    """
    return RemoteFiles(url)


class RemoteFile(io.RawIOBase):
    """A seekable reader of one version of a remote file, which fetches blocks on demand."""

    def __init__(self, path: RemotePath) -> None:
        self._path, self._entry, self._position = path, path.entry, 0
        self._blocks, self._held = range(0), b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = (0, self._position, self._entry.size)[whence] + offset
        return self._position

    def read(self, size: int = -1) -> bytes:
        end, shift = self._entry.size, -self._entry.size % BLOCK_BYTES
        start, stop = self._position, end if size < 0 else min(self._position + size, end)
        if stop <= start:
            return b""
        wanted = range((start + shift) // BLOCK_BYTES, (stop + shift - 1) // BLOCK_BYTES + 1)
        if wanted[0] not in self._blocks or wanted[-1] not in self._blocks:
            blocks = self._path.files.read_blocks(self._path.parts, self._entry, wanted)
            self._held, self._blocks = b"".join(blocks), wanted
        first, self._position = max(self._blocks[0] * BLOCK_BYTES - shift, 0), stop
        return self._held[start - first : stop - first]

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)
