"""Appending rows, against an ingest of all the rows at once and against plain passes."""

import pandas as pd
import plain_tokens as plain
import pytest
import tiny
import xarray as xr
from reference import assert_sites_match_plain_hooks
from remains import copies_before_changes

import fcdb
from fcdb import errors

TEXTS = [f"{tiny.HEADER}{row['text']} {n}" for n, row in enumerate(plain.texts(12))]
STATEMENTS = [{"statement": text, "label": n % 2} for n, text in enumerate(TEXTS)]
CHOICES = [{"question": text, "choices": ["the", "a", "is"], "answer": "is"} for text in TEXTS]
SMALL = {"name": "e", "partition_tokens": 32, "quiet": True}
APPEND = {"name": "e", "append": True, "quiet": True}


def without_ids(rows):
    return [{name: cell for name, cell in row.items() if name != "id"} for row in rows]


def ids_of(exp):
    return exp.sql("SELECT list(query_id ORDER BY ordinal) FROM queries").fetchall()[0][0]


def assert_same(got, expected):
    assert got.manifest.settings == expected.manifest.settings
    rows = "SELECT * EXCLUDE (experiment, partition) FROM queries ORDER BY ordinal"
    pd.testing.assert_frame_equal(got.sql(rows).df(), expected.sql(rows).df())
    for site in expected.manifest.settings.sites:
        xr.testing.assert_allclose(got.states(site=site), expected.states(site=site), atol=2e-3)


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        (TEXTS, {"layers": [1, 2], "sites": "resid,mlp_act", "bos": "no", "max_tokens": 60}),
        (TEXTS, {"tokens": "last,mean", "template": "So: {prompt}", "store_dtype": "float16"}),
        (TEXTS, {"system": "Be brief."}),
        (plain.chats(6), {}),
        (without_ids(plain.pairs()), {"seed": 3, "attention": "readout"}),
        (STATEMENTS, {"layers": -1}),
        (CHOICES, {"seed": 1}),
    ],
    ids=["texts", "readouts", "system", "chats", "pairs", "statements", "choices"],
)
def test_appended_rows_equal_one_ingest_with_the_first_options(db, llama_folder, rows, options):
    whole = db.ingest(llama_folder, rows, **options, **SMALL | {"name": "w"})
    db.ingest(llama_folder, rows[:3], **options, **SMALL)
    db.ingest(llama_folder, rows[3:4], **APPEND)
    assert_same(db.ingest(llama_folder, rows[4:], **APPEND), whole)
    assert db.verify(quiet=True) == []
    # The whole list describes the same experiment.
    assert not db.plan(llama_folder, rows, name="e", **options).work


def test_the_command_inherits_the_options_and_finds_the_experiment(db, llama_folder, cli, tmp_path):
    (header := tmp_path / "header.txt").write_text("It is so.\n")
    options = {"layers": 2, "sites": "mlp_out", "prefix": header, "store_dtype": "float16"}
    db.ingest(llama_folder, ["The sun"], **options, **SMALL)
    whole = fcdb.open(tmp_path / "w").ingest(llama_folder, ["The sun", "A car"], **options, **SMALL)
    header.unlink()
    (file := tmp_path / "new.txt").write_text("A car\n")
    call = ("ingest", "--db", db.path, "--model", llama_folder, "--queries", file, "--append")
    code, out, err = cli(*call)
    assert (code, out) == (0, "e: 2 of 2 queries stored\n") and "become q002" in err
    assert_same(db["e"], whole)
    assert "not added again" in cli(*call)[2] and ids_of(db["e"]) == ["q001", "q002"]
    db["e"].copy_to(db, name="twin", quiet=True)
    assert "several experiments of this model: e, twin" in cli(*call)[2]


def test_appended_rows_share_a_stored_prefix(db, llama, llama_folder):
    db.ingest(llama_folder, TEXTS[:6], **SMALL)
    plan = db.plan(llama_folder, TEXTS[6:], name="e", append=True)
    assert plan.size.token == db.plan(llama_folder, TEXTS, name="e").size.token
    assert plan.size.token < db.plan(llama_folder, TEXTS[6:], name="alone").size.token
    assert_sites_match_plain_hooks(db.ingest(llama_folder, TEXTS[6:], **APPEND), llama[0])


