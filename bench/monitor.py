"""Time `model.generate` with and without a probe that watches it.

    python bench/monitor.py --batches 1 16 --repeats 9

The two take turns to go first. The watched time includes entering and leaving `probe.watch`. The
scores must equal those of the model's own hidden states, and the tokens must be unchanged.
"""

import argparse
import time
from statistics import median, quantiles
from tempfile import TemporaryDirectory

import numpy as np
import torch
from prose import prose
from transformers import AutoModelForCausalLM, AutoTokenizer

import fcdb


def fit_probe(name, layer):
    rows = [{"text": f"{n}.", "odd": n % 2} for n in range(40)]
    with TemporaryDirectory() as folder:
        exp = fcdb.open(folder).ingest(name, rows, layers=layer, quiet=True)
        exp.probe("odd", readout="mean", permutations=0, quiet=True)
        return exp.load_probe("odd")


def timed(function):
    started = time.perf_counter()
    function()
    return time.perf_counter() - started


def compare(probe, model, inputs, options):
    lengths = dict.fromkeys(("min_new_tokens", "max_new_tokens"), options.new_tokens)
    settings = inputs | lengths | {"do_sample": False, "pad_token_id": 0}

    def plain(**more):
        return model.generate(**settings, **more)

    def watched():
        with probe.watch(model) as scores:
            return plain(), scores

    own, (tokens, scores) = (
        plain(output_hidden_states=True, return_dict_in_generate=True),
        watched(),
    )
    states = torch.cat([step[probe.layer] for step in own.hidden_states], 1).numpy()
    expected = states @ probe.weights + probe.intercept
    assert torch.equal(tokens, own.sequences)
    np.testing.assert_allclose(np.concatenate(scores, 1), expected, atol=1e-4 * abs(expected).max())

    seconds = {plain: [], watched: []}
    for repeat in range(options.repeats):
        for side in (plain, watched)[:: -1 if repeat % 2 else 1]:
            seconds[side].append(timed(side))
    low, added, high = quantiles(np.divide(seconds[watched], seconds[plain]) - 1)
    print(
        f"Batch of {len(tokens):<3} plain {median(seconds[plain]):.3f} s   watched "
        f"{median(seconds[watched]):.3f} s   adds {added:+.1%} "
        f"(quartiles {low:+.1%} to {high:+.1%})"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--layer", type=int, default=15)
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--prompt-tokens", type=int, default=16)
    parser.add_argument("--new-tokens", type=int, default=32)
    parser.add_argument("--repeats", type=int, default=15)
    options = parser.parse_args()
    probe = fit_probe(options.model, options.layer)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(options.model)

    def enter():
        with probe.watch(model):
            pass

    first, later = timed(enter), median(timed(enter) for _ in range(options.repeats))
    print(f"Entering takes {first:.2f} s at first, and then {later * 1e3:.1f} ms")
    for size in options.batches:
        texts = [prose(options.prompt_tokens, seed) for seed in range(size)]
        cut = {"truncation": True, "max_length": options.prompt_tokens}
        compare(probe, model, dict(tokenizer(texts, return_tensors="pt", **cut)), options)


if __name__ == "__main__":
    main()
