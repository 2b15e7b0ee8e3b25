"""Time an ingest on the CPU beside its peers and the machine's limits, taking turns."""

import argparse
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import median

import limits
from comparing import (
    emptied,
    largest_difference,
    preloaded,
    runs_of,
    spread,
    time_ingest,
    unique_tokens,
)
from peer_capture import PEERS, load
from peers import DEFAULT_PYTHON, start_peer
from transformers import AutoTokenizer

from fcdb.model.hardware import CPU_PASS_TOKENS
from fcdb.queries import builtin_queries
from fcdb.store.files import folder_bytes

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOLERANCE = 1e-3
# The bare pass gets whichever of these batch sizes suits the machine.
BARE_BATCH_TOKENS = (CPU_PASS_TOKENS // 2, CPU_PASS_TOKENS)
ANSWERS = {"one-word": lambda answer: answer.split(".")[0], "sentence": str}


def measure(model, source, peers, queries, folder, repeats):
    seconds, sizes, differences, rates = defaultdict(list), {}, {}, defaultdict(list)
    for _ in range(repeats):
        took, exp = time_ingest(source, queries, folder / "fcdb", control=False)
        seconds["fcdb"].append(took)
        sizes["fcdb"], runs, n_tokens = folder_bytes(exp.path), runs_of(exp), unique_tokens(exp)
        bare = (limits.bare_forward(model, n_tokens, len(queries), n) for n in BARE_BATCH_TOKENS)
        seconds["bare pass"].append(min(bare))
        for name, ask in peers.items():
            took, layout = ask([ids for *_, ids in runs], str(out := emptied(folder / "peer")))
            seconds[name].append(took)
            sizes[name] = folder_bytes(out)
            differences[name] = largest_difference(exp, runs, layout, out)
            assert differences[name] < TOLERANCE, f"{name} is off by {differences[name]}"
        rates["Matrix rate, GFLOP/s"].append(limits.matrix_rate(model, CPU_PASS_TOKENS) / 1e9)
        rates["Disk, MB/s"].append(limits.disk_rate(folder, sizes["fcdb"]) / 1e6)

    ours = median(seconds["fcdb"])
    operations = n_tokens * limits.operations_per_token(model)
    print(f"{len(queries)} queries, {n_tokens:,} unique tokens, {operations / 1e9:,.0f} GFLOP")
    print(f"{'':<28}{'seconds':<24}{'/ fcdb':>7}{'MB':>8}{'/ fcdb':>8}{'differs by':>12}")
    for name, values in seconds.items():
        line = f"{name:<28}{spread(values):<24}{median(values) / ours:7.2f}"
        if name in sizes:
            line += f"{sizes[name] / 1e6:8,.0f}{sizes[name] / sizes['fcdb']:8.2f}"
        print(line + (f"{differences[name]:12.0e}" if name in differences else ""))
    for name, values in rates.items():
        print(f"{name}: {spread(values, 0)}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", default=DEFAULT_PYTHON, help="The peers' Python.")
    parser.add_argument("--against", nargs="+", choices=PEERS, default=PEERS)
    parser.add_argument("--answers", nargs="+", choices=ANSWERS, default=ANSWERS)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--limit", type=int, help="Take only so many queries.")
    parser.add_argument("--folder", default=".", help="A folder on the disk to measure.")
    parser.add_argument("--same-kernels", action="store_true", help="As on Intel: no oneDNN.")
    arguments = parser.parse_args()
    if arguments.same_kernels:
        limits.use_torchs_kernels()
    model = load(MODEL)
    source = preloaded(model, AutoTokenizer.from_pretrained(MODEL))
    peers = {
        name: start_peer(arguments.peers, "peer_capture.py", name, MODEL)
        for name in arguments.against
    }
    with tempfile.TemporaryDirectory(prefix="fcdb-bench-", dir=arguments.folder) as name:
        folder = Path(name).resolve()
        for ask in peers.values():  # Warm everything up.
            ask([[1, 2, 3]], str(emptied(folder / "peer")))
        for answers in arguments.answers:
            cut = ANSWERS[answers]
            queries = [
                {"prompt": q.prompt, "correct": cut(q.correct), "incorrect": cut(q.incorrect)}
                for q in builtin_queries()[: arguments.limit]
            ]
            time_ingest(source, queries[:2], folder / "fcdb", control=False)
            print(f"\nWith {answers} answers: ", end="")
            measure(model, source, peers, queries, folder, arguments.repeats)


if __name__ == "__main__":
    main()
