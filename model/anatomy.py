"""Find a model's blocks, attention modules, sites and final norm by tracing a forward pass."""

from collections.abc import Hashable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from inspect import signature
from itertools import pairwise
from typing import Any

import torch
from accelerate.utils import has_offloaded_params
from torch import Tensor
from torch.nn import Module, ModuleList

from fcdb.errors import ModelError
from fcdb.model.backend import ModelDescription
from fcdb.model.edits import Edit
from fcdb.model.encoders import encoder_block_sites, is_encoder, text_config
from fcdb.model.hardware import execution_device
from fcdb.model.hook_points import HookPoint, first_output
from fcdb.model.kernels import fast_products
from fcdb.model.site_search import SEARCHED, BySite, Points, SiteSearch
from fcdb.model.sites import (
    WHY_ABSENT,
    Call,
    block_sites,
    calls_within,
    head_input_sites,
    is_dense_mlp,
)
from fcdb.store.manifest import Shape
from fcdb.store.model_record import Fingerprint

# Changing this would invalidate stored fingerprints.
N_FIXED_TOKENS = 12


@dataclass(frozen=True)
class Anatomy:
    """A loaded model with its blocks, attention modules, final norm and each site's hook points."""

    model: Any
    blocks: list[Module]
    attention: dict[int, Module]
    """The module that returns each block's attention weights, by block number."""
    sites: dict[str, Points]
    """The hook point of each site, by site name and then by layer.

    The first use of a less common site runs the model, so it must not be made during a pass.
    """
    final_norm: Module | None
    """The norm before the LM head. An encoder has none."""
    shape: Shape
    bfloat16_sites: frozenset[str] = frozenset()
    """The sites that the model computes in bfloat16 at every layer."""
    n_block_outputs: int | None = None
    """The length of the tuple that a block returns, or None if it returns only its states."""
    fingerprint: Fingerprint | None = None
    signature: Hashable | None = None
    """A key for caching the results of checks on the model, or None if they cannot be cached."""
    edits: tuple[Edit, ...] = ()
    """The experiment's edits, under which every pass runs. Their hooks expect all of its rows."""

    @cached_property
    def is_encoder(self) -> bool:
        return is_encoder(self.model.config)

    @cached_property
    def mlps(self) -> dict[int, Module]:
        """The MLP of each block in which that is one module, and not a mixture of experts."""
        return {n: p.module for n, p in self.sites["mlp_in"].items() if is_dense_mlp(p.module)}

    @cached_property
    def device(self) -> torch.device:
        return execution_device(self.model)

    @cached_property
    def is_offloaded(self) -> bool:
        """Whether some weights are fetched from disk or from the host in every pass."""
        return any(map(has_offloaded_params, self.model.modules()))

    @cached_property
    def description(self) -> ModelDescription:
        sites = self.sites

        def by_layer(field: str) -> BySite[dict[int, int]]:
            return BySite({}, lambda s: {s: {n: getattr(p, field) for n, p in sites[s].items()}})

        sizes = by_layer("width"), by_layer("n_heads")
        return ModelDescription(self.model.config.model_type, self.shape, self.device, *sizes)

    def forward(self, *, cache: Any = None, use_cache: bool = False, **inputs: Tensor) -> Any:
        """Run the decoder without the LM head, and return its key-value cache."""
        decoder = self.model.get_decoder()
        accepted = signature(decoder.forward).parameters
        cache_name = "cache" if "cache" in accepted else "past_key_values"
        if "position_ids" not in accepted:  # ALiBi takes positions from the mask.
            inputs.pop("position_ids", None)
        output = decoder(**inputs, **{cache_name: cache}, use_cache=use_cache)
        return output.get(cache_name)


def unsupported(model: Any, reason: str) -> ModelError:
    """Return the error for a model whose architecture fcdb cannot capture."""
    return ModelError(
        f"fcdb cannot capture this {model.config.model_type} model: {reason}. "
        "Use a standard decoder or text encoder; `fcdb models` lists some."
    )


