"""The fast runner, which computes each shared token once and can start from stored states.

Every part of a block except attention treats tokens independently. So the nodes of a token tree go
through the model as a batch of sequences of length one, and attention regroups them. A pass may end
at any node, because the next pass is given the keys and values that it needs.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from fcdb.model.anatomy import Anatomy
from fcdb.model.attention import attention_by
from fcdb.model.hardware import upload
from fcdb.model.hooks import Collector, hooking_sites, replacing_forward, stop_pass, until_stopped
from fcdb.model.inputs import (
    Callbacks,
    KeysAndValues,
    ModelInput,
    Read,
    StartingStates,
    StoredStates,
    TokenTree,
    read_extent,
)
from fcdb.model.precision import has_replaceable_attention
from fcdb.model.runner import Runner
from fcdb.model.sites import HEAD_INPUTS
from fcdb.model.tree_attention import LENGTHS_FOR_CPU_LANES, TreeAttention
from fcdb.store.layout import Indices, common_length

# A shorter prefix is recomputed instead of being carried over to the next call. That costs little,
# and makes a resumed ingest round exactly as an uninterrupted one does.
MIN_CARRIED_TOKENS = 16
# A pass may grow to this many times its budget in order to finish a text, since a text that is in
# one pass needs no mask.
MAX_OVERRUN = 8
_NONE = np.empty(0, np.int64)
_BEFORE_MLP = ("resid", "attn_out", "head_out", *HEAD_INPUTS)
# It stands for the keys and values of a block that does not run.
_SKIPPED = torch.empty(0), torch.empty(0)
# Called with a block's attention module, and a pass's keys and values (row, head, 1, unit).
KeysReader = Callable[[Module, Tensor, Tensor], None]


def tree_obstacle(anatomy: Anatomy) -> str | None:
    """Return the reason why the tree runner cannot run this model, or None if it can."""
    if anatomy.is_encoder:
        return "an encoder's tokens depend on later ones"
    if len(anatomy.attention) < len(anatomy.blocks):
        return "some blocks mix tokens without attention"
    if not has_replaceable_attention(anatomy.model):
        return "this model's attention cannot be replaced"
    return None


class TreeRunner(Runner):
    """Runs the inputs as a prefix tree, so that a shared prefix is computed once."""

    def __init__(self, anatomy: Anatomy, *, fused: bool) -> None:
        """Create a runner for the model in `anatomy`.

        With `fused`, it uses torch's fused attention kernel, and forms attention weights only for
        the tokens where they are read.
        """
        super().__init__(anatomy)
        self.is_fused, self.name = fused, "tree" if fused else "unfused tree"
        # The last input of the last call, with which the next call's first may share a prefix.
        self._last_ids, self._last_context = _NONE, KeysAndValues()
        self._first_block = 0

    def _run(
        self,
        inputs: Sequence[ModelInput],
        reads: Sequence[Read],
        stored: StoredStates | None,
        callbacks: Callbacks | None,
        start: StartingStates | None,
    ) -> list[Tensor]:
        firsts, lengths = read_extent(len(inputs), reads, callbacks)
        is_sharing = stored is None and callbacks is None
        firsts = np.minimum(firsts, [model_input.n_unedited for model_input in inputs])
        if (first_block := start.block if start else 0) != self._first_block:
            self._last_ids, self._last_context, self._first_block = _NONE, [], first_block
        if stored is None:
            context, n_held = list(self._last_context), len(self._last_ids)
            can_carry = is_sharing and len(context) >= max(read.n_blocks for read in reads)
            known = self._reusable_prefixes(inputs, firsts, lengths) if can_carry else None
        else:
            context, n_held = list(self._context_of(stored)), len(stored.positions)
            n_known = np.minimum(firsts, lengths)
            known = [_stored_rows(t)[:n] - n_held for t, n in zip(inputs, n_known, strict=True)]
        context += [_SKIPPED] * (first_block - len(context))
        tree = TokenTree.of(inputs, lengths, known, sharing=is_sharing)
        collector = Collector(self.anatomy, inputs, reads, tree, callbacks, start)
        if not len(tree):
            return collector.results
        held = given = np.arange(-n_held, 0) if tree.paths.min() < 0 else _NONE
        last = int(np.flatnonzero(lengths)[-1])
        for nodes in self._passes(tree):
            if nodes[-1] + 1 < len(tree):
                to_hold = np.union1d(given, _needed_after(tree, nodes))
            else:
                to_hold = tree.path(last)[: inputs[last].n_unedited] if is_sharing else _NONE
            self._forward(collector, nodes, reads, stored, (context, held, to_hold))
            held = to_hold
        self._last_ids = inputs[last].token_ids[: len(held)]
        self._last_context = context[: collector.n_blocks] if is_sharing else []
        return collector.results

    def run_tree(
        self,
        inputs: Sequence[ModelInput],
        reads: Sequence[Read],
        tree: TokenTree,
        keeper: Callable[[Indices], KeysReader],
    ) -> list[Tensor]:
        """Return the values of `reads`, and hand over the keys and values of every node of `tree`.

        `tree` holds the whole `inputs`. `keeper` takes the nodes of a pass, and returns the
        function that each of its blocks calls.
        """
        collector, context, held = (
            Collector(self.anatomy, inputs, reads, tree),
            KeysAndValues(),
            _NONE,
        )
        for nodes in self._passes(tree):
            to_hold = _needed_after(tree, nodes)
            self._forward(collector, nodes, reads, None, (context, held, to_hold), keeper(nodes))
            held = to_hold
        return collector.results

    def _passes(self, tree: TokenTree) -> Iterator[Indices]:
        """Yield the nodes of each forward pass, which are about as many as the budget allows."""
        budget, start = self.budget.n_tokens, 0
        # A CPU's passes are fastest if all have one size, so only long texts are finished there.
        min_unsplit = LENGTHS_FOR_CPU_LANES.stop if self.anatomy.device.type == "cpu" else 0
        while start < len(tree):
            stop = min(start + budget, len(tree))
            owner = tree.owners[stop - 1]
            text_start, text_stop = np.searchsorted(tree.owners, [owner, owner + 1]).tolist()
            if text_stop - text_start >= min_unsplit and text_stop - start <= MAX_OVERRUN * budget:
                stop = text_stop
            yield np.arange(start, stop)
            start = stop

    def _reusable_prefixes(
        self, inputs: Sequence[ModelInput], firsts: Indices, lengths: Indices
    ) -> list[Indices]:
        """Return each input's prefix nodes that can be reused from the previous call.

        `firsts` has each input's first position that is read or edited, and `lengths` its number of
        tokens that are needed. The nodes are negative indices into the kept keys and values.
        """
        known, nodes = [_NONE] * len(inputs), np.arange(-len(self._last_ids), 0)
        used = np.flatnonzero(lengths).tolist() if len(nodes) >= MIN_CARRIED_TOKENS else []
        shared = {n: common_length(inputs[n].token_ids[: lengths[n]], self._last_ids) for n in used}
        # A token that any input reads is computed, and so is everything after it.
        limit = min((firsts[n] for n in used if firsts[n] < shared[n]), default=len(nodes))
        for number in used:
            if (length := min(shared[number], limit)) >= MIN_CARRIED_TOKENS:
                known[number] = nodes[:length]
        return known

    def _forward(
        self,
        collector: Collector,
        nodes: Indices,
        reads: Sequence[Read],
        stored: StoredStates | None,
        context: tuple[KeysAndValues, Indices, Indices],
        read_keys: KeysReader | None = None,
    ) -> None:
        tree = collector.tree
        with ExitStack() as hooks:
            if stored is not None:
                nodes, joining = self._order_by_start_block(collector, nodes, reads, stored)
                hooks.enter_context(self._replacing_inputs(joining, len(nodes)))
                hooks.enter_context(_skip_unread_rows(collector, nodes, reads))
            attention = TreeAttention(collector, nodes, *context, fused=self.is_fused)

            def attend(
                module: Module, query: Tensor, key: Tensor, value: Tensor, *rest: Any
            ) -> Any:
                if read_keys:
                    read_keys(module, key, value)
                return attention(module, query, key, value, *rest)

            with (
                attention_by(self.anatomy, attend),
                collector.starting(nodes),
                collector.collecting(nodes),
            ):
                self.call_model(tree.token_ids[nodes], tree.positions[nodes])

    def call_model(self, token_ids: Indices, positions: Indices) -> None:
        """Run the model on tokens as a batch of length one. Its attention must be replaced."""
        ids, at = (
            upload(values[:, None], self.anatomy.device) for values in (token_ids, positions)
        )
        # Without a mask, transformers looks for texts joined end to end, and waits for the GPU.
        self.anatomy.forward(input_ids=ids, attention_mask=torch.ones_like(ids), position_ids=at)

    def _order_by_start_block(
        self, collector: Collector, nodes: Indices, reads: Sequence[Read], stored: StoredStates
    ) -> tuple[Indices, Callable[[int, Tensor], Tensor]]:
        """Sort the nodes by the block of their first edit, at which they enter the pass.

        Returns the sorted nodes, and a function that gives a block's input: the rows already in the
        pass, followed by the stored states of those that enter there.

        A node is a token of the prefix tree. The function takes a block's number and the states
        that the previous block gave.
        """
        tree, inputs = collector.tree, collector.inputs
        latest = 0 if collector.callbacks else _latest_start(self.anatomy, reads)
        owners, which = np.unique(tree.owners[nodes], return_inverse=True)
        edited = [min((edit.layer for edit in inputs[n].edits), default=0) for n in owners]
        starts = np.minimum(edited, latest)[which]
        places = np.concatenate(
            [
                _stored_rows(inputs[n])[tree.positions[nodes[which == k]]]
                for k, n in enumerate(owners)
            ]
        )
        order = np.argsort(starts, kind="stable")
        starts, sources = starts[order], upload(places[order], stored.states.device)

        def states_entering(block: int, states: Tensor) -> Tensor:
            n_before, n_present = np.searchsorted(starts, [block, block + 1])
            if not n_present:  # A block cannot run on nothing. This row's values are not used.
                return states[:1]
            joining = stored.states[block, sources[n_before:n_present], None]
            return torch.cat([states[:n_before], joining.to(states)])

        return nodes[order], states_entering

    @contextmanager
    def _replacing_inputs(
        self, states_entering: Callable[[int, Tensor], Tensor], n_rows: int
    ) -> Iterator[None]:
        """Within the context, replace each block's input with `states_entering(block, states)`.

        `n_rows` is the number of tokens in the pass. If the function returns fewer, the block's
        other arguments are cut to match.
        """

        def enter(block: int, _: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            states = states_entering(block, args[0])
            cut = partial(_first_rows, n_rows, len(states))
            return (states, *cut(args[1:])), {name: cut(value) for name, value in kwargs.items()}

        with ExitStack() as hooks:
            for number, block in enumerate(self.anatomy.blocks):
                hook = partial(enter, number)
                hooks.enter_context(block.register_forward_pre_hook(hook, with_kwargs=True))
            yield

    def _context_of(self, stored: StoredStates) -> KeysAndValues:
        """Compute the stored tokens' keys and values, stopping each block at its attention.

        Each block runs on its stored input states. The result is cached in `stored`.
        """
        if stored.keys_and_values:
            return stored.keys_and_values
        found: KeysAndValues = []

        def keep(_: Module, __: Tensor, key: Tensor, value: Tensor, *___: Any) -> None:
            found.append((key[:, :, 0], value[:, :, 0]))
            stop_pass()

        def stored_states(block: int, states: Tensor) -> Tensor:
            return stored.states[block, :, None].to(states)

        with (
            torch.no_grad(),
            replacing_forward(self.anatomy.blocks, _stop_within_block),
            self._replacing_inputs(stored_states, len(stored.positions)),
            hooking_sites(self.anatomy, {("resid", len(self.anatomy.blocks)): [stop_pass]}),
            attention_by(self.anatomy, keep),
            until_stopped(),
        ):
            self.call_model(0 * stored.positions, stored.positions)
        stored.keys_and_values = found
        return found


def _needed_after(tree: TokenTree, nodes: Indices) -> Indices:
    """Return the nodes up to a pass's `nodes` to which any later node attends."""
    if (following := nodes[-1] + 1) == len(tree):
        return _NONE
    return tree.path(tree.owners[following])[: tree.positions[following]]


