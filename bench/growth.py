"""How time and peak memory grow from 3,000 to 30,000 queries, on a tiny random model."""

import csv
import tempfile
import time
from pathlib import Path

from processes import run_fcdb, save_tiny_model

import fcdb
from fcdb.queries import builtin_queries

SIZES = (3_000, 30_000)
PER_QUERY = "behaviour,geometry,commitment,attention,controls"


def write_queries(path, size):
    queries = builtin_queries()
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["prompt", "correct", "incorrect", "deep_keywords", "surface_keywords"])
        for n in range(size):
            query = queries[n % len(queries)]
            words = query.prompt.split()[:8]
            answers = (answer.split()[0] for answer in query.answers)
            writer.writerow([f"Case {n}: {' '.join(words)}", *answers, "Case", str(n)])


def main():
    with tempfile.TemporaryDirectory() as name:
        folder, figures = Path(name), {}
        save_tiny_model(folder / "model")
        for size in SIZES:
            write_queries(queries := folder / "queries.csv", size)
            db = ("--db", folder / str(size))
            ingest = ("ingest", "--model", folder / "model", "--queries", queries, "--name", "x")
            figures["ingest", size] = run_fcdb(*ingest, *db)
            figures["analyze", size] = run_fcdb("analyze", "--only", PER_QUERY, *db)
        for (stage, size), (seconds, cpu, megabytes) in sorted(figures.items()):
            print(f"{stage:<8}{size:>7,}{seconds:8.1f} s{cpu:8.1f} CPU s{megabytes:8.0f} MB")
        fcdb.open(folder / str(SIZES[0]))["x"].run("q001", "query")  # The imports.
        started = time.perf_counter()
        fcdb.open(folder / str(SIZES[1]))["x"].run("q15000", "correct")
        print(f"open and read one run {time.perf_counter() - started:.2f} s")


if __name__ == "__main__":
    main()
