"""Forward hooks that apply edits, collect reads and stop a pass early."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import Module

from fcdb.model.anatomy import Anatomy
from fcdb.model.hardware import as_index, take_rows, upload
from fcdb.model.hook_points import HookPoint
from fcdb.model.input_edits import TokenRows, apply_edits
from fcdb.model.inputs import (
    Callbacks,
    InputEdit,
    ModelInput,
    Read,
    SiteHook,
    StartingStates,
    TokenTree,
)
from fcdb.store.layout import Indices, ranges
from fcdb.store.sites import ATTENTION

# Called with a block's number and its attention weights (lane, head, token, key).
AttentionReader = Callable[[int, Tensor], None]


class _StopPass(Exception):
    """Raised to leave a forward pass once no later layer is needed."""


def stop_pass(*_: Any, **__: Any) -> None:
    """Abort the current forward pass. Use it as a hook, inside `until_stopped`."""
    raise _StopPass


def until_stopped() -> suppress:
    """Return a context that catches the exception raised by `stop_pass`."""
    return suppress(_StopPass)


@contextmanager
def hooking_sites(
    anatomy: Anatomy, site_hooks: dict[tuple[str, int], list[SiteHook]]
) -> Iterator[None]:
    """Register the hooks of each (site, layer), in order, and remove them on exit."""
    with ExitStack() as hooks:
        for (site, layer), in_order in site_hooks.items():
            hooks.enter_context(hook_at(anatomy.sites[site][layer], in_order))
        yield


def hook_at(point: HookPoint, site_hooks: list[SiteHook]) -> Any:
    """Return a context within which these hooks are called at one point, in order."""

    def hooked(tensor: Tensor) -> Tensor:
        for site_hook in site_hooks:
            if point.columns is None:
                if (replaced := site_hook(tensor.reshape(-1, point.width))) is not None:
                    tensor = replaced.reshape(tensor.shape)
                continue
            rows = tensor.flatten(0, -2)
            if (replaced := site_hook(rows.index_select(1, point.columns))) is not None:
                tensor = rows.index_copy(1, point.columns, replaced).view(tensor.shape)
        return tensor

    return point.attach(hooked)


@contextmanager
def replacing_forward(blocks: Sequence[Module], forward: Callable[..., Any]) -> Iterator[None]:
    """Within the context, a call of each block runs `forward(original, *args, **kwargs)`."""
    with ExitStack() as undo:
        for block in blocks:
            # An instance's own `forward` is accelerate's wrapper, and must be restored.
            if own := vars(block).get("forward"):
                undo.callback(setattr, block, "forward", own)
            else:
                undo.callback(delattr, block, "forward")
            block.forward = partial(forward, block.forward)
        yield


class Collector:
    """The hooks and result buffers for running some inputs, in one forward pass or several.

    It applies the inputs' edits and any callbacks, and fills `results` with one tensor for each of
    `reads`. `tree` holds the inputs' tokens, with shared prefixes merged. With `start`, the passes
    begin at a later block.
    """

    def __init__(
        self,
        anatomy: Anatomy,
        inputs: Sequence[ModelInput],
        reads: Sequence[Read],
        tree: TokenTree,
        callbacks: Callbacks | None = None,
        start: StartingStates | None = None,
    ) -> None:
        self.anatomy, self.inputs, self.tree, self.callbacks = anatomy, inputs, tree, callbacks
        self._start = start
        self.n_blocks = max(read.n_blocks for read in reads)
        self.results = [self._zeros(read) for read in reads]
        nodes = [tree.nodes_at(read.inputs, read.positions) for read in reads]
        self.nodes_read = np.concatenate(nodes)
        entries = list(zip(reads, nodes, self.results, strict=True))
        self._of_sites = [entry for entry in entries if entry[0].site != ATTENTION]
        self._of_attention = [entry for entry in entries if entry[0].site == ATTENTION]
        self.attention_blocks_read = {
            block for read, *_ in self._of_attention for block in read.layers
        }
        self.needs_weights = np.zeros(len(tree), bool)
        """For each node of the tree, whether its attention weights are read."""
        for _, read_nodes, _ in self._of_attention:
            self.needs_weights[read_nodes] = True

    def _zeros(self, read: Read) -> Tensor:
        if read.site == ATTENTION:
            sizes = self.anatomy.shape.n_heads, int((read.positions + 1).sum())
        else:
            n_rows = len(read.inputs) if read.rows is None else int(read.rows.max(initial=-1)) + 1
            sizes = n_rows, self.anatomy.sites[read.site][read.layers[0]].width
        if read.on_host or self.anatomy.device.type == "cpu":
            # NumPy asks for huge pages, which fill faster.
            zeros = np.zeros((len(read.layers), *sizes), f"i{read.dtype.itemsize}")
            return torch.from_numpy(zeros).view(read.dtype)
        return torch.zeros(len(read.layers), *sizes, dtype=read.dtype, device=self.anatomy.device)

    @contextmanager
    def collecting(self, nodes: Indices) -> Iterator[None]:
        """Hook one forward pass whose rows are `nodes`. Rows marked -1 are ignored.

        `nodes` has the token tree's node for each row. The hooks apply the edits and callbacks,
        store the site reads in `results`, and stop the pass after the last block that is read.
        """
        rows = self._rows_of(nodes)
        site_hooks = defaultdict[tuple[str, int], list[SiteHook]](list)
        for place, edits in self._edits(nodes).items():
            site_hooks[place].append(partial(apply_edits, edits))
        if callbacks := self.callbacks:
            hooked = rows[self.tree.nodes_at(callbacks.inputs, callbacks.positions)]
            entries = np.flatnonzero(hooked >= 0)
            if len(entries):
                indices = (upload(x, self.anatomy.device) for x in (hooked[entries], entries))
                for place, site_hook in callbacks.site_hooks(*indices).items():
                    site_hooks[place].append(site_hook)
        for read, of_entries, result in self._of_sites:
            if take := self._site_reader(read, rows[of_entries], result.device):
                for number, layer in enumerate(read.layers):
                    site_hooks[read.site, layer].append(partial(take, result[number]))
        site_hooks["resid", self.n_blocks].append(stop_pass)
        with hooking_sites(self.anatomy, site_hooks), until_stopped():
            yield

    @contextmanager
    def starting(self, nodes: Indices) -> Iterator[None]:
        """If there are starting states, skip the blocks before them in one forward pass.

        `nodes` has the token tree's node for each row of the pass, or any node for padding. Enter
        this before `collecting`.
        """
        if (start := self._start) is None:
            yield
            return
        rows, n_outputs = (
            upload(self._starting_rows[nodes], start.states.device),
            self.anatomy.n_block_outputs,
        )

        def skip(_: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            states = args[0] if args else kwargs["hidden_states"]
            return states if n_outputs is None else (states, *[None] * (n_outputs - 1))

        def stored(states: Tensor) -> Tensor:
            return start.states.index_select(0, rows).to(states)

        with (
            replacing_forward(self.anatomy.blocks[: start.block], skip),
            hooking_sites(self.anatomy, {("resid", start.block): [stored]}),
        ):
            yield

    @cached_property
    def _starting_rows(self) -> Indices:
        """The row of the starting states for each node of the tree."""
        assert self._start is not None
        firsts = np.cumsum([0, *map(len, self._start.rows)])
        return np.asarray(
            np.concatenate(self._start.rows)[firsts[self.tree.owners] + self.tree.positions]
        )

    def attention_reader(
        self, nodes: Indices, sees: Callable[[Indices], NDArray[np.bool_]]
    ) -> AttentionReader:
        """Return a function that stores the requested attention weights of `nodes` (lane, token).

        `sees` takes row indices, and returns a mask of the keys that belong to each row's own text.
        """
        rows, copies = self._rows_of(nodes), []
        for read, of_entries, result in self._of_attention:
            entries = np.flatnonzero(rows[of_entries] >= 0)
            if len(entries):
                wanted = rows[of_entries[entries]]
                seen, lengths = sees(wanted), read.positions + 1
                entry, key = np.nonzero(seen)
                source = upload(wanted[entry] * seen.shape[1] + key, result.device)
                target = ranges((np.cumsum(lengths) - lengths)[entries], lengths[entries])
                copies.append((list(read.layers), result, source, as_index(target, result.device)))

        def take(block: int, weights: Tensor) -> None:
            for blocks, result, source, target in copies:
                if block in blocks:
                    by_head = weights.to(result).transpose(0, 1).flatten(1)
                    taken = by_head.gather(1, source.expand(len(by_head), -1))
                    result[blocks.index(block)][:, target] = taken

        return take

    def _rows_of(self, nodes: Indices) -> Indices:
        rows = np.full(len(self.tree), -1)
        rows[nodes[nodes >= 0]] = np.flatnonzero(nodes >= 0)
        return rows

    def _edits(self, nodes: Indices) -> dict[tuple[str, int], list[tuple[InputEdit, TokenRows]]]:
        """Return the edits of this pass's inputs by site and layer, each with its input's rows.

        The nodes that one input owns must be in consecutive rows, in order of position.
        """
        rows, found = np.flatnonzero(nodes >= 0), defaultdict(list)
        owners = self.tree.owners[nodes[rows]]
        numbers, firsts, counts = np.unique(owners, return_index=True, return_counts=True)
        positions = self.tree.positions[nodes[rows[firsts]]]
        for number, *extent in np.stack([numbers, rows[firsts], positions, counts], 1).tolist():
            token_rows = TokenRows(*extent)
            for edit in self.inputs[number].edits:
                found[edit.site, edit.layer].append((edit, token_rows))
        return found

    def _site_reader(
        self, read: Read, rows: Indices, device: torch.device
    ) -> Callable[[Tensor, Tensor], None] | None:
        """Return a function that copies one layer's values into the result of `read`.

        `rows` has the row in this pass of each token that is read, or -1. Returns None if the pass
        has none of those tokens.
        """
        entries = np.flatnonzero(rows >= 0)
        if not len(entries):
            return None
        if read.rows is None:
            source, target = as_index(rows[entries], self.anatomy.device), as_index(entries, device)

            def copy(result: Tensor, values: Tensor) -> None:
                taken = take_rows(values, source).to(result.device)
                # Assigning to a slice converts the values as it copies them.
                result[target] = taken if isinstance(target, slice) else taken.to(result.dtype)

            return copy
        means, which = np.unique(read.rows[entries], return_inverse=True)
        used, columns = np.unique(rows[entries], return_inverse=True)
        shares = np.zeros((len(means), len(used)), np.float32)
        shares[which, columns] = 1 / np.bincount(read.rows)[read.rows[entries]]
        source, target = as_index(used, device), as_index(means, device)
        weights = upload(shares, device)

        def add(result: Tensor, values: Tensor) -> None:
            result[target] += weights @ values.to(result.device)[source].float()

        return add
