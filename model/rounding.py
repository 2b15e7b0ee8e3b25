"""Measuring how far rounding alone moves a model's states.

Some models magnify rounding a thousandfold: Pythia-160m's attention weights move by 1% in float32.
Repeating a pass with noise in the last digits of every matrix product shows by how much, on any
device and without a second copy of the weights.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from fcdb.store.layout import Floats
from fcdb.store.same_model import REPRODUCTION_SLACK, TOLERANCES, state_errors

# A float32 product is off by a few units of its last place, since its sum rounds at every term.
# Half-precision products are summed in float32 and rounded once.
_NOISE = {torch.float32: 2**-21, torch.float16: 2**-11, torch.bfloat16: 2**-8}
# Two correct passes may differ by this many times what the noise does.
MARGIN = 4
# Other texts may round worse than those tried, so float32 must pass with this much room.
ROOM = 5
# However badly a model rounds, a larger error could be a wrong mask or position.
MAX_ERROR = TOLERANCES["bfloat16"]


@contextmanager
def rounding_noise(model: torch.nn.Module) -> Iterator[None]:
    """Make every linear layer round differently, as another processor or batch would."""
    generator = torch.Generator().manual_seed(0)

    def perturb(_: Any, __: Any, output: Tensor) -> Tensor:
        noise = torch.empty(output.shape, dtype=torch.float32, device="cpu")
        noise.uniform_(-1, 1, generator=generator)
        return (output + output * noise.to(output.device) * _NOISE[output.dtype]).to(output.dtype)

    with ExitStack() as hooks:
        for module in model.modules():
            if type(module).forward in (torch.nn.Linear.forward, Conv1D.forward):
                hooks.enter_context(module.register_forward_hook(perturb))
        yield


def strict_tolerance(dtype: str) -> float:
    return TOLERANCES[dtype] / (ROOM if dtype == "float32" else 1)


def is_rounding(errors: Floats, dtype: str, rounding: Callable[[], Floats]) -> bool:
    """Return whether each error is tiny, or within the model's own rounding, measured on demand.

    Going layer by layer keeps the early layers strict in a model whose late ones round badly.
    """
    if errors.max() <= (tolerance := strict_tolerance(dtype)):
        return True
    return bool(errors.max() <= MAX_ERROR and (errors <= rounding().clip(tolerance)).all())


def measure_rounding(model: torch.nn.Module, compute: Callable[[], Floats]) -> Floats:
    """Return each layer's largest error that rounding explains in (layer, token, unit) values."""
    exact = compute()
    with rounding_noise(model):
        return np.asarray(MARGIN * state_errors(compute(), exact).max(1))


def excess_error(
    model: torch.nn.Module,
    compute: Callable[[], Floats],
    got: Floats,
    expected: Floats,
    tolerance: float,
) -> float:
    """Return the worst error if the rounding in `compute` cannot explain it, and otherwise 0."""
    errors = np.nan_to_num(state_errors(got, expected), nan=np.inf).max(1)
    if errors.max() <= tolerance:
        return 0.0
    rounding = measure_rounding(model, compute)
    # A refusal needs more room than a choice of runner, since nothing slower can take over.
    with_room = REPRODUCTION_SLACK * rounding.clip(max=tolerance)
    return float(errors[errors > np.maximum(rounding, with_room).clip(tolerance)].max(initial=0))
