"""Finding a model's blocks, attention and final norm, by watching it run."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from inspect import signature
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, ModuleList

from fcdb.errors import ModelError
from fcdb.store.manifest import Shape


@dataclass(frozen=True)
class Anatomy:
    model: Any
    blocks: list[Module]
    attention: dict[int, Module]
    """By block: the module that returns the block's attention weights."""
    final_norm: Module
    shape: Shape

    @property
    def device(self) -> torch.device:
        return torch.device(self.model.device)

    def forward(self, *, cache: Any = None, use_cache: bool = False, **inputs: Tensor) -> Any:
        """Run the blocks without the LM head, and return the cache."""
        decoder = self.model.get_decoder()
        accepted = signature(decoder.forward).parameters
        cache_name = "cache" if "cache" in accepted else "past_key_values"
        if "position_ids" not in accepted:  # ALiBi takes positions from the mask.
            inputs.pop("position_ids", None)
        output = decoder(**inputs, **{cache_name: cache}, use_cache=use_cache)
        return output.get(cache_name)

    @contextmanager
    def watching(
        self, on_state: Callable[[int, Tensor], None], on_attention: Callable[[int, Tensor], None]
    ) -> Iterator[None]:
        """Hand over each layer's states, and the weights of the nth block that has attention.

        Hooks are used because transformers' own last hidden state has been through the final norm.
        """

        def entering(layer: int, _: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            on_state(layer, args[0] if args else kwargs["hidden_states"])

        def leaving(_: Module, __: Any, output: Any) -> None:
            on_state(len(self.blocks), first_output(output))

        def attending(nth: int, _: Module, __: Any, output: Any) -> None:
            on_attention(nth, next(part for part in reversed(output) if _is_4d(part)))

        with ExitStack() as hooks:
            for layer, block in enumerate(self.blocks):
                hook = partial(entering, layer)
                hooks.enter_context(block.register_forward_pre_hook(hook, with_kwargs=True))
            hooks.enter_context(self.blocks[-1].register_forward_hook(leaving))
            for nth, module in enumerate(self.attention.values()):
                hooks.enter_context(module.register_forward_hook(partial(attending, nth)))
            yield


def first_output(output: Any) -> Tensor:
    result: Tensor = output[0] if isinstance(output, tuple | list) else output
    return result


def unsupported(model: Any, reason: str) -> ModelError:
    return ModelError(
        f"fcdb cannot capture this {model.config.model_type} model: {reason}. "
        "Use a standard decoder-only transformer; `fcdb models` lists some."
    )


def dissect(model: Any, token_ids: list[int]) -> Anatomy:
    """Find the parts of `model` from one pass over `token_ids`."""
    decoder, blocks = model.get_decoder(), _find_blocks(model)
    calls: list[tuple[Module, Any, Any]] = []
    with ExitStack() as hooks:
        for module in decoder.modules():
            hooks.enter_context(module.register_forward_hook(lambda *call: calls.append(call)))
        decoder(input_ids=torch.tensor([token_ids], device=model.device), use_cache=False)

    outputs = [output for module, _, output in calls if module is blocks[-1]]
    if len(outputs) != 1:
        raise unsupported(model, "its blocks do not run once each")
    last_state = first_output(outputs[0])
    after_blocks = calls[[module for module, *_ in calls].index(blocks[-1]) + 1 :]
    norms = [module for module, *_ in after_blocks if "norm" in type(module).__name__.lower()]
    if not norms or last_state.shape[:-1] != (1, len(token_ids)):
        raise unsupported(model, "it has no single residual stream that ends in a final norm")

    attention, weights = _find_attention(blocks, calls, len(token_ids))
    if not attention or len({tensor.shape for tensor in weights}) > 1:
        raise unsupported(model, "its blocks return no attention weights, or differ in heads")
    if any((tensor.triu(1) > 0).any() for tensor in weights):
        raise unsupported(model, "it attends to later tokens, as an encoder does")
    n_vocab = model.get_output_embeddings().weight.shape[0]
    shape = Shape(len(blocks), last_state.shape[-1], weights[0].shape[1], n_vocab, (*attention,))
    return Anatomy(model, blocks, attention, norms[0], shape)


def _find_blocks(model: Any) -> list[Module]:
    """The shallowest list of modules that is as long as the model is deep."""
    n_layers = model.config.get_text_config(decoder=True).num_hidden_layers
    lists = [
        (name.count("."), module)
        for name, module in model.get_decoder().named_modules()
        if isinstance(module, ModuleList) and len(module) == n_layers
    ]
    if not lists:
        raise unsupported(model, f"it has no list of {n_layers} blocks")
    return list(min(lists, key=lambda entry: entry[0])[1])


def _find_attention(
    blocks: list[Module], calls: list[tuple[Module, Any, Any]], n_tokens: int
) -> tuple[dict[int, Module], list[Tensor]]:
    block_of = {module: number for number, block in enumerate(blocks) for module in block.modules()}
    modules, weights = {}, []
    for module, _, output in calls:  # The innermost module finishes first.
        named_so = "attention" in type(module).__name__.lower()
        if not named_so or not isinstance(output, tuple) or module not in block_of:
            continue
        tensor = next((part for part in reversed(output) if _is_4d(part)), None)
        if tensor is None or tensor.shape[2:] != (n_tokens, n_tokens):
            continue
        if block_of[module] not in modules:
            modules[block_of[module]] = module
            weights.append(tensor)
    return modules, weights


def _is_4d(value: object) -> bool:
    return isinstance(value, Tensor) and value.ndim == 4
