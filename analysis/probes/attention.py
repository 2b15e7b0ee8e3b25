"""A probe that learns which of a run's tokens to read.

A run's score is `softmax(states @ query) @ (states @ weights) + intercept`, where `states` is
(token, unit). The classes share one query. With a query of zero, it is a probe of the mean state.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import special

from fcdb.analysis.probes.lbfgs import minimise
from fcdb.analysis.probes.targets import Target
from fcdb.analysis.statistics import Array

TOLERANCE = 1e-3
MAX_EVALUATIONS = 500
# The L2 penalty on the query and the weights. With a weaker one, the query learns to pick noise.
PENALTY = 30.0
# Labelings are fitted together while their values for each token or unit number about this many.
_BATCH_VALUES = 2**22


@dataclass(frozen=True, eq=False)
class RunTokens:
    """The states of each run's tokens, which stand in for a matrix with a row for each run."""

    states: Array
    """(token, unit), with each run's tokens together."""
    lengths: Array
    """Each run's number of tokens, which is at least 1."""

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.lengths), self.states.shape[1]

    def __getitem__(self, is_kept: Array) -> Self:
        return type(self)(self.states[is_kept.repeat(self.lengths)], self.lengths[is_kept])

    def astype(self, dtype: Any, *, copy: bool) -> Self:
        """Return the runs unchanged, since wider states would double the memory and the time."""
        return self

    @cached_property
    def _starts(self) -> Array:
        return np.asarray(np.cumsum(self.lengths) - self.lengths)

    def sums(self, values: Array) -> Array:
        """Sum `values` (..., token) within each run."""
        return np.add.reduceat(values, self._starts, axis=-1)

    def spread(self, values: Array) -> Array:
        """Give each token its run's entry of `values` (..., run)."""
        return values.repeat(self.lengths, axis=-1)

    def softmax(self, logits: Array) -> Array:
        """Return the softmax of `logits` (..., token) within each run."""
        logits = logits - self.spread(np.maximum.reduceat(logits, self._starts, axis=-1))
        # Smaller values would lead to subnormal numbers, which are very slow to multiply.
        shares = np.exp(logits.clip(-40))
        return np.asarray(shares / self.spread(self.sums(shares)))


class AttentionProbe(NamedTuple):
    """A fitted attention probe, which applies to raw states."""

    query: Array
    """(unit,)"""
    weights: Array
    """(output, unit)"""
    intercepts: Array
    converged: bool

    def scores(self, runs: RunTokens) -> Array:
        """Return the scores (output, run)."""
        if not len(runs.lengths):
            return np.empty((len(self.weights), 0))
        vectors = np.vstack([self.query, self.weights])
        # Unlike BLAS, this needs no float64 copy of the states, and gives equal runs equal scores.
        products = np.einsum("vu,tu->vt", vectors, runs.states)
        pooled = runs.sums(runs.softmax(products[0]) * products[1:])
        return np.asarray(pooled + self.intercepts[:, None])


