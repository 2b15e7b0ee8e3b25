"""Bringing one SAE's rows of `features`, `sae_features` and `saes` up to date."""

from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import chain, count
from typing import Any

import numpy as np
import pandas as pd

from fcdb.analysis.features import fit
from fcdb.analysis.features.encoding import write_features
from fcdb.analysis.features.files import Origin, SaeSource, read_sae
from fcdb.analysis.features.formats import SavedSae, checked_positive
from fcdb.analysis.features.hooks import Place, place_of
from fcdb.analysis.features.loaded import require_same_as_module
from fcdb.analysis.features.sae import Sae
from fcdb.analysis.features.tables import SCHEMAS
from fcdb.analysis.jobs.scheduling import workers
from fcdb.analysis.token_samples import read_sample, sample_of, scan_tokens, without_first
from fcdb.errors import NotFoundError, UsageError
from fcdb.keywords import require_name
from fcdb.store.catalog import refresh_catalog
from fcdb.store.checked_json import digest
from fcdb.store.folder import ExperimentFolder
from fcdb.store.result_parts import has_part, parts_of, provenance_now, read_part, writing_part
from fcdb.store.results import Provenance
from fcdb.store.token_scan import TokenScan
from fcdb.terminal import Reporter

SAMPLE_TOKENS, SAMPLE_VALUES = 1024, 2**24
# A loaded SAE is compared with its own methods on at most this many tokens.
MAX_CHECKED_TOKENS = 256


@dataclass(frozen=True)
class EncodeOptions:
    """The options of `Experiment.encode`, which describes them."""

    name: str | None
    site: str | None
    layer: int | None
    where: str | None
    readout: str | None
    centre: bool | None
    input_scale: float | None
    force: bool
    scheduler: str | None

    def __post_init__(self) -> None:
        if self.name is not None:
            require_name(self.name)
        if self.centre is not None and not isinstance(self.centre, bool):
            raise UsageError(f"centre is True, False or None, not {self.centre!r}.")
        if self.input_scale is not None:
            checked_positive(self.input_scale, "input_scale")


def encode(
    folder: ExperimentFolder,
    source: SaeSource,
    ids: Collection[str] | None,
    options: EncodeOptions,
    reporter: Reporter,
) -> dict[str, Any]:
    """Store an SAE's features unless they are current, and return its row of `saes`."""
    saved, origin = read_sae(source)
    place = fit.choose_place(
        folder.manifest, saved, options.site, options.layer, force=options.force
    )
    record = provenance_now(folder, {"queries": None if ids is None else digest(sorted(ids))})
    scan = scan_tokens(folder, *place, ids, options.readout)
    if not scan.n_tokens:
        remedy = "Run its ingest again" if ids is None else "Change the condition"
        raise NotFoundError(f"Experiment {folder.name!r} has no such tokens to encode. {remedy}.")
    sae, reason = _prepared(saved, scan, options)
    if hasattr(source, "state_dict"):
        states = read_sample(scan, sample_of(scan, min(MAX_CHECKED_TOKENS, sae.step)))
        require_same_as_module(source, saved, sae.as_trained(states) * np.float32(sae.input_scale))
    described = place._asdict() | {
        "digest": sae.digest(),
        "output_layer": _output_layer(saved, place),
        "readout": options.readout,
        "centred": sae.centred,
        "centred_because": reason,
    }
    if mismatch := fit.training_mismatch(saved, scan):
        described["mismatch"] = mismatch
    record = replace(record, parameters=record.parameters | described)

    def find_name() -> str:
        return options.name or _default_name(folder, origin, described)

    def is_due() -> bool:
        return not all(has_part(folder, table, find_name(), record) for table in SCHEMAS)

    with folder.lock_for(is_due) as due:
        name = find_name()
        if due:
            row = described | {
                "sae": name,
                "source": origin.label,
                "origin": origin.identity,
                "format": saved.format,
                "architecture": saved.architecture,
                "condition": options.where,
                "input_scale": sae.input_scale,
                "n_features": sae.n_features,
                "mismatch": mismatch,
            }
            _write(sae, scan, row, record, options.scheduler, reporter)
            refresh_catalog(folder.root)
        stored = _stored_row(folder, name)
    reporter.say(_describe(stored, is_new=due))
    return stored


def _prepared(saved: SavedSae, scan: TokenScan, options: EncodeOptions) -> tuple[Sae, str]:
    """Return the SAE with its centring and scale settled, and the reason for that centring."""
    if options.input_scale is not None:
        saved = replace(saved, sae=replace(saved.sae, input_scale=float(options.input_scale)))
    later, most_active = without_first(scan), saved.sae.k or saved.sae.n_features
    size = min(SAMPLE_TOKENS, max(SAMPLE_VALUES // most_active, saved.sae.step))
    sample = read_sample(later, sample_of(later, size))
    centred, reason = fit.choose_centring(saved, scan, sample, options.centre)
    sae = replace(saved.sae, centred=centred)
    if not options.force:
        if saved.may_need_scale and options.input_scale is None:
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


def _default_name(folder: ExperimentFolder, origin: Origin, described: dict[str, Any]) -> str:
    """Name an SAE after its folder, with a number if another SAE has that name already."""
    taken = parts_of(folder, "saes")

    def is_own(name: str) -> bool:
        row = _stored_row(folder, name)
        is_same = row["origin"] == origin.identity or row["digest"] == described["digest"]
        return is_same and all(row[key] == described[key] for key in ("site", "layer"))

    names = chain([origin.name], (f"{origin.name}-{number}" for number in count(2)))
    return next(name for name in names if name not in taken or is_own(name))


def _stored_row(folder: ExperimentFolder, name: str) -> dict[str, Any]:
    row: dict[str, Any] = read_part(folder, "saes", name).to_pylist()[0]
    return dict.fromkeys(SCHEMAS["saes"].names) | row  # An earlier version wrote fewer columns.


def _write(
    sae: Sae,
    scan: TokenScan,
    row: dict[str, Any],
    record: Provenance,
    scheduler: str | None,
    reporter: Reporter,
) -> None:
    name, folder = row["sae"], scan.folder
    target = row["output_layer"] if row["output_layer"] in scan.capture.layers else None
    with ExitStack() as stack:
        # They are published in the opposite order, so a row of `saes` always has its features.
        append = {
            table: stack.enter_context(writing_part(folder, table, name, SCHEMAS[table], record))
            for table in ("saes", "sae_features", "features")
        }
        with workers(scheduler) as pool, reporter.progress("Encoding", scan.n_tokens) as advance:
            totals = write_features(sae, name, scan, target, pool, append["features"], advance)
        for rows in totals.by_feature(sae):
            append["sae_features"](rows.assign(sae=name))
        append["saes"](pd.DataFrame([row | totals.summary()]))


def _describe(row: dict[str, Any], *, is_new: bool) -> str:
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
