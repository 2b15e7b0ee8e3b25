"""Generation takes the likeliest token, whatever else the checkpoint's settings ask for."""

import numpy as np
import pytest
import tiny
import torch
from peft import LoraConfig, get_peft_model
from reference import plain_pass

from fcdb.errors import ModelError

TEXT, N_NEW = "The dose is", 5
OPTIONS = dict(template="raw", max_new_tokens=N_NEW, layers=1, attention="none", quiet=True)
# Each takes the likeliest tokens, and gives settings under which transformers would write others.
SETTINGS = {
    "suppress_tokens": lambda new: dict(suppress_tokens=new[:1]),
    "begin_suppress_tokens": lambda new: dict(begin_suppress_tokens=new[:1]),
    "bad_words_ids": lambda new: dict(bad_words_ids=[new[:2]]),
    "forced_eos_token_id": lambda new: dict(forced_eos_token_id=2),
    "sequence_bias": lambda new: dict(sequence_bias=[[[400], 100.0]]),
    "stop_strings": lambda new: dict(stop_strings=["e"]),
    "return_dict_in_generate": lambda new: dict(return_dict_in_generate=True),
    "beams": lambda new: dict(num_beams=3, num_return_sequences=2),
    "max_time": lambda new: dict(max_time=1e-9),
}


def likeliest_tokens(model, tokenizer):
    ids = tokenizer(TEXT).input_ids
    for _ in range(N_NEW):
        ids.append(int(plain_pass(model, ids)[2][-1].argmax()))
    return ids[-N_NEW:]


def assert_generate_and_steer_write(db, model, tokenizer, expected, given=None):
    given = given or dict(model=model, tokenizer=tokenizer)
    exp = db[db.generate(given["model"], [TEXT], tokenizer=given["tokenizer"], **OPTIONS).name]
    stored = exp.sql("select token_id from tokens order by position").df()["token_id"]
    assert stored.tolist() == tokenizer(TEXT).input_ids + expected
    exp.steer(np.ones(32), 1, 0, generate=N_NEW, quiet=True, **given)
    responses = exp.sql("select distinct trim(response) from steering").fetchall()
    assert responses == [(tokenizer.decode(expected).strip(),)]


@pytest.mark.parametrize(
    "names",
    [
        pytest.param(list(SETTINGS), id="all"),
        *(pytest.param([name], id=name, marks=pytest.mark.exhaustive) for name in SETTINGS),
    ],
)
def test_a_checkpoints_settings_do_not_change_the_tokens(db, tmp_path, names):
    model, tokenizer = tiny.make_model("mistral")
    expected = likeliest_tokens(model, tokenizer)
    for name in names:
        model.generation_config.update(**SETTINGS[name](expected))
    saved = dict(model=tiny.save(tmp_path / "model", model, tokenizer), tokenizer=None)
    assert_generate_and_steer_write(db, model, tokenizer, expected, saved)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_a_stop_token_applies_at_once_and_the_model_keeps_its_settings(db):
    model, tokenizer = tiny.make_model("mistral")
    config = LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, target_modules=["v_proj"])
    model = get_peft_model(model, config).eval()
    expected = likeliest_tokens(model, tokenizer)[:3]
    assert expected[-1] not in expected[:-1]
    model.generation_config.update(eos_token_id=[2, expected[-1]], min_new_tokens=N_NEW)
    assert_generate_and_steer_write(db, model, tokenizer, expected)
    assert model.generation_config.min_new_tokens == N_NEW


@pytest.mark.parametrize("texts", [[TEXT], [TEXT, "It is late", "No loan for the car"]])
@pytest.mark.parametrize("size", [1, 0.01])
def test_a_hook_that_draws_noise_is_refused_and_one_with_fixed_noise_is_not(db, texts, size):
    model, tokenizer = tiny.make_model("llama")
    mlp, options = model.model.layers[1].mlp, dict(tokenizer=tokenizer, quiet=True)
    with mlp.register_forward_hook(lambda _, __, out: out + size * torch.randn_like(out)):
        for call in (db.ingest, db.generate):
            with pytest.raises(ModelError, match=r"same text.*hook on model\.layers\.1\.mlp"):
                call(model, texts, **options)
    assert db.experiments == []

    noise = size * torch.randn(32)
    with mlp.register_forward_hook(lambda _, __, out: out + noise):
        stored = db.ingest(model, texts, **options).states("last").values[0].squeeze()
        expected = plain_pass(model, tokenizer(TEXT).input_ids)[0][:, -1]
    np.testing.assert_allclose(stored, expected, atol=1e-4)
