"""Models whose weights are read from the checkpoint in every pass."""

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from pretend_gpu import PretendGpus, real_gpu
from reference import assert_matches_plain_passes, methods
from safetensors.torch import load_file, save_file

from fcdb.errors import ModelError, UsageError
from fcdb.ingest.capturer import Capturer
from fcdb.model import source

CONTRASTED = dict(
    id="c", prompt="It is in the", contrast_prompt="It is in a", correct="bank", incorrect="one"
)
QUERIES = [*tiny.RUNNABLE[:2], CONTRASTED]


@pytest.fixture
def resident_shares(monkeypatch):
    """The share of the blocks' weights that is in memory whenever a partition is computed."""
    shares, compute = [], Capturer.compute

    def watched(capturer, *arguments, **options):
        weights = [w for block in capturer.runner.anatomy.blocks for w in block.parameters()]
        shares.append(np.mean([not weight.is_meta for weight in weights]))
        return compute(capturer, *arguments, **options)

    monkeypatch.setattr(Capturer, "compute", watched)
    return shares


def saved_in_half(folder, family, **changes):
    """Save a model in bfloat16, and return the same weights in float32, with its tokenizer."""
    model, tokenizer = tiny.make_model(family, **changes)
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
    tiny.save(folder, model.bfloat16(), tokenizer)
    for name, buffer in model.float().named_buffers():
        buffer.copy_(buffers[name])
    return model, tokenizer


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2", "gpt_neox", "mixtral"])
def test_streamed_states_equal_plain_passes(db, tmp_path, monkeypatch, resident_shares, family):
    # Loading fuses a Mixtral's experts, so they cannot be read from the checkpoint as they are.
    monkeypatch.setitem(tiny.OTHERS, "mixtral", tiny.GROUPED | dict(num_local_experts=3))
    model, tokenizer = saved_in_half(tmp_path / "model", family)
    exp = db.ingest(tmp_path / "model", QUERIES, device_map="disk")
    assert resident_shares == [0] and methods(exp) == {"tree"}
    assert_matches_plain_passes(exp, model, tokenizer, QUERIES, tolerance=1e-4)


def test_weights_saved_in_float32_among_half_ones_are_not_rounded(db, tmp_path):
    model, tokenizer = saved_in_half(folder := tmp_path / "model", "llama")
    weights = load_file(folder / "model.safetensors")
    for name in ("model.norm.weight", "model.layers.1.mlp.up_proj.weight"):
        weights[name] = model.get_parameter(name).data.mul_(1.003)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    exp = db.ingest(folder, QUERIES, device_map="disk")
    assert_matches_plain_passes(exp, model, tokenizer, QUERIES, tolerance=5e-5)
    np.testing.assert_allclose(exp.load_lens().gain, model.model.norm.weight.data, rtol=1e-5)


@pytest.mark.parametrize(("bytes_per_weight", "resident"), [(1.5, 0), (3, 1)])
def test_only_a_model_that_does_not_fit_is_streamed(
    db, tmp_path, monkeypatch, resident_shares, bytes_per_weight, resident
):
    sizes = dict(hidden_size=128, intermediate_size=2048)  # Large enough for oneDNN's kernels.
    model, tokenizer = saved_in_half(folder := tmp_path / "model", "llama", **sizes)
    monkeypatch.setattr(source, "_room", lambda _: bytes_per_weight * model.num_parameters())
    monkeypatch.setattr(source, "WEIGHT_SHARE", 1e-6)  # There is room for all else.
    assert ("streamed" in str(db.plan(folder, QUERIES))) == (not resident)
    exp = db.ingest(folder, QUERIES)
    assert resident_shares == [resident]
    assert_matches_plain_passes(exp, model, tokenizer, QUERIES)


def test_an_experiment_grows_and_is_patched_with_or_without_streaming(db, tmp_path):
    saved_in_half(folder := tmp_path / "model", "llama")
    db.ingest(folder, QUERIES[:1], name="e", sites="resid,head_out", device_map="disk")
    exp = db.ingest(folder, QUERIES, name="e", sites="resid,head_out")
    options = {"model": folder, "save": False, "where": "ordinal = 2"}
    for sweep in ("mlp", "attribution"):
        held, streamed = (exp.patch(sweep, device_map=m, **options).rows for m in (None, "disk"))
        assert len(held)
        pd.testing.assert_frame_equal(held, streamed, atol=1e-4)


@pytest.mark.slow
def test_weights_are_streamed_to_a_gpu(db, tmp_path, resident_shares):
    model, tokenizer = saved_in_half(tmp_path / "model", "llama")
    with PretendGpus(1) as gpus:
        exp = db.ingest(tmp_path / "model", QUERIES, device_map="disk")
    assert resident_shares == [0] and gpus.peak[torch.device("cuda:0")] > 0
    assert_matches_plain_passes(exp, model, tokenizer, QUERIES, tolerance=1e-4)


@pytest.mark.cuda
def test_weights_are_streamed_to_a_real_gpu(db, tmp_path, resident_shares):
    model, tokenizer = saved_in_half(tmp_path / "model", "llama")
    with real_gpu():
        exp = db.ingest(tmp_path / "model", QUERIES, device="cuda", device_map="disk")
    assert resident_shares == [0] and methods(exp) == {"tree"}
    assert_matches_plain_passes(exp, model, tokenizer, QUERIES)


def test_a_checkpoint_that_is_overwritten_stops_the_ingest(db, tmp_path, monkeypatch):
    model, tokenizer = saved_in_half(folder := tmp_path / "model", "llama")
    compute = Capturer.compute

    def then_overwritten(*arguments, **options):
        values = compute(*arguments, **options)
        saved_in_half(folder, "llama", seed=1)
        return values

    options = {"name": "e", "partition_tokens": 16, "device_map": "disk"}
    with monkeypatch.context() as patch, pytest.raises(ModelError, match="changed while"):
        patch.setattr(Capturer, "compute", then_overwritten)
        db.ingest(folder, QUERIES, **options)
    saved_in_half(folder, "llama")
    assert_matches_plain_passes(db.ingest(folder, QUERIES, **options), model, tokenizer, QUERIES)


def test_a_loaded_model_cannot_be_streamed(db, llama):
    with pytest.raises(UsageError, match="name or folder"):
        db.ingest(llama[0], QUERIES, tokenizer=llama[1], device_map="disk")


def test_streaming_generates_the_same_responses(db, tmp_path):
    saved_in_half(folder := tmp_path / "model", "llama")
    for name, device_map in (("held", None), ("streamed", "disk")):
        db.generate(
            folder, ["It is", "The loan"], name=name, max_new_tokens=4, device_map=device_map
        )
    held, streamed = (db[name].run("q002").token_id.values for name in ("held", "streamed"))
    np.testing.assert_array_equal(held, streamed)


def test_a_model_too_large_for_all_gpus_is_planned_on_the_first(db, tmp_path, monkeypatch):
    model, _ = saved_in_half(folder := tmp_path / "model", "llama")
    monkeypatch.setattr(source, "_room", lambda _: 1.9 * model.num_parameters())
    with PretendGpus(2):
        plan = str(db.plan(folder, QUERIES, device_map="auto"))
    assert "streamed" in plan and "on cuda" in plan
