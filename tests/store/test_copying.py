"""A copy is compared with its source through the API, and with an ingest of the same layers."""

import shutil
from contextlib import contextmanager
from itertools import count

import first_release
import numpy as np
import pandas as pd
import pytest
import scanned
import tiny
import xarray as xr

import fcdb
from fcdb.errors import DamagedError, NotStoredError, StoreError, UsageError
from fcdb.store.copies.destination import Destination
from fcdb.store.folder import ExperimentFolder
from fcdb.store.projections import Projection, load_projection, save_projection
from fcdb.store.storage import DiskStorage

QUIET = {"quiet": True}


def contents(folder):
    files = (file for file in folder.rglob("*") if file.is_file())
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


def stamps(folder):
    return {file: file.stat().st_mtime_ns for file in folder.rglob("[!.]*") if file.is_file()}


def assert_same(copy, source):
    xr.testing.assert_identical(copy.dataset().compute(), source.dataset().compute())
    assert copy.info()["results"] == source.info()["results"]


@contextmanager
def killed_at(monkeypatch, number):
    """Stop a copy just before it writes its file of that number. Yields the keys that it wrote."""
    written, counter, put = [], count(), Destination.put

    def put_or_stop(self, key, parts):
        if next(counter) >= number:
            raise KeyboardInterrupt
        put(self, key, parts)
        written.append(key)

    with monkeypatch.context() as patch:
        patch.setattr(Destination, "put", put_or_stop)
        yield written


@pytest.fixture
def texts(tmp_path_factory):
    return scanned.database(tmp_path_factory.getbasetemp())["texts"]


def test_a_copy_has_the_same_bytes_and_a_repeat_writes_nothing(stored, tmp_path):
    source = stored["tiny"]
    copy = source.copy_to(tmp_path / "to", name="twin", **QUIET)

    assert contents(copy.path) == contents(source.path)
    assert contents(tmp_path / "to" / "lenses") == contents(stored.path / "lenses")
    assert set(copy.info()["results"].values()) == {"current"}
    before = stamps(tmp_path)
    source.copy_to(fcdb.open(tmp_path / "to"), name="twin", **QUIET)
    assert stamps(tmp_path) == before


def test_a_part_is_as_if_it_had_been_ingested(texts, db):
    part = texts.copy_to(db, layers="0,2", sites="resid", **QUIET)
    options = dict(layers=[0, 2], sites="resid", attention="none")
    ingested = scanned.ingest(db, "ingested", **options)

    assert (part.manifest.settings, part.manifest.captures) == (
        ingested.manifest.settings,
        ingested.manifest.captures,
    )
    np.testing.assert_array_equal(part.token_states(2), texts.token_states(2))
    plain, whole = (
        xr.open_zarr(e.path / "activations.zarr", consolidated=False) for e in (part, texts)
    )
    xr.testing.assert_equal(plain.hidden, whole.hidden.sel(layer=[0, 2]))
    assert db.verify(**QUIET) == []
    with pytest.raises(NotStoredError, match="--sites mlp_act"):
        part.states(site="mlp_act")
    with pytest.raises(StoreError, match="a copy that holds resid at 0, 2, not"):
        texts.copy_to(db)


def test_results_come_back_from_a_part(copy, tmp_path):
    part = copy["tiny"].copy_to(tmp_path / "laptop", layers=1, **QUIET)
    assert set(part.info()["results"].values()) == {"current"}
    part.save("mine", pd.DataFrame({"n": [1]}))
    assert part.copy_to(copy, **QUIET).sql("SELECT n FROM mine").fetchall() == [(1,)]
    assert copy["tiny"].manifest.has_every_state


@pytest.mark.parametrize("number", [0, 3, 12, -2, -1])
def test_a_killed_copy_is_invisible_and_resumes(stored, tmp_path, monkeypatch, number):
    source, n_files = stored["tiny"], len(contents(stored["tiny"].path)) + 1
    with killed_at(monkeypatch, number % n_files) as first, pytest.raises(KeyboardInterrupt):
        source.copy_to(tmp_path, **QUIET)
    assert fcdb.open(tmp_path).experiments == [] and not (tmp_path / "tiny").exists()

    with killed_at(monkeypatch, n_files) as second:
        copy = source.copy_to(tmp_path, **QUIET)
    assert contents(copy.path) == contents(source.path)
    assert not {key for key in first if key.startswith("commits")} & {*second}
    assert not (tmp_path / ".copying").exists()


