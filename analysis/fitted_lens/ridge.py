"""Ridge regression from one layer's states to another's, from sums that are taken in one pass."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from fcdb.store.layout import Floats

Doubles = NDArray[np.float64]


@dataclass(frozen=True, eq=False)
class AffineMap:
    weights: Floats
    """(unit, unit)"""
    bias: Floats

    def __call__(self, states: Floats) -> Floats:
        return states @ self.weights + self.bias


class RidgeFitter:
    """Fits target = state + state @ W + b with a penalty on W, so it shrinks towards the identity.

    The penalty is a multiple of the states' mean variance, so it means the same at every layer.
    """

    def __init__(self, width: int) -> None:
        self.n_tokens = 0
        # Each row holds a state, and then the change from it to its target.
        self._mean, self._products = np.zeros(2 * width), np.zeros((width, 2 * width))

    def add(self, states: Floats, targets: Floats) -> None:
        """Count some more tokens, by Chan's update. Call it only before any fit."""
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
        """Return what `fit(penalty)` would give, which for a few states is quicker than fitting."""
        (mean, change), (_, axes, loadings) = np.split(self._mean, 2), self._spectrum
        scores = (states - mean) @ axes * self._shrinkage(penalty)
        return np.asarray(states + change + scores @ loadings)

    def fit(self, penalty: float) -> AffineMap:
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
        """One decomposition serves every penalty."""
        own, with_change = np.split(self._products, 2, axis=1)
        variances, axes = np.linalg.eigh(own)
        return variances.clip(0), axes, axes.T @ with_change
