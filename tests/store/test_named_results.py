"""Tables that hold several named results, and users' tables that have the same names as fcdb's."""

import shutil

import duckdb
import pandas as pd
import pytest

from fcdb.errors import UsageError

ODD_NAME = "../it's a name"


def write(database, name, unit):
    database["tiny"].project(unit=unit, layer=1, name=name, replace=True)


def rows(connection):
    first = "SELECT projection, arg_min(score, (query_id, run, position)) FROM projections"
    return connection.sql(f"{first} GROUP BY ALL ORDER BY ALL").fetchall()


def expected(database, **units):
    [first] = database["tiny"].sql("SELECT query_id, run FROM runs ORDER BY ALL LIMIT 1").fetchall()
    states = database["tiny"].run(*first)["hidden"].sel(layer=1, token=1).values
    return [(name, states[unit]) for name, unit in sorted(units.items())]


def test_a_result_replaces_only_itself_and_a_copy_of_its_file_is_not_read(copy):
    for name, unit in ((ODD_NAME, 1), ("b", 2), (ODD_NAME, 3)):
        write(copy, name, unit)
    file = next(copy.path.glob("tiny/results/projections/*.parquet"))
    shutil.copy(file, file.with_stem(f"{file.stem} (1)"))
    with duckdb.connect(copy.path / "catalog.duckdb", read_only=True) as catalog:
        assert rows(copy) == rows(catalog) == expected(copy, **{ODD_NAME: 3, "b": 2})


def test_results_go_stale_when_the_experiment_grows(copy, grow):
    write(copy, "a", 1)
    grow(copy)
    with pytest.warns(UserWarning, match=r"stale.*project\(layer=1, name='a', unit=1\)"):
        rows(copy)


MINE = pd.DataFrame(
    {"projection": ["mine"], "score": ["text"], "query_id": "", "run": "", "position": 0}
)


def test_a_saved_table_keeps_a_name_of_fcdbs_until_fcdb_needs_it(copy, tmp_path):
    shutil.rmtree(copy.path / "tiny/results")  # They would only slow the copies down.
    copy["tiny"].save("projections", MINE)
    copy["tiny"].save("user_projections", MINE.assign(projection="other"))
    earlier = copy["tiny"].copy_to(tmp_path / "earlier", quiet=True)
    assert rows(copy) == [("mine", "text")]
    with pytest.warns(UserWarning, match="Yours is kept as the table 'user_projections_'"):
        write(copy, "a", 1)
    with pytest.warns(UserWarning, match="Yours is kept"):
        copy["tiny"].copy_to(tmp_path / "earlier", quiet=True)
    for exp in (copy["tiny"], earlier):
        assert rows(exp) == expected(copy, a=1)
        kept = exp.sql(
            "SELECT a.projection, b.projection FROM user_projections a, user_projections_ b"
        )
        assert kept.fetchall() == [("other", "mine")]
    with pytest.raises(UsageError, match="fcdb project` has filled"):
        copy["tiny"].save("projections", MINE, replace=True)


def test_no_view_mixes_a_saved_table_with_another_experiments_results(copy):
    shutil.rmtree(copy.path / "tiny/results")
    shutil.copytree(copy.path / "tiny", copy.path / "other")
    copy["other"].save("projections", MINE)
    write(copy, "a", 1)
    assert rows(copy["other"]) == [("mine", "text")]
    with pytest.warns(UserWarning, match="saved in 'other' is user_projections"):
        assert rows(copy) == expected(copy, a=1)
    with duckdb.connect(copy.path / "catalog.duckdb", read_only=True) as catalog:
        assert rows(catalog) == expected(copy, a=1)
        for reader in (catalog, copy):
            assert reader.sql(
                "SELECT experiment, projection, score FROM user_projections"
            ).fetchall() == [("other", "mine", "text")]


def test_the_report_credits_the_author_with_saved_tables_only(copy):
    write(copy, "a", 1)
    copy["tiny"].save("faithfulness", MINE)
    assert "own tables are below: faithfulness." in copy.report(quiet=True).read_text()
