"""Estimate the memory that weights need, and compare loaded weights with their checkpoint."""

import copy
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from os.path import commonprefix
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from accelerate import init_empty_weights
from torch import Tensor
from torch.nn import Embedding, Linear
from transformers import PreTrainedModel
from transformers.modeling_utils import load_state_dict
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.auto import AutoHfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module

from fcdb.errors import ModelError
from fcdb.model.hardware import host_weight
from fcdb.model.precision import HALVES

# These formats' kernels also round the activations, but their weights can be dequantised.
UNPACKABLE = ("mxfp4", "fp8")
_SKIP_LISTS = ("modules_to_not_convert", "llm_int8_skip_modules", "ignore")


class Placement(NamedTuple):
    """The device and dtype of a model's loaded weights, and the memory that they need in bytes."""

    device: torch.device
    dtype: torch.dtype
    """The type of the weights that are not quantised."""
    n_bytes: int
    n_transient_bytes: int
    """The bytes of the largest weight while it is upcast or streamed, or 0 if none is."""
    is_streamed: bool = False
    """Whether the blocks' weights are read from the checkpoint in every pass."""
    n_mapped_bytes: int = 0
    """The bytes of the checkpoint that are also in memory while its weights are converted."""


@dataclass(frozen=True)
class WeightCounts:
    """A model's total and quantised parameter counts, from which its memory use is estimated."""

    n_parameters: int
    n_quantised: int
    n_largest: int
    """The number of parameters in the largest weight, apart from the embedding and LM head."""
    bits: float
    """The bits per quantised parameter, including its share of the scales."""

    @classmethod
    def of(cls, model: Any, quantisation: dict[str, Any]) -> Self:
        """Count the weights of `model`, which may be on the meta device.

        `quantisation` is the model's quantisation config as a dict, which is empty if it has none.
        """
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
        """Estimate the memory that the weights would need on `device`, without moving them.

        `held` is the type in which unquantised weights are kept, and `dtype` that of computation.
        """
        plain = (self.n_parameters - self.n_quantised) * held.itemsize
        is_widened = dtype == "float32" and held in HALVES
        n_bytes = plain + round(self.n_quantised * self.bits / 8)
        return Placement(device, held, n_bytes, 4 * self.n_largest * is_widened)

    def streamed(
        self, device: torch.device, held: torch.dtype, dtype: str, n_in_blocks: int
    ) -> Placement:
        """Estimate the memory needed if the blocks' `n_in_blocks` parameters are streamed."""
        n_bytes = (self.n_parameters - n_in_blocks) * held.itemsize
        # A weight is mapped as it was saved, and then converted.
        n_transient = (held.itemsize + getattr(torch, dtype).itemsize) * self.n_largest
        return Placement(device, held, n_bytes, n_transient, is_streamed=True)


def _bits(quantisation: dict[str, Any]) -> float:
    """Return the bits per quantised parameter, or 0 if the format is not known."""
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
    """Return whether weights with this quantisation config are dequantised to run in `dtype`."""
    if quantisation.get("quant_method") not in UNPACKABLE:
        return False
    if dtype == "float32":
        return True
    # It depends on the GPU and on the kernels that are installed.
    quantiser = AutoHfQuantizer.from_config(dict(quantisation), pre_quantized=True)
    quantiser.validate_environment(device_map="auto")
    return bool(quantiser.quantization_config.dequantize)


@contextmanager
def exact_constants(model: Any, dtype: str) -> Iterator[None]:
    """Temporarily restore buffers that a cast has rounded, such as RoPE's frequencies.

    A buffer that differs from a fresh model's by more than rounding was edited on purpose, and is
    left as it is.
    """
    base = without_wrapper(model)
    saved = set(base.state_dict())
    rounded = {
        name: held
        for name, held in base.named_buffers(remove_duplicate=False)
        if name not in saved and held.is_floating_point() and _is_rounded(held, held)
    }
    with ExitStack() as undo:
        for name, exact in _fresh_buffers(base, dtype) if rounded else ():
            if name in rounded and _is_rounded(rounded[name], exact):
                owner, _, attribute = name.rpartition(".")
                undo.callback(setattr, base.get_submodule(owner), attribute, rounded[name])
                setattr(base.get_submodule(owner), attribute, exact.to(rounded[name].device))
        yield


