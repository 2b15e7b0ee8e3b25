"""Folds, probes, null bands and transfer, against plain scikit-learn and on known data."""

import numpy as np
import pytest
import xarray as xr
from hypothesis import assume, given
from hypothesis import strategies as st
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import PredefinedSplit, cross_val_predict, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from synthetic import balanced_words, make_states

from fcdb import analysis
from fcdb.analysis import statistics
from fcdb.analysis.probes import logistic as probes
from fcdb.errors import NotApplicableError, UsageError
from fcdb.studies.forced_completion.measures import transfer
from fcdb.studies.forced_completion.measures.probes import SCHEMES, swapped_labels


def logistic():
    return make_pipeline(StandardScaler(), LogisticRegression(tol=1e-10, max_iter=5000))


def flat(states, folds, layer):
    """Features, labels and fold numbers by row."""
    features = states.sel(layer=layer).values.reshape(-1, states.sizes["unit"])
    return features, np.tile([1, 0], states.sizes["query"]), folds.values.ravel()


@given(st.lists(st.tuples(*[st.integers(0, 40)] * 3), min_size=8, max_size=30))
def test_linked_queries_share_a_fold(rows):
    prompts, plus, minus = np.array(rows).T
    states = make_states(
        len(rows), n_neutral=2, prompt=prompts, correct_token_id=plus, incorrect_token_id=minus
    )
    links = {
        "by_query": [{("prompt", row[0])} for row in rows],
        "by_answer": [{("prompt", row[0]), *row[1:]} for row in rows],
    }
    for scheme, keys in links.items():
        try:
            folds = analysis.make_folds(states, scheme=scheme).values
        except NotApplicableError:
            assume(False)
        assert (folds[:, 0] == folds[:, 1]).all()
        assert (folds[:2] == -1).all() and (folds[2:] >= 0).all() and folds.max() > 0
        for i, j in zip(*np.triu_indices(len(rows)), strict=True):
            assert i < 2 or not keys[i] & keys[j] or folds[i, 0] == folds[j, 0]


def test_folds_are_even_and_stratified_folds_split_pairs():
    states = make_states(60, n_neutral=15)
    stratified = analysis.make_folds(states, scheme="stratified").values
    assert [np.bincount(run).tolist() for run in stratified.T] == [[12] * 5] * 2
    assert (stratified[:, 0] != stratified[:, 1]).any()
    folds = analysis.make_folds(states).sel(run="correct")[15:]
    for domain in "abc":
        assert np.bincount(folds[states.domain.values[15:] == domain]).tolist() == [3] * 5


@pytest.mark.parametrize(
    ("sizes", "scheme"),
    [
        ([4] * 5, "by_answer"),
        ([5] * 4, "by_query"),
        ([8, 3, 3, 3, 3], "by_answer"),
        ([9, 3, 3, 3, 2], "by_query"),
    ],
)
def test_the_headline_needs_five_groups_and_none_over_two_fifths(sizes, scheme):
    pair = np.repeat(np.arange(len(sizes)), sizes)
    states = make_states(20, correct_token_id=2 * pair, incorrect_token_id=2 * pair + 1)
    assert analysis.headline_scheme(states).scheme == scheme


@pytest.mark.parametrize("scheme", SCHEMES)
def test_probes_match_a_plain_pipeline(scheme):
    states = make_states(70, shift=0.4, n_neutral=10, **balanced_words(70, 7))
    states = states * np.geomspace(0.01, 100, 12) + 50
    folds = analysis.make_folds(states, scheme=scheme)
    result = analysis.probe(states.chunk(query=17, unit=5), folds=folds).sel(layer=1)
    features, labels, numbers = flat(states, folds, 1)
    used, split = numbers >= 0, PredefinedSplit(numbers[numbers >= 0])
    data = (logistic(), features[used], labels[used])
    for name, scoring in (("accuracy", "accuracy"), ("auroc", "roc_auc")):
        expected = cross_val_score(*data, cv=split, scoring=scoring)
        np.testing.assert_allclose(result[name].sel(fold=range(5)), expected, atol=0.003)
    scores = result.score.values.ravel()
    expected = cross_val_predict(*data, cv=split, method="decision_function")
    np.testing.assert_allclose(scores[used], expected, atol=0.01)

    whole, fitted = result.sel(fold=-1), logistic().fit(*data[1:])
    applied = features @ whole.weights.values + whole.intercept.values
    np.testing.assert_allclose(applied, fitted.decision_function(features), atol=0.01)
    train = used & (numbers != 2)
    difference = features[train & (labels == 1)].mean(0) - features[train & (labels == 0)].mean(0)
    np.testing.assert_allclose(result.mean_difference.sel(fold=2), difference)
    if scheme != "stratified":
        np.testing.assert_allclose(scores[~used], applied[~used])
        assert whole.neutral_accuracy == fitted.score(features[~used], labels[~used])


