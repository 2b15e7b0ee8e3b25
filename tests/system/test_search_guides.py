"""The examples of the guides to search, comparisons and batches run, on tiny models."""

from pathlib import Path

import numpy as np
import pytest
import scanned
import tiny
from matplotlib import pyplot
from pages import blocks, follow_page
from plain_predictions import assert_divergences

pytestmark = pytest.mark.slow


@pytest.fixture
def follow(tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    tiny.save(tmp_path / "gpt2", *tiny.make_model("gpt2", num_hidden_layers=7))

    def run(page):
        assert all(code.count("\n") < 20 for *_, code in blocks(page, "python"))
        return follow_page(cli, page)

    yield run
    pyplot.close("all")


def test_the_search_guide(follow):
    names = follow("guides/search")
    neurons = names["exp"].token_states(6, site="mlp_act")
    assert names["neuron"]["score"][0] == neurons[neurons["position"] > 0, 12].values.max()
    assert names["sporty"]["query_id"].is_unique and len(names["nearest"]) == 3
    assert names["by_word"]["score"][0] <= names["sporty"]["score"][0] + 1e-4
    assert Path("topics.png").exists() and Path("attention.png").exists()


def test_the_comparing_guide(follow, llama_folder):
    Path("smollm2-135m-instruct").symlink_to(llama_folder)
    names = follow("guides/comparing")
    assert names["cka"].shape == (8, 4) and Path("cka.png").exists()
    assert names["closest"]["cka"].tolist() == names["cka"].max("other_layer").values[::3].tolist()


@pytest.mark.filterwarnings("ignore:.*(worker processes|multi-threaded)")
def test_the_batches_guide(follow):
    names = follow("guides/batches")
    table, states = scanned.tokens(names["exp"]), names["exp"].token_states(6)
    places = table["place"][scanned.rows_of(table, states.coords.to_dataset().to_dataframe())]
    expected = states.values[~places.duplicated()].sum(0)
    np.testing.assert_allclose(names["loaded"].numpy(), expected, rtol=1e-3, atol=0.5)
    n_in_answers = int((states.segment == "answer").sum())
    assert 0 < sum(map(len, names["answers"])) <= 2 * n_in_answers


def test_the_fine_tunes_guide(follow):
    models = [tiny.make_model("llama", seed=seed) for seed in (0, 1)]
    for name, model in zip(
        ("HuggingFaceTB/SmolLM2-135M", "smollm2-135m-instruct"), models, strict=True
    ):
        tiny.save(Path(name).resolve(), *model)
    names = follow("guides/fine-tunes")
    rows = names["rows"]
    assert_divergences(names["base"], rows, models[0][0], models[1][0])
    assert len(names["expected"]) == 6 and len(names["changed"]) == (rows.kl > 0.5).sum()
    assert names["by_text"].kl[0] == pytest.approx(rows.groupby("query_id").kl.mean().max())
