"""The command line, as a user types it."""

import csv
import io
import json
import os
import re
import subprocess
import sys

import pyarrow.parquet as pq
import pytest
import tiny


@pytest.fixture
def query_file(tmp_path):
    path = tmp_path / "My Facts.jsonl"
    path.write_text("\n".join(map(json.dumps, tiny.QUERIES)))
    return path


@pytest.mark.slow
def test_run_prints_the_plan_first_and_the_headline_last(cli, db, llama_folder, query_file):
    code, out, err = cli("run", "--model", llama_folder, "--queries", query_file, "--db", db.path)
    assert code == 0
    assert err.index("Planned size") < err.index("Runner") < err.index("Capturing")
    assert "Skipped       1: one answer is a token prefix" in err
    assert out.startswith("tiny-llama-my-facts: ")
    assert out.split()[-1] == str(db.path / "report" / "index.html")
    rows = db.sql("from commitment where run = 'incorrect' and layer > 0").df()
    curves = rows.groupby(["readout", "depth"]).kappa.mean()
    lowest = [f"{curves[r].min():.3f} at depth {curves[r].idxmin():.2f}" for r in ("answer", "end")]
    assert f"Lowest kappa, incorrect run {' '.join(lowest)}" in " ".join(out.split())


def test_options_reach_the_experiment(cli, db, llama_folder, monkeypatch):
    monkeypatch.setenv("FCDB_DB", str(db.path))
    options = ["--limit", 2, "--bos", "no", "--no-control", "--template", r"Q: {prompt}\nA:"]
    assert cli("ingest", "--model", llama_folder, "--name", "x", *options)[0] == 0
    assert db["x"].states().run.values.tolist() == ["query", "correct", "incorrect", "contrast"]
    text = "".join(db["x"].run("q001", "query").text.values)
    assert text.startswith(" Q: ") and "\nA:" in text
    assert cli("analyze", "--only", "geometry,behaviour")[1] == "x: computed behaviour, geometry\n"
    assert json.loads(cli("info", "x", "--format", "json")[1])["n_stored"] == 2


def test_a_dry_run_prints_the_plan_and_writes_nothing(cli, db, llama_folder):
    code, out, _ = cli("ingest", "--model", llama_folder, "--dry-run", "--db", db.path)
    assert (code, db.path.exists()) == (0, False)
    assert "300, of which 300 are new" in out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["ingest", "--model", "./nowhere"], "not a folder with a config.json"),
        (["ingest", "--model", "m", "--queries", "absent.csv"], "absent.csv cannot be read"),
        (["ingest", "--model", "MODEL", "--device", "tpu"], "no device 'tpu'"),
        (["ingest", "--model", "MODEL", "--name", "tiny", "--bos", "no"], "bos True, not False"),
        (["sql", "selec 1"], "syntax error"),
        (["sql", "select prompt::int from queries"], "Conversion Error"),
        (["sql", "select prompt::int from queries", "--format", "json"], "Conversion Error"),
        (["info", "other"], "Choose from tiny"),
    ],
)
def test_an_error_is_a_short_message_and_changes_nothing(
    cli, stored, llama_folder, snapshot, arguments, message
):
    before = snapshot(stored.path)
    arguments = [llama_folder if argument == "MODEL" else argument for argument in arguments]
    code, out, err = cli(*arguments, "--db", stored.path)
    assert (code, out) == (1, "")
    assert err.startswith("Error: ") and message in err
    assert snapshot(stored.path) == before


STATEMENT = """select query_id, prompt, year, 1.5 as d, 'nan'::double as n, deep_keywords as k
               from queries where query_id in ('capital', 'newline') order by 1"""


