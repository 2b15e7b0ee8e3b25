"""The text side of checkpoints that also read images, against the whole model's plain passes."""

import json

import naive_patching
import pytest
import tiny
import torch
from greedy import assert_greedy_responses
from reference import (
    assert_matches_plain_passes,
    assert_sites_match_plain_hooks,
    expected_tokens,
)
from transformers import AutoConfig, AutoModelForImageTextToText

from fcdb.errors import ModelError

SITES = ["resid", "attn_out", "mlp_out", "mlp_act", "head_out"]
QUERIES = tiny.RUNNABLE[:2]


@pytest.fixture(scope="module", params=tiny.MULTIMODAL)
def saved(request, tmp_path_factory):
    model, tokenizer = tiny.make_multimodal(request.param)
    return model, tokenizer, tiny.save(tmp_path_factory.mktemp("m") / "vl", model, tokenizer)


def test_a_folder_is_captured_and_patched(db, saved, monkeypatch):
    model, tokenizer, folder = saved
    names = ("model.language_model.layers", *naive_patching.LLAMA_LIKE[1:])
    monkeypatch.setitem(naive_patching.NAMES, model.config.model_type, names)
    monkeypatch.setattr(model.config, "num_attention_heads", 4, raising=False)
    exp = db.ingest(folder, QUERIES, sites=SITES)
    assert json.loads(next(exp.path.glob("commits/*")).read_text())["method"] == "tree"
    assert_matches_plain_passes(exp, model, tokenizer, QUERIES[:1])
    assert_sites_match_plain_hooks(exp, model)

    exp.patch("head", where="query_id = 'capital'", readout="answer", reverse=False)
    runs = expected_tokens(tokenizer, QUERIES[0])
    at = len(runs["query"])
    source, target = runs["correct"][: at + 1], runs["incorrect"][: at + 1]
    rows = exp.sql("from patching where metric = 'logit_diff'").df()
    assert len(rows) == 3 * 4
    for row in rows.itertuples():
        places = [("head", row.layer)]
        logits, _ = naive_patching.patch(model, source, target, places, at, int(row.head))
        assert row.patched == pytest.approx(
            float(logits[source[at]] - logits[target[at]]), abs=1e-3
        )


def test_a_loaded_model_generates_its_own_responses_and_is_handed_back(db, saved):
    _, tokenizer, folder = saved
    parts = {"text_config": "sdpa", "vision_config": "eager"}
    model = AutoModelForImageTextToText.from_pretrained(folder, attn_implementation=parts)
    made = db.generate(model, QUERIES, tokenizer=tokenizer, template="raw", max_new_tokens=4)
    assert {name: getattr(model.config, name)._attn_implementation for name in parts} == parts
    assert db[made.name].info()["model"] == "./vl"
    assert_greedy_responses(db[made.name], model, tokenizer, len(QUERIES), 4)

    model.get_decoder().norm.weight.data += 1
    assert db.plan(model, QUERIES, tokenizer=tokenizer).source.describe_weights() == [
        "changed weights"
    ]


def test_half_precision_is_close(db, saved):
    model, _, folder = saved
    assert_sites_match_plain_hooks(db.ingest(folder, ["It is so."], dtype="float16"), model, 0.05)


def test_a_chat_template_is_found_in_the_processors_file(db, tmp_path):
    folder = tiny.save(tmp_path / "vl", *tiny.make_multimodal("mistral3"))
    (folder / "chat_template.jinja").unlink()
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": tiny.CHAT}))
    assert db.plan(folder, QUERIES, template="chat").source.tokenizer.chat_template == tiny.CHAT


def test_a_model_that_does_more_to_a_text_than_its_decoder_is_refused(db, monkeypatch):
    model, tokenizer = tiny.make_multimodal("mistral3")
    doubled = torch.nn.Embedding.from_pretrained(2 * model.get_input_embeddings().weight)
    monkeypatch.setattr(model.model, "get_input_embeddings", lambda: doubled)
    with pytest.raises(ModelError, match="differs from its text decoder"):
        db.ingest(model, QUERIES, tokenizer=tokenizer)


def test_gemma_3n_is_refused_before_its_weights_are_needed(db, tmp_path):
    AutoConfig.for_model("gemma3n_text").save_pretrained(tmp_path / "3n")
    with pytest.raises(ModelError, match="no single residual stream: its blocks pass on 4 states"):
        db.plan(tmp_path / "3n", QUERIES)
