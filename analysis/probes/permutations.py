"""Permutation tests whose permutations keep the dependence between rows."""

from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd

from fcdb.analysis.statistics import SEED, Array, group_means, max_statistic_p

N_SIGN_FLIPS = 199
# A function that returns n permutations of one run's labels.
WithinRun = Callable[[Array, int, np.random.Generator], Array]


def permuted_labels(
    labels: Array,
    levels: Sequence[Array],
    n_permutations: int,
    rng: np.random.Generator,
    within_run: WithinRun,
) -> Array:
    """Return random permutations (permutation, row) of `labels` that respect nested groups of rows.

    Each array in `levels` gives every row a group number. The levels go from the coarsest, such as
    the author, to the finest, which is the run, and each is nested in the one before. A label
    belongs to the coarsest group in which it is constant, and is exchanged with those of groups
    that have the same parent. `within_run` permutes the labels that vary within a run.
    """
    permuted = np.repeat(labels[None], n_permutations, axis=0)
    rows, parents = np.arange(len(labels)), np.zeros(len(labels), int)
    for units in levels:
        n_labels = pd.Series(labels[rows]).groupby(units[rows]).transform("nunique").to_numpy()
        constant, rows = rows[n_labels == 1], rows[n_labels > 1]
        _, firsts, unit_of = np.unique(units[constant], return_index=True, return_inverse=True)
        parent_of = parents[constant[firsts]]
        places = np.argsort(parent_of, kind="stable")
        for labeling in permuted:
            exchanged = np.empty(len(firsts), labels.dtype)
            exchanged[places] = labels[constant[firsts]][
                np.lexsort((rng.random(len(firsts)), parent_of))
            ]
            labeling[constant] = exchanged[unit_of]
        parents = units
    for members in pd.Series(rows).groupby(parents[rows]).indices.values():
        permuted[:, rows[members]] = within_run(labels[rows[members]], n_permutations, rng)
    return permuted


def swapped_labels(labels: Array, groups: Array, n: int, rng: np.random.Generator) -> Array:
    """Return `n` relabelings (n, row) in which the two labels are swapped in random whole groups.

    Pairs that share their answers have correlated scores, which a swap of each pair would ignore.
    """
    is_swapped = rng.random((n, groups.max() + 1)) < 0.5
    first, second = np.unique(labels)
    return np.where(is_swapped[:, groups], np.where(labels == first, second, first), labels)


def rotated(labels: Array, n: int, rng: np.random.Generator) -> Array:
    """Return `n` random cyclic shifts of a run's labels, which keep their counts and order."""
    shifts = rng.integers(len(labels), size=(n, 1))
    return np.asarray(labels[(np.arange(len(labels)) + shifts) % len(labels)])


def shuffled_spans(labels: Array, n: int, rng: np.random.Generator) -> Array:
    """Return `n` relabelings (n, row) of a run, shuffling the labels among its spans.

    A span is a stretch of consecutive equal labels. The spans keep their positions and lengths, so
    the number of rows with each label can change.
    """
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
    """Return seeded random signs, 1 or -1, with the shape (group, draw)."""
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