def test_sql_formats_agree(cli, stored):
    expected = [
        dict(query_id=q["id"], prompt=q["prompt"], year=q.get("year"), d=1.5, n=None)
        | {"k": q.get("deep_keywords", [])}
        for q in (tiny.QUERIES[0], tiny.QUERIES[4])
    ]
    printed = {
        f: cli("sql", STATEMENT, "--format", f, "--db", stored.path)[1]
        for f in ("json", "csv", "table")
    }
    assert json.loads(printed["json"]) == expected
    rows = list(csv.DictReader(io.StringIO(printed["csv"])))
    assert [(r["prompt"], r["year"]) for r in rows] == [
        (expected[0]["prompt"], "1789"),
        (expected[1]["prompt"], ""),
    ]
    assert len(printed["table"].splitlines()) == 4
    command = [
        sys.executable,
        "-m",
        "fcdb",
        "sql",
        STATEMENT,
        "--format",
        "parquet",
        "--db",
        stored.path,
    ]
    parquet = subprocess.run(command, capture_output=True, check=True).stdout
    assert pq.read_table(io.BytesIO(parquet))["prompt"].to_pylist() == [
        q["prompt"] for q in expected
    ]


def test_json_is_one_array_even_when_empty_or_with_repeated_names(cli, stored):
    def rows(statement):
        return json.loads(cli("sql", statement, "--format", "json", "--db", stored.path)[1])

    assert rows("from queries where false") == []
    assert rows("select 1 as a, 2 as a") == [{"a": 1, "a_1": 2}]


def test_text_stays_text_in_terminals_and_spreadsheets(cli, stored):
    select = ("sql", "select '=1+1' a, '-5' b, -5 c, '[b]' || chr(27) d", "--db", stored.path)
    assert cli(*select)[1].split()[-1] == r"[b]\x1b"
    assert cli(*select, "--format", "csv")[1].splitlines()[1].startswith("'=1+1,-5,-5,")
    assert cli(*select, "--format", "csv", "--verbatim")[1].splitlines()[1].startswith("=1+1,")


def test_ls_info_and_models(cli, stored, db):
    assert cli("ls", "--db", stored.path)[1].splitlines()[2].split()[-3:] == ["7", "6", "complete"]
    assert "no experiments" in cli("ls", "--db", db.path)[1]
    assert "stale results   none" in cli("info", "--db", stored.path)[1]
    models = {row["alias"]: row for row in json.loads(cli("models", "--format", "json")[1])}
    assert sum(row["in_paper"] for row in models.values()) == 7
    assert (models["qwen2-1.5b"]["layers"], models["qwen2-1.5b"]["units"]) == (28, 1536)


def test_help_imports_nothing_heavy(python):
    code = "import sys, fcdb.cli; fcdb.cli.build_app()(['--help'], standalone_mode=False)"
    code += "; print(*sys.modules)"
    loaded = set(python(code).splitlines()[-1].split())
    assert "typer" in loaded
    assert not loaded & {"numpy", "pandas", "duckdb", "torch", "xarray", "pyarrow"}


def test_show_gives_the_spans_kappa_and_the_top_token(cli, stored):
    exp = stored["tiny"]
    code, out, _ = cli("show", "tiny", "capital", "--db", stored.path)
    assert code == 0 and "capital" in "".join(re.findall(r"\[(.*?)\]", out.splitlines()[0]))
    [(kappa,)] = exp.sql(
        """select kappa from commitment
           where query_id = 'capital' and run = 'query' and readout = 'answer' and layer = 3"""
    ).fetchall()
    logits = exp.lens(exp.run("capital", "query").hidden[-1, -1])
    top = logits.vocab_text.values[logits.values.argmax()]
    assert out.splitlines()[-1].startswith(f"    3  {kappa:.3f} {top!r}")


def test_the_shell_has_the_database_ready(stored, tmp_path):
    command = [sys.executable, "-m", "fcdb", "shell", "--db", stored.path]
    typed, environment = (
        "print(db['tiny'].name * 2)\nexit\n",
        os.environ | {"IPYTHONDIR": str(tmp_path)},
    )
    done = subprocess.run(command, input=typed, capture_output=True, text=True, env=environment)
    assert "tinytiny" in done.stdout
