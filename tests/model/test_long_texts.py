"""Attention without a mask, and the check that guards it, on texts of some hundred tokens."""

import math
import sys
from types import ModuleType

import numpy as np
import pytest
import tiny
import torch
from pretend_gpu import PretendGpus
from reference import methods, plain_pass, relative_error
from torch.overrides import TorchFunctionMode

from fcdb.model import attention, kernels, runner
from fcdb.model.anatomy import Anatomy

WINDOW = 100
# Only the last block has a window, and only the first text is longer than it.
LATE_WINDOW = dict(sliding_window=WINDOW, max_window_layers=2, max_position_embeddings=1024)
WORDS = ["the", "dose", "is", "a", "loan", "of", "car", "in"]


def texts_of(*lengths):
    """Return texts of about these numbers of words. The last shares most of the first."""
    random = np.random.default_rng(0)
    texts = [" ".join(random.choice(WORDS, n)) for n in lengths]
    return [*texts, texts[0] + " bank"]


def worst_error(exp, model):
    runs = (exp.run(query_id) for (query_id,) in exp.sql("SELECT query_id FROM runs").fetchall())
    return max(relative_error(r.hidden, plain_pass(model, r.token_id.values)[0]) for r in runs)


class FusedCalls(TorchFunctionMode):
    """Lists the type, the number of keys and whether there is a mask, for each fused attention."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_function__(self, function, _, args=(), kwargs=None):
        if function.__name__ == "scaled_dot_product_attention":
            self.seen.add((args[0].dtype, args[1].shape[2], len(args) > 3))
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("on_gpu", [False, True])
@pytest.mark.parametrize("family", ["llama", "qwen2", "gpt2"])
def test_texts_of_any_length_give_plain_states(db, monkeypatch, family, on_gpu):
    monkeypatch.setattr(kernels, "prefers_onednn", torch.backends.mkldnn.is_available)
    changes = LATE_WINDOW if family == "qwen2" else dict(max_position_embeddings=1024)
    model, tokenizer = tiny.make_model(family, **changes)
    texts = texts_of(530, 3, 20, 45, 50, 90, 200)
    if on_gpu:
        with PretendGpus():
            exp = db.ingest(model.to("cuda"), texts, tokenizer=tokenizer)
            model.to("cpu")
    else:
        exp = db.ingest(model, texts, tokenizer=tokenizer)
    assert exp.sql("SELECT max(n_tokens) > 512 FROM runs").fetchall() == [(True,)]
    assert methods(exp) == {"tree"} and worst_error(exp, model) < 2e-4


def test_a_long_text_has_no_mask_and_keeps_half_precision(db, monkeypatch):
    monkeypatch.setattr(kernels, "prefers_onednn", lambda: False)
    model, tokenizer = tiny.make_model("llama", max_position_embeddings=4096)
    options = dict(tokenizer=tokenizer, dtype="bfloat16", max_tokens=2000, layers=2)
    db.ingest(model.bfloat16(), texts_of(2000)[:1], name="checked", **options)
    monkeypatch.setattr(runner, "pass_tokens", lambda *_: 512)
    with FusedCalls() as calls:
        db.ingest(model, texts_of(2000)[:1], name="watched", **options)
    assert calls.seen == {(torch.bfloat16, 2000, False)}


def test_cudnn_is_not_asked_to_plan_each_shape(db, llama, monkeypatch):
    was_enabled, attend = set(), attention.scaled_dot_product_attention

    def noted(*arguments, **options):
        was_enabled.add(torch.backends.cuda.cudnn_sdp_enabled())
        return attend(*arguments, **options)

    monkeypatch.setattr(attention, "scaled_dot_product_attention", noted)
    db.ingest(llama[0], texts_of(20), tokenizer=llama[1])
    assert was_enabled == {False} and torch.backends.cuda.cudnn_sdp_enabled()


def ignore_windows(monkeypatch):
    rule = attention.MaskRule
    monkeypatch.setattr(attention, "MaskRule", lambda function, _: rule(function, math.inf))


def halve_windows(monkeypatch):
    rule = attention.MaskRule
    monkeypatch.setattr(attention, "MaskRule", lambda function, size: rule(function, size / 2))


def shift_late_positions(monkeypatch):
    forward = Anatomy.forward

    def shifted(self, **inputs):
        if "position_ids" in inputs:
            inputs["position_ids"] = inputs["position_ids"] + (inputs["position_ids"] > 300)
        return forward(self, **inputs)

    monkeypatch.setattr(Anatomy, "forward", shifted)


@pytest.mark.usefixtures("checked_anew")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("fault", "method"),
    [
        (lambda _: None, "tree"),
        (ignore_windows, "unfused tree"),
        (halve_windows, "batched"),
        (shift_late_positions, "batched"),
    ],
    ids=["none", "ignored window", "short window", "late positions"],
)
def test_the_check_catches_a_fault_that_only_a_long_text_shows(
    db, monkeypatch, fault, method, dtype
):
    model, tokenizer = tiny.make_model("qwen2", initializer_range=0.15, **LATE_WINDOW)
    fault(monkeypatch)
    model.to(getattr(torch, dtype))
    exp = db.ingest(model, texts_of(530), tokenizer=tokenizer, dtype=dtype)
    assert methods(exp) == {method}
    if dtype == "float32":
        assert worst_error(exp, model) < 2e-4


REMOTE_CODE = """
import torch
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

class Block(LlamaDecoderLayer):
    def forward(self, states, **options):
        if self.self_attn.layer_idx == 2:
            states = states * (1 + (torch.arange(states.shape[1]) > 100))[:, None]
        return super().forward(states, **options)
"""


def test_remote_code_that_treats_one_block_apart_gets_a_safe_runner(db, monkeypatch):
    remote = ModuleType("transformers_modules.late")
    monkeypatch.setitem(sys.modules, remote.__name__, remote)
    exec(REMOTE_CODE, vars(remote))
    model, tokenizer = tiny.make_model("llama")
    for block in model.model.layers:
        block.__class__ = remote.Block
    exp = db.ingest(model, texts_of(200), tokenizer=tokenizer)
    assert methods(exp) == {"batched"} and worst_error(exp, model) < 2e-4


def test_the_check_takes_heads_whose_size_differs_between_blocks(db, monkeypatch):
    sizes = dict(head_dim=8, global_head_dim=16, hidden_size_per_layer_input=0, sliding_window=6)
    monkeypatch.setitem(tiny.OTHERS, "gemma4_text", tiny.GROUPED | sizes)
    model, tokenizer = tiny.make_model("gemma4_text")
    exp = db.ingest(model, texts_of(20), tokenizer=tokenizer)
    assert methods(exp) == {"tree"} and worst_error(exp, model) < 2e-4


def test_attention_with_a_position_bias_is_not_split_into_strips(db, monkeypatch):
    monkeypatch.setattr(runner, "MAX_SQUARE_TOKENS", 32)
    experts = dict(moe_intermediate_size=16, n_routed_experts=4, num_experts_per_tok=2)
    monkeypatch.setitem(tiny.OTHERS, "inkling_text", tiny.GROUPED | experts | dict(head_dim=8))
    model, tokenizer = tiny.make_model("inkling_text", logits_mup_width_multiplier=1.0)
    exp = db.ingest(model, texts_of(40), tokenizer=tokenizer)
    assert methods(exp) == {"batched"} and worst_error(exp, model) < 2e-4
