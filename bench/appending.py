"""The time to append ten texts to experiments of 100 and of 100,000 texts, on a tiny random model.

`--keep FOLDER` builds the experiments there, or uses those that an earlier run built.
"""

import argparse
import random
import shutil
import statistics
import tempfile
import time
from pathlib import Path

from processes import save_tiny_model

import fcdb

SIZES, N_ADDED, N_REPEATS = (100, 100_000), 10, 7
WORDS = ["dose", "loan", "car", "rate", "law", "risk", "price", "court", "drug", "bank"]


def texts(start, stop):
    rng = random.Random(start)
    return [f"{n} {' '.join(rng.choices(WORDS, k=4))}" for n in range(start, stop)]


def seconds(call, *arguments, **options):
    started = time.perf_counter()
    call(*arguments, **options)
    return time.perf_counter() - started


def build(folder):
    if not (folder / "model").exists():
        save_tiny_model(folder / "model")
    for size in SIZES:
        if not (folder / str(size)).exists():
            db = fcdb.open(folder / str(size))
            db.ingest(folder / "model", texts(0, size), name="e", layers=1, quiet=True)


def measure(folder, size, scratch):
    db = fcdb.open(shutil.copytree(folder / str(size), scratch / str(size)))
    model, options = folder / "model", {"name": "e", "layers": 1, "quiet": True}
    whole = texts(0, size) + texts(size, size + N_ADDED)
    times = {"all rows again": [seconds(db.ingest, model, whole, **options)]}
    for n in range(1, N_REPEATS + 1):
        plain = texts(size + n * N_ADDED, size + (n + 1) * N_ADDED)
        named = [{"id": f"new {text}", "text": text} for text in plain]
        for label, rows in (("append", plain), ("append with ids", named)):
            taken = seconds(db.ingest, model, rows, append=True, **options)
            times.setdefault(label, []).append(taken)
    assert db["e"].info()["n_stored"] == size + (2 * N_REPEATS + 1) * N_ADDED
    return times


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", type=Path, metavar="FOLDER")
    with tempfile.TemporaryDirectory() as name:
        folder = (parser.parse_args().keep or Path(name) / "built").resolve()
        build(folder)
        measure(folder, SIZES[0], Path(name) / "warm-up")
        for size in SIZES:
            for label, times in measure(folder, size, Path(name)).items():
                spread = f"{min(times):.2f} to {max(times):.2f}"
                print(f"{size:>8,} {label:<16}{statistics.median(times):6.2f} s ({spread})")


if __name__ == "__main__":
    main()
