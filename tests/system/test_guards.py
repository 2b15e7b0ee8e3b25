"""Guards that no ordinary run needs. Each test here fails when its guard is taken out."""

import gc
import json
import os
import shutil
import stat
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import duckdb
import numcodecs
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tiny
import torch
import xarray as xr
import zarr
from damage import forge
from distributed import LocalCluster
from transformers import AutoModelForCausalLM

import fcdb
from fcdb import errors
from fcdb.analysis.scheduling import Workers, workers
from fcdb.store.folder import ExperimentFolder
from fcdb.store.labelled import Labelled
from fcdb.studies.forced_completion import per_query

SMALL = dict(name="tiny", limit=3, partition_tokens=64, device="cpu")
NOTES = pd.DataFrame({"note": [7]})


@pytest.fixture(scope="module")
def cluster():
    """One worker in this process, so that a test can watch what it does."""
    settings = {"protocol": "tcp://", "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(n_workers=1, threads_per_worker=2, processes=False, **settings) as local:
        yield local


def watch(monkeypatch, owner, name, observer):
    """Call `observer` with the result and the arguments of each call to a function."""
    real = getattr(owner, name)

    def watched(*arguments, **options):
        observer(result := real(*arguments, **options), *arguments)
        return result

    monkeypatch.setattr(owner, name, watched)


def version(status):
    """A file counts as flushed only if it has not been written to since."""
    is_file = stat.S_ISREG(status.st_mode)
    return (status.st_ino, status.st_size, status.st_mtime_ns) if is_file else status.st_ino


@pytest.mark.parametrize("spread", [False, True], ids=["here", "on a cluster"])
def test_files_are_flushed_before_they_are_published(
    db, llama_folder, monkeypatch, request, spread
):
    scheduler = request.getfixturevalue("cluster").scheduler_address if spread else None
    arrays, flushed, unflushed, renames = db.path / "tiny/activations.zarr", [], [], []

    def renamed(_, source, target):
        target = Path(target)
        if arrays in target.parents or "/." in f"/{target.relative_to(db.path).as_posix()}":
            return
        needed = [target, *target.rglob("*")]
        if target.parent.name == "commits":
            shards = [arrays / name for name in json.loads(target.read_text())["files"]]
            needed += [*shards, *(shard.parent for shard in shards), arrays / "hidden/zarr.json"]
        unflushed.extend(path for path in needed if version(path.stat()) not in flushed)
        renames.append((target, len(flushed)))

    watch(monkeypatch, os, "fsync", lambda _, file: flushed.append(version(os.fstat(file))))
    watch(monkeypatch, os, "replace", renamed)
    exp = db.ingest(llama_folder, tiny.QUERIES, scheduler=scheduler, **SMALL)
    exp.analyze("geometry")
    assert unflushed == []
    expected = {exp.path, *exp.path.glob("commits/*"), exp.path / "results/geometry/all.parquet"}
    assert expected <= {target for target, _ in renames}
    # A rename itself lasts only once its folder is flushed.
    assert all(version(target.parent.stat()) in flushed[then:] for target, then in renames)


def test_a_table_that_cannot_be_finished_leaves_the_old_one(copy, monkeypatch):
    def full_disk(*_):
        raise OSError(28, "No space left on device")

    copy["tiny"].save("mine", NOTES)
    watch(monkeypatch, pq.ParquetWriter, "write_table", full_disk)
    with pytest.raises((OSError, errors.StoreError), match="No space"):
        copy["tiny"].save("mine", NOTES + 1, replace=True)
    assert copy.sql("select note from mine").fetchall() == [(7,)]


def test_what_a_killed_writer_left_is_cleared_away(copy, stored, llama_folder):
    exp = copy["tiny"]
    commit = exp.path / "commits/000000.json"
    (staged := exp.path / ".staging/dead").mkdir(parents=True)
    for name in json.loads(commit.read_text())["files"]:
        shard = exp.path / "activations.zarr" / name
        shard.write_bytes(shard.read_bytes()[:-30])
    commit.unlink()
    copy.ingest(llama_folder, tiny.QUERIES, name="tiny")
    assert not staged.exists()
    xr.testing.assert_allclose(*(e.states().compute() for e in (exp, stored["tiny"])), atol=1e-5)


def alter_a_value(file, column):
    """Flip a bit such that the file still decodes, and only a checksum can tell."""
    data, group = file.read_bytes(), pq.read_metadata(file).row_group(0)
    [chunk] = (c for c in map(group.column, range(group.num_columns)) if c.path_in_schema == column)

    def values(contents):
        return pq.ParquetFile(pa.BufferReader(contents)).read([column])[column].to_pylist()

    # A dictionary page holds the values if there is one, and ends where the data page starts.
    page = range(chunk.data_page_offset, chunk.data_page_offset + chunk.total_compressed_size)
    if chunk.has_dictionary_page:
        page = range(chunk.dictionary_page_offset, chunk.data_page_offset)
    for place in reversed(page):
        altered = data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :]
        try:
            if values(altered) != values(data):
                return file.write_bytes(altered)
        except (OSError, ValueError):
            continue
    pytest.fail(f"no bit of {column} can be flipped unnoticed")


