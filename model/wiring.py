"""A model as a graph, whose edges carry each part's output to each later part's input.

The senders are the embedding, and then each block's heads and its MLP. The receivers are each
block's queries, keys and values and its MLP, and then the logits. An edge joins a receiver to every
sender whose output is in the residual stream where the receiver reads it.
"""

from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fcdb.model.anatomy import Anatomy
from fcdb.model.block_wiring import find_block_wirings
from fcdb.model.trials import Place, Visitor


class Wiring:
    def __init__(self, anatomy: Anatomy) -> None:
        """Find the graph from one short pass, or refuse the model and say why it has none."""
        self._blocks, self._device = find_block_wirings(anatomy), anatomy.device
        self.senders, self.receivers = ["embedding"], list[str]()
        self._senders_at = {("resid", 0): slice(1)}
        self._receivers_at: dict[Place, tuple[slice, int]] = {}
        """By place, its receivers, and how many senders come before them."""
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

    def _add_senders(self, place: Place, names: list[str]) -> None:
        self._senders_at[place] = slice(len(self.senders), len(self.senders) + len(names))
        self.senders += names

    def _add_receivers(self, place: Place, names: list[str], n_senders: int) -> None:
        start = len(self.receivers)
        self._receivers_at[place] = slice(start, start + len(names)), n_senders
        self.receivers += names

    @property
    def is_edge(self) -> NDArray[np.bool_]:
        """(receiver, sender)."""
        edges = np.zeros((len(self.receivers), len(self.senders)), bool)
        for receivers, n_senders in self._receivers_at.values():
            edges[receivers, :n_senders] = True
        return edges

    @property
    def sender_places(self) -> list[Place]:
        """Where the values are that `outputs` takes."""
        return [*self._senders_at, *self._in_each_block("head_out")]

    @property
    def receiver_places(self) -> list[Place]:
        """Where the values and gradients are that `edge_scores` takes."""
        return [*self._receivers_at, *self._in_each_block("resid", "attn_out")]

    def _in_each_block(self, *sites: str) -> list[Place]:
        return [(site, n) for n in range(len(self._blocks)) for site in sites]

    def outputs(self, values: Mapping[Place, Tensor]) -> Tensor:
        """Return what each sender adds to the stream: (token, sender, unit)."""
        return torch.cat([self._sent(place, values) for place in self._senders_at], 1)

    def _sent(self, place: Place, values: Mapping[Place, Tensor]) -> Tensor:
        site, n = place
        if site == "attn_out":
            return self._blocks[n].head_outputs(values["head_out", n], values[place])
        return values[place][:, None]

    def _stream(self, place: Place, values: Mapping[Place, Tensor]) -> Tensor:
        site, n = place
        return self._blocks[n].stream_read(site, values["resid", n], values.get(("attn_out", n)))

    def edge_scores(
        self, values: Mapping[Place, Tensor], gradients: Mapping[Place, Tensor], changes: Tensor
    ) -> Iterator[tuple[slice, Tensor]]:
        """Yield some receivers, and their scores (token, receiver, sender) with earlier senders.

        A score is the change in the sender's output, times the gradient at the receiver's stream.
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
    ) -> dict[Place, Visitor]:
        """Return one pass's visitors, under which a cut edge carries its sender's `baseline`.

        `is_cut` (receiver, sender) is 1 or 0, and `baseline` is as `outputs` gives it.
        """
        seen: dict[Place, Tensor] = {}
        # Sender by sender, this becomes the baseline less what the pass computes.
        changes = baseline[entries]

        def send(place: Place, own: Tensor) -> None:
            seen[place] = own.to(self._device)[rows].float()
            if place in self._senders_at:
                changes[:, self._senders_at[place]] -= self._sent(place, seen)

        def receive(place: Place, own: Tensor) -> Tensor:
            (site, n), (receivers, n_senders) = place, self._receivers_at[place]
            shifts = is_cut[receivers, :n_senders] @ changes[:, :n_senders]
            if site == "resid":
                given = own.to(self._device)[rows] + shifts[:, 0]
            else:
                given = self._blocks[n].received(site, self._stream(place, seen) + shifts)
            return own.index_copy(0, rows.to(own.device), given.to(own))

        sending = self._in_each_block("resid", "head_out", "attn_out", "mlp_out")
        visitors: dict[Place, Visitor] = {place: partial(send, place) for place in sending}
        return visitors | {place: partial(receive, place) for place in self._receivers_at}
