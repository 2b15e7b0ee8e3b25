"""A model as a graph, whose edges carry each component's output to later components' inputs.

The senders are the embedding, and then each block's heads and its MLP. The receivers are each
block's queries, keys and values and its MLP, and then the logits. An edge joins a receiver to every
sender whose output is in the residual stream where the receiver reads it.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import Identity, Linear, Module
from transformers.pytorch_utils import Conv1D

from fcdb.errors import ModelError
from fcdb.model.anatomy import Anatomy, fixed_tokens, watch_pass
from fcdb.model.hardware import execution_device, weights_loaded
from fcdb.model.inputs import SiteHook, SiteLayer
from fcdb.model.modifications import find_hooks
from fcdb.model.sites import HEAD_INPUTS, ROUNDING, WHY_ABSENT, Call

_NEEDED = ("attn_out", "head_out", "query")
# An RMS norm turns a vector of this value into its gain, whatever its epsilon.
_LARGE = 100.0


@dataclass(frozen=True)
class BlockWiring:
    """How one block's heads and MLP read from and write to the residual stream.

    The methods take and return float32 tensors on the model's first device.
    """

    attention_norm: Module
    mlp_norm: Module
    is_parallel: bool
    """Whether the MLP reads the block's input, and so does not see its own block's heads."""
    projections: dict[str, tuple[Tensor, Tensor]]
    """For the queries, keys and values: the weights (head, unit, size) and bias (head, size)."""
    output: tuple[Tensor, Tensor]
    """The output projection's weights (head, size, unit), and each head's share of its bias."""
    gain: Tensor | None
    """The gain of a norm applied to the attention output, as in Gemma 2, if there is one."""
    dtype: torch.dtype

    def head_outputs(self, head_out: Tensor, attn_out: Tensor) -> Tensor:
        """Return each head's contribution to the residual stream, as (token, head, unit)."""
        weights, bias = self.output
        by_head = head_out.unflatten(1, weights.shape[:2])
        outputs = torch.einsum("ths,hsu->thu", by_head, weights) + bias
        if self.gain is None:
            return outputs
        # The norm divides all heads by one scale per token, which `attn_out` lets us recover.
        outputs = outputs * self.gain
        total = outputs.sum(1)
        scale = (attn_out * total).sum(1) / total.square().sum(1).clamp(min=1e-30)
        return outputs * scale[:, None, None]

    def stream_read(self, site: str, resid: Tensor, attn_out: Tensor | None) -> Tensor:
        """Return the residual stream (token, 1, unit) at the point where `site` reads it.

        `resid` is the block's input. `attn_out` is what its attention adds, and is needed only for
        `mlp_in` in a block that is not parallel.
        """
        if site != "mlp_in" or self.is_parallel:
            return resid[:, None]
        assert attn_out is not None
        return (resid + attn_out)[:, None]

    def received(self, site: str, streams: Tensor) -> Tensor:
        """Compute `site`'s values from residual streams, by the block's norm and projection.

        `streams` (token, receiver, unit) has a separate stream for each head of a query, key or
        value site, and a single one for `mlp_in`, which has no projection.
        """
        normed = self._normed(site, streams)
        if site == "mlp_in":
            return normed[:, 0]
        weights, bias = self.projections[site]
        return (torch.einsum("thu,hus->ths", normed, weights) + bias).flatten(1)

    def stream_gradients(self, site: str, stream: Tensor, gradient: Tensor) -> Tensor:
        """Backpropagate a site's gradient to each receiver's stream (token, receiver, unit).

        `stream` is the result of `stream_read`, and `gradient` is the gradient with respect to the
        site's values.
        """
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
    """Return the wiring of every block, or raise if the model cannot be split into edges."""
    model = anatomy.model
    if hooks := find_hooks(model):
        raise no_edges(anatomy, f"it has a {hooks[0]}, whose effect no edge would carry")
    if anatomy.edits:
        raise no_edges(anatomy, "it runs under edits, whose effect no edge would carry")
    for n in range(anatomy.shape.n_layers):
        if lacking := [site for site in _NEEDED if n not in anatomy.sites[site]]:
            raise no_edges(anatomy, f"block {n} {WHY_ABSENT[lacking[0]]}")
        if n not in anatomy.mlps:
            raise no_edges(
                anatomy, f"block {n} has no single MLP module, as in a mixture of experts"
            )
    calls, _, entering = watch_pass(model, anatomy.blocks, fixed_tokens(model)[:5])
    by_module = {call.module: call for call in calls}
    return [_wiring(anatomy, n, by_module, resid) for n, resid in enumerate(entering)]


