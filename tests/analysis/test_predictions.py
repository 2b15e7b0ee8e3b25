"""`predictions`, from stored states and during an ingest, against plain transformers passes."""

import json
import os
import shutil

import numpy as np
import plain_tokens as plain
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from plain_predictions import assert_has_tokens, assert_near, assert_predictions
from pretend_gpu import PretendGpus

import fcdb
from fcdb.analysis.predictions import distributions, from_states
from fcdb.errors import NonFiniteError, NotFoundError, NotStoredError, UsageError
from fcdb.ingest import predicting
from fcdb.model.device_lens import DeviceLens

PAIRS = plain.pairs()
SMALL = {"name": "e", "partition_tokens": 64, "attention": "none", "quiet": True}


def table(exp):
    return exp.sql("SELECT * EXCLUDE (experiment) FROM predictions").df()


def assert_whole_table(exp, model, top_k=5):
    assert exp.info()["results"]["predictions"] == "current"
    assert_has_tokens(exp, rows := table(exp))
    assert_predictions(exp, rows, model, top_k)


@pytest.fixture(scope="module")
def _pairs(tmp_path_factory, llama_folder):
    db = fcdb.open(tmp_path_factory.mktemp("pairs") / "db")
    exp = db.ingest(llama_folder, PAIRS, layers=[1, -1], **SMALL)
    assert any(partition.needs for partition in exp.folder.partitions())
    return db


@pytest.fixture
def exp(_pairs, tmp_path):
    """Pairs whose header is stored in the first of several partitions."""
    return fcdb.open(shutil.copytree(_pairs.path, tmp_path / "copy"))["e"]


@pytest.fixture
def n_computed(monkeypatch):
    """A list that gains the number of tokens whenever logits are computed on the host."""
    counts = []

    def counting(lens, states, *others):
        counts.append(len(states))
        return distributions.predict(lens, states, *others)

    for module in (from_states, predicting):
        monkeypatch.setattr(module, "predict", counting)
    return counts


@given(st.integers(1, 900), st.integers(1, 12), st.integers(0, 99))
def test_a_summary_equals_sorting_the_whole_distribution(n_vocab, top_k, seed):
    rng, top_k = np.random.default_rng(seed), min(top_k, n_vocab)
    logits = (rng.permutation(3 * n_vocab) / n_vocab * 9 + 50).reshape(3, -1).astype(np.float32)
    ids, logprobs = rng.integers(n_vocab, size=3), torch.tensor(logits).double().log_softmax(1)
    order = logprobs.argsort(1, descending=True)
    expected = [
        logprobs[range(3), ids],
        order.argsort(1)[range(3), ids] + 1,
        torch.special.entr(logprobs.exp()).sum(1),
        order[:, :top_k],
        logprobs.gather(1, order[:, :top_k]),
    ]
    for xp in (np, torch):
        got = distributions.summarise(xp.asarray(logits.copy()), xp.asarray(ids), top_k, xp)
        for field, wanted in zip(got, expected, strict=True):
            assert_near(np.asarray(field), wanted.numpy())


def test_predictions_match_plain_passes_and_compute_each_stored_token_once(
    exp, llama, n_computed, monkeypatch
):
    sizes = {"TILE_LOGITS": 1, "MIN_TILE_TOKENS": 7, "VOCABULARY_BLOCK": 100, "STRIP_LOGITS": 2000}
    for name, size in sizes.items():
        monkeypatch.setattr(distributions, name, size)
    rows = exp.predictions()
    assert_predictions(exp, rows, llama[0])
    assert_whole_table(exp, llama[0])
    assert rows.query_id.unique().tolist() == [query["id"] for query in PAIRS]
    tokens = exp.sql("SELECT query_id, run, position, token_id, text FROM tokens").df()
    assert len(rows.merge(tokens)) == len(tokens)
    vocabulary = exp.load_lens().vocabulary
    assert rows.top_texts[9] == [vocabulary[n] for n in rows.top_token_ids[9]]
    [(n_firsts,)] = exp.sql("SELECT count(DISTINCT path_starts[1]) FROM runs").fetchall()
    n_stored = sum(partition.size.token for partition in exp.folder.partitions())
    assert exp.predictions().equals(rows) and sum(n_computed) == n_stored - n_firsts


