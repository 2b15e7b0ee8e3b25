"""Streaming one layer's stored tokens in the order in which they lie, a piece at a time.

A prefix that several runs share is stored once, so a scan reads it once. A piece can say which run
has each token first, or list every run that has it.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fcdb.errors import NotFoundError, UsageError
from fcdb.store.arrays import Activations
from fcdb.store.folder import ExperimentFolder
from fcdb.store.layout import VALUE_BYTES, Floats, Indices, ranges
from fcdb.store.manifest import Manifest, describe_layers, not_stored
from fcdb.store.parquet import TOKEN_LISTS, TOKEN_PREFIX
from fcdb.store.sites import Capture, n_layers_of

PIECE_BYTES = 2**24
MAX_USES_AT_ONCE = 2**20
_LISTS = {column: name for name, column in TOKEN_LISTS.items()}


def token_capture(manifest: Manifest, site: str) -> Capture:
    """Return the description of the array that holds `site` at every token, or raise if none."""
    manifest.require_site(site)
    if (capture := manifest.find(site, "token")) is None:
        raise not_stored("Only readouts are stored, which `states` gives", "`--tokens all`")
    return capture


def stored_layer(manifest: Manifest, capture: Capture, layer: int | None) -> int:
    """Return the number of the stored layer of `capture` that `layer` names, or raise.

    A negative number counts back from the site's last layer in the model. None is allowed if only
    one layer is stored.
    """
    stored = describe_layers(capture.layers)
    n_layers = n_layers_of(capture.site, manifest.shape.n_layers)
    if layer is None and len(capture.layers) == 1:
        return capture.layers[0]
    if not isinstance(layer, int | np.integer) or not -n_layers <= layer < n_layers:
        raise UsageError(f"Give one layer of {capture.site}. The stored ones are {stored}.")
    if (layer := int(layer) % n_layers) not in capture.layers:
        raise manifest.layer_not_stored(layer, [capture.site])
    return layer


def exact_layer_before(folder: ExperimentFolder, block: int) -> int:
    """Return the deepest layer of resid, up to `block`, from which a pass could start, or 0.

    It must be stored at every token, and exactly as the model computed it.
    """
    manifest, settings = folder.manifest, folder.manifest.settings
    resid = manifest.find("resid", "token")
    # A partition can have a commit while the one that stores its prefix has been set aside.
    is_readable = folder.committed() == folder.written()
    if resid is None or settings.store_dtype not in ("float32", settings.dtype) or not is_readable:
        return 0
    return max((layer for layer in resid.layers if layer <= block), default=0)


def require_runs(names: Collection[str], present: Sequence[str]) -> None:
    """Raise NotFoundError if any of the run names `names` is not among those `present`.

    An empty `present` accepts any name.
    """
    if present and (absent := [name for name in names if name not in present]):
        raise NotFoundError(f"There is no run {absent[0]!r}. Choose from {', '.join(present)}.")


def read_by_chunk(
    activations: Activations, capture: Capture, layer: int, places: Indices
) -> Iterator[tuple[Floats, Indices]]:
    """Read one layer at the storage offsets `places`, and yield (values, rows) for each chunk.

    `values[rows]` are the states at that chunk's offsets, which must be in increasing order.
    `values` is not copied, so the next chunk may overwrite it.
    """
    capture = activations.manifest.array_with(capture, layer)
    tiling = activations.manifest.tilings[capture.axis]
    first = capture.layers.index(layer) * tiling.shard // tiling.chunk
    into = activations.empty_chunk(capture)
    by_chunk = np.split(places, np.flatnonzero(np.diff(places // tiling.chunk)) + 1)
    for shard, members in groupby(by_chunk, lambda group: int(group[0]) // tiling.shard):
        groups = [group % tiling.shard for group in members]
        numbers = [first + int(group[0]) // tiling.chunk for group in groups]
        chunks = activations.read_chunks(capture, shard * tiling.shard, numbers, into)
        for group, chunk in zip(groups, chunks, strict=True):
            part = chunk[group[0] % tiling.chunk : group[-1] % tiling.chunk + 1]
            yield activations.decode(capture, layer, part), group - group[0]


@dataclass(frozen=True, eq=False)
class Segments:
    """Ranges of storage offsets on the token axis, each holding consecutive tokens of one run.

    Each field has one value per range, and `stops` are exclusive. The ranges of runs that share a
    prefix overlap.
    """

    starts: Indices
    stops: Indices
    positions: Indices
    """The position in its run of each segment's first token."""
    owners: Indices
    """The index of each segment's run."""

    @classmethod
    def of(cls, runs: pa.Table) -> Self:
        starts, lengths = (
            np.asarray(pc.list_flatten(runs[name]), np.int64)
            for name in ("path_starts", "path_lengths")
        )
        counts = np.asarray(pc.list_value_length(runs["path_starts"]), np.int64)
        owners, before = np.repeat(np.arange(len(runs)), counts), np.cumsum(lengths) - lengths
        positions = before - before[np.cumsum(counts) - counts][owners]
        stored = cls(starts, starts + lengths, positions, owners)[np.flatnonzero(lengths)]
        return stored[np.argsort(stored.starts, kind="stable")]

    def __getitem__(self, which: Indices | slice) -> Self:
        return type(self)(*(column[which] for column in vars(self).values()))

    @property
    def lengths(self) -> Indices:
        return self.stops - self.starts

    def cut(self, start: Indices | int, stop: Indices | int) -> Self:
        """Return the segments clipped to the storage offsets from `start` up to `stop`.

        Each bound is one number, or one for each segment. Segments that become empty are dropped.
        """
        starts, stops = np.maximum(self.starts, start), np.minimum(self.stops, stop)
        positions = self.positions + starts - self.starts
        return type(self)(starts, stops, positions, self.owners)[np.flatnonzero(starts < stops)]

    def within(self, owners: Indices, starts: Indices, stops: Indices) -> Self:
        """Return the parts of the segments that lie in the given ranges of token positions.

        Range `i` is from position `starts[i]` up to `stops[i]` in the run whose index is
        `owners[i]`.
        """
        by_owner = np.argsort(owners, kind="stable")
        firsts = np.searchsorted(owners[by_owner], self.owners)
        counts = np.searchsorted(owners[by_owner], self.owners, "right") - firsts
        some = self[np.repeat(np.arange(len(counts)), counts)]
        paired, origins = by_owner[ranges(firsts, counts)], some.starts - some.positions
        parts = some.cut(origins + starts[paired], origins + stops[paired])
        return parts[np.argsort(parts.starts, kind="stable")]

    def without_first(self) -> Self:
        """Return the segments without each run's position 0, whose state often has a huge norm."""
        return self.cut(self.starts + (self.positions == 0), self.stops)

    def without_overlap(self) -> Self:
        """Return the segments trimmed so that each token is only in the first that has it."""
        return self.cut(np.maximum.accumulate(np.append(0, self.stops))[:-1], self.stops)


