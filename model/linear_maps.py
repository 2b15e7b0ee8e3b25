"""Extract a model's logit lens and attention output projections, and verify them on a pass."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from fcdb.errors import NonFiniteError
from fcdb.memo import remembered
from fcdb.model.anatomy import Anatomy, fixed_tokens, unsupported
from fcdb.model.hardware import execution_device, host_weight, weights_loaded
from fcdb.model.hook_points import HookPoint, first_output
from fcdb.model.hooks import hooking_sites
from fcdb.model.inputs import ModelInput, Read
from fcdb.model.kernels import fast_products
from fcdb.model.modifications import is_adapted
from fcdb.model.precision import non_finite_state
from fcdb.model.runner import PlainRunner
from fcdb.store.folder import ExperimentFolder
from fcdb.store.layout import Floats
from fcdb.store.lens import Lens
from fcdb.store.projections import OUTPUT_SITES, Projection, missing_projections, save_projection
from fcdb.store.same_model import TOLERANCES

# Input scales at which a norm's epsilon is negligible, and at which it dominates.
LARGE, TINY = 1e3, 1e-4
# Outputs of the LM head: the first shows how the model scales them, and the others any softcap.
KNOWN_OUTPUTS = (1e-3, 1e8, 2e8)

# The norm of the basis vectors: large, so that in half precision the bias does not swamp them.
BASIS_LENGTH = 256
# How many are applied at once. A large MLP's whole basis would take gigabytes.
BASIS_ROWS = 1024


def read_lens(anatomy: Anatomy, vocabulary: list[str], tolerance: float) -> Lens:
    """Return the model's logit lens, after checking that it reproduces the model's logits.

    This runs the model. `vocabulary` has each token's text, and `tolerance` is the largest error
    allowed, relative to the largest logit.
    """
    unembedding, bias = _read_head(anatomy)
    assert anatomy.final_norm is not None
    norm = measure_norm(anatomy, anatomy.final_norm)
    lens = Lens(
        unembedding=unembedding, bias=bias, vocabulary=vocabulary, scale=1, softcap=None, **norm
    )
    return replace(lens, **_checked_scale_and_softcap(anatomy, lens, tolerance))


@remembered(lambda anatomy, lens, tolerance: anatomy.signature and (anatomy.signature, tolerance))
def _checked_scale_and_softcap(anatomy: Anatomy, lens: Lens, tolerance: float) -> dict[str, Any]:
    """Run the model to measure its logit `scale` and `softcap`, and return them.

    Raise an error unless `lens`, with these two, gives the model's logits to within `tolerance`.
    """
    states, logits = _trial_logits(anatomy)
    small, large, larger = logits[-1, : len(KNOWN_OUTPUTS)].tolist()
    measured: dict[str, Any] = {
        "scale": _round_significant(small / KNOWN_OUTPUTS[0], digits=6),
        "softcap": _round_significant(large, digits=6) if large == larger else None,
    }
    _require_same_logits(anatomy, replace(lens, **measured).logits(states), logits[:-1], tolerance)
    return measured


def _trial_logits(anatomy: Anatomy) -> tuple[Floats, Floats]:
    """Run the model once, and return some final states (row, unit) with the logits that they give.

    The states are the model's own, some of them shrunk or shifted to test the final norm. The
    logits have one more row, for which the LM head's output is replaced with `KNOWN_OUTPUTS`.
    """
    tried = []

    def substitute(states: Tensor) -> Tensor:
        if not states.isfinite().all():
            raise non_finite_state(anatomy.shape.n_layers)
        own, shrunk, shifted = states.float().tensor_split(3)
        shrunk = shrunk / shrunk.square().mean(-1, keepdim=True).sqrt() * 3e-3
        shifted = shifted + shifted.square().mean(-1, keepdim=True).sqrt()
        tried.append(torch.cat([own, shrunk, shifted]).to(states))
        return tried[-1]

    def with_known_row(_: Any, __: Any, output: Tensor) -> Tensor:
        values = output.to(torch.float32, copy=True)
        values[0, -1, : len(KNOWN_OUTPUTS)] = torch.tensor(KNOWN_OUTPUTS, device=output.device)
        return values

    token_ids = torch.tensor([fixed_tokens(anatomy.model)], device=anatomy.device)
    with (
        fast_products(anatomy.model),
        hooking_sites(anatomy, {("resid", anatomy.shape.n_layers): [substitute]}),
        anatomy.model.get_output_embeddings().register_forward_hook(with_known_row),
    ):
        logits = anatomy.model(input_ids=token_ids, use_cache=False).logits[0]
    return _numpy(tried[0][:-1]), _numpy(logits)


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


def read_embeddings(anatomy: Anatomy, lens: Lens | None) -> Floats:
    """Return the input embeddings (token, unit). If they are tied, `lens` saves a second copy."""
    layer, head = anatomy.model.get_input_embeddings(), anatomy.model.get_output_embeddings()
    if lens and not is_adapted(head) and set(layer.parameters()) & set(head.parameters()):
        return lens.unembedding
    return _numpy(host_weight(layer, "weight"))


def measure_norm(anatomy: Anatomy, module: Module) -> dict[str, Any]:
    """Infer a norm layer's `gain`, `shift`, `epsilon` and `centred` from its outputs."""
    n_units = anatomy.shape.n_units
    # With mean 0 and mean square 1, this vector is unchanged by both LayerNorm and RMSNorm.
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
        "epsilon": max(_round_significant(TINY**2 * (shrinkage**-2 - 1), digits=4), 0.0),
    }


