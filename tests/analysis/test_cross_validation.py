"""The parts that all probes share, against scikit-learn and plain NumPy."""

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from fcdb.analysis.probes.cross_validation import NO_FOLD, Split, cross_validate
from fcdb.analysis.probes.logistic import Logistic
from fcdb.analysis.statistics import auroc, max_statistic_p


@pytest.mark.parametrize("batch_size", [None, 2])
def test_each_row_is_scored_by_a_probe_of_the_other_folds_training_rows(batch_size):
    rng = np.random.default_rng(0)
    features, labelings = rng.normal(size=(80, 5)), rng.random((6, 80)) < 0.5
    folds = np.where(np.arange(80) < 8, NO_FOLD, np.arange(80) % 3)
    may_train = (folds != NO_FOLD) & (np.arange(80) < 65)
    given = (Logistic, features, labelings[0], Split(folds, may_train))
    result = cross_validate(
        *given, folds=[0, 1, 2, NO_FOLD], null_labels=labelings[1:], batch_size=batch_size
    )
    plain = make_pipeline(StandardScaler(), LogisticRegression(tol=1e-10))
    expected = np.empty(labelings.shape)
    for scores, labels in zip(expected, labelings, strict=True):
        for fold in np.unique(folds):
            train = may_train & (folds != fold)
            plain.fit(features[train], labels[train])
            scores[folds == fold] = plain.decision_function(features[folds == fold])
    np.testing.assert_allclose(result.scores, expected[0], atol=1e-3)
    is_clear = (abs(expected[1:]) > 0.05) & (folds != NO_FOLD)
    assert (result.null_predictions == (expected[1:] > 0))[is_clear].all()
    assert (np.isnan(cross_validate(*given).scores) == (folds == NO_FOLD)).all()


def test_the_auroc_counts_ties_as_half_and_needs_both_classes():
    rng = np.random.default_rng(0)
    scores, truth = rng.integers(4, size=50), rng.random(50) < 0.3
    assert auroc(scores, truth) == pytest.approx(roc_auc_score(truth, scores))
    expected = [roc_auc_score(truth, row) for row in (scores, -scores)]
    np.testing.assert_allclose(auroc(np.array([scores, -scores]), truth), expected)
    assert np.isnan(auroc(scores, np.full(50, True)))


def test_each_statistic_is_compared_with_every_permutations_largest():
    rng = np.random.default_rng(0)
    observed, null = rng.integers(12, size=(2, 4)), rng.integers(10, size=(2, 4, 19))
    expected = [
        [(1 + sum(max(draw) >= value for draw in draws.T)) / 20 for value in values]
        for values, draws in zip(observed, null, strict=True)
    ]
    np.testing.assert_allclose(max_statistic_p(observed, null), expected)
