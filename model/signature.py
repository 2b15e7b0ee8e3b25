"""A key under which the outcome of a model's checks can be kept, for as long as Python runs."""

import sys
from collections.abc import Hashable
from typing import Any

from torch.nn import Module
from torch.nn.utils.parametrize import type_before_parametrizations

from fcdb.model.modifications import find_hooks
from fcdb.store.layout import Floats

_SETTING_TYPES = (bool, int, float, str, type(None))


def model_signature(model: Any, computed: Floats) -> Hashable | None:
    """Return what two models share only if their code, settings and `computed` values are the same.

    A model with the user's code in it has none, since that code may depend on anything.
    """
    if find_hooks(model):
        return None
    modules = [(name, type_before_parametrizations(m), m) for name, m in model.named_modules()]
    kinds = {kind for _, kind, _ in modules}
    # A library's function can be replaced with no hook, and the fixed tokens may not show it.
    namespaces = (*kinds, *{sys.modules[kind.__module__] for kind in kinds})
    members = (item for namespace in namespaces for item in vars(namespace).items())
    return (
        computed.tobytes(),
        model.config.to_json_string(use_diff=False),
        tuple((name, kind, _settings(module)) for name, kind, module in modules),
        frozenset((weight.device, weight.dtype) for weight in model.parameters()),
        frozenset(item for item in members if _is_code(item[1])),
    )


def _settings(module: Module) -> Hashable:
    return frozenset(item for item in vars(module).items() if isinstance(item[1], _SETTING_TYPES))


def _is_code(value: object) -> bool:
    return callable(value) and isinstance(value, Hashable)
