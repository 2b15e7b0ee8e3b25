"""Replace a model's attention function, while keeping its arithmetic and its mask.

The mask is passed as a rule on positions instead of a matrix, so memory is not quadratic in the
sequence length.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface

from fcdb.model.anatomy import Anatomy
from fcdb.model.hardware import as_index
from fcdb.model.kernels import onednn_causal_attention, suits_onednn_attention
from fcdb.model.precision import float32_attention
from fcdb.store.layout import Indices

# The most attention scores that are held at once, over all heads.
MAX_SCORES = 2**24
MAX_STRIP_SCORES, MIN_STRIP_TOKENS = 2**22, 16
_NAME = "fcdb_replaced"
_handler: ContextVar[Callable[..., Any]] = ContextVar(_NAME)


@dataclass(frozen=True, eq=False)
class MaskRule:
    """A model's attention mask as a function of positions: causal, perhaps with a window."""

    function: Callable[..., Tensor]
    window: float | None = None
    """A length within which the mask is plainly causal, and beyond which no token attends.

    It is infinite for a causal mask, and None if the model has added rules of its own.
    """

    def mask(self, positions: Tensor, sources: Tensor, sees: Tensor | None = None) -> Tensor:
        """Return the additive mask (lane, 1, query, key) for query and key positions.

        A lane is one sequence of the batch. `positions` (lane, query) and `sources` (lane, key) are
        the positions of the queries and keys. `sees`, if given, is a further boolean mask of the
        pairs to allow.
        """
        zero = positions.new_zeros(1, 1, 1)
        allowed = self.function(zero, zero, positions[:, :, None], sources[:, None, :])
        allowed = allowed if sees is None else allowed & sees
        mask = torch.zeros(allowed.shape, dtype=torch.float32, device=allowed.device)
        return mask.masked_fill_(~allowed, torch.finfo(torch.float32).min)[:, None]


