"""The arrays and the SQL that a user reads."""

import gc
import json
import shutil
import subprocess
import sys
from subprocess import PIPE

import duckdb
import numpy as np
import pandas as pd
import pytest
import tiny
import xarray as xr
from damage import DAMAGE

import fcdb
from fcdb import errors
from fcdb.store import gather
from fcdb.store.arrays import Activations

IDS = [query["id"] for query in tiny.RUNNABLE]


@pytest.fixture
def exp(stored):
    return stored["tiny"]


@pytest.fixture
def copy(stored, tmp_path):
    return fcdb.open(shutil.copytree(stored.path, tmp_path / "it's a=b [copy]*"))


def test_states_are_lazy_and_labelled(exp):
    states = exp.states()
    assert states.chunks is not None
    assert states.dims == ("query", "run", "layer", "unit")
    assert states["query"].values.tolist() == IDS
    assert states["run"].values.tolist() == ["query", "correct", "incorrect", "control", "contrast"]
    assert states["domain"].values.tolist()[:2] == ["geography", "grammar"]
    np.testing.assert_allclose(states["depth"], [0, 1 / 3, 2 / 3, 1])
    present = states.notnull().all(["layer", "unit"]).sel(run="contrast")
    assert present.values.tolist() == [name == "alike" for name in IDS]


@pytest.mark.parametrize(
    "key",
    [{"layer": -1, "run": 2}, {"query": [4, 0], "unit": 3}, {"layer": slice(None, None, -2)}],
    ids=str,
)
def test_any_slice_of_lazy_arrays_equals_that_slice_in_memory(exp, key, monkeypatch):
    monkeypatch.setattr(gather, "LAZY_CHUNK_BYTES", 2600)
    for array in (exp.states("end"), exp.dataset()):
        xr.testing.assert_identical(array.isel(key).compute(), array.compute().isel(key))


def test_a_slice_reads_only_its_layer(exp, monkeypatch):
    take, sizes = Activations.take, []

    def recording(*arguments):
        sizes.append(len(taken := take(*arguments)))
        return taken

    monkeypatch.setattr(Activations, "take", recording)
    exp.states().sel(layer=2).compute()
    assert sizes == [1]


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ("domain = 'geography'", ["capital", "alike"]),
        ("year < 1800 -- a user's column", ["capital"]),
        ("query_id in (select query_id from runs where run = 'contrast')", ["alike"]),
        ("displacement_cos is null and domain is null", ["repeat"]),
        ("runs.run = 'contrast'", ["alike"]),
        ("false", []),
    ],
)
def test_where_selects_queries(exp, where, expected):
    xr.testing.assert_identical(
        exp.states(where=where).compute(), exp.states().compute().sel(query=expected)
    )
    assert exp.dataset(where=where).compute()["query"].values.tolist() == expected


def test_the_dataset_is_each_run_padded(exp):
    dataset = exp.dataset().compute()
    for query_id, name, n in exp.sql("select query_id, run, n_tokens from runs").fetchall():
        padded = dataset.sel(query=query_id, run=name)
        xr.testing.assert_identical(
            padded.isel(token=slice(n), source=slice(n)), exp.run(query_id, name)
        )
        assert padded.isel(token=slice(n, None)).to_dataarray().isnull().all()


def test_the_lens_is_lazy_and_picks_tokens(exp, llama):
    states = exp.states().sel(run="query")
    logits = exp.lens(states)
    assert logits.chunks is not None
    assert logits.dims == ("query", "layer", "vocab")
    ids = llama[1].convert_tokens_to_ids(["▁the", "."])  # Not the fallback byte for a full stop.
    picked = exp.lens(states, tokens=[" the", ".", 7])
    xr.testing.assert_allclose(picked, logits.sel(vocab=[*ids, 7]), atol=1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda exp: exp.states("middle"), "no readout 'middle'"),
        (lambda exp: exp.states(where="colour = 1"), "colour"),
        (lambda exp: exp.states(where="layer = 1"), "fits several tables"),
        (lambda exp: exp.save("geometry", exp.states()), "cannot name a table"),
        (lambda exp: exp.save("x", pd.DataFrame()), "nothing to save"),
        (lambda exp: exp.save("x", pd.DataFrame({"experiment": ["y"]})), "other experiments"),
        (lambda exp: exp.save("../x", exp.states()), "cannot name a table"),
        (lambda exp: exp.run("nope", "query"), "no query 'nope'"),
        (lambda exp: exp.run("drug", "contrast"), "Choose from query, correct"),
        (lambda exp: exp.run("prefix", "query"), "token prefix"),
        (lambda exp: exp.lens(exp.states().isel(unit=[0])), "1 units"),
        (lambda exp: exp.lens(exp.states(), tokens="no such token"), "not one token"),
        (lambda exp: exp.sql("from nowhere"), "The tables are experiments, queries"),
    ],
)
def test_mistakes_are_explained(exp, call, message):
    with pytest.raises(fcdb.FcdbError, match=message):
        call(exp)


