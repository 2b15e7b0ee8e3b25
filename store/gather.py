"""Turning the ragged arrays into rectangular ones.

Each function takes rows of the `runs` table, and a grid (query, run) of their row numbers in which
-1 marks an absent run. It returns (query, run, layer, ...), padded with NaN.
"""

import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from types import SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import DTypeLike, NDArray

from fcdb.store.arrays import Activations
from fcdb.store.layout import LAST, VALUE_BYTES, Floats, Indices, pair_places, ranges
from fcdb.store.parquet import PATH_LISTS
from fcdb.store.patterns import Patterns
from fcdb.store.pooling import mean_or_max
from fcdb.store.selection import RunRanges
from fcdb.store.sites import Capture
from fcdb.store.token_scan import Segments

LAZY_CHUNK_BYTES = 2**26


@dataclass(frozen=True)
class _OnDemand:
    """A minimal array for dask, which passes slices on to `read` so that only those are read."""

    read: Callable[..., NDArray[Any]]
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    n_sliced: int

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __getitem__(self, key: Any) -> Any:
        key = key if isinstance(key, tuple) else (key,)
        key = (*key, *(slice(None),) * (self.ndim - len(key)))
        leading, rest = key[: self.n_sliced], key[self.n_sliced :]
        values = self.read(*(k if isinstance(k, slice) else slice(k, k + 1) for k in leading))
        return values[(*(slice(None) if isinstance(k, slice) else 0 for k in leading), *rest)]


def lazy_array(
    read: Callable[..., NDArray[Any]],
    shape: tuple[int, ...],
    leading_chunks: tuple[int, ...],
    dtype: DTypeLike = np.float32,
) -> Any:
    """Return a dask array whose chunks come from `read`.

    The leading axes are chunked by `leading_chunks`, and `read` is called with one slice for each
    of them.
    """
    import dask.array as da  # It takes most of a second, and reading one run does not need it.

    if 0 in shape:
        return da.empty(shape, dtype=dtype, chunks=shape)
    return da.from_array(
        _OnDemand(read, shape, np.dtype(dtype), len(leading_chunks)),
        (*leading_chunks, *(-1,) * (len(shape) - len(leading_chunks))),
        name=f"fcdb-{uuid.uuid4().hex}",
        fancy=False,
        meta=np.empty((0,) * len(shape), dtype),
    )


