"""Databases in a bucket and on a web server. FCDB_TEST_MINIO=minio runs these on a real MinIO."""

import json
import os
import pickle
import re
import signal
import socket
import threading
import traceback
from pathlib import Path

import buckets
import numpy as np
import pandas as pd
import pytest
import tiny
import xarray as xr
from bucket_fixtures import FIXTURES

import fcdb
from fcdb import errors
from fcdb.ingest.capturer import Capturer
from fcdb.store.files import atomic_write
from fcdb.store.folder import ExperimentFolder
from fcdb.store.remote import cache, snapshot

OPTIONS = {"name": "tiny", "partition_tokens": 64, "quiet": True}
TEXTS = [query["prompt"] for query in tiny.QUERIES]
SHARD = "tiny/activations.zarr/hidden/c/0/1/0"

endpoint, s3, network, bucket = FIXTURES


@pytest.fixture
def texts(bucket, llama_folder):
    return fcdb.open(bucket.url).ingest(llama_folder, TEXTS, **OPTIONS | {"partition_tokens": 32})


def rows(source, table):
    return source.sql(f"FROM {table} ORDER BY ALL").df()


@pytest.mark.slow
def test_a_bucket_gives_what_a_disk_does_and_holds_the_same_files(
    bucket, db, llama_folder, tmp_path, cli
):
    remote = fcdb.open(bucket.url)
    for each in (db, remote):
        each.ingest(llama_folder, tiny.QUERIES[:4], **OPTIONS)
        exp = each.ingest(llama_folder, tiny.QUERIES, **OPTIONS)
        exp.analyze("behaviour,geometry", quiet=True)
        exp.patch("mlp", reverse=False, quiet=True)
    downloaded = fcdb.open(bucket.download(tmp_path / "downloaded"))
    for other in (remote, downloaded):
        xr.testing.assert_identical(
            other["tiny"].dataset().compute(), db["tiny"].dataset().compute()
        )
        for table in ("queries", "tokens", "behaviour", "geometry", "patching"):
            pd.testing.assert_frame_equal(rows(other, table), rows(db, table))
        assert set(other["tiny"].info()["results"].values()) == {"current"}
        assert other.verify(quiet=True) == []
    assert remote["tiny"].show("capital") == db["tiny"].show("capital")
    assert cli("ls", "--db", bucket.url) == cli("ls", "--db", db.path)
    stored = [file.read_bytes() for file in downloaded.path.rglob("*") if file.is_file()]
    for secret in (buckets.SECRET.encode(), buckets.KEY.encode()):
        assert not any(secret in data for data in [*stored, pickle.dumps(exp.states())])


def test_a_report_is_stored_with_its_database_and_goes_with_its_experiment(bucket, texts, cli):
    page = fcdb.open(bucket.url).report(quiet=True)
    assert str(page) == f"{bucket.url}/report/index.html"
    assert texts.manifest.id.encode() in bucket.get("report/index.html")
    assert cli("rm", "tiny", "--yes", "--db", bucket.url)[0] == 0
    assert not [key for key in bucket.listing() if key.startswith(("tiny/", "report/"))]


def test_a_read_fetches_one_layer_once_and_a_first_look_skips_the_commits(
    bucket, texts, network, monkeypatch, tmp_path
):
    def shard_bytes(action):
        return sum(r.n_bytes for r in network.count(action)[1] if "/hidden/c/" in r.path)

    monkeypatch.setenv("FCDB_CACHE_DIR", str(tmp_path / "empty"))
    unseen = bucket.url.replace("s3:", "s3a:")  # Nothing in this process knows it by that name.
    _, requests = network.count(lambda: fcdb.open(unseen)["tiny"].states())
    assert len(requests) <= 20 and not [r for r in requests if "commits/0" in r.path]
    whole = sum(len(bucket.get(key)) for key in bucket.listing() if "/hidden/c/" in key)
    assert 0 < shard_bytes(lambda: texts.token_states(2).values) < whole / 4 * 1.2
    assert shard_bytes(lambda: texts.token_states(2).values) == 0


