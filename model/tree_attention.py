"""Attention for one forward pass over some nodes of a token tree.

A text that the pass mostly computes is attended whole, by a causal kernel that needs no mask. The
other nodes, such as those after a long shared prefix, are grouped into lanes of neighbours. Each
lane is one batch entry of a masked call, and is given only the keys that its nodes can attend to.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import Module
from torch.nn.functional import pad

from fcdb.model.attention import (
    MAX_SCORES,
    MaskRule,
    attention_with_weights,
    can_fuse,
    causal_attention,
    masked_attention,
)
from fcdb.model.hardware import as_index, take_rows, upload
from fcdb.model.hooks import Collector
from fcdb.model.inputs import KeysAndValues, TokenTree
from fcdb.model.precision import float32_attention
from fcdb.store.layout import Indices, ranges, round_up

# Pairs of (limit on the tokens' mean position, lane length); the first that fits applies. Long
# lanes waste work on other texts' keys if texts are short. Short lanes copy the keys more often if
# texts are long.
LANE_LENGTHS = ((64, 32), (1024, 64), (4096, 256), (math.inf, 1024))
MIN_LANE = 16
# CUDA's kernels copy a mask whose rows are not a multiple of this.
KEY_MULTIPLE = 8
# A fused kernel holds no scores, but its mask takes as much memory as this many heads' scores.
HEADS_PER_MASK = 4
# Padding may multiply a text's or a lane's keys by this much. On a GPU, few calls matter more.
MAX_CPU_PADDING, MAX_GPU_PADDING = 1.2, 2
# At these lengths, torch's causal kernel for CPUs computes the whole square, and lanes are faster.
LENGTHS_FOR_CPU_LANES = range(65, 512)


def whole_texts(
    tree: TokenTree, nodes: Indices, window: float, on_cpu: bool
) -> tuple[list[Indices], Indices]:
    """Split sorted `nodes` into batches of texts for a causal kernel, and the remaining nodes.

    Each batch has the nodes (text, position) of whole texts of similar length, padded on the right.
    A text qualifies if it is no longer than `window`, and at least half of it is among `nodes`. Its
    other tokens are attended again, which then costs no more than a mask would.
    """
    _, firsts, counts = np.unique(tree.owners[nodes], return_index=True, return_counts=True)
    lasts = nodes[firsts + counts - 1]
    lengths = tree.positions[lasts] + 1
    qualifies = (2 * counts >= lengths) & (lengths <= window)
    if on_cpu:
        qualifies &= ~np.isin(lengths, LENGTHS_FOR_CPU_LANES)
    max_padding = MAX_CPU_PADDING if on_cpu else MAX_GPU_PADDING
    waiting = np.flatnonzero(qualifies)
    batches = []
    while len(waiting):
        longest = lengths[waiting].max()
        is_similar = max_padding * lengths[waiting] >= longest
        texts, waiting = waiting[is_similar, None], waiting[~is_similar]
        positions = np.minimum(np.arange(longest), lengths[texts] - 1)
        batches.append(tree.nodes_at(tree.owners[lasts[texts]], positions))
    return batches, nodes[~np.repeat(qualifies, counts)]


@dataclass(frozen=True, eq=False)
class Lanes:
    """The query nodes, key nodes and mask for one batched call of attention.

    A node is a token of the `TokenTree`. A lane is one entry of the batch: some neighbouring nodes,
    with all the keys that they can attend to.
    """

    nodes: Indices
    """The query nodes (lane, token). A short lane is padded with its last node."""
    keys: Indices
    """The key nodes (lane, key), sorted by position and padded with the last."""
    key_positions: Indices
    sees: NDArray[np.bool_]
    """A mask (lane, token, key) of the keys at or before each token in its own text."""


def make_lanes(
    tree: TokenTree, nodes: Indices, n_heads: int, window: float, on_cpu: bool
) -> Iterator[Lanes]:
    """Split sorted `nodes` into lanes of neighbouring nodes, and yield batches of similar lanes.

    Lanes are added to a batch until it would need more than `MAX_SCORES` attention scores. They
    leave out the keys that are `window` or more positions before all of their nodes.
    """
    if not len(nodes):
        return
    positions = tree.positions[nodes]
    length = next(n for limit, n in LANE_LENGTHS if positions.mean() <= limit)
    longest = int(positions.max()) + 1
    reach = int(min(longest, window))
    affordable = MAX_SCORES // (n_heads * round_up(min(longest, reach + length), KEY_MULTIPLE))
    length = min(length, max(affordable, MIN_LANE), len(nodes))
    padded = np.pad(nodes, (0, -len(nodes) % length), "edge").reshape(-1, length)
    batch: list[Lanes] = []
    max_padding = MAX_CPU_PADDING if on_cpu else MAX_GPU_PADDING
    lanes = (_lane(tree, row, reach) for row in padded)
    for lane in sorted(lanes, key=lambda lane: -lane.keys.size):
        n_keys = round_up(batch[0].keys.size, KEY_MULTIPLE) if batch else 0
        is_full = (len(batch) + 1) * length * n_keys * n_heads > MAX_SCORES
        if batch and (is_full or n_keys > max_padding * lane.keys.size + KEY_MULTIPLE):
            yield _stacked(batch)
            batch = []
        batch.append(lane)
    yield _stacked(batch)


def _lane(tree: TokenTree, nodes: Indices, reach: int) -> Lanes:
    owners, positions = tree.owners[nodes], tree.positions[nodes]
    if owners[0] == owners[-1]:  # The lane lies within one text, so its keys are consecutive.
        first, stop = max(positions[0] + 1 - reach, 0), positions[-1] + 1
        at = np.arange(first, stop, dtype=np.int32)  # int32 compares twice as fast.
        keys = tree.path(owners[0])[first:stop]
        sees = at <= positions.astype(np.int32)[:, None]
        return Lanes(nodes[None], keys[None], at[None], sees[None])
    is_last = np.append(owners[1:] != owners[:-1], True)
    firsts = (positions[np.roll(is_last, 1)] + 1 - reach).clip(0)
    lengths = positions[is_last] + 1 - firsts
    on_paths = tree.paths[ranges(tree.offsets[owners[is_last]] + firsts, lengths)]
    at = ranges(firsts, lengths)
    # A node has one position, so this sorts by position and finds the distinct nodes together.
    _, distinct, columns = np.unique((at << 32) + on_paths, return_index=True, return_inverse=True)
    is_on_path = np.zeros((len(lengths), len(distinct)), bool)
    is_on_path[np.repeat(np.arange(len(lengths)), lengths), columns] = True
    sees = is_on_path[np.cumsum(is_last) - is_last] & (at[distinct] <= positions[:, None])
    return Lanes(nodes[None], on_paths[distinct][None], at[distinct][None], sees[None])


def _stacked(lanes: list[Lanes]) -> Lanes:
    """Pad single lanes and stack them into a batch. The first must have the most keys."""
    n_keys = round_up(lanes[0].keys.size, KEY_MULTIPLE)
    sees = np.zeros((len(lanes), lanes[0].nodes.size, n_keys), bool)
    keys, positions = np.empty((2, len(lanes), n_keys), np.int64)
    for n, lane in enumerate(lanes):
        size = lane.keys.size
        keys[n], positions[n] = lane.keys[0, -1], lane.key_positions[0, -1]
        keys[n, :size], positions[n, :size] = lane.keys[0], lane.key_positions[0]
        sees[n, :, :size] = lane.sees[0]
    return Lanes(np.concatenate([lane.nodes for lane in lanes]), keys, positions, sees)


class TreeAttention:
    """The attention function for one pass whose rows are the tree's `nodes`.

    `context` has each block's keys and values for the earlier nodes `held`. As each block runs, its
    entry is replaced with the keys and values of the nodes `to_hold`, for the next pass.
    """

    def __init__(
        self,
        collector: Collector,
        nodes: Indices,
        context: KeysAndValues,
        held: Indices,
        to_hold: Indices,
        *,
        fused: bool,
    ) -> None:
        self._collector, self._context, self._is_fused = collector, context, fused
        self._block_of = {module: block for block, module in collector.anatomy.attention.items()}
        self._nodes, self._n_held = nodes, len(held)
        self._available = np.concatenate([held, nodes])
        self._order = np.argsort(self._available)
        # A slice would be a view, and would keep every key of the pass in memory.
        self._to_hold = upload(self._places_of(to_hold), collector.anatomy.device)
        self._plans: dict[_BlockKind, tuple[list[_Call], slice | Tensor]] = {}

    def __call__(
        self,
        module: Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        rule: MaskRule,
        options: dict[str, Any],
    ) -> tuple[Tensor, None]:
        """Return attention's output (row, 1, head, unit) for inputs of (row, head, 1, unit)."""
        block, n_present = self._block_of[module], len(query)
        query, key, value = (part[:, :, 0] for part in (query, key, value))
        if n_absent := len(self._nodes) - n_present:  # These rows join at a later block.
            query, key, value = (pad(x, (0, 0, 0, 0, 0, n_absent)) for x in (query, key, value))
        if self._n_held:
            pairs = zip(self._context[block], (key, value), strict=True)
            key, value = (torch.cat(pair) for pair in pairs)
        held = take_rows(key, self._to_hold), take_rows(value, self._to_hold)
        self._context[block : block + 1] = [held]

        is_read = block in self._collector.attention_blocks_read
        kind = _BlockKind(rule, self._is_fused and can_fuse(options), is_read)
        if kind not in self._plans:
            self._plans[kind] = self._plan(kind)
        calls, row_order = self._plans[kind]
        inputs = _Inputs(block, module, query, key, value, options)
        outputs = [output.flatten(0, 1) for call in calls for output in call(inputs)]
        joined = torch.cat(outputs) if len(outputs) > 1 else outputs[0]
        return take_rows(joined, row_order)[:n_present, None], None

    def _plan(self, kind: "_BlockKind") -> tuple[list["_Call"], slice | Tensor]:
        """Return the attention calls for a kind of block, and where each row is in their output."""
        collector, nodes = self._collector, np.sort(self._nodes)
        tree, device, window = collector.tree, collector.anatomy.device, kind.rule.window
        n_heads, calls, rows = collector.anatomy.shape.n_heads, list[_Call](), []
        on_cpu = device.type == "cpu"

        def add_lanes(some: Indices, n_heads: int, window: float, *, is_kept: bool) -> None:
            for lanes in make_lanes(tree, some, n_heads, window, on_cpu):
                rows.append(self._places_of(lanes.nodes.ravel()) - self._n_held)
                keys = self._places_of(lanes.keys.ravel())
                calls.append(_MaskedCall(collector, lanes, rows[-1], keys, kind, is_kept))

        # The rows whose weights are read are batched apart, so the others can use a fused kernel.
        is_kept = collector.needs_weights[nodes] & kind.is_read
        add_lanes(nodes[is_kept], n_heads, math.inf, is_kept=True)
        others, texts = nodes[~is_kept], list[Indices]()
        if kind.is_fused and window:
            texts, others = whole_texts(tree, others, window, on_cpu)
        cost = min(n_heads, HEADS_PER_MASK) if kind.is_fused else n_heads
        add_lanes(others, cost, window or math.inf, is_kept=False)
        if texts:
            keys = self._places_of(np.concatenate([batch.ravel() for batch in texts]))
            # A token of an earlier pass has no query here, and its output is not used.
            rows.append(keys - self._n_held)
            calls.append(_CausalCall([batch.shape for batch in texts], rows[-1], keys, device))
        # Padding repeats a text's last token, whose first output is the right one.
        distinct, firsts = np.unique(np.concatenate(rows), return_index=True)
        return calls, as_index(firsts[distinct >= 0], device)

    def _places_of(self, nodes: Indices) -> Indices:
        """Return each node's index among the keys: the held ones, then those of this pass."""
        return self._order[np.searchsorted(self._available, nodes, sorter=self._order)]


