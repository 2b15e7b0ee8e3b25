"""Reading and writing the Zarr arrays, a shard at a time."""

import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from zarr.codecs import BloscCodec, Crc32cCodec

from fcdb.errors import DamagedError
from fcdb.store.files import sync_up
from fcdb.store.layout import VARIABLES, Extent, Floats, Indices, Partition, Variable
from fcdb.store.manifest import Manifest

_RESTORE = "Restore it from a copy, or run `fcdb verify --repair` to see what can be recomputed."


def create_array(
    group: zarr.Group, name: str, *, widened: bool = False, **layout: Any
) -> zarr.Array[Any]:
    """A checksummed float32 array. `widened` says that its values came from half precision."""
    # zstd halves widened values. True float32 barely shrinks, so it gets the faster codec.
    compressor = BloscCodec(cname="zstd" if widened else "lz4", clevel=1, shuffle="shuffle")
    return group.create_array(
        name, dtype="float32", fill_value=np.nan, compressors=[compressor, Crc32cCodec()], **layout
    )


@contextmanager
def reading(file: Path, remedy: str = _RESTORE) -> Iterator[None]:
    """Blame `file` for a failed read. Zarr itself would take a missing file for the fill value."""
    try:
        if file.stat().st_size == 0:
            raise ValueError("it is empty")
        yield
    except (OSError, ValueError, RuntimeError, KeyError, TypeError) as error:
        cause = "it is missing" if isinstance(error, FileNotFoundError) else error
        raise DamagedError(f"{file} is damaged ({cause}). {remedy}") from error


@dataclass(frozen=True)
class Activations:
    """One experiment's `activations.zarr`. It pickles small, so a task can read its own chunks."""

    path: Path
    manifest: Manifest
    committed_sizes: Callable[[Variable, int], dict[str, int]] | None = None
    """The files of the commit that holds a place. A checksum cannot tell one shard from another."""

    def open(self) -> None:
        _ = self._readers

    def draft(self, path: Path) -> "Activations":
        """Empty arrays of the same shape, whose shards `adopt` can move into these."""
        for variable in VARIABLES:
            (path / variable.name).mkdir(parents=True)
            shutil.copy(self.path / variable.name / "zarr.json", path / variable.name)
        return Activations(path, self.manifest)

    def adopt(self, draft: Path, files: Iterable[str]) -> None:
        for name in files:
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            (draft / name).replace(self.path / name)
            sync_up((self.path / name).parent, self.path)
        shutil.rmtree(draft)

    def create(self) -> None:
        shape, group = self.manifest.shape, zarr.create_group(self.path)
        for variable in VARIABLES:
            tiling = self.manifest.tilings[variable.ragged]
            create_array(
                group,
                variable.name,
                widened=self.manifest.settings.dtype != "float32" and "unit" in variable.dims,
                shape=variable.shape(shape, 0),
                chunks=(1, *variable.shape(shape, tiling.chunk)[1:]),
                shards=variable.shape(shape, tiling.shard),
                dimension_names=variable.dims,
                attributes={"description": variable.doc},
            )
        for name, labels in (
            ("layer", np.arange(shape.n_layers + 1)),
            ("block", np.array(shape.attention_blocks)),
        ):
            group.create_array(
                name, data=labels, dimension_names=[name], config={"write_empty_chunks": True}
            )

    def grow(self, end: Extent) -> None:
        """Lengthen the ragged axes to reach `end`. Unwritten shards take no space."""
        for variable in VARIABLES:
            array = self._open_for_writing(variable)
            if array.shape[variable.axis] < end.along(variable):
                array.resize(variable.shape(self.manifest.shape, end.along(variable)))
                sync_up(self.path / variable.name / "zarr.json", self.path)

    def write(self, partition: Partition, values: dict[Variable, Floats]) -> dict[str, int]:
        """Write one partition durably, and return the size of each of its files."""
        sizes = {}
        for variable in VARIABLES:
            start, stop = partition.start.along(variable), partition.stop.along(variable)
            places = range(start, stop, self.manifest.tilings[variable.ragged].shard)
            files = [self._shard_file(variable, place) for place in places]
            for file in files:
                # Zarr would merge new chunks into whatever a killed writer left here.
                for leftover in (file, *file.parent.glob(f"{file.name}.*.partial")):
                    leftover.unlink(missing_ok=True)
            region = _region(variable, slice(None), slice(start, stop))
            if files:
                self._open_for_writing(variable)[region] = values[variable]
            for file in files:
                sync_up(file, self.path)
                sizes[file.relative_to(self.path).as_posix()] = file.stat().st_size
        return sizes

    def take(self, variable: Variable, indices: Indices, layers: slice = slice(None)) -> Floats:
        """Entries of the ragged axis, in any order, for a slice of the layers or blocks.

        An index of -1 stands for padding, and gives NaN.
        """
        n_layers, *others = variable.shape(self.manifest.shape, len(indices))
        taken = np.empty((len(range(n_layers)[layers]), *others), np.float32)
        taken[_region(variable, slice(None), indices < 0)] = np.nan
        for places in self._neighbourhoods(variable, indices):
            wanted = indices[places]
            first, last = int(wanted[0]), int(wanted[-1])
            array = self._readers[variable]
            with reading(file := self._shard_file(variable, first)):
                if self.committed_sizes is not None:
                    size = self.committed_sizes(variable, first).get(
                        file.relative_to(self.path).as_posix()
                    )
                    if size != file.stat().st_size:
                        raise ValueError("it is not the size that was committed")
                stretch = np.asarray(array[_region(variable, layers, slice(first, last + 1))])
            taken[_region(variable, slice(None), places)] = stretch.take(
                wanted - first, axis=variable.axis
            )
        return taken

    def _neighbourhoods(self, variable: Variable, indices: Indices) -> list[Indices]:
        """Group the places in `indices` so that each group reads adjacent chunks of one shard."""
        tiling = self.manifest.tilings[variable.ragged]
        order = np.argsort(indices, kind="stable")[np.count_nonzero(indices < 0) :]
        rising = indices[order]
        breaks = (np.diff(rising // tiling.chunk) > 1) | (np.diff(rising // tiling.shard) > 0)
        return np.split(order, np.flatnonzero(breaks) + 1) if len(order) else []

    def _shard_file(self, variable: Variable, place: int) -> Path:
        shard = place // self.manifest.tilings[variable.ragged].shard
        key = [str(shard if dim == variable.ragged else 0) for dim in variable.dims]
        return self.path.joinpath(variable.name, "c", *key)

    @cached_property
    def _readers(self) -> dict[Variable, zarr.Array[Any]]:
        return {variable: open_for_reading(self.path / variable.name) for variable in VARIABLES}

    def _open_for_writing(self, variable: Variable) -> zarr.Array[Any]:
        array = zarr.open_array(self.path / variable.name, mode="r+")
        # Otherwise Zarr compares every chunk with the fill value first.
        return array.with_config({"write_empty_chunks": True})


def open_for_reading(path: Path) -> zarr.Array[Any]:
    with reading(path / "zarr.json"):
        return zarr.open_array(path, mode="r", zarr_format=3)


def _region(variable: Variable, layers: slice, along_ragged: Any) -> tuple[Any, ...]:
    return (layers, *(slice(None),) * (variable.axis - 1), along_ragged)
