"""Copies that sync clients and users leave among the data are never read, and are reported."""

import shutil

import duckdb
import pytest

import fcdb
from fcdb import errors
from fcdb.store.folder import ExperimentFolder
from fcdb.store.results import read_result

RESULTS = ("patch_curves", "patching", "cross_transfer")
TABLES = ("experiments", "queries", "runs", *RESULTS)
ORIGINALS = (
    "results/patch_curves/all.parquet",
    "results/patch_curves",
    "results/patching/*.parquet",
    "results/cross_transfer/teacher.parquet",
    "commits/000000.json",
    "plan/0000",
    "plan/0000/queries.parquet",
    "activations.zarr/readout/c/0/0",
    "activations.zarr/readout/c/0/0/0",
)


def duplicate(original, name):
    stray = original.with_name(name.format(stem=original.stem, suffix=original.suffix))
    (shutil.copytree if original.is_dir() else shutil.copy)(original, stray)
    return stray


def rows(source):
    return [source.sql(f"from {table} order by all").fetchall() for table in TABLES]


def catalog_rows(db):
    with duckdb.connect(db.path / "catalog.duckdb", read_only=True) as catalog:
        return rows(catalog)


def test_copies_change_no_row_and_verify_names_each(transferred):
    db, folder = transferred, ExperimentFolder(transferred.path, "pupil")
    expected, states = rows(db), db["pupil"].states().compute()
    lengths = [len(read_result(folder, table)) for table in RESULTS]
    originals = [next(folder.path.glob(pattern)) for pattern in ORIGINALS]
    names = ("{stem}-LAPTOP{suffix}", "{stem}.sync-conflict-1{suffix}", "0{stem}{suffix}")
    # Files first, so that no copied folder holds a copy.
    originals.sort(key=lambda path: path.is_dir())
    strays = [duplicate(path, name) for path in originals for name in (*names, "{stem} 2{suffix}")]
    assert rows(db) == expected
    assert catalog_rows(db) == expected  # The catalog was written before the copies were made.
    assert catalog_rows(fcdb.open(db.path)) == expected
    assert [len(read_result(folder, table)) for table in RESULTS] == lengths
    assert db["pupil"].states().compute().equals(states)
    assert set(db["pupil"].info()["results"].values()) == {"current"}
    found = db.verify(repair=True, quiet=True)
    assert sorted(d.message.split(", and ignores")[0] for d in found) == sorted(
        f"fcdb did not write {stray}" for stray in strays
    )
    assert all(stray.exists() for stray in strays)


def test_copies_under_names_that_fcdb_might_have_given_are_not_read(transferred):
    db, path, expected = transferred, transferred.path / "pupil", rows(transferred)
    duplicate(next(path.glob("results/patching/*")), "1" * 19 + ".parquet")
    duplicate(path / "results/cross_transfer/teacher.parquet", "pupil.parquet")
    duplicate(path / "commits/000000.json", "000001.json")
    (path / "results/cross_transfer/half-synced.parquet").write_text("junk")
    assert rows(db) == catalog_rows(fcdb.open(db.path)) == expected
    assert len(db.verify(quiet=True)) == 4
    duplicate(path / "plan/0000", "0001")
    with pytest.raises(errors.DamagedError, match="0001 is a copy of 0000"):
        db["pupil"].states()
    with pytest.warns(UserWarning, match="is a copy"):
        assert db.sql("select count(*) from queries").fetchall() == [(15,)]


def test_hidden_files_are_neither_read_nor_reported(copy):
    for hidden in ("results/tests/._all.parquet", "plan/0000/._runs.parquet"):  # As macOS writes.
        (copy.path / "tiny" / hidden).write_text("junk")
    assert copy.sql("from tests, runs limit 1").fetchall() and copy.verify(quiet=True) == []
