"""Reading the lens off a model, by feeding its final norm and head known vectors."""

import copy
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from fcdb.errors import NonFiniteError
from fcdb.memo import remembered
from fcdb.model.anatomy import Anatomy, fixed_tokens, unsupported
from fcdb.model.modifications import is_adapted
from fcdb.model.offloading import execution_device, weights_loaded
from fcdb.model.precision import non_finite_state
from fcdb.model.runner import plain_states
from fcdb.store.layout import Floats
from fcdb.store.lens import Lens

# Against the first, epsilon vanishes; against the second, it dominates.
LARGE, TINY = 1e3, 1e-4


def read_lens(anatomy: Anatomy, vocabulary: list[str], tolerance: float) -> Lens:
    """Return the model's lens, checked against its own logits on real states and on tiny ones."""
    unembedding, bias = _read_head(anatomy)
    norm = measure_norm(anatomy, anatomy.final_norm)
    lens = Lens(
        unembedding=unembedding, bias=bias, vocabulary=vocabulary, scale=1, softcap=None, **norm
    )
    return replace(lens, **_checked_scale_and_softcap(anatomy, lens, tolerance))


@remembered(lambda anatomy, lens, tolerance: anatomy.signature and (anatomy.signature, tolerance))
def _checked_scale_and_softcap(anatomy: Anatomy, lens: Lens, tolerance: float) -> dict[str, Any]:
    """Return what the lens still lacks, once it gives the model's logits with that."""
    states = plain_states(anatomy, fixed_tokens(anatomy.model))[-1, -4:]
    if not np.isfinite(states).all():
        raise non_finite_state(anatomy.shape.n_layers)
    measured = _measure_scale_and_softcap(anatomy)
    rms = np.sqrt(np.square(states).mean(-1, keepdims=True))
    trial = np.concatenate([states, states / rms * 3e-3, states + rms]).astype(np.float32)
    _check(anatomy, replace(lens, **measured), trial, tolerance)
    return measured


def _numpy(tensor: Tensor) -> Floats:
    return tensor.detach().cpu().float().numpy()


def _read_head(anatomy: Anatomy) -> tuple[Floats, Floats]:
    """Return the unembedding (token, unit) and its bias."""
    head, n_units = anatomy.model.get_output_embeddings(), anatomy.shape.n_units
    if is_adapted(head):  # Its weight leaves out what the adapter adds.
        basis = torch.eye(
            n_units + 1, n_units, dtype=head.weight.dtype, device=execution_device(head)
        )
        outputs = _numpy(head(basis))
        return np.ascontiguousarray((outputs[:-1] - outputs[-1]).T), outputs[-1].copy()
    with weights_loaded(head):
        unembedding = _numpy(head.weight)
        bias = np.zeros(len(unembedding), np.float32) if head.bias is None else _numpy(head.bias)
    return unembedding, bias


def measure_norm(anatomy: Anatomy, module: Module) -> dict[str, Any]:
    """Return the `gain`, `shift` and `epsilon` of a norm of the states, and if it is `centred`."""
    n_units = anatomy.shape.n_units
    # With mean 0 and mean square 1, this is its own normalised form under either kind of norm.
    unit = (-1.0) ** np.arange(n_units)
    unit = (unit - unit.mean()) / unit.std()
    inputs = np.stack([0 * unit, LARGE * unit, TINY * unit, LARGE * (unit + 1)])
    given = torch.tensor(inputs[None], dtype=torch.float32, device=anatomy.device)
    outputs = _numpy(_float32_copy(module)(given))
    shift, *shifted = outputs[0].astype(np.float64)
    large, tiny, offset = (output - shift for output in shifted)
    shrinkage = tiny @ large / (large @ large)
    return {
        "gain": (large / unit).astype(np.float32),
        "shift": shift.astype(np.float32),
        "centred": bool(np.linalg.norm(offset - large) < 0.01 * np.linalg.norm(large)),
        "epsilon": max(_tidy(TINY**2 * (shrinkage**-2 - 1), digits=4), 0.0),
    }


def _float32_copy(norm: Module) -> Module:
    # The copy of an offloaded norm must share its source of weights, which holds every layer's.
    shared = [module._hf_hook for module in norm.modules() if hasattr(module, "_hf_hook")]
    return copy.deepcopy(norm, {id(hook): hook for hook in shared}).float()


def _measure_scale_and_softcap(anatomy: Anatomy) -> dict[str, Any]:
    """What the model does to its head's output."""

    def known(_: Any, __: Any, output: Tensor) -> Tensor:
        values = torch.zeros_like(output, dtype=torch.float32)
        values[..., :3] = torch.tensor([1e-3, 1e8, 2e8], device=output.device)
        return values

    with anatomy.model.get_output_embeddings().register_forward_hook(known):
        small, large, larger = _logits(anatomy, n_tokens=1)[0, :3].tolist()
    softcap = _tidy(large, digits=6) if large == larger else None
    return {"scale": _tidy(small / 1e-3, digits=6), "softcap": softcap}


def _tidy(value: float, digits: int) -> float:
    """Drop the digits that are rounding noise."""
    return float(f"{value:.{digits}g}")


def _logits(anatomy: Anatomy, n_tokens: int) -> Floats:
    token_ids = torch.zeros((n_tokens, 1), dtype=torch.long, device=anatomy.device)
    inputs = {"input_ids": token_ids, "attention_mask": torch.ones_like(token_ids)}
    return _numpy(anatomy.model(**inputs, use_cache=False).logits[:, 0])


def _check(anatomy: Anatomy, lens: Lens, states: Floats, tolerance: float) -> None:
    def substitute(_: Any, __: Any, output: Any) -> Any:
        is_bare = isinstance(output, Tensor)
        replacement = torch.from_numpy(states[:, None]).to(output if is_bare else output[0])
        return replacement if is_bare else (replacement, *output[1:])

    with anatomy.blocks[-1].register_forward_hook(substitute):
        expected = _logits(anatomy, len(states))
    if not np.isfinite(expected).all():
        raise NonFiniteError(
            "The model's final norm or head gives non-finite logits. "
            "Use --dtype float32; if that is in use, the checkpoint is damaged."
        )
    error = np.abs(lens.logits(states) - expected).max() / np.abs(expected).max()
    if not error <= tolerance:
        reason = (
            f"its logits are not a norm and a linear map of its last state (off by {error:.1%})"
        )
        raise unsupported(anatomy.model, reason)
