"""Reading and writing an experiment's activations, a shard at a time."""

import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, product
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from numcodecs import Blosc

from fcdb.store.files import reading, require_inside, sync_up
from fcdb.store.layout import VARIABLES, Extent, Floats, Indices, Partition, Variable
from fcdb.store.manifest import Manifest
from fcdb.store.shards import ShardReader, write_shard
from fcdb.store.zarr_arrays import codec_of, create_array, open_for_reading

# What a commit records of its shards: by name, each one's size and its fingerprint.
Written = dict[str, dict[str, Any]]


@dataclass(frozen=True)
class Activations:
    """One experiment's `activations.zarr`. It pickles small, so a task can read its own chunks."""

    path: Path
    manifest: Manifest
    commit_of: Callable[[Variable, int], Written] | None = None
    """The commit that holds a place. A shard's own checksums cannot tell it from another."""

    def check_metadata(self, end: Extent) -> None:
        """What fcdb itself reads without, but plain Zarr needs."""
        with reading(self.path / "zarr.json"):
            zarr.open_group(self.path, mode="r", zarr_format=3)
        for variable in self._codecs:
            with reading(self.path / variable.name / "zarr.json"):
                length = open_for_reading(self.path / variable.name).shape[variable.axis]
                if length < end.along(variable):
                    raise ValueError("it is shorter than what was committed")
        for name, labels in self._labels.items():
            with reading(self.path / name / "c" / "0"):
                if not np.array_equal(open_for_reading(self.path / name)[:], labels):
                    raise ValueError("its numbers have changed")

    @property
    def _labels(self) -> dict[str, Indices]:
        shape = self.manifest.shape
        return {"layer": np.arange(shape.n_layers + 1), "block": np.array(shape.attention_blocks)}

    def draft(self, path: Path) -> "Activations":
        """Empty arrays of the same shape, whose shards `adopt` can move into these."""
        for variable in VARIABLES:
            (path / variable.name).mkdir(parents=True)
            shutil.copy(self.path / variable.name / "zarr.json", path / variable.name)
        return Activations(path, self.manifest)

    def adopt(self, draft: Path, files: Iterable[str]) -> None:
        for name in files:
            require_inside(self.path / name, self.path.parent)
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            (draft / name).replace(self.path / name)
            sync_up((self.path / name).parent, self.path)
        shutil.rmtree(draft)

    def create(self) -> None:
        shape, group = self.manifest.shape, zarr.create_group(self.path)
        for variable in VARIABLES:
            create_array(
                group,
                variable.name,
                widened=self.manifest.settings.dtype != "float32" and "unit" in variable.dims,
                shape=variable.shape(shape, 0),
                dimension_names=variable.dims,
                attributes={"description": variable.doc},
                **self._layout(variable),
            )
        for name, labels in self._labels.items():
            group.create_array(
                name, data=labels, dimension_names=[name], config={"write_empty_chunks": True}
            )

    def grow(self, end: Extent) -> None:
        """Lengthen the ragged axes to reach `end`. Unwritten shards take no space."""
        for variable in VARIABLES:
            path, length = self.path / variable.name, end.along(variable)
            if open_for_reading(path).shape[variable.axis] < length:
                require_inside(path / "zarr.json", self.path.parent)
                zarr.open_array(path, mode="r+").resize(variable.shape(self.manifest.shape, length))
                sync_up(path / "zarr.json", self.path)

    def write(self, partition: Partition, values: Mapping[Variable, Floats]) -> Written:
        """Write one partition durably."""
        written: Written = {"files": {}, "fingerprints": {}}
        for variable in VARIABLES:
            tiling, start = self.manifest.tilings[variable.ragged], partition.start.along(variable)
            for first in range(0, partition.size.along(variable), tiling.shard):
                chunks = [
                    values[variable][_region(variable, layer, slice(place, place + tiling.chunk))]
                    for layer in range(len(values[variable]))
                    for place in range(first, first + tiling.shard, tiling.chunk)
                ]
                file = self.path / (name := self._shard_name(variable, start + first))
                require_inside(file, self.path.parent)
                file.parent.mkdir(parents=True, exist_ok=True)
                file.unlink(missing_ok=True)  # A killed writer may have left one.
                shape, codec = self._chunk_shape(variable), self._codecs[variable]
                written["fingerprints"][name] = write_shard(file, chunks, shape, codec)
                written["files"][name] = file.stat().st_size
        for name in written["files"]:
            sync_up(self.path / name, self.path)
        return written

    def take(self, variable: Variable, indices: Indices, layers: slice = slice(None)) -> Floats:
        """Entries of the ragged axis, in any order, for a slice of the layers or blocks.

        An index of -1 stands for padding, and gives NaN.
        """
        tiling = self.manifest.tilings[variable.ragged]
        n_layers, *others = variable.shape(self.manifest.shape, len(indices))
        per_layer, chosen = tiling.shard // tiling.chunk, range(n_layers)[layers]
        taken = np.empty((len(chosen), *others), np.float32)
        chunk = np.empty(self._chunk_shape(variable), "<f4")
        # Both with the ragged axis before the other.
        target, source = taken.swapaxes(1, variable.axis), chunk.swapaxes(0, variable.axis - 1)
        target[:, indices < 0] = np.nan
        for shard, groups in groupby(_by_chunk(indices, tiling.chunk), lambda g: g[0] // per_layer):
            with self._shard(variable, shard * tiling.shard, n_layers * per_layer) as reader:
                for (row, layer), (number, places, within) in product(enumerate(chosen), groups):
                    reader.read(layer * per_layer + number % per_layer, chunk)
                    target[row, places] = source[within]
        return taken

    @contextmanager
    def _shard(self, variable: Variable, place: int, n_chunks: int) -> Iterator[ShardReader]:
        name = self._shard_name(variable, place)
        commit = self.commit_of and self.commit_of(variable, place)
        _ = self._codecs  # The arrays' sizes must agree with the manifest's.
        with reading(self.path / name), (self.path / name).open("rb", buffering=0) as stream:
            reader = ShardReader(stream, n_chunks)
            if commit:
                found = reader.fingerprint
                is_same = commit["fingerprints"].get(name, found) == found
                if commit["files"].get(name) != reader.size or not is_same:
                    raise ValueError("it is not the file that was committed")
            yield reader

    def shard_names(self, partition: Partition) -> Iterator[str]:
        for variable in VARIABLES:
            start, stop = partition.start.along(variable), partition.stop.along(variable)
            for place in range(start, stop, self.manifest.tilings[variable.ragged].shard):
                yield self._shard_name(variable, place)

    def _shard_name(self, variable: Variable, place: int) -> str:
        shard = place // self.manifest.tilings[variable.ragged].shard
        key = [str(shard if dim == variable.ragged else 0) for dim in variable.dims]
        return "/".join([variable.name, "c", *key])

    def _chunk_shape(self, variable: Variable) -> tuple[int, ...]:
        return variable.shape(self.manifest.shape, self.manifest.tilings[variable.ragged].chunk)[1:]

    def _layout(self, variable: Variable) -> dict[str, Any]:
        shard = variable.shape(self.manifest.shape, self.manifest.tilings[variable.ragged].shard)
        return {"chunks": (1, *self._chunk_shape(variable)), "shards": shard}

    @cached_property
    def _codecs(self) -> dict[Variable, Blosc]:
        codecs = {}
        for variable in VARIABLES:
            array = open_for_reading(path := self.path / variable.name)
            with reading(path / "zarr.json"):
                if {"chunks": array.chunks, "shards": array.shards} != self._layout(variable):
                    raise ValueError("its sizes are not those in the manifest")
                codecs[variable] = codec_of(array)
        return codecs


def _by_chunk(indices: Indices, length: int) -> Iterator[tuple[int, Indices, Indices]]:
    """Each chunk that `indices` touch: its number, their places in `indices` and theirs in it."""
    order = np.argsort(indices, kind="stable")[np.count_nonzero(indices < 0) :]
    for places in np.split(order, np.flatnonzero(np.diff(indices[order] // length)) + 1):
        if len(places):
            yield int(indices[places[0]]) // length, places, indices[places] % length


def _region(variable: Variable, layer: int, along_ragged: slice) -> tuple[Any, ...]:
    return (layer, *(slice(None),) * (variable.axis - 1), along_ragged)
