"""Reading the states of a probe's rows: all at once, in blocks, or as each run's tokens."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd

from fcdb.analysis.probes.label_rows import EVERY_TOKEN, LabelledRows
from fcdb.errors import UsageError
from fcdb.store.labelled import Labelled
from fcdb.store.layout import MEAN, Floats, Indices, token_places
from fcdb.store.pooling import pooled_ranges
from fcdb.store.selection import Selection, TokenRanges, positions_by_run
from fcdb.store.sites import Capture


@dataclass(frozen=True, eq=False)
class Samples:
    """The storage locations of a probe's rows, from which a worker can read any one layer."""

    selection: Selection
    capture: Capture
    readout: str
    over: TokenRanges | None
    queries: Indices
    """Each row's number among the selection's queries."""
    runs: Indices
    """Each row's number among the selection's run names."""
    positions: Indices

    @classmethod
    def of(cls, source: LabelledRows, rows: pd.DataFrame) -> Self:
        """Return the locations of `rows`, which are a subset of `source.frame`."""
        selection = Selection.of(source.view.folder, rows["query_id"].unique(), [])
        selection = selection.with_runs(*rows["run"].unique())
        queries = selection.queries.index.get_indexer(rows["query_id"])
        runs = pd.Index(selection.run_names).get_indexer(rows["run"])
        reading = source.capture, source.readout, source.over
        return cls(selection, *reading, queries, runs, rows["position"].to_numpy(np.int64))

    def __len__(self) -> int:
        return len(self.queries)

    def states(self, layer: int) -> Floats:
        """Read the rows' states at one layer, as float32 (row, unit). Heads are concatenated."""
        return self._read(layer, np.arange(len(self)))

    def blocks(self, layer: int, size: int) -> Iterator[tuple[Indices, Floats]]:
        """Yield the numbers of up to `size` rows at a time, in storage order, with their states."""
        order = np.argsort(self._places if self.readout == EVERY_TOKEN else self._owners)
        for start in range(0, len(order), size):
            rows = order[start : start + size]
            yield rows, self._read(layer, rows)

    def tokens(self, layer: int) -> Floats:
        """Read (token, unit) for the `pooled_positions` of each row in turn."""
        runs = self.selection.runs.take(self._owners).itertuples()
        places = [token_places(r)[at] for r, at in zip(runs, self.pooled_positions, strict=True)]
        return self._take(layer, np.concatenate(places))

    @cached_property
    def pooled_positions(self) -> list[Indices]:
        """For each row, the positions of the tokens that its mean would pool."""
        some = replace(self.selection, runs=self.selection.runs.take(self._owners))
        chosen = pooled_ranges(
            some.runs,
            MEAN,
            self.over,
            lambda: some.token_lists(["segment"])[0],
            skip_first=some.folder.manifest.skips_first(),
        )
        return positions_by_run(chosen, len(self))

    @cached_property
    def _owners(self) -> Indices:
        """Each row's number in the selection's table of runs."""
        return np.asarray(self.selection.grid[self.queries, self.runs])

    @cached_property
    def _places(self) -> Indices:
        """Each row's offset on the token axis."""
        places, members = (
            np.empty(len(self), np.int64),
            pd.Series(self._owners).groupby(self._owners),
        )
        runs = self.selection.runs.take(list(members.indices)).itertuples()
        for run, rows in zip(runs, members.indices.values(), strict=True):
            places[rows] = token_places(run)[self.positions[rows]]
        return places

    def _read(self, layer: int, rows: Indices) -> Floats:
        if self.readout == EVERY_TOKEN:
            return self._take(layer, self._places[rows])
        ids = self.selection.queries.index[self.queries[rows]]
        some = self.selection if len(rows) == len(self) else self.selection.only(ids.unique())
        lazy = Labelled(some).states(self.readout, self.capture.site, self.over).sel(layer=layer)
        values = lazy.compute(scheduler="synchronous").values
        return _flat(values[some.queries.index.get_indexer(ids), self.runs[rows]], layer)

    def _take(self, layer: int, places: Indices) -> Floats:
        return _flat(self.selection.activations.take(self.capture, places, [layer])[0], layer)


def _flat(values: Floats, layer: int) -> Floats:
    """Return `values` as (row, unit), or raise `UsageError` unless they are finite."""
    if not np.isfinite(values).all():
        raise UsageError(f"Layer {layer} holds NaN or infinity. Select queries that have none.")
    return np.asarray(values.reshape(len(values), -1))
