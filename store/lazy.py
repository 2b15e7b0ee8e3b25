"""Dask arrays that read from the store only what is finally asked of them."""

import uuid
from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from fcdb.store.layout import VALUE_BYTES

LAZY_CHUNK_BYTES = 2**26


@dataclass(frozen=True)
class _OnDemand:
    """The least that dask needs of an array. It passes a user's slices on, so less is read."""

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
    """Return a dask array. `read` is given a slice for each axis that `leading_chunks` cuts."""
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
    return max(LAZY_CHUNK_BYTES // max(prod(entry_shape) * VALUE_BYTES, 1), 1)
