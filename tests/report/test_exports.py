"""Tables as CSV and LaTeX, and figures as files."""

import csv
import io
import re

import pandas as pd
from matplotlib import rc_context
from PIL import Image

from fcdb.report.charts import Curves, series
from fcdb.report.exports import to_csv, to_latex
from fcdb.report.markup import render
from fcdb.report.section_views import PRINT_DPI
from fcdb.report.table_layout import Body
from fcdb.studies.forced_completion.findings.finding import PAPER_ATTENTION_GAPS
from fcdb.studies.forced_completion.report.published import TABLE_5, TABLES


def test_csv_keeps_numbers_and_disarms_formulas():
    rows = pd.DataFrame({"=name": ["=1+1", "@x", None], "value": [-2.5, 1.23456789e-30, None]})
    read = list(csv.reader(io.StringIO(to_csv(rows, 3).removeprefix("\ufeff"))))
    assert read == [["'=name", "value"], ["'=1+1", "-2.5"], ["'@x", "1.23e-30"], ["", ""]]


def test_latex_has_no_command_or_separator_of_the_users():
    hostile = "[1] \\input{x} & 5% #_^~ $ \n\\\\ <κ>"
    latex = to_latex(hostile, hostile, ["a", hostile], Body(hostile, [[hostile, "1 ± 2"]]))
    escapes = {"textbackslash", "textasciicircum", "textasciitilde", "textless", "textgreater"}
    harmless = to_latex("", "", ["a", "b"], Body("c", [["d-e" * 99, "f"]]))
    own = {"kappa", "pm", *re.findall(r"\\([a-z]+)", harmless)}
    assert escapes <= set(re.findall(r"\\([a-z]+)", latex)) <= own | escapes
    rows = [line for line in latex.splitlines() if line.endswith(r" \tabularnewline")]
    assert [re.findall(r"(?<!\\)[&%#_^~]", row) for row in rows] == [["&"], [], ["&"]]
    assert rows[2].removeprefix("\\raggedright ").startswith("{[}1{]} ")


def test_a_figure_is_vector_and_300_dpi_whatever_the_users_matplotlib_settings():
    rows = pd.DataFrame({"depth": [0, 1], "mean": [0.2, 0.7], "low": 0.1, "high": 0.8})
    with rc_context({"figure.facecolor": "red", "savefig.dpi": 50}):
        drawing = render(
            Curves("Title", "Up", [series("line", rows, "#0072b2")]), "name", PRINT_DPI
        )
    assert "<image" not in drawing.svg and ">line</text>" in drawing.svg
    picture = Image.open(io.BytesIO(drawing.png))
    assert picture.width == 1350 and picture.getpixel((0, 0)) == (255, 255, 255, 255)


def test_what_is_said_of_the_paper_agrees_with_its_tables():
    measurable = [row for row in TABLE_5.published_rows() if not row[0].startswith("Qwen2")]
    gaps = [float(correct) - float(incorrect) for _, correct, incorrect, *_ in measurable]
    assert f"{min(gaps):.2f} to {max(gaps):.2f}" in PAPER_ATTENTION_GAPS
    for table in TABLES:
        assert {len(row) for row in table.published_rows()} == {len(table.columns) + 1}