@pytest.mark.parametrize(
    ("pattern", "column", "read"),
    [
        ("tiny/results/geometry/all.parquet", "norm_ratio", None),
        ("tiny/plan/0000/queries.parquet", "query_hash", None),
        ("tiny/plan/0000/runs.parquet", "answer_row", lambda exp: exp.states()),
        ("lenses/*/vocabulary.parquet", "text", lambda exp: exp.load_lens()),
    ],
    ids=["result", "queries", "runs", "vocabulary"],
)
def test_an_altered_value_in_a_table_is_found(copy, pattern, column, read):
    [file] = copy.path.glob(pattern)
    alter_a_value(file, column)
    [damage] = copy.verify()
    assert str(file) in damage.message
    if read:
        with pytest.raises(errors.DamagedError, match=file.name):
            read(copy["tiny"])


def test_verify_changes_nothing_unless_asked_to_repair(copy, snapshot):
    (copy.path / "tiny/activations.zarr/hidden/c/0/0/0").unlink()
    (copy.path / "tiny/results/geometry/all.parquet").write_text("junk")
    before = snapshot(copy.path / "tiny")
    assert [damage.repaired for damage in copy.verify()] == [False, False]
    assert snapshot(copy.path / "tiny") == before


def test_verify_finds_a_gap_in_a_shard_that_is_otherwise_sound(copy):
    arrays, commit = copy.path / "tiny/activations.zarr", copy.path / "tiny/commits/000000.json"
    zarr.open_array(arrays / "hidden", mode="r+")[0, 0] = np.nan
    names = json.loads(commit.read_text())["files"]
    forge(commit, files={name: (arrays / name).stat().st_size for name in names})
    [damage] = copy.verify()
    assert "hidden has gaps in partition 0" in damage.message


def test_verify_finds_a_commit_that_the_plan_does_not_cover(copy):
    record = json.loads((copy.path / "tiny/commits/000000.json").read_text())
    (copy.path / "tiny/commits/000099.json").write_text(json.dumps(record | {"partition": 99}))
    [damage] = copy.verify()
    assert "plan lacks a part" in damage.message


def test_a_damaged_experiment_stops_no_other_in_the_catalog(copy):
    other = shutil.copytree(copy.path / "tiny", copy.path / "other")
    (other / "plan/0000/runs.parquet").write_text("junk")
    fcdb.open(copy.path)
    with duckdb.connect(copy.path / "catalog.duckdb", read_only=True) as catalog:
        assert catalog.sql("select distinct experiment from runs").fetchall() == [("tiny",)]


def test_a_new_table_reaches_the_catalog_while_a_reader_holds_it(copy):
    with duckdb.connect(copy.path / "catalog.duckdb", read_only=True):
        copy["tiny"].save("mine", NOTES)
    with duckdb.connect(copy.path / "catalog.duckdb", read_only=True) as catalog:
        assert catalog.sql("select note from mine").fetchall() == [(7,)]


def test_sql_runs_nothing_that_was_put_in_the_catalog(copy):
    with duckdb.connect(copy.path / "catalog.duckdb") as catalog:
        catalog.sql("create macro upper(text) as 'planted'")
    assert copy.sql("select upper(experiment) from experiments").fetchall() == [("TINY",)]


def test_the_name_of_a_results_folder_is_never_run_as_sql(copy):
    results = copy.path / "tiny/results"
    shutil.copytree(results / "geometry", results / 'a" AS SELECT 1; CREATE VIEW "planted')
    assert ("planted",) not in copy.sql("show tables").fetchall()


@pytest.mark.parametrize(
    "write",
    [
        lambda db: db["tiny"].patch("mlp", where="query_id = 'short'"),
        lambda db: db["tiny"].save("mine", NOTES),
        lambda db: db.verify(repair=True),
    ],
    ids=["patch", "save", "repair"],
)
def test_every_writer_is_refused_while_another_writes(copy, write):
    with ExperimentFolder(copy.path, "tiny").lock():
        with pytest.raises(errors.StoreError, match="Another process is writing"):
            write(copy)
        assert copy.verify() == []


