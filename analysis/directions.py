"""Resolving a direction, as a user gives it, to a vector in the space of the stored states.

A direction is an array, a file, a stored or saved probe, the difference between two classes'
means, or an SAE's feature. Probes and columns are named as NAME, NAME=CLASS, NAME@EXPERIMENT or
NAME=CLASS@EXPERIMENT.
"""

import re
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple, TypeGuard

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fcdb.analysis.probes.label_rows import labelled_rows
from fcdb.analysis.probes.samples import Samples
from fcdb.analysis.probes.targets import Target, infer_task, listing, match_class
from fcdb.errors import NotApplicableError, NotFoundError, SettingsMismatchError, UsageError
from fcdb.store.folder import ExperimentFolder, is_valid_name
from fcdb.store.gather import entries_per_chunk
from fcdb.store.layout import Floats
from fcdb.store.lens import Values
from fcdb.store.manifest import describe_layers
from fcdb.store.probe_file import ProbedModel, ProbeRecord, Record, is_probe_file, read_probe
from fcdb.store.projections import OUTPUT_SITES, load_projection
from fcdb.store.results import parts_of, read_part
from fcdb.store.same_model import require_same_model
from fcdb.store.sites import n_layers_of, site_of
from fcdb.store.staleness import require_current
from fcdb.store.token_scan import stored_layer
from fcdb.store.view import View

Direction = ArrayLike | str | PathLike[str]
_FORMS = (
    "Give an array, a .npy or .safetensors file, probe:NAME, mean_difference:COLUMN or "
    "feature:SAE:N."
)
MAX_AVERAGED_ROWS = 100_000
MAX_DIRECTION_VALUES = 2**24
_FEATURE_SPEC = re.compile(r"feature:(.+):([0-9]{1,18})")


def find_direction(
    folder: ExperimentFolder, spec: Direction, site: str, layer: int
) -> NDArray[np.float32]:
    """Return the vector that `spec` names, for one site and layer. It is not normalised.

    `spec` is an array, a .npy or .safetensors file, "probe:NAME", "mean_difference:COLUMN" or
    "feature:SAE:N". A probe's or a column's name can be followed by "=CLASS", and then by
    "@EXPERIMENT" to take it from another experiment of the same model.
    """
    kind, _, name = spec.partition(":") if isinstance(spec, str) else ("", "", "")
    values: Any = spec
    if probe := None if is_stored_direction(spec) else saved_probe(spec):
        values = _saved_weights(folder, probe, site, layer)
    elif names_feature(spec):
        values = feature_direction(folder, spec, site, layer)
    elif is_stored_direction(spec) and kind == "probe":
        values = stored_probe(folder, name, layer, site).weights
    elif is_stored_direction(spec):
        values = mean_difference(folder, name, site, layer)
    return _as_direction(given_array(values), folder, site)


def is_stored_direction(spec: object) -> bool:
    """Return whether `spec` is probe:NAME, mean_difference:COLUMN or feature:SAE:N."""
    return isinstance(spec, str) and bool(re.match("(probe|mean[-_]difference|feature):", spec))


def is_named_direction(spec: object) -> bool:
    """Return whether a direction belongs to a site and layer, and needs `find_direction`."""
    return is_stored_direction(spec) or saved_probe(spec) is not None


def given_array(spec: Any) -> NDArray[np.float32]:
    """Return a number, an array, a tensor or the array in a file as finite float32 values."""
    values = _read_array(Path(spec)) if isinstance(spec, str | PathLike) else spec
    if hasattr(values, "detach"):  # A torch tensor, on any device and in any precision.
        values = values.detach().cpu().float()
    try:
        array = np.asarray(values).squeeze()
    except (ValueError, TypeError) as error:
        raise UsageError(f"The direction is not an array of numbers. {_FORMS}") from error
    if array.dtype.kind not in "fiub":
        raise UsageError(f"The direction is not an array of real numbers. {_FORMS}")
    if array.size > MAX_DIRECTION_VALUES:
        raise UsageError(f"The direction has the shape {array.shape}. Give one vector.")
    with np.errstate(over="ignore"):
        array = np.array(array, np.float32)
    if not np.isfinite(array).all():
        raise UsageError("The direction holds NaN or infinity. Give finite numbers.")
    return array


