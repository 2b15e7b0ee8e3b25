"""Saved PEFT adapters, against plain passes of the model that PEFT itself loads."""

import json
import shutil

import pytest
import tiny
import torch
from distributed import LocalCluster
from peft import IA3Config, LoraConfig, PeftModel, PrefixTuningConfig, get_peft_model
from reference import assert_matches_plain_passes, plain_pass, relative_error
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from fcdb.errors import ModelError, SettingsMismatchError
from fcdb.model import source

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

FIRST, MORE = tiny.RUNNABLE[1:2], tiny.RUNNABLE[:2]
LORA = dict(r=2, init_lora_weights=False, target_modules=["q_proj", "v_proj", "down_proj"])


def load(folder, kind=AutoModelForCausalLM):
    return kind.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def tune(model, folder, config=None):
    """Save an adapter of `model` in which every tuned weight has moved."""
    torch.manual_seed(1)
    adapted = get_peft_model(model, config or LoraConfig(**LORA))
    for weight in (weight for weight in adapted.parameters() if weight.requires_grad):
        weight.data += 0.1 * torch.randn_like(weight)
    adapted.save_pretrained(folder)
    return folder


def assert_is_adapted(exp, base, adapter, tokenizer, queries=FIRST, tolerance=1e-3):
    ids = exp.run(queries[0]["id"], "correct").token_id.values
    unadapted = plain_pass(base, ids)[2]
    adapted = PeftModel.from_pretrained(base, adapter).eval()
    assert relative_error(unadapted, plain_pass(adapted, ids)[2]) > 0.01
    assert_matches_plain_passes(exp, adapted, tokenizer, queries, tolerance)


def edit_config(adapter, **changes):
    file = adapter / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.fixture
def base(tmp_path):
    return tiny.save(tmp_path / "base", *tiny.make_model("llama", tie_word_embeddings=False))


@pytest.fixture
def adapter(tmp_path, base):
    return tune(load(base), tmp_path / "tuned")


def test_an_adapter_is_captured_resumed_by_a_worker_and_patched(db, llama, base, adapter):
    exp = db.ingest(adapter, FIRST)
    assert (exp.name, exp.info()["model"]) == ("tuned", "./tuned (adapter 'default'; on ./base)")
    with LocalCluster(n_workers=1, processes=False, dashboard_address=None) as cluster:
        exp = db.ingest(adapter, MORE, scheduler=cluster.scheduler_address)
    assert_is_adapted(exp, load(base), adapter, llama[1], MORE)
    assert exp.patch("mlp", where="query_id = 'short'")
    with pytest.raises(SettingsMismatchError, match="not the model"):
        exp.patch("attn", model=base)


@pytest.mark.parametrize("changed", ["base", "adapter", "scale"])
def test_a_change_to_either_part_makes_another_model(db, base, adapter, changed):
    db.ingest(adapter, FIRST)
    if changed == "base":
        tiny.save(base, *tiny.make_model("llama", seed=1, tie_word_embeddings=False))
    elif changed == "adapter":
        file = adapter / "adapter_model.safetensors"
        save_file({name: 2 * weight for name, weight in load_file(file).items()}, file)
    else:
        edit_config(adapter, lora_alpha=99)
    with pytest.raises(SettingsMismatchError, match="other weights or configuration"):
        db.plan(adapter, MORE)


def test_weights_beside_the_adapter_are_its_base_and_are_checked(db, llama, base, adapter):
    shutil.copytree(base, adapter, dirs_exist_ok=True)
    edit_config(adapter, base_model_name_or_path="/gone")
    exp = db.ingest(adapter, FIRST)
    assert_is_adapted(exp, load(base), adapter, llama[1])
    edit_config(adapter, lora_alpha=99)
    with pytest.raises(SettingsMismatchError, match="other weights or configuration"):
        db.plan(adapter, MORE)

    weights = load_file(adapter / "model.safetensors")
    del weights["model.norm.weight"]
    save_file(weights, adapter / "model.safetensors", {"format": "pt"})
    with pytest.raises(ModelError, match=r"lacks 1 weights, such as model\.norm"):
        db.ingest(adapter, FIRST, name="holed")


@pytest.mark.parametrize(
    "config",
    [
        LoraConfig(**LORA | dict(target_modules=["embed_tokens", "lm_head"])),
        LoraConfig(**LORA, use_dora=True, modules_to_save=["lm_head", "embed_tokens", "norm"]),
        IA3Config(task_type="CAUSAL_LM"),
    ],
    ids=["embeddings", "dora and whole modules", "ia3"],
)
def test_other_kinds_keep_float32_on_a_base_that_is_held_in_half(
    db, llama, tmp_path, base, monkeypatch, config
):
    load(base).to(torch.bfloat16).save_pretrained(base)
    adapter = tune(load(base), tmp_path / "tuned", config)
    shutil.copy(base / "config.json", adapter)  # As some trainers leave it, without weights.
    monkeypatch.setattr(source, "weight_budget", lambda _: 3 * load(base).num_parameters())
    assert "held in bfloat16" in str(db.plan(adapter, FIRST))
    assert_is_adapted(db.ingest(adapter, FIRST), load(base), adapter, llama[1], tolerance=1e-4)