class _BlockKind(NamedTuple):
    """What decides how a block's attention is computed. Blocks of one kind share a plan."""

    rule: MaskRule
    is_fused: bool
    is_read: bool
    """Whether any of the block's attention weights are stored."""


class _Inputs(NamedTuple):
    """The arguments of one block's attention. Its tensors are (row, head, unit)."""

    block: int
    module: Module
    query: Tensor
    key: Tensor
    value: Tensor
    options: dict[str, Any]

    def gathered(self, rows: slice | Tensor, keys: slice | Tensor) -> list[Tensor]:
        """Return the queries at `rows`, and the keys and the values at `keys`."""
        return [take_rows(self.query, rows), take_rows(self.key, keys), take_rows(self.value, keys)]


# Computes attention for some rows, and returns its outputs as batches (lane, token, head, unit).
_Call = Callable[[_Inputs], list[Tensor]]


def _as_batch(values: Tensor, n_lanes: int) -> Tensor:
    """View the rows (lane and token, head, unit) as (lane, head, token, unit)."""
    return torch.unflatten(values, 0, (n_lanes, -1)).transpose(1, 2)


class _CausalCall:
    """Attention for batches of whole texts, of the (text, position) sizes in `shapes`.

    `rows` and `keys` index the pass's queries and keys, for all of the batches end to end.
    """

    def __init__(
        self, shapes: list[tuple[int, ...]], rows: Indices, keys: Indices, device: torch.device
    ) -> None:
        self._shapes = shapes
        self._rows, self._keys = as_index(rows.clip(0), device), as_index(keys, device)

    def __call__(self, inputs: _Inputs) -> list[Tensor]:
        sizes = [math.prod(shape) for shape in self._shapes]
        parts = (part.split(sizes) for part in inputs.gathered(self._rows, self._keys))
        outputs = []
        for (n_texts, _), *batch in zip(self._shapes, *parts, strict=True):
            query, key, value = (_as_batch(part, n_texts) for part in batch)
            outputs.append(causal_attention(query, key, value, inputs.options))
        return outputs


