"""Outages of a bucket, on a clock that skips ahead. `bucket_checks.py` has ones that last 60 s."""

import json
import signal
import threading
import time
from collections import Counter
from types import SimpleNamespace

import buckets
import numpy as np
import pandas as pd
import pytest
import tiny
import xarray as xr
from bucket_fixtures import FIXTURES

import fcdb
from fcdb import errors
from fcdb.store.folder import ExperimentFolder
from fcdb.store.remote import outages, providers

OPTIONS = {"name": "tiny", "partition_tokens": 64, "quiet": True}
TEXTS = [query["prompt"] for query in tiny.QUERIES[:3]]
WAITING, RECOVERED = "Waiting for up to", "is answering again"

endpoint, s3, network, bucket = FIXTURES


@pytest.fixture(autouse=True)
def outage(network, monkeypatch):
    """Start an outage at the first request that `when` accepts.

    A minute passes each time that one request has failed once more. `then` is called at the end.
    """
    skipped = [0]
    clock = SimpleNamespace(monotonic=lambda: time.monotonic() + skipped[0])
    monkeypatch.setattr(outages, "time", clock)
    monkeypatch.setattr(outages, "LONGEST_PAUSE_SECONDS", 0.01)
    monkeypatch.setitem(providers.QUICK_RETRIES, "max_retries", 0)

    def start(kind="503", minutes=10, when=lambda *_: True, then=lambda: None):
        failures, before, lock = Counter(), skipped[0], threading.Lock()

        def fault(method, path):
            with lock:
                if max(failures.values(), default=0) >= minutes:
                    return None
                if not failures and not when(method, path):
                    return None
                failures[method, path] += 1
                skipped[0] = before + 60 * max(failures.values())
                if failures[method, path] == minutes:
                    then()
            if kind == "silent":
                time.sleep(1)
            return "drop" if kind == "silent" else kind

        network.fault = fault
        return failures

    return start


@pytest.fixture
def texts(bucket, db, llama_folder):
    return db.ingest(llama_folder, TEXTS, **OPTIONS).copy_to(bucket.url, quiet=True)


def is_delete(method, _):
    return method in ("POST", "DELETE")


@pytest.mark.parametrize(
    ("kind", "cause"),
    [("503", "SlowDown"), ("proxy", "HTTP 502"), ("drop", "failed"), ("cut", "failed")],
)
def test_an_ingest_waits_through_ten_minutes_and_says_so(
    bucket, outage, llama_folder, stored, capsys, kind, cause
):
    outage(kind, when=lambda method, path: method == "PUT" and "/hidden/c/" in path)
    remote = fcdb.open(bucket.url)
    capsys.readouterr()
    got = remote.ingest(llama_folder, tiny.QUERIES, **OPTIONS).dataset().compute()
    said = capsys.readouterr().err
    assert f"{bucket.url} is unavailable" in said and cause in said and RECOVERED in said
    assert buckets.KEY not in said
    xr.testing.assert_identical(got, stored["tiny"].dataset().compute())
    assert remote.verify(quiet=True) == []


def test_every_operation_waits(bucket, texts, db, outage, monkeypatch, tmp_path, capsys):
    def through_outage(action, **options):
        outage(**options)
        result = action()
        assert WAITING in capsys.readouterr().err
        return result

    def of(part):
        return lambda _, path: part in path

    monkeypatch.setenv("FCDB_CACHE_GB", "0")
    remote, notes = through_outage(lambda: fcdb.open(bucket.url)), pd.DataFrame({"x": [1, 2]})
    assert through_outage(lambda: remote.experiments, kind="drop") == ["tiny"]
    states = through_outage(lambda: texts.token_states(1).values, when=of("/hidden/c/"))
    np.testing.assert_array_equal(states, db["tiny"].token_states(1))
    for kind in ("503", "cut"):  # After a cut, the bucket has the lease but the writer has no word.
        save = lambda: texts.save("mine", notes, replace=True)  # noqa: E731
        through_outage(save, kind=kind, when=lambda method, _: method == "PUT")
    total = through_outage(lambda: texts.sql("SELECT sum(x) FROM mine").fetchall(), when=of("all."))
    assert total == [(3,)]
    back = through_outage(lambda: texts.copy_to(tmp_path / "back", quiet=True), when=of("/c/"))
    np.testing.assert_array_equal(back.token_states(1), states)
    assert through_outage(lambda: texts.drop(layers=[0], quiet=True), when=of("/c/")) > 0
    assert through_outage(lambda: remote.verify(quiet=True), when=of("/c/")) == []
    through_outage(lambda: remote.remove("tiny"), when=is_delete)
    assert not [key for key in bucket.listing() if key.startswith("tiny/")]


