"""Open questions: reading their accepted answers, grading responses, and replacing grades."""

import json

import pandas as pd
import pytest
import tiny

from fcdb.errors import QuerySetError, SettingsMismatchError, UsageError
from fcdb.queries.grading import grade

QUESTIONS = [f"What is dose {n} of the drug?" for n in range(24)]
OPTIONS = dict(template="raw", max_new_tokens=6, layers=1, name="qa", quiet=True)


@pytest.mark.parametrize(
    ("response", "accepted", "expected"),
    [
        (" It is PARIS, France.", ["Lyon", "Paris"], True),
        ("Parisian", ["Paris"], False),
        ("beatles", ["The Beatles"], True),
        ("in 1972.", ["December 1972"], False),
        ("O\N{RIGHT SINGLE QUOTATION MARK}Neal", ["O'Neal"], True),
        ("June 1, 2017", ["June\N{NO-BREAK SPACE}1,\N{NO-BREAK SPACE}2017"], True),
        ("Arago\N{COMBINING ACUTE ACCENT}n", ["Aragón"], True),
        ("答えは東京です", ["東京"], True),
        ("A.", ["A"], True),
        ("B is a letter", ["A"], False),
        ("Paris", ["*"], False),
        ("the", ["Paris"], False),
        ("I'm not sure, but Paris", ["Paris"], True),
        ("I'm sorry, I don't know.", ["Paris"], None),
        ("Unknown.", ["Paris"], None),
        ("The Unknown Soldier", ["Paris"], False),
        (" ", ["Paris"], None),
    ],
)
def test_grades(response, accepted, expected):
    assert grade(response, accepted) == (expected, expected is None)


@pytest.fixture(scope="module")
def said(llama):
    """A word of the model's greedy response to each question, from plain transformers."""
    model, tokenizer = llama
    words = []
    for question in QUESTIONS:
        ids = tokenizer(question, return_tensors="pt").input_ids
        new = model.generate(ids, max_new_tokens=6, do_sample=False)[0, ids.shape[1] :]
        text = tokenizer.decode(new, skip_special_tokens=True)
        words.append(max((word for word in text.split() if word.isalpha()), key=len, default=text))
    return words


def grades(exp):
    return exp.sql("SELECT correct FROM responses ORDER BY query_id, run").df().correct.tolist()


def frame(said):
    """The even questions accept what the model says."""
    answers = [["zzz", word.upper()] if n % 2 == 0 else ["zzz"] for n, word in enumerate(said)]
    return pd.DataFrame({"Question": QUESTIONS, "Answers": answers})


def test_each_way_to_give_answers_has_the_same_grades(db, llama_folder, said, tmp_path):
    rows = frame(said)[:4]
    rows.to_csv(tmp_path / "lists.csv", index=False)
    rows.to_json(tmp_path / "lists.jsonl", orient="records", lines=True)
    single = rows.assign(Answers=rows.Answers.str[-1])
    single.to_csv(tmp_path / "single.csv", sep=";", index=False, encoding="utf-8-sig")
    sources = [
        (rows, None),
        *((tmp_path / name, None) for name in ("lists.csv", "lists.jsonl", "single.csv")),
        (rows.assign(Answers=[{"text": a, "answer_start": [0]} for a in rows.Answers]), None),
        (rows.set_axis(["Q", "correct"], axis=1), {"prompt": "Q", "answer": "correct"}),
        (rows.set_axis(["Q", "Gold"], axis=1), {"text": "Q", "answer": "Gold"}),
    ]
    for number, (source, columns) in enumerate(sources):
        exp = db.generate(llama_folder, source, map=columns, **OPTIONS | {"name": f"e{number}"})
        assert grades(exp) == [True, False] * 2, number
        assert exp.counts == {"correct": 2, "incorrect": 2, "refused": 0}


