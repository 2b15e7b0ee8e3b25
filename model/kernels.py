"""Faster float32 matrix products and attention on CPUs for which torch's default kernels are slow.

torch uses Intel's MKL, which does not use AVX-512 on AMD processors. oneDNN, which torch also
ships, is twice as fast on those, and slower on Intel's. On AMD processors without AVX-512, MKL
multiplies few rows by a large matrix half as fast again if both are transposed. The choice
depends on the processor and not on a timing, so that a machine always rounds in the same way.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache, partial
from itertools import product
from pathlib import Path
from types import MethodType
from typing import Any

import torch
from accelerate.utils import has_offloaded_params
from torch import Tensor
from torch.nn import Linear, Module, Parameter
from torch.nn.functional import linear, pad
from transformers.pytorch_utils import Conv1D

from fcdb.model.hardware import execution_device

# Below this size, setting a kernel up costs more than it saves.
MIN_WEIGHTS = 2**16
# oneDNN compiles and caches a kernel for each number of rows, so rows are padded to a few sizes.
MIN_ROWS, SIZES_PER_DOUBLING = 16, 8
# Transposing pays up to this many rows, and is done in blocks of this many values.
MAX_TRANSPOSED_ROWS, TRANSPOSED_BLOCK_VALUES = 384, 2**18
# From this length on, attention in strips of oneDNN's products beats torch's fused kernel.
MIN_STRIPPED_TOKENS = 512
# The tokens in a strip: more where each key serves one head, so that the products are as large.
GROUPED_STRIP_TOKENS, UNGROUPED_STRIP_TOKENS = 128, 256


@cache
def _is_amd_with_mkl() -> bool:
    info = Path("/proc/cpuinfo")
    return bool(
        torch.backends.mkl.is_available() and info.exists() and "AuthenticAMD" in info.read_text()
    )


@cache
def prefers_onednn() -> bool:
    """Return whether this is an AMD processor with AVX-512, and torch has both libraries."""
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return bool(_is_amd_with_mkl() and has_avx512 and torch.backends.mkldnn.is_available())


def layers_to_speed_up(model: Module) -> list[Module]:
    """Return the large linear layers with a standard `forward` that oneDNN would speed up."""
    return _large_layers(model) if prefers_onednn() else []


def _large_layers(model: Module) -> list[Module]:
    return [layer for layer in model.modules() if _is_standard(layer) and _is_large_on_cpu(layer)]


def _forward_attribute(layer: Module) -> str:
    """Return the name of the method that computes a layer, which accelerate may have wrapped."""
    return "_old_forward" if "_old_forward" in vars(layer) else "forward"


def _is_standard(layer: Module) -> bool:
    own = [MethodType(kind.forward, layer) for kind in (Linear, Conv1D)]
    return getattr(layer, _forward_attribute(layer)) in own


def _is_large_on_cpu(layer: Module) -> bool:
    is_streamed_to_cpu = has_offloaded_params(layer) and execution_device(layer).type == "cpu"
    return any(
        type(weight) is Parameter
        and weight.numel() >= MIN_WEIGHTS
        and (weight.is_cpu or is_streamed_to_cpu)
        for weight in layer.parameters()
    )


def with_onednn(layers: list[Module]) -> AbstractContextManager[None]:
    """Compute the float32 products of these layers with oneDNN. Weights get no gradient."""
    return _with_products(layers, _onednn_linear)


@contextmanager
def _with_products(layers: list[Module], multiply: Callable[..., Tensor]) -> Iterator[None]:
    with ExitStack() as undo:
        for layer in layers:
            own, name = vars(layer), _forward_attribute(layer)
            if name in own:
                undo.callback(own.update, {name: own[name]})
            else:
                undo.callback(own.pop, name, None)
            own[name] = partial(_forward, multiply, layer)
        yield


def fast_products(model: Module) -> AbstractContextManager[None]:
    """Return a context in which the model's matrix products use the fastest kernels."""
    return with_onednn(layers_to_speed_up(model))


def products_of_few_rows(model: Module) -> AbstractContextManager[None]:
    """Return a context in which the model's products suit generation, and need no gradient."""
    return _with_products(_large_layers(model) if _is_amd_with_mkl() else [], linear_of_few_rows)


