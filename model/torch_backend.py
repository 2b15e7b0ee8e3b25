"""The backend for a transformers model in this process."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from fcdb.model.anatomy import Anatomy
from fcdb.model.backend import Gradients, ModelDescription
from fcdb.model.check import can_skip_blocks, start_runner, state_is_sufficient
from fcdb.model.device_lens import DeviceLens
from fcdb.model.generation import Generator
from fcdb.model.gradients import differentiate
from fcdb.model.inputs import Callbacks, ModelInput, Read, SiteLayer, StartingStates, StoredStates
from fcdb.model.options import Decoding
from fcdb.model.precision import measure_rounding
from fcdb.model.runner import plain_states
from fcdb.model.sampling import Request, Response
from fcdb.model.tree_runner import TreeRunner
from fcdb.model.wiring import Wiring
from fcdb.store.layout import Indices
from fcdb.store.lens import Lens, Values
from fcdb.terminal import Reporter


class TorchBackend:
    """The backend that runs a loaded transformers model, reads its activations and edits them.

    `prepare` chooses the fastest runner that agrees with plain forward passes, and must come first.
    """

    def __init__(self, anatomy: Anatomy, dtype: str) -> None:
        self._anatomy, self._dtype = anatomy, dtype
        self._lens: DeviceLens | None = None
        self._can_start_at = {0: True}

    def describe(self) -> ModelDescription:
        return self._anatomy.description

    def prepare(self, longest: Indices, reporter: Reporter, *, from_stored: bool = False) -> None:
        anatomy, dtype = self._anatomy, self._dtype
        self.starts_from_stored = can_start = from_stored and state_is_sufficient(anatomy, dtype)
        self._runner = start_runner(anatomy, longest, dtype, reporter, from_stored=can_start)
        self.budget = self._runner.budget
        self.skips_unchanged_tokens = can_start and isinstance(self._runner, TreeRunner)

    def run(
        self,
        inputs: Sequence[ModelInput],
        reads: Sequence[Read],
        stored: StoredStates | None = None,
        callbacks: Callbacks | None = None,
        start: StartingStates | None = None,
    ) -> list[Tensor]:
        return self._runner.run(inputs, reads, stored, callbacks, start)

    def can_start_at(self, block: int, token_ids: Indices) -> bool:
        if block not in self._can_start_at:
            last = self._anatomy.shape.n_layers
            is_right = can_skip_blocks(self._runner, token_ids, block, last, self._dtype)
            self._can_start_at[block] = is_right
        return self._can_start_at[block]

    def rounding_error(self, token_ids: Indices) -> float:
        compute = partial(plain_states, self._anatomy, token_ids)
        return float(measure_rounding(self._anatomy.model, compute)[-1])

    def differentiate(
        self,
        inputs: Sequence[ModelInput],
        firsts: Sequence[int],
        places: Sequence[SiteLayer],
        slope: Callable[[Values], Values],
        stored: StoredStates | None,
    ) -> Gradients:
        return differentiate(self._runner, inputs, firsts, places, slope, stored)

    def generate(
        self, inputs: Sequence[ModelInput], tokenizer: Any, lens: Lens, max_new_tokens: int
    ) -> list[Response]:
        if self._lens is None or self._lens.lens is not lens:
            self._lens = DeviceLens(lens, self._anatomy.device)
        generator = Generator(self._runner, tokenizer, self._lens.logits, Decoding(max_new_tokens))
        return generator.responses([Request(model_input) for model_input in inputs])

    def wiring(self) -> Wiring:
        """Return the graph of connections between heads and MLPs, in which circuits are sought."""
        return Wiring(self._anatomy)
