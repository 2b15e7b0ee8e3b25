"""Writing large files straight to the disk.

Going through the system's cache can cost more processor time than compressing does, and would push
everything else out of it.
"""

import fcntl
import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import FileIO
from pathlib import Path

BUFFER_BYTES = 2**23
_DIRECT = getattr(os, "O_DIRECT", 0)


class BulkWriter:
    def __init__(self, file: FileIO, buffer: mmap.mmap) -> None:
        self._file, self._buffer, self.n_bytes = file, buffer, 0

    def write(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[self._buffer.write(rest[: BUFFER_BYTES - self._buffer.tell()]) :]
            if self._buffer.tell() == BUFFER_BYTES:
                self.flush()
        self.n_bytes += len(data)

    def flush(self) -> None:
        rest = memoryview(self._buffer)[: self._buffer.tell()]
        # Direct writes must be aligned, as a full buffer is, and some file systems have none.
        # A real fault comes back in the ordinary write.
        if len(rest) == BUFFER_BYTES:
            with suppress(OSError):
                fcntl.fcntl(self._file, fcntl.F_SETFL, _DIRECT)
                rest = rest[self._file.write(rest) :]
            fcntl.fcntl(self._file, fcntl.F_SETFL, 0)
        while rest:
            rest = rest[self._file.write(rest) :]
        self._buffer.seek(0)


@contextmanager
def bulk_file(path: Path) -> Iterator[BulkWriter]:
    """A new file. It still needs a `sync` to be durable."""
    with FileIO(path, "x") as file:
        writer = BulkWriter(file, mmap.mmap(-1, BUFFER_BYTES))
        yield writer
        writer.flush()
