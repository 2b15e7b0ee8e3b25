"""The report's findings, files and page."""

import csv
import shutil
from dataclasses import asdict
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
import tiny
from matplotlib.figure import Figure
from playwright.sync_api import sync_playwright

import fcdb
from fcdb.queries import builtin_queries
from fcdb.report import page, query_views

pytestmark = pytest.mark.slow

HOSTILE = "</script><img src=x onerror=alert(1)> {{ 7*7 }} $\\frac{$"
DOMAINS = ["$5 or $\\bad{6$", "=<b>1+1", "_third"]


@pytest.fixture(scope="module")
def report(tmp_path_factory, llama_folder):
    """A report on a patched experiment with hostile text, beside one that is only ingested."""
    db = fcdb.open(tmp_path_factory.mktemp("report") / "db")
    rows = [
        {k: v for k, v in asdict(query).items() if v and k != "extras"} | {"domain": DOMAINS[n % 3]}
        for n, query in enumerate(builtin_queries()[:45])
    ]
    rows[0]["prompt"] += HOSTILE
    exp = db.ingest(llama_folder, rows, name="full")
    exp.analyze()
    for sweep, site in (("head", None), ("resample", "mlp"), ("resample", "head")):
        exp.patch(sweep, site=site, where="ordinal < 12")
    db.ingest(llama_folder, tiny.QUERIES, name="raw")
    db.transfer("full", "raw")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(query_views, "MAX_QUERIES", 44)
        return db, db.report()


def test_figures_and_tables_are_saved_with_users_text_as_text(report):
    db, index = report
    figures = index.parent / "figures"
    assert {p.stem for p in figures.glob("*.svg")} == {p.stem for p in figures.glob("*.png")}
    assert (figures / "full-patching_head_reversed_answer.png").read_bytes()[1:4] == b"PNG"
    labels = ElementTree.parse(figures / "full-transfer_matrix-end.svg").getroot().itertext()
    assert set(DOMAINS) <= set(labels)
    saved = pd.read_csv(index.parent / "tables" / "table3.csv")
    np.testing.assert_allclose(saved.sigma, db["full"].saved("table3").df().sigma)
    assert next(csv.reader([page._csv([["=1+1", -2.5]]).decode("utf-8-sig")])) == ["'=1+1", "-2.5"]


def test_plots_draw_the_stored_curves_on_the_given_axes(report):
    exp, ax = report[0]["full"], Figure().subplots()
    assert exp.plot.commitment(ax, readout="end") is ax
    [line] = [line for line in ax.lines if line.get_label() == "incorrect run, all"]
    means = "select avg(kappa) from commitment where run = 'incorrect' and readout = 'end'"
    expected = exp.sql(f"{means} group by layer order by layer").fetchall()
    np.testing.assert_allclose(line.get_ydata(), np.ravel(expected))
    assert ax.get_xlabel() and ax.get_ylabel() and len(ax.collections) >= 2
    with pytest.raises(fcdb.FcdbError, match="fcdb analyze raw"):
        report[0]["raw"].plot.probes(ax)


def test_a_report_never_overwrites_a_users_file(report, tmp_path):
    (tmp_path / "index.html").write_text("mine")
    with pytest.raises(fcdb.FcdbError, match="not an fcdb report"):
        report[0].report("raw", out=tmp_path)
    assert (tmp_path / "index.html").read_text() == "mine"
    again = shutil.copytree(report[1].parent, tmp_path / "again")
    (again / "figures" / "mine.png").write_text("mine")
    report[0].report("raw", out=again)
    assert (again / "figures" / "mine.png").exists() and not list(again.glob("figures/full*"))


def test_the_page_states_coverage_and_no_local_path(report, llama_folder):
    text = report[1].read_text()
    assert "Patching covers 12 of the 45" in text
    assert str(llama_folder.parent) not in text and str(report[0].path) not in text


@pytest.fixture(scope="module")
def tab(report):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on the path")
    with sync_playwright() as playwright:
        quiet = ["--disable-gpu", "--disable-background-networking", "--disable-component-update"]
        browser = playwright.chromium.launch(executable_path=chromium, args=quiet)
        opened, faults = browser.new_context(offline=True).new_page(), []
        for event in ("pageerror", "dialog", "requestfailed"):
            opened.on(event, lambda fault: faults.append(fault))
        # Alone in a folder, to show that it needs nothing beside it.
        opened.goto(shutil.copy(report[1], report[0].path.parent / "alone.html").as_uri())
        yield opened
        assert faults == []


def test_the_page_states_findings_and_switches_readout(report, tab):
    exp = report[0]["full"]
    for readout in ("end", "answer"):
        tab.check(f"#{readout}")
        text = tab.inner_text("#findings")
        lowest = exp.saved("table3").df().set_index("readout").kappa_min_incorrect[readout]
        assert f", at {lowest:.2f} (" in text and text.count("(κ) is lowest") == 1
        stored = exp.sql(f"select verdict, text from findings where readout = '{readout}'")
        for verdict, sentences in stored.fetchall():
            assert f"{verdict} {sentences.replace('`', '')}" in text
        assert (
            tab.locator("#commitment img:visible").get_attribute("alt")
            == f"Commitment at {readout}"
        )
    assert "fcdb analyze raw" in text and "fcdb patch raw" in tab.inner_text("#patching")
    assert "other models, on other queries" in tab.inner_text("#commitment")
    assert tab.evaluate("[...document.images].every(image => image.naturalWidth > 0)")


def test_the_queries_sort_search_and_open(report, tab):
    assert tab.inner_text("#count") == "44 of 44 queries, a random sample of the experiment's 45"
    tab.click("#list th:has-text('unforced')")
    kappas = [float(text) for text in tab.locator("#list td:nth-last-child(2)").all_inner_texts()]
    assert kappas == sorted(kappas) and len(set(kappas)) > 5
    tab.fill("#search", "ONERROR")
    tab.click("#list tbody tr")
    assert HOSTILE in tab.inner_text("#detail") and tab.locator("#queries img").count() == 0
    assert (
        tab.locator("#detail polyline").count() == 4 and tab.locator("#detail image").count() == 2
    )
    tab.fill("#search", "")
    tab.select_option("#experiment", "raw")
    assert tab.locator("#list tbody tr").count() == len(tiny.RUNNABLE)