def test_timeouts_are_waited_through(bucket, outage, monkeypatch, capsys):
    monkeypatch.setenv("FCDB_TIMEOUT_SECONDS", "0.2")
    bucket.put("note", b"read")
    remote = fcdb.open(bucket.url)
    outage("silent", minutes=9)
    assert (remote.path / "note").read_bytes() == b"read"
    assert "it timed out" in capsys.readouterr().err


def test_refused_connections_are_waited_through(bucket, endpoint, monkeypatch, capsys):
    bucket.put("note", b"read")
    monkeypatch.setattr(outages, "NOTICE_SECONDS", 0)
    monkeypatch.setattr(outages, "REMINDER_SECONDS", 0)
    with buckets.serving(buckets.Network(endpoint)) as first:
        monkeypatch.setenv("AWS_ENDPOINT_URL", first.url)
        note = fcdb.open(bucket.url).path / "note"
        first.fault = lambda *_: "drop"  # For the connections that are still open.
    read, said = [], ""
    (reader := threading.Thread(target=lambda: read.append(note.read_bytes()))).start()
    while reader.is_alive() and "the connection was refused" not in said:
        reader.join(0.3)
        said += capsys.readouterr().err
    with buckets.serving(buckets.Network(endpoint, first.server_port)):
        reader.join()
    assert read == [b"read"]


def test_a_brief_fault_is_not_announced(bucket, network, capsys):
    faults = iter(["503", "drop"])
    network.fault = lambda *_: next(faults, None)
    assert fcdb.open(bucket.url).experiments == [] and capsys.readouterr().err == ""


def test_a_longer_outage_stops_an_ingest_once_and_the_next_call_waits_again(
    bucket, outage, llama_folder, stored
):
    remote = fcdb.open(bucket.url)
    failures = outage(minutes=100, when=lambda _, path: "/commits/" in path)
    with pytest.raises(errors.StoreError, match=r"cannot be reached \(HTTP 503.*is safe"):
        remote.ingest(llama_folder, tiny.QUERIES, **OPTIONS)
    assert 15 <= max(failures.values()) < 30  # Cleaning up does not wait as long again.
    bucket.take_lease("tiny")  # The lease could not be released, and this one runs out sooner.
    outage(when=lambda _, path: "/commits/" in path)
    got = remote.ingest(llama_folder, tiny.QUERIES, **OPTIONS).dataset().compute()
    xr.testing.assert_identical(got, stored["tiny"].dataset().compute())


@pytest.mark.parametrize("kind", ["proxy", "drop", "forbidden", "expired"])
def test_an_address_that_has_never_answered_is_not_waited_for(bucket, network, capsys, kind):
    asked = []
    network.fault = lambda *request: asked.append(request) or kind
    with pytest.raises(errors.UnreadableError):
        fcdb.open(bucket.url)
    assert len(asked) <= 3 and capsys.readouterr().err == ""


@pytest.mark.parametrize("kind", ["too large", "full", "expired"])
def test_a_refusal_that_will_not_pass_is_not_waited_for(texts, network, kind):
    network.fault = lambda method, path: kind if method == "PUT" and "/mine/" in path else None
    with pytest.raises(errors.StoreError, match=buckets.ERRORS[kind][1]):
        texts.save("mine", pd.DataFrame({"x": [1]}))
    assert len([request for request in network.requests if "/mine/all" in request.path]) == 1