@pytest.mark.parametrize("family", ["gemma2", "gpt2", "granite"])
def test_softcaps_layer_norms_and_scales_on_every_route(db, family):
    model, tokenizer = tiny.make_model(family)
    options = SMALL | {"tokenizer": tokenizer}
    exp = db.ingest(model, plain.texts(4), layers=-1, **options)
    assert_predictions(exp, exp.predictions(), model)
    with PretendGpus() as gpus:
        on_gpu = tiny.make_model(family)[0].to("cuda")
        options |= {"name": "gpu", "predictions": True}
        exp = db.ingest(on_gpu, plain.texts(4), layers=1, **options)
        assert gpus.peak[gpus.devices[0]]
    assert_whole_table(exp, model)


def test_a_selection_is_never_stored(exp, llama):
    selections = [
        ({"where": "segment = 'answer'"}, "segment = 'answer'"),
        ({"where": "query_id = 'drug'", "run": "correct"}, "query_id = 'drug' AND run = 'correct'"),
        ({"run": "contrast"}, "run = 'contrast'"),
    ]
    for is_stored in (False, True):
        for options, condition in selections:
            assert_has_tokens(exp, rows := exp.predictions(**options), condition)
            assert_predictions(exp, rows, llama[0])
        assert exp.predictions(where="false").empty
        assert_has_tokens(exp, exp.predictions(save=False))
        assert ("predictions" in exp.info()["results"]) == is_stored
        exp.predictions()
    assert_predictions(exp, exp.predictions(top_k=7, run="query"), llama[0], top_k=7)
    assert_whole_table(exp, llama[0])
    with pytest.raises(NotFoundError, match="no run 'other'"):
        exp.predictions(run="other")


def test_the_table_keeps_the_largest_top_k_as_it_grows(exp, llama, llama_folder, n_computed):
    exp.predictions(top_k=2), exp.predictions(top_k=8)
    assert_predictions(exp, exp.predictions(top_k=3), llama[0], top_k=3)
    more = {"id": "more", "prompt": tiny.HEADER + "Snow is", "correct": "cold", "incorrect": "hot"}
    fcdb.open(exp.path.parent).ingest(llama_folder, [*PAIRS, more], layers=[1, -1], **SMALL)
    assert exp.info()["coverage"]["predictions"] == (len(PAIRS), len(PAIRS) + 1)
    with pytest.warns(UserWarning, match=r"covers 6 of 7 queries.*predictions\(top_k=8\)"):
        table(exp)
    n_computed.clear()
    exp.predictions()
    assert len(n_computed) == 1
    assert_whole_table(exp, llama[0], top_k=8)


def test_the_columns_work_in_conditions_and_probes(db, llama_folder):
    exp = db.ingest(llama_folder, plain.texts(30), layers=[1, -1], **SMALL)
    rows = exp.predictions()
    unlikely = rows[rows.logprob < -8]
    hits = exp.top(np.ones(32), layer=1, k=1000, where="logprob < -8")
    assert len(hits) > 0 and set(plain.keys_of(hits)) <= set(plain.keys_of(unlikely))
    assert plain.keys_of(exp.predictions(where="logprob < -8")) == plain.keys_of(unlikely)
    assert exp.probe("entropy", layers=1, permutations=0).task == "regression"


@pytest.mark.parametrize("stored", [{"layers": 1}, {"tokens": "last"}, {"sites": "mlp_out"}])
def test_an_ingest_fills_the_table_without_the_last_layer(db, llama, llama_folder, stored):
    exp = db.ingest(llama_folder, PAIRS[:2], **SMALL, **stored)
    with pytest.raises(NotStoredError, match=r"last layer.*predictions=True"):
        exp.predictions()
    before = exp.manifest
    db.ingest(llama_folder, PAIRS, predictions=True, **SMALL, **stored)
    assert exp.manifest == before
    assert_whole_table(exp, llama[0])
    assert_predictions(exp, exp.predictions(top_k=2), llama[0], top_k=2)
    with pytest.raises(NotStoredError, match="keeps 5 top tokens"):
        exp.predictions(top_k=6)


def test_predictions_leave_the_stored_states_as_they_are(exp, db, llama_folder):
    other = db.ingest(llama_folder, PAIRS, layers=1, predictions=True, **SMALL)
    plain.assert_close(other.token_states(1).values, exp.token_states(1).values)


