"""Reading attention patterns: the stored weights, or else those rebuilt from queries and keys."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from fcdb.errors import NotApplicableError, UsageError
from fcdb.store.arrays import Activations
from fcdb.store.layer_choice import layer_parts, picked_layers
from fcdb.store.layout import Floats, Indices, n_pairs, pair_places, token_places
from fcdb.store.manifest import Manifest, describe_layers, not_extended, not_stored
from fcdb.store.sites import ATTENTION, Layers


def _stored_blocks(manifest: Manifest) -> set[int]:
    weights = manifest.find(ATTENTION, "pair")
    return {*weights.layers} if weights and manifest.settings.attention == "all" else set()


def _blocks_with_inputs(manifest: Manifest) -> set[int]:
    queries, keys = (manifest.find(site, "token") for site in ("q", "k"))
    return {*queries.layers} & {*keys.layers} if queries and keys else set()


def rebuildable_blocks(manifest: Manifest) -> list[int]:
    """Return the blocks whose attention can be computed from what is stored of q and k."""
    ruled = {rule.block for rule in manifest.pattern_rules}
    return sorted(ruled & _blocks_with_inputs(manifest))


def pattern_blocks(manifest: Manifest, layers: Layers | None) -> list[int]:
    """Return the blocks that `layers` names, or all that have patterns. Raise if one has none."""
    shape, known = manifest.shape, _stored_blocks(manifest).union(rebuildable_blocks(manifest))
    if layers is None and known:
        return sorted(known)
    parts = [slice(None)] if layers is None else layer_parts(layers, [ATTENTION], shape)
    if not (blocks := sorted(picked_layers(parts, ATTENTION, shape) & {*shape.attention_blocks})):
        only = describe_layers(shape.attention_blocks) or "none"
        raise UsageError(f"No such block has attention. Those that have are: {only}.")
    if not (lacking := [block for block in blocks if block not in known]):
        return blocks
    if lacking[0] in _blocks_with_inputs(manifest):
        raise NotApplicableError(
            f"The attention of block {lacking[0]} cannot be rebuilt, because this model's weights "
            "depend on more than fcdb records of it. Ingest with `--attention all`."
        )
    lack = f"Block {lacking[0]} has neither its attention weights nor its q and k at every token"
    if "all" not in manifest.settings.tokens:
        raise not_stored(lack, "`--sites q,k --tokens all`")
    raise not_extended(lack, "q,k", lacking)


@dataclass(frozen=True, eq=False)
class Patterns:
    """A reader of one block's attention in some runs, which are rows of the table `runs`."""

    activations: Activations
    block: int
    runs: Sequence[Any]

    def read(self, number: int, heads: Indices, tokens: slice = slice(None)) -> Floats:
        """Return the weights (head, token, source) of consecutive tokens of one of the runs.

        In a causal model, the sources end at the last of those tokens.
        """
        manifest, run = self.activations.manifest, self.runs[number]
        first, stop, _ = tokens.indices(run.n_tokens)
        if self.block in _stored_blocks(manifest):
            return self._stored(run, heads, first, stop)
        [rule] = (rule for rule in manifest.pattern_rules if rule.block == self.block)
        queries, keys = (by_run[number] for by_run in self._inputs)
        return rule.weights(
            queries[first:stop], keys[:stop] if rule.is_causal else keys, heads, first
        )

    def _stored(self, run: Any, heads: Indices, first: int, stop: int) -> Floats:
        capture = self.activations.manifest.find(ATTENTION, "pair")
        assert capture is not None
        places = pair_places(run)[n_pairs(first) : n_pairs(stop)]
        weights = np.zeros((len(heads), stop - first, stop), np.float32)
        is_earlier = np.tri(stop - first, stop, first, bool)
        weights[:, is_earlier] = self.activations.take(capture, places, [self.block])[0, heads]
        return weights

    @cached_property
    def _inputs(self) -> list[list[Floats]]:
        """The queries, and then the keys: (token, head, unit) for each run."""
        manifest, found = self.activations.manifest, []
        places = [token_places(run) for run in self.runs]
        for capture in (manifest.find(site, "token") for site in ("q", "k")):
            assert capture is not None
            [values] = self.activations.take(capture, np.concatenate(places), [self.block])
            by_head = values.reshape(len(values), capture.n_heads or manifest.shape.n_heads, -1)
            found.append(np.split(by_head, np.cumsum([len(own) for own in places])[:-1]))
        return found
