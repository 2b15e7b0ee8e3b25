"""Capturing many stems and all their tails in one pass, which computes each token once.

The tokens go through as `packed` describes. For attention, each stem and its tails are gathered
into one row of a batch, in which a token sees the stem and its own tail.
"""

from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from fcdb.ingest.packed import attention_by, own_masks
from fcdb.ingest.recorder import Recorder
from fcdb.ingest.stretches import Batching, Entries, Stretch
from fcdb.model.anatomy import Anatomy
from fcdb.model.device_copies import upload
from fcdb.model.precision import float32_attention
from fcdb.store.layout import Indices

_STEM, _PADDING = -1, -2


def run_packed(recorder: Recorder, stems: list[Stretch], batching: Batching) -> None:
    for batch in batching.packed(stems):
        _run_batch(recorder, batch)


def _run_batch(recorder: Recorder, stems: list[Stretch]) -> None:
    stretches = [stretch for stem in stems for stretch in (stem, *stem.tails)]
    anatomy, entries = recorder.anatomy, Entries.of(stretches)
    sizes = [stem.n_with_tails for stem in stems]
    row = np.repeat(np.arange(len(stems)), sizes)
    column = entries.token - np.array([stem.token_start for stem in stems])[row]
    first = np.array([stretch.first for stretch in stretches])[entries.stretch]
    tail = np.where(first > 0, entries.stretch, _STEM)
    attention = _RowAttention(anatomy, row, column, entries.position, tail)

    # In its row, a tail's own tokens lie to the right of their positions.
    owner, width = entries.owner, max(sizes)
    key = entries.source + (entries.source >= first[owner]) * (column - entries.position)[owner]
    kept = recorder.tensor((row[owner] * width + column[owner]) * width + key)
    # Neighbouring stems are stored side by side.
    hidden = recorder.hidden.narrow(1, stems[0].token_start, len(row))
    pairs = recorder.attention.narrow(2, int(entries.pair[0]) if len(owner) else 0, len(owner))

    def on_state(layer: int, states: Tensor) -> None:
        hidden[layer] = states[:, 0]

    def on_attention(nth: int, weights: Tensor) -> None:
        if len(owner):
            by_head = weights.to(pairs).transpose(0, 1).flatten(1)
            pairs[nth] = by_head.gather(1, kept.expand(len(by_head), -1))

    token_ids = recorder.tensor([[i] for s in stretches for i in s.token_ids[s.first :]])
    with attention_by(anatomy, attention.attend), anatomy.watching(on_state, on_attention):
        anatomy.forward(
            input_ids=token_ids,
            attention_mask=torch.ones_like(token_ids),
            position_ids=recorder.tensor(entries.position[:, None]),
        )


class _RowAttention:
    """Attention over tokens that each have a row, a column, a position and a tail."""

    def __init__(
        self, anatomy: Anatomy, row: Indices, column: Indices, position: Indices, tail: Indices
    ) -> None:
        shape = (int(row.max()) + 1, int(column.max()) + 1)

        def by_row(values: Indices, padding: Any) -> Indices:
            grid = np.full(shape, padding, np.int64)
            grid[row, column] = values
            return grid

        # A pad repeats its row's first token, so that no query's fault can reach another.
        tokens = by_row(np.arange(len(row)), np.flatnonzero(column == 0)[:, None])
        self._indices = cache(lambda on: (upload(tokens, on), upload(row * shape[1] + column, on)))
        positions, tails = (
            upload(grid, anatomy.device) for grid in (position[tokens], by_row(tail, _PADDING))
        )
        unseen = (tails[:, None, :] != _STEM) & (tails[:, None, :] != tails[:, :, None])

        @cache
        def for_rows(mask: Tensor) -> Tensor:
            own = mask.to(anatomy.device)[positions[:, :, None], positions[:, None, :]]
            return own.masked_fill_(unseen, torch.finfo(own.dtype).min)[:, None]

        masks = own_masks(anatomy, int(position.max()) + 1)
        self._masks = {module: for_rows(masks[b]) for b, module in anatomy.attention.items()}

    def attend(
        self, module: Module, query: Tensor, key: Tensor, value: Tensor, *_: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        """From (token, head, 1, unit). The weights are (row, head, column, column)."""
        tokens, places = self._indices(query.device)
        by_row = (
            part[:, :, 0]
            .index_select(0, tokens.flatten())
            .unflatten(0, tokens.shape)
            .transpose(1, 2)
            for part in (query, key, value)
        )
        kwargs.pop("attention_mask", None)
        mask = self._masks[module].to(query.device)
        output, weights = float32_attention(module, *by_row, mask, **kwargs)
        return output.flatten(0, 1).index_select(0, places)[:, None], weights
