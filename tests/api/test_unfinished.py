"""Results of an unfinished ingest say how much they cover."""

import json
import shutil

import pyarrow.parquet as pq
import pytest

import fcdb

ROWS = [{"text": f"Row {n} is {'odd' if n % 2 else 'even'}.", "odd": n % 2} for n in range(80)]
FEW = {"permutations": 0, "quiet": True}


@pytest.fixture(scope="module")
def finished(tmp_path_factory, llama_folder):
    database = fcdb.open(tmp_path_factory.mktemp("finished") / "db")
    return database.ingest(llama_folder, ROWS, layers=1, partition_tokens=64, name="e", quiet=True)


@pytest.fixture
def unfinished(finished, tmp_path):
    path = shutil.copytree(finished.path.parent, tmp_path / "db")
    commits = sorted(path.glob("e/commits/*.json"))
    for commit in commits[len(commits) // 2 :]:
        commit.unlink()
    return fcdb.open(path)["e"]


def exported(exp, file):
    exp.export(file, quiet=True)
    counts = json.loads(pq.read_schema(file).metadata[b"fcdb_export"])["coverage"]
    return "{n_stored} of {n_planned} queries".format(**counts)


CALLS = {
    "probe": lambda exp, _: exp.probe("odd", save=False, **FEW).attrs.get("coverage"),
    "top": lambda exp, _: repr(exp.top(unit=0)),
    "neighbours": lambda exp, _: repr(exp.neighbours("q001")),
    "batches": lambda exp, _: repr(exp.batches()),
    "export": lambda exp, folder: exported(exp, folder / "out.parquet"),
}


@pytest.mark.parametrize("call", CALLS)
def test_a_result_says_how_much_it_covers(unfinished, finished, tmp_path_factory, call):
    [(n_stored,)] = unfinished.sql("select count(*) from queries").fetchall()
    with pytest.warns(UserWarning, match=f"covers only {n_stored} of 80 queries"):
        described = CALLS[call](unfinished, tmp_path_factory.mktemp("out"))
    assert 0 < n_stored < 80 and f"{n_stored} of 80 queries" in described
    whole = str(CALLS[call](finished, tmp_path_factory.mktemp("out")))
    assert "of 80" not in whole.replace("80 of 80", "")


def test_its_record_says_so_too(unfinished, llama_folder):
    n_stored = unfinished.info()["n_stored"]
    with pytest.warns(UserWarning, match="unfinished"):
        unfinished.probe("odd", **FEW)
    assert unfinished.info()["coverage"]["column_probes"] == (n_stored, 80)
    fcdb.open(unfinished.path.parent).ingest(llama_folder, ROWS, layers=1, name="e", quiet=True)
    unfinished.probe("odd", **FEW)
    assert "column_probes" not in unfinished.info()["coverage"]
