"""The plan's sizes, against published models' dimensions and the sizes of their files."""

import json
import re
from types import SimpleNamespace

import pytest
import tiny
import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from reference import assert_matches_plain_passes
from safetensors.torch import save_file
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, AutoModelForCausalLM, BitsAndBytesConfig

from fcdb.errors import ModelError, StoreError
from fcdb.ingest import plan
from fcdb.model import hardware, precision, source
from fcdb.model.source import SavedModel

GB = 10**9
QUERIES = tiny.RUNNABLE[:2]


def sizes(units, mlp, blocks, heads, kv_heads=None, **others):
    return dict(
        hidden_size=units,
        intermediate_size=mlp,
        num_hidden_layers=blocks,
        num_attention_heads=heads,
        **({"num_key_value_heads": kv_heads} if kv_heads else {}),
        **others,
    )


NOT_EXPERTS = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"]
MXFP4 = dict(quant_method="mxfp4", modules_to_not_convert=NOT_EXPERTS)
# Each model's parameter count, and its settings. Each states its type where its publisher does.
PUBLISHED = {
    "mistral-7b-v0.3": (
        7_248_023_552,
        sizes(4096, 14336, 32, 32, 8, model_type="mistral", vocab_size=32768)
        | dict(torch_dtype="bfloat16"),
    ),
    "gemma-3-4b": (
        4_300_079_472,
        dict(
            model_type="gemma3",
            torch_dtype="bfloat16",
            text_config=sizes(2560, 10240, 34, 8, 4),
            vision_config=sizes(1152, 4304, 27, 16, image_size=896, patch_size=14)
            | dict(vision_use_head=False),
        ),
    ),
    "gpt-oss-20b": (
        20_914_757_184,
        sizes(2880, 2880, 24, 64, 8, model_type="gpt_oss", num_local_experts=32)
        | dict(quantization_config=MXFP4),
    ),
    "mistral-small-3.1-24b": (
        24_011_361_280,
        dict(
            model_type="mistral3",
            dtype="bfloat16",
            tie_word_embeddings=False,
            text_config=sizes(5120, 32768, 40, 32, 8, head_dim=128, vocab_size=131072),
            vision_config=sizes(1024, 4096, 24, 16, patch_size=14),
        ),
    ),
    "qwen3-vl-8b": (
        8_767_123_696,
        dict(
            model_type="qwen3_vl",
            text_config=sizes(4096, 12288, 36, 32, 8, vocab_size=151936, dtype="bfloat16"),
            vision_config=dict(depth=27, hidden_size=1152, out_hidden_size=4096),
        ),
    ),
}


def published(tmp_path, name, **changes):
    """A folder with all of a published model that a plan needs."""
    tiny.make_tokenizer().save_pretrained(folder := tmp_path / name)
    (folder / "config.json").write_text(json.dumps(PUBLISHED[name][1] | changes))
    return folder


@pytest.fixture
def machine(monkeypatch):
    """Pretend that this machine has so many bytes of memory."""

    def have(n_bytes):
        for module in (hardware, source, plan):
            monkeypatch.setattr(module, "weight_budget", lambda _: hardware.WEIGHT_SHARE * n_bytes)

    return have


@pytest.fixture
def no_streaming(monkeypatch):
    """Treat every model as one that cannot be streamed, as an adapter's base cannot."""
    monkeypatch.setattr(SavedModel, "_is_plain", False)


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_model_is_held_in_half_where_only_that_fits(tmp_path, machine, name):
    n_parameters, model = (
        PUBLISHED[name][0],
        SavedModel(str(published(tmp_path, name)), None, False),
    )
    for room, dtype in ((6, torch.float32), (3, torch.bfloat16)):
        machine(room * n_parameters)
        model.require_room("float32", "cpu")
        held = model.placement("float32", "cpu")
        assert (held.dtype, held.n_bytes) == (dtype, dtype.itemsize * n_parameters)


def test_packed_mxfp4_has_the_size_of_its_published_files(tmp_path, monkeypatch):
    monkeypatch.setattr(source, "is_unpacked", lambda *_: False)  # As with a GPU and its kernels.
    model = SavedModel(str(published(tmp_path, "gpt-oss-20b")), None, False)
    assert model.placement("bfloat16", "cpu").n_bytes == 13_761_264_768


