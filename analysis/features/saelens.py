"""The SAEs of SAELens: its configs from before and after version 6.0, and its listed releases."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fcdb.analysis.features.formats import (
    Arrays,
    Config,
    SavedSae,
    Weights,
    checked_k,
    checked_positive,
    decoder_norms,
    option,
    require_among,
    require_sizes,
    unknown_options,
)
from fcdb.analysis.features.sae import Sae
from fcdb.errors import UsageError

# Keys of cfg.json that are honoured, or that cannot change an encoding.
_KEYS = """
    architecture d_in d_out d_sae dtype device metadata apply_b_dec_to_input normalize_activations
    reshape_activations k rescale_acts_by_decoder_norm activation_fn activation_fn_str
    activation_fn_kwargs finetuning_scaling_factor hook_name hook_layer hook_head_index model_name
    model_from_pretrained_kwargs prepend_bos context_size dataset_path neuronpedia_id
    sae_lens_version sae_lens_training_version decoder_init_norm l1_coefficient l1_warm_up_steps
    lp_norm l0_coefficient l0_warm_up_steps target_l0 aux_loss_coefficient use_sparse_activations
    pre_act_loss_coefficient jumprelu_init_threshold jumprelu_bandwidth jumprelu_tanh_scale
    jumprelu_sparsity_loss_mode jumprelu_ste_to_input"""
_ARCHITECTURES = (
    *("standard", "gated", "topk", "abstopk", "jumprelu"),
    *("transcoder", "topk_transcoder", "jumprelu_transcoder"),
    *("skip_transcoder", "topk_skip_transcoder", "jumprelu_skip_transcoder"),
)
# SAELens folds these into the weights when training ends, and applies neither as it encodes.
_FOLDED = ("expected_average_only_in", "covariance_whitening")
_NORMALIZATIONS = ("none", "constant_norm_rescale", "layer_norm", *_FOLDED)
# TransformerLens options under which `hook_z` is no longer what the model itself computes.
_CHANGE_HEAD_OUT = ("fold_value_biases", "refactor_factored_attn_matrices")
_CENTRED = {"model_from_pretrained_kwargs": {"center_writing_weights": True}}


class _Release(NamedTuple):
    """The settings that a published repository's SAE files lack, from SAELens's release list."""

    repository: str
    folders: str
    """A pattern for the folders that the correction applies to."""
    overrides: Config
    needs_scale: bool = False
    """Whether the list holds an input scale that the files lack."""


_RELEASES = (
    _Release("GPT2-Small-SAEs-Reformatted", ".*", _CENTRED),
    _Release("GPT2-Small-Feature-Splitting-Experiment-Layer-8", ".*", _CENTRED),
    _Release("gpt2-small-mlp-out-saes", ".*", _CENTRED, needs_scale=True),
    _Release("Gemma-2b-Residual-Stream-SAEs", r".*blocks\.12\..*", {}, needs_scale=True),
    _Release(
        "Mistral-7B-Residual-Stream-SAEs", ".*", {"normalize_activations": "constant_norm_rescale"}
    ),
)
# A folder that was copied out of one of those repositories still has its name.
_COPIED_FOLDERS = {
    r"mistral_7b_layer_(8|16|24)": "Mistral-7B-Residual-Stream-SAEs",
    r"sae_group_gpt2_blocks\.\d+\.hook_mlp_out_24576.v\d": "gpt2-small-mlp-out-saes",
    r"gemma_2b_blocks\.12\.hook_resid_post_16384": "Gemma-2b-Residual-Stream-SAEs",
}


def from_saelens_folder(config: Config, arrays: Arrays, folder: Path, scaler: Config) -> SavedSae:
    """Read saved files as `SAE.from_pretrained` does, with the corrections for their release.

    `scaler` holds the options in activation_scaler.json, which only a training checkpoint has.
    """
    release = next((r for r in _RELEASES if r.repository in str(folder)), None)
    if release and re.fullmatch(release.folders, folder.name):
        saved = from_saelens({**config, **release.overrides}, arrays)
        saved = replace(saved, needs_scale=release.needs_scale and saved.may_need_scale)
    else:
        saved = from_saelens(config, arrays)
    for pattern, repository in _COPIED_FOLDERS.items():
        # A config from 6.0 or later was saved again by SAELens, with the corrections in it.
        if not release and "metadata" not in config and re.fullmatch(pattern, folder.name):
            saved.doubts.append(
                f"its folder is named like those of {repository}, whose files lack settings that "
                "fcdb applies only if the path has that repository's name"
            )
    if scaler.get("has_whitening"):
        raise UsageError(
            "It is a checkpoint whose whitening is not yet folded into its weights. Use the SAE "
            "that SAELens saves when training ends."
        )
    if not saved.may_need_scale or scaler.get("scaling_factor") is None:
        return saved
    scale = checked_positive(scaler["scaling_factor"], "Its scaling_factor")
    sae = replace(saved.sae, input_scale=scale)
    return replace(saved, sae=sae, may_need_scale=False, needs_scale=False)


def from_saelens(config: Config, arrays: Arrays) -> SavedSae:
    """Read an SAE from SAELens's config and weights, in the layout from before or after 6.0."""
    config = {**option(config, "metadata", {}), **config}
    architecture, k = _architecture(config)
    normalization: Any = config.get("normalize_activations") or "none"
    normalization = _FOLDED[0] if normalization is True else normalization
    is_transcoder = architecture.endswith("transcoder")
    # A transcoder of SAELens does not undo a normalisation on its output.
    known = ("none",) if is_transcoder else _NORMALIZATIONS
    require_among("normalize_activations", normalization, known)
    sae = replace(
        _read_weights(config, Weights(arrays), architecture, k),
        subtracts_bias=option(config, "apply_b_dec_to_input", True) and not is_transcoder,
        normalization="none" if normalization in _FOLDED else normalization,
        is_transcoder=is_transcoder,
    )
    require_sizes(config, d_in=sae.width, d_sae=sae.n_features)

    hook = option(config, "hook_name", "") or option(config, "hook_point", "")
    loading = option(config, "model_from_pretrained_kwargs", {})
    # SAELens takes a config from before 6.0 that does not mention BOS to have had one.
    prepend_bos = config.get("prepend_bos", None if "metadata" in config else True)
    return SavedSae(
        sae,
        "saelens",
        architecture,
        hook=hook or None,
        output_hook=option(config, "hook_name_out", "") or None,
        model=option(config, "model_name", "") or None,
        centred=_flag("center_writing_weights", loading.get("center_writing_weights")),
        may_need_scale=normalization == _FOLDED[0],
        prepend_bos=_flag("prepend_bos", prepend_bos),
        context_size=option(config, "context_size", 0) or None,
        doubts=_doubts(config, hook, loading),
    )