def fixed_tokens(model: Any) -> list[int]:
    """Return `N_FIXED_TOKENS` arbitrary but fixed token ids, as an input for checks of `model`.

    They start at id 300, to avoid the special and byte tokens that many vocabularies begin with.
    """
    return [(300 + 17 * n) % _n_vocab(model) for n in range(N_FIXED_TOKENS)]


def context_length(config: Any) -> int | None:
    """Return the maximum sequence length in a decoder's configuration, or None."""
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        # Past this length, a token's state depends on how many tokens follow it.
        return int(rope["original_max_position_embeddings"])
    names = ("max_position_embeddings", "max_seq_len")
    return next(filter(None, (getattr(config, name, None) for name in names)), None)


def _n_vocab(model: Any) -> int:
    if is_encoder(model.config):
        return int(model.config.vocab_size)
    head = model.get_output_embeddings()
    # Reading `weight` could trigger a float32 copy of the whole matrix.
    return int(getattr(head, "out_features", None) or head.weight.shape[0])


def dissect(model: Any) -> Anatomy:
    """Locate the blocks, attention modules, sites and final norm by tracing one forward pass.

    Raise `ModelError` unless `model` is a causal transformer or a text encoder, with a single
    residual stream.
    """
    blocks, token_ids = find_blocks(model), fixed_tokens(model)[:5]
    outputs: list[Any] = []
    with blocks[0].register_forward_hook(lambda _, __, output: outputs.append(output)):
        calls, weights_of, entering = watch_pass(model, blocks, token_ids)
    block_calls = [call for call in calls if call.module in blocks]
    if [call.module for call in block_calls] != blocks:
        raise unsupported(model, "its blocks do not run once each")
    after_blocks = calls[[call.module for call in calls].index(blocks[-1]) + 1 :]
    norms = [module for module, *_ in after_blocks if "norm" in type(module).__name__.lower()]
    last_state, is_causal = block_calls[-1].output, not is_encoder(model.config)
    has_stream = last_state is not None and last_state.shape[:-1] == (1, len(token_ids))
    if last_state is None or not has_stream or (is_causal and not norms):
        raise unsupported(model, "it has no single residual stream that ends in a final norm")

    attention, n_heads = _find_attention(model, blocks, weights_of, len(token_ids))
    n_units, family = last_state.shape[-1], model.config.model_type
    sites: dict[str, Points] = {site: {} for site in WHY_ABSENT if site not in SEARCHED}
    sites["resid"], midstream = residual_stream(blocks, n_units), Points()
    for n, (before, after) in enumerate(pairwise([*entering, last_state])):
        inside = calls_within(blocks[n], calls)
        if is_causal:
            points = block_sites(blocks[n], attention.get(n), inside, before, after)
        else:
            points = encoder_block_sites(blocks[n], inside, before, after)
        if is_causal and (heads := points.get("head_out")):
            points |= head_input_sites(attention[n], inside, family, n_heads, heads.width)
        for site, point in points.items():
            (midstream if site == "resid_mid" else sites[site])[n] = point
    attending = attention if is_causal else range(len(blocks))
    shape = Shape(len(blocks), n_units, n_heads, _n_vocab(model), (*attending,))
    narrow = _bfloat16_sites(sites, calls, dict(zip(blocks, entering, strict=True)))
    n_outputs = None if isinstance(outputs[0], Tensor) else len(outputs[0])
    search = SiteSearch(
        blocks, attention, sites, midstream, lambda n: _trial_pass(model, fixed_tokens(model)[:n])
    )
    final_norm = norms[0] if is_causal else None
    return Anatomy(
        model, blocks, attention, BySite(sites, search.find), final_norm, shape, narrow, n_outputs
    )


