"""Experiments that the first release wrote are read, resumed, grown, analysed and patched."""

import io
import json
import os
import shutil
import subprocess
import tarfile
from pathlib import Path

import first_release
import naive_patching
import numpy as np
import pandas as pd
import pytest
from first_release import EXPERIMENTS, N_STORED
from formats.checks import CLOSE, file_states, load_plain, stored_files
from reference import assert_sites_match_plain_hooks, expected_tokens, plain_pass, read_runs

import fcdb

FINISHED = [name for name in EXPERIMENTS if name != "interrupted"]
READ_FROM_ARRAYS = "behaviour,geometry,commitment,attention,paper_attention,controls"


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return load_plain(first_release.unpack(tmp_path_factory.mktemp("plain"), only="") / "model")


@pytest.fixture
def exp(name, tmp_path):
    return fcdb.open(first_release.unpack(tmp_path, only=name) / "db")[name]


def stored_format(exp):
    return json.loads((exp.path / "manifest.json").read_bytes())["format_version"]


def assert_holds(exp, rows, model, tokenizer):
    """These queries are stored, with their own tokens and with the values of plain passes."""
    assert fcdb.open(exp.path.parent).verify(quiet=True) == []
    assert exp.info()["status"] == "complete"
    states = {readout: exp.states(readout).compute() for readout in ("answer", "end")}
    assert states["end"]["query"].values.tolist() == [row["id"] for row in rows]
    by_id, kept = {row["id"]: row for row in rows}, exp.info()["attention"]
    runs = exp.sql("select query_id, run, answer_position from runs").fetchall()
    stored_run = read_runs(exp)
    for query_id, name, answer in runs:
        run, row = stored_run(query_id, name), by_id[query_id]
        ids = run.token_id.values.tolist()
        if exp.name == "generated":
            assert tokenizer.decode(ids, skip_special_tokens=True).startswith(row["prompt"])
        elif exp.name == "statements":
            assert ids == tokenizer(row["statement"]).input_ids
        else:
            assert (ids[:-1] if name == "control" else ids) == expected_tokens(tokenizer, row)[name]
        hidden, attention, _ = plain_pass(model, ids)
        np.testing.assert_allclose(run.hidden, hidden, **CLOSE)
        assert ("attention" in run) == (kept != "none")
        if kept == "readout":
            attention = attention[:, :, [answer, -1]].swapaxes(1, 2)
            attention[:, 0, :, answer + 1 :] = np.nan
        if kept != "none":
            np.testing.assert_allclose(run.attention, attention, **CLOSE)
        for readout, position in (("answer", answer), ("end", -1)):
            state = states[readout].sel(query=query_id, run=name)
            np.testing.assert_allclose(state, hidden[:, position], **CLOSE)


@pytest.mark.slow
@pytest.mark.parametrize("name", FINISHED)
def test_it_opens_whole_and_the_same_command_changes_nothing(exp, name, tmp_path, plain):
    before = file_states(exp, "**/*")
    assert_holds(exp, first_release.rows(tmp_path, name)[:N_STORED], *plain)
    first_release.ingest(tmp_path, name, limit=N_STORED)
    assert file_states(exp, "**/*") == before


@pytest.mark.parametrize("name", ["interrupted"])
def test_resuming_finishes_it_in_format_1(exp, name, tmp_path, plain):
    before = file_states(exp, "manifest.json", "commits/*", "plan/*/*", "*.zarr/*/c/0/0/0")
    assert 0 < exp.info()["n_stored"] < N_STORED
    first_release.ingest(tmp_path, name, limit=N_STORED)
    assert before.items() <= file_states(exp, "**/*").items() and stored_format(exp) == 1
    assert_holds(exp, first_release.rows(tmp_path, name)[:N_STORED], *plain)


@pytest.mark.slow
@pytest.mark.parametrize("name", FINISHED)
def test_growing_upgrades_the_manifest_and_rewrites_nothing_else(exp, name, tmp_path, plain):
    before, early = stored_files(exp), exp.states()
    first_release.ingest(tmp_path, name, limit=N_STORED + 1)
    assert stored_format(exp) == exp.info()["format_version"] == 2
    first_release.ingest(tmp_path, name)
    assert before.items() < stored_files(exp).items()
    assert_holds(exp, first_release.rows(tmp_path, name), *plain)
    # An array that was selected before the upgrade is still of the same experiment.
    np.testing.assert_array_equal(early, exp.states()[:N_STORED])


@pytest.mark.parametrize("name", ["interrupted"])
def test_one_ingest_both_resumes_and_grows(exp, name, tmp_path, plain):
    first_release.ingest(tmp_path, name)
    assert_holds(exp, first_release.rows(tmp_path, name), *plain)


@pytest.mark.parametrize("name", ["readout", "none", "statements", "interrupted"])
def test_new_rows_are_appended_with_the_recorded_options(exp, name, tmp_path, plain):
    rows, db = first_release.rows(tmp_path, name), fcdb.open(tmp_path / "db")
    new = rows[N_STORED:]
    assert_holds(db.ingest(tmp_path / "model", new, append=True, quiet=True), rows, *plain)


@pytest.mark.parametrize("name", ["all", "readout", "none", "grown"])
def test_new_queries_reuse_a_prefix_that_the_release_stored(exp, name, tmp_path, plain):
    [(old_end,)] = exp.sql("select max(tail_start + n_tokens - n_stem) from runs").fetchall()
    first_release.ingest(tmp_path, name)
    reused = "select query_id, path_lengths[1] from runs where run = 'query' and path_starts[1] < ?"
    lengths = dict(exp.sql(reused, [old_end]).fetchall())
    n_header = len(plain[1](first_release.HEADER).input_ids)
    assert n_header >= 16 and "p9" not in lengths
    assert all(lengths[query_id] >= n_header for query_id in ("p8", "p10", "p11"))


