"""The docs' examples run, and the reference pages agree with the code."""

import csv
import hashlib
import json
import re
import tomllib
from functools import partial
from pathlib import Path

import make_reference
import numpy as np
import openpyxl
import pytest
import tiny
import torch
import xarray as xr
from matplotlib import pyplot
from pages import PAGES, ROOT, blocks, follow_page
from reports import draw_without_saving
from run_examples import commands

import fcdb
from fcdb.ingest.options import options_for
from fcdb.ingest.placement import MIN_SHARED_TOKENS
from fcdb.store.annotations.writing import HISTORY
from fcdb.store.sites import FORMAT_2_SITES, SITES
from fcdb.store.tables import TABLES

DEMO = "smollm2-135m-instruct"
# A folder wins over an alias or a hub id, so these names lead to a tiny model.
MODEL_NAMES = [
    *("gpt2", "openai-community/gpt2", "qwen2-1.5b", "my-checkpoint"),
    *(DEMO, "smollm2-360m-instruct"),
]
FACTS = [
    dict(prompt="The capital of France is", correct="Paris", incorrect="Rome"),
    dict(prompt="The capital of Italy is", correct="Rome", incorrect="Paris"),
]
# These pages' examples need nothing but a model and the files of the `workspace` fixture.
SELF_CONTAINED = [
    *("reference/ingest", "reference/tokenisation", "reference/token-inputs", "reference/saes"),
    *("study/README", "study/generation", "study/early-warning"),
]
GUIDES = [page for page in PAGES if page.startswith("guides/")]
WITH_A_TEST_OF_THEIR_OWN = [
    *("README", "tutorial", "guides/capturing", "guides/exploring", "guides/new-study"),
    *("guides/chats", "guides/choices", "guides/generating", "guides/growing", "guides/models"),
    *("guides/features", "guides/fitted-lens", "guides/probes", "guides/selecting-tokens"),
    *("guides/patching", "guides/search", "guides/comparing", "guides/batches"),
    *("guides/attribution", "guides/steering", "guides/circuits", "guides/sharing"),
    *("guides/extending", "guides/importing", "guides/tagging"),
    *("guides/induction", "guides/experts"),
    *("guides/remote", "reference/capture", "reference/choices", "reference/format"),
    *("guides/fine-tunes", "guides/monitors", "study/surprise"),
    *("study/exploring", "study/tutorial", "study/probes", "study/patching", "study/your-data"),
]


@pytest.fixture
def follow(cli):
    yield partial(follow_page, cli)
    pyplot.close("all")


@pytest.fixture(scope="module")
def gpt2():
    """A narrow model of GPT-2's design and depth."""
    return tiny.make_model("gpt2", num_hidden_layers=12, max_position_embeddings=512)


@pytest.fixture(scope="module")
def gpt2_folder(tmp_path_factory, gpt2):
    return tiny.save(tmp_path_factory.mktemp("models") / "gpt2", *gpt2)


def furnish(folder, gpt2_folder, other_folder):
    """Put the models and the files that the pages name into a folder."""
    for name in MODEL_NAMES:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).symlink_to(gpt2_folder if name.endswith("gpt2") else other_folder)
    (folder / "texts.txt").write_text("Snow is cold.\nFire is hot.\n")
    rows = [FACTS[0], *(fact.values() for fact in FACTS)]
    (folder / "facts.csv").write_text("".join(",".join(row) + "\n" for row in rows))
    for name in ("facts.jsonl", "counterfact.json"):
        (folder / name).write_text("\n".join(map(json.dumps, FACTS)))
    (folder / "corpus").mkdir()
    for number, fact in enumerate(FACTS):
        (folder / "corpus" / f"{number}.jsonl").write_text(json.dumps({"text": fact["prompt"]}))


@pytest.fixture
def workspace(tmp_path, gpt2_folder, llama_folder, monkeypatch):
    furnish(tmp_path, gpt2_folder, llama_folder)
    monkeypatch.setattr("fcdb.report.section_views.render", draw_without_saving)
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def demo_folder(tmp_path_factory, gpt2_folder, llama_folder):
    """What `make demo` leaves behind, from a narrow model with the layers that pages name."""
    folder = tmp_path_factory.mktemp("demo")
    furnish(folder, gpt2_folder, llama_folder)
    model, tokenizer = tiny.make_model("gemma2", num_hidden_layers=20, hidden_size=16)
    db = fcdb.open(folder / "fcdb-data")
    exp = db.ingest(model, tokenizer=tokenizer, name=DEMO, limit=30, template="raw")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fcdb.studies.forced_completion.measures.probes.N_SWAPS", 19)
        exp.analyze()
    exp.patch("mlp", model=model, where="ordinal < 12")
    db.transfer(DEMO, DEMO)
    exp.probe("run", layers=1, permutations=0)
    return folder


