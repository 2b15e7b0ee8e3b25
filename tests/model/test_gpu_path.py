"""That capture never waits for its device. Only the CUDA tests can show the copies at work."""

from contextlib import contextmanager, nullcontext

import numpy as np
import pytest
import tiny
import torch
from kernel_counts import counting
from pretend_gpu import PretendGpus

from fcdb.ingest.capturer import Capturer
from fcdb.model import hardware


@contextmanager
def no_counted_waiting():
    with counting("cuda") as counts:
        yield
    assert counts.n_kernels and not counts.n_waits, counts.report()


@contextmanager
def no_cuda_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.filterwarnings("ignore:Synchronization debug mode is a prototype")
@pytest.mark.parametrize(
    ("gpus", "watch"),
    [
        (PretendGpus, no_counted_waiting),
        pytest.param(nullcontext, no_cuda_waiting, marks=pytest.mark.cuda),
    ],
)
@pytest.mark.parametrize(
    ("family", "dtype", "stored"),
    [
        ("qwen2", "bfloat16", "float32"),
        ("gemma2", "float32", "float32"),
        ("qwen2", "bfloat16", "int8"),
    ],
)
def test_a_partition_is_queued_without_waiting(db, monkeypatch, family, dtype, stored, gpus, watch):
    model, tokenizer = tiny.make_model(family)
    compute, used = Capturer.compute, set()

    def watched(capturer, *arguments, **options):
        used.add(capturer.record["method"])
        with watch():
            return compute(capturer, *arguments, **options)

    monkeypatch.setattr(Capturer, "compute", watched)
    options = dict(dtype=dtype, store_dtype=stored, partition_tokens=128)
    with gpus():
        model.to("cuda", getattr(torch, dtype))
        db.ingest(model, tiny.QUERIES, tokenizer=tokenizer, **options)
    assert used == {"tree"}


@pytest.mark.cuda
@pytest.mark.parametrize("max_pinned", [0, hardware.MAX_PINNED_BYTES])
def test_downloads_are_whole_though_the_gpu_reuses_their_memory(monkeypatch, max_pinned):
    monkeypatch.setattr(hardware, "MAX_PINNED_BYTES", max_pinned)
    busy, waiting = torch.randn(4096, 4096, device="cuda"), []
    for number in range(8):
        _ = busy @ busy  # So that the values are not ready when their copy is queued.
        values = hardware.upload([number], busy.device).float().repeat(2**24)
        waiting.append(hardware.start_download([values]))
    for number, wait in enumerate(waiting):
        np.testing.assert_array_equal(wait()[0], number)
