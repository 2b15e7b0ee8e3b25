"""A view: the queries, runs, tokens and site that a call reads, and the ways to read them."""

import hashlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import xarray as xr

from fcdb.errors import NotApplicableError, UsageError
from fcdb.store.catalog import Condition, session
from fcdb.store.checked_json import digest
from fcdb.store.folder import ExperimentFolder
from fcdb.store.gather import column_by_grid, entries_per_chunk
from fcdb.store.labelled import Labelled, readout_capture, readout_reader
from fcdb.store.layout import FIRST, LAST, MEAN, POOLINGS, Floats, Indices
from fcdb.store.manifest import not_stored
from fcdb.store.results import note_input
from fcdb.store.selection import Selection, TokenRanges
from fcdb.store.sites import Capture
from fcdb.store.sql_views import sql_text
from fcdb.store.token_scan import Segments, TokenScan, require_runs, stored_layer, token_capture

# Consecutive positions differ from their ranks by the same amount.
_RANGES = """
    SELECT query_id, run, min(position)::BIGINT AS start, max(position)::BIGINT + 1 AS stop FROM (
        SELECT *, position - row_number() OVER (PARTITION BY query_id, run ORDER BY position) AS gap
        FROM (SELECT DISTINCT {keys} {source}) WHERE position IS NOT NULL
    ) GROUP BY query_id, run, gap ORDER BY ALL"""
_WHOLE_RUNS = """
    SELECT query_id, run, 0::BIGINT AS start, n_tokens::BIGINT AS stop
    FROM runs SEMI JOIN (SELECT {keys} {source}) USING (query_id, run) ORDER BY ALL"""
_RUN_KEYS = ["query_id", "run", "partition"]