@dataclass(frozen=True, eq=False)
class Piece:
    """A batch of a `TokenScan`: the locations of some tokens of one layer within one shard.

    It holds no states, and has all that a worker needs to read them. Each distinct token is one
    row.
    """

    folder: ExperimentFolder
    activations: Activations
    capture: Capture
    layer: int
    segments: Segments
    runs: pa.Table
    """The `query_id`, `run` and `partition` of each run, by its number in `segments`."""

    @cached_property
    def _own(self) -> Segments:
        return self.segments.without_overlap()

    @cached_property
    def places(self) -> Indices:
        """The offset of each row on the token axis, in increasing order."""
        return ranges(self._own.starts, self._own.lengths)

    @property
    def run_lengths(self) -> Indices:
        """The lengths of the stretches of consecutive rows that each belong to one run."""
        return self._own.lengths

    def __len__(self) -> int:
        return int(self._own.lengths.sum())

    def read(self) -> Floats:
        """Return (row, unit) in float32, with one row for each stored token."""
        values: Floats = self.activations.take(self.capture, self.places, [self.layer])[0]
        return values

    def map(self, function: Callable[[Floats], Floats]) -> Floats:
        """Return `function(self.read())`, for a function that treats each row on its own.

        It works on each chunk while that is in the processor's cache, which is twice as fast.
        """
        chunks = read_by_chunk(self.activations, self.capture, self.layer, self.places)
        return np.concatenate([function(part)[rows] for part, rows in chunks])

    def labels(self, columns: Sequence[str] = ()) -> pd.DataFrame:
        """Return each token's `query_id`, `run` and `position`, in the order of `read`.

        A token that several runs share is labelled with the first of them. `columns` adds any of
        `token_id`, `text`, `segment`, `span` and the tokens' labels.
        """
        return self._labels(self._own, columns)

    def labels_at(self, rows: Indices) -> pd.DataFrame:
        """Return the rows of `labels()` at the indices `rows`, without computing the others."""
        places = self.places[rows]
        holders = self._own[np.searchsorted(self._own.stops, places, "right")]
        return self._labels(holders.cut(places, places + 1), ())

    def uses(self, columns: Sequence[str] = ()) -> Iterator[pd.DataFrame]:
        """Yield tables like `labels`, but with a row for every run that contains each token.

        The added column `row` is the token's index in the result of `read`. `columns` is as in
        `labels`.
        """
        places, batches = self.places, np.cumsum(self.segments.lengths) // MAX_USES_AT_ONCE
        for batch in np.split(np.arange(len(batches)), np.flatnonzero(np.diff(batches)) + 1):
            some = self.segments[batch]
            rows = ranges(np.searchsorted(places, some.starts), some.lengths)
            yield self._labels(some, columns).assign(row=rows)

    def _labels(self, segments: Segments, columns: Sequence[str]) -> pd.DataFrame:
        owners = np.repeat(segments.owners, segments.lengths)
        positions = ranges(segments.positions, segments.lengths)
        table = self.runs.select(["query_id", "run"]).take(owners)
        table = table.append_column("position", pa.array(positions))
        for column, cells in token_labels(
            self.folder, self.runs, owners, positions, columns
        ).items():
            table = table.append_column(column, cells)
        labels: pd.DataFrame = table.to_pandas()
        return labels


