"""A logit lens that first maps each layer's states to the last layer's, by ridge regression.

The maps are fitted to stored states, and are tested against the plain lens on held-out queries.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import xarray as xr
from numpy.typing import NDArray

from fcdb.analysis.scheduling import workers
from fcdb.errors import NotApplicableError, NotFoundError, UsageError
from fcdb.store.folder import ExperimentFolder
from fcdb.store.layout import Floats, Indices, ranges
from fcdb.store.lens import Lens, load_lens
from fcdb.store.manifest import describe_layers, not_extended
from fcdb.store.results import parts_of, read_part
from fcdb.store.staleness import require_current
from fcdb.store.token_scan import Segments, TokenScan, token_lists
from fcdb.store.view import View
from fcdb.terminal import Reporter

Doubles = NDArray[np.float64]
PENALTIES = np.logspace(-5, 3, 17)
TUNING_TOKENS, TEST_TOKENS = 512, 512
LOGITS_AT_ONCE = 2**23
TUNING_SHARE = 0.1
# This many times more tokens are sampled than are needed, since some repeat training prefixes.
OVERSAMPLING = 4
RUNS_AT_ONCE = 4096


@dataclass(frozen=True, eq=False)
class AffineMap:
    """A map from one layer's states to the last layer's: `states @ weights + bias`."""

    weights: Floats
    """(unit, unit)"""
    bias: Floats

    def __call__(self, states: Floats) -> Floats:
        return states @ self.weights + self.bias


class RidgeFitter:
    """A streaming ridge regression of `target = state + state @ W + b`, with a penalty on W.

    The map therefore shrinks towards the identity. The penalty is a multiple of the states' mean
    variance, so it means the same at every layer.
    """

    def __init__(self, width: int) -> None:
        self.n_tokens = 0
        # Each row holds a state, and then the change from it to its target.
        self._mean, self._products = np.zeros(2 * width), np.zeros((width, 2 * width))

    def add(self, states: Floats, targets: Floats) -> None:
        """Add tokens to the running sums, by Chan's update. Call it before `fit` or `predict`."""
        width, (n_before, n_new) = states.shape[1], (self.n_tokens, len(states))
        rows = np.hstack([states, targets], dtype=np.float64)
        rows[:, width:] -= states
        mean = rows.mean(0)
        rows -= mean
        shift, self.n_tokens = mean - self._mean, n_before + n_new
        self._products += rows[:, :width].T @ rows
        self._products += np.outer(shift[:width] * n_before * n_new / self.n_tokens, shift)
        self._mean += shift * n_new / self.n_tokens

    def predict(self, states: Floats, penalty: float) -> Doubles:
        """Return `fit(penalty)(states)`, which for a few states is quicker than forming the map."""
        (mean, change), (_, axes, loadings) = np.split(self._mean, 2), self._spectrum
        scores = (states - mean) @ axes * self._shrinkage(penalty)
        return np.asarray(states + change + scores @ loadings)

    def fit(self, penalty: float) -> AffineMap:
        """Return the map fitted to the tokens added so far, with this ridge penalty."""
        (mean, change), (_, axes, loadings) = np.split(self._mean, 2), self._spectrum
        weights = axes * self._shrinkage(penalty) @ loadings
        bias = change - mean @ weights
        weights[np.diag_indices_from(weights)] += 1
        return AffineMap(weights.astype(np.float32), bias.astype(np.float32))

    def _shrinkage(self, penalty: float) -> Doubles:
        variances = self._spectrum[0]
        return np.asarray(1 / (variances + penalty * (variances.mean() or 1)))

    @cached_property
    def _spectrum(self) -> tuple[Doubles, Doubles, Doubles]:
        """The eigenvalues and eigenvectors of the centred states' scatter matrix, and the loadings.

        The loadings (eigenvector, unit) are the summed products of the states' components along
        each eigenvector with the centred changes, `target - state`.
        """
        own, with_change = np.split(self._products, 2, axis=1)
        variances, axes = np.linalg.eigh(own)
        return variances.clip(0), axes, axes.T @ with_change


@dataclass(frozen=True)
class _TokenSplit:
    """The tokens that fit the maps, that tune their penalty, and that test them."""

    fitting: TokenScan
    """A scan of the last layer."""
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
    """Fit a map from each earlier stored layer to the last, and yield its two tables of rows.

    They are its rows of `lens_maps` and of `fitted_lenses`. `readout` limits the fit to that token
    of each run. `held_out` is the share of the queries on which the maps are tested, and `seed`
    decides which those are.
    """
    scan = _scan_last_layer(view, readout)
    split, layers = _split_tokens(scan, held_out, seed), scan.capture.layers[:-1]
    with workers(scheduler) as pool, reporter.progress("Fitting the lens", len(layers)) as advance:
        for wave in pool.waves(partial(_fit_layer, split, layer) for layer in layers):
            for affine, row in wave:
                yield map_rows(row["layer"], affine), pd.DataFrame([row])
                advance(1)


