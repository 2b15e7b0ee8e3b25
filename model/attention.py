"""Replace a model's attention function, while keeping its arithmetic and its mask.

The mask is passed as a rule on positions instead of a matrix, so memory is not quadratic in the
sequence length.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface

from fcdb.model.anatomy import Anatomy
from fcdb.model.precision import float32_attention

# The most attention scores that are held at once, over all heads.
MAX_SCORES = 2**24
MAX_STRIP_SCORES, MIN_STRIP_TOKENS = 2**22, 16
_NAME = "fcdb_replaced"
_handler: ContextVar[Callable[..., Any]] = ContextVar(_NAME)


@dataclass(frozen=True, eq=False)
class MaskRule:
    """A model's attention mask as a function of positions: causal, perhaps with a window."""

    function: Callable[..., Tensor]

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


AttentionInterface.register(_NAME, _dispatch)
AttentionMaskInterface.register(_NAME, lambda mask_function, **_: MaskRule(mask_function))


@contextmanager
def attention_by(anatomy: Anatomy, handler: Callable[..., Any]) -> Iterator[None]:
    """Within the block, replace the model's attention function with `handler`.

    It is called as `handler(module, query, key, value, rule, options)`, where `rule` is a
    `MaskRule` and `options` is a dict of the attention function's other keyword arguments.
    """
    with ExitStack() as undo:
        config = anatomy.model.config
        undo.callback(setattr, config, "_attn_implementation", config._attn_implementation)
        config._attn_implementation = _NAME
        undo.callback(_handler.reset, _handler.set(handler))
        yield


def can_fuse(options: dict[str, Any]) -> bool:
    """Return whether the options describe plain softmax attention, with no softcap or sinks."""
    return options.get("softcap") is None and options.get("s_aux") is None


def fused_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, options: dict[str, Any]
) -> Tensor:
    """Return attention's output (batch, token, head, unit) from torch's fused float32 kernel."""
    if (n_groups := query.shape[1] // key.shape[1]) > 1 and query.is_cuda:
        # Of CUDA's kernels for float32, only the unfused one takes grouped heads.
        key, value = (part.repeat_interleave(n_groups, 1) for part in (key, value))
    widened = (query.float(), key.float(), value.float())
    is_grouped = key.shape[1] != query.shape[1]
    output = scaled_dot_product_attention(
        *widened, mask, scale=options.get("scaling"), enable_gqa=is_grouped
    )
    return output.transpose(1, 2).to(query.dtype)


def attention_with_weights(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, options: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    """Return attention's output (batch, token, head, unit) and weights (batch, head, token, key).

    Heads that share keys use one matrix product, whereas transformers would copy the keys.
    """
    n_lanes, n_heads, n_tokens, n_units = query.shape
    grouped, by_head = (n_lanes, key.shape[1], -1), (n_lanes, n_heads, n_tokens, -1)
    scaled = query.float() * (options.get("scaling") or n_units**-0.5)
    scores = scaled.reshape(*grouped, n_units) @ key.float().mT
    weights = scores.view(by_head).add_(mask).softmax(-1)
    output = weights.view(*grouped, key.shape[2]) @ value.float()
    return output.view(by_head).transpose(1, 2).to(query.dtype), weights


def attention_in_strips(
    on_weights: Callable[[Module, slice, Tensor], None],
    module: Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    rule: MaskRule,
    options: dict[str, Any],
) -> tuple[Tensor, None]:
    """Run the model's eager attention on one sequence, a strip of query tokens at a time.

    `on_weights` is called with the module, each strip's slice of tokens and its attention weights.
    """
    _, n_heads, n_tokens, _ = query.shape
    positions = torch.arange(n_tokens, device=query.device)[None]
    step = max(MAX_STRIP_SCORES // (n_heads * n_tokens), MIN_STRIP_TOKENS)
    output = query.new_empty(1, n_tokens, n_heads, value.shape[-1])
    # Start with the widest strip, so that the others can reuse its memory.
    for start in reversed(range(0, n_tokens, step)):
        rows, seen = slice(start, min(start + step, n_tokens)), slice(start + step)
        mask = rule.mask(positions[:, rows], positions[:, seen])
        strip = (query[:, :, rows], key[:, :, seen], value[:, :, seen])
        output[:, rows], weights = float32_attention(module, *strip, mask, **options)
        on_weights(module, rows, weights)
    return output, None
