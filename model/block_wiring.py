"""How each block's heads and MLP read the residual stream and add to it, found from one pass."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import Identity, Linear, Module
from transformers.pytorch_utils import Conv1D

from fcdb.errors import ModelError
from fcdb.model.anatomy import Anatomy, fixed_tokens, watch_pass
from fcdb.model.modifications import find_hooks
from fcdb.model.offloading import execution_device, weights_loaded
from fcdb.model.sites import HEAD_INPUTS, ROUNDING, WHY_ABSENT, Call

_NEEDED = ("attn_out", "head_out", "query", "mlp_in")
# An RMS norm turns a vector of this value into its gain, whatever its epsilon.
_LARGE = 100.0


@dataclass(frozen=True)
class BlockWiring:
    """It takes and gives float32 tensors on the model's first device."""

    attention_norm: Module
    mlp_norm: Module
    is_parallel: bool
    """Whether the MLP reads the block's input, and so does not see its own block's heads."""
    projections: dict[str, tuple[Tensor, Tensor]]
    """For the queries, keys and values: the weights (head, unit, size) and bias (head, size)."""
    output: tuple[Tensor, Tensor]
    """The weights (head, size, unit), and each head's share of the bias."""
    gain: Tensor | None
    """That of a norm between the attention and the residual stream, as in Gemma 2."""
    dtype: torch.dtype

    def head_outputs(self, head_out: Tensor, attn_out: Tensor) -> Tensor:
        """Return what each head adds to the stream, as (token, head, unit)."""
        weights, bias = self.output
        by_head = head_out.unflatten(1, weights.shape[:2])
        outputs = torch.einsum("ths,hsu->thu", by_head, weights) + bias
        if self.gain is None:
            return outputs
        # The norm divides all heads by one number for each token, which its output shows.
        total = (outputs := outputs * self.gain).sum(1)
        scale = (attn_out * total).sum(1) / total.square().sum(1).clamp(min=1e-30)
        return outputs * scale[:, None, None]

    def stream_read(self, site: str, resid: Tensor, attn_out: Tensor | None) -> Tensor:
        """Return the residual stream where a site reads it, as (token, 1, unit)."""
        if site != "mlp_in" or self.is_parallel:
            return resid[:, None]
        assert attn_out is not None
        return (resid + attn_out)[:, None]

    def received(self, site: str, streams: Tensor) -> Tensor:
        """Return a site's values, if each receiver has its own stream (token, receiver, unit)."""
        normed = self._normed(site, streams)
        if site == "mlp_in":
            return normed[:, 0]
        weights, bias = self.projections[site]
        return (torch.einsum("thu,hus->ths", normed, weights) + bias).flatten(1)

    def stream_gradients(self, site: str, stream: Tensor, gradient: Tensor) -> Tensor:
        """Carry a gradient at a site back to each receiver's stream: (token, receiver, unit)."""
        if site == "mlp_in":
            at_norm = gradient[:, None]
        else:
            weights, _ = self.projections[site]
            by_head = gradient.unflatten(1, (len(weights), -1))
            at_norm = torch.einsum("ths,hus->thu", by_head, weights)
        with torch.enable_grad():
            streams = stream.expand(at_norm.shape).requires_grad_()
            return torch.autograd.grad(self._normed(site, streams), streams, at_norm)[0]

    def _normed(self, site: str, streams: Tensor) -> Tensor:
        norm = self.mlp_norm if site == "mlp_in" else self.attention_norm
        normed: Tensor = norm(streams.to(self.dtype))
        return normed.to(streams)


def find_block_wirings(anatomy: Anatomy) -> list[BlockWiring]:
    """Return every block's wiring, or refuse the model and say why."""
    model = anatomy.model
    if hooks := find_hooks(model):
        raise no_edges(anatomy, f"it has a {hooks[0]}, whose effect no edge would carry")
    for n in range(anatomy.shape.n_layers):
        if lacking := [site for site in _NEEDED if n not in anatomy.sites[site]]:
            raise no_edges(anatomy, f"block {n} {WHY_ABSENT[lacking[0]]}")
    calls, _, entering = watch_pass(model, anatomy.blocks, fixed_tokens(model)[:5])
    by_module = {call.module: call for call in calls}
    return [_wiring(anatomy, n, by_module, resid) for n, resid in enumerate(entering)]


