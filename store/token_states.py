"""One layer at the selected tokens of every run, end to end, as a lazy labelled array."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xarray as xr
from numpy.typing import NDArray
from xarray.backends import BackendArray
from xarray.core import indexing

from fcdb.store.gather import entries_per_chunk, lazy_array
from fcdb.store.labelled import coordinate_name, labelled_states, unit_sizes
from fcdb.store.layout import Floats, Indices
from fcdb.store.parquet import TOKEN_LISTS
from fcdb.store.selection import coordinate_columns
from fcdb.store.token_scan import Segments, TokenScan, token_labels, token_lists
from fcdb.store.view import View


def token_states(view: View, layer: int | None) -> xr.DataArray:
    """Return one layer's states (token, unit) as a lazy array, in the order of the query set.

    The selected tokens of all runs are joined end to end, so a shared prefix appears once for each
    run. `layer` can be None if only one is stored.
    """
    scan, manifest = view.scan(layer), view.folder.manifest
    tokens, sizes = TokenList.of(scan), unit_sizes(manifest, scan.capture)
    n_tokens, chunk = len(tokens), min(entries_per_chunk(scan.width), 2**18)
    values = lazy_array(tokens.states, (n_tokens, scan.width), (chunk,))

    def label(read: Callable[[Indices], NDArray[Any]], dtype: Any) -> xr.Variable:
        lazy = indexing.LazilyIndexedArray(_Labels(read, (n_tokens,), np.dtype(dtype)))
        return xr.Variable("token", indexing.MemoryCachedArray(lazy))  # type: ignore[no-untyped-call]

    coords: dict[str, Any] = {"layer": scan.layer}
    for name in ("query_id", "run", "position", *TOKEN_LISTS.values()):
        dtype = np.int64 if name in ("position", "token_id") else object
        coords[name] = label(partial(tokens.own_label, name), dtype)
    for column in coordinate_columns(view.folder):
        name = column if column in manifest.coordinates else coordinate_name(column, view.reserved)
        coords[name] = label(partial(tokens.query_label, column), view.folder.query_dtype(column))
    for labels in (view.folder.run_labels(), view.folder.token_labels()):
        for column, kind in labels.items():
            # Only reading them would show whether any is NULL.
            dtype = np.float64 if kind in (pa.int64(), pa.float64()) else object
            name = coordinate_name(column, view.reserved)
            coords[name] = label(partial(tokens.user_label, column), dtype)
    if "head" in sizes:
        coords["head"] = np.arange(sizes["head"])
    values = values.reshape(n_tokens, *sizes.values())
    return labelled_states(values, ("token", *sizes), coords)


@dataclass(frozen=True, eq=False)
class TokenList:
    """A numbering of the tokens that a `TokenScan` selects, run by run in the query set's order.

    Its methods take such token numbers as `tokens`, and look up their states or labels.
    """

    scan: TokenScan
    segments: Segments
    ends: Indices
    """The number of tokens up to the end of each segment."""
    ordinals: Indices
    """For each run, the index of its query in the query set."""

    @classmethod
    def of(cls, scan: TokenScan) -> Self:
        queries = scan.folder.queries(["query_id", "ordinal"])
        known = pa.array(queries["query_id"], pa.string())
        ordinals = queries["ordinal"].to_numpy()[pc.index_in(scan.runs["query_id"], known)]
        stored = scan.segments
        segments = stored[np.lexsort((stored.positions, stored.owners, ordinals[stored.owners]))]
        return cls(scan, segments, np.cumsum(segments.lengths), ordinals)

    def __len__(self) -> int:
        return int(self.ends[-1]) if len(self.ends) else 0

    def locate(self, tokens: Indices) -> tuple[Indices, Indices, Indices]:
        """Return each token's run index, its position in that run, and its storage offset."""
        numbers = np.searchsorted(self.ends, tokens, "right")
        places = self.segments.stops[numbers] - (self.ends[numbers] - tokens)
        positions = self.segments.positions[numbers] + places - self.segments.starts[numbers]
        return self.segments.owners[numbers], positions, places

    def states(self, tokens: slice) -> Floats:
        scan, places = self.scan, self.locate(np.arange(*tokens.indices(len(self))))[2]
        values: Floats = scan.folder.activations().take(scan.capture, places, [scan.layer])[0]
        return values

    def own_label(self, name: str, tokens: Indices) -> NDArray[Any]:
        """Return a label of the tokens themselves, such as `run`, `position` or `text`."""
        owners, positions, _ = self.locate(tokens)
        if name == "position":
            return positions
        owners, numbers = _distinct(owners, len(self.ordinals))
        runs = self.scan.runs.take(owners)
        if name in runs.column_names:
            return _as_objects(runs[name])[numbers]
        lists = token_lists(self.scan.folder, runs, [name])[name]
        lengths = np.asarray(pc.list_value_length(lists), np.int64)
        cells = pc.list_flatten(lists)
        values = np.asarray(cells, np.int64) if name == "token_id" else _as_objects(cells)
        return values[(np.cumsum(lengths) - lengths)[numbers] + positions]

    def user_label(self, column: str, tokens: Indices) -> NDArray[Any]:
        """Return each token's value in one of the user's columns of `tokens` or `runs`."""
        owners, positions, _ = self.locate(tokens)
        cells = token_labels(self.scan.folder, self.scan.runs, owners, positions, [column])[column]
        return np.asarray(cells.to_numpy())

    def query_label(self, column: str, tokens: Indices) -> NDArray[Any]:
        """Return, for each token, its query's value in a column of `queries`."""
        folder = self.scan.folder.require_unchanged()
        wanted, ordinal = self.ordinals[self.locate(tokens)[0]], pc.field("ordinal")
        between = (ordinal >= wanted.min()) & (ordinal <= wanted.max())
        cells = folder.queries([column], between)[column]
        return np.asarray(cells.to_numpy()[wanted - wanted.min()])


def _distinct(numbers: Indices, limit: int) -> tuple[Indices, Indices]:
    """Like `np.unique` with its inverse, for numbers below `limit`, but without sorting."""
    is_present = np.bincount(numbers, minlength=limit) > 0
    return np.flatnonzero(is_present), (np.cumsum(is_present) - 1)[numbers]


def _as_objects(texts: pa.ChunkedArray) -> NDArray[Any]:
    """Return Python strings, with one object for each distinct text, and "" for NULL."""
    coded = pc.dictionary_encode(texts.fill_null("").combine_chunks())
    return np.asarray(coded.dictionary.to_numpy(zero_copy_only=False)[np.asarray(coded.indices)])


@dataclass(eq=False)
class _Labels(BackendArray):
    """A coordinate that xarray reads only when, and only where, its values are asked for."""

    read: Callable[[Indices], NDArray[Any]]
    shape: tuple[int]
    dtype: np.dtype[Any]

    def __getitem__(self, key: Any) -> Any:
        support = indexing.IndexingSupport.OUTER
        return indexing.explicit_indexing_adapter(key, self.shape, support, self._at)

    def _at(self, key: tuple[Any]) -> NDArray[Any]:
        [index] = key
        tokens = np.arange(*index.indices(self.shape[0])) if isinstance(index, slice) else index
        if not np.size(tokens):
            return np.empty(0, self.dtype)
        values = self.read(np.atleast_1d(tokens) % self.shape[0]).astype(self.dtype, copy=False)
        return values.reshape(np.shape(tokens))
