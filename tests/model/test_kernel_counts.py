"""A capture's kernels and bytes at Llama-3-8B's shapes, beside those of a plain fused pass.

The model is on the meta device, so nothing is computed. `pytest -s` prints the counts.
"""

from functools import cache
from unittest import mock

import numpy as np
import pytest
import torch
from kernel_counts import counting
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.llama import modeling_llama

from fcdb.model.anatomy import Anatomy
from fcdb.model.hardware import GPU_PASS_TOKENS
from fcdb.model.inputs import ModelInput, Read
from fcdb.model.sites import HookPoint
from fcdb.model.tree_runner import TreeRunner
from fcdb.store.layout import ranges
from fcdb.store.manifest import Shape

N_BLOCKS, N_UNITS, N_HEADS, N_VOCAB = 32, 4096, 32, 128_256
MAX_RATIO = 1.3


@cache
def llama_8b():
    config = AutoConfig.for_model(
        "llama",
        num_hidden_layers=N_BLOCKS,
        hidden_size=N_UNITS,
        intermediate_size=14_336,
        num_attention_heads=N_HEADS,
        num_key_value_heads=8,
        vocab_size=N_VOCAB,
    )
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    # `dissect` needs values, so the anatomy is written out.
    blocks = list(model.model.layers)
    resid = [*(HookPoint(b, True, N_UNITS) for b in blocks), HookPoint(blocks[-1], False, N_UNITS)]
    attention = {number: block.self_attn for number, block in enumerate(blocks)}
    shape = Shape(N_BLOCKS, N_UNITS, N_HEADS, N_VOCAB, tuple(attention))
    sites = {"resid": dict(enumerate(resid))}
    anatomy = Anatomy(model, blocks, attention, sites, model.model.norm, shape)
    vars(anatomy)["device"] = torch.device("meta")
    return anatomy


@cache
def plain_counts(n_texts, length):
    token_ids = torch.zeros(n_texts, length, dtype=torch.long, device="meta")
    # transformers drops the mask of unpadded texts, but only after looking at values.
    no_mask = mock.patch.object(modeling_llama, "create_causal_mask", return_value=None)
    decoder = llama_8b().model.model
    with no_mask, torch.no_grad(), counting("meta") as counts:
        decoder(token_ids, use_cache=False)
    return counts


def captured_counts(lengths, layers):
    """Count a capture of every token of random texts, which all start with the BOS token."""
    random = np.random.default_rng(0)
    inputs = [ModelInput(np.append(0, random.integers(1, N_VOCAB, n - 1))) for n in lengths]
    numbers = np.repeat(np.arange(len(lengths)), lengths)
    positions = ranges([0] * len(lengths), lengths)
    is_stored = (positions > 0) | (numbers == 0)
    read = Read("resid", layers, numbers[is_stored], positions[is_stored])
    runner = TreeRunner(llama_8b(), fused=True)
    with torch.no_grad(), counting("meta") as counts:
        runner.run(inputs, [read])
    return counts


def assert_near(ours, plain, label):
    kernels, n_bytes = ours.n_kernels / plain.n_kernels, ours.n_bytes / plain.n_bytes
    print(f"\n{label}: {ours.n_kernels:,} kernels, {kernels:.2f}x; bytes {n_bytes:.2f}x")
    assert 1 <= kernels <= MAX_RATIO and 1 <= n_bytes <= MAX_RATIO, ours.report(20)


@pytest.mark.parametrize("length", [32, 128, 1024, 2048, 8192, 32_768])
def test_every_layer_costs_little_more_than_a_plain_pass(length):
    n_texts = max(GPU_PASS_TOKENS // length, 1)
    ours = captured_counts([length] * n_texts, range(N_BLOCKS + 1))
    assert_near(ours, plain_counts(n_texts, length), f"{length:,} tokens")


def test_texts_of_mixed_lengths_cost_little_more_than_as_many_equal_ones():
    lengths = np.linspace(100, 412, 32).round().astype(int).tolist()
    assert sum(lengths) == 32 * 256
    ours = captured_counts(lengths, [N_BLOCKS])
    assert_near(ours, plain_counts(32, 256), "100 to 412 tokens")
