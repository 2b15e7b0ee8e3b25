"""The surprise study from a file to its report, against plain passes and scikit-learn."""

import json
from collections import defaultdict

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import fcdb
from fcdb.errors import FcdbError, QuerySetError
from fcdb.queries import builtin_queries, load_queries

SPLIT_WORD = "Zzyzx"


@pytest.fixture(scope="module")
def rows(llama):
    """Three families of four prompts, each with ten words that are one token."""
    _, tokenizer = llama
    words = [t[1:] for t in sorted(tokenizer.get_vocab()) if t[0] == "▁" and t[1:].isalpha()]
    words = [word for word in words if len(tokenizer(f"is {word}").input_ids) == 3][:30]
    rng, made = np.random.default_rng(0), []
    for number in range(12):
        own = rng.permutation(words[number % 3 :: 3]).tolist()
        prompt = f"One kind of {['loan', 'dose', 'car', 'risk'][number // 3]} {number % 3} is"
        made.append(
            dict(id=f"p{number}", prompt=prompt, true_answers=own[:5], false_answers=own[5:])
        )
    made[0]["true_answers"].insert(1, SPLIT_WORD)
    return [*made, dict(id="none", prompt="It is", true_answers=[SPLIT_WORD], false_answers=["a"])]


@pytest.fixture(scope="module")
def exp(tmp_path_factory, llama_folder, rows):
    database = fcdb.open(tmp_path_factory.mktemp("surprise"))
    experiment = database.ingest(llama_folder, rows, name="s", partition_tokens=64, quiet=True)
    experiment.analyze(quiet=True)
    return experiment


def plain_pass(model, ids):
    """Return the last token's states before the final norm, and its log-probabilities."""
    last = []
    hook = model.model.norm.register_forward_pre_hook(lambda _, given: last.append(given[0]))
    with torch.no_grad():
        output = model(torch.tensor([ids]), output_hidden_states=True)
    hook.remove()
    states = torch.stack([*output.hidden_states[:-1], *last])[:, 0, -1]
    return states.double().numpy(), output.logits[0, -1].log_softmax(-1).numpy()


