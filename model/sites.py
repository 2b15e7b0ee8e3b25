"""Finding where in a block its attention, its MLP and its heads can be replaced."""

from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from transformers.pytorch_utils import Conv1D

from fcdb.model.anatomy import Anatomy, first_output

# Of what a block adds, the share that its two contributions may leave unexplained.
ROUNDING = {torch.float32: 1e-3, torch.float16: 2e-2, torch.bfloat16: 1e-1}


@dataclass(frozen=True)
class Tap:
    """A module's input or output."""

    module: Module
    is_input: bool


# By site and then by block. A site that the model lacks is absent.
Sites = dict[str, dict[int, Tap]]
_Calls = list[tuple[Module, Tensor]]


def residual_sites(anatomy: Anatomy) -> Sites:
    return {"residual": {n: Tap(block, True) for n, block in enumerate(anatomy.blocks)}}


def find_sites(anatomy: Anatomy, token_ids: list[int]) -> Sites:
    states: dict[int, Tensor] = {}
    calls: _Calls = []

    def record(module: Module, _: Any, output: Any) -> None:
        if isinstance(tensor := first_output(output), Tensor):
            calls.append((module, tensor.clone()))  # Some blocks add in place.

    with ExitStack() as hooks:
        hooks.enter_context(
            anatomy.watching(lambda n, s: states.update({n: s.clone()}), lambda *_: None)
        )
        for module in (m for block in anatomy.blocks for m in block.modules() if m is not block):
            hooks.enter_context(module.register_forward_hook(record))
        anatomy.forward(input_ids=torch.tensor([token_ids], device=anatomy.device))

    sites = residual_sites(anatomy)
    pairs = [
        _contributions(_within(block, calls), states[n], states[n + 1])
        for n, block in enumerate(anatomy.blocks)
    ]
    if all(pairs):
        for place, site in enumerate(("attn", "mlp")):
            sites[site] = {n: Tap(pair[place], False) for n, pair in enumerate(pairs)}
    projections = {n: _last_linear(_within(m, calls)) for n, m in anatomy.attention.items()}
    heads = {n: Tap(module, True) for n, module in projections.items() if module is not None}
    return sites | {"head": heads} if len(heads) == len(projections) else sites


def _within(parent: Module, calls: _Calls) -> _Calls:
    members = set(parent.modules())
    return [call for call in calls if call[0] in members]


def _contributions(calls: _Calls, before: Tensor, after: Tensor) -> tuple[Module, ...]:
    """The two modules whose outputs the block adds to its input, or none if it is not additive.

    They are not always the attention and the MLP: Gemma 2 norms each before adding it.
    """
    counts = Counter(module for module, _ in calls)
    # The first token is left out, because it is often a thousand times as long as the others.
    added = (after.float() - before.float())[0, 1:]
    candidates = [
        (module, output.float().reshape(-1, added.shape[-1])[1:].to(added.device))
        for module, output in calls
        if counts[module] == 1 and output.numel() == after.numel()
        if output.shape[-1] == added.shape[-1]
    ]
    errors = {
        (first, second): float((added - one - other).norm())
        for (first, one), (second, other) in combinations(candidates, 2)
    }
    best = min(errors, key=errors.__getitem__, default=None)
    return best if best and errors[best] <= ROUNDING[after.dtype] * added.norm() else ()


def _last_linear(calls: _Calls) -> Module | None:
    """Attention's output projection, whose input is the heads side by side."""
    return next((m for m, _ in reversed(calls) if isinstance(m, torch.nn.Linear | Conv1D)), None)
