"""Which device to use, and how much it holds."""

import warnings

import torch
from dask.system import CPU_COUNT

from fcdb.errors import ModelError, UsageError
from fcdb.model.options import ALL_GPUS
from fcdb.terminal import human_size

# The rest is for activations, the cache and the lens.
WEIGHT_SHARE = 0.8
# Of the memory that other programs leave free on a GPU, weights may take this much.
FREE_SHARE = 0.9
# Enough rows for fast matrix products.
CPU_PASS_TOKENS = 1024
CPU_PASS_VALUES = 2**18
GPU_PASS_TOKENS = 8192


def choose_device(name: str | None) -> torch.device:
    """Return the named device, or else the first of CUDA, MPS and the CPU that works."""
    counts = {"cuda": torch.cuda.device_count(), "mps": torch.mps.device_count(), "cpu": 1}
    if name in (None, "auto", ALL_GPUS):
        first = torch.device(next(kind for kind, count in counts.items() if count))
        if name == ALL_GPUS:
            for gpu in gpus_to_spread_over(name):
                _require_usable(gpu)
        if fault := _fault_of(first):
            warnings.warn(f"{fault} The CPU is used instead.", stacklevel=1)
        return torch.device("cpu") if fault else first
    kind, _, index = str(name).lower().partition(":")
    if not (index or "0").isdecimal() or int(index or 0) >= counts.get(kind, 0):
        present = [f"cuda:{i}" for i in range(counts["cuda"])] + ["mps"] * counts["mps"] + ["cpu"]
        raise UsageError(f"There is no device {name!r} here. Use {' or '.join(present)}.")
    _require_usable(device := torch.device(str(name).lower()))
    return device


def _require_usable(device: torch.device) -> None:
    if fault := _fault_of(device):
        raise ModelError(f"{fault} Check its driver and torch's build, or use --device cpu.")


def _fault_of(device: torch.device) -> str | None:
    """Say why a device cannot compute, if so. A GPU is listed even if its driver is too old."""
    try:
        torch.ones(1, device=device).add(1).item()
    except Exception as error:  # torch raises several kinds, AssertionError among them.
        reason = str(error).strip().partition("\n")[0][:300].rstrip(".")
        return f"The device {device} is listed, but cannot be used: {reason}."
    return None


def weight_budget(device: torch.device) -> float:
    """Bytes of weights that fit. Total memory decides, so that the answer is the same each day."""
    if device.type == "cuda":
        return WEIGHT_SHARE * int(torch.cuda.get_device_properties(device).total_memory)
    if device.type == "mps":
        return WEIGHT_SHARE * torch.mps.recommended_max_memory()
    from distributed.system import MEMORY_LIMIT  # It knows a container's limit.

    return WEIGHT_SHARE * MEMORY_LIMIT


def memory_to_offer(gpus: list[torch.device]) -> dict[int | str, int]:
    """Return the bytes of weights that each GPU can take now, and that the host can take over."""
    torch.cuda.empty_cache()  # Memory that torch has cached would not count as free.
    offered: dict[int | str, int] = {
        gpu.index: int(min(weight_budget(gpu), FREE_SHARE * torch.cuda.mem_get_info(gpu)[0]))
        for gpu in gpus
    }
    offered["cpu"] = int(weight_budget(torch.device("cpu")))
    return offered


def no_room_for_weights(
    model: str, n_bytes: int, device: str | None, room: float, can_halve: bool
) -> ModelError:
    """Return the refusal, with those remedies that would work on this machine."""
    place, remedies = choose_device(device), []
    if place.type == "cuda" and n_bytes <= sum(map(weight_budget, gpus_to_spread_over(ALL_GPUS))):
        remedies.append("--device-map auto")
    if place.type != "cpu" and n_bytes <= weight_budget(torch.device("cpu")):
        remedies.append("--device cpu")
    if can_halve:
        remedies.append("--dtype bfloat16")
    holder = "the GPUs have" if gpus_to_spread_over(device) else f"{place} has"
    return ModelError(
        f"{model} needs {human_size(n_bytes)} for its weights, but {holder} room for "
        f"{human_size(room)}. Use {', '.join([*remedies, 'a smaller model'])} or a larger machine."
    )


def gpus_to_spread_over(name: str | None) -> list[torch.device]:
    count = torch.cuda.device_count() if name == ALL_GPUS else 0
    return [torch.device("cuda", index) for index in range(count)]


def takes_every_core(device: torch.device) -> bool:
    """Return whether a pass leaves no core free.

    torch's threads wait for each other at every step, so other work then holds all of them up.
    """
    return device.type == "cpu" and torch.get_num_threads() >= CPU_COUNT


def pass_tokens(device: torch.device, n_units: int) -> int:
    """Return how many tokens one pass takes. A CPU is fastest on what stays in its cache."""
    if device.type != "cpu":
        return GPU_PASS_TOKENS
    return max(CPU_PASS_TOKENS, CPU_PASS_VALUES // n_units)
