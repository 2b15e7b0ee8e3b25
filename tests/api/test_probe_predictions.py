"""A probe's held-out predictions and its calibration."""

import numpy as np
import pandas as pd
import pytest
from planted import QUICK, held_out, imported, logistic, predictions
from scipy.special import expit, logit, softmax
from sklearn.calibration import _sigmoid_calibration
from sklearn.metrics import balanced_accuracy_score, r2_score, roc_auc_score

import fcdb


@pytest.fixture
def data(tmp_path):
    rng = np.random.default_rng(0)
    x, topic = (
        rng.normal(size=(300, 2, 6)).astype(np.float32),
        rng.choice(3, 300, p=(0.5, 0.3, 0.2)),
    )
    x[:, 1, :3] += 1.5 * np.eye(3)[topic]
    columns = {"topic": np.array([*"abc"])[topic], "rare": topic == 2, "size": x[:, 1, 4] + topic}
    return imported(fcdb.open(tmp_path), x, **columns), x[:, 1].astype(float), columns


def test_two_classes_have_scikit_learns_held_out_scores_and_platt_scaling(data):
    exp, x, columns = data
    result, y = exp.probe("rare", **QUICK).sel(layer=1), columns["rare"]
    rows = predictions(exp, layer=1)

    def scores(x, y, tested):
        return logistic().fit(x, y).decision_function(tested) - logit(y.mean())

    np.testing.assert_allclose(rows.score, held_out(scores, x, y, rows.fold), atol=1e-3)
    assert (rows.label == y).all() and (rows.label_class == np.where(y, "true", "false")).all()
    assert result.auroc == pytest.approx(roc_auc_score(rows.label, rows.score))
    assert result.score == pytest.approx(balanced_accuracy_score(rows.label, rows.predicted))

    scale, offset = -np.array(_sigmoid_calibration(rows.score.to_numpy(), y))
    stored = "SELECT calibration_scale, calibration_offset FROM directions WHERE layer = 1"
    expected = [[scale, -offset], [scale, offset]]
    np.testing.assert_allclose(exp.sql(f"{stored} ORDER BY class").fetchall(), expected, atol=1e-3)
    np.testing.assert_allclose(rows.probability, expit(scale * rows.score + offset), atol=1e-3)
    # Layer 0 is noise.
    np.testing.assert_allclose(predictions(exp, layer=0).probability, y.mean(), atol=0.1)


@pytest.mark.parametrize("method", ["logistic", "ridge", "mass_mean"])
def test_three_classes_get_probabilities_close_to_the_true_ones(data, method):
    exp, x, columns = data
    result = exp.probe("topic", method=method, layers=1, **QUICK)
    rows, classes = predictions(exp), exp.sql("FROM directions ORDER BY class").df()
    assert (rows.label_class == columns["topic"]).all()
    assert result.score == pytest.approx(
        balanced_accuracy_score(rows.label_class, rows.predicted_class)
    )
    scores = x @ np.stack(classes.weights).T + classes.intercept.values
    got = softmax(scores * classes.calibration_scale.values + classes.calibration_offset.values, 1)
    true = softmax(1.5 * x[:, :3] + np.log([0.5, 0.3, 0.2]), axis=1)
    assert abs(got - true).mean() < 0.06
    assert rows.probability.mean() == pytest.approx((rows.label == rows.predicted).mean(), abs=0.04)


def test_a_quantity_has_estimates_and_no_calibration(data):
    exp, _, columns = data
    result, rows = exp.probe("size", layers=1, **QUICK), predictions(exp)
    assert result.score == pytest.approx(r2_score(columns["size"], rows.score))
    np.testing.assert_allclose(rows.label, columns["size"])
    assert rows.probability.isna().all() and rows.label_class.isna().all()
    assert exp.sql("SELECT calibration_scale FROM directions").fetchall() == [(None,)]


def test_the_table_does_not_take_over_the_names_of_a_users_columns(data):
    exp, _, columns = data
    ids = exp.sql("SELECT query_id FROM queries ORDER BY ordinal").df().query_id
    exp.save("mine", pd.DataFrame({"query_id": ids, "label": columns["rare"], "score": ids.index}))
    for name in ("first", "second"):
        assert exp.probe("label", where="score < 200", name=name, layers=1, **QUICK).n == 200
    assert set(exp.info()["results"].values()) == {"current"}
    with pytest.raises(fcdb.errors.NotFoundError, match="no column 'fold'"):
        exp.probe("fold")
    mistakes = "query_id IN (SELECT query_id FROM probe_predictions WHERE label <> predicted)"
    wrong = predictions(exp, probe="first").query("label != predicted")
    assert list(exp.states(where=mistakes)["query"].values) == list(wrong.query_id)
