"""Checking that an SAE suits an experiment, and choosing how to prepare the states for it."""

import math
import re
from dataclasses import replace

import numpy as np

from fcdb.analysis.features.formats import (
    BEFORE_GAIN,
    LOAD_WITH_SAELENS,
    SUBLAYERS,
    SavedSae,
    SiteLayer,
    names_site,
    site_layer_of,
)
from fcdb.analysis.features.sae import Sae
from fcdb.errors import UsageError
from fcdb.store.layout import Floats
from fcdb.store.lens import read_lens_scalars
from fcdb.store.manifest import Manifest, describe_layers
from fcdb.store.sites import MODULE, n_layers_of
from fcdb.store.token_scan import TokenScan, token_lists

# An SAE whose FVU is above this is too poor for its errors to say how it was trained.
TRAINED_FVU = 0.7
# On GPT-2, SAEs trained on the model's own states gave back 75% or more of the energy of the mean
# over units, and those trained on centred states 0.3%. Their FVUs differed by less than 0.001.
CENTRED_MEAN_SHARE = 0.05
# One error is clearly less than another if it is so both as a ratio and as a difference in FVU.
CLEAR_RATIO, CLEAR_DIFFERENCE = 0.8, 0.01
_SITES_IN_THE_STREAM = ("resid", "attn_out", "mlp_out", "resid_mid")
# These families change a sublayer's output before they add it to the stream.
_CHANGE_SUBLAYER_OUTPUT = re.compile(r"gemma-?[2-9](?!b)|olmo-?[2-9](?!b)|bloom", re.IGNORECASE)
_NORMS_ONLY_OUTPUTS = re.compile(r"olmo-?[2-9](?!b)", re.IGNORECASE)
# The names that tokenizers give their BOS token, such as <s>, <bos> and <|begin_of_text|>.
_BOS_TEXT = re.compile(r"<\W?(s|bos(_token)?|(begin|start|end).?of.?(text|sentence))\W?>", re.I)


def _mismatch_error(reason: str, remedy: str) -> UsageError:
    """Return the error for an SAE that seems not to suit the experiment, but can be forced."""
    return UsageError(f"The SAE does not fit: {reason}. {remedy}, or use `--force` to go ahead.")


def choose_site_layer(
    manifest: Manifest, saved: SavedSae, site: str | None, layer: int | None, *, force: bool
) -> SiteLayer:
    """Return the site and layer to encode, from the SAE's files or from `site` and `layer`.

    A choice that contradicts the files is refused, unless `force` is true.
    """
    sae, hook = saved.sae, saved.hook
    if site is not None:
        manifest.require_site(site)
    if layer is not None and (isinstance(layer, bool) or not isinstance(layer, int | np.integer)):
        raise UsageError(f"An SAE reads one layer, so `--layer` must be a number, not {layer!r}.")
    if saved.doubts and not force:
        raise _mismatch_error(saved.doubts[0], "Check whether that changes its features")
    if site is None and not names_site(hook):
        site = _only_site(manifest, sae)
    own = site_layer_of(hook, site) if hook else None
    if hook and own is None and not (force and site):
        raise UsageError(
            f"The SAE reads {hook!r:.200}, which is not a site that fcdb can store. If a stored "
            "site holds the same values, name it with `--site`, `--layer` and `--force`."
        )
    site = site or (own.site if own else "resid")
    manifest.require_site(site)
    n_layers = n_layers_of(site, manifest.shape.n_layers)
    if layer is None:
        layer = own.layer if own else _only_layer(manifest, site)
    place = SiteLayer(site, int(layer + n_layers if -n_layers <= layer < 0 else layer))
    if hook and own and not force:
        _require_trained_site(manifest, hook, own, place)
    if not 0 <= place.layer < n_layers:
        raise UsageError(
            f"{manifest.model} has no layer {layer} of {site}, only 0 to {n_layers - 1}. Check "
            "that the SAE was trained on this model."
        )
    if sae.width != (width := _width(manifest, site)):
        raise UsageError(
            f"The SAE takes states of {sae.width} units, but {site} of {manifest.model} has "
            f"{width}. Use an SAE that was trained on this model and site."
        )
    return place


def _require_trained_site(manifest: Manifest, hook: str, own: SiteLayer, place: SiteLayer) -> None:
    """Raise `UsageError` unless `place` holds the activations that the SAE was trained on.

    `hook` is the name of those activations in the SAE's files, and `own` is their site and layer.
    """
    if place != own:
        raise _mismatch_error(
            f"it was trained on {hook}, which is {own.site} at layer {own.layer}, and not "
            f"{place.site} at layer {place.layer}",
            "Leave out `--site` and `--layer`",
        )
    if _is_changed_before_adding(manifest, hook):
        raise _mismatch_error(
            f"it reads the output of {hook}, but {own.site} is what the block adds, and in "
            f"{manifest.model} those differ",
            "Use an SAE of another site",
        )