def test_keys_that_expired_during_an_outage_get_time_to_be_renewed(bucket, outage):
    remote = fcdb.open(bucket.url)
    outage(minutes=5, then=lambda: outage("expired", minutes=2))
    assert remote.experiments == []


def test_a_delete_is_not_repeated_once_another_writer_has_taken_over(bucket, texts, outage):
    def take_over():
        bucket.take_lease("tiny")
        bucket.put("tiny/manifest.json", b"the successor's")

    outage(when=is_delete, then=take_over)
    with pytest.raises(errors.StoreError, match="has taken over"):
        fcdb.open(bucket.url).remove("tiny")
    assert bucket.get("tiny/manifest.json") == b"the successor's"
    assert json.loads(bucket.get(".locks/tiny"))["holder"] == "another"


def test_an_ingest_that_lost_its_lease_in_an_outage_commits_no_more(
    bucket, outage, llama_folder, monkeypatch
):
    def take_over():
        bucket.take_lease("tiny")
        time.sleep(0.3)  # Longer than a writer trusts its last sight of the lease.

    monkeypatch.setenv("FCDB_LEASE_SECONDS", "0.6")
    outage(when=lambda method, path: method == "PUT" and "/hidden/c/" in path, then=take_over)
    with pytest.raises(errors.StoreError, match="has taken over"):
        fcdb.open(bucket.url).ingest(llama_folder, TEXTS, **OPTIONS | {"partition_tokens": 4096})
    assert not [key for key in bucket.listing() if "/commits/" in key]
    assert json.loads(bucket.get(".locks/tiny"))["holder"] == "another"


def test_a_writer_that_was_only_cut_off_keeps_its_lease(bucket, network, monkeypatch):
    """A second writer is watching the lease when an outage begins, and is the first to be back."""

    def fault(method, _):
        if method == "HEAD":
            watches.append(time.monotonic())
            return "503" if watches[-1] < watches[0] + 3.2 else None
        is_back = sum(moment >= watches[0] + 3.2 for moment in watches) >= 2
        return "503" if method == "PUT" and not is_back else None

    watches = []
    monkeypatch.setattr(outages, "time", time)
    monkeypatch.setenv("FCDB_LEASE_SECONDS", "3")
    monkeypatch.setenv("FCDB_OUTAGE_SECONDS", "10")
    # Two spellings of one place, which therefore share nothing in this process.
    urls = (bucket.url, bucket.url.replace("s3:", "s3a:"))
    first, second = (ExperimentFolder(fcdb.open(url).path, "x") for url in urls)
    with first.lock():
        network.fault = fault
        with pytest.raises(errors.StoreError, match="Another process is writing"), second.lock():
            pass
        first.storage.put("file", [b"first"])
    assert bucket.get("x/file") == b"first"


@pytest.mark.parametrize("part", ["/hidden/c/", "/commits/", "/manifest.json"])
def test_ctrl_c_ends_the_wait_in_every_thread(bucket, network, llama_folder, monkeypatch, part):
    def fault(method, path):
        if method != "PUT" or part not in path:
            return None
        if next(countdown, None) == 1:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        n_failures[path] += 1
        return "503" if n_failures[path] < 100 else "forbidden"

    countdown, n_failures = iter(range(10, 0, -1)), Counter()
    monkeypatch.setattr(outages, "LONGEST_PAUSE_SECONDS", 0.1)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    network.fault = fault
    try:
        with pytest.raises(KeyboardInterrupt):
            fcdb.open(bucket.url).ingest(llama_folder, TEXTS, **OPTIONS)
    finally:
        signal.signal(signal.SIGINT, before)
    n_before = 0
    while n_failures.total() > n_before:  # A thread that was left behind would go on trying.
        n_before = n_failures.total()
        time.sleep(0.3)
    assert max(n_failures.values()) < 100
    assert json.loads(bucket.get(".locks/tiny"))["holder"] is None
