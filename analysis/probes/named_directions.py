"""The directions that have a name: a stored probe's, or the difference between classes' means.

A name is written NAME, NAME=CLASS, NAME@EXPERIMENT or NAME=CLASS@EXPERIMENT.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fcdb.analysis.probes.label_rows import labelled_rows
from fcdb.analysis.probes.samples import Samples
from fcdb.analysis.probes.targets import Target, infer_task, listing, match_class
from fcdb.analysis.statistics import SEED, Array
from fcdb.errors import NotApplicableError, NotFoundError, UsageError
from fcdb.store.folder import ExperimentFolder, is_valid_name
from fcdb.store.lazy import entries_per_chunk
from fcdb.store.manifest import describe_layers
from fcdb.store.results import parts_of, read_part, require_current
from fcdb.store.same_model import require_same_model
from fcdb.store.sites import n_layers_of
from fcdb.store.token_scan import stored_layer
from fcdb.store.view import View

MAX_AVERAGED_ROWS = 100_000


class StoredProbe(NamedTuple):
    """`state @ weights + intercept` is above zero for its class, or estimates its quantity."""

    site: str
    layer: int
    readout: str
    weights: Array
    intercept: float
    over: str | None = None
    """The condition on the tokens that it pools."""


def directions_key(name: str, site: str) -> str:
    """Return the key of a probe's part of `directions`."""
    return f"{site}:{name}"


def stored_probe(
    folder: ExperimentFolder, spec: str, layer: int | None = None, site: str | None = None
) -> StoredProbe:
    """Return one layer of a stored probe: by default its last, and at resid if it has several."""
    folder, name = _owner(folder, spec)
    records = [record.parameters for record in parts_of(folder, "directions").values()]
    known, wanted_class = sorted({record["probe"] for record in records}), ""
    if name not in known:
        name, _, wanted_class = name.partition("=")
    if not (by_site := {r["site"]: r for r in records if r["probe"] == name}):
        choices = f"Choose from {listing(known)}, or fit" if known else "Fit"
        raise NotFoundError(
            f"Experiment {folder.name!r} has no probe {name!r}. {choices} one with `fcdb probe`."
        )
    site = site or ("resid" if "resid" in by_site else min(by_site))
    if site not in by_site:
        raise NotFoundError(
            f"Probe {name!r} reads {' and '.join(sorted(by_site))}, not {site}. "
            f"Fit it with --site {site}."
        )
    record = by_site[site]
    layer = record["layers"][-1] if layer is None else layer
    if layer < 0:
        layer += n_layers_of(site, folder.manifest.shape.n_layers)
    if layer not in record["layers"]:
        raise NotFoundError(
            f"Probe {name!r} has the layers {describe_layers(record['layers'])}, not {layer}. "
            "Choose one of those, or fit it again with more --layers."
        )
    key, number = directions_key(name, site), _class_number(name, wanted_class, record["classes"])
    require_current(folder, "directions", key, f"Probe {name!r}")
    row = read_part(folder, "directions", key, filters=[("layer", "=", layer)]).to_pylist()[number]
    weights = np.array(row["weights"], np.float32)
    return StoredProbe(
        site, layer, record["readout"], weights, row["intercept"], record.get("over")
    )


def mean_difference(folder: ExperimentFolder, spec: str, site: str, layer: int) -> Array:
    """Return the mean state of a column's class less that of the rest, at the usual readout."""
    folder, name = _owner(folder, spec)
    column, _, wanted_class = name.partition("=")
    rows = labelled_rows(View.of(folder, site), column, max_rows=MAX_AVERAGED_ROWS, seed=SEED)
    labels, capture = rows.frame["label"], rows.capture
    layer = stored_layer(folder.manifest, capture, layer)
    target = Target.of(labels, "classification" if wanted_class else infer_task(labels))
    if len(target.classes) < 2:
        fault = "has one value" if target.classes else "is a quantity"
        raise NotApplicableError(
            f"A mean difference needs classes, but {column!r} {fault}. Choose another column, or "
            "use the direction of a ridge probe."
        )
    is_member = target.encode(labels) == _class_number(column, wanted_class, target.classes)
    shares = is_member / is_member.sum() - ~is_member / (~is_member).sum()
    difference, step = np.zeros(capture.width), entries_per_chunk(capture.width)
    for some in (slice(start, start + step) for start in range(0, len(shares), step)):
        states = Samples.of(rows, rows.frame[some]).states(layer)
        difference += shares[some] @ states
    # Where all states are the same, as at layer 0 under a full stop, what is left is rounding.
    return np.asarray(difference * (abs(difference) > 1e-12 * abs(states[0])))


def _owner(folder: ExperimentFolder, spec: str) -> tuple[ExperimentFolder, str]:
    """Return the experiment that a name points to, and the rest of the name."""
    name, at, experiment = spec.rpartition("@")
    if at and is_valid_name(experiment):
        other = folder.sibling(experiment)
        if other.exists():
            require_same_model(folder, other)
            return other, name
    return folder, spec


def _class_number(name: str, wanted: str, classes: Sequence[str]) -> int:
    if not classes and wanted:
        raise UsageError(f"Probe {name!r} estimates a quantity, so it has no class {wanted!r}.")
    if not wanted and len(classes) <= 2:
        return max(len(classes) - 1, 0)
    if (match := match_class(wanted, classes)) is None:
        raise UsageError(
            f"{name!r} has the classes {listing(classes)}. Name one, as in {name}={classes[0]}."
        )
    return classes.index(match)
