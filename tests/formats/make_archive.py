"""Write a release's archive in this folder, through that release's public API.

    PYTHONPATH=CHECKOUT/src:tests python tests/formats/make_archive.py NAME

NAME is `format-2` for a checkout of 494fe65 (0.2.0), or `format-1-prices` for one of 093fcc3
(0.1.0). The archives stand for users' databases, so never write them with later code.

    db/             the database
    model/          a tiny random Llama and its tokenizer
    sae/            a random SAE, in format 2 only
    inputs/         the files that were ingested
    longer/         the same files with more rows, none of which is stored
    recorded.json   by experiment, each table's columns and rows, and each result's state
"""

import json
import os
import re
import sys
import tarfile
import tempfile
import warnings
from contextlib import chdir, suppress
from itertools import product
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import saes
import tiny

import fcdb

FORMATS = {"format-1-prices": 1, "format-2": 2}
WIDTH, N_NEW_TOKENS, N_MORE_ROWS = 8, 3, 2
HEADER = "The patient takes the drug with the water, and the rate of the dose is"
TEMPLATE = tiny.CHAT.replace(
    "{{ m.content }}",
    "{{ m.content }}{% for call in m.tool_calls or [] %}"
    "[{{ call.function.name }} {{ call.function.arguments | tojson }}]{% endfor %}",
)


class Hinted(getattr(fcdb, "Study", object)):  # 0.1.0 has no studies.
    """A user's own study, which runs each text with and without a hint."""

    name = "hinted"
    readouts = ("subject",)

    def runs(self, row):
        spans = {"subject": row["subject"]}
        return {
            "alone": fcdb.Run(row["text"], spans=spans),
            "hinted": fcdb.Run(f"Yes. {row['text']}", spans=spans),
        }


_GENERATED = {"template": "raw", "max_new_tokens": N_NEW_TOKENS}
# Each experiment's input file and options.
EXPERIMENTS = {
    "pairs": ("pairs.jsonl", {"sites": "resid,head_out", "partition_tokens": 512}),
    "statements": ("statements.jsonl", {"attention": "readout"}),
    "responses": ("pairs.jsonl", _GENERATED | {"attention": "none", "forced": "pairs"}),
    "grown": ("headed.jsonl", {"attention": "readout"}),
    "interrupted": ("headed.jsonl", {"partition_tokens": 64}),
    "texts": ("texts.jsonl", {"sites": "resid,attn_out,mlp_out,mlp_act,head_out"}),
    "readouts": (
        "texts.jsonl",
        {"tokens": "last,mean", "layers": [0, 2], "store_dtype": "float16"},
    ),
    "hinted": ("texts.jsonl", {"study": Hinted, "tokens": "subject"}),
    "continuations": ("texts.jsonl", _GENERATED),
    "chats": ("chats.jsonl", {"system": HEADER}),
    "choices": ("choices.jsonl", {}),
    "prices": ("prices.csv", {}),
    "prices-interrupted": ("prices.csv", {"partition_tokens": 32}),
}
# Both releases stored these columns as text.
NUMBERS_AS_TEXT = {
    "price": ["2.50", "9.00", "100.00", "7.25", "12.00", "0.80", "30.10", "4.00"],
    "weight": ["1.5", "NA", "12", "3", "0.25", "40", "8", "2.5"],
    "volume": ["1.25E+01", "3", "0.5", "20", "7", "1.5", "2.50E+02", "6"],
    "code": ["007", "012", "120", "033", "450", "001", "098", "300"],
}
_SUBJECTS = ["car", "bank", "drug", "ship", "loan", "dose", "sun", "water"]


def ingest(folder, name, inputs="inputs", **changes):
    """Run the command that made an experiment, and return the experiment."""
    db, (file, options) = fcdb.open(folder / "db"), EXPERIMENTS[name]
    command = db.generate if "max_new_tokens" in options else db.ingest
    command(folder / "model", folder / inputs / file, name=name, quiet=True, **options | changes)
    return db[name]


