"""A probe of right against wrong answers must not learn how often each word is right."""

import re

import numpy as np
import pytest
from planted import held_out, logistic, predictions

LIGHT = dict(template="raw", attention="none", layers=0, quiet=True)
QUIET = dict(quiet=True, permutations=99)


@pytest.fixture(scope="module")
def words(llama):
    """Words of one token each."""
    return [text[1:] for text in sorted(llama[1].vocab) if re.fullmatch("▁[A-Za-z]{3,}", text)]


def pairs(words, *, n_groups=12, is_balanced=False, endings=("", "")):
    """Four queries for each pair of words. The first word is right in half of them, or in all."""
    rows = []
    for number in range(4 * n_groups):
        two = words[2 * (number // 4) :][:2]
        right, wrong = reversed(two) if is_balanced and number % 2 else two
        answers = dict(correct=right + endings[0], incorrect=wrong + endings[1])
        row = dict(id=f"q{number:03}", prompt=f"Case {number} is", pair=number // 4)
        rows.append(row | answers)
    return rows


def ingest(db, llama, rows, name="e"):
    return db.ingest(llama[0], rows, tokenizer=llama[1], name=name, **LIGHT)


@pytest.mark.parametrize("as_choices", [False, True])
def test_balanced_words_score_exactly_chance_before_the_first_block(db, llama, words, as_choices):
    rows = pairs(words, is_balanced=True)
    if as_choices:
        rows = [
            dict(question=row["prompt"], choices=[row["correct"], row["incorrect"]], answer=0)
            for row in rows
        ]
    result = ingest(db, llama, rows).probe("run", **QUIET)
    assert (result.score.item(), result.n_groups, result.notes) == (0.5, 12, [])


def test_words_that_are_always_right_are_held_out_together(db, llama, words):
    exp = ingest(db, llama, pairs(words))
    result = exp.probe("run", **QUIET)
    rows = predictions(exp).sort_values(["query_id", "run"])
    assert (rows.fold.to_numpy().reshape(12, 8).std(axis=1) == 0).all()
    x = exp.states().sel(run=["correct", "incorrect"], layer=0).values.reshape(96, -1)
    y = np.tile([1, 0], 48)
    guesses = held_out(lambda x, y, new: logistic().fit(x, y).predict(new), x, y, rows.fold)
    assert result.score.item() == pytest.approx(np.mean(guesses == y)) and result.score < 0.8


@pytest.mark.slow
def test_words_alone_are_seldom_significant(db, llama, words):
    rng, p_values = np.random.default_rng(0), []
    rows = [
        row | dict(id=f"{trial} {row['id']}", trial=trial)
        for trial in range(20)
        for row in pairs(rng.permutation(words).tolist(), n_groups=10)
    ]
    exp = ingest(db, llama, rows)
    for trial in range(20):
        options = dict(where=f"trial = {trial}", method="mass_mean", save=False)
        p_values.append(exp.probe("run", **options, **QUIET).p.item())
    assert np.count_nonzero(np.array(p_values) <= 0.05) <= 2


def test_a_signal_that_all_right_answers_share_is_found(db, llama, words):
    rows = pairs(words, endings=(f" {words[-1]}", f" {words[-2]}"))
    exp, other = ingest(db, llama, rows), ingest(db, llama, rows[8:], "other")
    for test in (None, other):
        result = exp.probe("run", readout="end", test=test, **QUIET)
        assert result.score == 1 and result.p <= 0.05


def test_two_answers_for_every_query_are_split_by_query_with_a_note(db, llama, words):
    exp = ingest(db, llama, pairs(words[:2] * 12, is_balanced=True))
    result = exp.probe("run", **QUIET)
    assert result.n_groups == 48 and "compare the score with the baseline" in result.notes[0]


def test_a_column_of_queries_is_not_grouped_by_their_answers(db, llama, words):
    exp = ingest(db, llama, pairs(words))
    assert exp.probe("pair", run=["correct", "incorrect"], **QUIET).n_groups == 48


def test_tokens_and_labels_with_a_tie_are_grouped_by_their_answers_too(db, llama, words):
    exp = ingest(db, llama, pairs(words))
    judged = """SELECT query_id, run, run = 'correct' OR query_id = 'q000' AS judge
                FROM runs WHERE run LIKE '%correct'"""
    exp.annotate(exp.sql(judged).df(), quiet=True)
    for column, where in (("judge", None), ("run", "segment = 'answer'")):
        result = exp.probe(column, where=where, **QUIET)
        assert result.n_groups == 12 and result.score < 0.8


def test_a_test_experiments_answers_are_held_out_unless_they_join_every_group(db, llama, words):
    exp = ingest(db, llama, rows := pairs(words))
    alone = exp.probe("run", **QUIET).score.item()
    reworded = ingest(db, llama, [row | dict(prompt=f"A {row['prompt']}") for row in rows], "same")
    result = exp.probe("run", test=reworded, **QUIET)
    assert result.score == result.train_score == alone < 0.8

    moved = [rows[4 * (n % 11)] | dict(id=r["id"], prompt=r["prompt"]) for n, r in enumerate(rows)]
    result = exp.probe("run", test=ingest(db, llama, moved, "crossed"), **QUIET)
    assert result.train_score == alone and "compare the score with the baseline" in result.notes[0]


def test_coarse_groups_keep_the_power_that_few_answers_lack(db, llama, words):
    rows = pairs(words, endings=(f" {words[-1]}", f" {words[-2]}"))
    exp = ingest(db, llama, [row | dict(third=row["pair"] % 3) for row in rows])
    result = exp.probe("run", readout="end", groups="third", **QUIET)
    assert result.p <= 0.05 and (result.n_groups, result.notes) == (3, [])
    result = exp.probe("run", readout="end", where="pair < 5", save=False, permutations=999)
    assert result.p.item() == pytest.approx(2 / 2**5, abs=0.02)
    assert "5 groups, so even a perfect probe" in result.notes[0]
