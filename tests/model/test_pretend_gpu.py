"""That the pretend GPUs raise where CUDA would, and only there."""

import pytest
import torch
from pretend_gpu import PretendGpus


@pytest.fixture
def gpus():
    with PretendGpus(2) as pretended:
        yield pretended


@pytest.mark.parametrize("other", ["cpu", "cuda:1"])
@pytest.mark.parametrize(
    "mix",
    [
        torch.add,
        torch.equal,
        lambda x, y: torch.cat([x, y]),
        lambda x, y: x.index_select(0, y),
        lambda x, y: y[x],
        lambda x, y: x.__setitem__([0, 1], y),
    ],
)
def test_mixed_devices_are_caught(gpus, mix, other):
    x = torch.arange(2, device="cuda")
    mix(x, x.clone())
    with pytest.raises(RuntimeError, match="same device"):
        mix(x, x.to(other))


def test_scalars_indices_and_copies_may_come_from_the_cpu(gpus):
    x = torch.arange(3.0, device="cuda:1")
    x[:2] = torch.tensor([5.0, 6.0])
    result = x[torch.tensor([1, 2])] * torch.tensor(2.0)
    assert (str(result.device), result.is_cuda, result.tolist()) == ("cuda:1", True, [12, 4])


def test_numpy_and_cpu_generators_need_a_cpu_tensor(gpus):
    x = torch.ones(2, device="cuda")
    assert x.cpu().numpy().tolist() == [1, 1]
    with pytest.raises(TypeError, match="numpy"):
        x.numpy()
    with pytest.raises(RuntimeError, match="generator"):
        x.uniform_(generator=torch.Generator())


def test_the_default_device_applies(gpus):
    with torch.device("cuda"):
        assert torch.ones(2).is_cuda and torch.ones(2, device="cpu").is_cpu
    assert torch.ones(2).is_cpu


def test_gradients_return_to_their_own_device(gpus):
    x = torch.tensor([1.0, 2.0], device="cuda:0", requires_grad=True)
    [gradient] = torch.autograd.grad(x.to("cuda:1").square().sum(), x)
    assert (gradient.device, gradient.tolist()) == (x.device, [2, 4])


def test_each_device_has_its_own_memory_which_is_freed_with_its_tensors(gpus):
    gpus.leave_free(1000)
    x = torch.zeros(200, device="cuda:0")  # It takes 800 bytes, and its view takes none.
    view, elsewhere = x[:100], x.to("cuda:1")
    del x
    for allocate in (lambda: view + 1, lambda: elsewhere.to("cuda:0")):
        with pytest.raises(torch.OutOfMemoryError):
            allocate()
    view = None
    assert elsewhere.to("cuda:0").device.index == 0
    assert gpus.n_refused == 2


def test_the_devices_are_gone_afterwards():
    before = torch.cuda.device_count()
    with PretendGpus(before + 1):
        assert torch.cuda.device_count() == before + 1
    assert torch.cuda.device_count() == before
