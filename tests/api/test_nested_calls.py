"""A study's table depends on what the operations that it calls have read."""

import pandas as pd
import pytest

import fcdb


class Nested(fcdb.Study):
    name = "nested_calls"

    def runs(self, row):
        return {"only": fcdb.Run(row["text"])}

    @fcdb.table()
    def kept(self, exp):
        rows = exp.project(unit=0, layer=1, where="keep", name="p", save=self.saves, quiet=True)
        return pd.DataFrame({"n": [rows.df()["query_id"].nunique()]})


@pytest.mark.parametrize("saves", [False, True])
def test_a_table_is_stale_when_an_inner_calls_input_changes(db, llama_folder, monkeypatch, saves):
    monkeypatch.setattr(Nested, "saves", saves, raising=False)
    rows = [{"text": f"The dose is {n}"} for n in range(4)]
    exp = db.ingest(llama_folder, rows, study=Nested, quiet=True)
    ids = exp.sql("SELECT query_id FROM queries").df()
    for n_kept in (4, 2):
        exp.save("mine", ids.assign(keep=ids.index < n_kept), replace=True)
        assert exp.analyze(quiet=True) == ["kept"]
        assert exp.sql("SELECT n FROM kept").fetchall() == [(n_kept,)]
        assert exp.analyze(quiet=True) == []