def no_edges(anatomy: Anatomy, reason: str) -> ModelError:
    return ModelError(
        f"This {anatomy.model.config.model_type} model cannot be split into edges: {reason}. "
        "`fcdb patch --sweep attribution` scores its parts without them."
    )


def _wiring(anatomy: Anatomy, n: int, calls: Mapping[Module, Call], resid: Tensor) -> BlockWiring:
    taps = {site: of_site[n] for site, of_site in anatomy.sites.items() if n in of_site}
    device, dtype, n_heads = anatomy.device, resid.dtype, anatomy.shape.n_heads

    def by_token(values: Tensor | None) -> Tensor:
        if values is None:
            raise no_edges(anatomy, f"block {n} gives a part its input by keyword")
        return values.to(device, torch.float32).flatten(0, -2)

    def norm_before(site: str, *streams: Tensor) -> tuple[Module, int]:
        """Return the norm that feeds a site, and which of the streams feeds that."""
        norm, given = Identity(), by_token(calls[taps[site].module].input)
        for call in (calls[module] for module in anatomy.blocks[n].modules() if module in calls):
            is_norm = "norm" in type(call.module).__name__.lower()
            if is_norm and call.output is not None and by_token(call.output).equal(given):
                norm, given = call.module, by_token(call.input)  # type: ignore[assignment]
        errors = [_error(given, stream) for stream in streams]
        if min(errors) > ROUNDING[dtype]:
            raise no_edges(
                anatomy, f"block {n} does more than a norm between the stream and {site}"
            )
        return norm, errors.index(min(errors))

    projections = {}
    for site in HEAD_INPUTS:
        weights, bias = _affine(taps[site].module, resid.shape[-1], resid, device)
        if (columns := taps[site].columns) is not None:
            weights, bias = weights[:, columns.to(device)], bias[columns.to(device)]
        by_head = (-1, anatomy.head_size(n))
        projections[site] = weights.unflatten(1, by_head).transpose(0, 1), bias.view(by_head)
    weights, bias = _affine(taps["head_out"].module, taps["head_out"].width, resid, device)
    stream, attn_out = by_token(resid), by_token(calls[taps["attn_out"].module].output)
    has_gain = "norm" in type(taps["attn_out"].module).__name__.lower()
    gain = taps["attn_out"].module(torch.full_like(resid, _LARGE)) if has_gain else None
    mlp_norm, which = norm_before("mlp_in", stream, stream + attn_out)
    wiring = BlockWiring(
        attention_norm=norm_before("query", stream)[0],
        mlp_norm=mlp_norm,
        is_parallel=which == 0,
        projections=projections,
        output=(weights.unflatten(0, (n_heads, -1)), bias / n_heads),
        gain=None if gain is None else by_token(gain)[0],
        dtype=dtype,
    )
    heads = wiring.head_outputs(by_token(calls[taps["head_out"].module].input), attn_out)
    if _error(heads.sum(1), attn_out) > ROUNDING[dtype]:
        raise no_edges(anatomy, f"the heads of block {n} do not sum to what its attention adds")
    return wiring


def _error(got: Tensor, expected: Tensor) -> float:
    # The first token is left out, because it is often a thousand times as long as the others.
    return float((got - expected)[1:].norm() / expected[1:].norm())


def _affine(
    module: Module, n_inputs: int, like: Tensor, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Return a projection's weights (input, output) and its bias."""
    like = like.to(execution_device(module))
    bias = module(like.new_zeros(1, n_inputs))[0].to(device, torch.float32)
    if type(module).forward in (Linear.forward, Conv1D.forward):
        with weights_loaded(module):
            weights = module.weight.detach().to(device, torch.float32)  # type: ignore[operator]
        return weights.T if isinstance(module, Linear) else weights, bias
    # An adapted or quantised layer's weights are what it does to each unit vector.
    basis = torch.eye(n_inputs, dtype=like.dtype, device=like.device)
    return module(basis).to(device, torch.float32) - bias, bias