def _is_changed_before_adding(manifest: Manifest, hook: str) -> bool:
    """Return whether `hook` is a sublayer's output, and the block adds something else."""
    return _module_name(hook) in SUBLAYERS and bool(_CHANGE_SUBLAYER_OUTPUT.search(manifest.model))


def _module_name(hook: str) -> str:
    return hook.removesuffix(".output").rpartition(".")[2]


def output_place(manifest: Manifest, saved: SavedSae, place: SiteLayer) -> SiteLayer | None:
    """Return the site and layer whose states an SAE's output predicts, if it reads `place`.

    It is None for a transcoder whose files do not say, or that was not trained on `place`.
    """
    if not saved.sae.is_transcoder:
        return place
    hook = saved.output_hook or ""
    output = site_layer_of(hook)
    if output is None or site_layer_of(saved.hook or "") != place:
        return None
    if _is_changed_before_adding(manifest, hook):
        return output._replace(site=MODULE + _module_name(hook))
    return output


def input_norm(saved: SavedSae, scan: TokenScan) -> tuple[bool, float] | None:
    """Return `Sae.input_norm` for an SAE that reads the stream after a norm without its gain.

    A model's norms are all of one kind, so the lens's tells how to apply that.
    """
    manifest = scan.folder.manifest
    if not (saved.hook or "").endswith(BEFORE_GAIN) or scan.capture.site != "resid_mid":
        return None
    if manifest.lens is None or _NORMS_ONLY_OUTPUTS.search(manifest.model):
        raise UsageError(
            f"The SAE reads {saved.hook}, but fcdb knows of no such norm before this model's MLP. "
            "Use an SAE that was trained on this model."
        )
    norm = read_lens_scalars(scan.folder.lens_folder)
    return norm["centred"], norm["epsilon"]


def _width(manifest: Manifest, site: str) -> int:
    return next(capture.width for capture in manifest.captures if capture.site == site)


def _only_site(manifest: Manifest, sae: Sae) -> str:
    """Return the stored site that is as wide as the SAE, or the first stored site if none is.

    Raise `UsageError` if several sites have that width.
    """
    sites = manifest.settings.sites
    if len(matching := [site for site in sites if _width(manifest, site) == sae.width]) > 1:
        raise UsageError(
            f"The SAE does not say which site it reads. "
            f"Give `--site` as one of {', '.join(matching)}."
        )
    return (matching or sites)[0]


def _only_layer(manifest: Manifest, site: str) -> int:
    """Return the only stored layer of `site`, or raise `UsageError` if several are stored."""
    if len(layers := manifest.layers_by_site[site]) > 1:
        raise UsageError(
            f"The SAE does not say which layer of {site} it reads. Give one as `--layer`: the "
            f"stored ones are {describe_layers(layers)}."
        )
    return layers[0]


def choose_centring(
    saved: SavedSae, scan: TokenScan, sample: Floats, asked: bool | None
) -> tuple[bool, str]:
    """Return whether to subtract each state's mean over units, and a one-word reason.

    SAEs that were trained through TransformerLens may expect such centred states. If neither the
    user (`asked`) nor the files say, the SAE's reconstruction of the `sample` of states decides.
    `scan` supplies the site and the kind of norm, which can rule centring out.
    """
    if asked is not None:
        return asked, "asked"
    if scan.capture.site not in _SITES_IN_THE_STREAM:
        return False, "site"
    if saved.centred is False:
        return False, "config" if saved.format == "saelens" else "format"
    # Under RMSNorm centring would change the model, so TransformerLens ignores the option there.
    # An imported experiment does not say which norm its model has.
    if scan.folder.manifest.lens and not read_lens_scalars(scan.folder.lens_folder)["centred"]:
        return False, "model"
    if saved.centred:
        return True, "config"
    centred = replace(saved.sae, centred=True)
    if (error := fvu(centred, sample)) < TRAINED_FVU:
        output = saved.sae.run(sample)[1]
        means, given_back = _sum_of_squares(sample.mean(-1)), _sum_of_squares(output.mean(-1))
        # Both errors are divided by the centred variance, so that they can be compared.
        plain_error = _sum_of_squares(output - sample) / _total_variance(centred.as_trained(sample))
        if given_back < CENTRED_MEAN_SHARE * means or _is_clearly_less(error, plain_error):
            return True, "reconstruction"
    return False, "default"


