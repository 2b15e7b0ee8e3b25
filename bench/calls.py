"""Time every public call and command, on a small store and on one ten times as large.

It measures the fcdb that Python finds, so PYTHONPATH picks the version. It uses only the public API
and the command line, so that it runs on any version. docs/performance.md describes the method.
"""

import argparse
import compileall
import gc
import importlib
import importlib.util
import json
import os
import pkgutil
import random
import re
import resource
import runpy
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
import traceback
from contextlib import ExitStack, closing
from pathlib import Path

# The number of pairs in each store. There are `TEXTS_PER_PAIR` times as many plain texts.
SIZES = {"small": 24, "large": 240}
TEXTS_PER_PAIR = 16
N_UNITS = 32
SLOWER = 1.10
# A call is not repeated once it has used this much CPU time, since long calls vary least.
REPEAT_SECONDS = 0.25

# `exp` holds pairs with all their results, `raw` the same pairs with none, and `texts` plain texts.
# `answers` holds graded responses, and `heads` queries and keys, each in a database of its own.
# Lazy results are computed, so that the reading is timed too.
PYTHON_CALLS = [
    "fcdb.open()",
    "db['exp']",
    "db.path",
    "db.experiments",
    "db.select()",
    "db.one('exp')",
    "db.plan(model, 'pairs.jsonl', name='new')",
    "db.ingest(model, 'pairs.jsonl', name='new')",
    "db.ingest(model, 'texts.jsonl', name='new')",
    "db.ingest(model, 'texts.jsonl', name='new', layers=1, predictions=True)",
    "db.ingest(model, ['One more text.'], name='texts', append=True)",
    "db.generate(model, 'texts.jsonl', name='new', limit=n_pairs // 4, max_new_tokens=2)",
    "db.generate(model, 'texts.jsonl', name='new', limit=n_pairs // 4, samples=4, stop='.')",
    "db.early_warning(model, 'questions.jsonl', name='new', limit=n_pairs, forced=False)",
    "db.import_activations('states.npy', 'texts.jsonl', name='new', layers=[4, 8])",
    "db.sql('SELECT text, count(*) FROM tokens GROUP BY text').fetchall()",
    "db.saved('table2').fetchall()",
    "db.compare('exp', 'raw')",
    "db.divergence('exp', 'raw')",
    "db.transfer('exp', 'raw')",
    "db.report(['exp'])",
    "db.explore().stop()",
    "db.verify()",
    "db.write_index()",
    "db.remove('raw')",
    "db.clean()",
    "exp.name",
    "exp.path",
    "exp.manifest",
    "exp.folder",
    "exp.study()",
    "exp.is_forced_completion",
    "exp.require_forced_completion('This')",
    "exp.info()",
    "exp.provenance()",
    "exp.headline()",
    "exp.show('q1')",
    "exp.run('q1', 'correct')",
    "exp.states().compute()",
    "exp.states(where='ordinal % 2 = 0').compute()",
    "exp.dataset().compute()",
    "exp.load_lens()",
    "exp.lens(exp.states()).compute()",
    "exp.lens_tokens(exp.states())",
    "exp.explore().stop()",
    "exp.sql('SELECT * FROM geometry').fetchall()",
    "exp.saved('table3').fetchall()",
    "exp.save('mine', exp.states().isel(unit=0))",
    "exp.analyze()",
    "raw.analyze()",
    "raw.attribution()",
    "raw.patch('mlp')",
    "raw.circuit(where='ordinal % 6 = 0', steps=2, sizes=[10])",
    "raw.steer('direction.npy', layer=1)",
    "raw.intervene(['head_out 1 zero heads=0,2', 'mlp_out 1 mean'])",
    "heads.attention('t1', layers=1)",
    "heads.head_scores()",
    "raw.drop(layers=[1])",
    "exp.copy_to('other')",
    "texts.states('mean').compute()",
    "texts.token_states(1).compute()",
    "list(texts.batches(1, size=256))",
    "list(texts.batches(layers=[1, 2], size=256, labels=['topic', 'token_id']))",
    "texts.project('direction.npy', layers=[1, 2], readout='mean', name='mine').fetchall()",
    "texts.top('direction.npy', layer=1)",
    "texts.project('direction.npy', layer=1, name='mine').fetchall()",
    "texts.promoted_tokens('direction.npy', layer=1)",
    "texts.pca(layer=1)",
    "texts.neighbours('t1', layer=1)",
    "texts.probe('topic', layers=[1], permutations=19)",
    "texts.load_probe('stored').save('probe.safetensors')",
    "fcdb.load_probe('stored.safetensors').score(texts.token_states(1)).compute()",
    "texts.fit_lens()",
    "texts.extend(layers=1, sites='mlp_out')",
    "texts.annotate('labels.csv')",
    "texts.predictions()",
    "answers.analyze_warning()",
    "texts.encode('sae.npz', layer=1)",
    "texts.export('out.parquet')",
    "texts.plot.pca('topic', layer=1)",
    "texts.plot.probe(texts.probe('topic', method='mass_mean', permutations=19, save=False))",
    "exp.plot.attention()",
    "exp.plot.attention_map('q1', block=1)",
    "exp.plot.attribution()",
    "exp.plot.circuit()",
    "exp.plot.cka()",
    "exp.plot.commitment()",
    "exp.plot.cross_transfer()",
    "exp.plot.deep_against_neutral()",
    "exp.plot.displacements()",
    "exp.plot.faithfulness()",
    "exp.plot.geometry()",
    "exp.plot.patching(sweep='mlp')",
    "exp.plot.probes()",
    "exp.plot.query_lens()",
    "exp.plot.random_token()",
    "exp.plot.surprise()",
    "exp.plot.transfer()",
    "exp.plot.transfer_matrix()",
]
COMMANDS = [
    "fcdb run --model ../model --queries pairs.jsonl --name new",
    "fcdb ingest --model ../model --queries texts.jsonl --name new --layers 1",
    "fcdb ingest --model ../model --queries more.txt --name texts --append",
    "fcdb generate --model ../model --queries texts.jsonl --name new --limit 4 --max-new-tokens 2",
    "fcdb early-warning --model ../model --queries questions.jsonl --name new --limit 4",
    "fcdb analyze-warning answers --db graded",
    "fcdb import states.npy --queries texts.jsonl --name new --layers 4,8",
    "fcdb analyze raw --only geometry,commitment",
    "fcdb patch raw --sweep residual --where 'ordinal % 6 = 0'",
    "fcdb transfer exp raw",
    "fcdb probe texts topic --method mass-mean --permutations 19",
    "fcdb top texts --unit 3 --layer 1",
    "fcdb project texts --unit 3 --layer 1",
    "fcdb fit-lens texts",
    "fcdb extend texts --layers 1 --sites mlp_out",
    "fcdb annotate texts labels.csv",
    "fcdb neighbours texts t1 --layer 1",
    "fcdb compare texts",
    "fcdb predictions texts",
    "fcdb divergence exp raw",
    "fcdb encode texts sae.npz --layer 1",
    "fcdb circuit raw --where 'ordinal % 12 < 2' --steps 2 --sizes 10",
    "fcdb attribute raw",
    "fcdb steer raw --direction direction.npy --layer 1 --where 'ordinal % 6 = 0' --generate 2",
    "fcdb intervene raw --edit 'head_out 1 zero heads=0,2'",
    "fcdb head-scores heads --db keyed",
    "fcdb report raw",
    "fcdb sql 'SELECT * FROM tokens' --format csv",
    "fcdb ls",
    "fcdb info exp",
    "fcdb show exp q1",
    "fcdb index",
    "fcdb shell",
    "fcdb models",
    "fcdb export texts out.safetensors",
    "fcdb copy texts other",
    "fcdb verify texts",
    "fcdb rm texts --yes",
    "fcdb drop texts --layers 1 --yes",
    "fcdb clean --yes",
    "fcdb queries check pairs.jsonl",
    "fcdb queries export out.csv",
]
# These start a new interpreter, so they include the imports.
WHOLE_COMMANDS = [
    "python -m fcdb --help",
    "python -m fcdb ls",
    "python -m fcdb sql 'SELECT count(*) FROM tokens'",
    "python -m fcdb top texts --unit 3 --layer 1",
]
CALLS = PYTHON_CALLS + COMMANDS + WHOLE_COMMANDS