def test_a_planted_layer_is_found_and_noise_is_at_chance():
    states = make_states(200, layers=5, shift=[0, 0, 1.0, 0, 0], n_neutral=60)
    result = analysis.probe(states).mean("fold")
    assert result.accuracy[2] > 0.75
    np.testing.assert_allclose(result.accuracy.drop_sel(layer=2), 0.5, atol=0.08)
    np.testing.assert_allclose(result.neutral_accuracy, 0.5, atol=0.1)
    band = analysis.null_band(analysis.label_swap_accuracy(states))
    assert (band.p_fwer < 0.05).values.tolist() == [False, False, True, False, False]
    assert band.p_fwer[2] == 1 / 200


def test_only_by_answer_is_at_chance_on_states_that_hold_just_the_word():
    states = make_states(80, layers=1, units=40, **balanced_words(80, 20))
    embeddings = np.random.default_rng(1).normal(size=(40, 40))
    words = np.stack([states.correct_token_id, states.incorrect_token_id], axis=1)
    states = states.copy(data=embeddings[words][:, :, None])

    def accuracy(scheme):
        folds = analysis.make_folds(states, scheme=scheme)
        return analysis.probe(states, folds=folds).accuracy.mean()

    assert accuracy("by_answer") == 0.5
    assert accuracy("by_query") < 0.35


def test_identical_states_score_exactly_at_chance():
    result = analysis.probe(make_states(33) * 0 + np.pi).sel(fold=range(5))
    assert (result.accuracy == 0.5).all() and (result.auroc == 0.5).all()


def test_a_solver_that_stops_early_is_reported(monkeypatch):
    assert analysis.probe(make_states(shift=1)).converged.all()
    monkeypatch.setattr(probes, "MAX_ITERATIONS", 1)
    assert not analysis.probe(make_states(shift=1)).converged.any()


@pytest.mark.parametrize("units", [12, 150])
@pytest.mark.parametrize("scheme", ["stratified", "by_query"])
def test_label_swaps_match_refitted_logistic_probes(units, scheme):
    states = make_states(40, units=units, shift=0.5) + 3
    folds = analysis.make_folds(states, scheme=scheme)
    accuracy = analysis.label_swap_accuracy(states, folds=folds)
    assert accuracy.sizes["labeling"] == 200
    features, labels, numbers = flat(states, folds, 2)
    labelings = np.column_stack([labels, swapped_labels(states, folds) > 0])
    assert (labelings[::2] != labelings[1::2]).all() and 0.4 < labelings[::2, 1:].mean() < 0.6
    for labeling in (0, 1, 150):
        scores = cross_val_score(
            logistic(), features, labelings[:, labeling], cv=PredefinedSplit(numbers)
        )
        assert accuracy.sel(layer=2)[labeling] == pytest.approx(scores.mean())


def awkward_rows(kind, n, units):
    rng = np.random.default_rng(0)
    features, labels = rng.normal(size=(n, units)), np.arange(n) % 2 == 0
    if kind == "separable":
        labels = features[:, 0] > 0
    if kind == "repeated":
        features = features[np.arange(n) % 4]
    if kind == "one direction":
        features = 0.01 * features + rng.normal(size=(n, 1)) + 3 * labels[:, None]
    if kind == "rare label":
        labels = np.arange(n) < 2
    features[:, -1] = 0.1
    return features, labels


