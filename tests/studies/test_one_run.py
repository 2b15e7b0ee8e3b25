"""Labelled statements, the model's own responses, and probes across experiments."""

import numpy as np
import pytest
import tiny
import torch
from reference import plain_pass, read_runs, relative_error
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import PredefinedSplit, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from synthetic import make_states

import fcdb
from fcdb import analysis, errors
from fcdb.ingest import generating
from fcdb.queries import LabelledQuery, builtin_queries
from fcdb.queries.responses import asking_for_an_option, with_response
from fcdb.studies.forced_completion import free_generation


def statements(first, last):
    """The last word says the label, so that even a random model's states hold it."""
    return [
        {
            "statement": f"{q.prompt[:25]} {n} is {'not' if n % 3 else 'the'}",
            "label": n % 3 == 0,
            "domain": "ab"[n % 2],
            "topic": n // 4,
        }
        for n, q in list(enumerate(builtin_queries()))[first:last]
    ]


def logistic():
    return make_pipeline(StandardScaler(), LogisticRegression(tol=1e-10, max_iter=5000))


@pytest.fixture(scope="module")
def both(tmp_path_factory, llama_folder):
    db = fcdb.open(tmp_path_factory.mktemp("statements"))
    db.ingest(llama_folder, statements(0, 60), name="a", map={"group": "topic"}).analyze()
    db.ingest(llama_folder, statements(50, 100), name="b", template="{prompt} Is it so?")
    return db


def test_a_statement_is_one_run_read_at_its_last_token(both, llama):
    model, tokenizer = llama
    text = statements(50, 51)[0]["statement"]
    hidden, attention, _ = plain_pass(model, tokenizer(f"{text} Is it so?").input_ids)
    exp = both["b"]
    assert relative_error(exp.run("q001", "statement").attention, attention) < 1e-3
    for readout, position in (("answer", len(tokenizer(text).input_ids) - 1), ("end", -1)):
        stored = exp.states(readout).sel(query="q001", run="statement")
        assert relative_error(stored, hidden[:, position]) < 1e-3


def test_probes_on_statements_match_a_plain_pipeline(both, capsys):
    exp = both["a"]
    states = exp.states().sel(layer=3).compute()
    folds = analysis.make_folds(states).values.ravel()
    assert all(len(set(group)) == 1 for group in folds.reshape(-1, 4))
    features, labels = states.values[:, 0].astype(float), states["label"].values
    expected = cross_val_score(logistic(), features, labels, cv=PredefinedSplit(folds))
    stored = (
        "select accuracy from probes where headline and layer = 3 and readout = 'end' order by fold"
    )
    np.testing.assert_allclose(exp.sql(stored).df().accuracy, expected)
    [first] = (
        exp.sql("from probe_null where headline and layer = 0 and readout = 'end'")
        .df()
        .itertuples()
    )
    assert first.accuracy == 1 and first.null_high < 0.8 and first.p_fwer == 1 / 200
    assert exp.sql("select min(auroc) from transfer where layer = 0").fetchall() == [(1,)]
    exp.analyze()
    assert "The pair measures (behaviour, geometry" in capsys.readouterr().err
    with pytest.raises(errors.NotApplicableError, match="needs pairs"):
        exp.patch()


def test_transfer_never_uses_a_probe_that_saw_the_row(both, cli):
    assert cli("transfer", "a", "b", "--db", both.path)[0] == 0
    train, test = (both[name].states().sel(layer=3).compute() for name in "ab")
    folds = analysis.make_folds(train).values.ravel()
    scores = []
    for place, state in enumerate(test.values[:, 0]):
        kept = folds != folds[50 + place] if place < 10 else folds >= 0
        fitted = logistic().fit(train.values[kept, 0].astype(float), train["label"].values[kept])
        scores.append(fitted.decision_function([state])[0])
    both.transfer("a", "b")
    [row] = both.sql("from cross_transfer where layer = 3 and readout = 'answer'").df().itertuples()
    assert (row.experiment, row.train_experiment, row.n_shared) == ("b", "a", 10)
    assert row.auroc == pytest.approx(roc_auc_score(test["label"], scores), abs=0.002)
    assert row.low < row.auroc <= row.high


@pytest.mark.slow
def test_statements_made_of_the_training_pairs_are_scored_held_out(db, llama_folder):
    pairs = db.ingest(llama_folder, limit=15, template="raw", name="pairs")
    labelled = [query for query in builtin_queries()[:15] if query.category != "neutral"]
    texts = [
        {"statement": f"{query.prompt} {answer}", "label": answer == query.correct}
        for query in labelled
        for answer in query.answers
    ]
    db.ingest(llama_folder, texts, name="texts")
    last = db.transfer("pairs", "texts").query("depth == 1 and readout == 'end'").iloc[0]
    held_out = pairs.sql(
        """from probe_scores where depth = 1 and readout = 'end' and fold is not null
           and scheme = (select any_value(scheme) from probes where headline)"""
    ).df()
    assert last.n_shared == len(texts)
    assert last.auroc == pytest.approx(roc_auc_score(held_out.run == "correct", held_out.score))
    assert db["texts"].info()["results"] == {"cross_transfer": "current"}
    db.ingest(llama_folder, limit=16, template="raw", name="pairs")
    assert db["texts"].info()["results"] == {"cross_transfer": "stale"}


