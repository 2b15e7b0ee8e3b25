"""Count the kernels that code would launch on a GPU, the bytes that they write, and its waits.

    with PretendGpus(), counting("cuda") as counts:
        experiment.patch(model=model)
    print(counts.n_kernels, counts.n_bytes, counts.n_waits, counts.report())

A kernel is an operation on the device that is neither a view nor a bare allocation. A copy to or
from the host is one, and so is a call of `scaled_dot_product_attention`, which is taken to be fused
and to write only its output.

A wait is an operation before which the host must let the device finish: reading a value, an
operation whose result's shape depends on values, or a blocking copy in either direction. Indexing
with a list, an array or a host tensor makes such a copy. Calls of `synchronize` are not seen.

The device may be "cuda" (real, or pretend if `PretendGpus` is entered first), "meta" or "cpu". Meta
tensors have no values, so whatever the host reads from one is zero. With "cpu", the host's own
tensors cannot be told from the device's: their operations count too, and only `Tensor.cpu` counts
as a copy. Only the thread that entered the context is counted.
"""

import math
import sys
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
# These launch nothing, although torch does not mark them as views.
NO_KERNEL = {
    aten.empty,
    aten.empty_like,
    aten.empty_strided,
    aten.new_empty,
    aten.new_empty_strided,
    aten._unsafe_view,
    aten._local_scalar_dense,
}
# These write only the rows that they are given, which are their last tensor.
SCATTERS = {aten.index_put_, aten.index_copy_, aten.index_add_, aten.scatter_, aten.scatter_add_}
COPIES = {"to", "cpu", "cuda", "copy_", "tensor", "as_tensor", "new_tensor"}
# The work of these functions is put down to their callers.
HELPERS = {"upload", "as_index", "take_rows"}
READS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


@dataclass
class Counts:
    """Kernels, bytes written and waits, each by the line of fcdb and the operation behind them."""

    kernels: Counter = field(default_factory=Counter)
    bytes: Counter = field(default_factory=Counter)
    waits: Counter = field(default_factory=Counter)

    @property
    def n_kernels(self):
        return self.kernels.total()

    @property
    def n_bytes(self):
        return self.bytes.total()

    @property
    def n_waits(self):
        return self.waits.total()

    def report(self, n_lines=10):
        """Return each total with its `n_lines` largest sources, as text."""
        lines = []
        for name, counter in vars(self).items():
            lines.append(f"{counter.total():,} {name}")
            lines += [f"{n:>18,}  {source}" for source, n in counter.most_common(n_lines)]
        return "\n".join(lines)


@contextmanager
def counting(device):
    """Count the work on devices of the type `device`, and yield the `Counts`."""
    calls = _Calls(torch.device(device).type)
    with calls, calls.operations:
        yield calls.counts


class _Operations(TorchDispatchMode):
    """Lists the primitive operations of one call to torch, which `_Calls` then counts."""

    def __init__(self):
        super().__init__()
        self.kernels, self.waits = [], []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, operation.overloadpacket.__name__
        if torch.is_inference_mode_enabled():  # Operations such as `linear` then arrive whole.
            with self:
                if (result := operation.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        if _reads_values(operation, args):
            self.waits.append(name)
        result = _run(operation, args, kwargs)
        is_view = operation.is_view or torch.Tag.inplace_view in operation.tags
        if not is_view and operation.overloadpacket not in NO_KERNEL:
            is_scatter = operation.overloadpacket in SCATTERS
            written = _tensors(args)[-1:] if is_scatter else _tensors(result)
            if n_bytes := sum(tensor.nbytes for tensor in written):
                self.kernels += [(name, n_bytes)] + [(name, 0)] * (_n_launches(name, args) - 1)
        return result


class _Calls(TorchFunctionMode):
    """Counts each call to torch that involves the device, which may be a pretend one."""

    def __init__(self, device_type):
        super().__init__()
        self.device_type, self.counts, self.operations = device_type, Counts(), _Operations()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        kernels, waits = self.operations.kernels, self.operations.waits = [], []
        result = function(*args, **kwargs)
        if not (kernels or waits or name in ("cpu", "tolist")):
            return result
        given = _tensors([args, kwargs])
        if not any(map(self._is_on_device, given + _tensors(result))):
            return result
        if name == "scaled_dot_product_attention":
            kernels, waits = [(name, result.nbytes)], []
        elif name == "tolist":
            kernels, waits = [], [name]
        elif self._is_transfer(name, args, result):
            kernels, waits = [(name, result.nbytes)], [] if kwargs.get("non_blocking") else [name]
        elif name in ("__getitem__", "__setitem__") and self._has_host_index(args[1]):
            waits = ["host index"]
        elif not given:  # A pretend device clones each new tensor.
            kernels = [kernel for kernel in kernels if kernel[0] != "clone"]
        line = _calling_line()
        for operation, n_bytes in kernels:
            self.counts.kernels[f"{line} {operation}"] += 1
            self.counts.bytes[f"{line} {operation}"] += n_bytes
        self.counts.waits.update(f"{line} {operation}" for operation in waits)
        return result

    def _is_on_device(self, value):
        return isinstance(value, Tensor) and value.device.type == self.device_type

    def _is_transfer(self, name, args, result):
        if name not in COPIES or self.device_type == "cpu":
            return name == "cpu"
        source = args[1] if name in ("copy_", "new_tensor") else args[0]
        return self._is_on_device(source) != self._is_on_device(result)

    def _has_host_index(self, index):
        return self.device_type != "cpu" and any(
            (isinstance(part, list) or (isinstance(part, Tensor | np.ndarray) and part.ndim))
            and not self._is_on_device(part)
            for part in (index if isinstance(index, tuple) else [index])
        )


def _tensors(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def _n_launches(name, args):
    """CUDA joins 64 or 128 tensors in a kernel, but copies them singly if their types differ."""
    if name not in ("cat", "stack"):
        return 1
    is_mixed = len({tensor.dtype for tensor in args[0]}) > 1
    return len(args[0]) if is_mixed else math.ceil(len(args[0]) / 64)


def _reads_values(operation, args):
    if operation.overloadpacket in (aten.index, aten.index_put, aten.index_put_):
        return any(index.dtype == torch.bool for index in _tensors(args[1]))
    return not READS.isdisjoint(operation.tags)


def _run(operation, args, kwargs):
    """Run an operation, and give zeros where it would read a meta tensor's values."""
    if args and isinstance(args[0], Tensor) and args[0].is_meta:
        leaves_meta = operation is aten._to_copy.default and str(kwargs.get("device")) == "cpu"
        if leaves_meta or operation is aten._local_scalar_dense.default:
            args = (torch.zeros_like(args[0], device="cpu"), *args[1:])
    return operation(*args, **kwargs)


def _calling_line():
    """Return the innermost line of fcdb on the stack, such as "model/hooks.py:12"."""
    frame = sys._getframe()
    while frame := frame.f_back:
        module = frame.f_globals.get("__name__", "")
        if module.startswith("fcdb.") and frame.f_code.co_name not in HELPERS:
            path = Path(*module.split(".")[1:])
            return f"{path}.py:{frame.f_lineno}"
    return "outside fcdb"