class AttentionEstimator:
    """Fits attention probes to the training `runs`, with their tokens' states standardised.

    The loss is the cross-entropy with every class weighted equally, or half the squared error of a
    standardised quantity. Each fit starts from zero, so it needs no seed.
    """

    def __init__(self, target: Target, runs: RunTokens, folds: Array) -> None:
        self._target, self._mean = target, runs.states.mean(axis=0, dtype=np.float64)
        states = runs.states - self._mean.astype(np.float32)
        spread = np.sqrt(np.einsum("tu,tu->u", states, states, dtype=np.float64) / len(states))
        self._scale = np.where(np.ptp(states, axis=0) > 0, spread, np.inf)
        states /= self._scale.astype(np.float32)
        self._runs = RunTokens(states, runs.lengths)
        # Of two classes, only the second needs weights.
        self._n_outputs = len(target.classes) if len(target.classes) > 2 else 1

    def fit(self, labels: Array) -> AttentionProbe:
        """Fit one probe, with an output for each class or a single one for a quantity."""
        parameters, converged = self._solve(labels[None])
        [vectors], [intercepts] = self._unpacked(parameters)
        vectors = vectors / self._scale
        query, weights = vectors[0], vectors[1:]
        intercepts = intercepts - weights @ self._mean
        if len(self._target.classes) == 2:
            halves = np.array([-0.5, 0.5])
            weights, intercepts = weights * halves[:, None], intercepts * halves
        elif not self._target.classes:
            weights, intercepts = weights * labels.std(), intercepts * labels.std() + labels.mean()
        return AttentionProbe(query, weights, intercepts, converged)

    def fit_predict(self, labelings: Array, runs: RunTokens) -> tuple[Array, bool]:
        """Fit each of `labelings` (labeling, run), and predict the labels of `runs`.

        The second result says whether every fit converged.
        """
        states = (runs.states - self._mean.astype(np.float32)) / self._scale.astype(np.float32)
        tested, (n_tokens, width) = RunTokens(states, runs.lengths), self._runs.states.shape
        size = max(_BATCH_VALUES // ((1 + self._n_outputs) * max(n_tokens, 8 * width)), 1)
        predictions, converged = [], True
        for start in range(0, len(labelings), size):
            labels = labelings[start : start + size]
            parameters, all_converged = self._solve(labels)
            scores = self._forward(parameters, tested)[0] + self._unpacked(parameters)[1][..., None]
            if not self._target.classes:
                scores = scores * labels.std(axis=1)[:, None, None]
                scores += labels.mean(axis=1)[:, None, None]
            predictions.append(self._target.predictions(self._of_each_class(scores)))
            converged &= all_converged
        return np.concatenate(predictions), converged

    def _of_each_class(self, scores: Array) -> Array:
        """Add the first of two classes, whose score is 0, to `scores` (labeling, output, run)."""
        is_binary = len(self._target.classes) == 2
        return np.concatenate([np.zeros_like(scores), scores], axis=1) if is_binary else scores

    def _unpacked(self, parameters: Array) -> tuple[Array, Array]:
        """Return the query and weights (labeling, 1 + output, unit), and the intercepts."""
        vectors, intercepts = np.split(parameters, [-self._n_outputs], axis=1)
        return vectors.reshape(len(parameters), 1 + self._n_outputs, -1), intercepts

    def _forward(self, parameters: Array, runs: RunTokens) -> tuple[Array, Array]:
        """Return the runs' scores without intercepts, and the tokens' attention and own scores."""
        vectors = self._unpacked(parameters)[0].astype(np.float32)
        terms = vectors.reshape(-1, runs.shape[1]) @ runs.states.T
        terms = terms.reshape(*vectors.shape[:2], -1)
        terms[:, 0] = runs.softmax(terms[:, 0])
        return runs.sums(terms[:, :1] * terms[:, 1:]), terms

    def _solve(self, labelings: Array) -> tuple[Array, bool]:
        """Return the fitted parameters of each labeling, and whether all converged."""
        runs, (n_runs, width) = self._runs, self._runs.shape
        targets = self._target.outputs(labelings).astype(np.float64)
        if self._target.classes:
            counts = targets.sum(axis=-1, keepdims=True).clip(1)
            targets *= n_runs / (len(self._target.classes) * counts)
        else:
            spread = targets.std(axis=-1, keepdims=True)
            targets = (targets - targets.mean(axis=-1, keepdims=True)) / np.where(spread, spread, 1)

        def objective(parameters: Array, numbers: Array) -> tuple[Array, Array]:
            vectors, intercepts = self._unpacked(parameters)
            pooled, terms = self._forward(parameters, runs)
            loss, errors = self._loss(pooled + intercepts[..., None], targets[numbers])
            by_value = terms[:, :1] * runs.spread(errors.astype(np.float32))
            terms[:, 0] = (by_value * (terms[:, 1:] - runs.spread(pooled))).sum(axis=1)
            terms[:, 1:] = by_value
            gradient = (terms.reshape(-1, len(runs.states)) @ runs.states).reshape(vectors.shape)
            gradient = (gradient + PENALTY * vectors).reshape(len(numbers), -1)
            loss += PENALTY * (vectors**2).sum(axis=(1, 2)) / 2
            return loss, np.hstack([gradient, errors.sum(axis=-1)])

        parameters, converged = minimise(
            objective,
            np.zeros((len(labelings), (1 + self._n_outputs) * width + self._n_outputs)),
            tolerance=TOLERANCE,
            max_evaluations=MAX_EVALUATIONS,
            precondition=lambda gradients: gradients / n_runs,
        )
        return parameters, bool(converged.all())

    def _loss(self, scores: Array, targets: Array) -> tuple[Array, Array]:
        """Return each labeling's loss, and its gradient in `scores` (labeling, output, run)."""
        if not self._target.classes:
            return ((scores - targets) ** 2).sum(axis=(1, 2)) / 2, scores - targets
        logs = special.log_softmax(self._of_each_class(scores), axis=1)
        errors = np.exp(logs) * targets.sum(axis=1, keepdims=True) - targets
        return -(targets * logs).sum(axis=(1, 2)), errors[:, -self._n_outputs :]
