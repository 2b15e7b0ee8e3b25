"""What a probe scores when the labels mean nothing."""

import numpy as np
import xarray as xr
from scipy import linalg
from sklearn.preprocessing import StandardScaler

from fcdb.analysis.folds import (
    HELD_ASIDE,
    folds_of,
    has_one_run,
    independent_groups,
    make_folds,
    row_labels,
)
from fcdb.analysis.probes import per_layer, state_rows
from fcdb.analysis.statistics import CONFIDENCE, SEED, Array
from fcdb.analysis.vectors import require

N_SWAPS = 199


def label_signs(n_groups: int) -> Array:
    """(group, labeling): all +1 for the true labels, then a coin for each group in each swap."""
    coins = np.random.default_rng(SEED).choice([-1.0, 1.0], (n_groups, N_SWAPS))
    return np.hstack([np.ones((n_groups, 1)), coins])


def label_swap_accuracy(states: xr.DataArray, *, folds: xr.DataArray | None = None) -> xr.DataArray:
    """A ridge classifier's mean accuracy over folds, for the true labels and for 199 swaps.

    `labeling` 0 is the truth. A swap exchanges the labels within the pairs of random groups, the
    same ones at every layer. Ridge has a closed form, so all labelings cost one solve.
    Its penalty is the number of units, on standardised states.
    """
    folds = make_folds(states) if folds is None else folds
    targets = _labelings(states, folds)

    def at_layer(layer: xr.DataArray) -> xr.Dataset:
        rows, by_fold = state_rows(layer, folds), []
        for fold in rows.fold_numbers:
            train, test = rows.training(fold), rows.folds == fold
            scaled = StandardScaler().fit(rows.features[train]).transform(rows.features)
            predicted = _ridge(scaled[train], targets[train], scaled[test])
            by_fold.append(np.mean((predicted > 0) == (targets[test] > 0), axis=0))
        return xr.Dataset({"accuracy": ("labeling", np.mean(by_fold, axis=0))})

    return per_layer(at_layer, states)["accuracy"]


def _labelings(states: xr.DataArray, folds: xr.DataArray) -> Array:
    """(row, labeling) of +1 and -1. Rows without a pair have their labels shuffled instead."""
    truth = np.where(row_labels(states), 1.0, -1.0)
    if has_one_run(states):
        used, targets = (
            folds_of(states, folds).ravel() != HELD_ASIDE,
            np.tile(truth, (1 + N_SWAPS, 1)),
        )
        targets[1:, used] = np.random.default_rng(SEED).permuted(targets[1:, used], axis=1)
        return targets.T
    groups = independent_groups(states)
    return np.asarray(truth[:, None] * label_signs(groups.max() + 1)[groups.repeat(2)])


def _ridge(train: Array, targets: Array, test: Array) -> Array:
    """Predictions for centred features, solved in the smaller of the two spaces."""
    n_rows, n_units = train.shape
    mean = targets.mean(0)
    gram = train @ train.T if n_rows < n_units else train.T @ train
    gram.flat[:: len(gram) + 1] += n_units
    factor = linalg.cho_factor(gram, overwrite_a=True, check_finite=False)
    if n_rows < n_units:
        return np.asarray(linalg.cho_solve(factor, train @ test.T).T @ (targets - mean) + mean)
    return np.asarray(test @ linalg.cho_solve(factor, train.T @ (targets - mean)) + mean)


def null_band(accuracy: xr.DataArray) -> xr.Dataset:
    """Summarise `label_swap_accuracy`: the true score, the swaps' central 95%, and p-values.

    `p_fwer` compares each layer with each swap's best layer, so it holds for a peak that was
    chosen after looking.
    """
    require(accuracy, dims=["layer", "labeling"])
    # Equal accuracies that were summed in another order must tie.
    accuracy = accuracy.round(12)
    true, swapped = accuracy.isel(labeling=0), accuracy.isel(labeling=slice(1, None))
    tail, n_labelings = (1 - CONFIDENCE) / 2, accuracy.sizes["labeling"]
    return xr.Dataset(
        {
            "ridge_accuracy": true,
            "null_low": swapped.quantile(tail, "labeling").drop_vars("quantile"),
            "null_high": swapped.quantile(1 - tail, "labeling").drop_vars("quantile"),
            "p": (1 + (swapped >= true).sum("labeling")) / n_labelings,
            "p_fwer": (1 + (swapped.max("layer") >= true).sum("labeling")) / n_labelings,
        }
    )
