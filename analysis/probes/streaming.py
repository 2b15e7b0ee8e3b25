"""Cross-validating a linear probe whose states are read in blocks, and never held all at once.

The probes are those of `estimators`. Ridge and mass-mean probes follow from each fold's sums, and
logistic ones are fitted by L-BFGS. Each pass over the states serves every fold, and a batch of
permutations.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg, special

from fcdb.analysis.probes.cross_validation import N_FOLDS, NO_FOLD
from fcdb.analysis.probes.design import Design
from fcdb.analysis.probes.estimators import (
    PENALTIES,
    balanced_logistic,
    balanced_ridge,
    nearest_mean,
    tuning_folds,
)
from fcdb.analysis.probes.evaluation import LayerResult, layer_result
from fcdb.analysis.probes.lbfgs import minimise
from fcdb.analysis.probes.logistic import MAX_ITERATIONS, C, LinearProbe
from fcdb.analysis.statistics import Array

BLOCK_ROWS = 2048
# The number of outputs of all folds and labelings that one pass fits, and of their weights.
MAX_OUTPUTS, MAX_WEIGHTS = 1024, 2**20
# A logistic fit is done when a step would lower its summed loss by less than about this.
TOLERANCE, PERMUTED_TOLERANCE = 1e-6, 1e-3
# Starts a pass, which yields the numbers of some rows with their states (row, unit).
Blocks = Callable[[], Iterator[tuple[Array, Array]]]


class _Moments(NamedTuple):
    """Sums over each fold's training rows. The first dimension of each is the fold."""

    counts: Array
    sums: Array
    squares: Array
    grams: Array
    """(fold, unit, unit). Only ridge needs each fold's, so logistic has one for all the rows."""


