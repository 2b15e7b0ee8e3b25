"""Scoring a probe of any column against its permutations and its baselines."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.sparse import csr_array
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.preprocessing import OneHotEncoder

from fcdb.analysis.probes.calibration import Calibration
from fcdb.analysis.probes.cross_validation import NO_FOLD, cross_validate
from fcdb.analysis.probes.design import Design
from fcdb.analysis.probes.estimators import BaselineEstimator, ColumnEstimator, word_counts
from fcdb.analysis.probes.logistic import LinearProbe
from fcdb.analysis.probes.permutations import permutation_p, sign_flip_p
from fcdb.analysis.probes.scikit import ScikitEstimator, UserEstimator
from fcdb.analysis.probes.targets import ROUNDING_DIGITS
from fcdb.analysis.statistics import Array, auroc
from fcdb.store.layout import UNKNOWN_TOKEN

# Permutations are fitted in batches of about this many values, so that memory is bounded.
BATCH_VALUES = 2**22
# The baseline of words by position has a feature for nearly every word, so long texts skip it.
MAX_CHARACTERS_BY_POSITION = 10**6
BASELINE_PENALTIES = (0.1, 1.0, 10.0)
# Rows in different folds train each other's probes, which can double the score's variance without
# showing in a bootstrap of their predictions. Intervals are widened by this factor.
FOLD_DEPENDENCE = 2**0.5


class LayerResult(NamedTuple):
    """A probe's cross-validated scores, predictions and fitted weights at one layer."""

    train_scores: Array
    """The cross-validated score of each labeling."""
    test_scores: Array | None
    """The true probe's score against each labeling of the test experiment."""
    predicted: Array
    """The true probe's held-out prediction for each scored row."""
    scores: Array
    """The scores (output, scored row) from which those predictions were made."""
    calibration: Calibration | None
    """It is fitted to the training rows' held-out scores. A quantity has none."""
    metrics: dict[str, float]
    probe: LinearProbe | None
    """The probe of the true labels on all training rows, or None if weights cannot express it."""
    converged: bool


class Baseline(NamedTuple):
    """A baseline's name and score, with the per-row terms (`credits`) whose mean is the score.

    A baseline predicts the labels without using activations.
    """

    name: str
    score: float
    credits: Array


