"""Reading from several threads, and while a query's rows are being streamed."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

MANY_ROWS = "select token_id, range as copy from tokens, range(2000)"


def batches_of(relation):
    stream = getattr(relation, "to_arrow_reader", None) or relation.fetch_arrow_reader
    return stream(20_000)


@pytest.mark.parametrize("owner", ["database", "experiment"])
def test_a_stream_has_every_row_whatever_is_read_meanwhile(stored, owner):
    exp = stored["tiny"]
    source = stored if owner == "database" else exp
    [(n_tokens,)] = exp.sql("select sum(n_tokens) from runs").fetchall()
    n_rows = 0
    for batch in batches_of(source.sql(MANY_ROWS)):
        n_rows += len(batch)
        assert exp.states(where="domain = 'grammar'").sizes["query"] == 1
        assert source.sql("select count(*) from queries").fetchall() == [(7,)]
    assert n_rows == n_tokens * 2000 > 100_000


def test_threads_get_their_own_answers(stored):
    exp = stored["tiny"]
    everything = exp.states().compute()

    def read(number):
        query_id = everything["query"].item(number % everything.sizes["query"])
        # The condition needs another table, which takes several statements to find.
        states = exp.states(where=f"query_id = '{query_id}' and n_tokens > 0").compute()
        np.testing.assert_array_equal(states, everything.sel(query=[query_id]))
        return stored.sql("select ?::int from queries limit 1", [number]).fetchall()[0][0]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(read, range(24))) == list(range(24))


def test_what_a_statement_sets_or_creates_lasts(copy):
    exp = copy["tiny"]
    exp.sql("create temp table picked as select 'short' as query_id")
    exp.sql("create table kept as select 1 as one")
    exp.sql("set variable wanted = 'drug'")
    exp.sql("set integer_division = true")
    assert exp.sql("select 7 / 2 + one from kept").fetchall() == [(4,)]
    for where, expected in (
        ("query_id in (from picked)", "short"),
        ("query_id = getvariable('wanted')", "drug"),
    ):
        assert exp.states(where=where)["query"].values.tolist() == [expected]
    sizes = []
    for batch in batches_of(exp.sql("from picked, range(50000)")):
        sizes.append(len(batch))
        assert exp.sql("from picked").fetchall() == [("short",)]
    assert sum(sizes) == 50_000


def test_transactions_seeds_and_types_work_across_calls(copy):
    sql = copy["tiny"].sql
    sql("create table own as select 1 as a")
    for statement in ("begin", "delete from own"):
        sql(statement)
    assert sql("from own").fetchall() == []
    sql("rollback")
    assert sql("select a from own, queries limit 1").fetchall() == [(1,)]

    draws = []
    for _ in range(2):
        sql("select setseed(0.5)")
        draws.append(sql("select random()").fetchall())
    assert draws[0] == draws[1] != sql("select random()").fetchall()

    sql("create temp table scratch as select 1 as a")
    [(total,)] = sql("select sum(a) from scratch").fetchall()
    assert type(total) is int


def test_a_size_leaves_out_a_file_that_has_just_gone_and_a_link_in_a_loop(copy, monkeypatch):
    exp, scandir = copy["tiny"], os.scandir
    n_bytes, notes = exp.info()["bytes"], exp.path / "notes"

    def list_then_delete(folder):
        if folder != str(notes):
            return scandir(folder)
        entries = list(scandir(folder))
        (notes / "moved").unlink()
        return entries

    notes.mkdir()
    (notes / "moved").write_text("A writer is about to rename this.")
    (notes / "loop").symlink_to("loop")
    monkeypatch.setattr(os, "scandir", list_then_delete)
    assert exp.info()["bytes"] == n_bytes
