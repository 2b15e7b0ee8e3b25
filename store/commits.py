"""A commit: the small file whose appearance makes a partition's shards visible."""

import json
from typing import Any, NamedTuple

from fcdb.store.arrays import Written
from fcdb.store.checked_json import digest, verified
from fcdb.store.files import cached_by_file
from fcdb.store.locations import Location


class Commit(NamedTuple):
    partition: int
    shards: Written
    digest: str
    experiment_created: str | None
    """In a bucket, where a paused writer's commit can arrive after its experiment has gone."""


@cached_by_file(2**16)
def read_commit(file: Location) -> Commit:
    record = verified(dict(json.loads(file.read_bytes())), required=False)
    shards = {"files": dict(record["files"]), "fingerprints": record.get("fingerprints", {})}
    created = record.get("experiment_created")
    return Commit(record["partition"], shards, shards_digest(record), created)


def shards_digest(record: dict[str, Any]) -> str:
    """Return a digest of a commit's shards as they were first written, with every layer."""
    return str(record.get("first_digest") or digest([record["files"], record.get("fingerprints")]))
