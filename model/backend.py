"""The interface through which patching, circuits and steering run a model.

`Backend` is all that exact patches need. Gradients and generation are further protocols, which a
backend may lack. `torch_backend.py` implements all three for transformers models.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from fcdb.model.hardware import TokenBudget
from fcdb.model.inputs import Callbacks, ModelInput, Read, SiteLayer, StartingStates, StoredStates
from fcdb.model.sampling import Response
from fcdb.store.layout import Indices
from fcdb.store.lens import Lens, Values
from fcdb.store.manifest import Shape
from fcdb.terminal import Reporter


@dataclass(frozen=True)
class ModelDescription:
    """A model's architecture name, dimensions and device, and the width of each of its sites."""

    model_type: str
    shape: Shape
    device: torch.device
    widths: Mapping[str, Mapping[int, int]]
    """The number of values for each token, by site and then by each layer that has it."""
    heads: Mapping[str, Mapping[int, int]]
    """Likewise the number of heads, or 0 where each has the size of a head's output."""

    def head_size(self, block: int) -> int:
        return self.widths["head_out"][block] // self.shape.n_heads

    def n_heads_at(self, site: str, block: int) -> int:
        """Return how many heads a site has. Several heads may share each key and value."""
        return self.heads[site][block] or self.widths[site][block] // self.head_size(block)

    def head_units(self, block: int, head: int) -> slice:
        """Return where one head's values are, in `head_out`, `query`, `key` or `value`."""
        return slice(head * self.head_size(block), (head + 1) * self.head_size(block))


class Backend(Protocol):
    """A loaded model that runs inputs with edits, and reads values at its sites."""

    budget: TokenBudget
    """The number of tokens that it takes at a time. It is set by `prepare`."""
    starts_from_stored: bool
    """Whether an edited input can start from its stored, unedited states."""
    skips_unchanged_tokens: bool
    """Whether, starting from stored states, it computes only the tokens from the first edit on."""

    def describe(self) -> ModelDescription: ...

    def prepare(self, longest: Indices, reporter: Reporter, *, from_stored: bool = False) -> None:
        """Choose the fastest correct way to run inputs. Call this before `run`.

        The candidates are tested on `longest`, the token ids of the longest input. `from_stored`
        says that the inputs will be edited runs that start from stored states.
        """

    def run(
        self,
        inputs: Sequence[ModelInput],
        reads: Sequence[Read],
        stored: StoredStates | None = None,
        callbacks: Callbacks | None = None,
        start: StartingStates | None = None,
    ) -> list[Tensor]:
        """Run the model on `inputs`, and return each read's values in float32, on its device.

        `stored` holds any unedited states from which the pass may start. `callbacks` are called
        during the pass. With `start`, every token begins at that block, which `can_start_at` must
        have allowed.
        """

    def can_start_at(self, block: int, token_ids: Indices) -> bool:
        """Return whether a pass over `token_ids` is right if it begins at a block's input."""

    def rounding_error(self, token_ids: Indices) -> float:
        """Run the model on `token_ids`, and return its last state's relative rounding error."""


class Gradients(NamedTuple):
    """Some sites' values in one pass, and a metric's gradients with respect to them."""

    last_states: Tensor
    """(input, unit), on the host."""
    values: dict[SiteLayer, Tensor]
    """(token, unit), input after input."""
    gradients: dict[SiteLayer, Tensor]


class GradientBackend(Backend, Protocol):
    """A backend that also gives gradients, for attribution patching and circuits."""

    def differentiate(
        self,
        inputs: Sequence[ModelInput],
        firsts: Sequence[int],
        places: Sequence[SiteLayer],
        slope: Callable[[Values], Values],
        stored: StoredStates | None,
    ) -> Gradients:
        """Return the values at `places`, and a metric's gradients there, from one backward pass.

        For each input, they cover the tokens from its position in `firsts` to its end. `slope`
        takes the inputs' last states, and gives the metric's gradient with respect to each.
        `stored` holds any unedited states from which the pass may start.
        """


class GeneratingBackend(Backend, Protocol):
    """A backend that also continues its inputs, for steering."""

    def generate(
        self, inputs: Sequence[ModelInput], tokenizer: Any, lens: Lens, max_new_tokens: int
    ) -> list[Response]:
        """Return the greedy continuation of each input under its edits. `lens` is the model's."""
