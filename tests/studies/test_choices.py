"""Multiple choice against plain passes, and its pair measures against the same pairs run alone."""

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from scipy import stats

import fcdb
from fcdb.errors import FcdbError
from fcdb.queries import LabelledQuery
from fcdb.studies.forced_completion.choices import draw_pair

ROWS = [
    dict(id="many", prompt="Pick the", choices=[*"abcdefghijk", "dose of it"], answer=11),
    dict(id="alike", prompt="The sun", choices=["is a star", "is a car", "is the loan"], answer=0),
    dict(id="some", prompt="It is\n", choices=["the cat", "the dog", "a fish"], answer=1),
    dict(id="prefix", prompt="The answer is", choices=["no", "no more"], answer=0),
    dict(id="two right", prompt="Say", choices={"the": 1, "and": 0, "to": 1}),
    dict(id="empty", prompt="Say", choices=["a", "", "b"], answer=0),
]
HEADER = tiny.HEADER


@pytest.fixture(scope="module")
def exp(tmp_path_factory, llama_folder):
    database = fcdb.open(tmp_path_factory.mktemp("choices"))
    options = dict(prefix=HEADER, partition_tokens=64, quiet=True)
    experiment = database.ingest(llama_folder, ROWS, name="choices", **options)
    experiment.analyze("choice_accuracy,geometry,commitment,behaviour", quiet=True)
    return experiment


def plain_logprob(model, tokenizer, prompt, choice):
    ids = tokenizer(prompt + " " * (not prompt.endswith("\n")) + choice).input_ids
    first = len(tokenizer(prompt).input_ids)
    with torch.no_grad():
        logprobs = model(torch.tensor([ids])).logits[0].log_softmax(-1)
    return sum(logprobs[n - 1, ids[n]].item() for n in range(first, len(ids))), len(ids) - first


def test_log_probabilities_and_accuracy_match_plain_passes(exp, llama):
    table, hits = exp.sql("FROM choices").df().set_index("query_id"), []
    assert table.index.unique().tolist() == [row["id"] for row in ROWS[:-1]]
    for row in ROWS[:-1]:
        texts, found = list(row["choices"]), table.loc[row["id"]]
        logprobs, lengths = np.transpose(
            [plain_logprob(*llama, HEADER + row["prompt"], text) for text in texts]
        )
        right = [row["answer"]] if "answer" in row else [0, 2]
        np.testing.assert_allclose(found["logprob"], logprobs, atol=1e-3)
        assert found[["text", "n_tokens"]].values.T.tolist() == [texts, lengths.tolist()]
        assert found["choice"][found["is_answer"]].tolist() == right
        assert found["choice"][found["is_chosen"]].tolist() == [logprobs.argmax()]
        divisors = (1, lengths, list(map(len, texts)))
        hits.append([(logprobs / divisor).argmax() in right for divisor in divisors])
    summary = exp.sql("FROM choice_accuracy").df()
    np.testing.assert_allclose(summary["accuracy"], np.mean(hits, axis=0))
    np.testing.assert_allclose(summary["chance"], np.mean([1 / 12, 1 / 3, 1 / 3, 1 / 2, 2 / 3]))
    assert f"Accuracy is {np.mean(hits, axis=0)[0]:.1%}" in exp.headline()


def test_the_runs_are_the_stem_and_each_choice(exp):
    assert exp.states(where="query_id = 'some'").dropna("run")["run"].values.tolist() == [
        *("query", "choice_0", "choice_1", "choice_2")
    ]
    statuses = dict(exp.sql("SELECT query_id, status FROM queries WHERE status <> 'ok'").fetchall())
    assert statuses == {"empty": "one of its choices is empty"}
    assert "choice_2" in exp.show("some")


def test_pair_measures_and_patches_equal_those_of_the_drawn_pairs(exp, db, llama_folder):
    drawn = "SELECT query_id AS id, prompt, correct, incorrect FROM queries WHERE wrong_choice >= 0"
    rows = exp.sql(f"{drawn} AND status = 'ok'").df()
    assert rows["id"].tolist() == ["many", "alike", "some", "two right"]
    assert rows["incorrect"][2] == "a fish"  # The other wrong one opens as the right one does.
    pairs = db.ingest(llama_folder, rows, prefix=HEADER, control=False, quiet=True)
    pairs.analyze("geometry,commitment,behaviour", quiet=True)
    for each in (exp, pairs):
        each.patch("mlp", reverse=False, quiet=True)
    for table in ("geometry", "commitment", "behaviour", "patching"):
        ours, theirs = (
            each.sql(f"SELECT * EXCLUDE (experiment) FROM {table} ORDER BY ALL").df()
            for each in (exp, pairs)
        )
        assert len(ours)
        pd.testing.assert_frame_equal(ours, theirs, atol=2e-3, rtol=1e-2)


def test_the_wrong_choice_is_drawn_evenly_and_never_a_right_one():
    queries = (LabelledQuery(f"q{n}", "", right_choices=(1,)) for n in range(600))
    pairs = [draw_pair(query, [[5], [6], [7], [6, 9], [8]], seed=0) for query in queries]
    wrong, counts = np.unique([wrong for _, wrong in pairs], return_counts=True)
    assert wrong.tolist() == [0, 2, 4] and stats.chisquare(counts).pvalue > 0.01


def test_the_last_layer_alone_scores_choices_and_resumes(exp, db, llama_folder):
    options = dict(prefix=HEADER, attention="none", quiet=True)
    db.ingest(llama_folder, ROWS[:2], name="last", layers=-1, **options)
    last = db.ingest(llama_folder, ROWS, name="last", layers=-1, **options)
    assert last.analyze(quiet=True) == ["choices", "choice_accuracy"]
    ours, whole = (each.sql("SELECT logprob FROM choices").df() for each in (last, exp))
    np.testing.assert_allclose(ours, whole, atol=1e-3)
    with pytest.raises(FcdbError, match="another query under the id 'many'"):
        db.ingest(llama_folder, [ROWS[0] | {"answer": 0}], name="last", layers=-1, **options)
    with pytest.raises(FcdbError, match="prefix 'Answer each"):
        db.ingest(llama_folder, ROWS, name="last", layers=-1, attention="none")
    with pytest.raises(FcdbError, match="layers=3"):
        db.ingest(llama_folder, ROWS, name="first", layers=0, **options).analyze()


@pytest.mark.slow
def test_run_goes_from_a_file_to_accuracy_and_a_page(cli, db, llama_folder, tmp_path):
    words = ["the", "a", "to", "and", "of", "in", "is"]
    rows = [
        dict(question=f"Word {n} is", A=words[n % 7], B=words[n % 7 - 1], answer="AB"[n // 7 % 2])
        for n in range(14)
    ]
    pd.DataFrame(rows).to_csv(tmp_path / "a.csv", index=False)
    code, out, err = cli(
        "run", "--model", llama_folder, "--queries", tmp_path / "a.csv", "--db", db.path
    )
    assert code == 0 and "on 14 questions where chance gives 50.0%" in out, err
    assert "Peak probe accuracy" in out and "The report is" in out
