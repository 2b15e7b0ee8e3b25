"""Time `exp.predictions` and `db.divergence` beside batched PyTorch on the same stored states.

    python bench/predictions.py [--folder FOLDER] --tokens 4000

The two experiments are captured first, unless FOLDER has them. PyTorch starts with the states and
the lenses in memory, and gets the best of several batch sizes. fcdb's time includes reading the
states, storing the table and returning its rows. Its values are checked against float64.
"""

import argparse
import shutil
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
import torch
from processes import run_fcdb
from prose import corpus
from torch.nn import functional
from transformers import AutoTokenizer

import fcdb

BATCH_SIZES, TOP_K = (64, 256, 1024), 5
N_CHECKED, TOLERANCE = 1000, 1e-4
KEYS = ["query_id", "run", "position"]


def logprobs_by(exp):
    """Return a function from last states to log-probabilities, for a model without a softcap."""
    lens = exp.load_lens()
    assert lens.softcap is None and lens.scale == 1
    weights = list(map(torch.from_numpy, (lens.gain, lens.shift, lens.unembedding, lens.bias)))
    norm = functional.layer_norm if lens.centred else functional.rms_norm

    def logprobs(states):
        gain, shift, unembedding, bias = (weight.to(states.dtype) for weight in weights)
        normed = norm(states, gain.shape, gain, eps=lens.epsilon) + shift
        return functional.linear(normed, unembedding, bias if bias.any() else None).log_softmax(1)

    return logprobs


def states_before_tokens(exp):
    """Return the keys and ids of the tokens after position 0, and the last state before each."""
    states = exp.token_states(-1).load()
    tokens = states.coords.to_dataset().to_dataframe().reset_index(drop=True)
    rows = np.flatnonzero(tokens.position > 0)
    token_ids = torch.tensor(tokens.token_id.to_numpy(np.int64)[rows])
    return tokens.loc[rows, KEYS], token_ids, torch.from_numpy(states.values[rows - 1])


def plain_predictions(logprobs, states, token_ids):
    found = logprobs(states)
    own, top = found.gather(1, token_ids[:, None]), found.topk(TOP_K)
    rank = (found > own).sum(1, dtype=torch.int32) + 1
    entropy = -(found.exp() * found).sum(1)
    return {"logprob": own[:, 0], "entropy": entropy, "rank": rank, "top": top.indices}


def plain_divergence(logprobs, other_logprobs, states, other_states):
    p, q = logprobs(states), other_logprobs(other_states)
    gaps = p - q
    return {"kl": (p.exp_() * gaps).sum(1), "kl_reverse": -(q.exp_() * gaps).sum(1)}


def in_batches(function, size, *arrays):
    parts = [function(*batch) for batch in zip(*(a.split(size) for a in arrays), strict=True)]
    return {name: torch.cat([part[name] for part in parts]).numpy() for name in parts[0]}


def timed(function, *arguments):
    started = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - started, result


def compare(name, call, plain, arrays, keys, columns, repeats):
    sample = [array[: 2 * max(BATCH_SIZES)] for array in arrays]
    size = min(BATCH_SIZES, key=lambda size: timed(in_batches, plain, size, *sample)[0])
    own_times, plain_times = [], []
    for _ in range(repeats):
        seconds, rows = timed(call)
        own_times.append(seconds)
        plain_times.append(timed(in_batches, plain, size, *arrays)[0])
    # PyTorch's own sums in float32 are too rough to be the reference.
    checked = slice(None, None, max(len(keys) // N_CHECKED, 1))
    sample = [a[checked].double() if a.is_floating_point() else a[checked] for a in arrays]
    rows, expected = keys[checked].merge(rows, on=KEYS), in_batches(plain, size, *sample)
    error = max(np.abs(rows[column].to_numpy() - expected[column]).max() for column in columns)
    own, other = median(own_times), median(plain_times)
    print(
        f"{name:<12} fcdb {own:6.2f} s   PyTorch {other:6.2f} s in batches of {size}   "
        f"{other / own:.2f}×   largest difference {error:.1e}"
    )
    assert error <= TOLERANCE


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, help="The default is a temporary folder.")
    parser.add_argument("--first", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--second", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=4000)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    with TemporaryDirectory() as temporary:
        measure(Path(options.folder or temporary).resolve() / str(options.tokens), options)


def measure(folder, options):
    db, file = fcdb.open(folder / "db"), folder / "texts.txt"
    if db.experiments != ["first", "second"]:
        folder.mkdir(parents=True, exist_ok=True)
        texts = corpus(AutoTokenizer.from_pretrained(options.first), options.tokens)
        file.write_text("".join(" ".join(text.split()) + "\n" for text in texts))
        for name, model in {"first": options.first, "second": options.second}.items():
            stored = ("--db", db.path, "--name", name, "--layers", -1)
            run_fcdb("ingest", "--model", model, "--queries", file, *stored)
    first, second = db["first"], db["second"]
    keys, token_ids, states = states_before_tokens(first)
    other_states = states_before_tokens(second)[2]
    logprobs, other_logprobs = logprobs_by(first), logprobs_by(second)
    print(f"{len(keys):,} predicted tokens, {first.manifest.shape.n_vocab:,} in the vocabulary")

    def anew(call):
        shutil.rmtree(first.path / "results", ignore_errors=True)
        return call()

    compare(
        "predictions",
        lambda: anew(lambda: first.predictions(top_k=TOP_K, quiet=True)),
        lambda *batch: plain_predictions(logprobs, *batch),
        [states, token_ids],
        keys,
        ["logprob", "entropy"],
        options.repeats,
    )
    compare(
        "divergence",
        lambda: anew(lambda: db.divergence(first, second, quiet=True)),
        lambda *batch: plain_divergence(logprobs, other_logprobs, *batch),
        [states, other_states],
        keys,
        ["kl", "kl_reverse"],
        options.repeats,
    )


if __name__ == "__main__":
    main()
