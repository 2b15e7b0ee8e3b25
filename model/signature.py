"""A key under which the outcome of a model's checks can be kept, for as long as Python runs."""

import json
from collections.abc import Hashable
from typing import Any

from torch.nn import Module
from torch.nn.utils.parametrize import type_before_parametrizations

from fcdb.model.modifications import has_only_library_code
from fcdb.store.layout import Floats

_SETTING_TYPES = (bool, int, float, str, type(None))


def model_signature(model: Any, computed: Floats) -> Hashable | None:
    """Return what two models share only if their layers, settings and `computed` values are equal.

    A model with the user's code in it has none, since that code may depend on anything.
    """
    if not has_only_library_code(model):
        return None
    return (
        computed.tobytes(),
        json.dumps(model.config.to_dict(), default=str),
        tuple((name, *_kind_and_settings(module)) for name, module in model.named_modules()),
        frozenset((weight.device, weight.dtype) for weight in model.parameters()),
    )


def _kind_and_settings(module: Module) -> tuple[type, Hashable]:
    settings = (item for item in vars(module).items() if isinstance(item[1], _SETTING_TYPES))
    return type_before_parametrizations(module), frozenset(settings)
