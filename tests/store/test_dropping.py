"""What a drop keeps is compared with the experiment as it was."""

import io
import shutil
from itertools import count

import first_release
import numpy as np
import pytest
import tiny
import xarray as xr
from light import light_database

import fcdb
from fcdb.errors import (
    DamagedError,
    NotFoundError,
    NotStoredError,
    SettingsMismatchError,
    StoreError,
    UsageError,
)
from fcdb.store.files import files_under
from fcdb.store.shards import ShardReader
from fcdb.store.storage import DiskStorage

light = pytest.fixture(light_database, name="light")
QUIET = {"quiet": True}
SHARD = "activations.zarr/hidden/c/0/1/0"


def assert_keeps(exp, whole, layers):
    np.testing.assert_array_equal(exp.dataset().hidden, whole.dataset().hidden.sel(layer=layers))
    np.testing.assert_array_equal(exp.states(), whole.states().sel(layer=layers))


def test_a_drop_frees_space_and_keeps_the_rest(light, stored, llama_folder, grow):
    exp, whole = light["tiny"], stored["tiny"]
    selected, n_bytes = exp.states(), exp.info()["bytes"]
    freed = exp.drop(sites="attention", **QUIET) + exp.drop(layers=[0, 2], **QUIET)
    kept = [layer for layer in range(exp.manifest.shape.n_layers + 1) if layer not in (0, 2)]

    assert_keeps(exp, whole, kept)
    assert freed == pytest.approx(n_bytes - exp.info()["bytes"], abs=1000) and freed > n_bytes / 4
    plain = xr.open_zarr(exp.path / "activations.zarr", consolidated=False)
    before = xr.open_zarr(whole.path / "activations.zarr", consolidated=False)
    xr.testing.assert_equal(plain, before[["hidden", "readout"]].sel(layer=kept))
    assert light.verify(**QUIET) == []
    assert set(exp.info()["results"].values()) == {"current"}
    assert exp.analyze("geometry", **QUIET) == []
    assert exp.sql("FROM geometry").fetchall() == whole.sql("FROM geometry").fetchall()
    with pytest.raises(NotStoredError, match="Layer 2 has been dropped and is not stored, only 1"):
        exp.token_states(2)
    with pytest.raises(NotFoundError, match="Select it again"):
        selected.compute()

    with pytest.raises(SettingsMismatchError, match="captured with attention 'none'"):
        grow(light)
    more = [*tiny.QUERIES, dict(id="more", prompt="Snow is", correct="cold", incorrect="hot")]
    light.ingest(llama_folder, more, name="tiny", layers=kept, attention="none", **QUIET)
    alone = light.ingest(llama_folder, more[-1:], name="alone", **QUIET)
    grown, expected = (each.run("more", "correct").hidden for each in (exp, alone))
    np.testing.assert_allclose(grown, expected.sel(layer=kept), atol=1e-4)


@pytest.mark.parametrize("number", [2, 3, -2])
def test_a_killed_drop_can_be_read_and_finished(light, stored, tmp_path, monkeypatch, number):
    exp, put, counter = light["tiny"], DiskStorage.put, count()
    unbroken = fcdb.open(shutil.copytree(light.path, tmp_path / "unbroken"))["tiny"]

    def put_or_stop(self, key, parts, limit=np.inf):
        if self.folder.name == "tiny" and next(counter) >= limit:
            raise KeyboardInterrupt
        put(self, key, parts)

    with monkeypatch.context() as patch:
        patch.setattr(DiskStorage, "put", put_or_stop)
        unbroken.drop(layers="1:", **QUIET)
        limit, counter = number % next(counter), count()
        patch.setattr(DiskStorage, "put", lambda *arguments: put_or_stop(*arguments, limit))
        with pytest.raises(KeyboardInterrupt):
            exp.drop(layers="1:", **QUIET)

    assert_keeps(exp, stored["tiny"], [0])
    assert set(exp.info()["results"].values()) == {"current"}
    [damage] = light.verify(repair=True, **QUIET)
    assert "finish it with `fcdb drop" in damage.message and not damage.repaired
    with pytest.raises(StoreError, match="has not finished"):
        exp.copy_to(tmp_path / "to")

    exp.drop(layers="1:" if number % 2 else None, **QUIET)
    names = files_under(unbroken.path)
    assert files_under(exp.path) == names
    assert all((exp.path / n).read_bytes() == (unbroken.path / n).read_bytes() for n in names)


def test_a_reader_in_mid_shard_never_gets_another_layer(db, llama_folder):
    # Full chunks of random states do not compress, so those of all layers have one size.
    exp = db.ingest(llama_folder, [tiny.HEADER * 3], partition_tokens=16, **QUIET)
    reader = ShardReader(DiskStorage(exp.path), SHARD, exp.manifest.shape.n_layers + 1)
    into = np.empty((16, exp.manifest.shape.n_units), np.float32)
    np.testing.assert_array_equal(next(reader.read([1], into)), exp.token_states(1)[16:32])
    exp.drop(layers=1, **QUIET)
    with pytest.raises(ValueError, match="checksum"):
        next(reader.read([1], into))


def test_damage_neither_stops_a_drop_nor_is_hidden_by_it(light):
    exp = light["tiny"]
    shutil.copy(exp.path / SHARD.replace("0/1/0", "0/0/0"), exp.path / SHARD)
    exp.drop(layers=0, **QUIET)
    assert not exp.manifest.before_drop
    with pytest.raises(DamagedError, match=SHARD):
        exp.token_states(1).compute()
    assert [damage.repaired for damage in light.verify(repair=True, **QUIET)] == [True]


@pytest.mark.parametrize("name", ["grown", "none"])
def test_format_1(tmp_path, name):
    db, other = (fcdb.open(first_release.unpack(tmp_path / n, name) / "db") for n in "ab")
    db[name].drop(layers=0, sites="resid", **QUIET)
    assert_keeps(db[name], other[name], list(range(1, db[name].manifest.shape.n_layers + 1)))
    assert db[name].manifest.format_version == 2 and db.verify(**QUIET) == []


def test_a_refused_drop_changes_nothing(light, snapshot, cli, monkeypatch, tmp_path):
    exp, before = light["tiny"], snapshot(light.path)
    for options, error, message in [
        ({}, UsageError, "Say what to drop"),
        ({"layers": ":"}, UsageError, "fcdb rm"),
        ({"sites": "resid"}, UsageError, "fcdb rm"),
        ({"sites": "mlp_act"}, NotStoredError, "not stored"),
        ({"sites": "attention", "layers": 99}, UsageError, "out of range"),
        ({"sites": "hidden"}, UsageError, "no site 'hidden'"),
        ({"sites": []}, UsageError, "at least one"),
    ]:
        with pytest.raises(error, match=message):
            exp.drop(**options)
    monkeypatch.setattr("sys.stdin", io.StringIO("n\n"))
    status, _, err = cli("drop", "tiny", "--layers", "1", "--db", light.path)
    assert status == 1 and "Delete resid at 1; attention at 1 from" in err
    assert snapshot(light.path) == before

    arrays = exp.path / "activations.zarr"
    arrays.symlink_to(arrays.rename(tmp_path / "elsewhere"))
    with pytest.raises(StoreError, match="is a link"):
        exp.drop(sites="attention")
    assert (tmp_path / "elsewhere" / "attention").exists() and not exp.manifest.before_drop