def no_edges(anatomy: Anatomy, reason: str) -> ModelError:
    """Return the error for a model that cannot be represented as a graph of edges."""
    return ModelError(
        f"This {anatomy.model.config.model_type} model cannot be split into edges: {reason}. "
        "`fcdb patch --sweep attribution` scores its parts without them."
    )


def _wiring(anatomy: Anatomy, n: int, calls: Mapping[Module, Call], resid: Tensor) -> BlockWiring:
    points = {site: anatomy.sites[site][n] for site in (*_NEEDED, *HEAD_INPUTS, "mlp_in")}
    device, dtype, n_heads = anatomy.device, resid.dtype, anatomy.shape.n_heads

    def by_token(values: Tensor | None) -> Tensor:
        if values is None:
            raise no_edges(anatomy, f"block {n} gives a part its input by keyword")
        return values.to(device, torch.float32).flatten(0, -2)

    def norm_before(site: str, *streams: Tensor) -> tuple[Module, int]:
        """Return the norm before a site, and the index of the stream that is its input."""
        norm, given = Identity(), by_token(calls[points[site].module].input)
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
        weights, bias = _affine(points[site].module, resid.shape[-1], resid, device)
        if (columns := points[site].columns) is not None:
            weights, bias = weights[:, columns.to(device)], bias[columns.to(device)]
        by_head = (-1, anatomy.description.head_size(n))
        projections[site] = weights.unflatten(1, by_head).transpose(0, 1), bias.view(by_head)
    weights, bias = _affine(points["head_out"].module, points["head_out"].width, resid, device)
    stream, attn_out = by_token(resid), by_token(calls[points["attn_out"].module].output)
    has_gain = "norm" in type(points["attn_out"].module).__name__.lower()
    gain = points["attn_out"].module(torch.full_like(resid, _LARGE)) if has_gain else None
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
    heads = wiring.head_outputs(by_token(calls[points["head_out"].module].input), attn_out)
    if _error(heads.sum(1), attn_out) > ROUNDING[dtype]:
        raise no_edges(anatomy, f"the heads of block {n} do not sum to what its attention adds")
    return wiring


def _error(got: Tensor, expected: Tensor) -> float:
    # Skip the first token, whose norm is often a thousand times that of the others.
    return float((got - expected)[1:].norm() / expected[1:].norm())


