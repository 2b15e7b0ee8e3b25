"""Setting a model up to compute in a given precision, and undoing it afterwards.

Eager attention in half precision overflows or loses most of its digits in several models, so
attention scores are always computed in float32.
"""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.nn.utils import parametrize
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask

from fcdb.errors import ModelError, NonFiniteError

HALVES = (torch.bfloat16, torch.float16)
FLOAT32_ATTENTION = "fcdb_float32"
_REPACKS_WEIGHTS = "support_avx512bf16_for_cpu"


def float32_attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    *args: Any,
    **kwargs: Any,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The model's own eager attention, softcap and all, on widened inputs."""
    if attention_mask is not None and attention_mask.dtype in HALVES:
        # A float32 score can outweigh float16's lowest value, and so see through the mask.
        masked = attention_mask == torch.finfo(attention_mask.dtype).min
        attention_mask = attention_mask.float().masked_fill(masked, torch.finfo(torch.float32).min)
    own_type = parametrize.type_before_parametrizations(module)
    eager = sys.modules[own_type.__module__].eager_attention_forward
    widened = (query.float(), key.float(), value.float())
    output, weights = eager(module, *widened, attention_mask, *args, **kwargs)
    return output.to(query.dtype), weights


AttentionInterface.register(FLOAT32_ATTENTION, float32_attention)
AttentionMaskInterface.register(FLOAT32_ATTENTION, eager_mask)


class _Widen(torch.nn.Module):
    def forward(self, weight: torch.Tensor) -> torch.Tensor:
        return weight.float()


@contextmanager
def computing_in(model: Any, dtype: str) -> Iterator[None]:
    """Make `model` return attention weights and compute in `dtype`, without dropout or gradients.

    Under float32, half-precision weights are widened as they are used. That gives the numbers of
    a float32 copy in half of its memory.
    """
    with ExitStack() as undo:
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
            # On some CPUs, bitsandbytes would rewrite 4-bit weights and compute in bfloat16.
            if getattr(module, _REPACKS_WEIGHTS, False):
                undo.callback(setattr, module, _REPACKS_WEIGHTS, True)
                setattr(module, _REPACKS_WEIGHTS, False)
        model.eval()
        undo.callback(model.set_attn_implementation, model.config._attn_implementation)
        if dtype == "float32":
            model.set_attn_implementation("eager")
            _widen_on_use(model, undo)
        else:
            _use_float32_attention(model, dtype)
        for backend in (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul):  # type: ignore[attr-defined]
            # Notebooks often allow TF32, which keeps 10 of float32's 23 bits.
            undo.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
            backend.fp32_precision = "ieee"
        with torch.no_grad(), torch.autocast(model.device.type, enabled=False):
            yield


def _widen_on_use(model: torch.nn.Module, undo: ExitStack) -> None:
    for module in list(model.modules()):
        # In reverse, so that undoing puts the weights back in their first order.
        for name, weight in reversed(list(module.named_parameters(recurse=False))):
            if weight.dtype in HALVES:
                parametrize.register_parametrization(module, name, _Widen(), unsafe=True)
                undo.callback(parametrize.remove_parametrizations, module, name, False)


def has_replaceable_attention(model: Any) -> bool:
    return hasattr(sys.modules[type(model.get_decoder()).__module__], "eager_attention_forward")


def _use_float32_attention(model: Any, dtype: str) -> None:
    if has_replaceable_attention(model):
        model.set_attn_implementation(FLOAT32_ATTENTION)
    if model.config._attn_implementation != FLOAT32_ATTENTION:
        raise ModelError(
            f"A {model.config.model_type} model cannot compute its attention in float32 while the "
            f"rest is in {dtype}, so its weights would be unreliable. Use --dtype float32."
        )


def non_finite_state(layer: int, whose: str = "") -> NonFiniteError:
    return NonFiniteError(
        f"Layer {layer} has a non-finite state{whose}. Half precision overflows in some models, so "
        "use --dtype float32 and a new --name. If that is in use, the weights are damaged: "
        "download or save them again."
    )
