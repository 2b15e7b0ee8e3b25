"""The tokens of some trials as a prefix tree, in which a shared opening has one node a token."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from fcdb.model.trials import Read, Trial, Visits
from fcdb.store.layout import Indices, ranges

_NONE = np.empty(0, np.int64)


def common_length(first: Indices, second: Indices) -> int:
    """Return the length of the common prefix."""
    n = min(len(first), len(second))
    differing = np.flatnonzero(first[:n] != second[:n])
    return int(differing[0]) if len(differing) else n


def read_extent(
    n_trials: int, reads: Sequence[Read], visits: Visits | None = None
) -> tuple[Indices, Indices]:
    """Return each trial's first read or visited position, and its length up to its last."""
    firsts, lengths = np.full(n_trials, np.iinfo(np.int64).max), np.zeros(n_trials, np.int64)
    needing: Sequence[Read | Visits] = [*reads, visits] if visits else reads
    for read in needing:
        np.minimum.at(firsts, read.trials, read.positions)
        np.maximum.at(lengths, read.trials, read.positions + 1)
    return firsts, lengths


@dataclass(frozen=True)
class TokenTree:
    """Every token of every trial has a node. Nodes from 0 up are to be computed, in that order.

    A negative node is a token whose keys and values are known already.
    """

    paths: Indices
    """Each trial's nodes by position, trial after trial."""
    offsets: Indices
    """Where each trial starts in `paths`, and where the last ends."""
    owners: Indices
    """By node: the first trial that has it."""
    positions: Indices
    token_ids: Indices

    @classmethod
    def of(
        cls,
        trials: Sequence[Trial],
        lengths: Indices,
        known: Sequence[Indices] | None = None,
        *,
        sharing: bool = True,
    ) -> Self:
        """Cut the trials to `lengths`, and let each share what it can with the one before it.

        `known` gives the negative nodes with which each trial begins.
        """
        paths, new_ids, n_nodes = [_NONE], [_NONE], 0
        last_path, last_ids = _NONE, _NONE
        for number, (trial, length) in enumerate(zip(trials, lengths.tolist(), strict=True)):
            shareable = trial.token_ids[: min(trial.n_unedited, length)]
            opening = last_path[: common_length(shareable, last_ids)]
            if known is not None and len(known[number]) >= len(opening):
                opening = known[number]
            new_ids.append(trial.token_ids[len(opening) : length])
            paths.append(np.concatenate([opening, n_nodes + np.arange(len(new_ids[-1]))]))
            n_nodes += len(new_ids[-1])
            if length and sharing:
                last_path, last_ids = paths[-1], shareable
        n_new = np.array([len(ids) for ids in new_ids[1:]], np.int64)
        return cls(
            paths=np.concatenate(paths),
            offsets=np.concatenate([[0], np.cumsum(lengths)]),
            owners=np.repeat(np.arange(len(trials)), n_new),
            positions=ranges(lengths - n_new, n_new),
            token_ids=np.concatenate(new_ids).astype(np.int64),
        )

    def __len__(self) -> int:
        return len(self.owners)

    def path(self, trial: int) -> Indices:
        return self.paths[self.offsets[trial] : self.offsets[trial + 1]]

    def nodes_at(self, trials: Indices, positions: Indices) -> Indices:
        return self.paths.take(self.offsets[trials] + positions)
