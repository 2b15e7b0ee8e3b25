"""Checks of labelled arrays, and vector arithmetic along their `unit` dimension."""

from collections.abc import Iterable
from typing import Any

import xarray as xr
from numpy.typing import NDArray

from fcdb.errors import UsageError

Array = NDArray[Any]


def require(array: xr.DataArray, *, dims: Iterable[str] = (), runs: Iterable[str] = ()) -> None:
    """Raise `UsageError` unless `array` is a DataArray with these dimensions and these runs."""
    if not isinstance(array, xr.DataArray):
        raise UsageError(f"This takes a DataArray, not a {type(array).__name__}. Pick a variable.")
    if missing := [dim for dim in dims if dim not in array.dims]:
        raise UsageError(
            f"The array needs the dimension {missing[0]!r}, but has only {array.dims}. "
            "Select with a list, as in .sel(layer=[3]), to keep a dimension."
        )
    present = array["run"].values.tolist() if "run" in array.dims else []
    if missing := [run for run in runs if run not in present]:
        raise UsageError(f"The array needs the run {missing[0]!r} along its `run` dimension.")


def dot(first: xr.DataArray, second: xr.DataArray) -> xr.DataArray:
    """Return the dot product of two arrays of vectors, along `unit`."""
    product: xr.DataArray = xr.dot(first, second, dim="unit")
    return product


def length(vectors: xr.DataArray) -> xr.DataArray:
    """Return the Euclidean norm of each vector, along `unit`."""
    return dot(vectors, vectors) ** 0.5


def cosine(first: xr.DataArray, second: xr.DataArray) -> xr.DataArray:
    """Return the cosine similarity along `unit`, which is NaN for a zero vector.

    Equal vectors give exactly 1, so that rank tests see a tie.
    """
    squares = dot(first, first) * dot(second, second)
    return (dot(first, second) / squares.where(squares > 0) ** 0.5).clip(-1, 1)
