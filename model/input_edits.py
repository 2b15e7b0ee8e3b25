"""Applying all of a forward pass's edits at one site in a few tensor operations.

A sweep has thousands of edits in a pass. On a GPU, launching a copy for each would take longer than
the model's own computation.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fcdb.model.hardware import upload
from fcdb.model.inputs import EditKind, InputEdit
from fcdb.store.layout import ranges


class TokenRows(NamedTuple):
    """Consecutive rows of a forward pass that hold consecutive tokens of one input."""

    first_row: int
    first_position: int
    n_tokens: int


def apply_edits(edits: Iterable[tuple[InputEdit, TokenRows]], values: Tensor) -> Tensor:
    """Return a copy of a site's `values` (row, unit) with the edits applied.

    Each edit comes with the rows of its input. Its tokens that are not among them are left out.
    """
    batches = defaultdict[tuple[EditKind, int], _EditBatch](_EditBatch)
    for edit, rows in edits:
        n_tokens, n_units = edit.values.shape
        shift = rows.first_position - edit.position
        start, stop = max(shift, 0), min(shift + rows.n_tokens, n_tokens)
        if start < stop:
            batches[edit.kind, n_units].add(edit, start, stop, rows.first_row + start - shift)
    edited = values.clone(memory_format=torch.contiguous_format)
    for (kind, n_units), batch in batches.items():
        batch.apply(kind, edited.view(len(edited), -1, n_units))
    return edited


class _EditBatch:
    """Edits of one kind and one width, which a single indexed copy can apply."""

    def __init__(self) -> None:
        # Inputs often share an edit, whose values are then concatenated only once.
        self._offsets: dict[tuple[InputEdit, int, int], int] = {}
        self._n_given = 0
        self._copies: list[tuple[int, int, int, int]] = []

    def add(self, edit: InputEdit, start: int, stop: int, row: int) -> None:
        """Add the tokens `start:stop` of `edit.values`, to be applied from `row` on."""
        if (offset := self._offsets.get((edit, start, stop))) is None:
            offset = self._offsets[edit, start, stop] = self._n_given
            self._n_given += stop - start
        self._copies.append((offset, row, edit.head, stop - start))

    def apply(self, kind: EditKind, values: Tensor) -> None:
        """Edit `values` (row, head, unit) in place. A whole site counts as a single head."""
        offsets, rows, heads, lengths = np.array(self._copies).T
        targets = ranges(rows, lengths) * values.shape[1] + np.repeat(heads, lengths)
        source, target = upload(np.stack([ranges(offsets, lengths), targets]), values.device)
        given = torch.cat([edit.values[start:stop] for edit, start, stop in self._offsets])
        given = given.to(values.device, values.dtype if kind == "replace" else torch.float32)
        if len(given) < len(targets):
            given = given.index_select(0, source)
        values = values.flatten(0, 1)
        if kind != "replace":
            own = values.index_select(0, target).float()
            change = given if kind == "add" else -(own * given).sum(-1, keepdim=True) * given
            given = (own + change).to(values.dtype)
        values.index_copy_(0, target, given)
