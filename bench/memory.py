"""The memory that plain texts take: a million short ones, and one long one.

A child process starts with its parent's peak memory, so this one imports no model.
"""

import argparse
import json
import random
import tempfile
from pathlib import Path

from processes import run_fcdb, run_python, save_tiny_model
from prose import prose

READ = """import sys, fcdb
exp = fcdb.open(sys.argv[1]).one()
exp.run("q50000")
exp.token_states(1).mean("token").compute(num_workers=1)"""


def million(folder):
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


def long_text(folder):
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


CASES = {"million": million, "long": long_text}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--folder", default=".", help="A folder on the disk to measure.")
    arguments = parser.parse_args()
    for case in (case for name, case in CASES.items() if name in arguments.cases):
        with tempfile.TemporaryDirectory(prefix="fcdb-bench-", dir=arguments.folder) as name:
            case(Path(name).resolve())


if __name__ == "__main__":
    main()