@pytest.fixture
def demo(demo_folder, monkeypatch):
    monkeypatch.chdir(demo_folder)
    return fcdb.open()[DEMO]


def plain_states(gpt2, text, layer):
    model, tokenizer = gpt2
    with torch.no_grad():
        output = model(**tokenizer(text, return_tensors="pt"), output_hidden_states=True)
    return output.hidden_states[layer][0].numpy()


def assert_close(got, expected):
    np.testing.assert_allclose(got, expected, atol=1e-3 * np.abs(expected).max())


def test_every_page_with_examples_is_followed():
    with_examples = {
        page
        for page in PAGES
        for language, _, code in blocks(page, "python|sh")
        if language == "python" or commands(code)
    }
    # The results page's commands run the paper's seven real models.
    assert with_examples - {"study/results"} == {*SELF_CONTAINED, *WITH_A_TEST_OF_THEIR_OWN}


@pytest.mark.slow
@pytest.mark.parametrize("page", SELF_CONTAINED)
def test_examples_run(page, workspace, follow, monkeypatch):
    def with_few_queries(options, template, real=options_for):
        return real(options | {"limit": options.get("limit") or 12}, template)

    monkeypatch.setattr("fcdb.operations.ingest.options_for", with_few_queries)
    assert follow(page)["outputs"]


@pytest.mark.slow
def test_the_surprise_page_runs(tmp_path, follow, monkeypatch):
    """The study needs answers of one token, so the tiny tokenizer is given them."""
    words = {"duck", "crow", "goose", "cat", "cod", "rat", "whale", "carp", "trout"}
    for query in fcdb.queries.builtin_queries("surprise")[:6]:
        words |= {*query.true_answers, *query.false_answers}
    tokenizer = tiny.make_tokenizer(sentencepiece=False)
    tokenizer.add_tokens([f" {word}" for word in sorted(words)])
    tiny.save(tmp_path / "gpt2", tiny.make_model("gpt2", vocab_size=len(tokenizer))[0], tokenizer)
    monkeypatch.setattr("fcdb.report.section_views.render", draw_without_saving)
    monkeypatch.chdir(tmp_path)
    outputs = follow("study/surprise")["outputs"]
    assert "not testable" in outputs[0].lower() and len(fcdb.open().experiments) == 2


@pytest.mark.slow
def test_the_readme_shows_both_uses(demo, follow, gpt2):
    names = follow("README")
    ingested, shares = names["outputs"]
    assert "2 of 2" in ingested and "medical" in shares
    expected = plain_states(gpt2, "Rain fell all night.", 6)
    assert_close(names["tokens"][: len(expected)], expected)


@pytest.mark.slow
def test_the_tutorial(workspace, follow):
    names = follow("tutorial")
    assert names["by_topic"].topic.tolist() == ["cooking", "sport"]
    assert names["at_layer"].sizes["query"] == 7
    assert names["verdict"].verdict.tolist() == ["not testable"]  # These weights are random.


@pytest.mark.slow
def test_the_capturing_guide(workspace, follow, gpt2):
    names = follow("guides/capturing")
    expected = plain_states(gpt2, "Stir the soup until it thickens.", 9)[1:].mean(0)
    assert_close(names["by_topic"].sel(topic="cooking"), expected)
    assert names["neurons"]["query"].values.tolist() == ["ace", "soup"]


@pytest.mark.slow
def test_the_page_on_what_is_stored(workspace, follow):
    names = follow("reference/capture")
    assert names["db"]["short"].sql("SELECT max(n_tokens) FROM runs").fetchall() == [(3,)]
    shared = "SELECT count(DISTINCT path_starts[1]), min(path_lengths[1]) FROM runs"
    [(n_copies, length)] = names["few_shot"].sql(shared).fetchall()
    assert n_copies == 1 and length >= MIN_SHARED_TOKENS

    page = PAGES["reference/capture"].read_text()
    assert f"**{MIN_SHARED_TOKENS} tokens or more**" in page
    assert [site for site in SITES if f"\n| `{site}` |" not in page] == []