def test_the_tables_equal_plain_passes(exp, llama, rows):
    model, tokenizer = llama
    controls = exp.sql("FROM tokens WHERE segment = 'control'").df().groupby("query_id").token_id
    expected, states = [], []
    for row in rows[:-1]:
        stem = tokenizer(row["prompt"]).input_ids
        before, logprobs = plain_pass(model, stem)
        unrelated = controls.get_group(row["id"]).tolist()
        drifts = np.array([plain_pass(model, [*stem, token])[0] - before for token in unrelated])
        drifts /= np.linalg.norm(drifts, axis=-1, keepdims=True)
        for word in {*row["true_answers"], *row["false_answers"]} - {SPLIT_WORD}:
            ids = tokenizer(f"{row['prompt']} {word}").input_ids
            assert len({*unrelated, ids[-1]}) == 5
            states.append(plain_pass(model, ids)[0])
            step = states[-1] - before
            cosines = (drifts * step).sum(-1).mean(0) / np.linalg.norm(step, axis=-1)
            is_true = word in row["true_answers"]
            expected.append((row["id"], word, is_true, logprobs[ids[-1]], *cosines))
    columns = ["query_id", "word", "is_true", "logprob", 0, 1, 2, 3]
    expected = pd.DataFrame(expected, columns=columns).set_index(["query_id", "word"])
    words = exp.sql("FROM surprise_words").df().set_index(["query_id", "word"])
    assert len(words) == len(expected) == 120
    words = words.loc[expected.index]
    assert words.is_true.equals(expected.is_true)
    np.testing.assert_allclose(words.logprob, expected.logprob, atol=1e-3)

    scores = exp.sql("FROM surprise_scores JOIN surprise_words USING (query_id, run)").df()
    scores = scores.pivot(index=["query_id", "word"], columns="layer").loc[expected.index]
    np.testing.assert_allclose(scores.control_cos.astype(float), expected[[0, 1, 2, 3]], atol=1e-4)
    assert words.family.nunique() == 3
    features, held_out = np.array(states)[:, 2], (words.family == 1).to_numpy()
    probe = make_pipeline(StandardScaler(), LogisticRegression(tol=1e-8, max_iter=1000))
    probe.fit(features[~held_out], ~expected.is_true[~held_out])
    found = scores.probe_score[2][held_out].astype(float)
    np.testing.assert_allclose(found, probe.decision_function(features[held_out]), atol=1e-2)

    late = expected[[2, 3]].mean(axis=1).to_numpy()
    dummies = [pd.get_dummies(expected.index.get_level_values(level)) for level in (0, 1)]
    design = np.column_stack([~expected.is_true, *dummies]).astype(float)
    overall = exp.sql("FROM surprise_effects WHERE layer IS NULL").df()
    overall = overall.set_index(["measure", "contrast"])["mean"]
    for measure, values in (("control_cos", late), ("logprob", expected.logprob)):
        [total, *_] = np.linalg.lstsq(design, values.astype(float), rcond=1e-9)[0]
        assert overall[measure, "total"] == pytest.approx(total, abs=1e-4)

    pairs = exp.sql("FROM surprise_pairs").df()
    by_run = words.assign(late=late).reset_index().set_index(["query_id", "run"])
    true, false = (
        by_run.loc[zip(pairs.query_id, pairs[f"{side}_run"], strict=True)]
        for side in ("true", "false")
    )
    assert len(pairs) > 10 and true.is_true.all() and not false.is_true.any()
    np.testing.assert_allclose(
        pairs.logprob_gap, false.logprob.values - true.logprob.values, atol=1e-5
    )
    assert pairs.logprob_gap.abs().max() <= 0.5
    np.testing.assert_allclose(pairs.cos_asymmetry, false.late.values - true.late.values, atol=1e-4)
    assert overall["control_cos", "matched"] == pytest.approx(pairs.cos_asymmetry.mean())


def test_random_weights_get_no_verdict_and_split_words_are_counted(exp):
    verdicts = exp.sql("SELECT verdict FROM findings").df().verdict.tolist()
    assert verdicts == ["not seen", "not testable", "not testable"]
    left_out = (
        "SELECT query_id, split_answers, status = 'ok' FROM queries WHERE split_answers <> []"
    )
    assert exp.sql(left_out).fetchall() == [
        ("p0", [SPLIT_WORD], True),
        ("none", [SPLIT_WORD], False),
    ]
    assert "2 answers are not one token" in " ".join(exp.headline().split())
    assert exp.analyze(quiet=True) == []
    assert "true_0" in exp.show("p0")


def test_the_unrelated_tokens_do_not_depend_on_the_labels(exp, db, llama_folder, rows):
    swapped = [
        r | dict(true_answers=r["false_answers"], false_answers=r["true_answers"]) for r in rows
    ]
    other = db.ingest(llama_folder, swapped, tokens="answer", layers=[2, 3], quiet=True)
    drawn = "SELECT query_id, run, token_id FROM tokens WHERE segment = 'control' ORDER BY ALL"
    assert other.sql(drawn).fetchall() == exp.sql(drawn).fetchall()
    other.analyze(quiet=True)
    effect = "SELECT mean FROM surprise_effects WHERE contrast = 'falsehood' AND layer IS NULL"
    effect += " AND measure = 'control_cos'"
    np.testing.assert_allclose(other.sql(effect).df(), -exp.sql(effect).df(), rtol=1e-2)