def _dispatch(
    module: Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> Any:
    return _handler.get()(module, query, key, value, attention_mask, options)


def _rule(
    mask_function: Callable[..., Tensor],
    allow_is_causal_skip: bool = False,
    local_size: int | None = None,
    **_: Any,
) -> MaskRule:
    # transformers decides from the same two arguments whether its own fused pass needs a mask.
    return MaskRule(mask_function, (local_size or math.inf) if allow_is_causal_skip else None)


AttentionInterface.register(_NAME, _dispatch)
AttentionMaskInterface.register(_NAME, _rule)


@contextmanager
def attention_by(anatomy: Anatomy, handler: Callable[..., Any]) -> Iterator[None]:
    """Within the block, replace the model's attention function with `handler`.

    It is called as `handler(module, query, key, value, rule, options)`, where `rule` is a
    `MaskRule` and `options` is a dict of the attention function's other keyword arguments.
    """
    with attention_named(anatomy, _NAME), ExitStack() as undo:
        undo.callback(_handler.reset, _handler.set(handler))
        yield


@contextmanager
def attention_named(anatomy: Anatomy, name: str) -> Iterator[None]:
    """Within the block, the model uses the attention function that has this registered name."""
    with ExitStack() as undo:
        config = anatomy.model.config
        undo.callback(setattr, config, "_attn_implementation", config._attn_implementation)
        config._attn_implementation = name
        # On Hopper GPUs torch prefers cuDNN, which takes a large part of a second to plan each new
        # shape. Nearly every batch here has one.
        cuda = torch.backends.cuda
        undo.callback(cuda.enable_cudnn_sdp, cuda.cudnn_sdp_enabled())
        cuda.enable_cudnn_sdp(False)
        yield


def can_fuse(options: dict[str, Any]) -> bool:
    """Return whether the options describe plain softmax attention, with no softcap or sinks."""
    return options.get("softcap") is None and options.get("s_aux") is None


def attention_scale(query: Tensor, options: dict[str, Any]) -> float:
    """Return the factor by which attention multiplies the products of queries and keys."""
    return float(options.get("scaling") or query.shape[-1] ** -0.5)


def _suits_flash(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Return whether CUDA's flash kernel can attend causally with these grouped heads.

    It needs half precision, small heads and an Ampere or later GPU. The efficient kernel takes no
    grouped heads, so torch would otherwise compute every score in memory.
    """
    mask, dropout, is_causal, is_grouped = None, 0.0, True, True
    inputs = torch.backends.cuda.SDPAParams(query, key, value, mask, dropout, is_causal, is_grouped)
    return torch.backends.cuda.can_use_flash_attention(inputs)


def causal_attention(query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
    """Return attention's output (batch, token, head, unit) for whole texts, without a mask.

    Like `masked_attention`, this uses torch's fused kernels in the precision of the inputs. Those
    kernels keep the scores in float32.
    """
    if suits_onednn_attention(query):
        attend = partial(onednn_causal_attention, scale=attention_scale(query, options))
        return torch.stack(list(map(attend, query, key, value)))
    n_groups = query.shape[1] // key.shape[1]
    if n_groups > 1 and query.is_cuda and not _suits_flash(query, key, value):
        key, value = (part.repeat_interleave(n_groups, 1) for part in (key, value))
    is_grouped = key.shape[1] != query.shape[1]
    output = scaled_dot_product_attention(
        query, key, value, is_causal=True, scale=options.get("scaling"), enable_gqa=is_grouped
    )
    return output.transpose(1, 2)


def masked_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, options: dict[str, Any]
) -> Tensor:
    """Return attention's output (batch, token, head, unit) under an additive `mask`."""
    n_lanes, n_heads, n_tokens, n_units = query.shape
    if (n_groups := n_heads // key.shape[1]) > 1 and query.is_cuda:
        # CUDA's kernel for masks takes no grouped heads. To treat a group's heads as further
        # tokens copies much less than to repeat the keys would.
        query = query.reshape(n_lanes, key.shape[1], -1, n_units)
        mask = mask.repeat(1, 1, n_groups, 1)
    is_grouped = key.shape[1] != query.shape[1]
    output = scaled_dot_product_attention(
        query, key, value, mask, scale=options.get("scaling"), enable_gqa=is_grouped
    )
    return output.reshape(n_lanes, n_heads, n_tokens, -1).transpose(1, 2)


def attention_with_weights(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, options: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    """Return attention's output (batch, token, head, unit) and weights (batch, head, token, key).

    Heads that share keys use one matrix product, whereas transformers would copy the keys.
    """
    n_lanes, n_heads, n_tokens, n_units = query.shape
    grouped, by_head = (n_lanes, key.shape[1], -1), (n_lanes, n_heads, n_tokens, -1)
    scaled = query.float() * attention_scale(query, options)
    scores = scaled.reshape(*grouped, n_units) @ key.float().mT
    weights = scores.view(by_head).add_(mask).softmax(-1)
    output = weights.view(*grouped, key.shape[2]) @ value.float()
    return output.view(by_head).transpose(1, 2).to(query.dtype), weights


def attention_in_strips(
    module: Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    rule: MaskRule,
    options: dict[str, Any],
    *,
    positions: Indices,
    on_weights: Callable[[Indices, Tensor], None],
) -> Tensor:
    """Run the model's eager attention on one sequence, a strip of query tokens at a time.

    Only the tokens at the sorted `positions` attend, and the others get an output of zero.
    `on_weights` is called with each strip's positions and its attention weights.
    """
    _, n_heads, n_tokens, _ = query.shape
    sources = torch.arange(n_tokens, device=query.device)[None]
    step = max(MAX_STRIP_SCORES // (n_heads * n_tokens), MIN_STRIP_TOKENS)
    # There are at least two strips, so that a short text shows whether a model can be split.
    step = min(step, math.ceil(n_tokens / 2))
    output = query.new_zeros(1, n_tokens, n_heads, value.shape[-1])
    # Start with the widest strip, so that the others can reuse its memory.
    for start in reversed(range(0, len(positions), step)):
        strip = positions[start : start + step]
        rows, seen = as_index(strip, query.device), slice(strip[-1] + 1)
        mask = rule.mask(sources[:, rows], sources[:, seen])
        arguments = query[:, :, rows], key[:, :, seen], value[:, :, seen], mask
        output[:, rows], weights = float32_attention(module, *arguments, **options)
        on_weights(strip, weights)
    return output
