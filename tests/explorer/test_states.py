"""What the explorer shows of results that are missing or stale, and of work that is under way."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import browsing
import numpy as np
import pandas as pd
import pytest
import saes
import tiny
from playwright.sync_api import expect

import fcdb
from fcdb.terminal import progress_listener

pytestmark = pytest.mark.slow
VIEWS = ("", "texts", "text", "direction", "probe", "map", "sql")


def test_an_empty_database_says_how_to_fill_it_and_then_shows_a_running_ingest(
    new_tab, llama_folder, tmp_path
):
    db = fcdb.open(tmp_path / "none")
    has_committed, may_go_on = Event(), Event()

    def pause(*_):
        if db.experiments and db.sql("SELECT n_stored FROM experiments").fetchall()[0][0]:
            has_committed.set()
            may_go_on.wait(120)

    def ingest():
        progress_listener.set(pause)
        db.ingest(
            llama_folder, browsing.rows(200), name="growing", partition_tokens=128, quiet=True
        )

    with db.explore() as explorer, ThreadPoolExecutor(1) as pool:
        tab = new_tab(explorer)
        for view in VIEWS:
            assert "fcdb ingest --model" in tab.open(view).notes
        assert not db.path.exists()
        ingesting = pool.submit(ingest)
        try:
            assert has_committed.wait(120)
            assert "The ingest is running" in tab.open().notes
            n_stored = len(tab.open("texts").column("list", 1))
            assert 0 < n_stored < 200
            assert "is unfinished" in tab.open("direction").notes and tab.column("top", 1)
            assert "is unfinished" in tab.open("map").notes
            assert tab.open("text", query="t0").values("#lens .token")
            assert "is not stored yet" in tab.open("text", query="t199").notes
        finally:
            may_go_on.set()
        ingesting.result()
        assert tab.open().notes == "" and "200 of 200 stored" in tab.page.inner_text("main")
        assert tab.open("texts").click("#later").column("list", 1)[0] == "t50"


def test_stale_results_are_marked_with_the_command_that_renews_them(db, tab):
    shutil.copytree(db.path / "texts", db.path / "old")
    relabelled = pd.DataFrame({"id": ["t0", "t2"], "topic": "other"})
    db["old"].annotate(relabelled, replace=True, quiet=True)
    tab.open(experiment="old")
    assert "column_probes" in tab.texts(".stale a") and "features" in tab.texts(".current a")
    assert "fcdb probe old topic" in tab.notes
    assert "is stale" in tab.open("probe", experiment="old", probe="topic").notes
    tab.open("text", experiment="old", query="t3", colour="probe:topic")
    assert "fcdb probe old topic" in tab.notes and np.isnan(tab.values("#tokens .token")).all()
    tab.open("direction", experiment="old", of="probe:topic")
    assert "is stale" in tab.notes and not tab.page.locator("tbody tr, .histogram").count()
    assert tab.open("direction", experiment="old", of="probe:weight").notes == ""


def test_what_is_missing_names_its_command(db, tab, llama_folder, tmp_path):
    rows = browsing.rows(8)
    db.ingest(llama_folder, rows, name="thin", layers=1, tokens="last", quiet=True)
    tab.open("text", experiment="thin", query="t3", colour="surprisal")
    assert "--predictions" in tab.notes and "--sites q,k" in tab.notes
    assert tab.column("lens", 1) == ["1"] and tab.texts("#tokens .token")
    assert "fcdb probe thin COLUMN" in tab.open("probe", experiment="thin").notes
    assert "--tokens all" in tab.open("direction", experiment="thin").page.inner_text("#top")
    last = db["thin"].states().values[:, 0, 0, 0]
    np.testing.assert_allclose(tab.numbers("top", 2), np.sort(last)[::-1], rtol=6e-4)
    texts = {row["id"]: row["text"] for row in rows}
    for query, context in zip(tab.column("top", 1), tab.column("top", 3), strict=True):
        assert texts[query].endswith(context[-5:])
    assert tab.texts("#distribution b")[2] == "8"
    assert "Choose from pairs, texts, thin" in tab.open("map", experiment="<i>x").notes
    assert "no number '99'" in tab.open("direction", experiment="thin", number=99).notes

    # A token that the SAE did not encode has no value, which is not the same as 0.
    exp = db.ingest(llama_folder, rows, name="some", layers=1, quiet=True)
    exp.encode(saes.saelens(tmp_path), name="s", where="query_id = 't2'", centre=False, force=True)
    for query, has_values in (("t2", True), ("t3", False)):
        tab.open("text", experiment="some", query=query, colour="feature:s", number=1)
        assert np.isfinite(tab.values("#tokens .text .token")).any() == has_values


def test_samples_an_encoder_and_imported_states_have_every_view(db, tab, llama_folder):
    options = {"samples": 2, "max_new_tokens": 4, "temperature": 1.0, "quiet": True}
    sampled = db.generate(llama_folder, browsing.rows(6), name="sampled", **options)
    model, tokenizer = tiny.make_encoder("bert")
    db.ingest(model, browsing.rows(6), tokenizer=tokenizer, name="encoder", sites="resid,q,k")
    states = np.random.default_rng(0).normal(size=(6, 5)).astype("f4")
    db.import_activations(states, browsing.rows(6), name="imported", layers=[2], quiet=True)
    for name in ("encoder", "imported", "sampled"):
        for view in ("direction", "map", "text"):
            tab.open(view, experiment=name, **{"query": "t3"} if view == "text" else {})
            assert tab.page.is_hidden("#stopped") and not tab.page.locator("#problem").count()
            assert tab.page.locator("circle, .histogram, .token").count()
    assert tab.texts("#tokens h3") == ["sample_0", "sample_1"]
    [(response,)] = sampled.sql(
        "SELECT response FROM responses WHERE query_id = 't3' LIMIT 1"
    ).fetchall()
    assert "t3" in tab.open("texts", experiment="sampled", search=response).column("list", 1)


def test_awkward_columns_and_a_long_text(db, tab):
    model, tokenizer = tiny.make_model(max_position_embeddings=4096, num_hidden_layers=1)
    rows = [
        row | {"run": "ab"[n % 2], "position": n % 3, "weight": row["weight"] if n else np.inf}
        for n, row in enumerate(browsing.rows(20))
    ]
    rows[0]["text"] = "the " * 2100
    exp = db.ingest(model, rows, tokenizer=tokenizer, name="odd", quiet=True)
    states = exp.token_states(1).isel(unit=0).compute()
    later = states[states["position"] > 0]
    scores = pd.Series(later.values, later["query_id"].values)
    labels = pd.DataFrame(rows).set_index("id").loc[scores.index]
    for column in ("topic", "run", "position"):
        tab.open("direction", experiment="odd", by=f"queries.{column}")
        means = scores.groupby(labels[column].astype(str).to_numpy()).mean()
        np.testing.assert_allclose(tab.numbers("means", 2), means[tab.column("means", 1)], 6e-4)
    tab.open("direction", experiment="odd", by="queries.weight")
    assert sum(tab.numbers("means", 4)) == len(scores)
    assert tab.open("map", experiment="odd", by="queries.run").texts(".legend span") == [" a", " b"]
    tab.open("text", experiment="odd", query="t0")
    assert tab.page.get_attribute("#tokens .chosen", "id") == "token-0-1999"
    assert tab.click("#tokens a:text('Later')").texts(".reading")[0].startswith("Position 2000")
    assert tab.column("lens", 1) == ["1", "0"] and "Error" not in tab.notes


def test_long_work_shows_progress_and_is_cancelled(tab):
    endless = "SELECT sum(hash(range)) FROM range(10000000000000)"
    tab.open("sql", statement="SELECT 1")
    for cancel in (lambda: tab.page.click("#cancel"), lambda: tab.page.keyboard.press("Escape")):
        tab.page.fill("#choose-statement", endless)
        tab.page.click("#submit")
        expect(tab.page.locator("#working progress")).to_be_visible()
        cancel()
        assert "Cancelled" in tab.settled().notes and not tab.page.locator("#rows").count()
        assert tab.enter("statement", "SELECT 6 * 7").column("rows", 1) == ["42"]


def test_the_dark_theme_and_a_notebooks_frame(db, tab, new_tab):
    tab.page.emulate_media(color_scheme="dark")
    tab.open("probe", experiment="texts")
    colour = "(part, name) => getComputedStyle(part)[name].match(/\\d+/g).slice(0, 3).map(Number)"
    assert max(tab.page.locator("body").evaluate(colour, "backgroundColor")) < 40
    assert min(tab.page.locator("#curve text").first.evaluate(colour, "fill")) > 200
    in_notebook = db["texts"].explore()
    assert in_notebook.url.split("/")[2] == tab.explorer.url.split("/")[2]
    notebook = new_tab(in_notebook).page
    notebook.set_content(in_notebook._repr_html_())
    expect(notebook.frame_locator("iframe").locator("#list tbody tr")).to_have_count(40)