@pytest.mark.parametrize("shape", [(60, 200), (90, 70), (600, 12)])
@pytest.mark.parametrize("kind", ["noise", "separable", "repeated", "one direction", "rare label"])
def test_the_solver_reaches_the_optimum(kind, shape):
    features, labels = awkward_rows(kind, *shape)
    tested = features + 0.3 * np.roll(features, 1, axis=0) * (features.std(axis=0) > 1e-9)
    plain = logistic().set_params(logisticregression__solver="newton-cholesky")
    expected = plain.fit(features, labels).decision_function(tested)
    training_set = probes.Logistic(features)
    fit = training_set.fit(labels)
    np.testing.assert_allclose(fit.scores(tested), expected, atol=1e-3)
    said, converged = training_set.fit_predict(np.array([labels, ~labels]), tested)
    is_clear = abs(expected) > 0.1
    assert (said == [expected > 0, expected < 0])[:, is_clear].all()
    assert fit.converged and converged


def test_states_that_are_not_finite_are_refused():
    states = make_states()
    states[3, 0, 0, 0] = np.nan
    with pytest.raises(UsageError, match="NaN or infinity"):
        analysis.probe(states)


def test_the_null_band_stands_beside_the_probes_own_accuracy():
    states = make_states(40, layers=4, units=60, shift=0.5)
    band = analysis.null_band(analysis.label_swap_accuracy(states))
    np.testing.assert_allclose(band.accuracy, analysis.probe(states).accuracy.mean("fold"))


def test_a_probe_refuses_more_than_two_classes():
    states = make_states(80, label=np.arange(80) % 8).isel(run=[0]).assign_coords(run=["statement"])
    with pytest.raises(UsageError, match="two classes"):
        analysis.probe(states)


@pytest.mark.slow
def test_on_noise_the_peak_is_significant_no_more_often_than_chance():
    accuracy = analysis.label_swap_accuracy(make_states(30, layers=360, units=6))
    bands = [analysis.null_band(accuracy[start : start + 6]) for start in range(0, 360, 6)]
    assert sum(bool(band.p_fwer.min() <= 0.05) for band in bands) <= 7
    inside = [(b.null_low <= b.accuracy) & (b.accuracy <= b.null_high) for b in bands]
    assert 0.9 < np.mean(inside) < 1


@pytest.mark.slow
@pytest.mark.parametrize("link", ["prompt", "answers"])
def test_linked_queries_do_not_count_as_independent_evidence(link):
    group = np.arange(120) // 4
    answers = {"correct_token_id": 2 * group, "incorrect_token_id": 2 * group + 1}
    links = {"prompt": group} if link == "prompt" else answers
    states = make_states(120, layers=100, units=8, domain=np.array([*"abc"])[group % 3], **links)
    states = states.copy(data=states.values[4 * group] + 0.2 * states.values)
    assert (analysis.null_band(analysis.label_swap_accuracy(states)).p <= 0.05).mean() <= 0.1
    assert (analysis.transfer(states).p < 0.05).mean() <= 0.1


def test_transfer_runs_when_each_domain_has_its_own_pair_of_words():
    domain = np.arange(40) // 8
    words = {"correct_token_id": 2 * domain, "incorrect_token_id": 2 * domain + 1}
    states = make_states(40, domain=domain.astype(str), **words)
    assert analysis.headline_scheme(states).scheme == "by_answer"
    assert analysis.transfer(states).pooled_auroc.notnull().sum() == 3 * 5 * 5


def test_bag_of_words_matches_a_plain_pipeline_and_finds_a_telltale_word():
    states, rng = make_states(50), np.random.default_rng(0)
    texts = np.array([" ".join(rng.choice(list("abcdefghij"), 4)) for _ in range(100)], object)
    texts[:60:2] += " must"
    folds = analysis.make_folds(states)
    answers = folds.copy(data=texts.reshape(50, 2))
    result = analysis.bag_of_words(answers, folds=folds)
    plain = make_pipeline(CountVectorizer(analyzer=str.split), LogisticRegression(tol=1e-10))
    split = PredefinedSplit(folds.values.ravel())
    expected = cross_val_score(plain, texts, np.tile([1, 0], 50), cv=split, scoring="roc_auc")
    np.testing.assert_allclose(result.auroc, expected, atol=0.011)
    assert result.accuracy.mean() > 0.65


