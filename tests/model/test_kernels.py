"""oneDNN's products equal torch's own. Every processor can run them, though not all gain."""

import numpy as np
import pytest
import tiny
import torch
from reference import plain_pass, relative_error

from fcdb.model import kernels
from fcdb.model.anatomy import dissect
from fcdb.model.inputs import ModelInput, Read
from fcdb.model.precision import computing_in
from fcdb.model.runner import PlainRunner
from fcdb.model.tree_runner import TreeRunner

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
TOKENS = np.arange(10, 47)


@pytest.fixture
def products(monkeypatch):
    """Use oneDNN for the smallest layers, and list the rows of each product."""
    seen, product = [], kernels._product

    def counted(inputs, *others):
        seen.append(inputs.shape[:-1].numel())
        return product(inputs, *others)

    monkeypatch.setattr(kernels, "prefers_onednn", lambda: True)
    monkeypatch.setattr(kernels, "MIN_WEIGHTS", 1)
    monkeypatch.setattr(kernels, "_product", counted)
    return seen


@pytest.mark.parametrize(
    ("family", "held"), [("qwen2", torch.float32), ("gpt2", torch.float32), ("llama", torch.half)]
)
def test_the_fast_runner_gives_plain_states_and_the_reference_keeps_torchs_kernels(
    family, held, products
):
    model = tiny.make_model(family)[0].to(held)
    read = Read.of_one("resid", range(4), np.arange(len(TOKENS)))
    with computing_in(model, "float32"):
        anatomy = dissect(model)
        products.clear()
        PlainRunner(anatomy).read_one(ModelInput(TOKENS), read)
        assert not products
        states = TreeRunner(anatomy, fused=True).read_one(ModelInput(TOKENS), read)
    assert set(products) == {len(TOKENS)}
    assert not any("forward" in vars(module) for module in model.modules())
    assert relative_error(states, plain_pass(model.float(), TOKENS)[0]) < 1e-4


@pytest.mark.parametrize("family", ["qwen2", "gpt2"])
def test_gradients_equal_torchs(family, products):
    model = tiny.make_model(family)[0]

    def gradient(layers):
        states = model.get_input_embeddings()(torch.tensor(TOKENS)[None]).detach().requires_grad_()
        with kernels.with_onednn(layers):
            logit = model(inputs_embeds=states).logits[0, -1, 7]
        return torch.autograd.grad(logit, states)[0]

    expected = gradient([])
    torch.testing.assert_close(
        gradient(kernels.layers_to_speed_up(model)), expected, atol=1e-4, rtol=1e-3
    )
    assert products


def test_rows_come_in_few_sizes_with_little_waste():
    sizes = {n: kernels.padded_rows(n) for n in range(kernels.MIN_ROWS, 1025)}
    assert len(set(sizes.values())) <= 32
    assert all(0 <= size - n < max(16, n / 8) for n, size in sizes.items())
