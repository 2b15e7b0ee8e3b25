"""Fingerprint a model's outputs, and check that its activations can be stored faithfully."""

import hashlib
import json
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.utils.parametrize import type_before_parametrizations

from fcdb.errors import ModelError
from fcdb.memo import remembered
from fcdb.model.anatomy import Anatomy, fixed_tokens, unsupported
from fcdb.model.hooks import hooking_sites
from fcdb.model.inputs import SiteHook
from fcdb.model.kernels import fast_products
from fcdb.model.modifications import find_hooks, has_only_library_code, quantisation, watching_edits
from fcdb.model.precision import MARGIN, excess_error, rounding_noise, strict_tolerance
from fcdb.model.runner import plain_states
from fcdb.store.layout import Floats
from fcdb.store.model_record import Fingerprint
from fcdb.store.same_model import TOLERANCES, state_errors

# Changing these two would invalidate stored fingerprints.
N_DIRECTIONS, DIRECTION_SEED = 8, b"fcdb"
# Two plain float32 passes of a well-behaved model agree this well on any device.
MIN_ROUNDING = 1e-4
# The limit on a test text. A full pass holds all logits and a full attention matrix.
MAX_TRIED_TOKENS = 1024
# A hooked model's pass is repeated this often, since a random hook may not act on every call.
N_REPEATS = 3

_SETTING_TYPES = (bool, int, float, str, type(None))


def fingerprinted(anatomy: Anatomy, rounded_to: torch.dtype | None = None) -> Anatomy:
    """Return a copy of `anatomy` with the model's fingerprint and signature filled in.

    This runs the model on a short text. With `rounded_to`, the fingerprint allows for the rounding
    of that type, in the weights too.

    The fingerprint summarises the model's outputs on a fixed text, to recognise the model later.
    The signature is a cache key, or None if the model has user code, edits or non-finite logits.
    """
    edits: set[str] = set()
    with watching_edits(anatomy.model, edits.add):
        states, logits = whole_pass(anatomy, fixed_tokens(anatomy.model))
    exact, is_finite = _project(states, logits), np.isfinite(logits).all()
    rounding = _rounding(anatomy, exact, rounded_to)
    fingerprint = Fingerprint(exact.tolist(), rounding.tolist(), sorted(edits))
    signature = model_signature(anatomy.model, exact) if is_finite and not anatomy.edits else None
    return replace(anatomy, fingerprint=fingerprint, signature=signature)


# Models whose outputs agree to the last bit have the same rounding error.
@remembered(lambda anatomy, exact, rounded_to: (exact.tobytes(), rounded_to))
def _rounding(anatomy: Anatomy, exact: Floats, rounded_to: torch.dtype | None) -> Floats:
    """Measure the relative rounding error to allow for in each layer of a fingerprint.

    The model is run again with simulated rounding noise, and the result is compared with `exact`,
    the fingerprint's projected outputs. The allowance is `MARGIN` times the median error over
    tokens, and at least `MIN_ROUNDING`.
    """
    with rounding_noise(anatomy.model, rounded_to):
        noisy = _project(*whole_pass(anatomy, fixed_tokens(anatomy.model)))
    least = torch.finfo(rounded_to).eps if rounded_to else MIN_ROUNDING  # Of the embedding.
    return np.asarray((MARGIN * np.median(state_errors(noisy, exact), axis=1)).clip(least))


def whole_pass(anatomy: Anatomy, token_ids: Sequence[int]) -> tuple[Floats, Floats]:
    """Run the whole model, with its LM head, and return its residual stream and its logits.

    Their shapes are (layer, token, unit) and (token, vocabulary). An encoder's own output
    stands in for the logits.
    """
    with fast_products(anatomy.model), _recorded_states(anatomy) as layers:
        inputs = torch.tensor([list(token_ids)], device=anatomy.device)
        output = anatomy.model(input_ids=inputs, use_cache=False)
    logits = (output.last_hidden_state if anatomy.is_encoder else output.logits)[0]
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
    """Raise if a hooked model's states differ between cached generation and a full pass."""
    expected = _repeatable_states(anatomy, token_ids)[:, -1:]
    inputs = torch.tensor([list(token_ids)], device=anatomy.device)
    cache = anatomy.forward(input_ids=inputs[:, :-1], use_cache=True)
    with _recorded_states(anatomy) as layers:
        anatomy.forward(input_ids=inputs[:, -1:], cache=cache, use_cache=True)
    if error := _excess_error(anatomy, token_ids, np.stack(layers), expected, dtype):
        raise ModelError(
            f"The model's states while it generates differ by {error:.2%} from those of a pass "
            "over the whole text, so the stored states would not be those behind its responses. "
            "Use hooks that treat a token alike in both."
        )