def test_added_tokens_come_with_the_adapter(db, tmp_path, base, monkeypatch):
    load(base).to(torch.bfloat16).save_pretrained(base)
    monkeypatch.setattr(source, "weight_budget", lambda _: 3 * load(base).num_parameters())
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_tokens([f"<new{n}>" for n in range(20)])

    def enlarged():
        (model := load(base)).resize_token_embeddings(len(tokenizer) + 3, mean_resizing=False)
        return model

    tokenizer.save_pretrained(adapter := tune(enlarged(), tmp_path / "tuned"))
    queries = [dict(id="new", prompt="It is the <new19> of", correct="the", incorrect="a")]
    assert_is_adapted(db.ingest(adapter, queries), enlarged(), adapter, tokenizer, queries, 1e-4)

    tokenizer.save_pretrained(without := tune(load(base), tmp_path / "without"))
    with pytest.raises(ModelError, match="added tokens, but the adapter has no embeddings"):
        db.ingest(without, queries)


WHOLE_LAYERS = dict(modules_to_save=["embed_tokens", "lm_head"])
NEW_TOKEN = [dict(id="new", prompt="It is the <new3> of", correct="<new2>", incorrect="a")]


def tune_with_added_tokens(folder, tied, n_added, settings, **saving):
    """Return a saved adapter, its tokenizer, and the tuned model as it was before it was saved."""
    model, tokenizer = tiny.make_model("llama", tie_word_embeddings=tied)
    model = load(tiny.save(folder / "base", model, tokenizer))
    tokenizer.add_tokens([f"<new{n}>" for n in range(n_added)])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    added = list(range(len(tokenizer) - n_added, len(tokenizer)))
    adapted = get_peft_model(
        model, LoraConfig(**LORA, **settings or {"trainable_token_indices": added})
    )
    for weight in (weight for weight in adapted.parameters() if weight.requires_grad):
        weight.data += 0.1 * torch.randn_like(weight)
    adapted.save_pretrained(folder / "tuned", **saving)
    tokenizer.save_pretrained(folder / "tuned")
    return folder / "tuned", tokenizer, adapted.eval()


# The base's embedding has 8 spare rows, so resizing it for 4 added tokens makes it shorter.
@pytest.mark.parametrize(
    ("tied", "n_added", "settings", "saving"),
    [
        pytest.param(False, 20, WHOLE_LAYERS, {}, id="whole layers"),
        pytest.param(True, 4, WHOLE_LAYERS, {}, id="whole layers, shortened"),
        pytest.param(False, 20, None, {}, id="token indices"),
        pytest.param(True, 4, None, {}, id="token indices, shortened"),
        pytest.param(True, 20, None, {"save_embedding_layers": False}, id="only the new rows"),
    ],
)
def test_added_tokens_may_be_tuned_in_whole_layers_or_by_index(
    db, tmp_path, tied, n_added, settings, saving
):
    adapter, tokenizer, tuned = tune_with_added_tokens(tmp_path, tied, n_added, settings, **saving)
    assert_matches_plain_passes(db.ingest(adapter, NEW_TOKEN), tuned, tokenizer, NEW_TOKEN)


def test_added_tokens_whose_logits_would_be_random_are_refused(db, tmp_path):
    adapter, *_ = tune_with_added_tokens(tmp_path, False, 20, None, save_embedding_layers=False)
    with pytest.raises(ModelError, match="no rows of the LM head"):
        db.ingest(adapter, NEW_TOKEN)


def test_an_adapter_of_a_multimodal_class_is_not_put_on_the_text_class(db, tmp_path):
    model, tokenizer = tiny.make_multimodal("qwen3_5")
    base = tiny.save(tmp_path / "base", model, tokenizer)
    adapter = tune(load(base, AutoModelForImageTextToText), tmp_path / "tuned")
    assert_is_adapted(db.ingest(adapter, FIRST), model, adapter, tokenizer)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(base_model_name_or_path="/gone"), r"needs its base model.*/gone is not a folder"),
        (dict(base_model_name_or_path=None), "does not name its base model"),
        (dict(target_modules=["q_proj"]), "has 12 weights with no place"),
        (dict(target_modules=[*LORA["target_modules"], "k_proj"]), "lacks 6 weights"),
        (dict(target_modules=["absent"]), "cannot be loaded"),
        (dict(a_later_setting=True), "has the setting 'a_later_setting'"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused_by_name(db, adapter, changes, message):
    edit_config(adapter, **changes)
    with pytest.raises(ModelError, match=f"The adapter .*tuned {message}"):
        db.ingest(adapter, FIRST)
    assert db.experiments == []


def test_prefix_tuning_is_refused_by_name(db, llama, tmp_path, base):
    config = PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    (adapted := get_peft_model(load(base), config)).save_pretrained(tmp_path / "prefix")
    for model, name in ((adapted, "default"), (tmp_path / "prefix", ".*/prefix")):
        with pytest.raises(ModelError, match=rf"adapter '{name}' \(PREFIX_TUNING\)"):
            db.plan(model, FIRST, tokenizer=llama[1])


def test_a_missing_peft_is_named(db, adapter, monkeypatch):
    monkeypatch.setattr("fcdb.model.adapter.find_spec", lambda _: None)
    with pytest.raises(ModelError, match=r"tuned holds a PEFT adapter.*pip install peft"):
        db.plan(adapter, FIRST)
