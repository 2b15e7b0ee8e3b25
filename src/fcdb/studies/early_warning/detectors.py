"""Fitting the probes and the baselines that score answers. A higher score means "correct"."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.linear_model import LogisticRegression

from fcdb.analysis.probes.cross_validation import N_FOLDS, NO_FOLD, Split, cross_validate
from fcdb.analysis.probes.estimators import BaselineEstimator, word_counts
from fcdb.analysis.probes.logistic import LinearProbe, Logistic
from fcdb.analysis.statistics import Array, auroc
from fcdb.queries.grading import normalised

# The variance of a probe's log-odds under its prior. A calibrated detector with an AUROC of 0.84
# has about this variance.
PRIOR_VARIANCE = 2.0
_WORD_MODEL = partial(
    BaselineEstimator, LogisticRegression(solver="newton-cg"), "decision_function"
)


class States(NamedTuple):
    """The stored layers, and a function that reads the states (answer, unit) at one of them."""

    layers: Sequence[int]
    read: Callable[[int], Array]


def shrunk_logistic(features: Array, folds: Array | None = None) -> Logistic:
    """Prepare a logistic regression with C = `PRIOR_VARIANCE` / units.

    Grades are noisy, and with more units than answers, C = 1 would fit every training grade.
    """
    return Logistic(features, c=PRIOR_VARIANCE / features.shape[1])


@dataclass
class NestedFolds:
    """Cross-validation that can also choose layers and fit combinations inside the training folds.

    Its nested scores have the dimensions (fold, answer). Row k has the scores of models that never
    saw fold k, and no answer is scored by a model that saw the answer's own fold.
    """

    labels: Array
    folds: Array
    convergence: list[bool] = field(default_factory=list)
    """Whether each fit so far converged."""

    def _held_out(self, estimator: Any, features: Any, *folds: int) -> tuple[Array, Array]:
        """Fit outside `folds`, and return a mask of their answers, and those answers' scores."""
        members = np.isin(self.folds, folds)
        split = Split(np.where(members, 0, NO_FOLD), ~members)
        fitted = cross_validate(estimator, features, self.labels, split)
        self.convergence += fitted.converged.values()
        return members, fitted.scores[members]

    def _inner(self, estimator: Any, features: Any) -> Array:
        """Return nested scores of the training answers alone. Two folds share each fit."""
        scores = np.full((N_FOLDS, len(self.labels)), np.nan)
        for one, other in combinations(range(N_FOLDS), 2):
            members, values = self._held_out(estimator, features, one, other)
            scores[np.where(self.folds[members] == one, other, one), members] = values
        return scores

    def _fill_fold(self, scores: Array, fold: int, estimator: Any, features: Any) -> None:
        members, values = self._held_out(estimator, features, fold)
        scores[fold, members] = values

    def held_out(self, nested: Array) -> Array:
        """Return each answer's score from its own fold's row of `nested`."""
        return np.asarray(nested[self.folds, np.arange(len(self.folds))])

    def fixed(self, scores: Array) -> Array:
        """Return the nested scores of a detector that needs no fitting."""
        return np.tile(scores, (N_FOLDS, 1))

    def words(self, features: Any) -> Array:
        """Return the nested scores of a logistic regression on sparse counts."""
        scores = self._inner(_WORD_MODEL, features)
        for fold in range(N_FOLDS):
            self._fill_fold(scores, fold, _WORD_MODEL, features)
        return scores

    def probe(self, states: States) -> tuple[Array, pd.DataFrame]:
        """Return a probe's nested scores, with each fold's layer chosen from its training answers.

        The second result has, for each `fold` and `layer`, the `auroc` on those answers and whether
        the layer `is_chosen`.
        """
        inner = np.stack([self._inner(shrunk_logistic, states.read(n)) for n in states.layers])
        scores, rows = np.empty(inner.shape[1:]), []
        for fold in range(N_FOLDS):
            train = self.folds != fold
            by_layer = _layer_rows(states, auroc(inner[:, fold, train], self.labels[train]))
            best = int(by_layer["is_chosen"].argmax())
            scores[fold] = inner[best, fold]
            self._fill_fold(scores, fold, shrunk_logistic, states.read(states.layers[best]))
            rows.append(by_layer.assign(fold=fold))
        return scores, pd.concat(rows)

    def combined(self, *nested: Array) -> Array:
        """Return the held-out scores of a logistic regression on several detectors' scores."""
        scores, columns = np.empty((N_FOLDS, len(self.labels))), np.stack(nested, axis=-1)
        for fold in range(N_FOLDS):
            self._fill_fold(scores, fold, Logistic, columns[fold])
        return self.held_out(scores)


def _layer_rows(states: States, aurocs: Array) -> pd.DataFrame:
    is_chosen = np.arange(len(aurocs)) == aurocs.argmax()
    return pd.DataFrame({"layer": states.layers, "auroc": aurocs, "is_chosen": is_chosen})


def final_probe(states: States, labels: Array, by_fold: pd.DataFrame) -> tuple[int, LinearProbe]:
    """Return the best layer on average in `by_fold`, and a probe that is fitted to all answers."""
    layer = int(by_fold.groupby("layer")["auroc"].mean().idxmax())
    return layer, shrunk_logistic(states.read(layer).astype(np.float64)).fit(labels)


def forced_probe(
    states: States, labels: Array, folds: Array
) -> tuple[int, LinearProbe, pd.DataFrame]:
    """Fit the paper's probe to all forced answers, at the layer that cross-validates best on them.

    Return that layer, the probe, and each layer's `auroc` and whether it `is_chosen`.
    """
    fits = (
        cross_validate(Logistic, states.read(n), labels, Split.of(folds)) for n in states.layers
    )
    rows = _layer_rows(states, np.array([auroc(fit.scores, labels) for fit in fits]))
    layer = states.layers[int(rows["is_chosen"].argmax())]
    return layer, Logistic(states.read(layer).astype(np.float64)).fit(labels), rows


def answer_features(responses: Sequence[str], lengths: Array) -> Any:
    """Return sparse counts of the answers' words, with each length as a word and as a number."""
    texts = [f"{text} _{length}" for text, length in zip(responses, lengths, strict=True)]
    return sparse.hstack([word_counts(texts, False), np.log(lengths)[:, None]], format="csr")


def agreement(responses: Sequence[str]) -> float:
    """Return the mean overlap of words between two responses, as SQuAD's F1 measures it.

    >>> round(agreement(["The Beatles", "beatles.", "Queen"]), 2)
    0.33
    """
    bags = [Counter(normalised(response).split() or [""]) for response in responses]
    pairs = combinations(bags, 2)
    return float(np.mean([2 * (a & b).total() / (a.total() + b.total()) for a, b in pairs]))