def test_the_cache_never_gives_an_old_result_or_an_old_experiment(bucket, texts, llama_folder, db):
    remote = fcdb.open(bucket.url)
    for values in ([1, 2], [2, 1]):  # The files have one size.
        texts.save("mine", pd.DataFrame({"x": values}), replace=True)
        assert remote.sql("SELECT x FROM mine").df().x.tolist() == values
    lazy = texts.token_states(1)
    before = lazy.values
    remote.remove("tiny")
    again = {**OPTIONS, "partition_tokens": 32}
    after = remote.ingest(llama_folder, TEXTS[::-1], **again).token_states(1).values
    assert not np.array_equal(after, before)
    np.testing.assert_array_equal(
        after, db.ingest(llama_folder, TEXTS[::-1], **again).token_states(1)
    )
    with pytest.raises(errors.NotFoundError, match="removed or made again"):
        lazy.compute()


def test_a_lazy_array_notices_that_another_process_has_removed_its_experiment(
    bucket, texts, monkeypatch
):
    monkeypatch.setattr(snapshot, "TRUSTED_SECONDS", 0)
    lazy = texts.states()
    assert lazy.notnull().all()
    bucket.s3.delete_object(Bucket=bucket.name, Key="my db/tiny/manifest.json")
    with pytest.raises(errors.NotFoundError, match="removed or made again"):
        lazy.compute()


def test_the_cache_keeps_to_its_limit_and_drops_what_is_oldest_or_damaged(monkeypatch, tmp_path):
    monkeypatch.setenv("FCDB_CACHE_GB", "0.001")
    kept, folder = cache.Cache(), tmp_path / "cache" / "objects"
    for number in range(60):
        kept.put("url", number, bytes([number]) * 50_000)
        for file in folder.iterdir():  # The clock may be coarse.
            os.utime(file, (0, file.stat().st_mtime - 1))
        assert kept.get("url", 0) == bytes(50_000)
        assert sum(file.stat().st_size for file in folder.iterdir()) <= 10**6
    assert kept.get("url", 1) is None and kept.get("url", 59) and kept.get("other", 59) is None
    for file in folder.iterdir():
        file.write_bytes(file.read_bytes()[:-1] + b"x")
    assert kept.get("url", 59) is None


def test_the_cache_is_private_and_spares_other_files_in_a_folder_that_was_there(
    monkeypatch, tmp_path
):
    monkeypatch.setenv("FCDB_CACHE_GB", "0.001")
    (folder := tmp_path / "cache" / "objects").mkdir(parents=True)
    (mine := folder / f"model-{'a' * 32}").write_bytes(bytes(10**6))
    cache.Cache().put("url", 0, b"states")
    assert mine.exists()
    assert [file.stat().st_mode & 0o777 for file in folder.iterdir() if file != mine] == [0o600]


def test_an_index_cannot_name_what_is_no_path_in_its_database():
    keys = ["a/b", "../a", "/a", "a/../../b", "a/\0", "a/" * 2000 + "b"]
    files = dict.fromkeys(keys, snapshot.Indexed(snapshot.Entry(1, "1"), None))
    assert list(snapshot.decode_index(snapshot.encode_index(files))) == ["a/b"]
    with pytest.raises(ValueError, match="lacks its key, size"):
        snapshot.decode_index(
            snapshot.encode_index({"a": snapshot.Indexed(snapshot.Entry(None, "1"), None)})
        )


def test_an_object_with_a_name_that_cannot_be_listed_is_named(bucket):
    bucket.put("my\tnotes", b"Mine")
    with pytest.raises(errors.UnreadableError, match=r"my\\tnotes.*rename it"):
        fcdb.open(bucket.url)


def test_a_lens_that_another_writer_has_just_finished_is_left_alone(bucket, tmp_path):
    bucket.put("lenses/x/.until-vocabulary.parquet", b"")
    lens = fcdb.open(bucket.url).path / "lenses/x"
    assert not lens.exists()
    for name in ("vocabulary.parquet", "heads.parquet"):
        bucket.put(f"lenses/x/{name}", b"theirs")
    with pytest.raises(FileExistsError), atomic_write(lens) as draft:
        draft.mkdir()
        (draft / "vocabulary.parquet").write_bytes(b"ours")
    assert lens.exists() and bucket.get("lenses/x/heads.parquet") == b"theirs"


def test_passes_wait_neither_for_the_index_nor_for_commits(
    bucket, network, llama_folder, monkeypatch
):
    def compute(self, folder, partition, **options):
        begun[partition.number].set()
        return exact(self, folder, partition, **options)

    def hold(method, path):
        for ending, number in (("catalog.duckdb.index", 0), ("commits/000000.json", 3)):
            if method == "PUT" and path.endswith(ending):
                overlaps.append(begun[number].wait(20))

    exact, begun, overlaps = Capturer.compute, [threading.Event() for _ in TEXTS], []
    monkeypatch.setattr(Capturer, "compute", compute)
    network.fault = hold
    fcdb.open(bucket.url).ingest(llama_folder, TEXTS, **OPTIONS | {"partition_tokens": 16})
    assert overlaps == [True] * 3


