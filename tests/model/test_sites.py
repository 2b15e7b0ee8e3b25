"""Every site against plain hooks, with and without a shared prefix, or its refusal."""

import json

import numpy as np
import pytest
import tiny
import torch
from peft import LoraConfig, get_peft_model
from reference import assert_sites_match_plain_hooks, decoder_of, plain_pass
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
)
from variants import with_exhaustive

from fcdb.errors import ModelError

SITES = ["resid", "attn_out", "mlp_out", "mlp_act", "head_out", "mlp_in", "resid_mid", *"qkv"]
OWN = ["Is aspirin safe with warfarin?", "The loan is due.", "It is"]
TEXTS = [*OWN[:2], *(tiny.HEADER + text for text in OWN)]
NO_MIDDLE = {"resid_mid": "does not add its attention's output to its input before"}
NOT_ADDED = {"attn_out": "does not simply add", "mlp_out": "does not simply add"} | NO_MIDDLE
EXPERTS = {"mlp_act": "mixture of experts"}
NO_MLP = {"mlp_in": "no single MLP"}
TWO_WIDTHS = "cannot be stored as one array"
# For each public family: its runner, and the sites that are refused with their causes.
PUBLIC = {
    **dict.fromkeys(("gemma2", "gemma3text", "gemma3mm", "olmo2", "olmo3"), ("tree", {})),
    **dict.fromkeys(("llama2", "llama3.1", "llama3.2", "mistral03", "stablelm2"), ("tree", {})),
    **dict.fromkeys(("phi3.5", "phi4mini", "qwen2-1.5b", "qwen2.5", "qwen3"), ("tree", {})),
    **dict.fromkeys(("mistral3", "qwen3vl"), ("tree", {})),
    **dict.fromkeys(("dsv2", "dsv3", "gptoss", "llama4", "mixtral", "qwen3moe"), ("tree", EXPERTS)),
    **dict.fromkeys(("qwen3.5moe", "qwen3next"), ("batched", EXPERTS)),
    "qwen3.5": ("batched", {}),
    "nemotronh": ("batched", NOT_ADDED | EXPERTS | NO_MLP),
    "gemma4e": ("tree", NOT_ADDED | dict.fromkeys(("head_out", "mlp_act", *"qkv"), TWO_WIDTHS)),
    "gemma4moe": ("tree", EXPERTS | NO_MLP | dict.fromkeys(("head_out", *"qkv"), TWO_WIDTHS)),
}
# Each has the design of a tiny family, or of another public one.
REPEATED = (
    *("gemma2", "gemma3text", "olmo2", "olmo3", "llama2", "llama3.2", "mistral03", "stablelm2"),
    *("phi4mini", "qwen2-1.5b", "qwen2.5", "mistral3", "qwen3vl", "dsv2", "mixtral", "qwen3.5moe"),
)
GPT2, SMOLLM2 = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"


def check_every_site(db, model, tokenizer, runner, refused):
    options = {"tokenizer": tokenizer, "partition_tokens": 48, "quiet": True}
    for site, cause in refused.items():
        with pytest.raises(ModelError, match=f"{site} cannot be stored.*{cause}|{site} {cause}"):
            db.ingest(model, TEXTS, sites=site, **options)
    assert db.experiments == []
    sites = [site for site in SITES if site not in refused]
    blocks = list(decoder_of(model).modules())
    if any(hasattr(module, "experts") for module in blocks):
        sites.append("router")
    exp = db.ingest(model, TEXTS, sites=sites, **options)
    commits = [json.loads(file.read_text()) for file in exp.path.glob("commits/*")]
    assert {commit["method"] for commit in commits} <= set(runner.split(","))
    shared = "select count(distinct partition), count(distinct path_starts[1]) from runs"
    [(n_partitions, n_prefixes)] = exp.sql(f"{shared} where query_id > 'q002'").fetchall()
    assert n_partitions > 1 and n_prefixes == 1
    assert_sites_match_plain_hooks(exp, model)
    if "q" in sites:
        assert_rebuilt_attention_is_the_models(exp, model)
    return exp


