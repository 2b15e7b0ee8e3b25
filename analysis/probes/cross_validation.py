"""Cross-validation of probes."""

import numpy as np

from fcdb.analysis.statistics import SEED, Array

N_FOLDS = 5
HELD_ASIDE = -1


def deal(groups: Array, domains: Array, seed: int = SEED) -> Array:
    """Largest first, put each group in the fold that has least of its kinds of query so far."""
    contents = np.zeros((groups.max() + 1, domains.max() + 1), np.int32)
    np.add.at(contents, (groups, domains), 1)
    filled = np.zeros((N_FOLDS, contents.shape[1]), np.int64)
    fold_of = np.empty(len(contents), np.int64)
    shuffled = np.random.default_rng(seed).permutation(len(contents))
    for group in shuffled[np.argsort(-contents[shuffled].sum(1), kind="stable")]:
        fold_of[group] = fold = np.lexsort((filled.sum(1), filled @ contents[group]))[0]
        filled[fold] += contents[group]
    return fold_of[groups]
