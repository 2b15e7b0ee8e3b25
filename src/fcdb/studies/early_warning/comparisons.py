"""Comparing detectors of wrong answers, with intervals and tests over questions."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.polynomial.legendre import legvander
from scipy import stats

from fcdb.analysis.probes.cross_validation import VARIANCE_INFLATION
from fcdb.analysis.statistics import Array, auroc, percentile_interval, resampling_weights

# A detector's name, and its moment, which is None for a baseline.
Key = tuple[str, str | None]
POLYNOMIAL_DEGREE = 3
N_SHARES = 20
_ROUNDING = 1e-9


class Comparison:
    """Several detectors' `scores` of the same answers, under one bootstrap of their questions.

    `groups` numbers each answer's question from 0. `cross_validated` names the detectors that were
    fitted to these `labels`.
    """

    def __init__(
        self,
        scores: Mapping[Key, Array],
        labels: Array,
        groups: Array,
        cross_validated: Collection[str] = (),
    ) -> None:
        self.scores, self.labels, self._groups = scores, labels, groups
        self._cross_validated = cross_validated
        self.aurocs = {key: float(auroc(values, labels)) for key, values in scores.items()}
        batches = (weights[:, groups] for weights in resampling_weights(groups.max() + 1))
        resampled = np.hstack([[auroc(s, labels, w) for s in scores.values()] for w in batches])
        self._resampled = dict(zip(scores, resampled, strict=True))

    def _summary(self, effect: float, resampled: Array, *keys: Key) -> dict[str, float]:
        bounds = percentile_interval(resampled[:, None], np.array([self._groups.max() + 1]))
        is_inflated = any(name in self._cross_validated for name, _ in keys)
        variance = np.nanvar(resampled) * (VARIANCE_INFLATION if is_inflated else 1)
        return {"low": bounds[0, 0], "high": bounds[1, 0], "p": _two_sided(effect, variance)}

    def auroc_rows(self) -> pd.DataFrame:
        """Return each detector's AUROC, its 95% interval, and `p` for a difference from 0.5."""
        return pd.DataFrame(
            {"detector": key[0], "moment": key[1], "auroc": value, "n": len(self.labels)}
            | self._summary(value - 0.5, self._resampled[key], key)
            for key, value in self.aurocs.items()
        )

    def difference(self, key: Key, baseline: str) -> dict[str, Any]:
        """Return a detector's AUROC minus a baseline's, with its paired 95% interval and `p`."""
        other = baseline, None
        effect = self.aurocs[key] - self.aurocs[other]
        row = {"detector": key[0], "moment": key[1], "baseline": baseline, "difference": effect}
        resampled = self._resampled[key] - self._resampled[other]
        return row | self._summary(effect, resampled, key, other)

    def added_p(self, key: Key, given: Sequence[str]) -> float:
        """Test whether a detector predicts the labels among answers with equal `given` baselines.

        This is Shah and Peters' generalised covariance measure. The labels and the detector's ranks
        are each regressed on smooth functions of the baselines, and the residuals' products are
        summed by question. A function of the baselines leaves no residual, and so adds nothing.
        A test of the gain in AUROC would have far less power. `p` is 1 if the sum is negative.
        """
        n, columns = len(self.labels), [self.scores[name, None] for name in given]
        curves = (legvander(_ranks(column), POLYNOMIAL_DEGREE)[:, 1:] for column in columns)
        design = np.column_stack([np.ones(n), *columns, *curves])
        both = np.column_stack([self.labels, _ranks(self.scores[key])])
        weights, _, n_parameters, _ = np.linalg.lstsq(design, both)
        sums = np.bincount(self._groups, (both - design @ weights).prod(axis=1))
        variance = len(sums) * sums.var() * n / (n - n_parameters)
        return _two_sided(max(sums.sum(), 0), variance * VARIANCE_INFLATION)


def _ranks(values: Array) -> Array:
    """Return the values' ranks, scaled to lie between -1 and 1."""
    return np.asarray(2 * stats.rankdata(values) / (len(values) + 1) - 1)


def _two_sided(effect: float, variance: float) -> float:
    if abs(effect) < _ROUNDING:
        return 1.0
    return float(2 * stats.norm.sf(abs(effect) / max(variance**0.5, _ROUNDING)))


def abstention(scores: Array, labels: Array, n_refused: int = 0) -> pd.DataFrame:
    """Return the `accuracy` of the `n` highest-scoring answers, for `N_SHARES` values of `n`.

    `share_answered` counts refused questions as never answered. Answers with equal scores share
    their mean accuracy, so that their order does not matter.

    >>> rows = abstention(np.array([3, 2, 2, 1]), np.array([True, True, False, False]), 4)
    >>> rows.share_answered.tolist(), rows.accuracy.round(2).tolist()
    ([0.125, 0.25, 0.375, 0.5], [1.0, 0.75, 0.67, 0.5])
    """
    expected = pd.Series(labels, dtype=float).groupby(scores).transform("mean").to_numpy()
    n_right = expected[np.argsort(-scores)].cumsum()
    n = np.unique(-(-len(labels) * np.arange(1, N_SHARES + 1) // N_SHARES))
    shares = n / (len(labels) + n_refused)
    return pd.DataFrame({"share_answered": shares, "accuracy": n_right[n - 1] / n, "n": n})
