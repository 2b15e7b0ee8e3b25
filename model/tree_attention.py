"""Attention for one forward pass over some nodes of a token tree.

Neighbouring nodes are grouped into lanes. Each lane is one batch entry of the attention call, and
is given only the keys that its nodes can attend to.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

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
    fused_attention,
)
from fcdb.model.hardware import upload
from fcdb.model.hooks import Collector
from fcdb.model.inputs import KeysAndValues, TokenTree
from fcdb.model.precision import float32_attention
from fcdb.store.layout import Indices, ranges

# Pairs of (limit on the tokens' mean position, lane length); the first that fits applies. Long
# lanes waste work on other texts' keys if texts are short. Short lanes copy the keys more often if
# texts are long.
LANE_LENGTHS = ((64, 32), (1024, 64), (math.inf, 256))
MIN_LANE = 16
# Padding may multiply a lane's keys by this much.
MAX_KEY_PADDING = 1.5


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


def make_lanes(tree: TokenTree, nodes: Indices, n_heads: int) -> Iterator[Lanes]:
    """Split sorted `nodes` into lanes of neighbouring nodes, and yield batches of similar lanes.

    Lanes are added to a batch until it would need more than `MAX_SCORES` attention scores.
    """
    if not len(nodes):
        return
    positions = tree.positions[nodes]
    length = next(n for limit, n in LANE_LENGTHS if positions.mean() <= limit)
    affordable = MAX_SCORES // (n_heads * (int(positions.max()) + 1))
    length = min(length, max(affordable, MIN_LANE), len(nodes))
    padded = np.pad(nodes, (0, -len(nodes) % length), "edge").reshape(-1, length)
    batch: list[Lanes] = []
    for lane in sorted((_lane(tree, row) for row in padded), key=lambda lane: -lane.keys.size):
        n_keys = batch[0].keys.size if batch else 0
        is_full = (len(batch) + 1) * length * n_keys * n_heads > MAX_SCORES
        if batch and (is_full or n_keys > MAX_KEY_PADDING * lane.keys.size):
            yield _stacked(batch)
            batch = []
        batch.append(lane)
    yield _stacked(batch)


def _lane(tree: TokenTree, nodes: Indices) -> Lanes:
    owners, positions = tree.owners[nodes], tree.positions[nodes]
    if owners[0] == owners[-1]:  # The lane lies within one text, so its keys are a prefix.
        at = np.arange(positions[-1] + 1, dtype=np.int32)  # int32 compares twice as fast.
        keys = tree.path(owners[0])[: len(at)]
        return Lanes(nodes[None], keys[None], at[None], (at <= at[positions, None])[None])
    is_last = np.append(owners[1:] != owners[:-1], True)
    lengths = positions[is_last] + 1
    on_paths = tree.paths[ranges(tree.offsets[owners[is_last]], lengths)]
    at = ranges(0 * lengths, lengths)
    # A node has one position, so this sorts by position and finds the distinct nodes together.
    _, firsts, columns = np.unique((at << 32) + on_paths, return_index=True, return_inverse=True)
    is_on_path = np.zeros((len(lengths), len(firsts)), bool)
    is_on_path[np.repeat(np.arange(len(lengths)), lengths), columns] = True
    sees = is_on_path[np.cumsum(is_last) - is_last] & (at[firsts] <= positions[:, None])
    return Lanes(nodes[None], on_paths[firsts][None], at[firsts][None], sees[None])


def _stacked(lanes: list[Lanes]) -> Lanes:
    """Pad single lanes and stack them into a batch. The first must have the most keys."""
    sees = np.zeros((len(lanes), *lanes[0].sees.shape[1:]), bool)
    keys, positions = np.empty((2, len(lanes), sees.shape[2]), np.int64)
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
        anatomy, in_order = collector.anatomy, np.sort(nodes)
        self._collector, self._context, self._is_fused = collector, context, fused
        self._block_of = {module: block for block, module in anatomy.attention.items()}
        self._n_rows, self._n_held = len(nodes), len(held)
        available = np.concatenate([held, nodes])
        order = np.argsort(available)

        def places_of(some: Indices) -> Indices:
            return order[np.searchsorted(available, some, sorter=order)]

        # Batch separately the rows whose weights are read, so the others can use the fused kernel.
        self._batches = [
            _Batch(
                collector, lanes, places_of(lanes.nodes) - len(held), places_of(lanes.keys), kept
            )
            for kept in (False, True)
            for some in [in_order[collector.needs_weights[in_order] == kept]]
            for lanes in make_lanes(collector.tree, some, anatomy.shape.n_heads)
        ]
        computed = np.concatenate([batch.rows.ravel() for batch in self._batches])
        self._row_order = upload(np.unique(computed, return_index=True)[1], anatomy.device)
        self._to_hold = upload(places_of(to_hold), anatomy.device)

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
        block, n_present, device = self._block_of[module], len(query), query.device
        query, key, value = (part[:, :, 0] for part in (query, key, value))
        if n_absent := self._n_rows - n_present:  # These rows join at a later block.
            query, key, value = (pad(x, (0, 0, 0, 0, 0, n_absent)) for x in (query, key, value))
        if self._n_held:
            pairs = zip(self._context[block], (key, value), strict=True)
            key, value = (torch.cat(pair) for pair in pairs)
        to_hold = self._to_hold.to(device)
        self._context[block : block + 1] = [(key[to_hold], value[to_hold])]

        outputs = []
        for batch in self._batches:
            arguments = batch.arguments(query, key, value, rule)
            is_kept = batch.take_weights and block in self._collector.attention_blocks_read
            weights = None
            if not self._is_fused or not can_fuse(options):
                output, weights = float32_attention(module, *arguments, **options)
            elif is_kept:
                output, weights = attention_with_weights(*arguments, options)
            else:
                output = fused_attention(*arguments, options)
            if batch.take_weights and weights is not None:
                batch.take_weights(block, weights)
            outputs.append(output.flatten(0, 1))
        rows = self._row_order[:n_present].to(device)
        return torch.cat(outputs).index_select(0, rows)[:, None], None


class _Batch:
    """A `Lanes` batch on the device. `rows` and `keys` index the pass's queries and keys.

    `is_kept` says whether its attention weights are to be stored.
    """

    def __init__(
        self, collector: Collector, lanes: Lanes, rows: Indices, keys: Indices, is_kept: bool
    ) -> None:
        self.rows, device = rows, collector.anatomy.device
        self._rows, self._keys = upload(rows, device), upload(keys, device)
        positions = collector.tree.positions[lanes.nodes]
        self._for_mask = [upload(x, device) for x in (positions, lanes.key_positions, lanes.sees)]
        self._masks: dict[MaskRule, Tensor] = {}
        sees = lanes.sees.reshape(rows.size, -1).__getitem__
        self.take_weights = (
            collector.attention_reader(lanes.nodes.ravel(), sees) if is_kept else None
        )

    def arguments(
        self, query: Tensor, key: Tensor, value: Tensor, rule: MaskRule
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the query, key and value as (lane, head, token, unit), and the mask."""

        def by_lane(values: Tensor, places: Tensor) -> Tensor:
            flat: Tensor = values.index_select(0, places.to(values.device).flatten())
            return flat.view(*places.shape, *values.shape[1:]).transpose(1, 2)

        if rule not in self._masks:
            self._masks[rule] = rule.mask(*self._for_mask)
        mask = self._masks[rule].to(query.device)
        return (
            by_lane(query, self._rows),
            by_lane(key, self._keys),
            by_lane(value, self._keys),
            mask,
        )
