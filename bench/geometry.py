"""Time the geometry table over a large store, beside just reading its rows through Zarr."""

import argparse
import os
import shutil
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from statistics import median

import torch
import zarr
from comparing import spread
from peers import timed
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import fcdb

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The states have the real shape. The blocks are cut down, so that the store is quick to fill.
SMALL_BLOCKS = {"intermediate_size": 8, "head_dim": 8, "num_attention_heads": 1}


def large_store(folder, n_queries):
    config = AutoConfig.from_pretrained(MODEL, num_key_value_heads=1, **SMALL_BLOCKS)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    queries = [
        {"prompt": chr(65 + n % 26), "correct": f"yes {n % 7}", "incorrect": f"no {n % 9}"}
        | {"id": f"q{n}"}
        for n in range(n_queries)
    ]
    options = {"control": False, "attention": "none", "quiet": True}
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    return fcdb.open(folder).ingest(model, queries, tokenizer=tokenizer, **options)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--queries", type=int, default=10_000)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--folder", default=".", help="A folder on the disk to measure.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="fcdb-bench-", dir=arguments.folder) as folder:
        exp = large_store(folder, arguments.queries)
        array = zarr.open_array(exp.path / "activations.zarr/readout", mode="r")
        rows = "SELECT min(answer_row), max(end_row) + 1 FROM runs GROUP BY partition"
        stretches = [slice(*ends) for ends in exp.sql(rows).fetchall()]

        def read(n_threads):
            with ThreadPoolExecutor(n_threads) as pool:
                return sum(pool.map(lambda stretch: array[:, stretch].nbytes, stretches))

        def analyze():
            shutil.rmtree(exp.path / "results", ignore_errors=True)
            exp.analyze("geometry", quiet=True)

        n_bytes, seconds = read(1), defaultdict(list)
        analyze()  # The imports.
        for _ in range(arguments.repeats):
            seconds["geometry"].append(timed(analyze)[0])
            for n_threads in sorted({1, os.cpu_count()}):
                seconds[f"Zarr, {n_threads} at a time"].append(timed(read, n_threads)[0])
    print(
        f"\nGeometry of {arguments.queries:,} queries, {n_bytes / 1e9:.1f} GB of rows, in seconds"
    )
    for name, values in seconds.items():
        print(f"{name:<20}{spread(values, 2)}")
    ours, *zarrs = map(median, seconds.values())
    print(f"{min(zarrs) / ours:.0%} of the faster Zarr rate")


if __name__ == "__main__":
    main()
