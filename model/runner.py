"""The runner interface, and the plain runner, which works for any model."""

import re
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn import Module

from fcdb.model.anatomy import Anatomy, attention_weights, fixed_tokens
from fcdb.model.attention import attention_by, attention_in_strips, attention_named
from fcdb.model.hardware import TokenBudget, is_out_of_memory, pass_tokens, upload
from fcdb.model.hooks import Collector
from fcdb.model.inputs import (
    Callbacks,
    ModelInput,
    Read,
    StartingStates,
    StoredStates,
    TokenTree,
    read_extent,
)
from fcdb.model.kernels import keep_freed_blocks, layers_to_speed_up, with_onednn
from fcdb.model.modifications import replaced_functions
from fcdb.model.precision import has_replaceable_attention
from fcdb.store.layout import Floats, Indices
from fcdb.store.same_model import TOLERANCES, state_errors

# The errors raised when a model's architecture does not suit an optimised method.
DESIGN_FAULTS = (AttributeError, LookupError, RuntimeError, TypeError, ValueError)
# torch has no exception type for a tensor on the wrong device, or for a missing kernel.
_ABOUT_A_DEVICE = re.compile(r"\b(cuda|cublas|cudnn|mps|meta|same device)(\b|_)", re.IGNORECASE)
# A longer text's attention is computed in strips, so that memory grows only with its length.
MAX_SQUARE_TOKENS = 1024
# In a batch, no text is shorter than this share of the longest.
MIN_FILL = 0.75


def describe_fault(fault: Exception, method: str) -> str:
    """Describe why an optimised `method` failed with one of the `DESIGN_FAULTS`.

    An out-of-memory error is raised again. A device error is probably a bug in fcdb and not a
    property of the model, so it also gives a warning, which is shown even in quiet mode.
    """
    if is_out_of_memory(fault):
        raise fault
    first_line = str(fault).strip().partition("\n")[0]
    error = f"{type(fault).__name__}: {first_line}"
    if not _ABOUT_A_DEVICE.search(first_line):
        return f"{method} fails in this model ({error})"
    warnings.warn(
        f"fcdb's {method} method fails on this device ({error}). A slower method is used, whose "
        "results are right. This is probably a bug in fcdb, so please report it.",
        stacklevel=1,
    )
    return f"{method} fails on this device ({error})"


class Runner(ABC):
    """Runs a model on token sequences, applies edits and returns the requested activations."""

    name: str

    def __init__(self, anatomy: Anatomy, *, is_reference: bool = False) -> None:
        keep_freed_blocks()
        self.anatomy = anatomy
        self._fast_layers = [] if is_reference else layers_to_speed_up(anatomy.model)
        n_tokens = pass_tokens(anatomy.device, anatomy.shape.n_units, anatomy.is_offloaded)
        self.budget = TokenBudget(n_tokens)

    def run(
        self,
        inputs: Sequence[ModelInput],
        reads: Sequence[Read],
        stored: StoredStates | None = None,
        callbacks: Callbacks | None = None,
        start: StartingStates | None = None,
    ) -> list[Tensor]:
        """Return the values of each read, on the model's device, without synchronising.

        An input can share its prefix with the one before it, so put similar inputs next to each
        other. The pass stops after the last layer and the last token that are read. It begins at
        the block of `start` if that is given, which `can_skip_blocks` must have allowed.
        """
        work = partial(self._run, inputs, reads, stored, callbacks, start)
        with with_onednn(self._fast_layers):
            # Callbacks keep state between passes, so their caller must retry the whole group.
            return work() if callbacks else self.budget.retrying(work)

    def read_one(self, model_input: ModelInput, read: Read) -> Floats:
        """Run one input, and return the values of one read as a NumPy array."""
        return self.run([model_input], [read])[0].cpu().numpy()

    @abstractmethod
    def _run(
        self,
        inputs: Sequence[ModelInput],
        reads: Sequence[Read],
        stored: StoredStates | None,
        callbacks: Callbacks | None,
        start: StartingStates | None,
    ) -> list[Tensor]: ...