def _interrupt(folder, name):
    """Stop an ingest as Ctrl-C would, just before its second commit file appears."""

    def replace(source, target, replace=os.replace, **options):
        if Path(target).match("commits/*.json") and Path(target).stem != "000000":
            raise KeyboardInterrupt
        replace(source, target, **options)

    with patch("os.replace", replace), suppress(KeyboardInterrupt):
        ingest(folder, name)
    info = fcdb.open(folder / "db")[name].info()
    assert 0 < info["n_stored"] < info["n_queries"]


def _pairs(model, tokenizer):
    """Return pairs in which the model's own first word is by turns the right and wrong answer."""
    rows = []
    for first, verb, second in product(_SUBJECTS, ("or", "and", "in"), _SUBJECTS):
        prompt = f"{first} {verb} {second}"
        ids = tokenizer(prompt, return_tensors="pt").input_ids
        output = model.generate(ids, max_new_tokens=N_NEW_TOKENS, do_sample=False)
        response = tokenizer.decode(output[0, ids.shape[1] :], skip_special_tokens=True)
        words = re.findall(r"\w+", response)
        if first == second or not words or "the" in map(str.lower, words):
            continue
        n = len(rows)
        answers = [words[0], "the"][:: 1 if n % 2 else -1]
        rows.append(
            dict(id=f"p{n}", prompt=prompt, correct=answers[0], incorrect=answers[1])
            | dict(domain=("financial", "medical", "transport")[n % 3])
            | dict(category="neutral" if n % 5 == 0 else "control" if n % 5 == 1 else "deep")
            | dict(deep_keywords=[first], surface_keywords=[second])
            | ({"contrast_prompt": f"{second} {verb} {first}"} if n < 12 else {})
        )
    return rows[: 56 + N_MORE_ROWS]


def _chats():
    def chat(*turns):
        roles = ("user", "assistant", "tool", "assistant")
        messages = zip(roles, turns, strict=False)
        return {"messages": [{"role": role, **turn} for role, turn in messages]}

    def said(content, **arguments):
        call = {"type": "function", "function": {"name": "rate", "arguments": arguments}}
        return {"content": content} | ({"tool_calls": [call]} if arguments else {})

    return [
        chat(said("Is it red?")),
        chat(said("Is it safe?"), said("Yes.")),
        chat(said("The rate?"), said("", bank="east"), said("4"), said("It is 4.")),
        chat(said("And the loan?"), said("Wait.", years=2)),
        chat(said("Is it far?"), said("No.")),
        chat(said("The west rate?"), said("", bank="west")),
    ]


def _rows(model, tokenizer):
    pairs = _pairs(model, tokenizer)
    texts = product(("The", "A", "No", "One"), _SUBJECTS)
    return {
        "pairs.jsonl": pairs,
        "statements.jsonl": [
            dict(statement=f"{row['prompt']} {row[answer]}", label=int(answer == "correct"))
            for row, answer in product(pairs[:8], ("correct", "incorrect"))
        ],
        "headed.jsonl": [
            dict(prompt=f"{HEADER} in the {word}", correct="safe. It is.", incorrect="not")
            for word in _SUBJECTS
        ],
        "texts.jsonl": [
            dict(text=f"{start} {word} is {('high', 'low')[n % 2]}", subject=word, size=n / 4)
            | dict(level=("high", "low")[n % 2], topic="abc"[n % 3])
            for n, (start, word) in enumerate(texts)
        ],
        "chats.jsonl": _chats(),
        "choices.jsonl": [
            dict(question=f"The {word} is", choices=["red", "not safe", "a dose"], answer=n % 3)
            for n, word in enumerate(_SUBJECTS)
        ],
        "prices.csv": {"text": [f"The {word} has a price" for word in _SUBJECTS]} | NUMBERS_AS_TEXT,
    }


def _write_inputs(folder, files):
    for inputs, stop in (("inputs", -N_MORE_ROWS), ("longer", None)):
        (folder / inputs).mkdir()
        for name, rows in files.items():
            file = folder / inputs / name
            if file.suffix == ".csv":
                pd.DataFrame(rows)[:stop].to_csv(file, index=False)
            else:
                file.write_text("".join(f"{json.dumps(row)}\n" for row in rows[:stop]))


def _write_prices(folder):
    exp = ingest(folder, "prices")
    stored = exp.sql(f"select {', '.join(NUMBERS_AS_TEXT)} from queries")
    assert set(map(str, stored.types)) == {"VARCHAR"}
    _interrupt(folder, "prices-interrupted")


