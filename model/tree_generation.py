"""Generation on the tree runner, which computes a prompt once and keeps the states that it meets.

The prompts go through the model as a prefix tree. Each later pass has one row for each unfinished
response. A few responses to one prompt form a lane, and attend to a single copy of its keys.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from fcdb.model.anatomy import Anatomy
from fcdb.model.attention import (
    MaskRule,
    attention_by,
    attention_with_weights,
    can_fuse,
    masked_attention,
)
from fcdb.model.hardware import as_index, take_rows, upload
from fcdb.model.hooks import hooking_sites, stop_pass, until_stopped
from fcdb.model.input_edits import TokenRows, apply_edits
from fcdb.model.inputs import ModelInput, Read, SiteHook, SiteLayer, TokenTree
from fcdb.model.precision import float32_attention
from fcdb.model.sampling import Request, Sampler
from fcdb.model.tree_runner import KeysReader, TreeRunner
from fcdb.store.layout import Indices
from fcdb.store.sites import blocks_needed

# Each response of a lane is scored against the keys of the others too, which wastes little so far.
MAX_LANE_RESPONSES = 8
# The layers to keep of each site.
SiteLayers = Mapping[str, Sequence[int]]


@dataclass(frozen=True, eq=False)
class Recording:
    """The activations of some prompts and their responses, as the model computed them.

    A node is a token. The prompts' come first, with shared prefixes merged.
    """

    layers: SiteLayers
    values: dict[str, Tensor]
    """Each site's values (layer, node, unit)."""
    paths: list[Indices]
    """For each request, the nodes of its prompt and its response."""
    prompts: TokenTree
    last_states: Tensor
    """The residual stream (node, unit) that leaves the last block, at the nodes of `prompts`."""

    def read(self, read: Read, requests: Sequence[int]) -> Tensor:
        """Return the values of a read, whose inputs are the whole texts of these requests."""
        paths = [self.paths[number] for number in requests]
        firsts = np.cumsum([0, *map(len, paths)])
        values, layers = self.values[read.site], list(self.layers[read.site])
        nodes = upload(np.concatenate(paths)[firsts[read.inputs] + read.positions], values.device)
        n_rows = len(nodes) if read.rows is None else int(read.rows.max(initial=-1)) + 1
        result = values.new_zeros(len(read.layers), n_rows, values.shape[2], dtype=read.dtype)
        for target, layer in zip(result, read.layers, strict=True):
            taken = values[layers.index(layer)].index_select(0, nodes)
            if read.rows is None:
                target.copy_(taken)
            else:
                shares = (1 / np.bincount(read.rows)[read.rows, None]).astype(np.float32)
                rows = upload(read.rows, values.device)
                target.index_add_(0, rows, taken * upload(shares, values.device))
        return result


