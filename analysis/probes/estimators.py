"""The estimators for probes of any column, and for their baselines.

Each of `METHODS` prepares its training rows once, and can then fit any targets. Targets have the
dimensions (labeling, output, row), with one output for each class, or a single one for a quantity.
The class with the highest score is predicted. Scores give every class the same prior weight, so
that a rare class can be predicted too.
"""

import re
from collections.abc import Callable, Iterable
from copy import deepcopy
from typing import Any, NamedTuple, Protocol

import numpy as np
from scipy import linalg, special
from scipy.sparse import csr_array
from sklearn.feature_extraction.text import CountVectorizer

from fcdb.analysis.probes.logistic import LinearProbe, Logistic, standardise
from fcdb.analysis.probes.targets import Target
from fcdb.analysis.statistics import Array

# A word, or any other character that is not a space.
_WORD = r"\w+|[^\w\s]"
PENALTIES = 10.0 ** np.arange(-1, 8)
# With this many training rows, one fold is enough to choose a penalty on.
ROWS_FOR_ONE_SPLIT = 1000


class Method(Protocol):
    """A way to fit linear probes, prepared from the training rows' features and fold numbers."""

    def __init__(self, features: Array, folds: Array) -> None: ...

    def fit(self, targets: Array) -> LinearProbe:
        """Fit a probe for each labeling and output of `targets` (labeling, output, row)."""


class BalancedLogistic:
    """L2 logistic regression of each class against the rest, without the class's prior odds."""

    def __init__(self, features: Array, folds: Array) -> None:
        self._logistic = Logistic(features)

    def fit(self, targets: Array) -> LinearProbe:
        is_binary = targets.shape[1] == 2
        fitted = targets[:, 1:] if is_binary else targets
        # The true labels are fitted alone, in float64. Batches of permutations need less precision.
        weights, intercepts, converged = self._logistic.fit_many(
            fitted.reshape(-1, fitted.shape[-1]), np.float64 if len(targets) == 1 else np.float32
        )
        weights, intercepts = (
            weights.reshape(*fitted.shape[:2], -1),
            intercepts.reshape(fitted.shape[:2]),
        )
        return balanced_logistic(LinearProbe(weights, intercepts, converged), targets.sum(axis=-1))


def balanced_logistic(probes: LinearProbe, counts: Array) -> LinearProbe:
    """Remove the prior odds from fits of each class against the rest, or of the second of two.

    `counts` (..., class) has the numbers of training rows. The result has a probe for every class.
    """
    weights, is_binary = probes.weights, counts.shape[-1] == 2
    intercepts = probes.intercepts - special.logit(_class_shares(counts)[..., int(is_binary) :])
    # If the states are constant, the remaining intercept is rounding error.
    intercepts *= weights.any(axis=-1)
    if is_binary:
        halves = np.array([-0.5, 0.5])
        weights, intercepts = weights * halves[:, None], intercepts * halves
    return _exclude_absent_classes(LinearProbe(weights, intercepts, probes.converged), counts)


class MassMean:
    """The nearest-class-mean classifier. With two classes, it is the difference of means."""

    def __init__(self, features: Array, folds: Array) -> None:
        self._mean = features.mean(axis=0)
        self._centred = features - self._mean

    def fit(self, targets: Array) -> LinearProbe:
        sums = _stacked_product(targets.astype(np.float64), self._centred)
        return nearest_mean(sums, targets.sum(axis=-1), self._mean)


def nearest_mean(sums: Array, counts: Array, mean: Array) -> LinearProbe:
    """Return the nearest-mean classifier, from each class's sum of its rows minus their `mean`."""
    means = sums / counts[..., None].clip(1)
    intercepts = -np.vecdot(means, means / 2 + mean)
    return _exclude_absent_classes(LinearProbe(means, intercepts), counts)


class TunedRidge:
    """Ridge regression, with each labeling's penalty tuned on folds of the training rows."""

    def __init__(self, features: Array, folds: Array) -> None:
        self._whole = _RidgePath(features)
        self._splits = []
        for fold in tuning_folds(np.unique(folds), len(folds)):
            path = _RidgePath(features[folds != fold])
            self._splits.append((folds == fold, path, path.coordinates(features[folds == fold])))

    def fit(self, targets: Array) -> LinearProbe:
        values, errors = targets.astype(np.float64), np.zeros((len(PENALTIES), len(targets)))
        for held_out, path, coordinates in self._splits:
            means, components = path.components(values[..., ~held_out])
            for error, penalty in zip(errors, PENALTIES, strict=True):
                predicted = (
                    _stacked_product(components / (path.spectrum + penalty), coordinates) + means
                )
                error += ((predicted - values[..., held_out]) ** 2).sum(axis=(1, 2))
        probes = self._whole.fit(values, PENALTIES[errors.argmin(axis=0)])
        return balanced_ridge(probes, targets.sum(axis=-1))


def tuning_folds(folds: Array, n_rows: int) -> Array:
    """Return those of the training rows' sorted fold numbers on which a penalty is chosen."""
    return folds[: 1 if n_rows >= ROWS_FOR_ONE_SPLIT else None]


