"""How much memory a model's weights take, worked out from its configuration."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch.nn import Embedding, Linear
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.auto import AutoHfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module

from fcdb.model.precision import HALVES

# The kernels of these formats round the activations too, but their weights can be unpacked.
UNPACKABLE = ("mxfp4", "fp8")
_SKIP_LISTS = ("modules_to_not_convert", "llm_int8_skip_modules", "ignore")


class Placement(NamedTuple):
    """Where a model's weights would be held, and how."""

    device: torch.device
    dtype: torch.dtype
    """The type of the weights that are not quantised."""
    n_bytes: int
    n_widened_bytes: int
    """What the largest weight takes while it is widened for use, if weights are."""


@dataclass(frozen=True)
class WeightCounts:
    n_parameters: int
    n_quantised: int
    n_largest: int
    """The size of the largest weight that a pass uses whole."""
    bits: float
    """What each quantised parameter takes, with its share of the scales."""

    @classmethod
    def of(cls, model: Any, quantisation: dict[str, Any]) -> Self:
        """Count the weights of `model`, which may be on the meta device."""
        skipped = [
            p.removeprefix("re:") for key in _SKIP_LISTS for p in quantisation.get(key) or ()
        ]
        # bitsandbytes replaces linear layers only.
        packs_experts = quantisation.get("quant_method") != "bitsandbytes"
        head, n_quantised, n_largest = model.get_output_embeddings(), 0, 0
        for path, weight in model.named_parameters():
            name = path.rpartition(".")[0]
            if (module := model.get_submodule(name)) is head or isinstance(module, Embedding):
                continue
            n_largest = max(n_largest, weight.numel())
            is_linear = isinstance(module, Linear | Conv1D) and weight.ndim == 2
            is_experts = packs_experts and name.endswith("experts") and weight.ndim == 3
            if (is_linear or is_experts) and should_convert_module(name, skipped):
                n_quantised += weight.numel()
        bits = _bits(quantisation)
        return cls(model.num_parameters(), n_quantised if bits else 0, n_largest, bits)

    def placed(self, device: torch.device, held: torch.dtype, dtype: str) -> Placement:
        """Return the sizes if the weights are held in `held`, and computed with in `dtype`."""
        plain = (self.n_parameters - self.n_quantised) * held.itemsize
        is_widened = dtype == "float32" and held in HALVES
        n_bytes = plain + round(self.n_quantised * self.bits / 8)
        return Placement(device, held, n_bytes, 4 * self.n_largest * is_widened)


def _bits(quantisation: dict[str, Any]) -> float:
    """Return the bits of a quantised weight, or 0 if the format is not known."""
    method = quantisation.get("quant_method")
    if method in UNPACKABLE:
        return 4 + 8 / 32 if method == "mxfp4" else 8
    if quantisation.get("load_in_8bit"):
        return 8
    if quantisation.get("load_in_4bit"):
        return 4 + (8 if quantisation.get("bnb_4bit_use_double_quant") else 32) / 64
    groups = (quantisation.get("config_groups") or {}).values()
    scheme = next((group["weights"] for group in groups if group.get("weights")), quantisation)
    bits = scheme.get("bits") or scheme.get("num_bits") or 0
    group_size = scheme.get("group_size") or 0
    # Each group has a half-precision scale and a zero point.
    return float(bits + (16 + bits) / group_size if bits and group_size > 0 else bits)


def is_unpacked(quantisation: dict[str, Any], dtype: str) -> bool:
    """Return whether loading turns the quantised weights into ordinary ones."""
    if quantisation.get("quant_method") not in UNPACKABLE:
        return False
    if dtype == "float32":
        return True
    # It depends on the GPU and on the kernels that are installed.
    quantiser = AutoHfQuantizer.from_config(dict(quantisation), pre_quantized=True)
    quantiser.validate_environment(device_map="auto")
    return bool(quantiser.quantization_config.dequantize)
