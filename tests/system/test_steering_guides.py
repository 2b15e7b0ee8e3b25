from pathlib import Path

import pytest
import tiny
from system.test_docs import DEMO, follow  # noqa: F401

import fcdb


@pytest.mark.slow
def test_the_attribution_guide(tmp_path, monkeypatch, follow):  # noqa: F811
    monkeypatch.chdir(tmp_path)
    tiny.save(tmp_path / "gpt2", *tiny.make_model("gpt2"))
    names = follow("guides/attribution")
    assert f"mean logit difference, {names['parts'].logit_diff.sum():.3f}" in names["outputs"][-1]
    assert (names["parts"].component == "head").sum() == 12 and Path("heads.png").exists()


@pytest.mark.slow
def test_the_steering_guide(tmp_path, monkeypatch, follow):  # noqa: F811
    monkeypatch.chdir(tmp_path)
    sizes = dict(num_hidden_layers=18, hidden_size=16, initializer_range=0.02)
    model, tokenizer = tiny.make_model("llama", **sizes)
    tokenizer.add_tokens([" good", " bad"])
    tiny.save(tmp_path / DEMO, model, tokenizer)
    names = follow("guides/steering")
    # Even in random weights, what is added to the residual stream reaches a later probe.
    assert (names["effects"].query("measure == 'probe_score' and scale > 0").effect_low > 0).all()
    assert (names["called_true"].n == 100).all()
    assert all("glad-random" in output for output in names["outputs"][-2:])
    assert fcdb.open()["openings"].sql("SELECT count(response) FROM steering").fetchall() == [(36,)]
