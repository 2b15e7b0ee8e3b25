"""The bytes of one Zarr v3 shard: its chunks, then an index of where they are.

Each chunk and the index end in a CRC-32C. Zarr's own pipeline copies every chunk several times on
one thread, which costs far more than the disk does, and it reads an absent chunk as the fill value.
"""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

import google_crc32c
import numpy as np
import zarr
from numcodecs import Blosc
from numpy.typing import DTypeLike, NDArray
from zarr.codecs import BloscCodec, Crc32cCodec
from zarr.core.buffer.cpu import Buffer
from zarr.storage import MemoryStore

from fcdb.store.bfloat16 import BITS, NAN_BITS, encode_as_float32
from fcdb.store.remote.outages import RequestPool
from fcdb.store.storage import Storage

# An entry of the index is an offset and a length. Both are all ones for an absent chunk.
_INDEX = np.dtype("<u8")
_ABSENT = np.iinfo(_INDEX).max
_CHECKSUM_BYTES = 4
# Blosc stores incompressible data unchanged, and flags that in its header's third byte.
_BLOSC_HEADER_BYTES, _BLOSC_UNCOMPRESSED = 16, 0b10
# One file is written in order, and more threads than this would wait on it.
N_THREADS = min(os.cpu_count() or 1, 16)
CHUNKS_PER_THREAD = 4

Chunk = NDArray[np.number[Any]]
Encoded = tuple[bytes, bytes]
Item = TypeVar("Item")
Result = TypeVar("Result")


def fill_value(dtype: DTypeLike) -> float:
    """Return what an array of this type holds where nothing was written: NaN, or 0 in int8."""
    return {np.dtype(np.int8): 0, BITS: NAN_BITS}.get(np.dtype(dtype), np.nan)


def checksum(data: object) -> bytes:
    """Return the CRC-32C of a buffer, as four little-endian bytes."""
    return int(google_crc32c.value(data)).to_bytes(_CHECKSUM_BYTES, "little")


def map_ahead(
    function: Callable[[Item], Result], items: Iterable[Item], n_threads: int, n_ahead: int
) -> Iterator[Result]:
    """Yield `function(item)` for each item in order, computed by `n_threads` threads.

    The threads work on up to `n_ahead` items beyond the one that the caller is waiting for.
    """
    with RequestPool(n_threads) as pool:
        yield from results_in_order((pool.submit(function, item) for item in items), n_ahead)


def results_in_order(futures: Iterator[Future[Result]], n_ahead: int) -> Iterator[Result]:
    """Yield the futures' results, drawing only `n_ahead` futures beyond the one that is awaited."""
    ahead: deque[Future[Result]] = deque()
    for future in futures:
        ahead.append(future)
        if len(ahead) > n_ahead:
            yield ahead.popleft().result()
    while ahead:
        yield ahead.popleft().result()


def encoded(chunks: Iterable[Chunk], shape: tuple[int, ...], codec: Blosc) -> Iterator[Encoded]:
    """Compress chunks in parallel, and yield each one's bytes and checksum in order.

    A chunk that is smaller than `shape` is padded with the fill value. One of uint16 holds the bits
    of bfloat16 values, and is written as float32.
    """

    def encode(chunk: Chunk) -> Encoded:
        if chunk.shape != shape:
            whole = np.full(shape, fill_value(chunk.dtype), chunk.dtype)
            whole[tuple(map(slice, chunk.shape))] = chunk
            chunk = whole
        values = np.ascontiguousarray(chunk, chunk.dtype.newbyteorder("<"))
        data = (
            encode_as_float32(values.view(BITS), codec)
            if chunk.dtype == BITS
            else codec.encode(values)
        )
        return data, checksum(data)

    return map_ahead(encode, chunks, N_THREADS, N_THREADS * CHUNKS_PER_THREAD)


def write_shard(
    storage: Storage,
    key: str,
    chunks: Sequence[Chunk],
    shape: tuple[int, ...],
    codec: Blosc,
    on_handed_over: Callable[[], None],
) -> str:
    """Compress and write chunks as one shard, and return its fingerprint.

    Empty chunks are marked absent, and the others are padded to `shape`. The fingerprint
    is the last chunk's checksum in hexadecimal. `on_handed_over` is called once the storage has
    taken the last byte, and has yet to flush it.
    """
    index = np.full((len(chunks), 2), _ABSENT, _INDEX)
    present = {number: chunk for number, chunk in enumerate(chunks) if chunk.size}
    checksums: list[bytes] = []

    def parts() -> Iterator[bytes]:
        offset, codes = 0, encoded(present.values(), shape, codec)
        for number, (data, crc) in zip(present, codes, strict=True):
            index[number] = offset, len(data) + len(crc)
            offset += len(data) + len(crc)
            checksums.append(crc)
            yield from (data, crc)
        yield index.tobytes() + checksum(index.tobytes())
        on_handed_over()

    storage.put(key, parts())
    return checksums[-1].hex()


