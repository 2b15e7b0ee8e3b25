"""Copies, drops and cleaning in a bucket. FCDB_TEST_MINIO=minio runs these on a real MinIO."""

import itertools

import numpy as np
import pandas as pd
import pytest
import scanned
from bucket_fixtures import FIXTURES

import fcdb
from fcdb.errors import FcdbError, StoreError, UsageError
from fcdb.store.folder import ExperimentFolder

QUIET = {"quiet": True}
TEXTS = ["The dose is safe with the loan of the car.", "A loan is not a dose.", "North."]
OPTIONS = {"sites": "resid", "attention": "none", "partition_tokens": 16}

endpoint, s3, network, bucket = FIXTURES


@pytest.fixture
def source(db):
    exp = scanned.ingest(db, "texts", queries=TEXTS[:2], **OPTIONS)
    exp.save("notes", pd.DataFrame({"n": [1]}))
    return exp


def test_there_and_back_again(source, db, bucket, network, tmp_path, snapshot):
    url = bucket.url
    there = source.copy_to(url, **QUIET)
    assert there.info()["results"] == {"notes": "current"}
    back = there.copy_to(tmp_path / "back", **QUIET)
    assert sorted(snapshot(back.path).values()) == sorted(snapshot(source.path).values())
    _, requests = network.count(lambda: source.copy_to(url, **QUIET))
    assert all("/.locks/" in each.path for each in requests if each.method not in ("GET", "HEAD"))

    scanned.ingest(db, "texts", queries=TEXTS, **OPTIONS)
    part = source.copy_to(url, **QUIET).copy_to(tmp_path / "part", layers=1, **QUIET)
    exported = pd.read_parquet(there.export(tmp_path / "out.parquet", layers=1, **QUIET))
    np.testing.assert_array_equal(np.stack(exported.layer_1), source.token_states(1))
    np.testing.assert_array_equal(part.token_states(), source.token_states(1))
    assert bucket.name.encode() not in (tmp_path / "out.parquet").read_bytes()
    with pytest.raises(UsageError, match="starts a URL"):
        source.export(f"{url}/out.parquet")


def test_a_broken_copy_or_drop_is_finished_or_cleaned(source, bucket, network, monkeypatch):
    monkeypatch.setenv("FCDB_LEASE_SECONDS", "3")  # Cleaning waits to see a renewal.
    database = fcdb.open(bucket.url)
    for key in ("mine/notes.txt", "lenses/mine.txt"):
        bucket.put(key, b"Mine")
    with pytest.raises(StoreError, match="is not an experiment"):
        source.copy_to(database, name="mine")
    network.fault = lambda _, path: "forbidden" if path.endswith("/manifest.json") else None
    for name in ("resumed", "abandoned"):
        with pytest.raises(FcdbError):
            source.copy_to(database, name=name, **QUIET)
    network.fault = lambda *_: None
    assert database.experiments == []

    resumed, requests = network.count(lambda: source.copy_to(database, name="resumed", **QUIET))
    assert not [each for each in requests if "/hidden/c/" in each.path]
    assert [each.path.name for each in database.clean(**QUIET)] == ["abandoned"]

    resumed.dataset().compute()  # The cache now has shards that a drop is about to replace.
    network.fault = lambda method, path: method == "PUT" and "/commits/" in path and "forbidden"
    with pytest.raises(FcdbError):
        resumed.drop(layers=[0, 1], **QUIET)
    network.fault = lambda *_: None
    np.testing.assert_array_equal(resumed.token_states(2), source.token_states(2))
    assert resumed.drop(**QUIET) > 0 and database.verify(**QUIET) == []
    assert resumed.info()["results"] == {"notes": "current"}

    database.remove("resumed")
    with ExperimentFolder(database.path, "new").lock():
        assert database.clean(**QUIET) == []
    assert [each.kind for each in database.clean(**QUIET)] == ["unused lens"]
    left = [key for key in bucket.listing() if "/" in key and not key.startswith(".locks")]
    assert left == ["lenses/mine.txt", "mine/notes.txt"]


def test_a_drop_that_is_cut_off_while_it_deletes_an_array_frees_it_later(db, bucket, network):
    options = OPTIONS | {"sites": "resid,mlp_out"}
    exp = scanned.ingest(db, "texts", queries=TEXTS, **options).copy_to(bucket.url, **QUIET)
    deletes = itertools.count()
    network.fault = lambda method, _: method in ("POST", "DELETE") and next(deletes) and "forbidden"
    with pytest.raises(FcdbError):
        exp.drop(sites="mlp_out", **QUIET)
    network.fault = lambda *_: None
    exp.drop(**QUIET)
    assert not [key for key in bucket.listing() if "mlp_out" in key]


def test_an_experiment_is_not_put_in_another_nor_removed_with_it(source, db, bucket, llama_folder):
    there = source.copy_to(bucket.url, **QUIET)
    for inside in (str(source.path), str(there.path)):
        with pytest.raises(UsageError, match="is an experiment"):
            source.copy_to(inside, **QUIET)
        with pytest.raises(UsageError, match="is an experiment"):
            fcdb.open(inside).ingest(llama_folder, TEXTS, **QUIET)
    source.copy_to(f"{there.path}/deeper", **QUIET)
    bucket.download(source.path / "downloaded")
    for database in (db, fcdb.open(bucket.url)):
        with pytest.raises(StoreError, match="holds another experiment"):
            database.remove("texts")
    fcdb.open(f"{there.path}/deeper").remove("texts")
    fcdb.open(bucket.url).remove("texts")
    assert not [key for key in bucket.listing() if key.startswith("texts/")]


def test_cleaning_writes_nothing_where_there_is_no_database(bucket):
    bucket.put("mine/notes.txt", b"Mine")
    assert fcdb.open(bucket.url).clean(**QUIET) == [] and bucket.listing() == ["mine/notes.txt"]