def _scan_last_layer(view: View, readout: str | None) -> TokenScan:
    """Return a scan of the last layer of resid, without the tokens at position 0.

    Raise `NotStoredError` unless both the last layer and an earlier one are stored.
    """
    manifest = view.folder.manifest
    manifest.require_site("resid")
    layers = manifest.layers_by_site["resid"]
    if (last := manifest.shape.n_layers) not in layers or len(layers) < 2:
        needed = [*(() if layers[0] < last else [0]), *(() if last in layers else [last])]
        raise not_extended(
            f"A lens needs the last layer, {last}, and an earlier one", "resid", needed
        )
    return view.scan(last, readout).without_first()


def _split_tokens(scan: TokenScan, held_out: float, seed: int) -> _TokenSplit:
    fitting, tuning, test = split_queries(scan, held_out, seed)
    return _TokenSplit(
        fitting,
        unseen_sample(tuning, [fitting], TUNING_TOKENS),
        unseen_sample(test, [fitting, tuning], TEST_TOKENS),
    )


def _fit_layer(split: _TokenSplit, layer: int) -> tuple[AffineMap, dict[str, Any]]:
    """Tune, fit and test one layer's map, and return it with its row of `fitted_lenses`."""
    last, current = split.fitting, split.fitting.at_layer(layer)
    lens, fitter = load_lens(last.folder.lens_folder), RidgeFitter(last.width)
    for piece, target in zip(current.pieces(), last.pieces(), strict=True):
        fitter.add(piece.read(), target.read())

    # Errors are compared after the final norm, which discounts what the logits do not depend on.
    states, targets = current.read(split.tuning), lens.norm(last.read(split.tuning))
    errors = [np.square(lens.norm(fitter.predict(states, p)) - targets).sum() for p in PENALTIES]
    affine = fitter.fit(penalty := PENALTIES[np.argmin(errors)])

    states, targets = current.read(split.test), last.read(split.test)
    plain, fitted = _mean_kl(lens, targets, [states, affine(states)])
    scores = {"layer": layer, "kl_plain": plain, "kl_fitted": fitted, "penalty": penalty}
    return affine, scores | {"n_fit": fitter.n_tokens, "n_test": len(states)}