def test_texts_of_one_token_have_only_nulls(db):
    model, tokenizer = tiny.make_model("gpt2")
    exp = db.ingest(model, ["a", "b"], tokenizer=tokenizer, predictions=True, **SMALL)
    assert exp.predictions().logprob.isna().tolist() == [True, True]
    assert exp.predictions(top_k=6).logprob.isna().tolist() == [True, True]


@pytest.mark.parametrize("victim", ["0000000000000000001.parquet", "000001.json"])
def test_an_interrupted_ingest_fills_only_what_is_missing(
    db, llama, llama_folder, n_computed, monkeypatch, victim
):
    def rename_or_fail(source, target, rename=os.replace):
        if str(target).endswith(victim):
            raise KeyboardInterrupt
        rename(source, target)

    options = SMALL | {"layers": 1, "predictions": True}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "replace", rename_or_fail)
        db.ingest(llama_folder, PAIRS, **options)
    exp = db["e"]
    assert_has_tokens(exp, table(exp).merge(exp.sql("SELECT query_id FROM queries").df()))
    with pytest.warns(UserWarning, match="unfinished"):
        assert_has_tokens(exp, exp.predictions())
    n_missing = len(exp.folder.partitions()) - len(list(exp.path.glob("results/*/*.parquet")))
    n_computed.clear()
    db.ingest(llama_folder, PAIRS, **options)
    db.ingest(llama_folder, PAIRS, **options)
    assert len(n_computed) == n_missing
    assert_whole_table(exp, llama[0])
    assert db.verify(quiet=True) == []


@pytest.mark.parametrize("has_room", [True, False])
def test_a_gpu_computes_the_logits_if_it_has_room(
    db, llama, llama_folder, n_computed, monkeypatch, has_room
):
    def without_room(*arguments):
        room = dict(gpus.capacity)
        gpus.leave_free(0)
        lens, gpus.capacity = DeviceLens(*arguments), room
        return lens

    if not has_room:
        monkeypatch.setattr(predicting, "DeviceLens", without_room)
    with PretendGpus() as gpus:
        db.ingest(llama_folder, PAIRS[:2], layers=1, **SMALL)
        exp = db.ingest(llama_folder, PAIRS, layers=1, predictions=True, **SMALL)
    assert bool(n_computed) != has_room
    assert_whole_table(exp, llama[0])


def test_a_non_finite_last_state_is_refused(db):
    model, tokenizer = tiny.make_model(tie_word_embeddings=False)
    texts = ["The 7 is", "The longest text, with which the model is checked"]
    with torch.no_grad():
        model.model.embed_tokens.weight[tokenizer.convert_tokens_to_ids("7")] = torch.nan
    # Only the last token's embedding is stored, and that is finite.
    options = SMALL | {"tokenizer": tokenizer, "layers": 0, "tokens": "last", "predictions": True}
    with pytest.raises(NonFiniteError, match=r"Layer 3 .* query 'q00"):
        db.ingest(model, texts, **options)
    assert db["e"].info()["n_stored"] == 0


def test_a_cluster_is_refused(db, llama_folder):
    with pytest.raises(UsageError, match="does not work with `scheduler`"):
        db.ingest(llama_folder, ["It is"], predictions=True, scheduler="unused")


def test_the_command_needs_no_torch(exp, cli, python):
    code = "import sys, fcdb; fcdb.open(sys.argv[1])['e'].predictions(); print(*sys.modules)"
    assert "torch" not in python(code, exp.path.parent).split()
    code, printed, _ = cli("predictions", "--db", exp.path.parent, "--top-k", 2)
    assert code == 0 and "top_texts" in printed and "mean logprob" in printed
    _, printed, _ = cli("predictions", "--db", exp.path.parent, "--format", "json")
    rows = json.loads(printed)
    assert rows[0]["rank"] is None and rows[1]["top_texts"] == exp.predictions().top_texts[1]


def test_the_error_names_the_extension_that_stores_the_last_layer(db, llama, llama_folder):
    exp = db.ingest(llama_folder, PAIRS, layers=1, **SMALL)
    with pytest.raises(NotStoredError, match=r"`extend` with `layers=.?-1"):
        exp.predictions()
    exp.extend(layers=[-1], quiet=True)
    exp.predictions()
    exp.drop(layers=[-1], quiet=True)
    assert_whole_table(exp, llama[0])
