"""Finding the stored tokens with which a new run begins, so that they are stored once."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fcdb.model.token_tree import common_length
from fcdb.store.layout import Indices

# Sharing fewer tokens saves little, scatters a run on disk and ties partitions together.
MIN_SHARED_TOKENS = 16
# The least recently used segments are forgotten beyond this, so memory does not grow with a corpus.
MAX_REMEMBERED_TOKENS = 2**21
_TOKENS_OF_OVERHEAD = 64


class Segment(NamedTuple):
    """Tokens of a run that lie side by side in the store. A run is a path of segments."""

    start: int
    length: int
    pair_start: int
    """Where its tokens' attention weights start, or -1 if they are not all kept."""


_ROOT = Segment(-1, 0, -1)
# Where the parent starts, how much of it comes before, and the first tokens after that.
_Key = tuple[int, int, bytes]


class PrefixTree:
    """A segment is never split: a run may take only its first tokens, and branch off there."""

    def __init__(self) -> None:
        self._segments = OrderedDict[_Key, tuple[Segment, Indices]]()
        self._size = 0

    def longest_prefix(self, token_ids: Sequence[int]) -> list[Segment]:
        """Return a path that holds the first tokens. Each step has `MIN_SHARED_TOKENS` or more."""
        if len(token_ids) < MIN_SHARED_TOKENS:
            return []
        path, rest = [_ROOT], np.array(token_ids, np.int64)
        while found := self._segments.get(_key(path[-1], rest)):
            segment, its_ids = found
            path.append(segment._replace(length=common_length(rest, its_ids)))
            rest = rest[path[-1].length :]
        return path[1:]

    def remember(self, token_ids: Sequence[int], path: Sequence[Segment]) -> None:
        """Note where these tokens are stored."""
        if len(token_ids) < MIN_SHARED_TOKENS:
            return
        keys, parent, rest = [], _ROOT, np.array(token_ids, np.int64)
        for segment in path:
            if min(segment.length, len(rest)) < MIN_SHARED_TOKENS:
                break
            keys.append(key := _key(parent, rest))
            if key not in self._segments:
                self._segments[key] = segment, rest[: segment.length].copy()
                self._size += segment.length + _TOKENS_OF_OVERHEAD
            parent, rest = segment, rest[segment.length :]
        for key in reversed(keys):  # So that a parent outlives its children.
            self._segments.move_to_end(key)
        while self._size > MAX_REMEMBERED_TOKENS:
            _, (forgotten, _) = self._segments.popitem(last=False)
            self._size -= forgotten.length + _TOKENS_OF_OVERHEAD


def _key(parent: Segment, rest: Indices) -> _Key:
    return parent.start, parent.length, rest[:MIN_SHARED_TOKENS].tobytes()
