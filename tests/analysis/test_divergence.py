"""`divergence` against plain transformers passes, and probes that are tested on another model."""

import shutil

import numpy as np
import plain_tokens as plain
import pytest
import tiny
import torch
from plain_predictions import assert_divergences, assert_has_tokens

import fcdb
from fcdb.errors import NotApplicableError, NotStoredError, SettingsMismatchError, UsageError

TEXTS = [row | {"text": tiny.HEADER + row["text"]} for row in plain.texts(34)]
LIGHT = {"layers": 1, "permutations": 0, "quiet": True}


def ingest(db, name, model, rows, **options):
    options = {"layers": [1, -1], "partition_tokens": 64, "quiet": True} | options
    return db.ingest(model[0], rows, tokenizer=model[1], name=name, **options)


def table(exp):
    return exp.sql("SELECT * EXCLUDE (experiment) FROM divergences").df()


@pytest.fixture(scope="module")
def tuned():
    model, tokenizer = tiny.make_model("llama")
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.02 * torch.randn_like(weight)
    return model, tokenizer


@pytest.fixture(scope="module")
def _both(tmp_path_factory, llama, tuned):
    db = fcdb.open(tmp_path_factory.mktemp("both") / "db")
    ingest(db, "base", llama, TEXTS[:30])
    ingest(db, "tuned", tuned, TEXTS[2:33][::-1], partition_tokens=100)
    return db


@pytest.fixture
def db(_both, tmp_path):
    """A model and its fine-tune, on overlapping texts that lie in different partitions."""
    return fcdb.open(shutil.copytree(_both.path, tmp_path / "db"))


def test_divergences_match_plain_passes(db, llama, tuned, capsys):
    rows, base = db.divergence("base", "tuned"), db["base"]
    assert rows.attrs == {"n_queries": 28, "n_only_in_first": 2, "n_only_in_second": 3}
    assert "3 queries that only 'tuned' has are left out" in capsys.readouterr().err
    assert rows.kl.mean() > 0.01 and set(table(base).other_experiment) == {"tuned"}
    for found in (rows, table(base)):
        assert_has_tokens(base, found, "query_id >= 't02'")
        assert_divergences(base, found, llama[0], tuned[0])


def test_each_side_has_its_own_lens_with_its_softcap(db, llama):
    capped = tiny.make_model("gemma2", hidden_size=16, num_hidden_layers=2)
    ingest(db, "capped", capped, TEXTS[:3])
    assert_divergences(db["capped"], db.divergence("capped", "base"), capped[0], llama[0])


def test_pairs_are_compared_on_the_runs_that_both_have(db, llama, tuned):
    pairs = ingest(db, "p", llama, plain.pairs())
    ingest(db, "q", tuned, plain.pairs())
    with pytest.raises(SettingsMismatchError, match=r"run 'control'.*control=False"):
        db.divergence("p", "q")
    assert_has_tokens(pairs, db.divergence("p", "q", run="correct"), "run = 'correct'")
    ingest(db, "r", tuned, plain.pairs(), control=False)
    assert_has_tokens(pairs, rows := db.divergence("p", "r"), "run <> 'control'")
    assert_divergences(pairs, rows, llama[0], tuned[0])


def test_a_selection_is_never_stored(db, llama, tuned):
    base, where = db["base"], "position > 30 AND query_id < 't09'"
    for is_stored in (False, True):
        rows = db.divergence("base", "tuned", where=where)
        assert_has_tokens(base, rows, f"{where} AND query_id >= 't02'")
        assert_divergences(base, rows, llama[0], tuned[0])
        assert db.divergence("base", "tuned", where="false").empty
        whole = db.divergence("base", "tuned", save=False)
        assert ("divergences" in base.info()["results"]) == is_stored
        db.divergence("base", "tuned")
    assert len(table(base)) == len(whole)
    assert len(db.divergence("base", "tuned", where="kl > 0.1")) == (whole.kl > 0.1).sum() > 0


