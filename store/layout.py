"""Where every number lives: the three arrays and the arithmetic of their ragged axes."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from fcdb.store.manifest import Shape, Tiling

Indices = NDArray[np.int64]
Floats = NDArray[np.float32]

READOUTS = ("answer", "end")
VALUE_BYTES = 4
# Smaller chunks cost several times the CPU per byte.
MIN_CHUNK_BYTES = 2**19
# Attention grows with the square of length, so it bounds a partition as well as tokens do.
PAIRS_PER_TOKEN = 64


@dataclass(frozen=True)
class Variable:
    name: str
    dims: tuple[str, str, str]
    ragged: str
    doc: str

    @property
    def axis(self) -> int:
        return self.dims.index(self.ragged)

    def shape(self, model: Shape, length: int) -> tuple[int, ...]:
        """The array's shape when its ragged axis is `length` long."""
        sizes = {
            "layer": model.n_layers + 1,
            "unit": model.n_units,
            "block": len(model.attention_blocks),
            "head": model.n_heads,
            self.ragged: length,
        }
        return tuple(sizes[dim] for dim in self.dims)

    def n_bytes(self, model: Shape, length: int) -> int:
        return prod(self.shape(model, length)) * VALUE_BYTES


HIDDEN = Variable(
    "hidden",
    ("layer", "token", "unit"),
    ragged="token",
    doc="The residual stream entering each block, then leaving the last, before the final norm.",
)
ATTENTION = Variable(
    "attention",
    ("block", "head", "pair"),
    ragged="pair",
    doc="Each token's attention weights on itself and on every earlier token, row after row.",
)
READOUT = Variable(
    "readout",
    ("layer", "row", "unit"),
    ragged="row",
    doc="A dense copy of `hidden` at the read positions.",
)
VARIABLES = (HIDDEN, ATTENTION, READOUT)


class Extent(NamedTuple):
    """A place or a length on each of the three ragged axes."""

    token: int = 0
    pair: int = 0
    row: int = 0

    def along(self, variable: Variable) -> int:
        return int(getattr(self, variable.ragged))

    def plus(self, other: "Extent") -> "Extent":
        return Extent(*(mine + theirs for mine, theirs in zip(self, other, strict=True)))

    def next_shard(self, tilings: dict[str, Tiling]) -> "Extent":
        """The first shard boundary at or after this place, on every axis."""
        places = self._asdict().items()
        return Extent(*(round_up(place, tilings[axis].shard) for axis, place in places))


@dataclass(frozen=True)
class Partition:
    """Queries that are written and committed together. They own whole shards."""

    number: int
    start: Extent
    size: Extent

    @property
    def stop(self) -> Extent:
        return self.start.plus(self.size)

    def to_row(self) -> dict[str, int]:
        starts = {f"{axis}_start": place for axis, place in self.start._asdict().items()}
        sizes = {f"n_{axis}s": length for axis, length in self.size._asdict().items()}
        return {"partition": self.number} | starts | sizes

    @classmethod
    def from_row(cls, row: dict[str, int]) -> Self:
        start = Extent(*(row[f"{axis}_start"] for axis in Extent._fields))
        return cls(row["partition"], start, Extent(*(row[f"n_{axis}s"] for axis in Extent._fields)))


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def choose_tilings(model: Shape, partition_tokens: int) -> dict[str, Tiling]:
    """Chunks of one layer and about half a megabyte, in shards of about one partition."""

    def tiling(values_per_entry: int, shard: int) -> Tiling:
        entries = -(-MIN_CHUNK_BYTES // (values_per_entry * VALUE_BYTES))
        chunk = min(1 << (entries - 1).bit_length(), shard)
        return Tiling(chunk, round_up(shard, chunk))

    return {
        "token": tiling(model.n_units, partition_tokens),
        "pair": tiling(model.n_heads, partition_tokens * PAIRS_PER_TOKEN // 2),
        "row": tiling(model.n_units, max(partition_tokens // 4, 1)),
    }


def n_pairs(n_tokens: int) -> int:
    """How many attention weights one head gives a text of this length.

    >>> n_pairs(3)
    6
    """
    return n_tokens * (n_tokens + 1) // 2


def token_indices(run: Any) -> Indices:
    """Where a row of the `runs` table has its tokens on the token axis."""
    stem = run.stem_start + np.arange(run.n_stem)
    return np.concatenate([stem, run.tail_start + np.arange(run.n_tokens - run.n_stem)])


def pair_indices(run: Any) -> Indices:
    """Where a row of the `runs` table has its attention, in the order of `np.tril_indices`."""
    in_stem = n_pairs(int(run.n_stem))
    in_tail = n_pairs(int(run.n_tokens)) - in_stem
    stem = run.stem_pair_start + np.arange(in_stem)
    return np.concatenate([stem, run.tail_pair_start + np.arange(in_tail)])


def attention_row_starts(run: Mapping[str, Any]) -> Indices:
    """For each position of a run, where its attention weights start, or -1 if they are not kept."""
    positions, n_stem = np.arange(run["n_tokens"]), run["n_stem"]
    if run["stem_pair_start"] >= 0:
        origins = (run["stem_pair_start"], run["tail_pair_start"] - n_pairs(n_stem))
        return np.asarray(np.where(positions < n_stem, *origins) + positions * (positions + 1) // 2)
    starts = np.full(len(positions), -1)
    starts[[run["answer_position"], -1]] = run["answer_pair_start"], run["end_pair_start"]
    return starts