def _mean_kl(lens: Lens, targets: Floats, estimates: list[Floats]) -> list[float]:
    """Return the mean KL divergence in nats from the model's predictions to those of each estimate.

    `targets` are the true last states, and each of `estimates` approximates them.
    """
    from scipy.special import log_softmax  # Slow to import, and not needed to apply a lens.

    totals, step = np.zeros(len(estimates)), max(LOGITS_AT_ONCE // len(lens.bias), 1)
    for start in range(0, len(targets), step):
        some = slice(start, start + step)
        probabilities = np.exp(model := log_softmax(lens.logits(targets[some]), -1))
        for number, states in enumerate(estimates):
            log_ratios = model - log_softmax(lens.logits(states[some]), -1)
            totals[number] += (probabilities * log_ratios).sum(dtype=np.float64)
    return list(totals / len(targets))


def split_queries(scan: TokenScan, held_out: float, seed: int) -> list[TokenScan]:
    """Split a scan by query, at random, into three scans: for fitting, tuning and testing.

    `held_out` is the share of the queries for testing, and `TUNING_SHARE` of the rest are for
    tuning. Raise `NotApplicableError` if there are fewer than three queries.
    """
    ids = np.asarray(pc.dictionary_encode(scan.runs["query_id"].combine_chunks()).indices)
    queries, owners = np.unique(ids[scan.segments.owners], return_inverse=True)
    if (n_queries := len(queries)) < 3:
        raise NotApplicableError(
            f"A lens needs at least 3 queries of two tokens or more, to fit, tune and test it, but "
            f"there are {n_queries}. Ingest more, or cut a long text into several."
        )
    n_test = min(max(round(held_out * n_queries), 1), n_queries - 2)
    n_tuning = max(round(TUNING_SHARE * (n_queries - n_test)), 1)
    parts = np.repeat([0, 1, 2], [n_queries - n_tuning - n_test, n_tuning, n_test])
    part_of = np.random.default_rng(seed).permutation(parts)[owners]
    return [replace(scan, segments=scan.segments[np.flatnonzero(part_of == n)]) for n in range(3)]


def unseen_sample(scan: TokenScan, seen: Sequence[TokenScan], max_tokens: int) -> Segments:
    """Sample up to `max_tokens` tokens of `scan` whose prefix occurs in none of the runs in `seen`.

    A state depends only on its prefix, so a shared header or a duplicate would repeat a state.
    """
    candidates = scan.sample(OVERSAMPLING * max_tokens)
    runs, owners = np.unique(candidates.owners, return_inverse=True)
    hashes, starts = _prefix_hashes(scan, runs)
    hashes, is_new = hashes[starts[owners] + candidates.positions], np.ones(len(owners), bool)
    runs = np.unique(np.concatenate([other.segments.owners for other in seen]))
    for start in range(0, len(runs), RUNS_AT_ONCE):
        is_new &= ~np.isin(hashes, _prefix_hashes(scan, runs[start : start + RUNS_AT_ONCE])[0])
    if not is_new.any():
        raise NotApplicableError(
            "The held-out queries only repeat the others, so they cannot test a lens. Ingest more "
            "varied texts."
        )
    chosen = np.random.default_rng(0).permutation(np.flatnonzero(is_new))[:max_tokens]
    return candidates[np.sort(chosen)]


def _prefix_hashes(scan: TokenScan, runs: Indices) -> tuple[NDArray[np.uint64], Indices]:
    """Return a hash of every prefix of the `runs`, concatenated, and each run's start offset."""
    lists: pa.ChunkedArray = token_lists(scan.folder, scan.runs.take(runs), ["token_id"])[0]
    lengths = np.asarray(pc.list_value_length(lists), np.int64)
    tokens = np.asarray(pc.list_flatten(lists), np.int64)
    sums = np.cumsum(pd.util.hash_array(ranges(0 * lengths, lengths) << 32 | tokens))
    starts = np.cumsum(lengths) - lengths
    return sums - np.repeat(np.append(np.uint64(0), sums)[starts], lengths), starts


def lens_key(name: str | None) -> str:
    """Return the key under which a lens is stored in `lens_maps` and `fitted_lenses`."""
    return "lens" if name is None else f"lens:{name}"


def map_rows(layer: int, affine: AffineMap) -> pd.DataFrame:
    """Return a row for each unit of the last layer, with the weights and bias that predict it."""
    units, weights = np.arange(len(affine.bias)), list(np.ascontiguousarray(affine.weights.T))
    return pd.DataFrame({"layer": layer, "unit": units, "weights": weights, "bias": affine.bias})


def to_last_layer(states: xr.DataArray, folder: ExperimentFolder, name: str | None) -> xr.DataArray:
    """Estimate the last layer's states from `states`, with the stored fitted lens `name`.

    `states` needs a `layer` coordinate, and `unit` as its last dimension. States of the last layer
    are unchanged. A `name` of None means the lens that was fitted without a name.
    """
    key, called = lens_key(name), "" if name is None else f" named {name!r}"
    if key not in parts_of(folder, "lens_maps"):
        raise NotFoundError(
            f"Experiment {folder.name!r} has no fitted lens{called}. Run exp.fit_lens()."
        )
    require_current(folder, "lens_maps", key, f"The fitted lens{called}")
    if "layer" not in states.coords:
        raise UsageError(
            "A fitted lens must know the states' layer. Say it with states.assign_coords(layer=N)."
        )
    fitted = pc.unique(read_part(folder, "lens_maps", key, columns=["layer"])["layer"]).to_pylist()
    wanted = set(np.unique(states["layer"]).tolist()) - {folder.manifest.shape.n_layers}
    if absent := sorted(wanted.difference(fitted)):
        raise NotFoundError(
            f"The lens was not fitted for layer {absent[0]}, only for {describe_layers(fitted)}. "
            "Select those, or fit it on an experiment that stores that layer."
        )
    mapped: xr.DataArray = xr.apply_ufunc(
        partial(_apply_maps, {layer: _read_map(folder, key, layer) for layer in wanted}),
        states,
        states["layer"].variable.to_base_variable(),
        input_core_dims=[["unit"], []],
        output_core_dims=[["unit"]],
        dask="parallelized",
        output_dtypes=[np.float32],
    )
    return mapped


def _read_map(folder: ExperimentFolder, key: str, layer: int) -> AffineMap:
    rows = read_part(folder, "lens_maps", key, filters=[("layer", "=", layer)])
    weights = np.asarray(pc.list_flatten(rows["weights"])).reshape(len(rows), -1)
    return AffineMap(weights.T, np.asarray(rows["bias"], np.float32))


def _apply_maps(maps: Mapping[int, AffineMap], states: Floats, layers: Indices) -> Floats:
    """Apply to each state the map of its layer. States of layers with no map are unchanged."""
    mapped = states.astype(np.float32)
    for layer in maps.keys() & np.unique(layers).tolist():
        at_layer = np.broadcast_to(layers == layer, states.shape[:-1])
        mapped[at_layer] = maps[layer](mapped[at_layer])
    return mapped