@dataclass(frozen=True, eq=False)
class View:
    """An experiment, a site, a SQL condition and run names, which select the data to read.

    The condition `where` is evaluated only when the selection is first needed.
    """

    folder: ExperimentFolder
    site: str
    where: str | None = None
    runs: Sequence[str] | None = None
    reserved: Collection[str] = ()
    """Names that the user's columns must not take as coordinates."""

    @classmethod
    def of(
        cls,
        folder: ExperimentFolder,
        site: str | None = None,
        where: str | None = None,
        run: str | Sequence[str] | None = None,
        reserved: Collection[str] = (),
    ) -> Self:
        """Create a view, and record the experiment as an input of the current API call.

        `site` defaults to the first that is stored, and `run` to every run. `where` is a SQL
        condition on queries, runs or tokens. `reserved` has names that the user's columns must not
        take as coordinates.
        """
        note_input(folder)
        runs = [run] if isinstance(run, str) else None if run is None else list(run)
        return cls(folder, site or folder.manifest.settings.sites[0], where, runs, reserved)

    # What is selected

    @cached_property
    def condition(self) -> Condition | None:
        return None if self.where is None else self._condition(self.where)

    @cached_property
    def tokens(self) -> TokenRanges | None:
        """The selected tokens, or None if whole queries are selected."""
        if self.condition is None:
            return None
        if self.condition.selects_runs:
            return self._ranges(self.condition, _WHOLE_RUNS)
        return self._ranges(self.condition) if self.condition.selects_tokens else None

    @cached_property
    def ids(self) -> list[str] | None:
        """The ids of the queries that are wholly or partly selected, or None for all."""
        if self.tokens is not None:
            return list(pc.unique(self.tokens.table["query_id"]).to_pylist())
        if self.condition is None:
            return None
        rows = self._fetch(f"SELECT DISTINCT query_id {self.condition.source}")
        return list(rows["query_id"].to_pylist())

    @property
    def query_ids(self) -> list[str] | None:
        """The ids of the selected queries, or None for all.

        Raises UsageError if `where` selects individual tokens.
        """
        self.require_whole_runs()
        return self.ids

    def require_whole_runs(self) -> None:
        """Raise UsageError if `where` selects individual tokens, and not whole queries or runs."""
        if self.condition and self.condition.selects_tokens:
            first, *others = self.condition.tables
            joins = "".join(f" JOIN {table} USING (query_id, run, position)" for table in others)
            subquery = f"SELECT query_id FROM {first}{joins} WHERE {str(self.where).strip():.200}"
            raise UsageError(
                "`--where` selects tokens here, but this call takes whole runs. To pool the states "
                "of those tokens, use `--over CONDITION`, as `states` and `probe` allow. To pick "
                "the queries that have such a token, write a subquery, as in "
                f'"query_id IN ({subquery})".'
            )

    @property
    def fingerprint(self) -> str | None:
        """A digest of what `where` selects, or None if there is no condition."""
        if self.tokens is None:
            return None if self.ids is None else digest(sorted(self.ids))
        rows = self.tokens.table.to_pandas().to_csv(index=False)
        return hashlib.sha256(rows.encode()).hexdigest()[:16]

    def as_sql(self, table: str) -> str:
        """Return a SQL condition that is true for the selected rows of the table named `table`.

        That table must have the columns `query_id`, `run` and `position`.
        """
        conditions = ["true"]
        if self.condition:
            own = ", ".join(f"{table}.{key}" for key in self.condition.keys)
            selected = f"SELECT ({self.condition.key_columns}) {self.condition.source}"
            conditions.append(f"({own}) IN ({selected})")
        if self.runs is not None:
            conditions.append(f"{table}.run IN ({', '.join(map(sql_text, self.runs)) or 'NULL'})")
        return " AND ".join(conditions)

    def require_runs(self) -> None:
        """Raise NotFoundError if `runs` names a run that no stored query has."""
        if self.runs is not None:
            present = self.folder.runs(self.folder.committed(), ["run"])["run"]
            require_runs(self.runs, pc.unique(present).to_pylist())

    def over(self, text: str | None) -> TokenRanges | None:
        """Return the tokens that the SQL condition `text` selects for pooling, or None for None."""
        return None if text is None else self._ranges(self.pooling(text))

    def pooling(self, text: str) -> Condition:
        """Parse `text` as a condition on tokens, even if it uses only the columns of queries."""
        return self._condition(text, of_tokens=True)

    def _condition(self, text: str, *, of_tokens: bool = False) -> Condition:
        folder = self.folder
        return session(folder.root, folder.name).condition(text, folder.log, of_tokens=of_tokens)

    def _ranges(self, condition: Condition, statement: str = _RANGES) -> TokenRanges:
        rows = self._fetch(statement.format(keys=condition.key_columns, source=condition.source))
        texts = {name: rows[name].cast(pa.string()) for name in ("query_id", "run")}
        return TokenRanges(pa.table(texts | {name: rows[name] for name in ("start", "stop")}))

    def _fetch(self, statement: str) -> pa.Table:
        sql = session(self.folder.root, self.folder.name)
        with sql.explaining():
            return pa.table(sql.sql(statement, log=self.folder.log, is_final=True))

    # Whole runs

    def selection(self, columns: Sequence[str] | None = None) -> Selection:
        """Return the selected queries and runs. `columns` defaults to all the coordinates."""
        selected = Selection.of(self.folder, self.query_ids, columns)
        if self.runs is None:
            return selected
        require_runs(self.runs, selected.run_names)
        return selected.with_runs(*self.runs)

    def default_readout(self, over: str | None = None) -> str:
        manifest = self.folder.manifest
        usual = MEAN if manifest.is_encoder else LAST  # An encoder's last token is a separator.
        return MEAN if over is not None else (*manifest.row_readouts, usual)[0]

    def readouts(
        self, readout: str | None, over: str | None = None, columns: Sequence[str] | None = ()
    ) -> "Readouts":
        """Return a lazy reader of one vector for each selected run and layer.

        The vector is taken at `readout`, or pooled by it over the tokens that the SQL condition
        `over` selects. `readout` defaults to "mean" with `over`, and otherwise to the first stored
        readout or "last". `columns` are the columns of `queries` to load, or None for all that
        label arrays.
        """
        readout = readout or self.default_readout(over)
        capture = readout_capture(
            self.folder.manifest, readout, self.site, is_pooled=over is not None
        )
        return Readouts(self.selection(columns), capture, readout, self.over(over), self.reserved)

    # Tokens

    def scan(self, layer: int | None, readout: str | None = None) -> TokenScan:
        """Return a scan of one layer's states at the selected tokens, in storage order.

        With `readout`, it covers only each run's token at that readout. `layer` can be None if only
        one is stored.
        """
        manifest = self.folder.manifest
        is_first = readout == FIRST and FIRST not in manifest.readouts
        at = "n_tokens" if is_first or readout == LAST else f"{readout}_position"
        if readout is None:
            capture = self.every_token()
        elif readout in POOLINGS and readout not in (FIRST, LAST, *manifest.readouts):
            raise UsageError(f"The {readout} is not a token's state. Choose another `--readout`.")
        else:
            capture = readout_capture(manifest, readout, self.site)
        layer = stored_layer(manifest, capture, layer)
        places = ["path_starts", "path_lengths"] if capture.axis == "token" else [f"{readout}_row"]
        columns = [*_RUN_KEYS, *places, *([at] if readout else [])]
        ids = self.query_ids if readout else self.ids
        runs = self.folder.runs(self.folder.committed(), columns, ids)
        if self.runs is not None:
            self.require_runs()
            runs = runs.filter(pc.is_in(runs["run"], pa.array(self.runs, pa.string())))
        keys, numbers = runs.select(_RUN_KEYS).combine_chunks(), np.arange(len(runs))
        if readout is None:
            segments = Segments.of(runs)
            if self.tokens is not None:
                segments = segments.within(*self.tokens.of_runs(keys.to_pandas()))
            return TokenScan(self.folder, capture, layer, segments, keys)
        positions = np.asarray(runs[at].fill_null(-1), np.int64) - (readout == LAST)
        if is_first:
            positions = np.zeros_like(positions)
        if capture.axis == "token":
            segments = Segments.of(runs).within(numbers, positions, positions + 1)
        else:
            rows = np.asarray(runs[places[0]], np.int64)
            segments = Segments(rows, rows + 1, positions, numbers)[np.flatnonzero(rows >= 0)]
        return TokenScan(self.folder, capture, layer, segments, keys)

    def every_token(self) -> Capture:
        """Return the description of the array that has the site at every token, or raise."""
        manifest = self.folder.manifest
        manifest.require_site(self.site)
        stored = [name for name in manifest.row_readouts if name != MEAN]
        if stored and manifest.find(self.site, "token") is None:
            raise not_stored(
                f"Not every token is stored. Only readouts are stored: {' and '.join(stored)}",
                "`--tokens all`",
            )
        return token_capture(manifest, self.site)


