"""Checking that a model computes what an experiment's model did, and can be stored faithfully."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
import torch

from fcdb.errors import ModelError, SettingsMismatchError
from fcdb.ingest.options import IngestOptions
from fcdb.model.anatomy import Anatomy, dissect
from fcdb.model.loaded_model import LoadedModel
from fcdb.model.modifications import active_adapters, find_hooks, quantisation, watching_edits
from fcdb.model.rounding import (
    MARGIN,
    excess_error,
    plain_states,
    recorded_states,
    rounding_noise,
)
from fcdb.model.source import ModelSource
from fcdb.store.folder import ExperimentFolder
from fcdb.store.layout import HIDDEN, Floats, token_indices
from fcdb.store.lens import load_lens
from fcdb.store.model_record import Fingerprint, ModelRecord
from fcdb.store.same_model import REPRODUCTION_SLACK, TOLERANCES, state_errors
from fcdb.store.tables import RUN_SCALARS

# Stored fingerprints depend on these three.
N_TOKENS, N_DIRECTIONS, DIRECTION_SEED = 12, 8, b"fcdb"
# Two plain float32 passes of a well-behaved model agree this well on any device.
MIN_ROUNDING = 1e-4
# How many stored runs are computed again, besides the longest. A hook may act on only a few.
N_REPLAYED, N_REPLAYED_IF_HOOKED = 1, 256


def fixed_tokens(model: Any) -> list[int]:
    """Ordinary tokens: vocabularies start with special ones and single bytes."""
    n_vocab = model.get_output_embeddings().weight.shape[0]
    return [(300 + 17 * n) % n_vocab for n in range(N_TOKENS)]


def dissect_on_fixed_tokens(model: Any) -> Anatomy:
    return dissect(model, fixed_tokens(model)[:5])


def take_fingerprint(anatomy: Anatomy) -> Fingerprint:
    edits: set[str] = set()
    with watching_edits(anatomy.model, edits.add):
        states, logits = _whole_pass(anatomy, fixed_tokens(anatomy.model))
    with rounding_noise(anatomy.model):
        noisy_states, noisy_logits = _whole_pass(anatomy, fixed_tokens(anatomy.model))
    exact, noisy = _project(states, logits), _project(noisy_states, noisy_logits)
    rounding = (MARGIN * np.median(state_errors(noisy, exact), axis=1)).clip(MIN_ROUNDING)
    return Fingerprint(exact.tolist(), rounding.tolist(), sorted(edits))


def _whole_pass(anatomy: Anatomy, token_ids: Sequence[int]) -> tuple[Floats, Floats]:
    """The states and the logits that the user gets by calling the model."""
    with recorded_states(anatomy) as layers:
        inputs = torch.tensor([list(token_ids)], device=anatomy.device)
        logits = anatomy.model(input_ids=inputs, use_cache=False).logits[0]
    return np.stack(layers), logits.cpu().float().numpy()


def _project(states: Floats, logits: Floats) -> Floats:
    def along_directions(values: Floats) -> Floats:
        # A hash, because NumPy does not promise the same stream in every version.
        draws = hashlib.shake_256(DIRECTION_SEED).digest(values.shape[-1] * N_DIRECTIONS)
        directions = np.frombuffer(draws, np.uint8).reshape(-1, N_DIRECTIONS) / 127.5 - 1
        return np.asarray(values @ directions)

    states, logits = (np.nan_to_num(v, posinf=0, neginf=0) for v in (states, logits))
    centred = logits - logits.mean(-1, keepdims=True)
    return np.concatenate([along_directions(states), along_directions(centred)[None]])


def require_same_by_steps(anatomy: Anatomy, token_ids: Sequence[int], dtype: str) -> None:
    """Refuse a hooked model that computes something else when it goes token by token."""
    inputs = torch.tensor([list(token_ids)], device=anatomy.device)
    cache = anatomy.forward(input_ids=inputs[:, :-1], use_cache=True)
    with recorded_states(anatomy) as layers:
        anatomy.forward(input_ids=inputs[:, -1:], cache=cache, use_cache=True)
    expected = plain_states(anatomy, token_ids)[:, -1:]
    if error := excess_error(anatomy, token_ids, np.stack(layers), expected, TOLERANCES[dtype]):
        raise ModelError(
            f"The model's states while it generates differ by {error:.2%} from those of a pass "
            "over the whole text, so the stored states would not be those behind its responses. "
            "Use hooks that treat a token alike in both."
        )


def require_storable(anatomy: Anatomy, token_ids: Sequence[int], dtype: str) -> None:
    """Refuse a modified model whose states are not a function of the tokens so far."""
    hooks, quantised = find_hooks(anatomy.model), quantisation(anatomy.model)
    if not hooks and not quantised:
        return
    cause = f"the {hooks[0]}" if hooks else f"its quantisation ({quantised})"
    states = plain_states(anatomy, token_ids)
    beginnings = {1, len(token_ids) // 2, len(token_ids) - 1} - {0}
    others = [plain_states(anatomy, token_ids[:n]) for n in sorted(beginnings)]
    for other in (*others, _whole_pass(anatomy, token_ids)[0]):
        expected = states[:, : other.shape[1]]
        if other.shape != expected.shape or excess_error(
            anatomy, token_ids, other, expected, TOLERANCES[dtype]
        ):
            raise ModelError(
                "In this model, a token's state depends on more than the tokens up to it, perhaps "
                f"because of {cause}. Runs share the states of their first tokens, so fcdb cannot "
                "store that. Use hooks inside the blocks that do not depend on a text's length "
                "or on chance, and weights that are not quantised."
            )


def require_same_source(folder: ExperimentFolder, source: ModelSource, device: str | None) -> None:
    """Refuse another model than the experiment's. Files with its revision are not loaded."""
    record = ModelRecord.read(folder)
    is_hooked = source.hooks or (record and record.hooks)
    if is_hooked or isinstance(source, LoadedModel) or not _has_same_weights(folder, source):
        with open_same_model(folder, source, device):
            pass