def test_another_copy_takes_nothing_from_a_killed_one(stored, texts, db, monkeypatch):
    with killed_at(monkeypatch, 40), pytest.raises(KeyboardInterrupt):
        texts.copy_to(db, name="tiny", **QUIET)
    assert contents(stored["tiny"].copy_to(db, **QUIET).path) == contents(stored["tiny"].path)


def test_the_source_may_grow_meanwhile(copy, tmp_path, monkeypatch, grow):
    source, put, before = copy["tiny"], Destination.put, copy["tiny"].states().compute()

    def grow_once(self, key, parts):
        monkeypatch.setattr(Destination, "put", put)
        grow(copy)
        put(self, key, parts)

    monkeypatch.setattr(Destination, "put", grow_once)
    twin = source.copy_to(tmp_path / "to", **QUIET)
    xr.testing.assert_identical(twin.states().compute(), before)
    assert set(twin.info()["results"].values()) == {"current"}

    source.analyze("geometry", **QUIET)
    assert_same(source.copy_to(tmp_path / "to", **QUIET), source)
    assert twin.info()["results"]["geometry"] == "current"
    assert contents(twin.path) == contents(source.path)


def test_copies_that_grew_apart_are_refused(copy, tmp_path, grow, llama_folder, snapshot):
    copy["tiny"].copy_to(other := fcdb.open(tmp_path / "to"), **QUIET)
    grow(other).analyze("geometry", **QUIET)
    before = snapshot(other.path)
    copy["tiny"].copy_to(other, **QUIET)  # It is only ahead.
    own = dict(id="own", prompt="Fire is", correct="hot", incorrect="cold")
    copy.ingest(llama_folder, [*tiny.QUERIES, own], name="tiny", **QUIET)
    with pytest.raises(StoreError, match="ingested into separately"):
        copy["tiny"].copy_to(other)
    assert snapshot(other.path) == before


def test_an_update_loses_no_work_done_in_the_copy(copy, tmp_path, llama, monkeypatch):
    source = copy["tiny"]
    twin = source.copy_to(tmp_path / "to", **QUIET)
    numbers = iter([1, 1, 2])  # As in two buckets.
    monkeypatch.setattr("fcdb.store.patches._next_batch", lambda _: next(numbers))
    for exp, where in ((source, "ordinal IN (0, 1)"), (twin, "ordinal IN (1, 2)")):
        exp.patch("mlp", where=where, reverse=False, **QUIET)
        exp.save("notes", pd.DataFrame({"note": [where]}))

    source.copy_to(tmp_path / "to", **QUIET)
    counts = twin.sql("SELECT query_id, count(*) FROM patching GROUP BY ALL").fetchall()
    assert {n for _, n in counts} == {source.sql("FROM patching").shape[0] / 2} and len(counts) == 3
    assert twin.sql("SELECT note FROM notes").fetchall() == [("ordinal IN (0, 1)",)]
    [kept] = twin.path.glob("results/notes/*set-aside*")
    assert pd.read_parquet(kept).note.tolist() == ["ordinal IN (1, 2)"]


def test_a_transfer_is_current_once_both_are_copied(transferred, tmp_path, capsys):
    pupil = transferred["pupil"].copy_to(tmp_path / "to")
    assert "stale in the copy: cross_transfer" in capsys.readouterr().err
    transferred["teacher"].copy_to(tmp_path / "to")
    assert set(pupil.info()["results"].values()) == {"current"}


def test_format_1_stays_so_and_resumes(tmp_path):
    folder = first_release.unpack(tmp_path, "interrupted")
    source = fcdb.open((folder / "db").rename(folder / "old"))["interrupted"]
    copy = source.copy_to(folder / "db", **QUIET)
    assert copy.manifest.format_version == 1
    assert_same(copy, source)

    first_release.ingest(folder, "interrupted")
    assert copy.patch("mlp", where="ordinal = 9", model=folder / "model", **QUIET) > 0
    assert_same(copy.copy_to(folder / "old", **QUIET), copy)
    assert source.manifest.format_version == 2 and fcdb.open(folder / "old").verify(**QUIET) == []


