"""The places at which a forward pass can be read and changed, and how each is hooked."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.utils.parametrize import type_before_parametrizations
from torch.overrides import TorchFunctionMode
from transformers import AttentionInterface
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from fcdb.errors import ModelError

# Takes a site's values, whose leading dimensions are the tokens, and returns those to go on with.
TensorHook = Callable[[Tensor], Tensor]
_HOOKED_ATTENTION = "fcdb_hooked"


def first_output(output: Any) -> Tensor:
    """Return a module's main output: the tensor itself, or the first item of a tuple."""
    result: Tensor = output[0] if isinstance(output, tuple | list) else output
    return result


def decoder_input(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Return the token ids or the embeddings in a call of a decoder, or None if it has neither."""
    given = (*args[:1], kwargs.get("input_ids"), kwargs.get("inputs_embeds"))
    return next((each for each in given if each is not None), None)


@dataclass(frozen=True)
class HookPoint:
    """Where to hook a site: a module's input or output, with `width` values for each token."""

    module: Module
    is_input: bool
    width: int
    columns: Tensor | None = None
    """The indices of the site's values, if the module's output also holds other values."""
    n_heads: int = 0
    """The number of heads, if the values come split by head."""

    def attach(self, hook: TensorHook) -> AbstractContextManager[Any]:
        """Return a context within which `hook` is called, after those attached earlier."""

        def on_input(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            if args:
                return (hook(args[0]), *args[1:]), kwargs
            return args, kwargs | {"hidden_states": hook(kwargs["hidden_states"])}

        def on_output(_: Any, __: Any, output: Any) -> Any:
            replaced = hook(first_output(output))
            return (replaced, *output[1:]) if isinstance(output, tuple | list) else replaced

        if self.is_input:
            return self.module.register_forward_pre_hook(on_input, with_kwargs=True)
        return self.module.register_forward_hook(on_output)


class StreamPoint(HookPoint):
    """The residual stream inside a block, where it is the input of `module`.

    The block keeps that same tensor to add to, so it is changed in place.
    """

    def attach(self, hook: TensorHook) -> AbstractContextManager[Any]:
        handle = self.module.register_forward_pre_hook(partial(_change_in_place, hook))
        # Without a norm before the MLP, a hook on the MLP's own input is on this module too. It
        # must come later, whenever it was attached.
        hooks = self.module._forward_pre_hooks
        for key in [k for k in hooks if getattr(hooks[k], "func", None) is not _change_in_place]:
            hooks[key] = hooks.pop(key)
        return handle


def _change_in_place(hook: TensorHook, _: Module, args: tuple[Any, ...]) -> None:
    if (replaced := hook(args[0])) is not args[0]:
        args[0].copy_(replaced)


@dataclass(frozen=True)
class AttentionPoint(HookPoint):
    """One of the tensors that `module` gives to its attention function."""

    argument: int = 0
    """0 for the queries, 1 for the keys and 2 for the values."""

    @contextmanager
    def attach(self, hook: TensorHook) -> Iterator[None]:
        module: Any = self.module
        own = module.config
        module.config = _HookedConfig(own, self.argument, hook)
        try:
            yield
        finally:
            module.config = own


@dataclass(frozen=True)
class _HookedConfig:
    """A stand-in for one attention module's configuration, which makes it call `_attend`."""

    inner: Any
    argument: int
    hook: TensorHook
    _attn_implementation = _HOOKED_ATTENTION

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner, name)


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
) -> Any:
    """Call the module's outermost hook last, and then its own attention function."""
    hooked, config, chain = module.config, module.config, []
    while isinstance(config, _HookedConfig):
        chain.append(config)
        config = config.inner
    inputs = [query, key, value]
    for link in reversed(chain):
        if inputs[link.argument].shape[2] != query.shape[2]:
            raise ModelError(
                "k and v cannot be read or edited while transformers generates with its cache, "
                "which holds earlier tokens' keys and values too. Use another site."
            )
        inputs[link.argument] = link.hook(inputs[link.argument].transpose(1, 2)).transpose(1, 2)
    function = ALL_ATTENTION_FUNCTIONS.get_interface(
        config._attn_implementation, eager_attention_of(module)
    )
    module.config = config  # Some attention functions read their own name from it.
    try:
        return function(module, *inputs, *args, **kwargs)
    finally:
        module.config = hooked


AttentionInterface.register(_HOOKED_ATTENTION, _attend)


def eager_attention_of(module: Module) -> Any:
    """Return the plain attention function of the model that `module` is a part of, or None."""
    source = sys.modules[type_before_parametrizations(module).__module__]
    return getattr(source, "eager_attention_forward", None)


class LogitsPoint(HookPoint):
    """The product that a router computes with its own weights, before it chooses any experts."""

    @contextmanager
    def attach(self, hook: TensorHook) -> Iterator[None]:
        mode: Any = _OnLinear(hook)

        def enter(*_: Any) -> None:
            mode.__enter__()

        def leave(*_: Any) -> None:
            mode.__exit__(None, None, None)

        with (
            self.module.register_forward_pre_hook(enter),
            self.module.register_forward_hook(leave, prepend=True, always_call=True),
        ):
            yield


class _OnLinear(TorchFunctionMode):
    """While active, passes the result of each call of torch's `linear` through a hook."""

    def __init__(self, hook: TensorHook) -> None:
        super().__init__()
        self._hook = hook

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        return self._hook(result) if func is torch.nn.functional.linear else result


class ChoicePoint(HookPoint):
    """The weights that `module`, a block's experts, is given, spread out over all the experts.

    If a hook gives weight to an expert that was not chosen, that expert is run too.
    """

    def attach(self, hook: TensorHook) -> AbstractContextManager[Any]:
        def on_input(_: Any, args: tuple[Any, ...]) -> Any:
            if len(args) != 3 or args[1].is_floating_point():
                return None
            states, chosen, weights = args
            spread = weights.new_zeros(len(weights), self.width).scatter(1, chosen, weights)
            edited = hook(spread)
            if torch.equal(edited, spread) and not edited.requires_grad:
                return None
            # Every token gets equally many experts, so some get a few of weight 0.
            n_chosen = max(chosen.shape[1], int(edited.count_nonzero(1).max()))
            is_chosen = torch.zeros_like(spread).scatter(1, chosen, 1)
            chosen = (2 * (edited != 0) + is_chosen).topk(n_chosen).indices
            return states, chosen, edited.gather(1, chosen)

        return self.module.register_forward_pre_hook(on_input)
