"""Capturing with the model's ordinary batches, for models that cannot be packed."""

import copy
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fcdb.ingest.recorder import Recorder
from fcdb.ingest.stretches import Batching, Entries, Stretch

# A matrix product this wide rounds as a plain pass's does. That matters where attention scores are
# huge: on a lone token, Pythia-160m's weights move by 1%.
MIN_TAIL_WIDTH = 4


def run_plain(recorder: Recorder, stems: list[Stretch], _: Batching) -> None:
    """One unbatched pass for each tail, which is right for any model."""
    for stem in stems:
        # The stem comes with its first tail.
        for stretches in ([stem, *stem.tails[:1]], *([tail] for tail in stem.tails[1:])):
            with _recording(recorder, stretches, [0] * len(stretches), padding=[0], past=0):
                recorder.anatomy.forward(input_ids=recorder.tensor([stretches[-1].token_ids]))


def run_shared_stem(recorder: Recorder, stems: list[Stretch], batching: Batching) -> None:
    for batch in batching.padded(stems):
        _run_batch(recorder, [stems[place] for place in batch], batching)


def _run_batch(recorder: Recorder, stems: list[Stretch], batching: Batching) -> None:
    """Run the stems once, padded on the left, and then their tails against the cache."""
    anatomy, width = recorder.anatomy, max(map(len, stems))
    padding = [width - len(stem) for stem in stems]
    rows = list(zip(padding, stems, strict=True))
    mask = recorder.tensor([[0] * pad + [1] * len(stem) for pad, stem in rows])
    tails = [(owner, tail) for owner, stem in enumerate(stems) for tail in stem.tails]
    with _recording(recorder, stems, range(len(stems)), padding, past=0):
        stem_cache = anatomy.forward(
            input_ids=recorder.tensor([[0] * pad + stem.token_ids for pad, stem in rows]),
            attention_mask=mask,
            position_ids=(mask.cumsum(1) - 1).clamp(min=0),
            use_cache=bool(tails),
        )
    batches = list(batching.padded([tail for _, tail in tails]))
    for batch in batches:
        owners, members = zip(*(tails[place] for place in batch), strict=True)
        length, owner_index = max(MIN_TAIL_WIDTH, *map(len, members)), recorder.tensor(owners)
        tail_cache = stem_cache if batch is batches[-1] else copy.deepcopy(stem_cache)
        tail_cache.reorder_cache(owner_index)
        # Padding on the right needs no mask, because nothing before it can see it.
        ids = [tail.token_ids[tail.first :] + [0] * (length - len(tail)) for tail in members]
        positions = [
            [tail.first + min(i, len(tail) - 1) for i in range(length)] for tail in members
        ]
        pads = [padding[owner] for owner in owners]
        with _recording(recorder, members, range(len(members)), pads, past=width):
            anatomy.forward(
                input_ids=recorder.tensor(ids),
                attention_mask=torch.nn.functional.pad(mask[owner_index], (0, length), value=1),
                position_ids=recorder.tensor(positions),
                cache=tail_cache,
                use_cache=True,
            )


def _recording(
    recorder: Recorder,
    stretches: Sequence[Stretch],
    in_rows: Sequence[int],
    padding: list[int],
    past: int,
) -> Any:
    """Keep one pass. Its nth row has `padding[n]` pads first, and `past` columns are cached."""
    entries = Entries.of(stretches)
    row, owner = np.array(in_rows)[entries.stretch], entries.owner
    pads = np.array(padding)[row]
    column = pads + entries.position - past
    rows, columns, tokens = map(recorder.tensor, (row, column, entries.token))

    @cache
    def pair_indices(n_columns: int, n_keys: int) -> tuple[Tensor, Tensor]:
        # A cached sliding layer returns only its last keys.
        key = pads[owner] + entries.source - (past + n_columns - n_keys)
        flat = (row[owner] * n_columns + column[owner]) * n_keys + key
        return recorder.tensor(flat[key >= 0]), recorder.tensor(entries.pair[key >= 0])

    def on_state(layer: int, states: Tensor) -> None:
        recorder.hidden[layer].index_copy_(0, tokens, states.to(recorder.hidden)[rows, columns])

    def on_attention(nth: int, weights: Tensor) -> None:
        if len(owner):
            taken, stored = pair_indices(*weights.shape[2:])
            by_head = weights.to(recorder.attention).transpose(0, 1).flatten(1)
            recorder.attention[nth].index_copy_(1, stored, by_head.index_select(1, taken))

    return recorder.anatomy.watching(on_state, on_attention)
