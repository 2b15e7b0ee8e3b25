"""Finding the sites inside each block, from the module calls of one forward pass."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import Linear, Module
from transformers.pytorch_utils import Conv1D

# The relative error allowed between what a block adds and the sum of its two contributions.
ROUNDING = {torch.float32: 1e-3, torch.float16: 2e-2, torch.bfloat16: 1e-1}
_MLP_WORDS = ("mlp", "feedforward", "ffn")
# What the attention's projections give, before any norm or rotation.
HEAD_INPUTS = ("query", "key", "value")
WHY_ABSENT = {
    "attn_out": "does not simply add an attention and an MLP output to its input",
    "mlp_out": "does not simply add an attention and an MLP output to its input",
    "mlp_act": "has no single MLP with a last projection, as in a mixture of experts",
    "head_out": "has no attention with an output projection",
    # The rest can be edited and read, but not stored.
    "mlp_in": "has no single MLP module, as in a mixture of experts",
    **dict.fromkeys(HEAD_INPUTS, "has no query, key and value projections of a known layout"),
}
# The families that make queries, keys and values with one projection: its name, and whether its
# output goes head by head.
_FUSED = {
    "gpt2": ("c_attn", False),
    "phi3": ("qkv_proj", False),
    "gpt_neox": ("query_key_value", True),
    "bloom": ("query_key_value", True),
}


@dataclass(frozen=True)
class HookPoint:
    """Where to hook a site: a module's input or output, with `width` values for each token."""

    module: Module
    is_input: bool
    width: int
    columns: Tensor | None = None
    """The indices of the site's values, if the module's output also holds other values."""


class Call(NamedTuple):
    """A record of one module call, with copies of its first argument and its first result."""

    module: Module
    input: Tensor | None
    output: Tensor | None


def block_sites(
    block: Module, attention: Module | None, calls: Sequence[Call], added: Tensor
) -> dict[str, HookPoint]:
    """Return the hook point of each site that `block` has, by the site's name.

    `attention` is the block's attention module, and `calls` records one forward pass. `added`
    (token, unit) is the block's output minus its input in that pass.
    """
    inside = _within(block, calls)
    points = dict(zip(("attn_out", "mlp_out"), _contributions(block, inside, added), strict=False))
    mlp = _dense_mlp(block, inside)
    for site, owner in {"head_out": attention, "mlp_act": mlp}.items():
        if owner is not None and (point := _last_projection(owner, inside, added.shape)):
            points[site] = point
    if mlp is not None and mlp is not block:
        points["mlp_in"] = HookPoint(mlp, True, added.shape[-1])
    return points


def head_input_sites(
    attention: Module, calls: Sequence[Call], family: str, n_heads: int, width: int
) -> dict[str, HookPoint]:
    """Return the hook points of the queries, keys and values, or {} for an unknown layout.

    `calls` records one forward pass, and `family` is the model type, such as "gpt2". `width` is the
    total width of all heads' outputs. Under grouped-query attention, the keys and values are
    narrower.
    """
    outputs = {module: output for module, _, output in calls if output is not None}
    name, is_by_head = _FUSED.get(family, ("", False))
    if (fused := getattr(attention, name, None)) in outputs:
        columns = torch.arange(outputs[fused].shape[-1], device=outputs[fused].device)
        if is_by_head:
            columns = columns.view(n_heads, 3, -1).transpose(0, 1).flatten()
        parts = columns.tensor_split([width, (len(columns) + width) // 2])
        points = [HookPoint(fused, False, len(part), part) for part in parts]
    else:
        modules = (getattr(attention, f"{letter}_proj", None) for letter in "qkv")
        points = [HookPoint(m, False, outputs[m].shape[-1]) for m in modules if m in outputs]
    is_usual = len(points) == 3 and points[0].width == width and points[1].width == points[2].width
    return dict(zip(HEAD_INPUTS, points, strict=True)) if is_usual else {}


def _within(parent: Module, calls: Sequence[Call]) -> list[Call]:
    members = set(parent.modules()) - {parent}
    return [call for call in calls if call.module in members]


def _contributions(block: Module, calls: Sequence[Call], added: Tensor) -> list[HookPoint]:
    """Return the hook points of the two module outputs whose sum the block adds to its input.

    `added` is the block's output minus its input. The list is empty if no two outputs sum to it.
    The modules are not always the attention and the MLP: Gemma 2 norms each output before adding
    it.
    """
    counts, n_units = Counter(call.module for call in calls), added.shape[-1]
    # The first token is left out, because it is often a thousand times as long as the others.
    candidates = [
        (module, output.float().reshape(-1, n_units)[1:].to(added.device))
        for module, _, output in calls
        if output is not None and counts[module] == 1
        if output.numel() == added.numel() and output.shape[-1] == n_units
    ]
    # Two parts of one sublayer, such as routed and shared experts, can sum to all of it too.
    child_of = {module: child for child in block.children() for module in child.modules()}
    errors = {
        (first, second): float((added[1:] - one - other).norm())
        for (first, one), (second, other) in combinations(candidates, 2)
        if child_of[first] is not child_of[second]
    }
    best = min(errors, key=errors.__getitem__, default=())
    dtype = next(call.output.dtype for call in reversed(calls) if call.output is not None)
    is_additive = best and errors[best] <= ROUNDING[dtype] * added[1:].norm()
    return [HookPoint(module, False, n_units) for module in best] if is_additive else []


def _dense_mlp(block: Module, calls: Sequence[Call]) -> Module | None:
    if any("experts" in name.split(".") for name, _ in block.named_modules()):
        return None
    for module, *_ in reversed(calls):  # The outermost module finishes last.
        if any(word in type(module).__name__.lower() for word in _MLP_WORDS):
            return module
    # In OPT the MLP's two layers belong to the block itself.
    return block if hasattr(block, "fc2") else None


def _last_projection(owner: Module, calls: Sequence[Call], shape: torch.Size) -> HookPoint | None:
    """Return a hook point at the input of the last-called child of `owner` with a linear layer.

    The layer may be wrapped by a LoRA. Returns None if there is no such child, or if its output
    does not match `shape` (token, unit).
    """
    children = set(owner.children())
    for module, given, output in reversed(calls):
        if module in children and any(isinstance(m, Linear | Conv1D) for m in module.modules()):
            if given is None or output is None or output.numel() != shape.numel():
                return None
            is_by_token = given.numel() == shape[0] * given.shape[-1]
            return HookPoint(module, True, given.shape[-1]) if is_by_token else None
    return None
