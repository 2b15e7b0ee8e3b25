"""Reading and writing an experiment's activations, a shard at a time."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count, groupby, product
from typing import Any, Self, TypeVar

import numpy as np
import zarr
from numcodecs import Blosc
from zarr.storage import MemoryStore

from fcdb.store.int8 import N_EXTRA_COLUMNS, Calibration
from fcdb.store.layout import Extent, Floats, Indices, Partition
from fcdb.store.manifest import Manifest
from fcdb.store.remote.outages import RequestPool
from fcdb.store.shards import (
    Chunk,
    ShardReader,
    codec_of,
    create_array,
    open_from_bytes,
    write_shard,
)
from fcdb.store.sites import Capture
from fcdb.store.storage import Storage

GROUP = "activations.zarr"
# One shard is compressed while another is flushed.
N_SHARD_WRITERS = 4
# What a commit records about its shards: their sizes under "files" and their fingerprints under
# "fingerprints", each by the shard's name.
Written = dict[str, dict[str, Any]]
Indexer = Indices | slice
Item = TypeVar("Item")
Value = TypeVar("Value")
_AS_FLOAT32 = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)


@dataclass(frozen=True)
class Activations:
    """Reads and writes one experiment's `activations.zarr`. It can be sent to workers."""

    storage: Storage
    manifest: Manifest
    commit_of: Callable[[Capture, int], Written] | None = None
    """Given an array and an offset, returns the commit's record of the shard there.

    A shard's own checksums cannot show that it was swapped for another valid shard.
    """
    n_readers: int = 1
    """How many shards to read at once. More than one pays only over a network."""
    read_calibration: Callable[[], Calibration] | None = None
    """Returns the experiment's calibration, without which int8 arrays cannot be decoded."""

    def only(self, captures: Iterable[Capture]) -> Self:
        """Return a reader and writer of these arrays, whether or not the manifest lists them."""
        return replace(self, manifest=replace(self.manifest, captures=(*captures,)))

    def create(self) -> None:
        """Write the metadata of empty arrays."""
        files: dict[str, Any] = {}
        group, settings = zarr.create_group(MemoryStore(files)), self.manifest.settings
        is_widened = settings.dtype != "float32" and settings.store_dtype == "float32"
        for capture in self.manifest.captures:
            create_array(
                group,
                capture.name,
                dtype=self.manifest.dtype_of(capture),
                widened=is_widened and capture.axis != "pair",
                shape=self._shape(capture, 0),
                dimension_names=capture.dims,
                attributes={"description": capture.description},
                **self._layout(capture),
            )
        for name, labels in self._labels.items():
            group.create_array(
                name, data=labels, dimension_names=[name], config={"write_empty_chunks": True}
            )
        for name, contents in files.items():
            self.storage.put(f"{GROUP}/{name}", [contents.to_bytes()])

    def grow(self, end: Extent) -> None:
        """Enlarge the arrays' declared shapes, where needed, to hold the offsets up to `end`.

        Only the Zarr metadata is rewritten, since unwritten shards take no space.
        """

        def lengthen(capture: Capture) -> None:
            if self._open(capture.name).shape[capture.ragged_dim] < end.along(capture):
                key = f"{GROUP}/{capture.name}/zarr.json"
                grown = json.loads(self.storage.get(key))
                grown["shape"] = self._shape(capture, end.along(capture))
                self.storage.put(key, [json.dumps(grown, indent=2).encode()])

        self._each(lengthen, self.manifest.captures)

    def write(
        self,
        partition: Partition,
        values: Mapping[Capture, Chunk],
        to: Storage | None = None,
        on_handed_over: Callable[[], None] = lambda: None,
    ) -> Written:
        """Write one partition's shards durably, and return their sizes and fingerprints.

        They go to the storage `to` if that is given. `on_handed_over` is called when the storage
        has received every shard, and may still be flushing them.

        `values` has the partition's values for each array, in that array's dimensions and type.
        """
        storage, codecs, n_handed_over = to or self.storage, self._codecs, count(1)

        def count_shard() -> None:
            if next(n_handed_over) == len(shards):
                on_handed_over()

        def write_one(shard: tuple[Capture, int]) -> tuple[str, int, str]:
            capture, first = shard
            tiling, shape = self.manifest.tilings[capture.axis], self._chunk_shape(capture)
            chunks = [
                values[capture][_region(capture, layer, slice(place, place + tiling.chunk))]
                for layer in range(len(capture.layers))
                for place in range(first, first + tiling.shard, tiling.chunk)
            ]
            name = self._shard_name(capture, partition.start.along(capture) + first)
            key = f"{GROUP}/{name}"
            try:
                fingerprint = write_shard(storage, key, chunks, shape, codecs[capture], count_shard)
            # A bucket keeps the shard from an earlier attempt.
            except FileExistsError:
                with storage.reading(key):
                    fingerprint = ShardReader(storage, key, len(chunks)).fingerprint
            # Free the page cache, since few reads need every layer of every token, and reused pages
            # are faster to fill.
            if capture.axis == "token" and len(capture.layers) > 1:
                storage.uncache(key)
            return name, storage.size(key), fingerprint

        shards = [
            (capture, first)
            for capture in self.manifest.captures
            for first in range(
                0, partition.size.along(capture), self.manifest.tilings[capture.axis].shard
            )
        ]
        with RequestPool(max(self.n_readers, N_SHARD_WRITERS)) as pool:
            written = list(pool.map(write_one, shards))
        return {
            "files": {name: size for name, size, _ in written},
            "fingerprints": {name: fingerprint for name, _, fingerprint in written},
        }

    def take(
        self, capture: Capture, places: Indices, layers: Sequence[int] | None = None
    ) -> Floats:
        """Read an array's values at the offsets `places` of its ragged axis, in that order.

        The result has the array's dimensions. `layers` defaults to all that are stored. An offset
        of -1, or a layer that is not stored, gives NaN.
        """
        return self._take(capture, places, layers, self.decode)

    def margins(
        self, capture: Capture, places: Indices, layers: Sequence[int] | None = None
    ) -> Floats | float:
        """Return the most by which int8 has changed each value that `take` returns, or else 0."""
        if self.manifest.dtype_of(capture) != "int8":
            return 0.0

        def half_steps(capture: Capture, layer: int, rows: Any) -> Floats:
            steps = self._calibration.quantisers[capture.site, layer].steps(rows)
            return np.asarray(steps / 2, np.float32)

        return self._take(capture, places, layers, half_steps)

    def decode(self, capture: Capture, layer: int, rows: Any) -> Floats:
        """Return some rows of a chunk as float32. Rows that are stored so are not copied."""
        if rows.dtype == np.int8:
            return self._calibration.quantisers[capture.site, layer].decode(rows)
        if rows.itemsize == 2:  # A table is twice as fast as NumPy's own conversion.
            rows = _AS_FLOAT32.take(rows.view("<u2"), mode="wrap")
        return np.asarray(rows)

    def empty_chunk(self, capture: Capture) -> Chunk:
        """Return a buffer for `read_chunks`, in the shape and type of the array's stored chunks."""
        dtype = np.dtype(self.manifest.dtype_of(capture)).newbyteorder("<")
        return np.empty(self._chunk_shape(capture), dtype)

    @cached_property
    def _calibration(self) -> Calibration:
        assert self.read_calibration is not None
        return self.read_calibration()

    def _take(
        self,
        capture: Capture,
        places: Indices,
        layers: Sequence[int] | None,
        decode: Callable[[Capture, int, Chunk], Floats],
    ) -> Floats:
        layers = capture.layers if layers is None else layers
        # For each array that is read: the layers' indices in the result and in that array.
        stored: dict[Capture, list[tuple[int, int]]] = {}
        for row, layer in enumerate(layers):
            if layer in capture.layers:
                array = self.manifest.array_with(capture, layer)
                stored.setdefault(array, []).append((row, array.layers.index(layer)))
        tiling = self.manifest.tilings[capture.axis]
        per_layer = tiling.shard // tiling.chunk
        taken = np.empty((len(layers), *capture.shape(len(places))[1:]), np.float32)
        target = taken.swapaxes(1, capture.ragged_dim)  # With the ragged axis before the other.
        target[:, places < 0] = np.nan
        target[[layer not in capture.layers for layer in layers]] = np.nan

        def read_shard(touched: tuple[Capture, int, list[tuple[int, Indexer, Indexer]]]) -> None:
            array, shard, groups = touched
            wanted = list(product(stored[array], groups))
            numbers = [layer * per_layer + group[0] % per_layer for (_, layer), group in wanted]
            into = self.empty_chunk(capture)
            chunks = self.read_chunks(array, shard * tiling.shard, numbers, into)
            for ((row, _), (_, to, within)), values in zip(wanted, chunks, strict=True):
                rows = values.swapaxes(0, capture.ragged_dim - 1)[within]
                target[row, to] = decode(capture, layers[row], rows)

        by_shard = groupby(_by_chunk(places, tiling.chunk), lambda group: group[0] // per_layer)
        shards = ((shard, list(groups)) for shard, groups in by_shard)
        self._each(read_shard, ((array, *shard) for shard in shards for array in stored))
        return taken

    def _each(self, function: Callable[[Item], Value], items: Iterable[Item]) -> list[Value]:
        if self.n_readers == 1:
            return list(map(function, items))
        with RequestPool(self.n_readers) as pool:
            return list(pool.map(function, items))

    def read_chunks(
        self, capture: Capture, place: int, numbers: list[int], into: Chunk
    ) -> Iterator[Chunk]:
        """Yield the chunks with these numbers from the shard that holds the offset `place`.

        A chunk is as it is stored, and `decode` gives its values. It may be unpacked into the
        buffer `into`, so use each before asking for the next.

        `capture` is one of the manifest's `captures`. A shard's chunks are numbered from 0, by
        stored layer and then by offset.
        """
        name, tiling = self._shard_name(capture, place), self.manifest.tilings[capture.axis]
        commit = self.commit_of and self.commit_of(capture, place)
        self._codec(capture)  # The array's sizes must agree with the manifest's.
        key = f"{GROUP}/{name}"
        with self.storage.reading(key):
            n_chunks = len(capture.layers) * tiling.shard // tiling.chunk
            reader = ShardReader(self.storage, key, n_chunks)
            if commit:
                is_same = commit["fingerprints"].get(name, reader.fingerprint) == reader.fingerprint
                if commit["files"].get(name) != reader.size or not is_same:
                    raise ValueError("it is not the file that was committed")
            yield from reader.read(numbers, into)

    def check_metadata(self, end: Extent) -> None:
        """Verify the Zarr metadata and coordinate arrays, which other Zarr readers depend on.

        The arrays must reach the offsets `end`, at which the committed data end.
        """
        key = f"{GROUP}/zarr.json"
        with self.storage.reading(key):
            group = json.loads(self.storage.get(key))
            if (group["zarr_format"], group["node_type"]) != (3, "group"):
                raise ValueError("it is not a Zarr 3 group")
        for capture in self._codecs:
            length = self._open(capture.name).shape[capture.ragged_dim]
            with self.storage.reading(f"{GROUP}/{capture.name}/zarr.json"):
                if length < end.along(capture):
                    raise ValueError("it is shorter than what was committed")
        for name, labels in self._labels.items():
            self._open(name)
            with self.storage.reading(f"{GROUP}/{name}/c/0"):
                files = {n: self.storage.get(f"{GROUP}/{name}/{n}") for n in ("zarr.json", "c/0")}
                if not np.array_equal(open_from_bytes(files)[:], labels):
                    raise ValueError("its numbers have changed")

    def metadata_names(self) -> Iterator[str]:
        """Yield the name within the group of every file that is not a shard."""
        yield "zarr.json"
        yield from (f"{capture.name}/zarr.json" for capture in self.manifest.captures)
        yield from (f"{name}/{file}" for name in self._labels for file in ("zarr.json", "c/0"))

    def shard_names(self, partition: Partition) -> Iterator[str]:
        """Yield the name within the Zarr group of each shard of a partition."""
        for capture in self.manifest.captures:
            start, stop = partition.start.along(capture), partition.stop.along(capture)
            for place in range(start, stop, self.manifest.tilings[capture.axis].shard):
                yield self._shard_name(capture, place)

    @property
    def _labels(self) -> dict[str, Indices]:
        return {capture.dims[0]: np.array(capture.layers) for capture in self.manifest.captures}

    def _shard_name(self, capture: Capture, place: int) -> str:
        shard = place // self.manifest.tilings[capture.axis].shard
        key = [str(shard if dim == capture.axis else 0) for dim in capture.dims]
        return "/".join([capture.name, "c", *key])

    def _shape(self, capture: Capture, length: int) -> tuple[int, ...]:
        """Return the stored shape of an array whose ragged axis has this length."""
        *leading, last = capture.shape(length)
        n_extra = N_EXTRA_COLUMNS if self.manifest.dtype_of(capture) == "int8" else 0
        return (*leading, last + n_extra)

    def _chunk_shape(self, capture: Capture) -> tuple[int, ...]:
        return self._shape(capture, self.manifest.tilings[capture.axis].chunk)[1:]

    def _layout(self, capture: Capture) -> dict[str, Any]:
        shard = self._shape(capture, self.manifest.tilings[capture.axis].shard)
        return {"chunks": (1, *self._chunk_shape(capture)), "shards": shard}

    def _open(self, name: str) -> zarr.Array[Any]:
        key = f"{GROUP}/{name}/zarr.json"
        with self.storage.reading(key):
            return open_from_bytes({"zarr.json": self.storage.get(key)})

    @cached_property
    def _codecs(self) -> dict[Capture, Blosc]:
        captures = self.manifest.captures
        return dict(zip(captures, self._each(self._codec, captures), strict=True))

    def _codec(self, capture: Capture) -> Blosc:
        """Return an array's codec, after checking its metadata once against the manifest."""
        if capture not in self._checked:
            array = self._open(capture.name)
            with self.storage.reading(f"{GROUP}/{capture.name}/zarr.json"):
                is_same = {"chunks": array.chunks, "shards": array.shards} == self._layout(capture)
                if not is_same or array.dtype != self.manifest.dtype_of(capture):
                    raise ValueError("its sizes are not those in the manifest")
                self._checked[capture] = codec_of(array)
        return self._checked[capture]

    @cached_property
    def _checked(self) -> dict[Capture, Blosc]:
        return {}


def _by_chunk(places: Indices, length: int) -> Iterator[tuple[int, Indexer, Indexer]]:
    """Group offsets by chunk, and yield (chunk number, indices in `places`, rows in the chunk)."""
    order = np.argsort(places, kind="stable")[np.count_nonzero(places < 0) :]
    for members in np.split(order, np.flatnonzero(np.diff(places[order] // length)) + 1):
        if len(members):
            rows = places[members] % length
            yield int(places[members[0]]) // length, _as_slice(members), _as_slice(rows)


def _as_slice(indices: Indices) -> Indexer:
    """Return consecutive indices as a slice, which saves a copy, and any others as they are."""
    is_range = indices[-1] - indices[0] + 1 == len(indices) and (np.diff(indices) == 1).all()
    return slice(indices[0], indices[-1] + 1) if is_range else indices


def _region(capture: Capture, layer: int, along_ragged: slice) -> tuple[Any, ...]:
    return (layer, *(slice(None),) * (capture.ragged_dim - 1), along_ragged)


class HalfDropped(Activations):
    """The activations of an experiment from which layers are being deleted, but not yet fully.

    Each shard has either only the layers that are kept, or all that it had before the deletion, and
    its commit may not have been updated yet. Both kinds can be read.
    """

    def read_chunks(
        self, capture: Capture, place: int, numbers: list[int], into: Chunk
    ) -> Iterator[Chunk]:
        if self.commit_of:
            self.commit_of(capture, place)  # The experiment must still be this one.
        tiling = self.manifest.tilings[capture.axis]
        per_layer = tiling.shard // tiling.chunk
        key = f"{GROUP}/{self._shard_name(capture, place)}"
        with self.storage.reading(key):
            try:  # An index's checksum tells how many chunks it has.
                reader = ShardReader(self.storage, key, len(capture.layers) * per_layer)
            except ValueError:
                [held] = (c.layers for c in self.manifest.before_drop if c.name == capture.name)
                reader = ShardReader(self.storage, key, len(held) * per_layer)
                firsts = [held.index(layer) * per_layer for layer in capture.layers]
                numbers = [firsts[n // per_layer] + n % per_layer for n in numbers]
            yield from reader.read(numbers, into)

    def grow(self, end: Extent) -> None:
        self.manifest.require_no_drop()

    def check_metadata(self, end: Extent) -> None:
        self.manifest.require_no_drop()