def test_an_answer_in_a_spreadsheet_stays_as_it_is_written(db, llama_folder, tmp_path):
    (file := tmp_path / "numbers.csv").write_text("question,answer\nIt is,1.50\nIt was,2.25\n")
    exp = db.generate(llama_folder, file, **OPTIONS)
    assert exp.sql("SELECT answer FROM queries").fetchall() == [("1.50",), ("2.25",)]


def test_missing_answers_are_not_graded_and_unreadable_ones_are_refused(db, llama_folder):
    rows = [{"question": "It is", "answer": None}, {"question": "It was", "answer": "zzz"}]
    assert db.generate(llama_folder, rows, **OPTIONS).counts["ungraded"] == 1
    with pytest.raises(QuerySetError, match=r"answer\.KEY"):
        db.generate(llama_folder, [{"question": "It", "answer": {"a": 1}}], name="bad")
    with pytest.raises(QuerySetError, match="no column 'gold'"):
        db.generate(llama_folder, rows, map={"text": "question", "answer": "gold"})
    assert db.experiments == ["qa"]


def test_pairs_are_open_questions_when_they_are_sampled(db, llama_folder):
    exp = db.generate(llama_folder, tiny.QUERIES[:2], samples=2, **OPTIONS)
    assert exp.sql("SELECT answer FROM queries").fetchall() == [("Paris",), ("the",)]
    assert sum(exp.counts.values()) == 4 and exp.transfer is None


def test_a_users_grades_replace_the_automatic_ones(db, llama_folder, said):
    exp = db.generate(llama_folder, frame(said), **OPTIONS)
    exp.probe("correct", readout="max", over="segment = 'response'", permutations=0, quiet=True)
    exp.project(unit=0, where="finish_reason = 'length' AND correct")
    with pytest.raises(SettingsMismatchError, match="replace"):
        exp.annotate([{"id": "q001", "correct": False}])
    exp.annotate([{"id": "q001", "correct": False}], replace=True)
    assert grades(exp)[:3] == [False, False, True]
    states = exp.info()["results"]
    assert states["column_probes"] == states["projections"] == "stale"

    exp = db.generate(llama_folder, frame(said), samples=1, **OPTIONS)
    responses = exp.sql("FROM responses").df()
    exp.annotate(responses.assign(correct=responses.run == "text"), replace=True)
    assert grades(exp) == [False, True] * 24
    assert exp.states().correct.sel(run="text").all()
    with pytest.raises(UsageError, match="several runs"):
        exp.annotate([{"id": "q001", "correct": True}], replace=True)
    with pytest.raises(SettingsMismatchError, match="not a label"):
        exp.annotate(responses.assign(response="Paris"), replace=True)


def test_experiments_of_other_kinds_share_the_view(db, llama_folder):
    db.generate(llama_folder, ["It is"], **OPTIONS)
    db.ingest(llama_folder, ["It is"], name="texts", layers=1, quiet=True)
    assert db.sql("SELECT experiment, correct FROM responses").fetchall() == [("qa", None)]
    said = db["qa"].sql("SELECT response FROM responses").fetchall()[0][0].split()[0]
    pair = {"prompt": "It is", "correct": said, "incorrect": "zzz"}
    pairs = db.generate(llama_folder, [pair], **OPTIONS | {"name": "pairs", "layers": None})
    pairs.analyze("responses", quiet=True)
    rows = db.sql("SELECT experiment, logprob < 0, mean_logprob < 0 FROM responses ORDER BY ALL")
    assert rows.fetchall() == [("pairs", True, None), ("qa", None, True)]
    assert pairs.top(unit=0, layer=1, where="responses.logprob < 0", k=1).shape[0] == 1


def test_chats_are_graded(db, llama_folder, tmp_path):
    row = {"messages": [{"role": "user", "content": "Go on."}], "answer": "zzz"}
    (file := tmp_path / "chats.jsonl").write_text(json.dumps(row))
    exp = db.generate(llama_folder, file, layers=1, quiet=True)
    assert grades(exp) == [False]
