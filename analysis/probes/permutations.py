"""Permutation tests whose permutations keep the dependence between rows."""

from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd

from fcdb.analysis.statistics import SEED, Array, group_means, max_statistic_p

N_SIGN_FLIPS = 199
WithinRun = Callable[[Array, int, np.random.Generator], Array]


def permuted_labels(
    labels: Array,
    levels: Sequence[Array],
    n_permutations: int,
    rng: np.random.Generator,
    within_run: WithinRun,
) -> Array:
    """Return permutations of `labels`, as (permutation, row).

    `levels` number each row's unit, from the coarsest, such as its author, to the finest, which is
    its run. Each level lies within the one before. A label moves with the coarsest unit in which
    it is constant, among that unit's siblings. `within_run` moves those that vary along a run.
    """
    permuted = np.repeat(labels[None], n_permutations, axis=0)
    rows, parents = np.arange(len(labels)), np.zeros(len(labels), int)
    for units in levels:
        n_labels = pd.Series(labels[rows]).groupby(units[rows]).transform("nunique").to_numpy()
        pure, rows = rows[n_labels == 1], rows[n_labels > 1]
        _, firsts, unit_of = np.unique(units[pure], return_index=True, return_inverse=True)
        family = parents[pure[firsts]]
        places = np.argsort(family, kind="stable")
        for labeling in permuted:
            traded = np.empty(len(firsts), labels.dtype)
            traded[places] = labels[pure[firsts]][np.lexsort((rng.random(len(firsts)), family))]
            labeling[pure] = traded[unit_of]
        parents = units
    for members in pd.Series(rows).groupby(parents[rows]).indices.values():
        permuted[:, rows[members]] = within_run(labels[rows[members]], n_permutations, rng)
    return permuted


def rotated(labels: Array, n: int, rng: np.random.Generator) -> Array:
    """Return `n` rotations of a run's labels, which keep their counts and their neighbours."""
    shifts = rng.integers(len(labels), size=(n, 1))
    return np.asarray(labels[(np.arange(len(labels)) + shifts) % len(labels)])


def traded_by_span(labels: Array, n: int, rng: np.random.Generator) -> Array:
    """Return `n` shuffles among a run's spans of one label, which keep the spans' boundaries."""
    is_first = np.append(True, labels[1:] != labels[:-1])
    shuffled = rng.permuted(np.tile(labels[is_first], (n, 1)), axis=1)
    return np.asarray(shuffled[:, np.cumsum(is_first) - 1])


def permutation_p(scores: Array, n_kinds: int) -> Array:
    """Return each layer's permutation p-value, corrected across the layers.

    `scores` is (layer, labeling). Labeling 0 has the true labels, and is followed by equally many
    permutations of each of `n_kinds` kinds. The result is the largest p-value of any kind.
    """
    if scores.shape[1] == 1:
        return np.full(len(scores), np.nan)
    by_kind = np.split(scores[:, 1:], n_kinds, axis=1)
    return np.asarray(np.max([max_statistic_p(scores[:, 0], null) for null in by_kind], axis=0))


def random_signs(n_groups: int, n_draws: int) -> Array:
    """(group, swap): a seeded coin for each."""
    return np.random.default_rng(SEED).choice(np.array([-1, 1], np.int8), (n_groups, n_draws))


def sign_flip_p(values: Array, groups: Array) -> Array:
    """Return one-sided p-values that each column of `values` (row, column) has a positive mean.

    The null distribution comes from flipping the signs of whole `groups` of rows at random. The
    p-values are corrected across the columns.
    """
    by_group = group_means(values, groups)
    by_group = by_group / np.linalg.norm(by_group, axis=0).clip(1e-12)
    flipped = random_signs(len(by_group), N_SIGN_FLIPS).T @ by_group
    # Rounding makes equal sums tie, even if they were added in another order.
    return max_statistic_p(by_group.sum(axis=0).round(9), flipped.T.round(9))
