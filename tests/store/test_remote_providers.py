"""What differs between providers: credentials, regions, limits, folders and upload streams."""

import json
import threading
import time
from datetime import UTC, datetime, timedelta

import azure_mock
import buckets
import numpy as np
import pandas as pd
import pytest
import tiny
import xarray as xr
from bucket_fixtures import FIXTURES

import fcdb
from fcdb import errors
from fcdb.store import index_file
from fcdb.store.remote import outages

OPTIONS = {"name": "tiny", "partition_tokens": 32, "quiet": True}
TEXTS = [query["prompt"] for query in tiny.QUERIES[:3]]
HUB_URL = "hf://datasets/lab/states@refs%2Fpr%2F1"

endpoint, s3, network, bucket = FIXTURES


@pytest.fixture
def profile(monkeypatch, tmp_path):
    """Take credentials from a profile with the given settings, and from nowhere else."""

    def use(**settings):
        lines = "".join(f"{name} = {value}\n" for name, value in settings.items())
        (tmp_path / "config").write_text(f"[profile lab]\n{lines}")
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_REGION"):
            monkeypatch.delenv(name)
        monkeypatch.setenv("AWS_PROFILE", "lab")
        monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
        monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "none"))

    return use


@pytest.fixture
def issue_keys(profile, tmp_path):
    """Set the temporary keys that a profile's credential process gives from now on."""

    def issue(key, minutes):
        expiry = (datetime.now(UTC) + timedelta(minutes=minutes)).isoformat()
        keys = {"AccessKeyId": key, "SecretAccessKey": buckets.SECRET, "Expiration": expiry}
        (tmp_path / "keys.json").write_text(json.dumps({"Version": 1} | keys))

    profile(credential_process=f"cat {tmp_path / 'keys.json'}")
    return issue


def signature_of_a_request(network, url):
    network.fault = lambda *_: "forbidden"
    with pytest.raises(errors.UnreadableError, match="was refused"):
        fcdb.open(url).experiments  # noqa: B018
    return network.requests[-1].authorization


def test_temporary_keys_are_renewed_before_they_expire(bucket, network, issue_keys):
    issue_keys("ABOUT-TO-EXPIRE", minutes=0.5)
    assert "ABOUT-TO-EXPIRE/" in signature_of_a_request(network, bucket.url)
    issue_keys("RENEWED", minutes=60)
    time.sleep(0.15)  # obstore asks for keys at most ten times a second.
    assert "RENEWED/" in signature_of_a_request(network, bucket.url)
    issue_keys("NOT-NEEDED", minutes=60)
    time.sleep(0.15)
    assert "RENEWED/" in signature_of_a_request(network, bucket.url)


@pytest.mark.parametrize(
    ("variables", "region"),
    [
        ({}, "eu-west-1"),
        ({"AWS_DEFAULT_REGION": "us-west-2"}, "us-west-2"),
        ({"AWS_REGION": "ap-south-1"}, "ap-south-1"),
        ({"AWS_REGION": "ap-south-1", "AWS_DEFAULT_REGION": "us-west-2"}, "ap-south-1"),
    ],
)
def test_a_variable_overrides_the_profile_s_region(
    bucket, network, profile, monkeypatch, variables, region
):
    profile(aws_access_key_id="a", aws_secret_access_key="b", region="eu-west-1")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert f"/{region}/s3/" in signature_of_a_request(network, bucket.url)


@pytest.mark.parametrize("stray", ["{}\n", "{}\r", " {}", "{} ", "{}\nmore"])
@pytest.mark.parametrize(
    "name",
    [
        *("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_REGION"),
        *("AWS_ENDPOINT_URL", "AZURE_STORAGE_SAS_KEY", "AZURE_STORAGE_ACCOUNT_NAME"),
    ],
)
def test_white_space_in_a_key_is_named_and_the_key_is_not_shown(network, monkeypatch, name, stray):
    monkeypatch.setenv("AZURE_STORAGE_ENDPOINT", network.url)
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_NAME", "lab")
    monkeypatch.setenv("AZURE_STORAGE_SAS_KEY", "sig=test")
    monkeypatch.setenv(name, stray.format(network.url if "ENDPOINT" in name else "hunter2"))
    with pytest.raises(errors.UsageError, match=f"^{name} has a line break") as caught:
        fcdb.open("s3://box/db" if name.startswith("AWS") else "az://box/db")
    assert "hunter2" not in str(caught.value) and not network.requests


