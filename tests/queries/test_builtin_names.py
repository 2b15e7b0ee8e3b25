"""Naming a built-in set: its experiment's name, its template, and what is recorded."""

import pytest

from fcdb.errors import UsageError
from fcdb.queries import builtin_queries, load_queries


def test_each_set_brings_its_name_and_template(db, llama_folder):
    def planned(queries, **options):
        plan = db.plan(llama_folder, queries, limit=2, **options)
        return plan.folder.name, plan.prompter.frame

    name, (before, after) = planned(None)
    assert (name, before.count("\nA: "), after) == ("tiny-llama", 4, "\nA:")
    assert planned("builtin:constraints") == (name, (before, after))
    assert planned(None, template="raw") == (name, ("", ""))
    assert planned("builtin:facts") == ("tiny-llama-facts", ("", ""))
    with pytest.raises(UsageError, match="builtin:constraints or builtin:facts"):
        load_queries("builtin:../sql")


def test_the_default_patches_do_not_trace_the_long_questions(db, llama_folder):
    exp = db.ingest(llama_folder, limit=9, template="raw", attention="none", quiet=True)
    [(aligned,)] = exp.sql("""
        SELECT min(query_id) FROM runs JOIN runs AS other USING (query_id, n_tokens)
        WHERE runs.run = 'query' AND other.run = 'contrast'
    """).fetchall()
    exp.patch(where=f"query_id = '{aligned}'", quiet=True)
    sweeps = {sweep for (sweep,) in exp.sql("SELECT sweep FROM patching").fetchall()}
    assert exp.info()["query_set"] == "builtin:constraints"
    assert sweeps == {"residual", "attn", "mlp"}


def test_the_facts_are_exported(cli, tmp_path):
    assert cli("queries", "export", tmp_path / "a.csv", "--queries", "builtin:facts")[0] == 0
    assert load_queries(tmp_path / "a.csv").queries == builtin_queries("facts")