def probe_intercept(folder: ExperimentFolder, spec: Direction, site: str, layer: int) -> float:
    """Return the intercept if `spec` is a stored or saved probe, and 0 for any other direction."""
    if not (isinstance(spec, str) and spec.startswith("probe:")):
        return float(probe.intercept) if (probe := saved_probe(spec)) else 0.0
    return stored_probe(folder, spec.removeprefix("probe:"), layer, site).intercept


def saved_probe(spec: object) -> ProbeRecord | None:
    """Return the probe if `spec` is a loaded one or its file, and otherwise None."""
    if isinstance(spec, str | PathLike) and is_probe_file(Path(spec)):
        return read_probe(Path(spec), ProbeRecord)
    return spec if isinstance(spec, ProbeRecord) else None


def _saved_weights(folder: ExperimentFolder, probe: ProbeRecord, site: str, layer: int) -> Floats:
    """Return a saved probe's weights, or raise unless they are for this model, site and layer."""
    remedy = "To use its direction there all the same, pass `probe.weights`."
    if (site, layer) != (probe.site, probe.layer):
        raise UsageError(
            f"Probe {probe.name!r} reads {probe.site} at layer {probe.layer}, not {site} at layer "
            f"{layer}. {remedy}"
        )
    if difference := probe.model.difference(ProbedModel.of(folder)):
        raise SettingsMismatchError(
            f"Probe {probe.name!r} was fitted on {probe.model.name}, and {folder.name!r} comes "
            f"from another model: {difference}. {remedy}"
        )
    if probe.weights.ndim > 1:
        raise UsageError(
            f"Probe {probe.name!r} has a direction for each of {listing(probe.classes)}. Load "
            f"one class, as in exp.load_probe({f'{probe.name}={probe.classes[0]}'!r})."
        )
    return probe.weights


def _read_array(file: Path) -> Any:
    """Read the single array in a .npy or .safetensors file."""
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


def _as_direction(vector: Floats, folder: ExperimentFolder, site: str) -> Floats:
    """Return an array as a vector, or raise `UsageError` if it is zero or not as wide as `site`."""
    manifest = folder.manifest
    stored = next((capture for capture in manifest.captures if capture.site == site), None)
    # A site that is not as wide as the residual stream has no known width unless it is stored.
    usual_width = manifest.shape.n_units if site_of(site).unit_dim == "unit" else None
    width = stored.width if stored else usual_width
    n_heads = (stored and stored.n_heads) or manifest.shape.n_heads
    if site_of(site).has_heads and vector.ndim == 2 and len(vector) == n_heads:
        vector = vector.ravel()
    if vector.ndim != 1 or width not in (None, len(vector)):
        raise UsageError(
            f"A direction in {site} is one vector{f' of {width} numbers' if width else ''}, but "
            f"this has the shape {vector.shape}. Check its model and site, or pick one layer."
        )
    if not vector.any():
        raise UsageError(
            "The direction is zero, so it points nowhere. Choose another direction or layer."
        )
    return vector


class StoredProbe(NamedTuple):
    """One layer of a stored probe, whose score is `state @ weights + intercept`."""

    site: str
    layer: int
    readout: str
    weights: NDArray[Any]
    intercept: float
    folder: ExperimentFolder
    """The experiment on which the probe was fitted."""
    over: str | None
    """The SQL condition that selects the tokens over which the probe's states are pooled."""


def directions_key(name: str, site: str) -> str:
    """Return the key under which a probe's weights are stored in the table `directions`."""
    return f"{site}:{name}"


