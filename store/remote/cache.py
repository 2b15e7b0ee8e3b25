"""A bounded cache of remote bytes on the local disk, which any number of processes can share.

An entry is named after an object's URL and version, so a replaced object never matches an old one.
A cache that is full, damaged or read-only makes reading slower, and nothing else.
"""

import hashlib
import os
import re
import uuid
from contextlib import suppress
from threading import Lock

import google_crc32c

from fcdb.store.remote.providers import cache_bytes, cache_folder

# A sweep leaves this share of the limit free, and the next comes when that has been written.
_SLACK = 0.1
_DISK_BLOCK = 4096
_OWN = re.compile(r"(draft|[0-9a-f]{32})-[0-9a-f]{32}")


class Cache:
    """A least-recently-used cache of parts of remote objects, in files on the local disk."""

    def __init__(self) -> None:
        self._folder, self._limit = cache_folder() / "objects", cache_bytes()
        self._room, self._lock = 0.0, Lock()

    def get(self, url: str, part: object) -> bytes | None:
        """Return the cached bytes of a part of an object, or None if they are absent or damaged.

        `part` is the key that was given to `put`, which includes the object's version.
        """
        if not self._limit:
            return None
        try:
            with (self._folder / _name(url, part)).open("rb") as file:
                checksum, data = file.read(4), file.read()
                with suppress(OSError):
                    os.utime(file.fileno())
        except OSError:
            return None
        return data if checksum == _checksum(data) else None

    def put(self, url: str, part: object, data: bytes) -> None:
        if (size := len(data) + _DISK_BLOCK) > self._limit * _SLACK:
            return
        draft = self._folder / f"draft-{uuid.uuid4().hex}"
        try:
            with self._lock:
                if self._room < size:
                    self._sweep()
                self._room -= size
            # The folder may be one that others can read.
            with os.fdopen(
                os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb"
            ) as file:
                file.writelines((_checksum(data), data))
            draft.replace(self._folder / _name(url, part))
        except OSError:
            self._room = 0  # The folder may have been deleted.
            with suppress(OSError):
                draft.unlink()

    def evict(self, url: str) -> None:
        """Delete every cached part of the object at `url`."""
        with suppress(OSError):
            for file in self._folder.glob(f"{_digest(url)}-*"):
                file.unlink(missing_ok=True)

    def _sweep(self) -> None:
        """Delete the least recently used files until the share `_SLACK` of the limit is free."""
        self._folder.parent.mkdir(parents=True, exist_ok=True)
        self._folder.mkdir(0o700, exist_ok=True)
        entries = []
        for file in (file for file in self._folder.iterdir() if _OWN.fullmatch(file.name)):
            with suppress(FileNotFoundError):
                found = file.stat()
                entries.append((found.st_mtime_ns, found.st_size + _DISK_BLOCK, file))
        excess = sum(size for _, size, _ in entries) - self._limit * (1 - _SLACK)
        for _, size, file in sorted(entries):
            if excess <= 0:
                break
            file.unlink(missing_ok=True)
            excess -= size
        self._room = self._limit * _SLACK


def _name(url: str, part: object) -> str:
    return f"{_digest(url)}-{_digest(repr(part))}"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _checksum(data: bytes) -> bytes:
    return int(google_crc32c.value(data)).to_bytes(4, "little")