def linear_of_few_rows(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return torch's `linear` of float32 values, by the kernel that is fastest for few rows."""
    if not (inputs.is_cpu and _is_amd_with_mkl()):
        return linear(inputs, weight, bias)
    if prefers_onednn():
        return _product(inputs, weight, bias)
    rows = inputs.flatten(0, -2)
    if len(rows) > MAX_TRANSPOSED_ROWS:
        return linear(inputs, weight, bias)
    output = rows.new_empty(len(rows), len(weight))
    # A block of the product stays in the cache while it is transposed back.
    step = TRANSPOSED_BLOCK_VALUES // len(rows)
    for block, target in zip(weight.split(step), output.split(step, 1), strict=True):
        target.copy_((block @ rows.T).T)
    return (output if bias is None else output.add_(bias)).view(*inputs.shape[:-1], -1)


def keep_freed_blocks() -> None:
    """Make glibc reuse freed memory, instead of returning it to the system after every layer.

    glibc unmaps a freed allocation if it is larger than any freed before, up to 32 MiB. The
    resulting page faults can take a fifth of a pass. Freeing one large allocation raises that
    threshold.
    """
    torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")


def padded_rows(n_rows: int) -> int:
    """Round a number of rows up to the next size for which a kernel is compiled.

    >>> [padded_rows(n) for n in (16, 17, 1000, 1024, 1025)]
    [16, 32, 1024, 1024, 1152]
    """
    step = max((1 << n_rows.bit_length() - 1) // SIZES_PER_DOUBLING, MIN_ROWS)
    return -(-n_rows // step) * step


def _forward(multiply: Callable[..., Tensor], layer: Any, inputs: Tensor) -> Any:
    if not inputs.numel() or inputs.dtype != torch.float32:
        return type(layer).forward(layer, inputs)
    weight = layer.weight.T if isinstance(layer, Conv1D) else layer.weight
    return multiply(inputs, weight, layer.bias)


def _onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
    return (_Product.apply if inputs.requires_grad else _product)(inputs, weight, bias)


def _product(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    rows = inputs.flatten(0, -2)
    n_rows = len(rows)
    if extra := padded_rows(n_rows) - n_rows:
        rows = pad(rows, (0, 0, 0, extra))
    with torch.no_grad():
        output: Tensor = torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")
    # Detach, because autograd forbids in-place edits to a view returned by a custom function.
    return output[:n_rows].view(*inputs.shape[:-1], -1).detach()


def suits_onednn_attention(query: Tensor) -> bool:
    """Return whether `onednn_causal_attention` is the fastest for (batch, head, token, unit)."""
    is_long = query.shape[2] >= MIN_STRIPPED_TOKENS
    return is_long and query.is_cpu and not torch.is_grad_enabled() and prefers_onednn()


def onednn_causal_attention(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """Return causal attention's output (token, head, unit) for one text (head, token, unit).

    It is computed in float32, a strip of tokens at a time.
    """
    (n_heads, n_tokens, _), n_key_heads = query.shape, len(key)
    n_grouped = n_heads // n_key_heads
    step = GROUPED_STRIP_TOKENS if n_grouped > 1 else UNGROUPED_STRIP_TOKENS
    # Whole strips need few compiled kernels. No real token attends to the padding.
    queries, keys, values = (
        pad(part.float(), (0, 0, 0, -n_tokens % step)).contiguous() for part in (query, key, value)
    )
    later = queries.new_full((step, step), -torch.inf).triu(1)
    output = query.new_empty(keys.shape[1], n_heads, value.shape[-1])
    for key_head, start in product(range(n_key_heads), range(0, n_tokens, step)):
        heads, stop = slice(key_head * n_grouped, (key_head + 1) * n_grouped), start + step
        scores = _product(scale * queries[heads, start:stop], keys[key_head, :stop], None)
        scores[:, :, start:] += later
        weights = torch.softmax(scores, -1, out=scores)
        output[start:stop, heads] = _product(weights, values[key_head, :stop].T, None).transpose(
            0, 1
        )
    return output[:n_tokens]


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(weight)
        return _product(inputs, weight, bias)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return _product(gradients[0], context.saved_tensors[0].T, None), None, None
