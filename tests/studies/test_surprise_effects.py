"""The surprise study's statistics, on simulated measures whose causes are known."""

from collections import Counter
from itertools import permutations

import numpy as np
import pandas as pd
import pytest

from fcdb.studies.surprise import effects
from fcdb.studies.surprise.findings import findings

N_FAMILIES, N_PROMPTS, N_WORDS = 5, 8, 14


def simulate(seed, knowledge=2.0):
    """Families of prompts and words, in which words differ in frequency and in how often true."""
    rng = np.random.default_rng(seed)
    family, prompt, word = np.indices((N_FAMILIES, N_PROMPTS, N_WORDS)).reshape(3, -1)
    prompt, word = prompt + N_PROMPTS * family, word + N_WORDS * family
    frequency, lean = rng.normal(size=(2, word.max() + 1))[:, word]
    is_true = lean + 0.5 * frequency + 1.5 * rng.normal(size=len(word)) > 0
    fit = knowledge * (0.5 + family / 4) * is_true + rng.normal(size=len(word))
    logprob = -9 + 1.5 * frequency + rng.normal(size=prompt.max() + 1)[prompt] + fit
    columns = dict(query_id=prompt, prompt_group=prompt, family=family, token_id=word)
    words = pd.DataFrame(dict(**columns, is_true=is_true, logprob=logprob))
    return words.assign(frequency=frequency, lean=lean, fit=fit), rng


def planted(words, rng):
    """Return measures by name, each with the verdict that it should get."""
    is_false, x = 1.0 * ~words.is_true, words.logprob
    causes = {
        "nothing": ("inconclusive", 0 * x),
        "frequency": ("inconclusive", 3 * words.frequency),
        "words that are often false": ("inconclusive", -3 * words.lean),
        "falsehood": ("falsehood", is_false),
        "uneven falsehood": ("falsehood", is_false * (1.5 - 0.3 * words.fit)),
        "linear surprise": ("surprise", -0.5 * x),
        "curved surprise": ("surprise", 0.1 * (x - x.max()) ** 2),
        "saturating surprise": ("surprise", -2 * np.tanh(x + 8)),
        "a threshold of surprise": ("surprise", 3.0 * (x < -8)),
        "surprise for the word": ("surprise", -2 * np.tanh(words.fit - 1)),
        "surprise by family": ("surprise", -0.3 * x * (1 + words.family)),
        "surprise by prompt": ("surprise", -x * rng.uniform(0, 1.5, 1000)[words.query_id]),
        "both": ("both", is_false - 0.5 * x),
    }
    per_prompt, per_word = rng.normal(size=(2, 1000))
    shared = per_prompt[words.query_id] + per_word[words.token_id]
    spread = rng.uniform(0.2, 0.7, 1000)[words.query_id]
    return {
        name: (verdict, cause + shared + spread * rng.normal(size=len(words)))
        for name, (verdict, cause) in causes.items()
    }


def verdicts(words, values, inflation=1.0):
    rows = effects.summary(effects.effects(words, np.column_stack(values)), inflation)
    return [effects.verdict(of_column) for _, of_column in rows.groupby("column")]


@pytest.mark.slow
def test_each_planted_cause_gets_its_own_verdict():
    n_right, n_runs = Counter(), 100
    for seed in range(n_runs):
        words, rng = simulate(seed)
        cases = planted(words, rng)
        found = verdicts(words, [values for _, values in cases.values()])
        for (name, (expected, _)), verdict in zip(cases.items(), found, strict=True):
            n_right[name] += verdict == expected
    assert {name: n for name, n in n_right.items() if n < 0.92 * n_runs} == {}


@pytest.mark.slow
def test_shuffled_labels_show_no_falsehood_and_no_knowledge():
    n_false = n_known = 0
    for seed in range(100):
        words, rng = simulate(seed)
        _, values = planted(words, rng)["both"]
        words["is_true"] = words.groupby("query_id").is_true.transform(rng.permutation)
        n_false += verdicts(words, [values])[0] in ("falsehood", "both")
        n_known += effects.summary(effects.logprob_effects(words))["high"][0] < 0
    assert max(n_false, n_known) <= 5


@pytest.mark.slow
def test_a_probe_of_truth_is_credited_only_with_what_the_states_hold():
    found = Counter()
    for seed in range(60):
        words, rng = simulate(seed)
        direction = np.eye(24)[0]
        signals = {
            "inconclusive": 0 * words.logprob,
            "surprise": words.logprob,
            "falsehood": 2.0 * words.is_true,
        }
        base = rng.normal(size=(len(words), 24)) + rng.normal(size=(1000, 24))[words.token_id]
        states = (base + np.outer(signal, direction) for signal in signals.values())
        scores = [effects.held_out_scores(words, each)[0] for each in states]
        found.update(zip(signals, verdicts(words, scores, inflation=2), strict=True))
    assert min(found[name, name] for name in signals) >= 56


