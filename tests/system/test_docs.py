"""The docs' examples run, and the docs cover every option, table and array."""

import csv
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import openpyxl
import pytest
import tiny
import typer

import fcdb
from fcdb.cli import app
from fcdb.store.layout import VARIABLES

ROOT = Path(__file__).parents[2]
PAGES = {path.name: path for path in (ROOT / "README.md", *ROOT.glob("docs/*.md"))}
DEMO = "smollm2-135m-instruct"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page].read_text(), re.M | re.S)


def run_examples(page):
    names = {}
    for code in blocks(page, "python"):
        exec(compile(code, page, "exec"), names)
    return names


@pytest.fixture(scope="module")
def demo_folder(tmp_path_factory):
    """What `make demo` leaves behind, from a narrow model of the same depth."""
    folder = tmp_path_factory.mktemp("demo")
    model, tokenizer = tiny.make_model("gemma2", num_hidden_layers=30, hidden_size=16)
    db = fcdb.open(folder / "fcdb-data")
    exp = db.ingest(model, tokenizer=tokenizer, name=DEMO, limit=30)
    exp.analyze()
    exp.patch("mlp", model=model)
    db.transfer(DEMO, DEMO)
    return folder


@pytest.fixture
def demo(demo_folder, monkeypatch):
    monkeypatch.chdir(demo_folder)
    return fcdb.open()[DEMO]


def test_the_readme_reaches_a_sql_result_and_a_slice(demo, cli):
    [statement] = re.findall(r'fcdb sql "(.*?)"', blocks("README.md", "sh")[0], re.S)
    assert "medical" in cli("sql", statement)[1]
    assert run_examples("README.md")["states"].sizes["query"] == 10


def test_the_exploring_page(demo):
    names = run_examples("exploring.md")
    assert names["by_domain"].dims == ("domain", "unit")
    assert (names["on_deep_keywords"] >= 0).all() and names["on_deep_keywords"].max() > 0
    assert names["top_tokens"].size == 31


def test_the_tutorial(tmp_path, llama_folder, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(llama_folder, "smollm2-135m-instruct")  # A folder wins over an alias.
    names = run_examples("tutorial.md")
    assert names["finding"].n.sum() == 248
    assert Path("gap.png").exists()


def test_the_probes_page(demo):
    assert run_examples("probes.md")["result"].accuracy.dims == ("layer", "fold")


def test_the_format_page_reads_what_fcdb_reads(demo):
    names, run = run_examples("format.md"), demo.run("q017", "correct")
    names["catalog"].close()
    np.testing.assert_array_equal(names["hidden"], run.hidden)
    np.testing.assert_array_equal(names["attention"], run.attention)
    expected = demo.lens(run.hidden.isel(token=int(run.n_stem)))
    np.testing.assert_allclose(names["logits"], expected, atol=1e-4)


@pytest.mark.hub
def test_the_ingest_page(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_examples("ingest.md")["exp"].info()["n_stored"] == 1


def test_the_sample_file_ingests(db, llama_folder, tmp_path):
    for number, sample in enumerate(blocks("queries.md", "csv")):
        (file := tmp_path / f"sample{number}.csv").write_text(sample)
        assert db.ingest(llama_folder, file).info()["n_stored"] == 2


def test_the_spreadsheet_guide(cli, llama_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    book = openpyxl.Workbook()
    for row in csv.reader(blocks("your-data.md", "csv")[0].splitlines()):
        book.active.append(row)
    book.save("capitals.xlsx")
    commands = "".join(blocks("your-data.md", "sh")).replace("\\\n", "").splitlines()
    for command in commands:
        words = [llama_folder if word == "gpt2" else word for word in shlex.split(command)]
        code, out, err = cli(*words[1:])
        assert code == 0 and out, err
    assert fcdb.open()["capitals"].info()["n_stored"] == 3


def test_sql_examples_give_rows(demo):
    statements = [statement for page in PAGES for statement in blocks(page, "sql")]
    assert statements
    assert all(demo.sql(statement).fetchall() for statement in statements)


def test_every_command_and_option_is_documented():
    text = "\n".join(path.read_text() for path in PAGES.values())
    for name, command in typer.main.get_command(app).commands.items():
        assert f"fcdb {name}" in text
        for option in (opt for param in command.params for opt in param.opts if opt[:2] == "--"):
            assert re.search(rf"{option}\b", text), option


def test_every_table_and_column_is_documented(demo):
    sections = dict(
        re.findall(r"^## (\w+)\n(.*?)(?=^## |\Z)", PAGES["tables.md"].read_text(), re.M | re.S)
    )
    saved_by_examples = {"distance", "gap"}
    assert set(sections) == {n for (n,) in demo.sql("show tables").fetchall()} - saved_by_examples
    for table, section in sections.items():
        columns = set(demo.sql(f"from {table}").columns) - {"experiment", "subcategory", "depth"}
        assert [column for column in columns if f"`{column}`" not in section] == []


def test_the_format_page_describes_each_array_as_it_is_declared():
    for variable in VARIABLES:
        row = f"| `{variable.name}` | {', '.join(variable.dims)} | {variable.doc} |"
        assert row in PAGES["format.md"].read_text()


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page].read_text()):
        path = PAGES[page].parent / target if target else PAGES[page]
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]
