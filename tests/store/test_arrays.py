"""The ragged arrays, on a disk and on a storage that is not one."""

from contextlib import nullcontext

import numpy as np
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from zarr.core.buffer.cpu import Buffer
from zarr.storage import MemoryStore

from fcdb.store.arrays import GROUP, Activations
from fcdb.store.layout import Extent, Partition
from fcdb.store.manifest import Manifest, Settings, Shape, Tiling
from fcdb.store.sites import Capture
from fcdb.store.storage import DiskStorage

TILING = st.builds(lambda n, k: Tiling(n, n * k), st.integers(1, 9), st.integers(1, 4))
TILINGS = st.fixed_dictionaries(dict.fromkeys(Extent._fields, TILING))
CAPTURES = (
    Capture("resid", "token", (0, 2, 3), 3),
    Capture("mlp_act", "row", (1, 2), 5),
    Capture("attention", "pair", (0, 2), 2),
)


class DictStorage(dict):
    def get(self, key):
        return self[key]

    def size(self, key):
        return len(self[key])

    def get_ranges(self, key, ranges):
        return (self[key][offset : offset + length] for offset, length in ranges)

    def put(self, key, parts):
        self[key] = b"".join(parts)

    def uncache(self, key):
        assert key in self

    def reading(self, key):
        return nullcontext()

    def __bool__(self):
        return True


def zarr_store(storage):
    if isinstance(storage, DiskStorage):
        return storage.folder
    return MemoryStore({key: Buffer.from_bytes(value) for key, value in storage.items()})


@pytest.mark.parametrize(("on_disk", "dtype"), [(True, "float32"), (False, "float16")])
@settings(max_examples=10)
@given(TILINGS, st.lists(st.integers(1, 25), min_size=1, max_size=3), st.randoms())
def test_what_is_written_is_read_back_in_any_order_and_by_plain_zarr(
    tmp_path_factory, on_disk, dtype, tilings, sizes, random
):
    recorded = Settings("", "", "float32", 0, "", "", 0, 0, "texts", "all", store_dtype=dtype)
    shape = Shape(3, 3, 2, 9, (0, 1, 2))
    manifest = Manifest("", "m", recorded, shape, CAPTURES, [], [], [], [], tilings, (), "", "", {})
    storage = DiskStorage(tmp_path_factory.mktemp("arrays")) if on_disk else DictStorage()
    arrays = Activations(storage, manifest)
    arrays.create()
    start, written = Extent(), {capture: {} for capture in CAPTURES}
    for number, size in enumerate(sizes):
        partition = Partition(number, start, Extent(size, size, size))
        rng = np.random.default_rng(number)
        values = {capture: rng.random(capture.shape(size)).astype(dtype) for capture in CAPTURES}
        arrays.grow(partition.stop)
        arrays.write(partition, values)
        for capture, array in values.items():
            entries = np.moveaxis(array, capture.ragged_dim, 0)
            written[capture] |= dict(enumerate(entries, start.along(capture)))
            written[capture][-1] = entries[0] * np.nan
        start = partition.stop.next_shard(tilings)
    arrays.check_metadata(partition.stop)
    for capture, entries in written.items():
        places = random.choices(list(entries), k=20)
        expected = np.stack([entries[place] for place in places], capture.ragged_dim)
        at_2, absent = arrays.take(capture, np.array(places), [2, 7])
        np.testing.assert_array_equal(at_2, expected[1])
        assert np.isnan(absent).all()
        plain = zarr.open_array(zarr_store(storage), path=f"{GROUP}/{capture.name}", mode="r")[:]
        plain = np.moveaxis(plain, capture.ragged_dim, 0)
        np.testing.assert_array_equal(
            plain, [entries.get(n, entries[-1]) for n in range(len(plain))]
        )
