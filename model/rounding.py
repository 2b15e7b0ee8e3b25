"""Measuring how far rounding alone moves a model's states.

Some models magnify rounding a thousandfold: Pythia-160m's attention weights move by 1% in float32.
Repeating a pass with noise in the last digits of every matrix product shows by how much, on any
device and without a second copy of the weights.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from fcdb.model.anatomy import Anatomy
from fcdb.store.layout import Floats
from fcdb.store.same_model import REPRODUCTION_SLACK, state_errors

# A float32 product is off by a few units of its last place, since its sum rounds at every term.
# Half-precision products are summed in float32 and rounded once.
_NOISE = {torch.float32: 2**-21, torch.float16: 2**-11, torch.bfloat16: 2**-8}
# Two correct passes may differ by this many times what the noise does.
MARGIN = 4


@contextmanager
def rounding_noise(model: torch.nn.Module) -> Iterator[None]:
    """Make every linear layer round differently, as another processor or batch would."""
    generator = torch.Generator().manual_seed(0)

    def perturb(_: Any, __: Any, output: Tensor) -> Tensor:
        noise = torch.empty(output.shape, dtype=torch.float32).uniform_(-1, 1, generator=generator)
        return (output + output * noise.to(output.device) * _NOISE[output.dtype]).to(output.dtype)

    with ExitStack() as hooks:
        for module in model.modules():
            if type(module).forward in (torch.nn.Linear.forward, Conv1D.forward):
                hooks.enter_context(module.register_forward_hook(perturb))
        yield


@contextmanager
def recorded_states(anatomy: Anatomy) -> Iterator[list[Floats]]:
    """Yield a list that gains each layer's states (token, unit) as a pass over one text runs."""
    layers: list[Floats] = []

    def keep(_: int, states: Tensor) -> None:
        layers.append(states[0].to("cpu", torch.float32, copy=True).numpy())

    with anatomy.watching(keep, lambda *_: None):
        yield layers


def plain_states(anatomy: Anatomy, token_ids: Sequence[int]) -> Floats:
    """The states (layer, token, unit) of one plain pass."""
    with recorded_states(anatomy) as layers:
        anatomy.forward(input_ids=torch.tensor([list(token_ids)], device=anatomy.device))
    return np.stack(layers)


def state_rounding(anatomy: Anatomy, token_ids: Sequence[int]) -> Floats:
    """For each layer, the largest error that rounding explains in the states of this text."""
    with rounding_noise(anatomy.model):
        noisy = plain_states(anatomy, token_ids)
    return np.asarray(MARGIN * state_errors(noisy, plain_states(anatomy, token_ids)).max(1))


def excess_error(
    anatomy: Anatomy, token_ids: Sequence[int], got: Floats, expected: Floats, tolerance: float
) -> float:
    """The worst error in a text's states if rounding cannot explain it, and otherwise 0."""
    errors = np.nan_to_num(state_errors(got, expected), nan=np.inf).max(1)
    if errors.max() <= tolerance:
        return 0.0
    rounding = state_rounding(anatomy, token_ids)
    # A refusal needs more room than a choice of method, since nothing slower can take over.
    with_room = REPRODUCTION_SLACK * rounding.clip(max=tolerance)
    return float(errors[errors > np.maximum(rounding, with_room).clip(tolerance)].max(initial=0))
