"""Training batches: each stored token once, well mixed, from a store that is larger than memory.

A chunk is the smallest unit of reading, so an epoch reads the chunks in a random order. That
stream of tokens is cut into one share for each rank and worker, and a share into windows that fit
the buffer. A window's tokens are dealt to its batches in turn, which separates neighbouring tokens.
"""

import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, pairwise
from math import prod
from typing import Any, NoReturn, cast

import numpy as np
from numpy.typing import NDArray

from fcdb.errors import NotApplicableError, UsageError
from fcdb.store.arrays import Activations
from fcdb.store.batch_labels import Label
from fcdb.store.layout import VALUE_BYTES, Floats, Indices, ranges
from fcdb.store.shards import N_THREADS, map_ahead
from fcdb.store.sites import Capture
from fcdb.store.token_scan import Segments, TokenScan, read_by_chunk, token_capture

READ_AHEAD_BYTES = 2**25
# A single thread shuffles the tokens, and cannot keep up with more reading threads than this.
MAX_DISK_THREADS = 4
# With fewer batches in a window, a batch would consist of long stretches of consecutive tokens.
MIN_WINDOW_BATCHES = 4
# The memory that shuffling needs for each token, besides its values.
_INDEX_BYTES = 48
# Tokens are dealt in one order for at least this long. Only a change of order can join neighbours.
_TOKENS_PER_ORDER = 32
# Some tokens: an array of states for each site, and then the tokens' numbers if there are labels.
_Block = list[NDArray[Any]]


@dataclass(frozen=True)
class BatchOptions:
    """The size, order and sharding of training batches, as given to `Experiment.batches`."""

    size: int
    shuffle: bool
    seed: int
    epochs: int
    drop_last: bool
    rank: int
    world_size: int
    buffer_mb: int

    def __post_init__(self) -> None:
        if self.rank >= self.world_size:
            raise UsageError(
                f"There is no rank {self.rank} in a world_size of {self.world_size}. "
                "Give both, and count ranks from 0."
            )


@dataclass(frozen=True, eq=False)
class BatchContents:
    """The arrays that a batch holds, and the form in which it holds them."""

    layers: Mapping[str, int | list[int]]
    """For each site, its layer, or a list of layers for an array that has that dimension."""
    is_by_site: bool
    labels: Label | Mapping[str, Label] | None