def token_lists(folder: ExperimentFolder, runs: pa.Table, columns: Sequence[str]) -> pa.Table:
    """Read the tokens of `runs`, as a table with a row per run and a list per cell.

    `runs` needs `query_id`, `run` and `partition`. `columns` are any of `token_id`, `text`,
    `segment`, `span` and the tokens' labels, and each list has a value for each token.
    """
    names = [_LISTS.get(column, TOKEN_PREFIX + column) for column in columns]
    return cells_of_runs(folder, runs, names).rename_columns(columns)


def cells_of_runs(folder: ExperimentFolder, runs: pa.Table, columns: Sequence[str]) -> pa.Table:
    """Read stored columns of `runs`, which has `query_id`, `run` and `partition`, in its order."""
    partitions, ids = pc.unique(runs["partition"]).to_pylist(), pc.unique(runs["query_id"])
    stored = folder.require_unchanged().runs(partitions, ["query_id", "run", *columns], ids)
    rows, cells = row_numbers(runs, stored), stored.select(columns)
    return cells if np.array_equal(rows, np.arange(len(cells))) else cells.take(rows)


def token_labels(
    folder: ExperimentFolder,
    runs: pa.Table,
    owners: Indices,
    positions: Indices,
    columns: Sequence[str],
) -> dict[str, pa.ChunkedArray]:
    """Read some tokens' values in columns of `tokens`, or in the user's columns of `runs`.

    Each token is given by its run's row number in `owners`, and its position in that run. `runs`
    needs `query_id`, `run` and `partition`.
    """
    if not columns:
        return {}
    is_used = np.bincount(owners, minlength=len(runs)) > 0
    runs, owners = runs.filter(is_used), (np.cumsum(is_used) - 1)[owners]
    of_runs = folder.run_labels()
    names = [c if c in of_runs else _LISTS.get(c, TOKEN_PREFIX + c) for c in columns]
    stored = cells_of_runs(folder, runs, ["n_tokens", *names])
    lengths = stored["n_tokens"].to_numpy()
    flat = (np.cumsum(lengths) - lengths)[owners] + positions
    return {
        column: cells.take(owners) if column in of_runs else pc.list_flatten(cells).take(flat)
        for column, cells in zip(columns, stored.columns[1:], strict=True)
    }


