"""Users' columns and paths in SQL, through fcdb and through the catalog."""

import shutil
from itertools import product

import duckdb
import numpy as np
import pandas as pd
import pytest

import fcdb
from fcdb import errors
from fcdb.store import sql_views

COUNTS = "select (select count(*) from queries), (select count(*) from geometry)"
EXPECTED = [(7, 6 * 2 * 4)]


def catalog_of(db):
    return duckdb.connect(db.path / "catalog.duckdb", read_only=True)


def rows_with(levels):
    return [
        dict(id=f"q{n}", prompt=f"Number {n} is", correct="odd", incorrect="even", level=level)
        for n, level in enumerate(levels)
    ]


def test_a_column_of_numbers_is_never_compared_as_text(db, llama_folder, cli):
    highest = "select max(level) from queries where experiment = 'numbers'"
    numbers = db.ingest(llama_folder, rows_with([9, 100]), name="numbers", quiet=True)
    assert db.sql(highest).fetchall() == [(100,)]
    db.ingest(llama_folder, rows_with(["easy"]), name="words", quiet=True)
    with pytest.raises(errors.SqlError, match="Use level_number or level_text"):
        db.sql(highest).fetchall()
    assert numbers.sql(highest).fetchall() == [(100,)]
    assert cli("sql", "from queries", "--db", db.path)[0] == 0
    with catalog_of(db) as catalog:
        with pytest.raises(duckdb.BinderException):
            catalog.sql(highest)
        for source in (db, catalog):
            both = source.sql("select max(level_number), max(level_text) from queries")
            assert both.fetchall() == [(100, "easy")]


def test_a_column_that_changes_type_as_a_set_grows_is_never_compared_as_text(db, llama_folder):
    db.ingest(llama_folder, rows_with([9, 100]), name="grown", quiet=True)
    exp = db.ingest(llama_folder, rows_with([9, 100, "easy"]), name="grown", quiet=True)
    exp.save("mine", pd.DataFrame({"query_id": ["q0"], "level": [50]}))
    with pytest.raises(errors.SqlError, match="different types"):
        exp.sql("select max(level) from queries").fetchall()
    with pytest.raises(errors.SqlError, match="different types"):
        exp.states(where="level > 10")
    assert exp.states(where="level_number > 10")["query"].values.tolist() == ["q1"]


@pytest.fixture
def twins(copy):
    shutil.rmtree(copy.path / "tiny/results")
    shutil.copytree(copy.path / "tiny", copy.path / "twin")
    return copy


def test_saved_columns_of_different_types_keep_their_values(twins):
    merged = {
        "widths": (np.int8(9), 2**40),
        "rounded": (2**24 + 1, np.float32(0.5)),
        "absent": (None, "a"),
        "texts": (pd.Categorical(["a"]), "b"),
    }
    split = {
        "word": (100, "9"),
        "truth": (2, True),
        "large": (0.5, 2**53 + 1),
        "listed": (1, [[1]]),
    }
    for place, name in enumerate(twins.experiments):
        columns = {column: values[place] for column, values in (merged | split).items()}
        frame = pd.DataFrame(columns, index=[0])
        twins[name].save("mine", frame.rename(columns=str.upper) if place else frame)
    expected = {
        "widths": [9, 2**40],
        "rounded": [2**24 + 1, 0.5],
        "absent": [None, "a"],
        "texts": ["a", "b"],
        "word_number": [100, None],
        "word_text": [None, "9"],
        "truth_number": [2, None],
        "truth_bool": [None, True],
        "large_number": [0.5, None],
        "large_integer": [None, 2**53 + 1],
        "listed_number": [1, None],
        "listed_number_list": [None, [1]],
    }
    with catalog_of(twins) as catalog:
        for source in (twins, catalog):
            rows = source.sql("select * exclude (experiment) from mine order by experiment")
            columns = map(list, zip(*rows.fetchall(), strict=True))
            assert dict(zip(map(str.lower, rows.columns), columns, strict=True)) == expected


def test_conditions_on_lists_and_widened_columns_pick_the_right_rows(twins):
    common = {"tags": [["x"]], "z": [100]}
    twins["tiny"].save("mine", pd.DataFrame({"a": [1], "few": [[1]], "n": np.int8([5])} | common))
    twins["twin"].save("mine", pd.DataFrame({"b": [2], "many": [[1, 2]], "n": [7]} | common))
    expected = {
        "len(few) = 1": ["tiny"],
        "len(many) = 2": ["twin"],
        "n::text like '5%'": ["tiny"],
        "z::text like '1%'": ["tiny", "twin"],
        "tags[1] = 'x'": ["tiny", "twin"],
    }
    with catalog_of(twins) as catalog:
        for source, columns in product((twins, catalog), ("*", "experiment, a, z")):
            for where, names in expected.items():
                rows = source.sql(f"select {columns} from mine where {where}").fetchall()
                assert sorted(row[0] for row in rows) == names, where


