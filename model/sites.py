"""Finding the sites inside each block, from the module calls of one forward pass."""

from collections import Counter
from collections.abc import Sequence
from itertools import combinations
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Linear, Module
from transformers.pytorch_utils import Conv1D

from fcdb.model.hook_points import HookPoint, StreamPoint
from fcdb.model.modifications import is_adapted
from fcdb.store.sites import ATTENTION_INPUTS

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
    "mlp_in": "has no single MLP or mixture of experts",
    "resid_mid": "does not add its attention's output to its input before its MLP reads that",
    **dict.fromkeys(ATTENTION_INPUTS, "has no attention function that transformers can replace"),
    "router": "has no mixture of experts with a router",
    "expert_weights": "does not give its experts their weights in a known way",
    # These can be edited and read, but not stored.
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


def why_absent(site: str) -> str:
    """Return the phrase that follows "block 3" in saying why that block lacks a site."""
    return WHY_ABSENT.get(site, "has no such module with one vector for each token")


class Call(NamedTuple):
    """A record of one module call, with copies of its first argument and its first result."""

    module: Module
    input: Tensor | None
    output: Tensor | None


def block_sites(
    block: Module, attention: Module | None, calls: Sequence[Call], before: Tensor, after: Tensor
) -> dict[str, HookPoint]:
    """Return the hook point of each site that `block` has, by the site's name.

    `attention` is the block's attention module. `calls` records its modules in one forward pass, in
    which its input was `before` and its output `after`.
    """
    added = (after.float() - before.to(after.device).float())[0]
    points = dict(zip(("attn_out", "mlp_out"), _contributions(block, calls, added), strict=False))
    mlp = _dense_mlp(block, calls)
    for site, owner in {"head_out": attention, "mlp_act": mlp}.items():
        if owner is not None and (point := _last_projection(owner, calls, added.shape)):
            points[site] = point
    reader = getattr(block, "fc1", None) if mlp is block else mlp or experts_of(block)
    if reader is not None and reader is not block:
        points["mlp_in"] = HookPoint(reader, True, added.shape[-1])
    if "attn_out" in points and (midstream := _midstream(points["attn_out"], calls, before)):
        points["resid_mid"] = midstream
    return points


def _midstream(attn_out: HookPoint, calls: Sequence[Call], before: Tensor) -> HookPoint | None:
    """Return a hook point where a module reads the sum of a block's input and its attention."""
    [at] = (n for n, call in enumerate(calls) if call.module is attn_out.module)
    attended = calls[at].output
    assert attended is not None
    summed = before + attended.to(before).view(before.shape)
    readers = [call.module for call in calls[at + 1 :] if is_close(call.input, summed)]
    # The first to finish may be a part of another, which is given the stream earlier.
    outermost = [module for module in readers if readers[0] in module.modules()]
    return StreamPoint(outermost[-1], True, attn_out.width) if readers else None


def is_close(values: Tensor | None, expected: Tensor) -> bool:
    """Return whether two tensors have the same values, but for the rounding of one addition."""
    if values is None or values.numel() != expected.numel():
        return False
    error = (values.to(expected).flatten() - expected.flatten()).abs()
    return bool((error <= 2 * torch.finfo(values.dtype).eps * expected.flatten().abs()).all())


def experts_of(block: Module) -> Any:
    """Return the module of a block, or the block, that has the attribute `experts`, or None."""
    return next((m for m in block.modules() if isinstance(getattr(m, "experts", 0), Module)), None)


def is_dense_mlp(module: Module) -> bool:
    """Return whether a module is a whole MLP that is not a mixture of experts."""
    is_mlp = any(word in type(module).__name__.lower() for word in _MLP_WORDS)
    return is_mlp and experts_of(module) is None


def linear_layers(module: Module) -> list[Module]:
    """Return a module's plain linear layers. One with an adapter counts as a single layer."""
    if is_adapted(module) or type(module).forward in (Linear.forward, Conv1D.forward):
        return [module]
    return [layer for child in module.children() for layer in linear_layers(child)]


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


def calls_within(parent: Module, calls: Sequence[Call]) -> list[Call]:
    """Return the calls of the modules inside `parent`."""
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
    if experts_of(block) is not None:
        return None
    for module, *_ in reversed(calls):  # The outermost module finishes last.
        if is_dense_mlp(module):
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