def test_plain_matching_would_mistake_a_words_frequency_for_falsehood():
    words, _ = simulate(0)
    rows = effects.summary(effects.effects(words, words[["frequency"]].to_numpy()))
    rows = rows.set_index("contrast")
    assert rows.low["matched"] > 0.3
    np.testing.assert_allclose(rows["mean"][["matched_adjusted", "falsehood"]], 0, atol=1e-8)
    assert effects.verdict(rows.reset_index()) == "inconclusive"


def test_the_jackknife_equals_plain_fits_without_each_prompt():
    words, rng = simulate(1)
    _, values = planted(words, rng)["both"]
    dummies = [pd.get_dummies(words[name]) for name in ("query_id", "token_id")]
    plain = np.column_stack([~words.is_true, *dummies]).astype(float)
    joint = np.column_stack([plain, effects._surprise_terms(words)])
    true, false = effects.match(words)
    found = effects.effects(words, values.to_numpy()[:, None])
    for number in (None, 0, 17):
        kept = (words.query_id != number).to_numpy()
        fits = [np.linalg.lstsq(x[kept], values[kept], rcond=1e-9)[0] for x in (plain, joint)]
        adjusted = values.to_numpy() - joint[:, 1:] @ fits[1][1:]
        matched = (adjusted[false] - adjusted[true])[kept[true]].mean()
        place = np.searchsorted(np.unique(words.query_id[true]), number or 0)
        for name, expected, row in (
            ("total", fits[0][0], number),
            ("falsehood", fits[1][0], number),
            ("matched_adjusted", matched, place),
        ):
            estimate = found[name].mean if number is None else found[name].left_out[row]
            np.testing.assert_allclose(estimate, expected, atol=1e-6)


@pytest.mark.parametrize("group", ["query_id", "family"])
def test_the_slope_of_surprise_leaves_a_group_out_of_its_average_too(group):
    words, rng = simulate(1)
    words["prompt_group"] = words[group]
    values = planted(words, rng)["surprise by family"][1].to_numpy()
    found = effects.effects(words, values[:, None])["surprise"]
    kept = (words[group] != 3).to_numpy()
    levels = np.column_stack([pd.get_dummies(words[name]) for name in ("query_id", "token_id")])
    terms = effects._surprise_terms(words)
    joint = np.column_stack([terms, ~words.is_true, levels])[kept]
    curve = terms @ np.linalg.lstsq(joint, values[kept], rcond=1e-9)[0][: terms.shape[1]]
    line = np.column_stack([-words.logprob, levels])[kept]
    [expected, *_] = np.linalg.lstsq(line, curve[kept], rcond=1e-9)[0]
    assert found.left_out[3, 0] == pytest.approx(expected, abs=1e-6)


def test_matching_finds_the_most_pairs_and_then_the_closest():
    rng = np.random.default_rng(0)
    for logprob in rng.uniform(0, 3, (30, 8)):
        words = pd.DataFrame(dict(query_id="a", is_true=np.arange(8) < 4, logprob=logprob))
        ways = (abs(logprob[:4] - logprob[[*order]]) for order in permutations(range(4, 8)))
        best = min((-(gaps <= 0.5).sum(), gaps[gaps <= 0.5].sum()) for gaps in ways)
        true, false = effects.match(words)
        assert (-len(true), abs(logprob[true] - logprob[false]).sum()) == pytest.approx(best)


@pytest.mark.parametrize(("knowledge", "expected"), [(2, "falsehood"), (0, "not testable")])
def test_nothing_is_claimed_of_a_model_that_does_not_know_the_answers(knowledge, expected):
    words, rng = simulate(2, knowledge)
    _, values = planted(words, rng)["falsehood"]
    rows = effects.summary(effects.effects(words, values.to_numpy()[:, None]))
    parts = [rows.assign(measure=measure) for measure in ("control_cos", "probe_score")]
    parts.append(effects.summary(effects.logprob_effects(words)).assign(measure="logprob"))
    found = findings(pd.concat(parts).assign(layer=np.nan))
    assert found.verdict.tolist() == ["seen" if knowledge else "not seen", expected, expected]
    assert found.estimate[1] == pytest.approx(1, abs=0.25)


def test_words_that_are_always_true_or_always_false_determine_nothing():
    words, _ = simulate(3)
    words["is_true"] = words.token_id % 2 == 0
    rows = effects.summary(effects.effects(words, 1.0 * ~words[["is_true"]].to_numpy()))
    assert rows.set_index("contrast")["mean"][["falsehood", "matched_adjusted"]].isna().all()
    assert effects.verdict(rows) == "inconclusive"
