"""Continuing an experiment: a changed template or tokenizer, grown files, and the first release."""

import json
from datetime import date, timedelta
from pathlib import Path

import first_release
import pandas as pd
import pytest
import tiny
from tokenizers import Tokenizer, normalizers
from transformers import PreTrainedTokenizerFast

import fcdb
from fcdb.errors import QuerySetError, SettingsMismatchError
from fcdb.model import prompting

ROWS = [dict(prompt=f"{x} is", correct="the", incorrect="a") for x in ("It", "This", "Ærø")]
# Experiments in the archive of the first release. Each was given the file of its own name and these
# options, with a limit of 2.
CONTINUED = {
    "spaced.jsonl": {},
    "numbers.csv": {},
    "chat.jsonl": {"template": "chat"},
    "specials.jsonl": {"special_tokens": "text"},
}
RETOKENISED = {
    "joined.jsonl": {"join": ""},
    "contrast.jsonl": {"join": ""},
    "nbsp.csv": {},
    "header.jsonl": {"template": "{prompt}<|turn|>"},
}


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    return first_release.unpack(tmp_path_factory.mktemp("released"))


def new_queries(plan):
    return [query for queries, _ in plan.part.windows() for query in queries]


def plan_again(released, file, **options):
    db = fcdb.open(released / "db")
    return db.plan(released / "model", released / file, name=Path(file).stem, **options)


@pytest.mark.parametrize("file", CONTINUED)
def test_an_experiment_of_the_first_release_grows(released, file):
    db, name = fcdb.open(released / "db"), Path(file).stem
    exp = db.ingest(released / "model", released / file, name=name, **CONTINUED[file])
    assert exp.info()["n_stored"] == 3
    assert not plan_again(released, file, **CONTINUED[file]).work


@pytest.mark.parametrize("file", RETOKENISED)
def test_one_that_holds_other_tokens_is_refused(released, file):
    with pytest.raises(SettingsMismatchError, match=r"other tokens.*earlier fcdb.*`name`"):
        plan_again(released, file, **RETOKENISED[file])


def test_todays_default_set_is_not_added_to_one(released):
    with pytest.raises(SettingsMismatchError, match=r"built-in queries were not today's.*fcdb rm"):
        fcdb.open(released / "db").plan(released / "model", name="numbers")


def test_one_that_spelled_special_tokens_out_takes_no_other_reading(released):
    with pytest.raises(QuerySetError, match="special_tokens='text'"):
        plan_again(released, "specials.jsonl")
    with pytest.raises(SettingsMismatchError, match="special_tokens='text'"):
        plan_again(released, "specials.jsonl", special_tokens="tokens")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("Day", "Date"),
        ("{{ m.content }}", "{{ m.content }}!"),
        ("{{ m.content }}", "{{ 'So ' if m.role == 'assistant' }}{{ m.content }}"),
    ],
)
def test_one_whose_chat_template_has_changed_is_refused(released, old, new):
    tokenizer = PreTrainedTokenizerFast.from_pretrained(released / "model")
    tokenizer.chat_template = tokenizer.chat_template.replace(old, new)
    with pytest.raises(SettingsMismatchError, match="chat template"):
        plan_again(released, "chat.jsonl", template="chat", tokenizer=tokenizer)


def test_query_digests_are_those_of_the_first_release(released, db):
    tokenizer = PreTrainedTokenizerFast.from_pretrained(released / "model")
    statement = dict(statement="It is so.", label=1, topic="x", weight=0.5, tags=["a"])
    spaced = dict(prompt="It is ", correct=" the", incorrect=" a")
    plans = (
        db.plan(released / "model", rows, tokenizer=tokenizer, map=map)
        for rows, map in (([*tiny.QUERIES[:4], spaced], None), ([statement], {"group": "topic"}))
    )
    assert [query.digest for plan in plans for query in new_queries(plan)] == [
        "86b69fc0a3bd9750",
        "8661cc09b3fe158a",
        "3a34dae9df72282f",
        "13d1320a9e6fe2f2",
        "092e4e2d7e1c327d",
        "82680d31d86bd3f2",
    ]


@pytest.mark.parametrize("where", ["folder", "loaded"])
def test_a_changed_chat_template_is_refused(db, llama, tmp_path, snapshot, where):
    model, tokenizer = llama[0], tiny.make_tokenizer()
    options = {"template": "chat"} | ({"tokenizer": tokenizer} if where == "loaded" else {})
    source = model if where == "loaded" else tiny.save(tmp_path / "model", model, tokenizer)
    db.ingest(source, ROWS[:2], name="forced", **options)
    db.generate(source, ROWS[:2], name="own", max_new_tokens=2, **options)
    # It shows in the third row alone, so neither the frame nor a stored query gives it away.
    tokenizer.chat_template = tiny.CHAT.replace("m.content", "m.content | replace('Æ', 'Ae')")
    tokenizer.save_pretrained(tmp_path / "model")
    before = snapshot(db.path)
    for rows in (ROWS, ROWS[:2]):
        with pytest.raises(SettingsMismatchError, match="another chat template"):
            db.ingest(source, rows, name="forced", **options)
        with pytest.raises(SettingsMismatchError, match="another chat template"):
            db.generate(source, rows, name="own", max_new_tokens=2, **options)
    assert snapshot(db.path) == before


