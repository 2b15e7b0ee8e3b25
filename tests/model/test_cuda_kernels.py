"""Fused attention, batched edits and int8 on a GPU, against float32 on the CPU.

A real GPU may use only the flash and the efficient kernel. The pretend GPU tests the tests.
"""

import copy

import numpy as np
import pytest
import tiny
import torch
from pretend_gpu import PretendGpus, real_gpu
from reference import methods, plain_pass, relative_error

from fcdb.model import attention
from fcdb.store.same_model import TOLERANCES

pytestmark = pytest.mark.parametrize(
    "gpu",
    [
        pytest.param(PretendGpus, marks=pytest.mark.exhaustive),
        pytest.param(real_gpu, marks=pytest.mark.cuda),
    ],
)
WORDS = ["the", "dose", "is", "a", "loan", "of", "car", "in"]
# The last block has a window that only some of the texts exceed.
DESIGN = dict(sliding_window=100, max_window_layers=2, max_position_embeddings=1024)


def model_pair(dtype, **changes):
    """Return a model with grouped heads in `dtype`, its weights in float32, and its tokenizer."""
    exact, tokenizer = tiny.make_model("qwen2", initializer_range=0.1, **DESIGN, **changes)
    for weight in exact.parameters():
        weight.data = weight.data.to(getattr(torch, dtype)).float()
    return copy.deepcopy(exact).to(getattr(torch, dtype)), exact, tokenizer


def make_texts():
    random = np.random.default_rng(0)
    texts = [" ".join(random.choice(WORDS, n)) for n in (530, 1, 20, 45, 90, 200)]
    return [*texts, texts[0] + " bank"]


def worst_error(exp, exact):
    runs = (exp.run(query_id) for (query_id,) in exp.sql("SELECT query_id FROM runs").fetchall())
    return max(relative_error(r.hidden, plain_pass(exact, r.token_id.values)[0]) for r in runs)


@pytest.mark.parametrize("head_size", [8, 128])
@pytest.mark.parametrize("dtype", TOLERANCES)
def test_causal_and_masked_kernels_give_plain_states(db, monkeypatch, gpu, dtype, head_size):
    model, exact, tokenizer = model_pair(dtype, head_dim=head_size)
    calls, attend = set(), attention.scaled_dot_product_attention

    def noted(query, *arguments, is_causal=False, **options):
        calls.add((query.device.type, query.dtype, is_causal))
        return attend(query, *arguments, is_causal=is_causal, **options)

    monkeypatch.setattr(attention, "scaled_dot_product_attention", noted)
    with gpu():
        exp = db.ingest(model.to("cuda"), make_texts(), tokenizer=tokenizer, dtype=dtype)
    assert calls == {("cuda", model.dtype, True), ("cuda", model.dtype, False)}
    assert methods(exp) == {"tree"}
    assert worst_error(exp, exact) < TOLERANCES[dtype]


def test_grouped_heads_stay_fused_on_a_gpu_that_has_no_flash_kernel(db, monkeypatch, gpu):
    model, exact, tokenizer = model_pair("float16")
    is_grouped, attend = set(), attention.scaled_dot_product_attention

    def noted(*arguments, **options):
        is_grouped.add(options["enable_gqa"])
        return attend(*arguments, **options)

    monkeypatch.setattr(attention, "scaled_dot_product_attention", noted)
    with gpu(), monkeypatch.context() as patched:
        patched.setattr(torch.backends.cuda, "can_use_flash_attention", lambda _: False)
        exp = db.ingest(model.to("cuda"), make_texts(), tokenizer=tokenizer, dtype="float16")
    assert is_grouped == {False} and methods(exp) == {"tree"}
    assert worst_error(exp, exact) < TOLERANCES["float16"]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_batched_edits_in_half_precision_give_the_cpus_effects(db, gpu, dtype):
    model, exact, tokenizer = model_pair(dtype)

    def sweep(model, dtype):
        given = dict(model=model, tokenizer=tokenizer, quiet=True)
        exp = db.ingest(queries=tiny.RUNNABLE, name=dtype, dtype=dtype, **given)
        rows = exp.patch("residual", readout="end", save=False, **given).rows
        rows = rows[rows.metric == "logit_diff"]
        return rows.sort_values(["query_id", "reverse", "layer"]).patched.to_numpy()

    expected = sweep(exact, "float32")
    with gpu():
        got = sweep(model.to("cuda"), dtype)
    assert np.abs(got - expected).max() < TOLERANCES[dtype] * expected.std()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_int8_codes_from_a_gpu_are_near_its_exact_states(db, gpu, dtype):
    model, _, tokenizer = model_pair(dtype)
    with gpu():
        options = dict(model=model.to("cuda"), queries=make_texts(), tokenizer=tokenizer)
        exact, coded = (
            db.ingest(name=stored, store_dtype=stored, dtype=dtype, **options)
            for stored in ("float32", "int8")
        )
    assert 0 < relative_error(coded.token_states(2), exact.token_states(2)) < 0.03
