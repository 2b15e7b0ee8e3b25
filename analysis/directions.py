"""Turning what a user calls a direction into one vector in the space of the stored states."""

from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fcdb.analysis.features.directions import feature_direction, names_feature
from fcdb.errors import UsageError
from fcdb.store.folder import ExperimentFolder
from fcdb.store.sites import SITES

Direction = ArrayLike | str | PathLike[str]
_FORMS = (
    "Give an array, a .npy or .safetensors file, probe:NAME, mean_difference:COLUMN or "
    "feature:SAE:N."
)


def find_direction(
    folder: ExperimentFolder, spec: Direction, site: str, layer: int
) -> NDArray[np.float32]:
    """Return the vector that `spec` names, for one site and layer. It is not normalised.

    `spec` is an array, a .npy or .safetensors file, "probe:NAME", "mean_difference:COLUMN" or
    "feature:SAE:N". A probe's or a column's name can be followed by "=CLASS", and then by
    "@EXPERIMENT" to take it from another experiment of the same model.
    """
    kind, colon, name = spec.partition(":") if isinstance(spec, str) else ("", "", "")
    values: Any
    if colon and kind.replace("-", "_") in ("probe", "mean_difference"):
        from fcdb.analysis.probes.named_directions import mean_difference, stored_probe

        if kind == "probe":
            values = stored_probe(folder, name, layer, site).weights
        else:
            values = mean_difference(folder, name, site, layer)
    elif names_feature(spec):
        values = feature_direction(folder, spec, site, layer)
    else:
        values = _read(Path(spec)) if isinstance(spec, str | PathLike) else spec
    return _checked(values, folder, site)


def probe_intercept(folder: ExperimentFolder, spec: Direction, site: str, layer: int) -> float:
    """Return what a probe's score adds to the dot product. Any other direction adds nothing."""
    if not (isinstance(spec, str) and spec.startswith("probe:")):
        return 0.0
    from fcdb.analysis.probes.named_directions import stored_probe

    return stored_probe(folder, spec.removeprefix("probe:"), layer, site).intercept


def _read(file: Path) -> Any:
    from safetensors import SafetensorError
    from safetensors.numpy import load_file

    if file.suffix not in (".npy", ".safetensors"):
        raise UsageError(f"{str(file)!r} is not a direction. {_FORMS}")
    try:
        if file.suffix == ".npy":
            # Mapped, so that a huge file is refused for its shape without being read.
            return np.load(file, mmap_mode="r", allow_pickle=False)
        tensors = load_file(file)
    except (OSError, ValueError, TypeError, EOFError, SafetensorError) as error:
        raise UsageError(
            f"The direction in {file} cannot be read ({error}). Save one vector of float32."
        ) from error
    if len(tensors) != 1:
        raise UsageError(f"{file} holds {len(tensors)} tensors. Save the direction alone.")
    return next(iter(tensors.values()))


def _checked(values: Any, folder: ExperimentFolder, site: str) -> NDArray[np.float32]:
    if hasattr(values, "detach"):  # A torch tensor, on any device and in any precision.
        values = values.detach().cpu().float()
    try:
        vector = np.asarray(values).squeeze()
    except (ValueError, TypeError) as error:
        raise UsageError(f"The direction is not an array of numbers. {_FORMS}") from error
    if vector.dtype.kind not in "fiub":
        raise UsageError(f"The direction is not an array of real numbers. {_FORMS}")
    manifest = folder.manifest
    widths = {capture.site: capture.width for capture in manifest.captures}
    # A site that is not as wide as the residual stream has no known width unless it is stored.
    width = widths.get(site, manifest.shape.n_units if SITES[site].unit_dim == "unit" else None)
    if SITES[site].has_heads and vector.ndim == 2 and len(vector) == manifest.shape.n_heads:
        vector = vector.ravel()
    if vector.ndim != 1 or width not in (None, len(vector)):
        raise UsageError(
            f"A direction in {site} is one vector{f' of {width} numbers' if width else ''}, but "
            f"this has the shape {vector.shape}. Check its model and site, or pick one layer."
        )
    with np.errstate(over="ignore"):
        vector = np.array(vector, np.float32)
    if not np.isfinite(vector).all():
        raise UsageError("The direction holds NaN or infinity. Give finite numbers.")
    if not vector.any():
        raise UsageError(
            "The direction is zero, so it points nowhere. Choose another direction or layer."
        )
    return vector
