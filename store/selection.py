"""Some of an experiment's committed queries, with their columns and their runs' offsets."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fcdb.errors import NotFoundError
from fcdb.store.arrays import Activations
from fcdb.store.folder import ExperimentFolder
from fcdb.store.layout import Indices, ranges
from fcdb.store.parquet import QUERIES, RESPONSE_PREFIX, TOKEN_LISTS
from fcdb.store.plan import common_types, offset_columns, rows_in
from fcdb.store.token_scan import token_lists

# Ranges of token positions, as arrays of their runs' row numbers, their starts and their stops.
RunRanges = tuple[Indices, Indices, Indices]


@dataclass(frozen=True, eq=False)
class TokenRanges:
    """Some tokens, as ranges of positions. The table has `query_id`, `run`, `start` and `stop`."""

    table: pa.Table

    def of_runs(self, runs: pd.DataFrame) -> RunRanges:
        """Return the ranges within `runs`, as sorted arrays of row numbers, starts and stops."""
        keys = ["query_id", "stored_run" if "stored_run" in runs else "run"]
        numbered = runs[keys].set_axis(["query_id", "run"], axis=1).assign(row=np.arange(len(runs)))
        ids = pa.array(runs["query_id"].unique(), pa.string())
        own = self.table.filter(pc.is_in(self.table["query_id"], ids)).to_pandas()
        found = numbered.merge(own).sort_values(["row", "start"])
        return tuple(found[name].to_numpy(np.int64) for name in ("row", "start", "stop"))

    def positions(self, runs: pd.DataFrame) -> list[Indices]:
        """Return the selected positions of each of these runs."""
        return positions_by_run(self.of_runs(runs), len(runs))


def positions_by_run(chosen: RunRanges, n_runs: int) -> list[Indices]:
    """Return the positions in these sorted ranges, as an array for each of `n_runs` runs."""
    rows, starts, stops = chosen
    counts = np.bincount(rows, stops - starts, n_runs).astype(np.int64)
    return np.split(ranges(starts, stops - starts), np.cumsum(counts))[:-1]


@dataclass(frozen=True, eq=False)
class Selection:
    """Selected queries and the storage offsets of their runs. Workers can be sent one."""

    folder: ExperimentFolder
    queries: pd.DataFrame
    """One row for each query, indexed by query id, in the order of the query set."""
    runs: pd.DataFrame
    """One row for each run, with its storage offsets, in storage order."""
    run_names: tuple[str, ...]
    run_labels: tuple[str, ...] = ()
    """The user's columns that `runs` has."""

    @classmethod
    def of(
        cls,
        folder: ExperimentFolder,
        ids: Collection[str] | None = None,
        columns: Sequence[str] | None = None,
    ) -> Self:
        """Select the committed queries, or only those of them whose ids are in `ids`.

        `columns` are the columns of `queries` to load. The default is all that can label an array,
        and the labels of runs too.
        """
        manifest, committed = folder.manifest, folder.committed()
        wanted = rows_in(committed, ids)
        run_labels = tuple(folder.run_labels()) if columns is None else ()
        columns = coordinate_columns(folder) if columns is None else columns
        queries = folder.queries(["query_id", "partition", *columns], wanted).set_index("query_id")
        partitions = folder.partitions_with(queries["partition"].unique().tolist())
        stored = folder.runs(partitions, [*offset_columns(manifest), *run_labels], ids)
        every_run = stored if ids is None else folder.runs(committed, ["run"])
        runs, names = _frame(stored), pc.unique(every_run["run"]).to_pylist()
        pa.default_memory_pool().release_unused()  # Reading takes several times what is kept.
        return cls(folder, _truth_as_numbers(folder, queries), runs, (*names,), run_labels)

    def only(self, query_ids: Collection[str]) -> Self:
        queries = self.queries[self.queries.index.isin(query_ids)]
        return replace(self, queries=queries, runs=self.runs[self.runs["query_id"].isin(query_ids)])

    def with_runs(self, *names: str) -> Self:
        return replace(self, runs=self.runs[self.runs["run"].isin(names)], run_names=names)

    def renamed(self, names: Mapping[str, pd.Series]) -> Self:
        """Return a selection of one stored run for each query and new name, under that name.

        `names` maps each new name to a series that gives the stored run's name by query id.
        """
        parts = (
            self.runs[self.runs["run"] == self.runs["query_id"].map(stored)]
            .assign(stored_run=lambda rows: rows["run"])
            .assign(run=name)
            for name, stored in names.items()
        )
        return replace(self, runs=pd.concat(parts).sort_index(), run_names=tuple(names))

    def as_runs_of_last(self, query_ids: Sequence[str]) -> Self:
        """Return the last of these queries, with each one's only run as a run named by its id."""
        if absent := [id for id in query_ids if id not in self.queries.index]:
            raise NotFoundError(
                f"There is no stored query or run {absent[0]!r}. Give the id of a query, such as "
                f"{self.queries.index[0]!r}."
            )
        runs = self.only(query_ids).runs
        stored = {"stored_query_id": runs["query_id"], "stored_run": runs["run"]}
        runs = runs.assign(**stored, run=runs["query_id"], query_id=query_ids[-1])
        return replace(self.only(query_ids[-1:]), runs=runs, run_names=tuple(query_ids))

    def pieces(self, max_queries: int) -> list[Callable[[], Self]]:
        """Split into groups of whole partitions, of about `max_queries` queries each.

        Returns a function for each group, which builds its selection. Groups seldom share a chunk.
        """
        piece_of, piece, filled = {}, 0, 0
        for partition, size in self.queries.groupby("partition").size().items():
            if filled and filled + size > max_queries:
                piece, filled = piece + 1, 0
            piece_of[partition], filled = piece, filled + size
        pieces = self.queries["partition"].map(piece_of)
        queries = self.queries.groupby(pieces).indices
        runs = self.runs.groupby(self.runs["query_id"].map(pieces)).indices
        return [partial(self._at, queries[piece], runs[piece]) for piece in sorted(queries)]

    def _at(self, queries: Indices, runs: Indices) -> Self:
        return replace(self, queries=self.queries.take(queries), runs=self.runs.take(runs))

    @cached_property
    def activations(self) -> Activations:
        return self.folder.activations()

    @cached_property
    def grid(self) -> Indices:
        """The row numbers of `runs`, by query and run. -1 marks an absent run."""
        grid = np.full((len(self.queries), len(self.run_names)), -1)
        queries = self.queries.index.get_indexer(self.runs["query_id"])
        grid[queries, pd.Index(self.run_names).get_indexer(self.runs["run"])] = range(len(queries))
        return grid

    def tokens(self, lists: Collection[str] = TOKEN_LISTS) -> pd.DataFrame:
        """Read the runs' tokens from storage, and return `runs` with a column for each of `lists`.

        By default, these are the lists of token ids, texts, segments and spans.
        """
        table = self.token_lists([TOKEN_LISTS[name] for name in lists])
        columns = table.rename_columns([*lists]).to_pandas()
        return pd.concat([self.runs.reset_index(drop=True), columns], axis=1)

    def token_lists(self, columns: Sequence[str]) -> pa.Table:
        """Read a list for each of `runs`, of any of the columns of `tokens`, such as `text`."""
        keys = ("query_id", "run", "partition")
        runs = pa.table({key: self.runs.get(f"stored_{key}", self.runs[key]) for key in keys})
        return token_lists(self.folder, runs, columns)