# Libraries that would otherwise be imported on first use, in the middle of a timed call.
LAZY_IMPORTS = [
    "IPython",
    "dask.array",
    "distributed",
    "matplotlib.backends.backend_agg",
    "matplotlib.backends.backend_svg",
    "matplotlib.pyplot",
    "pyarrow.dataset",
    "transformers.models.llama.modeling_llama",
]
ENVIRONMENT = {
    "FCDB_DB": "db",
    "HF_HUB_OFFLINE": "1",
    "IPYTHONDIR": "ipython",
    "MPLBACKEND": "agg",
    "OMP_NUM_THREADS": "1",
    "PYTHONHASHSEED": "0",
    "TOKENIZERS_PARALLELISM": "false",
}


def write_inputs(n_pairs, n_units=N_UNITS):
    """Write seeded pairs, texts, states, a direction and an SAE to the current folder."""
    import numpy as np

    words = ["dose", "loan", "car", "rate", "law", "risk", "price", "court", "drug", "bank"]
    rng = random.Random(0)
    with Path("pairs.jsonl").open("w") as file:
        for n in range(n_pairs):
            deep, surface, other, correct, incorrect = rng.sample(words, 5)
            row = {
                "id": f"q{n}",
                "prompt": f"{n}: the {deep} of a {surface} is",
                "contrast_prompt": f"{n}: the {other} of a {surface} is",
                "correct": correct,
                "incorrect": incorrect,
                "domain": ("medical", "legal")[n % 2],
                "category": ("deep", "neutral")[n // 2 % 2],
                "deep_keywords": [deep],
                "surface_keywords": [surface],
            }
            print(json.dumps(row), file=file)
    with Path("texts.jsonl").open("w") as file:
        for n in range(n_pairs * TEXTS_PER_PAIR):
            text = " ".join(rng.choices(words, k=rng.randint(5, 15)))
            print(json.dumps({"id": f"t{n}", "text": text, "topic": "ab"[n % 2]}), file=file)
    with Path("questions.jsonl").open("w") as file:
        for n in range(n_pairs * 4):
            row = {"id": f"q{n}", "question": f"Is {n} the {words[n % 10]}?", "answer": "yes"}
            print(json.dumps(row), file=file)
    Path("more.txt").write_text("One more text.\n")
    marks = (f"t{n},{n % 3}\n" for n in range(n_pairs * TEXTS_PER_PAIR))
    Path("labels.csv").write_text("".join(["id,mark\n", *marks]))
    weights = np.random.default_rng(0).normal(size=(4 * n_units, n_units)).astype("float32")
    np.save("direction.npy", weights[0])
    shape = n_pairs * TEXTS_PER_PAIR, 2, n_units
    np.save("states.npy", np.random.default_rng(0).standard_normal(shape, "float32"))
    np.savez("sae.npz", W_enc=weights.T, W_dec=weights, k=8)


def build_store(n_pairs):
    """Write the model, the inputs and the database that every call starts from."""
    import tiny

    import fcdb

    model = Path("../model").resolve()
    if not model.exists():
        tiny.save(model, *tiny.make_model(hidden_size=N_UNITS, num_hidden_layers=2))
    write_inputs(n_pairs)
    db = fcdb.open()
    texts = db.ingest(model, "texts.jsonl", name="texts")
    texts.probe("topic", layers=[1], permutations=0, name="stored")
    if hasattr(texts, "load_probe"):  # Earlier versions lack it.
        texts.load_probe("stored").save("stored.safetensors")
    exp = db.ingest(model, "pairs.jsonl", name="exp", sites=["resid", "head_out", "mlp_out"])
    exp.copy_to(db, name="raw")
    exp.analyze()
    exp.attribution()
    exp.patch("mlp")
    exp.circuit(where="ordinal < 8", steps=2, sizes=[10])
    db.transfer("raw", "exp")
    if hasattr(exp, "analyze_warning"):
        options = {"samples": 2, "with_greedy": True, "max_new_tokens": 2}
        answers = fcdb.open("graded").generate(model, "questions.jsonl", name="answers", **options)
        grades = [{"id": f"q{n}", "run": "text", "correct": n % 2 == 0} for n in range(n_pairs * 4)]
        answers.annotate(grades, replace=True)
    if hasattr(exp, "head_scores"):
        fcdb.open("keyed").ingest(model, "texts.jsonl", name="heads", sites=["q", "k"])


def usage():
    """Return the CPU seconds and the peak megabytes of this process and its finished children."""
    both = [resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)]
    cpu = sum(used.ru_utime + used.ru_stime for used in both)
    return cpu, max(used.ru_maxrss for used in both) * 1024 / 1e6


