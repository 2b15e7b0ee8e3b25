"""`annotate`: labels of queries, runs, tokens and spans, against plain pandas and tokenizers."""

import json
import shutil

import duckdb
import numpy as np
import pandas as pd
import plain_tokens as plain
import pytest
import tiny
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import fcdb
from fcdb import errors

TEXTS = [text | {"size": n} for n, text in enumerate(plain.texts(24))]
IDS = [text["id"] for text in TEXTS]
SMALL = {"layers": [1, 2], "partition_tokens": 64, "quiet": True}
PROBE = {"layers": 1, "permutations": 0, "quiet": True}


@pytest.fixture(scope="module")
def original(tmp_path_factory, llama_folder):
    """Texts in two parts of the plan, pairs and statements."""
    db = fcdb.open(tmp_path_factory.mktemp("annotating") / "db")
    for n in (16, 24):
        db.ingest(llama_folder, TEXTS[:n], name="texts", **SMALL)
    db.ingest(llama_folder, tiny.QUERIES, name="pairs", attention="none", **SMALL)
    return db


@pytest.fixture
def db(original, tmp_path):
    return fcdb.open(shutil.copytree(original.path, tmp_path / "db"))


@pytest.fixture
def exp(db):
    return db["texts"]


def column(exp, name, table="queries"):
    name = name.replace('"', '""')
    order = {"queries": "ordinal", "runs": "query_id, run", "tokens": "query_id, run, position"}
    return [
        row[0]
        for row in exp.sql(f'SELECT "{name}" FROM {table} ORDER BY {order[table]}').fetchall()
    ]


