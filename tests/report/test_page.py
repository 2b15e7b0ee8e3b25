"""One report on two experiments, with patching: its files, its words, and a browser's view."""

import re
import shutil
from dataclasses import asdict
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
import tiny
from matplotlib.figure import Figure
from playwright.sync_api import expect
from reports import embedded, first_screen, page_text

import fcdb
from fcdb.queries import builtin_queries
from fcdb.report import results, section_views
from fcdb.report.parts import ReportTable
from fcdb.studies.forced_completion.findings.questions import QUESTIONS
from fcdb.studies.forced_completion.report.contents import CLAIMS

pytestmark = pytest.mark.slow

HOSTILE = "</script><img src=x onerror=alert(1)> {{ 7*7 }} $\\frac{$"
DOMAINS = ["$5 or $\\bad{6$", "=<b>1+1", "_third"]
PHONE, LAPTOP = {"width": 390, "height": 844}, {"width": 1366, "height": 768}


@pytest.fixture(scope="module")
def db(tmp_path_factory, llama_folder):
    """A patched experiment with hostile text, beside one of the built-in facts, only ingested."""
    db = fcdb.open(tmp_path_factory.mktemp("report") / "db")
    rows = [
        {k: v for k, v in asdict(query).items() if v and k not in ("extras", "contrast_prompt")}
        | {"domain": DOMAINS[n % 3]}
        for n, query in enumerate(builtin_queries()[:45])
    ]
    rows[0]["prompt"] += HOSTILE
    exp = db.ingest(llama_folder, rows, name="full", template=tiny.HEADER + "{prompt}")
    for sweep, site in (("head", None), ("mlp", None), ("resample", "mlp"), ("resample", "head")):
        exp.patch(sweep, site=site, where="ordinal < 12")
    exp.analyze()
    db.ingest(llama_folder, "builtin:facts", name="raw", limit=8)
    db.transfer("full", "raw")
    return db


@pytest.fixture(scope="module")
def page(db):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(results, "MAX_SAMPLED_QUERIES", 44)
        patch.setattr(section_views, "PRINT_DPI", 20)
        return db.report()


def test_every_figure_has_its_files_and_every_table_its_latex(page):
    kinds = [{p.stem for p in page.parent.glob(f"figures/*.{k}")} for k in ("svg", "png", "csv")]
    assert kinds[0] == kinds[1] == kinds[2]
    assert kinds[0] >= {
        *("full-commitment-answer", "full-random_token", "full-deep_against_neutral-end"),
        *("full-patching_head_reversed_answer", "full-patching_resample_heads_answer"),
        "raw-cross_transfer-answer",
    }
    source = page.read_text()
    links = re.findall(r'href="([^"]+)" download', source)
    assert all((page.parent / link).is_file() for link in links)
    assert sum(link.endswith(".svg") for link in links) == source.count("<figure class")
    assert sum(link.endswith(".tex") for link in links) > source.count('<div class="table')


def test_saved_numbers_are_the_stored_ones(db, page):
    drawn = pd.read_csv(page.parent / "figures/full-commitment-end.csv").set_index("series")
    means = "select avg(kappa) from commitment where run = 'incorrect' and readout = 'end'"
    expected = np.ravel(db["full"].sql(f"{means} group by layer order by layer").fetchall())
    np.testing.assert_allclose(drawn.value["incorrect run, all"], expected, rtol=1e-5)
    assert drawn.value.iloc[-1] == pytest.approx(expected[1:].min(), rel=1e-5)
    saved = pd.read_csv(page.parent / "tables/table3.csv")
    np.testing.assert_allclose(saved.sigma, db["full"].saved("table3").df().sigma)
    split = pd.read_csv(page.parent / "tables/patch_by_knowledge.csv").set_index("sweep").loc["mlp"]
    whole = pd.read_csv(page.parent / "tables/patch_sweeps.csv").set_index("sweep").loc["mlp"]
    assert pd.isna(whole.recovery) and split.measure == "effect"  # Random weights leave no gap.
    known = f"""
        select avg(patched - target)
        from patching join knowledge using (query_id) where known and sweep = 'mlp'
        and layer = {split.layer} and metric = 'logit_diff' and not reverse"""
    assert [(pytest.approx(split.known),)] == db["full"].sql(known).fetchall()

    ax = Figure().subplots()
    assert db["full"].plot.commitment(ax, readout="end") is ax
    [line] = [line for line in ax.lines if line.get_label() == "incorrect run, all"]
    np.testing.assert_allclose(line.get_ydata(), expected)
    assert db["full"].plot.patching(Figure().subplots()).images[0].get_array().shape == (2, 3)
    with pytest.raises(fcdb.FcdbError, match="fcdb analyze raw"):
        db["raw"].plot.commitment(ax)


