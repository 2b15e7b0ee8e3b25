"""A study of the user's own: its runs, spans, readouts and tables."""

import numpy as np
import pytest
from reference import plain_pass, relative_error

import fcdb
from fcdb import errors

ROWS = [
    dict(subject="The car", place="the road", wrong="the river"),
    dict(subject="Aspirin", place="water", wrong="a loan"),
]


class Places(fcdb.Study):
    name = "places"
    readouts = ("subject", "answer")

    def runs(self, row):
        text, spans = f"We know that {row['subject']} is in", {"subject": row["subject"]}
        return {
            "right": fcdb.Run(text, row["place"], spans),
            "wrong": fcdb.Run(text, row["wrong"], spans),
            "bare": fcdb.Run(row["place"]),
        }

    @fcdb.table()
    def gap(self, exp):
        states = exp.states("answer")
        return ((states.sel(run="right") - states.sel(run="wrong")) ** 2).sum("unit").rename("gap")

    @fcdb.table(needs=["gap"])
    def mean_gap(self, exp):
        return exp.sql("select layer, avg(gap) as gap from gap group by 1 order by 1").df()


@pytest.fixture
def ingest(db, llama):
    return lambda rows=ROWS, study=Places, **options: db.ingest(
        llama[0], rows, tokenizer=llama[1], study=study, quiet=True, **options
    )


@pytest.mark.parametrize("tokens", ["all", "subject,answer"])
def test_readouts_are_where_the_study_says(ingest, llama, tokens):
    (model, tokenizer), exp = llama, ingest(tokens=tokens)
    ids = tokenizer("We know that The car is in the road").input_ids
    hidden = plain_pass(model, ids)[0]
    ends = {"subject": "We know that The car", "answer": "We know that The car is in the"}
    n = {name: len(tokenizer(text).input_ids) for name, text in ends.items()}
    other = tokenizer("We know that The car is in the river").input_ids
    first_to_differ = next(
        at for at, pair in enumerate(zip(ids, other, strict=False)) if len({*pair}) > 1
    )
    assert first_to_differ >= n["answer"]
    for readout, position in (("subject", n["subject"] - 1), ("answer", first_to_differ)):
        states = exp.states(readout).sel(query="q001")
        assert relative_error(states.sel(run="right"), hidden[:, position]) < 1e-4
        assert states.sel(run="bare").isnull().all() and states.subject == "The car"
    marked = "select string_agg(text, '' order by position) from tokens where span = 'subject'"
    assert exp.sql(f"{marked} and run = 'wrong' and query_id = 'q002'").fetchall()[0] == (
        " Aspirin",
    )
    assert exp.sql("select count(distinct stem_start) from runs").fetchall()[0] == (4,)


def test_tables_are_made_once_and_again_when_their_inputs_change(ingest, db, monkeypatch):
    exp = ingest(ROWS[:1])
    assert exp.analyze() == ["gap", "mean_gap"] and exp.analyze() == []
    ingest()
    assert exp.info()["results"] == {"gap": "stale", "mean_gap": "stale"}
    assert exp.analyze("mean_gap") == ["gap", "mean_gap"]
    states = exp.states("answer").values
    expected = np.square(states[:, 0] - states[:, 1]).sum(-1).mean(0)
    np.testing.assert_allclose(db.sql("from mean_gap").df().gap, expected, rtol=1e-5)

    @fcdb.table()
    def gap(self, exp):
        return 0 * exp.states("answer").sum(["run", "unit"]).rename("gap")

    monkeypatch.setattr(Places, "gap", gap)
    assert exp.analyze("gap") == ["gap"] and exp.info()["results"]["mean_gap"] == "stale"
    assert exp.analyze() == ["mean_gap"] and not db.sql("from mean_gap").df().gap.any()


@pytest.mark.slow
def test_it_is_read_without_its_class_but_not_analysed(ingest, db, python):
    ingest()
    code = """import sys, fcdb
exp = fcdb.open(sys.argv[1]).one()
print(exp.states("subject").shape)
try: exp.analyze()
except fcdb.FcdbError as error: print(error)"""
    shape, message = python(code, db.path).splitlines()
    assert shape == "(2, 3, 4, 32)" and "import its class" in message


def test_a_changed_span_is_refused_under_the_same_name(ingest, monkeypatch):
    ingest()
    runs = Places.runs

    def moved(self, row):
        right = runs(self, row)["right"]
        return runs(self, row) | {"right": fcdb.Run(right.text, right.answer, {"subject": "know"})}

    monkeypatch.setattr(Places, "runs", moved)
    with pytest.raises(
        errors.SettingsMismatchError, match="the study or the tokenizer has changed"
    ):
        ingest()


def test_mistakes_are_explained(ingest):
    class Lost(fcdb.Study):
        name = "lost"

        def runs(self, row):
            return {"text": fcdb.Run(row["place"], spans={"subject": row["subject"]})}

    with pytest.raises(errors.QuerySetError, match="span 'subject' is not in the run 'text'"):
        ingest(study=Lost)
    with pytest.raises(errors.QuerySetError, match="asks for 'subject' in query 'q001'"):
        ingest([{"place": "here"}])
    with pytest.raises(errors.UsageError, match="must be a subclass"):
        ingest(study=Places())
    with pytest.raises(errors.UsageError, match="'last' cannot name"):
        type("Bad", (fcdb.Study,), {"name": "bad", "readouts": ["last"]})


class AsGiven(fcdb.Study):
    name = "as_given"
    readouts = ("subject", "answer")

    def runs(self, row):
        answers, spans = row.get("answers", [None]), {"subject": row.get("subject")}
        return {f"r{n}": fcdb.Run(row["text"], answer, spans) for n, answer in enumerate(answers)}


def texts_where(exp, condition):
    rows = exp.sql(f"""
        select string_agg(text, '' order by position) from runs join tokens using (query_id, run)
        where {condition} group by query_id, run order by query_id, run""")
    return [text.strip() for (text,) in rows.fetchall()]


def test_a_span_is_found_in_its_own_case_first_and_may_be_a_number_or_a_range(ingest):
    texts = {"It": "It is it", "IT": "Is it", 7: "At 7 or 8", (3, 5): "It is the"}
    exp = ingest([dict(text=text, subject=subject) for subject, text in texts.items()], AsGiven)
    up_to_the_readout = texts_where(exp, "position between 1 and subject_position")
    assert up_to_the_readout == ["It", "Is it", "At 7", "It is"]


def test_each_of_several_answers_is_read_at_its_own_first_token(ingest):
    rows = [dict(text="It is", answers=["the a", "the the", "is", 0]), dict(text=None)]
    exp = ingest(rows, AsGiven)
    assert texts_where(exp, "position = answer_position")[:3] == ["a", "the", "is"]
    assert exp.info()["n_skipped"] == 1 and exp.run("q001", "r3").text[-1] == "0"
    with pytest.raises(errors.QuerySetError, match="'q001', a run's span 'subject' is the list"):
        ingest([dict(text="It is", subject=["It", "is"])], AsGiven, name="other")
