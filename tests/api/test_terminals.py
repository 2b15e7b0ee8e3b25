"""Control characters in a user's text are shown as text, wherever fcdb prints it."""

import csv
import io
import json
import sys

import pytest

import fcdb

TEXT = "Hi \x1b[2J\x9b31m\x07 there"
CONTROLS = "\x1b\x9b\x07"


@pytest.fixture(scope="module")
def exp(tmp_path_factory, llama_folder):
    rows = [{"id": f"{TEXT}{n}", "text": TEXT * (n + 1), TEXT: TEXT} for n in range(3)]
    database = fcdb.open(tmp_path_factory.mktemp("escapes") / "db")
    return database.ingest(llama_folder, rows, layers=1, name="e", quiet=True)


def test_no_repr_holds_a_control_character(exp):
    nearest = exp.neighbours(f"{TEXT}0")
    assert nearest["query_id"][0].startswith(TEXT)
    for result in (nearest, nearest.head(1), exp.top(unit=0), exp):
        assert set(CONTROLS).isdisjoint(repr(result) + str(result))


@pytest.mark.parametrize("format", ["table", "csv", "json"])
@pytest.mark.parametrize("options", [[], ["--verbatim"]])
def test_a_terminal_gets_escapes(cli, exp, monkeypatch, format, options):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    command = ["sql", "select *, [text] from queries", "--db", exp.path.parent, "--format", format]
    code, out, _ = cli(*command, *options)
    assert code == 0 and "there" in out and set(CONTROLS).isdisjoint(out)


def test_a_file_gets_the_text_itself(cli, exp):
    command = ["sql", "select text from queries limit 1", "--db", exp.path.parent, "--format"]
    assert list(csv.reader(io.StringIO(cli(*command, "csv")[1]))) == [["text"], [TEXT]]
    assert json.loads(cli(*command, "json")[1]) == [{"text": TEXT}]