def test_awq_has_the_size_of_its_layout(tmp_path):
    awq = dict(quant_method="awq", bits=4, group_size=128)
    model = SavedModel(
        str(published(tmp_path, "mistral-7b-v0.3", quantization_config=awq)), None, False
    )
    in_blocks = 32 * 4096 * (2 * 4096 + 2 * 1024 + 3 * 14336)
    packed, scales, zeros = in_blocks // 2, in_blocks // 128 * 2, in_blocks // 128 // 2
    others = 2 * (7_248_023_552 - in_blocks)
    assert model.placement("float16", "cpu").n_bytes == packed + scales + zeros + others


def test_a_4_bit_folder_has_the_size_of_its_file_and_is_captured_where_only_that_fits(
    db, tmp_path, machine
):
    model, tokenizer = tiny.make_model("llama", hidden_size=256, intermediate_size=512)
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = AutoModelForCausalLM.from_pretrained(
        tiny.save(tmp_path / "whole", model, tokenizer),
        quantization_config=nf4,
        attn_implementation="eager",
    )
    folder = tiny.save(tmp_path / "nf4", model, tokenizer)
    n_bytes = (folder / "model.safetensors").stat().st_size
    assert db.plan(folder, QUERIES).memory.weights == pytest.approx(n_bytes, rel=0.02)
    with pytest.MonkeyPatch.context() as small:
        small.setattr(source, "weight_budget", lambda _: 1.1 * n_bytes)
        exp = db.ingest(folder, QUERIES[:1])
    assert_matches_plain_passes(
        exp, model.dequantize(torch.float32), tokenizer, QUERIES[:1], tolerance=1e-4
    )


def test_a_type_that_the_configuration_does_not_state_is_read_from_the_weights(tmp_path, machine):
    model, tokenizer = tiny.make_model("llama")
    config = tiny.save(tmp_path, model.to(torch.float16), tokenizer) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"dtype": None}))
    machine(3 * model.num_parameters())
    assert SavedModel(str(tmp_path), None, False).placement("float32", "cpu").dtype == torch.float16


