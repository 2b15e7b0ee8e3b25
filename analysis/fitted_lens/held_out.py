"""Splitting an experiment's tokens, so that a fit is judged on text that it has not seen."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fcdb.errors import NotApplicableError
from fcdb.store.layout import Indices, ranges
from fcdb.store.token_scan import Segments, TokenScan, token_lists

TUNING_SHARE = 0.1
# A sample starts this many times too large, since some of its tokens will have been seen.
OVERSAMPLING = 4
RUNS_AT_ONCE = 4096


def split_queries(scan: TokenScan, held_out: float, seed: int) -> list[TokenScan]:
    """Return the tokens of the queries that fit, that choose the penalty, and that test."""
    ids = np.asarray(pc.dictionary_encode(scan.runs["query_id"].combine_chunks()).indices)
    queries, owners = np.unique(ids[scan.segments.owners], return_inverse=True)
    if (n_queries := len(queries)) < 3:
        raise NotApplicableError(
            f"A lens needs at least 3 queries of two tokens or more, to fit, tune and test it, but "
            f"there are {n_queries}. Ingest more, or cut a long text into several."
        )
    n_test = min(max(round(held_out * n_queries), 1), n_queries - 2)
    n_tuning = max(round(TUNING_SHARE * (n_queries - n_test)), 1)
    parts = np.repeat([0, 1, 2], [n_queries - n_tuning - n_test, n_tuning, n_test])
    part_of = np.random.default_rng(seed).permutation(parts)[owners]
    return [replace(scan, segments=scan.segments[np.flatnonzero(part_of == n)]) for n in range(3)]


def unseen_sample(scan: TokenScan, seen: Sequence[TokenScan], max_tokens: int) -> Segments:
    """Return a sample of tokens whose text so far begins no run in `seen`.

    A state depends only on that text, so a shared header or a duplicate would have the same one.
    """
    candidates = scan.sample(OVERSAMPLING * max_tokens)
    runs, owners = np.unique(candidates.owners, return_inverse=True)
    hashes, starts = _prefix_hashes(scan, runs)
    hashes, is_new = hashes[starts[owners] + candidates.positions], np.ones(len(owners), bool)
    runs = np.unique(np.concatenate([other.segments.owners for other in seen]))
    for start in range(0, len(runs), RUNS_AT_ONCE):
        is_new &= ~np.isin(hashes, _prefix_hashes(scan, runs[start : start + RUNS_AT_ONCE])[0])
    if not is_new.any():
        raise NotApplicableError(
            "The held-out queries only repeat the others, so they cannot test a lens. Ingest more "
            "varied texts."
        )
    chosen = np.random.default_rng(0).permutation(np.flatnonzero(is_new))[:max_tokens]
    return candidates[np.sort(chosen)]


def _prefix_hashes(scan: TokenScan, runs: Indices) -> tuple[NDArray[np.uint64], Indices]:
    """Return a hash of every prefix of some runs, end to end, and where each run's begin."""
    lists: pa.ChunkedArray = token_lists(scan.folder, scan.runs.take(runs), ["token_id"])[0]
    lengths = np.asarray(pc.list_value_length(lists), np.int64)
    tokens = np.asarray(pc.list_flatten(lists), np.int64)
    sums = np.cumsum(pd.util.hash_array(ranges(0 * lengths, lengths) << 32 | tokens))
    starts = np.cumsum(lengths) - lengths
    return sums - np.repeat(np.append(np.uint64(0), sums)[starts], lengths), starts
