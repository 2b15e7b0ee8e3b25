"""Time all of an ingest but the model's arithmetic: the pace at which the host could feed a GPU.

Texts are tokenised, planned and packed into passes as usual, but no block runs, and the results are
random numbers that were made beforehand. They are compressed, written and committed.
"""

import argparse
import tempfile
import time
from pathlib import Path
from statistics import median
from unittest.mock import patch

import limits
import torch
from comparing import array_bytes, preloaded, spread, time_ingest
from peers import timed
from prose import corpus
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import fcdb
from fcdb.model.hardware import GPU_PASS_TOKENS
from fcdb.model.tree_runner import TreeRunner

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Blocks, units, tokens and precision. Narrow states store one layer, and wide ones every layer.
CASES = {
    "narrow": (1, 64, 2_000_000, "float32"),
    "wide": (28, 1536, 60_000, "float32"),
    "wide-bfloat16": (28, 1536, 60_000, "bfloat16"),
}
MAX_RESULT_VALUES = 2**27


def free_runner(values):
    """Return a stand-in for the start-up check, whose runner takes its results from `values`."""

    class FreeRunner(TreeRunner):
        def run(self, *arguments):
            self.budget.n_tokens = GPU_PASS_TOKENS
            results = super().run(*arguments)
            return [values[empty.dtype][: empty.numel()].view(empty.shape) for empty in results]

        def _call_model(self, *_):
            pass

    return lambda anatomy, *_: FreeRunner(anatomy, fused=True)


def measure(case, tokenizer, folder, repeats):
    n_blocks, n_units, n_tokens, dtype = CASES[case]
    sizes = {"num_hidden_layers": n_blocks, "hidden_size": n_units, "vocab_size": len(tokenizer)}
    small = {"intermediate_size": 8, "head_dim": 8, "num_attention_heads": 1}
    config = AutoConfig.for_model("llama", tie_word_embeddings=True, **sizes, **small)
    model = AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype))
    source, texts = preloaded(model, tokenizer), corpus(tokenizer, n_tokens)
    options = {"dtype": dtype} | ({"layers": 1} if case == "narrow" else {})
    rounded = torch.randn(MAX_RESULT_VALUES).to(model.dtype)
    values = {torch.float32: rounded.float(), model.dtype: rounded}
    seconds, busy, disk = [], [], []
    with (
        patch("fcdb.ingest.capturer.start_runner", free_runner(values)),
        patch("fcdb.ingest.capturer._sums", lambda *_: torch.zeros(2, 1, 1)),  # The device's work.
        patch("fcdb.ingest.pipeline.takes_every_core", lambda _: False),
    ):
        time_ingest(source, texts[:2], folder / "db", **options)
        for _ in range(repeats):
            started = time.process_time()
            took, exp = time_ingest(source, texts, folder / "db", **options)
            seconds.append(took), busy.append(time.process_time() - started)
            n_bytes = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
            disk.append(limits.disk_rate(folder, n_bytes))
    planning, _ = timed(lambda: fcdb.open(folder / "planned").plan(source, texts, **options))
    took, rate = median(seconds), n_bytes / median(seconds)
    print(
        f"{case}: {n_tokens:,} tokens in {spread(seconds)} s: {n_tokens / took:,.0f} a second, and "
        f"{array_bytes(exp) / 1e9:.1f} GB of arrays.\n  {rate / 1e9:.2f} GB/s to a disk of "
        f"{median(disk) / 1e9:.2f} GB/s ({rate / median(disk):.0%}), at "
        f"{median(busy) / n_bytes * 1e9:.1f} cores for each GB/s. "
        f"Planning takes {planning:.1f} s of that.",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--folder", default=".", help="A folder on the disk to measure.")
    arguments = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    for case in arguments.cases:
        with tempfile.TemporaryDirectory(prefix="fcdb-bench-", dir=arguments.folder) as name:
            measure(case, tokenizer, Path(name).resolve(), arguments.repeats)


if __name__ == "__main__":
    main()
