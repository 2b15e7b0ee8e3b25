"""Projections of several layers and of pooled states, against plain passes."""

import shutil

import numpy as np
import plain_tokens as plain
import pytest
from plain_tokens import assert_close, at, keys_of, matching

import fcdb
from fcdb import errors
from fcdb.store import gather

no_catalog = plain.no_catalog
DIRECTION = np.random.default_rng(0).normal(size=32).astype(np.float32)
REPLY = "span = 'assistant_4'"  # A third of the chats lack it.
LIGHT = {"method": "mass_mean", "permutations": 0, "quiet": True}


@pytest.fixture(scope="module")
def source(tmp_path_factory, llama_folder):
    db = fcdb.open(tmp_path_factory.mktemp("projecting") / "db")
    return db.ingest(llama_folder, plain.chats(), name="e", partition_tokens=256, quiet=True)


@pytest.fixture(scope="module")
def tokens(source, llama):
    return plain.plain_tokens(source, llama[0])


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    monkeypatch.setattr(gather, "LAZY_CHUNK_BYTES", 7 * 32 * 4)


@pytest.fixture
def exp(source, tmp_path):
    return fcdb.open(shutil.copytree(source.path.parent, tmp_path / "db"))["e"]


@pytest.mark.parametrize("save", [True, False])
def test_each_layer_is_scored_with_its_own_probe(exp, tokens, save):
    exp.probe("topic", layers=[1, 2], **LIGHT)
    rows = exp.project("probe:topic", layers="1:3", save=save).df()
    assert sorted(rows.layer.unique()) == [1, 2]
    for layer, own in rows.groupby("layer"):
        stored = f"SELECT weights, intercept FROM directions WHERE layer = {layer}"
        weights, intercept = exp.sql(stored).fetchall()[-1]
        assert keys_of(own) == keys_of(tokens[tokens.position > 0])
        assert_close(own.score, at(matching(tokens, own), layer) @ weights + intercept)
    assert ("projections" in exp.info()["results"]) == save


def test_a_current_layer_is_kept_and_a_faulty_call_stores_none(exp, snapshot):
    exp.probe("topic", layers=[1, 2], **LIGHT)
    before = snapshot(exp.path)
    with pytest.raises(errors.NotFoundError, match="has the layers"):
        exp.project("probe:topic", layers=[1, 3])
    with pytest.raises(errors.UsageError, match="either"):
        exp.project("probe:topic", 1, layers=[2])
    assert snapshot(exp.path) == before
    exp.project("probe:topic", 1)
    [file] = exp.path.glob("results/projections/*.parquet")
    written = file.stat().st_mtime_ns
    exp.project("probe:topic", layers=[1, 2])
    assert file.stat().st_mtime_ns == written


@pytest.mark.parametrize("readout", [None, "max", "first", "last"])
def test_a_pooled_state_is_scored_for_each_run(exp, tokens, readout):
    rows = exp.project(DIRECTION, layers=[1, 2], readout=readout, over=REPLY, name="p").df()
    assert len(rows) == 2 * 24 and rows.score.isna().sum() == 2 * 8
    pool = {None: np.mean, "max": np.max}.get(readout)
    for query_id, own in tokens[tokens.span == "assistant_4"].groupby("query_id"):
        got, end = rows[rows.query_id == query_id].sort_values("layer"), -(readout == "last")
        states = np.stack(own.state)[:, 1:3]
        assert_close(got.score, (pool(states, 0) if pool else states[end]) @ DIRECTION)
        assert got.position.dropna().tolist() == ([] if pool else [own.position.iloc[end]] * 2)


def test_readouts_need_no_tokens_and_have_names_of_their_own(db, llama, llama_folder, cli):
    options = {"attention": "none", "layers": [1, 2], "quiet": True}
    whole = db.ingest(llama_folder, plain.pairs(), name="whole", **options)
    exp = db.ingest(llama_folder, plain.pairs(), name="e", tokens="last,mean", **options)
    call = ("project", "e", "--db", db.path, "--unit", 3, "--layers", ":", "--readout")
    assert [cli(*call, readout)[0] for readout in ("last", "mean")] == [0, 0]
    rows = exp.sql("FROM projections WHERE layer = 2").df()
    assert set(rows.projection) == {"unit:3/last", "unit:3/mean"}
    tokens, lasts = plain.plain_tokens(whole, llama[0]), rows[rows.projection == "unit:3/last"]
    assert keys_of(lasts) == keys_of(tokens.groupby(["query_id", "run"]).tail(1))
    assert_close(lasts.score, at(matching(tokens, lasts), 2)[:, 3])
    assert whole.project(unit=3, layer=1, readout="mean", where="false").df().empty
    with pytest.raises(errors.UsageError, match="`over"):
        whole.project(unit=3, layer=1, readout="mean", where="position > 1")


def test_a_pooled_projection_goes_stale_with_the_labels_of_its_tokens(exp, tokens):
    exp.annotate([{"id": "c00", "position": 2, "is_key": True}])
    exp.project(unit=0, layer=1, over="is_key")
    exp.annotate([{"id": "c01", "position": 3, "is_key": True}])
    assert exp.info()["results"] == {"projections": "stale"}
    rows = exp.project(unit=0, layer=1, over="is_key").df().dropna(subset="score")
    assert_close(rows.score, at(matching(tokens, rows.assign(position=[2, 3])), 1)[:, 0])