@pytest.mark.parametrize("name", ["all", "statements", "generated"])
def test_a_query_has_the_hash_that_the_release_gave_it(exp, name, tmp_path):
    statement = "select query_id, query_hash from queries order by ordinal"
    released = exp.sql(statement).fetchall()
    fcdb.open(tmp_path / "db").remove(name)
    assert (
        first_release.ingest(tmp_path, name, limit=N_STORED).sql(statement).fetchall() == released
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "limit", "only"),
    [("all", None, None), ("readout", N_STORED, READ_FROM_ARRAYS), ("generated", None, None)],
)
def test_its_results_are_those_of_a_new_experiment(exp, name, tmp_path, limit, only):
    first_release.ingest(tmp_path, name, limit=limit)
    before, version = stored_files(exp), stored_format(exp)
    shutil.rmtree(first_release.unpack(tmp_path / "new", only="") / "db")
    new = first_release.ingest(tmp_path / "new", name, limit=limit)
    tables = exp.analyze(only, quiet=True)
    assert tables == new.analyze(only, quiet=True)
    assert stored_files(exp) == before and stored_format(exp) == version
    assert fcdb.open(tmp_path / "db").verify(quiet=True) == []
    n_compared = 0
    for table in tables:
        got, expected = (e.sql(f"from {table}").df() for e in (exp, new))
        assert got.shape == expected.shape, table
        # The others rank or count so few rows that rounding can decide them.
        if table in ("behaviour", "commitment", "attention", "controls", "responses"):
            pd.testing.assert_frame_equal(got, expected, rtol=1e-3, atol=1e-4)
            n_compared += len(got)
    assert n_compared


@pytest.mark.slow
@pytest.mark.parametrize("limit", [N_STORED, None], ids=["as released", "grown"])
@pytest.mark.parametrize("name", ["all", "none"])
def test_its_patches_are_those_of_plain_passes(exp, name, tmp_path, plain, limit):
    model, tokenizer = plain
    first_release.ingest(tmp_path, name, limit=limit)
    before, rows = stored_files(exp), {r["id"]: r for r in first_release.rows(tmp_path, name)}
    exp.patch("mlp", reverse=False, model=tmp_path / "model", quiet=True)
    patches = exp.sql(
        "select query_id, layer, patched from patching where metric = 'logit'"
    ).fetchall()
    assert len(patches) == 2 * (limit or len(rows)) and stored_files(exp) == before
    for query_id, layer, logit in patches:
        runs = expected_tokens(tokenizer, rows[query_id])
        source, target = (runs[run][: len(runs["query"]) + 1] for run in ("correct", "incorrect"))
        logits, _ = naive_patching.patch(model, source, target, [("mlp", layer)], [-1])
        assert logit == pytest.approx(logits[source[-1]].item(), abs=1e-4)


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """The environment in which Python imports the first release, taken from git's history."""
    command = ["git", "-C", Path(__file__).parents[2], "archive", first_release.COMMIT]
    if not shutil.which("git") or (done := subprocess.run(command, capture_output=True)).returncode:
        pytest.skip("this checkout's history lacks the first release")
    with tarfile.open(fileobj=io.BytesIO(done.stdout)) as tar:
        tar.extractall(folder := tmp_path_factory.mktemp("release"), filter="data")
    return os.environ | {"PYTHONPATH": str(folder / "src")}


@pytest.mark.slow
def test_the_release_reads_what_was_resumed_and_refuses_what_was_grown(tmp_path, python, release):
    first_release.unpack(tmp_path)
    resumed = first_release.ingest(tmp_path, "interrupted", limit=N_STORED)
    first_release.ingest(tmp_path, "all")
    code = """import sys, fcdb, numpy
db = fcdb.open(sys.argv[1])
numpy.save(sys.argv[2], db["interrupted"].dataset().hidden.values)
print(db.verify(["interrupted"], quiet=True))
print(db.sql("select count(*) from runs where experiment = 'all'").fetchall())
try:
    db["all"].states()
except fcdb.FcdbError as error:
    print(error)"""
    out = python(code, tmp_path / "db", tmp_path / "read.npy", env=release, cwd=tmp_path)
    damage, n_runs, refusal = out.splitlines()
    assert (damage, n_runs) == ("[]", "[(0,)]")
    assert "is in format 2" in refusal and "Upgrade fcdb" in refusal
    np.testing.assert_array_equal(np.load(tmp_path / "read.npy"), resumed.dataset().hidden)


@pytest.mark.parametrize("name", FINISHED)
def test_it_can_be_extended_and_annotated(exp, plain, tmp_path):
    results, shards = exp.info()["results"], file_states(exp, "activations.zarr/*/c/**/*")
    exp.extend(layers=1, sites="mlp_out", model=tmp_path / "model", quiet=True)
    assert_sites_match_plain_hooks(exp, plain[0])
    first = "FROM queries JOIN runs USING (query_id) WHERE run IN ('query', 'statement') LIMIT 1"
    [(query_id, run, prompt)] = exp.sql(f"SELECT query_id, run, prompt {first}").fetchall()
    start = prompt.rindex(" ") + 1
    span = {"id": query_id, "run": run, "start": start, "end": len(prompt), "is_last": True}
    exp.annotate([span])
    assert "".join(exp.token_states(1, where="is_last").text.values).strip() == prompt[start:]
    assert exp.info()["results"] == results and stored_format(exp) == 3
    assert shards.items() <= file_states(exp, "activations.zarr/*/c/**/*").items()
    assert fcdb.open(exp.path.parent).verify(quiet=True) == []