def _find_attention(
    model: Any, blocks: list[Module], weights_of: dict[Module, Tensor], n_tokens: int
) -> tuple[dict[int, Module], int]:
    """Return the module that gave each block's attention weights in a pass, and its heads."""
    block_of = {module: number for number, block in enumerate(blocks) for module in block.modules()}
    attention: dict[int, Module] = {}
    for module, weights in weights_of.items():  # The innermost module finishes first.
        if module in block_of and weights.shape[2:] == (n_tokens, n_tokens):
            attention.setdefault(block_of[module], module)
    if is_encoder(model.config):  # Its weights are not stored, so it need not return them.
        return attention, model.config.num_attention_heads
    found = [weights_of[module] for module in attention.values()]
    if len({weights.shape for weights in found}) != 1:
        raise unsupported(model, "its blocks return no attention weights, or differ in heads")
    if any((weights.triu(1) > 0).any() for weights in found):
        raise unsupported(model, "it is built as a decoder, but attends to later tokens")
    return attention, found[0].shape[1]


def residual_stream(blocks: list[Module], n_units: int) -> Points:
    """Return the hook points of resid by layer: each block's input, then the last one's output."""
    entering = [HookPoint(block, True, n_units) for block in blocks]
    return dict(enumerate([*entering, HookPoint(blocks[-1], False, n_units)]))


def _bfloat16_sites(
    sites: dict[str, Points], calls: list[Call], entering: dict[Module, Tensor]
) -> frozenset[str]:
    """Return the sites that had bfloat16 values in a pass. `entering` has each block's input."""
    inputs = {module: given for module, given, _ in calls} | entering
    outputs = {module: output for module, _, output in calls}

    def is_narrow(point: HookPoint) -> bool:
        values = (inputs if point.is_input else outputs).get(point.module)
        return values is not None and values.dtype == torch.bfloat16

    return frozenset(site for site, points in sites.items() if all(map(is_narrow, points.values())))


def watch_pass(
    model: Any, blocks: list[Module], token_ids: list[int]
) -> tuple[list[Call], dict[Module, Tensor], list[Tensor]]:
    """Run `token_ids` through the decoder, and record what its modules receive and return.

    Returns every module call in order, the weights of each attention module, and each block's
    input.
    """
    calls: list[Call] = []
    weights_of: dict[Module, Tensor] = {}
    entering: list[Tensor] = []

    def copied(value: object) -> Tensor | None:  # Some blocks add in place.
        return value.clone() if isinstance(value, Tensor) and value.is_floating_point() else None

    def on_call(module: Module, args: tuple[Any, ...], output: Any) -> None:
        calls.append(Call(module, copied(args[0]) if args else None, copied(first_output(output))))
        is_attention = "attention" in type(module).__name__.lower() and isinstance(output, tuple)
        if is_attention and (weights := attention_weights(output)) is not None:
            weights_of[module] = weights

    def on_entry(_: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        entering.append((args[0] if args else kwargs["hidden_states"]).clone())

    with ExitStack() as hooks:
        for name, module in model.get_decoder().named_modules():
            # A parametrisation's output is a weight, and copies of them all would fill the memory.
            if "parametrizations" not in name.split("."):
                hooks.enter_context(module.register_forward_hook(on_call))
        for block in blocks:
            hooks.enter_context(block.register_forward_pre_hook(on_entry, with_kwargs=True))
        _trial_pass(model, token_ids)
    return calls, weights_of, entering


def _trial_pass(model: Any, token_ids: list[int]) -> None:
    with fast_products(model):
        inputs = torch.tensor([token_ids], device=execution_device(model))
        model.get_decoder()(input_ids=inputs, use_cache=False)


def find_blocks(model: Any) -> list[Module]:
    """Return the transformer blocks: the least nested ModuleList with one entry per layer."""
    n_layers = text_config(model.config).num_hidden_layers
    lists = [
        (name.count("."), module)
        for name, module in model.get_decoder().named_modules()
        if isinstance(module, ModuleList) and len(module) == n_layers
    ]
    if not lists:
        raise unsupported(model, f"it has no list of {n_layers} blocks")
    return list(min(lists, key=lambda entry: entry[0])[1])


def attention_weights(output: tuple[Any, ...]) -> Tensor | None:
    """Return the weights (batch, head, query, key) in an attention module's output, if any."""
    return next((p for p in reversed(output) if isinstance(p, Tensor) and p.ndim == 4), None)
