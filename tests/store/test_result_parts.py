import shutil

import duckdb
import pandas as pd
import pytest

from fcdb.store import result_files
from fcdb.store.catalog import refresh_catalog
from fcdb.store.folder import ExperimentFolder
from fcdb.store.result_parts import drop_part, has_part, parts_of, provenance_now, writing_part
from fcdb.store.tables import schema

ODD_KEY = "../it's a key"


def write(database, key, value):
    folder = ExperimentFolder(database.path, "tiny")
    record = provenance_now(folder, {"layers": (1, 2)})
    with writing_part(folder, "steering", key, schema("steer:text value"), record) as append:
        append(pd.DataFrame({"steer": [key], "value": [value]}))
    refresh_catalog(database.path)
    return folder, record


def rows(connection):
    return connection.sql("SELECT steer, value FROM steering ORDER BY value").fetchall()


def test_a_part_replaces_only_itself_and_a_copy_of_its_file_is_not_read(copy):
    for key, value in ((ODD_KEY, 1), ("b", 2), (ODD_KEY, 3)):
        folder, record = write(copy, key, value)
    file = result_files.result_files(folder, "steering")[0]
    shutil.copy(file, file.with_stem(f"{file.stem} (1)"))
    with duckdb.connect(copy.path / "catalog.duckdb", read_only=True) as catalog:
        assert rows(copy) == rows(catalog) == [("b", 2), (ODD_KEY, 3)]
    assert set(parts_of(folder, "steering")) == {"b", ODD_KEY}
    assert has_part(folder, "steering", "b", record)
    assert not has_part(folder, "steering", "b", provenance_now(folder, {"layers": [1]}))
    drop_part(folder, "steering", "b")
    assert rows(copy) == [(ODD_KEY, 3)]


def test_parts_go_stale_when_the_experiment_grows(copy, grow):
    folder, record = write(copy, "a", 1)
    grow(copy)
    assert not has_part(folder, "steering", "a", record)
    with pytest.warns(UserWarning, match="stale.*fcdb steer"):
        rows(copy)


def test_a_table_that_the_user_saved_under_the_name_is_read_and_then_kept_aside(copy, monkeypatch):
    with monkeypatch.context() as earlier_release:
        earlier_release.delitem(result_files.IN_PARTS, "steering")
        copy["tiny"].save("steering", pd.DataFrame({"steer": ["mine"], "value": [0]}))
    assert rows(copy) == [("mine", 0)]
    with pytest.warns(UserWarning, match="Yours is kept"):
        folder, _ = write(copy, "a", 1)
    assert rows(copy) == [("a", 1)]
    assert len(list(folder.path.glob("results/steering/*.set-aside-*"))) == 1
