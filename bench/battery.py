"""Time the whole of `analyze` against the ingest that it follows."""

import argparse
import tempfile
import time

import fcdb


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="smollm2-135m-instruct")
    model = parser.parse_args().model
    with tempfile.TemporaryDirectory() as folder:
        db = fcdb.open(folder)
        db.ingest(model, name="warm-up", limit=1, quiet=True)  # Downloads and imports.
        started = time.perf_counter()
        experiment = db.ingest(model, name="timed")
        ingested = time.perf_counter()
        experiment.analyze()
        ingest, analyze = ingested - started, time.perf_counter() - ingested
    print(f"ingest {ingest:.1f} s, analyze {analyze:.1f} s, ratio {analyze / ingest:.2f}")


if __name__ == "__main__":
    main()
