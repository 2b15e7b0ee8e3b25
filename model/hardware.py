"""Which device to use, and how much it holds."""

import torch

from fcdb.errors import UsageError
from fcdb.model.options import ALL_GPUS

# The rest is for activations, the cache and the lens.
WEIGHT_SHARE = 0.8
# Enough rows for fast matrix products.
CPU_PASS_TOKENS = 1024
CPU_PASS_VALUES = 2**18
GPU_PASS_TOKENS = 8192


def choose_device(name: str | None) -> torch.device:
    """The named device, or else the first of CUDA, MPS and the CPU that is there."""
    counts = {"cuda": torch.cuda.device_count(), "mps": torch.mps.device_count(), "cpu": 1}
    if name in (None, "auto", ALL_GPUS):
        return torch.device(next(kind for kind, count in counts.items() if count))
    kind, _, index = str(name).lower().partition(":")
    if not (index or "0").isdecimal() or int(index or 0) >= counts.get(kind, 0):
        present = [f"cuda:{i}" for i in range(counts["cuda"])] + ["mps"] * counts["mps"] + ["cpu"]
        raise UsageError(f"There is no device {name!r} here. Use {' or '.join(present)}.")
    return torch.device(str(name).lower())


def weight_budget(device: torch.device) -> float:
    """Bytes of weights that fit. Total memory decides, so that the answer is the same each day."""
    if device.type == "cuda":
        return WEIGHT_SHARE * int(torch.cuda.get_device_properties(device).total_memory)
    if device.type == "mps":
        return WEIGHT_SHARE * torch.mps.recommended_max_memory()
    from distributed.system import MEMORY_LIMIT  # It knows a container's limit.

    return WEIGHT_SHARE * MEMORY_LIMIT


def gpus_to_spread_over(name: str | None) -> list[torch.device]:
    count = torch.cuda.device_count() if name == ALL_GPUS else 0
    return [torch.device("cuda", index) for index in range(count)]


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA has an exception type for it."""
    phrases = ("out of memory", "can't allocate memory")
    said = isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in phrases)
    return said or isinstance(error, torch.OutOfMemoryError)


def pass_tokens(device: torch.device, n_units: int) -> int:
    """Return how many tokens one pass takes. A CPU is fastest on what stays in its cache."""
    if device.type != "cpu":
        return GPU_PASS_TOKENS
    return max(CPU_PASS_TOKENS, CPU_PASS_VALUES // n_units)