def _affine(
    module: Module, n_inputs: int, like: Tensor, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Return the weights (input, output) and bias of a linear `module`, in float32 on `device`.

    The module is called on test inputs, which have `n_inputs` values and the dtype of `like`.
    """
    like = like.to(execution_device(module))
    bias = module(like.new_zeros(1, n_inputs))[0].to(device, torch.float32)
    if type(module).forward in (Linear.forward, Conv1D.forward):
        with weights_loaded(module):
            weights = module.weight.detach().to(device, torch.float32)  # type: ignore[operator]
        return weights.T if isinstance(module, Linear) else weights, bias
    # Recover an adapted or quantised layer's weights by applying it to the identity matrix.
    basis = torch.eye(n_inputs, dtype=like.dtype, device=like.device)
    return module(basis).to(device, torch.float32) - bias, bias


class Wiring:
    """A model's computation graph, with methods to score and cut its edges.

    `senders` names the outputs that write to the residual stream, such as "3.5" for a head or
    "mlp3". `receivers` names the inputs that read it, such as "3.5:q" or "logits".
    """

    def __init__(self, anatomy: Anatomy) -> None:
        """Find the graph from one short pass, or raise if the model cannot be split into edges."""
        self._blocks, self._device = find_block_wirings(anatomy), anatomy.device
        self.refusal = partial(no_edges, anatomy)
        """Returns the error for a reason why this model has no circuits."""
        self.senders, self.receivers = ["embedding"], list[str]()
        self._senders_at = {("resid", 0): slice(1)}
        self._receivers_at: dict[SiteLayer, tuple[slice, int]] = {}
        """By site and layer: the slice of its receivers, and the number of earlier senders."""
        for n, block in enumerate(self._blocks):
            n_before = len(self.senders)
            for site, (weights, _) in block.projections.items():
                names = [f"{n}.{head}:{site[0]}" for head in range(len(weights))]
                self._add_receivers((site, n), names, n_before)
            self._add_senders(("attn_out", n), [f"{n}.{h}" for h in range(anatomy.shape.n_heads)])
            n_before = n_before if block.is_parallel else len(self.senders)
            self._add_receivers(("mlp_in", n), [f"mlp{n}"], n_before)
            self._add_senders(("mlp_out", n), [f"mlp{n}"])
        self._add_receivers(("resid", len(self._blocks)), ["logits"], len(self.senders))

    def _add_senders(self, place: SiteLayer, names: list[str]) -> None:
        self._senders_at[place] = slice(len(self.senders), len(self.senders) + len(names))
        self.senders += names

    def _add_receivers(self, place: SiteLayer, names: list[str], n_senders: int) -> None:
        start = len(self.receivers)
        self._receivers_at[place] = slice(start, start + len(names)), n_senders
        self.receivers += names

    @property
    def is_edge(self) -> NDArray[np.bool_]:
        """A mask (receiver, sender) of the pairs that an edge joins."""
        edges = np.zeros((len(self.receivers), len(self.senders)), bool)
        for receivers, n_senders in self._receivers_at.values():
            edges[receivers, :n_senders] = True
        return edges

    @property
    def sender_places(self) -> list[SiteLayer]:
        """The sites and layers whose values `outputs` needs."""
        return [*self._senders_at, *self._in_each_block("head_out")]

    @property
    def receiver_places(self) -> list[SiteLayer]:
        """The sites and layers whose values and gradients `edge_scores` needs."""
        return [*self._receivers_at, *self._in_each_block("resid", "attn_out")]

    def _in_each_block(self, *sites: str) -> list[SiteLayer]:
        return [(site, n) for n in range(len(self._blocks)) for site in sites]

    def outputs(self, values: Mapping[SiteLayer, Tensor]) -> Tensor:
        """Return each sender's contribution to the residual stream, as (token, sender, unit).

        `values` has the activations (token, unit) at each of `sender_places`.
        """
        return torch.cat([self._sent(place, values) for place in self._senders_at], 1)

    def _sent(self, place: SiteLayer, values: Mapping[SiteLayer, Tensor]) -> Tensor:
        site, n = place
        if site == "attn_out":
            return self._blocks[n].head_outputs(values["head_out", n], values[place])
        return values[place][:, None]

    def _stream(self, place: SiteLayer, values: Mapping[SiteLayer, Tensor]) -> Tensor:
        site, n = place
        return self._blocks[n].stream_read(site, values["resid", n], values.get(("attn_out", n)))

    def edge_scores(
        self,
        values: Mapping[SiteLayer, Tensor],
        gradients: Mapping[SiteLayer, Tensor],
        changes: Tensor,
    ) -> Iterator[tuple[slice, Tensor]]:
        """Yield each slice of receivers with the scores (token, receiver, sender) of its edges.

        A score is the change in the sender's output, times the gradient at the receiver's stream.

        `changes` (token, sender, unit) holds the changes in the senders' outputs.
        """
        for place, (receivers, n_senders) in self._receivers_at.items():
            (site, n), gradient = place, gradients[place]
            if site == "resid":
                gradient = gradient[:, None]
            else:
                stream = self._stream(place, values)
                gradient = self._blocks[n].stream_gradients(site, stream, gradient)
            yield receivers, gradient @ changes[:, :n_senders].mT

    def cutting(
        self, is_cut: Tensor, baseline: Tensor, rows: Tensor, entries: Tensor
    ) -> dict[SiteLayer, SiteHook]:
        """Return hooks for one pass that make each cut edge carry its sender's `baseline`.

        `is_cut` (receiver, sender) is 1 for a cut edge and otherwise 0. `baseline` (token, sender,
        unit) is a result of `outputs`. `rows` indexes the tokens to edit within the pass, and
        `entries` has the index of each of them in `baseline`.
        """
        seen: dict[SiteLayer, Tensor] = {}
        # As each sender runs, its entry becomes the baseline minus its computed output.
        changes = baseline[entries]

        def send(place: SiteLayer, own: Tensor) -> None:
            seen[place] = own.to(self._device)[rows].float()
            if place in self._senders_at:
                changes[:, self._senders_at[place]] -= self._sent(place, seen)

        def receive(place: SiteLayer, own: Tensor) -> Tensor:
            (site, n), (receivers, n_senders) = place, self._receivers_at[place]
            shifts = is_cut[receivers, :n_senders] @ changes[:, :n_senders]
            if site == "resid":
                given = own.to(self._device)[rows] + shifts[:, 0]
            else:
                given = self._blocks[n].received(site, self._stream(place, seen) + shifts)
            return own.index_copy(0, rows.to(own.device), given.to(own))

        sending = self._in_each_block("resid", "head_out", "attn_out", "mlp_out")
        site_hooks: dict[SiteLayer, SiteHook] = {place: partial(send, place) for place in sending}
        return site_hooks | {place: partial(receive, place) for place in self._receivers_at}
