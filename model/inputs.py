"""The arguments of a runner: model inputs, edits and reads, and the inputs' prefix tree."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, Self

import numpy as np
import torch
from torch import Tensor

from fcdb.store.layout import Indices, common_length, ranges
from fcdb.store.sites import blocks_needed

_NONE = np.empty(0, np.int64)

EditKind = Literal["replace", "add", "project_out"]


@dataclass(frozen=True, eq=False)
class InputEdit:
    """A change to a site's values at one layer, for consecutive tokens from `position` on.

    `kind` says whether `values` replace the activations, are added to them, or are projected out of
    them. The edits of one input may overlap only if they are of different kinds, which apply in
    the order in which the pass first meets them.
    """

    site: str
    layer: int
    position: int
    values: Tensor
    """The values (token, unit) for the tokens from `position` on."""
    head: int = 0
    """The head that is edited, if `values` has only one head's units."""
    kind: EditKind = "replace"
    """For "project_out", each row of `values` is a unit vector."""


@dataclass(frozen=True, eq=False)
class ModelInput:
    """The token ids of one text, with the edits to apply while it runs."""

    token_ids: Indices
    edits: tuple[InputEdit, ...] = ()
    stored_rows: Indices | None = None
    """The index of each token in the `StoredStates`, if the call starts from stored states."""

    @property
    def n_unedited(self) -> int:
        """The number of tokens before the first edited position."""
        return min((edit.position for edit in self.edits), default=len(self.token_ids))


@dataclass(frozen=True, eq=False)
class Read:
    """A request for a site's values at some layers and tokens.

    Token `i` is at position `positions[i]` of the model input with the index `inputs[i]`. The
    result is (layer, token, unit). For the site `attention` it is (block, head, pair), with each
    token's weights on itself and on earlier tokens concatenated.
    """

    site: str
    layers: Sequence[int]
    inputs: Indices
    positions: Indices
    rows: Indices | None = None
    """If given, the result row of each token. Tokens with the same row are averaged."""
    on_host: bool = field(default=False, kw_only=True)
    """Whether to collect the result on the CPU, which is slower but saves the device's memory."""
    dtype: torch.dtype = field(default=torch.float32, kw_only=True)
    """The result's type. It must be float32 for means and for attention weights."""

    @property
    def n_blocks(self) -> int:
        """The number of blocks that must run to compute this read."""
        return blocks_needed(self.site, self.layers)

    @classmethod
    def of_one(cls, site: str, layers: Sequence[int], positions: Indices) -> "Read":
        """Return a read of `positions` in the first input."""
        return cls(site, layers, np.zeros(len(positions), np.int64), positions)


# A site's name and a layer.
SiteLayer = tuple[str, int]
# Takes a site's values (row, unit), and returns their replacement or None.
SiteHook = Callable[[Tensor], Tensor | None]


@dataclass(frozen=True, eq=False)
class Callbacks:
    """Hooks that see or change some tokens' activations during the forward passes.

    `inputs` and `positions` select the tokens, as in `Read`. Use callbacks for changes that depend
    on computed values, which an `InputEdit` cannot express. With callbacks, inputs share no prefix,
    and these tokens go through every block.
    """

    inputs: Indices
    positions: Indices
    site_hooks: Callable[[Tensor, Tensor], Mapping[SiteLayer, SiteHook]]
    """Returns one pass's hooks, given these tokens' rows in it and their indices in `positions`."""


# By block, the keys and the values (token, head, unit) of some tokens.
KeysAndValues = list[tuple[Tensor, Tensor]]


@dataclass(eq=False)
class StoredStates:
    """The unedited residual stream of some tokens at every layer, with each token's position.

    A runner can start from these states instead of computing the tokens and layers before an edit.
    """

    states: Tensor
    """The states (layer, token, unit) at every layer."""
    positions: Indices
    keys_and_values: KeysAndValues = field(default_factory=list)
    """A cache that a runner fills on first use."""


@dataclass(frozen=True, eq=False)
class StartingStates:
    """The residual stream that enters one block, so that the blocks before it need not run."""

    block: int
    states: Tensor
    """The states (token, unit)."""
    rows: Sequence[Indices]
    """For each model input, the row of `states` for each of its tokens."""


def read_extent(
    n_inputs: int, reads: Sequence[Read], callbacks: Callbacks | None = None
) -> tuple[Indices, Indices]:
    """Return each input's first position that is read or hooked, and one past its last.

    An input that is neither read nor hooked has a length of 0.
    """
    firsts, lengths = np.full(n_inputs, np.iinfo(np.int64).max), np.zeros(n_inputs, np.int64)
    needing: Sequence[Read | Callbacks] = [*reads, callbacks] if callbacks else reads
    for read in needing:
        np.minimum.at(firsts, read.inputs, read.positions)
        np.maximum.at(lengths, read.inputs, read.positions + 1)
    return firsts, lengths


@dataclass(frozen=True)
class TokenTree:
    """A prefix tree of the inputs' tokens, in which a shared prefix is computed only once.

    Nodes are numbered from 0 in the order in which they are computed. A negative node is a token
    whose keys and values are already known.
    """

    paths: Indices
    """The node at each position of each input, concatenated."""
    offsets: Indices
    """The start of each input in `paths`, followed by the end of the last."""
    owners: Indices
    """For each node, the index of the first input that contains it."""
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
        """Build the tree of the inputs, each cut to its entry in `lengths`.

        With `sharing`, an input reuses the nodes of the unedited prefix that it has in common with
        the previous input. `known` gives, for each input, the negative nodes of its first tokens,
        whose keys and values are already computed.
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

    def path(self, number: int) -> Indices:
        """Return the nodes of the input with this index, in order of position."""
        return self.paths[self.offsets[number] : self.offsets[number + 1]]

    def nodes_at(self, inputs: Indices, positions: Indices) -> Indices:
        return self.paths.take(self.offsets[inputs] + positions)
