"""Copies between the host and the model's device that leave a GPU free to compute."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

# torch keeps pinned memory for reuse, so one huge query must not claim it.
MAX_PINNED_BYTES = 2**32


def upload(values: Any, device: torch.device) -> Tensor:
    """Queue a copy of an array or a list. From unpinned memory, it would wait for the GPU."""
    tensor = torch.as_tensor(values, device="cpu")
    if device.type != "cuda":
        return tensor.to(device)
    return tensor.pin_memory().to(device, non_blocking=True)


def start_download(tensors: Sequence[Tensor]) -> Callable[[], list[NDArray[Any]]]:
    """Returns a function that waits for the copies. Any thread may call it."""
    device = tensors[0].device
    if device.type != "cuda":
        arrays = [tensor.cpu().numpy() for tensor in tensors]
        return lambda: arrays
    # On a stream of their own, the copies overlap the next partition's pass.
    stream, copies = torch.cuda.Stream(device), []
    stream.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(stream):
        for tensor in tensors:
            pinned = tensor.nbytes <= MAX_PINNED_BYTES
            copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=pinned)
            copies.append(copy.copy_(tensor, non_blocking=True))
            tensor.record_stream(stream)  # Or the next pass could reuse its memory too soon.
    done = stream.record_event(torch.cuda.Event(blocking=True))

    def wait() -> list[NDArray[Any]]:
        done.synchronize()
        return [copy.numpy() for copy in copies]

    return wait