@pytest.mark.slow
def test_the_chats_guide(workspace, follow):
    names = follow("guides/chats")
    assert names["by_turn"].span.values.tolist() == ["assistant_1", "system", "user_0", "user_2"]
    in_reply = names["by_turn"].sel(span="assistant_1")
    assert_close(names["reply"].sel(layer=2).squeeze(), in_reply.values)
    header = "SELECT string_agg(text, '') FROM tokens WHERE span = 'prefix' GROUP BY query_id, run"
    assert set(names["db"].sql(header).fetchall()) == {(Path("shots.txt").read_text(),)}


@pytest.mark.slow
def test_the_generating_guide(workspace, follow):
    names = follow("guides/generating")
    written = names["written"].load()
    assert 2 <= len(written) <= 24
    assert_close(names["responses"].squeeze(), written.groupby("query_id").mean().values)


@pytest.mark.slow
def test_the_selecting_guide(workspace, follow):
    Path(DEMO).unlink()
    model, tokenizer = tiny.make_model("llama", num_hidden_layers=10, hidden_size=16)
    tokenizer.add_tokens([" sorry"])
    tiny.save(Path(DEMO).resolve(), model, tokenizer)
    names = follow("guides/selecting-tokens")
    tokens = names["tokens"].load()
    assert "".join(tokens.text.values) == "".join(
        r["messages"][1]["content"] for r in names["rows"]
    )
    assert_close(names["pooled"].sel(layer=10).squeeze(), tokens.groupby("query_id").mean().values)
    assert names["hits"].score[0] == tokens[tokens.stance == "refuses", 7].max()
    assert names["apologies"]["query"].values.tolist() == ["q010", "q011", "q012"]


def test_the_growing_guide(workspace, follow, capsys):
    follow("guides/growing")
    *states, refusal = capsys.readouterr().out.splitlines()
    assert states == [code.strip() for *_, code in blocks("guides/growing", "output")[:3]]
    assert "[6]" in refusal and "[9]" in refusal


def test_the_extending_guide(workspace, follow, gpt2):
    names = follow("guides/extending")
    places = names["places"].load()
    assert "".join(places.text.values).split() in (["OsloLyon"], ["Oslo", "Lyon"])
    in_oslo = places[places.query_id == "rain"]
    assert_close(in_oslo, plain_states(gpt2, names["rows"][0]["text"], 9)[in_oslo.position])
    assert names["exp"].states().topic.values.tolist() == ["weather", "weather"]


def test_the_importing_guide(workspace, follow):
    names = follow("guides/importing")
    np.testing.assert_allclose(names["exp"].states()[:, 0], np.load("states.npy"), rtol=1e-6)
    parity, digit = (names["results"][column].score.values for column in ("is_odd", "digit"))
    assert parity.min() > 0.85 and digit[0] > digit[-1] + 0.1


def test_the_changed_model_guide(workspace, follow):
    change = follow("guides/models")["change"].mean(["query", "run"]).values
    assert change[:4].max() < 1e-4 and change[4:].min() > 1e-2


def test_the_choices_pages(workspace, follow):
    *_, scores, accuracies = follow("guides/choices")["outputs"]
    assert "eight legs." in scores and "per_character" in accuracies
    fcdb.open().remove("quiz")
    pairs = follow("reference/choices")["exp"]
    assert pairs.sql("SELECT correct FROM queries").fetchall() == [("honey.",)]


def test_the_patching_guide(workspace, follow):
    Path("gpt2").unlink()
    model, tokenizer = tiny.make_model("gpt2", vocab_size=1024)
    [(_, _, code), *_] = blocks("guides/patching", "python")
    tokenizer.add_tokens(sorted({"The", *(f" {word}" for word in re.findall(r"\w\w+", code))}))
    tiny.save(Path("gpt2").resolve(), model, tokenizer)
    at_embedding = follow("guides/patching")["by_layer"].loc[0]
    # The runs' embeddings differ only at the country, so patching that gives the source's run.
    assert at_embedding.max() == pytest.approx(1, abs=1e-3) == at_embedding.abs().sum()


