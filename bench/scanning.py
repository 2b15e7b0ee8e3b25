"""How fast `exp.batches` and `exp.top` read one layer, beside plain Zarr reading it in order.

    python bench/scanning.py FOLDER --gigabytes 4

The store is made in FOLDER the first time, by a random model that costs almost nothing. Each
reader runs in a new process, after one pass that fills the page cache as far as it will go.
"""

import argparse
import json
import resource
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

import numpy as np
from processes import run_fcdb, save_tiny_model

import fcdb

BATCH_SIZE, LAYER = 4096, 1
WORDS_PER_TEXT = (40, 240)


def build(folder, name, gigabytes, width, store_dtype):
    """Ingest random words. Attention mixes them, so no two states are alike."""
    sizes = dict(num_hidden_layers=1, num_attention_heads=1, num_key_value_heads=1, head_dim=8)
    model = folder / f"model-{width}"
    save_tiny_model(model, hidden_size=width, intermediate_size=8, initializer_range=0.02, **sizes)
    vocabulary = json.loads((model / "tokenizer.json").read_text())["model"]["vocab"]
    words = [word[1:] for word in vocabulary if word[0] == "Ġ" and word[1:].isascii()]
    words, rng = [word for word in words if word.isalpha()], np.random.default_rng(0)
    n_texts = gigabytes * 1e9 / width / np.dtype(store_dtype).itemsize / np.mean(WORDS_PER_TEXT)
    with (texts := folder / f"{name}.txt").open("w") as file:
        for length in rng.integers(*WORDS_PER_TEXT, int(n_texts * 1.02)):
            print(*(words[n] for n in rng.integers(len(words), size=length)), file=file)
    stored = ("--layers", LAYER, "--store-dtype", store_dtype, "--name", name)
    run_fcdb("ingest", "--model", model, "--queries", texts, "--db", folder / "db", *stored)


def read_with_zarr(exp):
    import zarr

    array = zarr.open_array(exp.path / "activations.zarr" / "hidden", mode="r")
    for start in range(0, array.shape[1], step := array.shards[1]):
        array[0, start : start + step]


def read_with_zarr_in_batches(exp):
    import zarr

    array = zarr.open_array(exp.path / "activations.zarr" / "hidden", mode="r")
    for start in range(0, array.shape[1], BATCH_SIZE):
        array[0, start : start + BATCH_SIZE]


def read_batches(exp):
    for _ in exp.batches(LAYER, size=BATCH_SIZE):
        pass


def search(exp):
    exp.top(np.random.default_rng(0).normal(size=exp.manifest.shape.n_units), layer=LAYER)


READERS = {
    "zarr, a shard at a time": read_with_zarr,
    "zarr, a batch at a time": read_with_zarr_in_batches,
    "exp.batches, shuffled": read_batches,
    "exp.top": search,
}


def measure(reader, exp):
    """Print a reader's seconds, processor seconds and peak megabytes. Its imports count."""
    started, cpu = time.perf_counter(), time.process_time()
    READERS[reader](exp)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
    print(json.dumps([time.perf_counter() - started, time.process_time() - cpu, peak]))


def mixing(exp):
    """Return the share of neighbouring tokens that are in one batch, and the texts in a batch."""
    weights = np.random.default_rng(0).integers(2**63, size=8, dtype=np.uint64)

    def keys(values):
        return np.ascontiguousarray(values[:, :16]).view(np.uint64) @ weights

    states = exp.token_states(LAYER)
    stored = np.concatenate([keys(block.compute()) for block in states.data.blocks])
    seen = [keys(batch) for batch in exp.batches(LAYER, size=BATCH_SIZE)]
    numbers, seen = np.repeat(range(len(seen)), list(map(len, seen))), np.concatenate(seen)
    assert np.array_equal(np.sort(seen), np.sort(stored)), "Each token must come exactly once."
    batch_of = np.empty_like(numbers)
    batch_of[np.argsort(stored)] = numbers[np.argsort(seen)]
    positions = states["position"].values
    texts = np.cumsum(positions == 0)
    per_batch = len(np.unique(texts * (numbers[-1] + 1) + batch_of)) / (numbers[-1] + 1)
    # Texts that open with one word have equal first states, which cannot be told apart.
    return np.mean((np.diff(batch_of) == 0)[positions[1:] > 1]), per_batch


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--gigabytes", type=float, default=4)
    parser.add_argument("--width", type=int, default=768)
    parser.add_argument("--store-dtype", default="float32")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--reader", help=argparse.SUPPRESS)
    options = parser.parse_args()
    folder, name = options.folder.resolve(), f"{options.gigabytes:g}gb-{options.width}"
    name += f"-{options.store_dtype}"
    if name not in fcdb.open(folder / "db").experiments:
        build(folder, name, options.gigabytes, options.width, options.store_dtype)
    exp = fcdb.open(folder / "db")[name]
    if options.reader:
        return measure(options.reader, exp)

    def run(reader):
        command = [sys.executable, *sys.argv, "--reader", reader]
        return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)

    [(n_tokens,)] = exp.sql("SELECT sum(n_tokens) FROM runs").fetchall()
    size = n_tokens * options.width * np.dtype(options.store_dtype).itemsize / 1e9
    print(f"{n_tokens:,} tokens, {size:.2f} GB, {exp.info()['bytes'] / 1e9:.2f} GB on disk")
    run("exp.top")
    rounds = [{reader: run(reader) for reader in READERS} for _ in range(options.repeats)]
    seconds = {reader: median(each[reader][0] for each in rounds) for reader in READERS}
    zarr_seconds = min(seconds[reader] for reader in READERS if reader.startswith("zarr"))
    for reader in READERS:
        cpu, peak = (max(each[reader][n] for each in rounds) for n in (1, 2))
        print(
            f"{reader:<25}{seconds[reader]:7.2f} s{size / seconds[reader]:7.2f} GB/s"
            f"{zarr_seconds / seconds[reader]:7.2f} × zarr{cpu:7.2f} CPU s{peak:7.0f} MB"
        )
    together, per_batch = mixing(exp)
    print(f"{together:.3%} of neighbouring tokens share a batch, of {per_batch:,.0f} texts")


if __name__ == "__main__":
    main()
