"""A partition's runs as stems and tails, and how they are grouped into passes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from math import inf
from typing import Any

import numpy as np

from fcdb.store.layout import Extent, Indices, attention_row_starts

# Padding may multiply the attention scores of a packed pass by this much.
MAX_SCORE_WASTE = 2


@dataclass(frozen=True)
class Stretch:
    """The tokens of a run from position `first` on, which are stored side by side."""

    token_ids: list[int]
    """The whole run, from position 0."""
    first: int
    token_start: int
    pair_starts: Indices
    """For each of its tokens, where its attention goes, or -1."""
    tails: list["Stretch"] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.token_ids) - self.first

    @property
    def longest_tail(self) -> int:
        return max(map(len, self.tails), default=0)

    @property
    def n_with_tails(self) -> int:
        return len(self) + sum(map(len, self.tails))


def stems_of(runs: Sequence[dict[str, Any]], start: Extent) -> list[Stretch]:
    """In storage order, with offsets counted from `start`."""
    stems: dict[int, Stretch] = {}
    for run in runs:
        ids, n_stem, pairs = run["token_ids"], run["n_stem"], attention_row_starts(run)
        pairs[pairs >= 0] -= start.pair
        token = run["stem_start"] - start.token
        stem = stems.setdefault(token, Stretch(ids[:n_stem], 0, token, pairs[:n_stem]))
        if len(ids) > n_stem:
            stem.tails.append(Stretch(ids, n_stem, run["tail_start"] - start.token, pairs[n_stem:]))
    return list(stems.values())


@dataclass(frozen=True)
class Entries:
    """Some stretches, flattened to one entry for each token and one for each weight to keep."""

    stretch: Indices
    """By token: which of the stretches it is in."""
    position: Indices
    token: Indices
    """By token: where it is stored."""
    owner: Indices
    """By weight: which of these tokens it belongs to."""
    source: Indices
    """By weight: the position that it is a weight on."""
    pair: Indices
    """By weight: where it is stored."""

    @classmethod
    def of(cls, stretches: Sequence[Stretch]) -> "Entries":
        stretch = np.repeat(np.arange(len(stretches)), [len(s) for s in stretches])
        position = np.concatenate([np.arange(s.first, len(s.token_ids)) for s in stretches])
        token = position + np.array([s.token_start - s.first for s in stretches])[stretch]
        starts = np.concatenate([s.pair_starts for s in stretches])
        counts = np.where(starts >= 0, position + 1, 0)
        owner = np.repeat(np.arange(len(stretch)), counts)
        source = np.arange(len(owner)) - (np.cumsum(counts) - counts)[owner]
        return cls(stretch, position, token, owner, source, starts[owner] + source)


@dataclass(frozen=True)
class Batching:
    max_tokens: int
    max_padding: int
    """Padding that one batch may hold before a further pass is cheaper."""
    context_length: int | None

    def padded(self, stretches: Sequence[Stretch]) -> Iterator[list[int]]:
        """Group the places of stretches of like length."""
        batch: list[int] = []
        width = padding = longest_tail = 0
        for place in sorted(range(len(stretches)), key=lambda place: -len(stretches[place])):
            stretch = stretches[place]
            padding += width - len(stretch)
            longest_tail = max(longest_tail, stretch.longest_tail)
            too_wide = width + longest_tail > (self.context_length or inf)
            too_many = (len(batch) + 1) * width > self.max_tokens
            if batch and (padding > self.max_padding or too_wide or too_many):
                yield batch
                batch = []
            if not batch:
                width, padding, longest_tail = len(stretch), 0, stretch.longest_tail
            batch.append(place)
        if batch:
            yield batch

    def packed(self, stems: Sequence[Stretch]) -> Iterator[list[Stretch]]:
        """Group neighbouring stems, with their tails. Only attention is padded."""
        batch: list[Stretch] = []
        n_tokens = n_scores = width = 0
        for stem in stems:
            size = stem.n_with_tails
            n_tokens, n_scores, width = n_tokens + size, n_scores + size**2, max(width, size)
            allowed = MAX_SCORE_WASTE * n_scores + self.max_padding**2
            if batch and (n_tokens > self.max_tokens or (len(batch) + 1) * width**2 > allowed):
                yield batch
                batch, n_tokens, n_scores, width = [], size, size**2, size
            batch.append(stem)
        if batch:
            yield batch
