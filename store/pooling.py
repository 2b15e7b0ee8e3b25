"""Choosing the tokens of each run that a pooled readout covers, and summing or maximising them."""

from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fcdb.store.arrays import Activations
from fcdb.store.layout import MEAN, TEMPLATE, Floats, Indices, in_mean, ranges
from fcdb.store.selection import RunRanges, TokenRanges, positions_by_run
from fcdb.store.shards import map_ahead
from fcdb.store.sites import Capture
from fcdb.store.token_scan import Segments, read_by_chunk


def pooled_ranges(
    runs: pd.DataFrame,
    how: str,
    over: TokenRanges | None,
    segments: Callable[[], Any],
    *,
    skip_first: bool,
) -> RunRanges:
    """Return the ranges of positions to pool in `runs`, for the pooling method `how`.

    They are the tokens in `over` if that is given. Otherwise they are position 0 for "first", and
    those of `mean_positions` for any other method. For those, `segments` is called, and returns a
    column with the list of each run's segment names. Without `skip_first`, they include position 0.
    """
    rows = np.arange(len(runs))
    if over is not None:
        return over.of_runs(runs)
    if how == "first":
        return rows, np.zeros_like(rows), np.ones_like(rows)
    lists = segments()
    if not isinstance(lists, pa.ChunkedArray):
        lists = pa.array(lists, pa.list_(pa.string()))
    lengths = np.asarray(pc.list_value_length(lists), np.int64)
    is_own = np.asarray(pc.not_equal(pc.list_flatten(lists), TEMPLATE).fill_null(True))
    chosen = in_mean(is_own, lengths) if skip_first else is_own
    owners, positions = np.repeat(rows, lengths)[chosen], ranges(0 * lengths, lengths)[chosen]
    is_start = (np.diff(owners, prepend=-1) != 0) | (np.diff(positions, prepend=-1) != 1)
    return owners[is_start], positions[is_start], positions[np.roll(is_start, -1)] + 1


def pooled_positions(
    runs: pd.DataFrame, how: str, over: TokenRanges | None, segments: Callable[[], Any]
) -> list[Indices]:
    """Return the positions of a language model's `pooled_ranges`, as an array for each run."""
    return positions_by_run(pooled_ranges(runs, how, over, segments, skip_first=True), len(runs))


def mean_or_max(
    activations: Activations, capture: Capture, layer: int, how: str, tokens: Segments, n_runs: int
) -> Floats:
    """Return the mean or the maximum (run, unit) of each run's `tokens`, or NaN if it has none.

    Each stored chunk is reduced while it is in the processor's cache. Sums are taken in float64.
    """
    from scipy.sparse import csr_array  # Slow to import, and needed only here.

    places, owners = ranges(tokens.starts, tokens.lengths), np.repeat(tokens.owners, tokens.lengths)

    def reduce_chunks(order: Indices) -> Iterator[tuple[Indices, Floats]]:
        """Yield each chunk's runs and their sums or maxima, for the sorted `places[order]`."""
        done = 0
        for values, rows in read_by_chunk(activations, capture, layer, places[order]):
            in_chunk, done = owners[order[done : done + len(rows)]], done + len(rows)
            by_run = np.argsort(in_chunk, kind="stable")
            runs, firsts = np.unique(in_chunk[by_run], return_index=True)
            if how == MEAN:
                # A sparse product is many times as fast as `np.add.reduceat` along this axis.
                entries = np.ones(len(rows)), rows[by_run], np.append(firsts, len(rows))
                yield runs, csr_array(entries, (len(runs), len(values))) @ values
            else:
                yield runs, np.maximum.reduceat(values[rows[by_run]], firsts)

    order, n_readers = np.argsort(places, kind="stable"), activations.n_readers
    if n_readers == 1:
        reduced = reduce_chunks(order)
    else:  # Over a network, several shards are read at once.
        shards = places[order] // activations.manifest.tilings[capture.axis].shard
        by_shard = np.split(order, np.flatnonzero(np.diff(shards)) + 1)
        lists = map_ahead(lambda some: list(reduce_chunks(some)), by_shard, n_readers, n_readers)
        reduced = chain.from_iterable(lists)
    combine, empty = (np.add, 0.0) if how == MEAN else (np.maximum, -np.inf)
    totals, counts = np.full((n_runs, capture.width), empty), np.bincount(owners, minlength=n_runs)
    for runs, values in reduced if len(places) else ():
        totals[runs] = combine(totals[runs], values)
    totals /= np.where(counts, counts if how == MEAN else 1, np.nan)[:, None]
    return totals.astype(np.float32)
