"""Time the calls of `calls.py` that read or analyse, beside plain scripts that do the same work.

The scripts are in `plain_scripts.py`. A call fails unless both sides give the same values. Each
side runs in a new process on one core, with its imports done and the experiment or its Zarr arrays
open. The figure is the least CPU time. The plain scripts are given fcdb's folds, permutations and
held-out tokens for free.
"""

import argparse
import importlib.util
import os
import pickle
import re
import sys
import tempfile
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import calls
import numpy as np
import pandas as pd
import plain_scripts
import pyarrow.parquet as pq

# The large store of `calls.py` has 32 units, and shows fixed costs. The wide one shows throughput.
STORES = ["large", "wide"]
WIDE_UNITS, WIDE_PAIRS = 768, 150
N_PERMUTATIONS = 19
# A side is not repeated once it has used this much CPU time.
REPEAT_SECONDS = 1.0


def unchanged(values):
    return values


def picked(*names):
    """Return a function that takes these variables, coordinates or columns from a result."""
    return lambda result: {name: result[name] for name in names}


def array_and(*coords):
    """Return a function that takes a DataArray's values, and these coordinates."""
    return lambda array: {array.name: array} | picked(*coords)(array)


def of_run(run):
    sites = {name: run[name].dropna("layer") for name in ("hidden", "mlp_out", "head_out")}
    return sites | picked("attention", "text")(run)


def of_batches(batches):
    """Return the batches' sizes and each unit's sorted values, since the two shuffles differ."""
    return {"sizes": [*map(len, batches)], "values": np.sort(np.concatenate(batches), axis=0)}


def of_rows(rows):
    return {**pd.DataFrame(sorted(rows, key=lambda row: [c for c in row if type(c) in (str, int)]))}


def of_export(file):
    table = pq.read_table(file)
    return {
        name: plain_scripts.flat(table[name]) if name.startswith("layer_") else table[name]
        for name in table.column_names
    }


class Case(NamedTuple):
    """A plain script, and functions that take the values to compare from each side's result."""

    script: str
    of_fcdb: Callable
    of_plain: Callable = unchanged
    tolerance: float = 1e-4
    """The largest difference allowed, as a share of the largest value."""


CASES = {
    "db.sql('SELECT text, count(*) FROM tokens GROUP BY text').fetchall()": Case(
        "plain.count_tokens('db')", of_rows, of_rows
    ),
    "exp.sql('SELECT * FROM geometry').fetchall()": Case(
        "plain.result_table(exp, 'geometry')", of_rows, of_rows
    ),
    "db.compare('exp', 'raw')": Case("plain.compare(exp, raw)", array_and()),
    "exp.run('q1', 'correct')": Case("plain.run(exp, 'q1', 'correct')", of_run),
    "exp.states().compute()": Case("plain.states(exp)", array_and("domain")),
    "exp.states(where='ordinal % 2 = 0').compute()": Case(
        "plain.states(exp, even_only=True)", array_and("domain")
    ),
    "exp.lens(exp.states()).compute()": Case("plain.lens(exp)", array_and()),
    "texts.states('mean').compute()": Case("plain.mean_states(texts)", array_and("topic")),
    "texts.token_states(1).compute()": Case(
        "plain.token_states(texts, 1)", array_and("query_id", "position", "text", "topic")
    ),
    "list(texts.batches(1, size=256))": Case(
        "plain.batches(texts, 1, 256)", of_batches, of_batches
    ),
    "texts.top('direction.npy', layer=1)": Case(
        "plain.top(texts, 'direction.npy', 1)", picked("query_id", "position", "score", "context")
    ),
    "texts.project('direction.npy', layer=1, name='mine').fetchall()": Case(
        "plain.project(texts, 'direction.npy', 1, 'mine')", of_rows, of_rows
    ),
    "texts.neighbours('t1', layer=1)": Case(
        "plain.neighbours(texts, 't1', 1)", picked("query_id", "similarity")
    ),
    # scikit-learn's solver stops earlier, which changes the predictions of a few rows.
    f"texts.probe('topic', layers=[1], permutations={N_PERMUTATIONS})": Case(
        "plain.probe(texts, 1, **np.load('probe.npz'))",
        picked("score", "auroc", "baseline"),
        tolerance=0.01,
    ),
    "texts.fit_lens()": Case(
        "plain.fit_lens(texts, **np.load('lens.npz'))", picked("kl_plain", "kl_fitted", "penalty")
    ),
    "texts.encode('sae.npz', layer=1)": Case(
        "plain.encode(texts, 'sae.npz', 1)", picked("fvu", "l0", "n_dead")
    ),
    "texts.export('out.parquet')": Case("plain.export(texts, 'out.parquet')", of_export, of_export),
}


