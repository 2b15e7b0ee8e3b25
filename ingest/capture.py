"""Running the model over a partition, and packing what it computes as the store lays it out."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from math import inf
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from fcdb.errors import NonFiniteError
from fcdb.ingest.anatomy import Anatomy
from fcdb.ingest.kernels import faster_linear
from fcdb.store.layout import (
    ATTENTION,
    HIDDEN,
    READOUT,
    Extent,
    Floats,
    Indices,
    Variable,
    attention_row_starts,
)

Method = Literal["shared-stem", "plain"]
Captured = dict[Variable, Floats]


@dataclass(frozen=True)
class Stretch:
    """The tokens of a run from position `first` on, which are stored side by side."""

    token_ids: list[int]
    """The whole run, from position 0."""
    first: int
    token_start: int
    pair_starts: Indices
    """For each of its tokens, where its attention goes, or -1."""
    tails: list["Stretch"] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.token_ids) - self.first

    @property
    def longest_tail(self) -> int:
        return max(map(len, self.tails), default=0)


@dataclass(frozen=True)
class Batching:
    max_tokens: int
    max_padding: int
    """Padding that one batch may hold before a further pass is cheaper."""
    context_length: int | None
    min_width: int = 1
    """Tails are padded to this many tokens."""
    faster_linear: bool = False

    def split(self, stretches: Sequence[Stretch]) -> Iterator[list[int]]:
        """Group the places of stretches of like length."""
        batch: list[int] = []
        width = padding = longest_tail = 0
        for place in sorted(range(len(stretches)), key=lambda place: -len(stretches[place])):
            stretch = stretches[place]
            padding += width - len(stretch)
            longest_tail = max(longest_tail, stretch.longest_tail)
            too_wide = width + longest_tail > (self.context_length or inf)
            too_many = (len(batch) + 1) * width > self.max_tokens
            # Lone tokens take other kernels, which the start-up check must get to see.
            first_lone = len(stretch) == self.min_width == 1 < width
            if batch and (padding > self.max_padding or too_wide or too_many or first_lone):
                yield batch
                batch = []
            if not batch:
                width, padding, longest_tail = len(stretch), 0, stretch.longest_tail
            batch.append(place)
        if batch:
            yield batch


def capture(
    anatomy: Anatomy,
    runs: Sequence[dict[str, Any]],
    start: Extent,
    size: Extent,
    method: Method,
    batching: Batching,
) -> Captured:
    """Compute rows of the `runs` table, which fill `size` from `start`."""
    recorder, stems = _Recorder(anatomy, size), _stems(runs, start)
    if method == "plain":
        for stretch in (stretch for stem in stems for stretch in (stem, *stem.tails)):
            with recorder.recording([stretch], padding=[0], past=0):
                anatomy.forward(input_ids=recorder.tensor([stretch.token_ids]))
    else:
        with faster_linear(anatomy.model, batching.faster_linear):
            for batch in batching.split(stems):
                _run_shared(recorder, [stems[place] for place in batch], batching)
    _require_finite(recorder, runs, start)
    hidden = recorder.hidden.cpu().numpy()
    return {
        HIDDEN: hidden,
        ATTENTION: recorder.attention.cpu().numpy(),
        READOUT: hidden.take(_read_tokens(runs, start, size), axis=1),
    }


def _stems(runs: Sequence[dict[str, Any]], start: Extent) -> list[Stretch]:
    stems: dict[int, Stretch] = {}
    for run in runs:
        ids, n_stem, pairs = run["token_ids"], run["n_stem"], attention_row_starts(run)
        pairs[pairs >= 0] -= start.pair
        token = run["stem_start"] - start.token
        stem = stems.setdefault(token, Stretch(ids[:n_stem], 0, token, pairs[:n_stem]))
        if len(ids) > n_stem:
            stem.tails.append(Stretch(ids, n_stem, run["tail_start"] - start.token, pairs[n_stem:]))
    return list(stems.values())


def _read_tokens(runs: Sequence[dict[str, Any]], start: Extent, size: Extent) -> Any:
    """For each readout row, the token that it copies."""
    tokens = np.empty(size.row, np.int64)
    for run in runs:
        for readout, position in (("answer", run["answer_position"]), ("end", run["n_tokens"] - 1)):
            in_tail = position - run["n_stem"]
            token = run["tail_start"] + in_tail if in_tail >= 0 else run["stem_start"] + position
            tokens[run[f"{readout}_row"] - start.row] = token - start.token
    return tokens


def _run_shared(recorder: "_Recorder", stems: list[Stretch], batching: Batching) -> None:
    """Run the stems once, padded on the left, and then their tails against the cache."""
    anatomy, width = recorder.anatomy, max(map(len, stems))
    padding = [width - len(stem) for stem in stems]
    rows = list(zip(padding, stems, strict=True))
    mask = recorder.tensor([[0] * pad + [1] * len(stem) for pad, stem in rows])
    tails = [(owner, tail) for owner, stem in enumerate(stems) for tail in stem.tails]
    with recorder.recording(stems, padding, past=0):
        stem_cache = anatomy.forward(
            input_ids=recorder.tensor([[0] * pad + stem.token_ids for pad, stem in rows]),
            attention_mask=mask,
            position_ids=(mask.cumsum(1) - 1).clamp(min=0),
            use_cache=bool(tails),
        )
    batches = list(batching.split([tail for _, tail in tails]))
    for batch in batches:
        owners, members = zip(*(tails[place] for place in batch), strict=True)
        length, owner_index = max(batching.min_width, *map(len, members)), recorder.tensor(owners)
        tail_cache = stem_cache if batch is batches[-1] else copy.deepcopy(stem_cache)
        tail_cache.reorder_cache(owner_index)
        # Padding on the right needs no mask, because nothing before it can see it.
        ids = [tail.token_ids[tail.first :] + [0] * (length - len(tail)) for tail in members]
        positions = [
            [tail.first + min(i, len(tail) - 1) for i in range(length)] for tail in members
        ]
        with recorder.recording(members, [padding[owner] for owner in owners], past=width):
            anatomy.forward(
                input_ids=recorder.tensor(ids),
                attention_mask=torch.nn.functional.pad(mask[owner_index], (0, length), value=1),
                position_ids=recorder.tensor(positions),
                cache=tail_cache,
                use_cache=True,
            )


class _Recorder:
    """A partition's arrays on the model's device, filled layer by layer as passes run."""

    def __init__(self, anatomy: Anatomy, size: Extent) -> None:
        self.anatomy = anatomy
        where: dict[str, Any] = {"dtype": torch.float32, "device": anatomy.device}
        self.hidden = torch.empty(HIDDEN.shape(anatomy.shape, size.token), **where)
        # Weights outside a sliding window are never written.
        self.attention = torch.zeros(ATTENTION.shape(anatomy.shape, size.pair), **where)

    def tensor(self, values: Any) -> Tensor:
        return torch.as_tensor(values, dtype=torch.long, device=self.anatomy.device)

    def recording(self, stretches: Sequence[Stretch], padding: list[int], past: int) -> Any:
        """Keep one pass. Its nth row has `padding[n]` pads first, and `past` columns are cached."""
        # One entry per stored token: its row and column in the batch, and where it is stored.
        lengths = [len(stretch) for stretch in stretches]
        row = np.repeat(np.arange(len(stretches)), lengths)
        position = np.concatenate([np.arange(s.first, len(s.token_ids)) for s in stretches])
        pads = np.array(padding)[row]
        column = pads + position - past
        token = np.concatenate([s.token_start + np.arange(len(s)) for s in stretches])
        rows, columns, tokens = map(self.tensor, (row, column, token))

        # One entry per stored weight: a token at position p has p + 1 of them.
        starts = np.concatenate([stretch.pair_starts for stretch in stretches])
        counts = np.where(starts >= 0, position + 1, 0)
        owner = np.repeat(np.arange(len(row)), counts)
        source = np.arange(len(owner)) - (np.cumsum(counts) - counts)[owner]
        pair = starts[owner] + source

        @cache
        def pair_indices(n_columns: int, n_keys: int) -> tuple[Tensor, Tensor]:
            # A cached sliding layer returns only its last keys.
            key = pads[owner] + source - (past + n_columns - n_keys)
            flat = (row[owner] * n_columns + column[owner]) * n_keys + key
            return self.tensor(flat[key >= 0]), self.tensor(pair[key >= 0])

        def on_state(layer: int, states: Tensor) -> None:
            self.hidden[layer].index_copy_(0, tokens, states.to(self.hidden)[rows, columns])

        def on_attention(nth: int, weights: Tensor) -> None:
            if not len(pair):
                return
            taken, stored = pair_indices(*weights.shape[2:])
            by_head = weights.to(self.attention).transpose(0, 1).flatten(1).index_select(1, taken)
            self.attention[nth].index_copy_(1, stored, by_head)

        return self.anatomy.watching(on_state, on_attention)


def _require_finite(recorder: _Recorder, runs: Sequence[dict[str, Any]], start: Extent) -> None:
    # A sum is NaN or infinite if any of its terms is.
    bad = ~recorder.hidden.sum(-1).isfinite()
    if not bad.any():
        return
    layer, token = bad.nonzero()[0].tolist()
    culprit = next(run for run in reversed(runs) if run["stem_start"] - start.token <= token)
    raise NonFiniteError(
        f"Layer {layer} has a non-finite state for query {culprit['query_id']!r}. Half precision "
        "overflows in some models, so use --dtype float32 and a new --name. If that is in use, the "
        "weights are damaged: download or save them again."
    )