def test_new_ids_avoid_those_in_use(db, llama_folder):
    db.ingest(llama_folder, [{"id": "q002", "text": "The sun"}], **APPEND)
    db.ingest(llama_folder, ["A car"], **APPEND)
    rows = [{"id": None, "text": "A bank"}, {"id": "q005", "text": "A loan"}, {"text": "A dose"}]
    exp = db.ingest(llama_folder, rows, **APPEND)
    assert ids_of(exp) == ["q002", "q003", "q006", "q005", "q007"]
    for again, said in ((["A car"], "q003"), (rows, "q006 to q007")):
        with pytest.warns(UserWarning, match=f"stored as {said}, so they are not added again"):
            assert len(ids_of(db.ingest(llama_folder, again, **APPEND))) == 5


def test_an_equal_text_with_another_label_or_in_other_company_is_added(db, llama_folder):
    for rows in ([("Yes", 0)], [("Yes", 1)], [("No", 0), ("Yes", 0)], [("Yes", 0), ("So", 0)]):
        exp = db.ingest(llama_folder, pd.DataFrame(rows, columns=["text", "mark"]), **APPEND)
    assert exp.states().mark.values.tolist() == [0, 1, 0, 0, 0, 0]


def test_refusals_change_nothing(db, llama_folder, snapshot):
    db.ingest(llama_folder, TEXTS[:3], layers=1, **SMALL)
    before, mismatch = snapshot(db.path), errors.SettingsMismatchError
    for rows, options, error, message in [
        (TEXTS[3:], {"layers": 2}, mismatch, "layers"),
        (TEXTS[3:], {"template": "chat"}, mismatch, "template"),
        (plain.pairs(), {}, mismatch, "kind"),
        ([{"id": "q001", "text": "Other"}], {}, mismatch, "another query under the id 'q001'"),
        ([{"id": "x", "text": t} for t in TEXTS[3:5]], {}, errors.QuerySetError, "'x'"),
        (TEXTS, {}, errors.QuerySetError, "Give only the new rows"),
    ]:
        with pytest.raises(error, match=message):
            db.ingest(llama_folder, rows, **options, **APPEND)
    other, tokenizer = tiny.make_model("gpt2")
    with pytest.raises(mismatch, match="the model"):
        db.ingest(other, TEXTS[3:], tokenizer=tokenizer, **APPEND)
    assert snapshot(db.path) == before


def test_an_extended_annotated_and_trimmed_experiment_grows_whole(db, llama, llama_folder):
    rows = plain.texts(6)
    exp = db.ingest(llama_folder, rows[:3], layers=[1, 3], **SMALL)
    exp.extend(layers=2, sites="resid,mlp_act", quiet=True).drop(layers=3, quiet=True)
    exp.annotate([{"id": "t00", "topic": "c", "mark": 7}], replace=True)
    exp.annotate([{"id": "t01", "position": 1, "tag": "x"}])
    db.ingest(llama_folder, [rows[2], rows[3] | {"mark": 8}], **APPEND)
    exp = db.ingest(llama_folder, rows[4:], layers=1, **APPEND)
    assert exp.manifest.layers_by_site == {"resid": [1, 2], "mlp_act": [2]}
    assert_sites_match_plain_hooks(exp, llama[0])
    labels = exp.sql("SELECT topic, mark FROM queries ORDER BY ordinal").fetchall()
    assert labels == list(zip("cbabab", [7, None, None, 8, None, None], strict=True))
    assert exp.sql("SELECT query_id FROM tokens WHERE tag = 'x'").fetchall() == [("t01",)]
    assert db.verify(quiet=True) == []


@pytest.mark.filterwarnings("ignore:.*not added again")
def test_the_same_call_finishes_an_append_killed_before_any_rename(db, llama_folder, tmp_path):
    whole = fcdb.open(tmp_path / "w").ingest(llama_folder, TEXTS, layers=1, **SMALL)
    db.ingest(llama_folder, TEXTS[:4], layers=1, **SMALL)
    with copies_before_changes(db.path) as remains:
        db.ingest(llama_folder, TEXTS[4:], **APPEND)
    counts = set()
    for left in map(fcdb.open, [*remains, db.path]):
        counts.add((left["e"].info()["n_stored"], left["e"].info()["n_queries"]))
        assert_same(left.ingest(llama_folder, TEXTS[4:], **APPEND), whole)
    assert counts > {(4, 4), (4, 12), (12, 12)}
