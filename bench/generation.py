"""Time generation beside transformers' batched `generate` with a hook on one layer."""

import argparse
import tempfile
from collections import defaultdict
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import torch
from comparing import emptied, preloaded, print_times
from peers import timed
from prose import prose
from transformers import AutoModelForCausalLM, AutoTokenizer

import fcdb
from fcdb.model.kernels import fast_products
from fcdb.queries import builtin_queries

MODEL, FRAME_TOKENS = "HuggingFaceTB/SmolLM2-135M", 200
PEERS = {"generate and a hook": nullcontext, "with fcdb's kernels": fast_products}
GENERATED = """SELECT list(token_id ORDER BY position) FROM tokens JOIN queries USING (query_id)
               WHERE span = 'generated' GROUP BY ordinal, run ORDER BY ordinal"""


def hooked(model, tokenizer, prompts, n_new, samples):
    """Return the new tokens (response, token), and the middle layer at each of their passes."""
    inputs, states = tokenizer(prompts, return_tensors="pt", padding=True, padding_side="left"), []
    sampling = {"do_sample": True, "top_k": 0, "num_return_sequences": samples} if samples else {}
    block = model.model.layers[middle(model)]
    with block.register_forward_pre_hook(lambda _, given: states.append(given[0])):
        ids = model.generate(
            **inputs, max_new_tokens=n_new, pad_token_id=tokenizer.eos_token_id, **sampling
        )
    return ids[:, -n_new:].numpy(), torch.cat(states, 1).numpy()


def middle(model):
    return model.config.num_hidden_layers // 2


def compare(model, tokenizer, folder, prompts, n_new, samples, repeats):
    source, seconds = preloaded(model, tokenizer), defaultdict(list)
    options = {"layers": middle(model), "max_new_tokens": n_new, "template": "raw", "quiet": True}
    db = fcdb.open(emptied(folder))
    # A process's first call imports modules and checks the model.
    db.generate(source, [max(prompts, key=len)], name="first", **options)
    options |= {"name": "timed", "samples": samples}
    for _ in range(repeats):
        db = fcdb.open(emptied(folder))
        took, exp = timed(lambda db=db: db.generate(source, prompts, **options))
        seconds["fcdb"].append(took)
        for name, kernels in PEERS.items():
            with kernels(model):
                took, (ids, states) = timed(hooked, model, tokenizer, prompts, n_new, samples)
            seconds[name].append(took)
    runs = exp.sql(GENERATED).fetchall()
    n_tokens = sum(len(run) for (run,) in runs)
    print_times(f"{len(prompts)} prompts, {len(runs)} responses, {n_tokens:,} new tokens", seconds)
    if not samples:
        same = [np.array_equal(run, own[: len(run)]) for (run,), own in zip(runs, ids, strict=True)]
        print(f"  {sum(same)} of {len(same)} responses are the same")
        ours = exp.states("first", over="span = 'generated'").values[:, 0, 0]
        theirs = states[:, 1 - n_new]
        assert (np.linalg.norm(ours - theirs, axis=1) < 1e-3 * np.linalg.norm(theirs, axis=1)).all()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--greedy", type=int, default=128, help="prompts with one response")
    parser.add_argument("--sampled", type=int, default=32, help="prompts with eight samples")
    parser.add_argument("--new-tokens", type=int, default=32)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    tokenizer.pad_token = tokenizer.eos_token
    frame = tokenizer.decode(tokenizer(prose(40, 0)).input_ids[:FRAME_TOKENS]) + "\n"
    facts = list(builtin_queries("facts"))
    cases = [("", arguments.greedy, None), (frame, arguments.sampled, 8)]
    with tempfile.TemporaryDirectory(prefix="fcdb-bench-", dir=".") as folder:
        for prefix, n_prompts, samples in cases:
            if prompts := [prefix + query.prompt for query in facts[::2][:n_prompts]]:
                settings = arguments.new_tokens, samples, arguments.repeats
                compare(model, tokenizer, Path(folder, "db"), prompts, *settings)
