"""A partition's arrays, filled on the model's device as the store lays them out."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fcdb.errors import NonFiniteError
from fcdb.model.anatomy import Anatomy
from fcdb.model.device_copies import start_download, upload
from fcdb.store.layout import ATTENTION, HIDDEN, READOUT, Extent, Floats, Indices, Variable

Captured = dict[Variable, Floats]
# It waits until the values are on the host, and raises if a state is not finite.
Arriving = Callable[[], Captured]


class Recorder:
    """For rows of the `runs` table, which fill `size` from `start`."""

    def __init__(
        self, anatomy: Anatomy, runs: Sequence[dict[str, Any]], start: Extent, size: Extent
    ) -> None:
        self.anatomy, self._runs, self._start, self._size = anatomy, runs, start, size
        self.hidden = self._zeros(HIDDEN)
        # Weights outside a sliding window may never be written.
        self.attention = self._zeros(ATTENTION)

    def _zeros(self, variable: Variable) -> Tensor:
        shape = variable.shape(self.anatomy.shape, self._size.along(variable))
        if self.anatomy.device.type == "cpu":  # NumPy asks for huge pages, which fill faster.
            return torch.from_numpy(np.zeros(shape, np.float32))
        return torch.zeros(shape, dtype=torch.float32, device=self.anatomy.device)

    def tensor(self, values: Any) -> Tensor:
        return upload(np.asarray(values, np.int64), self.anatomy.device)

    def finish(self) -> Arriving:
        readout = self._zeros(READOUT)
        torch.index_select(self.hidden, 1, self.tensor(self._read_tokens()), out=readout)
        # A sum is NaN or infinite if any of its terms is.
        wait = start_download([self.hidden, self.attention, readout, self.hidden.sum(-1)])
        runs, start = self._runs, self._start  # Not `self`, which would hold the device's arrays.

        def arrive() -> Captured:
            *values, sums = wait()
            _require_finite(sums, runs, start)
            return dict(zip((HIDDEN, ATTENTION, READOUT), values, strict=True))

        return arrive

    def _read_tokens(self) -> Indices:
        """For each readout row, the token that it copies."""
        tokens = np.empty(self._size.row, np.int64)
        for run in self._runs:
            for readout, at in (("answer", run["answer_position"]), ("end", run["n_tokens"] - 1)):
                in_tail = at - run["n_stem"]
                token = run["tail_start"] + in_tail if in_tail >= 0 else run["stem_start"] + at
                tokens[run[f"{readout}_row"] - self._start.row] = token - self._start.token
        return tokens


def _require_finite(sums: Floats, runs: Sequence[dict[str, Any]], start: Extent) -> None:
    if not len(faults := np.argwhere(~np.isfinite(sums))):
        return
    layer, token = faults[0]
    culprit = next(run for run in reversed(runs) if run["stem_start"] - start.token <= token)
    raise NonFiniteError(
        f"Layer {layer} has a non-finite state for query {culprit['query_id']!r}. Half precision "
        "overflows in some models, so use --dtype float32 and a new --name. If that is in use, the "
        "weights are damaged: download or save them again."
    )
