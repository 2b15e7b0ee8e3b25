"""Fitting a map from each stored layer to the last, and testing it against the plain lens."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import log_softmax

from fcdb.analysis.fitted_lens.held_out import split_queries, unseen_sample
from fcdb.analysis.fitted_lens.ridge import AffineMap, RidgeFitter
from fcdb.analysis.fitted_lens.stored_maps import map_rows
from fcdb.analysis.scheduling import workers
from fcdb.store.layout import Floats
from fcdb.store.lens import Lens, load_lens
from fcdb.store.manifest import not_stored
from fcdb.store.token_scan import Segments, TokenScan
from fcdb.store.view import View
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


def fit_layers(
    view: View,
    readout: str | None,
    held_out: float,
    seed: int,
    scheduler: str | None,
    reporter: Reporter,
) -> Iterator[tuple[pd.DataFrame, pd.DataFrame]]:
    """Yield each earlier layer's rows of `lens_maps` and of `fitted_lenses`."""
    scan = _last_layer(view, readout)
    split, layers = _split(scan, held_out, seed), scan.capture.layers[:-1]
    with workers(scheduler) as pool, reporter.progress("Fitting the lens", len(layers)) as advance:
        for wave in pool.waves(partial(_fit_layer, split, layer) for layer in layers):
            for affine, row in wave:
                yield map_rows(row["layer"], affine), pd.DataFrame([row])
                advance(1)


def _last_layer(view: View, readout: str | None) -> TokenScan:
    manifest = view.folder.manifest
    manifest.require_site("resid")
    layers = manifest.layers_by_site["resid"]
    if (last := manifest.shape.n_layers) not in layers or len(layers) < 2:
        needed = ",".join(map(str, [*(layers if layers[0] < last else [0]), last]))
        raise not_stored(
            f"A lens needs the last layer, {last}, and an earlier one", f"--layers {needed}"
        )
    return view.scan(last, readout).without_first()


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
    states, targets = here.read(split.tuning), lens.norm(last.read(split.tuning))
    errors = [np.square(lens.norm(fitter.predict(states, p)) - targets).sum() for p in PENALTIES]
    affine = fitter.fit(penalty := PENALTIES[np.argmin(errors)])

    states, targets = here.read(split.test), last.read(split.test)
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
