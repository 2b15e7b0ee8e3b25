"""Linear probes that tell the correct run from the incorrect one: the paper's M3."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import xarray as xr

from fcdb.analysis.labels import has_label, probed_runs, row_labels
from fcdb.analysis.probes.folds import HELD_ASIDE, folds_of, make_folds
from fcdb.analysis.probes.logistic import Ridge, solve
from fcdb.analysis.statistics import Array, auroc
from fcdb.analysis.vectors import require
from fcdb.errors import UsageError

C = 1.0
MAX_ITERATIONS = 1000
# Scores below these are rounding, in the probe's own fit and in the label swaps' float32 ones.
# They count as zero, so that a fit with nothing to learn ties every row.
_ROUNDING, _SWAP_ROUNDING = 1e-9, 1e-4
# Each variable's dimensions and values.
Variables = dict[str, tuple[tuple[str, ...], Any]]


@dataclass(frozen=True)
class Rows:
    """One row for each probed run, with a query's runs side by side."""

    features: Any
    folds: Array
    is_correct: Array
    has_label: Array

    @classmethod
    def of(cls, features: Any, labels: xr.DataArray, folds: xr.DataArray) -> Self:
        known = np.repeat(has_label(labels), len(probed_runs(labels)))
        return cls(features, folds_of(labels, folds).ravel(), row_labels(labels), known)

    @property
    def fold_numbers(self) -> list[int]:
        return [int(fold) for fold in np.unique(self.folds) if fold != HELD_ASIDE]

    def training(self, fold: int) -> Array:
        return np.asarray((self.folds != fold) & (self.folds != HELD_ASIDE))


@dataclass(frozen=True)
class Fit:
    """A fitted probe, with the scaling folded in: score = state @ weights + intercept."""

    weights: Array
    intercept: float
    converged: bool

    def score(self, features: Array) -> Array:
        # Not BLAS, whose rounding depends on a row's place, and so would break ties.
        return np.asarray(np.einsum("ij,j->i", features, self.weights) + self.intercept)


def standardise(features: Array) -> tuple[Array, Array, Array]:
    """Return the standardised features, their mean and their scale, which is inf if constant."""
    mean = features.mean(axis=0)
    scaled = features - mean
    spread = np.sqrt(np.einsum("ij,ij->j", scaled, scaled) / len(scaled))
    if not np.isfinite(spread).all():
        raise UsageError("The states hold NaN or infinity. Select queries that have none.")
    is_constant = spread <= len(scaled) * np.finfo(np.float64).eps * abs(mean)
    scale = np.where(is_constant, np.inf, spread)
    scaled /= scale
    return scaled, mean, scale


class TrainingSet:
    """States that are scaled and factorised once, and can then be fitted to any labels."""

    def __init__(self, features: Array) -> None:
        scaled, self._mean, self._scale = standardise(features)
        self._ridge = Ridge(scaled, c=C)

    def fit(self, is_correct: Array) -> Fit:
        [targets], [converged] = solve(
            self._ridge, is_correct[None], dtype=np.float64, max_iterations=MAX_ITERATIONS
        )
        weights, offset = self._ridge.weights(targets), targets.mean()
        weights = weights * (abs(weights).max() > _ROUNDING) / self._scale
        intercept = offset * (abs(offset) > _ROUNDING) - self._mean @ weights
        return Fit(weights, float(intercept), bool(converged))

    def fit_many(
        self, labelings: Array, dtype: type[np.floating[Any]]
    ) -> tuple[Array, Array, bool]:
        """Return each labeling's weights and intercept, and whether every fit converged."""
        fits = solve(self._ridge, labelings, dtype=dtype, max_iterations=MAX_ITERATIONS)
        weights = self._ridge.weights(fits.targets) / self._scale
        return weights, fits.targets.mean(axis=1) - weights @ self._mean, bool(fits.converged.all())

    def classify(self, labelings: Array, features: Array) -> tuple[Array, bool]:
        """Fit each of `labelings` (labeling, row), and return what they say of `features`.

        The second value says whether every fit converged.
        """
        fits = solve(self._ridge, labelings, dtype=np.float32, max_iterations=MAX_ITERATIONS)
        scores = self._ridge.predict(fits.targets, (features - self._mean) / self._scale)
        return scores > _SWAP_ROUNDING, bool(fits.converged.all())