def _write_study(folder):
    db, few = fcdb.open(folder / "db"), "ordinal < 6"
    pairs = ingest(folder, "pairs")
    pairs.analyze()
    pairs.patch("mlp")
    for sweep in ("residual", "head", "direction", "contrast"):
        pairs.patch(sweep, where=few)
    pairs.circuit(where="ordinal < 12", steps=2, sizes=[2, 5])
    pairs.attribution()
    pairs.probe("run", name="truth")
    pairs.steer("probe:truth", 1, [-2, 2], generate=2, probe="truth", where=few)
    ingest(folder, "statements").analyze()
    db.transfer("pairs", "statements")
    ingest(folder, "responses").analyze()
    ingest(folder, "choices").analyze("choice_accuracy")

    # Growth leaves these results stale or partial.
    grown = ingest(folder, "grown", limit=3)
    grown.analyze("behaviour")
    grown.patch("mlp", reverse=False)
    grown.save("notes", grown.sql("select query_id, ordinal * 2 as twice from queries").df())
    ingest(folder, "grown")
    _interrupt(folder, "interrupted")


def _write_texts(folder):
    for name in ("readouts", "hinted", "continuations", "chats"):
        ingest(folder, name)
    texts = ingest(folder, "texts")
    for column in ("level", "topic", "size"):
        texts.probe(column, permutations=19)
    texts.project("probe:level", 1)
    texts.project(unit=3, layer=0, site="mlp_act")
    texts.encode(saes.saelens(folder / "sae", saes.weights(width=WIDTH, n_features=12)))
    texts.fit_lens()
    fcdb.open(folder / "db").compare("texts", "readouts", readout="last")
    texts.save("lengths", np.sqrt((texts.states() ** 2).sum("unit")).rename("length"))


def _record(exp):
    info, tables = exp.info(), {}
    for table in ("experiments", "queries", "runs", "tokens", *info["results"]):
        with warnings.catch_warnings(action="ignore"):  # Some are stale on purpose.
            relation = exp.sql(f"from {table}")
        tables[table] = {"columns": relation.columns, "rows": relation.fetchall()}
    return {"tables": tables, "results": info["results"], "coverage": info.get("coverage")}


def _anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mode=0o644, deep=False)


def main(name):
    archive = Path(__file__).resolve().with_name(f"{name}.tar.xz")
    sizes = dict(hidden_size=WIDTH, intermediate_size=12, num_hidden_layers=2)
    heads = dict(num_attention_heads=2, num_key_value_heads=1, tie_word_embeddings=False)
    model, tokenizer = tiny.make_model("llama", **sizes, **heads)
    tokenizer.chat_template = TEMPLATE
    with tempfile.TemporaryDirectory() as temporary, chdir(temporary):
        folder, files = Path.cwd(), _rows(model, tokenizer)
        tiny.save(folder / "model", model, tokenizer)
        if FORMATS[name] == 1:
            prices = pd.DataFrame(files["prices.csv"]).rename(columns={"text": "prompt"})
            _write_inputs(folder, {"prices.csv": prices.assign(correct="now", incorrect="too")})
            _write_prices(folder)
            # This release recorded the model's absolute path, under no checksum.
            for manifest in folder.glob("db/*/manifest.json"):
                manifest.write_text(manifest.read_text().replace(str(folder), "."))
        else:
            _write_inputs(folder, files)
            for write in (_write_prices, _write_study, _write_texts):
                write(folder)
        experiments = fcdb.open(folder / "db").select()
        assert {exp.manifest.format_version for exp in experiments} == {FORMATS[name]}
        recorded = {exp.name: _record(exp) for exp in experiments}
        (folder / "recorded.json").write_text(json.dumps(recorded))
        if FORMATS[name] == 1:
            (folder / "db/catalog.duckdb").unlink()  # Its views held absolute paths too.
        contents = sorted(path for path in folder.rglob("*") if path.is_file())
        assert not [file for file in contents if folder.name.encode() in file.read_bytes()]
        with tarfile.open(archive, "w:xz") as tar:
            for file in contents:
                tar.add(file, file.relative_to(folder).as_posix(), filter=_anonymous)


if __name__ == "__main__":
    main(sys.argv[1])
