"""Tokenizers that transformers would rebuild or replace, broken GPUs and damaged embeddings."""

import json
import sys

import pytest
import tiny
import torch
from huggingface_hub.utils import are_progress_bars_disabled
from tokenizers import Tokenizer, normalizers, pre_tokenizers
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.models.auto import tokenization_auto
from transformers.utils import is_gptqmodel_available

from fcdb.errors import ModelError, NonFiniteError

TEXT = "In 1999  2 cafe\u0301s sold the 500 mg dose."


@pytest.mark.parametrize("declared", ["GPT2Tokenizer", "Qwen2Tokenizer", "GPTNeoXTokenizer"])
def test_the_ids_are_those_of_tokenizer_json_whatever_class_is_declared(db, tmp_path, declared):
    model, tokenizer = tiny.make_model("llama")[0], tiny.make_tokenizer(sentencepiece=False)
    tokenizer.backend_tokenizer.normalizer = normalizers.Lowercase()
    steps = [pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    config = tiny.save(tmp_path / "m", model, tokenizer) / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"tokenizer_class": declared}))
    expected = Tokenizer.from_file(str(config.with_name("tokenizer.json"))).encode(TEXT).ids
    assert AutoTokenizer.from_pretrained(config.parent)(TEXT).input_ids != expected
    assert db.plan(config.parent, [TEXT]).longest_run.tolist() == expected


def test_mistral_commons_tokenizer_is_passed_over(db, tmp_path, monkeypatch):
    """With that package, transformers takes its tokenizer wherever there is a tekken.json."""
    model, tokenizer = tiny.make_model("mistral")
    (tiny.save(tmp_path / "m", model, tokenizer) / "tekken.json").write_text("{}")
    monkeypatch.setitem(
        tokenization_auto.TOKENIZER_MAPPING_NAMES, "mistral", "MistralCommonBackend"
    )
    monkeypatch.setattr(
        "transformers.integrations.mistral.tokenizer.is_mistral_common_available", lambda *_: True
    )
    taken = "transformers.tokenization_mistral_common.MistralCommonBackend.from_pretrained"
    monkeypatch.setattr(taken, lambda *_, **__: "mistral-common's")
    assert AutoTokenizer.from_pretrained(tmp_path / "m") == "mistral-common's"
    assert db.plan(tmp_path / "m", [TEXT]).longest_run.tolist() == tokenizer(TEXT).input_ids


@pytest.mark.skipif(torch.cuda.is_available(), reason="this GPU works")
def test_a_gpu_that_is_listed_but_unusable(db, llama_folder, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    for asked in ({"device": "cuda"}, {"device_map": "auto"}):
        with pytest.raises(ModelError, match=r"cuda.* is listed, but cannot be used.*device='cpu'"):
            db.ingest(llama_folder, [TEXT], **asked)
    with pytest.warns(UserWarning, match="cuda is listed, but cannot be used.*CPU is used instead"):
        exp = db.ingest(llama_folder, [TEXT])
    assert json.loads(next(exp.path.glob("commits/*")).read_text())["device"] == "cpu"


def test_an_embedding_that_overflows_float16_stops_only_a_query_that_has_it(db, tmp_path):
    model, tokenizer = tiny.make_model("mistral")
    with torch.no_grad():
        model.model.embed_tokens.weight[tokenizer("🙂").input_ids[-1], 0] = 70_000
    folder = tiny.save(tmp_path / "m", model, tokenizer)
    exp = db.ingest(folder, tiny.RUNNABLE[:2], dtype="float16")
    assert exp.sql("select count(control_token_id) from queries").fetchall() == [(2,)]
    answered = dict(id="face", prompt="It is", correct="🙂", incorrect="the")
    with pytest.raises(NonFiniteError, match=r"Layer 0 .*dtype='float32'"):
        db.ingest(folder, [answered], dtype="float16", name="with")


@pytest.mark.skipif(is_gptqmodel_available(), reason="the package is installed")
def test_a_format_whose_package_is_missing_says_so(db, llama, tmp_path):
    config = tiny.save(tmp_path / "m", *llama) / "config.json"
    gptq = {"quantization_config": {"quant_method": "gptq", "bits": 4}}
    config.write_text(json.dumps(json.loads(config.read_text()) | gptq))
    with pytest.raises(ModelError, match=r"needs a package that is missing.*pip install"):
        db.ingest(config.parent, [TEXT])


def test_a_quiet_call_hides_the_libraries_progress_bars(db, llama_folder, monkeypatch, capsys):
    def load(*arguments, **options):
        hub_is_quiet.append(are_progress_bars_disabled("huggingface_hub.http_get"))
        return from_pretrained(*arguments, **options)

    hub_is_quiet, from_pretrained = [], AutoModelForCausalLM.from_pretrained
    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", load)
    monkeypatch.setattr("transformers.utils.logging._tqdm_active", True)
    monkeypatch.setattr(sys.modules["huggingface_hub.utils.tqdm"], "progress_bar_states", {})
    capsys.readouterr()
    db.ingest(llama_folder, [TEXT], name="quiet", quiet=True)
    assert capsys.readouterr().err == ""
    db.ingest(llama_folder, [TEXT], name="loud")
    assert "Loading weights" in capsys.readouterr().err
    assert hub_is_quiet == [True, False]