class Batches:
    """An iterable of training batches, in the form that `Experiment.batches` describes.

    Every loop over it starts from the beginning, and yields the same batches in the same order. The
    exception is the first loop after calls of `next`, which continues from where they stopped.
    """

    def __init__(
        self,
        scan: TokenScan,
        contents: BatchContents,
        options: BatchOptions,
        coverage: str | None = None,
    ) -> None:
        self.coverage = coverage
        """How many of the queries are stored, if the ingest has not finished."""
        if options.world_size > 1 and _loader_worker():
            # If rank and world_size described the workers, the tokens would be split twice and most
            # would be lost.
            raise UsageError(
                "Batches split themselves among a DataLoader's workers, so rank and world_size "
                "are only for training processes. Leave them out, or call `batches` before the "
                "workers start."
            )
        self._tokens, self._contents, self._options = _Tokens(scan, contents), contents, options
        self._bounds = _batch_bounds(len(self._tokens), options)
        self._started: Iterator[Any] | None = None
        if data := sys.modules.get("torch.utils.data"):
            data.IterableDataset.register(Batches)

    @property
    def classes(self) -> Any:
        """The sorted values of a label that is text, or None. For a list of labels, a dict."""
        return self._of_labels(lambda of: None if of.texts is None else np.sort(of.texts[:-1]))

    def __len__(self) -> int:
        return (len(self._bounds) - 1) * self._options.epochs

    def __repr__(self) -> str:
        source = f", from {self.coverage}" if self.coverage else ""
        return f"<{len(self):,} batches of {self._options.size:,} × {self._tokens.width:,}{source}>"

    def __next__(self) -> Any:
        self._started = self._started or iter(self)
        return next(self._started)

    def __iter__(self) -> Iterator[Any]:
        if worker := _loader_worker():
            return self._batches(*worker)
        # As with a generator, a loop goes on from where `next` has got to.
        started, self._started = self._started, None
        return started or self._batches(0, 1)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_started": None}

    def __getitem__(self, number: object) -> NoReturn:
        raise UsageError(
            "Batches come in order, and cannot be indexed. To give them to a DataLoader, import "
            "torch before you call `batches`."
        )

    def _batches(self, worker: int, n_workers: int) -> Iterator[Any]:
        return map(self._assembled, self._epochs(worker, n_workers))

    def _assembled(self, block: _Block) -> Any:
        contents = self._contents
        states = (
            dict(zip(contents.layers, block, strict=False)) if contents.is_by_site else block[0]
        )
        if contents.labels is None:
            return states
        owners, positions = self._tokens.locate(block[-1])
        return states, self._of_labels(lambda label: label.at(owners, positions))

    def _of_labels(self, function: Callable[[Label], Any]) -> Any:
        if isinstance(labels := self._contents.labels, Mapping):
            return {name: function(label) for name, label in labels.items()}
        return labels and function(labels)

    def _epochs(self, worker: int, n_workers: int) -> Iterator[_Block]:
        options, n_batches = self._options, len(self._bounds) - 1
        first, last = (-(-n_batches * n // n_workers) for n in (worker, worker + 1))
        if first == last:
            return
        start, sizes = self._bounds[first], np.diff(self._bounds[first : last + 1])
        batch_bytes = options.size * (self._tokens.width * VALUE_BYTES + _INDEX_BYTES)
        per_window = max(options.buffer_mb * 10**6 // batch_bytes, MIN_WINDOW_BATCHES)
        windows = np.array_split(sizes, -(-len(sizes) // per_window))
        bounds = np.cumsum([start, *map(np.sum, windows)])
        for epoch in range(options.epochs):
            # Every rank and worker must put the chunks in the same order.
            order = np.random.default_rng([options.seed, epoch]) if options.shuffle else None
            stream = _Stream(self._tokens.read(bounds, order))
            if options.shuffle:
                rng = np.random.default_rng([options.seed, epoch, 1 + start])
                yield from self._mixed(stream, windows, rng)
            else:
                yield from (stream.fill(self._tokens.empty(n), np.arange(n)) for n in sizes)

    def _mixed(
        self, stream: "_Stream", windows: list[Indices], rng: np.random.Generator
    ) -> Iterator[_Block]:
        """Yield shuffled batches from `stream`. Each window is an array of batch sizes.

        The next window, which is never larger, fills the rows that each batch frees.
        """
        rows = np.arange(windows[0].sum())
        buffer = stream.fill(self._tokens.empty(len(rows)), rows)
        for window, following in pairwise([*windows, windows[0][:0]]):
            rows = rows[_dealt(window, rng)]
            refilled = rows[: following.sum()]
            for start, stop in pairwise([0, *np.cumsum(window)]):
                yield [array[rows[start:stop]] for array in buffer]
                stream.fill(buffer, refilled[start:stop])
            rows = refilled


def _loader_worker() -> tuple[int, int] | None:
    """Return (worker id, number of workers) inside a DataLoader worker, and otherwise None."""
    data = sys.modules.get("torch.utils.data")
    info = data and data.get_worker_info()
    return (info.id, info.num_workers) if info else None


def _batch_bounds(n_tokens: int, options: BatchOptions) -> Indices:
    """Return the token offsets in an epoch at which this rank's batches begin, and the last ends.

    Every rank gets equally many batches, or distributed training would hang at the end of an epoch.
    """
    size, n_ranks = options.size, options.world_size
    n_kept = n_tokens - n_tokens % (size * n_ranks) if options.drop_last else n_tokens
    n_batches = -(-n_kept // (size * n_ranks))
    if not 0 < n_batches * n_ranks <= n_kept:
        raise NotApplicableError(
            f"{n_tokens:,} tokens are selected, which cannot give {n_ranks:,} rank(s) equally many "
            f"batches of {size:,}. Select more, or change size or drop_last."
        )
    start, stop = (n_kept * rank // n_ranks for rank in (options.rank, options.rank + 1))
    numbers = np.arange(n_batches + 1)
    # If a rank's tokens just fill one batch too few, the last full batch gives up a token.
    return np.asarray(np.minimum(start + numbers * size, stop - numbers[::-1]))


def _dealt(sizes: Indices, rng: np.random.Generator) -> Indices:
    """Return a random permutation of ``range(sizes.sum())``, to be cut into batches of `sizes`.

    Each batch's indices are spread evenly over the range, which separates neighbouring tokens.
    """
    rounds_per_order = -(-_TOKENS_PER_ORDER // len(sizes))
    moments = []
    for size in sizes:
        delays = rng.random(-(-size // rounds_per_order)).repeat(rounds_per_order)[:size]
        moments.append(rng.permutation(np.arange(size) + delays) / size)
    numbers = np.empty(sizes.sum(), np.int64)
    numbers[np.argsort(np.concatenate(moments))] = np.arange(len(numbers))
    return numbers


class _Tokens:
    """A numbering of a scan's tokens, chunk by chunk, and a reader of the chunks in any order."""

    def __init__(self, scan: TokenScan, contents: BatchContents) -> None:
        self._folder, manifest = scan.folder, scan.folder.manifest
        self._arrays = [(token_capture(manifest, site), n) for site, n in contents.layers.items()]
        self._shapes = [(*np.shape(layers), capture.width) for capture, layers in self._arrays]
        self.width, self._chunk = sum(map(prod, self._shapes)), manifest.tilings["token"].chunk
        self._is_labelled = contents.labels is not None
        # The runs that share a token can give it different labels, so it then comes once for each.
        segments = _by_chunk(scan.segments if self._is_labelled else scan.distinct, self._chunk)
        self._segments, self._ends = segments, np.cumsum(segments.lengths)
        is_first = np.diff(segments.starts // self._chunk, prepend=-1) != 0
        firsts = (self._ends - segments.lengths)[is_first]
        # A chunk whose tokens are repeated counts as several chunks, to bound what is read at once.
        n_parts = -(-np.diff(firsts, append=len(self)) // self._chunk)
        parts = firsts.repeat(n_parts) + ranges(0 * n_parts, n_parts) * self._chunk
        self._chunk_bounds = np.append(parts, len(self))

    def __len__(self) -> int:
        return int(self._ends[-1]) if len(self._ends) else 0

    def empty(self, n_rows: int) -> _Block:
        states: _Block = [np.empty((n_rows, *shape), np.float32) for shape in self._shapes]
        return [*states, np.empty(n_rows, np.int64)] if self._is_labelled else states

    def locate(self, numbers: Indices) -> tuple[Indices, Indices]:
        """Return the index of each token's run, and its position in that run."""
        at, steps = self._within(numbers)
        return self._segments.owners[at], self._segments.positions[at] + steps

    def _within(self, numbers: Indices) -> tuple[Indices, Indices]:
        """Return the index of each token's segment, and its index in that segment."""
        at, segments = np.searchsorted(self._ends, numbers, "right"), self._segments
        return at, numbers - self._ends[at] + segments.stops[at] - segments.starts[at]

    def read(self, bounds: Indices, order: np.random.Generator | None) -> Iterator[_Block]:
        """Yield the vectors of the tokens from `bounds[0]` to `bounds[-1]` of an epoch, in blocks.

        The epoch has the chunks in storage order, or shuffled by the generator `order` if one is
        given. The other `bounds` divide it into windows, and each window's chunks are read in
        storage order.
        """
        firsts, counts = self._chunk_bounds[:-1], np.diff(self._chunk_bounds)
        if order:
            shuffled = order.permutation(len(counts))
            firsts, counts = firsts[shuffled], counts[shuffled]
        ends = np.cumsum(counts)
        firsts = firsts + (bounds[0] - (ends - counts)).clip(0)
        counts = np.diff(ends.clip(bounds[0], bounds[-1]), prepend=bounds[0])
        # Each window is shuffled afterwards, so its chunks are read in storage order, which is
        # fastest.
        chunks = np.lexsort([firsts, np.searchsorted(bounds[1:-1], ends)])
        chunks, activations = chunks[counts[chunks] > 0], self._folder.activations()

        def read(task: Indices) -> list[_Block]:
            numbers = ranges(firsts[task], counts[task])
            at, steps = self._within(numbers)
            places = self._segments.starts[at] + steps
            if self._is_labelled or self._shapes != [(self.width,)]:
                states = [_states_at(activations, *array, places) for array in self._arrays]
                return [[*states, numbers] if self._is_labelled else states]
            # One layer of distinct tokens needs no further copy.
            [(capture, layer)] = self._arrays
            return [
                [part[rows] if part.flags.writeable or len(rows) < len(part) else part]
                for part, rows in read_by_chunk(activations, capture, cast(int, layer), places)
            ]

        n_threads = max(min(N_THREADS, MAX_DISK_THREADS), activations.n_readers)
        step = max(READ_AHEAD_BYTES // (2 * n_threads * self._chunk * self.width * VALUE_BYTES), 1)
        tasks = (chunks[n : n + step] for n in range(0, len(chunks), step))
        return chain.from_iterable(map_ahead(read, tasks, n_threads, 2 * n_threads))


def _by_chunk(segments: Segments, chunk: int) -> Segments:
    """Return the segments cut at the edges of the chunks, and sorted by chunk."""
    firsts = segments.starts // chunk
    counts = (segments.stops - 1) // chunk + 1 - firsts
    edges = ranges(firsts, counts) * chunk
    parts = segments[np.arange(len(counts)).repeat(counts)].cut(edges, edges + chunk)
    return parts[np.argsort(edges, kind="stable")]


def _states_at(
    activations: Activations, capture: Capture, layers: int | list[int], places: Indices
) -> Floats:
    """Return (token, unit) or (token, layer, unit) at `places`, which can repeat in any order."""
    distinct, inverse = np.unique(places, return_inverse=True)
    states = np.empty((len(distinct), np.size(layers), capture.width), np.float32)
    for number, layer in enumerate(np.atleast_1d(layers).tolist()):
        done = 0
        for part, rows in read_by_chunk(activations, capture, layer, distinct):
            states[done : done + len(rows), number], done = part[rows], done + len(rows)
    states = states if np.array_equal(distinct, places) else states[inverse]
    return states.reshape(len(places), *np.shape(layers), capture.width)


class _Stream:
    """A wrapper around an iterator of blocks that hands out any number of their rows."""

    def __init__(self, blocks: Iterator[_Block]) -> None:
        self._blocks = blocks
        self._rest: _Block = [np.empty(0)]

    def fill(self, target: _Block, rows: Indices) -> _Block:
        """Copy the next ``len(rows)`` tokens into those `rows` of `target`, and return it."""
        while len(rows):
            block = self._rest if len(self._rest[0]) else next(self._blocks)
            n = min(len(rows), len(block[0]))
            for into, array in zip(target, block, strict=True):
                into[rows[:n]] = array[:n]
            rows, self._rest = rows[n:], [array[n:] for array in block]
        return target
