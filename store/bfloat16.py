"""Compressing bfloat16 values as the float32 that Zarr stores, without widening them first.

A bfloat16 value is the upper two bytes of a float32 whose lower two are zero. Blosc shuffles a
block so that it has one stream for each byte of a value, and compresses each stream alone. So the
float32 block is the bfloat16 block with two streams of zeros in front. Making it that way is a
quarter faster, and halves the bytes that leave a GPU. Any Blosc reads the result.
"""

import struct
from functools import cache

import numpy as np
from numcodecs import LZ4, Blosc
from numpy.typing import NDArray

# NumPy has no bfloat16, so the values travel as their bits.
BITS, NAN_BITS = np.dtype(np.uint16), 0x7FC0
# The start of a Blosc frame of one block: two versions, flags, the bytes of a value, of the data,
# of a block and of the frame, and the offset of the block.
_HEADER = struct.Struct("<4B4i")
# The flags of a frame whose bits are shuffled, and whose blocks are split into streams of LZ4.
_SHUFFLED_LZ4_STREAMS = 0b0010_0100
_STREAM_SIZE = struct.Struct("<i")


def encode_as_float32(bits: NDArray[np.uint16], codec: Blosc) -> bytes:
    """Return a Blosc frame of the float32 values whose upper halves are `bits`."""
    # Blosc takes the block size of a split block to be that of one stream.
    frame = Blosc(codec.cname, codec.clevel, codec.shuffle, blocksize=bits.size).encode(bits)
    *versions, flags, _, n_bytes, block_bytes, _, _ = _HEADER.unpack_from(frame.ljust(_HEADER.size))
    # Blosc shuffles bits only in whole bytes, and does not split a very small or large block.
    if flags != _SHUFFLED_LZ4_STREAMS or block_bytes != n_bytes or bits.size % 8:
        return bytes(codec.encode(bits.astype("<u4") << 16))
    zeros = _stream_of_zeros(bits.size)
    sizes = 2 * n_bytes, 2 * n_bytes, len(frame) + 2 * len(zeros)
    header = _HEADER.pack(*versions, flags, 4, *sizes, _HEADER.size)
    return b"".join([header, zeros, zeros, memoryview(frame)[_HEADER.size :]])


@cache
def _stream_of_zeros(n_bytes: int) -> bytes:
    # numcodecs puts the original size in front, where Blosc wants the compressed one.
    compressed: bytes = LZ4().encode(bytes(n_bytes))[_STREAM_SIZE.size :]
    return _STREAM_SIZE.pack(len(compressed)) + compressed
