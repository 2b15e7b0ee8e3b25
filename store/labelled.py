"""A selection's activations as xarray arrays, labelled by query, run, layer and token."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.compute as pc
import xarray as xr
from numpy.typing import NDArray

from fcdb.errors import UsageError
from fcdb.store.gather import Gather, column_by_grid, entries_per_chunk, lazy_array
from fcdb.store.layout import LAST, POOLINGS, Floats, Indices
from fcdb.store.manifest import Manifest, not_stored
from fcdb.store.parquet import TOKEN_LISTS
from fcdb.store.patterns import rebuildable_blocks
from fcdb.store.plan import attention_readouts
from fcdb.store.pooling import pooled_ranges
from fcdb.store.selection import Selection, TokenRanges
from fcdb.store.sites import ATTENTION, FORMAT_2_SITES, Capture, site_of
from fcdb.store.token_scan import Segments

# The labels of a padded dataset are held in memory.
MAX_PADDED_TOKENS = 5 * 10**7
_LEADING = ("query", "run")
_ATTENTION_DIMS = (*_LEADING, "block", "head", "token", "source")
_ROW_DIMS = (*_LEADING, "block", "readout", "head", "source")
_TOKEN_PADDING: dict[str, Any] = {"token_id": -1, "text": "", "segment": "", "span": ""}
# A later site's names are taken only in a dataset that has the site. Otherwise a column such as
# `expert` would be renamed in every experiment.
_OWN_NAMES = {
    *(*_ATTENTION_DIMS, *_ROW_DIMS, *_TOKEN_PADDING, ATTENTION, "hidden", "states"),
    *(*FORMAT_2_SITES, *(site_of(site).unit_dim for site in FORMAT_2_SITES)),
    *("layer", "depth", "position", "n_tokens", "n_stem"),
    *("source_text", "source_span", "vocab", "vocab_text"),
}
# In a dataset, the dimension of keys and values that are fewer than the heads.
KEY_HEAD = "key_head"


def coordinate_name(column: str, reserved: Collection[str] = ()) -> str:
    """Return the coordinate name for a column of `queries`, with user_ added if it is taken."""
    return f"user_{column}" if column in _OWN_NAMES or column in reserved else column


def unit_sizes(manifest: Manifest, capture: Capture) -> dict[str, int]:
    """Return the sizes of one token's dimensions: `unit`, and `head` if the site has heads."""
    if not site_of(capture.site).has_heads:
        return {"unit": capture.width}
    n_heads = capture.n_heads or manifest.shape.n_heads
    return {"head": n_heads, "unit": capture.width // n_heads}


def labelled_states(values: Any, dims: Sequence[str], coords: dict[str, Any]) -> xr.DataArray:
    """Return a DataArray named `states`. Its constructor would deep-copy every label."""
    return xr.Dataset({"states": (dims, values)}, coords)["states"]


def readout_capture(
    manifest: Manifest, readout: str, site: str, *, is_pooled: bool = False
) -> Capture:
    """Return the stored array that a site's readout is read from, or raise if there is none.

    `is_pooled` means that the readout pools the tokens that a condition selects.
    """
    manifest.require_site(site)
    if readout not in (known := list(POOLINGS) if is_pooled else [*manifest.readouts, *POOLINGS]):
        what = " that goes with `--over`" if is_pooled else ""
        raise UsageError(f"There is no readout {readout!r}{what}. Choose from {', '.join(known)}.")
    is_stored = readout in manifest.row_readouts and not is_pooled
    if (capture := manifest.find(site, "row" if is_stored else "token")) is None:
        tokens = readout if readout != "max" and not is_pooled else "all"
        stored = ", ".join(manifest.row_readouts)
        raise not_stored(f"{readout} is not stored, only {stored}", f"`--tokens {tokens}`")
    return capture


@dataclass(frozen=True, eq=False)
class Labelled:
    """Builds xarray arrays and datasets from the activations of a selection."""

    selection: Selection
    reserved: Collection[str] = ()
    """Names that the user's columns must not take, besides those of fcdb's dimensions."""

    def labels(self) -> xr.DataArray:
        """Return the query ids, with their coordinates."""
        return xr.Dataset(coords=self._query_coords)["query"]

    def states(
        self, readout: str, site: str = "resid", over: TokenRanges | None = None
    ) -> xr.DataArray:
        """Return one readout's states, lazily: (query, run, layer, unit).

        With `over`, the readout is one of `POOLINGS`, and is taken over those tokens.
        """
        capture = readout_capture(self._manifest, readout, site, is_pooled=over is not None)
        sizes = unit_sizes(self._manifest, capture)
        read = readout_reader(self._manifest, capture, readout, over)
        values = self._lazy(read, capture, capture.layers, (capture.width,))
        values = values.reshape(*values.shape[:3], *sizes.values())
        coords = self._coords(capture.layers) | _head_coords(sizes) | {"readout": readout}
        return labelled_states(values, (*_LEADING, "layer", *sizes), coords)

    def load_states(self, layers: Sequence[int] | None = None) -> xr.DataArray:
        """Return resid at the study's readouts, in memory: (readout, query, run, layer, unit)."""
        readouts = self._manifest.readouts
        gather = self._gather(readout_capture(self._manifest, readouts[0], "resid"), layers)
        coords = self._coords(gather.layers) | {"readout": readouts}
        dims = ("readout", *_LEADING, "layer", "unit")
        return xr.DataArray(gather.several_rows(readouts), coords, dims, name="states")

    def dataset(self, *, in_memory: bool = False) -> xr.Dataset:
        """Return every stored site at every token, and any attention, padded to the longest run.

        The padding is NaN, and the arrays are lazy unless `in_memory`. Raise NotStoredError if only
        readouts are stored.
        """
        arrays = [capture for capture in self._manifest.stored if capture.axis == "token"]
        taken = {name for array in arrays for name in (array.variable, array.dims[-1])}
        taken |= {KEY_HEAD for array in arrays if array.n_heads}
        return replace(self, reserved={*self.reserved, *taken})._dataset(arrays, in_memory)

    def _dataset(self, of_tokens: list[Capture], in_memory: bool) -> xr.Dataset:
        manifest, width = self._manifest, self._width
        attention = manifest.find(ATTENTION, "pair")
        if not of_tokens and not attention:
            raise not_stored("Only readouts are stored, which `states` gives", "`--tokens all`")
        layers = sorted({layer for capture in of_tokens for layer in capture.layers})
        coords, variables = self._coords(layers) | self._token_coords, {}

        def values(capture: Capture, layers: Sequence[int], shape: Any, *reader: Any) -> Any:
            read: Any = partial(_read, *reader)
            if in_memory:
                return read(self.selection, capture, layers)
            return self._lazy(read, capture, layers, shape)

        for capture in of_tokens:
            sizes = unit_sizes(manifest, capture)
            flat = values(capture, layers, (width, capture.width), Gather.tokens, (width,))
            heads = {
                KEY_HEAD if capture.n_heads else "head": h for h in _head_coords(sizes).values()
            }
            dims = (*_LEADING, "layer", "token", *heads, capture.dims[-1])
            variables[capture.variable] = (dims, flat.reshape(*flat.shape[:-1], *sizes.values()))
            coords |= heads
        if manifest.is_encoder and (blocks := rebuildable_blocks(manifest)):
            attention = Capture(ATTENTION, "pair", (*blocks,), manifest.shape.n_heads)
        if attention and (manifest.is_encoder or manifest.settings.attention == "all"):
            method = Gather.rebuilt_attention if manifest.is_encoder else Gather.attention
            shape, reader = (attention.width, width, width), (method, (width,))
            variables[ATTENTION] = (
                _ATTENTION_DIMS,
                values(attention, attention.layers, shape, *reader),
            )
        elif attention:
            coords["readout"] = readouts = attention_readouts(manifest.readouts)
            shape, rows = (
                (len(readouts), attention.width, width),
                (Gather.attention_rows, (readouts, width)),
            )
            variables[ATTENTION] = _ROW_DIMS, values(attention, attention.layers, shape, *rows)
        return xr.Dataset(
            variables, coords | (self._attention_coords(attention) if attention else {})
        )

    def load_hidden(self, layers: Sequence[int]) -> xr.DataArray:
        """Return resid at every token, in memory and padded: (query, run, layer, token, unit)."""
        capture = self._manifest.find("resid", "token")
        assert capture is not None
        values = self._gather(capture, layers).tokens(self._width)
        dims = (*_LEADING, "layer", "token", "unit")
        return xr.DataArray(values, self._coords(layers) | self._token_coords, dims, name="hidden")

    def load_attention_rows(self) -> xr.DataArray:
        """Return the readouts' attention, in memory: (query, run, block, readout, head, source)."""
        capture = self._manifest.find(ATTENTION, "pair")
        assert capture is not None
        readouts = attention_readouts(self._manifest.readouts)
        values = self._gather(capture).attention_rows(readouts, self._width)
        coords = self._query_coords | self._attention_coords(capture) | {"readout": readouts}
        return xr.Dataset({ATTENTION: (_ROW_DIMS, values)}, coords)[ATTENTION]

    @property
    def _manifest(self) -> Manifest:
        return self.selection.folder.manifest

    @property
    def _width(self) -> int:
        return int(self.selection.runs["n_tokens"].to_numpy().max(initial=0))

    def _gather(self, capture: Capture, layers: Sequence[int] | None = None) -> Gather:
        chosen, layers = self.selection, capture.layers if layers is None else layers
        return Gather(chosen.activations, capture, chosen.runs, chosen.grid, layers)

    def _lazy(self, read: Any, capture: Capture, layers: Sequence[int], shape: Any) -> Any:
        """Return a dask array (query, run, layer, *shape), with one layer in each chunk.

        `read` loads one chunk. It takes the selection, `capture`, `layers` and the chunk's slices.
        """
        n_queries, n_runs = self.selection.grid.shape
        return lazy_array(
            partial(read, self.selection, capture, layers),
            (n_queries, n_runs, len(layers), *shape),
            (entries_per_chunk(n_runs, *shape), -1, 1),
        )

    @cached_property
    def _query_coords(self) -> dict[str, Any]:
        queries, own = self.selection.queries, self._manifest.coordinates
        coords: dict[str, Any] = {
            name if name in own else coordinate_name(name, self.reserved): (
                "query",
                cells.to_numpy(copy=True),
            )
            for name, cells in queries.drop(columns="partition").items()
        }
        for name in self.selection.run_labels:
            cells = self.selection.runs[name].to_numpy()
            coords[coordinate_name(name, self.reserved)] = _LEADING, _at(cells, self.selection.grid)
        return coords | {
            "query": queries.index.to_numpy(object),
            "run": [*self.selection.run_names],
        }

    def _coords(self, layers: Sequence[int]) -> dict[str, Any]:
        numbers = np.array(layers, np.int64)
        depths = ("layer", np.array(self._manifest.depths(layers)))
        return self._query_coords | {"layer": numbers, "depth": depths}

    @cached_property
    def _token_coords(self) -> dict[str, Any]:
        grid, width = self.selection.grid, self._width
        if grid.size * width > MAX_PADDED_TOKENS:
            raise UsageError(
                f"Padded to the longest run, these queries have {grid.size * width:,} tokens. "
                "Select fewer with `where`, or use `token_states`, which has no padding."
            )
        tokens = self.selection.tokens()
        coords: dict[str, Any] = {"token": np.arange(width)}
        for name in ("n_tokens", "n_stem"):
            coords[name] = (_LEADING, column_by_grid(tokens, name, grid).clip(0))
        for lists, name in TOKEN_LISTS.items():
            padding = _TOKEN_PADDING[name]
            # The extra last row is what an absent run's -1 picks.
            table = np.full((len(tokens) + 1, width), padding, int if padding else object)
            for row, entries in zip(table, tokens[lists], strict=False):
                row[: len(entries)] = np.where(pd.isna(entries), padding, entries)
            coords[name] = ((*_LEADING, "token"), table[grid])
        if labels := list(self.selection.folder.token_labels()):
            lengths = column_by_grid(tokens, "n_tokens", grid)
            firsts = np.append(0, np.cumsum(tokens["n_tokens"]))[grid]
            positions = np.arange(width)
            flat = np.where(positions < lengths[..., None], firsts[..., None] + positions, -1)
            for name, lists in zip(labels, self.selection.token_lists(labels).columns, strict=True):
                cells = pc.list_flatten(lists).to_numpy()
                coords[coordinate_name(name, self.reserved)] = (
                    (*_LEADING, "token"),
                    _at(cells, flat),
                )
        return coords

    def _attention_coords(self, capture: Capture) -> dict[str, Any]:
        tokens = self._token_coords
        sources = {f"source_{n}": ((*_LEADING, "source"), tokens[n][1]) for n in ("text", "span")}
        heads = {"block": list(capture.layers), "head": np.arange(capture.width)}
        return heads | sources | {"source": tokens["token"]}


def _at(cells: NDArray[Any], indices: Indices) -> NDArray[Any]:
    """Return the labels `cells[indices]`, with NaN or None where an index is -1."""
    if (indices >= 0).all():
        return cells[indices]
    is_number = cells.dtype.kind in "if"
    return np.append(cells, np.array([np.nan if is_number else None]))[indices]


def _head_coords(sizes: dict[str, int]) -> dict[str, Any]:
    return {"head": np.arange(sizes["head"])} if "head" in sizes else {}


_ALL = slice(None)


def _read(
    method: Any,
    arguments: tuple[Any, ...],
    selection: Selection,
    capture: Capture,
    layers: Sequence[int],
    queries: slice = _ALL,
    runs: slice = _ALL,
    picked_layers: slice = _ALL,
) -> Floats:
    grid, layers = selection.grid[queries, runs], layers[picked_layers]
    gather = Gather(selection.activations, capture, selection.runs, grid, layers)
    values: Floats = method(gather, *arguments)
    return values


def readout_reader(
    manifest: Manifest, capture: Capture, readout: str, over: TokenRanges | None
) -> Callable[..., Floats]:
    """Return a function that reads states (query, run, layer, unit) from a `readout_capture`.

    The function takes a selection, which must always be the same, `capture`, a list of layers, and
    then slices of the queries, the runs and those layers.
    """
    if capture.axis == "row":
        return partial(_read, Gather.rows, (readout,))
    if over is None and readout in (*manifest.readouts, LAST):
        return partial(_read, Gather.at_position, (readout,))
    return _PooledReader(readout, over)


@dataclass(frozen=True, eq=False)
class _PooledReader:
    """A `readout_reader` that pools by the method `how`, over the tokens of `over` if given.

    It looks up the tokens of only the queries that are read, and once for all their layers.
    """

    how: str
    over: TokenRanges | None
    _located: dict[tuple[range, range], Segments] = field(default_factory=dict)

    def __call__(
        self,
        selection: Selection,
        capture: Capture,
        layers: Sequence[int],
        queries: slice = _ALL,
        runs: slice = _ALL,
        picked_layers: slice = _ALL,
    ) -> Floats:
        grid, (n_queries, n_runs) = selection.grid[queries, runs], selection.grid.shape
        gather = Gather(selection.activations, capture, selection.runs, grid, layers[picked_layers])
        if (key := (range(n_queries)[queries], range(n_runs)[runs])) not in self._located:
            numbers = np.sort(grid[grid >= 0])
            some = replace(selection, runs=selection.runs.take(numbers))
            rows, starts, stops = pooled_ranges(
                some.runs,
                self.how,
                self.over,
                lambda: some.token_lists(["segment"])[0],
                skip_first=selection.folder.manifest.skips_first(),
            )
            self._located[key] = gather.locate((numbers[rows], starts, stops))
        return gather.pooled(self.how, self._located[key])
