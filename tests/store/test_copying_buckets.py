"""Copies, drops and cleaning in a bucket. FCDB_TEST_MINIO=minio runs these on a real MinIO."""

import os
import uuid

import buckets
import numpy as np
import pandas as pd
import pytest
import scanned

import fcdb
from fcdb.errors import FcdbError, StoreError, UsageError
from fcdb.store.folder import ExperimentFolder

QUIET = {"quiet": True}
TEXTS = ["The dose is safe with the loan of the car.", "A loan is not a dose.", "North."]
OPTIONS = {"sites": "resid", "attention": "none", "partition_tokens": 16}


@pytest.fixture(scope="module")
def endpoint():
    with buckets.s3() as address:
        yield address


@pytest.fixture(scope="module")
def s3(endpoint):
    return buckets.admin(endpoint)


@pytest.fixture(autouse=True)
def network(endpoint, monkeypatch, tmp_path):
    for name in filter(buckets.is_provider_variable, list(os.environ)):
        monkeypatch.delenv(name)
    with buckets.serving(buckets.Network(endpoint)) as server:
        for name, value in buckets.environment(server.url, tmp_path / "cache").items():
            monkeypatch.setenv(name, value)
        yield server


@pytest.fixture
def bucket(s3):
    s3.create_bucket(Bucket=(name := f"b{uuid.uuid4().hex}"))
    return name


@pytest.fixture
def source(db):
    exp = scanned.ingest(db, "texts", queries=TEXTS[:2], **OPTIONS)
    exp.save("notes", pd.DataFrame({"n": [1]}))
    return exp


def keys(s3, bucket):
    listed = s3.list_objects_v2(Bucket=bucket).get("Contents", [])
    return {entry["Key"] for entry in listed if "/.locks/" not in entry["Key"]}


def test_there_and_back_again(source, db, bucket, network, tmp_path, snapshot):
    url = f"s3://{bucket}/db"
    there = source.copy_to(url, **QUIET)
    assert there.info()["results"] == {"notes": "current"}
    back = there.copy_to(tmp_path / "back", **QUIET)
    assert [*snapshot(back.path).values()] and (
        sorted(snapshot(back.path).values()) == sorted(snapshot(source.path).values())
    )
    _, requests = network.count(lambda: source.copy_to(url, **QUIET))
    assert all("/.locks/" in each.path for each in requests if each.method not in ("GET", "HEAD"))

    scanned.ingest(db, "texts", queries=TEXTS, **OPTIONS)
    part = source.copy_to(url, **QUIET).copy_to(f"{url}2", layers=1, **QUIET)
    exported = pd.read_parquet(part.export(tmp_path / "out.parquet", **QUIET))
    np.testing.assert_array_equal(np.stack(exported.layer_1), source.token_states(1))
    assert bucket.encode() not in (tmp_path / "out.parquet").read_bytes()
    with pytest.raises(UsageError, match="starts a URL"):
        source.export(f"{url}/out.parquet")


def test_a_broken_copy_is_hidden_and_resumes_or_is_cleaned(source, s3, bucket, network):
    database = fcdb.open(f"s3://{bucket}/db")
    for key in ("db/mine/notes.txt", "db/lenses/mine.txt"):
        s3.put_object(Bucket=bucket, Key=key, Body=b"Mine")
    with pytest.raises(StoreError, match="is not an experiment"):
        source.copy_to(database, name="mine")
    before = keys(s3, bucket)
    network.fault = lambda _, path: "forbidden" if path.endswith("/manifest.json") else None
    for name in ("resumed", "abandoned"):
        with pytest.raises(FcdbError):
            source.copy_to(database, name=name, **QUIET)
    network.fault = lambda *_: None
    assert database.experiments == []

    resumed, requests = network.count(lambda: source.copy_to(database, name="resumed", **QUIET))
    assert not [each for each in requests if "/hidden/c/" in each.path]
    assert [each.path.name for each in database.clean(**QUIET)] == ["abandoned"]
    assert database.verify(**QUIET) == []
    np.testing.assert_array_equal(resumed.states(), source.states())

    database.remove("resumed")
    with ExperimentFolder(database.path, "new").lock():
        assert database.clean(**QUIET) == []
    assert [each.kind for each in database.clean(**QUIET)] == ["unused lens"]
    assert keys(s3, bucket) >= before
    assert not [key for key in keys(s3, bucket) - before if key.count("/") > 1]


def test_a_broken_drop_is_read_past_the_cache_and_finished(source, bucket, network):
    database = fcdb.open(f"s3://{bucket}/db")
    exp, expected = source.copy_to(database, **QUIET), source.token_states(2).values
    exp.dataset().compute()
    network.fault = lambda method, path: method == "PUT" and "/commits/" in path and "forbidden"
    with pytest.raises(FcdbError):
        exp.drop(layers=[0, 1], **QUIET)
    network.fault = lambda *_: None
    np.testing.assert_array_equal(exp.token_states(2), expected)

    assert exp.drop(**QUIET) > 0 and database.verify(**QUIET) == []
    assert exp.info()["results"] == {"notes": "current"}
    scanned.ingest(database, "texts", queries=TEXTS, layers="2:", **OPTIONS)
    np.testing.assert_array_equal(exp.token_states(2)[: len(expected)], expected)
