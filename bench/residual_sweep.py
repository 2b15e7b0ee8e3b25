"""Time the residual sweep, in one direction, against its peers, and check that all agree."""

import argparse
import shutil
import statistics
import tempfile
import time

import numpy as np
import torch
from peers import DEFAULT_PYTHON, start_peer
from transformers import AutoModelForCausalLM

import fcdb

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
N_QUERIES = 16


def task_for_peers(exp, readout):
    length = "answer_position + 1" if readout == "answer" else "n_tokens"
    listed = f"""SELECT list(token_id ORDER BY position) FROM tokens JOIN runs USING (query_id, run)
                 WHERE run = ? AND position < {length} GROUP BY query_id ORDER BY query_id"""
    runs = [
        [ids for (ids,) in exp.sql(listed, [run]).fetchall()] for run in ("correct", "incorrect")
    ]
    answers = "SELECT correct_token_id, incorrect_token_id FROM queries ORDER BY query_id"
    return [*runs, exp.sql(answers).fetchall()]


def time_fcdb(exp, model, readout):
    shutil.rmtree(exp.path / "results", ignore_errors=True)
    started = time.perf_counter()
    exp.patch("residual", readout=readout, reverse=False, model=model, quiet=True)
    seconds = time.perf_counter() - started
    return seconds, patched_values(exp, N_QUERIES)


def patched_values(exp, n_queries):
    values = "SELECT patched FROM patching WHERE metric = 'logit_diff' ORDER BY query_id, layer"
    return exp.sql(values).df()["patched"].to_numpy().reshape(n_queries, -1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", default=DEFAULT_PYTHON, help="The peers' Python.")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    peers = {
        name: start_peer(arguments.peers, "peer_patching.py", name, MODEL)
        for name in ("TransformerLens", "cached loop")
    }
    with tempfile.TemporaryDirectory() as folder:
        exp = fcdb.open(folder).ingest(
            MODEL, limit=N_QUERIES, template="raw", device="cpu", quiet=True
        )
        for sweep in peers.values():  # Warm everything up.
            sweep([[1, 2, 3]], [[1, 2, 4]], [[3, 4]])
        time_fcdb(exp, model, "end")
        for readout in ("answer", "end"):
            task, times = task_for_peers(exp, readout), {name: [] for name in ("fcdb", *peers)}
            for _ in range(arguments.repeats):
                seconds, ours = time_fcdb(exp, model, readout)
                times["fcdb"].append(seconds)
                for name, sweep in peers.items():
                    seconds, theirs = sweep(*task)
                    np.testing.assert_allclose(ours, theirs, atol=2e-3, err_msg=name)
                    times[name].append(seconds)
            medians = {name: statistics.median(seconds) for name, seconds in times.items()}
            for name, median in medians.items():
                print(f"{readout:<7}{name:<16}{median:6.2f} s  {median / medians['fcdb']:5.1f}x")


if __name__ == "__main__":
    main()