def run_command(command):
    sys.argv = shlex.split(command)
    try:
        runpy.run_module("fcdb", run_name="__main__")
    except SystemExit as stop:
        if stop.code:
            raise


def time_call(call, n_pairs):
    """Return one call's wall time, its CPU time, and how far it raises the peak memory."""
    import fcdb

    code = compile(f"run_command({call!r})" if call in COMMANDS else call, "<call>", "eval")
    model = Path("../model").resolve()
    names = {"fcdb": fcdb, "run_command": run_command, "model": model, "n_pairs": n_pairs}
    # Only what the call names is opened beforehand, so that opening itself is timed cold.
    if "db" in code.co_names:
        names["db"] = fcdb.open()
    for name in {"exp", "raw", "texts"}.intersection(code.co_names):
        names[name] = fcdb.open()[name]
    for name, database in {"answers": "graded", "heads": "keyed"}.items():
        if name in code.co_names:
            names[name] = fcdb.open(database)[name]
    return evaluate(code, names)[1]


def evaluate(code, names):
    """Return the value of a compiled expression, and the figures that `time_call` describes."""
    cpu_before, peak_before = usage()
    started = time.perf_counter()
    value = eval(code, names)
    wall = time.perf_counter() - started
    cpu, peak = usage()
    return value, {"wall": wall, "cpu": cpu - cpu_before, "peak_mb": peak - peak_before}


