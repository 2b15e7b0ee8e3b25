"""On paper, from a browser or from LaTeX, every table is whole and legible."""

import re
import shutil
import subprocess
from functools import cache
from pathlib import Path
from unittest import mock

import matplotlib
import numpy as np
import pandas as pd
import pytest
from fontTools.ttLib import TTFont
from reports import draw_without_saving

import fcdb
from fcdb.report import section_views

pytestmark = pytest.mark.slow

NAME = "a-rather-long-name-for-an-experiment-135m-instruct"
# The text block of LaTeX's `article` in points, and A4's line between the margins in pixels.
LINE, PAGE, A4_LINE = 345, 550, 680
NUMBERS = pd.DataFrame(
    -100_000 - np.arange(20 * 17).reshape(20, 17), columns=[f"measure_{n}" for n in range(17)]
)
WORDS = {"digest": ["W8" * 40] * 20, "remark": ["Many common words, at length. " * 6] * 20}


@pytest.fixture(scope="module")
def page(stored, tmp_path_factory):
    """The study's tables under a long name, and a saved one that is far too wide and too long."""
    root = tmp_path_factory.mktemp("printing") / "db"
    db = fcdb.open(shutil.copytree(stored.path, root, ignore=shutil.ignore_patterns("report")))
    (root / "tiny").rename(root / NAME)
    db[NAME].save("wide", pd.DataFrame({"row": range(20)} | WORDS).join(NUMBERS))
    with mock.patch.object(section_views, "render", draw_without_saving):
        return db.report(quiet=True)


@cache
def _font():
    font = TTFont(Path(matplotlib.get_data_path()) / "fonts/ttf/cmr10.ttf")
    scale = 8.5 / font["head"].unitsPerEm  # The 8-point design is wider than a scaled 10-point one.
    return {chr(code): font["hmtx"][glyph][0] * scale for code, glyph in font.getBestCmap().items()}


def width_of(latex):
    text = re.sub(r"\\(raggedright|slshape) |\\mbox|[{}]", "", latex)
    text = (
        re.sub(r"\$.*?\$|\\textless", "+", text)
        .replace("--", "0")
        .replace("\\_", "t")
        .replace("\\", "")
    )
    return sum(_font().get(char, 6) for char in text)


def tabulars(file):
    """Each table of a file: its columns' widths or None, and its rows, headings aside."""
    for kinds, body in re.findall(
        r"(?s)begin{tabular}{(.*?)}\n(.*?)\\end{tabular}", file.read_text()
    ):
        widths = [float(w) if w else None for w in re.findall(r"l|p{(.*?)pt}", kinds)]
        lines = re.findall(r"(?m)^(?!\\multicolumn)(.*) \\tabularnewline", body)
        yield widths, [re.split(r"(?<!\\)& ", line) for line in lines]


def test_latex_tables_fit_the_page_in_8_point_type(page):
    files = list(page.parent.glob("tables/*.tex"))
    assert len(files) > 10
    for file in files:
        source = file.read_text()
        assert "resizebox" not in source and "scalebox" not in source
        assert source.count(r"\fontsize{8}{10}") == source.count(r"\begin{tabular}") > 0
        for widths, rows in tabulars(file):
            total, heights = 0, np.ones(len(rows))
            for width, cells in zip(widths, zip(*rows, strict=True), strict=True):
                cells = [cell.strip() for cell in cells]
                total += 6 + (width or max(map(width_of, cells)))
                for n, cell in enumerate(cells if width else ()):
                    parts = re.findall(
                        r"\\mbox{(?:[^{}]|{.*?})*}|\S+", cell.replace(r"\allowbreak{}", " ")
                    )
                    assert max(map(width_of, parts[1:]), default=0) <= width, (file.name, cell)
                    lines = np.ceil(width_of(cell.replace(r"\allowbreak", "")) / width)
                    heights[n] = max(heights[n], lines)
            assert total <= LINE + 0.5 and 10 * heights.sum() < PAGE, file.name


def test_a_split_latex_table_keeps_each_number_with_its_row_and_column(page):
    cells, parts = {}, list(tabulars(page.parent / f"tables/{NAME}-wide.tex"))
    for _, rows in parts:
        header, *body = (
            [re.sub(r"\\(raggedright |mbox|allowbreak)|[{}\\$ ]", "", cell) for cell in row]
            for row in rows
        )
        cells |= {(row[0], c): cell for row in body for c, cell in zip(header, row, strict=True)}
    assert len(parts) > 3
    assert [[int(cells[str(n), c]) for c in NUMBERS] for n in range(20)] == NUMBERS.values.tolist()
    assert cells["19", "digest"] == WORDS["digest"][0]


def test_latex_itself_finds_nothing_too_wide_or_too_long(page, tmp_path):
    if not shutil.which("pdflatex"):
        pytest.skip("pdflatex is not on the path")
    tables = "\\clearpage\n".join(file.read_text() for file in page.parent.glob("tables/*.tex"))
    source = f"\\documentclass{{article}}\\begin{{document}}\n{tables}\\end{{document}}"
    (tmp_path / "all.tex").write_text(source)
    done = subprocess.run(
        ["pdflatex", "-interaction=nonstopmode", "all"], cwd=tmp_path, capture_output=True
    )
    log = done.stdout.decode(errors="replace")
    assert done.returncode == 0 and not re.search("Overfull|Float too large", log), log


def test_a_printed_page_cuts_no_cell_and_breaks_no_number(page, browser):
    measure = """cells => cells.map(cell => {
        const range = document.createRange();
        range.selectNodeContents(cell);
        const box = range.getBoundingClientRect();
        const size = parseFloat(getComputedStyle(cell).fontSize);
        return {text: cell.textContent, right: box.right, lines: box.height / size, size};
    })"""
    tab = browser.new_context(offline=True).new_page()
    tab.set_viewport_size({"width": A4_LINE, "height": 1000})
    tab.goto(page.as_uri())
    cells = tab.locator(".table :is(td, th):visible")
    on_screen = pd.DataFrame(cells.evaluate_all(measure))
    tab.emulate_media(media="print")
    on_paper = pd.DataFrame(cells.evaluate_all(measure))
    text = tab.inner_text("body")
    assert on_screen.right.max() > A4_LINE >= on_paper.right.max()
    assert set(on_paper.text) == set(on_screen.text) and on_paper["size"].min() * 0.75 > 7.9
    numbers = on_paper[on_paper.text.str.fullmatch(r"[-+]?[\d.,e-]+")]
    assert len(numbers) > NUMBERS.size and numbers.lines.max() < 2
    assert "This copy shows the results at the answer's start" in text
    assert "The switch at the top" not in text and "does not apply, because" in text