def _float32_copy(norm: Module) -> Module:
    # Share accelerate's hooks with the copy, because they hold every offloaded layer's weights.
    shared = [module._hf_hook for module in norm.modules() if hasattr(module, "_hf_hook")]
    return copy.deepcopy(norm, {id(hook): hook for hook in shared}).float()


def _round_significant(value: float, digits: int) -> float:
    """Round a value to `digits` significant digits."""
    return float(f"{value:.{digits}g}")


def _require_same_logits(anatomy: Anatomy, got: Floats, expected: Floats, tolerance: float) -> None:
    """Raise unless the lens's logits `got` match the model's, relative to the largest."""
    if not np.isfinite(expected).all():
        raise NonFiniteError(
            "The model's final norm or head gives non-finite logits. "
            "Use `--dtype float32`; if that is in use, the checkpoint is damaged."
        )
    error = np.abs(got - expected).max() / np.abs(expected).max()
    if not error <= tolerance:
        reason = (
            f"its logits are not a norm and a linear map of its last state (off by {error:.1%})"
        )
        raise unsupported(anatomy.model, reason)


def store_projections(folder: ExperimentFolder, anatomy: Anatomy) -> None:
    """Store any missing output projections for an experiment's `head_out` and `mlp_act`."""
    missing, dtype = missing_projections(folder), folder.manifest.settings.dtype
    for site in dict(missing):
        blocks = [block for each, block in missing if each == site]
        for block, projection in _projections(anatomy, site, blocks, dtype):
            save_projection(folder, site, block, projection)


def _projections(
    anatomy: Anatomy, site: str, blocks: Sequence[int], dtype: str
) -> Iterator[tuple[int, Projection | None]]:
    """Yield each block and its projection of `site`, or None if that fails to match a real pass."""
    output_site, points = OUTPUT_SITES[site], anatomy.sites[site]
    # A model can keep some layers in a wider type than the rest.
    input_types: dict[Module, torch.dtype] = {}

    def note_type(module: Module, arguments: Any) -> None:
        input_types[module] = arguments[0].dtype

    with ExitStack() as hooks:
        for block in blocks:
            hooks.enter_context(points[block].module.register_forward_pre_hook(note_type))
        seen, outputs = _record_pass(anatomy, site, blocks)
    for block in blocks:
        projection = _linear_map(points[block], input_types[points[block].module])
        if point := anatomy.sites[output_site].get(block):
            if "norm" in type(point.module).__name__.lower():
                projection = replace(projection, **measure_norm(anatomy, point.module))
            expected = seen[output_site, block]
            error = np.linalg.norm(projection.output(seen[site, block]) - expected)
        else:  # Granite multiplies each sublayer's output by a constant before adding it.
            expected = seen["resid", block + 1] - seen["resid", block]
            others = [outputs[child] for child in _other_children(anatomy, site, block, outputs)]
            own = projection.output(seen[site, block])
            error, multiplier = _fit_multiplier(own, others, expected)
            projection = replace(projection, gain=multiplier * projection.gain)
        yield block, projection if error <= TOLERANCES[dtype] * np.linalg.norm(expected) else None


