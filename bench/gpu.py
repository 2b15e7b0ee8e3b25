"""Time fcdb on a GPU, with random weights in the shapes of real models.

One process holds the only copy of the model, so the peers run in fcdb's environment.
"""

import argparse
import gc
import shutil
import tempfile
from collections import defaultdict
from itertools import cycle, islice
from pathlib import Path

import limits
import numpy as np
import torch
from comparing import (
    emptied,
    largest_difference,
    preloaded,
    print_times,
    runs_of,
    time_ingest,
    unique_tokens,
)
from peer_capture import papers_loop
from peer_patching import logit_diffs, padded_left
from peers import timed
from prose import corpus
from residual_sweep import patched_values, task_for_peers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from fcdb.model.hardware import GPU_PASS_TOKENS
from fcdb.queries import builtin_queries
from fcdb.store.files import folder_bytes
from fcdb.store.same_model import TOLERANCES

SIZES = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads")
SIZES += ("num_key_value_heads", "vocab_size")
# The family, its sizes, and how many pairs it gets. The last only shows that the benchmark runs.
SHAPES = {
    "qwen2-1.5b": ("qwen2", (28, 1536, 8960, 12, 2, 151_936), 1500),
    "llama-3.1-8b": ("llama", (32, 4096, 14_336, 32, 8, 128_256), 500),
    "tiny": ("llama", (2, 32, 48, 4, 2, 256), 6),
}
CORPUS_TOKENS_PER_PAIR, PATCHED_PAIRS, CHECKED_RUNS = 1000, 64, 30
MAX_DISK_TRIAL_BYTES = 2**33


def random_model(shape, dtype, tokenizer, device):
    family, sizes, _ = SHAPES[shape]
    config = AutoConfig.for_model(family, **dict(zip(SIZES, sizes, strict=True)))
    config.vocab_size = max(config.vocab_size, len(tokenizer))
    # At the usual scale, a deep random model is chaotic, and rounding alone parts two passes.
    config.initializer_range = 0.25 * config.hidden_size**-0.5
    torch.manual_seed(0)
    with torch.device(device):
        options = {"dtype": getattr(torch, dtype), "attn_implementation": "eager"}
        return AutoModelForCausalLM.from_config(config, **options).eval()


def pairs(n_pairs):
    return [
        {"prompt": f"Case {n}. {q.prompt}", "correct": q.correct, "incorrect": q.incorrect}
        for n, q in enumerate(islice(cycle(builtin_queries()), n_pairs))
    ]


def disk_seconds(folder):
    n_bytes = folder_bytes(folder)
    return n_bytes / limits.disk_rate(emptied(folder), min(n_bytes, MAX_DISK_TRIAL_BYTES))


def one_layer(model, source, n_pairs, folder, dtype):
    texts = corpus(source.tokenizer, n_pairs * CORPUS_TOKENS_PER_PAIR)
    middle = model.config.num_hidden_layers // 2
    took, exp = time_ingest(source, texts, folder, layers=middle, dtype=dtype)
    n_tokens = exp.token_states().sizes["token"]
    bare = limits.bare_forward(model, n_tokens, len(texts), GPU_PASS_TOKENS, middle)
    return {"fcdb": took, "the bare pass": bare, "the disk": disk_seconds(folder)}


def everything(model, source, n_pairs, folder, dtype):
    took, exp = time_ingest(source, pairs(n_pairs), folder, control=False, dtype=dtype)
    runs, n_tokens = runs_of(exp), unique_tokens(exp)
    sample, out = runs[:: max(len(runs) // CHECKED_RUNS, 1)], emptied(folder.with_name("loop"))
    _, layout = timed(papers_loop(model), [ids for *_, ids in sample], out)
    # In half precision, both sides round.
    assert largest_difference(exp, sample, layout, out, model.dtype) < 2 * TOLERANCES[dtype]
    bare = limits.bare_forward(model, n_tokens, n_pairs, GPU_PASS_TOKENS)
    return {"fcdb": took, "the bare pass": bare, "the disk": disk_seconds(folder)}


def pass_for_each_patch(model, sources, targets, answers):
    """Return (query, layer): the logit difference with the source's last state at that layer."""

    def run(runs, **options):
        ids, mask = (part.to(model.device) for part in padded_left(runs))
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        return model(ids, mask, positions, use_cache=False, logits_to_keep=1, **options)

    def replace(_, args):
        args[0][:, -1] = state[:, -1]

    states, results = run(sources, output_hidden_states=True).hidden_states, []
    for block, state in zip(model.model.layers, states, strict=False):  # noqa: B007
        with block.register_forward_pre_hook(replace):
            results.append(logit_diffs(run(targets).logits, torch.tensor(answers).to(model.device)))
    return torch.stack(results, 1).float().cpu().numpy()


def residual_sweep(model, source, n_pairs, folder, dtype):
    queries = pairs(min(n_pairs, PATCHED_PAIRS))
    _, exp = time_ingest(source, queries, folder, attention="none", dtype=dtype)
    options = {"readout": "end", "reverse": False, "model": model, "quiet": True}
    exp.patch("residual", **options)
    shutil.rmtree(exp.path / "results")
    took, _ = timed(lambda: exp.patch("residual", **options))
    theirs, expected = timed(pass_for_each_patch, model, *task_for_peers(exp, "end"))
    error = np.abs(patched_values(exp, len(queries)) - expected).max()
    assert error < 2 * TOLERANCES[dtype] * max(np.abs(expected).max(), 1)
    return {"fcdb": took, "a pass for each patch": theirs}


CASES = {"layer": one_layer, "everything": everything, "patching": residual_sweep}


def measure(shape, tokenizer, folder, arguments):
    model = random_model(shape, arguments.dtype, tokenizer, arguments.device)
    source, n_pairs = preloaded(model, tokenizer), arguments.queries or SHAPES[shape][2]
    time_ingest(source, pairs(4), folder, dtype=arguments.dtype)  # Warm up.
    for case in arguments.cases:
        seconds = defaultdict(list)
        for _ in range(arguments.repeats):
            for name, took in CASES[case](model, source, n_pairs, folder, arguments.dtype).items():
                seconds[name].append(took)
        print_times(f"{shape}, {arguments.dtype}: {case}", seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=[*SHAPES][:-1])
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--queries", type=int, help="How many, in place of the shape's number.")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--folder", default=".", help="A folder on the disk to measure.")
    arguments = parser.parse_args()
    if arguments.device == "cuda":
        if not torch.cuda.is_available():
            print("There is no CUDA device, so the GPU is not measured.")
            return
        print(torch.cuda.get_device_name())
    tokenizer = AutoTokenizer.from_pretrained(arguments.tokenizer)
    for shape in arguments.shapes:
        with tempfile.TemporaryDirectory(prefix="fcdb-bench-", dir=arguments.folder) as name:
            measure(shape, tokenizer, Path(name).resolve() / "db", arguments)
        gc.collect()  # Two large models do not fit.
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
