"""The SAEs of sparsify, Gemma Scope, Llama Scope and dictionary_learning."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fcdb.analysis.features.formats import (
    Arrays,
    Config,
    SavedSae,
    Weights,
    checked_k,
    checked_positive,
    decoder_norms,
    from_arrays,
    gemma_scope_hook,
    option,
    require_among,
    require_sizes,
    site_layer_of,
    sparsify_hook,
    unknown_options,
)
from fcdb.errors import UsageError

_SPARSIFY_KEYS = """
    d_in activation k signed transcode skip_connection num_latents expansion_factor
    normalize_decoder multi_topk"""
_GEMMA_SCOPE_KEYS = """
    architecture type model_name hf_hook_point_in hf_hook_point_out width l0 affine_connection"""
# Llama Scope's training code has other variants, but every published SAE has these settings.
_LLAMA_SCOPE_SETTINGS = {
    "act_fn": "jumprelu",
    "norm_activation": "dataset-wise",
    "sparsity_include_decoder_norm": True,
    "use_decoder_bias": True,
    "apply_decoder_bias_to_pre_encoder": False,
    "use_glu_encoder": False,
}
# Its other keys, which are read or which affect only training.
_LLAMA_SCOPE_KEYS = """
    d_model d_sae expansion_factor hook_point_in hook_point_out jump_relu_threshold
    dataset_average_activation_norm device dtype seed bias_init_method decoder_exactly_fixed_norm
    init_decoder_norm init_encoder_norm init_encoder_with_decoder_transpose lp l1_coefficient
    l1_coefficient_warmup_steps top_k k_warmup_steps use_batch_norm_mse use_ghost_grads tp_size
    ddp_size"""
_SCOPE_CONTEXT_SIZE = 1024
# By class: the architecture, whether b_dec is subtracted, and the entries only used in training.
DICTIONARY_CLASSES = {
    "AutoEncoder": ("standard", True, ()),
    "AutoEncoderNew": ("standard", False, ()),
    "GatedAutoEncoder": ("gated", True, ()),
    "JumpReluAutoEncoder": ("jumprelu", False, ()),
    "AutoEncoderTopK": ("topk", True, ("threshold",)),
    "BatchTopKSAE": ("jumprelu", True, ("k",)),
    "MatryoshkaBatchTopKSAE": ("jumprelu", True, ("k", "group_sizes")),
}
_DICTIONARY_NAMES = {
    "bias": "b_dec",
    "decoder_bias": "b_dec",
    "gate_bias": "b_gate",
    "mag_bias": "b_mag",
}


def from_sparsify(config: Config, arrays: Arrays) -> SavedSae:
    """Read an SAE or a transcoder of EleutherAI's sparsify."""
    weights, is_transcoder = Weights(arrays), option(config, "transcode", False)
    sae = replace(weights.basic(), subtracts_bias=not is_transcoder, is_transcoder=is_transcoder)
    if option(config, "skip_connection", False):
        sae = replace(sae, skip=weights.take("W_skip", "unit", "unit").T)
    weights.require_all_read()
    require_sizes(config, d_in=sae.width, num_latents=sae.n_features)
    activation, k = option(config, "activation", "topk"), checked_k(config.get("k"), sae)
    require_among("activation", activation, ("topk", "groupmax"))
    keeps: Any = "largest"
    if activation == "groupmax":
        if sae.n_features % k:
            raise UsageError(f"Its {sae.n_features} features do not make k = {k} equal groups.")
        keeps = "largest_of_group"
    elif option(config, "signed", False):  # An option of early versions
        activation, keeps = "abstopk", "largest_magnitude"
    doubts = unknown_options(config, _SPARSIFY_KEYS.split())
    return SavedSae(replace(sae, k=k, keeps=keeps), "sparsify", activation, doubts=doubts)


def from_sparsify_folder(config: Config, arrays: Arrays, folder: Path, run: Config) -> SavedSae:
    """Build a sparsify SAE from its `config` and `arrays`, and record where it attaches.

    `folder` is where it was saved, and its name gives the hooked module. `run` is the training
    run's config.json, from the folder above.
    """
    saved = from_sparsify(config, arrays)
    if "sae" not in run and "transcode" not in run:  # The file is some other program's.
        run = {}
    if option(run, "transcode", False):
        # Until February 2025 only the run's config marked a transcoder, and b_dec was subtracted
        # from a transcoder's input too. Both changed together, so `subtracts_bias` is right.
        saved = replace(saved, sae=replace(saved.sae, is_transcoder=True))
    elif not run and "transcode" not in config:
        is_named_so = "transcoder" in "/".join(folder.parts[-4:]).lower()
        if is_named_so or saved.sae.skip is not None:
            raise UsageError(
                "It looks like a transcoder from before February 2025, but only its training "
                "run's config.json says so. Put that in the folder above, or add "
                '"transcode": false to cfg.json if it is an SAE.'
            )
    module = sparsify_hook(folder)
    return replace(
        saved,
        hook=f"{module}.input" if module and saved.sae.is_transcoder else module,
        output_hook=module,
        model=option(run, "model", "") or None,
        context_size=option(run, "ctx_len", 0) or None,
    )