def test_labels_of_queries_work_wherever_ingested_columns_do(db, exp, llama_folder, tmp_path):
    marks = [n // 3 % 2 for n in range(24)]
    summary = exp.annotate(pd.DataFrame({"id": IDS, "mark": marks}).sample(frac=1, random_state=0))
    assert summary.values.tolist() == [["queries", "mark", 24, 0, 0]]
    marked = [text | {"mark": mark} for text, mark in zip(TEXTS, marks, strict=True)]
    twin = db.ingest(llama_folder, marked, name="twin", **SMALL)
    assert column(exp, "mark") == marks
    xr.testing.assert_allclose(
        exp.states(where="mark = 1"), twin.states(where="mark = 1"), atol=1e-4
    )
    xr.testing.assert_equal(exp.token_states(1).mark, twin.token_states(1).mark)
    xr.testing.assert_allclose(exp.probe("mark", **PROBE).score, twin.probe("mark", **PROBE).score)
    legend = exp.plot.pca("mark", 1).get_legend() or exp.plot.pca("mark", 1).figure.legends[0]
    assert len(legend.get_texts()) == 2
    exported = exp.export(tmp_path / "out.parquet", readout="last", quiet=True)
    assert pd.read_parquet(exported).mark.tolist() == marks
    with duckdb.connect(db.path / "catalog.duckdb", read_only=True) as catalog:
        statement = "SELECT mark FROM queries WHERE experiment = 'texts' ORDER BY ordinal"
        assert catalog.sql(statement).df().mark.tolist() == marks
    assert db.verify(quiet=True) == []


def test_labels_of_tokens_work_everywhere(exp, tmp_path):
    tokens = exp.sql("FROM tokens ORDER BY query_id, position").df()
    tokens["kind"] = np.where(tokens.token_id % 2, "odd", "even")
    tokens.loc[tokens.query_id == "t03", "kind"] = None
    exp.annotate(tokens)  # With fcdb's own columns, as they are.
    expected = tokens.kind.fillna("").tolist()
    assert [kind or "" for kind in column(exp, "kind", "tokens")] == expected
    assert pd.Series(exp.token_states(1).kind.values).fillna("").tolist() == expected
    odd = exp.token_states(1, where="kind = 'odd'")
    assert len(odd) == expected.count("odd") and (odd.token_id % 2 == 1).all()
    assert exp.run("t20").kind.values.tolist() == tokens.kind[tokens.query_id == "t20"].tolist()
    padded = exp.dataset()
    assert (padded.kind == "odd").sum() == expected.count("odd")
    probed = exp.probe("kind", **PROBE)
    assert probed.classes == ["even", "odd"] and "8 tokens with no value" in probed.notes[0]
    rows = pd.read_parquet(exp.export(tmp_path / "out.parquet", quiet=True))
    assert rows.kind.fillna("").tolist() == expected
    assert (
        xr.open_zarr(exp.export(tmp_path / "out.zarr", quiet=True)).kind.values.tolist() == expected
    )


def test_labels_of_runs_work_everywhere(db, tmp_path):
    exp = db["pairs"]
    runs = exp.sql("SELECT query_id, run, n_tokens * 0.5 AS grade FROM runs").df()
    runs = runs[runs.run != "control"].astype({"grade": float})
    exp.annotate(runs)
    states = exp.states()
    expected = runs.pivot(index="query_id", columns="run", values="grade")
    expected = expected.reindex(index=states["query"].values, columns=states.run.values)
    np.testing.assert_array_equal(states.grade, expected)
    exported = xr.open_zarr(exp.export(tmp_path / "out.zarr", readout="last", quiet=True))
    np.testing.assert_array_equal(exported.grade.sel(run=states.run), expected)
    tokens = exp.token_states(1, where="grade > 6")
    assert len(tokens) == 2 * runs.grade[runs.grade > 6].sum() and (tokens.grade > 6).all()
    assert exp.run("drug", "query").grade == expected.loc["drug", "query"]


def test_spans_label_the_tokens_that_the_tokenizer_gives_their_characters(exp, llama):
    spans = [(text["id"], 6, text["text"].index(" ", 6)) for text in TEXTS]
    exp.annotate(pd.DataFrame(spans, columns=["id", "start", "end"]).assign(is_noun=True))
    expected = []
    for text, (_, start, end) in zip(TEXTS, spans, strict=True):
        offsets = llama[1](text["text"], return_offsets_mapping=True).offset_mapping
        expected += [(first < end and start < last) or None for first, last in offsets]
    assert column(exp, "is_noun", "tokens") == expected and sum(filter(None, expected)) >= 24


def test_a_correction_needs_replace_and_can_be_undone(exp, snapshot):
    before, topics = snapshot(exp.path), column(exp, "topic")
    fixes = [{"id": "t00", "topic": "c"}, {"id": "t01", "topic": "b"}, {"id": "t20", "size": 0.5}]
    with pytest.raises(errors.SettingsMismatchError, match=r"'t00' is 'a', not 'c'.*replace=True"):
        exp.annotate(fixes)
    exp.annotate([{"id": "t01", "topic": "b"}])
    assert before.items() <= snapshot(exp.path).items() and not (exp.path / "annotations").exists()
    summary = exp.annotate(fixes, replace=True)
    assert summary.values.tolist() == [["queries", "topic", 0, 1, 1], ["queries", "size", 0, 1, 0]]
    assert column(exp, "topic") == ["c", *topics[1:]]
    assert (
        column(exp, "size") == exp.states()["size"].values.tolist() == [*range(20), 0.5, 21, 22, 23]
    )
    history = exp.sql("FROM label_history").df()
    old = history.pivot(index="query_id", columns="column_name", values="old_value")
    exp.annotate(old, replace=True)
    assert (column(exp, "topic"), column(exp, "size")) == (topics, [*range(24)])
    assert len(exp.sql("FROM label_history").fetchall()) == 4


def test_only_results_that_read_a_changed_column_go_stale(exp):
    exp.annotate(pd.DataFrame({"id": IDS, "label": [0, 0, 1, 1] * 6}))
    exp.probe("topic", **PROBE)
    exp.project("probe:topic", 1, name="p")
    exp.encode(plain.sae(), site="resid", layer=1, centre=False, where="size < 20", quiet=True)

    def stale():
        return {table for table, state in exp.info()["results"].items() if state != "current"}

    exp.annotate([{"id": "t00", "label": 1, "note": "new"}], replace=True)
    assert stale() == set()
    exp.annotate([{"id": "t00", "topic": "b"}], replace=True)
    assert stale() == {"column_probes", "directions", "probe_predictions", "projections"}
    exp.probe("topic", **PROBE)
    assert stale() == {"projections"}
    exp.project("probe:topic", 1, name="p")
    exp.annotate([{"id": "t00", "size": 99}], replace=True)
    assert stale() == {"features", "saes", "sae_features"}


def test_a_corrected_statement_changes_the_study_as_if_it_had_been_ingested(db, llama_folder):
    rows = [{"id": t["id"], "statement": t["text"], "label": n % 2} for n, t in enumerate(TEXTS)]
    fixed = [row | {"label": int(n % 4 > 1)} for n, row in enumerate(rows)]
    exp = db.ingest(llama_folder, rows, name="e", quiet=True)
    twin = db.ingest(llama_folder, fixed, name="twin", quiet=True)
    exp.analyze("probes", quiet=True)
    with pytest.raises(errors.SettingsMismatchError, match="annotate"):
        db.ingest(llama_folder, fixed, name="e", quiet=True)
    exp.annotate(fixed, replace=True)
    assert exp.info()["results"]["probes"] == "stale"
    tables = []
    for each in (exp, twin):
        each.analyze("probes", quiet=True)
        tables.append(each.sql("SELECT * EXCLUDE (experiment) FROM probes ORDER BY ALL").df())
    pd.testing.assert_frame_equal(*tables)
    more = [{"id": f"m{n}", "statement": f"It is {n}.", "label": 1} for n in range(2)]
    db.ingest(llama_folder, [*rows, more[0]], name="e", quiet=True)
    db.ingest(llama_folder, [*fixed, *more], name="e", quiet=True)
    assert column(exp, "label") == [bool(row["label"]) for row in fixed + more]


@pytest.mark.filterwarnings("ignore:Table .* is stale")
def test_a_users_table_depends_on_the_columns_that_it_selects(db, llama_folder):
    class Sizes(fcdb.Study):
        name = "sizes"

        def runs(self, row):
            return {"text": fcdb.Run(row["text"])}

        @fcdb.table()
        def everything(self, exp):
            return exp.sql("FROM queries").df()[["query_id", "size"]]

        @fcdb.table()
        def topics(self, exp):
            return exp.sql(
                "SELECT * FROM (SELECT topic, count(*) AS n FROM queries GROUP BY 1)"
            ).df()

    exp = db.ingest(llama_folder, TEXTS, name="own", study=Sizes, **SMALL)
    exp.analyze(quiet=True)
    exp.annotate([{"id": "t00", "size": 7}], replace=True)
    assert exp.info()["results"] == {"everything": "stale", "topics": "current"}


@pytest.mark.parametrize(
    ("name", "rows", "message"),
    [
        ("texts", [{"id": "t00", "a": 1}, {"id": "t99", "a": 1}], "no query 't99'"),
        ("texts", [{"id": "t00", "a": 1}, {"id": "t99", "a": None}], "no query 't99'"),
        ("texts", [{"id": "t00", "a": 1}, {"id": "t00", "a": 2}], "both 1 and 2"),
        ("texts", [{"id": "t00", "a": 1}, {"id": None, "a": 2}], "Row 2 .* no query_id"),
        ("texts", [{"name": "t00", "a": 1}], "no column of query ids"),
        ("texts", [{"id": "t00"}], "no column with a value"),
        ("texts", [{"id": "t00", "a": 1, "text": "Other."}], "not a label"),
        ("texts", [{"id": "t00", "status": "bad"}], "not a label"),
        ("texts", [{"id": "t00", "size": "big"}], "holds numbers"),
        ("texts", [{"id": "t00", "position": 1, "topic": "a"}], "column of queries"),
        ("texts", [{"id": "t00", "n_tokens": 1}], "column of runs"),
        ("texts", [{"id": "t00", "position": 99, "a": 1}], "no token at position 99"),
        ("texts", [{"id": "t00", "position": -1, "a": 1}], "whole numbers"),
        ("texts", [{"id": "t00", "position": 1.5, "a": 1}], "whole numbers"),
        ("texts", [{"id": "t00", "start": 1, "a": 1}], "both `start` and `end`"),
        ("texts", [{"id": "t00", "start": 1, "end": 99, "a": 1}], "no span from 1 to 99"),
        ("texts", [{"id": "t00", "start": 2, "end": 2, "a": 1}], "no span from 2 to 2"),
        ("texts", [{"id": "t00", "start": n, "end": 9, "a": n} for n in (0, 3)], "overlap"),
        ("texts", [{"id": "t00", "experiment": "pairs", "a": 1}], "other values than 'texts'"),
        ("pairs", [{"id": "drug", "run": "right", "a": 1}], "no run 'right'"),
        ("pairs", [{"id": "prefix", "run": "query", "a": 1}], "was skipped"),
        ("pairs", [{"id": "drug", "position": 1, "a": 1}], "several runs"),
        ("pairs", [{"id": "drug", "correct": "Maybe."}], "not a label"),
    ],
)
def test_faulty_labels_change_nothing(original, snapshot, name, rows, message):
    before = snapshot(original[name].path)
    for labels in (rows, pd.DataFrame(rows)):
        with pytest.raises(errors.FcdbError, match=message):
            original[name].annotate(labels, replace=True)
    after = snapshot(original[name].path)
    assert {path: digest for path, digest in after.items() if path.name != ".lock"} == {
        path: digest for path, digest in before.items() if path.name != ".lock"
    }


@pytest.mark.parametrize("key", ["id", "query_id"])
def test_a_row_of_the_run_text_is_not_taken_for_the_header(exp, tmp_path, key):
    (file := tmp_path / "grades.csv").write_text(f"{key},run,good\nt00,text,1\nt01,text,0\n")
    exp.annotate(file, quiet=True)
    graded = "SELECT query_id, good FROM runs WHERE good IS NOT NULL ORDER BY ALL"
    assert exp.sql(graded).fetchall() == [("t00", 1), ("t01", 0)]


def test_files_and_odd_names(db, exp, tmp_path, cli):
    odd = 'Rater\'s "note"; a/b.c'
    file = tmp_path / "labels.csv"
    frame = pd.DataFrame({"ID": ["t00", "t01"], "Score": [1.5, None], odd: ["=1+1", "NA"]})
    frame.to_csv(file, index=False, encoding="utf-8-sig", sep=";", decimal=",")
    code, out, _ = cli("annotate", "texts", file, "--db", db.path)
    assert code == 0 and "Score" in out
    assert column(exp, "score")[:3] == [1.5, None, None]
    assert column(exp, odd)[:3] == ["=1+1", "NA", None]
    file = tmp_path / "tokens.jsonl"
    file.write_text(json.dumps({"doc": "t23", "position": 1, f"{odd} 2": 3}))
    assert cli("annotate", "texts", file, "--map", "id=doc", "--db", db.path)[0] == 0
    assert exp.run("t23")[f"{odd} 2"].values[1] == 3
    db["pairs"].annotate([{"id": "drug", "run": "query", "position": 0, f"{odd} 2": "x"}])
    assert {f"{odd.lower()} 2_text_list", f"{odd.lower()} 2_number_list"} <= {
        *db.sql("FROM tokens").columns
    }


def test_growing_copying_cleaning_and_damage(db, exp, llama_folder, tmp_path):
    copy = exp.copy_to(tmp_path / "copy", quiet=True)
    for n in range(4):
        exp.annotate([{"id": "t00", "position": n, "tag": n}])
    assert len([*exp.path.glob("annotations/*/*-runs.parquet")]) == 2
    assert [leftover.kind for leftover in db.clean(quiet=True)] == ["superseded labels"]
    db.ingest(llama_folder, [*TEXTS, {"id": "u", "text": "It is"}], name="texts", **SMALL)
    for each in (
        exp,
        exp.copy_to(tmp_path / "copy", quiet=True),
        exp.copy_to(tmp_path / "new", quiet=True),
    ):
        tags = each.token_states(1).tag.values
        assert tags[:4].tolist() == [0, 1, 2, 3] and np.isnan(tags[4:]).all()
        assert each.sql("SELECT count(tag) FROM tokens").fetchall() == [(4,)]
    copy.annotate([{"id": "t00", "mine": 1}])
    assert column(exp.copy_to(tmp_path / "copy", quiet=True), "mine")[0] == 1
    exp.annotate([{"id": "t00", "yours": 1}])
    with pytest.raises(errors.StoreError, match="annotated separately"):
        exp.copy_to(tmp_path / "copy", quiet=True)
    next(exp.path.glob("annotations/*/*-queries.parquet")).unlink()
    with pytest.raises(errors.DamagedError, match="annotations"):
        exp.states()
    assert "annotations" in db.verify(["texts"], quiet=True)[0].message


CALLS = st.lists(
    st.dictionaries(
        st.tuples(st.sampled_from(IDS[14:18]), st.integers(0, 3)), st.integers(0, 2), min_size=1
    ),
    min_size=1,
    max_size=3,
)


@settings(max_examples=8)
@given(CALLS)
def test_tokens_have_their_latest_labels_and_the_history_has_the_rest(
    original, tmp_path_factory, calls
):
    folder = shutil.copytree(original.path, tmp_path_factory.mktemp("random") / "db")
    exp, latest, replaced = fcdb.open(folder)["texts"], {}, []
    for call in calls:
        rows = [{"id": id, "position": at, "tag": tag} for (id, at), tag in call.items()]
        exp.annotate(rows, replace=True)
        replaced += [
            (*key, str(latest[key])) for key in call if latest.get(key, call[key]) != call[key]
        ]
        latest |= call
    stored = exp.sql("SELECT query_id, position, tag FROM tokens WHERE tag IS NOT NULL").fetchall()
    assert {(id, at): tag for id, at, tag in stored} == latest
    history = exp.sql("SELECT query_id, position, old_value FROM label_history").fetchall()
    assert sorted(history) == sorted(replaced)
