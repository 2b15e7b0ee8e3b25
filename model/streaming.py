"""Running a model that is larger than memory, by reading each layer's weights as it runs.

accelerate does the reading, from the checkpoint's own safetensors files. Only the weights outside
the blocks, such as the embedding, stay in memory.
"""

from collections.abc import Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import has_offloaded_params
from torch import Tensor
from torch.nn import Module

from fcdb.errors import ModelError
from fcdb.model.anatomy import find_blocks
from fcdb.model.checkpoint import file_versions


def streaming_map(model: Module, device: torch.device) -> dict[str, str]:
    """Return a `device_map` that leaves the blocks on disk, and puts all else on `device`."""
    blocks = find_blocks(model)

    def places(module: Module, prefix: str) -> Iterator[tuple[str, str]]:
        own = chain(module.named_parameters(recurse=False), module.named_buffers(recurse=False))
        yield from ((prefix + name, str(device)) for name, _ in own)
        for name, child in module.named_children():
            if child in blocks:
                yield prefix + name, "disk"
            elif blocks[0] in child.modules():
                yield from places(child, f"{prefix}{name}.")
            else:
                yield prefix + name, str(device)

    return dict(places(model, ""))


def read_as_saved(model: Module, checkpoint: Path, converted: Path) -> set[str]:
    """Make a streamed model read the weights in `checkpoint` exactly, and return their saved names.

    They are not rounded to the type in which the model was loaded. Reading raises ModelError if the
    files have changed, since an experiment would otherwise mix two models' states. `converted` is
    the folder of the weights that loading has saved again.
    """
    versions = file_versions(checkpoint)
    hooks: list[Any] = [module._hf_hook for module in filter(has_offloaded_params, model.modules())]
    entries = hooks[0].weights_map.dataset.index.values()
    saved = [entry for entry in entries if Path(entry["safetensors_file"]).parent != converted]
    for entry in saved:
        entry.pop("dtype", None)
    for hook in hooks:
        hook.weights_map = _Unchanged(hook.weights_map, checkpoint, versions)
    return {entry["weight_name"] for entry in saved}


class _Unchanged(Mapping[str, Tensor]):
    """Weights by name, which are returned only if their files still have these `versions`."""

    def __init__(self, weights: Mapping[str, Tensor], checkpoint: Path, versions: object) -> None:
        self._weights, self._checkpoint, self._versions = weights, checkpoint, versions

    def __getitem__(self, name: str) -> Tensor:
        try:
            return self._weights[name]
        finally:  # A file that is half written or deleted makes the reading fail too.
            if file_versions(self._checkpoint) != self._versions:
                raise ModelError(
                    f"The weights in {self._checkpoint} changed while they were being streamed. "
                    "What was committed is safe. Put them back, and run the same command to resume."
                )

    def __iter__(self) -> Iterator[str]:
        return iter(self._weights)

    def __len__(self) -> int:
        return len(self._weights)