@dataclass(frozen=True, eq=False)
class Readouts:
    """A lazy reader of one vector for each selected run and layer, at one site and readout."""

    selection: Selection
    capture: Capture
    readout: str
    over: TokenRanges | None = None
    reserved: Collection[str] = ()

    def of_run(self, run: str) -> Self:
        require_runs([run], self.selection.run_names)
        return replace(self, selection=self.selection.with_runs(run))

    def of_queries(self, ids: "pd.Index[str]") -> Self:
        """Return these queries alone, in this order."""
        some = self.selection.only(ids)
        return replace(self, selection=replace(some, queries=some.queries.loc[ids]))

    @property
    def site(self) -> str:
        return self.capture.site

    @property
    def ids(self) -> "pd.Index[str]":
        return self.selection.queries.index

    @property
    def layers(self) -> list[int]:
        return list(self.capture.layers)

    @cached_property
    def positions(self) -> Indices:
        """The token position that is read in each (query, run), or -1 if there is none.

        A pooled state is given the last of the positions that `over` selects, or else the run's
        last position. For the readout "first", it is given the first instead.
        """
        runs, grid = self.selection.runs, self.selection.grid
        if self.over is not None:
            end = 0 if self.readout == FIRST else -1
            ends = [chosen[end] if len(chosen) else -1 for chosen in self.over.positions(runs)]
            return column_by_grid(pd.DataFrame({"end": np.array(ends, np.int64)}), "end", grid)
        if self.readout in self.selection.folder.manifest.readouts:
            return column_by_grid(runs, f"{self.readout}_position", grid)
        lasts = np.maximum(column_by_grid(runs, "n_tokens", grid) - 1, -1)
        return np.minimum(lasts, 0) if self.readout == FIRST else lasts

    @property
    def n_empty_runs(self) -> int:
        """The number of runs that have no token to read."""
        return int((self.positions < 0).sum() - (self.selection.grid < 0).sum())

    @property
    def first_run(self) -> str:
        """The name of the first run in which any selected query has a token at the readout.

        Raises NotApplicableError if there is none.
        """
        if not (has_it := (self.positions >= 0).any(0)).any():
            runs = ", ".join(self.selection.run_names)
            raise NotApplicableError(
                f"No selected query has a state at {self.readout} in the runs {runs}. "
                "Choose other queries, another run or another readout."
            )
        return self.selection.run_names[has_it.argmax()]

    def labels(self, cells: Indices) -> pd.DataFrame:
        """Return the `query_id` and `run` for flat indices into the grid (query, run)."""
        names = np.array(self.selection.run_names, object)
        queries, runs = np.divmod(cells, len(names))
        return pd.DataFrame({"query_id": self.ids[queries], "run": names[runs]})

    def stored_layer(self, layer: int | None) -> int:
        return stored_layer(self.selection.folder.manifest, self.capture, layer)

    @property
    def blocks(self) -> list[slice]:
        """Slices of the queries, whose vectors at one layer each fit comfortably in memory."""
        n_queries, n_runs = self.selection.grid.shape
        step = entries_per_chunk(n_runs, self.capture.width)
        return [slice(start, start + step) for start in range(0, n_queries, step)]

    def read(self, layer: int, queries: slice = slice(None)) -> Floats:
        """Read some queries' vectors at one layer, as (query × run, unit). An absent one is NaN."""
        values = self._reader(self.selection, self.capture, [layer], queries)
        return values.reshape(-1, self.capture.width)

    @cached_property
    def _reader(self) -> Callable[..., Floats]:
        manifest = self.selection.folder.manifest
        return readout_reader(manifest, self.capture, self.readout, self.over)

    @cached_property
    def states(self) -> xr.DataArray:
        """The lazy array (query, run, layer, unit)."""
        states = Labelled(self.selection, self.reserved).states(self.readout, self.site, self.over)
        return states if self.over is None else states.assign_attrs(n_empty_runs=self.n_empty_runs)
