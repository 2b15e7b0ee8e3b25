"""Findings from end to end: none for random weights, and the right ones for known facts."""

from itertools import permutations

import numpy as np
import pytest
import tiny
from facts import known_facts, nonsense_questions

import fcdb

pytestmark = pytest.mark.slow

CLAIMS = {"seen", "rejects", "conforms"}
PAIR = ("correct", "incorrect")
NUMBERS = "two three four five six seven eight nine ten eleven twelve thirteen fourteen"
SHAPES = ("isometry", "rotation", "commitment")


def verdicts(exp, readout="answer"):
    statement = "select finding, verdict from findings where readout = ?"
    return dict(exp.sql(statement, [readout]).fetchall())


def claims(exp):
    rows = exp.sql("select finding, readout, verdict from findings").fetchall()
    return [row for row in rows if row[2] in CLAIMS]


@pytest.fixture(scope="module")
def untrained(tmp_path_factory):
    model, tokenizer = tiny.make_model(num_hidden_layers=6)
    db = fcdb.open(tmp_path_factory.mktemp("untrained"))
    exp = db.ingest(model, tokenizer=tokenizer, limit=120, attention="readout")
    exp.analyze()
    return exp, model


def test_random_weights_get_no_finding_on_the_built_in_set(untrained):
    exp, _ = untrained
    found = verdicts(exp)
    assert claims(exp) == []
    assert (found["knowledge"], found["rejection"]) == ("not seen", "not testable")
    assert {verdicts(exp, readout)[name] for name in SHAPES for readout in ("answer", "end")} == {
        "descriptive"
    }
    assert not CLAIMS & {
        verdict for (verdict,) in exp.sql("select verdict from verdicts").fetchall()
    }


def test_the_headline_prints_the_findings_table(untrained):
    exp, _ = untrained
    printed = " ".join(exp.headline().split())
    assert "conform as to any word? Not testable." in printed
    [(text,)] = exp.sql("select text from findings where finding = 'knowledge'").fetchall()
    assert text.replace("- ", "-") in printed.replace("- ", "-")


def test_patching_and_transfer_renew_the_findings(untrained):
    exp, model = untrained
    assert verdicts(exp)["patching"] == "not computed" and "cross_transfer" not in verdicts(exp)
    exp.patch("mlp", model=model, where="ordinal < 30")
    fcdb.open(exp.path.parent).transfer(exp.name, exp.name)
    assert verdicts(exp)["patching"] == verdicts(exp)["cross_transfer"] == "not testable"
    assert exp.info()["results"]["findings"] == "current"


def test_analyze_withdraws_a_transfers_verdict_once_its_probe_has_changed(
    transferred, llama_folder
):
    pupil = transferred["pupil"]
    statement = "select distinct verdict, estimate from findings where finding = 'cross_transfer'"
    pupil.analyze("findings")
    assert all(estimate is not None for _, estimate in pupil.sql(statement).fetchall())
    transferred.ingest(llama_folder, name="teacher", limit=18, attention="none")
    assert pupil.analyze("findings") == ["findings"]
    with pytest.warns(UserWarning, match="stale"):
        assert pupil.sql(statement).fetchall() == [("not computed", None)]
    assert pupil.analyze("findings") == []


@pytest.mark.parametrize("usual", ["the", "a"])
def test_random_weights_get_no_finding_from_a_word_that_is_usually_right(db, llama, usual):
    """Whichever word the model likes, it is right in 80% of one of the two sets."""
    model, tokenizer = llama
    words = (usual, "a" if usual == "the" else "the")
    exp = db.ingest(model, nonsense_questions(words, 0.8), tokenizer=tokenizer)
    exp.analyze()
    [(accuracy,)] = exp.sql("select max(accuracy) from probe_null where headline").fetchall()
    assert accuracy > 0.7 and claims(exp) == []


def test_random_weights_get_no_finding_from_the_order_of_words(db, llama):
    """Each word is in as many true statements as false ones, but its place gives the label away."""
    model, tokenizer = llama
    numbers = NUMBERS.split()
    for name in ("larger", "more"):
        statements = [
            dict(statement=f"{numbers[a]} is {name} than {numbers[b]}", label=a > b)
            for a, b in permutations(range(len(numbers)), 2)
        ]
        exp = db.ingest(model, statements, tokenizer=tokenizer, name=name, attention="none")
    db.transfer("larger", "more")
    exp.analyze("findings")
    found = verdicts(exp)
    assert found["probe"] == found["cross_transfer"] == "inconclusive" and claims(exp) == []


@pytest.mark.hub
def test_a_model_that_knows_its_facts_rejects_wrong_answers(db):
    exp = db.ingest("smollm2-135m-instruct", known_facts(), attention="none")
    exp.analyze()
    found = verdicts(exp)
    assert (found["knowledge"], found["probe"], found["rejection"]) == ("seen", "seen", "rejects")
    [(low,)] = exp.sql("select low from findings where finding = 'rejection'").fetchall()
    states = exp.states().isel(layer=slice(15, None)).astype(float).compute()
    moves = states - states.sel(run="query")
    moves /= np.sqrt((moves**2).sum("unit"))
    right, wrong = ((moves.sel(run=r) * moves.sel(run="control")).sum("unit") for r in PAIR)
    assert 0 < low < (wrong - right).mean()
