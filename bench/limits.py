"""What the machine can do at best: the bare forward pass, matrix products and the disk."""

import shutil
import time
from contextlib import ExitStack

import numpy as np
import torch

from fcdb.model.hooks import stop_pass, until_stopped
from fcdb.model.kernels import with_onednn
from fcdb.store.storage import DiskStorage

WRITE_BYTES, FILE_BYTES = 2**24, 2**28
TIMED_BATCHES = 10


def use_torchs_kernels():
    """Keep oneDNN from fcdb and from the bare pass, so that all have the same matrix products."""
    torch.backends.mkldnn.is_available = lambda: False


def device_seconds(work, device):
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    wait()
    started = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - started


def fastest(work, model):
    """Return the least seconds that `work` takes, with torch's own kernels or with oneDNN's."""
    has_choice = model.device.type == "cpu" and torch.backends.mkldnn.is_available()
    seconds = []
    for layers in [[], linear_layers(model)] if has_choice else [[]]:
        with torch.no_grad(), with_onednn(layers):
            seconds.append(device_seconds(work, model.device))
    return min(seconds)


def bare_forward(model, n_tokens, n_texts, batch_tokens, n_blocks=None):
    """Return the seconds of the blocks alone: fused attention, no padding and nothing kept.

    Up to `TIMED_BATCHES` equal batches are timed, and their time is scaled to `n_tokens`.
    """
    decoder, width = model.get_decoder(), round(n_tokens / n_texts)
    texts = torch.randint(model.config.vocab_size, (n_texts, width), device=model.device)
    batches = texts.split(max(round(batch_tokens / width), 1))[:TIMED_BATCHES]

    def forward(some=batches):
        for ids in some:
            with until_stopped():
                decoder(ids, use_cache=False)

    with ExitStack() as undo:
        undo.callback(model.set_attn_implementation, model.config._attn_implementation)
        model.set_attn_implementation("sdpa")
        if n_blocks is not None:
            undo.enter_context(decoder.layers[n_blocks].register_forward_pre_hook(stop_pass))
        fastest(lambda: forward(batches[:1]), model)  # Kernels are compiled, and memory mapped.
        return fastest(forward, model) * n_tokens / sum(ids.numel() for ids in batches)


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

    seconds = min(fastest(multiply, model) for _ in range(2))
    return operations_per_token(model) * batch_tokens / seconds


def disk_rate(folder, n_bytes):
    """Bytes a second for flushed files, each dropped from the system's cache, which is faster."""
    block, storage = np.random.default_rng(0).bytes(WRITE_BYTES), DiskStorage(folder / "trial")
    n_files, started = max(n_bytes // FILE_BYTES, 1), time.perf_counter()
    for name in map(str, range(n_files)):
        storage.put(name, [block] * (FILE_BYTES // WRITE_BYTES))
        storage.uncache(name)
    seconds = time.perf_counter() - started
    shutil.rmtree(storage.folder)
    return n_files * FILE_BYTES / seconds
