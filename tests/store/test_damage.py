"""Damage that leaves every file looking sound, and things that change under a reader."""

import json
import shutil

import dask
import numpy as np
import pytest
import tiny
import torch
from distributed import LocalCluster

from fcdb import errors
from fcdb.ingest import remote
from fcdb.store.folder import ExperimentFolder

COUNT = "select count(*) from runs where experiment = 'tiny'"


def test_shards_of_one_size_cannot_stand_in_for_each_other(db, llama_folder):
    alike = [dict(prompt=f"It is {word}", correct="the", incorrect="a") for word in ("a", "the")]
    exp = db.ingest(llama_folder, alike, partition_tokens=1, control=False)
    first, second = (exp.path / f"activations.zarr/readout/c/0/{n}/0" for n in (1, 4))
    assert first.stat().st_size == second.stat().st_size
    shutil.copy(second, first)
    with pytest.raises(errors.DamagedError, match=f"{first} .*not the file that was committed"):
        exp.states().compute()


def test_a_lazy_array_refuses_an_experiment_that_was_made_again(copy, llama_folder):
    held = copy["tiny"].states()
    copy.remove("tiny")
    for _ in ("removed", "made again"):
        with pytest.raises(errors.NotFoundError, match="removed or made again"):
            held.compute()
        copy.ingest(llama_folder, tiny.QUERIES[1:], name="tiny", partition_tokens=64)


@pytest.mark.parametrize(
    ("table", "file"),
    [("geometry", "results/geometry/all.parquet"), ("tokens", "plan/0000/runs.parquet")],
)
def test_sql_leaves_out_a_file_with_a_flipped_bit(copy, table, file):
    other = shutil.copytree(copy["tiny"].path, copy.path / "other")
    data = bytearray((other / file).read_bytes())
    data[40] ^= 4  # In the first page's values.
    (other / file).write_bytes(data)
    with pytest.warns(UserWarning, match=f"{other / file} is damaged"):
        assert copy.sql(f"select distinct experiment from {table}").fetchall() == [("tiny",)]


@pytest.mark.parametrize("part", ["manifest.json", "plan", "plan/0000"])
def test_an_experiment_that_lost_a_part_is_reported_and_can_be_removed(copy, part):
    expected = copy.sql(COUNT).fetchall()
    other = shutil.copytree(copy["tiny"].path, copy.path / "other")
    (other / part).rename(copy.path.parent / "lost")
    with pytest.warns(UserWarning, match=str(other / part)):
        assert copy.sql(COUNT).fetchall() == expected
        assert [exp.name for exp in copy.select()] == ["tiny"]
    [damage] = copy.verify()
    assert str(other / part) in damage.message
    copy.remove("other")
    assert not other.exists()


def shorten(file):
    metadata = json.loads(file.read_text())
    metadata["shape"][1] = 3
    file.write_text(json.dumps(metadata))


@pytest.mark.parametrize(
    ("name", "damage"), [("zarr.json", None), ("layer/c/0", None), ("readout/zarr.json", shorten)]
)
def test_verify_covers_what_only_plain_zarr_reads(copy, name, damage):
    file = copy.path / "tiny/activations.zarr" / name
    (damage or type(file).unlink)(file)
    [found] = copy.verify()
    assert str(file) in found.message


@pytest.mark.parametrize(
    ("name", "old", "new", "cause"),
    [
        ("manifest.json", '"n_units": 32', '"n_units": 33', "checksum"),
        ("commits/000000.json", '"cpu"', '"gpu"', "checksum"),
        ("activations.zarr/readout/zarr.json", "float32", "float16", "not those in the manifest"),
    ],
)
def test_metadata_that_is_well_formed_but_changed_is_refused(copy, name, old, new, cause):
    file = copy.path / "tiny" / name
    file.write_text(file.read_text().replace(old, new))
    with pytest.raises(errors.DamagedError, match=cause):
        copy["tiny"].states().compute()


def test_a_lost_table_is_made_again_with_those_that_it_is_read_with(copy):
    (copy.path / "tiny/results/probe_directions/all.parquet").unlink()
    assert "probe_directions" in copy["tiny"].analyze("probes")


@pytest.mark.slow
def test_growth_outdates_the_patches_that_used_probes(db, llama_folder, monkeypatch):
    monkeypatch.setattr("fcdb.studies.forced_completion.measures.probes.N_SWAPS", 2)
    sweep = {"sweep": "direction", "mode": "swap", "reverse": False}
    rows = "select query_id, patched from patching order by query_id, variant, metric, layer"
    grown, fresh = (
        db.ingest(llama_folder, name=f"of{n}", template="raw", limit=n) for n in (12, 18)
    )
    grown.patch(where="ordinal < 2", **sweep)
    before = grown.sql(rows).df()
    db.ingest(llama_folder, name=grown.name, template="raw", limit=18)
    grown.patch(where="ordinal = 0", **sweep)
    assert grown.info()["results"]["patch_curves"] == "stale"
    with pytest.warns(UserWarning, match="sweep='direction'"):
        kept = grown.sql(rows).df().query("query_id == 'q002'")
    assert kept.equals(before.query("query_id == 'q002'")) and len(kept)
    for exp in (grown, fresh):
        exp.patch(where="ordinal < 2", **sweep)
    assert set(grown.info()["results"].values()) == {"current"}
    after, expected = (exp.sql(rows).df()["patched"] for exp in (grown, fresh))
    np.testing.assert_allclose(after, expected, atol=1e-2)
    assert abs(after - before["patched"]).max() > 0.1


@pytest.mark.slow
def test_losing_the_scheduler_is_a_clear_error_and_keeps_the_commits(db, llama_folder, monkeypatch):
    settings = {"protocol": "tcp://", "host": "127.0.0.1", "dashboard_address": None}
    monkeypatch.setattr("fcdb.cluster.CONNECT_SECONDS", 2)
    options, commit = {"name": "x", "partition_tokens": 32}, ExperimentFolder.commit
    impatient = dask.config.set({"distributed.comm.timeouts.connect": "2s"})
    with (
        impatient,
        LocalCluster(n_workers=1, threads_per_worker=1, processes=False, **settings) as cluster,
    ):

        def commit_and_lose_it(*arguments):
            commit(*arguments)
            cluster.sync(cluster.scheduler.close)

        monkeypatch.setattr(ExperimentFolder, "commit", commit_and_lose_it)
        with pytest.raises(errors.ClusterError, match=r"has gone.*resume"):
            db.ingest(
                llama_folder,
                template="raw",
                limit=20,
                scheduler=cluster.scheduler_address,
                **options,
            )
    remote._release()  # The worker was in this process.
    assert torch.is_grad_enabled()
    assert db["x"].info()["n_stored"] > 0 and db.verify() == []
