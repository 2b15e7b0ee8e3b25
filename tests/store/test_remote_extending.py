"""`extend` and `annotate` in a bucket. FCDB_TEST_MINIO=minio runs these on a real MinIO."""

import itertools

import pytest
import tiny
import xarray as xr
from bucket_fixtures import FIXTURES

import fcdb
from fcdb.store.folder import ExperimentFolder

endpoint, s3, network, bucket = FIXTURES
TEXTS = [tiny.HEADER + query["prompt"] for query in tiny.QUERIES[:4]]
SMALL = {"partition_tokens": 32, "quiet": True}


def test_an_interrupted_extension_in_a_bucket_equals_a_whole_capture(
    db, bucket, llama_folder, monkeypatch
):
    whole = db.ingest(llama_folder, TEXTS, layers=[1, 2], sites="resid,head_out", **SMALL)
    remote = fcdb.open(bucket.url)
    exp = remote.ingest(llama_folder, TEXTS, name="e", layers=1, **SMALL)
    shards = {key: bucket.get(key) for key in bucket.listing() if "/c/" in key}
    commit, n_commits = ExperimentFolder.commit, itertools.count()

    def failing(*arguments):
        if next(n_commits) >= 1:
            raise KeyboardInterrupt
        commit(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ExperimentFolder, "commit", failing)
        exp.extend(layers=2, quiet=True)
    assert exp.states().layer.values.tolist() == [1]
    exp.extend(layers=2, quiet=True).extend(sites="head_out", quiet=True)
    xr.testing.assert_allclose(exp.dataset(), whole.dataset(), rtol=1e-4, atol=1e-4)
    assert shards == {key: bucket.get(key) for key in shards}
    assert remote.verify(quiet=True) == []


def test_labels_in_a_bucket_and_in_its_copies(db, bucket, llama_folder):
    local = db.ingest(llama_folder, TEXTS, name="e", layers=1, **SMALL)
    exp = local.copy_to(bucket.url, quiet=True)
    for value in range(3):
        exp.annotate([{"id": "q001", "position": 2, "tag": value}], replace=True)
    exp.annotate([{"id": "q004", "topic": "last"}])
    exp.extend(layers=2, quiet=True)
    for each in (exp, exp.copy_to(db, quiet=True)):
        assert each.token_states(2, where="tag = 2").position.values.tolist() == [2]
        assert each.states(where="topic = 'last'")["query"].values.tolist() == ["q004"]
        assert each.sql("SELECT count(*) FROM label_history").fetchall() == [(2,)]
    assert len([key for key in bucket.listing() if key.endswith("-runs.parquet")]) == 1
    assert fcdb.open(bucket.url).verify(quiet=True) == db.verify(quiet=True) == []
