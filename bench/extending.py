"""Time adding a layer beside capturing it afresh, and annotating beside plain pandas."""

import argparse
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import pandas as pd
from comparing import print_times
from peers import timed
from processes import save_tiny_model
from prose import corpus
from transformers import AutoTokenizer

import fcdb

MODEL, STORED, ADDED = "HuggingFaceTB/SmolLM2-135M-Instruct", 15, 18


def extend(db, n_tokens, repeats):
    texts, seconds = corpus(AutoTokenizer.from_pretrained(MODEL), n_tokens), defaultdict(list)
    exp = db.ingest(MODEL, texts, name="stored", layers=STORED, quiet=True)
    for _ in range(repeats):
        seconds["fcdb"].append(timed(lambda: exp.extend(layers=ADDED, quiet=True))[0])
        took, fresh = timed(lambda: db.ingest(MODEL, texts, name="fresh", layers=ADDED, quiet=True))
        seconds["a fresh capture"].append(took)
        ours, theirs = exp.token_states(ADDED).values, fresh.token_states(ADDED).values
        assert (np.linalg.norm(ours - theirs, axis=1) < 1e-4 * np.linalg.norm(theirs, axis=1)).all()
        exp.drop(layers=ADDED, quiet=True)
        db.remove("fresh")
    print_times(f"Adding layer {ADDED} to layer {STORED} of {len(ours):,} tokens", seconds)


def annotate(db, n_texts):
    save_tiny_model(model := db.path / ".model")
    texts = [f"{n} is the dose of the loan of the car" for n in range(n_texts)]
    exp = db.ingest(model, texts, name="labelled", layers=1, quiet=True)
    queries = exp.sql("SELECT query_id, ordinal % 3 AS topic FROM queries").df()
    tokens = exp.sql("SELECT query_id, position, token_id % 17 AS tag FROM tokens").df()
    spans = pd.DataFrame({"id": queries.query_id, "start": 0, "end": 6, "entity": "number"})
    calls = {"queries": queries, "tokens": tokens, "spans": spans}
    calls["corrected query"] = queries[:1].assign(topic=9)
    for name, labels in calls.items():
        took, _ = timed(lambda labels=labels: exp.annotate(labels, replace=True))
        print(f"Annotating {len(labels):,} {name}: {took:.2f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=50_000)
    parser.add_argument("--texts", type=int, default=100_000)
    parser.add_argument("--repeats", type=int, default=2)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="fcdb-bench-", dir=".") as folder:
        if arguments.tokens:
            extend(fcdb.open(Path(folder)), arguments.tokens, arguments.repeats)
        if arguments.texts:
            annotate(fcdb.open(Path(folder)), arguments.texts)
