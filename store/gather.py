"""Turning the ragged arrays into rectangular ones, now or lazily."""

import uuid
from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from fcdb.store.arrays import Activations
from fcdb.store.layout import (
    ATTENTION,
    HIDDEN,
    READOUT,
    READOUTS,
    VALUE_BYTES,
    Floats,
    Indices,
    pair_indices,
    token_indices,
)

LAZY_CHUNK_BYTES = 2**26

Reader = Callable[[slice, slice, slice], Floats]


def readout_rows(activations: Activations, rows: Indices, layers: slice) -> Floats:
    """(..., layer, unit) for an array of readout rows."""
    taken = activations.take(READOUT, rows.ravel(), layers)
    return np.moveaxis(taken.reshape(len(taken), *rows.shape, taken.shape[-1]), 0, -2)


def padded_width(runs: Any) -> int:
    return int(runs["n_tokens"].max(initial=0))


def padded_hidden(activations: Activations, runs: Any, places: Indices, layers: slice) -> Floats:
    """(query, run, layer, token, unit), where `places` picks from the records `runs`."""
    indices = np.full((*places.shape, padded_width(runs)), -1)
    for cell in map(tuple, np.argwhere(places >= 0)):
        run = runs[places[cell]]
        indices[cell][: run.n_tokens] = token_indices(run)
    taken = activations.take(HIDDEN, indices.ravel(), layers)
    return np.moveaxis(taken.reshape(len(taken), *indices.shape, taken.shape[-1]), 0, 2)


def padded_attention(activations: Activations, runs: Any, places: Indices, blocks: slice) -> Floats:
    """(query, run, block, head, token, source). A token's weight on a later one is 0."""
    cells = [(tuple(cell), runs[places[tuple(cell)]]) for cell in np.argwhere(places >= 0)]
    indices = [pair_indices(run) for _, run in cells]
    taken = activations.take(ATTENTION, np.concatenate([*indices, np.empty(0, int)]), blocks)
    width = padded_width(runs)
    padded = np.full((*places.shape, *taken.shape[:2], width, width), np.nan, np.float32)
    stops = np.cumsum([len(of_run) for of_run in indices])
    for (cell, run), triangle in zip(cells, np.split(taken, stops, axis=-1), strict=False):
        square = padded[cell][..., : run.n_tokens, : run.n_tokens]
        square[...] = 0
        square[(..., *np.tril_indices(run.n_tokens))] = triangle
    return padded


def attention_rows(activations: Activations, runs: Any, places: Indices, blocks: slice) -> Floats:
    """(query, run, block, readout, head, source): the weights of the read positions."""
    indices = np.full((*places.shape, len(READOUTS), padded_width(runs)), -1)
    for cell in map(tuple, np.argwhere(places >= 0)):
        run = runs[places[cell]]
        reads = (
            (run.answer_pair_start, run.answer_position + 1),
            (run.end_pair_start, run.n_tokens),
        )
        for row, (start, length) in zip(indices[cell], reads, strict=True):
            row[:length] = start + np.arange(length)
    taken = activations.take(ATTENTION, indices.ravel(), blocks)
    return np.moveaxis(taken.reshape(*taken.shape[:2], *indices.shape), (0, 1), (2, 4))


@dataclass(frozen=True)
class _OnDemand:
    """The least that dask needs of an array. It passes a user's slices on, so less is read."""

    read: Reader
    shape: tuple[int, ...]
    dtype = np.dtype(np.float32)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __getitem__(self, key: tuple[int | slice, ...]) -> Floats:
        key = (*key, *(slice(None),) * (self.ndim - len(key)))
        queries, runs, layers = (k if isinstance(k, slice) else slice(k, k + 1) for k in key[:3])
        squeeze = tuple(slice(None) if isinstance(k, slice) else 0 for k in key[:3])
        return self.read(queries, runs, layers)[(*squeeze, *key[3:])]


def lazy(read: Reader, shape: tuple[int, ...]) -> Any:
    """A dask array of (query, run, layer or block, ...), one layer to a chunk, as on disk."""
    import dask.array as da  # It takes most of a second, and reading one run does not need it.

    if 0 in shape:
        return da.empty(shape, dtype=np.float32, chunks=shape)
    per_query = prod(shape) // (shape[0] * shape[2]) * VALUE_BYTES
    chunks = (max(LAZY_CHUNK_BYTES // per_query, 1), -1, 1, *(-1,) * (len(shape) - 3))
    return da.from_array(
        _OnDemand(read, shape),
        chunks,
        name=f"fcdb-{uuid.uuid4().hex}",
        fancy=False,
        meta=np.empty((0,) * len(shape), np.float32),
    )
