"""The tokens of some runs, the stored states that predict them, and their rows in a table."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fcdb.analysis.predictions.distributions import Records
from fcdb.errors import NotStoredError
from fcdb.store.folder import ExperimentFolder
from fcdb.store.layout import Floats, Indices, ranges
from fcdb.store.token_scan import row_numbers
from fcdb.store.view import View

RUN_KEYS = ["query_id", "run"]
RUN_COLUMNS = [*RUN_KEYS, "n_tokens", "path_starts", "path_lengths", "token_ids"]


def _flat(runs: pa.Table, column: str) -> Indices:
    return np.asarray(pc.list_flatten(runs[column]), np.int64)


@dataclass(frozen=True, eq=False)
class RunTokens:
    """All the tokens of some runs, end to end. A token's index in that order is its row.

    `runs` has their rows of the table `runs`, with `RUN_COLUMNS`.
    """

    runs: pa.Table

    @classmethod
    def of(cls, folder: ExperimentFolder, partition: int) -> Self:
        return cls(folder.runs([partition], RUN_COLUMNS))

    @cached_property
    def lengths(self) -> Indices:
        return np.asarray(self.runs["n_tokens"], np.int64)

    @cached_property
    def owners(self) -> Indices:
        """The index in `runs` of each token's run."""
        return np.repeat(np.arange(len(self.runs)), self.lengths)

    @cached_property
    def positions(self) -> Indices:
        return ranges(np.zeros_like(self.lengths), self.lengths)

    @cached_property
    def token_ids(self) -> Indices:
        return _flat(self.runs, "token_ids")

    @cached_property
    def places(self) -> Indices:
        """Each token's offset on the token axis. The tokens of a shared prefix have equal ones."""
        return ranges(_flat(self.runs, "path_starts"), _flat(self.runs, "path_lengths"))

    @cached_property
    def rows(self) -> Indices:
        return np.arange(len(self.positions))

    def selected(self, view: View) -> Indices:
        """Return the rows of the tokens that a view's condition and run names select."""
        rows, is_kept = self.rows, np.ones(len(self.runs), bool)
        if view.tokens is not None:
            owners, starts, stops = view.tokens.of_runs(self.runs.select(RUN_KEYS).to_pandas())
            stops = np.minimum(stops, self.lengths[owners])
            firsts = np.cumsum(self.lengths) - self.lengths
            rows = ranges(firsts[owners] + starts.clip(0), (stops - starts.clip(0)).clip(0))
        for column, kept in (("query_id", view.ids), ("run", view.runs)):
            if kept is not None:
                is_kept &= np.asarray(pc.is_in(self.runs[column], pa.array(kept, pa.string())))
        return rows[is_kept[self.owners[rows]]]

    def distinct(self, rows: Indices) -> tuple[Indices, Indices]:
        """Choose one of `rows` for each stored token, except those at position 0.

        Return the chosen rows, and for each of `rows` its index among them, or -1 at position 0.
        """
        is_predicted = self.positions[rows] > 0
        predicted, sources = rows[is_predicted], np.full(len(rows), -1)
        _, firsts, sources[is_predicted] = np.unique(self.places[predicted], True, True)
        return predicted[firsts], sources

    def table(self, rows: Indices, values: Mapping[str, pa.Array], sources: Indices) -> pa.Table:
        """Return the keys of `rows`, and each column of `values` at the indices `sources`.

        An index of -1 gives NULL.
        """
        keys = self.runs.select(RUN_KEYS).take(self.owners[rows])
        indices = pa.array(sources, mask=sources < 0)
        columns = {name: keys[name] for name in RUN_KEYS} | {"position": self.positions[rows]}
        return pa.table(columns | {name: cells.take(indices) for name, cells in values.items()})


def selected_partitions(view: View) -> list[int]:
    """Return the numbers of the committed partitions that hold any of a view's queries."""
    view.require_runs()
    committed = view.folder.committed()
    if view.ids is None:
        return committed
    numbers = view.folder.runs(committed, ["partition"], view.ids)["partition"]
    return sorted(pc.unique(numbers).to_pylist())