def evaluate_streamed(blocks: Blocks, design: Design, labelings: Array, method: str) -> LayerResult:
    """Return what `evaluate` does for a linear `method`, from states that `blocks` yields."""
    stream, target = _Stream(blocks, design, method), design.target
    probes = stream.fit(labelings[:1], TOLERANCE)
    scores = np.empty((probes.weights.shape[2], len(design.labels)))
    for rows, values in stream.held_out_scores(probes):
        scores[:, rows] = values[0]
    n_outputs = min(MAX_OUTPUTS, MAX_WEIGHTS // len(stream.origin))
    size = max(n_outputs // (N_FOLDS * len(scores)), 1)
    null_scores, converged, is_train = [], probes.converged, ~design.is_test
    for start in range(1, len(labelings), size):
        labels = labelings[start : start + size]
        permuted, predicted = stream.fit(labels, PERMUTED_TOLERANCE), np.empty_like(labels)
        for rows, values in stream.held_out_scores(permuted):
            predicted[:, rows] = target.predictions(values)
        pairs = zip(predicted, labels, strict=True)
        null_scores += [target.score(got[is_train], truth[is_train]) for got, truth in pairs]
        converged &= permuted.converged
    weights = probes.weights[NO_FOLD, 0]
    probe = LinearProbe(weights, probes.intercepts[NO_FOLD, 0] - weights @ stream.origin)
    predicted = target.predictions(scores)
    return layer_result(design, labelings, scores, predicted, null_scores, probe, converged)


@dataclass(frozen=True, eq=False)
class _Stream:
    """One layer's states, and the probes that are fitted to them.

    Probes have the dimensions (fold, labeling, output), and apply to states minus `origin`. Each
    is trained outside its fold, and the last, whose index is `NO_FOLD`, on all training rows.
    """

    blocks: Blocks
    design: Design
    method: str

    @cached_property
    def origin(self) -> Array:
        """A point near the mean. Without it, units with large means would lose their precision."""
        return np.asarray(np.median(next(self.blocks())[1], axis=0))

    def _by_fold(self, *, of_test: bool = False) -> Iterator[tuple[int, Array, Array]]:
        """Yield a fold's number, some of its training rows, and their states minus `origin`."""
        origin, design = self.origin, self.design
        for rows, states in self.blocks():
            folds, is_used = design.folds[rows], of_test | ~design.is_test[rows]
            for fold in np.unique(folds[is_used]):
                is_own = is_used & (folds == fold)
                own = states[is_own]
                own -= origin
                yield fold, rows[is_own], own

    @cached_property
    def _moments(self) -> _Moments:
        width, n_grams = len(self.origin), {"ridge": N_FOLDS, "logistic": 1}.get(self.method, 0)
        counts, grams = np.zeros(N_FOLDS), np.zeros((n_grams, width, width))
        sums, squares = np.zeros((2, N_FOLDS, width))
        for fold, rows, states in self._by_fold():
            wide = states.astype(np.float64)
            counts[fold] += len(rows)
            sums[fold] += wide.sum(axis=0)
            squares[fold] += np.einsum("ij,ij->j", wide, wide)
            if self.method == "ridge":
                grams[fold] += wide.T @ wide
            elif self.method == "logistic":  # It only preconditions, so float32 is enough.
                grams[0] += states.T @ states
        return _Moments(counts, sums, squares, grams)

    def _standardising(self, folds: Array) -> tuple[Any, Array, Array]:
        """Return the count, means and scales of the rows in `folds`, a mask (..., fold)."""
        moments = self._moments
        count = np.asarray(folds @ moments.counts)[..., None]
        mean, square = folds @ moments.sums / count, folds @ moments.squares / count
        variance = square - mean**2
        return count, mean, np.sqrt(np.where(variance > 1e-12 * square, variance, np.inf))

    def fit(self, labelings: Array, tolerance: float) -> LinearProbe:
        """Fit the probes of each of `labelings` (labeling, row)."""
        target, n_outputs = self.design.target, max(len(self.design.target.classes), 1)
        # The folds that each probe is trained on.
        trained = ~np.eye(N_FOLDS + 1, N_FOLDS, dtype=bool)
        count, mean, _ = self._standardising(trained)
        totals = np.zeros((N_FOLDS, len(labelings), n_outputs))
        if self.method == "logistic":
            for fold in range(N_FOLDS):
                is_own = (self.design.folds == fold) & ~self.design.is_test
                totals[fold] = [np.bincount(y[is_own], minlength=n_outputs) for y in labelings]
            counts = np.tensordot(trained, totals, 1)
            probes = self._logistic(labelings, trained, counts / count[..., None], tolerance)
            return balanced_logistic(probes, counts)
        products = np.zeros((*totals.shape, len(self.origin)))
        for fold, rows, states in self._by_fold():
            targets = target.outputs(labelings[:, rows]).astype(np.float64)
            totals[fold] += targets.sum(axis=-1)
            products[fold] += np.tensordot(targets, states.astype(np.float64), 1)
        counts = np.tensordot(trained, totals, 1)
        if self.method == "mass_mean":
            centred = np.tensordot(trained, products, 1) - counts[..., None] * mean[:, None, None]
            return nearest_mean(centred, counts, mean[:, None, None])
        fits = [self._tuned_ridge(folds, totals, products) for folds in trained]
        weights, intercepts = map(np.stack, zip(*fits, strict=True))
        return balanced_ridge(LinearProbe(weights, intercepts), counts)

    def _tuned_ridge(self, folds: Array, totals: Array, products: Array) -> tuple[Array, Array]:
        """Fit ridge regressions to the rows in `folds`, with penalties chosen as `TunedRidge` does.

        `totals` has each fold's sums of the targets, and `products` those of targets times states.
        """
        moments, errors = self._moments, np.zeros((len(PENALTIES), totals.shape[1]))
        n_rows = int(folds @ moments.counts)
        for fold in tuning_folds(np.flatnonzero(folds & (moments.counts > 0)), n_rows):
            fit = self._ridge_path(folds & (np.arange(N_FOLDS) != fold), totals, products)
            for error, penalty in zip(errors, PENALTIES, strict=True):
                weights, intercepts = fit(penalty)
                # The squared error, without the squared targets, which no penalty changes.
                terms = np.vecdot(weights @ moments.grams[fold] - 2 * products[fold], weights)
                sums = 2 * (weights @ moments.sums[fold] - totals[fold])
                error += (terms + intercepts * (sums + intercepts * moments.counts[fold])).sum(1)
        chosen = PENALTIES[errors.argmin(axis=0), None, None]
        return self._ridge_path(folds, totals, products)(chosen)

    def _ridge_path(
        self, folds: Array, totals: Array, products: Array
    ) -> Callable[[Any], tuple[Array, Array]]:
        """Return a function from a penalty to the weights and intercepts fitted on `folds`."""
        count, mean, scale = self._standardising(folds)
        spectrum, vectors = self._eigenbasis(np.tensordot(folds, self._moments.grams, 1), folds)
        total = totals[folds].sum(axis=0)
        components = (products[folds].sum(axis=0) - total[..., None] * mean) / scale @ vectors

        def fit(penalty: Any) -> tuple[Array, Array]:
            weights = (components / (spectrum + penalty)) @ vectors.T / scale
            return weights, total / count - weights @ mean

        return fit

    def _eigenbasis(self, gram: Array, folds: Array) -> tuple[Array, Array]:
        """Standardise the `gram` of the rows in `folds`, and return its eigenvalues and vectors."""
        count, mean, scale = self._standardising(folds)
        gram = (gram - count * np.outer(mean, mean)) / np.outer(scale, scale)
        spectrum, vectors = linalg.eigh(gram, overwrite_a=True, check_finite=False, driver="evd")
        return spectrum.clip(0), vectors

    @cached_property
    def _whole_eigenbasis(self) -> tuple[Array, Array]:
        return self._eigenbasis(self._moments.grams[0], np.ones(N_FOLDS, bool))

    def _logistic(
        self, labelings: Array, trained: Array, shares: Array, tolerance: float
    ) -> LinearProbe:
        """Fit each class against the rest, or the second of two, given the classes' `shares`."""
        first = int(shares.shape[-1] == 2)
        shares = shares[..., first:]
        folds, labeling, output = np.indices(shares.shape).reshape(3, -1)
        count, means, scales = self._standardising(trained)
        # The parameters are standardised weights in a basis that makes the loss nearly round.
        spectrum, vectors = self._whole_eigenbasis
        basis = vectors / np.sqrt(spectrum + 4 / C)
        root = np.sqrt(count[NO_FOLD])
        rates = shares.ravel().clip(0.5 / count[NO_FOLD], 1 - 0.5 / count[NO_FOLD])
        stretch = (rates * (1 - rates))[:, None] ** -0.5

        def unpacked(parameters: Array, numbers: Array) -> tuple[Array, Array, Array]:
            parameters = parameters * stretch[numbers]
            standard = parameters[:, :-1] @ basis.T
            weights = standard / scales[folds[numbers]]
            intercepts = special.logit(rates[numbers]) + parameters[:, -1] / root
            return standard, weights, intercepts - np.vecdot(weights, means[folds[numbers]])

        def objective(parameters: Array, numbers: Array) -> tuple[Array, Array]:
            standard, weights, intercepts = unpacked(parameters, numbers)
            loss = np.vecdot(standard, standard) / (2 * C)
            by_weight, by_intercept = np.zeros_like(weights), np.zeros_like(intercepts)
            owns = [np.flatnonzero(folds[numbers] != fold) for fold in range(N_FOLDS)]
            narrow = [
                (weights[own].astype("f4"), intercepts[own, None].astype("f4")) for own in owns
            ]
            for fold, rows, states in self._by_fold():
                own = owns[fold]
                scores = narrow[fold][0] @ states.T + narrow[fold][1]
                labels = labelings[:, rows][labeling[numbers[own]]]
                losses, errors = _log_loss(scores, labels == output[numbers[own], None] + first)
                loss[own] += losses
                by_weight[own] += errors @ states
                by_intercept[own] += errors.sum(axis=1)
            by_weight -= by_intercept[:, None] * means[folds[numbers]]
            by_standard = by_weight / scales[folds[numbers]] + standard / C
            gradient = np.column_stack([by_standard @ basis, by_intercept / root])
            return loss, gradient * stretch[numbers]

        start = np.zeros((len(folds), len(basis) + 1))
        optima, converged = minimise(
            objective, start, tolerance=tolerance, max_evaluations=MAX_ITERATIONS
        )
        _, weights, intercepts = unpacked(optima, np.arange(len(folds)))
        weights, intercepts = weights.reshape(*shares.shape, -1), intercepts.reshape(shares.shape)
        return LinearProbe(weights, intercepts, bool(converged.all()))

    def held_out_scores(self, probes: LinearProbe) -> Iterator[tuple[Array, Array]]:
        """Yield some rows' numbers, with their own fold's scores (labeling, output, row)."""
        for fold, rows, states in self._by_fold(of_test=True):
            own = LinearProbe(probes.weights[fold], probes.intercepts[fold])
            yield rows, own.scores(states.astype(np.float64))


def _log_loss(scores: Array, is_positive: Array) -> tuple[Array, Array]:
    """Return each probe's summed logistic loss, and its gradient in `scores` (probe, row)."""
    signs = 1 - 2 * is_positive.astype(np.float32)
    against = scores * signs
    # Smaller values would lead to subnormal numbers, which are very slow to multiply.
    small = np.exp(-abs(against).clip(max=40))
    losses = (np.maximum(against, 0) + np.log1p(small)).sum(axis=1, dtype=np.float64)
    return losses, signs * np.where(against > 0, 1, small) / (1 + small)
