"""bench/calls.py must time every public call and command. Nothing is timed here."""

import re
import runpy
from pathlib import Path

import pytest
import tiny
import typer.main

import fcdb
from fcdb.cli import build_app

BENCHMARK = runpy.run_path(str(Path(__file__).parents[2] / "bench" / "calls.py"))


def untimed(owner, variable):
    """Return the public names of `owner` that no call reads from `variable`, a pattern."""
    timed = re.findall(rf"\b(?:{variable})\.(\w+)", "\n".join(BENCHMARK["PYTHON_CALLS"]))
    return [name for name in dir(owner) if not name.startswith("_") and name not in timed]


def command_names(name, command):
    if not hasattr(command, "commands"):
        return [name]
    members = command.commands.items()
    return [leaf for word, member in members for leaf in command_names(f"{name} {word}", member)]


@pytest.fixture
def exp(db):
    model, tokenizer = tiny.make_model()
    return db.ingest(model, ["One text."], tokenizer=tokenizer, quiet=True)


def test_every_public_method_and_property_is_timed(db, exp):
    assert "fcdb.open()" in BENCHMARK["PYTHON_CALLS"]
    assert untimed(db, "db") == []
    assert untimed(exp, "exp|raw|texts") == []
    assert untimed(exp.plot, "plot") == []


def test_a_new_method_is_reported():
    class Extended(fcdb.Database):
        def brand_new(self):
            pass

    assert "brand_new" in untimed(Extended, "db")


def test_every_command_is_timed():
    missing = [
        name
        for name in command_names("fcdb", typer.main.get_command(build_app()))
        if not any(f"{command} ".startswith(f"{name} ") for command in BENCHMARK["COMMANDS"])
    ]
    assert missing == []
    assert "python -m fcdb --help" in BENCHMARK["WHOLE_COMMANDS"]
