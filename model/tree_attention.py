"""Attention for one pass over some nodes of a token tree."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.functional import pad

from fcdb.model.attention import MaskRule, attention_with_weights, can_fuse, fused_attention
from fcdb.model.device_copies import upload
from fcdb.model.hooks import Collector
from fcdb.model.lanes import Lanes, make_lanes
from fcdb.model.precision import float32_attention
from fcdb.model.trials import KeysAndValues
from fcdb.store.layout import Indices


class TreeAttention:
    """The rows of the pass are `nodes`. `context` holds the keys and values of the nodes `held`.

    Block by block, the context is replaced by that of the nodes `to_hold`.
    """

    def __init__(
        self,
        collector: Collector,
        nodes: Indices,
        context: KeysAndValues,
        held: Indices,
        to_hold: Indices,
        *,
        fused: bool,
    ) -> None:
        anatomy, in_order = collector.anatomy, np.sort(nodes)
        self._collector, self._context, self._is_fused = collector, context, fused
        self._block_of = {module: block for block, module in anatomy.attention.items()}
        self._n_rows, self._n_held = len(nodes), len(held)
        available = np.concatenate([held, nodes])
        order = np.argsort(available)

        def places_of(some: Indices) -> Indices:
            return order[np.searchsorted(available, some, sorter=order)]

        # Rows whose weights are kept go apart, so that the others can use the fused kernel.
        self._batches = [
            _Batch(
                collector, lanes, places_of(lanes.nodes) - len(held), places_of(lanes.keys), kept
            )
            for kept in (False, True)
            for some in [in_order[collector.is_weighed[in_order] == kept]]
            for lanes in make_lanes(collector.tree, some, anatomy.shape.n_heads)
        ]
        computed = np.concatenate([batch.rows.ravel() for batch in self._batches])
        self._row_order = upload(np.unique(computed, return_index=True)[1], anatomy.device)
        self._to_hold = upload(places_of(to_hold), anatomy.device)

    def __call__(
        self,
        module: Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        rule: MaskRule,
        options: dict[str, Any],
    ) -> tuple[Tensor, None]:
        """Return (row, 1, head, unit), from arguments that are (row, head, 1, unit)."""
        block, n_present, device = self._block_of[module], len(query), query.device
        query, key, value = (part[:, :, 0] for part in (query, key, value))
        if n_absent := self._n_rows - n_present:  # These rows join at a later block.
            query, key, value = (pad(x, (0, 0, 0, 0, 0, n_absent)) for x in (query, key, value))
        if self._n_held:
            pairs = zip(self._context[block], (key, value), strict=True)
            key, value = (torch.cat(pair) for pair in pairs)
        to_hold = self._to_hold.to(device)
        self._context[block : block + 1] = [(key[to_hold], value[to_hold])]

        outputs = []
        for batch in self._batches:
            arguments = batch.arguments(query, key, value, rule)
            is_kept = batch.take_weights and block in self._collector.weighed_blocks
            weights = None
            if not self._is_fused or not can_fuse(options):
                output, weights = float32_attention(module, *arguments, **options)
            elif is_kept:
                output, weights = attention_with_weights(*arguments, options)
            else:
                output = fused_attention(*arguments, options)
            if batch.take_weights and weights is not None:
                batch.take_weights(block, weights)
            outputs.append(output.flatten(0, 1))
        rows = self._row_order[:n_present].to(device)
        return torch.cat(outputs).index_select(0, rows)[:, None], None


class _Batch:
    """Lanes on the model's device. `rows` and `keys` say where their nodes are in the pass."""

    def __init__(
        self, collector: Collector, lanes: Lanes, rows: Indices, keys: Indices, is_kept: bool
    ) -> None:
        self.rows, device = rows, collector.anatomy.device
        self._rows, self._keys = upload(rows, device), upload(keys, device)
        positions = collector.tree.positions[lanes.nodes]
        self._for_mask = [upload(x, device) for x in (positions, lanes.key_positions, lanes.sees)]
        self._masks: dict[MaskRule, Tensor] = {}
        sees = lanes.sees.reshape(rows.size, -1).__getitem__
        self.take_weights = collector.weight_taker(lanes.nodes.ravel(), sees) if is_kept else None

    def arguments(
        self, query: Tensor, key: Tensor, value: Tensor, rule: MaskRule
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the query, key and value as (lane, head, token, unit), and the mask."""

        def by_lane(values: Tensor, places: Tensor) -> Tensor:
            flat: Tensor = values.index_select(0, places.to(values.device).flatten())
            return flat.view(*places.shape, *values.shape[1:]).transpose(1, 2)

        if rule not in self._masks:
            self._masks[rule] = rule.mask(*self._for_mask)
        mask = self._masks[rule].to(query.device)
        return (
            by_lane(query, self._rows),
            by_lane(key, self._keys),
            by_lane(value, self._keys),
            mask,
        )