def test_projections_go_even_where_the_lens_is(db, tmp_path):
    scanned.ingest(db, "plain", queries=["It is."]).copy_to(tmp_path / "to", **QUIET)
    heads = scanned.ingest(db, "heads", queries=["It is."], sites="head_out")
    weights = np.arange(6, dtype=np.float32).reshape(2, 3)
    save_projection(ExperimentFolder(db.path, "heads"), 1, Projection(weights, *np.ones((3, 2))))
    heads.copy_to(tmp_path / "to", layers=1, **QUIET)
    arrived = load_projection(ExperimentFolder(tmp_path / "to", "heads"), 1)
    np.testing.assert_array_equal(arrived.weights, weights)


@pytest.mark.parametrize(
    "pattern",
    [
        "tiny/*/hidden/c/0/1/0",
        "tiny/plan/*/runs.*",
        "tiny/results/geometry/*",
        "lenses/**/gain/c/0",
    ],
)
def test_damage_in_the_source_is_not_copied(copy, tmp_path, pattern):
    [file] = copy.path.glob(pattern)
    data = bytearray(file.read_bytes())
    data[60] ^= 1
    file.write_bytes(data)
    with pytest.raises(DamagedError, match=str(file)):
        copy["tiny"].copy_to(tmp_path / "to", **QUIET)
    assert fcdb.open(tmp_path / "to").experiments == []


def test_a_shard_in_anothers_place_is_not_copied(copy, tmp_path):
    shards = copy.path / "tiny" / "activations.zarr" / "hidden" / "c" / "0"
    shutil.copy(shards / "0" / "0", shards / "1" / "0")
    with pytest.raises(DamagedError, match="not the file that was committed"):
        copy["tiny"].copy_to(tmp_path / "to", **QUIET)


def test_a_file_that_arrives_changed_is_noticed(stored, db, monkeypatch):
    put = DiskStorage.put

    def garble(self, key, parts):
        data = b"".join(parts)
        put(self, key, [data[::-1] if key.endswith("hidden/c/0/1/0") else data])

    with monkeypatch.context() as patch, pytest.raises(StoreError, match="did not arrive"):
        patch.setattr(DiskStorage, "put", garble)
        stored["tiny"].copy_to(db, **QUIET)
    assert contents(stored["tiny"].copy_to(db, **QUIET).path) == contents(stored["tiny"].path)


def test_nothing_else_is_overwritten(copy, texts, tmp_path, snapshot, monkeypatch):
    (copy.path / "notes").mkdir()
    (copy.path / "notes" / "ideas.txt").write_text("Mine")
    before, exp = snapshot(tmp_path), copy["tiny"]
    for source, where, options, error, message in [
        (texts, copy, {"name": "tiny"}, StoreError, "is another experiment"),
        (exp, copy, {"name": "notes"}, StoreError, "is not an experiment"),
        (exp, copy, {}, UsageError, "the experiment itself"),
        (exp, copy, {"name": "../out"}, UsageError, "cannot name an experiment"),
        (exp, exp.path, {}, UsageError, "is an experiment"),
        (exp, copy.path / "notes" / "ideas.txt", {}, UsageError, "is a file"),
        (exp, "", {}, UsageError, "Name the database"),
        (exp, tmp_path, {"sites": "attention"}, UsageError, "other than attention"),
        (exp, tmp_path, {"sites": "mlp_out"}, NotStoredError, "--sites mlp_out"),
    ]:
        with pytest.raises(error, match=message):
            source.copy_to(where, **options)
    assert snapshot(tmp_path) == before
    with ExperimentFolder(copy.path, "new").lock(), pytest.raises(StoreError, match="is writing"):
        exp.copy_to(copy, name="new")
    monkeypatch.setattr("fcdb.store.copies.copying.free_bytes", lambda _: 1000)
    with pytest.raises(StoreError, match=r"1\.0 kB is free"):
        exp.copy_to(copy, name="new")
