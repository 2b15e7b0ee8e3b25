"""Scoring a probe of any column against its permutations and its baselines."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.sparse import csr_array
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.preprocessing import OneHotEncoder

from fcdb.analysis.probes.cross_validation import HELD_ASIDE
from fcdb.analysis.probes.design import Design
from fcdb.analysis.probes.estimators import FITTERS, Linear
from fcdb.analysis.probes.permutations import corrected_p, sign_flip_p
from fcdb.analysis.probes.targets import ROUNDING_DIGITS
from fcdb.analysis.statistics import Array, auroc

# Permutations are fitted in batches of about this many values, so that memory is bounded.
BATCH_VALUES = 2**22
# Words by position have a feature for nearly every word, so long texts go without.
MAX_CHARACTERS_BY_POSITION = 10**6
BASELINE_PENALTIES = (0.1, 1.0, 10.0)
# Rows in different folds train each other's probes, which can double the score's variance without
# showing in a bootstrap of their predictions. Intervals are widened by this factor.
FOLD_DEPENDENCE = 2**0.5
# A word, or any other character that is not a space.
_WORD = r"\w+|[^\w\s]"


class LayerResult(NamedTuple):
    train_scores: Array
    """The cross-validated score of each labeling."""
    test_scores: Array | None
    """The true probe's score against each labeling of the test experiment."""
    predicted: Array
    """The true probe's held-out prediction for each scored row."""
    figures: dict[str, float]
    probe: Linear
    """It is fitted to every training row."""
    converged: bool


class Baseline(NamedTuple):
    name: str
    score: float
    credits: Array


def evaluate(features: Array, design: Design, labelings: Array, method: str) -> LayerResult:
    """Fit one layer's `features` (row, unit) to every labeling, in every fold."""
    target, labels, is_train = design.target, design.labels, ~design.is_test
    if not np.ptp(features, axis=0).any():
        features = np.zeros_like(features)  # Rounding must not break their ties.
    size = max(BATCH_VALUES // (max(len(target.classes), 1) * max(features.shape)), 1)
    batches = [slice(start, start + size) for start in range(1, len(labelings), size)]
    predicted, margins, converged = np.empty_like(labelings), np.empty(len(labels)), True
    for fold in design.fold_numbers:
        train, held_out = design.training(fold), design.folds == fold
        fitter = FITTERS[method](features[train].astype(np.float64), design.folds[train])
        tested = features[held_out].astype(np.float64)
        # The true labels come last, so that the loops end on their fit to every training row.
        for batch in [slice(1)] if fold == HELD_ASIDE else [*batches, slice(1)]:
            probe = fitter.fit(target.outputs(labelings[batch][:, train]))
            scores = probe.scores(tested)
            predicted[batch, held_out] = target.predictions(scores)
            converged &= probe.converged
        if target.task == "binary":
            margins[held_out] = (scores[0, 1] - scores[0, 0]).round(ROUNDING_DIGITS)
        del fitter  # Otherwise two would be in memory at once.

    pairs = zip(predicted[:, is_train], labelings[:, is_train], strict=True)
    train_scores = np.array([target.score(*pair) for pair in pairs])
    scored, test_scores = design.scored, None
    said, truth, margins = predicted[0, scored], labels[scored], margins[scored]
    if design.is_test.any():
        test_scores = np.array([target.score(said, each) for each in labelings[:, scored]])
    bounds, score = target.interval(said, truth, design.groups[scored]), target.score(said, truth)
    if (design.folds[scored] != HELD_ASIDE).any():
        bounds = score + FOLD_DEPENDENCE * (bounds - score)
    low, high = bounds.clip(0 if target.classes else None, 1)
    figures = {"low": low, "high": high, "accuracy": np.nan, "auroc": np.nan}
    if target.classes:
        figures["accuracy"] = np.mean(said == truth)
    if target.task == "binary":
        figures["auroc"] = auroc(margins[truth == 1], margins[truth == 0])
    return LayerResult(train_scores, test_scores, said, figures, probe, converged)


def best_baseline(design: Design) -> Baseline:
    """Return the best of the predictors that need no model, on the probe's own folds."""
    target, truth = design.target, design.labels[design.scored]
    constant = np.bincount(truth).argmax() if target.classes else truth.mean()
    rivals = [("majority" if target.classes else "mean", np.full(len(truth), constant))]
    for name, features in _plain_features(design.rows):
        for penalty in (1.0,) if target.classes else BASELINE_PENALTIES:
            rivals.append((name, _cross_validated(features, design, penalty)[design.scored]))
    name, predicted = max(rivals, key=lambda rival: target.score(rival[1], truth))
    return Baseline(name, target.score(predicted, truth), target.credits(predicted, truth))


def summarise(results: Sequence[LayerResult], baseline: Baseline, design: Design) -> pd.DataFrame:
    """Return a row for each layer, with p-values that are corrected across them."""
    target, truth = design.target, design.labels[design.scored]
    scores = train_scores = np.array([result.train_scores for result in results])
    n_kinds = len(design.permutation_kinds)
    p = corrected_p(train_scores, n_kinds)
    if design.is_test.any():
        # Even a probe of random labels can happen to lie along what the test's labels follow.
        scores = np.array([result.test_scores for result in results])
        p = np.maximum(p, corrected_p(scores, n_kinds))
    leads = [target.credits(result.predicted, truth) - baseline.credits for result in results]
    groups = pd.factorize(design.groups[design.scored])[0]
    # The test takes each group's mean, but the score weighs a group by its size.
    p_baseline = sign_flip_p((np.array(leads) * np.bincount(groups)[groups]).T, groups)
    return pd.DataFrame([result.figures for result in results]).assign(
        score=scores[:, 0],
        train_score=train_scores[:, 0] if design.is_test.any() else np.nan,
        chance=target.chance(truth),
        baseline=baseline.score,
        p=p,
        p_baseline=p_baseline,
        converged=[result.converged for result in results],
    )


def _plain_features(rows: pd.DataFrame) -> Iterator[tuple[str, csr_array]]:
    yield "token", csr_array(OneHotEncoder().fit_transform(rows[["token"]].to_numpy()))
    if rows["words"].str.strip().any():
        yield "words", word_counts(rows["words"], by_position=False)
        if rows["words"].str.len().sum() <= MAX_CHARACTERS_BY_POSITION:
            yield "words_by_position", word_counts(rows["words"], by_position=True)


def _cross_validated(features: csr_array, design: Design, penalty: float) -> Array:
    predicted = np.zeros_like(design.labels)
    for fold in np.unique(design.folds):
        train, held_out = design.training(fold), design.folds == fold
        labels = design.labels[train]
        if np.ptp(labels) == 0:
            predicted[held_out] = labels[0]
            continue
        model = Ridge(penalty)
        if design.target.classes:
            model = LogisticRegression(solver="newton-cg", class_weight="balanced")
        predicted[held_out] = model.fit(features[train], labels).predict(features[held_out])
    return predicted


def word_counts(texts: Iterable[str], by_position: bool) -> csr_array:
    """Return (text, word) counts. `by_position` adds each word's distance from both ends."""

    def features(text: str) -> list[str]:
        words = re.findall(_WORD, text.lower())
        places = enumerate(words if by_position else ())
        return words + [f"{word} {n}" for i, word in places for n in (i, i - len(words))]

    # A word that the training rows lack gets no weight, so one vocabulary leaks nothing.
    return csr_array(CountVectorizer(analyzer=features).fit_transform(texts), dtype=np.float64)