def require_storable(anatomy: Anatomy, token_ids: Sequence[int], dtype: str) -> None:
    """Raise if a modified model's states depend on anything but the tokens so far.

    Only a model with user hooks or quantisation is tested, on prefixes of `token_ids`. A multimodal
    model without hooks must also give the same states as its text decoder.
    """
    hooks, quantised = find_hooks(anatomy.model), quantisation(anatomy.model)
    if not hooks and anatomy.model.config.sub_configs:
        _require_same_as_decoder(anatomy, dtype)
    if not hooks and not quantised:
        return
    cause = f"the {hooks[0]}" if hooks else f"its quantisation ({quantised})"
    token_ids = token_ids[:MAX_TRIED_TOKENS]
    states = _repeatable_states(anatomy, token_ids) if hooks else plain_states(anatomy, token_ids)
    if anatomy.is_encoder:  # Its runs share nothing.
        return
    beginnings = {1, len(token_ids) // 2, len(token_ids) - 1} - {0}
    others = [plain_states(anatomy, token_ids[:n]) for n in sorted(beginnings)]
    for other in (*others, whole_pass(anatomy, token_ids)[0]):
        expected = states[:, : other.shape[1]]
        if other.shape != expected.shape or _excess_error(
            anatomy, token_ids, other, expected, dtype
        ):
            raise ModelError(
                "In this model, a token's state depends on more than the tokens up to it, perhaps "
                f"because of {cause}. Runs share the states of their first tokens, so fcdb cannot "
                "store that. Use hooks inside the blocks that do not depend on a text's length, "
                "and weights that are not quantised."
            )


def _repeatable_states(anatomy: Anatomy, token_ids: Sequence[int]) -> Floats:
    """Return a hooked model's states, or refuse it if they change from one pass to the next.

    This must come before any comparison that allows for rounding. Rounding is measured by repeating
    a pass, so a hook's noise would be taken for it.
    """
    states = plain_states(anatomy, token_ids)
    for _ in range(N_REPEATS):
        error = state_errors(plain_states(anatomy, token_ids), states).max()
        if error > strict_tolerance("float32"):
            raise ModelError(
                f"Two passes over the same text give states that differ by {error:.2%}, perhaps "
                f"because of the {find_hooks(anatomy.model)[0]}. Stored states must be "
                "reproducible, so use hooks that do not depend on chance or on earlier calls. To "
                "add noise, draw it once, outside the hook."
            )
    return states


def _require_same_as_decoder(anatomy: Anatomy, dtype: str) -> None:
    """Raise if a multimodal model's states for a text differ from its text decoder's."""
    token_ids = fixed_tokens(anatomy.model)
    whole, alone = whole_pass(anatomy, token_ids)[0], plain_states(anatomy, token_ids)
    if np.isfinite(alone).all() and (
        error := _excess_error(anatomy, token_ids, whole, alone, dtype)
    ):
        raise unsupported(anatomy.model, f"it differs from its text decoder by {error:.1%}")


def _excess_error(
    anatomy: Anatomy, token_ids: Sequence[int], got: Floats, expected: Floats, dtype: str
) -> float:
    compute = partial(plain_states, anatomy, token_ids)
    return excess_error(anatomy.model, compute, got, expected, TOLERANCES[dtype])


@contextmanager
def _recorded_states(anatomy: Anatomy) -> Iterator[list[Floats]]:
    """Yield a list that collects each layer's states (token, unit) during a pass on one text."""
    layers: list[Floats] = []

    def keep(states: Tensor) -> None:
        layers.append(states.to("cpu", torch.float32, copy=True).numpy())

    site_hooks: list[SiteHook] = [keep]
    with hooking_sites(anatomy, {("resid", layer): site_hooks for layer in anatomy.sites["resid"]}):
        yield layers


def model_signature(model: Any, computed: Floats) -> Hashable | None:
    """Return a cache key for a model, from its layers, its settings and its outputs.

    `computed` holds the projected outputs of its fingerprint. Return None if the model contains
    user code, because that code may depend on anything.
    """
    if not has_only_library_code(model):
        return None
    return (
        computed.tobytes(),
        json.dumps(model.config.to_dict(), default=str),
        tuple((name, *kind_and_settings(module)) for name, module in model.named_modules()),
        frozenset((weight.device, weight.dtype) for weight in model.parameters()),
    )


def kind_and_settings(module: Module) -> tuple[type, frozenset[tuple[str, Hashable]]]:
    """Return a module's class, and its attributes that are numbers, flags or texts."""
    settings = (item for item in vars(module).items() if isinstance(item[1], _SETTING_TYPES))
    return type_before_parametrizations(module), frozenset(settings)