class SharedPrefixes:
    """A cache of the records of those tokens that runs share with an earlier partition.

    With it, a prefix is computed once, however many of the `partitions` use it.
    """

    def __init__(
        self, folder: ExperimentFolder, partitions: Sequence[int], dtype: np.dtype[Any]
    ) -> None:
        planned = folder.partitions()
        sharing = [number for number in partitions if planned[number].needs]
        runs = folder.runs(sharing, ["partition", "path_starts", "path_lengths"])
        starts, lengths = _flat(runs, "path_starts"), _flat(runs, "path_lengths")
        own_starts = np.array([partition.start.token for partition in planned], np.int64)
        n_segments = np.asarray(pc.list_value_length(runs["path_starts"]), np.int64)
        is_shared = starts < np.repeat(own_starts[np.asarray(runs["partition"])], n_segments)
        longest = pd.Series(lengths[is_shared]).groupby(starts[is_shared]).max()
        self._places = pd.Index(np.unique(ranges(longest.index, longest)))
        self._records = np.empty(len(self._places), dtype)
        # The extra entry stands for the tokens that are not shared, and stays false.
        self._is_known = np.zeros(len(self._places) + 1, bool)

    def records(
        self, tokens: RunTokens, rows: Indices, compute: Callable[[Indices], Records]
    ) -> Records:
        """Return a record for each of `rows`, calling `compute` on those that are not cached."""
        slots = self._places.get_indexer(tokens.places[rows])
        is_known, records = self._is_known[slots], np.empty(len(rows), self._records.dtype)
        records[is_known] = self._records[slots[is_known]]
        records[~is_known] = compute(rows[~is_known])
        is_shared = slots >= 0
        self._records[slots[is_shared]] = records[is_shared]
        self._is_known[slots[is_shared]] = True
        return records


class LastLayer:
    """A reader of an experiment's last layer. Creating it raises if that is not at every token."""

    def __init__(self, folder: ExperimentFolder) -> None:
        manifest, needed = folder.manifest, f"This needs the last layer of {folder.name!r}"
        resid, self._layer = manifest.find("resid", "token"), manifest.shape.n_layers
        if resid and self._layer not in resid.layers:
            raise NotStoredError(f"{needed}. {manifest.layer_not_stored(-1, ['resid'])}")
        self._capture = manifest.require_states([self._layer], f"{needed} at every token")
        self._activations = folder.activations()

    def before(self, tokens: RunTokens, rows: Indices) -> Floats:
        """Return the states (row, unit) that predict the tokens `rows`, none at position 0."""
        places = tokens.places[rows - 1]
        states: Floats = self._activations.take(self._capture, places, [self._layer])[0]
        return states


def as_frame(rows: pa.Table) -> pd.DataFrame:
    """Convert rows to pandas. Lists stay in Arrow's memory, and `rank` stays an integer."""
    if "rank" in rows.column_names:
        rows = rows.set_column(rows.column_names.index("rank"), "rank", rows["rank"].cast("int32"))

    def pandas_type(kind: pa.DataType) -> Any:
        if pa.types.is_list(kind):
            return pd.ArrowDtype(kind)
        return pd.Int64Dtype() if kind == pa.int32() else None

    return rows.to_pandas(types_mapper=pandas_type)


def for_display(folder: ExperimentFolder, rows: pa.Table) -> pd.DataFrame:
    """Return a table's rows in the order of the queries, with each token's `token_id` and `text`.

    The rows of each query must be in order already.
    """
    ids = pc.unique(rows["query_id"])
    runs = folder.runs(folder.committed(), [*RUN_KEYS, "n_tokens", "token_ids", "texts"], ids)
    in_order = pa.array(folder.queries(["query_id"])["query_id"], pa.string())
    rows = rows.take(pc.sort_indices(pc.index_in(rows["query_id"], in_order)))
    lengths = np.asarray(runs["n_tokens"], np.int64)
    flat = (np.cumsum(lengths) - lengths)[row_numbers(rows, runs)] + np.asarray(rows["position"])
    after_keys = rows.column_names.index("position") + 1
    rows = rows.add_column(after_keys, "text", pc.list_flatten(runs["texts"]).take(flat))
    return as_frame(rows.add_column(after_keys, "token_id", [_flat(runs, "token_ids")[flat]]))