def _flag(name: str, value: Any) -> bool | None:
    """Return the `value` of the config option `name`, which must be a Boolean or None."""
    return None if value is None else bool(option({name: value}, name, False))


def _architecture(config: Config) -> tuple[str, Any]:
    """Return the architecture and its k. Before 6.0, top-k was an activation function."""
    architecture, k = option(config, "architecture", "standard"), config.get("k")
    activation = config.get("activation_fn_str") or config.get("activation_fn") or "relu"
    require_among("activation_fn", activation, ("relu", "topk"))
    if activation == "topk" and architecture in ("standard", "topk"):
        arguments = option(config, "activation_fn_kwargs", {})
        architecture, k = "abstopk" if arguments.get("signed") else "topk", arguments.get("k", k)
    elif activation == "topk":
        raise UsageError(f"Its config asks for both topk and {architecture}. Keep the right one.")
    elif k is not None and config.get("architecture") is None:
        raise UsageError('Its config has a k but no architecture. Add "architecture": "topk".')
    if architecture.endswith("batchtopk"):
        raise UsageError(
            "It is a BatchTopK checkpoint, whose features depend on the batch. Save it with "
            "SAELens's save_inference_model, which turns it into a JumpReLU SAE."
        )
    require_among("architecture", architecture, _ARCHITECTURES)
    return architecture, k


def _read_weights(config: Config, weights: Weights, architecture: str, k: Any) -> Sae:
    """Build the SAE of one architecture from its weights, folding in any scaling factors.

    `k` is the unchecked number of active features from the config, for a top-k architecture.
    """
    activation = architecture.partition("_")[0]
    sae = weights.gated() if activation == "gated" else weights.basic()
    if activation == "jumprelu" and "log_threshold" in weights:
        sae = replace(sae, threshold=np.exp(weights.take("log_threshold", "feature")))
    elif activation == "jumprelu":
        sae = replace(sae, threshold=weights.take_threshold())
    elif activation in ("topk", "abstopk"):
        keeps: Any = "largest_magnitude" if activation == "abstopk" else "largest"
        sae = replace(sae, k=checked_k(k, sae), keeps=keeps)
        if option(config, "rescale_acts_by_decoder_norm", False):
            norms = decoder_norms(sae)
            sae = replace(
                sae,
                encoder=sae.encoder * norms,
                encoder_bias=sae.encoder_bias * norms,
                decoder=sae.decoder / norms[:, None],
            )
    if "skip" in architecture:
        sae = replace(sae, skip=weights.take("W_skip", "unit", "unit").T)
    for name in ("scaling_factor", "finetuning_scaling_factor"):
        if name in weights:
            sae = replace(sae, decoder=sae.decoder * weights.take(name, "feature")[:, None])
    weights.require_all_read()
    return sae


def _doubts(config: Config, hook: str, loading: Config) -> list[str]:
    """Return the reasons, if any, why fcdb might compute this SAE's features wrongly.

    `hook` names the activations that it reads, and `loading` has the TransformerLens options with
    which the model was loaded for training.
    """
    doubts = []
    # Earlier configs hold every setting of the training run, so only later ones have fixed keys.
    if metadata := config.get("metadata"):
        of_training = option(metadata, "training_architecture_details", {})
        doubts += unknown_options(config, [*_KEYS.split(), *metadata, *of_training])
    if hook.endswith("hook_z"):
        changes = [name for name in _CHANGE_HEAD_OUT if loading.get(name)]
        doubts += [f"it was trained with {name}, which changes head_out" for name in changes]
    return doubts
