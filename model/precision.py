"""Run a model in a given precision, and measure its rounding error.

Eager attention in half precision overflows or loses most of its digits in several models, so
attention scores are always computed in float32.

Some models magnify rounding error a thousandfold: Pythia-160m's attention weights move by 1% in
float32. Repeating a pass with noise in the last digits of every matrix product measures this, on
any device and without a second copy of the weights.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from accelerate.utils import has_offloaded_params
from torch import Tensor
from torch.nn import Embedding, Linear, Parameter
from torch.nn.functional import linear
from torch.nn.utils import parametrize
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask
from transformers.pytorch_utils import Conv1D

from fcdb.errors import ModelError, NonFiniteError
from fcdb.model.hardware import execution_device, explaining_out_of_memory
from fcdb.model.hook_points import eager_attention_of
from fcdb.store.layout import Floats
from fcdb.store.same_model import REPRODUCTION_SLACK, TOLERANCES, state_errors

HALVES = (torch.bfloat16, torch.float16)
FLOAT32_ATTENTION = "fcdb_float32"
# The number of the LM head's rows that are cast to float32 at a time.
HEAD_ROWS = 4096
_REPACKS_WEIGHTS = "support_avx512bf16_for_cpu"

# A float32 product is off by a few units of its last place, since its sum rounds at every term.
# Half-precision products are summed in float32 and rounded once.
_NOISE = {torch.float32: 2**-21, torch.float16: 2**-11, torch.bfloat16: 2**-8}
# Two correct passes may differ by this many times the effect of the simulated noise.
MARGIN = 4
# Other texts may have more rounding error than those tested, so a strict test has this margin.
SAFETY_FACTOR = 5
# A larger error is never put down to rounding, because it could be a wrong mask or position.
MAX_ERROR = TOLERANCES["bfloat16"]


def float32_attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    *args: Any,
    **kwargs: Any,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Call the model's own eager attention, including any softcap, on float32 inputs."""
    if attention_mask is not None and attention_mask.dtype in HALVES:
        # A float32 score can outweigh float16's lowest value, and so see through the mask.
        masked = attention_mask == torch.finfo(attention_mask.dtype).min
        attention_mask = attention_mask.float().masked_fill(masked, torch.finfo(torch.float32).min)
    eager = eager_attention_of(module)
    widened = (query.float(), key.float(), value.float())
    output, weights = eager(module, *widened, attention_mask, *args, **kwargs)
    return output.to(query.dtype), weights


AttentionInterface.register(FLOAT32_ATTENTION, float32_attention)
AttentionMaskInterface.register(FLOAT32_ATTENTION, eager_mask)


class _Widen(torch.nn.Module):
    """A parametrisation that upcasts a weight to float32 whenever it is used."""

    _lent: Tensor | None = None

    def lend(self, scratch: Tensor, *_: Any) -> None:
        """Upcast into `scratch` the next time only, unless a backward pass may need the result."""
        self._lent = None if torch.is_grad_enabled() else scratch

    def forward(self, weight: Tensor) -> Tensor:
        scratch, self._lent = self._lent, None
        if scratch is None:
            return weight.float()
        return scratch[: weight.numel()].view(weight.shape).copy_(weight)


@contextmanager
def computing_in(model: Any, dtype: str) -> Iterator[None]:
    """Make `model` return attention weights and compute in `dtype`, without dropout or gradients.

    Under float32, half-precision weights are upcast each time they are used. That gives the results
    of a float32 copy in half the memory. Every setting is restored on exit.
    """
    with ExitStack() as undo:
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
            # On some CPUs, bitsandbytes would rewrite 4-bit weights and compute in bfloat16.
            if getattr(module, _REPACKS_WEIGHTS, False):
                undo.callback(setattr, module, _REPACKS_WEIGHTS, True)
                setattr(module, _REPACKS_WEIGHTS, False)
        model.eval()
        undo.callback(model.set_attn_implementation, _attention_by_part(model.config))
        if dtype == "float32":
            model.set_attn_implementation("eager")
            _widen_on_use(model, undo)
        else:
            _use_float32_attention(model, dtype)
        for backend in (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul):  # type: ignore[attr-defined]
            # Notebooks often allow TF32, which keeps 10 of float32's 23 bits.
            undo.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
            backend.fp32_precision = "ieee"
        no_autocast = torch.autocast(execution_device(model).type, enabled=False)
        with torch.no_grad(), no_autocast, explaining_out_of_memory():
            yield


