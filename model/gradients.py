"""Gradients with respect to a model's activations. Its parameters are left untouched."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial

import numpy as np
import torch
from torch import Tensor

from fcdb.errors import ModelError, NonFiniteError
from fcdb.model.backend import Gradients
from fcdb.model.hardware import upload
from fcdb.model.inputs import Callbacks, ModelInput, Read, SiteHook, SiteLayer, StoredStates
from fcdb.model.runner import Runner
from fcdb.store.layout import Indices, ranges
from fcdb.store.lens import Values


def outside_inference_mode() -> AbstractContextManager[object]:
    """Leave a caller's inference mode, whose tensors cannot take part in a backward pass."""
    return torch.inference_mode(False)


def last_read(inputs: Sequence[ModelInput], n_layers: int) -> Read:
    """Return a read of the final residual stream at each input's last token."""
    ends = np.array([len(model_input.token_ids) - 1 for model_input in inputs], np.int64)
    return Read("resid", [n_layers], np.arange(len(inputs)), ends)


def tokens_from(inputs: Sequence[ModelInput], firsts: Sequence[int]) -> tuple[Indices, Indices]:
    """Return the input index and the position of each token from `firsts[i]` on in input `i`."""
    counts = np.array([len(model_input.token_ids) for model_input in inputs]) - firsts
    return np.repeat(np.arange(len(inputs)), counts), ranges(np.array(firsts), counts)


def differentiate(
    runner: Runner,
    inputs: Sequence[ModelInput],
    firsts: Sequence[int],
    places: Sequence[SiteLayer],
    slope: Callable[[Values], Values],
    stored: StoredStates | None,
) -> Gradients:
    """Return the activations at `places` and a metric's gradients there, in one backward pass.

    The results cover each input's tokens from its position in `firsts` on. `slope` maps the inputs'
    final states to the metric's gradient with respect to them. Every pass stays in memory until the
    end, so call this through `TokenBudget.in_groups`.
    """
    anatomy, tokens = runner.anatomy, tokens_from(inputs, firsts)
    if any(weight.is_inference() for weight in anatomy.model.parameters()):
        raise ModelError(
            "This model was loaded under torch.inference_mode, so it cannot give gradients. "
            "Load it outside that mode, or leave out model=."
        )
    added_zeros: list[tuple[SiteLayer, Tensor, Tensor, Tensor]] = []

    def empty() -> dict[SiteLayer, Tensor]:
        widths = {(site, layer): anatomy.sites[site][layer].width for site, layer in places}
        options = {"dtype": torch.float32, "device": anatomy.device}
        return {at: torch.empty(len(tokens[0]), n, **options) for at, n in widths.items()}  # type: ignore[call-overload]

    def add_zero(place: SiteLayer, rows: Tensor, entries: Tensor, own: Tensor) -> Tensor:
        values[place][entries] = own.detach().to(anatomy.device)[rows].float()
        # Differentiate with respect to an added zero, because some blocks edit values in place.
        zero = own.new_zeros(()).expand(own.shape).requires_grad_()
        added_zeros.append((place, rows, entries, zero))
        return own + zero

    def site_hooks(rows: Tensor, entries: Tensor) -> dict[SiteLayer, SiteHook]:
        return {place: partial(add_zero, place, rows, entries) for place in places}

    with torch.enable_grad():
        values, gradients = empty(), empty()
        last = last_read(inputs, anatomy.shape.n_layers)
        [states] = runner.run(inputs, [last], stored, Callbacks(*tokens, site_hooks))
        last_states = states.detach()[0].cpu()
        # Cast before the upload, because Apple's GPUs have no float64.
        seed = upload(slope(last_states.numpy())[None].astype(np.float32), anatomy.device)
        found = torch.autograd.grad(
            states, [n[-1] for n in added_zeros], seed, materialize_grads=True
        )
    for (place, rows, entries, _), gradient in zip(added_zeros, found, strict=True):
        gradients[place][entries] = gradient.to(anatomy.device)[rows].float()
    if not torch.stack([gradient.sum() for gradient in gradients.values()]).isfinite().all():
        raise NonFiniteError("A gradient is not finite. Ingest with `--dtype float32`.")
    return Gradients(last_states, values, gradients)
