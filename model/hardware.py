"""Devices and their memory: choosing one, copying to it, offloading and out-of-memory retries."""

import gc
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import numpy as np
import torch
from accelerate import dispatch_model
from accelerate.hooks import remove_hook_from_submodules
from accelerate.utils import align_module_device, has_offloaded_params
from dask.system import CPU_COUNT
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import Module

from fcdb.errors import ModelError, UsageError
from fcdb.model.options import ALL_GPUS, STREAMED
from fcdb.terminal import Reporter, human_size

# The share of a device's memory for weights. The rest is for activations, cache and lens.
WEIGHT_SHARE = 0.8
# Of the memory that other programs leave free on a GPU, weights may take this much.
FREE_SHARE = 0.9
# Enough tokens per pass for efficient matrix products.
CPU_PASS_TOKENS = 1024
CPU_PASS_VALUES = 2**18
GPU_PASS_TOKENS = 8192

# torch never releases pinned memory, so a single huge result must not be pinned.
MAX_PINNED_BYTES = 2**32

Item = TypeVar("Item")
Result = TypeVar("Result")


def choose_device(name: str | None) -> torch.device:
    """Return the named device, or by default the first of CUDA, MPS and the CPU that is present.

    If the default device does not work, warn and return the CPU. If a named device is absent or
    does not work, raise an error.
    """
    counts = {"cuda": torch.cuda.device_count(), "mps": torch.mps.device_count(), "cpu": 1}
    name = name.removeprefix(STREAMED) if isinstance(name, str) else name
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
    device = torch.device(str(name).lower())
    _require_usable(device)
    return device


def _require_usable(device: torch.device) -> None:
    if fault := _fault_of(device):
        raise ModelError(f"{fault} Check its driver and torch's build, or use `--device cpu`.")


def _fault_of(device: torch.device) -> str | None:
    """Return the reason why a device cannot compute, or None if it works.

    torch lists a GPU even if its driver is too old.

    It is tested with a tiny computation.
    """
    try:
        torch.ones(1, device=device).add(1).item()
    except Exception as error:  # torch raises several kinds, AssertionError among them.
        reason = str(error).strip().partition("\n")[0][:300].rstrip(".")
        return f"The device {device} is listed, but cannot be used: {reason}."
    return None


def weight_budget(device: torch.device) -> float:
    """Return how many bytes of weights fit on a device.

    This depends on total memory and not free memory, so that the answer is reproducible.
    """
    if device.type == "cuda":
        return WEIGHT_SHARE * int(torch.cuda.get_device_properties(device).total_memory)
    if device.type == "mps":
        return WEIGHT_SHARE * torch.mps.recommended_max_memory()
    from distributed.system import MEMORY_LIMIT  # It knows a container's limit.

    return WEIGHT_SHARE * MEMORY_LIMIT


def memory_to_offer(gpus: list[torch.device]) -> dict[int | str, int]:
    """Return accelerate's `max_memory`: the bytes of weights each GPU and the host can take."""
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
    """Return the error for weights that do not fit, with the remedies that apply here.

    `n_bytes` is the size of the weights of the model named `model`, and `room` is the number of
    bytes that `device` can hold. `can_halve` says whether they would fit in bfloat16.
    """
    place, remedies = choose_device(device), []
    if place.type == "cuda" and n_bytes <= sum(map(weight_budget, gpus_to_spread_over(ALL_GPUS))):
        remedies.append("`--device-map auto`")
    if place.type != "cpu" and n_bytes <= weight_budget(torch.device("cpu")):
        remedies.append("`--device cpu`")
    if can_halve:
        remedies.append("`--dtype bfloat16`")
    holder = "the GPUs have" if gpus_to_spread_over(device) else f"{place} has"
    return ModelError(
        f"{model} needs {human_size(n_bytes)} for its weights, but {holder} room for "
        f"{human_size(room)}. Use {', '.join([*remedies, 'a smaller model'])} or a larger machine."
    )


