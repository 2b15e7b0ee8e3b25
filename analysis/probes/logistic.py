"""L2 logistic regression, fitted to many labelings of the same rows at once.

An L2 logistic fit equals the ridge fit to certain targets. The solver finds those targets by
nonlinear conjugate gradients, with the ridge regression as the preconditioner. The ridge problem is
factorised once, and each iteration then advances every labeling with one product by its hat matrix.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg

from fcdb.analysis.statistics import Array
from fcdb.errors import UsageError

# A typical p(1 - p) of fitted rows. It affects the number of iterations, but not the solution.
CURVATURE = 0.05
# A fit is done when a whole Newton step would lower its loss by less than about this.
TOLERANCE = {np.float32: 1e-4, np.float64: 1e-9}
# A step is halved while the loss at its end rises by more than this share of the initial slope.
MAX_OVERSHOOT = 0.3
MAX_HALVINGS = 20
# With more rows than this for each unit, it is cheaper to factorise the units' Gram matrix.
MAX_ROWS_PER_UNIT = 1.5
C = 1.0
MAX_ITERATIONS = 1000
# Smaller scores are rounding error. They count as zero, so that a fit with nothing to learn gives
# every row the same score.
_ROUNDING_FLOAT64, _ROUNDING_FLOAT32 = 1e-9, 1e-4


class Solution(NamedTuple):
    """The fits that `solve` returns, as ridge targets, and whether each one converged."""

    targets: Array
    """(labeling, row): the targets whose `Ridge` fits equal the logistic regressions."""
    converged: Array


class Ridge:
    """A factorised ridge regression with a free intercept, which can be fitted to any targets.

    `rows` (row, unit) are the training features, with centred columns. `c` is the inverse penalty
    of the logistic regression that it helps to solve.
    """

    def __init__(self, rows: Array, *, c: float) -> None:
        strength = c * CURVATURE
        self._is_wide = len(rows) <= MAX_ROWS_PER_UNIT * rows.shape[1]
        gram = rows @ rows.T if self._is_wide else rows.T @ rows
        gram.flat[:: len(gram) + 1] += 1 / strength
        lower = linalg.cholesky(gram.T, lower=True, overwrite_a=True, check_finite=False)
        if self._is_wide:
            half, _ = linalg.lapack.dpotri(lower, lower=True, overwrite_c=True)
            inverse = half + half.T
            inverse.flat[:: len(rows) + 1] /= 2
            self._to_weights = [inverse, rows]
            self._hat = 1 / len(rows) - inverse / strength
            self._hat.flat[:: len(rows) + 1] += 1
        else:
            inverse, _ = linalg.lapack.dtrtri(lower, lower=True, overwrite_c=True)
            whitened = rows @ inverse.T
            self._to_weights = [whitened, inverse]
            self._hat = np.column_stack([whitened, np.full(len(rows), len(rows) ** -0.5)])

    def weights(self, targets: Array) -> Array:
        """Fit `targets` (labeling, row), and return the weights (labeling, unit).

        Each labeling's intercept is the mean of its targets.
        """
        return np.asarray(np.linalg.multi_dot([targets, *self._to_weights]))

    def predict(self, targets: Array, rows: Array) -> Array:
        """Fit each labeling's `targets`, and return the scores (labeling, row) of new `rows`."""
        scores = np.linalg.multi_dot([targets, *self._to_weights, rows.T])
        return np.asarray(scores + targets.mean(axis=1, keepdims=True))

    def smoother(self, dtype: type[np.floating[Any]]) -> Callable[[Array], Array]:
        """Return a function from targets (labeling, row) to the fitted values of the same rows."""
        hat = self._hat.astype(dtype, copy=False)
        # Components of the targets in the hat matrix's null space would grow until their rounding
        # error swamped the rest. Mixing in a little of the identity matrix keeps them small.
        leak = CURVATURE * float(np.finfo(dtype).eps) ** 0.5
        if self._is_wide:
            hat = (1 - leak) * hat
            hat.flat[:: len(hat) + 1] += leak
            return lambda targets: targets @ hat
        return lambda targets: (1 - leak) * (targets @ hat) @ hat.T + leak * targets


