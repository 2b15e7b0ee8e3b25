"""Every result table of three small experiments, as commit b98af2d computed them.

`data/recorded-tables.json.xz` holds the rows and the queries. To make it again, check out the
commit whose results are to be kept, and run `PYTHONPATH=CHECKOUT/src python
tests/recorded_tables.py`. Do so only when a measure is meant to change.

Nothing here depends on a random generator that may change: the tokenizer is a stored one, and the
weights come from NumPy's `RandomState`, whose stream is frozen.
"""

import json
import lzma
import math
import tempfile
import zlib
from pathlib import Path
from unittest import mock

import first_release
import numpy as np
import tiny
import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

import fcdb

FILE = Path(__file__).parent / "data" / "recorded-tables.json.xz"
# Each experiment's model family and queries. Gemma 2's window is shorter than the prompts.
EXPERIMENTS = {
    "llama": ("llama", "pairs"),
    "gemma2": ("gemma2", "pairs"),
    "statements": ("llama", "statements"),
}
MAX_ROWS, MAX_PATCH_ROWS, MAX_VECTOR_LENGTH = 200, 1500, 3
# These columns say which row is which. Every column of text does too, but for the `_STATED`.
_KEYS = {"layer", "block", "head", "position", "fold", "reverse"}
_STATED = {"text", "verdict", "basis"}
# The rows that the recorded commit had, in the tables that have gained other kinds of row.
_RECORDED_ROWS = {
    "curves": "measure NOT LIKE 'paper%'",
    "tests": "measure NOT LIKE 'paper%'",
    "findings": """finding IN ('knowledge', 'rejection', 'probe', 'transfer', 'attention',
        'patching', 'cross_transfer', 'isometry', 'rotation', 'commitment')""",
}


def load():
    return json.loads(lzma.decompress(FILE.read_bytes()))


def make_model(family):
    sizes = tiny.SIZES | tiny.FAMILIES[family] | {"vocab_size": 764}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **sizes)).eval()
    for name, weight in model.named_parameters():
        values = np.random.RandomState(zlib.crc32(name.encode())).normal(0, 0.25, weight.shape)
        weight.data = torch.tensor(values + (weight.ndim == 1), dtype=torch.float32)
    return model


def compute(folder, name, queries):
    """Ingest, analyse and patch one experiment. Return a sample of each of its result tables."""
    family, kind = EXPERIMENTS[name]
    saved = first_release.unpack(folder / "release", only="") / "model"
    model, tokenizer = make_model(family), PreTrainedTokenizerFast.from_pretrained(saved)
    db = fcdb.open(folder / "db")
    exp = db.ingest(model, queries[kind], tokenizer=tokenizer, name=name, quiet=True)
    exp.analyze(quiet=True)
    if kind == "pairs":
        with mock.patch.object(type(exp), "analyze"):  # The last sweep summarises them all.
            for sweep in ("head", "direction"):
                exp.patch(sweep, model=model, quiet=True)
        exp.patch(model=model, quiet=True)
    db.transfer(name, name, quiet=True)
    return {table: _sample(exp, table) for table in exp.info()["results"]}


def _sample(exp, table):
    """Return the table's length, and rows from all through it, by column."""
    condition = _RECORDED_ROWS.get(table, "true")
    unrecorded = "experiment, source_run, target_run" if table == "patching" else "experiment"
    relation = exp.sql(f"select * exclude ({unrecorded}) from {table} where {condition}")
    types = dict(zip(relation.columns, map(str, relation.types), strict=True))
    keys = [
        c for c, kind in types.items() if c in _KEYS or (kind == "VARCHAR" and c not in _STATED)
    ]
    rows = relation.order(", ".join(f'"{key}"' for key in sorted(keys))).fetchall()
    limit = MAX_PATCH_ROWS if table == "patching" else MAX_ROWS
    # At random, because a fixed stride could meet the same layer every time.
    chosen = sorted(np.random.RandomState(0).permutation(len(rows))[:limit])
    columns = {name: [_cell(rows[row][n]) for row in chosen] for n, name in enumerate(types)}
    return {"n_rows": len(rows), "types": types, "columns": columns}


def _cell(value):
    if isinstance(value, list):
        return [_cell(number) for number in value[:MAX_VECTOR_LENGTH]]
    return float(f"{value:.6g}") if isinstance(value, float) and math.isfinite(value) else value


def _choose_queries():
    """Return 45 built-in pairs and four with a contrast prompt, and 90 statements."""
    from fcdb.queries import builtin_queries

    fields = ("id", "prompt", "correct", "incorrect", "domain", "category")
    fields += ("deep_keywords", "surface_keywords")
    pairs = [{name: getattr(q, name) for name in fields} for q in list(builtin_queries())[:45]]
    statements = [
        dict(statement=f"{row['prompt']} {row[answer]}", label=label, domain=row["domain"])
        for row in pairs
        for answer, label in (("correct", 1), ("incorrect", 0))
    ]
    # Short ones, since the summaries of their patches have rows for each position.
    pairs += [
        dict(
            id=own, prompt=f"{own} is", contrast_prompt=f"{other} is", correct="the", incorrect="a"
        )
        | {"domain": pairs[0]["domain"]}
        for own, other in ("AB", "BC", "CD", "DA")
    ]
    return json.loads(json.dumps({"pairs": pairs, "statements": statements}))


def main():
    queries = load()["queries"] if FILE.exists() else _choose_queries()
    with tempfile.TemporaryDirectory() as folder:
        tables = {name: compute(Path(folder) / name, name, queries) for name in EXPERIMENTS}
    FILE.write_bytes(lzma.compress(json.dumps({"queries": queries, "tables": tables}).encode()))


if __name__ == "__main__":
    main()