def gpus_to_spread_over(name: str | None) -> list[torch.device]:
    """Return every GPU if `name` is `ALL_GPUS`, and otherwise an empty list."""
    count = torch.cuda.device_count() if name == ALL_GPUS else 0
    return [torch.device("cuda", index) for index in range(count)]


def takes_every_core(device: torch.device) -> bool:
    """Return whether forward passes on `device` use all the CPU's cores.

    torch's threads synchronise after every operation, so any other work then delays them all.
    """
    return device.type == "cpu" and torch.get_num_threads() >= CPU_COUNT


def pass_tokens(device: torch.device, n_units: int, is_offloaded: bool) -> int:
    """Return the number of tokens per forward pass, for a model whose states have `n_units` units.

    On a CPU, a pass should fit in the cache, unless it must outlast the fetching of the weights.
    """
    if device.type != "cpu" or is_offloaded:
        return GPU_PASS_TOKENS
    return max(CPU_PASS_TOKENS, CPU_PASS_VALUES // n_units)


def upload(values: Any, device: torch.device) -> Tensor:
    """Copy an array or a list to `device`, without waiting for a GPU's queued work."""
    tensor = torch.as_tensor(values, device="cpu")
    if device.type != "cuda":
        return tensor.to(device)
    # A copy from unpinned memory would block.
    return tensor.pin_memory().to(device, non_blocking=True)


def as_index(indices: NDArray[np.int64], device: torch.device) -> slice | Tensor:
    """Return `indices` on `device`, or as a slice if they are consecutive, to save a copy."""
    if len(indices) and (np.diff(indices) == 1).all():
        return slice(int(indices[0]), int(indices[-1]) + 1)
    return upload(indices, device)


def take_rows(values: Tensor, index: slice | Tensor) -> Tensor:
    """Return the rows of `values` at an index from `as_index`, which may be on another device."""
    if isinstance(index, slice):
        return values[index]
    return values.index_select(0, index.to(values.device))


def start_download(tensors: Sequence[Tensor]) -> Callable[[], list[NDArray[Any]]]:
    """Start copying tensors to the host, and return a function that waits for the arrays.

    Any thread may call the returned function.
    """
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
            tensor.record_stream(stream)  # Otherwise the next pass could reuse its memory too soon.
    done = stream.record_event(torch.cuda.Event(blocking=True))

    def wait() -> list[NDArray[Any]]:
        done.synchronize()
        return [copy.numpy() for copy in copies]

    return wait


def execution_device(model: Module) -> torch.device:
    """Return the device on which a model or a layer takes its input.

    For offloaded weights, this is the device on which they run, and not where they are kept.
    """
    first = next(model.parameters())
    if not first.is_meta:
        return first.device
    hooks = (module._hf_hook for module in model.modules() if has_offloaded_params(module))
    hook: Any = next(hooks, None)
    if hook is None:
        raise _no_weights()
    return torch.device(hook.execution_device)


def host_weight(model: Module, name: str) -> Tensor:
    """Return the values of one of a model's parameters or buffers, on the CPU."""
    path, _, attribute = name.rpartition(".")
    owner = model.get_submodule(path)
    with weights_loaded(owner):
        weight: Tensor = getattr(owner, attribute).detach()
    if weight.is_meta:
        raise _no_weights()
    return weight.cpu()


@contextmanager
def weights_loaded(layer: Module) -> Iterator[None]:
    """Temporarily load a layer's offloaded weights onto the CPU."""
    with ExitStack() as loaded:
        for part in filter(has_offloaded_params, layer.modules()):
            loaded.enter_context(align_module_device(part, "cpu"))
        yield


@contextmanager
def offloading_suspended(model: Any) -> Iterator[None]:
    """Temporarily turn offloaded weights into ordinary parameters, so that they can be edited."""
    if not any(map(has_offloaded_params, model.modules())):
        yield
        return
    # If the map stayed, PEFT would dispatch the model again with a device map of its own.
    device_map = vars(model).pop("hf_device_map")
    remove_hook_from_submodules(model)
    model.tie_weights()
    yield
    dispatch_model(model, device_map, skip_keys=model._skip_keys_device_placement)


def _no_weights() -> ModelError:
    return ModelError(
        "Some of this model's weights are on the meta device, and have no values. Load it with "
        "from_pretrained, or give its name or folder."
    )


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether an error means out of memory. Only CUDA has an exception type for that."""
    phrases = ("out of memory", "can't allocate memory")
    said = isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in phrases)
    return said or isinstance(error, torch.OutOfMemoryError)


@contextmanager
def explaining_out_of_memory() -> Iterator[None]:
    """Turn an out-of-memory error that smaller batches could not avoid into a ModelError."""
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise ModelError(
            "The device ran out of memory on a single query. Free some of its memory, or change "
            "`--device`, and run the same command to resume. Or ingest shorter texts under a new "
            "`--name`, with `--max-tokens`."
        ) from error


class TokenBudget:
    """The number of tokens to process at a time, which halves whenever memory runs out.

    Work is often nested: a group of queries is loaded, and then goes through several passes. Only
    the outermost call retries, so that the group and its passes shrink together. Otherwise the
    passes would shrink to one token in the attempt to make room for a group that is too large.
    """

    def __init__(self, n_tokens: int, reporter: Reporter | None = None) -> None:
        self.n_tokens = self._n_initial = n_tokens
        self.reporter = reporter or Reporter(quiet=True)
        self._is_retrying = False

    @property
    def share(self) -> float:
        """The current budget as a fraction of the initial one."""
        return self.n_tokens / self._n_initial

    def retrying(
        self, work: Callable[[], Result], make_room: Callable[[], bool] = lambda: False
    ) -> Result:
        """Call `work` until it fits in memory, halving the budget after each failure.

        `work` must size itself from this budget. `make_room` is called after each failure. If it
        returns true, it has freed memory in another way, and the budget is not halved.
        """
        if self._is_retrying:
            return work()
        while True:
            self._is_retrying = True
            try:
                return work()
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                if not make_room():
                    if self.n_tokens == 1:
                        raise
                    self.n_tokens //= 2
                    self.reporter.say(f"Out of memory: trying {self.n_tokens:,} tokens at a time.")
            finally:
                self._is_retrying = False
            gc.collect()  # Reference cycles can still hold the failed attempt's tensors.

    def in_groups(self, sizes: Sequence[int], work: Callable[[slice], Result]) -> Iterator[Result]:
        """Yield `work(slice)` for consecutive groups of items whose `sizes` fit the budget.

        The sum of a group's `sizes` is at most the budget, but an oversized item runs on its own. A
        group that runs out of memory is retried with a smaller budget.
        """
        ends = np.cumsum([0, *sizes])

        def count(start: int) -> int:
            return int(np.searchsorted(ends, ends[start] + self.n_tokens, "right")) - 1 - start

        return self.in_slices(len(sizes), count, work)

    def in_parts(
        self, items: Sequence[Item], work: Callable[[Sequence[Item]], Result]
    ) -> Iterator[Result]:
        """Yield `work(part)` for consecutive parts of `items`.

        There is a single part while the budget has its initial size. Parts shrink in proportion to
        it.
        """

        def count(_: int) -> int:
            return math.ceil(len(items) * self.share)

        return self.in_slices(len(items), count, lambda some: work(items[some]))

    def in_slices(
        self, n_items: int, count: Callable[[int], int], work: Callable[[slice], Result]
    ) -> Iterator[Result]:
        """Yield `work(slice)` for consecutive slices, each `count(start)` items long.

        The slices cover `n_items`. After running out of memory, the budget is halved and `count` is
        called again, so `count` must depend on the budget.
        """
        start = 0

        def next_slice() -> tuple[Result, int]:
            stop = start + max(count(start), 1)
            return work(slice(start, stop)), stop

        while start < n_items:
            result, start = self.retrying(next_slice)
            yield result
