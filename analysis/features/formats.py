"""What the readers of all SAE formats share: checks of weights and configs, and hook names.

This file also reads the simplest format, a dict of arrays. Its messages begin with "It" or "Its"
because `read_sae` puts a sentence that names the SAE in front of them.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fcdb.analysis.features.sae import Sae
from fcdb.errors import UsageError
from fcdb.store.layout import Floats

Config = Mapping[str, Any]
Arrays = Mapping[str, Any]
ARRAY_OPTIONS = ("k", "apply_b_dec_to_input")
LOAD_WITH_SAELENS = "load it with sae_lens.SAE.from_pretrained and pass that to `exp.encode`"
_OTHER_NAMES = {
    "w_enc": "W_enc",
    "w_dec": "W_dec",
    "encoder.weight": "W_enc",
    "encoder.bias": "b_enc",
    "decoder.weight": "W_dec",
    "decoder.bias": "b_dec",
}
_BLOCK = re.compile(r"(?:\w+\.)*?(?:blocks|layers|h)[._](\d{1,9})(?:\.([\w.]+))?", re.ASCII)
_GEMMA_SCOPE_BLOCK = re.compile(r"layer_(\d{1,9})(?:_.*)?", re.ASCII)
_GEMMA_SCOPE_REPOSITORY = re.compile(r"gemma-scope.*-(res|mlp|att|transcoders)\b")
# TransformerLens's name for the stream before the MLP, once it is normalised but has no gain yet.
BEFORE_GAIN = "ln2.hook_normalized"
_GEMMA_SCOPE_HOOKS = {
    **dict.fromkeys(("res", "resid_post"), "hook_resid_post"),
    **dict.fromkeys(("mlp", "mlp_out"), "hook_mlp_out"),
    **dict.fromkeys(("att", "attn_out"), "attn.hook_z"),
    "transcoders": BEFORE_GAIN,
    **dict.fromkeys(("transcoder", "clt"), "mlp.hook_in"),
}
SUBLAYERS = {"mlp": "mlp_out"} | dict.fromkeys(("attn", "self_attn", "attention"), "attn_out")
# By the name within a block: the site, and whether it is the next layer's.
_WITHIN_BLOCK = {
    **dict.fromkeys(("hook_resid_pre", "hook_in", "input"), ("resid", 0)),
    **dict.fromkeys(("hook_resid_post", "hook_out", ""), ("resid", 1)),
    **dict.fromkeys(("hook_attn_out", "attn.hook_out"), ("attn_out", 0)),
    **dict.fromkeys(("hook_mlp_out", "mlp.hook_out", "post_feedforward_layernorm"), ("mlp_out", 0)),
    **dict.fromkeys(("mlp.hook_post", "mlp.out.hook_in"), ("mlp_act", 0)),
    **dict.fromkeys(("attn.hook_z", "attn.o.hook_in"), ("head_out", 0)),
    **dict.fromkeys(("mlp.input", "mlp.hook_in", "pre_feedforward_layernorm"), ("mlp_in", 0)),
    # TransformerLens's hook_mlp_in comes before the norm.
    **dict.fromkeys(("hook_resid_mid", "hook_mlp_in", BEFORE_GAIN), ("resid_mid", 0)),
    "self_attn.o_proj.input": ("head_out", 0),
    **{module: (site, 0) for module, site in SUBLAYERS.items()},
}


@dataclass(frozen=True)
class SavedSae:
    """A loaded SAE, with its file format, its architecture and what is known of its training."""

    sae: Sae
    format: str
    architecture: str
    hook: str | None = None
    """The activations that the SAE reads, as a TransformerLens hook or as the name of a module."""
    output_hook: str | None = None
    """The activations that a transcoder predicts."""
    model: str | None = None
    centred: bool | None = False
    """Whether the SAE was trained on centred states, or None if its files do not say."""
    may_need_scale: bool = False
    """Whether the SAE was trained on scaled states, by a factor that its weights may lack."""
    needs_scale: bool = False
    """Whether the scale factor is known to be missing from the SAE's files."""
    prepend_bos: bool | None = None
    """Whether the training texts began with a BOS token, or None if the files do not say."""
    context_size: int | None = None
    """The number of tokens in each training sequence."""
    assumption: str | None = None
    """An assumption made in reading the files, which is reported with the reconstruction error."""
    doubts: list[str] = field(default_factory=list)
    """Reasons why the features may be wrong. With any, encoding is refused unless it is forced."""