def test_a_saved_table_can_have_any_column(copy):
    names = [
        "_file",
        "_FILE_",
        "filename",
        "file_index",
        "_stored",
        'a "b"',
        "Experiment",
        "x",
        "X",
    ]
    odd = {
        "half": np.float16(0.5),
        "none": None,
        "span": pd.Timedelta(1, "s"),
        "month": pd.Period("2020-01"),
        "": 1,
    }
    copy["tiny"].save("mine", pd.DataFrame([range(len(names))], columns=names))
    copy["tiny"].save("odd", pd.DataFrame(odd, index=[0]))
    with catalog_of(copy) as catalog:
        for source in (copy, catalog):
            assert source.sql(COUNTS).fetchall() == EXPECTED
            assert source.sql("from mine").fetchall() == [("tiny", *range(len(names)))]
            assert source.sql("select _file, half from mine, odd").fetchall() == [(0, 0.5)]


@pytest.mark.parametrize("name", ["back\\slash", 'it\'s "a" [b]*?{c}', "all \\ of 'it' [b]*?"])
def test_a_database_can_be_anywhere(stored, tmp_path, grow, name):
    db = fcdb.open(shutil.copytree(stored.path, tmp_path / name))
    shutil.copytree(stored.path, tmp_path / name.replace("[b]*?", "b!").replace("\\", "/"))
    grow(db)
    counts = "select count(*), (select n_stored from experiments) from runs where run = 'query'"
    assert db.sql(counts).fetchall() == [(7, 7)]
    if "\\" not in name:  # DuckDB opens no database file whose path has one.
        with catalog_of(db) as catalog:
            assert catalog.sql(counts).fetchall() == [(7, 7)]


def test_a_database_holds_no_path_of_its_own_and_its_catalog_follows_a_move(
    copy, stored, tmp_path, monkeypatch
):
    copy["tiny"].save("mine", pd.DataFrame({"note": [7]}))
    everything = b"".join(path.read_bytes() for path in copy.path.rglob("*") if path.is_file())
    assert bytes(copy.path) not in everything and bytes(stored.path) not in everything
    moved = copy.path.rename(tmp_path / "moved [1]")
    for place, path in ((moved, "catalog.duckdb"), (stored.path, moved / "catalog.duckdb")):
        monkeypatch.chdir(place)
        with duckdb.connect(path, read_only=True) as catalog:
            assert catalog.sql("select note from mine").fetchall() == [(7,)]


def test_an_attached_catalog_reads_its_own_folder_or_asks_for_it(copy, stored, grow):
    grow(copy)
    attach = f"attach '{copy.path}/catalog.duckdb' as grown (read_only)"
    for connection in (duckdb.connect(), catalog_of(stored)):
        with connection:
            connection.sql(attach)
            with pytest.raises(duckdb.Error, match="SET VARIABLE fcdb_folder"):
                connection.sql("select count(*) from grown.queries").fetchall()
            connection.sql(f"set variable fcdb_folder = '{copy.path}'")
            assert connection.sql("select count(*) from grown.queries").fetchall() == [(8,)]


@pytest.fixture
def created(monkeypatch):
    """The names of the views that are created, in a session or in the catalog."""
    names = []

    def create_views(connection, selects):
        names.extend(selects)
        sql_views.create_views(connection, selects)

    for module in ("catalog", "catalog_file"):
        monkeypatch.setattr(f"fcdb.store.{module}.create_views", create_views)
    return names


def test_a_condition_creates_only_its_views_and_a_relation_sees_every_table(copy, created):
    exp = copy["tiny"]
    assert exp.states(where="ordinal = 0").sizes["query"] == 1
    assert created == ["queries"]
    assert exp.states(where="query_id IN (SELECT query_id FROM Geometry)").sizes["query"] == 6
    assert created == ["queries", "geometry"]
    with_tokens = exp.sql("FROM queries").filter("query_id IN (SELECT query_id FROM tokens)")
    assert len(with_tokens.fetchall()) == exp.states().sizes["query"]


def test_a_new_table_is_added_to_the_catalog_without_creating_the_other_views(copy, created):
    def save(name, note):
        created.clear()
        copy["tiny"].save(name, pd.DataFrame({"note": [note]}), replace=True)

    save("first", 1)
    save("second", 2)
    assert created == ["second"]
    with catalog_of(copy) as catalog:
        assert catalog.sql("FROM first UNION ALL FROM second").df()["note"].tolist() == [1, 2]
        assert catalog.sql(COUNTS).fetchall() == EXPECTED
    save("second", "text")
    with catalog_of(copy) as catalog:
        assert catalog.sql("SELECT note FROM second").fetchall() == [("text",)]
    with duckdb.connect(copy.path / "catalog.duckdb") as catalog:
        catalog.sql("CREATE OR REPLACE VIEW first AS SELECT 9 AS note")
    with pytest.warns(UserWarning, match="had been edited"):
        save("third", 3)
    with catalog_of(copy) as catalog:
        assert catalog.sql("SELECT note FROM first").fetchall() == [(1,)]


def test_a_copied_catalog_that_gains_a_table_can_be_attached_beside_its_original(copy, stored):
    copy["tiny"].save("mine", pd.DataFrame({"note": [7]}))
    with catalog_of(stored) as connection:
        connection.sql(f"attach '{copy.path}/catalog.duckdb' as other (read_only)")
        connection.sql(f"set variable fcdb_folder = '{copy.path}'")
        assert connection.sql("select note from other.mine").fetchall() == [(7,)]
