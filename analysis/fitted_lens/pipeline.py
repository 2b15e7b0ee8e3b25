"""Fitting a map from each stored layer to the last, and testing it against the plain lens."""

from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import log_softmax

from fcdb.analysis.fitted_lens.held_out import split_queries, unseen_sample
from fcdb.analysis.fitted_lens.ridge import AffineMap, RidgeFitter
from fcdb.analysis.fitted_lens.stored_maps import PART, SCHEMAS, map_rows
from fcdb.analysis.jobs.scheduling import workers
from fcdb.analysis.token_samples import read_sample, scan_tokens, without_first
from fcdb.errors import UsageError
from fcdb.keywords import require_count
from fcdb.store.catalog import refresh_catalog
from fcdb.store.checked_json import digest
from fcdb.store.folder import ExperimentFolder
from fcdb.store.layout import Floats
from fcdb.store.lens import Lens, load_lens
from fcdb.store.manifest import not_stored
from fcdb.store.result_parts import has_part, provenance_now, read_part, writing_part
from fcdb.store.token_scan import Segments, TokenScan
from fcdb.terminal import Reporter

PENALTIES = np.logspace(-5, 3, 17)
TUNING_TOKENS, TEST_TOKENS = 512, 512
LOGITS_AT_ONCE = 2**23


@dataclass(frozen=True)
class _Split:
    """Which tokens play each role. `fitting` is a scan of the last layer."""

    fitting: TokenScan
    tuning: Segments
    test: Segments


def fit_lens(
    folder: ExperimentFolder,
    ids: Collection[str] | None,
    *,
    readout: str | None,
    held_out: float,
    seed: int,
    scheduler: str | None,
    reporter: Reporter,
) -> pd.DataFrame:
    """Fit and store the maps unless they are current, and return the rows of `fitted_lenses`."""
    if not isinstance(held_out, float) or not 0 < held_out < 1:
        raise UsageError(f"held_out is a share of the queries, between 0 and 1, not {held_out!r}.")
    require_count("seed", seed, least=0)
    queries = None if ids is None else digest(sorted(ids))
    record = provenance_now(
        folder, {"queries": queries, "readout": readout, "held_out": held_out, "seed": int(seed)}
    )

    def is_due() -> bool:
        return not all(has_part(folder, table, PART, record) for table in SCHEMAS)

    with folder.lock_for(is_due) as due:
        if due:
            scan = _last_layer(folder, ids, readout)
            split, layers = _split(scan, held_out, seed), scan.capture.layers[:-1]
            with ExitStack() as stack:
                append = {
                    table: stack.enter_context(writing_part(folder, table, PART, schema, record))
                    for table, schema in SCHEMAS.items()
                }
                pool = stack.enter_context(workers(scheduler))
                advance = stack.enter_context(reporter.progress("Fitting the lens", len(layers)))
                for wave in pool.waves(partial(_fit_layer, split, layer) for layer in layers):
                    for affine, row in wave:
                        append["lens_maps"](map_rows(row["layer"], affine))
                        append["fitted_lenses"](pd.DataFrame([row]))
                        advance(1)
            refresh_catalog(folder.root)
        return read_part(folder, "fitted_lenses", PART).to_pandas()


def _last_layer(
    folder: ExperimentFolder, ids: Collection[str] | None, readout: str | None
) -> TokenScan:
    manifest = folder.manifest
    manifest.require_site("resid")
    layers = manifest.layers_by_site["resid"]
    if (last := manifest.shape.n_layers) not in layers or len(layers) < 2:
        needed = ",".join(map(str, [*(layers if layers[0] < last else [0]), last]))
        raise not_stored(
            f"A lens needs the last layer, {last}, and an earlier one", f"--layers {needed}"
        )
    return without_first(scan_tokens(folder, "resid", last, ids, readout))


def _split(scan: TokenScan, held_out: float, seed: int) -> _Split:
    fitting, tuning, test = split_queries(scan, held_out, seed)
    return _Split(
        fitting,
        unseen_sample(tuning, [fitting], TUNING_TOKENS),
        unseen_sample(test, [fitting, tuning], TEST_TOKENS),
    )


def _fit_layer(split: _Split, layer: int) -> tuple[AffineMap, dict[str, Any]]:
    last, here = split.fitting, split.fitting.at_layer(layer)
    lens, fitter = load_lens(last.folder.lens_folder), RidgeFitter(last.width)
    for piece, target in zip(here.pieces(), last.pieces(), strict=True):
        fitter.add(piece.read(), target.read())

    # Errors are compared after the final norm, which discounts what the logits do not depend on.
    states, targets = read_sample(here, split.tuning), lens.norm(read_sample(last, split.tuning))
    errors = [np.square(lens.norm(fitter.predict(states, p)) - targets).sum() for p in PENALTIES]
    affine = fitter.fit(penalty := PENALTIES[np.argmin(errors)])

    states, targets = read_sample(here, split.test), read_sample(last, split.test)
    plain, fitted = _mean_kl(lens, targets, [states, affine(states)])
    scores = {"layer": layer, "kl_plain": plain, "kl_fitted": fitted, "penalty": penalty}
    return affine, scores | {"n_fit": fitter.n_tokens, "n_test": len(states)}


def _mean_kl(lens: Lens, targets: Floats, guesses: list[Floats]) -> list[float]:
    """Return KL(model ‖ lens) in nats, for each array of states that stands in for `targets`."""
    totals, step = np.zeros(len(guesses)), max(LOGITS_AT_ONCE // len(lens.bias), 1)
    for start in range(0, len(targets), step):
        some = slice(start, start + step)
        probabilities = np.exp(model := log_softmax(lens.logits(targets[some]), -1))
        for number, states in enumerate(guesses):
            log_ratios = model - log_softmax(lens.logits(states[some]), -1)
            totals[number] += (probabilities * log_ratios).sum(dtype=np.float64)
    return list(totals / len(targets))
