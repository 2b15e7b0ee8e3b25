"""The explorer of a database in a bucket."""

import bucket_fixtures
import pytest
from browsing import shown

import fcdb

pytestmark = pytest.mark.slow
endpoint, s3, network, bucket = bucket_fixtures.FIXTURES


def test_every_view_is_as_on_a_disk_and_nothing_is_written(db, explorer, bucket, network):
    db["texts"].copy_to(bucket.url, quiet=True)
    network.requests.clear()
    arguments = {"experiment": "texts", "query": "t3"}
    with fcdb.open(bucket.url).explore() as remote:
        for view in ("texts", "text", "direction", "probe", "map", "sql"):
            assert shown(remote.url, view, **arguments) == shown(explorer.url, view, **arguments)
    assert {"GET"} <= {request.method for request in network.requests} <= {"GET", "HEAD"}