def test_damage_is_found_behind_the_cache_and_repaired(bucket, texts, llama_folder):
    remote, before = fcdb.open(bucket.url), texts.dataset().compute()
    bucket.put(SHARD, b"xx" + bucket.get(SHARD)[2:])
    with pytest.raises(errors.DamagedError, match=SHARD):
        texts.dataset().compute()
    [damage] = remote.verify(repair=True, quiet=True)
    assert damage.repaired and SHARD in damage.message
    remote.ingest(llama_folder, TEXTS, **OPTIONS)
    xr.testing.assert_identical(texts.dataset().compute(), before)
    assert remote.verify(quiet=True) == []


@pytest.mark.parametrize("stop_at", ["vocabulary.parquet", "manifest.json", "commits/000001.json"])
def test_an_ingest_that_is_cut_off_shows_only_whole_things_and_resumes(
    bucket, network, llama_folder, stored, stop_at
):
    def refuse(method, path):
        return "forbidden" if method == "PUT" and path.endswith(f"/{stop_at}") else None

    remote, network.fault = fcdb.open(bucket.url), refuse
    with pytest.raises(errors.StoreError):
        remote.ingest(llama_folder, tiny.QUERIES, **OPTIONS)
    assert remote.experiments == ["tiny"] * stop_at.startswith("commits")
    assert not remote.experiments or remote.verify(quiet=True) == []
    network.fault = lambda *_: None
    got = remote.ingest(llama_folder, tiny.QUERIES, **OPTIONS).dataset().compute()
    xr.testing.assert_identical(got, stored["tiny"].dataset().compute())
    assert remote.verify(quiet=True) == []


def test_half_a_plan_part_is_not_seen_and_is_replaced(bucket, texts, network, llama_folder):
    remote = fcdb.open(bucket.url)
    network.fault = lambda _, path: "forbidden" if path.endswith("0001/runs.parquet") else None
    with pytest.raises(errors.StoreError):
        remote.ingest(llama_folder, [*TEXTS, "One more."], **OPTIONS)
    assert texts.info()["n_queries"] == len(TEXTS)
    network.fault = lambda *_: None
    remote.ingest(llama_folder, [*TEXTS, "Two", "others."], **OPTIONS)
    assert texts.info()["n_stored"] == len(TEXTS) + 2 and remote.verify(quiet=True) == []


@pytest.mark.parametrize("fault", ["503", "drop", "cut"])
def test_each_request_may_fail_once(bucket, network, monkeypatch, fault):
    def once(method, path):
        first = (method, path) not in seen
        seen.add((method, path))
        return fault if first else None

    seen, network.fault = set(), once
    folder = ExperimentFolder(fcdb.open(bucket.url).path, "x")
    monkeypatch.setenv("FCDB_CACHE_GB", "0")
    with folder.lock():
        for data in (b"first", b"second"):
            folder.storage.put("file", [data])
    assert (fcdb.open(bucket.url).path / "x/file").read_bytes() == b"second" == bucket.get("x/file")
    assert json.loads(bucket.get(".locks/x"))["holder"] is None


def test_a_living_writer_is_respected_and_a_silent_one_is_replaced(bucket, monkeypatch):
    monkeypatch.setenv("FCDB_LEASE_SECONDS", "3")
    # Two spellings of one place, which therefore share nothing in this process.
    urls = (bucket.url, bucket.url.replace("s3:", "s3a:"))
    first, second = (ExperimentFolder(fcdb.open(url).path, "x") for url in urls)
    with first.lock(), pytest.raises(errors.StoreError, match="Another process"), second.lock():
        pass
    bucket.take_lease("x")
    with second.lock():
        assert json.loads(bucket.get(".locks/x"))["holder"] not in (None, "another")


def test_a_write_that_arrives_after_a_takeover_changes_nothing(bucket, texts, network):
    def take_over(method, path):
        if method == "PUT" and path.endswith("all.parquet"):
            bucket.take_lease("tiny")
            bucket.put("tiny/results/mine/all.parquet", successors)

    texts.save("mine", pd.DataFrame({"x": [3]}))
    successors = bucket.get("tiny/results/mine/all.parquet")
    texts.save("mine", pd.DataFrame({"x": [1]}), replace=True)
    network.fault = take_over
    with pytest.raises(errors.StoreError, match="has taken over"):
        texts.save("mine", pd.DataFrame({"x": [2]}), replace=True)
    assert texts.sql("SELECT x FROM mine").fetchall() == [(3,)]
    assert json.loads(bucket.get(".locks/tiny"))["holder"] == "another"


