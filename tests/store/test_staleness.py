"""A result is current only while it describes the stored data, and its coverage is stated."""

import hashlib
import json
import shutil
import warnings

import pandas as pd
import pyarrow.parquet as pq
import pytest
import tiny
from damage import forge, write_findings

from fcdb.queries import builtin_queries
from fcdb.store.folder import ExperimentFolder

LIGHT = {"attention": "none", "quiet": True}


def state(exp, table):
    return exp.info()["results"].get(table)


def rewrite_provenance(file, **changes):
    table = pq.read_table(file)
    record = json.loads(pq.read_metadata(file).metadata[b"fcdb"]) | changes
    pq.write_table(table.replace_schema_metadata({"fcdb": json.dumps(record)}), file)


def remake_with_flipped_labels(db, model):
    shutil.rmtree(db.path / "teacher")
    flipped = [
        dict(id=q.id, prompt=q.prompt, correct=q.incorrect, incorrect=q.correct)
        for q in builtin_queries()[:15]
    ]
    db.ingest(model, flipped, name="teacher", **LIGHT)


@pytest.mark.parametrize(
    "change",
    [
        remake_with_flipped_labels,
        lambda db, _: shutil.rmtree(db.path / "teacher"),
        lambda db, _: (db.path / "teacher").rename(db.path / "renamed"),
    ],
    ids=["remade", "deleted", "renamed"],
)
def test_a_transfer_is_stale_without_the_experiment_that_trained_it(
    transferred, llama_folder, change
):
    assert state(transferred["pupil"], "cross_transfer") == "current"
    change(transferred, llama_folder)
    assert state(transferred["pupil"], "cross_transfer") == "stale"
    with pytest.warns(UserWarning, match="cross_transfer of experiment 'pupil' is stale"):
        transferred.sql("from cross_transfer")


def test_copies_that_grew_apart_do_not_share_results(copy, llama_folder):
    shutil.copytree(copy.path / "tiny", copy.path / "twin")
    assert state(copy["twin"], "geometry") == "current"
    for name, answers in (("tiny", ("cold", "hot")), ("twin", ("hot", "cold"))):
        more = dict(id="more", prompt="Snow is", correct=answers[0], incorrect=answers[1])
        copy.ingest(llama_folder, [*tiny.QUERIES, more], name=name, quiet=True)
    copy["tiny"].analyze("geometry", quiet=True)
    shutil.copy(*(copy.path / name / "results/geometry/all.parquet" for name in ("tiny", "twin")))
    assert [state(copy[name], "geometry") for name in ("tiny", "twin")] == ["current", "stale"]


def test_a_partition_with_other_shards_outdates_the_results(copy):
    commit = copy.path / "tiny/commits/000000.json"
    forge(commit, device="another")
    assert state(copy["tiny"], "geometry") == "current"
    forge(commit, fingerprints=dict.fromkeys(json.loads(commit.read_text())["files"], "0"))
    assert state(copy["tiny"], "geometry") == "stale"


@pytest.mark.slow
def test_patches_state_their_coverage_after_growth(copy, grow, cli):
    exp, sweep = copy["tiny"], {"sweep": "mlp", "reverse": False, "quiet": True}
    exp.patch(where="ordinal < 2", **sweep)
    assert state(exp, "patching") == "current"
    grow(copy)
    assert state(exp, "patching") == state(exp, "patch_curves") == "partial"
    assert "patching (2 of 7 queries)" in cli("info", "--db", copy.path)[1]
    with pytest.warns(UserWarning, match="covers 2 of 7 queries"):
        copy.sql("from patch_curves")
    # Another sweep of every query does not hide what the first lacks.
    exp.patch("attn", reverse=False, quiet=True)
    assert state(exp, "patching") == "partial" and exp.info()["coverage"]["patching"] == (2, 7)
    exp.patch(**sweep)
    assert state(exp, "patching") == "current" and exp.info()["coverage"]["patching"] == (7, 7)


