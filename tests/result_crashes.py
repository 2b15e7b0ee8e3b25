"""Kill calls that replace results or labels, or add layers, at seeded moments.

Run it as `python tests/result_crashes.py N`. It stops each call as `crashes.py` does. The tables
and states must then be those from before the call or those from after it, and the same call must
finish the job.
"""

import argparse
import gc
import importlib
import pickle
import pkgutil
import random
import shutil
import signal
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import crashes
import numpy as np
import plain_tokens as plain
import tiny

import fcdb.store.catalog_file

VECTORS = np.random.default_rng(0).normal(size=(2, 32))
SHARED = {"replace": True, "quiet": True}
# Each makes one of two different results under one name.
CALLS = {
    "encode": lambda exp, n: exp.encode(
        plain.sae(n), name="s", site="resid", layer=1, centre=False, **SHARED
    ),
    "probe": lambda exp, n: exp.probe(
        "topic", where=f"ordinal >= {4 * n}", layers=1, method="mass_mean", permutations=0, **SHARED
    ),
    "fit_lens": lambda exp, n: exp.fit_lens(seed=n, **SHARED),
    "steer": lambda exp, n: exp.steer(VECTORS[n], 1, tokens=[" the", " a"], name="up", **SHARED),
}
STAGES = {verb: lambda db, _, verb=verb: CALLS[verb](db["e"], 1) for verb in CALLS}
STAGES["copy"] = lambda db, root: fcdb.open(root / "source")["e"].copy_to(db, quiet=True)
STAGES["extend"] = lambda db, _: db["e"].extend(layers=2, sites="resid,head_out", quiet=True)
STAGES["annotate"] = lambda db, _: db["e"].annotate(token_labels(2), replace=True)
crashes.STAGES |= STAGES


def token_labels(version):
    """Two columns, for queries in both parts of the plan."""
    return [{"id": f"t{n:02}", "position": 1, "a": version, "b": n * version} for n in (1, 19)]


def prepare(root):
    """Make the database that each stage starts from, and the one that `copy` updates it from."""
    model = tiny.save(root / "llama", *tiny.make_model())
    db = fcdb.open(root / "texts")
    exp = db.ingest(model, plain.texts(20), name="e", layers=[1, 3], quiet=True)
    source = exp.copy_to(root / "source", quiet=True)
    for verb, call in CALLS.items():
        call(exp.copy_to(root / f"{verb}-start", quiet=True), 0)
        call(source, 0)
    source.copy_to(root / "copy-start", quiet=True)
    for call in CALLS.values():
        call(source, 1)
    texts = [text | {"text": tiny.HEADER + text["text"]} for text in plain.texts(20)]
    for stage in ("extend", "annotate"):
        for n in (12, 20):
            options = {"name": "e", "layers": 1, "partition_tokens": 32, "quiet": True}
            exp = fcdb.open(root / f"{stage}-start").ingest(model, texts[:n], **options)
        for version in range(2):
            exp.annotate(token_labels(version), replace=True)


def contents(folder):
    exp = fcdb.open(folder)["e"]
    states = exp.info()["results"]
    found = {t: (states[t], exp.sql(f"FROM {t} ORDER BY ALL").fetchall()) for t in states}
    if exp.manifest.annotations:
        history = exp.sql("SELECT * EXCLUDE (replaced_at) FROM label_history ORDER BY ALL")
        found["labels"] = exp.sql("FROM tokens ORDER BY ALL").fetchall(), history.fetchall()
        found["states"] = {name: Rounded(array.values) for name, array in exp.dataset().items()}
    return found


class Rounded:
    """An array that equals another up to rounding, which depends on where a call was resumed."""

    def __init__(self, values):
        self.values = values

    def __eq__(self, other):
        ours, theirs = self.values, other.values
        return ours.shape == theirs.shape and np.allclose(ours, theirs, 1e-4, 1e-4, equal_nan=True)


def remember(root, stage):
    versions = [contents(root / f"{stage}-start"), contents(root / stage)]
    changed = {"extend": ["states"], "annotate": ["labels"]}.get(stage, versions[0])
    assert all(versions[0][table] != versions[1][table] for table in changed)
    (root / f"{stage}.pickle").write_bytes(pickle.dumps(versions))


def recover(stage, folder):
    old, new = pickle.loads((folder.parent / f"{stage}.pickle").read_bytes())
    found = contents(folder)
    reached = "old" if found == old else "new" if found == new else "partial"
    if reached == "partial":  # Only steering commits its rows in batches.
        assert stage == "steer" and {state for state, _ in found.values()} == {"partial"}
        assert all({*map(repr, found[t][1])} <= {*map(repr, new[t][1])} for t in found)
    crashes.run_stage(stage, folder)
    assert contents(folder) == new and fcdb.open(folder).verify(quiet=True) == []
    folder.with_suffix(".reached").write_text(reached)


def main(n_trials, first_seed, stages):
    warnings.simplefilter("ignore", UserWarning)
    for module in pkgutil.walk_packages(fcdb.__path__, "fcdb."):  # Once, and not in every child.
        if module.name.split(".")[1] in ("analysis", "ingest", "patching", "store"):
            importlib.import_module(module.name)
    gc.freeze()
    with tempfile.TemporaryDirectory() as name:
        root, outcomes = Path(name), Counter()
        crashes.complete(prepare, root)
        for stage in stages:
            whole = shutil.copytree(root / f"{stage}-start", root / stage)
            crashes.complete(crashes.run_unbroken, stage, whole)
            crashes.complete(remember, root, stage)
        for seed in range(first_seed, first_seed + n_trials):
            stage, rng = stages[seed % len(stages)], random.Random(seed)
            moment = rng.randrange(int((root / f"{stage}.renames").read_text()))
            folder = shutil.copytree(root / f"{stage}-start", root / "trial")
            code = crashes.run(crashes.run_with_fault, stage, folder, "kill", moment, rng)
            try:
                assert code in (0, -signal.SIGKILL), "It failed before it was killed."
                crashes.complete(recover, stage, folder)
            except AssertionError as error:
                error.add_note(f"Seed {seed}: a kill at rename {moment} of {stage}.")
                raise
            outcomes[stage, (root / "trial.reached").read_text() if code else "finished"] += 1
            shutil.rmtree(folder)
    print(f"{n_trials} trials lost nothing.")
    for (stage, reached), n in sorted(outcomes.items()):
        print(f"{n:>5}  {stage}: {reached}")


if __name__ == "__main__":
    # crashes.py covers the catalog. Without it, every kill here falls among a result's files.
    fcdb.store.catalog_file._write = lambda *_: None
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("n_trials", type=int)
    parser.add_argument("first_seed", type=int, nargs="?", default=0)
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=list(STAGES))
    main(**vars(parser.parse_args()))
