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


def test_the_default_patches_trace_the_facts_but_not_the_long_questions(db, llama_folder):
    for name, is_traced in (("builtin:facts", True), ("builtin:constraints", False)):
        exp = db.ingest(llama_folder, name, limit=1, template="raw", attention="none", quiet=True)
        exp.patch(quiet=True)
        sweeps = {sweep for (sweep,) in exp.sql("SELECT sweep FROM patching").fetchall()}
        assert exp.info()["query_set"] == name and "mlp" in sweeps
        assert ("contrast_mlp" in sweeps) == is_traced


def test_the_facts_are_exported(cli, tmp_path):
    assert cli("queries", "export", tmp_path / "a.csv", "--queries", "builtin:facts")[0] == 0
    assert load_queries(tmp_path / "a.csv").queries == builtin_queries("facts")