def test_a_query_that_cannot_run_stays_with_its_reason(stored):
    assert stored.sql("select query_id, status from queries where status <> 'ok'").fetchall() == [
        ("prefix", "one answer is a token prefix of the other")
    ]
    summary = "select n_queries, n_stored, n_skipped, status from experiments"
    assert stored.sql(summary).fetchall() == [(7, 6, 1, "complete")]


def test_a_relation_outlives_its_database(stored):
    relation = fcdb.open(stored.path).sql("select count(*) from experiments")
    gc.collect()
    assert relation.fetchall() == [(1,)]


def test_users_columns_keep_their_values_whatever_their_names(db, llama_folder):
    row = tiny.QUERIES[1] | {
        "status": "draft",
        'a "b"; --': 2.5,
        "filename": "f",
        "more": {"k": [1]},
    }
    db.ingest(llama_folder, [row], name="one")
    assert db.sql(
        'select status, user_status, "a ""b""; --", filename, more from queries'
    ).fetchall() == [("ok", "draft", 2.5, "f", '{"k": [1]}')]
    db.ingest(llama_folder, [tiny.QUERIES[1] | {"more": 3, "later": True}], name="two")
    assert db.sql("select more_text, more_number, later from queries").fetchall() == [
        ('{"k": [1]}', None, None),
        (None, 3, True),
    ]
    assert db["two"].sql("select more from queries").fetchall() == [(3,)]


def test_columns_added_by_a_longer_set_reach_an_open_database(db, llama_folder):
    db.ingest(llama_folder, tiny.QUERIES[1:2], name="one")
    assert "year" not in db.sql("from queries").columns
    db.ingest(llama_folder, [tiny.QUERIES[1], tiny.QUERIES[0]], name="one")
    assert db.sql("select max(year) from queries").fetchall() == [(1789,)]


def test_a_saved_result_joins_in_sql_and_selects_arrays(copy):
    exp = copy["tiny"]
    means = exp.states().sel(run="correct").mean("unit").rename("level")
    exp.save("mine", means)
    joined = "select level from mine join queries using (experiment, query_id) where layer = 2"
    assert copy.sql(f"{joined} and domain = 'grammar'").fetchall() == [(float(means[1, 2]),)]
    assert exp.states(where="level > 0 and layer = 2").sizes["query"] == (means[:, 2] > 0).sum()
    with pytest.raises(errors.UsageError, match="replace=True"):
        exp.save("mine", means)
    exp.save("mine", means.mean(), replace=True)
    assert copy.sql("select count(*) from mine").fetchall() == [(1,)]


def test_reprs_say_what_is_there_and_escape_it(copy):
    assert "db['tiny']" in repr(copy) and "6 of 7 stored" in repr(copy["tiny"])
    assert "it&#x27;s" in copy._repr_html_() and "geometry" in copy["tiny"]._repr_html_()
    assert copy._ipython_key_completions_() == ["tiny"]


def test_a_moved_database_and_a_renamed_experiment_open(copy, exp):
    (copy.path / "tiny").rename(copy.path / "renamed")
    xr.testing.assert_identical(copy["renamed"].states().compute(), exp.states().compute())
    with duckdb.connect(copy.path / "catalog.duckdb", read_only=True) as catalog:
        for source in (copy, catalog):
            assert source.sql("select distinct experiment from geometry").fetchall() == [
                ("renamed",)
            ]


