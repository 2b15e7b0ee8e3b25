"""Each feature that reads or writes an experiment gives in a bucket what it gives on a disk."""

import threading

import numpy as np
import pandas as pd
import pytest
import saes
import scanned
from bucket_fixtures import FIXTURES

import fcdb

endpoint, s3, network, bucket = FIXTURES
QUIET = {"quiet": True}


def use_every_feature(db, model, sae):
    options = dict(sites="resid,head_out", layers=None, attention="none", **QUIET)
    exp = db.ingest(model, scanned.rows(), name="texts", partition_tokens=1024, **options)
    direction = np.arange(32, dtype=np.float32)
    exp.probe("topic", layers=[1], permutations=19, **QUIET)
    exp.project(direction, 1, name="ramp")
    exp.encode(sae, force=True, **QUIET)
    exp.fit_lens(**QUIET)
    exp.predictions(top_k=1, **QUIET), exp.predictions(top_k=2, **QUIET)
    for limit in (2, 4):
        few = db.ingest(
            model,
            scanned.rows(),
            name="few",
            limit=limit,
            layers=-1,
            predictions=limit > 2,
            **QUIET,
        )
    db.divergence("texts", "few", **QUIET)
    exp.attribution([5, 6], **QUIET)
    exp.steer(direction, 1, generate=2, where="ordinal < 2", **QUIET)
    pairs = [
        dict(prompt=f"{word} is", contrast_prompt=f"{word} in", correct="cold", incorrect="hot")
        for word in ("Snow", "It")
    ]
    contrasts = db.ingest(model, pairs, name="contrasts", **QUIET)
    contrasts.circuit(**QUIET)
    return {
        "edges": contrasts.sql("FROM edges ORDER BY ALL").df(),
        "from_ingest": few.sql("FROM predictions ORDER BY ALL").df(),
        "top": exp.top(direction, 1, k=3),
        "neighbours": exp.neighbours("t1", 1, k=3),
        "batch": pd.DataFrame(next(iter(exp.batches(1, 16)))),
        "cka": db.compare("texts", **QUIET).to_pandas(),
    } | {table: exp.sql(f"FROM {table} ORDER BY ALL").df() for table in exp.info()["results"]}


@pytest.mark.slow
def test_every_feature_gives_in_a_bucket_what_it_gives_on_a_disk(
    bucket, db, llama_folder, tmp_path
):
    remote, sae = fcdb.open(bucket.url), saes.saelens(tmp_path / "sae")
    here, there = (use_every_feature(each, llama_folder, sae) for each in (db, remote))
    assert here.keys() == there.keys() >= {"features", "column_probes", "attribution", "steering"}
    for name, frame in here.items():
        pd.testing.assert_frame_equal(there[name], frame, obj=name)
    assert set(remote["texts"].info()["results"].values()) == {"current"}
    assert remote.verify(**QUIET) == []


@pytest.mark.parametrize("how", ["mean", "max"])
def test_pooling_reads_several_shards_at_once(bucket, network, db, llama_folder, how):
    options = dict(layers=1, partition_tokens=256, **QUIET)
    here = db.ingest(llama_folder, scanned.rows(), name="texts", **options)
    there, shards, overlapped = here.copy_to(bucket.url, **QUIET), set(), []
    second_asked = threading.Event()

    def hold_first_shard(method, path):
        if "/hidden/c/" in path and path not in shards:
            shards.add(path)
            if len(shards) == 1:
                overlapped.append(second_asked.wait(10))
            second_asked.set()

    network.fault = hold_first_shard
    np.testing.assert_array_equal(there.states(how), here.states(how))
    assert len(shards) > 1 and all(overlapped)
