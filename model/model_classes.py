"""Which configurations describe a decoder that fcdb can run, and which class loads each."""

from typing import Any

from transformers import AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.auto import modeling_auto

from fcdb.errors import ModelError


def auto_class(config: Any, *, with_vision: bool = False) -> Any:
    """Return the class for text alone if there is one, and else that for images and text."""
    if _is_multimodal(config) and (with_vision or not _is_causal(config)):
        return AutoModelForImageTextToText
    return AutoModelForCausalLM


def require_decoder(name: str, config: Any) -> None:
    """Refuse a model that is not a decoder with one residual stream, or that does not hold one."""
    kind = config.model_type
    masked = kind in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    if config.is_encoder_decoder:
        what = "an encoder-decoder model"
    elif masked and not getattr(config, "is_decoder", False):
        what = "an encoder model"
    elif not _is_causal(config) and not _is_multimodal(config):
        what = "not a causal language model"
    elif (n_streams := getattr(config.get_text_config(decoder=True), "altup_num_inputs", 1)) > 1:
        raise ModelError(
            f"{name} ({kind}) has no single residual stream: its blocks pass on {n_streams} states "
            "for each token. Use a model with one, such as Gemma 3."
        )
    else:
        return
    raise ModelError(
        f"{name} is {what} ({kind}). fcdb needs a decoder-only language model; "
        "`fcdb models` lists some."
    )


def _is_causal(config: Any) -> bool:
    return config.model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or (
        "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    )


def _is_multimodal(config: Any) -> bool:
    return config.model_type in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
