"""A copy is compared with its source through the API, and with an ingest of the same layers."""

import shutil
from contextlib import contextmanager
from itertools import count

import first_release
import numpy as np
import pandas as pd
import planted
import pytest
import scanned
import tiny
import xarray as xr
from light import light_database

import fcdb
from fcdb.errors import DamagedError, NotStoredError, StoreError, UsageError
from fcdb.patching.tables import PATCHING
from fcdb.store.copies.destination import Destination
from fcdb.store.folder import ExperimentFolder
from fcdb.store.materialize import add_batch
from fcdb.store.projections import Projection, load_projection, save_projection
from fcdb.store.storage import DiskStorage

light = pytest.fixture(light_database, name="light")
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
    with pytest.raises(NotStoredError, match="sites='mlp_act'"):
        part.states(site="mlp_act")
    with pytest.raises(StoreError, match="a copy that holds resid at 0, 2, not"):
        texts.copy_to(db)


def test_results_come_back_from_a_part(light, tmp_path):
    part = light["tiny"].copy_to(tmp_path / "laptop", layers=1, **QUIET)
    assert set(part.info()["results"].values()) == {"current"}
    part.save("mine", pd.DataFrame({"n": [1]}))
    assert part.copy_to(light, **QUIET).sql("SELECT n FROM mine").fetchall() == [(1,)]
    assert light["tiny"].manifest.has_every_state


@pytest.mark.parametrize("number", [0, 12, -1])
def test_a_killed_copy_is_invisible_and_resumes(light, tmp_path, monkeypatch, number):
    source, n_files = light["tiny"], len(contents(light["tiny"].path)) + 1
    with killed_at(monkeypatch, number % n_files) as first, pytest.raises(KeyboardInterrupt):
        source.copy_to(tmp_path, **QUIET)
    assert fcdb.open(tmp_path).experiments == [] and not (tmp_path / "tiny").exists()

    with killed_at(monkeypatch, n_files) as second:
        copy = source.copy_to(tmp_path, **QUIET)
    assert contents(copy.path) == contents(source.path)
    assert not {key for key in first if key.startswith("commits")} & {*second}
    assert not (tmp_path / ".copying").exists()


def test_another_copy_takes_nothing_from_a_killed_one(light, texts, db, monkeypatch):
    with killed_at(monkeypatch, 40), pytest.raises(KeyboardInterrupt):
        texts.copy_to(db, name="tiny", **QUIET)
    assert contents(light["tiny"].copy_to(db, **QUIET).path) == contents(light["tiny"].path)


def test_the_source_may_grow_meanwhile(light, tmp_path, monkeypatch, grow):
    source, put, before = light["tiny"], Destination.put, light["tiny"].states().compute()

    def grow_once(self, key, parts):
        monkeypatch.setattr(Destination, "put", put)
        grow(light)
        put(self, key, parts)

    monkeypatch.setattr(Destination, "put", grow_once)
    twin = source.copy_to(tmp_path / "to", **QUIET)
    xr.testing.assert_identical(twin.states().compute(), before)
    assert set(twin.info()["results"].values()) == {"current"}

    source.analyze("geometry", **QUIET)
    assert_same(source.copy_to(tmp_path / "to", **QUIET), source)
    assert twin.info()["results"]["geometry"] == "current"
    assert contents(twin.path) == contents(source.path)


def test_copies_that_grew_apart_are_refused(light, tmp_path, grow, llama_folder, snapshot):
    light["tiny"].copy_to(other := fcdb.open(tmp_path / "to"), **QUIET)
    grow(other).analyze("geometry", **QUIET)
    before = snapshot(other.path)
    light["tiny"].copy_to(other, **QUIET)  # It is only ahead.
    own = dict(id="own", prompt="Fire is", correct="hot", incorrect="cold")
    light.ingest(llama_folder, [*tiny.QUERIES, own], name="tiny", **QUIET)
    with pytest.raises(StoreError, match="ingested into separately"):
        light["tiny"].copy_to(other)
    assert snapshot(other.path) == before


def test_an_update_loses_no_work_done_in_the_copy(light, tmp_path, monkeypatch):
    source = light["tiny"]
    twin = source.copy_to(tmp_path / "to", **QUIET)
    monkeypatch.setattr("fcdb.store.materialize.next_batch", lambda *_: 1)  # As in two buckets.
    for exp, ids in ((source, "ab"), (twin, "bc")):
        rows = {"query_id": list(ids), "sweep": "mlp", "variant": "", "readout": "end"}
        add_batch(exp.folder, PATCHING, pd.DataFrame(rows | {"reverse": False}), {}, {})
        exp.save("notes", pd.DataFrame({"note": [ids]}))

    with pytest.warns(UserWarning, match="another version"):
        source.copy_to(tmp_path / "to", **QUIET)
    patched = twin.sql("SELECT query_id FROM patching ORDER BY 1").fetchall()
    assert patched == [("a",), ("b",), ("c",)]
    assert twin.sql("SELECT note FROM notes").fetchall() == [("ab",)]
    [kept] = twin.path.glob("results/notes/*set-aside*")
    assert pd.read_parquet(kept).note.tolist() == ["bc"]