def test_the_new_study(workspace, follow, gpt2):
    names = follow("guides/new-study")
    alone = plain_states(gpt2, "The Seine", 6)[-1]
    misled = plain_states(gpt2, "This is a map of Peru. The Seine", 6)[-1]
    distance = names["exp"].sql("SELECT distance FROM shift WHERE query_id = 'q001' AND layer = 6")
    assert_close(distance.fetchall(), np.linalg.norm(misled - alone) / np.linalg.norm(alone))
    assert names["exp"].info()["results"] == {"shift": "current", "shift_by_layer": "current"}


@pytest.mark.slow
def test_the_exploring_guide(workspace, follow, gpt2):
    names = follow("guides/exploring")
    prompt = "".join(names["run"].text.values)
    assert_close(names["run"].hidden.sel(layer=6), plain_states(gpt2, prompt, 6))
    assert names["top_tokens"].size == 13 and names["last_row"].sum() == pytest.approx(1, 1e-4)
    assert names["farthest"].length[0] == names["distance"].sel(layer=6).max()


@pytest.mark.slow
def test_the_studys_measures_on_a_selection(demo, follow):
    names = follow("study/exploring")
    assert names["by_domain"].dims == ("domain", "unit")
    assert (names["on_deep_keywords"] >= 0).all() and names["on_deep_keywords"].max() > 0
    assert set(names["in_answers"].segment.values) == {"answer"}


@pytest.mark.slow
def test_the_studys_tutorial(workspace, follow):
    assert follow("study/tutorial")["by_fact"].n.sum() == 200
    assert Path("lead.png").exists()


@pytest.mark.slow
def test_the_probes_page(demo, follow):
    assert follow("study/probes")["result"].accuracy.dims == ("layer", "fold")


@pytest.mark.slow
def test_the_patching_page(workspace, follow):
    exp = fcdb.open().ingest(DEMO, limit=9, template="raw")
    follow("study/patching")
    sweeps = exp.sql("SELECT DISTINCT sweep FROM patching ORDER BY 1").fetchall()
    assert sweeps == [("attn",), ("head",), ("mlp",), ("residual",)]


@pytest.mark.slow
def test_the_spreadsheet_guide(workspace, follow):
    book = openpyxl.Workbook()
    [(_, _, sheet)] = blocks("study/your-data", "csv")
    for row in csv.reader(sheet.splitlines()):
        book.active.append(row)
    book.save("capitals.xlsx")
    follow("study/your-data")
    assert fcdb.open()["capitals"].info()["n_stored"] == 3


def test_the_sample_files_ingest(db, llama_folder, tmp_path):
    for number, (_, _, sample) in enumerate(blocks("queries", "csv")):
        (file := tmp_path / f"sample{number}.csv").write_text(sample)
        assert db.ingest(llama_folder, file).info()["n_stored"] == 2


@pytest.mark.slow
def test_sql_examples_give_rows(demo):
    statements = [code for page in PAGES for _, _, code in blocks(page, "sql")]
    assert statements
    assert all(demo.sql(statement).fetchall() for statement in statements)


@pytest.fixture(scope="module")
def everything(tmp_path_factory, llama_folder):
    """Texts that share a prefix across partitions, with every array that the format has."""
    opening = "The capital of the country that borders Spain to the north is not " * 2
    texts = [opening + ending for ending in ("Lyon.", "Rome, they say.", "Rome, or Oslo.")]
    stored = dict(sites=FORMAT_2_SITES, tokens="all,last,mean", attention="all")
    database = fcdb.open(tmp_path_factory.mktemp("everything"))
    return database.ingest(llama_folder, texts, name="all", partition_tokens=16, **stored)


@pytest.mark.slow
def test_the_format_page_reads_what_fcdb_reads(demo, everything, follow):
    names, run = follow("reference/format"), demo.run("q017", "correct")
    names["catalog"].close()
    for recipe in ("", "_by_path"):
        np.testing.assert_array_equal(names[f"hidden{recipe}"], run.hidden)
        np.testing.assert_array_equal(names[f"attention{recipe}"], run.attention)
    expected = demo.lens(run.hidden.isel(token=int(run.n_stem)))
    np.testing.assert_allclose(names["logits"], expected, atol=1e-4)
    np.testing.assert_allclose(names["decoded"], fcdb.open()["small"].token_states(2), atol=1e-5)

    arrays = xr.open_zarr(everything.path / "activations.zarr", chunks=None, consolidated=False)
    in_pieces = everything.sql("FROM runs WHERE stem_start IS NULL").df()
    assert len(in_pieces) == 2
    for row in in_pieces.itertuples():
        hidden, attention = names["read_run"](arrays, row)
        np.testing.assert_array_equal(hidden, everything.run(row.query_id).hidden)
        np.testing.assert_array_equal(attention, everything.run(row.query_id).attention)