def _attention_by_part(config: Any) -> dict[str, str]:
    """Return the attention implementation's name for `config` (key "") and for each sub-config."""
    parts = {"": config} | {name: getattr(config, name, None) for name in config.sub_configs}
    return {name: part._attn_implementation for name, part in parts.items() if part is not None}


def _widen_on_use(model: Any, undo: ExitStack) -> None:
    head = model.get_output_embeddings()
    in_head = set(head.modules() if head is not None else ())
    # A CPU takes five times as long to fill new memory, so its linear layers share one buffer.
    # A replaced `forward` cannot share it: it may use its weight after calling another layer.
    on_cpu = {
        layer: layer.weight.numel()
        for layer in model.modules()
        if type(layer) in (Linear, Conv1D) and layer not in in_head and layer.weight.is_cpu
        if "forward" not in vars(layer)
    }
    scratch = torch.empty(max(on_cpu.values(), default=0), dtype=torch.float32, device="cpu")
    for module in list(model.modules()):
        if has_offloaded_params(module):
            _widen_placeholders(module, undo)
            continue
        # An embedding or LM head can take gigabytes, so it is never upcast all at once.
        own_type, table = type(module), module._parameters.get("weight")
        if table is not None and table.dtype in HALVES:
            is_scaled = isinstance(module, Embedding) and hasattr(module, "embed_scale")
            if own_type.forward is Embedding.forward or is_scaled:
                _replace_forward(module, partial(_embed_widened, module, own_type, table), undo)
            elif own_type.forward is Linear.forward and module in in_head:
                _replace_forward(module, partial(_unembed_widened, module, table), undo)
        # In reverse, so that undoing puts the weights back in their first order.
        for name, weight in reversed(list(module.named_parameters(recurse=False))):
            if weight.dtype in HALVES:
                widen = _Widen()
                parametrize.register_parametrization(module, name, widen, unsafe=True)
                undo.callback(parametrize.remove_parametrizations, module, name, False)
                if module in on_cpu and name == "weight":
                    lend = partial(widen.lend, scratch)
                    undo.enter_context(module.register_forward_pre_hook(lend))


def _widen_placeholders(module: torch.nn.Module, undo: ExitStack) -> None:
    """Make offloaded weights load as float32: accelerate casts each to its placeholder's type."""
    for name, placeholder in list(module.named_parameters(recurse=False)):
        if placeholder.dtype in HALVES:
            undo.callback(setattr, module, name, placeholder)
            setattr(module, name, Parameter(placeholder.float(), requires_grad=False))


def _replace_forward(module: torch.nn.Module, forward: Any, undo: ExitStack) -> None:
    """Replace a module's `forward` inside any accelerate wrapper, unless the user has set one."""
    if original := vars(module).get("_old_forward"):
        undo.callback(setattr, module, "_old_forward", original)
        module._old_forward = forward
    elif "forward" not in vars(module):
        undo.callback(delattr, module, "forward")
        module.forward = forward


def _embed_widened(module: Any, own_type: Any, table: torch.Tensor, ids: torch.Tensor) -> Any:
    """Run an embedding's own `forward` on a float32 copy of only the rows that `ids` need.

    `own_type` is the module's class before any parametrisation, and `table` is its weight.
    """
    small, rows = object.__new__(own_type), table.index_select(0, ids.flatten()).float()
    vars(small).update(vars(module), _parameters={"weight": rows}, padding_idx=None)
    return own_type.forward(small, torch.arange(len(rows), device=ids.device).view(ids.shape))