def test_a_late_writer_cannot_change_a_shard_or_commit_to_a_later_experiment(
    bucket, texts, llama_folder
):
    remote = fcdb.open(bucket.url)
    folder, before, commit = (
        texts.folder,
        bucket.get(SHARD),
        bucket.get("tiny/commits/000001.json"),
    )
    partition, arrays = folder.partitions()[1], folder.activations()
    zeros = {c: np.zeros(c.shape(partition.size.along(c)), "f4") for c in folder.manifest.captures}
    with folder.lock():
        late = folder.shard_storage.for_worker()
    written = arrays.write(partition, zeros, late)
    assert bucket.get(SHARD) == before
    assert written == {name: json.loads(commit)[name] for name in ("files", "fingerprints")}

    remote.remove("tiny")
    remote.ingest(llama_folder, TEXTS[::-1], **OPTIONS | {"partition_tokens": 32})
    with pytest.raises(errors.StoreError, match="has taken over"):
        arrays.write(partition, zeros, late)
    bucket.put("tiny/commits/000001.json", commit)
    assert texts.info()["status"] == "partial"
    assert remote.ingest(llama_folder, TEXTS[::-1], **OPTIONS).info()["status"] == "complete"
    assert remote.verify(quiet=True) == []


def test_a_read_only_bucket_is_read_and_refuses_clearly(bucket, texts, network, monkeypatch):
    if buckets.MINIO:
        allowed = {"Effect": "Allow", "Principal": "*", "Action": ["s3:GetObject", "s3:ListBucket"]}
        allowed["Resource"] = [f"arn:aws:s3:::{bucket.name}{end}" for end in ("", "/*")]
        policy = json.dumps({"Version": "2012-10-17", "Statement": [allowed]})
        bucket.s3.put_bucket_policy(Bucket=bucket.name, Policy=policy)
        monkeypatch.setenv("AWS_SKIP_SIGNATURE", "true")
    else:
        network.fault = lambda method, _: None if method in ("GET", "HEAD") else "forbidden"
    assert texts.states().notnull().all() and texts.analyze(quiet=True) == []
    with pytest.raises(errors.StoreError, match=r"read-only.*get write access"):
        texts.save("mine", pd.DataFrame({"x": [1]}))


def test_each_way_to_miss_a_bucket_has_its_own_error_and_shows_no_secret(
    bucket, network, monkeypatch, tmp_path
):
    def message(url):
        with pytest.raises(errors.FcdbError) as caught:
            fcdb.open(url)
        shown = "".join(traceback.format_exception(caught.value, limit=0))
        assert not re.search(f"{buckets.KEY}|{buckets.SECRET}|hunter2", shown)
        assert caught.value.__context__ is None or caught.value.__suppress_context__
        return shown

    monkeypatch.setenv("FCDB_OUTAGE_SECONDS", "0")
    assert "does not exist" in message("s3://no-such-bucket/db")
    host = network.url.removeprefix("http://")
    for url in (
        "s3://me:hun/hunter2@b/x",
        f"http://hunter2@{host}/x",
        f"http://{host}/x?s=hunter2",
    ):
        assert "cannot hold a user, a password" in message(url)
    assert "hf://datasets/OWNER/NAME" in message("hf://") and "with no . or .." in message("s3://")

    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hunter2")
    network.fault = lambda *_: None if buckets.MINIO else "forbidden"
    assert re.search("was refused.*AWS_SECRET_ACCESS_KEY", message(bucket.url))
    network.fault = lambda *_: "503"
    assert "cannot be reached (HTTP 503 SlowDown)" in message(bucket.url)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        assert "cannot be reached" in message(bucket.url)
        # AWS_EC2_METADATA_DISABLED is set, so no request is made for them.
        monkeypatch.delenv("AWS_ACCESS_KEY_ID")
        for name in ("AWS_SHARED_CREDENTIALS_FILE", "AWS_CONFIG_FILE"):
            monkeypatch.setenv(name, str(tmp_path / "none"))
        assert "No credentials" in message(bucket.url)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_gets_an_error_and_does_not_hang(bucket):
    fcdb.open(bucket.url)
    if not (child := os.fork()):
        signal.alarm(60)
        try:
            fcdb.open(bucket.url)
        except errors.UsageError as error:
            os._exit(0 if "spawn" in str(error) else 1)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


