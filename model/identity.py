"""Checking that a model computes what an experiment's model did."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from os import PathLike
from typing import Any

import numpy as np

from fcdb.errors import DamagedError, ModelError, SettingsMismatchError
from fcdb.model.anatomy import Anatomy, dissect, fixed_tokens
from fcdb.model.edit_hooks import under_edits
from fcdb.model.edits import Edit
from fcdb.model.fingerprint import MAX_TRIED_TOKENS, fingerprinted, whole_pass
from fcdb.model.inputs import ModelInput, Read
from fcdb.model.loaded_model import LoadedModel
from fcdb.model.modifications import active_adapters, find_hooks, watching_edits
from fcdb.model.precision import excess_error
from fcdb.model.runner import PlainRunner
from fcdb.model.source import ModelSource, SavedModel
from fcdb.store.folder import ExperimentFolder
from fcdb.store.layout import FIRST, LAST, MEAN, Floats, mean_positions, token_places
from fcdb.store.lens import load_lens
from fcdb.store.model_record import ModelRecord, model_location
from fcdb.store.plan import offset_columns
from fcdb.store.same_model import (
    REPRODUCTION_SLACK,
    TOLERANCES,
    nearest_within,
    state_errors,
    stored_tolerance,
)

# How many stored runs are computed again. A hook may act on only a few.
N_REPLAYED, N_REPLAYED_IF_HOOKED = 1, 256
MAX_REPLAYED_PARTITIONS = 16


def recorded_source(
    folder: ExperimentFolder, model: Any, tokenizer: Any, trust_remote_code: bool
) -> ModelSource:
    """Return the `ModelSource` of `model`, or for None of the experiment's own model.

    Raises SettingsMismatchError if its revision differs from the recorded one. Revisions of
    different kinds, such as a hub commit and a hash of the weights, are not compared.
    """
    manifest = folder.manifest
    recorded, kind = manifest.settings.revision, manifest.settings.revision_kind
    source: ModelSource
    if model is None or isinstance(model, str | PathLike):
        commit = manifest.settings.hub_commit if model is None else None
        try:
            source = SavedModel(str(model or model_location(folder)), commit, trust_remote_code)
        except ModelError as error:
            raise ModelError(f"{error}\nIf the model has moved, give it with `--model`.") from error
    else:
        source = LoadedModel(model, tokenizer)
    source.recognise(recorded)
    # Revisions of different kinds cannot be compared. What the model computes decides then.
    if source.revision_kind == kind and source.revision != recorded:
        raise SettingsMismatchError(
            f"The experiment was captured from revision {recorded}, but {source.name} is now "
            f"{source.revision}. Give the first with `--model`, or ingest this under a new "
            "`--name`."
        )
    return source


def require_same_source(folder: ExperimentFolder, source: ModelSource, device: str | None) -> None:
    """Raise unless `source` is the experiment's model.

    Files that have the recorded revision are accepted without being loaded, unless hooks are
    involved.

    Any other model is loaded on `device` and run, as in `open_same_model`.
    """
    record = ModelRecord.read(folder)
    is_hooked = source.hooks or (record and record.hooks)
    if is_hooked or isinstance(source, LoadedModel) or not _has_same_weights(folder, source):
        with open_same_model(folder, source, device):
            pass


@contextmanager
def open_model(
    folder: ExperimentFolder,
    source: ModelSource,
    dtype: str,
    device: str | None,
    edits_for: Callable[[Anatomy], Sequence[Edit]],
) -> Iterator[Anatomy]:
    """Load and yield a model. If the experiment exists, check that this is its model.

    It runs under the experiment's edits. For a new experiment, `edits_for` gives them.
    """
    if folder.exists():
        with open_same_model(folder, source, device) as anatomy:
            yield anatomy
    else:
        with source.opened(dtype, device) as model:
            unedited = dissect(model)
            with under_edits(unedited, edits_for(unedited)) as anatomy:
                yield fingerprinted(anatomy)


def _has_same_weights(folder: ExperimentFolder, source: ModelSource) -> bool:
    settings = folder.manifest.settings
    return source.revision_kind == settings.revision_kind and source.revision == settings.revision


@contextmanager
def open_same_model(
    folder: ExperimentFolder, source: ModelSource, device: str | None
) -> Iterator[Anatomy]:
    """Load and yield a model, after checking that it computes what the experiment's model did.

    While it is open, a hook that the experiment did not record raises an error if it edits a pass.
    """
    settings, record = folder.manifest.settings, ModelRecord.read(folder)
    same_weights = _has_same_weights(folder, source)
    if isinstance(source, LoadedModel) and same_weights and record is None:
        # Such an experiment was computed with the model's buffers as they were.
        opening: AbstractContextManager[Any]
        opening = source.opened(settings.dtype, device, rounded_constants=True)
    else:
        opening = source.opened(settings.dtype, device)

    def on_edit(hook: str) -> None:
        if record and hook not in record.hooks:
            raise _another_model(folder, f"only this one is changed by a {hook}")

    if settings.edits and not (record and record.edits):
        raise DamagedError(
            f"{folder.path / 'model.json'} is missing, and with it the vectors of the experiment's "
            "edits. Restore it from a copy, or ingest again under another `--name`."
        )
    edits = [Edit(**fields) for fields in record.edits] if record else []
    with opening as model, watching_edits(model, on_edit), ExitStack() as editing:
        anatomy = dissect(model)
        if anatomy.shape != folder.manifest.shape:
            raise _another_model(folder, "it has other sizes")
        if record and same_weights and (active := active_adapters(model)) != record.adapters:
            raise _another_model(folder, f"the active adapters are {active}, not {record.adapters}")
        anatomy = editing.enter_context(under_edits(anatomy, edits))
        _require_stored_states(folder, anatomy, record)
        anatomy = fingerprinted(anatomy)
        assert anatomy.fingerprint is not None
        if record is None:
            _require_stored_lens(folder, anatomy)
        elif difference := record.fingerprint.difference(anatomy.fingerprint):
            raise _another_model(folder, difference)
        yield anatomy


def _another_model(folder: ExperimentFolder, difference: str) -> SettingsMismatchError:
    return SettingsMismatchError(
        f"This is not the model that experiment {folder.name!r} was captured from: {difference}. "
        f"Use {folder.manifest.model} with the hooks and adapters that it had then, or ingest "
        "this one under another `--name`."
    )


def _require_stored_states(
    folder: ExperimentFolder, anatomy: Anatomy, record: ModelRecord | None
) -> None:
    """Recompute some stored runs, and raise if the results differ from the stored values."""
    is_hooked = find_hooks(anatomy.model) or (record and record.hooks)
    tolerance = stored_tolerance(folder.manifest.settings)
    # Rounding can route a token to another expert, which slightly changes the later tokens.
    is_routed = any(name.endswith(".experts") for name, _ in anatomy.model.named_modules())
    for run in _runs_to_replay(folder, N_REPLAYED_IF_HOOKED if is_hooked else N_REPLAYED):
        read, stored, margins = _stored_values(folder, run)
        if not stored.size:
            continue
        if not anatomy.sites[read.site].keys() >= set(read.layers):
            raise _another_model(folder, f"it has no {read.site}")
        compute = partial(PlainRunner(anatomy).read_one, ModelInput(run.token_ids), read)
        states = compute()
        stored = nearest_within(margins, stored, states)
        if is_routed and np.median(state_errors(states, stored)[-1]) <= (
            REPRODUCTION_SLACK * tolerance
        ):
            continue
        if error := excess_error(anatomy.model, compute, states, stored, tolerance):
            raise _another_model(
                folder, f"query {run.query_id!r} differs from the stored states by {error:.2%}"
            )


def _stored_values(folder: ExperimentFolder, run: Any) -> tuple[Read, Floats, Floats | float]:
    """Return a `Read` that would recompute some of a run's values, those values and their margins.

    `run` is its row of `runs`. The values are from the experiment's first array, at the run's first
    tokens or at its first readout.
    """
    manifest = folder.manifest
    capture = manifest.captures[0]
    if capture.axis == "token":
        positions = np.arange(min(run.n_tokens, MAX_TRIED_TOKENS))
        places, rows = token_places(run)[positions], None
    else:
        readout = manifest.row_readouts[0]
        if readout == MEAN:
            positions = mean_positions(run.segments, skip_first=manifest.skips_first())
        else:
            ends = {FIRST: 0, LAST: run.n_tokens - 1}
            positions = np.array([getattr(run, f"{readout}_position", ends.get(readout))])
        places, rows = np.array([getattr(run, f"{readout}_row")]), 0 * positions
    read = Read(capture.site, capture.layers, 0 * positions, positions, rows)
    activations, places = folder.activations(), places[places >= 0]
    return read, activations.take(capture, places), activations.margins(capture, places)


def _runs_to_replay(folder: ExperimentFolder, n_runs: int) -> list[Any]:
    """Return up to `n_runs` evenly spaced stored runs, including the newest, plus a long one.

    They come from a sample of the partitions. The long one is the longest in that sample.
    """
    if not (committed := folder.committed()):
        return []
    columns = [*offset_columns(folder.manifest), "token_ids", "segments"]
    runs = folder.runs(_spread(committed, MAX_REPLAYED_PARTITIONS), columns)
    longest = int(np.argmax(runs["n_tokens"]))
    chosen = sorted({longest, *_spread(list(range(len(runs))), n_runs)})
    return list(runs.take(chosen).to_pandas().itertuples())


def _spread(numbers: list[int], n: int) -> list[int]:
    """Return up to `n` evenly spaced entries of `numbers`, always including the last."""
    return sorted({numbers[round(place)] for place in np.linspace(len(numbers) - 1, 0, n)})


def _require_stored_lens(folder: ExperimentFolder, anatomy: Anatomy) -> None:
    """Run the model, and raise if the stored lens does not reproduce its logits.

    This is the check for experiments that have no fingerprint. It is skipped if no lens is stored.
    """
    if anatomy.is_encoder or not folder.lens_folder.exists():
        return
    states, logits = whole_pass(anatomy, fixed_tokens(anatomy.model))
    error = np.abs(load_lens(folder.lens_folder).logits(states[-1]) - logits).max()
    if (error := error / np.abs(logits).max()) > TOLERANCES[folder.manifest.settings.dtype]:
        raise _another_model(folder, f"its logits differ from the stored lens's by {error:.2%}")
