"""Time plain texts beside the code that a researcher would write, and beside the bare pass."""

import argparse
import copy
import tempfile
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import limits
import numpy as np
import torch
from comparing import array_bytes, emptied, preloaded, print_times, spread, time_ingest
from peer_capture import BATCH_TOKENS, batches, load
from peers import timed
from prose import corpus, prose
from transformers import AutoModelForCausalLM, AutoTokenizer

import fcdb
from fcdb.queries import builtin_queries
from fcdb.store.same_model import TOLERANCES

MODEL, MIDDLE = "HuggingFaceTB/SmolLM2-135M-Instruct", 15
PREFIX_TOKENS, N_PREFIXED, N_SMALL = 500, 100, 10
LONG_TOKENS, N_LONG = 7000, 3


def padded(runs):
    return torch.tensor([run + [0] * (len(runs[0]) - len(run)) for run in runs])


def hook(model, tokenizer, texts):
    """Return the middle layer at every token: sorted, batched, fused and stopping early."""
    runs, states = tokenizer(texts).input_ids, {}

    def keep(_, args):
        states.update({n: row[: len(runs[n])] for n, row in zip(batch, args[0], strict=True)})
        raise StopIteration

    with model.model.layers[MIDDLE].register_forward_pre_hook(keep):
        for batch in batches(runs, BATCH_TOKENS):
            with suppress(StopIteration):
                model.model(padded([runs[n] for n in batch]), use_cache=False)
    return torch.cat([states[n] for n in range(len(runs))]).float().numpy()


def reusing_the_cache(model, tokenizer, prefix, texts):
    """Return every layer at each text's own tokens, with the prefix computed once."""
    runs, states = tokenizer([prefix + text for text in texts]).input_ids, {}
    cache = model.model(torch.tensor([runs[0][:PREFIX_TOKENS]]), use_cache=True).cache
    runs = [run[PREFIX_TOKENS:] for run in runs]
    for batch in batches(runs, BATCH_TOKENS):
        repeated = copy.deepcopy(cache)
        repeated.batch_repeat_interleave(len(batch))
        ids = padded([runs[n] for n in batch])
        layers = model.model(ids, cache=repeated, output_hidden_states=True).hidden_states
        for row, n in enumerate(batch):
            states[n] = [layer[row, : len(runs[n])] for layer in layers]
    return [states[n] for n in range(len(runs))]


def require_equal(ours, theirs, tolerance=TOLERANCES["float32"]):
    lengths = np.linalg.norm(theirs, axis=-1)
    assert (np.linalg.norm(ours - theirs, axis=-1) < tolerance * lengths).all()


def against_the_hook(model, tokenizer, source, folder, texts, repeats):
    """Time one layer of `texts`. Each ingest runs the start-up check, as a process's first does."""
    seconds, dtype = defaultdict(list), str(model.dtype).removeprefix("torch.")
    for _ in range(repeats):
        with unchecked():
            took, exp = time_ingest(source, texts, folder, layers=MIDDLE, dtype=dtype)
        seconds["fcdb"].append(took)
        took, expected = timed(hook, model, tokenizer, texts)
        seconds["the hook"].append(took)
    # In half precision, both sides round.
    require_equal(exp.token_states().values, expected, 2 * TOLERANCES[dtype])
    size = f"in {array_bytes(exp) / expected.nbytes:.2f} times their bytes"
    title = f"Layer {MIDDLE} of {len(texts)} texts in {dtype}: {len(expected):,} states, {size}"
    return title, seconds


def unchecked():
    return patch("fcdb.model.fingerprint.model_signature", lambda *_: None)


def one_layer(model, tokenizer, source, folder, arguments):
    texts = corpus(tokenizer, arguments.tokens)
    title, seconds = against_the_hook(model, tokenizer, source, folder, texts, arguments.repeats)
    n_tokens = sum(map(len, tokenizer(texts).input_ids))
    for _ in range(arguments.repeats):
        bare = limits.bare_forward(model, n_tokens, len(texts), BATCH_TOKENS, MIDDLE)
        seconds["the bare pass"].append(bare)
    print_times(title, seconds)


