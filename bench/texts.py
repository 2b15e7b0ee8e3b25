"""What plain texts cost: one layer of a corpus, a shared prefix, a long text and a million texts.

A child process starts with its parent's peak memory, so the heavy imports are inside the cases that
need them, and those cases run last.
"""

import argparse
import json
import random
import tempfile
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from statistics import median

from processes import run_fcdb, run_python, save_tiny_model

from fcdb.queries import builtin_queries

MODEL, MIDDLE = "HuggingFaceTB/SmolLM2-135M-Instruct", 15
HOOK_BATCH_TOKENS = 1024
READ = """import sys, fcdb
exp = fcdb.open(sys.argv[1]).one()
exp.run("q50000")
exp.token_states(1).mean("token").compute(num_workers=1)"""


def prose(n_sentences, seed):
    sentences = [f"{q.prompt} {q.correct}" for q in builtin_queries()]
    return " ".join(random.Random(seed).choices(sentences, k=n_sentences))


def array_bytes(folder):
    return sum(f.stat().st_size for f in folder.glob("activations.zarr/**/*") if f.is_file())


def million(folder, _):
    save_tiny_model(folder / "model")
    words, peaks = prose(300, 0).split(), []
    for size in (100_000, 1_000_000):
        rng = random.Random(0)
        with (corpus := folder / "corpus.jsonl").open("w") as file:
            for n in range(size):
                file.write(json.dumps({"text": " ".join(rng.choices(words, k=4)), "n": n}) + "\n")
        db, options = folder / str(size), ("--queries", corpus, "--layers", 1)
        seconds, _, peak = run_fcdb("ingest", "--model", folder / "model", "--db", db, *options)
        reading, _, read_peak = run_python("-c", READ, db)
        peaks.append(peak)
        print(f"{size:,} texts: ingest {seconds:.0f} s and {peak:.0f} MB;", end=" ")
        print(f"one run and the mean of every token {reading:.0f} s and {read_peak:.0f} MB")
    print(f"The ingest's memory grows {peaks[1] / peaks[0]:.2f} times.")


def long_text(folder, _):
    sizes = {"hidden_size": 128, "num_attention_heads": 16, "num_key_value_heads": 16}
    save_tiny_model(folder / "model", max_position_embeddings=16_384, **sizes)
    (folder / "long.txt").write_text(prose(1000, 0).replace("\n", " "))
    options = ("--model", folder / "model", "--queries", folder / "long.txt", "--db", folder / "db")
    for n_tokens, attention in ((4000, "none"), (16_000, "none"), (16_000, "readout")):
        chosen = (
            "--max-tokens",
            n_tokens,
            "--attention",
            attention,
            "--name",
            f"{attention}{n_tokens}",
        )
        seconds, _, peak = run_fcdb("ingest", *options, *chosen)
        print(f"{n_tokens:,} tokens, --attention {attention}: {seconds:.0f} s, {peak:.0f} MB")


def loaded():
    from comparing import preloaded
    from peer_capture import load
    from transformers import AutoTokenizer

    model, tokenizer = load(MODEL), AutoTokenizer.from_pretrained(MODEL)
    return model, tokenizer, preloaded(model, tokenizer)


def timed_ingest(source, rows, folder, **options):
    """Into a new database, so with its planning, start-up check, lens and commits."""
    from comparing import emptied
    from peers import timed

    import fcdb

    db = fcdb.open(emptied(folder))
    return timed(lambda: db.ingest(source, rows, quiet=True, **options))


def hook(model, tokenizer, texts):
    """What a careful researcher writes: sorted, batched, with fused attention, stopping early."""
    import torch

    runs, states = tokenizer(texts).input_ids, {}
    waiting = sorted(range(len(runs)), key=lambda n: -len(runs[n]))

    def keep(_, args):
        states.update({n: row[: len(runs[n])] for n, row in zip(batch, args[0], strict=True)})
        raise StopIteration

    model.set_attn_implementation("sdpa")
    with torch.no_grad(), model.model.layers[MIDDLE].register_forward_pre_hook(keep):
        while waiting:
            size = max(HOOK_BATCH_TOKENS // (width := len(runs[waiting[0]])), 1)
            batch, waiting = waiting[:size], waiting[size:]
            ids = torch.tensor([runs[n] + [0] * (width - len(runs[n])) for n in batch])
            with suppress(StopIteration):
                model.model(ids, use_cache=False)
    return torch.cat([states[n] for n in range(len(runs))]).numpy()


def one_layer(folder, repeats):
    import numpy as np
    from comparing import spread
    from peers import timed

    model, tokenizer, source = loaded()
    texts, seconds = [prose(2 + n % 9, n) for n in range(200)], defaultdict(list)
    timed_ingest(source, texts[:2], folder / "db")
    for _ in range(repeats):
        took, exp = timed_ingest(source, texts, folder / "db", layers=MIDDLE)
        seconds["fcdb"].append(took)
        took, expected = timed(hook, model, tokenizer, texts)
        seconds["the hook"].append(took)
    errors = np.linalg.norm(exp.token_states().values - expected, axis=1)
    assert (errors < 1e-3 * np.linalg.norm(expected, axis=1)).all()
    print(f"Layer {MIDDLE} of {len(texts)} texts, {len(expected):,} tokens:")
    print(*(f"  {name}: {spread(values)} s" for name, values in seconds.items()), sep="\n")
    print(f"  {array_bytes(exp.path) / expected.nbytes:.3f} times the bytes of its values")


def shared_prefix(folder, repeats):
    from comparing import spread

    _, tokenizer, source = loaded()
    header = tokenizer.decode(tokenizer(prose(40, 0)).input_ids[:499]) + "\n"
    seconds, sizes = defaultdict(list), {}
    timed_ingest(source, ["Warm up."], folder / "db")
    for name, prefix in [("alone", ""), ("after the prefix", header)] * repeats:
        rows = [
            {"prompt": prefix + q.prompt, "correct": q.correct, "incorrect": q.incorrect}
            for q in builtin_queries()[:100]
        ]
        took, exp = timed_ingest(source, rows, folder / "db", attention="none")
        seconds[name].append(took)
        sizes[name] = array_bytes(exp.path)
    print(f"100 pairs, and a prefix of {len(tokenizer(header).input_ids)} tokens:")
    for name, values in seconds.items():
        time_ratio, size_ratio = (
            median(values) / median(seconds["alone"]),
            sizes[name] / sizes["alone"],
        )
        print(
            f"  {name}: {spread(values)} s ({time_ratio:.2f}), "
            f"{sizes[name] / 1e6:.0f} MB ({size_ratio:.2f})"
        )


CASES = {"million": million, "long": long_text, "layer": one_layer, "prefix": shared_prefix}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--folder", default=".", help="A folder on the disk to measure.")
    arguments = parser.parse_args()
    for case in (case for name, case in CASES.items() if name in arguments.cases):
        with tempfile.TemporaryDirectory(prefix="fcdb-bench-", dir=arguments.folder) as name:
            case(Path(name).resolve(), arguments.repeats)


if __name__ == "__main__":
    main()