def test_a_tokenizer_with_other_rules_is_refused_but_not_one_set_up_to_pad(db, llama):
    model, tokenizer = llama[0], tiny.make_tokenizer()
    db.ingest(model, ROWS[:2], tokenizer=tokenizer)
    tokenizer.add_special_tokens({"pad_token": tokenizer.eos_token})
    tokenizer(["a", "b c"], padding=True, truncation=True, max_length=2)
    tokenizer.chat_template = "unused"
    assert db.plan(model, ROWS, tokenizer=tokenizer).part.n_queries == 1

    described = json.loads(tokenizer.backend_tokenizer.to_str())
    described["model"]["merges"].pop()
    merged = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(json.dumps(described)), bos_token="<s>"
    )
    tokenizer.backend_tokenizer.normalizer = normalizers.Replace("Æ", "Ae")
    for changed in (merged, tokenizer):
        with pytest.raises(SettingsMismatchError, match="merges, normaliser"):
            db.plan(model, ROWS, tokenizer=changed)


def test_a_template_that_prints_the_date_keeps_the_first_one(db, llama, monkeypatch):
    model, tokenizer = llama[0], tiny.make_tokenizer()
    tokenizer.chat_template = "{{ strftime_now('%d %b %Y') }}" + tiny.CHAT
    options = {"tokenizer": tokenizer, "template": "chat"}
    db.ingest(model, ROWS[:2], name="a", **options)

    class NextMonth(date):
        today = staticmethod(lambda: date.today() + timedelta(days=30))

    monkeypatch.setattr(prompting, "date", NextMonth)

    def printed(name, query_id):
        run = db.ingest(model, ROWS, name=name, **options).run(query_id, "query")
        return "".join(run.text.values).partition("<s>")[0]

    assert printed("a", "q003") == printed("a", "q001") != printed("b", "q001")


def test_an_experiment_keeps_one_reading_of_special_tokens(db, llama):
    model, tokenizer = llama
    rows = [ROWS[0], ROWS[1] | {"contrast_prompt": "<|turn|> is"}, ROWS[2]]
    db.ingest(model, rows[:1], tokenizer=tokenizer)
    db.ingest(model, rows[:2], tokenizer=tokenizer, special_tokens="tokens")
    with pytest.raises(SettingsMismatchError, match="`special_tokens`"):
        db.plan(model, rows, tokenizer=tokenizer, special_tokens="text")
    assert db.plan(model, rows, tokenizer=tokenizer, special_tokens="tokens").part.n_queries == 1


@pytest.mark.parametrize("last", ["hard", "n/a", None, 0.5])
@pytest.mark.parametrize("kind", ["csv", "frame"])
def test_a_row_that_changes_a_columns_type_is_added(db, llama, tmp_path, kind, last):
    model, tokenizer = llama

    def source(*levels):
        rows = [row | {"level": level} for row, level in zip(ROWS, levels, strict=False)]
        pd.DataFrame(rows, dtype=object).to_csv(tmp_path / "a.csv", index=False)
        return tmp_path / "a.csv" if kind == "csv" else pd.DataFrame(rows)

    exp = db.ingest(model, source(9, 100), tokenizer=tokenizer)
    grown = db.plan(model, source(9, 100, last), tokenizer=tokenizer)
    assert [query.id for query in new_queries(grown)] == ["q003"]
    stored = exp.sql("select query_hash from queries").fetchall()
    anew = db.plan(model, source(9, 100, last), tokenizer=tokenizer, name="anew")
    assert [(query.digest,) for query in new_queries(anew)[:2]] == stored
    for changed in ((9, 10, last), ("09", 100, last), (9, None, last)):
        with pytest.raises(SettingsMismatchError, match=r"another query.*'level'"):
            db.plan(model, source(*changed), tokenizer=tokenizer)


def test_a_word_among_numbers_is_stored_and_read_back(db, llama_folder, tmp_path):
    file, text = tmp_path / "a.csv", "prompt,correct,incorrect,level\nIt,a,b,9\nSo,a,b,100\n"
    for content in (text, text + "We,a,b,hard\n"):
        file.write_text(content)
        exp = db.ingest(llama_folder, file)
    levels = exp.sql("select level_number, level_text from queries order by ordinal").fetchall()
    assert levels == [(9, None), (100, None), (None, "hard")]


def test_a_column_of_text_stays_text_when_numbers_are_added(db, llama):
    model, tokenizer = llama
    rows = [row | {"level": level} for row, level in zip(ROWS, ("easy", 9, 10), strict=True)]
    db.ingest(model, rows[:2], tokenizer=tokenizer)
    exp = db.ingest(model, rows, tokenizer=tokenizer)
    parts = sorted(exp.path.glob("plan/*/queries.parquet"))
    assert [pd.read_parquet(part)["level"].tolist() for part in parts] == [["easy", "9"], ["10"]]
