"""Fixtures for tests in a bucket. A test file takes them all, from `FIXTURES`."""

import json
import os
import uuid

import buckets
import pytest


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


class Bucket:
    """A new bucket, as another client than fcdb sees it."""

    def __init__(self, s3):
        self.s3, self.name = s3, f"b{uuid.uuid4().hex}"
        self.url = f"s3://{self.name}/my db"
        s3.create_bucket(Bucket=self.name)

    def put(self, key, data):
        self.s3.put_object(Bucket=self.name, Key=f"my db/{key}", Body=data)

    def get(self, key):
        return self.s3.get_object(Bucket=self.name, Key=f"my db/{key}")["Body"].read()

    def listing(self):
        listed = self.s3.list_objects_v2(Bucket=self.name).get("Contents", [])
        return [entry["Key"].removeprefix("my db/") for entry in listed]

    def download(self, folder):
        for key in self.listing():
            (folder / key).parent.mkdir(parents=True, exist_ok=True)
            (folder / key).write_bytes(self.get(key))
        return folder

    def take_lease(self, name):
        self.put(f".locks/{name}", json.dumps({"holder": "another", "seconds": 0.2}))


@pytest.fixture
def bucket(s3):
    return Bucket(s3)


FIXTURES = endpoint, s3, network, bucket
