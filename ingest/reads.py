"""What to ask a runner for, so that its results are a partition's arrays as they are stored."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fcdb.model.trials import Read, Trial
from fcdb.store.layout import LAST, MEAN, Indices, Partition, mean_positions, ranges
from fcdb.store.manifest import Manifest
from fcdb.store.selection import attention_readouts
from fcdb.store.sites import Capture

# Entry by entry: a run, a position in it, and the row whose mean it is part of, if any is a mean.
Entries = tuple[Indices, Indices, Indices | None]


@dataclass(frozen=True)
class PartitionReads:
    manifest: Manifest
    partition: Partition
    runs: pa.Table
    """The partition's rows of `runs`, with `token_ids` and `segments`."""

    def trials(self) -> list[Trial]:
        token_ids = self._flat("token_ids")
        stops = np.cumsum(self._column("n_tokens")).tolist()
        return [Trial(token_ids[start:stop]) for start, stop in pairwise([0, *stops])]

    def read(self, capture: Capture) -> Read:
        if capture.axis == "row":
            entries = self._rows
        elif capture.axis == "token" or self.manifest.settings.attention == "all":
            entries = self._own_tokens
        else:
            entries = self._attention_rows
        return Read(capture.site, capture.layers, *entries)

    @cached_property
    def _own_tokens(self) -> Entries:
        """Each token that the partition stores, in the first run that has it."""
        starts, lengths = self._flat("path_starts"), self._flat("path_lengths")
        owners = pc.list_parent_indices(self.runs["path_starts"].combine_chunks()).to_numpy()
        n_tokens = self._column("n_tokens")
        firsts = np.cumsum(lengths) - lengths - (np.cumsum(n_tokens) - n_tokens)[owners]
        own = np.flatnonzero((starts >= self.partition.start.token) & (lengths > 0))
        own = own[np.unique(starts[own], return_index=True)[1]]
        return np.repeat(owners[own], lengths[own]), ranges(firsts[own], lengths[own]), None

    @cached_property
    def _rows(self) -> Entries:
        names = self.manifest.row_readouts
        trials, positions, rows = self._at([name for name in names if name != MEAN], "row")
        if MEAN not in names:
            return trials, positions, None
        covered = [mean_positions(segments) for segments in self.runs["segments"].to_pylist()]
        owners = np.repeat(np.arange(len(covered)), [len(some) for some in covered])
        rows = np.concatenate([rows, self._column("mean_row")[owners]]) - self.partition.start.row
        return np.concatenate([trials, owners]), np.concatenate([positions, *covered]), rows

    @cached_property
    def _attention_rows(self) -> Entries:
        trials, positions, _ = self._at(attention_readouts(self.manifest.readouts), "pair_start")
        return trials, positions, None

    def _at(self, readouts: list[str], suffix: str) -> tuple[Indices, Indices, Indices]:
        """Return these readouts' runs, positions and places, once for each place and in order."""
        last, none = self._column("n_tokens") - 1, np.empty(0, np.int64)
        at = (last if name == LAST else self._column(f"{name}_position") for name in readouts)
        positions = np.concatenate([none, *at])
        places = np.concatenate([none, *(self._column(f"{name}_{suffix}") for name in readouts)])
        places, firsts = np.unique(places, return_index=True)
        firsts = firsts[places >= 0]
        return firsts % len(last), positions[firsts], places[places >= 0]

    def _column(self, name: str) -> Indices:
        return np.asarray(self.runs[name], np.int64)

    def _flat(self, name: str) -> Indices:
        return np.asarray(pc.list_flatten(self.runs[name]), np.int64)