class Weights:
    """An SAE's arrays, each of which is taken once, so that any left unread can be refused.

    Arrays are requested by SAELens's names, and are also found under those of a torch `Linear`.
    """

    def __init__(self, arrays: Arrays) -> None:
        self._names = ", ".join(map(str, arrays)) or "none"
        self._sizes: dict[str, int] = {}
        self._left: dict[str, Any] = {}
        for name, values in arrays.items():
            if (usual := _OTHER_NAMES.get(name, name)) in self._left:
                raise UsageError(f"It has {usual} twice, once as {name}. Leave one out.")
            # A torch Linear keeps its weight as (output, input).
            self._left[usual] = np.transpose(values) if str(name).endswith(".weight") else values

    def __contains__(self, name: str) -> bool:
        return name in self._left

    def take(self, name: str, *dims: str) -> Floats:
        """Remove the array `name` and return it in float32.

        `dims` names its dimensions, whose sizes must agree with those of the arrays taken before.
        Raise `UsageError` if the array is absent, has another shape or is not finite.
        """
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

    def take_threshold(self) -> Floats:
        """Return each feature's threshold. A single number applies to all of them."""
        if "threshold" in self and np.ndim(self._left["threshold"]) == 0:
            return np.full(self._sizes["feature"], self.take("threshold"))
        return self.take("threshold", "feature")

    def basic(self, encoder_bias: str = "b_enc", *, biases_optional: bool = False) -> Sae:
        """Take the two weight matrices and the two biases, and return them as a ReLU SAE.

        `encoder_bias` is the name of that array. With `biases_optional`, an absent bias is zero.
        """

        def bias(name: str, dim: str) -> Floats:
            if biases_optional and name not in self:
                return np.zeros(self._sizes[dim], np.float32)
            return self.take(name, dim)

        return Sae(
            self.take("W_enc", "unit", "feature"),
            bias(encoder_bias, "feature"),
            self.take("W_dec", "feature", "unit"),
            bias("b_dec", "unit"),
        )

    def gated(self) -> Sae:
        """Return the JumpReLU SAE that is equivalent to the gated SAE with these weights."""
        sae, scale = self.basic("b_mag"), np.exp(self.take("r_mag", "feature"))
        threshold = sae.encoder_bias - self.take("b_gate", "feature") * scale
        return replace(sae, encoder=sae.encoder * scale, threshold=threshold)

    def require_all_read(self) -> None:
        """Raise `UsageError` if any array was not taken, since ignoring it could be wrong."""
        if self._left:
            raise UsageError(
                f"fcdb does not know what its {next(iter(self._left))!r} does, and the features "
                "could be wrong without it. Fold it into the other arrays, or leave it out."
            )


def from_arrays(given: Arrays) -> SavedSae:
    """Read arrays that come with no config. `k` and `apply_b_dec_to_input` may be among them."""
    options = {name: np.asarray(given[name]).tolist() for name in ARRAY_OPTIONS if name in given}
    if "k" in given and "threshold" in given:
        return _from_batch_top_k(given)
    if "b_dec" in given and "apply_b_dec_to_input" not in options:
        raise UsageError(
            "Some SAEs subtract b_dec from their input and others do not. Add the entry "
            "apply_b_dec_to_input, True or False, and the entry k if it is a top-k SAE."
        )
    weights = Weights({name: values for name, values in given.items() if name not in options})
    sae, architecture = weights.basic(biases_optional=True), "standard"
    sae = replace(sae, subtracts_bias=option(options, "apply_b_dec_to_input", False))
    if "threshold" in weights:
        sae, architecture = replace(sae, threshold=weights.take_threshold()), "jumprelu"
    if "k" in options:
        sae, architecture = replace(sae, k=checked_k(options["k"], sae)), "topk"
    weights.require_all_read()
    return SavedSae(sae, "arrays", architecture)


def _from_batch_top_k(given: Arrays) -> SavedSae:
    """Convert the state dict of a BatchTopK SAE, using its threshold and ignoring its k."""
    if np.ndim(given["threshold"]) or not np.asarray(given["threshold"]) >= 0:
        raise UsageError(
            "It has both k and a threshold, and only one of them can apply. A trained BatchTopK "
            "SAE has one threshold of 0 or more, and this does not. Leave out one of the two."
        )
    arrays = {name: values for name, values in given.items() if name != "k"}
    if "encoder.weight" in arrays:
        arrays.setdefault("apply_b_dec_to_input", True)
    assumption = (
        "The SAE has both k and a threshold, and was read as BatchTopK, by its threshold alone. "
        "dictionary_learning's AutoEncoderTopK saves the same entries: for that, pass the module."
    )
    return replace(from_arrays(arrays), assumption=assumption)


def decoder_norms(sae: Sae) -> Floats:
    """Return the norm of each feature's decoder row, clipped above zero so that it can divide."""
    norms: Floats = np.sqrt(np.einsum("fu,fu->f", sae.decoder, sae.decoder))
    return norms.clip(np.finfo(np.float32).tiny)


