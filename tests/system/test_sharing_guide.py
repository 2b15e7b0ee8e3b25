import datasets
import numpy as np
import pytest
import tiny
from system.test_docs import follow  # noqa: F401

import fcdb


@pytest.mark.slow
def test_the_sharing_guide(tmp_path, monkeypatch, follow):  # noqa: F811
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    tiny.save(tmp_path / "gpt2", *tiny.make_model("gpt2", num_hidden_layers=10, hidden_size=16))
    names = follow("guides/sharing")

    whole = fcdb.open("archive")["news"]
    tokens = whole.token_states(6)
    np.testing.assert_array_equal(names["states"], tokens)
    np.testing.assert_array_equal(names["small"].token_states(), tokens)
    np.testing.assert_array_equal(names["features"], whole.states("mean").sel(layer=6)[:, 0])
    np.testing.assert_array_equal(
        names["neurons"]["layer_9"], whole.token_states(9, site="mlp_act")
    )
    np.testing.assert_allclose(
        names["by_query"][0], tokens[tokens.topic == "weather"].mean("token")
    )
    assert names["labels"].text.tolist() == tokens.text.values.tolist()
    assert names["provenance"]["model"] == "./gpt2"
    assert "news now holds resid at 6, 9." in names["outputs"][-3]
