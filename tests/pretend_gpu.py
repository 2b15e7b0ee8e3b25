"""Pretend CUDA devices, for testing GPU code on a machine that has none.

A pretend CUDA tensor is a CPU tensor whose storage is labelled with a device. Values and gradients
are therefore real. Every call to torch is intercepted, and is held to CUDA's rules:

- An operation's tensors must be on one device. CPU scalars and CPU indices are exempt.
- NumPy cannot read a CUDA tensor, and a CPU generator cannot fill one.
- A result that does not fit in the device's free memory raises `torch.OutOfMemoryError`.

    with PretendGpus(2) as gpus:
        model.to("cuda:1")
        gpus.leave_free(10**6)

`Tensor.to`, `torch.set_default_device`, `from_pretrained(device_map=...)` and accelerate's hooks
all work as usual. The rules apply only in the thread that entered the context.

It cannot show races between streams, the rounding of real kernels, or speed. It does not count the
memory that is used inside a single operation or a backward pass.
"""

import gc
import os
from contextlib import ExitStack, nullcontext
from types import SimpleNamespace
from unittest import mock

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils import _device as default_device

CPU = torch.device("cpu")
TOTAL_MEMORY = 16 * 2**30
# transformers chooses the kernels of a mixture of experts by the last four.
PROPERTIES = SimpleNamespace(
    total_memory=TOTAL_MEMORY, major=8, minor=0, memory_clock_rate=10**6, memory_bus_width=5120
)
# These take tensors on any two devices.
CROSS_DEVICE = {"copy_", "view_as", "expand_as", "__set__", "_has_compatible_shallow_copy_type"}


def device_of(tensor):
    """Return the device that a tensor pretends to be on."""
    allocation = getattr(tensor.untyped_storage(), "allocation", None)
    return allocation.device if allocation else tensor.untyped_storage().device


def real_gpu():
    """Return a context for a real GPU, in which attention fails unless a fused kernel takes it."""
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION])


class PretendGpus(TorchFunctionMode):
    """A context in which this machine seems to have `count` CUDA devices."""

    def __init__(self, count=1):
        super().__init__()
        self.devices = [torch.device("cuda", index) for index in range(count)]
        self.capacity = dict.fromkeys(self.devices, TOTAL_MEMORY)
        self.used = dict.fromkeys(self.devices, 0)
        self.peak = dict.fromkeys(self.devices, 0)
        self.n_refused = 0
        """How many allocations have run out of memory."""
        self._patches = ExitStack()

    def leave_free(self, n_bytes):
        """Let other programs take all but `n_bytes` of each device's free memory."""
        gc.collect()
        self.capacity = {device: used + n_bytes for device, used in self.used.items()}

    def __enter__(self):
        stream = mock.Mock()  # Work is done at once, so there is nothing to wait for.
        cuda = mock.patch.multiple(
            torch.cuda,
            device_count=lambda: len(self.devices),
            current_device=lambda: 0,
            get_device_properties=lambda _: PROPERTIES,
            is_current_stream_capturing=lambda: False,
            mem_get_info=lambda device: (self._free(_as_device(device)), TOTAL_MEMORY),
            Stream=lambda _: stream,
            current_stream=lambda _: stream,
            Event=lambda **_: stream,
            stream=nullcontext,
        )
        self._patches.enter_context(cuda)
        self._patches.enter_context(mock.patch.object(Tensor, "record_stream", lambda *_: None))
        flash = mock.patch.object(torch.backends.cuda, "can_use_flash_attention", _suits_flash)
        self._patches.enter_context(flash)
        # Otherwise transformers loads weights in other threads, which have no pretend devices.
        self._patches.enter_context(mock.patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"))
        return super().__enter__()

    def __exit__(self, *error):
        super().__exit__(*error)
        self._patches.close()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        if name == "__get__":
            return _get_attribute(function, args[0])
        if function is torch.device:
            is_index = args and isinstance(args[0], int)
            return _as_device(args[0]) if is_index else function(*args, **kwargs)
        if function is torch.autograd.grad:
            pairs = zip(function(*args, **kwargs), _tensors(args[1]), strict=True)
            return tuple(self._place(gradient.clone(), device_of(x)) for gradient, x in pairs)
        if name in ("to", "cpu", "cuda", "type_as"):
            return self._move(args[0], *_destination(name, args[1:], kwargs))
        if name in ("pin_memory", "numpy", "__array__"):
            return _host_operation(name, function, args, kwargs)
        if name in CROSS_DEVICE or name == "_parse_to":
            return function(*args, **kwargs)
        if kwargs.get("device") is not None or function in default_device._device_constructors():
            return self._create(function, args, kwargs)
        device = _common_device(name, _operands(name, args, kwargs))
        _require_matching_generator(kwargs, device)
        return self._place(function(*args, **kwargs), device)

    def _create(self, function, args, kwargs):
        """Run a function such as `torch.zeros` or `torch.as_tensor`, which takes a device."""
        source = args[0] if args and isinstance(args[0], Tensor) else None
        asked = kwargs.get("device")
        if asked is None:
            asked = default_device.CURRENT_DEVICE or (CPU if source is None else device_of(source))
        device = _as_device(asked)
        if function is torch.as_tensor and source is not None:
            return self._move(source, device, kwargs.get("dtype"))
        _require_matching_generator(kwargs, device)
        kwargs.pop("pin_memory", None)
        if device.type != "cuda":
            return function(*args, **kwargs | {"device": device})
        # A copy, because `as_tensor` would share an array's memory.
        return self._place(function(*args, **kwargs | {"device": CPU}).clone(), device)

    def _move(self, tensor, device, dtype=None, copy=False):
        source = device_of(tensor)
        device = source if device is None else _as_device(device)
        real = CPU if device.type == "cuda" else device
        return self._place(tensor.to(real, dtype, copy=copy or device != source), device)

    def _place(self, result, device):
        """Label the new storages in an operation's result, and take their memory."""
        for tensor in _tensors(result) if device.type == "cuda" else ():
            storage = tensor.untyped_storage()
            if not hasattr(storage, "allocation") and not tensor.is_meta:
                if storage.nbytes() > self._free(device):
                    self.n_refused += 1
                    raise torch.OutOfMemoryError(f"CUDA out of memory on {device}.")
                storage.allocation = _Allocation(self.used, device, storage.nbytes())
                self.peak[device] = max(self.peak[device], self.used[device])
        return result

    def _free(self, device):
        return self.capacity[device] - self.used[device]


class _Allocation:
    """Memory that is in use for as long as the storage that holds this object lives."""

    def __init__(self, used, device, n_bytes):
        self._used, self.device, self._n_bytes = used, device, n_bytes
        used[device] += n_bytes

    def __del__(self):
        self._used[self.device] -= self._n_bytes


def _suits_flash(inputs):
    is_half = inputs.query.dtype != torch.float32
    return is_half and inputs.key.shape[-1] == inputs.value.shape[-1] <= 256


def _as_device(name):
    if isinstance(name, int):
        return torch.device("cuda", name)
    device = torch.device(name)
    return torch.device("cuda", device.index or 0) if device.type == "cuda" else device


def _tensors(value):
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, tuple | list):
        return [tensor for part in value for tensor in _tensors(part)]
    return []