def empty_columns(folder: ExperimentFolder) -> frozenset[str]:
    """Return the columns of `queries` in which every value is NULL."""
    return frozenset.intersection(*(footer.empty for footer in folder.query_footers()))


def has_responses(folder: ExperimentFolder) -> bool:
    """Return whether `runs` has the columns in which `generate` describes its responses."""
    return RESPONSE_PREFIX + "finish_reason" in common_types(folder.table_files("runs"))


def coordinate_columns(folder: ExperimentFolder) -> list[str]:
    """Return the columns of `queries` that can label an array."""
    columns = folder.query_columns()
    empty = empty_columns(folder)
    left_out = {*QUERIES.names, *folder.manifest.sql_only, *empty} - {*folder.manifest.coordinates}
    return [name for name in columns if name not in left_out]


def _frame(table: pa.Table) -> pd.DataFrame:
    # As NumPy arrays, the lists would take a hundred bytes each.
    return table.to_pandas(types_mapper=lambda t: pd.ArrowDtype(t) if pa.types.is_list(t) else None)


def _truth_as_numbers(folder: ExperimentFolder, queries: pd.DataFrame) -> pd.DataFrame:
    """Convert a study's boolean columns to 1, 0 and NaN, even if no value is missing."""
    types = folder.query_columns()
    truths = (name for name in folder.manifest.coordinates if types[name] == pa.bool_())
    return queries.assign(**{n: queries[n].astype(float) for n in truths if n in queries})
