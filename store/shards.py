"""The bytes of one Zarr v3 shard: its chunks, then an index of where they are.

Each chunk and the index end in a CRC-32C. Zarr's own pipeline copies every chunk several times on
one thread, which costs far more than the disk does, and it reads an absent chunk as the fill value.
"""

import os
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO

import google_crc32c
import numpy as np
from numcodecs import Blosc
from numpy.typing import NDArray

from fcdb.store.bulk import bulk_file
from fcdb.store.layout import Floats

# An entry of the index is an offset and a length. Both are all ones for an absent chunk.
_INDEX = np.dtype("<u8")
_ABSENT = np.iinfo(_INDEX).max
_CHECKSUM_BYTES = 4
# One file is written in order, and more threads than this would wait on it.
N_THREADS = min(os.cpu_count() or 1, 16)
CHUNKS_PER_THREAD = 4

Encoded = tuple[bytes, bytes]


def _checksum(data: object) -> bytes:
    return int(google_crc32c.value(data)).to_bytes(_CHECKSUM_BYTES, "little")


def encoded(chunks: Iterable[Floats], shape: tuple[int, ...], codec: Blosc) -> Iterator[Encoded]:
    """Each chunk's bytes and their checksum, from threads that keep a little ahead of the caller.

    A chunk that is smaller than `shape` is filled up with NaN.
    """

    def encode(chunk: Floats) -> Encoded:
        if chunk.shape != shape:
            whole = np.full(shape, np.nan, np.float32)
            whole[tuple(map(slice, chunk.shape))] = chunk
            chunk = whole
        data = codec.encode(np.ascontiguousarray(chunk, "<f4"))
        return data, _checksum(data)

    ahead: deque[Future[Encoded]] = deque()
    with ThreadPoolExecutor(N_THREADS) as pool:
        for chunk in chunks:
            ahead.append(pool.submit(encode, chunk))
            if len(ahead) > N_THREADS * CHUNKS_PER_THREAD:
                yield ahead.popleft().result()
        yield from (future.result() for future in ahead)


def write_shard(file: Path, chunks: Sequence[Floats], shape: tuple[int, ...], codec: Blosc) -> str:
    """Write chunks in the index's order, without the empty ones. Returns its fingerprint."""
    index = np.full((len(chunks), 2), _ABSENT, _INDEX)
    present = {number: chunk for number, chunk in enumerate(chunks) if chunk.size}
    with bulk_file(file) as out:
        parts = encoded(present.values(), shape, codec)
        for number, (data, checksum) in zip(present, parts, strict=True):
            index[number] = out.n_bytes, len(data) + len(checksum)
            out.write(data)
            out.write(checksum)
        out.write(index.tobytes() + _checksum(index.tobytes()))
    return checksum.hex()


class ShardReader:
    """Raises ValueError on damage."""

    def __init__(self, stream: BinaryIO, n_chunks: int) -> None:
        self._file = stream.fileno()
        self.size = os.fstat(self._file).st_size
        n_bytes = n_chunks * 2 * _INDEX.itemsize + _CHECKSUM_BYTES
        self._index = self._checked(self.size - n_bytes, n_bytes).view(_INDEX).reshape(-1, 2)

    @property
    def fingerprint(self) -> str:
        """The last chunk's checksum, which tells this shard from another of the same size."""
        end = self.size - self._index.nbytes - _CHECKSUM_BYTES
        return os.pread(self._file, _CHECKSUM_BYTES, end - _CHECKSUM_BYTES).hex()

    def read(self, number: int, into: Floats) -> None:
        Blosc().decode(self._checked(*self._index[number].tolist()), into)

    def _checked(self, offset: int, n_bytes: int) -> NDArray[np.uint8]:
        if not 0 <= offset <= self.size - n_bytes:
            raise ValueError("a part of it is missing")
        data = os.pread(self._file, n_bytes, offset)
        body = np.frombuffer(data, np.uint8)[:-_CHECKSUM_BYTES]
        if _checksum(body) != data[-_CHECKSUM_BYTES:]:
            raise ValueError("its checksum does not match")
        return body
