"""The tables that hold a fitted lens, and applying its maps to labelled states."""

from collections.abc import Mapping
from functools import partial

import numpy as np
import pandas as pd
import pyarrow.compute as pc
import xarray as xr

from fcdb.analysis.fitted_lens.ridge import AffineMap
from fcdb.errors import NotFoundError, UsageError
from fcdb.store.folder import ExperimentFolder
from fcdb.store.layout import Floats, Indices
from fcdb.store.manifest import describe_layers
from fcdb.store.results import parts_of, read_part, require_current


def lens_key(name: str | None) -> str:
    """Return the key of a fitted lens's part of both tables."""
    return "lens" if name is None else f"lens:{name}"


def map_rows(layer: int, affine: AffineMap) -> pd.DataFrame:
    """Return a row for each unit of the last layer, with the weights and bias that predict it."""
    units, weights = np.arange(len(affine.bias)), list(np.ascontiguousarray(affine.weights.T))
    return pd.DataFrame({"layer": layer, "unit": units, "weights": weights, "bias": affine.bias})


def to_last_layer(states: xr.DataArray, folder: ExperimentFolder, name: str | None) -> xr.DataArray:
    """Return the last layer's states as the fitted maps predict them. `unit` must come last."""
    key, called = lens_key(name), "" if name is None else f" named {name!r}"
    if key not in parts_of(folder, "lens_maps"):
        raise NotFoundError(
            f"Experiment {folder.name!r} has no fitted lens{called}. Run exp.fit_lens()."
        )
    require_current(folder, "lens_maps", key, f"The fitted lens{called}")
    if "layer" not in states.coords:
        raise UsageError(
            "A fitted lens must know the states' layer. Say it with states.assign_coords(layer=N)."
        )
    fitted = pc.unique(read_part(folder, "lens_maps", key, columns=["layer"])["layer"]).to_pylist()
    wanted = set(np.unique(states["layer"]).tolist()) - {folder.manifest.shape.n_layers}
    if absent := sorted(wanted.difference(fitted)):
        raise NotFoundError(
            f"The lens was not fitted for layer {absent[0]}, only for {describe_layers(fitted)}. "
            "Select those, or fit it on an experiment that stores that layer."
        )
    mapped: xr.DataArray = xr.apply_ufunc(
        partial(_apply, {layer: _read_map(folder, key, layer) for layer in wanted}),
        states,
        states["layer"].variable.to_base_variable(),
        input_core_dims=[["unit"], []],
        output_core_dims=[["unit"]],
        dask="parallelized",
        output_dtypes=[np.float32],
    )
    return mapped


def _read_map(folder: ExperimentFolder, key: str, layer: int) -> AffineMap:
    rows = read_part(folder, "lens_maps", key, filters=[("layer", "=", layer)])
    weights = np.asarray(pc.list_flatten(rows["weights"])).reshape(len(rows), -1)
    return AffineMap(weights.T, np.asarray(rows["bias"], np.float32))


def _apply(maps: Mapping[int, AffineMap], states: Floats, layers: Indices) -> Floats:
    mapped = states.astype(np.float32)
    for layer in maps.keys() & np.unique(layers).tolist():
        here = np.broadcast_to(layers == layer, states.shape[:-1])
        mapped[here] = maps[layer](mapped[here])
    return mapped
