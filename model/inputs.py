"""The arguments of a runner: model inputs, edits and reads, and the inputs' prefix tree."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, Self

import numpy as np
from torch import Tensor

from fcdb.store.layout import Indices, ranges
from fcdb.store.sites import blocks_needed

_NONE = np.empty(0, np.int64)


@dataclass(frozen=True)
class Edit:
    """A change to a site's values at one layer and some consecutive positions."""

    site: str
    layer: int
    position: int
    values: Tensor
    """(token, unit), from `position` on."""
    first_unit: int = 0
    kind: Literal["replace", "add", "project_out"] = "replace"
    """To project out, each row of `values` is a direction of length 1."""

    def applied(self, own: Tensor, values: Tensor) -> Tensor:
        """Return what a site's `own` values (token, unit) become, given these rows of `values`."""
        if self.kind == "replace":
            return values
        own, values = own.float(), values.to(own.device).float()
        if self.kind == "add":
            return own + values
        return own - (own * values).sum(-1, keepdim=True) * values


@dataclass(frozen=True, eq=False)
class ModelInput:
    """One text's tokens, under any edits."""

    token_ids: Indices
    edits: tuple[Edit, ...] = ()
    stored_rows: Indices | None = None
    """Where its tokens are among the `StoredStates`, if a call has those."""

    @property
    def n_unedited(self) -> int:
        """How many of its first tokens no edit can change."""
        return min((edit.position for edit in self.edits), default=len(self.token_ids))


@dataclass(frozen=True, eq=False)
class Read:
    """A site's values at some layers, for a list of tokens that `inputs` and `positions` give.

    The result is (layer, entry, unit). For the site `attention` it is (block, head, pair), with
    each token's weights on itself and on the earlier tokens, row after row.
    """

    site: str
    layers: Sequence[int]
    inputs: Indices
    positions: Indices
    rows: Indices | None = None
    """If given, each entry of the result is the mean of the tokens that have its number here."""
    on_host: bool = field(default=False, kw_only=True)
    """Whether to collect the result on the CPU, which is slower but saves the device's memory."""

    @property
    def n_blocks(self) -> int:
        """How many blocks must run."""
        return blocks_needed(self.site, self.layers)

    @classmethod
    def of_one(cls, site: str, layers: Sequence[int], positions: Indices) -> "Read":
        """Return a read of the first input."""
        return cls(site, layers, np.zeros(len(positions), np.int64), positions)


# A site and a layer.
SiteLayer = tuple[str, int]
# It takes a site's values as (row, unit), and may return others in their place.
SiteHook = Callable[[Tensor], Tensor | None]


@dataclass(frozen=True, eq=False)
class Callbacks:
    """Code that runs inside the passes, for a list of tokens that `inputs` and `positions` give.

    It serves for changes that depend on what the pass computes, which an `Edit` cannot. Trials then
    share no tokens, and these tokens go through every block.
    """

    inputs: Indices
    positions: Indices
    site_hooks: Callable[[Tensor, Tensor], Mapping[SiteLayer, SiteHook]]
    """Called for each pass, with the rows that these tokens have in it and their entries here."""


# By block, the keys and the values (token, head, unit) of some tokens.
KeysAndValues = list[tuple[Tensor, Tensor]]


@dataclass(eq=False)
class StoredStates:
    """The unedited residual stream of the inputs' tokens, from which a runner may start."""

    states: Tensor
    """(layer, token, unit), at every layer."""
    positions: Indices
    keys_and_values: KeysAndValues = field(default_factory=list)
    """A runner fills this in on first use."""


def common_length(first: Indices, second: Indices) -> int:
    """Return the length of the common prefix."""
    n = min(len(first), len(second))
    differing = np.flatnonzero(first[:n] != second[:n])
    return int(differing[0]) if len(differing) else n


def read_extent(
    n_inputs: int, reads: Sequence[Read], callbacks: Callbacks | None = None
) -> tuple[Indices, Indices]:
    """Return each input's first read or visited position, and its length up to its last."""
    firsts, lengths = np.full(n_inputs, np.iinfo(np.int64).max), np.zeros(n_inputs, np.int64)
    needing: Sequence[Read | Callbacks] = [*reads, callbacks] if callbacks else reads
    for read in needing:
        np.minimum.at(firsts, read.inputs, read.positions)
        np.maximum.at(lengths, read.inputs, read.positions + 1)
    return firsts, lengths


@dataclass(frozen=True)
class TokenTree:
    """Every token of every input has a node. Nodes from 0 up are to be computed, in that order.

    A negative node is a token whose keys and values are known already.
    """

    paths: Indices
    """Each input's nodes by position, input after input."""
    offsets: Indices
    """Where each input starts in `paths`, and where the last ends."""
    owners: Indices
    """By node: the first input that has it."""
    positions: Indices
    token_ids: Indices

    @classmethod
    def of(
        cls,
        inputs: Sequence[ModelInput],
        lengths: Indices,
        known: Sequence[Indices] | None = None,
        *,
        sharing: bool = True,
    ) -> Self:
        """Cut the inputs to `lengths`, and let each share what it can with the one before it.

        `known` gives the negative nodes with which each input begins.
        """
        paths, new_ids, n_nodes = [_NONE], [_NONE], 0
        last_path, last_ids = _NONE, _NONE
        for number, (model_input, length) in enumerate(zip(inputs, lengths.tolist(), strict=True)):
            shareable = model_input.token_ids[: min(model_input.n_unedited, length)]
            opening = last_path[: common_length(shareable, last_ids)]
            if known is not None and len(known[number]) >= len(opening):
                opening = known[number]
            new_ids.append(model_input.token_ids[len(opening) : length])
            paths.append(np.concatenate([opening, n_nodes + np.arange(len(new_ids[-1]))]))
            n_nodes += len(new_ids[-1])
            if length and sharing:
                last_path, last_ids = paths[-1], shareable
        n_new = np.array([len(ids) for ids in new_ids[1:]], np.int64)
        return cls(
            paths=np.concatenate(paths),
            offsets=np.concatenate([[0], np.cumsum(lengths)]),
            owners=np.repeat(np.arange(len(inputs)), n_new),
            positions=ranges(lengths - n_new, n_new),
            token_ids=np.concatenate(new_ids).astype(np.int64),
        )

    def __len__(self) -> int:
        return len(self.owners)

    def path(self, model_input: int) -> Indices:
        return self.paths[self.offsets[model_input] : self.offsets[model_input + 1]]

    def nodes_at(self, inputs: Indices, positions: Indices) -> Indices:
        return self.paths.take(self.offsets[inputs] + positions)
