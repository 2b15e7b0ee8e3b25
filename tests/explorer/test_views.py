"""Each view in Chromium, by mouse and by keyboard, with its numbers against the API's."""

import numpy as np
import pandas as pd
import pytest
from browsing import HOSTILE, HOSTILE_COLUMN, HOSTILE_ID, rows
from playwright.sync_api import expect
from scipy.special import softmax

pytestmark = pytest.mark.slow
ROWS = pd.DataFrame(rows()).set_index("id")


@pytest.fixture(
    params=[
        ("mouse", 1440),
        ("keyboard", 390),
        pytest.param(("mouse", 390), marks=pytest.mark.exhaustive),
        pytest.param(("keyboard", 1440), marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
def tab(request, new_tab, explorer):
    return new_tab(explorer, *request.param)


def assert_shown(shown, expected):
    """The page gives four significant digits."""
    np.testing.assert_allclose(shown, np.asarray(expected, float), rtol=6e-4, atol=1e-6)


def test_the_overview_leads_to_the_texts_which_are_searched_and_filtered(db, tab):
    tab.open()
    assert tab.texts("main h2") == ["pairs", "texts", "The same in Python"]
    info = tab.python()["info"]
    assert tab.texts("#experiment-1 .current a") == list(db["texts"].info()["results"])
    assert f"{info['n_stored']} of 40 stored" in tab.page.inner_text("#experiment-1")
    assert "the MLP's neurons (mlp_act)" in tab.column("experiment-1", 1)

    tab.click("#experiment-1 a:text('Its texts')")
    assert tab.column("list", 1) == list(ROWS.index)
    tab.enter("search", "COURT money")
    found = ROWS[ROWS.text.str.contains("court") & (ROWS.topic == "money")]
    assert tab.column("list", 1) == list(found.index) and len(found) > 3
    tab.enter("where", "weight > 0")
    wanted = list(found.index[found.weight > 0])
    assert tab.column("list", 1) == wanted == list(tab.python()["rows"].query_id)
    tab.page.go_back()
    assert tab.settled().column("list", 1) == list(found.index)
    assert tab.page.input_value("#choose-where") == ""

    tab.enter("search", "'\"; DROP").click("#list tbody a")
    assert tab.arguments["query"] == HOSTILE_ID == tab.page.inner_text("h1")
    assert HOSTILE.replace("\x1b", r"\x1b") in tab.page.text_content("#tokens .text")


def test_a_texts_colours_lens_and_attention(db, tab):
    exp, tokens = db["texts"], "#tokens .text .token"
    run = exp.run("t3")
    tab.open("text", experiment="texts", query="t3")
    assert tab.texts(tokens) == list(run.text.values)
    logprobs = np.log(softmax(exp.lens(run.hidden.sel(layer=3)).values, axis=-1))
    surprisal = -logprobs[np.arange(len(logprobs) - 1), run.token_id.values[1:]]
    assert_shown(tab.values(tokens), [np.nan, *surprisal])

    tab.choose("colour", "probe:topic").choose("layer", 1)
    assert_shown(tab.values(tokens), exp.load_probe("topic", 1).score(run.hidden.sel(layer=1)))
    tab.choose("colour", "unit:mlp_act").enter("number", 7)
    neuron = run.mlp_act.sel(layer=1).values[:, 7]
    assert_shown(tab.values(tokens), neuron)
    assert_shown(tab.python()["coloured"].value, neuron)
    strongest = tab.page.locator(tokens).nth(1 + int(abs(neuron[1:]).argmax()))
    assert "--strength: 1.000" in strongest.get_attribute("style")
    tab.choose("colour", "feature:tiny")
    stored = exp.sql("FROM features WHERE query_id = 't3' AND feature = 7").df()
    active = stored.set_index("position").value.reindex(range(len(neuron)), fill_value=0)
    assert_shown(tab.values(tokens), active)
    tab.choose("colour", "queries.topic")
    assert set(tab.titles(tokens)) == {ROWS.topic["t3"]}

    tab.click("#token-0-4").choose("block", 2).choose("head", 1)
    assert "chosen" in tab.page.get_attribute("#token-0-4", "class")
    chances = softmax(exp.lens(run.hidden.isel(token=4)).values, axis=-1)
    assert_shown(tab.values("#lens .token"), np.sort(chances)[::-1, :-4:-1].ravel())
    weights = exp.attention("t3", layers=2, heads=1).values[0, 0]
    assert_shown(tab.values("#attention .token"), weights[4, :5])
    assert tab.notes == ""


def test_runs_appear_side_by_side_and_an_address_can_be_shared(db, tab, new_tab):
    tab.open("text", experiment="pairs", query="alike")
    assert tab.texts("#tokens h3") == ["correct", "incorrect"]
    tab.click("input[value=contrast]").choose("colour", "unit:resid")
    runs = ["correct", "incorrect", "contrast"]
    assert tab.texts("#tokens h3") == runs
    states = [db["pairs"].run("alike", run).hidden for run in runs]
    expected = np.concatenate([each.sel(layer=2).values[:, 0] for each in states])
    assert_shown(tab.values("#tokens .text .token"), expected)
    if tab.page.viewport_size["width"] > 1000:
        assert len({run.bounding_box()["y"] for run in tab.page.locator("#tokens .run").all()}) == 1
    other = new_tab(tab.explorer)
    other.page.goto(tab.page.url)
    assert other.settled().texts("main") == tab.texts("main")


def test_a_neuron_a_feature_and_a_direction(db, tab):
    exp = db["texts"]
    tab.open("direction", experiment="texts").choose("of", "unit:mlp_act").choose("layer", 1)
    tab.enter("number", 5)
    states = exp.token_states(1, site="mlp_act").isel(unit=5).compute()
    scores = states.to_dataframe().query("position > 0")
    best = scores.sort_values("states", ascending=False).drop_duplicates("query_id").head(20)
    assert_shown(tab.numbers("top", 2), best.states)
    assert tab.texts("#top mark") == list(best.text)
    promoted = exp.promoted_tokens(unit=5, site="mlp_act", layer=1)
    np.testing.assert_allclose(tab.numbers("promoted", 2), promoted.logit, rtol=6e-3)
    assert_shown(
        [float(text) for text in tab.texts("#distribution b")],
        [scores.states.mean(), scores.states.std(), len(scores)],
    )
    assert tab.values(".histogram div") == list(np.histogram(scores.states, 40)[0])
    tab.choose("by", f"queries.{HOSTILE_COLUMN}")
    means = scores.groupby(HOSTILE_COLUMN).states.mean()[tab.column("means", 1)]
    assert_shown(tab.numbers("means", 2), means)
    assert_shown(tab.python()["means"]["mean"][means.index], means)

    tab.choose("of", "feature:tiny")
    assert_shown(tab.numbers("top", 2), exp.top("feature:tiny:5", one_per_query=True).score)
    [(total,)] = exp.sql(
        "SELECT sum(value) FROM features WHERE feature = 5 AND position > 0"
    ).fetchall()
    assert_shown(float(tab.texts("#distribution b")[0]), total / len(scores))

    tab.choose("of", "named:resid").enter("direction", "mean_difference:topic=money")
    found = exp.top("mean_difference:topic=money", layer=1, one_per_query=True)
    assert_shown(tab.numbers("top", 2), found.score)
    tab.click("#top tbody a")
    assert_shown(float(tab.texts(".reading b")[0]), found.score[0])


def test_a_probes_curve_and_mistakes(db, tab):
    exp = db["texts"]
    tab.open("probe", experiment="texts").choose("probe", "topic").click("#layer-3")
    scores = exp.sql("FROM column_probes WHERE probe = 'topic' ORDER BY layer").df()
    np.testing.assert_allclose(tab.numbers("curve", 2), scores.score, atol=6e-4)
    np.testing.assert_allclose(tab.numbers("curve", 4), scores.baseline, atol=6e-4)
    assert {"Probe", "Baseline: weight"} <= set(tab.texts("#curve svg text"))
    held_out = exp.sql("FROM probe_predictions WHERE probe = 'topic' AND layer = 3").df()
    wrong = held_out[held_out.predicted_class != ROWS.topic[held_out.query_id].to_numpy()]
    wrong = wrong.sort_values("score", key=abs, ascending=False)
    assert tab.column("mistakes", 1) == list(wrong.query_id)[:20] and len(wrong) > 3
    assert tab.column("mistakes", 2) == list(ROWS.topic[wrong.query_id])[:20]
    assert_shown(tab.numbers("mistakes", 4), wrong.score[:20])

    tab.choose("probe", "weight")
    errors = np.abs(np.subtract(tab.numbers("mistakes", 2), tab.numbers("mistakes", 3)))
    assert (np.diff(errors) < 2e-3).all() and "no layer '3'" in tab.notes
    tab.choose("probe", "kind").click("#curve small a")
    assert tab.page.inner_text("h1").startswith("Probe kind=a")


def test_the_map_and_a_points_neighbours(db, tab):
    exp = db["texts"]
    tab.open("map", experiment="texts").choose("layer", 3).choose("by", "queries.weight")
    assert tab.page.locator("#map .ramp").count() == 1
    tab.choose("by", "queries.topic")
    states = exp.states("mean").sel(layer=3).squeeze("run").to_pandas()
    left, lengths, _ = np.linalg.svd(states - states.mean(), full_matrices=False)
    points = tab.page.locator("#map > svg circle").evaluate_all(
        "all => all.map(c => [c.textContent, parseFloat(c.getAttribute('cx')), "
        "c.getAttribute('style')])"
    )
    ids = [title.partition(", text: ")[0] for title, *_ in points]
    across = pd.Series([x for _, x, _ in points], ids)[states.index]
    assert abs(np.corrcoef(across, left[:, 0])[0, 1]) > 0.9999
    assert tab.texts("#map small b")[1] == f"{lengths[0] ** 2 / (lengths**2).sum():.1%}"
    assert len({(ROWS.topic[id], style) for id, (*_, style) in zip(ids, points, strict=True)}) == 2

    tab.click("#map > svg circle:last-of-type")  # It is drawn over the others.
    assert tab.arguments["query"] == ids[-1]
    near = exp.neighbours(ids[-1], 3, 8, readout="mean", centred=True)
    assert tab.column("neighbours", 1) == list(near.query_id)
    np.testing.assert_allclose(tab.numbers("neighbours", 2), near.similarity, atol=6e-4)
    expect(tab.page.locator("#map .chosen")).to_be_focused()
    assert tab.click("#chosen-text").page.inner_text("h1") == ids[-1]


def test_the_console_and_its_links(db, tab):
    tab.open().click("nav a:text('SQL')")
    assert "tokens" in tab.column("rows", 1)
    statement = """
        SELECT experiment, query_id, position, value, NULL AS "<b id=x>", '<img src=x>'
        FROM features ORDER BY value DESC LIMIT 3"""
    tab.enter("statement", statement, "Control+Enter")
    wanted = db.sql(statement).df()
    assert_shown(tab.numbers("rows", 4), wanted.value)
    assert tab.column("rows", 5) == ["NULL"] * 3 and tab.column("rows", 6) == ["<img src=x>"] * 3
    assert tab.python()["rows"].df().equals(wanted)
    tab.click("#rows tbody a")
    assert tab.page.inner_text("h1") == wanted.query_id[0]
    assert tab.page.get_attribute("#tokens .chosen", "id") == f"token-0-{wanted.position[0]}"
    tab.page.go_back()
    assert tab.settled().page.input_value("#choose-statement").strip() == statement.strip()
    tab.enter("statement", "FROM range(5000)", "Control+Enter")
    assert tab.numbers("rows", 1) == list(range(1000))
    assert tab.page.inner_text("#count").startswith("The first 1,000 rows")