def build_wide_store():
    import tiny

    import fcdb

    model, db = Path("../wide-model").resolve(), fcdb.open()
    tiny.save(model, *tiny.make_model(hidden_size=WIDE_UNITS, num_hidden_layers=1, head_dim=8))
    calls.write_inputs(WIDE_PAIRS, WIDE_UNITS)
    db.ingest(model, "texts.jsonl", name="texts")
    exp = db.ingest(model, "pairs.jsonl", name="exp", sites=["resid", "head_out", "mlp_out"])
    exp.copy_to(db, name="raw")
    exp.analyze(only=["geometry"])


def save_random_choices():
    """Save the folds and permutations of fcdb's probe, and the tokens of its fitted lens."""
    import fcdb
    from fcdb.analysis import fitted_lens
    from fcdb.analysis.probe_options import ProbeOptions
    from fcdb.analysis.probes.column_probe import ColumnProbe
    from fcdb.store.view import View

    folder, options = fcdb.open()["texts"].folder, ProbeOptions()
    rows = ColumnProbe.training_rows(folder, "topic", options)
    design = ColumnProbe.of(folder, "topic", rows, None, options).design
    np.savez("probe.npz", folds=design.folds, labelings=design.labelings(N_PERMUTATIONS, 0))
    split = fitted_lens._split_tokens(View.of(folder).scan(-1).without_first(), 0.2, 0)
    fitting = np.concatenate([piece.places for piece in split.fitting.pieces()])
    np.savez("lens.npz", fitting=fitting, tuning=split.tuning.starts, test=split.test.starts)


def respond(request, store):
    """Time one side of a case and save its values, or build the store if `request` is None."""
    import fcdb

    if request is None:
        if store == "wide":
            build_wide_store()
        else:
            calls.respond(None, store)
        return save_random_choices()
    call, side = request
    case = CASES[call]
    code = compile(call if side == "fcdb" else case.script, "<call>", "eval")
    db = fcdb.open()
    names = {"db": db, "plain": plain_scripts, "np": np}
    for name in ("exp", "raw", "texts"):
        # Each side opens both, so that they find Arrow and Zarr equally warm.
        names[name] = {"fcdb": db[name], "plain": plain_scripts.Files(db.path / name)}[side]
    result, figures = calls.evaluate(code, names)
    values = case.of_fcdb(result) if side == "fcdb" else case.of_plain(result)
    with Path(f"../{side}.pickle").open("wb") as file:
        pickle.dump({name: np.asarray(value).ravel() for name, value in values.items()}, file)
    return figures


def require_same_values(folder, tolerance):
    """Raise an error unless the plain script gave every value that was taken from fcdb's result."""
    own, plain = (pickle.loads((folder / f"{s}.pickle").read_bytes()) for s in ("fcdb", "plain"))
    for name, values in own.items():
        if values.dtype.kind == "f":
            limit = tolerance * np.abs(np.nan_to_num(values)).max()
            np.testing.assert_allclose(plain[name], values, 0, limit, err_msg=str(name))
        else:
            np.testing.assert_array_equal(plain[name], values, str(name))


def measure(version, call, store, repeats):
    """Return the least CPU seconds of fcdb and of the plain script, which take turns."""
    seconds = {"fcdb": [], "plain": []}
    for _ in range(repeats):
        for side, samples in seconds.items():
            if sum(samples) < REPEAT_SECONDS:
                samples.append(version.measure([call, side], store)["cpu"])
    require_same_values(version.folder, CASES[call].tolerance)
    return min(seconds["fcdb"]), min(seconds["plain"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", default="", metavar="PATTERN", help="A regular expression, as in 'wide.*top'."
    )
    parser.add_argument("--repeats", type=int, default=5, help="How often to run a short call.")
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.serve:
        return calls.serve(respond)
    cases = [
        (s, call) for s in STORES for call in CASES if re.search(arguments.only, f"{s}: {call}")
    ]
    if not cases:
        parser.error(f"No call matches {arguments.only!r}.")
    if arguments.repeats < 1:
        parser.error("--repeats must be at least 1.")

    package = Path(importlib.util.find_spec("fcdb").origin).parent
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    failed = []
    with (
        tempfile.TemporaryDirectory(prefix="fcdb-bench-") as folder,
        closing(calls.Version(package, Path(folder), __file__)) as version,
    ):
        for store in dict.fromkeys(store for store, _ in cases):
            version.build(store)
        print(f"{'fcdb ms':>9}{'Plain ms':>10}{'Ratio':>7}")
        for store, call in cases:
            try:
                own, plain = measure(version, call, store, arguments.repeats)
            except (calls.CallFailed, AssertionError) as error:
                print(f"{store}: {call} failed:\n{error}", file=sys.stderr)
                failed.append(f"{store}: {call}")
                continue
            print(
                f"{own * 1e3:9.1f}{plain * 1e3:10.1f}{own / plain:7.2f}  {store}: {call}",
                flush=True,
            )
    if failed:
        sys.exit("These calls failed:\n" + "\n".join(failed))


if __name__ == "__main__":
    main()
