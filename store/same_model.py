"""Checking whether two experiments come from the same model, without loading the model."""

from itertools import pairwise
from os.path import commonprefix
from typing import Any

import numpy as np

from fcdb.errors import SettingsMismatchError
from fcdb.store.folder import ExperimentFolder
from fcdb.store.layout import Floats, token_places
from fcdb.store.manifest import Manifest, Settings
from fcdb.store.model_record import ModelRecord
from fcdb.store.origin import UNKNOWN_MODEL
from fcdb.store.parquet import PATH_LISTS

# In a well-behaved model, rounding alone stays within these relative errors.
TOLERANCES = {"float32": 1e-3, "float16": 2e-2, "bfloat16": 8e-2}
# Another device or batch rounds differently, on top of the rounding that ingest allowed.
REPRODUCTION_SLACK = 3
# Runs that begin alike are sought in this many partitions, and this many of them are compared.
MAX_PARTITIONS = 16
MAX_SHARED_RUNS = 16


def state_errors(got: Floats, expected: Floats) -> Floats:
    """Return the norm of each state's error, divided by the norm of the expected state."""
    lengths = np.linalg.norm(expected, axis=-1).clip(1e-30)
    return np.asarray(np.linalg.norm(got - expected, axis=-1) / lengths)


def nearest_within(margins: Floats | float, stored: Floats, got: Floats) -> Floats:
    """Return the values nearest to `got` that differ from `stored` by no more than `margins`.

    Comparing `got` with these leaves only the difference that quantisation cannot explain.
    """
    return np.asarray(np.clip(got, stored - margins, stored + margins))


def stored_tolerance(settings: Settings) -> float:
    """Return the relative error that computing and storing may have given a stored state.

    The error of int8 is not included, since `Activations.margins` bounds it for each value.
    """
    return TOLERANCES[settings.dtype] + (2**-11 if settings.store_dtype == "float16" else 0)


def require_same_model(first: ExperimentFolder, second: ExperimentFolder, remedy: str = "") -> None:
    """Raise SettingsMismatchError unless two experiments were captured from the same model.

    `remedy` is a further sentence for the message.
    """
    if not (difference := model_difference(first, second)):
        return
    come, fix = "come", "Ingest both sets with one model, with the same hooks and adapters."
    if first.manifest.origin or second.manifest.origin:
        come, fix = "may come", "If it is one model, import with its name as `--model`."
    raise SettingsMismatchError(
        f"{first.name!r} and {second.name!r} {come} from different models: {difference}. "
        f"{fix} {remedy}".rstrip()
    )


def _declared_difference(one: Manifest, other: Manifest) -> str | None:
    """Compare what is recorded of two models, since imported activations cannot be checked."""
    if one.id == other.id:
        return None
    if one.model != other.model or one.model == UNKNOWN_MODEL:
        return f"their models are named {one.model} and {other.model}"
    if len({one.settings.revision, other.settings.revision} - {""}) > 1:
        return "their weights or revisions differ"
    widths = {capture.site: capture.width for capture in one.captures}
    if any(widths.get(each.site, each.width) != each.width for each in other.captures):
        return "their sizes differ"
    return None


def model_difference(first: ExperimentFolder, second: ExperimentFolder) -> str | None:
    """Return a phrase that says how two experiments' models differ, or None if they do not."""
    if first.manifest.origin or second.manifest.origin:
        return _declared_difference(first.manifest, second.manifest)
    one, other = first.manifest.settings, second.manifest.settings
    same_weights = one.revision == other.revision
    # Revisions of different kinds cannot be compared, but lenses can.
    if not same_weights and (
        one.revision_kind == other.revision_kind or first.manifest.lens != second.manifest.lens
    ):
        return "their weights or revisions differ"
    if first.manifest.shape != second.manifest.shape:
        return "their sizes differ"
    records = [record for record in map(ModelRecord.read, (first, second)) if record]
    if one.edits != other.edits or (len(records) == 2 and records[0].edits != records[1].edits):
        return "they ran under different edits"
    is_hooked = any(record.hooks for record in records)
    if same_weights and one.revision_kind != "weights" and not is_hooked:
        return None  # fcdb loaded both from the same files.
    if len(records) == 2:
        if same_weights and records[0].adapters != records[1].adapters:
            return "they had different adapters active"
        difference = records[0].fingerprint.difference(records[1].fingerprint)
        if difference or not is_hooked:
            return difference
    floor = REPRODUCTION_SLACK * max(stored_tolerance(one), stored_tolerance(other))
    allowed = np.full(first.manifest.shape.n_layers + 1, floor)
    for record in records:
        allowed = np.maximum(allowed, record.fingerprint.rounding[:-1])
    captures = [folder.manifest.find("resid", "token") for folder in (first, second)]
    layers = sorted(set.intersection(*({*c.layers} if c else set() for c in captures)))
    for *runs, n_tokens in _shared_beginnings(first, second) if layers else ():
        if first.manifest.is_encoder and any(run.n_tokens > n_tokens for run in runs):
            continue
        states, margins = [], []
        for folder, capture, run in zip((first, second), captures, runs, strict=True):
            assert capture is not None
            activations, places = folder.activations(), token_places(run)[:n_tokens]
            states.append(activations.take(capture, places, layers))
            margins.append(activations.margins(capture, places, layers))
        got, stored = states
        errors = state_errors(got, nearest_within(margins[0] + margins[1], stored, got)).max(1)
        if (errors > allowed[layers]).any():
            return f"their states for the same tokens differ by {errors.max():.2%}"
    return None


def _shared_beginnings(
    first: ExperimentFolder, second: ExperimentFolder
) -> list[tuple[Any, Any, int]]:
    """Find pairs of runs, one from each experiment, that begin with the same tokens.

    Return (row of `first`'s runs, row of `second`'s runs, number of shared tokens) for up to
    `MAX_SHARED_RUNS` pairs, longest first. Only the first `MAX_PARTITIONS` partitions are searched.
    """
    runs = []
    for side, folder in enumerate((first, second)):
        columns = [*PATH_LISTS, "n_tokens", "token_ids"]
        table = folder.runs(folder.committed()[:MAX_PARTITIONS], columns)
        runs += [(run.token_ids.tolist(), side, run) for run in table.to_pandas().itertuples()]
    # Once they are sorted, the runs that share the most are neighbours.
    runs.sort(key=lambda entry: entry[:2])
    pairs = []
    for (ids, side, run), (next_ids, next_side, next_run) in pairwise(runs):
        if side != next_side and (n_tokens := len(commonprefix([ids, next_ids]))):  # noqa: RUF071
            pairs.append((next_run, run, n_tokens) if side else (run, next_run, n_tokens))
    return sorted(pairs, key=lambda pair: -pair[2])[:MAX_SHARED_RUNS]
