"""What is particular to text encoders: recognising them, their tokenizers and their blocks."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors
from torch import Tensor
from torch.nn import Module
from transformers import AutoModel, AutoModelForTextEncoding, PreTrainedTokenizerFast
from transformers.models.auto import modeling_auto

from fcdb.model.hook_points import HookPoint, StreamPoint
from fcdb.model.sites import Call, is_close, linear_layers
from fcdb.model.weights import without_wrapper

# The encoder-decoder families whose encoder can be loaded alone.
_WITH_DECODER = ("t5", "mt5", "umt5")


def is_encoder(config: Any) -> bool:
    """Return whether a configuration is that of a model which fcdb runs as a text encoder."""
    if getattr(config, "is_decoder", False):
        return False
    is_masked = config.model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    return config.model_type in _WITH_DECODER or (is_masked and not config.is_encoder_decoder)


def text_config(config: Any) -> Any:
    """Return the part of a configuration that describes the blocks which fcdb runs."""
    return config if is_encoder(config) else config.get_text_config(decoder=True)


def encoder_class(config: Any) -> Any:
    """Return the transformers auto class that loads an encoder without any head or decoder."""
    return AutoModelForTextEncoding if config.model_type in _WITH_DECODER else AutoModel


def part_to_run(model: Any) -> Any:
    """Return an encoder without its heads or decoder. A causal model is returned whole."""
    if not is_encoder(model.config):
        return model
    body = without_wrapper(model).base_model
    return getattr(body, "encoder", body) if body.config.model_type in _WITH_DECODER else body


def n_reserved_positions(model: Any) -> int:
    """Return how many position embeddings no token gets. RoBERTa counts from after its padding."""
    table = getattr(getattr(model, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    return 0 if padding is None else int(padding) + 1


def with_offsets(tokenizer: Any) -> Any:
    """Return an equivalent of ESM's tokenizer that gives offsets, or else `tokenizer` itself."""
    if type(tokenizer).__name__ != "EsmTokenizer":
        return tokenizer
    vocabulary, special = tokenizer.get_vocab(), tokenizer.special_tokens_map
    fast = Tokenizer(models.WordLevel(vocabulary, special["unk_token"]))
    known = Regex("|".join(map(re.escape, sorted(vocabulary, key=lambda t: (-len(t), t)))))
    steps = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Split(known, "isolated")]
    fast.pre_tokenizer, fast.decoder = pre_tokenizers.Sequence(steps), decoders.Fuse()
    first, last = special["cls_token"], special["eos_token"]
    fast.post_processor = processors.BertProcessing(
        (last, vocabulary[last]), (first, vocabulary[first])
    )
    return PreTrainedTokenizerFast(tokenizer_object=fast, **special)


def enclosing_tokens(tokenizer: Any) -> tuple[list[int], list[int]]:
    """Return the ids that a tokenizer puts before and after a text, such as [CLS] and [SEP]."""
    encoding = tokenizer("a").encodings[0]
    own = [n for n, sequence in enumerate(encoding.sequence_ids) if sequence is not None]
    return encoding.ids[: own[0]], encoding.ids[own[-1] + 1 :]


def encoder_block_sites(
    block: Module, calls: Sequence[Call], entering: Tensor, leaving: Tensor
) -> dict[str, HookPoint]:
    """Return the hook point of each site that an encoder's block has, by the site's name.

    Encoders group their layers into modules in many ways, so the sites are found from the order of
    the linear layers: those that make the queries, keys and values, then attention's output
    projection, and then the MLP's. `calls` records the block's modules in one pass.
    """
    layers = set(linear_layers(block))
    linear = [(m, x, y) for m, x, y in calls if m in layers and x is not None and y is not None]
    later = [call for call in linear if not torch.equal(call[1], linear[0][1])]
    if len(later) < 3:
        return {}
    (projection, heads, attended), (first, mlp_input, _), *_, (last, neurons, added) = later
    n_units = entering.shape[-1]
    # The outermost module finishes last.
    *_, mlp = (
        c.module for c in calls if first in c.module.modules() and is_close(c.input, mlp_input)
    )
    points = {
        "head_out": HookPoint(projection, True, heads.shape[-1]),
        "mlp_in": HookPoint(mlp, True, n_units),
        "mlp_act": HookPoint(last, True, neurons.shape[-1]),
    }
    if not attended.shape == added.shape == entering.shape:
        return points
    summed = entering + attended.to(entering)
    for norm, _, normed in (call for call in calls if is_close(call.input, summed)):
        if is_close(leaving, summed + added.to(summed)):
            points["resid_mid"] = StreamPoint(norm, True, n_units)
        # In BERT, a norm follows each addition, and its output is the stream.
        elif normed is not None and any(
            is_close(c.input, normed + added.to(normed)) for c in calls
        ):
            points["resid_mid"] = HookPoint(norm, False, n_units)
        else:
            continue
        points["attn_out"] = HookPoint(projection, False, n_units)
        return points | {"mlp_out": HookPoint(last, False, n_units)}
    return points
