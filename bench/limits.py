"""What the machine can do at best: the bare forward pass, matrix products and the disk."""

import time

import numpy as np
import torch

from fcdb.model.precision import computing_in
from fcdb.store.files import sync

WRITE_BYTES = 2**24


def device_seconds(work, device):
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    wait()
    started = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - started


def bare_forward(model, n_tokens, n_texts, batch_tokens):
    """Seconds for the blocks alone over this many tokens, with no padding and nothing kept."""
    width = round(n_tokens / n_texts)
    texts = torch.randint(1000, (round(n_tokens / width), width), device=model.device)

    def forward():
        for ids in texts.split(max(batch_tokens // width, 1)):
            model.get_decoder()(ids, use_cache=False)

    dtype = str(model.dtype).removeprefix("torch.")
    with computing_in(model, dtype):
        return device_seconds(forward, model.device) * n_tokens / texts.numel()


def linear_layers(model):
    return [m for m in model.get_decoder().modules() if isinstance(m, torch.nn.Linear)]


def operations_per_token(model):
    return 2 * sum(layer.weight.numel() for layer in linear_layers(model))


def matrix_rate(model, batch_tokens):
    """Operations a second in the model's own matrix products."""
    layers, where = linear_layers(model), {"device": model.device, "dtype": model.dtype}
    inputs = {n: torch.randn(batch_tokens, n, **where) for n in {m.in_features for m in layers}}

    def multiply():
        for layer in layers:
            layer(inputs[layer.in_features])

    with torch.no_grad():
        seconds = min(device_seconds(multiply, model.device) for _ in range(2))
    return operations_per_token(model) * batch_tokens / seconds


def disk_rate(folder, n_bytes):
    """Bytes a second, for one flushed file."""
    block, count = np.random.default_rng(0).bytes(WRITE_BYTES), max(n_bytes // WRITE_BYTES, 1)
    path, started = folder / "trial", time.perf_counter()
    with path.open("xb") as file:
        for _ in range(count):
            file.write(block)
    sync(path)
    seconds = time.perf_counter() - started
    path.unlink()
    return count * WRITE_BYTES / seconds
