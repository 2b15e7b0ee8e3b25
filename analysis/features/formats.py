"""What the weights and options of each SAE library mean."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from fcdb.analysis.features.sae import Sae
from fcdb.errors import UsageError
from fcdb.store.layout import Floats

Config = Mapping[str, Any]

# Keys of cfg.json that are honoured, or that cannot change an encoding.
_SAELENS_KEYS = """
    architecture d_in d_sae dtype device metadata apply_b_dec_to_input normalize_activations
    reshape_activations k rescale_acts_by_decoder_norm activation_fn activation_fn_str
    activation_fn_kwargs finetuning_scaling_factor hook_name hook_layer hook_head_index model_name
    model_from_pretrained_kwargs prepend_bos context_size dataset_path neuronpedia_id
    sae_lens_version sae_lens_training_version decoder_init_norm l1_coefficient l1_warm_up_steps
    lp_norm l0_coefficient l0_warm_up_steps target_l0 aux_loss_coefficient use_sparse_activations
    pre_act_loss_coefficient jumprelu_init_threshold jumprelu_bandwidth jumprelu_tanh_scale
    jumprelu_sparsity_loss_mode jumprelu_ste_to_input"""
_SPARSIFY_KEYS = """
    d_in activation k signed transcode skip_connection num_latents expansion_factor
    normalize_decoder multi_topk"""
_ARCHITECTURES = ("standard", "gated", "topk", "abstopk", "jumprelu")
# SAELens folds these into the weights when training ends, and applies neither as it encodes.
_FOLDED = ("expected_average_only_in", "covariance_whitening")
_NORMALIZATIONS = ("none", "constant_norm_rescale", "layer_norm", *_FOLDED)
# TransformerLens options under which `hook_z` is no longer what the model itself computes.
_CHANGE_HEAD_OUT = ("fold_value_biases", "refactor_factored_attn_matrices")
_OTHER_NAMES = {
    "w_enc": "W_enc",
    "w_dec": "W_dec",
    "encoder.weight": "W_enc",
    "encoder.bias": "b_enc",
    "decoder.weight": "W_dec",
    "decoder.bias": "b_dec",
}


@dataclass(frozen=True)
class SavedSae:
    """An SAE, and what its files say about it."""

    sae: Sae
    format: str
    architecture: str
    hook: str | None = None
    """Where it was trained, in the words of TransformerLens or as the name of a module."""
    model: str | None = None
    centred: bool | None = False
    """Whether it was trained on centred states, or None if that is not said."""
    may_need_scale: bool = False
    """Whether it was trained on scaled states, by a factor that the weights may not hold."""
    doubts: list[str] = field(default_factory=list)
    """Reasons why its features may come out wrong, which only `force` overrules."""


class _Weights:
    """Hands out each array once, in float32, so that any which no rule has read can be refused."""

    def __init__(self, arrays: Mapping[str, Any]) -> None:
        self._left, self._names = dict(arrays), ", ".join(map(str, arrays)) or "none"
        self._sizes: dict[str, int] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._left

    def take(self, name: str, *dims: str) -> Floats:
        if name not in self._left:
            raise UsageError(f"It has no array {name}. Its arrays are: {self._names}.")
        values = np.asarray(self._left.pop(name))
        expected = [self._sizes.setdefault(d, n) for d, n in zip(dims, values.shape, strict=False)]
        if values.ndim != len(dims) or list(values.shape) != expected or not values.size:
            wanted = ", ".join(f"{self._sizes.get(dim, '')} {dim}s".strip() for dim in dims)
            raise UsageError(f"Its {name} has the shape {values.shape}, and should be ({wanted}).")
        if values.dtype.kind not in "fiu":
            raise UsageError(f"Its {name} holds {values.dtype}, and should hold real numbers.")
        with np.errstate(over="ignore"):
            values = values.astype(np.float32, copy=False)
        # The extremes show NaN too, and need no second array of this size.
        if not np.isfinite([values.min(), values.max()]).all():
            raise UsageError(f"Its {name} holds NaN or infinity. Use an earlier checkpoint.")
        return values

    def basic(self, encoder_bias: str = "b_enc") -> Sae:
        return Sae(
            self.take("W_enc", "unit", "feature"),
            self.take(encoder_bias, "feature"),
            self.take("W_dec", "feature", "unit"),
            self.take("b_dec", "unit"),
        )

    def require_all_read(self) -> None:
        if self._left:
            raise UsageError(
                f"fcdb does not know what its {next(iter(self._left))!r} does, and the features "
                "could be wrong without it. Fold it into the other arrays, or leave it out."
            )


def from_saelens(config: Config, arrays: Mapping[str, Any]) -> SavedSae:
    """Read an SAE of SAELens. Before 6.0, what is now in `metadata` was among the other keys."""
    config = {**_option(config, "metadata", {}), **config}
    architecture, k = _saelens_architecture(config)
    weights = _Weights(arrays)
    sae = _gated(weights) if architecture == "gated" else weights.basic()
    if architecture == "jumprelu" and "log_threshold" in weights:
        sae = replace(sae, threshold=np.exp(weights.take("log_threshold", "feature")))
    elif architecture == "jumprelu":
        sae = replace(sae, threshold=weights.take("threshold", "feature"))
    elif architecture.endswith("topk"):
        keeps: Any = "largest_magnitude" if architecture == "abstopk" else "largest"
        sae = replace(sae, k=_checked_k(k, sae), keeps=keeps)
        if _option(config, "rescale_acts_by_decoder_norm", False):
            sae = _with_unit_decoder(sae)
    for name in ("scaling_factor", "finetuning_scaling_factor"):
        if name in weights:
            sae = replace(sae, decoder=sae.decoder * weights.take(name, "feature")[:, None])
    weights.require_all_read()
    _require_sizes(config, d_in=sae.width, d_sae=sae.n_features)

    normalization: Any = config.get("normalize_activations") or "none"
    normalization = _FOLDED[0] if normalization is True else normalization
    _require_among("normalize_activations", normalization, _NORMALIZATIONS)
    sae = replace(
        sae,
        subtracts_bias=_option(config, "apply_b_dec_to_input", True),
        normalization="none" if normalization in _FOLDED else normalization,
    )
    hook = _option(config, "hook_name", "") or _option(config, "hook_point", "")
    loading = _option(config, "model_from_pretrained_kwargs", {})
    is_said = loading.get("center_writing_weights") is not None
    return SavedSae(
        sae,
        "saelens",
        architecture,
        hook=hook or None,
        model=_option(config, "model_name", "") or None,
        centred=_option(loading, "center_writing_weights", False) if is_said else None,
        may_need_scale=normalization == _FOLDED[0],
        doubts=_saelens_doubts(config, hook, loading),
    )


def _saelens_architecture(config: Config) -> tuple[str, Any]:
    """Return the architecture and its k. Before 6.0, top-k was an activation function."""
    architecture, k = _option(config, "architecture", "standard"), config.get("k")
    activation = config.get("activation_fn_str") or config.get("activation_fn") or "relu"
    _require_among("activation_fn", activation, ("relu", "topk"))
    if activation == "topk" and architecture in ("standard", "topk"):
        arguments = _option(config, "activation_fn_kwargs", {})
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
    _require_among("architecture", architecture, _ARCHITECTURES)
    return architecture, k


def _saelens_doubts(config: Config, hook: str, loading: Config) -> list[str]:
    doubts = []
    # Earlier configs hold every setting of the training run, so only later ones have fixed keys.
    if metadata := config.get("metadata"):
        of_training = _option(metadata, "training_architecture_details", {})
        doubts += _unknown_options(config, [*_SAELENS_KEYS.split(), *metadata, *of_training])
    if hook.endswith("hook_z"):
        changes = [name for name in _CHANGE_HEAD_OUT if loading.get(name)]
        doubts += [f"it was trained with {name}, which changes head_out" for name in changes]
    return doubts


def _gated(weights: _Weights) -> Sae:
    """Return the JumpReLU SAE that a gated one equals, as its two paths share their directions."""
    sae, scale = weights.basic("b_mag"), np.exp(weights.take("r_mag", "feature"))
    threshold = sae.encoder_bias - weights.take("b_gate", "feature") * scale
    return replace(sae, encoder=sae.encoder * scale, threshold=threshold)


def _with_unit_decoder(sae: Sae) -> Sae:
    """Move the lengths of the decoder's rows into the encoder."""
    lengths = np.sqrt(np.einsum("fu,fu->f", sae.decoder, sae.decoder))
    return replace(
        sae,
        encoder=sae.encoder * lengths,
        encoder_bias=sae.encoder_bias * lengths,
        decoder=sae.decoder / lengths.clip(np.finfo(np.float32).tiny)[:, None],
    )