def assert_rebuilt_attention_is_the_models(exp, model):
    rebuilt = exp.attention("q003")
    expected = plain_pass(model, exp.run("q003").token_id.values.tolist())[1]
    assert rebuilt.sizes["token"] > 2 * tiny.WINDOW
    np.testing.assert_allclose(rebuilt, expected, atol=1e-4)


@pytest.mark.parametrize("family", tiny.FAMILIES | tiny.OTHERS)
def test_tiny_families(db, family):
    runner = "batched" if family in ("bloom", "lfm2") else "tree"
    refused = {
        "granite": NOT_ADDED,
        **dict.fromkeys(("gpt_neox", "phi", "cohere"), NO_MIDDLE),  # Their sublayers are parallel.
        "bloom": dict.fromkeys("qkv", "no attention function"),
    }.get(family, {})
    run = check_every_site(db, *tiny.make_model(family), runner, refused).run("q003")
    if "attn_out" not in refused:
        added = run.hidden.diff("layer", label="lower")
        np.testing.assert_allclose(added, (run.attn_out + run.mlp_out)[:-1], atol=1e-4)


def from_public_config(settings, tokenizer):
    special = dict(vocab_size=len(tokenizer), bos_token_id=1, eos_token_id=2, pad_token_id=0)
    text = settings.get("text_config", settings)
    text |= special | {
        n: tiny.WINDOW for n in ("sliding_window", "attention_chunk_size") if text.get(n)
    }
    torch.manual_seed(0)
    config = AutoConfig.for_model(**settings)
    needs_vision = config.model_type in ("mistral3", "qwen3_vl")
    return (
        (AutoModelForImageTextToText if needs_vision else AutoModelForCausalLM)
        .from_config(config, attn_implementation="eager", dtype=torch.float32)
        .eval()
    )


@pytest.mark.slow
@pytest.mark.parametrize("family", with_exhaustive(PUBLIC, *REPEATED))
def test_public_families(db, public_data, family):
    settings = json.loads(public_data("tiny_configs.json").read_text())[family]
    tokenizer = tiny.make_tokenizer()
    check_every_site(db, from_public_config(settings, tokenizer), tokenizer, *PUBLIC[family])


@pytest.mark.hub
@pytest.mark.parametrize("name", with_exhaustive([GPT2, SMOLLM2], SMOLLM2))
def test_real_weights(db, name):
    model = AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, attn_implementation="eager"
    )
    tokenizer = AutoTokenizer.from_pretrained(name)
    exp = db.ingest(model, TEXTS, tokenizer=tokenizer, sites=SITES, partition_tokens=24)
    assert exp.sql("select count(*) from runs where stem_start is null").fetchall()[0][0] == 2
    assert_sites_match_plain_hooks(exp, model)


def test_the_dense_layers_of_a_mixture_can_be_chosen(db, public_data):
    settings = json.loads(public_data("tiny_configs.json").read_text())["dsv2"]
    model = from_public_config(settings, tokenizer := tiny.make_tokenizer())
    with pytest.raises(ModelError, match="Choose `layers` among 0"):
        db.ingest(model, TEXTS, tokenizer=tokenizer, sites="mlp_act")
    exp = db.ingest(model, TEXTS, tokenizer=tokenizer, sites="mlp_act", layers=0)
    assert_sites_match_plain_hooks(exp, model)


def test_routed_and_shared_experts_do_not_pass_for_two_sublayers(db, public_data):
    settings = json.loads(public_data("tiny_configs.json").read_text())["nemotronh"]
    model = from_public_config(settings, tokenizer := tiny.make_tokenizer())
    with pytest.raises(ModelError, match="Leave it out of `sites`"):
        db.ingest(model, TEXTS, tokenizer=tokenizer, sites="attn_out", layers=1)


def test_a_lora_does_not_pass_for_the_projection_that_it_wraps(db):
    model, tokenizer = tiny.make_model("llama")
    config = LoraConfig(r=2, init_lora_weights=False, target_modules="all-linear")
    adapted = get_peft_model(model, config).eval()
    exp = db.ingest(adapted, TEXTS, tokenizer=tokenizer, sites=SITES)
    assert_sites_match_plain_hooks(exp, adapted.merge_and_unload())