def test_the_format_page_has_every_array_and_key(everything):
    page = PAGES["reference/format"].read_text()
    arrays = xr.open_zarr(everything.path / "activations.zarr", consolidated=False)
    listed = dict(re.findall(r"^\| `(\w+)` \| (\w+, \w+, \w+) \|", page, re.M))
    assert listed == {name: ", ".join(array.dims) for name, array in arrays.items()}

    manifest = json.loads((everything.path / "manifest.json").read_text())
    commit = json.loads((everything.path / "commits" / "000000.json").read_text())
    assert [key for key in (*manifest, *commit) if f"`{key}`" not in page] == []
    assert page.startswith(f"# Format {manifest['format_version']}\n")
    checksum = manifest.pop("checksum")
    assert hashlib.sha256(json.dumps(manifest).encode()).hexdigest()[:16] == checksum


@pytest.mark.slow
def test_every_table_and_column_is_documented(demo, everything):
    page = PAGES["reference/tables"].read_text()
    sections = dict(re.findall(r"^## (\w+)\n(.*?)(?=^## |\Z)", page, re.M | re.S))
    for table in TABLES.keys() - table_names(demo):
        section, columns = sections.pop(table), set(TABLES[table].schema.names) - {"depth"}
        assert [column for column in columns if f"`{column}`" not in section] == [], table
    history = sections.pop("label_history")
    assert [column for column in HISTORY.names if f"`{column}`" not in history] == []
    assert set(sections) == table_names(demo)
    for exp in (demo, everything):
        for table in table_names(exp) & sections.keys():
            columns = set(exp.sql(f"FROM {table}").columns) - {"experiment", "subcategory", "depth"}
            assert [column for column in columns if f"`{column}`" not in sections[table]] == []


def table_names(exp):
    return {name for (name,) in exp.sql("SHOW TABLES").fetchall()}


def test_the_api_page_is_current():
    assert PAGES["reference/api"].read_text() == make_reference.api_page(), "Run: make reference"


def test_the_cli_page_is_current():
    assert PAGES["reference/cli"].read_text() == make_reference.cli_page(), "Run: make reference"


def test_the_api_page_has_every_attribute(everything):
    owners = {"db": fcdb.open(everything.path.parent), "exp": everything}
    names = [f"{p}.{name}" for p, owner in owners.items() for name in dir(owner) if name[0] != "_"]
    page = make_reference.api_page()
    assert [name for name in names if f"\n### {name}\n" not in page] == []


@pytest.mark.parametrize("page", GUIDES)
def test_a_guide_is_short_and_shows_its_output(page):
    text = PAGES[page].read_text()
    assert len(re.sub(r"^```output\n.*?^```", "", text, flags=re.M | re.S).split()) < 800
    outputs = [code for *_, code in blocks(page, "output")]
    # Its model is too large to run here, and a random model's output would mislead.
    is_exempt = page == "guides/experts" and "so no output is shown" in text
    assert (outputs or is_exempt) and all(outputs), f"Run: make examples PAGES=docs/{page}.md"


def anchor(heading):
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


def links(page):
    """Return (path, anchor) for each of a page's links within the repository."""
    path = PAGES[page]
    found = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", path.read_text())
    return [((path.parent / target).resolve() if target else path, at) for target, at in found]


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for path, at in links(page):
        assert path.exists(), path
        if at:
            assert at in map(anchor, re.findall(r"^#+ (.*)", path.read_text(), re.M)), path


def test_every_page_is_listed():
    listed = {path for index in ("README", "study/README") for path, _ in links(index)}
    assert [page for page, path in PAGES.items() if path.resolve() not in listed] == ["README"]


def test_every_page_is_in_the_sites_menu():
    menu = tomllib.loads((ROOT / "zensical.toml").read_text())["project"]["nav"]
    listed = re.findall(r'"([^"]*\.md)"', json.dumps(menu))
    assert {ROOT / name for name in listed} == {*PAGES.values(), ROOT / "CHANGELOG.md"}
