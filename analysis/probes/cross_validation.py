"""The cross-validation of every probe and baseline in fcdb.

`cross_validate` is given three strategies:

- a `Split`, whose folds come from a splitter such as `grouped_folds` or `stratified_folds`;
- an `Estimator`, such as those in `logistic` and `estimators`;
- optionally, permuted labels from a null model, such as those in `permutations`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Protocol, Self, TypeVar, cast

import numpy as np
from sklearn.model_selection import StratifiedKFold

from fcdb.analysis.statistics import SEED
from fcdb.analysis.vectors import Array

N_FOLDS = 5
MAX_GROUP_SHARE = 0.4
# The fold number of a row that no fold holds out, and of the probe fitted to all training rows.
NO_FOLD = -1
# Each row also trains the probes that score the other folds. Resampling the held-out scores misses
# that dependence, which doubles a score's variance on pure noise.
VARIANCE_INFLATION = 2.0
# A dense or a sparse matrix, with the dimensions (row, feature).
Features = Any


class Probe(Protocol):
    """A fitted predictor."""

    @property
    def converged(self) -> bool:
        """Whether the solver reached its tolerance."""

    def scores(self, features: Features) -> Array:
        """Return the rows' scores, as (row,) or as (output, row)."""


FittedProbe = TypeVar("FittedProbe", bound=Probe, covariant=True)


class Estimator(Protocol[FittedProbe]):
    """A kind of probe that has been prepared for fixed training rows, and can fit any labels."""

    def fit(self, labels: Array) -> FittedProbe:
        """Fit a probe to one label for each training row."""


class BatchEstimator(Protocol):
    """An estimator that can also fit many labelings at once, as a permutation test needs."""

    def fit_predict(self, labelings: Array, features: Features) -> tuple[Array, bool]:
        """Fit a probe to each of `labelings` (labeling, row), and predict the labels of `features`.

        The second result says whether every fit converged.
        """


class Split(NamedTuple):
    """Each row's cross-validation fold, and a mask of the rows that may be trained on."""

    folds: Array
    """The number of the fold that holds each row out, or `NO_FOLD`."""
    may_train: Array
    """Whether each row may be trained on. The other rows are only scored."""

    @classmethod
    def of(cls, folds: Array) -> Self:
        """Return the split in which every row that has a fold trains the other folds' probes."""
        return cls(folds, folds != NO_FOLD)

    @property
    def fold_numbers(self) -> list[int]:
        """The numbers of the folds that hold out at least one row, in order."""
        return [int(fold) for fold in np.unique(self.folds) if fold != NO_FOLD]

    def training(self, fold: int) -> Array:
        """Return a mask of the rows to which the probe of `fold` is fitted."""
        return np.asarray(self.may_train & (self.folds != fold))


@dataclass(frozen=True)
class CrossValidation(Generic[FittedProbe]):
    """The fitted probes and the held-out scores that `cross_validate` returns."""

    probes: dict[int, FittedProbe]
    """Each fold's probe of the true labels."""
    scores: Array
    """Each row's score from its own fold's probe, or NaN if that fold was not fitted."""
    null_predictions: Array
    """(labeling, row): the held-out predictions under each permuted labeling."""
    converged: dict[int, bool]
    """For each fold, whether all its fits converged."""


def cross_validate(
    estimator: Callable[[Features, Array], Estimator[FittedProbe]],
    features: Features,
    labels: Array,
    split: Split,
    *,
    folds: Sequence[int] | None = None,
    null_labels: Array | None = None,
    batch_size: int | None = None,
) -> CrossValidation[FittedProbe]:
    """Fit a probe outside each fold, and score the rows inside that fold.

    Parameters
    ----------
    estimator
        A function that prepares an `Estimator` from the training rows' features and fold numbers.
    features
        A dense or sparse matrix (row, feature).
    labels
        The true label of each row.
    split
        The rows' folds.
    folds
        The folds to fit. The default is ``split.fold_numbers``. Add `NO_FOLD` to fit a probe to all
        training rows as well, which scores the rows that have no fold.
    null_labels
        Permuted labels (labeling, row). Each labeling is cross-validated on the same folds as the
        true labels, except for `NO_FOLD`. They need a `BatchEstimator`.
    batch_size
        The number of permuted labelings to fit at once, which bounds memory. The default is all.

    Returns
    -------
    The probes, their held-out scores, and the predictions under the permuted labels.
    """
    if null_labels is None:
        null_labels = np.empty((0, len(labels)), labels.dtype)
    size = batch_size or max(len(null_labels), 1)
    batches = [slice(start, start + size) for start in range(0, len(null_labels), size)]
    null_predictions = np.zeros_like(null_labels)
    probes, converged, fold_scores = {}, {}, {}
    for fold in split.fold_numbers if folds is None else folds:
        train, held_out = split.training(fold), split.folds == fold
        prepared = estimator(features[train].astype(np.float64, copy=False), split.folds[train])
        tested = features[held_out].astype(np.float64, copy=False)
        probes[fold] = probe = prepared.fit(labels[train])
        fold_scores[fold], converged[fold] = probe.scores(tested), probe.converged
        for batch in batches if fold != NO_FOLD else ():
            predictions, all_converged = cast(BatchEstimator, prepared).fit_predict(
                null_labels[batch][:, train], tested
            )
            null_predictions[batch, held_out] = predictions
            converged[fold] &= all_converged
        del prepared  # Otherwise two folds' factorisations would be in memory at once.

    output_shape = next(iter(fold_scores.values())).shape[:-1]
    scores = np.full((*output_shape, len(labels)), np.nan)
    for fold, values in fold_scores.items():
        scores[..., split.folds == fold] = values
    return CrossValidation(probes, scores, null_predictions, converged)


def grouped_folds(groups: Array, strata: Array, seed: int = SEED) -> Array:
    """Assign each row to a fold, so that groups stay whole and strata are spread evenly.

    `groups` and `strata` give each row an integer from 0. Starting with the largest, each group
    goes to the fold that so far has the fewest rows of that group's strata.
    """
    contents = np.zeros((groups.max() + 1, strata.max() + 1), np.int32)
    np.add.at(contents, (groups, strata), 1)
    filled = np.zeros((N_FOLDS, contents.shape[1]), np.int64)
    fold_of = np.empty(len(contents), np.int64)
    shuffled = np.random.default_rng(seed).permutation(len(contents))
    for group in shuffled[np.argsort(-contents[shuffled].sum(1), kind="stable")]:
        fold_of[group] = fold = np.lexsort((filled.sum(1), filled @ contents[group]))[0]
        filled[fold] += contents[group]
    return fold_of[groups]


def are_enough_groups(groups: Array) -> bool:
    """Return whether each fold can have a group, and no group has too large a share of rows."""
    sizes = np.bincount(groups)
    return len(sizes) >= N_FOLDS and bool(sizes.max() / len(groups) <= MAX_GROUP_SHARE)


def stratified_folds(labels: Array) -> Array:
    """Assign rows to folds at random, with the same share of each label in every fold."""
    folds = np.empty(len(labels), int)
    splitter = StratifiedKFold(N_FOLDS, shuffle=True, random_state=SEED)
    for fold, (_, held_out) in enumerate(splitter.split(folds, labels)):
        folds[held_out] = fold
    return folds
