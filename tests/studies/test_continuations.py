"""`generate` on plain prompts and chats, against `model.generate` and plain passes."""

import json

import numpy as np
import pytest
import tiny
import torch

from fcdb.errors import FcdbError
from fcdb.ingest import generating

PROMPTS = ["The loan is", "Name the dose of the drug, and the rate.", "", "It"]
CHAT = [{"role": r, "content": "Go on."} for r in ("user", "assistant", "user")]


def plain_generation(model, ids, length):
    return model.generate(torch.tensor([ids]), max_new_tokens=length, do_sample=False)[0].tolist()


def test_the_generated_tokens_and_their_states_are_the_models_own(db, llama, monkeypatch):
    model, tokenizer = llama
    options = dict(tokenizer=tokenizer, template="raw", max_new_tokens=7, layers=[1], quiet=True)
    db.generate(model, PROMPTS[:1], name="own", **options)
    result = db.generate(model, PROMPTS, name="own", **options)
    exp, n_resplit = db[result.name], 0
    assert sum(result.counts.values()) == 3
    for number in (0, 1, 3):
        prompt = tokenizer(PROMPTS[number]).input_ids
        ids, run = plain_generation(model, prompt, 7), exp.run(f"q{number + 1:03d}")
        assert run["token_id"].values.tolist() == ids
        assert (run["span"] == "generated").values.tolist() == [
            n >= len(prompt) for n in range(len(ids))
        ]
        states = model(torch.tensor([ids]), output_hidden_states=True).hidden_states[1][0]
        np.testing.assert_allclose(run["hidden"].sel(layer=1), states.detach(), atol=1e-3)
        n_resplit += tokenizer(tokenizer.decode(ids[1:])).input_ids != ids
    assert n_resplit  # So tokenising the response again would have stored other tokens.

    monkeypatch.setattr(generating, "Generator", None)
    assert db.generate(model, PROMPTS, name="own", **options).counts == result.counts
    with pytest.raises(FcdbError, match="max_new_tokens=7"):
        db.generate(model, PROMPTS, name="own", **options | {"max_new_tokens": 3})
    with pytest.raises(FcdbError, match="out of range"):
        db.generate(model, PROMPTS, name="other", **options | {"layers": 9})


def test_a_chat_is_answered_after_its_generation_prompt(cli, db, llama, llama_folder, tmp_path):
    model, tokenizer = llama
    (file := tmp_path / "chats.jsonl").write_text(json.dumps({"messages": CHAT, "topic": "a"}))
    command = ("generate", "--model", llama_folder, "--queries", file, "--db", db.path)
    code, _, err = cli(*command, "--system", "Be brief.", "--sites", "mlp_act", "--layers", "0")
    assert code == 0, err
    given = [{"role": "system", "content": "Be brief."}, *CHAT]
    prompt = tokenizer.apply_chat_template(given, add_generation_prompt=True)["input_ids"]
    tokens = db.one().token_states(site="mlp_act")
    assert tokens["token_id"].values.tolist() == plain_generation(model, prompt, 16)
    spans = dict.fromkeys(tokens["span"].values)
    assert list(spans) == ["", "system", "user_0", "assistant_1", "user_2", "generated"]
    with pytest.raises(FcdbError, match="ends with the assistant's turn"):
        db.generate(llama_folder, [CHAT[:2]])


@pytest.mark.parametrize("stops_in", ["the loaded model", "generation_config.json", "config.json"])
def test_a_response_that_stops_exactly_at_the_limit_is_complete(db, tmp_path, stops_in):
    model, tokenizer = tiny.make_model("llama")
    ids = [tokenizer(prompt).input_ids for prompt in PROMPTS[:2]]
    stopping, endless = (plain_generation(model, prompt, 3)[len(prompt) :] for prompt in ids)
    assert len(stopping) == len(endless) == 3 and stopping[-1] not in stopping[:-1] + endless
    model.generation_config.eos_token_id = [2, stopping[-1]]
    options = dict(template="raw", max_new_tokens=3, layers=[1], name="own", quiet=True)
    if stops_in == "the loaded model":
        options["tokenizer"] = tokenizer
    elif stops_in == "generation_config.json":
        model = tiny.save(tmp_path / "model", model, tokenizer)
    else:
        model.config.eos_token_id = [2, stopping[-1]]
        model = tiny.save(tmp_path / "model", model, tokenizer)
        (model / "generation_config.json").unlink()
    for _ in ("generated", "stored already"):
        counts = db.generate(model, PROMPTS[:2], **options).counts
        assert counts == {"complete": 1, "at the length limit": 1}
