"""The early-warning analysis on simulated states, where the right verdicts are known."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from fcdb.analysis.probes.estimators import word_counts
from fcdb.studies.early_warning import tables
from fcdb.studies.early_warning.detectors import States
from fcdb.studies.early_warning.evaluation import Answers, ForcedAnswers, evaluate
from fcdb.studies.early_warning.tables import BEFORE, FIRST, MOMENTS, WHOLE

N_UNITS, LAYERS = 12, [2, 4]
CLAIMS = ["seen", "better", "worse"]


def simulate(seed, n=400, *, hidden=0.0, logprob=0.0, mirror=False, copies=1, name="own"):
    """Answers whose log-odds of being right depend on a hidden cause and on the log-probability.

    From the first token on, layer 4 holds the cause, or with `mirror` the log-probability.
    """
    rng = np.random.default_rng(seed)
    cause, doubt = rng.normal(size=n), rng.exponential(size=n)
    correct = rng.random(n) < expit(hidden * cause + logprob * (1 - doubt) - 0.3)
    values = rng.normal(size=(len(MOMENTS), max(LAYERS) + 1, n, N_UNITS))
    values[1:, 4, :, :4] *= 0.1
    values[1:, 4, :, :4] += (-doubt if mirror else cause)[:, None]
    groups = np.arange(n).repeat(copies)
    states = {
        m: States(LAYERS, v[:, groups].__getitem__) for m, v in zip(MOMENTS, values, strict=True)
    }
    signals = {"logprob": -doubt[groups], "entropy": (rng.normal(size=n) - doubt)[groups]}
    words = rng.choice([*"abcdef"], (n, 3))[groups]
    counts = {"question_words": word_counts(map(" ".join, words), False)}
    ids = np.arange(len(groups)).astype(str)
    return Answers(name, ids, correct[groups], groups, states, signals, counts)


def verdicts(*arguments):
    rows = evaluate(*arguments).rows[tables.FINDINGS].fillna({"moment": ""})
    return rows.set_index(["finding", "moment"])["verdict"].sort_index()


def forced_like(answers):
    return ForcedAnswers(answers.states[FIRST], answers.correct, answers.groups % 5)


@pytest.fixture
def fewer_resamples(monkeypatch):
    monkeypatch.setattr("fcdb.analysis.statistics.N_RESAMPLES", 200)


@pytest.mark.slow
def test_shuffled_grades_give_few_false_positives(fewer_resamples):
    """A run counts if any of its 17 verdicts, the transfers included, claims something."""

    def shuffled(seed):
        answers = simulate(seed, 120, hidden=2, logprob=1)
        return replace(answers, correct=np.random.default_rng(seed).permutation(answers.correct))

    forced = forced_like(simulate(999, 120, hidden=2))

    def has_a_finding(seed):
        found = verdicts(shuffled(seed), shuffled(1000 + seed), forced).drop("answers")
        assert len(found) == 17
        return found.isin(CLAIMS).any()

    assert np.mean([has_a_finding(seed) for seed in range(200)]) <= 0.08


@pytest.mark.slow
def test_states_that_only_mirror_the_log_probability_add_nothing(fewer_resamples):
    runs = [verdicts(simulate(seed, logprob=2, mirror=True)) for seed in range(40)]
    assert all(found["warning", WHOLE] == "seen" for found in runs)
    claims = ["adds_to_best", "adds_to_all"]
    assert sum((found[claims] == "seen").any() for found in runs) <= 2
    assert not any((found["against_best"] == "better").any() for found in runs)


def test_a_planted_signal_is_found_where_it_is():
    answers = simulate(0, hidden=2.5, logprob=0.5)
    other, forced = simulate(1, hidden=2.5, name="other"), forced_like(simulate(2, hidden=2.5))
    found = verdicts(answers, other, forced)
    for name in ("warning", "adds_to_best", "adds_to_all", "transfer_to_set"):
        assert found[name].to_dict() == {BEFORE: "not seen", FIRST: "seen", WHOLE: "seen"}
    assert found["against_best", WHOLE] == "better"
    assert found["transfer_from_forced"].to_dict() == {FIRST: "seen", WHOLE: "seen"}


def test_a_probe_can_lose_and_still_add():
    found = verdicts(simulate(0, 1000, hidden=0.8, logprob=2.5))
    assert (found["against_best", WHOLE], found["adds_to_best", WHOLE]) == ("worse", "seen")


def test_a_signal_that_is_reversed_elsewhere_does_not_transfer():
    opposite = simulate(1, hidden=-2.5, name="other")
    found = verdicts(simulate(0, hidden=2.5), opposite, forced_like(opposite))
    assert set(found[["transfer_to_set", "transfer_from_forced"]]) == {"not seen"}


def test_duplicate_questions_share_a_fold_and_count_once():
    once, often = (evaluate(simulate(0, 150, copies=copies)).rows for copies in (1, 6))
    scores = often[tables.SCORES]
    assert scores.groupby(scores["query_id"].astype(int) // 6)["fold"].nunique().max() == 1
    assert not often[tables.FINDINGS]["verdict"].isin(CLAIMS).any()
    narrow, wide = (r[tables.AUROCS].set_index("detector").loc["logprob"] for r in (once, often))
    assert (wide.low, wide.high) == pytest.approx((narrow.low, narrow.high))


def test_scores_layers_and_aurocs_equal_those_of_scikit_learn():
    answers = simulate(3, 200, hidden=0.3, logprob=1)
    labels, counts = answers.correct, answers.counts["question_words"]
    rows = evaluate(answers).rows
    stored = rows[tables.SCORES].fillna({"moment": ""}).groupby(["detector", "moment"])
    folds = stored.get_group(("logprob", ""))["fold"].to_numpy()
    probe = make_pipeline(StandardScaler(), LogisticRegression(C=2 / N_UNITS, tol=1e-9))

    def held_out(model, features, among):
        scores = np.full(len(labels), np.nan)
        for fold in np.unique(folds[among]):
            train, test = among & (folds != fold), folds == fold
            scores[test] = model.fit(features[train], labels[train]).decision_function(
                features[test]
            )
        return scores

    everyone, chosen = np.full(len(labels), True), set()
    for moment, states in answers.states.items():
        got = stored.get_group(("probe", moment))["score"].to_numpy()
        for fold in range(5):
            train = folds != fold
            inner = {n: held_out(probe, states.read(n), train)[train] for n in LAYERS}
            layer = max(LAYERS, key=lambda n: roc_auc_score(labels[train], inner[n]))
            chosen.add((moment, layer))
            expected = held_out(probe, states.read(layer), everyone)
            np.testing.assert_allclose(got[~train], expected[~train], atol=1e-3)
    assert len(chosen) > len(MOMENTS)  # Some folds disagree, so one choice for all would show.
    expected = held_out(LogisticRegression(tol=1e-9), counts, everyone)
    np.testing.assert_allclose(
        stored.get_group(("question_words", ""))["score"], expected, atol=0.01
    )

    expected = {key: roc_auc_score(labels, each["score"]) for key, each in stored}
    aurocs = rows[tables.AUROCS].fillna({"moment": ""}).set_index(["detector", "moment"])
    assert aurocs["auroc"].to_dict() == pytest.approx(expected)
    for row in rows[tables.DIFFERENCES].itertuples():
        gap = expected[row.detector, row.moment] - expected[row.baseline, ""]
        assert row.difference == pytest.approx(gap) and row.low < gap < row.high


def test_the_paired_interval_agrees_with_delongs():
    answers = simulate(0, logprob=2, mirror=True)
    rows, labels = evaluate(answers).rows, answers.correct
    probe = (
        rows[tables.SCORES].query("detector == 'probe' and moment == @WHOLE")["score"].to_numpy()
    )
    wins = [s[labels, None] > s[~labels] for s in (probe, answers.signals["logprob"])]
    gaps = wins[0].astype(float) - wins[1]
    error = np.sqrt(sum(gaps.mean(axis).var() / gaps.shape[1 - axis] for axis in (0, 1)))
    differences = rows[tables.DIFFERENCES].set_index(["detector", "moment", "baseline"])
    row = differences.loc["probe", WHOLE, "logprob"]
    assert row.high - row.low == pytest.approx(2 * 1.96 * error, rel=0.1)


def test_no_choice_or_combination_sees_the_fold_that_it_scores(monkeypatch):
    folds = np.arange(200) % 5
    monkeypatch.setattr("fcdb.studies.early_warning.evaluation.grouped_folds", lambda *_: folds)
    answers = simulate(0, 200, hidden=0.3, logprob=3)
    answers = replace(answers, signals={"logprob": answers.signals["logprob"]})
    flipped = replace(answers, correct=answers.correct ^ (folds == 0))
    before, after = (evaluate(a).rows[tables.SCORES] for a in (answers, flipped))
    is_same = (before["score"] == after["score"]).groupby(before["fold"]).all()
    assert is_same.tolist() == [True, False, False, False, False]


@pytest.mark.parametrize(
    ("n_right", "verdict"), [(29, "not measurable"), (30, "measurable"), (71, "not measurable")]
)
def test_thirty_right_and_thirty_wrong_answers_are_needed(n_right, verdict):
    found = verdicts(replace(simulate(0, 100), correct=np.arange(100) < n_right))
    assert found["answers", ""] == verdict
    assert (len(found) > 1) == (verdict == "measurable")