def evaluate(
    features: Array, design: Design, labelings: Array, method: str | UserEstimator
) -> LayerResult:
    """Cross-validate a probe of one layer's `features` (row, unit) under each of `labelings`.

    `method` is the kind of probe, such as "logistic", or a user's estimator.

    `labelings` (labeling, row) has the true labels first, and then their permutations.
    """
    target, split, is_train = design.target, design.split, ~design.is_test
    if not np.ptp(features, axis=0).any():
        features = np.zeros_like(features)  # Otherwise rounding would break the rows' ties.
    values_per_labeling = max(len(target.classes), 1) * max(features.shape)
    estimator: Any = ColumnEstimator if isinstance(method, str) else ScikitEstimator
    result = cross_validate(
        partial(estimator, method, target),
        features,
        labelings[0],
        split,
        folds=[*split.fold_numbers, NO_FOLD],
        null_labels=labelings[1:],
        batch_size=max(BATCH_VALUES // values_per_labeling, 1),
    )
    predicted, probe = target.predictions(result.scores), result.probes[NO_FOLD]
    if isinstance(method, UserEstimator):
        predicted, probe = predicted.copy(), probe.as_linear(features[is_train])
        for fold, fitted in result.probes.items():
            held_out = split.folds == fold
            predicted[held_out] = fitted.predict(features[held_out].astype(np.float64))
    null_scores = [
        target.score(predictions[is_train], labels[is_train])
        for predictions, labels in zip(result.null_predictions, labelings[1:], strict=True)
    ]
    converged = all(result.converged.values())
    return layer_result(design, labelings, result.scores, predicted, null_scores, probe, converged)


def layer_result(
    design: Design,
    labelings: Array,
    scores: Array,
    predicted: Array,
    null_scores: Iterable[float],
    probe: LinearProbe | None,
    converged: bool,
) -> LayerResult:
    """Score and calibrate a probe from every row's held-out `scores` (output, row) and prediction.

    `null_scores` has the cross-validated score of each permuted labeling.
    """
    target, is_train = design.target, ~design.is_test
    predicted = predicted.astype(labelings.dtype)
    train_scores = [target.score(predicted[is_train], labelings[0, is_train]), *null_scores]
    predicted, test_scores = predicted[design.scored], None
    if design.is_test.any():
        test_scores = np.array([target.score(predicted, y) for y in labelings[:, design.scored]])
    calibration = None
    if target.classes:
        calibration = Calibration.of(scores[:, is_train], labelings[0, is_train])
    scores = scores[:, design.scored]
    metrics = _metrics(design, predicted, scores)
    return LayerResult(
        np.array(train_scores),
        test_scores,
        predicted,
        scores,
        calibration,
        metrics,
        probe,
        converged,
    )


def _metrics(design: Design, predicted: Array, scores: Array) -> dict[str, float]:
    """Return the score's interval, the accuracy and the AUROC on the rows in `design.scored`.

    The keys are `low`, `high`, `accuracy` and `auroc`. The last two are NaN where they do not
    apply. `predicted` and `scores` (output, row) cover only those rows.
    """
    target, scored = design.target, design.scored
    truth = design.labels[scored]
    bounds = target.interval(predicted, truth, design.groups[scored])
    if (design.folds[scored] != NO_FOLD).any():
        score = target.score(predicted, truth)
        bounds = score + FOLD_DEPENDENCE * (bounds - score)
    low, high = bounds.clip(0 if target.classes else None, 1)
    metrics = {"low": low, "high": high, "accuracy": np.nan, "auroc": np.nan}
    if target.classes:
        metrics["accuracy"] = np.mean(predicted == truth)
    if target.task == "binary":
        metrics["auroc"] = auroc((scores[1] - scores[0]).round(ROUNDING_DIGITS), truth == 1)
    return metrics


def best_baseline(design: Design) -> Baseline:
    """Return the best-scoring baseline that uses no activations.

    The candidates are a constant, and linear models of the token's id or of the text's words, which
    are cross-validated on the probe's folds.
    """
    target, truth = design.target, design.labels[design.scored]
    constant = np.bincount(truth).argmax() if target.classes else truth.mean()
    candidates = [("majority" if target.classes else "mean", np.full(len(truth), constant))]
    for name, features in _baseline_features(design.rows):
        for penalty in (1.0,) if target.classes else BASELINE_PENALTIES:
            candidates.append(
                (name, _baseline_predictions(features, design, penalty)[design.scored])
            )
    name, predicted = max(candidates, key=lambda candidate: target.score(candidate[1], truth))
    return Baseline(name, target.score(predicted, truth), target.credits(predicted, truth))


def summarise(results: Sequence[LayerResult], baseline: Baseline, design: Design) -> pd.DataFrame:
    """Return a row of scores for each layer, with p-values that are corrected across layers.

    `results` has one entry for each layer. `p` compares the probe with permuted labels, and
    `p_baseline` compares it with `baseline`.
    """
    target, truth = design.target, design.labels[design.scored]
    scores = train_scores = np.array([result.train_scores for result in results])
    n_kinds = len(design.permutation_kinds)
    p = permutation_p(train_scores, n_kinds)
    if design.is_test.any():
        # A probe of random labels can align with the test's labels by chance, so both must pass.
        scores = np.array([result.test_scores for result in results])
        p = np.maximum(p, permutation_p(scores, n_kinds))
    leads = [target.credits(result.predicted, truth) - baseline.credits for result in results]
    groups = pd.factorize(design.groups[design.scored])[0]
    # The test takes each group's mean, but the score weighs a group by its size.
    p_baseline = sign_flip_p((np.array(leads) * np.bincount(groups)[groups]).T, groups)
    return pd.DataFrame([result.metrics for result in results]).assign(
        score=scores[:, 0],
        train_score=train_scores[:, 0] if design.is_test.any() else np.nan,
        chance=target.chance(truth),
        baseline=baseline.score,
        p=p,
        p_baseline=p_baseline,
        converged=[result.converged for result in results],
    )


def _baseline_features(rows: pd.DataFrame) -> Iterator[tuple[str, csr_array]]:
    """Yield the name and sparse features of each baseline: the token, and the text's words."""
    if (rows["token"] != UNKNOWN_TOKEN).any():
        yield "token", csr_array(OneHotEncoder().fit_transform(rows[["token"]].to_numpy()))
    if rows["words"].str.strip().any():
        yield "words", word_counts(rows["words"], by_position=False)
        if rows["words"].str.len().sum() <= MAX_CHARACTERS_BY_POSITION:
            yield "words_by_position", word_counts(rows["words"], by_position=True)


def _baseline_predictions(features: csr_array, design: Design, penalty: float) -> Array:
    """Return each row's held-out prediction from `features`. Only regression uses `penalty`."""
    model = Ridge(penalty)
    if design.target.classes:
        model = LogisticRegression(solver="newton-cg", class_weight="balanced")
    estimator = partial(BaselineEstimator, model, "predict")
    folds = np.unique(design.folds).tolist()
    result = cross_validate(estimator, features, design.labels, design.split, folds=folds)
    return result.scores.astype(design.labels.dtype)