class PlainRunner(Runner):
    """Runs texts through the model's ordinary forward pass, one at a time by default.

    With `batched`, texts of similar length share a padded batch. With `sparing`, a long text's last
    block computes attention only for the tokens that are read. A trial on a short text first shows
    that nothing later in the block mixes tokens, but it cannot show that of a user's hook.
    """

    def __init__(self, anatomy: Anatomy, *, batched: bool = False, sparing: bool = False) -> None:
        super().__init__(anatomy, is_reference=not batched)
        self._is_sparing, self._has_exact_strips = sparing, dict[int, bool]()
        self._is_batched, self.name = batched, "batched" if batched else "plain"

    def _run(
        self,
        inputs: Sequence[ModelInput],
        reads: Sequence[Read],
        stored: StoredStates | None,
        callbacks: Callbacks | None,
        start: StartingStates | None,
    ) -> list[Tensor]:
        _, lengths = read_extent(len(inputs), reads, callbacks)
        if is_encoder := self.anatomy.is_encoder:  # A token depends on all of its text.
            lengths = np.where(lengths, [len(text.token_ids) for text in inputs], 0)
        tree = TokenTree.of(inputs, lengths, sharing=not (callbacks or is_encoder))
        collector = Collector(self.anatomy, inputs, reads, tree, callbacks, start)
        runs_in = _covering_inputs(tree, lengths)[tree.owners]
        for batch in self._batches(np.unique(runs_in), lengths):
            paths = np.zeros((len(batch), lengths[batch[0]]), np.int64)
            token_ids, nodes = np.zeros_like(paths), np.full(paths.shape, -1)
            for row, number in enumerate(batch):
                path = paths[row, : lengths[number]] = tree.path(number)
                token_ids[row, : len(path)] = tree.token_ids[path]
                nodes[row, : len(path)] = np.where(runs_in[path] == number, path, -1)
            is_long = token_ids.shape[1] > MAX_SQUARE_TOKENS and not is_encoder
            if is_long and collector.n_blocks not in self._has_exact_strips:
                self._has_exact_strips[collector.n_blocks] = self._try_strips(collector.n_blocks)
            in_strips = is_long and self._has_exact_strips[collector.n_blocks]
            with collector.starting(paths.ravel()):
                if is_encoder:
                    self._encode(collector, token_ids, nodes)
                else:
                    self._forward(collector, token_ids, nodes, in_strips=in_strips)
        return collector.results

    def _encode(self, collector: Collector, token_ids: Indices, nodes: Indices) -> None:
        """Run a batch through an encoder, with a mask that hides the padding."""
        device = self.anatomy.device
        inputs: dict[str, Any] = {"input_ids": upload(token_ids, device)}
        if (nodes < 0).any():
            inputs["attention_mask"] = upload((nodes >= 0).astype(np.int64), device)
        is_fused = self._is_batched and self.anatomy.model._supports_sdpa
        with (
            attention_named(self.anatomy, "sdpa") if is_fused else nullcontext(),
            collector.collecting(nodes.ravel()),
        ):
            self.anatomy.forward(**inputs)

    def _batches(self, numbers: Indices, lengths: Indices) -> Iterator[list[int]]:
        batch: list[int] = []
        for number in sorted(numbers.tolist(), key=lambda number: -lengths[number]):
            width = lengths[batch[0]] if batch else 0
            fits = (len(batch) + 1) * width <= self.budget.n_tokens and width <= MAX_SQUARE_TOKENS
            if batch and not (self._is_batched and fits and lengths[number] >= MIN_FILL * width):
                yield batch
                batch = []
            batch.append(number)
        if batch:
            yield batch

    def _forward(
        self, collector: Collector, token_ids: Indices, nodes: Indices, *, in_strips: bool = False
    ) -> None:
        """Run a batch through a causal model. Padding on the right needs no mask there."""
        attending = self._in_strips if in_strips else self._with_full_attention
        with attending(collector, nodes), collector.collecting(nodes.ravel()):
            self.anatomy.forward(input_ids=upload(token_ids, self.anatomy.device))

    @contextmanager
    def _with_full_attention(self, collector: Collector, nodes: Indices) -> Iterator[None]:
        sources = np.arange(nodes.shape[1])
        take = collector.attention_reader(
            nodes.ravel(), lambda rows: sources <= rows[:, None] % len(sources)
        )

        def on_output(block: int, _: Module, __: Any, output: Any) -> None:
            if (weights := attention_weights(output)) is not None:
                take(block, weights)

        with ExitStack() as hooks:
            for block in collector.attention_blocks_read:
                module = self.anatomy.attention[block]
                hooks.enter_context(module.register_forward_hook(partial(on_output, block)))
            yield

    def _in_strips(self, collector: Collector, nodes: Indices) -> Any:
        block_of = {module: block for block, module in self.anatomy.attention.items()}
        [path] = nodes

        def on_weights(block: int, strip: Indices, weights: Tensor) -> None:
            if block in collector.attention_blocks_read:
                sources = np.arange(strip[-1] + 1)
                take = collector.attention_reader(
                    path[strip], lambda rows: sources <= strip[rows, None]
                )
                take(block, weights)

        def attend(module: Module, *arguments: Any) -> tuple[Tensor, None]:
            block, positions = block_of[module], np.arange(len(path))
            if self._is_sparing and block == collector.n_blocks - 1:
                positions = positions[np.isin(path, collector.nodes_read)]
            keep = partial(on_weights, block)
            output = attention_in_strips(module, *arguments, positions=positions, on_weights=keep)
            return output, None

        return attention_by(self.anatomy, attend)

    def _try_strips(self, n_blocks: int) -> bool:
        """Return whether strips of attention leave the states of the first `n_blocks` unchanged."""
        if not has_replaceable_attention(self.anatomy.model):
            return False
        if replaced_functions(self.anatomy.model):  # One may need the full attention matrix.
            return False
        token_ids = np.array(fixed_tokens(self.anatomy.model))
        inputs = [ModelInput(token_ids)]
        nodes = np.arange(len(token_ids))
        # Some tokens are not read, so that a sparing runner leaves them out here too.
        reads = [Read.of_one("resid", [n_blocks], nodes[1::2])]
        tree, states = TokenTree.of(inputs, np.array([len(nodes)])), []
        for in_strips in (False, True):
            collector = Collector(self.anatomy, inputs, reads, tree)
            try:
                self._forward(collector, token_ids[None], nodes[None], in_strips=in_strips)
            except DESIGN_FAULTS as fault:
                describe_fault(fault, "strip attention")
                return False
            states.append(collector.results[0].cpu().numpy())
        return bool(state_errors(*states).max() <= TOLERANCES["float32"])


def _covering_inputs(tree: TokenTree, lengths: Indices) -> Indices:
    """Return, for each input, the index of the input whose forward pass computes its tokens.

    That is the input itself, or a later input of which it is a prefix.
    """
    covering = np.arange(len(lengths))
    used = np.flatnonzero(lengths).tolist()
    for number, following in reversed(list(pairwise(used))):
        path, longer = tree.path(number), tree.path(following)
        if len(longer) >= len(path) and longer[len(path) - 1] == path[-1]:
            covering[number] = covering[following]
    return covering


def plain_states(anatomy: Anatomy, token_ids: ArrayLike) -> Floats:
    """Return the residual stream (layer, token, unit) from an ordinary pass over `token_ids`."""
    model_input = ModelInput(np.asarray(token_ids, np.int64))
    layers, positions = range(anatomy.shape.n_layers + 1), np.arange(len(model_input.token_ids))
    return PlainRunner(anatomy).read_one(model_input, Read.of_one("resid", layers, positions))
