import numpy as np
import pandas as pd
import pytest
from probe_nulls import CASES, figures, simulate
from scipy.special import logit
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import balanced_accuracy_score, r2_score
from sklearn.model_selection import GridSearchCV, PredefinedSplit
from sklearn.neighbors import NearestCentroid
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from fcdb.analysis.probes import estimators, evaluation
from fcdb.analysis.probes.baselines import all_baselines, best_baseline
from fcdb.analysis.probes.design import Design
from fcdb.analysis.probes.targets import Target, infer_task
from fcdb.errors import NotApplicableError


def arranged(case, effect=0.0):
    rows, states = simulate(case, 0, effect)
    task = "regression" if case.endswith("quantity") else "classification"
    return Design.of(rows, None, task, of_tokens="tokens" in case, seed=0), states[1]


def plain_logistic(x, y, tested):
    model = make_pipeline(StandardScaler(), LogisticRegression(solver="newton-cholesky", tol=1e-8))
    scores = [
        model.fit(x, y == c).decision_function(tested) - logit(np.mean(y == c))
        for c in np.unique(y)
    ]
    return np.argmax(scores, axis=0)


def plain_centroids(x, y, tested):
    return NearestCentroid().fit(x, y).predict(tested)


@pytest.mark.parametrize("case", ["plain", "imbalance", "three classes"])
@pytest.mark.parametrize(
    ("method", "plain"), [("logistic", plain_logistic), ("mass_mean", plain_centroids)]
)
def test_classifiers_match_scikit_learn_for_true_and_permuted_labels(
    case, method, plain, monkeypatch
):
    monkeypatch.setattr(evaluation, "BATCH_VALUES", 600)  # Permutations in uneven batches
    design, x = arranged(case, effect=1.5)
    x = x * np.arange(1, 13) + 100
    labelings = design.labelings(5, 0)
    result = evaluation.evaluate(x, design, labelings, method)
    for number in (0, 5):
        y, said = labelings[number], np.empty(len(x), int)
        for held_out in design.folds == np.arange(5)[:, None]:
            said[held_out] = plain(x[~held_out], y[~held_out], x[held_out])
        assert result.train_scores[number] == pytest.approx(balanced_accuracy_score(y, said))


@pytest.mark.parametrize("n_units", [12, 100])
@pytest.mark.parametrize("n_classes", [0, 3])
def test_ridge_matches_a_grid_search_inside_the_training_rows(n_units, n_classes):
    rng = np.random.default_rng(0)
    x, folds = rng.normal(5, 3, size=(80, n_units)), np.arange(80) % 4
    y = x[:, :3].argmax(axis=1) if n_classes else x[:, 0] + rng.normal(size=80)
    outputs = Target(tuple("abc"[:n_classes])).outputs(np.array([y, rng.permutation(y)]))
    got = estimators.TunedRidge(x, folds).fit(outputs).scores(x + 1)
    for scores, wanted in zip(got, outputs.astype(float), strict=True):
        search = GridSearchCV(
            make_pipeline(StandardScaler(), Ridge()),
            {"ridge__alpha": estimators.PENALTIES},
            scoring="neg_mean_squared_error",
            cv=PredefinedSplit(folds),
        )
        expected = search.fit(x, wanted.T).predict(x + 1).reshape(80, -1)
        expected = expected / wanted.mean(axis=1) - 1 if n_classes else expected
        np.testing.assert_allclose(scores.T, expected, atol=1e-6)


def test_r2_and_its_interval_follow_a_plain_bootstrap_of_groups():
    rng = np.random.default_rng(0)
    groups = np.arange(400) // 4
    y = rng.normal(size=100)[groups] + 50
    said = y + 0.5 * rng.normal(size=100)[groups]
    drawn = (np.repeat(4 * rng.integers(100, size=100), 4) for _ in range(400))
    expected = np.quantile([r2_score(y[i], said[i]) for i in drawn], [0.025, 0.975])
    assert Target().score(said, y) == pytest.approx(r2_score(y, said))
    bounds = np.quantile(Target().resampled(said, y, groups), [0.025, 0.975])
    np.testing.assert_allclose(bounds, expected, atol=0.025)


@pytest.mark.parametrize(("case", "method"), CASES)
def test_a_planted_effect_is_found_at_its_layer(case, method):
    rows = figures(case, 0, method, effect=8, permutations=39)
    assert (rows.p <= 0.05).tolist() == [False, True, False]
    assert rows.chance[1] < rows.low[1] <= rows.score[1] <= rows.high[1]


