"""bench/calls.py must time every public call and command. Nothing is timed here."""

import pickle
import re
import runpy
from pathlib import Path

import numpy as np
import pytest
import tiny
import typer.main

import fcdb
from fcdb.cli import build_app

FOLDER = Path(__file__).parents[2] / "bench"
BENCHMARK = runpy.run_path(str(FOLDER / "calls.py"))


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
    assert untimed(exp, "exp|raw|texts|answers|heads") == []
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
    assert missing == ["fcdb explore"]  # It runs until it is stopped. bench/explorer.py times it.
    assert "python -m fcdb --help" in BENCHMARK["WHOLE_COMMANDS"]


@pytest.fixture
def plain(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    return runpy.run_path(str(FOLDER / "plain.py"))


def test_the_calls_beside_plain_scripts_are_among_those_that_are_timed(plain):
    assert set(plain["CASES"]) <= set(BENCHMARK["PYTHON_CALLS"])


@pytest.mark.parametrize("wrong", [{"x": [1.01, np.nan]}, {"x": [1.0, 0.0]}, {"id": ["b", "a"]}])
def test_a_plain_script_must_give_the_values_of_fcdb(plain, tmp_path, wrong):
    def compare(**changes):
        own = {"x": [1.0, np.nan], "id": ["a", "b"]}
        for side, values in {"fcdb": own, "plain": own | changes}.items():
            arrays = {name: np.array(cells) for name, cells in values.items()}
            (tmp_path / f"{side}.pickle").write_bytes(pickle.dumps(arrays))
        plain["require_same_values"](tmp_path, 1e-4)

    compare(x=[1.00001, np.nan])
    with pytest.raises(AssertionError):
        compare(**wrong)