def _first_rows(n_rows: int, n_kept: int, value: Any) -> Any:
    """Cut to `n_kept` rows each tensor in `value` whose first dimension is `n_rows`.

    This is not a closure, because a recursive closure is a reference cycle that would keep the
    states in device memory.
    """
    if isinstance(value, tuple):
        return tuple(_first_rows(n_rows, n_kept, part) for part in value)
    is_by_row = isinstance(value, Tensor) and value.shape[:1] == (n_rows,)
    return value[:n_kept] if is_by_row else value


def _latest_start(anatomy: Anatomy, reads: Sequence[Read]) -> int:
    """Return the last block at which a token can join a pass without missing a layer of `reads`."""
    return min(len(anatomy.blocks) - 1, *(min(read.layers) for read in reads))


def _stored_rows(model_input: ModelInput) -> Indices:
    assert model_input.stored_rows is not None
    return model_input.stored_rows


@contextmanager
def _skip_unread_rows(
    collector: Collector, nodes: Indices, reads: Sequence[Read]
) -> Iterator[None]:
    """Skip the pass's last MLP for tokens that are not read. No other token depends on it.

    `nodes` are the tokens of the pass, as nodes of the prefix tree. Nothing is skipped if that MLP
    is itself read or edited, or if the pass has callbacks.
    """
    anatomy, block = collector.anatomy, collector.n_blocks - 1
    places = {
        (edit.site, edit.layer) for model_input in collector.inputs for edit in model_input.edits
    }
    places |= {(read.site, layer) for read in reads for layer in read.layers}
    is_watched = any(site not in _BEFORE_MLP and layer == block for site, layer in places)
    has_hooks = is_watched or collector.callbacks or anatomy.edits
    if has_hooks or block < _latest_start(anatomy, reads) or block not in anatomy.mlps:
        yield
        return
    is_read = np.arange(len(nodes)) == 0  # An MLP cannot run on nothing.
    for read in (read for read in reads if block + 1 in read.layers):
        is_read |= np.isin(nodes, collector.tree.nodes_at(read.inputs, read.positions))
    rows = upload(np.flatnonzero(is_read), anatomy.device)

    def narrow(_: Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return (args[0][rows.to(args[0].device)],) if len(args) == 1 else args

    def widen(_: Module, args: tuple[Any, ...], output: Tensor) -> Tensor:
        if len(args) != 1:
            return output
        whole = output.new_zeros(len(nodes), *output.shape[1:])
        return whole.index_copy_(0, rows.to(output.device), output)

    mlp = anatomy.mlps[block]
    with mlp.register_forward_pre_hook(narrow), mlp.register_forward_hook(widen):
        yield


def _stop_within_block(
    original: Callable[..., Any], states: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    """Run a block so that `stop_pass` leaves only that block, and return its input."""
    with until_stopped():
        original(states, *args, **kwargs)
    return states