class Lanes:
    """The attention function of the passes after the prompts', with its cache of keys and values.

    A lane's keys are those of its prompt, padded, and then one for each of its slots at each step.
    Each response has a cell, which is a slot of a lane. `owners` has each response's input in
    `tree`, and the responses of one input must be neighbours.
    """

    def __init__(self, anatomy: Anatomy, tree: TokenTree, owners: Indices, n_steps: int) -> None:
        self._device = anatomy.device
        self._block_of = {module: block for block, module in anatomy.attention.items()}
        counts = [len(list(group)) for _, group in groupby(owners.tolist())]
        self._n_slots = n_slots = lane_size(max(counts))
        ranks = np.concatenate([np.arange(count) for count in counts])
        self._cells = (np.cumsum(ranks % n_slots == 0) - 1) * n_slots + ranks % n_slots
        inputs = owners[ranks % n_slots == 0, None]
        self._lengths = np.diff(tree.offsets)[inputs]
        self._n_keys = self._width = int(self._lengths.max())
        self._capacity = self._width + n_slots * n_steps
        self._prompt_nodes = tree.nodes_at(
            inputs, np.minimum(np.arange(self._width), self._lengths - 1)
        )
        self._caches: dict[int, list[Tensor]] = {}

    def keeper(self, nodes: Indices) -> KeysReader:
        """Return a function that caches a block's keys and values, in a pass of the prompts.

        `nodes` are the rows of that pass, which are consecutive.
        """
        rows = self._prompt_nodes - nodes[0]
        lanes, columns = np.nonzero((rows >= 0) & (rows < len(nodes)))
        indices = upload(np.stack([lanes, columns, rows[lanes, columns]]), self._device)

        def keep(module: Module, *key_and_value: Tensor) -> None:
            if (block := self._block_of[module]) not in self._caches:
                self._caches[block] = [self._new_cache(part[:, :, 0]) for part in key_and_value]
            for cache, part in zip(self._caches[block], key_and_value, strict=True):
                lane, column, row = indices.to(cache.device)
                cache[lane, :, column] = part[row, :, 0]

        return keep

    def _new_cache(self, like: Tensor) -> Tensor:
        return like.new_empty(len(self._lengths), like.shape[1], self._capacity, like.shape[2])

    def advance(self, responses: Indices) -> None:
        """Prepare for a pass that has the newest token of each of these responses."""
        live, lanes = np.unique(self._cells[responses] // self._n_slots, return_inverse=True)
        if 2 * len(live) <= len(self._lengths):
            self._keep_only(live)
            self._cells[responses] = lanes * self._n_slots + self._cells[responses] % self._n_slots
        self._n_keys += self._n_slots
        self._rows = as_index(self._cells[responses], self._device)
        self._masks: dict[MaskRule, Tensor] = {}

    def _keep_only(self, lanes: Indices) -> None:
        self._lengths, kept = self._lengths[lanes], upload(lanes, self._device)
        for caches in self._caches.values():
            for number, old in enumerate(caches):
                caches[number] = new = self._new_cache(old[:, :, 0])
                new[:, :, : self._n_keys] = old[kept.to(old.device), :, : self._n_keys]

    def _mask(self, rule: MaskRule) -> Tensor:
        """Return the additive mask (lane, 1, slot, key) of the current pass."""
        steps, slots = np.divmod(np.arange(self._n_keys - self._width), self._n_slots)
        of_prompt = np.tile(np.arange(self._width), (len(self._lengths), 1))
        key_positions = np.hstack([of_prompt, self._lengths + steps])
        sees = np.empty((len(self._lengths), self._n_slots, self._n_keys), bool)
        sees[:, :, : self._width] = (of_prompt < self._lengths)[:, None]
        sees[:, :, self._width :] = slots == np.arange(self._n_slots)[:, None]
        arguments = key_positions[:, -self._n_slots :].copy(), key_positions, sees
        return rule.mask(*(upload(values, self._device) for values in arguments))

    def _by_lane(self, rows: Tensor) -> Tensor:
        """Arrange a pass's rows (row, head, 1, unit) as (lane, head, slot, unit)."""
        cells = rows[:, :, 0]
        if len(rows) < (n_cells := len(self._lengths) * self._n_slots):
            cells = rows.new_zeros(n_cells, *cells.shape[1:])
            at = self._rows if isinstance(self._rows, slice) else self._rows.to(rows.device)
            cells[at] = rows[:, :, 0]
        return torch.unflatten(cells, 0, (-1, self._n_slots)).transpose(1, 2)

    def __call__(
        self,
        module: Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        rule: MaskRule,
        options: dict[str, Any],
        *,
        fused: bool,
    ) -> tuple[Tensor, None]:
        """Return attention's output (row, 1, head, unit) for inputs of (row, head, 1, unit)."""
        known = [cache[:, :, : self._n_keys] for cache in self._caches[self._block_of[module]]]
        for cache, new in zip(known, (key, value), strict=True):
            cache[:, :, -self._n_slots :] = self._by_lane(new)
        if rule not in self._masks:
            self._masks[rule] = self._mask(rule)
        mask, (keys, values) = self._masks[rule].to(query.device), known
        parts = self._by_lane(query), keys, values
        if not (fused and can_fuse(options)):
            output, _ = float32_attention(module, *parts, mask, **options)
        elif query.is_cpu:  # With so few queries, plain products take half the fused kernel's time.
            output, _ = attention_with_weights(*parts, mask, options)
        else:
            output = masked_attention(*parts, mask.to(query.dtype), options)
        return take_rows(output.flatten(0, 1), self._rows)[:, None], None


def lane_size(n_responses: int) -> int:
    """Return the number of slots in each lane, if a prompt has this many responses.

    >>> [lane_size(n) for n in (1, 8, 9, 100)]
    [1, 8, 5, 8]
    """
    n_lanes = -(-n_responses // MAX_LANE_RESPONSES)
    return -(-n_responses // n_lanes)


@dataclass(eq=False)
class TreeBatch:
    """The generation of the responses to some requests, with their `sampler`.

    `logits` takes the states that leave the last block. `kept` has the activations to record.
    """

    runner: TreeRunner
    requests: Sequence[Request]
    sampler: Sampler
    logits: Callable[[Tensor], Tensor]
    max_new_tokens: int
    kept: SiteLayers

    @cached_property
    def _prompts(self) -> list[ModelInput]:
        """The distinct prompts, sorted so that those with a common prefix are neighbours."""
        distinct = dict.fromkeys(request.prompt for request in self.requests)
        return sorted(distinct, key=lambda prompt: prompt.token_ids.tolist())

    def generate(self) -> Recording:
        """Complete the sampler's responses, and return the activations that were recorded."""
        anatomy, prompts = self.runner.anatomy, self._prompts
        number_of = {prompt: number for number, prompt in enumerate(prompts)}
        owners = np.array([number_of[request.prompt] for request in self.requests])
        lengths = np.array([len(prompt.token_ids) for prompt in prompts])
        tree = TokenTree.of(prompts, lengths)
        lanes = Lanes(anatomy, tree, owners, self.max_new_tokens)
        values, last_states = self._run_prompts(tree, lanes)
        new_nodes, n_nodes = np.full((len(owners), self.max_new_tokens), -1), len(tree)

        live = np.arange(len(owners))
        ends = tree.nodes_at(np.arange(len(prompts)), lengths - 1)
        logits = self.logits(last_states[upload(ends, last_states.device)])
        logits = logits[upload(owners, logits.device)]
        for step in range(self.max_new_tokens):
            token_ids, is_complete = self.sampler.extend(live, logits)
            # A complete response stays for one more pass only if its last token's states are kept.
            is_run = np.ones_like(is_complete) if self.kept else ~is_complete
            if not is_run.any():
                break
            rows, nodes = live[is_run], slice(n_nodes, n_nodes + int(is_run.sum()))
            new_nodes[rows, step], n_nodes = np.arange(nodes.start, nodes.stop), nodes.stop
            lanes.advance(rows)
            states = self._step(
                lanes,
                rows,
                token_ids[is_run],
                lengths[owners[rows]] + step,
                {site: own[:, nodes] for site, own in values.items()},
                needs_states=not is_complete.all(),
            )
            if states is None:
                break
            live = live[~is_complete]
            continuing = as_index(np.flatnonzero(~is_complete[is_run]), states.device)
            logits = self.logits(take_rows(states, continuing))
        pairs = zip(owners, new_nodes, strict=True)
        paths = [np.concatenate([tree.path(owner), new[new >= 0]]) for owner, new in pairs]
        return Recording(self.kept, values, paths, tree, last_states)

    def _run_prompts(self, tree: TokenTree, lanes: Lanes) -> tuple[dict[str, Tensor], Tensor]:
        """Return each site's values, with room for the responses, and the prompts' last states."""
        wanted = [*self.kept.items(), ("resid", [self.runner.anatomy.shape.n_layers])]
        reads = [Read(site, layers, tree.owners, tree.positions) for site, layers in wanted]
        *results, [last_states] = self.runner.run_tree(self._prompts, reads, tree, lanes.keeper)
        n_nodes, values = len(tree) + len(self.requests) * self.max_new_tokens, {}
        for site in self.kept:
            result = results.pop(0)
            values[site] = result.new_empty(len(result), n_nodes, result.shape[2])
            values[site][:, : len(tree)] = result
        return values, last_states

    def _step(
        self,
        lanes: Lanes,
        rows: Indices,
        token_ids: Indices,
        positions: Indices,
        targets: dict[str, Tensor],
        *,
        needs_states: bool,
    ) -> Tensor | None:
        """Run one token of each of the requests `rows`, and copy its values into `targets`.

        With `needs_states`, return the last block's output. Otherwise stop after the last target.
        """
        anatomy, hooks = self.runner.anatomy, defaultdict[SiteLayer, list[SiteHook]](list)
        edits = defaultdict(list)
        for row, number in enumerate(rows.tolist()):
            for edit in self.requests[number].prompt.edits:
                edits[edit.site, edit.layer].append((edit, TokenRows(row, int(positions[row]), 1)))
        for place, own in edits.items():
            hooks[place].append(partial(apply_edits, own))
        for site, layers in self.kept.items():
            for layer, target in zip(layers, targets[site], strict=True):
                hooks[site, layer].append(partial(_copy_into, target))
        states: list[Tensor] = []
        if needs_states:
            hooks["resid", anatomy.shape.n_layers] += [states.append, stop_pass]
        else:
            hooks["resid", max(blocks_needed(*own) for own in self.kept.items())].append(stop_pass)
        with (
            attention_by(anatomy, partial(lanes, fused=self.runner.is_fused)),
            hooking_sites(anatomy, hooks),
            until_stopped(),
        ):
            self.runner.call_model(token_ids, positions)
        return states[0] if states else None


def _copy_into(target: Tensor, values: Tensor) -> None:
    target.copy_(values)