def _is_rounded(held: Tensor, exact: Tensor) -> bool:
    return any(torch.equal(held.cpu().float(), exact.to("cpu", half).float()) for half in HALVES)


def _fresh_buffers(model: Any, dtype: str) -> list[tuple[str, Tensor]]:
    with torch.random.fork_rng(devices=[]), init_empty_weights(include_buffers=False):
        fresh = type(model)._from_config(
            copy.deepcopy(model.config), dtype=getattr(torch, dtype), attn_implementation="eager"
        )
    return list(fresh.named_buffers(remove_duplicate=False))


def restore_wider_weights(model: Any, checkpoint: Path, unused: set[str]) -> None:
    """Reload in float32 each weight of `checkpoint` that was rounded when it was loaded.

    `unused` names the saved weights that the model did not load. Raises ModelError if a rounded
    matrix cannot be found in the model, as when loading has fused it with others.
    """
    held = {name: w for name, w in model.state_dict(keep_vars=True).items() if not w.is_meta}
    ignored = model._keys_to_ignore_on_load_unexpected or ()
    narrow = model.dtype
    for key, saved in _saved_weights(checkpoint):
        if saved.dtype == narrow or saved.dtype not in (torch.float32, *HALVES) or key in unused:
            continue
        rounded = saved.to(narrow)
        if torch.equal(rounded.to(saved.dtype), saved) or any(re.search(p, key) for p in ignored):
            continue
        # Loading can rename a weight, so match by value, starting with the most similar names.
        names = sorted(held, key=lambda name: -len(commonprefix([name[::-1], key[::-1]])))  # noqa: RUF071
        alike = (held[name] for name in names if held[name].shape == saved.shape)
        matches = (weight for weight in alike if torch.equal(weight.to("cpu", narrow), rounded))
        if (match := next(matches, None)) is not None:
            match.data = saved.to(match.device, torch.float32, copy=True)
        elif saved.ndim > 1:  # Loading has fused it with others. Vectors are outdated buffers.
            raise ModelError(
                f"The weight {key} is in {saved.dtype}, and would be rounded to fit this device. "
                "Use a device with room for float32 weights, or `--dtype bfloat16`."
            )


def describe_weights(model: Any, checkpoint: Path | None) -> list[str]:
    """Return phrases that say if the weights differ from `checkpoint` by edits or rounding."""
    base = without_wrapper(model)
    weights = base.state_dict()
    held = {name.replace(".base_layer.", "."): name for name in weights}
    n_compared, is_rounded = 0, False
    for key, saved in _saved_weights(checkpoint) if checkpoint else ():
        # A multimodal checkpoint's text side is saved under one name, and loaded under another.
        text_side = key.replace("language_model.model.", "model.language_model.")
        names = (
            key,
            f"{base.base_model_prefix}.{key}",
            text_side,
            key.replace("language_model.", ""),
        )
        name = next((held[name] for name in names if name in held), None)
        if name is None or not weights[name].is_floating_point() or not saved.is_floating_point():
            continue
        weight = host_weight(base, name) if weights[name].is_meta else weights[name].cpu()
        n_compared += 1
        if not torch.equal(weight, saved.to(weight.dtype)):
            return ["changed weights"]
        is_rounded = is_rounded or not torch.equal(weight.to(saved.dtype), saved)
    if base.dtype in HALVES and (is_rounded or not n_compared):
        return [f"weights rounded to {str(base.dtype).removeprefix('torch.')}"]
    return []


def _saved_weights(checkpoint: Path) -> Iterator[tuple[str, Tensor]]:
    for file in [*checkpoint.glob("model*.safetensors")] or checkpoint.glob("pytorch_model*.bin"):
        yield from load_state_dict(file).items()


def without_wrapper(model: Any) -> Any:
    """Return the transformers model inside a PEFT model, or else the model itself."""
    return next(module for module in model.modules() if isinstance(module, PreTrainedModel))