def open_model(
    folder: ExperimentFolder, source: ModelSource, options: IngestOptions
) -> AbstractContextManager[Any]:
    """Open the model, and check it against the experiment if that exists already."""
    if folder.exists():
        return open_same_model(folder, source, options.own_device)
    return source.opened(options.dtype, options.own_device)


def _has_same_weights(folder: ExperimentFolder, source: ModelSource) -> bool:
    settings = folder.manifest.settings
    return source.revision_kind == settings.revision_kind and source.revision == settings.revision


@contextmanager
def open_same_model(
    folder: ExperimentFolder, source: ModelSource, device: str | None
) -> Iterator[Any]:
    """Yield the model if it is the experiment's, and stop if a new hook edits any later pass."""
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

    with opening as model, watching_edits(model, on_edit):
        anatomy = dissect_on_fixed_tokens(model)
        if anatomy.shape != folder.manifest.shape:
            raise _another_model(folder, "it has other sizes")
        if record and same_weights and (active := active_adapters(model)) != record.adapters:
            raise _another_model(folder, f"the active adapters are {active}, not {record.adapters}")
        _require_stored_states(folder, anatomy, record)
        if record is None:
            _require_stored_lens(folder, anatomy)
        elif difference := record.fingerprint.difference(take_fingerprint(anatomy)):
            raise _another_model(folder, difference)
        yield model


def _another_model(folder: ExperimentFolder, difference: str) -> SettingsMismatchError:
    return SettingsMismatchError(
        f"This is not the model that experiment {folder.name!r} was captured from: {difference}. "
        f"Use {folder.manifest.model} with the hooks and adapters that it had then, or ingest "
        "this one under another --name."
    )


def _require_stored_states(
    folder: ExperimentFolder, anatomy: Anatomy, record: ModelRecord | None
) -> None:
    is_hooked = find_hooks(anatomy.model) or (record and record.hooks)
    tolerance = TOLERANCES[folder.manifest.settings.dtype]
    # Rounding can send a token to another expert, and the tokens after it feel that a little.
    is_routed = any(name.endswith(".experts") for name, _ in anatomy.model.named_modules())
    for run in _runs_to_replay(folder, N_REPLAYED_IF_HOOKED if is_hooked else N_REPLAYED):
        stored = folder.activations().take(HIDDEN, token_indices(run))
        states = plain_states(anatomy, run.token_ids)
        if is_routed and np.median(state_errors(states, stored)[-1]) <= (
            REPRODUCTION_SLACK * tolerance
        ):
            continue
        if error := excess_error(anatomy, run.token_ids, states, stored, tolerance):
            raise _another_model(
                folder, f"query {run.query_id!r} differs from the stored states by {error:.2%}"
            )


def _runs_to_replay(folder: ExperimentFolder, n_runs: int) -> list[Any]:
    """The longest stored run, and up to `n_runs` spread evenly back from the newest."""
    runs = folder.runs(folder.committed()).to_pandas()
    if runs.empty:
        return []
    runs = runs[runs["run"] != "query"]  # The other runs begin with it.
    spread = np.linspace(len(runs) - 1, 0, n_runs).round().astype(int)
    chosen = runs.iloc[np.unique([runs["n_tokens"].argmax(), *spread])]
    tokens = folder.runs(chosen["partition"].unique().tolist(), [*RUN_SCALARS, "token_ids"])
    return list(tokens.to_pandas().merge(chosen[["query_id", "run"]]).itertuples())


def _require_stored_lens(folder: ExperimentFolder, anatomy: Anatomy) -> None:
    """Without a fingerprint, the lens shows what the final norm and the head computed."""
    if not folder.lens_folder.exists():
        return
    states, logits = _whole_pass(anatomy, fixed_tokens(anatomy.model))
    error = np.abs(load_lens(folder.lens_folder).logits(states[-1]) - logits).max()
    if (error := error / np.abs(logits).max()) > TOLERANCES[folder.manifest.settings.dtype]:
        raise _another_model(folder, f"its logits differ from the stored lens's by {error:.2%}")
