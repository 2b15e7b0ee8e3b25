"""Half-precision weights that are upcast to float32 each time they are used."""

import json

import pytest
import tiny
import torch
from reference import assert_matches_plain_passes
from torch.nn.functional import linear

from fcdb.ingest.capturer import Capturer
from fcdb.model import source
from fcdb.model.precision import computing_in


@pytest.fixture
def types_held(monkeypatch):
    """The types of the weights while capturing, with every model large."""
    monkeypatch.setattr(source, "MAX_COPIED_BYTES", 0)
    held, compute = {}, Capturer.compute

    def capturing(capturer, *arguments, **options):
        held["capturing"] = {weight.dtype for weight in capturer.runner.anatomy.model.parameters()}
        return compute(capturer, *arguments, **options)

    monkeypatch.setattr(Capturer, "compute", capturing)
    return held


def test_a_large_model_is_upcast_on_use_to_capture_but_not_to_generate(db, tmp_path, types_held):
    model, tokenizer = tiny.make_model("llama")
    folder = tiny.save(tmp_path / "model", model.bfloat16(), tokenizer)
    db.generate(folder, ["It is"], max_new_tokens=3)
    assert types_held == {"capturing": {torch.float32}}
    db.ingest(folder, ["It is"])
    assert types_held == {"capturing": {torch.bfloat16}}


def test_float32_weights_stay_exact_if_the_configuration_says_half(db, tmp_path, types_held):
    model, tokenizer = tiny.make_model("llama")
    config = tiny.save(tmp_path / "model", model, tokenizer) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"dtype": "bfloat16"}))
    exp = db.ingest(config.parent, tiny.RUNNABLE[:1])
    assert types_held == {"capturing": {torch.float32}}
    assert_matches_plain_passes(exp, model, tokenizer, tiny.RUNNABLE[:1], tolerance=1e-4)


def test_a_replaced_forward_keeps_its_weight_while_another_layer_runs():
    model, ids = tiny.make_model("llama")[0], torch.tensor([[5, 300, 7]])
    mlp = model.model.layers[0].mlp

    def gated(states):
        weight = mlp.up_proj.weight
        return mlp.gate_proj(states).sigmoid() * linear(states, weight)

    mlp.up_proj.forward = gated
    for weight in model.parameters():
        weight.data = weight.data.bfloat16().float()
    expected = model(ids).logits
    for weight in model.parameters():
        weight.data = weight.data.bfloat16()
    with computing_in(model, "float32"):
        torch.testing.assert_close(model(ids).logits, expected)