def _record_pass(
    anatomy: Anatomy, site: str, blocks: Sequence[int]
) -> tuple[dict[tuple[str, int], Floats], dict[Module, Floats]]:
    """Run the model on a fixed text, and return its activations by (site, layer).

    The second result has the output of each child module of `blocks`. The first token is left out,
    because its norm is often a thousand times that of the others.
    """
    model_input, n_units = ModelInput(np.array(fixed_tokens(anatomy.model))), anatomy.shape.n_units
    positions, outputs = np.arange(1, len(model_input.token_ids)), {}
    layers = {
        "resid": [*anatomy.sites["resid"]],
        site: blocks,
        OUTPUT_SITES[site]: [b for b in blocks if b in anatomy.sites[OUTPUT_SITES[site]]],
    }
    reads = [Read.of_one(name, numbers, positions) for name, numbers in layers.items() if numbers]

    def keep(module: Module, _: Any, output: Any) -> None:
        values = first_output(output)
        if isinstance(values, Tensor) and values.numel() == len(model_input.token_ids) * n_units:
            outputs[module] = (
                values.to("cpu", torch.float32, copy=True).numpy().reshape(-1, n_units)[1:]
            )

    with ExitStack() as hooks:
        for child in (child for block in blocks for child in anatomy.blocks[block].children()):
            hooks.enter_context(child.register_forward_hook(keep))
        results = PlainRunner(anatomy).run([model_input], reads)
    seen = {
        (read.site, layer): values
        for read, result in zip(reads, results, strict=True)
        for layer, values in zip(read.layers, result.cpu().numpy(), strict=True)
    }
    return seen, outputs


def _linear_map(point: HookPoint, dtype: torch.dtype) -> Projection:
    """Recover a block's output projection by applying the layer to basis vectors.

    The layer's `weight` cannot be used: it may be transposed or packed, or omit an adapter.
    """
    device, parts = execution_device(point.module), []
    # The last row is zero, and so gives the bias.
    for rows in torch.arange(point.width + 1, device=device).split(BASIS_ROWS):
        basis = (rows[:, None] == torch.arange(point.width, device=device)).to(dtype)
        parts.append(point.module.forward(BASIS_LENGTH * basis[None])[0].cpu().float().numpy())
    outputs = np.concatenate(parts)
    weights, bias = np.ascontiguousarray((outputs[:-1] - outputs[-1]).T), outputs[-1].copy()
    return Projection(weights / BASIS_LENGTH, bias, np.ones_like(bias), np.zeros_like(bias))


def _other_children(
    anatomy: Anatomy, site: str, block: int, outputs: dict[Module, Floats]
) -> list[Module]:
    children = (child for child in anatomy.blocks[block].children() if child in outputs)
    return [child for child in children if anatomy.sites[site][block].module not in child.modules()]


def _fit_multiplier(own: Any, others: list[Floats], added: Floats) -> tuple[Any, float]:
    """Fit `added = a * own + b * other` by least squares, for each of `others` in turn.

    `added` is what a block adds to the residual stream, `own` is its attention's output, and
    `others` are the outputs of its other modules.

    Returns the residual's norm and `a` for the best fit, or (inf, 1) if `others` is empty.
    """
    fits = [(np.inf, 1.0)]
    for other in others:
        terms = np.stack([own.ravel(), other.ravel()], axis=1).astype(np.float64)
        multipliers = np.linalg.lstsq(terms, added.ravel())[0]
        fits.append((float(np.linalg.norm(terms @ multipliers - added.ravel())), multipliers[0]))
    return min(fits)