def test_a_sweep_is_not_partial_for_lack_of_queries_that_it_does_not_take(copy, llama_folder):
    copy["tiny"].patch("residual", reverse=False, quiet=True)  # It takes long answers only.
    short = dict(id="more", prompt="That is", correct="the", incorrect="a")
    exp = copy.ingest(llama_folder, [*tiny.QUERIES, short], name="tiny", quiet=True)
    assert state(exp, "patching") == "current" and exp.info()["coverage"]["patching"] == (5, 7)


def test_saved_tables_state_their_coverage_after_growth(copy, grow):
    exp, ids = copy["tiny"], [query["id"] for query in tiny.RUNNABLE]
    tables = {"each": {"query_id": ids}, "ahead": {"query_id": [*ids, "more"]}, "mean": {"x": [1]}}
    for name, columns in tables.items():
        exp.save(name, pd.DataFrame(columns))
    with warnings.catch_warnings(action="error"):
        copy.sql("from each, ahead, mean")
    grow(copy)
    assert [state(exp, name) for name in tables] == ["partial", "current", "stale"]
    assert exp.info()["coverage"] == {"each": (6, 7), "ahead": (7, 7)}
    with pytest.warns(UserWarning, match="covers 6 of 7 queries"):
        copy.sql("from each")


def test_patches_that_record_only_the_partition_numbers_stay_current(transferred):
    exp = transferred["pupil"]
    recorded = [exp.manifest.settings.revision, exp.manifest.lens, [0]]
    version = hashlib.sha256(json.dumps(recorded).encode()).hexdigest()[:16]
    for file in exp.path.glob("results/patching/*"):
        rewrite_provenance(file, data_version=version, parameters={})
    assert state(exp, "patching") == "current"
    assert exp.patch("mlp", where="ordinal < 2", reverse=False, quiet=True) == 0


def by_an_older_method(exp, pattern):
    for file in exp.path.glob(f"results/{pattern}"):
        parameters = json.loads(pq.read_metadata(file).metadata[b"fcdb"])["parameters"]
        rewrite_provenance(file, parameters=parameters | {"method_version": 0})


def test_results_of_an_older_method_are_stale_until_they_are_made_again(transferred):
    exp = transferred["pupil"]
    by_an_older_method(exp, "*/*")
    states = exp.info()["results"]
    assert states.pop("patching") == "current"  # These rows are the model's own output.
    assert set(states.values()) == {"stale"} and {"cross_transfer", "patch_tests"} <= set(states)
    transferred.transfer("teacher", "pupil", quiet=True)
    exp.analyze("patch_tests", quiet=True)
    assert set(exp.info()["results"].values()) == {"current"}


@pytest.mark.slow
def test_patches_along_the_probes_of_an_older_method_are_replaced(transferred):
    exp = transferred["teacher"]
    sweep = {"sweep": "direction", "mode": "swap", "where": "ordinal = 0", "quiet": True}
    n_rows = exp.patch(**sweep)
    assert n_rows > 0 and exp.patch(**sweep) == 0
    by_an_older_method(exp, "patching/*")
    assert state(exp, "patching") == "stale"
    assert exp.patch(**sweep) == n_rows and state(exp, "patching") == "current"
    assert exp.sql("select count(*) from patching").fetchall() == [(n_rows,)]


@pytest.mark.parametrize(
    "pattern",
    ["pupil/results/patching/*", "pupil/results/cross_transfer/*", "teacher/commits/*"],
)
def test_findings_are_stale_once_what_they_read_changes(transferred, pattern):
    write_findings(ExperimentFolder(transferred.path, "pupil"))
    assert state(transferred["pupil"], "findings") == "current"
    next(transferred.path.glob(pattern)).unlink()
    assert state(transferred["pupil"], "findings") == "stale"


def test_a_saved_table_is_kept_when_an_analysis_takes_its_name(copy):
    file = copy.path / "tiny/results/geometry/all.parquet"
    pd.DataFrame({"note": [7]}).to_parquet(file)
    with pytest.warns(UserWarning, match="Yours is kept"):
        copy["tiny"].analyze("geometry", quiet=True)
    assert copy.sql("SELECT note FROM user_geometry").fetchall() == [(7,)]
