"""Matching an SAE with the stored states, and encoding them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, count
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from fcdb.analysis.features import fit
from fcdb.analysis.features.encoding import write_features
from fcdb.analysis.features.files import MEMORY, Origin, SaeSource, read_sae
from fcdb.analysis.features.formats import SavedSae, checked_positive
from fcdb.analysis.features.hooks import Place, place_of
from fcdb.analysis.features.loaded import require_same_as_module
from fcdb.analysis.features.sae import Sae
from fcdb.analysis.scheduling import workers
from fcdb.errors import NotFoundError
from fcdb.store.parquet import read_table
from fcdb.store.results import part_name, parts_of, result_file
from fcdb.store.token_scan import TokenScan
from fcdb.store.view import View
from fcdb.terminal import Reporter

SAMPLE_TOKENS, SAMPLE_VALUES = 1024, 2**24
# A loaded SAE is compared with its own methods on at most this many tokens.
MAX_CHECKED_TOKENS = 256


@dataclass(frozen=True, eq=False)
class Encoding:
    """An SAE that has been checked against the tokens that it is to encode."""

    sae: Sae
    origin: Origin
    scan: TokenScan
    parameters: dict[str, Any]
    """All that decides the features."""
    row: dict[str, Any]
    """Its row of `saes`, without its name and statistics."""

    @classmethod
    def of(
        cls,
        view_at: Callable[[str | None], View],
        source: SaeSource,
        site: str | None,
        layer: int | None,
        readout: str | None,
        centre: bool | None,
        input_scale: float | None,
        force: bool,
    ) -> Self:
        """`view_at` gives the selected tokens at a site. `encode` describes the other arguments."""
        saved, origin = read_sae(source)
        place = fit.choose_place(view_at(site).folder.manifest, saved, site, layer, force=force)
        view = view_at(place.site)
        if not (scan := view.scan(place.layer, readout)).n_tokens:
            remedy = "Run its ingest again" if view.where is None else "Change the condition"
            raise NotFoundError(
                f"Experiment {view.folder.name!r} has no such tokens to encode. {remedy}."
            )
        sae, reason = _prepared(saved, scan, centre, input_scale, force)
        if hasattr(source, "state_dict"):
            states = scan.read(scan.sample(min(MAX_CHECKED_TOKENS, sae.step)))
            require_same_as_module(
                source, saved, sae.as_trained(states) * np.float32(sae.input_scale)
            )
        parameters = place._asdict() | {
            "digest": sae.digest(),
            "output_layer": _output_layer(saved, place),
            "readout": readout,
            "run": view.runs and view.runs[0],
            "centred": sae.centred,
        }
        row = parameters | {
            "source": origin.label,
            "origin": origin.identity,
            "format": saved.format,
            "architecture": saved.architecture,
            "condition": view.where,
            "centred_because": reason,
            "input_scale": sae.input_scale,
            "n_features": sae.n_features,
            "n_queries": pc.count_distinct(scan.runs["query_id"]).as_py(),
            "mismatch": fit.training_mismatch(saved, scan),
        }
        return cls(sae, origin, scan, parameters | {"queries": view.fingerprint}, row)

    def default_name(self) -> str:
        """Name an SAE after its folder, with a number if another SAE has that name already."""
        folder, taken = self.scan.folder, parts_of(self.scan.folder, "saes")

        def is_own(name: str) -> bool:
            [row] = read_table(result_file(folder, "saes", part_name(name))).to_pylist()
            is_same_file = row["origin"] == self.origin.identity != MEMORY
            is_same = is_same_file or row["digest"] == self.row["digest"]
            return is_same and all(row[key] == self.row[key] for key in ("site", "layer"))

        names = chain([self.origin.name], (f"{self.origin.name}-{number}" for number in count(2)))
        return next(name for name in names if name not in taken or is_own(name))

    def run(
        self,
        name: str,
        append: Callable[[str, pd.DataFrame], None],
        scheduler: str | None,
        reporter: Reporter,
    ) -> None:
        """Compute the rows of `features`, `sae_features` and `saes`, and pass them to `append`."""
        sae, scan, output_layer = self.sae, self.scan, self.row["output_layer"]
        target = output_layer if output_layer in scan.capture.layers else None
        with workers(scheduler) as pool, reporter.progress("Encoding", scan.n_tokens) as advance:
            totals = write_features(
                sae, name, scan, target, pool, partial(append, "features"), advance
            )
        for rows in totals.by_feature(sae):
            append("sae_features", rows.assign(sae=name))
        append("saes", pd.DataFrame([self.row | {"sae": name} | totals.summary()]))


def _prepared(
    saved: SavedSae, scan: TokenScan, centre: bool | None, input_scale: float | None, force: bool
) -> tuple[Sae, str]:
    """Return the SAE with its centring and scale settled, and the reason for that centring."""
    if input_scale is not None:
        checked_positive(input_scale, "input_scale")
        saved = replace(saved, sae=replace(saved.sae, input_scale=float(input_scale)))
    later, most_active = scan.without_first(), saved.sae.k or saved.sae.n_features
    size = min(SAMPLE_TOKENS, max(SAMPLE_VALUES // most_active, saved.sae.step))
    sample = later.read(later.sample(size))
    centred, reason = fit.choose_centring(saved, scan, sample, centre)
    sae = replace(saved.sae, centred=centred)
    if not force:
        if saved.may_need_scale and input_scale is None:
            fit.require_known_scale(saved, sae, sample)
        fit.require_same_model(scan.folder.manifest, saved, sae, sample)
    return sae, reason


def _output_layer(saved: SavedSae, place: Place) -> int | None:
    """Return the layer that the output stands for, or None if it is not of the same site."""
    if not saved.sae.is_transcoder:
        return place.layer
    output = place_of(saved.output_hook or "")
    is_own = place_of(saved.hook or "") == place
    return output.layer if is_own and output and output.site == place.site else None


def describe(row: dict[str, Any], *, is_new: bool) -> str:
    figures = [f"{n.upper()} {row[n]:.3g}" for n in ("fvu", "l0") if row[n] is not None]
    lines = [
        f"{row['sae']}: {'encoded' if is_new else 'already has'} {row['n_tokens']:,} tokens of "
        f"{row['site']} at layer {row['layer']}{', centred' if row['centred'] else ''}. "
        + ", ".join([*figures, f"{row['n_dead']:,} of {row['n_features']:,} features dead."])
    ]
    if row["mismatch"]:
        lines.append(row["mismatch"])
    if (row["fvu"] or 0) > 1:
        lines.append(
            "An FVU above 1 is worse than always giving the mean state. The SAE is untrained, or "
            "it is for another model, site or layer."
        )
    return "\n".join(lines)