@pytest.mark.slow
@pytest.mark.parametrize("case", ["duplicates", "groups", "spans of tokens"])
def test_random_labels_sit_at_chance(case, monkeypatch):
    monkeypatch.setattr(Target, "resampled", lambda *_: np.zeros(2))  # It is the slowest part.
    runs = [figures(case, seed, "mass_mean", permutations=19) for seed in range(50)]
    assert sum(run.p.min() <= 0.05 for run in runs) <= 6
    assert pd.concat(runs).score.mean() == pytest.approx(0.5, abs=0.04)


@pytest.mark.parametrize(
    ("case", "unit"),
    [("duplicates", "whole"), ("groups", "link_author"), ("tokens of texts", "query_id")],
)
def test_a_unit_stays_in_one_fold_and_keeps_one_label_when_they_are_permuted(case, unit):
    design, _ = arranged(case)
    labelings = design.labelings(20, 0)
    by_unit = pd.DataFrame([design.folds, *labelings]).T.groupby(design.rows[unit])
    assert (by_unit.nunique() == 1).all(axis=None)
    assert by_unit.first().iloc[:, 1:].sum().nunique() == 1
    assert len(np.unique(labelings, axis=0)) == 21


def test_labels_along_a_run_keep_their_counts_or_their_boundaries():
    design, _ = arranged("spans of tokens")
    true, *permuted = design.labelings(10, 0)
    is_mixed = design.rows.groupby("query_id").label.transform("nunique").to_numpy() > 1
    is_inside_span = (np.diff(true) == 0) & (np.diff(design.rows.query_id) == 0)
    assert len(permuted) == 20 and all((labels != true)[is_mixed].any() for labels in permuted)
    assert {labels[is_mixed].sum() for labels in permuted[:10]} == {true[is_mixed].sum()}
    assert not np.diff(permuted[10:])[:, is_inside_span].any()


def summary(rows, states, test=None):
    design = Design.of(rows, test, "classification", of_tokens=False, seed=0)
    result = evaluation.evaluate(states, design, design.labelings(99, 0), "logistic")
    baseline = best_baseline(all_baselines(design))
    return evaluation.summarise([result], baseline, design).iloc[0]


def test_groups_that_are_not_declared_do_pass_for_an_effect():
    rows, states = simulate("groups", 0)
    rows = rows.assign(token=0, words="")
    undeclared = summary(rows.drop(columns="link_author"), states[0])
    assert undeclared.p == 0.01 and undeclared.p_baseline < 0.05
    assert summary(rows, states[0]).p > 0.05


def test_a_transfer_needs_an_effect_in_both_experiments():
    def p(train_effect, test_effect):
        (train, x), (test, y) = (
            simulate("plain", 0, train_effect),
            simulate("plain", 1, test_effect),
        )
        test = test.assign(whole=test.whole + 100, context=test.context + 1)
        train, test = (rows.assign(token=0, words="") for rows in (train, test))
        return summary(train, np.concatenate([x[1], y[1]]), test).p

    assert p(4, 4) == 0.01
    assert min(p(0, 40), p(0, -40), p(4, 0)) > 0.05


def test_a_class_that_a_fold_lacks_is_never_chosen():
    x = np.random.default_rng(0).normal(size=(30, 4))
    outputs = Target(("a", "b", "c")).outputs(np.arange(30)[None] % 2)
    for fitter in estimators.METHODS.values():
        scores = fitter(x, np.arange(30) % 3).fit(outputs).scores(10 * x)
        assert set(scores.argmax(axis=1).ravel()) == {0, 1}


@pytest.mark.parametrize("method", estimators.METHODS)
def test_constant_states_score_exactly_chance(method):
    design, x = arranged("three classes")
    result = evaluation.evaluate(0 * x + 0.1, design, design.labelings(9, 0), method)
    np.testing.assert_allclose(result.train_scores, 1 / 3)


def test_the_task_follows_the_values():
    classes = (["a", "b", "c"], [0.5, 1.5, 0.5], [1.0, 2.0, 3.0])
    assert {infer_task(pd.Series(values)) for values in classes} == {"classification"}
    assert {infer_task(pd.Series(v)) for v in ([0.5, 1, 2], range(11))} == {"regression"}


def test_too_many_classes_and_too_few_groups_are_refused():
    numbers = np.arange(505)
    rows = pd.DataFrame(dict(query_id=numbers, context=numbers, label=numbers % 101))
    with pytest.raises(NotApplicableError, match="101 classes"):
        Design.of(rows, None, "classification", of_tokens=False, seed=0)
    with pytest.raises(NotApplicableError, match="has 505 in 2"):
        Design.of(rows.assign(link_a=numbers % 2), None, "regression", of_tokens=False, seed=0)
