"""Labels that mean nothing, but that depend on each other as the true ones do."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from fcdb.analysis.statistics import Array


def permuted_labels(
    labels: Array, levels: Sequence[Array], n_permutations: int, rng: np.random.Generator
) -> Array:
    """Return (labeling, row): the true labels, and then permutations of them.

    `levels` number each row's unit, from the coarsest, such as its author, to the finest, such as
    its run. Each level lies within the one before. A label moves with the coarsest unit in which
    it is constant, among that unit's siblings. Labels that vary within the finest units are rotated
    there, since those of neighbouring tokens are often alike.
    """
    permuted = np.repeat(labels[None], 1 + n_permutations, axis=0)
    rows, parents = np.arange(len(labels)), np.zeros(len(labels), int)
    for units in levels:
        n_labels = pd.Series(labels[rows]).groupby(units[rows]).transform("nunique").to_numpy()
        pure, rows = rows[n_labels == 1], rows[n_labels > 1]
        _, firsts, unit_of = np.unique(units[pure], return_index=True, return_inverse=True)
        family = parents[pure[firsts]]
        places = np.argsort(family, kind="stable")
        for labeling in permuted[1:]:
            traded = np.empty(len(firsts), labels.dtype)
            traded[places] = labels[pure[firsts]][np.lexsort((rng.random(len(firsts)), family))]
            labeling[pure] = traded[unit_of]
        parents = units
    for members in pd.Series(rows).groupby(parents[rows]).indices.values():
        shifts = rng.integers(len(members), size=(n_permutations, 1))
        sources = (np.arange(len(members)) + shifts) % len(members)
        permuted[1:, rows[members]] = labels[rows[members]][sources]
    return permuted


def corrected_p(scores: Array) -> Array:
    """Return each layer's p-value against every permutation's best layer.

    `scores` is (layer, labeling), with the true labels first.

    >>> corrected_p(np.array([[0.9, 0.5, 0.4, 0.5], [0.6, 0.5, 0.7, 0.5]]))
    array([0.25, 0.5 ])
    """
    if scores.shape[1] == 1:
        return np.full(len(scores), np.nan)
    best = scores[:, 1:].max(axis=0)
    return np.asarray((1 + (best >= scores[:, :1]).sum(axis=1)) / scores.shape[1])