@pytest.mark.slow
def test_an_open_catalog_blocks_nothing_and_sees_new_commits(copy, llama_folder):
    shell = """import sys, duckdb
catalog = duckdb.connect(sys.argv[1], read_only=True)
for statement in sys.stdin:
    print(catalog.sql(statement).fetchall(), flush=True)"""
    command = [sys.executable, "-c", shell, copy.path / "catalog.duckdb"]
    count = "select count(*) from behaviour join queries using (experiment, query_id)"
    with subprocess.Popen(command, stdin=PIPE, stdout=PIPE, text=True) as reader:

        def counted():
            print(count, file=reader.stdin, flush=True)
            return reader.stdout.readline().strip()

        assert counted() == str(copy.sql(count).fetchall()) == "[(6,)]"
        copy.ingest(llama_folder, template="raw", limit=2).analyze("behaviour")
        assert counted() == str(copy.sql(count).fetchall()) == "[(8,)]"


def test_a_users_own_tables_in_the_catalog_are_kept(copy):
    shutil.copytree(copy.path / "tiny", copy.path / "second")
    fcdb.open(copy.path)
    assert not list(copy.path.glob("*edited*"))
    with duckdb.connect(copy.path / "catalog.duckdb") as catalog:
        catalog.sql("create table notes as select 7")
    with pytest.warns(UserWarning, match="had been edited"):
        copy["second"].save("mine", pd.DataFrame({"note": [1]}))
    with duckdb.connect(*copy.path.glob("*edited*")) as kept:
        assert kept.sql("from notes").fetchall() == [(7,)]


@pytest.mark.parametrize("file", ["results/geometry/all.parquet", "plan/0000/runs.parquet"])
def test_a_damaged_table_stops_no_other_experiment(copy, file):
    (shutil.copytree(copy.path / "tiny", copy.path / "other") / file).write_text("junk")
    with pytest.warns(UserWarning, match=f"other/{file} is damaged"):
        rows = copy.sql("select distinct experiment from geometry join runs using (experiment)")
    assert rows.fetchall() == [("tiny",)]


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("array", ["hidden", "attention", "readout", "unembedding"])
def test_a_damaged_file_is_named_and_never_read_as_numbers(copy, array, damage):
    file = min(path for path in copy.path.glob(f"**/{array}/c/**/*") if path.is_file())
    DAMAGE[damage](file)
    exp = copy["tiny"]
    with pytest.raises(errors.DamagedError) as caught:
        exp.dataset().compute()
        exp.lens(exp.states()).compute()
    assert str(file) in str(caught.value)


def test_a_newer_format_is_refused_and_stops_no_other_experiment(copy):
    manifest = shutil.copytree(copy.path / "tiny", copy.path / "newer") / "manifest.json"
    manifest.write_text(json.dumps({"format_version": 99}))
    with pytest.raises(errors.StoreError, match=r"format 99.*Upgrade"):
        copy["newer"]
    with pytest.warns(UserWarning, match="format 99"):
        assert copy.sql("select experiment from experiments").fetchall() == [("tiny",)]


def test_a_mistyped_path_creates_nothing(db):
    for call in (lambda: db.sql("select 1"), lambda: db["x"]):
        with pytest.raises(errors.NotFoundError, match="no experiments"):
            call()
    assert not db.path.exists()


@pytest.mark.slow
def test_reading_and_analysing_work_where_torch_cannot_be_imported(copy, python):
    shutil.rmtree(copy.path / "tiny" / "results")
    code = """
import sys
class Refuse:
    def find_spec(self, name, *_):
        assert name not in ("torch", "transformers"), name
sys.meta_path.insert(0, Refuse())
import fcdb, fcdb.cli
exp = fcdb.open(sys.argv[1])["tiny"]
exp.analyze(), exp.headline(), exp.run("drug", "control"), exp.dataset().compute()
print(exp.lens(exp.states()).compute().sizes["query"])
for command in ("ls", "info", "models"):
    fcdb.cli.build_app()([command, "--db", sys.argv[1]], standalone_mode=False)
"""
    assert python(code, copy.path).startswith("6\n")
