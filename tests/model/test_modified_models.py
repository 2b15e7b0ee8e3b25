"""Casts, mixed precision, quantisation and unusual blocks: right numbers or a refusal."""

import numpy as np
import pytest
import tiny
import torch
from greedy import assert_greedy_responses
from reference import assert_matches_plain_passes, plain_pass, relative_error
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, BitsAndBytesConfig

from fcdb.errors import ModelError, UsageError
from fcdb.model import source

QUERIES = tiny.RUNNABLE[:2]


def load(folder, dtype=torch.float32, **options):
    return AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, attn_implementation="eager", **options
    )


def build(family, **settings):
    tokenizer = tiny.make_tokenizer()
    settings = tiny.SIZES | tiny.GROUPED | dict(vocab_size=len(tokenizer), head_dim=8) | settings
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **settings)
    return AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval(), tokenizer


@pytest.mark.parametrize(("family", "is_cast"), [("gemma2", False), ("llama", True)])
def test_a_model_held_in_bfloat16_gives_its_folders_numbers(db, tmp_path, family, is_cast):
    model, tokenizer = tiny.make_model(family)
    folder = tiny.save(tmp_path / family, model.to(torch.bfloat16), tokenizer)
    held = load(folder).to(torch.bfloat16) if is_cast else load(folder, torch.bfloat16)
    buffers = dict(held.named_buffers())
    exp = db.ingest(held, QUERIES, tokenizer=tokenizer)
    assert_matches_plain_passes(exp, load(folder), tokenizer, QUERIES, tolerance=5e-5)
    assert exp.info()["model"] == f"./{family}"
    assert all(buffer is buffers[name] for name, buffer in held.named_buffers())


def test_weights_that_are_not_their_folders_are_recorded_so(db, llama, llama_folder):
    rounded, edited = load(llama_folder, torch.bfloat16), load(llama_folder)
    edited.model.norm.weight.data += 1
    for name, model, note in (
        ("a", rounded, "weights rounded to bfloat16"),
        ("b", edited, "changed weights"),
    ):
        exp = db.ingest(model, QUERIES, tokenizer=llama[1], name=name)
        assert exp.info()["model"] == f"./tiny-llama ({note})"


def test_float32_weights_stay_so_in_a_checkpoint_that_is_held_in_half(db, tmp_path, monkeypatch):
    model, tokenizer = build(
        "qwen3_5_text",
        layer_types=["linear_attention", "linear_attention", "full_attention"],
        linear_key_head_dim=8,
        linear_value_head_dim=8,
        linear_num_key_heads=2,
        linear_num_value_heads=4,
    )
    folder = tiny.save(tmp_path / "mixed", model.to(torch.bfloat16), tokenizer)
    weights = load_file(folder / "model.safetensors")
    weights |= {
        name: torch.randn(weight.shape) - 2 * name.endswith("A_log")
        for name, weight in weights.items()
        if name.endswith(("A_log", "linear_attn.norm.weight"))
    }
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    monkeypatch.setattr(source, "weight_budget", lambda _: 3 * model.num_parameters())
    assert "held in bfloat16" in str(db.plan(folder, QUERIES, device="cpu"))
    run = db.ingest(folder, QUERIES, device="cpu").run("capital", "correct")
    assert relative_error(run.hidden, plain_pass(load(folder), run.token_id.values)[0]) < 2e-4


def quantised(folder, **settings):
    return load(folder, quantization_config=BitsAndBytesConfig(**settings), device_map="cpu")


def test_int8_is_refused(db, llama, llama_folder):
    with pytest.raises(ModelError, match="bitsandbytes int8"):
        db.ingest(quantised(llama_folder, load_in_8bit=True), QUERIES, tokenizer=llama[1])


def test_nf4_is_exact_and_recorded_as_quantised(db, tmp_path):
    folder = tiny.save(
        tmp_path / "m", *tiny.make_model("llama", hidden_size=64, intermediate_size=64)
    )
    model, tokenizer = (
        quantised(folder, load_in_4bit=True, bnb_4bit_quant_type="nf4"),
        tiny.make_tokenizer(),
    )
    for queries in (QUERIES[:1], QUERIES):
        exp = db.ingest(model, queries, tokenizer=tokenizer)
    assert exp.info()["model"] == "./m (quantised with bitsandbytes nf4)"
    assert_matches_plain_passes(exp, model.dequantize(), tokenizer, QUERIES, tolerance=1e-4)


def test_generate_gives_the_models_own_greedy_responses(db, llama):
    model, tokenizer = llama
    made = db.generate(model, QUERIES, tokenizer=tokenizer, template="raw", max_new_tokens=4)
    assert_greedy_responses(db[made.name], model, tokenizer, len(QUERIES), 4)


@pytest.mark.slow
@pytest.mark.parametrize("per_layer_units", [0, 8])
def test_the_residual_sweep_is_a_self_test_only_where_it_must_give_one(db, per_layer_units):
    model, tokenizer = build(
        "gemma4_text",
        layer_types=["sliding_attention", "sliding_attention", "full_attention"],
        global_head_dim=8,
        sliding_window=tiny.WINDOW,
        hidden_size_per_layer_input=per_layer_units,
        vocab_size_per_layer_input=1024,
    )
    exp = db.ingest(model, QUERIES, tokenizer=tokenizer)
    exp.patch("residual", readout="answer", model=model)
    rows = exp.sql("from patching").df()
    holds = per_layer_units == 0
    assert np.allclose(rows.recovery, 1, atol=1e-2) == holds
    assert set(rows.self_test) == {holds}


@pytest.mark.slow
@pytest.mark.parametrize("sweep", ["contrast", "resample"])
def test_a_sweep_with_no_reverse_refuses_it(db, llama_folder, cli, sweep):
    contrasted = dict(prompt="It is the", contrast_prompt="It is a", correct="his", incorrect="not")
    exp = db.ingest(llama_folder, [*QUERIES, contrasted | {"id": "contrasted"}])
    with pytest.raises(UsageError, match=f"The {sweep} sweep has no reverse"):
        exp.patch(sweep, reverse=True)
    assert cli("patch", "--db", db.path, "--sweep", sweep)[0] == 0
    assert exp.sql("select distinct reverse from patching").fetchall() == [(False,)]
