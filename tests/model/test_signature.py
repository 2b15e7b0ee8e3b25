"""A model is checked once in a process, and again after any change that could fail a check."""

import gc
import itertools
import json
import weakref
from functools import wraps

import numpy as np
import pytest
import tiny
import torch
from reference import plain_pass, relative_error
from transformers.models.llama import modeling_llama

from fcdb.errors import NonFiniteError
from fcdb.model import check
from fcdb.model.modifications import find_hooks

SHORT, LONG = "The dose is high.", "The dose is high. " * 30
_seeds = itertools.count(1000)


@pytest.fixture
def model():
    """One that no other test has had checked."""
    model = tiny.make_model("llama", seed=next(_seeds))[0]
    plain_pass(model, [10])  # transformers marks a model that has returned its states.
    return model


@pytest.fixture
def ingest(db, llama, monkeypatch):
    """Return a function that ingests a text, compares it with a plain pass, and says how it ran."""
    checks, branching, names = [], check._branching, itertools.count()
    monkeypatch.setattr(check, "_branching", lambda *args: checks.append(1) or branching(*args))

    def run(model, text=SHORT, **options):
        checks.clear()
        rows = [{"id": "0", "text": text}]
        exp = db.ingest(model, rows, tokenizer=llama[1], name=f"x{next(names)}", **options)
        stored = exp.run("0")
        hidden, _, logits = plain_pass(model, stored.token_id.values)
        assert relative_error(stored.hidden, hidden[stored.layer.values]) < 1e-4
        assert relative_error(exp.load_lens().logits(hidden[-1]), logits) < 1e-4
        [commit] = exp.path.glob("commits/*.json")
        return json.loads(commit.read_text())["method"], "checked" if checks else "remembered"

    return run


def test_a_check_covers_only_as_many_tokens_and_blocks_as_it_tried(model, ingest):
    assert ingest(model, layers=1) == ("tree", "checked")
    assert ingest(model) == ("tree", "checked")
    assert ingest(model, SHORT * 2, layers=1) == ("tree", "remembered")
    assert ingest(model, LONG) == ("tree", "checked")
    assert ingest(model, LONG[:-20]) == ("tree", "remembered")


def edit_a_weight(model):
    model.model.layers[1].mlp.up_proj.weight.data[0] += 1


def edit_the_head(model):
    model.lm_head.weight.data[-1] *= -1


def edit_a_setting(model):
    model.model.layers[0].self_attn.attention_dropout = 0.5


def edit_the_config(model):
    model.config.max_position_embeddings += 1


@pytest.mark.parametrize("edit", [edit_a_weight, edit_the_head, edit_a_setting, edit_the_config])
def test_a_changed_model_is_checked_again(model, ingest, edit):
    assert [ingest(model)[1] for _ in range(2)] == ["checked", "remembered"]
    edit(model)
    assert ingest(model) == ("tree", "checked")


@pytest.mark.parametrize("in_strips", [False, True])
def test_a_replaced_library_function_gets_plain_passes_whatever_it_does_now(
    model, ingest, monkeypatch, in_strips
):
    assert ingest(model, LONG) == ("tree", "checked")
    attend, knocked_out = modeling_llama.eager_attention_forward, []

    def with_knockouts(module, query, key, value, mask, **options):
        mask = mask.clone()
        for row in knocked_out:
            mask[..., row : row + 1, :10] = torch.finfo(mask.dtype).min
        return attend(module, query, key, value, mask, **options)

    monkeypatch.setattr(modeling_llama, "eager_attention_forward", with_knockouts)
    if in_strips:
        monkeypatch.setattr("fcdb.model.runner.MAX_SQUARE_TOKENS", 20)
        monkeypatch.setattr("fcdb.model.attention.MAX_STRIP_SCORES", 1)
    assert ingest(model, LONG)[0] == "plain"
    knocked_out.append(30)  # The fingerprint's tokens end before it.
    assert ingest(model, LONG)[0] == "plain"


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (modeling_llama, "create_causal_mask"),
        (modeling_llama.LlamaRMSNorm, "extra_repr"),
        (torch.nn.functional, "softmax"),
    ],
)
def test_a_replaced_function_counts_as_a_hook(model, monkeypatch, owner, name):
    assert find_hooks(model) == []
    monkeypatch.setattr(owner, name, wraps(getattr(owner, name))(lambda *_: None))
    assert find_hooks(model) == [f"replaced function {name}"]


class OwnLinear(torch.nn.Linear):
    pass


def test_a_class_of_the_users_is_checked_every_time(model, ingest, monkeypatch):
    monkeypatch.setattr(OwnLinear, "__module__", "loaded_from_a_file")
    model.lm_head.__class__ = OwnLinear
    assert [ingest(model) for _ in range(2)] == [("tree", "checked")] * 2


def test_a_configuration_need_not_be_json(model, ingest):
    model.config.note = np.float32(0.5)
    assert [ingest(model)[1] for _ in range(2)] == ["checked", "remembered"]


def test_a_head_that_was_damaged_later_is_refused(model, ingest):
    model.lm_head.weight.data[-1] = 0
    ingest(model)
    model.lm_head.weight.data[-1] = torch.nan
    with pytest.raises(NonFiniteError):
        ingest(model)


def test_a_deleted_model_is_not_kept(ingest):
    held = weakref.ref(model := tiny.make_model("llama")[0])
    ingest(model)
    del model
    gc.collect()
    assert held() is None


def test_a_hook_added_later_gets_plain_passes(model, ingest):
    ingest(model)
    with model.model.layers[0].register_forward_hook(lambda *_: None):
        assert ingest(model)[0] == "plain"
    assert ingest(model) == ("tree", "remembered")