def test_the_rows_follow_both_experiments(db, llama, tuned):
    base = db["base"]
    db.divergence("base", "tuned")
    for grown in (("base", llama, TEXTS), ("tuned", tuned, [*TEXTS[2:33][::-1], TEXTS[0]])):
        ingest(db, *grown, partition_tokens=None)
        assert base.info()["results"] == {"divergences": "stale"}
        with pytest.warns(UserWarning, match=r"db.divergence\(first='base', second='tuned'\)"):
            table(base)
        db.divergence("base", "tuned")
        assert base.info()["results"] == {"divergences": "current"}
    assert table(base).query_id.nunique() == 32
    db["tuned"].copy_to(db, name="twin", quiet=True)
    db.divergence("base", "twin")
    db.remove("tuned")
    assert set(table(base).other_experiment) == {"twin"}


def test_what_cannot_be_compared_is_refused(db, tuned):
    changed = [TEXTS[0], TEXTS[1] | {"text": tiny.HEADER + "It was"}]
    ingest(db, "changed", tuned, changed)
    ingest(db, "bytes", tiny.make_model("gpt2"), TEXTS[:2])
    ingest(db, "shallow", tuned, TEXTS[:2], layers=1)
    ingest(db, "unrelated", tuned, ["It is"])
    refusals = {
        "changed": (SettingsMismatchError, r"different tokens .* query 't01', from position \d\d"),
        "bytes": (SettingsMismatchError, "different vocabularies"),
        "shallow": (NotStoredError, "last layer of 'shallow'"),
        "unrelated": (NotApplicableError, "no query with the same id"),
        "base": (UsageError, "two different experiments"),
    }
    for other, (error, message) in refusals.items():
        with pytest.raises(error, match=message):
            db.divergence("base", other)
    assert db["base"].info()["results"] == {}
    assert set(db.divergence("base", "changed", where="query_id = 't00'").query_id) == {"t00"}


def test_a_probe_of_divergences_can_choose_the_other_experiment(db, cli):
    db.divergence("base", "tuned")
    alone = db["base"].probe("kl", **LIGHT)
    ingest(db, "third", tiny.make_model("llama", seed=1), TEXTS)
    code, printed, _ = cli("divergence", "base", "third", "--db", db.path)
    assert code == 0 and "kl_reverse" in printed and "mean kl" in printed
    with pytest.raises(UsageError, match="several values"):
        db["base"].probe("kl", name="both", **LIGHT)
    chosen = db["base"].probe("kl", name="one", where="other_experiment = 'tuned'", **LIGHT)
    assert (chosen.n, chosen.score.item()) == (alone.n, pytest.approx(alone.score.item()))


def test_a_probe_is_tested_on_another_model_only_on_request(db, tuned):
    base, options = db["base"], LIGHT | {"method": "mass_mean"}
    rng, words = np.random.default_rng(0), ["sun", "car", "loan", "dose", "river"]
    rows = [{"text": " ".join(rng.choice(words, 5)), "topic": "ab"[n % 2]} for n in range(40)]
    test = ingest(db, "test", tuned, rows)
    with pytest.raises(SettingsMismatchError, match="allow_other_model=True"):
        base.probe("topic", test="test", **options)
    result = base.probe("topic", test="test", allow_other_model=True, **options)
    [(weights, intercept)] = base.sql(
        "SELECT weights, intercept FROM directions WHERE class = 'b'"
    ).fetchall()
    states = test.states("last").sel(layer=1).squeeze()
    is_right = (states.values @ weights + intercept > 0) == (states.topic.values == "b")
    assert result.score.item() == pytest.approx(is_right.mean())
    assert result.test_model == test.manifest.model and "another model" in result.notes[0]
    assert base.sql("SELECT test_model FROM column_probes").fetchall() == [(result.test_model,)]


def test_another_tokenizer_keeps_shared_texts_in_their_fold(db):
    base, options = db["base"], LIGHT | {"allow_other_model": True}
    ingest(db, "bytes", tiny.make_model("gpt2"), TEXTS[:30])
    result = base.probe("topic", test="bytes", **options)
    assert any(note.startswith("30 test rows share a text") for note in result.notes)
    ingest(db, "narrow", tiny.make_model(hidden_size=16), TEXTS)
    with pytest.raises(SettingsMismatchError, match="32 and 16 units"):
        base.probe("topic", test="narrow", **options)
    with pytest.raises(UsageError, match="need `test`"):
        base.probe("topic", **options)