def stored_probe(
    folder: ExperimentFolder, spec: str, layer: int | None = None, site: str | None = None
) -> StoredProbe:
    """Read one layer of the probe that `spec` names, which must not be stale.

    `spec` is NAME, optionally followed by "=CLASS" and then "@EXPERIMENT". The default layer is the
    probe's last. If the probe was fitted at several sites, the default site is resid.
    """
    folder, record, wanted_class = _find_probe(folder, spec, site)
    rows = _rows_at(folder, record, record["layers"][-1] if layer is None else layer)
    row = rows[_class_number(record["probe"], wanted_class, record["classes"])]
    place = record["site"], row["layer"], record["readout"]
    weights = np.array(row["weights"], np.float32)
    return StoredProbe(*place, weights, row["intercept"], folder, record.get("over"))


def detached_probe(
    folder: ExperimentFolder, spec: str, layer: int | None, site: str | None, kind: type[Record]
) -> Record:
    """Read one layer of a probe as a `kind`, with all that it needs apart from the database.

    The arguments are those of `stored_probe`, but a probe with several layers has no default one,
    and a probe with more than two classes needs no "=CLASS".
    """
    folder, record, wanted_class = _find_probe(folder, spec, site)
    name, classes, layers = record["probe"], record["classes"], record["layers"]
    if layer is None and len(layers) > 1:
        raise UsageError(
            f"Probe {name!r} has the layers {describe_layers(layers)}. Choose one with `--layer`."
        )
    rows = _rows_at(folder, record, layers[0] if layer is None else layer)
    is_one = wanted_class or len(classes) <= 2
    number = _class_number(name, wanted_class, classes) if is_one else None
    columns = ["weights", "intercept"]
    # One class of more than two has no probability without the others' scores.
    if number is None or len(classes) == 2:
        columns += ["calibration_scale", "calibration_offset"]
    arrays = {}
    for column in columns:
        if rows[0].get(column) is not None:
            values = np.array([row[column] for row in rows], "f4" if column == "weights" else "f8")
            arrays[column] = np.array(values.T if number is None else values[number], order="C")
    if (query := rows[0].get("attention_query")) is not None:
        arrays["attention_query"] = np.array(query, np.float32)
    return kind(
        *(name, record["site"], rows[0]["layer"], record["readout"], record.get("over"), classes),
        scored_class=classes[number] if classes and number is not None else None,
        model=ProbedModel.of(folder),
        arrays=arrays,
    )


def _find_probe(
    folder: ExperimentFolder, spec: str, site: str | None
) -> tuple[ExperimentFolder, dict[str, Any], str]:
    """Return the experiment and the parameters of the probe that `spec` names, and any class."""
    folder, name = _split_experiment(folder, spec)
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
            f"Fit it with `--site {site}`."
        )
    return folder, by_site[site], wanted_class


def _rows_at(folder: ExperimentFolder, record: dict[str, Any], layer: int) -> list[dict[str, Any]]:
    """Return a current probe's rows of `directions` at one layer, in the order of its classes."""
    name, site = record["probe"], record["site"]
    if layer < 0:
        layer += n_layers_of(site, folder.manifest.shape.n_layers)
    if layer not in record["layers"]:
        raise NotFoundError(
            f"Probe {name!r} has the layers {describe_layers(record['layers'])}, not {layer}. "
            "Choose one of those, or fit it again with more `--layers`."
        )
    key = directions_key(name, site)
    require_current(folder, "directions", key, f"Probe {name!r}")
    rows = read_part(folder, "directions", key, filters=[("layer", "=", layer)]).to_pylist()
    if rows[0]["weights"] is None:
        raise NotApplicableError(
            f"Probe {name!r} has no weights, because its {record['method']} is not linear at layer "
            f"{layer}. Its scores are in the table probe_predictions. For a direction, fit it with "
            "a linear `--method`."
        )
    return list(rows)


