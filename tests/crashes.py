"""Stop ingest, analyze and patch at seeded moments, and check that nothing is lost.

Run it as `python tests/crashes.py N`. Each stop and each recovery is a process of its own, forked
from one that has done the imports. fcdb publishes each file by renaming it, so a moment is one of a
stage's renames: just before it, or a short random time after. That falls in the work however busy
the machine is.
"""

import argparse
import gc
import itertools
import json
import os
import random
import resource
import shutil
import signal
import sys
import tempfile
import threading
import traceback
from collections import Counter
from pathlib import Path
from unittest import mock

os.environ |= {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
os.environ |= {"HF_HUB_DISABLE_PROGRESS_BARS": "1"}

import dask.array  # noqa: F401
import distributed.system  # noqa: F401
import first_release
import pandas as pd
import pyarrow.dataset  # noqa: F401
import tiny
import transformers.models.llama.modeling_llama  # noqa: F401
import xarray as xr

import fcdb.analysis.jobs
import fcdb.database
import fcdb.ingest.pipeline
import fcdb.patching.pipeline
import fcdb.store.labelled
import fcdb.store.maintenance
import fcdb.studies.forced_completion.jobs


# Not set at import, since pytest imports this module and every test would inherit it.
@mock.patch("fcdb.patching.pipeline.COMMIT_TOKENS", 10)
def patch_in_small_commits(db, _):
    return db[NAME].patch("mlp", reverse=False, quiet=True)


NAME = "all"  # As in the archive of the first release.
MAX_DELAY = 0.02
# The first text's partition holds a prefix of all the others.
TEXTS = [f"{first_release.HEADER} {query['prompt']}" for query in tiny.QUERIES]
SMALL = {"name": NAME, "partition_tokens": 32, "quiet": True}
STAGES = {
    "pairs": lambda db, root: db.ingest(root / "llama", tiny.QUERIES, **SMALL),
    "texts": lambda db, root: db.ingest(
        root / "llama", TEXTS, sites="resid,mlp_act,head_out", tokens="all,mean", **SMALL
    ),
    "upgrade": lambda db, root: db.ingest(root / "model", root / "pairs.jsonl", **SMALL),
    "analyze": lambda db, _: db[NAME].analyze("behaviour,geometry,controls,verdicts", quiet=True),
    "patch": patch_in_small_commits,
}
# The database that a stage starts from. `db` is the first release's.
STARTS_FROM = {"upgrade": "db", "analyze": "pairs", "patch": "pairs"}
SIGNALS = {"kill": signal.SIGKILL, "interrupt": signal.SIGINT}
FAULTS = (*SIGNALS, "full-disk")


def run(action, *arguments, silent=False):
    """Call `action` in a new process, and return its exit code."""
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    try:
        action(*arguments)
    except BaseException:
        if not silent:
            traceback.print_exc()
        os._exit(1)
    os._exit(0)


def complete(action, *arguments):
    assert run(action, *arguments) == 0, (action.__name__, arguments)


def on_rename(callback):
    sys.addaudithook(lambda event, _: callback() if event == "os.rename" else None)


def run_stage(stage, folder):
    STAGES[stage](fcdb.open(folder), folder.parent)


def run_unbroken(stage, folder):
    """Run a stage, and leave its number of renames in a file beside its database."""
    renames = itertools.count()
    on_rename(lambda: next(renames))
    run_stage(stage, folder)
    folder.with_suffix(".renames").write_text(str(next(renames)))


def run_with_fault(stage, folder, fault, moment, rng):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    renames, delay = itertools.count(), rng.choice([0, rng.uniform(0, MAX_DELAY)])

    def stop():
        os.kill(os.getpid(), SIGNALS[fault])

    def stop_at_the_moment():
        if next(renames) == moment:
            threading.Timer(delay, stop).start() if delay else stop()

    if fault in SIGNALS:
        on_rename(stop_at_the_moment)
    else:  # The system then fails longer writes, as a full disk does.
        resource.setrlimit(resource.RLIMIT_FSIZE, (int(500 * 40 ** rng.random()),) * 2)
    run_stage(stage, folder)


def compare(folder, reference, whole):
    """What is visible must be what the unbroken run has, and all of it if `whole`."""
    db, expected = fcdb.open(folder), fcdb.open(reference)[NAME]
    if not db.experiments and not whole:
        return
    assert db.verify(quiet=True) == []
    exp = db[NAME]
    stored = exp.states()["query"].values.tolist()
    assert not whole or stored == expected.states()["query"].values.tolist()
    assert reference.name != "upgrade" or len(stored) >= first_release.N_STORED
    if stored:
        where = f"query_id in {stored}"
        got = exp.dataset().compute()
        xr.testing.assert_equal(got, expected.dataset(where).compute().sel(run=got.run))
        for site in exp.manifest.settings.sites:
            rows = exp.states(site=site)
            xr.testing.assert_equal(rows, expected.states(where=where, site=site).sel(run=rows.run))
    tables = exp.info()["results"]
    assert not whole or (
        tables == expected.info()["results"] and not [*folder.rglob(".draft*/unpublished")]
    )
    for table in tables:
        got, wanted = (e.sql(f"from {table} order by all").df() for e in (exp, expected))
        if table == "patching" and not whole:
            wanted = wanted[wanted.query_id.isin(got.query_id)].reset_index(drop=True)
        pd.testing.assert_frame_equal(got, wanted, atol=1e-5)


def recover(stage, folder, reference):
    compare(folder, reference, whole=False)
    run_stage(stage, folder)
    compare(folder, reference, whole=True)


def committed_files(folder):
    """Return each commit and its shards, with the time at which it was written."""
    commits = list(folder.glob(f"{NAME}/commits/*.json"))
    names = (name for commit in commits for name in json.loads(commit.read_bytes())["files"])
    shards = [folder / NAME / "activations.zarr" / name for name in names]
    return {file: file.stat().st_mtime_ns for file in commits + shards}


def progress(stage, folder, reference):
    """Say how far a stage had got, from its files."""
    if stage in ("analyze", "patch"):
        return "some results" if any(folder.glob("*/results/*/*.parquet")) else "no results"
    if not (manifest := folder / NAME / "manifest.json").exists():
        return "no experiment"
    if json.loads(manifest.read_bytes())["format_version"] == 1:
        return "format 1"
    if stage == "upgrade" and not (folder / NAME / "plan" / "0001").exists():
        return "new manifest only"
    is_whole = len(committed_files(folder)) == len(committed_files(reference))
    return "all committed" if is_whole else "partly committed"


def set_up(stage, folder):
    if stage in STARTS_FROM:
        shutil.copytree(folder.parent / STARTS_FROM[stage], folder)
    return folder


def trial(root, stage, fault, moment, rng):
    """Stop a stage, check, run it again and check. Return how far it had got."""
    folder, reference = set_up(stage, root / "trial"), root / stage
    before = committed_files(folder)
    code = run(run_with_fault, stage, folder, fault, moment, rng, silent=True)
    assert code in (0, -signal.SIGKILL) or fault != "kill", "It failed before it was killed."
    reached, at_stop = progress(stage, folder, reference), committed_files(folder)
    complete(recover, stage, folder, reference)
    assert before.items() <= at_stop.items() <= committed_files(folder).items()
    shutil.rmtree(folder)
    return reached if code else None


def main(n_trials, first_seed, stages, faults):
    gc.freeze()  # Otherwise each child's first collection copies all of this process's memory.
    with tempfile.TemporaryDirectory() as name:
        root, moments, outcomes = first_release.unpack(Path(name), only=NAME), {}, Counter()
        complete(lambda: tiny.save(root / "llama", *tiny.make_model()))
        for stage in (s for s in STAGES if s in {*stages, *map(STARTS_FROM.get, stages)}):
            complete(run_unbroken, stage, set_up(stage, root / stage))
            n_renames = int((root / f"{stage}.renames").read_text())
            moments[stage] = random.Random(stage).sample(range(n_renames), n_renames)
        for seed in range(first_seed, first_seed + n_trials):
            turn, stage = seed // len(stages), stages[seed % len(stages)]
            fault, moment = faults[turn % len(faults)], moments[stage][turn % len(moments[stage])]
            try:
                outcomes[stage, fault, trial(root, stage, fault, moment, random.Random(seed))] += 1
            except AssertionError as error:
                error.add_note(f"Seed {seed}: {fault} at rename {moment} of {stage}.")
                raise
    n_stopped = sum(n for (*_, reached), n in outcomes.items() if reached)
    print(f"{n_trials} trials lost nothing. Stopped before finishing: {n_stopped}")
    print("Renames:", ", ".join(f"{stage} {len(moments[stage])}" for stage in stages))
    for (stage, fault, reached), n in sorted(outcomes.items(), key=str):
        print(f"{n:>5}  {stage}, {fault}: {reached or 'it had finished'}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("n_trials", type=int)
    parser.add_argument("first_seed", type=int, nargs="?", default=0)
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=list(STAGES))
    parser.add_argument("--faults", nargs="+", choices=FAULTS, default=FAULTS)
    main(**vars(parser.parse_args()))
