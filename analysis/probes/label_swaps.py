"""What a probe scores when the labels mean nothing."""

import numpy as np
import pandas as pd
import xarray as xr

from fcdb.analysis.groups import independent_groups
from fcdb.analysis.labels import has_one_run, row_labels
from fcdb.analysis.probes.fitting import probe_with_swaps
from fcdb.analysis.probes.folds import HELD_ASIDE, folds_of, make_folds
from fcdb.analysis.statistics import CONFIDENCE, SEED, Array, group_means
from fcdb.analysis.vectors import require

N_SWAPS = 199


def label_swap_accuracy(states: xr.DataArray, *, folds: xr.DataArray | None = None) -> xr.DataArray:
    """The probe's mean accuracy over folds, for the true labels and for 199 swaps of them.

    `labeling` 0 is the truth. Every layer gets the same swaps.
    """
    folds = make_folds(states) if folds is None else folds
    return probe_with_swaps(states, folds, swapped_labels(states, folds))["swaps"].rename(
        "accuracy"
    )


def swapped_labels(states: xr.DataArray, folds: xr.DataArray) -> Array:
    """(row, swap) of ±1: labels that mean nothing, but that keep the dependence between queries.

    A swap exchanges the two answers' labels in a random half of the independent groups.
    """
    numbers = folds_of(states, folds)
    used = numbers[:, 0] != HELD_ASIDE
    groups = independent_groups(states["query"].isel(query=used))
    truth = np.where(row_labels(states), 1, -1).astype(np.int8).reshape(numbers.shape)
    swapped = np.repeat(truth[..., None], N_SWAPS, axis=-1)
    if has_one_run(states):
        swapped[used, 0] = _shuffled_statements(truth[used, 0], groups, numbers[used, 0])
    else:
        swapped[used] *= random_signs(groups.max() + 1)[groups, None]
    return swapped.reshape(-1, N_SWAPS)


def random_signs(n_groups: int) -> Array:
    """(group, swap): a seeded coin for each."""
    return np.random.default_rng(SEED).choice(np.array([-1, 1], np.int8), (n_groups, N_SWAPS))


def sign_flip_p(values: Array, groups: Array) -> Array:
    """One-sided p-values that the columns of `values` (query, column) lie above zero.

    The groups' signs are flipped at random, and each column is compared with every flip's best.
    """
    by_group = group_means(values, groups)
    by_group = by_group / np.linalg.norm(by_group, axis=0).clip(1e-12)
    # Equal sums that were added in another order must tie.
    true = by_group.sum(axis=0).round(9)
    flipped = (random_signs(len(by_group)).T @ by_group).max(axis=1).round(9)
    return np.asarray((1 + (flipped[:, None] >= true).sum(axis=0)) / (1 + len(flipped)))


def _shuffled_statements(truth: Array, groups: Array, folds: Array) -> Array:
    """Swaps that keep the share of each label, since a probe can score by that alone.

    Groups with one label trade it within their fold. A group with as many of each label has them
    all reversed or none, and any other is shuffled within itself.
    """
    rows = pd.DataFrame({"label": truth, "fold": folds}).groupby(groups)
    balance, fold_of = rows["label"].mean().to_numpy(), rows["fold"].first().to_numpy()
    is_pure, rng = abs(balance) == 1, np.random.default_rng(SEED + 1)
    traded = np.repeat(balance[:, None], N_SWAPS, axis=1)
    for fold in np.unique(fold_of):
        members = is_pure & (fold_of == fold)
        traded[members] = rng.permuted(traded[members], axis=0)
    reversed_ = truth[:, None] * random_signs(len(balance))[groups]
    swapped = np.where(is_pure[groups, None], traded[groups], reversed_)
    for group, places in rows.indices.items():
        if not is_pure[group] and balance[group]:
            swapped[places] = rng.permuted(np.repeat(truth[places, None], N_SWAPS, axis=1), axis=0)
    return swapped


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
            "accuracy": true,
            "null_low": swapped.quantile(tail, "labeling").drop_vars("quantile"),
            "null_high": swapped.quantile(1 - tail, "labeling").drop_vars("quantile"),
            "p": (1 + (swapped >= true).sum("labeling")) / n_labelings,
            "p_fwer": (1 + (swapped.max("layer") >= true).sum("labeling")) / n_labelings,
        }
    )
