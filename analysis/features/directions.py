"""The direction along which an SAE's feature writes."""

import re
from typing import Any, TypeGuard

import numpy as np

from fcdb.errors import NotFoundError, UsageError
from fcdb.store.folder import ExperimentFolder
from fcdb.store.layout import Floats
from fcdb.store.results import parts_of, read_part, require_current

_SPEC = re.compile(r"feature:(.+):([0-9]{1,18})")


def names_feature(spec: object) -> TypeGuard[str]:
    return isinstance(spec, str) and spec.startswith("feature:")


def find_feature(folder: ExperimentFolder, spec: str) -> tuple[dict[str, Any], int]:
    """Return the SAE's row of `saes` and the number in "feature:SAE:N", if they are stored."""
    if not (match := _SPEC.fullmatch(spec)):
        raise UsageError(f"{spec!r:.300} names no feature. Write it as feature:SAE:N.")
    sae, feature = match[1], int(match[2])
    if sae not in (names := parts_of(folder, "saes")):
        known = f"It has {', '.join(map(repr, sorted(names)))}" if names else "It has none"
        raise NotFoundError(
            f"Experiment {folder.name!r} has no SAE named {sae!r}. {known}. `fcdb encode` adds one."
        )
    row: dict[str, Any] = read_part(folder, "saes", sae).to_pylist()[0]
    if not 0 <= feature < row["n_features"]:
        raise NotFoundError(
            f"SAE {sae!r} has no feature {feature}. Choose from 0 to {row['n_features'] - 1}."
        )
    return row, feature


def feature_direction(folder: ExperimentFolder, spec: str, site: str, layer: int) -> Floats:
    """Return a feature's row of the decoder, which `encode` stored, so the SAE's files can move.

    `site` and `layer` must be where the SAE writes.
    """
    row, feature = find_feature(folder, spec)
    sae = row["sae"]
    if (site, layer) != (row["site"], row["output_layer"]):
        own = f"{row['site']} at layer {row['output_layer']}"
        if row["output_layer"] is None:
            own = "a site that its files do not name"
        raise UsageError(
            f"SAE {sae!r} writes to {own}, not to {site} at layer {layer}. To use its feature "
            "elsewhere, read `direction` from the table sae_features and pass that array."
        )
    if sae not in parts_of(folder, "sae_features"):
        require_current(folder, "sae_features", sae, f"SAE {sae!r}")
    wanted = [("feature", "=", feature)]
    rows = read_part(folder, "sae_features", sae, columns=["direction"], filters=wanted)
    return np.array(rows["direction"][0].as_py(), np.float32)
