"""Models with offloaded layers, whose weights accelerate keeps on the host or on disk.

Such a layer's parameters are placeholders on the meta device, except while the layer runs.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from accelerate import dispatch_model
from accelerate.hooks import remove_hook_from_submodules
from accelerate.utils import align_module_device, has_offloaded_params
from torch import Tensor
from torch.nn import Module

from fcdb.errors import ModelError


def execution_device(model: Module) -> torch.device:
    """Return the device on which a model or a layer takes its input."""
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
    with weights_loaded(owner := model.get_submodule(path)):
        weight: Tensor = getattr(owner, attribute).detach()
    if weight.is_meta:
        raise _no_weights()
    return weight.cpu()


@contextmanager
def weights_loaded(layer: Module) -> Iterator[None]:
    """Give the offloaded parts of a layer their weights, on the CPU."""
    with ExitStack() as loaded:
        for part in filter(has_offloaded_params, layer.modules()):
            loaded.enter_context(align_module_device(part, "cpu"))
        yield


@contextmanager
def offloading_suspended(model: Any) -> Iterator[None]:
    """Make the weights that are offloaded to the host ordinary ones, so that they can be edited."""
    if not any(map(has_offloaded_params, model.modules())):
        yield
        return
    # If the map stayed, PEFT would spread the model again, by a map of its own.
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
