"""The one kind of Zarr array that fcdb makes, and how any is opened."""

from typing import Any

import numpy as np
import zarr
from numcodecs import Blosc
from zarr.codecs import BloscCodec, Crc32cCodec
from zarr.core.buffer.cpu import Buffer
from zarr.storage import MemoryStore


def create_array(
    group: zarr.Group, name: str, *, dtype: str = "float32", widened: bool = False, **layout: Any
) -> zarr.Array[Any]:
    """Make a checksummed array. `widened` says that float32 holds half-precision values."""
    # Shuffling bits more than halves widened values, several times as fast as zstd would. True
    # float32 barely shrinks, so it gets the fastest setting that drops a last chunk's filling.
    compressor = BloscCodec(cname="lz4", clevel=1, shuffle="bitshuffle" if widened else "noshuffle")
    return group.create_array(
        name, dtype=dtype, fill_value=np.nan, compressors=[compressor, Crc32cCodec()], **layout
    )


def codec_of(array: zarr.Array[Any]) -> Blosc:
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
