"""Running blocks on a flat list of tokens from many texts, with no padding.

Everything in a block but attention treats tokens one by one. So the tokens go through as a batch of
texts of length one, and attention is replaced by a function that regroups them. It calls the
model's own attention with the model's own mask, so sliding windows and softcaps hold.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import Module
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask

from fcdb.model.anatomy import Anatomy, first_output
from fcdb.model.precision import float32_attention, has_replaceable_attention
from fcdb.store.layout import Indices

_NAME = "fcdb_packed"
_handler: ContextVar[Callable[..., Any]] = ContextVar(_NAME)
AttentionInterface.register(_NAME, lambda *args, **kwargs: _handler.get()(*args, **kwargs))
AttentionMaskInterface.register(_NAME, eager_mask)

# What goes wrong when a model is not built as a fast method assumes.
DESIGN_FAULTS = (AttributeError, LookupError, RuntimeError, TypeError, ValueError)


def can_pack(anatomy: Anatomy) -> bool:
    """Whether attention can be replaced, and is all that mixes tokens."""
    return has_replaceable_attention(anatomy.model) and len(anatomy.attention) == len(
        anatomy.blocks
    )


@contextmanager
def attention_by(anatomy: Anatomy, handler: Callable[..., Any]) -> Iterator[None]:
    with ExitStack() as undo:
        config = anatomy.model.config
        undo.callback(setattr, config, "_attn_implementation", config._attn_implementation)
        config._attn_implementation = _NAME
        undo.callback(_handler.reset, _handler.set(handler))
        yield


def _record_arguments(anatomy: Anatomy, position_ids: Tensor) -> list[Any]:
    """What the model would pass to each block besides the states. No block runs."""
    recorded: list[Any] = []

    def skip(states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        recorded.append((args, kwargs))
        return states

    with ExitStack() as undo:
        for block in anatomy.blocks:
            # An instance's own `forward` is a hook of accelerate's, and must come back.
            own = vars(block).get("forward")
            undo.callback(
                *((setattr, block, "forward", own) if own else (delattr, block, "forward"))
            )
            block.forward = skip
        # Without a mask, transformers looks for texts joined end to end, and waits for the GPU.
        zeros = torch.zeros_like(position_ids)
        anatomy.forward(input_ids=zeros, attention_mask=zeros + 1, position_ids=position_ids)
    return recorded


def own_masks(anatomy: Anatomy, length: int) -> list[Tensor]:
    """Each block's mask (position, position) for one text. Blocks with one mask share it."""
    whole = _record_arguments(anatomy, torch.arange(max(length, 2), device=anatomy.device)[None])
    masks = [_mask_among([*args, *kwargs.values()]) for args, kwargs in whole]
    distinct = {id(mask): mask[0, 0] for mask in masks}
    return [distinct[id(mask)] for mask in masks]


class BlockCalls:
    """Calls blocks on tokens at these positions, or on the first so many of them."""

    def __init__(self, anatomy: Anatomy, positions: Indices) -> None:
        self._blocks, self._n_tokens = anatomy.blocks, len(positions)
        position_ids = torch.as_tensor(positions[:, None], device=anatomy.device)
        self._arguments = _record_arguments(anatomy, position_ids)

    def run(self, block: int, states: Tensor) -> Tensor:
        """From (token, unit) to the same."""

        def cut(value: Any) -> Any:
            if isinstance(value, tuple):
                return tuple(map(cut, value))
            by_token = isinstance(value, Tensor) and value.shape[:1] == (self._n_tokens,)
            return value[: len(states)] if by_token else value

        args, kwargs = self._arguments[block]
        kwargs = {name: cut(value) for name, value in kwargs.items()}
        return first_output(self._blocks[block](states[:, None], *cut(args), **kwargs))[:, 0]


class _Enough(Exception):
    """Leaves a block once its keys and values are known."""


def keys_and_values(
    anatomy: Anatomy, states: Tensor, positions: Indices
) -> list[tuple[Tensor, Tensor]]:
    """For each block, the keys and values (token, head, unit) of states (layer, token, unit)."""
    found = []

    def keep(_: Module, __: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> None:
        found.append((key[:, :, 0], value[:, :, 0]))
        raise _Enough

    calls = BlockCalls(anatomy, positions)
    with attention_by(anatomy, keep):
        for block in range(len(anatomy.blocks)):
            with suppress(_Enough):
                calls.run(block, states[block])
    return found


@dataclass(eq=False)
class Lane:
    """Tokens whose attention is computed together."""

    rows: Indices
    """Their places in the flat list, in rising order."""
    positions: Indices
    sees: NDArray[np.bool_]
    """(token, key): whether the two are in one text. The keys are `stored`, then the tokens."""
    stored: Indices
    """The places of positions 0, 1, ... among keys and values that were computed before."""
    _prepared: dict[Any, tuple[Tensor, ...]] = field(default_factory=dict)

    def prepared(self, mask: Tensor, device: torch.device) -> tuple[Tensor, ...]:
        """`rows`, `stored` and the lane's part of the model's mask (position, position)."""
        if (id(mask), device) not in self._prepared:
            columns = np.concatenate([np.arange(len(self.stored)), self.positions])
            rows, stored, queries, keys, sees = (
                torch.as_tensor(values, device=device)
                for values in (self.rows, self.stored, self.positions, columns, self.sees)
            )
            own = mask.to(device)[queries][:, keys].masked_fill(~sees, torch.finfo(mask.dtype).min)
            self._prepared[id(mask), device] = rows, stored, own
        return self._prepared[id(mask), device]


class PackedAttention:
    def __init__(
        self, anatomy: Anatomy, lanes: Sequence[Lane], context: Sequence[tuple[Tensor, Tensor]]
    ) -> None:
        self._anatomy, self._lanes, self._context = anatomy, lanes, context
        self._block_of = {module: block for block, module in anatomy.attention.items()}
        self._masks = own_masks(anatomy, max(int(lane.positions.max()) + 1 for lane in lanes))

    def installed(self) -> Any:
        return attention_by(self._anatomy, self._attend)

    def _attend(
        self, module: Module, query: Tensor, key: Tensor, value: Tensor, *_: Any, **kwargs: Any
    ) -> tuple[Tensor, None]:
        block, n_present = self._block_of[module], len(query)
        kwargs.pop("attention_mask", None)
        query, key, value = query[:, :, 0], key[:, :, 0], value[:, :, 0]
        output = query.new_empty(n_present, 1, query.shape[1], value.shape[2])
        for lane in self._lanes:
            if not (n := int(np.searchsorted(lane.rows, n_present))):
                continue
            rows, stored, mask = lane.prepared(self._masks[block], query.device)
            rows, mask = rows[:n], mask[None, None, :n, : len(stored) + n]
            keys, values = (
                torch.cat([earlier[stored], new[rows]])
                for earlier, new in zip(self._context[block], (key, value), strict=True)
            )
            by_head = (part.transpose(0, 1)[None] for part in (query[rows], keys, values))
            output[rows, 0] = float32_attention(module, *by_head, mask, **kwargs)[0][0]
        return output, None


def _mask_among(arguments: list[Any]) -> Tensor:
    [mask] = [value for value in arguments if isinstance(value, Tensor) and value.ndim == 4]
    return mask