def require_known_scale(saved: SavedSae, sae: Sae, sample: Floats) -> None:
    """Raise `UsageError` if the SAE needs its input scaled by a factor that its files lack.

    That is so if `saved.needs_scale`, or if the SAE reconstructs the `sample` of states clearly
    better once they are scaled to a mean norm of sqrt(width).
    """
    if saved.needs_scale:
        raise UsageError(
            "The SAE was trained on scaled states, and only SAELens's list of releases has the "
            f"factor. Give its norm_scaling_factor as `--input-scale`, or {LOAD_WITH_SAELENS}."
        )
    if not sample.any():
        return
    scale = math.sqrt(sae.width) / float(np.linalg.norm(sae.as_trained(sample), axis=-1).mean())
    error = fvu(replace(sae, input_scale=scale), sample)
    if error < TRAINED_FVU and _is_clearly_less(error, fvu(sae, sample)):
        raise UsageError(
            "The SAE was trained on scaled states (expected_average_only_in), and its files do not "
            "hold the factor. Give it as `--input-scale`. SAELens lists it as "
            f"norm_scaling_factor, and these states suggest about {scale:.4g}."
        )


def require_same_model(manifest: Manifest, saved: SavedSae, sae: Sae, sample: Floats) -> None:
    """Raise `UsageError` if the SAE's files name another model family and its FVU is above 1.

    The FVU is measured on the `sample` of states. Transcoders, and models that do not come from the
    hub, always pass.
    """
    # A model in a folder or in memory can have any name.
    if saved.model is None or manifest.settings.hub_commit is None:
        return
    is_other = _family(saved.model) != _family(manifest.model)
    if is_other and not sae.is_transcoder and (error := fvu(sae, sample)) > 1:
        raise _mismatch_error(
            f"it was trained on {saved.model!r:.80}, and on {manifest.model} its error is "
            f"{error:.3g} times the states' variance",
            "Use an SAE of this model",
        )


def training_mismatch(saved: SavedSae, scan: TokenScan) -> str | None:
    """Return a warning if the scan's tokens differ from the SAE's training data, or else None.

    It covers the BOS token, positions past the training context, and `saved.assumption`.
    """
    found = [saved.assumption] if saved.assumption else []
    origin = scan.folder.manifest.origin
    may_show_bos = origin is None or origin.has_tokens
    if (
        may_show_bos
        and saved.prepend_bos is not None
        and saved.prepend_bos != _begins_with_bos(scan)
    ):
        found.append(
            "The SAE was trained on texts that begin with a BOS token, and these do not. Ingest "
            "them with --bos yes to match."
            if saved.prepend_bos
            else "The SAE was trained on texts without a BOS token, and these begin with one."
        )
    if size := saved.context_size:
        lengths = scan.segments.lengths
        if n_beyond := np.clip(scan.segments.positions + lengths - size, 0, lengths).sum():
            found.append(
                f"The SAE was trained on the first {size:,} positions, and {n_beyond:,} of these "
                f"{lengths.sum():,} tokens come later. Select `position < {size}` to match."
            )
    return " ".join(found) or None


def _begins_with_bos(scan: TokenScan) -> bool:
    if scan.folder.manifest.settings.bos:
        return True
    # fcdb added none, but a chat template or the text itself may have.
    texts = token_lists(scan.folder, scan.runs.take(scan.segments.owners[:1]), ["text"])["text"]
    return bool(_BOS_TEXT.fullmatch(texts[0][0].as_py()))


def _family(model: str) -> list[str]:
    """Return the first word of a model's name, such as ["gemma"], or [] if it has no letters."""
    return re.findall(r"[a-z]+", model.rpartition("/")[2].lower())[:1]


def fvu(sae: Sae, states: Floats) -> float:
    """Return the SAE's fraction of variance unexplained, or NaN if the states do not vary."""
    target = sae.as_trained(states)
    if len(states) < 2 or not (variance := _total_variance(target)):
        return math.nan
    return _sum_of_squares(sae.run(states)[1] - target) / variance


def _is_clearly_less(error: float, other: float) -> bool:
    return error < min(CLEAR_RATIO * other, other - CLEAR_DIFFERENCE)


def _sum_of_squares(values: Floats) -> float:
    """Return the sum of the squared values."""
    return float(np.square(values, dtype=np.float64).sum())


def _total_variance(states: Floats) -> float:
    """Return the sum of the states' squared deviations from their mean."""
    return _sum_of_squares(states - states.mean(0))
