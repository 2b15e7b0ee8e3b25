"""Faster float32 matrix products on the CPU."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor
from torch.nn import Linear, Module

# Below this many rows, the product waits on memory whichever library computes it.
MIN_ROWS = 16
# Each number of rows compiles a kernel of 0.6 MB, and these two caches would keep 1,024 of them.
for _cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
    os.environ.setdefault(_cache, "64")


def has_faster_linear(model: Module) -> bool:
    weight = next(model.parameters())
    is_built_in = torch.backends.mkldnn.is_available() and hasattr(
        torch.ops.mkldnn, "_linear_pointwise"
    )
    return is_built_in and weight.device.type == "cpu" and weight.dtype == torch.float32


@contextmanager
def faster_linear(model: Module, enabled: bool = True) -> Iterator[None]:
    """Compute linear layers with oneDNN, which is much faster than torch's default on AMD chips.

    It rounds differently, so callers check it against plain passes first.
    """
    with ExitStack() as undo:
        for module in model.modules() if enabled and has_faster_linear(model) else ():
            if type(module) is Linear and "forward" not in vars(module):
                module.forward = partial(_forward, module)  # type: ignore[method-assign]
                undo.callback(delattr, module, "forward")
        yield


def _forward(module: Linear, inputs: Tensor) -> Tensor:
    if inputs.numel() < MIN_ROWS * inputs.shape[-1]:
        return torch.nn.functional.linear(inputs, module.weight, module.bias)
    output: Tensor = torch.ops.mkldnn._linear_pointwise(
        inputs, module.weight, module.bias, "none", [], ""
    )
    return output