def half_precision(_, tokenizer, __, folder, arguments):
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    source = preloaded(model, tokenizer)
    time_ingest(source, ["Warm up."], folder, dtype="bfloat16")
    one_layer(model, tokenizer, source, folder, arguments)


def long_texts(model, tokenizer, source, folder, arguments):
    runs = tokenizer([prose(200, seed) for seed in range(N_LONG)], verbose=False).input_ids
    texts = [tokenizer.decode(run[:LONG_TOKENS]) for run in runs]
    print_times(*against_the_hook(model, tokenizer, source, folder, texts, arguments.repeats))


def every_layer(model, tokenizer, source, folder, arguments):
    texts, seconds = corpus(tokenizer, arguments.tokens), defaultdict(list)
    n_tokens = sum(map(len, tokenizer(texts).input_ids))
    for _ in range(arguments.repeats):
        took, exp = time_ingest(source, texts, folder)
        seconds["fcdb"].append(took)
        bare = limits.bare_forward(model, n_tokens, len(texts), BATCH_TOKENS)
        seconds["the bare pass"].append(bare)
    print_times(f"Every layer of {n_tokens:,} tokens: {array_bytes(exp) / 1e9:.1f} GB", seconds)


def shared_prefix(model, tokenizer, source, folder, arguments):
    prefix = tokenizer.decode(tokenizer(prose(40, 0)).input_ids[: PREFIX_TOKENS - 1]) + "\n"
    assert len(tokenizer(prefix).input_ids) == PREFIX_TOKENS
    texts, seconds = [query.prompt for query in builtin_queries()[:N_PREFIXED]], defaultdict(list)
    rows = [{"id": str(n), "text": prefix + text} for n, text in enumerate(texts)]
    longest = max(rows, key=lambda row: len(tokenizer(row["text"]).input_ids))
    for _ in range(arguments.repeats):
        seconds["fcdb, with no prefix"].append(time_ingest(source, texts, folder)[0])
        with unchecked():
            seconds["fcdb"].append(time_ingest(source, rows, folder)[0])
        time_ingest(source, [longest], folder)
        took, exp = time_ingest(source, rows, folder)
        seconds["fcdb, checked before"].append(took)
        took, expected = timed(reusing_the_cache, model, tokenizer, prefix, texts)
        seconds["reusing the cache"].append(took)
    for n in range(0, N_PREFIXED, 10):
        ours = exp.run(str(n)).hidden.values[:-1, PREFIX_TOKENS:]
        require_equal(ours, torch.stack(expected[n][:-1]).numpy())
    print_times(
        f"Every layer of {N_PREFIXED} queries after a prefix of {PREFIX_TOKENS} tokens", seconds
    )


def fixed_cost(model, tokenizer, _, folder, arguments):
    db, seconds = fcdb.open(folder), []
    for n in range(N_SMALL):
        options = {"tokenizer": tokenizer, "name": f"small{n}", "quiet": True}
        seconds.append(timed(lambda o=options: db.ingest(model, ["A short text."], **o))[0])
    print(f"One short text: {seconds[0]:.2f} s in a new database, then {spread(seconds[1:], 2)}")


CASES = {
    "layer": one_layer,
    "bfloat16": half_precision,
    "long": long_texts,
    "layers": every_layer,
    "prefix": shared_prefix,
    "fixed": fixed_cost,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--tokens", type=int, default=50_000, help="The size of the corpus.")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--folder", default=".", help="A folder on the disk to measure.")
    parser.add_argument("--same-kernels", action="store_true", help="As on Intel: no oneDNN.")
    arguments = parser.parse_args()
    if arguments.same_kernels:
        limits.use_torchs_kernels()
    model, tokenizer = load(MODEL), AutoTokenizer.from_pretrained(MODEL)
    model.set_attn_implementation("sdpa")
    source = preloaded(model, tokenizer)
    with tempfile.TemporaryDirectory(prefix="fcdb-bench-", dir=arguments.folder) as name:
        first, _ = time_ingest(source, ["Warm up."], folder := Path(name).resolve() / "db")
        print(f"The process's first ingest, of one short text: {first:.2f} s")
        for case in arguments.cases:
            CASES[case](model, tokenizer, source, emptied(folder), arguments)


if __name__ == "__main__":
    main()