class ShardReader:
    """A reader of the compressed chunks in one Zarr shard, the file at `key` in `storage`.

    `n_chunks` is the number of entries in the shard's index. Damage raises ValueError.
    """

    def __init__(self, storage: Storage, key: str, n_chunks: int) -> None:
        self._storage, self._key, self.size = storage, key, storage.size(key)
        n_bytes = n_chunks * 2 * _INDEX.itemsize + 2 * _CHECKSUM_BYTES
        [ending] = self._ranges([(self.size - n_bytes, n_bytes)])
        # The last chunk's checksum tells this shard from another of the same size.
        self.fingerprint = ending[:_CHECKSUM_BYTES].hex()
        self._index = checked(ending[_CHECKSUM_BYTES:]).view(_INDEX).reshape(-1, 2)

    def read(self, numbers: Sequence[int], into: Chunk) -> Iterator[Chunk]:
        """Yield the chunks with these numbers, each decoded into `into` or as a read-only view.

        The buffer `into` is reused, so copy or use each chunk before taking the next.
        """
        for data in self._ranges(self._index[list(numbers)].tolist()):
            body = checked(data)
            if len(body) == _BLOSC_HEADER_BYTES + into.nbytes and body[2] & _BLOSC_UNCOMPRESSED:
                yield body[_BLOSC_HEADER_BYTES:].view(into.dtype).reshape(into.shape)
            else:
                Blosc().decode(body, into)
                yield into

    def _ranges(self, ranges: list[tuple[int, int]]) -> Iterator[bytes]:
        if not all(0 <= offset <= self.size - n_bytes for offset, n_bytes in ranges):
            raise ValueError("a part of it is missing")
        return self._storage.get_ranges(self._key, ranges)


def checked(data: bytes) -> NDArray[np.uint8]:
    """Return `data` without its trailing checksum. Raise ValueError if that does not match."""
    body = np.frombuffer(data, np.uint8)[:-_CHECKSUM_BYTES]
    if checksum(body) != data[-_CHECKSUM_BYTES:]:
        raise ValueError("its checksum does not match")
    return body


def create_array(
    group: zarr.Group, name: str, *, dtype: str = "float32", widened: bool = False, **layout: Any
) -> zarr.Array[Any]:
    """Create a compressed, checksummed Zarr array in `group`.

    `widened` says that its float32 values come from half precision, which compresses better.
    `layout` has further arguments for Zarr, such as `shape` and `chunks`.
    """
    # Shuffling bits more than halves widened values, several times as fast as zstd would. True
    # float32 barely shrinks, so it gets the fastest setting that drops a last chunk's filling.
    compressor = BloscCodec(cname="lz4", clevel=1, shuffle="bitshuffle" if widened else "noshuffle")
    compressors = [compressor, Crc32cCodec()]
    return group.create_array(
        name, dtype=dtype, fill_value=fill_value(dtype), compressors=compressors, **layout
    )


def codec_of(array: zarr.Array[Any]) -> Blosc:
    """Return a Blosc codec with the compression settings of a Zarr array."""
    compressor: Any = array.compressors[0]
    settings = compressor.to_dict()["configuration"]
    shuffle = ["noshuffle", "shuffle", "bitshuffle"].index(settings["shuffle"])
    return Blosc(settings["cname"], settings["clevel"], shuffle)


def open_from_bytes(files: dict[str, bytes]) -> zarr.Array[Any]:
    """Open an array from the contents of its `zarr.json`, and of any chunks to be read."""
    store = MemoryStore({name: Buffer.from_bytes(data) for name, data in files.items()})
    array = zarr.open_array(store, mode="r", zarr_format=3)
    # Zarr obeys a format-2 document under this name too, and that format can ask for pickle.
    if array.metadata.zarr_format != 3:
        raise ValueError("it is not in Zarr format 3")
    return array
