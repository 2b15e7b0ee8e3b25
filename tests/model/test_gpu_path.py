"""That capture never waits for its device. Only the CUDA tests can show the copies at work."""

from contextlib import contextmanager

import numpy as np
import pytest
import tiny
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fcdb.ingest.capturer import Capturer
from fcdb.model import hardware

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no cuda device")


class NoWaiting(TorchDispatchMode):
    """Fails on an operation whose result, or whose result's shape, the host has to read."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
        by_number = operation is torch.ops.aten.index.Tensor and all(
            index is None or index.dtype != torch.bool for index in args[1]
        )
        assert by_number or waits.isdisjoint(operation.tags), operation
        return operation(*args, **(kwargs or {}))


@contextmanager
def no_cuda_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize(
    ("device", "watch"),
    [("cpu", NoWaiting), pytest.param("cuda", no_cuda_waiting, marks=needs_cuda)],
)
@pytest.mark.parametrize(
    ("family", "dtype", "stored"),
    [
        ("qwen2", "bfloat16", "float32"),
        ("gemma2", "float32", "float32"),
        ("qwen2", "bfloat16", "int8"),
    ],
)
def test_a_partition_is_queued_without_waiting(
    db, monkeypatch, family, dtype, stored, device, watch
):
    model, tokenizer = tiny.make_model(family)
    model.to(device, getattr(torch, dtype))
    compute, used = Capturer.compute, set()

    def watched(capturer, *arguments):
        used.add(capturer.record["method"])
        with watch():
            return compute(capturer, *arguments)

    monkeypatch.setattr(Capturer, "compute", watched)
    options = dict(dtype=dtype, store_dtype=stored, partition_tokens=128)
    db.ingest(model, tiny.QUERIES, tokenizer=tokenizer, **options)
    assert used == {"tree"}


@pytest.mark.parametrize("read", [float, torch.nonzero, lambda values: values[values > 0]])
def test_the_watch_sees_waiting(read):
    with pytest.raises(AssertionError), NoWaiting():
        read(torch.ones(1))


@needs_cuda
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
