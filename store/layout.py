"""The offsets of stored values along the three ragged axes: token, pair and row.

The token axis has one entry for each stored token, the pair axis one for each attention weight, and
the row axis one for each readout of a run. An offset on such an axis is called a place.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fcdb.store.manifest import Tiling
from fcdb.store.sites import Capture

Indices = NDArray[np.int64]
Floats = NDArray[np.float32]

# The readouts that every run has. A study names others.
FIRST, LAST, MEAN = "first", "last", "mean"
# The ways to make one vector of some of a run's tokens.
POOLINGS = (MEAN, "max", FIRST, LAST)
# The `segment` of a token that belongs to the template, and not to the user's text.
TEMPLATE = "template"
# That of the tokens which an encoder needs around every text, such as [CLS] and [SEP].
SPECIAL = "special"
# The `token_id` of an imported token whose id was not given.
UNKNOWN_TOKEN = -1
VALUE_BYTES = 4
# Smaller chunks cost several times the CPU per byte.
MIN_CHUNK_BYTES = 2**19
# Attention grows with the square of length, so it bounds a partition as well as tokens do.
PAIRS_PER_TOKEN = 64


class Extent(NamedTuple):
    """An offset or a length on each of the three ragged axes: token, pair and row."""

    token: int = 0
    pair: int = 0
    row: int = 0

    def along(self, capture: Capture) -> int:
        """Return the component on the ragged axis of the array `capture`."""
        return int(getattr(self, capture.axis))

    def plus(self, other: "Extent") -> "Extent":
        return Extent(self.token + other.token, self.pair + other.pair, self.row + other.row)

    def minus(self, other: "Extent") -> "Extent":
        return Extent(self.token - other.token, self.pair - other.pair, self.row - other.row)

    def next_shard(self, tilings: dict[str, Tiling]) -> "Extent":
        """Return this offset rounded up to a shard boundary on every axis."""
        places = self._asdict().items()
        return Extent(*(round_up(place, tilings[axis].shard) for axis, place in places))


@dataclass(frozen=True)
class Partition:
    """The number and storage range of a batch of queries that is written and committed together.

    No two partitions share a shard.
    """

    number: int
    start: Extent
    size: Extent
    needs: tuple[int, ...] = ()
    """The earlier partitions that store prefixes which this partition's runs share."""

    @property
    def stop(self) -> Extent:
        return self.start.plus(self.size)

    def to_row(self) -> dict[str, Any]:
        starts = {f"{axis}_start": place for axis, place in self.start._asdict().items()}
        sizes = {f"n_{axis}s": length for axis, length in self.size._asdict().items()}
        return {"partition": self.number, **starts, **sizes, "needs": self.needs}

    @classmethod
    def from_row(cls, row: dict[str, Any]) -> Self:
        start = Extent(*(row[f"{axis}_start"] for axis in Extent._fields))
        size = Extent(*(row[f"n_{axis}s"] for axis in Extent._fields))
        return cls(row["partition"], start, size, tuple(row.get("needs", ())))


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def choose_tilings(width: int, n_heads: int, partition_tokens: int) -> dict[str, Tiling]:
    """Return the chunk and shard lengths of each ragged axis, by the axis's name.

    Chunks hold about 0.5 MB, and shards about a partition of `partition_tokens` tokens. `width` is
    the number of values per token, and `n_heads` the number per pair of tokens.
    """

    def tiling(values_per_entry: int, shard: int) -> Tiling:
        entries = -(-MIN_CHUNK_BYTES // (values_per_entry * VALUE_BYTES))
        chunk = min(1 << (entries - 1).bit_length(), shard)
        return Tiling(chunk, round_up(shard, chunk))

    return {
        "token": tiling(width, partition_tokens),
        "pair": tiling(n_heads, partition_tokens * PAIRS_PER_TOKEN // 2),
        "row": tiling(width, max(partition_tokens // 4, 1)),
    }


def n_pairs(n_tokens: Any) -> Any:
    """Return how many attention weights one head gives a text of this length.

    >>> n_pairs(3)
    6
    """
    return n_tokens * (n_tokens + 1) // 2


def ranges(starts: ArrayLike, lengths: ArrayLike) -> Indices:
    """Return several ranges of integers, end to end.

    >>> ranges([10, 0], [2, 3]).tolist()
    [10, 11, 0, 1, 2]
    """
    counts = np.asarray(lengths, np.int64)
    shifts = np.asarray(starts, np.int64) - (np.cumsum(counts) - counts)
    return np.asarray(np.arange(counts.sum()) + np.repeat(shifts, counts))


def common_length(first: Indices, second: Indices) -> int:
    """Return the length of the common prefix of two arrays."""
    n = min(len(first), len(second))
    differing = np.flatnonzero(first[:n] != second[:n])
    return int(differing[0]) if len(differing) else n


def token_places(run: Any) -> Indices:
    """Return the offset on the token axis of each token of a run, given its row of `runs`."""
    return ranges(run.path_starts, run.path_lengths)


def pair_places(run: Any) -> Indices:
    """Return the offsets of a run's attention weights, in the order of `np.tril_indices`.

    `run` is its row of `runs`, and the offsets are on the pair axis.
    """
    ends = np.cumsum(run.path_lengths)
    return ranges(run.path_pair_starts, np.diff(n_pairs(ends), prepend=0))


def mean_positions(segments: Sequence[str], *, skip_first: bool = True) -> Indices:
    """Return the positions that `mean` averages: those outside the template, except position 0.

    `segments` has the segment name of each of a run's tokens. The first state's norm is often tens
    of times the others', and would swamp them, so it is used only if the text has no other token.
    Without `skip_first`, it counts like any other.

    >>> mean_positions(["prompt", "prompt", "template", "answer"]).tolist()
    [1, 3]
    """
    is_own = np.array([segment != TEMPLATE for segment in segments], bool)
    return np.flatnonzero(in_mean(is_own, np.array([len(is_own)])) if skip_first else is_own)


def in_mean(is_own: NDArray[np.bool_], lengths: Indices) -> NDArray[np.bool_]:
    """Return a mask of the tokens at `mean_positions`, for runs of these `lengths` end to end.

    `is_own` marks the tokens outside the template.
    """
    lengths, chosen = lengths[lengths > 0], is_own.copy()
    firsts = np.cumsum(lengths) - lengths
    chosen[firsts] &= np.add.reduceat(is_own, firsts, dtype=np.int64) == 1
    return chosen