def entries_per_chunk(*entry_shape: int) -> int:
    """Return how many float32 arrays of shape `entry_shape` fit in a dask chunk, at least 1."""
    return max(LAZY_CHUNK_BYTES // max(prod(entry_shape) * VALUE_BYTES, 1), 1)


_OF_A_RUN = ("n_tokens", *PATH_LISTS)


@dataclass(frozen=True)
class Gather:
    """A reader of one stored array (`capture`) at some `layers`, for a grid of queries and runs.

    `runs` holds rows of the `runs` table, and `grid` (query, run) holds row numbers of `runs`, or
    -1 for an absent run. Results have the axes (query, run, layer, ...), and are NaN for absent
    runs.
    """

    activations: Activations
    capture: Capture
    runs: pd.DataFrame
    grid: Indices
    layers: Sequence[int]

    def rows(self, readout: str) -> Floats:
        """Return a readout's states (query, run, layer, unit), if `capture` stores readouts."""
        return self._at(self._column(f"{readout}_row"))

    def several_rows(self, readouts: Sequence[str]) -> Floats:
        """Return stored readouts' states (readout, query, run, layer, unit), in one read."""
        places = np.stack([self._column(f"{readout}_row") for readout in readouts], -1)
        return np.moveaxis(self._at(places), -2, 0)

    def at_position(self, readout: str) -> Floats:
        """Return a readout's states (query, run, layer, unit), if `capture` stores every token."""
        paths, places = self._paths, np.full(self.grid.size, -1)
        wanted = paths.starts - paths.positions + self._positions(readout).ravel()[paths.owners]
        found = paths.cut(wanted, wanted + 1)
        places[found.owners] = found.starts
        return self._at(places.reshape(self.grid.shape))

    def locate(self, chosen: RunRanges) -> Segments:
        """Return where some positions of `runs` are stored. The owners index the flattened grid."""
        rows, starts, stops = chosen
        cells, cell_of = np.flatnonzero(self.grid >= 0), np.full(len(self.runs), -1)
        cell_of[self.grid.flat[cells]] = cells
        return self._paths.within(cell_of[rows], starts, stops)

    def pooled(self, how: str, tokens: Segments) -> Floats:
        """Return states (query, run, layer, unit) pooled over the `tokens` that `locate` gave.

        `how` is "mean", "max", "first" or "last". A run that has none of the tokens gives NaN.
        """
        if how in ("first", LAST):
            order = np.argsort(tokens.positions if how == "first" else -tokens.positions)
            cells, ends = np.unique(tokens.owners[order], return_index=True)
            places = np.full(self.grid.size, -1)
            places[cells] = (tokens.starts if how == "first" else tokens.stops - 1)[order[ends]]
            return self._at(places.reshape(self.grid.shape))
        pooled = [
            mean_or_max(self.activations, self.capture, layer, how, tokens, self.grid.size)
            for layer in self.layers
        ]
        shape = (*self.grid.shape, len(self.layers), self.capture.width)
        return np.stack(pooled, 1).reshape(shape) if pooled else np.empty(shape, np.float32)

    def tokens(self, width: int) -> Floats:
        """Return every token's state (query, run, layer, token, unit), padded to `width` tokens."""
        paths, places = self._paths, np.full((*self.grid.shape, width), -1)
        slots = ranges(paths.owners * width + paths.positions, paths.lengths)
        places.flat[slots] = ranges(paths.starts, paths.lengths)
        return self._at(places)

    def attention(self, width: int) -> Floats:
        """Return the attention weights (query, run, layer, head, token, source).

        A token's weight on a later source is 0. Both axes are padded with NaN to `width` tokens.
        """
        cells = list(self._cells())
        places = [pair_places(run) for _, run in cells]
        flat = np.concatenate([*places, np.empty(0, np.int64)])
        taken = self.activations.take(self.capture, flat, self.layers)
        padded = np.full((*self.grid.shape, *taken.shape[:2], width, width), np.nan, np.float32)
        stops = np.cumsum([len(of_run) for of_run in places], dtype=np.int64)
        for (cell, run), triangle in zip(cells, np.split(taken, stops, axis=-1), strict=False):
            square = padded[cell][..., : run.n_tokens, : run.n_tokens]
            square[...] = 0
            square[(..., *np.tril_indices(run.n_tokens))] = triangle
        return padded

    def rebuilt_attention(self, width: int) -> Floats:
        """Return what `attention` does, computed from the stored queries and keys."""
        cells, heads = list(self._cells()), np.arange(self.capture.width)
        shape = (*self.grid.shape, len(self.layers), len(heads), width, width)
        padded = np.full(shape, np.nan, np.float32)
        for row, block in enumerate(self.layers):
            patterns = Patterns(self.activations, block, [run for _, run in cells])
            for number, (cell, run) in enumerate(cells):
                padded[cell][row, :, : run.n_tokens, : run.n_tokens] = patterns.read(number, heads)
        return padded

    def attention_rows(self, readouts: Sequence[str], width: int) -> Floats:
        """Return the readout tokens' attention (query, run, layer, readout, head, source).

        The source axis has length `width`, and is NaN after the readout's own position.
        """
        starts = np.stack([self._column(f"{name}_pair_start") for name in readouts], -1)
        lengths = np.stack([self._positions(name) + 1 for name in readouts], -1)
        places = np.full((*starts.shape, width), -1)
        places[np.arange(width) < lengths[..., None]] = ranges(starts.ravel(), lengths.ravel())
        taken = self.activations.take(self.capture, places.ravel(), self.layers)
        return np.moveaxis(taken.reshape(*taken.shape[:2], *places.shape), (0, 1), (2, 4))

    def _at(self, places: Indices) -> Floats:
        taken = self.activations.take(self.capture, places.ravel(), self.layers)
        return np.moveaxis(taken.reshape(len(taken), *places.shape, taken.shape[-1]), 0, 2)

    def _column(self, name: str) -> Indices:
        return column_by_grid(self.runs, name, self.grid)

    def _positions(self, readout: str) -> Indices:
        if readout == LAST:
            return np.maximum(self._column("n_tokens") - 1, -1)
        return self._column(f"{readout}_position")

    @cached_property
    def _paths(self) -> Segments:
        """The segments of the grid's runs. The owners index the flattened grid."""
        cells = np.flatnonzero(self.grid >= 0)
        lists = {
            name: pa.array(self.runs[name].array.take(self.grid.flat[cells]), pa.list_(pa.int64()))
            for name in ("path_starts", "path_lengths")
        }
        paths = Segments.of(pa.table(lists))
        return replace(paths, owners=cells[paths.owners])

    def _cells(self) -> Iterator[tuple[tuple[int, ...], Any]]:
        present = self.grid >= 0
        numbers, names = self.grid[present], [name for name in _OF_A_RUN if name in self.runs]
        # `itertuples` would convert every other column too.
        cells = zip(*(self.runs[name].array.take(numbers) for name in names), strict=True)
        rows = (SimpleNamespace(**dict(zip(names, row, strict=True))) for row in cells)
        return zip(map(tuple, np.argwhere(present).tolist()), rows, strict=True)


def column_by_grid(runs: pd.DataFrame, name: str, grid: Indices) -> Indices:
    """Return an integer column of `runs` by query and run, with -1 for an absent run.

    `grid` (query, run) holds row numbers of `runs`, or -1.
    """
    values = np.full(grid.shape, -1)
    values[grid >= 0] = runs[name].to_numpy()[grid[grid >= 0]]
    return values
