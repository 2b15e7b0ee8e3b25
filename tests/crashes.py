"""Stop ingest, analyze and patch at seeded random moments, and check that nothing is lost.

Run it as `python tests/crashes.py N`. Every step is a process of its own, forked from one that has
done the imports, so that the moments fall in fcdb's work and not in start-up.
"""

import os
import random
import resource
import shutil
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path

os.environ |= {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
os.environ |= {"HF_HUB_DISABLE_PROGRESS_BARS": "1"}

import dask.array  # noqa: F401
import distributed.system  # noqa: F401
import pandas as pd
import tiny
import transformers.models.llama.modeling_llama  # noqa: F401
import xarray as xr

import fcdb.analysis.jobs.pipeline
import fcdb.database
import fcdb.ingest.pipeline
import fcdb.patching.pipeline
import fcdb.store.maintenance

fcdb.patching.pipeline.COMMIT_TOKENS = 10
STAGES = {
    "ingest": lambda db, model: db.ingest(
        model, tiny.QUERIES, name="x", partition_tokens=32, quiet=True
    ),
    "analyze": lambda db, model: db["x"].analyze(
        "behaviour,geometry,controls,verdicts", quiet=True
    ),
    "patch": lambda db, model: db["x"].patch("mlp", reverse=False, quiet=True),
}
FAULTS = ("kill", "interrupt", "full disk")


def start(action, *arguments, silent=False):
    if child := os.fork():
        return child
    try:
        action(*arguments)
    except BaseException:
        if not silent:
            traceback.print_exc()
        os._exit(1)
    os._exit(0)


def complete(action, *arguments):
    assert os.waitpid(start(action, *arguments), 0)[1] == 0, (action.__name__, arguments)


def run_stage(stage, folder, model, max_file_bytes=None):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if max_file_bytes:  # The system then fails longer writes, as a full disk does.
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes))
    STAGES[stage](fcdb.open(folder), model)


def compare(folder, reference, whole):
    """What is visible must be what the unbroken run has, and all of it if `whole`."""
    db, expected = fcdb.open(folder), fcdb.open(reference)["x"]
    if not db.experiments and not whole:
        return
    assert db.verify(quiet=True) == []
    exp = db["x"]
    if len(stored := exp.states()["query"]) or whole:
        assert not whole or len(stored) == len(tiny.RUNNABLE)
        where = f"query_id in {stored.values.tolist()}"
        got = exp.dataset().compute()
        xr.testing.assert_equal(got, expected.dataset(where).compute().sel(run=got.run))
    tables = exp.info()["results"]
    assert not whole or (
        tables == expected.info()["results"] and not [*folder.rglob(".draft*/unpublished")]
    )
    for table in tables:
        got, wanted = (e.sql(f"from {table} order by all").df() for e in (exp, expected))
        if table == "patching" and not whole:
            wanted = wanted[wanted.query_id.isin(got.query_id)].reset_index(drop=True)
        pd.testing.assert_frame_equal(got, wanted, atol=1e-5)


def main(n_trials, first_seed=0):
    with tempfile.TemporaryDirectory() as name:
        root, model, seconds = Path(name), Path(name) / "model", {}
        complete(lambda: tiny.save(model, *tiny.make_model()))
        before = {"ingest": None, "analyze": root / "ingest", "patch": root / "ingest"}
        for stage in STAGES:
            if before[stage]:
                shutil.copytree(before[stage], root / stage)
            started = time.monotonic()
            complete(run_stage, stage, root / stage, model)
            seconds[stage] = time.monotonic() - started
        stopped = Counter()
        for seed in range(first_seed, first_seed + n_trials):
            rng, folder = random.Random(seed), root / f"trial{seed}"
            stage, fault = list(STAGES)[seed % 3], FAULTS[seed // 3 % 3]
            if before[stage]:
                shutil.copytree(before[stage], folder)
            limit = int(500 * 40 ** rng.random()) if fault == "full disk" else None
            child = start(run_stage, stage, folder, model, limit, silent=True)
            if limit is None:
                time.sleep(rng.uniform(0.1, 0.95) * seconds[stage])
                os.kill(child, signal.SIGKILL if fault == "kill" else signal.SIGINT)
            stopped[f"{stage}, {fault}"] += os.waitpid(child, 0)[1] != 0
            complete(compare, folder, root / stage, False)
            complete(run_stage, stage, folder, model)
            complete(compare, folder, root / stage, True)
            shutil.rmtree(folder)
    print(
        f"{n_trials} trials lost nothing. Stopped before finishing: {stopped.total()}",
        dict(stopped),
    )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
