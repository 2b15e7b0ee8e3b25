"""Crashes, repair, removal, old formats and clusters, with real processes."""

import io
import re
import shutil
import subprocess
import sys
import tarfile
import threading
import time
from multiprocessing import forkserver
from pathlib import Path

import dask
import numpy as np
import pytest
import tiny
import xarray as xr
from damage import DAMAGE
from distributed import LocalCluster

import fcdb
from fcdb import errors

TESTS = Path(__file__).parents[1]


@pytest.mark.slow
def test_stopping_at_random_moments_loses_nothing():
    done = subprocess.run(
        [sys.executable, TESTS / "crashes.py", "10"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert int(re.search(r"before finishing: (\d+)", done.stdout)[1]) >= 5


def test_a_live_writer_is_refused_at_once_and_a_dead_ones_lock_is_gone(copy):
    hold = """import sys, fcdb
with fcdb.open(sys.argv[1])["tiny"].folder.lock():
    print(flush=True)
    sys.stdin.read()"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", hold, copy.path], **pipes) as writer:
        writer.stdout.readline()
        for write in (copy["tiny"].analyze, lambda: copy.remove("tiny")):
            with pytest.raises(errors.StoreError, match="Another process is writing"):
                write()
        assert copy["tiny"].states().compute().sizes["query"] == 6
        writer.kill()
    assert copy["tiny"].analyze() == []


def replace_with_a_sibling(file):
    shutil.copy(file.parents[1] / "1" / "0", file)


@pytest.mark.slow
@pytest.mark.parametrize("damage", [*DAMAGE.values(), replace_with_a_sibling])
def test_verify_finds_a_damaged_shard_and_repair_recomputes_only_that(
    copy, stored, cli, llama_folder, damage
):
    assert cli("verify", "--db", copy.path)[0] == 0
    damage(file := copy.path / "tiny/activations.zarr/hidden/c/0/0/0")
    code, out, _ = cli("verify", "--db", copy.path)
    assert code == 1 and str(file) in out
    assert cli("verify", "--repair", "--db", copy.path)[0] == 0
    assert copy["tiny"].info()["status"] == "partial"
    assert [part.number for part in copy.plan(llama_folder, tiny.QUERIES, name="tiny").work] == [0]
    exp = copy.ingest(llama_folder, tiny.QUERIES, name="tiny")
    xr.testing.assert_allclose(
        exp.dataset().compute(), stored["tiny"].dataset().compute(), atol=1e-5
    )
    assert copy.verify() == [] and set(exp.info()["results"].values()) == {"current"}


@pytest.mark.parametrize(
    ("pattern", "repairable"),
    [
        ("lenses/*/lens.zarr/unembedding/c/0/0", True),
        ("tiny/results/geometry/all.parquet", True),
        ("tiny/commits/000001.json", True),
        ("tiny/plan/0000/runs.parquet", False),
        ("tiny/activations.zarr/readout/zarr.json", False),
        ("tiny/manifest.json", False),
    ],
)
def test_verify_covers_every_kind_of_file(copy, llama_folder, pattern, repairable):
    [file] = copy.path.glob(pattern)
    DAMAGE["truncated"](file)
    [damage] = copy.verify(repair=True)
    assert str(file) in damage.message and damage.repaired == repairable
    if repairable:
        copy.ingest(llama_folder, tiny.QUERIES, name="tiny")
    assert (copy.verify() == []) == repairable


def test_rm_asks_first_and_touches_only_its_experiment(copy, cli, snapshot, monkeypatch, tmp_path):
    outside = shutil.copytree(copy.path / "tiny", tmp_path / "outside")
    (copy.path / "linked").symlink_to(outside)
    shutil.copytree(outside, copy.path / "other")
    kept = [outside, copy.path / "tiny", copy.path / "lenses"]
    before = [snapshot(folder) for folder in kept]
    for typed, code in (("n\n", 1), ("", 1), ("y\n", 0)):
        assert "other" in copy.experiments
        monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
        assert cli("rm", "other", "--db", copy.path)[0] == code
    assert cli("rm", "linked", "--yes", "--db", copy.path)[0] == 0
    for name in ("..", "lenses", "../outside", "*", ""):
        assert cli("rm", name, "--yes", "--db", copy.path)[0] == 1
    assert copy.experiments == ["tiny"] and [snapshot(folder) for folder in kept] == before


def test_an_array_that_asks_for_pickle_is_not_opened(copy):
    hidden = copy.path / "tiny/activations.zarr/hidden"
    (hidden / "zarr.json").unlink()
    (hidden / ".zarray").write_text(
        '{"zarr_format": 2, "shape": [4, 999, 32], "chunks": [4, 999, 32], "dtype": "<f4",'
        ' "order": "C", "fill_value": 0, "compressor": null, "filters": [{"id": "pickle"}]}'
    )
    with pytest.raises(errors.DamagedError, match=r"zarr\.json is damaged"):
        copy["tiny"].run("drug", "query")


def test_a_database_of_format_1_opens_whole(tmp_path):
    with tarfile.open(TESTS / "formats/format-1.tar.xz") as tar:
        tar.extractall(tmp_path, filter="data")
    db, plain = fcdb.open(tmp_path / "db"), np.load(tmp_path / "plain_pass.npz")
    assert db.verify() == []
    run = db["pairs"].run("capital", "correct")
    np.testing.assert_allclose(run.hidden, plain["hidden"], atol=1e-4)
    np.testing.assert_allclose(run.attention, plain["attention"], atol=1e-4)
    np.testing.assert_allclose(db["pairs"].lens(run.hidden[-1, -1]), plain["logits"], atol=1e-4)
    with pytest.warns(UserWarning, match="is stale"):  # An older method computed it.
        assert db.sql("select count(*) from geometry").fetchall() == [(6 * 2 * 3,)]
    assert db.sql("select count(*) from patching").fetchall() == [(6 * 2 * 2 * 2,)]
    assert db["statements"].states()["label"].values.tolist() == [1, 0]
    assert db["statements"].dataset().compute().attention.sizes["readout"] == 2


@pytest.fixture
def forked_workers():
    """Workers, and those that replace them, are forked from one process that has the imports."""
    modules = ["fcdb.ingest.pipeline", "fcdb.studies.forced_completion.jobs"]
    forkserver.set_forkserver_preload([*modules, "transformers.models.llama.modeling_llama"])
    forkserver.ensure_running()
    with dask.config.set({"distributed.worker.multiprocessing-method": "forkserver"}):
        yield
    forkserver._forkserver._stop()


@pytest.mark.slow
@pytest.mark.usefixtures("forked_workers")
def test_a_cluster_gives_the_local_results_though_workers_are_killed(db, llama_folder):
    options = {"limit": 40, "template": "raw", "partition_tokens": 256, "device": "cpu"}
    local = db.ingest(llama_folder, name="local", **options)
    local.analyze("geometry,probes")
    settings = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    killed = []

    def kill_one_once(condition, worker):
        deadline = time.monotonic() + 200
        while not condition() and time.monotonic() < deadline:
            time.sleep(0.005)
        killed.append(bool(condition()))
        worker.process.process._process.kill()

    with LocalCluster(n_workers=2, **settings) as cluster:
        address, (first, second) = cluster.scheduler_address, cluster.workers.values()
        midway = lambda: 2 <= len(list(db.path.glob("spread/commits/*.json"))) < 12  # noqa: E731
        threading.Thread(target=kill_one_once, args=(midway, first)).start()
        spread = db.ingest(llama_folder, name="spread", scheduler=address, **options)
        busy = lambda: any(w.processing for w in list(cluster.scheduler.workers.values()))  # noqa: E731
        threading.Thread(target=kill_one_once, args=(busy, second)).start()
        spread.analyze("geometry,probes", scheduler=address)
    assert killed == [True, True] and db.verify(["spread"]) == []
    xr.testing.assert_allclose(spread.dataset().compute(), local.dataset().compute(), atol=1e-5)
    for measure, table in (("norm_ratio", "geometry"), ("score", "probe_scores")):
        got, expected = (e.sql(f"from {table} order by all").df()[measure] for e in (spread, local))
        np.testing.assert_allclose(got, expected, atol=1e-2)
    assert not (spread.path / ".staging").exists()