def test_users_text_stays_text_in_the_files(page):
    figure = ElementTree.parse(page.parent / "figures/full-transfer_matrix-end.svg")
    assert set(DOMAINS) <= set(figure.getroot().itertext())
    cells = pd.read_csv(page.parent / "figures/full-transfer_matrix-end.csv")
    assert set(cells.train_domain) == {DOMAINS[0], "'=<b>1+1", "_third"}
    latex = (page.parent / "tables/knowledge.tex").read_text()
    assert r"\$5 or \$\textbackslash{}bad\{6\$ & " in latex and r"\_third & " in latex


def test_the_first_screen_says_what_ran_what_was_found_and_how_far_to_trust_it(db, page):
    full, raw = first_screen(page).split(" raw ", 1)
    assert "tiny-llama (float32), on 45 questions, in the template below" in full
    assert " ".join(tiny.HEADER.split()) in full and "wrote them is not recorded" in full
    [(score,)] = db.sql("select estimate from findings where finding = 'knowledge'").fetchall()
    assert f"not shown to know the answers. It scores {score:.0%} (" in full
    assert "cannot be tested here" in full and "covers 12 of the 45" in full
    assert "with no template" in raw and "a language model wrote" in raw
    assert "Run fcdb analyze raw" in raw
    assert 'href="https://arxiv.org/abs/2603.13259"' in page.read_text().partition("</header>")[0]


def test_no_file_holds_a_local_path(db, page, llama_folder):
    for file in page.parent.rglob("*.*"):
        content = file.read_bytes()
        assert bytes(llama_folder.parent) not in content and bytes(db.path) not in content


def test_every_finding_has_a_rule_and_a_table_and_terms_are_explained_beside_them(page):
    assert CLAIMS.keys() == QUESTIONS.keys()
    for section, _ in CLAIMS.values():
        assert any(isinstance(part, ReportTable) for part in section.parts)
    for name, phrases in {
        "knowledge": ["Known: it leads"],
        "rejection": ["The asymmetry is positive if", "Each group counts once"],
        "probes": ["Split by answer also keeps", "not 95% intervals", "The grey band holds"],
        "attention": ["Superiority is the chance", "where no single block"],
        "geometry": ["δ is the furthest"],
        "commitment": ["σ is 0.5 minus", "sought after layer 0"],
        "categories": ["Differs at layer 0"],
    }.items():
        text = page_text(page, f'<section id="{name}"', "</section>")
        assert all(phrase in text for phrase in phrases), name
    uses = re.findall(r"(?i)control\w*\)? ?\w*", page_text(page))
    assert {use.lower() for use in uses if ")" not in use} == {"control query", "control queries"}


def test_a_report_never_overwrites_a_users_file(db, page, tmp_path):
    (tmp_path / "index.html").write_text("mine")
    empty = fcdb.open(shutil.copytree(db.path, tmp_path / "db", ignore=lambda *_: ["results"]))
    with pytest.raises(fcdb.FcdbError, match="not an fcdb report"):
        empty.report("raw", out=tmp_path)
    assert (tmp_path / "index.html").read_text() == "mine"
    again = empty.path / "report"
    (again / "figures" / "mine.png").write_text("mine")
    empty.report("raw")
    assert (again / "figures" / "mine.png").exists() and not list(again.glob("figures/full*"))


def test_a_probe_of_an_experiment_that_was_deleted_by_hand_is_left_out(db, tmp_path):
    shutil.copytree(db.path, tmp_path / "db", ignore=lambda *_: ["full", "report"])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(section_views, "PRINT_DPI", 20)
        page = fcdb.open(tmp_path / "db").report()
    assert "delete raw/results/cross_transfer/ITS_NAME.parquet" in page_text(page)
    texts = (file.read_text() for file in page.parent.rglob("*.*") if file.suffix != ".png")
    assert not any(re.search(r"\bfull\b", text) for text in texts)


