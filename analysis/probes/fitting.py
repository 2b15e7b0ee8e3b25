"""Linear probes that tell the correct run from the incorrect one: the paper's M3."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import xarray as xr
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from fcdb.analysis.labels import has_label, probed_runs, row_labels
from fcdb.analysis.probes.folds import HELD_ASIDE, folds_of, make_folds
from fcdb.analysis.statistics import Array, auroc
from fcdb.analysis.vectors import require
from fcdb.errors import UsageError

C = 1.0
MAX_ITERATIONS = 100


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

    def score(self, features: Any) -> Array:
        # Not BLAS, whose rounding depends on a row's place, and so would break ties.
        products = features * self.weights
        return np.asarray(products.sum(axis=1) + self.intercept)


def fit_logistic(features: Any, is_correct: Array, *, scale: bool = True) -> Fit:
    scaler = StandardScaler(with_mean=scale, with_std=scale).fit(features)
    # On states, Newton-CG gets closer to the optimum than L-BFGS does, and sooner.
    model = LogisticRegression(C=C, solver="newton-cg", max_iter=MAX_ITERATIONS)
    model.fit(scaler.transform(features), is_correct)
    weights = model.coef_[0] / scaler.scale_ if scale else model.coef_[0]
    intercept = model.intercept_[0] - (scaler.mean_ @ weights if scale else 0)
    return Fit(weights, float(intercept), bool(model.n_iter_[0] < MAX_ITERATIONS))


def state_rows(states: xr.DataArray, folds: xr.DataArray) -> Rows:
    require(states, dims=["query", "unit"], runs=probed_runs(states))
    if extra := set(states.dims) - {"query", "run", "unit"}:
        raise UsageError(f"A probe takes one {extra.pop()} at a time. Select it first.")
    values = (
        states.sel(run=probed_runs(states))
        .transpose("query", "run", "unit")
        .values.astype(np.float64)
    )
    return Rows.of(values.reshape(-1, values.shape[-1]), states, folds)


def per_layer(measure: Callable[[xr.DataArray], xr.Dataset], states: xr.DataArray) -> xr.Dataset:
    """Apply `measure` to one layer at a time, so that only one is in memory."""
    if "layer" not in states.dims:
        return measure(states)
    results = [measure(states.isel(layer=place)) for place in range(states.sizes["layer"])]
    layers = states["layer"]
    labels = {name: c for name, c in layers.coords.items() if c.dims == ("layer",)}
    return xr.concat(results, "layer", data_vars="all").assign_coords(labels)


def probe(states: xr.DataArray, *, folds: xr.DataArray | None = None) -> xr.Dataset:
    """L2 logistic regression at each layer, scaled and fitted on the training folds alone.

    By fold: `accuracy` and `auroc` on the held-out rows, the same on the neutral queries, and the
    probe's `weights`, `intercept` and `mean_difference` direction. Fold -1 holds out nothing.
    By query and run: the `score` of the one probe that did not see the row.
    """
    folds, runs = make_folds(states) if folds is None else folds, probed_runs(states)

    def at_layer(layer: xr.DataArray) -> xr.Dataset:
        rows = state_rows(layer, folds)
        numbers = [*rows.fold_numbers, HELD_ASIDE]
        scores, by_fold = np.empty(len(rows.folds)), []
        for fold in numbers:
            train = rows.training(fold)
            features, is_correct = rows.features[train], rows.is_correct[train]
            fit = fit_logistic(features, is_correct)
            everywhere = fit.score(rows.features)
            scores[rows.folds == fold] = everywhere[rows.folds == fold]
            difference = features[is_correct].mean(0) - features[~is_correct].mean(0)
            fitted = {"weights": fit.weights, "mean_difference": difference}
            figures = fold_figures(rows, everywhere, fold) | {"converged": fit.converged}
            by_fold.append(figures | fitted | {"intercept": fit.intercept})
        variables = {
            name: (("fold", "unit")[: 1 + np.ndim(first)], np.array([f[name] for f in by_fold]))
            for name, first in by_fold[0].items()
        }
        variables["score"] = (("query", "run"), scores.reshape(-1, len(runs)))
        return xr.Dataset(variables, {"fold": numbers, "query": layer["query"].values, "run": runs})

    return per_layer(at_layer, states)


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