class _MaskedCall:
    """Attention for a batch of lanes. `rows` and `keys` index the pass's queries and keys.

    `is_kept` says whether the attention weights are to be stored.
    """

    def __init__(
        self,
        collector: Collector,
        lanes: Lanes,
        rows: Indices,
        keys: Indices,
        kind: _BlockKind,
        is_kept: bool,
    ) -> None:
        device, self._is_fused = collector.anatomy.device, kind.is_fused
        self._rows, self._keys = as_index(rows, device), as_index(keys, device)
        positions = collector.tree.positions[lanes.nodes]
        for_mask = (upload(x, device) for x in (positions, lanes.key_positions, lanes.sees))
        self._mask = kind.rule.mask(*for_mask)
        sees = lanes.sees.reshape(rows.size, -1).__getitem__
        self._keep = collector.attention_reader(lanes.nodes.ravel(), sees) if is_kept else None

    def __call__(self, inputs: _Inputs) -> list[Tensor]:
        gathered = inputs.gathered(self._rows, self._keys)
        query, key, value = (_as_batch(part, len(self._mask)) for part in gathered)
        if self._is_fused and not self._keep:
            self._mask = self._mask.to(query)  # Once converted, it serves the later blocks too.
            return [masked_attention(query, key, value, self._mask, inputs.options)]
        arguments = query, key, value, self._mask.to(query.device)
        if self._is_fused:
            output, weights = attention_with_weights(*arguments, inputs.options)
        else:
            output, weights = float32_attention(inputs.module, *arguments, **inputs.options)
        if self._keep:
            self._keep(inputs.block, weights)
        return [output]