def test_a_manifest_cannot_make_repair_delete_a_folder_outside(copy, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    forge(copy.path / "tiny/manifest.json", lens="../../outside")
    [damage] = copy.verify(repair=True)
    assert outside.exists() and "not a fingerprint" in damage.message


@pytest.mark.filterwarnings("ignore:The Pickle codec is deprecated")
def test_an_old_array_format_inside_zarr_json_cannot_ask_for_pickle(copy, monkeypatch):
    def decode(*_):
        pytest.fail("a chunk was handed to pickle")

    [array] = copy.path.glob("lenses/*/lens.zarr/gain")
    layout = dict(node_type="array", zarr_format=2, shape=[32], chunks=[32], order="C")
    codecs = dict(dtype="|O", filters=[{"id": "vlen-bytes"}], compressor={"id": "pickle"})
    (array / "zarr.json").write_text(json.dumps(layout | codecs | {"fill_value": None}))
    (array / "0").write_text("junk")
    monkeypatch.setattr(numcodecs.Pickle, "decode", decode)
    with pytest.raises(errors.DamagedError, match=r"zarr\.json is damaged"):
        copy["tiny"].load_lens()


def test_no_command_runs_a_models_own_code_unasked(copy, cli, tmp_path):
    (model := tmp_path / "model").mkdir()
    config = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    (model / "config.json").write_text(json.dumps(config))
    (model / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (queries := tmp_path / "queries.jsonl").write_text(json.dumps(tiny.QUERIES[1]))
    for command in (["ingest"], ["run"], ["generate"], ["patch"], ["queries", "check", queries]):
        code, _, err = cli(*command, "--model", model, "--db", copy.path)
        assert code == 1 and "--trust-remote-code" in err, command
    # A database that someone else made chooses which model is patched.
    record = copy.path / "tiny/model.json"
    chosen = {"name": str(model), "path_digests": []}
    record.write_text(json.dumps(json.loads(record.read_text()) | chosen))
    with pytest.raises(errors.ModelError, match="trust_remote_code=True"):
        copy["tiny"].patch("mlp")
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
def test_an_analysis_task_holds_a_few_queries_or_one_layer(copy, monkeypatch):
    shutil.rmtree(copy.path / "tiny/results")
    held = []
    watch(monkeypatch, Labelled, "load_states", lambda states, *_: held.append(states.sizes))
    monkeypatch.setattr(per_query, "TASK_QUERIES", 2)
    copy["tiny"].analyze("geometry")
    assert max(sizes["query"] for sizes in held) < len(tiny.RUNNABLE)
    held.clear()
    copy["tiny"].analyze("probes")
    assert {sizes["layer"] for sizes in held} == {1}


def test_the_results_of_many_tasks_are_not_held_at_once():
    with workers(None) as pool:
        n_tasks = 100 * pool.n_threads
        assert len(next(pool.waves([int] * n_tasks))) < n_tasks


def test_processes_keep_the_tasks_order_and_run_only_a_little_ahead():
    with ThreadPoolExecutor(2) as executor:
        tasks = (partial(int, n) for n in range(100))
        waves = Workers(2, "threads", lambda: executor).waves_in_processes(tasks)
        assert next(waves) == (0,)
        n_taken = next(tasks)()
        assert n_taken < 10
        assert [n for wave in waves for n in wave] == [n for n in range(1, 100) if n != n_taken]


def test_a_worker_loads_the_model_once_and_leaves_the_arrays_to_the_coordinator(
    db, cluster, llama_folder, monkeypatch
):
    models, movers, arrays = [], set(), db.path / "tiny/activations.zarr"

    def renamed(_, source, target):
        if arrays in Path(target).parents and Path(target).name != "zarr.json":
            movers.add(threading.current_thread())

    def loaded(result, *_):
        models.append(weakref.ref(result[0]))

    watch(monkeypatch, os, "replace", renamed)
    watch(monkeypatch, AutoModelForCausalLM, "from_pretrained", loaded)
    exp = db.ingest(llama_folder, tiny.QUERIES, scheduler=cluster.scheduler_address, **SMALL)
    assert len(list(exp.path.glob("commits/*"))) > 1
    assert len(models) == 2  # The coordinator's and the worker's.
    assert movers == {threading.current_thread()}
    gc.collect()
    assert models[1]() is None


def test_a_worker_with_other_weights_is_refused(db, cluster, llama_folder, tmp_path, monkeypatch):
    folder = shutil.copytree(llama_folder, tmp_path / "model")
    other = tiny.save(tmp_path / "other", *tiny.make_model(seed=1))
    db.ingest(folder, tiny.QUERIES, **SMALL | {"limit": 1})

    def swap_the_weights(*_):
        if other.exists():
            folder.rename(tmp_path / "first")
            other.rename(folder)

    watch(monkeypatch, AutoModelForCausalLM, "from_pretrained", swap_the_weights)
    with pytest.raises(errors.SettingsMismatchError, match="A worker has other weights"):
        db.ingest(folder, tiny.QUERIES, scheduler=cluster.scheduler_address, **SMALL)
    assert db["tiny"].info()["n_stored"] == 1


def test_device_map_auto_offers_every_gpu_and_no_disk(db, llama, llama_folder, monkeypatch):
    def load(*_, **options):
        raise SystemExit(options)  # The GPUs are pretended, so this is as far as it can go.

    gpu = SimpleNamespace(total_memory=4 * llama[0].num_parameters())
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr("fcdb.model.hardware._fault_of", lambda _: None)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: gpu)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (gpu.total_memory,) * 2)
    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", load)
    with pytest.raises(errors.ModelError, match="Use `device_map='auto'`"):
        db.ingest(llama_folder, tiny.QUERIES)
    with pytest.raises(SystemExit) as stopped:
        db.ingest(llama_folder, tiny.QUERIES, device_map="auto")
    asked = stopped.value.code
    assert (asked["device_map"], list(asked["max_memory"] or ())) == ("auto", [0, 1, "cpu"])
