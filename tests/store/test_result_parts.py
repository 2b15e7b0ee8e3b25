import shutil

import duckdb
import pandas as pd
import pytest

from fcdb.errors import UsageError
from fcdb.report.results import Results
from fcdb.report.sections import own_tables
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


MINE = pd.DataFrame({"steer": ["mine"], "value": ["text"]})


def test_a_saved_table_keeps_a_name_of_fcdbs_until_fcdb_needs_it(copy, tmp_path):
    shutil.rmtree(copy.path / "tiny/results")  # They would only slow the copies down.
    copy["tiny"].save("steering", MINE)
    copy["tiny"].save("user_steering", MINE.assign(steer="other"))
    earlier = copy["tiny"].copy_to(tmp_path / "earlier", quiet=True)
    assert rows(copy) == [("mine", "text")]
    with pytest.warns(UserWarning, match="Yours is kept as the table 'user_steering_'"):
        write(copy, "a", 1)
    with pytest.warns(UserWarning, match="Yours is kept"):
        copy["tiny"].copy_to(tmp_path / "earlier", quiet=True)
    for exp in (copy["tiny"], earlier):
        assert rows(exp) == [("a", 1)]
        kept = exp.sql("SELECT a.steer, b.steer FROM user_steering a, user_steering_ b")
        assert kept.fetchall() == [("other", "mine")]
    with pytest.raises(UsageError, match="fcdb steer` has filled"):
        copy["tiny"].save("steering", MINE, replace=True)


def test_no_view_mixes_a_saved_table_with_another_experiments_results(copy):
    shutil.rmtree(copy.path / "tiny/results")
    shutil.copytree(copy.path / "tiny", copy.path / "other")
    copy["other"].save("steering", MINE)
    write(copy, "a", 1)
    assert rows(copy["other"]) == [("mine", "text")]
    with pytest.warns(UserWarning, match="saved in 'other' is user_steering"):
        assert rows(copy) == [("a", 1)]
    with duckdb.connect(copy.path / "catalog.duckdb", read_only=True) as catalog:
        assert rows(catalog) == [("a", 1)]
        for reader in (catalog, copy):
            assert reader.sql("FROM user_steering").fetchall() == [("other", "mine", "text")]


def test_the_report_credits_the_author_with_saved_tables_only(copy):
    folder, _ = write(copy, "a", 1)
    copy["tiny"].save("faithfulness", MINE)
    results = Results(folder)
    assert list(own_tables.SECTION.summary(results)) == [
        "Its author's own tables are below: faithfulness."
    ]
    assert not results.has("faithfulness")
