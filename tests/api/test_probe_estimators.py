"""Probes with a user's scikit-learn estimator."""

import json

import numpy as np
import pytest
from planted import QUICK, held_out, imported, logistic, predictions
from sklearn.base import clone
from sklearn.decomposition import PCA
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.linear_model import LogisticRegression, Ridge, RidgeClassifier
from sklearn.metrics import balanced_accuracy_score, r2_score, roc_auc_score
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.svm import SVC

import fcdb

NO_P = dict(permutations=0, layers=1, quiet=True)


@pytest.fixture
def data(tmp_path):
    x = np.random.default_rng(0).normal(size=(200, 2, 4)).astype(np.float32)
    own = x[:, 1].astype(float)
    columns = {
        "xor": (own[:, 0] * own[:, 1] > 0).astype(int),
        "side": (own[:, 0] + own[:, 2] > 1).astype(int),
        "top": own[:, :3].argmax(1),
        "size": own @ [1, 2, 0, 0] + x[:, 0, 0],
        "word": np.where(own[:, 3] > 0, "up", "down"),
    }
    return imported(fcdb.open(tmp_path), x, **columns), own, columns


def test_a_kernel_finds_what_a_linear_probe_cannot_on_the_same_folds(data):
    exp, x, columns = data
    linear, model = exp.probe("xor", name="linear", **QUICK), SVC()
    result, y = exp.probe("xor", method=model, **QUICK), columns["xor"]
    assert not hasattr(model, "support_") and model.random_state is None
    assert result.p.sel(layer=1) == 0.05 and result.p_baseline.sel(layer=1) < 0.05
    assert result.p.sel(layer=0) > 0.05 and (linear.p > 0.05).all()
    assert (result.baseline == linear.baseline).all()
    rows = predictions(exp, probe="xor", layer=1)
    assert (rows.fold == predictions(exp, probe="linear", layer=1).fold).all()
    expected = held_out(lambda x, y, new: SVC().fit(x, y).decision_function(new), x, y, rows.fold)
    np.testing.assert_allclose(rows.score, expected, atol=1e-9)
    assert result.auroc.sel(layer=1) == pytest.approx(roc_auc_score(y, expected))
    with pytest.raises(fcdb.FcdbError, match="its SVC is not linear"):
        exp.top("probe:xor", layer=1)


@pytest.mark.parametrize(
    ("column", "model"),
    [
        ("top", KNeighborsClassifier()),
        ("top", SVC(decision_function_shape="ovo")),
        ("side", FixedThresholdClassifier(LogisticRegression(), threshold=0.1)),
        ("side", make_pipeline(StandardScaler(copy=False), SVC())),
        ("size", Ridge(30)),
    ],
)
def test_predictions_are_the_estimators_own(data, column, model):
    exp, x, columns = data
    result, rows, y = exp.probe(column, method=model, **NO_P), predictions(exp), columns[column]
    expected = held_out(lambda x, y, new: clone(model).fit(x, y).predict(new), x, y, rows.fold)
    np.testing.assert_allclose(rows.predicted, expected)
    metric = r2_score if column == "size" else balanced_accuracy_score
    assert result.score == pytest.approx(metric(y, expected))
    has_weights = exp.sql("SELECT count(weights) FROM directions").fetchall()[0][0]
    assert has_weights == (column == "size")


@pytest.mark.parametrize("column", ["side", "top"])
def test_a_linear_pipeline_gives_a_direction_in_the_raw_states(data, column):
    exp, x, columns = data
    model = make_pipeline(StandardScaler(), PCA(3), RidgeClassifier())
    assert exp.probe(column, method=model, **NO_P).method == "StandardScaler+PCA+RidgeClassifier"
    expected = model.fit(x, columns[column]).decision_function(x).reshape(len(x), -1)[:, -1]
    row = exp.sql("FROM directions ORDER BY class DESC").df().iloc[0]
    np.testing.assert_allclose(x @ row.weights + row.intercept, expected, atol=1e-5)


def test_an_estimator_is_seeded_and_known_by_its_parameters_and_code(data):
    exp, _, _ = data

    def scores(model, **options):
        exp.probe("xor", method=model, **NO_P | options)
        return predictions(exp).score

    first = scores(ExtraTreesClassifier(3), seed=7)
    [(recorded,)] = exp.sql("SELECT estimator FROM column_probes").fetchall()
    [parameters] = json.loads(recorded).values()
    assert (parameters["n_estimators"], parameters["random_state"]) == (3, 7)
    assert first.equals(scores(ExtraTreesClassifier(3), seed=7))  # No warning: it is the same.
    with pytest.warns(UserWarning, match="different result"):
        assert not first.equals(scores(ExtraTreesClassifier(4), seed=7))
    assert first.equals(scores(ExtraTreesClassifier(3), seed=7, replace=True))

    by_unit = [
        exp.probe("side", method=make_pipeline(FunctionTransformer(pick), logistic()), **NO_P).auroc
        for pick in (lambda x: x[:, :1], lambda x: x[:, 1:2])
    ]
    assert by_unit[0] > 0.75 > by_unit[1]


@pytest.mark.parametrize(
    ("column", "method", "message"),
    [
        ("xor", SVC, r"instance, as in SVC\(\)"),
        ("xor", PCA(), "estimator that can predict"),
        ("xor", SVC(C=-1), "SVC failed: The 'C' parameter"),
        ("word", Ridge(), "Ridge is for regression"),
        ("size", SVC(), "task='regression'"),
    ],
)
def test_unusable_estimators_are_refused(data, column, method, message):
    with pytest.raises(fcdb.FcdbError, match=message):
        data[0].probe(column, method=method, **NO_P)
    assert not data[0].info()["results"]
