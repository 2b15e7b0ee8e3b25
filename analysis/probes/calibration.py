"""Turning a classifier's held-out scores into probabilities."""

from typing import NamedTuple, Self

import numpy as np
from scipy import optimize, special

from fcdb.analysis.statistics import Array


class Calibration(NamedTuple):
    """The probabilities of the classes are the softmax of `scale * scores + offsets`."""

    scale: float
    offsets: Array
    """(class,), with a mean of 0."""

    @classmethod
    def of(cls, scores: Array, labels: Array) -> Self:
        """Fit a temperature and offsets to held-out `scores` (class, row), by maximum likelihood.

        For two classes this is Platt scaling. Platt's smoothed targets keep the scale finite if the
        classes are separable. The scale is at least 0, so that scores which predict nothing give
        the classes' base rates, and the order of the scores is never reversed.
        """
        is_finite = np.isfinite(scores).all(axis=0)  # A fold's probe may never have seen a class.
        scores, labels, n_classes = scores[:, is_finite], labels[is_finite], len(scores)
        if not len(labels):
            return cls(0.0, np.zeros(n_classes))
        doubt = 1 / (np.bincount(labels)[labels] + 2)
        is_own = labels == np.arange(n_classes)[:, None]
        targets = np.where(is_own, 1 - doubt, doubt / (n_classes - 1))
        scores = scores - scores.mean(axis=0)
        means = scores.mean(axis=1)
        centred = scores - means[:, None]
        spread = centred.std() if centred.std() > 1e-9 * abs(means).max() else np.inf
        centred /= spread

        def loss(parameters: Array) -> tuple[float, Array]:
            logs = special.log_softmax(parameters[0] * centred + parameters[1:, None], axis=0)
            errors = np.exp(logs) - targets
            gradient = np.append(np.vdot(errors, centred), errors.sum(axis=1))
            return -np.vdot(targets, logs) / len(labels), gradient / len(labels)

        fitted = optimize.minimize(
            loss,
            np.zeros(1 + n_classes),
            jac=True,
            bounds=[(0, None), *[(None, None)] * n_classes],
            options={"ftol": 1e-12, "gtol": 1e-7},
        ).x
        scale = fitted[0] / spread
        offsets = fitted[1:] - scale * means
        return cls(float(scale), offsets - offsets.mean())

    def probabilities(self, scores: Array) -> Array:
        """Return the probabilities (class, row) for `scores` (class, row)."""
        with np.errstate(invalid="ignore"):
            logits = np.where(np.isneginf(scores), -np.inf, self.scale * scores)
        return np.asarray(special.softmax(logits + self.offsets[:, None], axis=0))