def solve(
    ridge: Ridge, labelings: Array, *, dtype: type[np.floating[Any]], max_iterations: int
) -> Solution:
    """Fit an L2 logistic regression to each of the Boolean `labelings` (labeling, row)."""
    smooth, labels = ridge.smoother(dtype), np.ascontiguousarray(labelings, dtype)
    solution = Solution(np.zeros(labels.shape), np.zeros(len(labels), bool))
    active = np.arange(len(labels))
    # At the optimum, the penalty's gradient for each row equals labels - probabilities.
    scores, penalty_gradient, score_step, gradient_step, previous = (
        np.zeros_like(labels) for _ in range(5)
    )
    residual, curvature = labels - 0.5, np.full_like(labels, 0.25)
    previous_size = np.zeros((len(labels), 1), dtype)
    for iteration in range(max_iterations + 1):
        smoothed = smooth(residual)
        size = _dot(residual, smoothed)
        is_done = size[:, 0] <= TOLERANCE[dtype] * curvature.mean(axis=1)
        solution.converged[active[is_done]] = True
        is_done |= iteration == max_iterations
        solution.targets[active[is_done]] = scores[is_done] + penalty_gradient[is_done] / CURVATURE
        if is_done.all():
            break
        # Polak-Ribière's direction, as a change of the scores and of the penalty's gradient.
        momentum = _ratio(size - _dot(previous, smoothed), previous_size).clip(0)
        score_step *= momentum
        score_step += smoothed
        gradient_step *= momentum
        gradient_step += CURVATURE * (residual - smoothed)
        previous, previous_size = residual, size
        if is_done.any():
            state = (
                active,
                labels,
                scores,
                penalty_gradient,
                score_step,
                gradient_step,
                previous,
                size,
                curvature,
            )
            (
                active,
                labels,
                scores,
                penalty_gradient,
                score_step,
                gradient_step,
                previous,
                previous_size,
                curvature,
            ) = (values[~is_done] for values in state)
        slope = _dot(previous, score_step)
        length = _ratio(slope, _dot(score_step, curvature * score_step + gradient_step))
        for _ in range(MAX_HALVINGS):
            scores += length * score_step
            penalty_gradient += length * gradient_step
            probabilities = _sigmoid(scores)
            residual = labels - probabilities - penalty_gradient
            is_too_far = _dot(residual, score_step) * slope < -MAX_OVERSHOOT * slope**2
            if not is_too_far.any():
                break
            length = -abs(length) / 2 * np.sign(slope) * is_too_far
        curvature = probabilities * (1 - probabilities)
    return solution


def _sigmoid(scores: Array) -> Array:
    with np.errstate(over="ignore"):
        return np.asarray(1 / (1 + np.exp(-scores)))


def _dot(first: Array, second: Array) -> Array:
    """Return the dot products of corresponding rows, as a column."""
    return np.asarray(np.vecdot(first, second)[:, None])


def _ratio(numerator: Array, denominator: Array) -> Array:
    """Return the quotient, or 0 where the denominator is not positive."""
    return np.asarray(
        np.divide(numerator, denominator, out=np.zeros_like(numerator), where=denominator > 0)
    )


class LinearProbe(NamedTuple):
    """One linear probe or a stack of them, which apply to raw states with no further scaling."""

    weights: Array
    """(..., unit)"""
    intercepts: Array
    converged: bool = True

    def scores(self, features: Array) -> Array:
        """Return each probe's score of `features` (row, unit), as (..., row)."""
        if self.weights.ndim == 1:
            # BLAS rounds differently by a row's position, which would break ties of equal rows.
            return np.asarray(np.einsum("ij,j->i", features, self.weights) + self.intercepts)
        flat = self.weights.reshape(-1, features.shape[1]) @ features.T
        return np.asarray(flat.reshape(*self.intercepts.shape, -1) + self.intercepts[..., None])


def standardise(features: Array) -> tuple[Array, Array, Array]:
    """Return the standardised features, their mean, and their scale (inf for a constant one)."""
    mean = features.mean(axis=0)
    scaled = features - mean
    spread = np.sqrt(np.einsum("ij,ij->j", scaled, scaled) / len(scaled))
    if not np.isfinite(spread).all():
        raise UsageError("The states hold NaN or infinity. Select queries that have none.")
    is_constant = spread <= len(scaled) * np.finfo(np.float64).eps * abs(mean)
    scale = np.where(is_constant, np.inf, spread)
    scaled /= scale
    return scaled, mean, scale


class Logistic:
    """L2 logistic regression of Boolean labels on standardised features.

    The training rows are scaled and factorised once, and can then be fitted to any labels. The
    inverse penalty `c` is fixed, so the rows' `folds` are not needed.
    """

    def __init__(self, features: Array, folds: Array | None = None, c: float = C) -> None:
        scaled, self._mean, self._scale = standardise(features)
        self._ridge = Ridge(scaled, c=c)

    def fit(self, labels: Array) -> LinearProbe:
        """Fit one probe in float64. A positive score predicts True."""
        [targets], [converged] = solve(
            self._ridge, labels[None], dtype=np.float64, max_iterations=MAX_ITERATIONS
        )
        weights, offset = self._ridge.weights(targets), targets.mean()
        weights = weights * (abs(weights).max() > _ROUNDING_FLOAT64) / self._scale
        intercept = offset * (abs(offset) > _ROUNDING_FLOAT64) - self._mean @ weights
        return LinearProbe(weights, intercept, bool(converged))

    def fit_many(self, labelings: Array, dtype: type[np.floating[Any]]) -> LinearProbe:
        """Fit a probe to each of `labelings` (labeling, row), iterating in `dtype`."""
        fits = solve(self._ridge, labelings, dtype=dtype, max_iterations=MAX_ITERATIONS)
        weights = self._ridge.weights(fits.targets) / self._scale
        intercepts = fits.targets.mean(axis=1) - weights @ self._mean
        return LinearProbe(weights, intercepts, bool(fits.converged.all()))

    def fit_predict(self, labelings: Array, features: Array) -> tuple[Array, bool]:
        """Fit a probe to each of `labelings` (labeling, row), and predict the labels of `features`.

        The second result says whether every fit converged.
        """
        fits = solve(self._ridge, labelings, dtype=np.float32, max_iterations=MAX_ITERATIONS)
        scores = self._ridge.predict(fits.targets, (features - self._mean) / self._scale)
        return scores > _ROUNDING_FLOAT32, bool(fits.converged.all())