def mean_difference(folder: ExperimentFolder, spec: str, site: str, layer: int) -> NDArray[Any]:
    """Return the mean state of a column's class minus that of all other classes.

    `spec` is COLUMN, optionally followed by "=CLASS" and then "@EXPERIMENT". Of two classes, the
    default is the second. At most `MAX_AVERAGED_ROWS` sampled runs or tokens are averaged.
    """
    folder, name = _split_experiment(folder, spec)
    column, _, wanted_class = name.partition("=")
    rows = labelled_rows(View.of(folder, site), column, max_rows=MAX_AVERAGED_ROWS, seed=0)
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
    difference = np.zeros(capture.width)
    for some, states in Samples.of(rows, rows.frame).blocks(
        layer, entries_per_chunk(capture.width)
    ):
        difference += shares[some] @ states
    # If all states are equal, as a full stop's are at layer 0, the difference is rounding error.
    return np.asarray(difference * (abs(difference) > 1e-12 * abs(states[0])))


def _split_experiment(folder: ExperimentFolder, spec: str) -> tuple[ExperimentFolder, str]:
    """Split any "@EXPERIMENT" off `spec`, and return that experiment (or `folder`) and the rest.

    If no experiment has that name, return `folder` and the whole of `spec`. Raise an error if the
    named experiment is of a different model.
    """
    name, at, experiment = spec.rpartition("@")
    if at and is_valid_name(experiment):
        other = folder.sibling(experiment)
        if other.exists():
            require_same_model(folder, other)
            return other, name
    return folder, spec


def _class_number(name: str, wanted: str, classes: Sequence[str]) -> int:
    """Return the index of the class `wanted` in `classes`, or raise `UsageError` if none matches.

    An empty `wanted` gives 1 if there are two classes, and 0 if there are fewer. `name` is the
    probe's or the column's name, for the message.
    """
    if not classes and wanted:
        raise UsageError(f"Probe {name!r} estimates a quantity, so it has no class {wanted!r}.")
    if not wanted and len(classes) <= 2:
        return max(len(classes) - 1, 0)
    if (match := match_class(wanted, classes)) is None:
        raise UsageError(
            f"{name!r} has the classes {listing(classes)}. Name one, as in {name}={classes[0]}."
        )
    return classes.index(match)


def names_feature(spec: object) -> TypeGuard[str]:
    """Return whether `spec` is a string that begins with "feature:"."""
    return isinstance(spec, str) and spec.startswith("feature:")


def find_feature(folder: ExperimentFolder, spec: str) -> tuple[dict[str, Any], int]:
    """Look up "feature:SAE:N", and return the SAE's row of `saes` with the feature's number."""
    if not (match := _FEATURE_SPEC.fullmatch(spec)):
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


def output_site(sae: dict[str, Any]) -> str:
    """Return the site that an SAE writes to, given its row of `saes`."""
    return str(sae.get("output_site") or sae["site"])


def feature_direction(folder: ExperimentFolder, spec: str, site: str, layer: int) -> Floats:
    """Return the decoder vector of the SAE feature that `spec` names as "feature:SAE:N".

    Raise `UsageError` unless the SAE's output is at `site` and `layer`. The vector is read from the
    table that `encode` stored, so the SAE's own files are not needed.
    """
    row, feature = find_feature(folder, spec)
    sae = row["sae"]
    if (site, layer) != (output_site(row), row["output_layer"]):
        own = f"{output_site(row)} at layer {row['output_layer']}"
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


def residual_direction(folder: ExperimentFolder, vector: Floats, site: str, layer: int) -> Values:
    """Return the direction in which `vector`, added to a site, moves the residual stream."""
    if site in ("resid", "resid_mid", *OUTPUT_SITES.values()):
        return vector
    if site in OUTPUT_SITES and (projection := load_projection(folder, site, layer)):
        return projection.direction_of(vector)
    raise NotApplicableError(
        f"In this model, {site} does not reach the residual stream by a known linear map, so it "
        "promotes no token directly. Choose a direction in resid."
    )
