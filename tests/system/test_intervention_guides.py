from pathlib import Path

import pytest
import tiny
from system.test_docs import follow  # noqa: F401

import fcdb


@pytest.mark.slow
def test_the_induction_guide(tmp_path, monkeypatch, follow):  # noqa: F811
    monkeypatch.chdir(tmp_path)
    tiny.save(tmp_path / "gpt2", *tiny.make_model("gpt2", num_hidden_layers=9, hidden_size=16))
    names = follow("guides/induction")
    assert len(names["scores"]) == 9 * 4 and Path("induction.png").exists()
    assert names["effects"].n_tokens.tolist() == [12 * 39] * 2
    assert (names["alone"].query("measure == 'kl'").effect > 0).all()
    assert names["ablated"].manifest.settings.edits == [str(edit) for edit in names["edits"]]


@pytest.mark.slow
def test_the_experts_guide(tmp_path, monkeypatch, follow):  # noqa: F811
    monkeypatch.chdir(tmp_path)
    tiny.save(tmp_path / "allenai" / "OLMoE-1B-7B-0924", *tiny.make_model("olmoe"))
    names = follow("guides/experts")
    [(n_tokens,)] = fcdb.open().sql("SELECT count(*) FROM tokens").fetchall()
    counts = names["by_kind"].code + names["by_kind"].prose
    assert counts.sum() == 2 * n_tokens and counts[0] == names["its_tokens"].sizes["token"]
    assert (names["effects"].query("measure == 'kl'").effect_low > 0).all()