@pytest.mark.parametrize("n_rows", [12, 1])
def test_one_command_goes_from_a_spreadsheet_to_a_report(cli, tmp_path, llama_folder, rows, n_rows):
    sheet = pd.DataFrame(rows[:n_rows]).map(lambda c: "; ".join(c) if isinstance(c, list) else c)
    sheet.to_csv(tmp_path / "own.csv", index=False)
    options = ("--model", llama_folder, "--queries", tmp_path / "own.csv")
    code, out, err = cli("run", *options, "--db", tmp_path / "db")
    assert code == 0, err
    assert "What moves a word towards an unrelated one? Not testable." in out
    assert ("The probe does not apply" in err) == (n_rows == 1)
    page = (tmp_path / "db" / "report" / "index.html").read_text()
    assert "Falsehood or surprise?" in page and "false words match a true one" in page
    if n_rows > 1:
        assert "The asymmetry" in page and "Each nat of surprise, among true words" in page
    code, out, _ = cli("queries", "check", tmp_path / "own.csv", "--model", llama_folder)
    assert code == 0 and "words are true for one prompt and false for another" in out


def test_the_report_also_works_before_the_analysis_and_beside_pairs(db, llama_folder, rows):
    first = db.ingest(llama_folder, rows[:6], name="s", layers=[0, 1], quiet=True)
    db.ingest(llama_folder, tiny.QUERIES[:2], name="pairs", quiet=True)
    assert "fcdb analyze s" in db.report(quiet=True).read_text()
    assert "fcdb analyze" in first.headline()
    with pytest.raises(FcdbError, match="last layer"):
        first.analyze(quiet=True)


def test_an_experiment_grows_and_refuses_changed_answers(db, llama_folder, rows):
    db.ingest(llama_folder, rows[:6], name="s", quiet=True).analyze(quiet=True)
    grown = db.ingest(llama_folder, rows[6:], name="s", append=True, quiet=True)
    assert "findings" in grown.analyze(quiet=True)
    assert len(grown.sql("FROM surprise_words").df()) == 120
    changed = rows[1] | dict(true_answers=rows[1]["true_answers"][1:])
    with pytest.raises(FcdbError, match="p1"):
        db.ingest(llama_folder, [rows[0], changed, *rows[2:]], name="s", quiet=True)


@pytest.mark.parametrize(
    ("true", "false", "message"),
    [("cat; dog", "", "false_answers is empty"), ("cat; dog", "dog", "'dog' is listed 2 times")],
)
def test_unusable_lists_are_refused(true, false, message):
    good = dict(prompt="One bird is the", true_answers="owl", false_answers="cat")
    with pytest.raises(QuerySetError, match=message):
        load_queries([good, dict(prompt="One pet is the", true_answers=true, false_answers=false)])


def test_other_column_names_can_be_mapped():
    with pytest.raises(QuerySetError, match="'false_answers': 'COLUMN'"):
        load_queries([dict(prompt="One pet is the", true_answers="cat", no="oak")])
    row = dict(q="One pet is the", yes=json.dumps(["cat", "dog"]), no="oak")
    [query] = load_queries([row], dict(prompt="q", true_answers="yes", false_answers="no")).queries
    assert (query.true_answers, query.false_answers) == (("cat", "dog"), ("oak",))


def test_each_built_in_word_is_both_true_and_false_within_one_domain(cli, tmp_path):
    queries, uses = builtin_queries("surprise"), defaultdict(set)
    assert len({query.prompt for query in queries}) == len(queries) >= 100
    for query in queries:
        for is_true, words in ((True, query.true_answers), (False, query.false_answers)):
            assert len(words) >= 3
            for word in words:
                uses[word].add((query.domain, is_true))
    assert [word for word, own in uses.items() if sorted(t for _, t in own) != [0, 1]] == []
    assert all(len({domain for domain, _ in own}) == 1 for own in uses.values())
    for name in ("a.csv", "a.jsonl"):
        assert cli("queries", "export", tmp_path / name, "--queries", "builtin:surprise")[0] == 0
        assert load_queries(tmp_path / name).queries == queries


@pytest.mark.hub
@pytest.mark.parametrize("model", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_every_built_in_word_is_one_token(model):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    words = {word for query in builtin_queries("surprise") for word in query.true_answers}
    assert [word for word in words if len(tokenizer.tokenize(f" {word}")) != 1] == []
