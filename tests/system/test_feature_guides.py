"""The examples of the guides to SAE features and the fitted lens run, on a tiny model."""

from functools import partial

import numpy as np
import pytest
import saes
import tiny
import torch
from pages import follow_page

pytestmark = pytest.mark.slow


@pytest.fixture
def follow(tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    tiny.save(tmp_path / "gpt2", *tiny.make_model("gpt2", num_hidden_layers=12, hidden_size=16))
    return partial(follow_page, cli)


def test_the_stored_features_are_those_of_the_trained_module(follow):
    names = follow("guides/features")
    states = names["exp"].token_states(6)
    with torch.no_grad():
        scores = names["encoder"](torch.tensor(states.values)).relu().numpy()
        output = names["decoder"](torch.tensor(features := saes.top_k(scores, names["k"]))).numpy()
    [(total,)] = names["exp"].sql("SELECT sum(value) FROM features").fetchall()
    assert total == pytest.approx(features.sum(), 1e-4)
    later = states.position.values > 0
    expected = saes.fvu(output[later], states.values[later])
    assert names["summary"]["fvu"] == pytest.approx(expected, 1e-3)
    assert names["by_answer"].on_wrong.sum() > 0


def test_the_fitted_lens_beats_the_plain_one_early_on(follow):
    names = follow("guides/fitted-lens")
    assert (names["scores"].kl_fitted < names["scores"].kl_plain)[:4].all()
    np.testing.assert_array_equal(names["logits"][-1], names["exp"].lens(names["hidden"])[-1])