def test_transfer_matches_plain_fits_on_held_out_folds():
    states = make_states(99, shift=0.5, n_neutral=9)
    folds = analysis.make_folds(states)
    result = analysis.transfer(states.chunk(query=40)).sel(layer=0)
    features, labels, numbers = flat(states, folds, 0)
    domains, pooled = np.repeat(states.domain.values, 2), np.empty((3, 3))
    for i, j in np.ndindex(3, 3):
        scores = np.full(len(labels), np.nan)
        for fold in range(5):
            train = (domains == "abc"[i]) & (numbers != fold) & (numbers >= 0)
            test = (domains == "abc"[j]) & (numbers == fold)
            scores[test] = (
                logistic().fit(features[train], labels[train]).decision_function(features[test])
            )
            assert result.auroc[i, j, fold] == pytest.approx(
                roc_auc_score(labels[test], scores[test])
            )
        pooled[i, j] = roc_auc_score(labels[~np.isnan(scores)], scores[~np.isnan(scores)])
    np.testing.assert_allclose(result.pooled_auroc, pooled, atol=0.003)
    expected = [np.diag(pooled).mean(), pooled[~np.eye(3, dtype=bool)].mean()]
    np.testing.assert_allclose([result.within, result.across], expected, atol=0.002)


def test_large_domains_are_ranked_to_the_same_result(monkeypatch):
    states = make_states(90, layers=1, shift=0.5, prompt=np.arange(90) % 60)
    states = states.copy(data=states.values[np.arange(90) % 41])  # Many scores tie.
    by_pairs = analysis.transfer(states)
    monkeypatch.setattr(transfer, "MAX_PAIRS", 0)
    xr.testing.assert_allclose(analysis.transfer(states), by_pairs)
    assert by_pairs.p.notnull().all()


def test_a_weighted_auroc_is_the_auroc_of_the_resample():
    rng = np.random.default_rng(0)
    pairs, counts = rng.integers(5, size=(20, 2)), rng.multinomial(20, [0.05] * 20, size=3)
    expected = [roc_auc_score([1, 0] * 20, np.repeat(pairs, c, axis=0).ravel()) for c in counts]
    np.testing.assert_allclose(
        statistics.auroc(pairs.ravel(), np.tile([True, False], 20), counts.repeat(2, axis=1)),
        expected,
    )


def test_a_direction_for_each_domain_does_not_transfer_and_a_shared_one_does():
    shared = make_states(150, layers=1, shift=1.2)
    separate = xr.concat(
        [shared[shared.domain == name].roll(unit=n) for n, name in enumerate("abc")], "query"
    )
    apart, together = (analysis.transfer(states).isel(layer=0) for states in (separate, shared))
    assert apart.within > 0.85 and abs(apart.across - 0.5) < 0.1 and apart.p < 1e-6
    assert together.across > 0.85 and together.low < 0 < together.high


@pytest.mark.slow
def test_the_transfer_gap_holds_its_false_positive_rate():
    result = analysis.transfer(make_states(120, layers=200, units=32, seed=1))
    assert (result.p < 0.05).mean() < 0.085
    # The test is not merely timid: the gap's spread is what its interval says.
    assert 0.8 < (result.gap / (result.high - result.gap) * 1.96).std() < 1.2


def test_transfer_refuses_folds_that_leak_and_skips_small_domains():
    states = make_states(33, domain=["a", "b"] * 15 + ["c"] * 3)
    assert analysis.transfer(states).train_domain.values.tolist() == ["a", "b"]
    with pytest.raises(UsageError, match="keep pairs together"):
        analysis.transfer(states, folds=analysis.make_folds(states, scheme="stratified"))
    with pytest.raises(NotApplicableError, match="two domains"):
        analysis.transfer(states[states.domain != "a"])