def _get_attribute(getter, tensor):
    attribute = getattr(getter.__self__, "__name__", "")
    if attribute == "device":
        return device_of(tensor)
    if attribute in ("is_cuda", "is_cpu"):
        return device_of(tensor).type == attribute.removeprefix("is_")
    return getter(tensor)


def _destination(name, args, kwargs):
    """Return the device and the type that a call such as `to` asks for, and whether to copy."""
    if name in ("cpu", "cuda"):
        return (args[0] if args else name,)
    device, dtype = kwargs.get("device"), kwargs.get("dtype")
    for argument in args:
        if isinstance(argument, Tensor):
            device, dtype = device_of(argument), argument.dtype
        elif isinstance(argument, torch.dtype):
            dtype = argument
        elif argument is not None and not isinstance(argument, bool):
            device = argument
    return device, dtype, kwargs.get("copy", False)


def _host_operation(name, function, args, kwargs):
    """Run an operation that only works on a CPU tensor."""
    tensor, device = args[0], device_of(args[0])
    if name == "pin_memory":
        if device != CPU:
            raise RuntimeError(f"cannot pin a tensor on {device}: only CPU tensors can be pinned")
        return tensor.clone()
    if device.type == "cuda" and not kwargs.get("force"):
        raise TypeError(f"can't convert {device} device type tensor to numpy.")
    return function(*args, **kwargs)


def _operands(name, args, kwargs):
    """Return the tensors of a call that must share a device."""
    if name not in ("__getitem__", "__setitem__"):
        return _tensors([*args, *kwargs.values()])
    target, index, *assigned = args
    indices = [tensor for tensor in _tensors(index) if device_of(tensor) != CPU]
    parts = index if isinstance(index, tuple) else (index,)
    # Assigning to a slice is a copy, which may cross devices. Assigning by index is not.
    is_by_index = any(isinstance(part, list) or getattr(part, "ndim", 0) for part in parts)
    return [target, *indices, *(_tensors(assigned) if is_by_index else ())]


def _common_device(name, tensors):
    found = {device for x in tensors if (device := device_of(x)) != CPU or x.ndim}
    if len(found) > 1:
        names = " and ".join(sorted(map(str, found)))
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got {names}")
    return found.pop() if found else CPU


def _require_matching_generator(kwargs, device):
    if device.type == "cuda" and kwargs.get("generator") is not None:
        raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