def is_gemma_scope(arrays: Arrays) -> bool:
    """Return whether the arrays have exactly the names that Gemma Scope's SAEs use."""
    names = {name.lower() for name in arrays} - {"affine_skip_connection"}
    return names == {"w_enc", "b_enc", "w_dec", "b_dec", "threshold"}


def from_gemma_scope(config: Config, arrays: Arrays, folder: Path) -> SavedSae:
    """Read a JumpReLU SAE or transcoder of Gemma Scope. Only Gemma Scope 2 has configs.

    The hook point is inferred from the path `folder` if the config does not give it.
    """
    require_among("architecture", config.get("architecture", "jump_relu"), ("jump_relu",))
    require_among("type", config.get("type", "sae"), ("sae", "transcoder"))
    hook = option(config, "hf_hook_point_in", "") or gemma_scope_hook(folder)
    place = site_layer_of(hook or "")
    reads_mlp = place is not None and place.site in ("mlp_in", "resid_mid")
    weights = Weights(arrays)
    sae = replace(weights.basic(), threshold=weights.take_threshold())
    sae = replace(sae, is_transcoder=reads_mlp or config.get("type") == "transcoder")
    if sae.is_transcoder and "affine_skip_connection" in weights:
        sae = replace(sae, skip=weights.take("affine_skip_connection", "unit", "unit"))
    weights.require_all_read()
    usual_output = f"blocks.{place.layer}.hook_mlp_out" if place and reads_mlp else None
    return SavedSae(
        sae,
        "gemma_scope",
        "jumprelu",
        hook=hook,
        output_hook=option(config, "hf_hook_point_out", "") or usual_output,
        model=option(config, "model_name", "") or None,
        prepend_bos=True,
        context_size=_SCOPE_CONTEXT_SIZE,
        doubts=unknown_options(config, _GEMMA_SCOPE_KEYS.split()),
    )


def from_llama_scope(config: Config, arrays: Arrays) -> SavedSae:
    """Read a JumpReLU SAE of Llama Scope, given its hyperparams.json."""
    for name, value in _LLAMA_SCOPE_SETTINGS.items():
        require_among(name, config.get(name, value), (value,))
    hook = option(config, "hook_point_in", "")
    if option(config, "hook_point_out", hook) != hook:
        raise UsageError(
            f"It is a transcoder of {hook!r:.80}, whose input and output have separate scales. "
            "fcdb reads only Llama Scope's SAEs."
        )
    weights = Weights(arrays)
    sae = weights.basic()
    weights.require_all_read()
    require_sizes(config, d_model=sae.width, d_sae=sae.n_features)
    norm = option(config, "dataset_average_activation_norm", {}).get("in")
    scale = math.sqrt(sae.width) / checked_positive(norm, "Its dataset_average_activation_norm")
    threshold = checked_positive(config.get("jump_relu_threshold"), "Its jump_relu_threshold")
    # The threshold is in the model's units, and applies to a feature times its decoder's norm.
    with np.errstate(over="ignore"):
        thresholds = np.float32(threshold * scale) / decoder_norms(sae)
    return SavedSae(
        replace(sae, threshold=thresholds, input_scale=scale),
        "llama_scope",
        "jumprelu",
        hook=hook or None,
        prepend_bos=True,
        context_size=_SCOPE_CONTEXT_SIZE,
        doubts=unknown_options(config, [*_LLAMA_SCOPE_KEYS.split(), *_LLAMA_SCOPE_SETTINGS]),
    )


def from_dictionary_learning(dict_class: str, arrays: Arrays) -> SavedSae:
    """Read the state dict of a dictionary_learning SAE, whose class is named `dict_class`."""
    architecture, subtracts_bias, unused = DICTIONARY_CLASSES[dict_class]
    used = {_DICTIONARY_NAMES.get(n, n): values for n, values in arrays.items() if n not in unused}
    if architecture == "gated":
        weights = Weights(used)
        sae = replace(weights.gated(), subtracts_bias=subtracts_bias)
        weights.require_all_read()
    else:
        sae = from_arrays(used | {"apply_b_dec_to_input": subtracts_bias}).sae
    return SavedSae(sae, "dictionary_learning", architecture)