def row_numbers(runs: pa.Table, among: pa.Table) -> Indices:
    """Return each run's row number in the table `among`, or -1. Both have `query_id` and `run`."""

    def keys(table: pa.Table) -> pa.ChunkedArray:
        # The length keeps the two names apart, whichever characters they hold.
        ids, names = (table[name].cast(pa.string()) for name in ("query_id", "run"))
        return pc.binary_join_element_wise(pc.binary_length(ids).cast(pa.string()), ids, names, " ")

    return np.asarray(pc.index_in(keys(runs), keys(among)).fill_null(-1), np.int64)


@dataclass(frozen=True, eq=False)
class TokenScan:
    """The storage locations of some runs' tokens, at one layer of one site.

    It holds no states. They are read in batches through `pieces`, or for a sample with `read`.
    """

    folder: ExperimentFolder
    capture: Capture
    layer: int
    segments: Segments
    runs: pa.Table
    """The `query_id`, `run` and `partition` of each run, in storage order."""

    def at_layer(self, layer: int) -> Self:
        """Return a scan of the same tokens at another layer, whose pieces have the same rows."""
        return replace(self, layer=stored_layer(self.folder.manifest, self.capture, layer))

    def without_first(self) -> Self:
        return replace(self, segments=self.segments.without_first())

    def n_shared_with(self, other: "TokenScan") -> int:
        """Return how many (run, position) pairs are in both this scan and `other`."""
        theirs = other.segments
        owners = row_numbers(other.runs, self.runs)[theirs.owners]
        shared = self.segments.within(owners, theirs.positions, theirs.positions + theirs.lengths)
        return int(shared.lengths.sum())

    def sample(self, max_tokens: int) -> Segments:
        """Return up to `max_tokens` random tokens, as segments of one token each, in storage order.

        The seed is fixed, and no states are read.
        """
        stored, rng = self.distinct, np.random.default_rng(0)
        chosen = np.sort(rng.choice(self.n_tokens, min(max_tokens, self.n_tokens), False))
        ends = np.cumsum(stored.lengths)
        numbers = np.searchsorted(ends, chosen, "right")
        places = stored.stops[numbers] - (ends[numbers] - chosen)
        return stored[numbers].cut(places, places + 1)

    def read(self, sample: Segments) -> Floats:
        """Return the states (token, unit) of the tokens that the method `sample` chose."""
        states: Floats = self.folder.activations().take(self.capture, sample.starts, [self.layer])[
            0
        ]
        return states

    @property
    def width(self) -> int:
        return self.capture.width

    @cached_property
    def distinct(self) -> Segments:
        """The segments without overlap, which cover each stored token once."""
        return self.segments.without_overlap()

    @property
    def n_tokens(self) -> int:
        """How many tokens are read. A shared one counts once."""
        return int(self.distinct.lengths.sum())

    def pieces(self, max_tokens: int | None = None) -> Iterator[Piece]:
        """Yield non-empty pieces that together hold each stored token of the scan once.

        A piece has at most `max_tokens` tokens, rounded down to whole chunks but at least one
        chunk. The default is as many as fit in `PIECE_BYTES`.
        """
        tiling, segments = self.folder.manifest.tilings["token"], self.segments
        max_tokens = max_tokens or PIECE_BYTES // (self.width * VALUE_BYTES)
        step = max(max_tokens // tiling.chunk, 1) * tiling.chunk
        activations, reach = self.folder.activations(), np.maximum.accumulate(segments.stops)
        end = int(reach.max(initial=0))
        for shard in range(0, end, tiling.shard):
            for start in range(shard, min(shard + tiling.shard, end), step):
                stop = min(start + step, shard + tiling.shard)
                first = np.searchsorted(reach, start, "right")
                some = segments[first : np.searchsorted(segments.starts, stop)].cut(start, stop)
                if len(some.owners):
                    numbers, owners = np.unique(some.owners, return_inverse=True)
                    some, runs = replace(some, owners=owners), self.runs.take(numbers)
                    yield Piece(self.folder, activations, self.capture, self.layer, some, runs)