def test_transfer_between_models_is_refused(db):
    for seed in (0, 1):
        model, tokenizer = tiny.make_model(seed=seed)
        db.ingest(model, statements(0, 3), tokenizer=tokenizer, name=f"m{seed}")
    with pytest.raises(errors.SettingsMismatchError, match="different models"):
        db.transfer("m0", "m1")


@pytest.mark.parametrize(
    ("answers", "response", "label", "word"),
    [
        (
            ("Walk. It is not far.", "Drive. It is too far."),
            "I would DRIVE, not walk",
            False,
            "DRIVE",
        ),
        (("Paris", "Rome"), " Parisian food, in paris.", True, "paris"),
        (("New York", "New Delhi"), "A new city: New Delhi", False, "Delhi"),
        (("York", "York City"), "York City", False, "City"),
        (("5", "3"), "5,000 or 3.5, not 3.", False, "3"),
        (("A", "B"), "That is a tough one: B", False, "B"),
        (("東京", "京都"), "答えは東京です", True, "東京"),
        (("J. R. R. Tolkien", "C. S. Lewis"), "J. K. Rowling", None, None),
        (("Paris", "Rome"), "Neither", None, None),
        (("No. It is too far.", "No. It is too near."), "No", None, None),
    ],
)
def test_a_response_is_labelled_by_its_first_answer_word(answers, response, label, word):
    query = with_response(LabelledQuery("q", "?", *answers), response)
    assert (query.label, query.answer_span and response[slice(*query.answer_span)]) == (label, word)


def test_the_order_of_the_options_does_not_follow_the_label():
    def prompts(*answers):
        return [
            asking_for_an_option(LabelledQuery(f"q{n}", "It is in", *answers)).prompt
            for n in range(60)
        ]

    assert prompts("Oslo", "Rome") == prompts("Rome", "Oslo")
    assert 20 < sum("Oslo or Rome" in prompt for prompt in prompts("Oslo", "Rome")) < 40


def test_one_question_asked_with_other_options_stays_in_one_fold():
    asked = [
        asking_for_an_option(LabelledQuery(str(n), f"Place {n // 3} is", "a", f"b{n}"))
        for n in range(30)
    ]
    folds = analysis.make_folds(
        make_states(30, prompt=[query.prompt for query in asked]), scheme="by_query"
    )
    assert all(len(set(question.ravel())) == 1 for question in folds.values.reshape(10, 3, 2))


@pytest.mark.parametrize("family", ["mistral", "gpt2"])
def test_responses_are_the_plain_greedy_ones_and_are_reused(db, family, monkeypatch):
    model, tokenizer = tiny.make_model(family)
    model.generation_config.update(do_sample=True, repetition_penalty=5.0)
    options = {"tokenizer": tokenizer, "max_new_tokens": 6}
    result = db.generate(model, tiny.QUERIES, **options)
    assert "not measurable" in str(result) and sum(result.counts.values()) == len(tiny.QUERIES)
    stored = db.sql("select prompt, response from queries").fetchall()
    for prompt, response in stored:
        chat = [{"role": "user", "content": prompt}]
        ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        n_prompt, anchor = len(ids), tokenizer.convert_tokens_to_ids("a")
        for _ in range(6):
            ids = ids + [int(plain_pass(model, ids)[2][-1].argmax())] * (
                ids[-1] != tokenizer.eos_token_id
            )
        assert "a" + response == tokenizer.decode(
            [anchor, *ids[n_prompt:]], skip_special_tokens=True
        )
    monkeypatch.setattr(generating, "Generator", None)
    assert db.generate(model, tiny.QUERIES, **options).counts == result.counts


@pytest.mark.slow
def test_responses_are_read_at_the_answer_and_scored_beside_its_logprob(db, llama, monkeypatch):
    model, tokenizer = llama
    queries = builtin_queries()[:75]
    words = [(*q.answers, "Hm.")[n % 5 % 3].split(".")[0] for n, q in enumerate(queries)]
    said = [f"I say {word}, then." if n else "" for n, word in enumerate(words)]
    monkeypatch.setattr(free_generation, "responses", lambda *_: said)
    result = db.generate(model, tokenizer=tokenizer, limit=75, ask_options=True, name="own")
    assert result.counts == {"correct": 29, "incorrect": 30, "other": 16}

    exp, logprobs, labels = db["own"], [], []
    states, stored_run = exp.states().compute(), read_runs(exp)
    for n, query in enumerate(queries):
        if n and words[n] != "Hm" and query.category != "neutral":
            run = stored_run(query.id, "statement")
            places = np.flatnonzero(run.segment == "answer")
            assert "".join(run.text.values[places]) == f" {words[n]}"
            hidden, _, logits = plain_pass(model, run.token_id.values)
            assert relative_error(states.sel(query=query.id)[0], hidden[:, places[0]]) < 1e-3
            chosen = torch.tensor(logits).log_softmax(-1)[places - 1, run.token_id.values[places]]
            logprobs.append(float(chosen.sum()))
            labels.append(n % 5 % 3 == 0)
    np.testing.assert_allclose(result.transfer.baseline_auroc, roc_auc_score(labels, logprobs))
    assert (result.transfer.n_shared == len(labels)).all()
    assert exp.sql("select count(*) from generation_geometry").fetchall() == [(4 * len(labels),)]
    assert "Baseline" in str(result) and db["own-forced"].info()["kind"] == "pairs"
    exp.analyze()
    assert exp.sql("select count(*) from probes").fetchall() == [(2 * 2 * 4 * 5,)]
