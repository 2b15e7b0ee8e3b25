"""Time three sweeps over GPT-2's heads beside TransformerLens, and check that the values agree.

fcdb's time is that of a whole call with a loaded model: its checks of the model, its commits and
its summaries. TransformerLens's is that of its passes alone.
"""

import argparse
import itertools
import random
import shutil
import tempfile
import time

import numpy as np
import torch
from peers import DEFAULT_PYTHON, start_peer
from transformers import AutoModelForCausalLM

import fcdb

MODEL = "openai-community/gpt2"
NAMES = ["Anna", "David", "Emma", "Frank", "Grace", "Henry", "Julia", "Kevin", "Laura", "Peter"]
SCENES = [("office", "key"), ("garden", "book"), ("station", "ticket"), ("school", "pen")]
TEMPLATE = "After {} and {} walked to the {}, {} handed a {} to"
# Each sweep's number of prompts. Estimates cost so little that they are run on many.
N_PROMPTS = {"contrast": 24, "attribution": 128, "path": 8}


def indirect_objects(n):
    """Return prompts in which one of two people acts, and whose contrast has the other one act."""
    cases = list(itertools.product(itertools.permutations(NAMES, 2), SCENES, (1, -1)))
    return [
        {
            "prompt": TEMPLATE.format(*names[::order], place, names[0], thing),
            "contrast_prompt": TEMPLATE.format(*names[::order], place, names[1], thing),
            "correct": names[1],
            "incorrect": names[0],
        }
        for names, (place, thing), order in random.Random(0).sample(cases, n)
    ]


def task_for_peer(exp):
    listed = """SELECT list(token_id ORDER BY position) FROM tokens WHERE run = ?
                GROUP BY query_id ORDER BY query_id"""
    runs = [[ids for (ids,) in exp.sql(listed, [run]).fetchall()] for run in ("query", "contrast")]
    answers = "SELECT correct_token_id, incorrect_token_id FROM queries ORDER BY query_id"
    return [*runs, exp.sql(answers).fetchall()]


def time_fcdb(exp, model, sweep, **options):
    shutil.rmtree(exp.path / "results", ignore_errors=True)
    started = time.perf_counter()
    exp.patch(sweep, site="head", model=model, quiet=True, **options)
    seconds = time.perf_counter() - started
    values = """SELECT patched FROM patching WHERE sweep = ? AND metric = 'logit_diff'
                ORDER BY query_id, layer, head"""
    return seconds, exp.sql(values, [f"{sweep}_head"]).df()["patched"].to_numpy()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", default=DEFAULT_PYTHON, help="The peers' Python.")
    parser.add_argument("--sweeps", nargs="+", choices=N_PROMPTS, default=list(N_PROMPTS))
    parser.add_argument("--prompts", type=int, help="For every sweep, in place of its own number.")
    arguments = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    peer = start_peer(arguments.peers, "peer_circuits.py", MODEL)
    with tempfile.TemporaryDirectory() as folder:

        def ingest(n):
            options = {"bos": "yes", "attention": "none", "device": "cpu", "quiet": True}
            return fcdb.open(folder).ingest(MODEL, indirect_objects(n), name=f"of{n}", **options)

        time_fcdb(small := ingest(2), model, "attribution")  # Warm both up.
        peer("attribution", *task_for_peer(small))
        for sweep in arguments.sweeps:
            exp = ingest(n := arguments.prompts or N_PROMPTS[sweep])
            their_seconds, theirs = peer(sweep, *task_for_peer(exp))
            # TransformerLens makes no exact check of its estimates.
            ways = (
                {" alone": {"check": 0}, " and check": {}} if sweep == "attribution" else {"": {}}
            )
            for way, options in ways.items():
                seconds, ours = time_fcdb(exp, model, sweep, **options)
                np.testing.assert_allclose(ours, np.ravel(theirs), atol=2e-3, err_msg=sweep)
                print(
                    f"{sweep + way:<22}{n:4} prompts  fcdb {seconds:6.2f} s  TransformerLens "
                    f"{their_seconds:6.2f} s  {their_seconds / seconds:5.1f}x",
                    flush=True,
                )


if __name__ == "__main__":
    main()
