"""A commit: the small file whose appearance makes a partition's shards visible."""

import json
from pathlib import Path
from typing import NamedTuple

from fcdb.store.arrays import Written
from fcdb.store.checked_json import digest, verified
from fcdb.store.files import cached_by_file


class Commit(NamedTuple):
    partition: int
    shards: Written
    digest: str


@cached_by_file(2**16)
def read_commit(file: Path) -> Commit:
    record = verified(dict(json.loads(file.read_bytes())), required=False)
    shards = {"files": dict(record["files"]), "fingerprints": record.get("fingerprints", {})}
    return Commit(
        record["partition"], shards, digest([record["files"], record.get("fingerprints")])
    )
