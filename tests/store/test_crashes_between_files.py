"""A result of several files is all old or all new, wherever its writer dies.

One call is run, and the database is copied before each change to its files. Every copy is then
what a kill at that moment would have left.
"""

import bucket_fixtures
import numpy as np
import plain_tokens as plain
import pytest
from remains import copies_before_changes

import fcdb

endpoint, s3, network, bucket = bucket_fixtures.FIXTURES
no_catalog = plain.no_catalog
PLACE = {"site": "resid", "layer": 1, "centre": False, "name": "s"}
LIGHT = {"layers": 1, "permutations": 0, "method": "mass_mean"}
PAIRS = [
    dict(prompt=f"It is {word} the", contrast_prompt=f"It is {word} a", correct="bank")
    | dict(incorrect="one")
    for word in ["in", "of", "and", "or"]
]
VECTORS = np.random.default_rng(0).normal(size=(2, 32))
# Each makes one of two different results under one name.
CALLS = {
    "encode": lambda exp, n, **k: exp.encode(plain.sae(n), **PLACE, **k),
    "probe": lambda exp, n, **k: exp.probe("topic", where=f"ordinal >= {4 * n}", **LIGHT, **k),
    "fit_lens": lambda exp, n, **k: exp.fit_lens(seed=n, **k),
    "circuit": lambda exp, n, **k: exp.circuit(steps=2 + n, sizes=[5], **k),
    "steer": lambda exp, n, **k: exp.steer(VECTORS[n], 1, tokens=[" the", " a"], name="up", **k),
}
COPIED = ("encode", "probe", "steer")


def make(exp, verb, number):
    CALLS[verb](exp, number, replace=True, quiet=True)


@pytest.fixture(scope="module")
def source(tmp_path_factory, llama_folder):
    db = fcdb.open(tmp_path_factory.mktemp("crashes") / "db")
    db.ingest(llama_folder, plain.texts(20), name="texts", layers=[1, 3], quiet=True)
    db.ingest(llama_folder, PAIRS, name="pairs", attention="none", template="raw", quiet=True)
    return db


class Disk:
    def __init__(self, folder):
        self.place = folder / "target"

    def remains_of(self, action):
        """Run `action`, and return a copy of the database from before each change to a result."""

        def is_result(path):
            return path.startswith(str(self.place)) and "/results/" in path

        changes = ("replace", "rename", "unlink")
        with copies_before_changes(self.place, changes, is_result) as copies:
            action()
        return copies


class InBucket:
    def __init__(self, bucket, network):
        self.bucket, self.network, self.place = bucket, network, bucket.url

    def remains_of(self, action):
        """As `Disk.remains_of`, with the index's changes too. A dead writer's lease has run out."""
        bucket, versions, moments = self.bucket, {}, []

        def remember(method="PUT", path=""):
            if method in ("PUT", "DELETE", "POST") and ".locks" not in path:
                listed = bucket.s3.list_objects_v2(Bucket=bucket.name)["Contents"]
                tags = {entry["Key"].removeprefix("my db/"): entry["ETag"] for entry in listed}
                tags = {key: tag for key, tag in tags.items() if ".locks" not in key}
                versions.update({t: bucket.get(k) for k, t in tags.items() if t not in versions})
                moments.append(tags)

        remember()
        self.network.fault = remember
        action()
        self.network.fault = lambda *_: None
        remains = [
            tags for tags, before in zip(moments[1:], moments, strict=False) if tags != before
        ]
        for number, tags in enumerate(remains):
            for key, tag in tags.items():
                bucket.s3.put_object(Bucket=bucket.name, Key=f"{number}/{key}", Body=versions[tag])
        return [f"s3://{bucket.name}/{number}" for number in range(len(remains))]


@pytest.fixture(params=["disk", pytest.param("bucket", marks=pytest.mark.exhaustive)])
def storage(request, tmp_path, network):
    if request.param == "disk":
        return Disk(tmp_path)
    return InBucket(request.getfixturevalue("bucket"), network)


def contents(exp):
    """Return each table's state and rows. SQL warns of any that is not current, which fails."""
    states = exp.info()["results"]
    return {t: (states[t], exp.sql(f"FROM {t} ORDER BY ALL").fetchall()) for t in states}


def assert_all_old_or_all_new(storage, name, action):
    """`action` takes the database, and must finish the job in one that it left at any moment."""
    old = contents(fcdb.open(storage.place)[name])
    remains = storage.remains_of(lambda: action(fcdb.open(storage.place)))
    new, are_new = contents(fcdb.open(storage.place)[name]), []
    assert len(old) > 1 and all(old[table] != new[table] for table in old)
    for place in remains:
        db = fcdb.open(place)
        found = contents(db[name])
        # A circuit's edges are committed first, so that a failure to test them does not lose them.
        untested = {table: new[table] for table in new if table != "faithfulness"}
        assert found in (old, new, untested), [t for t in old if found.get(t) == old[t]]
        are_new.append(found != old)
    assert are_new == sorted(are_new) and {*are_new} == {False, True}
    # The last moment before the commit, and the first after it.
    commit = are_new.index(True)
    for place in remains[commit - 1 : commit + 1]:
        action(db := fcdb.open(place))
        assert contents(db[name]) == new and db.verify(quiet=True) == []


@pytest.mark.parametrize("verb", ["encode", "probe", "fit_lens", "circuit"])
def test_a_replacement_is_all_old_or_all_new(source, storage, verb):
    name = "pairs" if verb == "circuit" else "texts"
    make(source[name].copy_to(storage.place, quiet=True), verb, 0)
    assert_all_old_or_all_new(storage, name, lambda db: make(db[name], verb, 1))


@pytest.mark.filterwarnings("ignore:The copy had another version")
def test_a_copys_update_is_all_old_or_all_new(source, storage, tmp_path):
    exp = source["texts"].copy_to(tmp_path / "source", quiet=True)
    for verb in COPIED:
        make(exp, verb, 0)
    exp.copy_to(storage.place, quiet=True)
    for verb in COPIED:
        make(exp, verb, 1)
    assert_all_old_or_all_new(storage, "texts", lambda db: exp.copy_to(db, quiet=True))
    assert contents(fcdb.open(storage.place)["texts"]) == contents(exp)