def balanced_ridge(probes: LinearProbe, counts: Array) -> LinearProbe:
    """Divide each class's regression by its share of `counts`. A quantity's is unchanged."""
    if counts.shape[-1] == 1:
        return probes
    shares = _class_shares(counts)
    weights, intercepts = probes.weights / shares[..., None], probes.intercepts / shares - 1
    return _exclude_absent_classes(LinearProbe(weights, intercepts), counts)


class _RidgePath:
    """Ridge regressions for any penalty, from one eigendecomposition of the smaller Gram matrix."""

    def __init__(self, features: Array) -> None:
        rows, self._mean, self._scale = standardise(features)
        is_wide = len(rows) <= rows.shape[1]
        gram = rows @ rows.T if is_wide else rows.T @ rows
        spectrum, vectors = linalg.eigh(gram, overwrite_a=True, check_finite=False, driver="evd")
        self.spectrum = spectrum.clip(0)
        self._from_rows = vectors if is_wide else rows @ vectors
        self._to_units = (vectors.T @ rows if is_wide else vectors.T) / self._scale

    def components(self, targets: Array) -> tuple[Array, Array]:
        """Return the targets' means, and the centred targets' components on the eigenvectors."""
        means = targets.mean(axis=-1, keepdims=True)
        return means, _stacked_product(targets - means, self._from_rows)

    def coordinates(self, features: Array) -> Array:
        """Return the coordinates (eigenvector, row) of new rows in the eigenvector basis."""
        return np.asarray(self._to_units @ (features - self._mean).T)

    def fit(self, targets: Array, penalties: Array) -> LinearProbe:
        """Fit `targets` (labeling, output, row), with one of `penalties` for each labeling."""
        means, components = self.components(targets)
        weights = _stacked_product(
            components / (self.spectrum + penalties[:, None, None]), self._to_units
        )
        return LinearProbe(weights, means[..., 0] - weights @ self._mean)


def _stacked_product(stack: Array, matrix: Array) -> Array:
    """Return `stack @ matrix`, computed as one large product instead of many small ones."""
    return np.asarray((stack.reshape(-1, len(matrix)) @ matrix).reshape(*stack.shape[:-1], -1))


def _class_shares(counts: Array) -> Array:
    """Return each class's share of the rows, clipped so that it is never 0 or 1."""
    total = counts.sum(axis=-1, keepdims=True)
    return np.asarray(counts.clip(0.5, total - 0.5) / total)


def _exclude_absent_classes(probes: LinearProbe, counts: Array) -> LinearProbe:
    """Set the intercept to -inf for each class that has no training row, so it never wins."""
    return probes._replace(intercepts=np.where(counts > 0, probes.intercepts, -np.inf))


METHODS: dict[str, type[Method]] = {
    "logistic": BalancedLogistic,
    "ridge": TunedRidge,
    "mass_mean": MassMean,
}


class ColumnEstimator:
    """An estimator that fits linear probes to a column's classes or numeric values.

    `method` is a key of `METHODS`. `features` (row, unit) and `folds` are those of the training
    rows.
    """

    def __init__(self, method: str, target: Target, features: Array, folds: Array) -> None:
        self._method, self._target = METHODS[method](features, folds), target

    def fit(self, labels: Array) -> LinearProbe:
        """Fit one probe for each class, or a single one for a quantity."""
        [weights], [intercepts], converged = self._method.fit(self._target.outputs(labels[None]))
        return LinearProbe(weights, intercepts, converged)

    def fit_predict(self, labelings: Array, features: Array) -> tuple[Array, bool]:
        """Fit each of `labelings` (labeling, row), and predict the labels of `features`.

        The second result says whether every fit converged.
        """
        probes = self._method.fit(self._target.outputs(labelings))
        return self._target.predictions(probes.scores(features)), probes.converged


class BaselineProbe(NamedTuple):
    """A fitted baseline, whose `scores` is a function of sparse features."""

    scores: Callable[[csr_array], Array]
    converged: bool = True


class BaselineEstimator:
    """An estimator that wraps a scikit-learn `model`, for sparse features such as word counts.

    `method` names the model's method that gives the scores, such as "predict".
    """

    def __init__(self, model: Any, method: str, features: csr_array, folds: Array) -> None:
        self._model, self._method, self._features = model, method, features

    def fit(self, labels: Array) -> BaselineProbe:
        """Fit a copy of the model. If the labels are all equal, every row's score is that label."""
        if (labels == labels[0]).all():
            return BaselineProbe(lambda features: np.full(features.shape[0], labels[0]))
        fitted = deepcopy(self._model).fit(self._features, labels)
        return BaselineProbe(getattr(fitted, self._method))


def word_counts(texts: Iterable[str], by_position: bool) -> csr_array:
    """Return a matrix (text, word) of word counts.

    With `by_position`, each word also counts as two more features: the word with its distance from
    the start of the text, and with its distance from the end.
    """

    def features(text: str) -> list[str]:
        words = re.findall(_WORD, text.lower())
        places = enumerate(words if by_position else ())
        return words + [f"{word} {n}" for i, word in places for n in (i, i - len(words))]

    # A word that the training rows lack gets no weight, so one vocabulary for all leaks nothing.
    return csr_array(CountVectorizer(analyzer=features).fit_transform(texts), dtype=np.float64)