def test_the_guide_s_examples_run(s3, llama_folder, tmp_path, monkeypatch, cli):
    page, names = (Path(__file__).parents[2] / "docs/guides/remote.md").read_text(), {}
    s3.create_bucket(Bucket="my-bucket")
    monkeypatch.chdir(tmp_path)
    Path("gpt2").symlink_to(llama_folder)
    Path("texts.txt").write_text("Snow is cold.\nFire is hot.\n")
    for language, code in re.findall(r"^```(sh|python)\n(.*?)^```", page, re.M | re.S):
        if language == "python":
            exec(code, names)
        else:
            assert all(cli(*line.split()[1:])[0] == 0 for line in code.splitlines())
    expected = fcdb.open("to-publish").one().token_states(2).mean("token")
    xr.testing.assert_identical(names["mean"], expected.compute())


def test_credentials_come_from_an_aws_profile(bucket, monkeypatch, tmp_path):
    bucket.put("note", b"read")
    keys = f"aws_access_key_id={buckets.KEY}\naws_secret_access_key={buckets.SECRET}"
    (tmp_path / "config").write_text(f"[profile lab]\n{keys}\n")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_PROFILE", "lab")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "none"))
    assert (fcdb.open(bucket.url).path / "note").read_bytes() == b"read"


@pytest.mark.parametrize(
    ("url", "asked"), [("gs://box/db", "/box?"), ("az://box/db", "/box?restype=container")]
)
def test_google_and_azure_urls_reach_their_endpoints(network, monkeypatch, tmp_path, url, asked):
    account = {"gcs_base_url": network.url, "disable_oauth": True}
    account |= dict.fromkeys(("client_email", "private_key", "private_key_id"), "")
    monkeypatch.setenv("GOOGLE_SERVICE_ACCOUNT_KEY", json.dumps(account))
    monkeypatch.setenv("GOOGLE_BASE_URL", network.url)
    monkeypatch.setenv("AZURE_STORAGE_ENDPOINT", network.url)
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_NAME", "lab")
    monkeypatch.setenv("AZURE_STORAGE_SAS_KEY", "sig=hunter2")
    network.fault = lambda *_: "forbidden"
    with pytest.raises(errors.UnreadableError, match=r"refused.*(GOOGLE|AZURE)_") as caught:
        fcdb.open(url)
    assert network.requests[0].path.startswith(asked) and "hunter2" not in str(caught.value)


@pytest.mark.parametrize("ranges", [True, False])
def test_a_published_folder_is_read_from_a_web_server(copy, cli, ranges):
    with buckets.serving(buckets.Site(copy.path.parent, ranges=ranges)) as site:
        with pytest.raises(errors.NotFoundError, match="fcdb index"):
            fcdb.open(f"{site.url}/db")
        assert cli("index", "--db", copy.path)[0] == 0
        exp = fcdb.open(f"{site.url}/db")["tiny"]
        xr.testing.assert_identical(exp.states().compute(), copy["tiny"].states().compute())
        assert not [request for request in site.requests if "commits" in request.path]
        for values in ([1, 2], [2, 1]):  # The server gives both one size and one time.
            copy["tiny"].save("mine", pd.DataFrame({"x": values}), replace=True)
            assert exp.sql("SELECT x FROM mine").df().x.tolist() == values
        with pytest.raises(errors.StoreError, match="read-only: it is on a web server"):
            exp.save("more", pd.DataFrame({"x": [1]}))


def test_a_private_dataset_on_the_hub_is_read_and_its_token_goes_nowhere_else(
    bucket, texts, monkeypatch, tmp_path
):
    with (
        buckets.serving(buckets.Site(bucket.download(tmp_path / "repository"))) as files,
        buckets.serving(buckets.Site(None, token="hf_test", files_at=files.url)) as hub,
    ):
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_TOKEN", "hf_wrong")
        with pytest.raises(errors.UnreadableError, match="HF_TOKEN"):
            fcdb.open(url := "hf://datasets/lab/states@refs%2Fpr%2F1")
        monkeypatch.setenv("HF_TOKEN", "hf_test")
        xr.testing.assert_identical(
            fcdb.open(url)["tiny"].dataset().compute(), texts.dataset().compute()
        )
        assert fcdb.open(url).verify(quiet=True) == []