def _unembed_widened(module: Any, table: torch.Tensor, states: torch.Tensor) -> torch.Tensor:
    # Keeping each part's logits until the end would stop its weights' memory from being reused.
    logits = states.new_empty(*states.shape[:-1], len(table))
    for rows in (slice(first, first + HEAD_ROWS) for first in range(0, len(table), HEAD_ROWS)):
        logits[..., rows] = linear(states, table[rows].float())
    return logits if module.bias is None else logits + module.bias


def has_replaceable_attention(model: Any) -> bool:
    """Return whether the model's attention goes through transformers' AttentionInterface."""
    return eager_attention_of(model.get_decoder()) is not None


def _use_float32_attention(model: Any, dtype: str) -> None:
    if has_replaceable_attention(model):
        model.set_attn_implementation(FLOAT32_ATTENTION)
    if model.config._attn_implementation != FLOAT32_ATTENTION:
        raise ModelError(
            f"A {model.config.model_type} model cannot compute its attention in float32 while the "
            f"rest is in {dtype}, so its weights would be unreliable. Use `--dtype float32`."
        )


def non_finite_state(layer: int, whose: str = "") -> NonFiniteError:
    """Return the error for NaN or infinity at a layer. `whose` is a phrase naming the query."""
    return NonFiniteError(
        f"Layer {layer} has a non-finite state{whose}. Half precision overflows in some models, so "
        "use `--dtype float32` and a new `--name`. If that is in use, the weights are damaged: "
        "download or save them again."
    )


@contextmanager
def rounding_noise(model: torch.nn.Module, dtype: torch.dtype | None = None) -> Iterator[None]:
    """Add rounding-sized noise to every linear layer, to simulate another processor or batch.

    The noise is that of `dtype`, which is by default the type in which each layer computes.
    """
    generator = torch.Generator().manual_seed(0)

    def perturb(_: Any, __: Any, output: Tensor) -> Tensor:
        noise = torch.empty(output.shape, dtype=torch.float32, device="cpu")
        noise.uniform_(-1, 1, generator=generator)
        size = _NOISE[dtype or output.dtype]
        return (output + output * noise.to(output.device) * size).to(output.dtype)

    with ExitStack() as hooks:
        for module in model.modules():
            if type(module).forward in (torch.nn.Linear.forward, Conv1D.forward):
                hooks.enter_context(module.register_forward_hook(perturb))
        yield


def strict_tolerance(dtype: str) -> float:
    """Return the relative error below which two passes in `dtype` are taken to agree."""
    return TOLERANCES[dtype] / (SAFETY_FACTOR if dtype == "float32" else 1)


def is_rounding(errors: Floats, tolerances: Floats, rounding: Callable[[], Floats]) -> bool:
    """Return whether each layer's relative error in `errors` is small enough to be rounding.

    `rounding()` returns each layer's limit, and is called only if an error exceeds its entry of
    `tolerances`. Separate limits keep early layers strict even if late ones round badly.
    """
    if (errors <= tolerances).all():
        return True
    return bool(errors.max() <= MAX_ERROR and (errors <= rounding().clip(tolerances)).all())


def measure_rounding(model: torch.nn.Module, compute: Callable[[], Floats]) -> Floats:
    """Return, for each layer, the relative error in `compute()` that rounding could explain.

    `compute` runs `model` and returns states (layer, token, unit). It is called with and without
    simulated rounding noise, and the largest difference is multiplied by `MARGIN`.
    """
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
    """Return the largest relative error of `got` that rounding does not explain, or 0 if none.

    `got` and `expected` are states (layer, token, unit). A layer's error counts, in full, if it
    exceeds both `tolerance` and the rounding error that is measured by repeating `compute()`.
    """
    errors = np.nan_to_num(state_errors(got, expected), nan=np.inf).max(1)
    if errors.max() <= tolerance:
        return 0.0
    rounding = measure_rounding(model, compute)
    # Allow more than when choosing a runner, because here there is no slower fallback.
    with_room = REPRODUCTION_SLACK * rounding.clip(max=tolerance)
    return float(errors[errors > np.maximum(rounding, with_room).clip(tolerance)].max(initial=0))
