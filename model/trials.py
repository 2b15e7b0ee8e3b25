"""What a runner is asked: to run some trials, and to read some of their values."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from torch import Tensor

from fcdb.store.layout import Indices
from fcdb.store.sites import blocks_needed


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
class Trial:
    """One text's tokens, under any edits."""

    token_ids: Indices
    edits: tuple[Edit, ...] = ()
    places: Indices | None = None
    """Where its tokens are among the `StoredStates`, if a call has those."""

    @property
    def n_unedited(self) -> int:
        """How many of its first tokens no edit can change."""
        return min((edit.position for edit in self.edits), default=len(self.token_ids))


@dataclass(frozen=True, eq=False)
class Read:
    """A site's values at some layers, for a list of tokens that `trials` and `positions` give.

    The result is (layer, entry, unit). For the site `attention` it is (block, head, pair), with
    each token's weights on itself and on the earlier tokens, row after row.
    """

    site: str
    layers: Sequence[int]
    trials: Indices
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
        """Return a read of the first trial."""
        return cls(site, layers, np.zeros(len(positions), np.int64), positions)


# A site and a layer.
Place = tuple[str, int]
# It takes a site's values as (row, unit), and may return others in their place.
Visitor = Callable[[Tensor], Tensor | None]


@dataclass(frozen=True, eq=False)
class Visits:
    """Code that runs inside the passes, for a list of tokens that `trials` and `positions` give.

    It serves for changes that depend on what the pass computes, which an `Edit` cannot. Trials then
    share no tokens, and these tokens go through every block.
    """

    trials: Indices
    positions: Indices
    visitors: Callable[[Tensor, Tensor], Mapping[Place, Visitor]]
    """Called for each pass, with the rows that these tokens have in it and their entries here."""


# By block, the keys and the values (token, head, unit) of some tokens.
KeysAndValues = list[tuple[Tensor, Tensor]]


@dataclass(eq=False)
class StoredStates:
    """The unedited residual stream of the trials' tokens, from which a runner may start."""

    states: Tensor
    """(layer, token, unit), at every layer."""
    positions: Indices
    keys_and_values: KeysAndValues = field(default_factory=list)
    """A runner fills this in on first use."""
