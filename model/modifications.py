"""Detect changes to a model that its weights do not show: hooks, adapters and quantisation."""

import inspect
import re
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks
from torch.nn.utils.parametrize import type_before_parametrizations

from fcdb.errors import ModelError

# Code from these packages is part of a model as it was published.
_LIBRARIES = {
    *("torch", "transformers", "transformers_modules", "accelerate", "peft", "bitsandbytes"),
    *("fla", "mamba_ssm", "kernels", "contextlib", "typing_extensions", "fcdb"),
    *("causal_conv1d", "huggingface_hub"),
}


def find_hooks(model: Module) -> list[str]:
    """Describe each user hook and replaced function in the model, even if it edits nothing."""
    everywhere = (*_global_forward_hooks.values(), *_global_forward_pre_hooks.values())
    found = ["hook on every module"] if any(map(_is_user_code, everywhere)) else []
    for name, module in model.named_modules():
        found += [f"{kind} on {name or 'the model'}" for kind in _hook_kinds(module)]
        if _is_user_code(module.forward):
            found.append(f"custom forward in {name or 'the model'}")
    return found + [f"replaced function {name}" for name in replaced_functions(model)]


def replaced_functions(model: Module) -> list[str]:
    """Return the names of the model's methods and helper functions that the user has patched."""
    kinds = {kind for kind in _classes(model) if _package(kind.__module__) in _LIBRARIES}
    files = {torch.nn.functional, *(sys.modules[kind.__module__] for kind in kinds)}
    # A library module may itself import a function from any package.
    return sorted(
        name
        for owner in (*kinds, *files)
        for name, member in list(vars(owner).items())
        if name != "forward" and callable(member) and not isinstance(member, type)
        if any(not _imports(owner, package) for package in _outside_packages(member))
    )


def has_only_library_code(model: Module) -> bool:
    """Return whether the model has no user-defined hook, function or class."""
    held = (value for module in model.modules() for value in vars(module).values())
    return (
        not find_hooks(model)
        and all(_package(kind.__module__) in _LIBRARIES for kind in _classes(model))
        and not any(_outside_packages(value) for value in held if callable(value))
    )


def has_remote_code(model: Module) -> bool:
    """Return whether some of the model's classes came with its checkpoint, not with a library."""
    return any(_package(kind.__module__) == "transformers_modules" for kind in _classes(model))


def _classes(model: Module) -> set[type]:
    return {type_before_parametrizations(module) for module in model.modules()}


def _imports(owner: Any, package: str) -> bool:
    source = inspect.getsource(inspect.getmodule(owner) or owner)
    return bool(re.search(rf"^\s*(from|import) {re.escape(package)}\b", source, re.MULTILINE))


def _hook_kinds(module: Module) -> list[str]:
    kinds = {"pre-hook": module._forward_pre_hooks, "hook": module._forward_hooks}
    return [kind for kind, hooks in kinds.items() if any(map(_is_user_code, hooks.values()))]


def _is_user_code(function: Any) -> bool:
    return bool(_packages(function) - _LIBRARIES)


def _outside_packages(function: Any) -> set[str]:
    return _packages(function) - _LIBRARIES - sys.stdlib_module_names


def _packages(function: Any) -> set[str]:
    """Return the packages that define a function and any functions that it wraps."""
    wrapped = _packages(function.__wrapped__) if hasattr(function, "__wrapped__") else set()
    while isinstance(function, partial):
        function = function.func
    # Not a function's `__module__`, which `functools.wraps` copies from what it replaces.
    module = getattr(function, "__globals__", {}).get("__name__", type(function).__module__)
    return {_package(module), *wrapped}


def _package(module: str) -> str:
    return module.partition(".")[0]


@contextmanager
def watching_edits(model: Module, on_edit: Callable[[str], None]) -> Iterator[None]:
    """Call `on_edit` with the name of a user's hook whenever that hook changes a value."""
    with ExitStack() as detectors:
        for name, module in model.named_modules():
            for kind in _hook_kinds(module):
                detector = _EditDetector(f"{kind} on {name or 'the model'}", on_edit)
                register: Any = module.register_forward_hook
                if kind == "pre-hook":
                    register = module.register_forward_pre_hook
                detectors.enter_context(register(detector.before, prepend=True, with_kwargs=True))
                detectors.enter_context(register(detector.after, with_kwargs=True))
        yield


