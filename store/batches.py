"""Training batches: each stored token once, well mixed, from a store that is larger than memory.

A chunk is the smallest unit of reading, so an epoch reads the chunks in a random order. That
stream of tokens is cut into one share for each rank and worker, and a share into windows that fit
the buffer. A window's tokens are dealt to its batches in turn, which separates neighbouring tokens.
"""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Any, NoReturn

import numpy as np

from fcdb.errors import NotApplicableError, UsageError
from fcdb.store.layout import VALUE_BYTES, Floats, Indices, ranges
from fcdb.store.shards import N_THREADS, map_ahead
from fcdb.store.token_scan import TokenScan, read_by_chunk

READ_AHEAD_BYTES = 2**25
# A single thread shuffles the tokens, and cannot keep up with more reading threads than this.
MAX_DISK_THREADS = 4
# With fewer batches in a window, a batch would consist of long stretches of consecutive tokens.
MIN_WINDOW_BATCHES = 4
# The memory that shuffling needs for each token, besides its values.
_INDEX_BYTES = 48
# Tokens are dealt in one order for at least this long. Only a change of order can join neighbours.
_TOKENS_PER_ORDER = 32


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


class Batches:
    """An iterable of training batches, each a float32 array (token, unit).

    Every loop over it starts from the beginning, and yields the same batches in the same order. The
    exception is the first loop after calls of `next`, which continues from where they stopped.
    """

    def __init__(self, scan: TokenScan, options: BatchOptions, coverage: str | None = None) -> None:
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
        self._tokens, self._options = _Tokens(scan), options
        self._bounds = _batch_bounds(scan.n_tokens, options)
        self._started: Iterator[Floats] | None = None
        if data := sys.modules.get("torch.utils.data"):
            data.IterableDataset.register(Batches)

    def __len__(self) -> int:
        return (len(self._bounds) - 1) * self._options.epochs

    def __repr__(self) -> str:
        source = f", from {self.coverage}" if self.coverage else ""
        return f"<{len(self):,} batches of {self._options.size:,} × {self._tokens.width:,}{source}>"

    def __next__(self) -> Floats:
        self._started = self._started or iter(self)
        return next(self._started)

    def __iter__(self) -> Iterator[Floats]:
        if worker := _loader_worker():
            return self._epochs(*worker)
        # As with a generator, a loop goes on from where `next` has got to.
        started, self._started = self._started, None
        return started or self._epochs(0, 1)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_started": None}

    def __getitem__(self, number: object) -> NoReturn:
        raise UsageError(
            "Batches come in order, and cannot be indexed. To give them to a DataLoader, import "
            "torch before you call `batches`."
        )

    def _epochs(self, worker: int, n_workers: int) -> Iterator[Floats]:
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
                yield from (stream.fill(self._empty(size), np.arange(size)) for size in sizes)

    def _mixed(
        self, stream: "_Stream", windows: list[Indices], rng: np.random.Generator
    ) -> Iterator[Floats]:
        """Yield shuffled batches from `stream`. Each window is an array of batch sizes.

        The next window, which is never larger, fills the rows that each batch frees.
        """
        rows = np.arange(windows[0].sum())
        buffer = stream.fill(self._empty(len(rows)), rows)
        for window, following in pairwise([*windows, windows[0][:0]]):
            rows = rows[_dealt(window, rng)]
            refilled = rows[: following.sum()]
            for start, stop in pairwise([0, *np.cumsum(window)]):
                yield buffer[rows[start:stop]]
                stream.fill(buffer, refilled[start:stop])
            rows = refilled

    def _empty(self, n_rows: int) -> Floats:
        return np.empty((n_rows, self._tokens.width), np.float32)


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
    """A reader of a `TokenScan`'s vectors, which can visit the storage chunks in any order."""

    def __init__(self, scan: TokenScan) -> None:
        self._folder, self._capture, self._layer = scan.folder, scan.capture, scan.layer
        self.width, self._chunk = scan.width, scan.folder.manifest.tilings["token"].chunk
        starts, stops = scan.distinct.starts, scan.distinct.stops
        self._ends = np.cumsum(stops - starts)
        self._shifts = stops - self._ends
        """For each segment, what to add to a token's number to get its offset on the token axis."""
        edges = np.arange(0, stops.max(initial=0), self._chunk)
        at = np.searchsorted(stops, edges, "right")
        firsts = np.maximum(edges, starts[at]) - self._shifts[at]
        self._chunk_bounds = np.unique(np.append(firsts, scan.n_tokens))

    def read(self, bounds: Indices, order: np.random.Generator | None) -> Iterator[Floats]:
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

        def read(task: Indices) -> list[Floats]:
            numbers = ranges(firsts[task], counts[task])
            places = numbers + self._shifts[np.searchsorted(self._ends, numbers, "right")]
            parts = read_by_chunk(activations, self._capture, self._layer, places)
            return [
                part[rows] if part.flags.writeable or len(rows) < len(part) else part
                for part, rows in parts
            ]

        n_threads = max(min(N_THREADS, MAX_DISK_THREADS), activations.n_readers)
        step = max(READ_AHEAD_BYTES // (2 * n_threads * self._chunk * self.width * VALUE_BYTES), 1)
        tasks = (chunks[n : n + step] for n in range(0, len(chunks), step))
        return chain.from_iterable(map_ahead(read, tasks, n_threads, 2 * n_threads))


class _Stream:
    """A wrapper around an iterator of arrays (token, unit) that hands out any number of rows."""

    def __init__(self, blocks: Iterator[Floats]) -> None:
        self._blocks, self._rest = blocks, np.empty((0, 0), np.float32)

    def fill(self, target: Floats, rows: Indices) -> Floats:
        """Copy the next ``len(rows)`` vectors into those `rows` of `target`, and return it."""
        while len(rows):
            block = self._rest if len(self._rest) else next(self._blocks)
            n = min(len(rows), len(block))
            target[rows[:n]], rows, self._rest = block[:n], rows[n:], block[n:]
        return target
