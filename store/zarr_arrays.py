"""The one kind of Zarr array that fcdb makes, and how any is opened."""

from pathlib import Path
from typing import Any

import numpy as np
import zarr
from numcodecs import Blosc
from zarr.codecs import BloscCodec, Crc32cCodec

from fcdb.store.files import reading


def create_array(
    group: zarr.Group, name: str, *, widened: bool = False, **layout: Any
) -> zarr.Array[Any]:
    """A checksummed float32 array. `widened` says that its values came from half precision."""
    # zstd halves widened values. True float32 barely shrinks, so it gets the fastest setting that
    # still drops the filling of a last chunk.
    compressor = (
        BloscCodec(cname="zstd", clevel=1, shuffle="shuffle")
        if widened
        else BloscCodec(cname="lz4", clevel=1, shuffle="noshuffle")
    )
    return group.create_array(
        name, dtype="float32", fill_value=np.nan, compressors=[compressor, Crc32cCodec()], **layout
    )


def codec_of(array: zarr.Array[Any]) -> Blosc:
    compressor: Any = array.compressors[0]
    settings = compressor.to_dict()["configuration"]
    shuffle = ["noshuffle", "shuffle", "bitshuffle"].index(settings["shuffle"])
    return Blosc(settings["cname"], settings["clevel"], shuffle)


def open_for_reading(path: Path) -> zarr.Array[Any]:
    with reading(path / "zarr.json"):
        array = zarr.open_array(path, mode="r", zarr_format=3)
        # Zarr obeys a format-2 document under this name too, and that format can ask for pickle.
        if array.metadata.zarr_format != 3:
            raise ValueError("it is not in Zarr format 3")
        return array