def per_layer(
    measure: Callable[[Rows], Variables], states: xr.DataArray, folds: xr.DataArray
) -> xr.Dataset:
    """Apply `measure` to one layer's rows at a time, so that only one is in memory."""
    runs = probed_runs(states)
    require(states, dims=["query", "unit"], runs=runs)
    if extra := set(states.dims) - {"query", "run", "layer", "unit"}:
        raise UsageError(f"A probe takes one {extra.pop()} at a time. Select it first.")
    rows = Rows.of(None, states, folds)
    values = states.sel(run=runs).variable.transpose(..., "query", "run", "unit")

    def at(layer: xr.Variable) -> Variables:
        features = layer.values.astype(np.float64).reshape(len(rows.folds), -1)
        return measure(replace(rows, features=features))

    if "layer" not in states.dims:
        return xr.Dataset(at(values))
    results = [at(layer) for layer in values]
    variables = {
        name: (dims, first)
        if dims == (name,)
        else (("layer", *dims), np.array([result[name][1] for result in results]))
        for name, (dims, first) in results[0].items()
    }
    coords = states["layer"].coords
    return xr.Dataset(variables, {k: c.variable for k, c in coords.items() if c.dims == ("layer",)})


def probe(states: xr.DataArray, *, folds: xr.DataArray | None = None) -> xr.Dataset:
    """L2 logistic regression at each layer, scaled and fitted on the training folds alone.

    By fold: `accuracy` and `auroc` on the held-out rows, the same on the neutral queries, and the
    probe's `weights`, `intercept` and `mean_difference` direction. Fold -1 holds out nothing.
    By query and run: the `score` of the one probe that did not see the row.
    """
    return probe_with_swaps(states, make_folds(states) if folds is None else folds, None)


def probe_with_swaps(
    states: xr.DataArray, folds: xr.DataArray, swapped: Array | None
) -> xr.Dataset:
    """What `probe` gives, and `swaps`: its accuracy followed by that under each of `swapped`.

    `swapped` is (row, swap) of ±1.
    """
    runs = probed_runs(states)

    def at_layer(rows: Rows) -> Variables:
        numbers = [*rows.fold_numbers, HELD_ASIDE]
        scores, by_fold, accuracies = np.empty(len(rows.folds)), [], []
        for fold in numbers:
            train, test = rows.training(fold), rows.folds == fold
            features, is_correct = rows.features[train], rows.is_correct[train]
            training_set = TrainingSet(features)
            fit = training_set.fit(is_correct)
            everywhere = fit.score(rows.features)
            scores[test] = everywhere[test]
            figures = fold_figures(rows, everywhere, fold) | {"converged": fit.converged}
            if swapped is not None and fold != HELD_ASIDE:
                said, converged = training_set.classify(swapped[train].T > 0, rows.features[test])
                right = np.mean(said == (swapped[test].T > 0), axis=1)
                accuracies.append(np.append(figures["accuracy"], right))
                figures["converged"] &= converged
            difference = features[is_correct].mean(0) - features[~is_correct].mean(0)
            fitted = {"weights": fit.weights, "mean_difference": difference}
            by_fold.append(figures | fitted | {"intercept": fit.intercept})
        variables: Variables = {
            name: (("fold", "unit")[: 1 + np.ndim(first)], np.array([f[name] for f in by_fold]))
            for name, first in by_fold[0].items()
        }
        variables["score"] = (("query", "run"), scores.reshape(-1, len(runs)))
        if accuracies:
            variables["swaps"] = (("labeling",), np.mean(accuracies, axis=0))
        return variables | {"fold": (("fold",), numbers)}

    return per_layer(at_layer, states, folds).assign_coords(query=states["query"].values, run=runs)


def fold_figures(rows: Rows, scores: Array, fold: int) -> dict[str, Any]:
    """Accuracy and AUROC on the fold's rows and on the neutral ones, and the rows' counts."""
    figures: dict[str, Any] = {}
    held_out = (rows.folds == fold) & (fold != HELD_ASIDE)
    for prefix, tested in (
        ("", held_out),
        ("neutral_", (rows.folds == HELD_ASIDE) & rows.has_label),
    ):
        score, truth = scores[tested], rows.is_correct[tested]
        figures[f"{prefix}accuracy"] = np.mean((score > 0) == truth) if tested.any() else np.nan
        figures[f"{prefix}auroc"] = auroc(score[truth], score[~truth])
    return figures | {"n_train": int(rows.training(fold).sum()), "n_test": int(held_out.sum())}