def from_sparsify(config: Config, arrays: Mapping[str, Any]) -> SavedSae:
    """Read an SAE or a transcoder of EleutherAI's sparsify."""
    weights, is_transcoder = _Weights(arrays), _option(config, "transcode", False)
    sae = Sae(
        weights.take("encoder.weight", "feature", "unit").T,
        weights.take("encoder.bias", "feature"),
        weights.take("W_dec", "feature", "unit"),
        weights.take("b_dec", "unit"),
        subtracts_bias=not is_transcoder,
        is_transcoder=is_transcoder,
    )
    if _option(config, "skip_connection", False):
        sae = replace(sae, skip=weights.take("W_skip", "unit", "unit").T)
    weights.require_all_read()
    _require_sizes(config, d_in=sae.width, num_latents=sae.n_features)
    activation, k = _option(config, "activation", "topk"), _checked_k(config.get("k"), sae)
    _require_among("activation", activation, ("topk", "groupmax"))
    if activation == "groupmax" and sae.n_features % k:
        raise UsageError(f"Its {sae.n_features} features do not make k = {k} equal groups.")
    sae = replace(sae, k=k, keeps="largest_of_group" if activation == "groupmax" else "largest")
    doubts = _unknown_options(config, _SPARSIFY_KEYS.split())
    if config.get("signed"):
        doubts.append("its config sets 'signed', which sparsify itself no longer applies")
    return SavedSae(sae, "sparsify", activation, doubts=doubts)


