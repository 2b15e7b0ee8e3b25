"""Reading attention's output projections off a model, and checking them against a real pass."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from fcdb.model.anatomy import Anatomy, first_output, fixed_tokens
from fcdb.model.lens_reader import measure_norm
from fcdb.model.offloading import execution_device
from fcdb.model.runner import PlainRunner
from fcdb.model.trials import Read, Trial
from fcdb.store.folder import ExperimentFolder
from fcdb.store.layout import Floats
from fcdb.store.projections import Projection, missing_projections, save_projection
from fcdb.store.same_model import TOLERANCES

# The length of the basis vectors, so that in half precision a bias does not drown the weights.
BASIS_LENGTH = 256


def store_projections(folder: ExperimentFolder, anatomy: Anatomy) -> None:
    """Store the projections that an experiment's `head_out` needs, unless they are there."""
    if blocks := missing_projections(folder):
        for block, projection in _projections(anatomy, blocks, folder.manifest.settings.dtype):
            save_projection(folder, block, projection)


def _projections(
    anatomy: Anatomy, blocks: Sequence[int], dtype: str
) -> Iterator[tuple[int, Projection | None]]:
    """Yield each block with its projection, or with None if that is not what the block adds."""
    seen, outputs = _watch(anatomy, blocks)
    for block in blocks:
        projection = _linear_map(anatomy, block, dtype)
        if tap := anatomy.sites["attn_out"].get(block):
            if "norm" in type(tap.module).__name__.lower():
                projection = replace(projection, **measure_norm(anatomy, tap.module))
            expected = seen["attn_out", block]
            error = np.linalg.norm(projection.output(seen["head_out", block]) - expected)
        else:  # Granite multiplies each sublayer's output by a constant before adding it.
            expected = seen["resid", block + 1] - seen["resid", block]
            others = [outputs[child] for child in _other_children(anatomy, block, outputs)]
            own = projection.output(seen["head_out", block])
            error, multiplier = _fit_multiplier(own, others, expected)
            projection = replace(projection, gain=multiplier * projection.gain)
        yield block, projection if error <= TOLERANCES[dtype] * np.linalg.norm(expected) else None


def _watch(
    anatomy: Anatomy, blocks: Sequence[int]
) -> tuple[dict[tuple[str, int], Floats], dict[Module, Floats]]:
    """Return one pass's values by site and layer, and the outputs of the blocks' children.

    The first token is left out, because it is often a thousand times as long as the others.
    """
    trial, n_units = Trial(np.array(fixed_tokens(anatomy.model))), anatomy.shape.n_units
    positions, outputs = np.arange(1, len(trial.token_ids)), {}
    layers = {
        "resid": [*anatomy.sites["resid"]],
        "head_out": blocks,
        "attn_out": [block for block in blocks if block in anatomy.sites["attn_out"]],
    }
    reads = [Read.of_one(site, numbers, positions) for site, numbers in layers.items() if numbers]

    def keep(module: Module, _: Any, output: Any) -> None:
        values = first_output(output)
        if isinstance(values, Tensor) and values.numel() == len(trial.token_ids) * n_units:
            outputs[module] = (
                values.to("cpu", torch.float32, copy=True).numpy().reshape(-1, n_units)[1:]
            )

    with ExitStack() as hooks:
        for child in (child for block in blocks for child in anatomy.blocks[block].children()):
            hooks.enter_context(child.register_forward_hook(keep))
        results = PlainRunner(anatomy).run([trial], reads)
    seen = {
        (read.site, layer): values
        for read, result in zip(reads, results, strict=True)
        for layer, values in zip(read.layers, result.cpu().numpy(), strict=True)
    }
    return seen, outputs


def _linear_map(anatomy: Anatomy, block: int, dtype: str) -> Projection:
    """Feed the layer a basis. Its own weight may be transposed or packed, or lack an adapter's."""
    tap = anatomy.sites["head_out"][block]
    device = execution_device(tap.module)
    basis = torch.eye(tap.width + 1, tap.width, dtype=getattr(torch, dtype), device=device)
    outputs = tap.module.forward(BASIS_LENGTH * basis[None])[0].cpu().float().numpy()
    weights, bias = np.ascontiguousarray((outputs[:-1] - outputs[-1]).T), outputs[-1].copy()
    return Projection(weights / BASIS_LENGTH, bias, np.ones_like(bias), np.zeros_like(bias))


def _other_children(anatomy: Anatomy, block: int, outputs: dict[Module, Floats]) -> list[Module]:
    children = (child for child in anatomy.blocks[block].children() if child in outputs)
    return [child for child in children if anatomy.attention[block] not in child.modules()]


def _fit_multiplier(own: Any, others: list[Floats], added: Floats) -> tuple[Any, float]:
    """Fit `added` as a multiple of `own` plus one of another. Return the error and the first."""
    fits = [(np.inf, 1.0)]
    for other in others:
        terms = np.stack([own.ravel(), other.ravel()], axis=1).astype(np.float64)
        multipliers = np.linalg.lstsq(terms, added.ravel())[0]
        fits.append((float(np.linalg.norm(terms @ multipliers - added.ravel())), multipliers[0]))
    return min(fits)
