"""That the kernel counter gives the known counts of small computations, on each kind of device."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
from kernel_counts import counting
from pretend_gpu import PretendGpus
from torch.nn.functional import linear, scaled_dot_product_attention

from fcdb.model.hardware import upload


@pytest.fixture(params=["cpu", "meta", "cuda"])
def device(request):
    with PretendGpus() if request.param == "cuda" else nullcontext():
        yield request.param


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    ("work", "expected"),
    [
        (lambda x: x.T[1:].unsqueeze(0).to(x.device), (0, 0, 0)),
        (lambda x: torch.empty(4, device=x.device), (0, 0, 0)),
        (lambda x: torch.ones(4, device=x.device), (1, 16, 0)),
        (lambda x: (x + 1).half(), (2, 96, 0)),
        (lambda x: linear(x[None], x), (1, 64, 0)),
        (lambda x: x.__setitem__(0, x[1]), (1, 16, 0)),
        (lambda x: scaled_dot_product_attention(*[x[None, None]] * 3, is_causal=True), (1, 64, 0)),
        (lambda x: torch.cat([x] * 100), (2, 6400, 0)),
        (lambda x: x.sum().item(), (1, 4, 1)),
        (lambda x: x.cpu(), (1, 64, 1)),
        (lambda x: x.tolist(), (0, 0, 1)),
    ],
)
def test_kernels_bytes_and_waits(device, mode, work, expected):
    x = torch.ones(4, 4, device=device)
    with mode(), counting(device) as counts:
        work(x)
    assert (counts.n_kernels, counts.n_bytes, counts.n_waits) == expected, counts.report()


@pytest.mark.parametrize(
    ("work", "n_waits"),
    [
        (torch.nonzero, 1),
        (lambda x: x[x > 0], 1),
        (lambda x: x[np.array([0, 1])], 1),
        (lambda x: torch.ones(2).to(x.device), 1),
        (lambda x: torch.as_tensor(np.ones(2), device=x.device), 1),
        (lambda x: x[upload([0, 1], x.device)], 0),
        (lambda x: torch.ones(2).sum().item(), 0),
    ],
)
def test_hidden_waits_are_seen_and_the_hosts_own_work_is_not(work, n_waits):
    with PretendGpus():
        x = torch.ones(4, device="cuda")
        with counting("cuda") as counts:
            work(x)
    assert counts.n_waits == n_waits, counts.report()