def test_an_update_leaves_no_file_of_a_replaced_result_beside_the_new_one(db, tmp_path):
    states = np.random.default_rng(0).normal(size=(40, 1, 4))
    source = planted.imported(db, states, y=np.arange(40) % 2, size=states[:, 0, 0])
    source.probe("y", baseline="size", **planted.QUICK)
    twin = source.copy_to(tmp_path / "to", **QUIET)
    twin.probe("y", baseline="size", name="mine", **planted.QUICK)
    source.probe("y", where="ordinal < 30", replace=True, **planted.QUICK)

    with pytest.warns(UserWarning, match="another version"):
        source.copy_to(tmp_path / "to", **QUIET)
    scores = twin.sql("SELECT probe, n FROM column_probes ORDER BY probe").fetchall()
    assert scores == [("mine", 40), ("y", 30)]
    assert twin.sql("SELECT DISTINCT probe FROM probe_baselines").fetchall() == [("mine",)]
    [kept] = twin.path.glob("results/probe_baselines/*set-aside*")
    assert set(pd.read_parquet(kept).probe) == {"y"}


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
    assert (
        copy.patch("mlp", where="ordinal = 9", reverse=False, model=folder / "model", **QUIET) > 0
    )
    assert_same(copy.copy_to(folder / "old", **QUIET), copy)
    assert source.manifest.format_version == 2 and fcdb.open(folder / "old").verify(**QUIET) == []


def test_projections_go_even_where_the_lens_is(db, tmp_path):
    scanned.ingest(db, "plain", queries=["It is."]).copy_to(tmp_path / "to", **QUIET)
    heads = scanned.ingest(db, "heads", queries=["It is."], sites="head_out")
    weights = np.arange(6, dtype=np.float32).reshape(2, 3)
    save_projection(
        ExperimentFolder(db.path, "heads"), "head_out", 1, Projection(weights, *np.ones((3, 2)))
    )
    heads.copy_to(tmp_path / "to", layers=1, **QUIET)
    arrived = load_projection(ExperimentFolder(tmp_path / "to", "heads"), "head_out", 1)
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
def test_damage_in_the_source_is_not_copied(light, tmp_path, pattern):
    [file] = light.path.glob(pattern)
    data = bytearray(file.read_bytes())
    data[60] ^= 1
    file.write_bytes(data)
    with pytest.raises(DamagedError, match=str(file)):
        light["tiny"].copy_to(tmp_path / "to", **QUIET)
    assert fcdb.open(tmp_path / "to").experiments == []


def test_a_shard_in_anothers_place_is_not_copied(light, tmp_path):
    shards = light.path / "tiny" / "activations.zarr" / "hidden" / "c" / "0"
    shutil.copy(shards / "0" / "0", shards / "1" / "0")
    with pytest.raises(DamagedError, match="not the file that was committed"):
        light["tiny"].copy_to(tmp_path / "to", **QUIET)


def test_a_file_that_arrives_changed_is_noticed(light, db, monkeypatch):
    put = DiskStorage.put

    def garble(self, key, parts):
        data = b"".join(parts)
        put(self, key, [data[::-1] if key.endswith("hidden/c/0/1/0") else data])

    with monkeypatch.context() as patch, pytest.raises(StoreError, match="did not arrive"):
        patch.setattr(DiskStorage, "put", garble)
        light["tiny"].copy_to(db, **QUIET)
    assert contents(light["tiny"].copy_to(db, **QUIET).path) == contents(light["tiny"].path)


def test_nothing_else_is_overwritten(light, texts, tmp_path, snapshot, monkeypatch):
    (light.path / "notes").mkdir()
    (light.path / "notes" / "ideas.txt").write_text("Mine")
    before, exp = snapshot(tmp_path), light["tiny"]
    for source, where, options, error, message in [
        (texts, light, {"name": "tiny"}, StoreError, "is another experiment"),
        (exp, light, {"name": "notes"}, StoreError, "is not an experiment"),
        (exp, light, {}, UsageError, "the experiment itself"),
        (exp, light, {"name": "../out"}, UsageError, "cannot name an experiment"),
        (exp, exp.path, {}, UsageError, "is an experiment"),
        (exp, light.path / "notes" / "ideas.txt", {}, UsageError, "is a file"),
        (exp, "", {}, UsageError, "Name the database"),
        (exp, tmp_path, {"sites": "attention"}, UsageError, "other than attention"),
        (exp, tmp_path, {"sites": "mlp_out"}, NotStoredError, "sites='mlp_out'"),
    ]:
        with pytest.raises(error, match=message):
            source.copy_to(where, **options)
    assert snapshot(tmp_path) == before
    with ExperimentFolder(light.path, "new").lock(), pytest.raises(StoreError, match="is writing"):
        exp.copy_to(light, name="new")
    monkeypatch.setattr("fcdb.store.copies.copying.free_bytes", lambda _: 1000)
    with pytest.raises(StoreError, match=r"1\.0 kB is free"):
        exp.copy_to(light, name="new")