def test_white_space_in_a_variable_that_is_not_used_is_ignored(bucket, monkeypatch):
    monkeypatch.setenv("AWS_PAGER", "less ")
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_KEY", "another provider's\n")
    assert fcdb.open(bucket.url).experiments == []


def test_an_endpoint_without_a_scheme_is_named(bucket, network, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", network.url.removeprefix("http://"))
    with pytest.raises(errors.UsageError, match="Set AWS_ENDPOINT_URL to a URL"):
        fcdb.open(bucket.url)


def test_a_line_break_in_a_key_from_a_profile_is_an_ordinary_error(bucket, issue_keys):
    issue_keys("hunter2\n", minutes=60)
    with pytest.raises(errors.UnreadableError, match="line break") as caught:
        fcdb.open(bucket.url)
    assert "hunter2" not in str(caught.value)


@pytest.fixture
def hub(copy, monkeypatch):
    copy.write_index()
    with (
        buckets.serving(buckets.Site(copy.path)) as files,
        buckets.serving(buckets.Site(None, token="hf_test", files_at=files.url)) as hub,
    ):
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_TOKEN", "hf_test")
        yield hub


@pytest.mark.parametrize(
    "header", [("RateLimit", '"resolvers";r=0;t={}'), ("Retry-After", "{}")], ids=lambda h: h[0]
)
def test_a_rate_limit_is_waited_for_as_the_hub_asks(hub, copy, monkeypatch, capsys, header):
    def limit():
        """The limit ends a second after the second request."""
        arrivals.append(time.monotonic())
        if len(arrivals) <= 2 or arrivals[-1] < arrivals[1] + 1:
            refused.append(arrivals[-1])
            return {header[0]: header[1].format(1)}

    arrivals, refused = [], []
    monkeypatch.setattr(outages, "NOTICE_SECONDS", 0.5)
    monkeypatch.setattr(outages, "LONGEST_PAUSE_SECONDS", 0.01)
    hub.limit = limit
    got = fcdb.open(HUB_URL)["tiny"].states().compute()
    xr.testing.assert_identical(got, copy["tiny"].states().compute())
    # One request meets the limit, and one more reads the header.
    assert len(refused) == 2
    assert "limits the rate of requests. Waiting" in capsys.readouterr().err


@pytest.mark.parametrize(
    "header",
    [
        {"RateLimit": '"resolvers";r=0;t=3600'},
        {"Retry-After": "Fri, 01 Jan 2100 00:00:00 GMT"},
        {"Retry-After": "Fri Jan  1 00:00:00 2100"},
    ],
)
def test_a_rate_limit_that_outlasts_the_wait_is_named_at_once(hub, header):
    hub.limit = lambda: header
    with pytest.raises(errors.UnreadableError, match=r"limits the rate.*HF_TOKEN") as caught:
        fcdb.open(HUB_URL)
    assert "network" not in str(caught.value) and len(hub.requests) == 2


def test_indexing_warns_of_a_folder_that_is_too_full_for_the_hub(copy):
    commits = copy.path / "tiny/commits"
    for number in range(10_000 - len(list(commits.iterdir()))):
        (commits / f"filler-{number}").touch()
    copy.write_index()  # A warning would fail the test.
    (commits / "one-more").touch()
    with pytest.warns(UserWarning, match=r"tiny/commits has 10,001 entries.*2 times the `partit"):
        copy.write_index()


def test_an_indexed_database_warns_once_as_it_grows_past_the_limit(db, llama_folder, monkeypatch):
    monkeypatch.setattr(index_file, "HUB_FOLDER_ENTRIES", 12)
    texts = [f"{n} {TEXTS[0]}" for n in range(20)]
    options = OPTIONS | {"partition_tokens": 8, "max_tokens": 8}
    db.ingest(llama_folder, texts[:1], **options)
    db.write_index()
    with pytest.warns(UserWarning, match="hub will refuse") as caught:
        exp = db.ingest(llama_folder, texts, **options)
    assert len(caught) == 1
    exp.save("mine", pd.DataFrame({"x": [1]}))


@pytest.fixture
def lake(monkeypatch):
    with buckets.serving(azure_mock.DataLake()) as server:
        for name, value in server.environment().items():
            monkeypatch.setenv(name, value)
        yield server


def test_names_can_be_used_again_where_empty_folders_stay(lake, db, llama_folder):
    remote, options = fcdb.open(azure_mock.URL), OPTIONS | {"sites": "resid,mlp_out"}
    remote.ingest(llama_folder, TEXTS[:1], **options)
    exp = remote.ingest(llama_folder, TEXTS, **options)
    exp.save("mine", pd.DataFrame({"x": [1]}))
    exp.drop(sites="mlp_out", quiet=True)
    assert remote.verify(quiet=True) == []
    remote.remove("tiny")
    assert [each.kind for each in remote.clean(quiet=True)] == ["unused lens"]
    assert "db/tiny/plan/0001" in lake.folders and not any("/tiny/" in key for key in lake.blobs)
    assert remote.experiments == []

    expected = db.ingest(llama_folder, TEXTS[::-1], **OPTIONS)
    again = remote.ingest(llama_folder, TEXTS[::-1], **OPTIONS)
    xr.testing.assert_identical(again.dataset().compute(), expected.dataset().compute())
    assert again.info()["results"] == {} and remote.verify(quiet=True) == []
    remote.remove("tiny")
    np.testing.assert_array_equal(expected.copy_to(remote, quiet=True).states(), expected.states())


def test_a_name_can_be_used_again_where_folders_are_objects(bucket, db, llama_folder):
    """S3's console, s3fs and gcsfuse store each folder as an empty object."""
    remote, expected = fcdb.open(bucket.url), db.ingest(llama_folder, TEXTS, **OPTIONS)
    expected.copy_to(remote, quiet=True)
    for folder in ("", "plan/", "plan/0000/", "commits/", "activations.zarr/", "results/old/"):
        bucket.put(f"tiny/{folder}", b"")
    assert remote.verify(quiet=True) == []
    remote.remove("tiny")
    again = remote.ingest(llama_folder, TEXTS, **OPTIONS)
    xr.testing.assert_identical(again.dataset().compute(), expected.dataset().compute())


def test_a_folder_with_one_empty_file_deep_inside_is_still_taken(bucket, llama_folder):
    bucket.put("tiny/notes/2024/todo.txt", b"")
    with pytest.raises(errors.StoreError, match="is not an experiment"):
        fcdb.open(bucket.url).ingest(llama_folder, TEXTS, **OPTIONS)
    assert bucket.listing() == ["tiny/notes/2024/todo.txt"]


@pytest.mark.parametrize(("spare_bytes", "n_streams"), [(10**9, 16), (0, 2)])
def test_one_array_is_uploaded_in_many_streams_if_memory_allows(
    bucket, network, llama_folder, monkeypatch, spare_bytes, n_streams
):
    def hold(method, path):
        if method == "PUT" and "/hidden/c/" in path and not released.is_set():
            held.append(path)
            if len(held) == n_streams:
                threading.Timer(0.3, released.set).start()  # Time for one too many to begin.
            released.wait(20)
            released.set()

    held, released = [], threading.Event()
    monkeypatch.setattr("fcdb.ingest.plan.Plan.spare_bytes", spare_bytes)
    network.fault = hold
    texts = [f"{n} {TEXTS[0]}" for n in range(20)]
    one_array = {"layers": [1], "tokens": "all", "attention": "none", "max_tokens": 8}
    options = OPTIONS | one_array | {"partition_tokens": 8}
    exp = fcdb.open(bucket.url).ingest(llama_folder, texts, **options)
    assert len(held) == n_streams and exp.info()["n_stored"] == 20


def test_an_index_that_could_not_be_written_is_an_error(copy, bucket, network):
    copy["tiny"].copy_to(bucket.url, quiet=True)
    bucket.put(index_file.INDEX, b"{}")

    def interfere(method, path):
        if method == "PUT" and path.endswith(index_file.INDEX):
            bucket.put(index_file.INDEX, str(len(network.requests)).encode())

    network.fault = interfere
    with pytest.raises(errors.StoreError, match="fcdb index"):
        fcdb.open(bucket.url).write_index()
