"""A model is checked once in a process, and again after any change that could fail a check."""

import itertools
import json

import pytest
import tiny
import torch
from reference import plain_pass, relative_error
from transformers.models.llama import modeling_llama

from fcdb.model import check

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


def test_a_replaced_library_function_is_caught_though_short_texts_do_not_show_it(
    model, ingest, monkeypatch
):
    assert ingest(model, LONG) == ("tree", "checked")
    rotate = modeling_llama.apply_rotary_pos_emb

    def blind_from_the_twentieth_token(*arguments):
        query, key = rotate(*arguments)
        return query * (torch.arange(query.shape[2]) < 20)[:, None], key

    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", blind_from_the_twentieth_token)
    assert ingest(model, LONG) == ("batched", "checked")
    assert ingest(model, LONG) == ("batched", "checked")


def test_a_hook_added_later_gets_plain_passes(model, ingest):
    ingest(model)
    with model.model.layers[0].register_forward_hook(lambda *_: None):
        assert ingest(model)[0] == "plain"
    assert ingest(model) == ("tree", "remembered")
