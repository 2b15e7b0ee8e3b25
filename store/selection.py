"""Committed queries as labelled arrays."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import xarray as xr

from fcdb.errors import UsageError
from fcdb.store.arrays import Activations
from fcdb.store.folder import ExperimentFolder
from fcdb.store.gather import (
    attention_rows,
    lazy,
    padded_attention,
    padded_hidden,
    padded_width,
    readout_rows,
)
from fcdb.store.layout import READOUTS, Floats, Indices
from fcdb.store.tables import TOKEN_LISTS

RUN_ORDER = ("query", "correct", "incorrect", "control", "contrast", "statement")
_TEXT_LABELS = ["prompt", "domain", "category"]
_OPTIONAL_LABELS = ["query_group", "contrast_prompt"]
_TOKEN_LABELS = ["correct_token_id", "incorrect_token_id", "control_token_id"]
_HIDDEN_DIMS = ("query", "run", "layer", "token", "unit")
_ATTENTION_DIMS = ("query", "run", "block", "head", "token", "source")
_ROW_DIMS = ("query", "run", "block", "readout", "head", "source")
_TOKEN_PADDING: dict[str, Any] = {"token_id": -1, "text": "", "segment": "", "span": ""}


@dataclass(frozen=True, eq=False)
class Selection:
    """Some committed queries. It pickles small, so that a task can read its own data."""

    folder: ExperimentFolder
    queries: pd.DataFrame
    """Indexed by query id."""
    runs: pd.DataFrame
    run_names: tuple[str, ...]

    @classmethod
    def of(cls, folder: ExperimentFolder) -> Self:
        """Every committed query, in the order of the query set."""
        committed = folder.committed()
        settings = folder.manifest.settings
        # Skipped queries have NULL in these, which makes them floats.
        numbers: dict[str, type] = {"partition": int}
        if settings.kind == "pairs":
            numbers |= dict.fromkeys(_TOKEN_LABELS[: 3 if settings.control else 2], int)
        else:
            numbers["label"] = float
        queries = folder.queries(["query_id", *_TEXT_LABELS, *_OPTIONAL_LABELS, *numbers])
        queries = (
            queries[queries["partition"].isin(committed)].set_index("query_id").astype(numbers)
        )
        queries = queries.drop(columns=[c for c in _OPTIONAL_LABELS if queries[c].isna().all()])
        runs = folder.runs(committed).to_pandas()
        pa.default_memory_pool().release_unused()  # Reading takes several times what is kept.
        names = tuple(sorted(runs["run"].unique(), key=RUN_ORDER.index))
        return cls(folder, queries, runs, names)

    def only(self, query_ids: Collection[str]) -> Self:
        queries = self.queries[self.queries.index.isin(query_ids)]
        runs = self.runs[self.runs["query_id"].isin(query_ids)]
        return type(self)(self.folder, queries, runs, self.run_names)

    def with_runs(self, *names: str) -> Self:
        return type(self)(self.folder, self.queries, self.runs[self.runs["run"].isin(names)], names)

    def pieces(self, max_queries: int) -> list[Callable[[], Self]]:
        """Split along partitions, so that no two read the same chunk. A call makes a piece."""
        piece_of, piece, filled = {}, 0, 0
        for partition, size in self.queries.groupby("partition").size().items():
            if filled and filled + size > max_queries:
                piece, filled = piece + 1, 0
            piece_of[partition], filled = piece, filled + size
        queries, runs = (
            rows.groupby(rows["partition"].map(piece_of)).indices
            for rows in (self.queries, self.runs)
        )
        return [partial(self._at, queries[piece], runs[piece]) for piece in sorted(queries)]

    def _at(self, queries: Indices, runs: Indices) -> Self:
        return type(self)(
            self.folder, self.queries.take(queries), self.runs.take(runs), self.run_names
        )

    @cached_property
    def activations(self) -> Activations:
        return self.folder.activations()

    def labels(self) -> xr.DataArray:
        """The query ids, with their coordinates."""
        return xr.Dataset(coords=self._coords())["query"]

    def states(self, readout: str) -> xr.DataArray:
        """Lazy states at one readout: (query, run, layer, unit)."""
        if readout not in READOUTS:
            raise UsageError(f"There is no readout {readout!r}. Use 'answer' or 'end'.")
        rows, shape = self._grid(f"{readout}_row"), self.folder.manifest.shape
        activations = self.activations

        def read(queries: slice, runs: slice, layers: slice) -> Floats:
            return readout_rows(activations, rows[queries, runs], layers)

        values = lazy(read, (*rows.shape, shape.n_layers + 1, shape.n_units))
        return self._label_states(values).assign_coords(readout=readout)

    def load_states(
        self, readouts: tuple[str, ...] = READOUTS, layers: slice = slice(None)
    ) -> xr.DataArray:
        """States in memory: (readout, query, run, layer, unit)."""
        rows = np.stack([self._grid(f"{readout}_row") for readout in readouts])
        values = readout_rows(self.activations, rows, layers)
        return self._label_states(values, ("readout",), layers).assign_coords(readout=[*readouts])

    def dataset(self, *, in_memory: bool = False) -> xr.Dataset:
        """Every token of every run, padded with NaN to the longest."""
        shape, width = self.folder.manifest.shape, padded_width(self._records)
        layers, blocks, heads = shape.n_layers + 1, len(shape.attention_blocks), shape.n_heads
        wanted: dict[str, Any] = {
            "hidden": (_HIDDEN_DIMS, padded_hidden, (layers, width, shape.n_units))
        }
        coords = self._coords() | self._token_coords
        if (kept := self.folder.manifest.settings.attention) == "all":
            wanted["attention"] = (_ATTENTION_DIMS, padded_attention, (blocks, heads, width, width))
        elif kept == "readout":
            wanted["attention"] = (_ROW_DIMS, attention_rows, (blocks, len(READOUTS), heads, width))
            coords["readout"] = list(READOUTS)
        variables, places = {}, self._grid(None)
        for name, (dims, gather, sizes) in wanted.items():
            read = partial(_read, gather, self.activations, self._records, places)
            values = read(*[slice(None)] * 3) if in_memory else lazy(read, (*places.shape, *sizes))
            variables[name] = (dims, values)
        return xr.Dataset(variables, coords | ({} if kept == "none" else self._attention_coords()))

    def load_hidden(self, layers: slice = slice(None)) -> xr.DataArray:
        """Every token's states in memory, padded: (query, run, layer, token, unit)."""
        values = padded_hidden(self.activations, self._records, self._grid(None), layers)
        labels = self._coords(layers) | self._token_coords
        return xr.DataArray(values, labels, _HIDDEN_DIMS, name="hidden")

    def load_attention_rows(self) -> xr.DataArray:
        """From the read positions, in memory: (query, run, block, readout, head, source)."""
        values = attention_rows(self.activations, self._records, self._grid(None), slice(None))
        labels = self._coords() | self._attention_coords() | {"readout": [*READOUTS]}
        return xr.Dataset({"attention": (_ROW_DIMS, values)}, labels)["attention"]

    def tokens(self) -> pd.DataFrame:
        """The `runs` rows, with their lists of token ids, texts, segments and spans."""
        partitions = self.runs["partition"].unique().tolist()
        lists = self.folder.runs(partitions, ["query_id", "run", *TOKEN_LISTS]).to_pandas()
        return self.runs.merge(lists, on=["query_id", "run"], how="left")

    @cached_property
    def _records(self) -> Any:
        return self.runs.select_dtypes("number").to_records(index=False)

    def _grid(self, column: str | None) -> Indices:
        """A column of `runs`, or else its row numbers, by query and run. -1 marks an absent run."""
        grid = np.full((len(self.queries), len(self.run_names)), -1)
        queries = self.queries.index.get_indexer(self.runs["query_id"])
        runs = pd.Index(self.run_names).get_indexer(self.runs["run"])
        grid[queries, runs] = np.arange(len(self.runs)) if column is None else self.runs[column]
        return grid

    def _coords(self, layers: slice = slice(None)) -> dict[str, Any]:
        n_layers = self.folder.manifest.shape.n_layers
        numbers = np.arange(n_layers + 1)[layers]
        labels = {
            name: ("query", column.to_numpy())
            for name, column in self.queries.drop(columns="partition").items()
        }
        return labels | {
            "query": self.queries.index.to_numpy(object),
            "run": list(self.run_names),
            "layer": numbers,
            "depth": ("layer", numbers / n_layers),
        }

    def _label_states(
        self, values: Any, leading: tuple[str, ...] = (), layers: slice = slice(None)
    ) -> xr.DataArray:
        dims = (*leading, "query", "run", "layer", "unit")
        return xr.DataArray(values, self._coords(layers), dims, name="states")

    @cached_property
    def _token_coords(self) -> dict[str, Any]:
        places, tokens, width = self._grid(None), self.tokens(), padded_width(self._records)
        coords: dict[str, Any] = {"token": np.arange(width)}
        for name in ("n_tokens", "n_stem"):
            coords[name] = (("query", "run"), self._grid(name).clip(0))
        for lists, name in TOKEN_LISTS.items():
            padding = _TOKEN_PADDING[name]
            # The extra last row is what an absent run's -1 picks.
            table = np.full((len(tokens) + 1, width), padding, int if padding else object)
            for row, entries in zip(table, tokens[lists], strict=False):
                row[: len(entries)] = np.where(pd.isna(entries), padding, entries)
            coords[name] = (("query", "run", "token"), table[places])
        return coords

    def _attention_coords(self) -> dict[str, Any]:
        shape, tokens = self.folder.manifest.shape, self._token_coords
        heads = {"block": list(shape.attention_blocks), "head": np.arange(shape.n_heads)}
        sources = {
            f"source_{name}": (("query", "run", "source"), tokens[name][1])
            for name in ("text", "span")
        }
        return heads | sources | {"source": tokens["token"]}


def _read(
    gather: Any, activations: Activations, runs: Any, places: Indices, *picked: slice
) -> Floats:
    values: Floats = gather(activations, runs, places[picked[:2]], picked[2])
    return values