def pack_as_mxfp4(model):
    """Give the experts random MXFP4 values, and return the weights as a checkpoint has them."""
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    values, weights = torch.cat([values, -values]), model.state_dict()
    for name in [name for name in weights if re.search(r"experts\.\w+_proj$", name)]:
        n_experts, n_in, n_out = (weight := weights.pop(name)).shape
        codes = torch.randint(16, (n_experts, n_out, n_in // 32, 32))
        exponents = torch.randint(-6, -3, codes.shape[:-1])
        weight.copy_((values[codes] * 2.0 ** exponents[..., None]).flatten(2).mT)
        weights[f"{name}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8)
        weights[f"{name}_scales"] = (exponents + 127).to(torch.uint8)
    return weights


def pack_as_fp8(model):
    weights = model.state_dict()
    for name in [name for name in weights if name.endswith("_proj.weight")]:
        weight = weights[name]
        scale = weight.abs().max().reshape(1, 1) / 448
        weights[name] = (weight / scale).to(torch.float8_e4m3fn)
        weights[f"{name}_scale_inv"] = scale
        weight.copy_(weights[name].float() * scale)
    return weights


@pytest.mark.parametrize(
    ("family", "pack", "settings", "held"),
    [
        ("gpt_oss", pack_as_mxfp4, MXFP4, "float32, from weights held in bfloat16,"),
        ("mistral", pack_as_fp8, dict(quant_method="fp8"), "float32, on"),
    ],
)
def test_packed_weights_are_unpacked_exactly(
    db, tmp_path, monkeypatch, family, pack, settings, held
):
    tokenizer = tiny.make_tokenizer()
    shape = dict(intermediate_size=64, head_dim=8, num_local_experts=4, vocab_size=len(tokenizer))
    config = AutoConfig.for_model(family, **tiny.SIZES | tiny.GROUPED | shape)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    for weight in model.parameters():
        weight.data = weight.data.bfloat16().float()
    weights = pack(model)
    tokenizer.save_pretrained(folder := tmp_path / "packed")
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    saved = config.to_dict() | {"quantization_config": settings, "dtype": None}
    (folder / "config.json").write_text(json.dumps(saved))
    # Float32 weights leave no room for a pass, so an exact half type is preferred.
    monkeypatch.setattr(source, "weight_budget", lambda _: 4 * model.num_parameters())
    assert held in str(db.plan(folder, QUERIES))
    exp = db.ingest(folder, QUERIES)
    assert exp.info()["model"] == f"./packed (from {settings['quant_method']} weights)"
    assert_matches_plain_passes(exp, model, tokenizer, QUERIES, tolerance=1e-4)


@pytest.mark.usefixtures("no_streaming")
def test_a_dry_run_prints_the_plan_of_a_model_that_does_not_fit(db, cli, tmp_path, machine):
    machine(16 * GB)
    folder = published(tmp_path, "mistral-7b-v0.3")
    status, out, err = cli("ingest", "--model", folder, "--limit", 3, "--dry-run", "--db", db.path)
    assert "14.5 GB of weights" in out and "Planned size" in out
    assert status == 1 and "needs 14.5 GB for its weights, but cpu has room for 12.8 GB" in err
    assert "--device" not in err and "--dtype" not in err


@pytest.mark.parametrize(
    ("gpus", "host", "saved", "remedies"),
    [
        ([16], 16, "bfloat16", ""),
        ([16], 64, "bfloat16", "`device='cpu'`, "),
        ([16, 16], 16, "bfloat16", "`device_map='auto'`, "),
        ([24], 16, "float32", "`dtype='bfloat16'`, "),
    ],
)
@pytest.mark.usefixtures("no_streaming")
def test_only_remedies_that_would_work_are_given(
    tmp_path, monkeypatch, gpus, host, saved, remedies
):
    folder = published(tmp_path, "mistral-7b-v0.3", torch_dtype=saved)
    model, gpu = SavedModel(str(folder), None, False), SimpleNamespace(total_memory=gpus[0] * GB)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(gpus))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: gpu)
    monkeypatch.setattr(hardware, "_fault_of", lambda _: None)
    monkeypatch.setattr("distributed.system.MEMORY_LIMIT", host * GB)
    with pytest.raises(ModelError, match=f"cuda has room .* Use {remedies}a smaller model"):
        model.require_room("float32", None)


@pytest.mark.usefixtures("no_streaming")
def test_the_weights_and_a_long_pass_must_fit_together(db, tmp_path, machine, monkeypatch):
    monkeypatch.setattr(plan, "free_bytes", lambda _: 1000 * GB)
    folder, long = published(tmp_path, "mistral-7b-v0.3"), ["the " * 20_000]
    machine(38 * GB)
    assert db.plan(folder, ["Short."], layers=-1).memory.weights == 4 * 7_248_023_552
    halved = db.plan(folder, long, layers=-1)
    assert halved.memory.weights == 2 * 7_248_023_552
    halved.require_room()
    machine(20 * GB)
    db.plan(folder, ["Short."], layers=-1).require_room()
    with pytest.raises(StoreError, match=r"14\.5 GB of weights.*too much for this machine"):
        db.plan(folder, long, layers=-1).require_room()


def test_a_13b_model_is_planned_in_10_gb_on_a_machine_with_24(db, tmp_path, machine):
    machine(24 * GB)
    llama_2 = sizes(5120, 13824, 40, 40, 40, model_type="llama", vocab_size=32000)
    planned = db.plan(published(tmp_path, "mistral-7b-v0.3", **llama_2), limit=30)
    assert "streamed from the checkpoint" in str(planned)
    assert planned.memory.weights == 2 * (2 * 32000 + 1) * 5120
    assert planned.memory.peak < 10 * GB


class LargestFloat32(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.dtype == torch.float32:
            self.size = max(self.size, result.numel())
        return result


@pytest.mark.parametrize("family", ["gemma2", "phi"])
def test_no_pass_widens_a_whole_embedding_table(monkeypatch, family):
    monkeypatch.setattr(precision, "HEAD_ROWS", 100)
    model, ids = tiny.make_model(family, pad_token_id=300)[0], torch.tensor([[5, 300, 5]])
    for weight in model.parameters():
        weight.data = weight.data.bfloat16().float()
    expected = model(ids).logits
    for weight in model.parameters():
        weight.data = weight.data.bfloat16()
    if family == "phi":  # As on several GPUs.
        add_hook_to_module(model.get_input_embeddings(), AlignDevicesHook("cpu"))
    own = [set(vars(module)) for module in model.modules()]
    with precision.computing_in(model, "float32"), LargestFloat32() as largest:
        logits = model(ids).logits
    torch.testing.assert_close(logits, expected)
    assert largest.size == 100 * 32 < model.get_input_embeddings().weight.numel()
    assert [set(vars(module)) for module in model.modules()] == own