def test_an_attention_map_holds_the_stored_weights(db, page):
    data = embedded(page, "data")[0]
    query = data["queries"][3]
    run, stored = query["runs"]["incorrect"], db["full"].run(query["id"], "incorrect")
    levels = np.array([data["levels"].index(level) for level in run["attention"]["end"]])
    shown = (levels / (len(data["levels"]) - 1)).reshape(3, len(run["tokens"]))
    n_merged = int(re.fullmatch(r"⟨(\d+) tokens⟩", run["tokens"][0])[1])
    weights = stored["attention"].isel(token=-1).mean("head").values
    merged = np.column_stack([weights[:, :n_merged].sum(1), weights[:, n_merged:]])
    np.testing.assert_allclose(shown, np.sqrt(merged), atol=0.009)
    assert run["tokens"][1:] == stored["text"].values[n_merged:].tolist()


@pytest.fixture(scope="module")
def _browser_tab(db, page, browser):
    opened, faults = browser.new_context(offline=True).new_page(), []
    for event in ("pageerror", "dialog", "requestfailed"):
        opened.on(event, lambda fault: faults.append(fault))
    opened.on("request", lambda r: r.url.startswith(("file:", "data:")) or faults.append(r))
    # Alone in a folder, to show that it needs nothing beside it.
    yield opened, shutil.copy(page, db.path.parent / "alone.html").as_uri()
    assert faults == []


@pytest.fixture
def tab(_browser_tab):
    opened, address = _browser_tab
    opened.set_viewport_size(LAPTOP)
    opened.emulate_media(color_scheme="light")
    opened.goto("about:blank")
    opened.goto(address)
    return opened


def final_kappas(tab):
    return [float(text) for text in tab.locator("#list td:last-child").all_inner_texts()]


def test_the_switch_and_what_it_shows_agree_after_back(db, tab):
    stored = db["full"].sql("from commitment where run = 'incorrect' and depth = 1").df()
    kappas = stored.set_index(["readout", "query_id"]).kappa

    def check(readout):
        expect(tab.locator(f"#{readout}")).to_be_checked()
        ids = tab.locator("#list td:first-child").all_inner_texts()
        np.testing.assert_allclose(final_kappas(tab), kappas[readout][ids], atol=6e-4)
        place = {"answer": "start", "end": "end"}[readout]
        figure = tab.locator("#commitment [role=img]:visible")
        expect(figure).to_have_attribute("aria-label", f"Commitment at the answer's {place}")
        text = tab.inner_text("#findings")
        said = f"select verdict, text from findings where readout = '{readout}'"
        for verdict, sentences in db["full"].sql(said).fetchall():
            assert verdict == "does not apply" or f"{verdict} {sentences.replace('`', '')}" in text

    check("answer")
    tab.focus("#answer")
    tab.keyboard.press("ArrowRight")
    tab.click("#findings a[href='#probes']")
    check("end")
    tab.goto("about:blank")
    tab.go_back()
    check("end")
    tab.go_back()
    check("end")


def test_the_queries_are_searched_sorted_and_opened_with_keys(db, tab):
    press, focused = tab.keyboard.press, tab.locator(":focus")
    assert tab.inner_text("#count") == "44 of 44 rows, a random sample of the experiment's 45"
    tab.focus("#search")
    tab.keyboard.type("_THIRD deep ")
    wanted = db["full"].sql(
        "select query_id from queries where domain = '_third' and category = 'deep'"
    )
    found = set(tab.locator("#list td:first-child").all_inner_texts())
    assert found <= {*np.ravel(wanted.fetchall())} and len(found) >= len(wanted.fetchall()) - 1 > 3
    for _ in range(tab.locator("#list th").count()):
        press("Tab")
    press("Enter")
    assert final_kappas(tab) == sorted(final_kappas(tab)) and len(set(final_kappas(tab))) > 3
    for key in ("Tab", "ArrowDown", "ArrowDown", "ArrowUp", "Enter"):
        press(key)
    second = tab.locator("#list tbody tr").nth(1).get_attribute("data-id")
    expect(focused).to_have_attribute("data-id", second)
    assert tab.locator("#detail h3").first.inner_text() == second
    press("Tab")
    assert tab.locator("#list :focus").count() == 0
    press("Shift+Tab")
    press("Escape")
    expect(focused).to_have_attribute("data-id", second)
    assert tab.inner_text("#detail") == ""

    tab.fill("#search", "ONERROR")
    tab.click("#list tbody tr")
    assert HOSTILE in tab.inner_text("#detail") and tab.locator("#queries img").count() == 0
    counts = [tab.locator(f"#detail {part}").count() for part in ("polyline", "image", ".scale")]
    assert counts == [4, 2, 2]
    tab.fill("#search", "")
    tab.focus("#experiment")
    press("ArrowDown")
    expect(tab.locator("#list tbody tr")).to_have_count(8)