def respond(call, size):
    """Time a call on the store of this size, or build that store if `call` is None."""
    return time_call(call, SIZES[size]) if call else build_store(SIZES[size])


def serve(respond):
    """Do the imports, then `respond` to each request on stdin in a fork, and print its status.

    This process never calls fcdb, so each fork starts with nothing cached.
    """
    import fcdb

    modules = [module.name for module in pkgutil.walk_packages(fcdb.__path__, "fcdb.")]
    for name in ["tiny", *LAZY_IMPORTS, *modules]:
        importlib.import_module(name)
    # Otherwise a fork's first garbage collection would copy every page that the imports filled.
    gc.collect()
    gc.freeze()
    for line in sys.stdin:
        if child := os.fork():
            print(os.waitpid(child, 0)[1], flush=True)
            continue
        try:
            os.chdir("work")
            log = os.open("../log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
            for stream, target in enumerate([os.open(os.devnull, os.O_RDONLY), log, log]):
                os.dup2(target, stream)
            result = respond(*json.loads(line))
            Path("../result.json").write_text(json.dumps(result))
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)


class CallFailed(Exception):
    """A call raised an error. The message is the end of its output."""


class Version:
    """One version of fcdb, with its own stores and its own process to fork from.

    That process runs `script --serve`.
    """

    def __init__(self, package, folder, script=__file__):
        self.folder, self.work = folder, folder / "work"
        # A copy, so that edits during the run change nothing and every version has its bytecode.
        shutil.copytree(package, folder / "src" / "fcdb")
        compileall.compile_dir(folder / "src", quiet=1)
        paths = [folder / "src", Path(__file__).resolve().parents[1] / "tests"]
        self.env = os.environ | ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(map(str, paths))}
        self.server = subprocess.Popen(
            [sys.executable, Path(script).resolve(), "--serve"],
            cwd=folder,
            env=self.env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def close(self):
        self.server.communicate()

    def build(self, size):
        # It is built where it will be used, in case it records its own path.
        shutil.rmtree(self.work, ignore_errors=True)
        self.work.mkdir()
        self._run_in_fork(None, size)
        self.work.rename(self.folder / size)

    def measure(self, call, size):
        shutil.rmtree(self.work, ignore_errors=True)
        shutil.copytree(self.folder / size, self.work)
        if call in WHOLE_COMMANDS:
            return self._run_in_new_interpreter(call)
        return self._run_in_fork(call, size)

    def _run_in_fork(self, call, size):
        print(json.dumps([call, size]), file=self.server.stdin, flush=True)
        self._check(int(self.server.stdout.readline()))
        return json.loads((self.folder / "result.json").read_text())

    def _run_in_new_interpreter(self, call):
        command = [sys.executable, *shlex.split(call)[1:]]
        with (self.folder / "log").open("w") as log:
            started = time.perf_counter()
            process = subprocess.Popen(command, cwd=self.work, env=self.env, stdout=log, stderr=log)
            _, status, used = os.wait4(process.pid, 0)
            wall = time.perf_counter() - started
        self._check(status)
        cpu = used.ru_utime + used.ru_stime
        return {"wall": wall, "cpu": cpu, "peak_mb": used.ru_maxrss * 1024 / 1e6}

    def _check(self, status):
        if status:
            raise CallFailed((self.folder / "log").read_text()[-1500:])


def measure_in_turn(versions, call, size, repeats):
    """Return each version's least figures for one call. The versions take turns to go first."""
    samples = {version: [] for version in versions}
    for repeat in range(2 * repeats):
        for version in versions[:: -1 if repeat % 2 else 1]:
            samples[version].append(version.measure(call, size))
        least = [
            {key: min(run[key] for run in runs) for key in runs[0]} for runs in samples.values()
        ]
        spent = sum(run["cpu"] for run in samples[versions[0]])
        enough = repeat + 1 >= repeats or spent > REPEAT_SECONDS
        # A call that looks slower is repeated further, so that one disturbed run does not list it.
        if enough and least[0]["cpu"] <= SLOWER * least[-1]["cpu"]:
            break
    return least


def measure_all(packages, cases, repeats):
    """Return each package's figures by case, and the cases that failed."""
    results, failed = [{} for _ in packages], []
    with tempfile.TemporaryDirectory(prefix="fcdb-bench-") as folder, ExitStack() as stack:
        versions = [
            stack.enter_context(closing(Version(package, Path(folder, str(n)))))
            for n, package in enumerate(packages)
        ]
        for size in dict.fromkeys(size for size, _ in cases.values()):
            for version in versions:
                version.build(size)
        print(f"{'Wall ms':>9}{'CPU ms':>9}{'Peak MB':>9}")
        for name, (size, call) in cases.items():
            try:
                least = measure_in_turn(versions, call, size, repeats)
            except CallFailed as error:
                print(f"{name} failed:\n{error}", file=sys.stderr)
                failed.append(name)
                continue
            for result, figures in zip(results, least, strict=True):
                result[name] = figures
            wall, cpu, peak = least[0].values()
            print(f"{wall * 1e3:9.1f}{cpu * 1e3:9.1f}{peak:9.0f}  {name}", flush=True)
    return results, failed


def print_comparison(new, old):
    """Print each call's ratios of new to old, and then again those that are slower in CPU time."""
    heading = f"{'Wall':>6}{'CPU':>6}{'Old ms':>9}{'New ms':>9}{'Old MB':>8}{'New MB':>8}"
    slower = []
    print(f"\n{heading}")
    for name, after in new.items():
        if (before := old.get(name)) is None:
            print(f"{'no earlier result':>{len(heading)}}  {name}")
            continue
        # The CPU clock counts microseconds, so reading an attribute can take none.
        wall, cpu = (after[key] / max(before[key], 1e-6) for key in ("wall", "cpu"))
        line = (
            f"{wall:6.2f}{cpu:6.2f}{before['cpu'] * 1e3:9.2f}{after['cpu'] * 1e3:9.2f}"
            f"{before['peak_mb']:8.0f}{after['peak_mb']:8.0f}  {name}"
        )
        print(line)
        if cpu > SLOWER:
            slower.append(line)
    print(f"\nMore than {SLOWER - 1:.0%} slower in CPU time: {len(slower)}", *slower, sep="\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default="calls.json", help="The file for the results.")
    parser.add_argument(
        "--only", default="", metavar="PATTERN", help="A regular expression, as in 'large.*plot'."
    )
    parser.add_argument("--repeats", type=int, default=3, help="How often to run a short call.")
    baseline = parser.add_mutually_exclusive_group()
    baseline.add_argument("--compare", type=Path, metavar="OLD.json", help="Earlier results.")
    baseline.add_argument(
        "--against", type=Path, metavar="SRC_DIR", help="Another version's src, to run in turn."
    )
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.serve:
        return serve(respond)

    cases = {f"{size}: {call}": (size, call) for size in SIZES for call in CALLS}
    cases = {name: case for name, case in cases.items() if re.search(arguments.only, name)}
    if not cases:
        parser.error(f"No call matches {arguments.only!r}.")
    if arguments.repeats < 1:
        parser.error("--repeats must be at least 1.")
    packages = [Path(importlib.util.find_spec("fcdb").origin).parent]
    if arguments.against:
        packages.append(arguments.against / "fcdb")
        if not packages[1].is_dir():
            parser.error(f"{arguments.against} has no folder named fcdb.")
    old = json.loads(arguments.compare.read_text())["results"] if arguments.compare else None

    print("Measuring", " against ".join(map(str, packages)))
    # On one core, the figures depend less on the machine and on what else it is running.
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    results, failed = measure_all(packages, cases, arguments.repeats)
    record = {"results": results[0], "failed": failed}
    if arguments.against:
        old = record["against"] = results[1]
    arguments.out.write_text(json.dumps(record, indent=1))
    if old is not None:
        print_comparison(results[0], old)
    if failed:
        sys.exit("These calls failed:\n" + "\n".join(failed))


if __name__ == "__main__":
    main()