def option(config: Config, name: str, default: Any) -> Any:
    """Return `config[name]`, which must have the type of `default`, or `default` if it is unset."""
    if (value := config.get(name)) is None:
        return default
    if type(value) is not type(default):
        raise UsageError(f"Its {name} is {value!r:.80}, and should be a {type(default).__name__}.")
    return value


def unknown_options(config: Config, known: Collection[str]) -> list[str]:
    """Return a description of each option in `config` that is switched on but is not `known`.

    A string with spaces is taken for a comment, and is ignored.
    """
    notes = [name for name, value in config.items() if isinstance(value, str) and " " in value]
    unknown = (name for name, value in config.items() if value and name not in (*known, *notes))
    return [f"its config sets {name!r:.80}, which fcdb does not know" for name in unknown]


def require_among(name: str, value: Any, known: tuple[Any, ...]) -> None:
    """Raise `UsageError` unless the `value` of the config option `name` is one of `known`."""
    if value not in known:
        choices = ", ".join(map(str, known))
        raise UsageError(f"Its {name} is {value!r:.80}. fcdb reads only {choices}.")


def require_sizes(config: Config, **sizes: int) -> None:
    """Raise `UsageError` if the config gives other values than the weights' `sizes`."""
    for name, size in sizes.items():
        if (config.get(name) or size) != size:
            raise UsageError(
                f"Its config gives {name} = {config[name]!r:.80}, but its weights have {size}. "
                "Use the config that they were saved with."
            )


def checked_k(k: Any, sae: Sae) -> int:
    """Return `k`, or raise `UsageError` unless it is an int from 1 to `sae.n_features`."""
    if type(k) is not int or not 0 < k <= sae.n_features:
        raise UsageError(f"Its k is {k!r:.80}, and should be from 1 to {sae.n_features}.")
    return k


def checked_positive(value: Any, name: str) -> float:
    """Return `value` as a float, or raise `UsageError` unless it is a finite, positive number.

    `name` is what the error message calls the value.
    """
    if not isinstance(value, int | float | np.floating) or not 1e-30 < value < 1e30:
        raise UsageError(f"{name} must be a positive number, not {value!r:.80}.")
    return float(value)


class SiteLayer(NamedTuple):
    """The name of a site, such as "resid", and the number of one of its layers."""

    site: str
    layer: int


def site_layer_of(hook: str, site: str | None = None) -> SiteLayer | None:
    """Return the site and layer that a library's `hook` name refers to, or None if there is none.

    A module's name means its output, unless `.input` follows. Gemma Scope's `layer_N` names only
    a block, so it needs `site`.

    >>> site_layer_of("layers.8")
    SiteLayer(site='resid', layer=9)
    >>> site_layer_of("blocks.8.attn.hook_z")
    SiteLayer(site='head_out', layer=8)
    """
    if site and (match := _GEMMA_SCOPE_BLOCK.fullmatch(hook)):
        return SiteLayer(site, int(match[1]) + (site == "resid"))
    if (match := _BLOCK.fullmatch(hook.removesuffix(".output"))) is None:
        return None
    block, within = int(match[1]), match[2] or ""
    if within not in _WITHIN_BLOCK:
        return None
    found, shift = _WITHIN_BLOCK[within]
    return SiteLayer(found, block + shift)


def names_site(hook: str | None) -> bool:
    """Return whether `hook` says which site an SAE reads, and not just which block."""
    return hook is not None and not _GEMMA_SCOPE_BLOCK.fullmatch(hook)


def sparsify_module_folder(folder: Path) -> Path:
    """Return a sparsify SAE's module folder: `folder`, or its parent if it is named `seedN`."""
    return folder.parent if re.fullmatch(r"seed\d+", folder.name) else folder


def sparsify_hook(folder: Path) -> str | None:
    """Return the name of the module that a sparsify SAE reads, if its folder's name gives it."""
    folder = sparsify_module_folder(folder)
    is_module = _BLOCK.fullmatch(folder.name) or folder.name in ("embed_tokens", "embed_in", "wte")
    return folder.name if is_module else None


def gemma_scope_hook(folder: Path) -> str | None:
    """Infer an SAE's hook name from a path such as gemma-scope-2b-pt-res/layer_20/width_16k."""
    folders = [each.name for each in (folder, *folder.parents)]
    if "embedding" in folders[:3]:
        return "hook_embed"
    for depth, name in enumerate(folders[:3]):
        if block := _GEMMA_SCOPE_BLOCK.fullmatch(name):
            # Gemma Scope 2 has a folder for each site, and the first release a repository.
            in_repository = _GEMMA_SCOPE_REPOSITORY.search("\n".join(folders[depth:]))
            kind = in_repository[1] if in_repository else folders[depth + 1].removesuffix("_all")
            within = _GEMMA_SCOPE_HOOKS.get(kind)
            return f"blocks.{block[1]}.{within}" if within else f"layer_{block[1]}"
    return None
