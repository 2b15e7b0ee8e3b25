"""What `--store-dtype int8` saves and what it changes, beside a float32 store of the same texts.

    python bench/int8.py cities.csv --column label --limit 800 --model openai-community/gpt2

An error is the norm of a state's change, divided by the state's distance from the median of its
kind: position 0, or the other tokens. The stores are made in a temporary folder.
"""

import argparse
import tempfile
import time

import numpy as np
import pandas as pd

import fcdb
from fcdb.store.files import folder_bytes

K, N_DIRECTIONS = 100, 5


def ingest_both(db, model, queries, **options):
    options |= dict(attention="none", quiet=True)
    return [
        db.ingest(model, queries, name=d, store_dtype=d, **options) for d in ("float32", "int8")
    ]


def size_ratio(exact, small):
    """Compare the whole folders, with the plan and the calibration. The lens lies outside them."""
    return folder_bytes(exact.path) / folder_bytes(small.path)


def errors(exact, small, layer):
    """Return the median and the largest error, of position 0 and of the other tokens."""
    wanted, got = (exp.token_states(layer).compute() for exp in (exact, small))
    figures = {}
    for kind, rows in (("first", wanted.position == 0), ("other", wanted.position > 0)):
        states = wanted.values[rows]
        distances = np.linalg.norm(states - np.median(states, axis=0), axis=1)
        changes = np.linalg.norm(got.values[rows] - states, axis=1)
        # A state that is its kind's median, as a BOS token's is, has no centred vector.
        is_apart = distances > 1e-4 * np.linalg.norm(states, axis=1)
        relative = pd.Series(changes[is_apart] / distances[is_apart])
        figures |= {f"{kind} median": relative.median(), f"{kind} largest": relative.max()}
    return figures


def overlaps(exact, small, layer):
    """Return how many of `top`'s tokens agree, for some random directions and random units.

    Tokens that follow the same text have one state, so a tie with the last one counts as agreeing.
    """
    rng, width = np.random.default_rng(layer), exact.manifest.shape.n_units
    states = exact.token_states(layer).compute()
    tokens = pd.MultiIndex.from_arrays(
        [states[name].values for name in ("query_id", "run", "position")]
    )
    units = np.eye(width)[rng.choice(width, N_DIRECTIONS)]
    counts = []
    for direction in (*rng.normal(size=(N_DIRECTIONS, width)), *units):
        wanted, got = (exp.top(direction, layer, K) for exp in (exact, small))
        found = pd.MultiIndex.from_frame(got[["query_id", "run", "position"]])
        scores = states.values[tokens.get_indexer(found)] @ direction
        last = wanted.score.min()
        counts.append(int((scores >= last - 1e-5 * abs(last)).sum()))
    return counts


def probe_scores(exact, small, column, layers):
    return [
        exp.probe(column, layers=layers, save=False, quiet=True).score for exp in (exact, small)
    ]


def tokens_per_second(exp, layer, repeats=5):
    """Return the most tokens that `batches` gave for each second of processor time."""
    rates = []
    for _ in range(repeats):
        start = time.process_time()
        n_tokens = sum(map(len, exp.batches(layer, epochs=10, quiet=True)))
        rates.append(n_tokens / (time.process_time() - start))
    return max(rates)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("queries")
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--column", help="a column to probe")
    parser.add_argument("--limit", type=int)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        both = ingest_both(fcdb.open(folder), options.model, options.queries, limit=options.limit)
        layers = both[0].manifest.layers_by_site["resid"]
        some = layers[:: len(layers) // 4]
        n_tokens = both[0].token_states(0).sizes["token"]
        print(f"{n_tokens:,} tokens, {size_ratio(*both):.2f} times smaller\nErrors in %:")
        print((100 * pd.DataFrame([errors(*both, layer) for layer in layers])).round(2))
        for layer in some:
            print(f"Layer {layer}, of the top {K}: {overlaps(*both, layer)}")
        if options.column:
            for exp, scores in zip(both, probe_scores(*both, options.column, some), strict=True):
                print(f"Probes of {exp.name} at {some}: {scores.values.round(4)}")
        for exp in both:
            print(f"Reading {exp.name}: {tokens_per_second(exp, some[2]):,.0f} tokens/s")


if __name__ == "__main__":
    main()
