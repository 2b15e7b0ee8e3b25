"""Time an ingest on a GPU, with random weights in the shapes of two of the paper's models.

One process holds the only copy of the model, so the paper's loop runs in fcdb's environment.
"""

import argparse
import gc
import json
import tempfile
from collections import defaultdict
from itertools import cycle, islice, product
from pathlib import Path
from statistics import median

import limits
import torch
from comparing import (
    emptied,
    largest_difference,
    preloaded,
    runs_of,
    spread,
    time_ingest,
    unique_tokens,
)
from peer_capture import papers_loop
from peers import timed
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from fcdb.queries import builtin_queries
from fcdb.store.files import folder_bytes
from fcdb.store.same_model import TOLERANCES

SIZES = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads")
SIZES += ("num_key_value_heads", "vocab_size")
# The family, its sizes and the number of queries. The last only shows that the benchmark runs.
SHAPES = {
    "qwen2-1.5b": ("qwen2", (28, 1536, 8960, 12, 2, 151_936), 3000),
    "llama-2-13b": ("llama", (40, 5120, 13_824, 40, 40, 32_000), 300),
    "tiny": ("llama", (2, 32, 48, 4, 2, 256), 6),
}
# The loop stores three times as much, so it gets a sample, and its time is scaled by tokens.
LOOP_SHARE = 10
BARE_BATCH_TOKENS = 8192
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


def measure(shape, dtype, tokenizer, folder, arguments):
    model = random_model(shape, dtype, tokenizer, arguments.device)
    source, loop, seconds = preloaded(model, tokenizer), papers_loop(model), defaultdict(list)
    queries = [
        {"prompt": f"Case {n}. {q.prompt}", "correct": q.correct, "incorrect": q.incorrect}
        for n, q in enumerate(
            islice(cycle(builtin_queries()), arguments.queries or SHAPES[shape][2])
        )
    ]
    time_ingest(source, queries[:40], folder / "fcdb", dtype)  # Warm up.
    for _ in range(arguments.repeats):
        took, exp = time_ingest(source, queries, folder / "fcdb", dtype)
        seconds["fcdb"].append(took)
        runs, n_tokens, n_bytes = runs_of(exp), unique_tokens(exp), folder_bytes(folder / "fcdb")
        sample = runs[::LOOP_SHARE]
        took, layout = timed(loop, [ids for *_, ids in sample], out := emptied(folder / "loop"))
        n_all, n_sampled = (sum(len(ids) for *_, ids in some) for some in (runs, sample))
        seconds["the paper's loop"].append(took * n_all / n_sampled)
        difference = largest_difference(exp, sample, layout, out, model.dtype)
        method = json.loads(next(exp.path.glob("commits/*.json")).read_text())["method"]
        emptied(out), emptied(folder / "fcdb")
        bare = limits.bare_forward(model, n_tokens, len(queries), BARE_BATCH_TOKENS)
        seconds["bare pass"].append(bare)
        disk = limits.disk_rate(folder, min(n_bytes, MAX_DISK_TRIAL_BYTES))
        seconds["disk"].append(n_bytes / disk)

    ours, limit = median(seconds["fcdb"]), max(median(seconds[n]) for n in ("bare pass", "disk"))
    print(f"\n{shape}, {dtype}, {method}: {len(queries):,} queries, {n_tokens:,} unique tokens")
    for name, values in seconds.items():
        print(f"{name:<18}{spread(values, 2):<28}{median(values) / ours:7.2f} x fcdb's seconds")
    print(
        f"{limit / ours:.0%} of the slower limit; {n_bytes / 1e9:.1f} GB; the loop differs by "
        f"{difference:.0e}; matrix rate {limits.matrix_rate(model, BARE_BATCH_TOKENS) / 1e12:.2f} "
        "TFLOP/s",
        flush=True,
    )
    # In half precision, both sides round.
    assert difference < 2 * TOLERANCES[dtype], "The loop gives other numbers."


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=[*SHAPES][:-1])
    parser.add_argument("--dtypes", nargs="+", default=["bfloat16", "float32"])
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
    for shape, dtype in product(arguments.shapes, arguments.dtypes):
        with tempfile.TemporaryDirectory(prefix="fcdb-bench-", dir=arguments.folder) as name:
            measure(shape, dtype, tokenizer, Path(name), arguments)
        gc.collect()  # Two large models do not fit.
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
