"""Grouping a pass's tokens for attention, so that each meets few keys that it may not see."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fcdb.model.attention import MAX_SCORES
from fcdb.model.token_tree import TokenTree
from fcdb.store.layout import Indices, ranges

# A lane of short texts wastes work on their neighbours' keys. One of a long text copies its keys.
# The first pair whose limit covers the tokens' mean position gives a lane's length.
LANE_LENGTHS = ((64, 32), (1024, 64), (math.inf, 256))
MIN_LANE = 16
# Padding may multiply a lane's keys by this much.
MAX_KEY_PADDING = 1.5


@dataclass(frozen=True, eq=False)
class Lanes:
    """A batch for attention. A lane is some neighbouring nodes, with every key that any sees."""

    nodes: Indices
    """(lane, token). A short lane repeats its last node."""
    keys: Indices
    """(lane, key): nodes, in order of position. A short lane repeats its last."""
    key_positions: Indices
    sees: NDArray[np.bool_]
    """(lane, token, key): whether the key is the token itself, or before it in its text."""


def make_lanes(tree: TokenTree, nodes: Indices, n_heads: int) -> Iterator[Lanes]:
    """Yield batches that hold these nodes, which are in order."""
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
    if owners[0] == owners[-1]:  # Most lanes of a long text, whose keys are its path so far.
        at = np.arange(positions[-1] + 1, dtype=np.int32)  # It compares twice as fast.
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
    """Join single lanes, of which the first has the most keys."""
    sees = np.zeros((len(lanes), *lanes[0].sees.shape[1:]), bool)
    keys, positions = np.empty((2, len(lanes), sees.shape[2]), np.int64)
    for n, lane in enumerate(lanes):
        size = lane.keys.size
        keys[n], positions[n] = lane.keys[0, -1], lane.key_positions[0, -1]
        keys[n, :size], positions[n, :size] = lane.keys[0], lane.key_positions[0]
        sees[n, :, :size] = lane.sees[0]
    return Lanes(np.concatenate([lane.nodes for lane in lanes]), keys, positions, sees)