def from_arrays(given: Mapping[str, Any], *, is_gemma_scope: bool = False) -> SavedSae:
    """Read arrays that come with no config. `k` and `apply_b_dec_to_input` may be among them."""
    options = {
        name: np.asarray(given[name]).tolist()
        for name in ("k", "apply_b_dec_to_input")
        if name in given
    }
    if "b_dec" in given and "apply_b_dec_to_input" not in options and not is_gemma_scope:
        raise UsageError(
            "Some SAEs subtract b_dec from their input and others do not. Add the entry "
            "apply_b_dec_to_input, True or False, and the entry k if it is a top-k SAE."
        )
    arrays: dict[str, Any] = {}
    for name in (name for name in given if name not in options):
        if (usual := _OTHER_NAMES.get(name, name)) in arrays:
            raise UsageError(f"It has {usual} twice, once as {name}. Leave one out.")
        # A torch Linear keeps its weight as (output, input).
        arrays[usual] = np.transpose(given[name]) if str(name).endswith(".weight") else given[name]
    if len(shape := np.shape(arrays.get("W_enc", 0))) == 2:
        arrays = {"b_dec": np.zeros(shape[0]), "b_enc": np.zeros(shape[1])} | arrays
    weights = _Weights(arrays)
    sae, architecture = weights.basic(), "standard"
    sae = replace(sae, subtracts_bias=_option(options, "apply_b_dec_to_input", False))
    if "threshold" in weights:
        sae, architecture = replace(sae, threshold=weights.take("threshold", "feature")), "jumprelu"
    if "k" in options:
        sae, architecture = replace(sae, k=_checked_k(options["k"], sae)), "topk"
    weights.require_all_read()
    return SavedSae(sae, "gemma_scope" if is_gemma_scope else "arrays", architecture)


def _option(config: Config, name: str, default: Any) -> Any:
    """Return an option, which must have the type of its default."""
    if (value := config.get(name)) is None:
        return default
    if type(value) is not type(default):
        raise UsageError(f"Its {name} is {value!r:.80}, and should be a {type(default).__name__}.")
    return value


def _unknown_options(config: Config, known: Collection[str]) -> list[str]:
    """Describe each unknown option that is switched on. A text of several words is only a note."""
    notes = [name for name, value in config.items() if isinstance(value, str) and " " in value]
    unknown = (name for name, value in config.items() if value and name not in (*known, *notes))
    return [f"its config sets {name!r:.80}, which fcdb does not know" for name in unknown]


def _require_among(name: str, value: Any, known: tuple[str, ...]) -> None:
    if value not in known:
        raise UsageError(f"Its {name} is {value!r:.80}. fcdb reads only {', '.join(known)}.")


def _require_sizes(config: Config, **sizes: int) -> None:
    for name, size in sizes.items():
        if (config.get(name) or size) != size:
            raise UsageError(
                f"Its config gives {name} = {config[name]!r:.80}, but its weights have {size}. "
                "Use the cfg.json that they were saved with."
            )


def _checked_k(k: Any, sae: Sae) -> int:
    if type(k) is not int or not 0 < k <= sae.n_features:
        raise UsageError(f"Its k is {k!r:.80}, and should be from 1 to {sae.n_features}.")
    return k
