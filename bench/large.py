"""Ingest with a large model in a new process: its time outside capturing, and its peak memory.

A shape's checkpoint has random weights. It is written to `--folder` once, and then reused.
"""

import argparse
import json
import resource
import tempfile
import time
from pathlib import Path

SIZES = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads")
SIZES += ("num_key_value_heads", "vocab_size", "tie_word_embeddings", "dtype")
# Llama-2's vocabulary is enlarged, so that it holds the tokenizer's.
SHAPES = {
    "qwen2-1.5b": ("qwen2", (28, 1536, 8960, 12, 2, 151_936, True, "bfloat16")),
    "qwen3-4b": ("qwen3", (36, 2560, 9728, 32, 8, 151_936, True, "bfloat16")),
    "tiny": ("llama", (4, 32, 48, 4, 2, 49_152, True, "bfloat16")),
    "llama-2-13b": ("llama", (40, 5120, 13_824, 40, 40, 49_152, False, "float16")),
}
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILE_BYTES = 2 * 10**9


def write_checkpoint(shape, folder):
    """Save random weights a file at a time, so that the model need not fit in memory."""
    import torch
    from safetensors.torch import save_file
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    family, sizes = SHAPES[shape]
    config = AutoConfig.for_model(family, **dict(zip(SIZES, sizes, strict=True)))
    with torch.device("meta"):
        weights = dict(AutoModelForCausalLM.from_config(config).named_parameters())
    # Each weight is a window on one random array, which is much faster than drawing them all.
    largest = max(weight.numel() for weight in weights.values())
    torch.manual_seed(0)
    pool = (torch.randn(largest + len(weights)) * 0.25 * config.hidden_size**-0.5).to(config.dtype)
    files, n_bytes = {}, 0
    for name, weight in weights.items():
        files[name] = f"model-{n_bytes // FILE_BYTES:05}.safetensors"
        n_bytes += weight.nbytes
    AutoTokenizer.from_pretrained(TOKENIZER).save_pretrained(folder)
    for file in dict.fromkeys(files.values()):
        values = {
            name: pool[n : n + weight.numel()].view(weight.shape) + ("norm" in name)
            for n, (name, weight) in enumerate(weights.items())
            if files[name] == file
        }
        save_file(values, folder / file, {"format": "pt"})
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    config.save_pretrained(folder)


def measure(model, options, db):
    started = time.perf_counter()
    import fcdb
    from fcdb.ingest import pipeline
    from fcdb.ingest.capturer import Capturer

    imported, compute, execute, seen = time.perf_counter(), Capturer.compute, pipeline.execute, {}

    def timed_compute(*arguments, **options):
        seen.setdefault("capturing", time.perf_counter())
        return compute(*arguments, **options)

    def noted_execute(plan, reporter):
        seen["tokens"], seen["planned"] = plan.size.token, plan.memory.peak
        execute(plan, reporter)

    Capturer.compute, pipeline.execute = timed_compute, noted_execute
    fcdb.open(db).ingest(model, name="timed", **options)
    ended = time.perf_counter()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(
        f"{imported - started:.1f} s of imports, {seen['capturing'] - imported:.1f} s more before "
        f"capturing, and {ended - seen['capturing']:.1f} s for {seen['tokens']:,} tokens.\n"
        f"The peak was {peak / 1e9:.2f} GB, and the plan said {seen['planned'] / 1e9:.2f} GB."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help=f"A model's name, or one of the shapes {', '.join(SHAPES)}.")
    parser.add_argument(
        "--options", type=json.loads, default={"limit": 60}, help="Ingest's, as JSON."
    )
    parser.add_argument("--folder", type=Path, default=".", help="A folder on the disk to measure.")
    parser.add_argument("--db", help="A database to keep. The default is a temporary one.")
    arguments = parser.parse_args()
    model = arguments.model
    if model in SHAPES:
        model = arguments.folder.resolve() / f"random-{model}"
        if not (model / "config.json").exists():
            write_checkpoint(arguments.model, model)
            print(f"Wrote {model}. Run this again to measure it in a new process.")
            return
    with tempfile.TemporaryDirectory(prefix="fcdb-bench-", dir=arguments.folder) as db:
        measure(model, arguments.options, arguments.db or db)


if __name__ == "__main__":
    main()
