"""Scoring a probe of any column against its permutations and its baselines."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fcdb.analysis.probe_options import ATTENTION
from fcdb.analysis.probes.attention import AttentionEstimator, AttentionProbe
from fcdb.analysis.probes.baselines import Baseline
from fcdb.analysis.probes.calibration import Calibration
from fcdb.analysis.probes.cross_validation import NO_FOLD, cross_validate
from fcdb.analysis.probes.design import Design
from fcdb.analysis.probes.estimators import ColumnEstimator
from fcdb.analysis.probes.logistic import LinearProbe
from fcdb.analysis.probes.permutations import permutation_p, sign_flip_p
from fcdb.analysis.probes.scikit import ScikitEstimator, UserEstimator
from fcdb.analysis.probes.targets import ROUNDING_DIGITS
from fcdb.analysis.statistics import Array, auroc

# Permutations are fitted in batches of about this many values, so that memory is bounded.
BATCH_VALUES = 2**22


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
    probe: LinearProbe | AttentionProbe | None
    """The probe of the true labels on all training rows, or None if weights cannot express it."""
    converged: bool


def evaluate(
    features: Any, design: Design, labelings: Array, method: str | UserEstimator
) -> LayerResult:
    """Cross-validate a probe of one layer's `features` (row, unit) under each of `labelings`.

    `method` is the kind of probe, such as "logistic", or a user's estimator. For "attention",
    `features` are `RunTokens`.

    `labelings` (labeling, row) has the true labels first, and then their permutations.
    """
    target, split, is_train = design.target, design.split, ~design.is_test
    if method != ATTENTION and not np.ptp(features, axis=0).any():
        features = np.zeros_like(features)  # Otherwise rounding would break the rows' ties.
    values_per_labeling = max(len(target.classes), 1) * max(features.shape)
    estimator: Any = partial(AttentionEstimator, target)
    if isinstance(method, UserEstimator):
        estimator = partial(ScikitEstimator, method, target)
    elif method != ATTENTION:
        estimator = partial(ColumnEstimator, method, target)
    result = cross_validate(
        estimator,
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
    probe: LinearProbe | AttentionProbe | None,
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
    resampled = target.resampled(predicted, truth, design.groups[scored])
    bounds = design.interval(target.score(predicted, truth), resampled)
    low, high = bounds.clip(0 if target.classes else None, 1)
    metrics = {"low": low, "high": high, "accuracy": np.nan, "auroc": np.nan}
    if target.classes:
        metrics["accuracy"] = np.mean(predicted == truth)
    if target.task == "binary":
        metrics["auroc"] = auroc((scores[1] - scores[0]).round(ROUNDING_DIGITS), truth == 1)
    return metrics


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
    credits = target.credits(baseline.predicted, truth)
    leads = [target.credits(result.predicted, truth) - credits for result in results]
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
