"""A prefix that several partitions need: when it is damaged, and when a cluster computes it."""

import threading

import duckdb
import numpy as np
import pytest
import tiny
import xarray as xr
from distributed import LocalCluster
from first_release import HEADER
from reference import plain_pass

from fcdb.errors import NotFoundError
from fcdb.store.arrays import Activations
from fcdb.store.folder import ExperimentFolder

# The last text shares nothing, and is long enough to have a partition to itself.
TEXTS = [f"{HEADER} {query['prompt']}" for query in tiny.QUERIES] + [f"No. {HEADER}"]
OPTIONS = {"sites": "resid,mlp_act", "attention": "all", "partition_tokens": 32}


def ids_in(connection, table):
    return {query_id for (query_id,) in connection.sql(f"select query_id from {table}").fetchall()}


def visible(db):
    """Return the ids of the stored texts, on which every way of reading must agree."""
    exp = db["texts"]
    ids = set(exp.states()["query"].values)
    assert set(exp.dataset()["query"].values) == set(exp.token_states(1).query_id.values) == ids
    with duckdb.connect(db.path / "catalog.duckdb", read_only=True) as catalog:
        for connection in (db, exp, catalog):
            assert all(ids_in(connection, table) == ids for table in ("queries", "runs", "tokens"))
            assert connection.sql("select n_stored from experiments").fetchall() == [(len(ids),)]
    return ids


def test_repairing_a_prefix_hides_the_runs_that_need_it_until_it_is_stored_again(db, llama_folder):
    exp = db.ingest(llama_folder, TEXTS, name="texts", **OPTIONS)
    whole, (*sharing, apart) = exp.dataset().compute(), exp.states()["query"].values
    assert visible(db) == {*sharing, apart}
    dependent = "select query_id from runs where partition > 0 and path_starts[1] = 0"
    dependents = exp.sql(dependent).fetchall()
    assert len(dependents) >= 3
    others = {file: file.stat().st_mtime_ns for file in sorted(exp.path.glob("commits/*"))[1:]}

    (exp.path / "activations.zarr/mlp_act/c/0/0/0").write_bytes(b"")
    assert [damage.repaired for damage in db.verify(repair=True, quiet=True)] == [True]
    assert visible(db) == {apart} and exp.info()["status"] == "partial"
    with pytest.raises(NotFoundError, match="Run the ingest again"):
        exp.run(dependents[0][0])

    assert [part.number for part in db.plan(llama_folder, TEXTS, name="texts", **OPTIONS).work] == [
        0
    ]
    db.ingest(llama_folder, TEXTS, name="texts", **OPTIONS)
    assert visible(db) == {*sharing, apart} and db.verify(quiet=True) == []
    xr.testing.assert_allclose(exp.dataset().compute(), whole, atol=1e-5)
    assert {file: file.stat().st_mtime_ns for file in others} == others


@pytest.mark.slow
def test_a_cluster_commits_a_prefix_first_though_it_is_computed_last(
    db, llama, llama_folder, monkeypatch
):
    local = db.ingest(llama_folder, TEXTS, name="local", **OPTIONS)
    needs = {part.number: part.needs for part in ExperimentFolder(db.path, "local").partitions()}
    assert sum(0 in of_partition for of_partition in needs.values()) >= 3
    committed, commit, write = [], ExperimentFolder.commit, Activations.write
    last_is_committed = threading.Event()  # It needs no other, so it does not have to wait.

    def noted_commit(folder, partition, record):
        commit(folder, partition, record)
        committed.append(partition.number)
        if partition.number == max(needs):
            last_is_committed.set()

    def delayed_write(activations, partition, values, to):
        assert partition.number or last_is_committed.wait(120)
        return write(activations, partition, values, to)

    monkeypatch.setattr(ExperimentFolder, "commit", noted_commit)
    monkeypatch.setattr(Activations, "write", delayed_write)
    # The workers are threads, so that they see the delay.
    settings = {
        "processes": False,
        "protocol": "tcp",
        "host": "127.0.0.1",
        "dashboard_address": None,
    }
    with LocalCluster(n_workers=2, threads_per_worker=2, **settings) as cluster:
        address = cluster.scheduler_address
        spread = db.ingest(llama_folder, TEXTS, name="spread", scheduler=address, **OPTIONS)

    assert sorted(committed) == list(needs) and committed[0] == max(needs)
    assert all(set(needs[number]) <= set(committed[:n]) for n, number in enumerate(committed))
    assert db.verify(quiet=True) == []
    xr.testing.assert_allclose(spread.dataset().compute(), local.dataset().compute(), atol=1e-5)
    for query_id, text in zip(spread.states()["query"].values, TEXTS, strict=True):
        hidden, attention, _ = plain_pass(llama[0], llama[1](text).input_ids)
        np.testing.assert_allclose(spread.run(query_id).hidden, hidden, atol=1e-3)
        np.testing.assert_allclose(spread.run(query_id).attention, attention, atol=1e-4)