@pytest.mark.parametrize("size", [LAPTOP, PHONE], ids=["laptop", "phone"])
def test_the_first_screen_has_a_figure_and_sentences_that_lead_to_their_evidence(tab, size):
    tab.set_viewport_size(size)
    for part in (".lead svg", ".found li"):
        expect(tab.locator(part).first).to_be_in_viewport(ratio=1)
    tab.click(".found a:has-text('to know the answers')")
    expect(tab.locator("#knowledge h2")).to_be_in_viewport()


def test_search_covers_every_experiment_and_a_query_has_an_address(db, tab):
    tab.set_viewport_size(PHONE)
    tab.fill("#search", "the")
    expect(tab.locator("#elsewhere button")).to_have_text(re.compile("[1-8] in raw"))
    [(query_id,)] = db["raw"].sql("SELECT max(query_id) FROM queries").fetchall()
    tab.fill("#search", query_id)
    assert tab.input_value("#experiment") == "raw"
    tab.click("#list tbody tr")
    heading, address = tab.locator("#detail h3").first, tab.url
    expect(heading).to_be_in_viewport()
    tab.go_back()
    expect(heading).to_have_count(0)
    tab.goto("about:blank")
    tab.goto(address)
    expect(heading).to_have_text(query_id)
    expect(heading).to_be_in_viewport()


def test_on_a_phone_nothing_is_cut_off_and_figures_can_be_read(tab):
    tab.set_viewport_size(PHONE)
    tab.evaluate("document.querySelectorAll('.scroll').forEach(part => part.scrollLeft = 999)")
    names = tab.locator(".table:visible tbody:first-of-type tr:first-child th:visible")
    lefts = names.evaluate_all("all => all.map(each => each.getBoundingClientRect().left)")
    assert len(lefts) > 5 and 0 < min(lefts) <= max(lefts) < 20
    assert all(text.startswith(("full", "raw")) for text in names.all_inner_texts())
    assert tab.locator(".table .scroll").evaluate_all("all => all.some(each => each.scrollLeft)")
    tab.click("#list tbody tr")
    assert tab.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
    edges = "parts => parts.map(part => part.getBoundingClientRect().right)"
    assert max(tab.locator(".finding p, figure, .curves").evaluate_all(edges)) <= PHONE["width"]
    labels = tab.locator("figure:visible text").evaluate_all("""texts => texts.map(text => {
        const box = text.getBoundingClientRect();
        const frame = text.closest("svg").getBoundingClientRect();
        const size = parseFloat(getComputedStyle(text).fontSize) * frame.width / 324;
        return [size, box.left >= frame.left - 1 && box.right <= frame.right + 1, text.textContent];
    })""")
    assert len(labels) > 200 and min(size for size, *_ in labels) >= 11
    assert [text for _, is_inside, text in labels if not is_inside] == []


def test_the_dark_theme_recolours_the_figures_but_not_their_files(page, tab):
    def brightness(selector, part):
        colours = tab.locator(selector).evaluate_all(
            f"all => all.map(e => getComputedStyle(e).{part})"
        )
        return [np.mean([int(n) for n in re.findall(r"\d+", colour)[:3]]) for colour in colours]

    parts = (("#commitment text", "fill"), ('#commitment [style*="stroke: #"]', "stroke"))
    assert max(brightness(*parts[0])) < 60
    tab.emulate_media(color_scheme="dark")
    assert brightness("body", "backgroundColor")[0] < 40
    assert (
        max(brightness("#commitment figure:first-child svg > g > g:first-child path", "fill")) < 40
    )
    assert min(brightness(*parts[0])) > 200 and min(brightness(*parts[1])) > 120

    assert min(brightness('#commitment [style^="fill-opacity"]', "fill")) > 200  # Black bands.

    saved = {}
    for kind in ("CSV", "SVG", "LaTeX"):
        with tab.expect_download() as started:
            tab.locator(f"#commitment a:text-is('{kind}'):visible").first.press("Enter")
        [beside] = page.parent.glob(f"*/{started.value.suggested_filename}")
        saved[kind] = started.value.path().read_bytes(), beside.read_bytes()
    assert saved["CSV"][0] == saved["CSV"][1] and saved["LaTeX"][0] == saved["LaTeX"][1]
    styles = ([e.get("style") for e in ElementTree.fromstring(svg).iter()] for svg in saved["SVG"])
    assert next(styles) == next(styles)