@contextmanager
def without_user_hooks(model: Module) -> Iterator[None]:
    """Within the context, the hooks that the user has registered on the model are not called."""
    with ExitStack() as undo:
        for module in filter(_hook_kinds, model.modules()):
            for name in ("_forward_pre_hooks", "_forward_hooks"):
                hooks = getattr(module, name)
                undo.callback(setattr, module, name, hooks)
                kept = (entry for entry in hooks.items() if not _is_user_code(entry[1]))
                setattr(module, name, OrderedDict(kept))
        yield


class _EditDetector:
    """A pair of hooks that surround a module's user hooks, and report if values changed."""

    def __init__(self, name: str, on_edit: Callable[[str], None]) -> None:
        self._name, self._on_edit = name, on_edit
        self._seen: list[Tensor] = []

    def before(self, _: Module, *values: Any) -> None:
        self._seen = [tensor.clone() for tensor in _tensors(values)]

    def after(self, _: Module, *values: Any) -> None:
        seen, self._seen, now = self._seen, [], _tensors(values)
        if len(seen) != len(now) or not all(map(_equal, seen, now)):
            self._on_edit(self._name)


def _equal(first: Tensor, second: Tensor) -> bool:
    return torch.equal(first.nan_to_num(), second.to(first.device).nan_to_num())


def _tensors(value: Any) -> list[Tensor]:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, tuple | list):
        return [tensor for part in value for tensor in _tensors(part)]
    return [value] if isinstance(value, Tensor) else []


def describe_modifications(model: Any) -> list[str]:
    """Return short phrases that describe the model's adapters, hooks and quantisation.

    Of several hooks, only the first is named. The list is empty for an unmodified model.
    """
    notes = [f"adapter {name!r}" for name in active_adapters(model)]
    if hooks := find_hooks(model):
        notes.append(hooks[0] if len(hooks) == 1 else f"{hooks[0]} and {len(hooks) - 1} more")
    if method := quantisation(model):
        notes.append(f"quantised with {method}")
    return notes


def active_adapters(model: Module) -> list[str]:
    """Return the names of the PEFT adapters that are enabled."""
    names: set[str] = set()
    layer: Any
    for layer in model.modules():
        if is_adapted(layer) and not layer.disable_adapters:
            names.update(layer.active_adapters)
    return sorted(names)


def is_adapted(layer: Module) -> bool:
    """Return whether a layer is a PEFT wrapper around another layer."""
    return hasattr(type(layer), "adapter_layer_names")


def require_adapter_in_blocks(name: str, config: Any) -> None:
    """Raise if an adapter acts in PEFT's outer wrapper, which fcdb's forward passes bypass."""
    kind = getattr(config.peft_type, "value", config.peft_type)
    is_selective = kind in ("XLORA", "POLY") or getattr(config, "alora_invocation_tokens", None)
    if config.is_prompt_learning or is_selective:
        raise ModelError(
            f"The adapter {name!r} ({kind}) adds virtual tokens or acts differently on each "
            "input, so fcdb would store the base model's states. Give the base model, or an "
            "adapter that changes weights, such as a plain LoRA."
        )


def quantisation(model: Any) -> str | None:
    """Return the name of the model's quantisation method, or None if it is not quantised."""
    if not (settings := quantisation_settings(model.config)):
        return None
    method = str(settings["quant_method"])
    return f"{method} {settings['bnb_4bit_quant_type']}" if settings.get("load_in_4bit") else method


def require_exact_quantisation(config: Any, name: str, dtype: str) -> None:
    """Raise if the model's quantisation depends on the batch, or does not compute in `dtype`."""
    settings = quantisation_settings(config)
    if settings.get("load_in_8bit"):
        raise ModelError(
            f"{name} is quantised with bitsandbytes int8, which also rounds the activations by "
            "what else is in the pass. Load it unquantised, or in 4 bits."
        )
    own = settings.get("bnb_4bit_compute_dtype", "float32")
    if settings.get("load_in_4bit") and own not in (dtype, "float32"):
        raise ModelError(
            f"{name} is quantised to compute in {own}, not {dtype}. Use `--dtype {own}`, or load "
            f"it with bnb_4bit_compute_dtype={dtype!r}."
        )


def quantisation_settings(config: Any) -> dict[str, Any]:
    """Return the quantisation settings of a configuration or of its text decoder, or {}."""
    owners = (config, config.get_text_config(decoder=True))
    found: Any = next(filter(None, (getattr(c, "quantization_config", None) for c in owners)), {})
    settings = dict(found if isinstance(found, dict) else found.to_dict())
    if settings:  # Early bitsandbytes checkpoints name no method.
        method = settings.get("quant_method", "bitsandbytes")
        settings["quant_method"] = getattr(method, "value", method)
    return settings
