"""Scoring attention heads for the behaviours of Elhage et al. (2021) and Olsson et al. (2022)."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from dask.system import CPU_COUNT
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from fcdb.store.layout import Floats, Indices
from fcdb.store.patterns import Patterns
from fcdb.store.selection import Selection
from fcdb.terminal import Reporter

BEHAVIOURS = ("previous_token", "induction", "duplicate_token", "sink")
# The weights of this many tokens are computed at once, so that they stay in the processor's cache.
STRIP_TOKENS = 64
# A thread holds the queries and keys of about this many tokens.
GROUP_TOKENS = 8192
Sums = NDArray[np.float64]


def strip_sums(weights: Floats, token_ids: Indices, first: int) -> tuple[Sums, Indices]:
    """Return each behaviour's summed weight (head, behaviour), and its number of tokens.

    `weights` (head, token, source) are those of a run's tokens from position `first` on.
    """
    _, n_tokens, n_sources = weights.shape
    tokens, sources = first + np.arange(n_tokens)[:, None], np.arange(n_sources)
    is_copy = (token_ids[tokens] == token_ids[:n_sources]) & (sources < tokens)
    follows_copy = np.roll(is_copy, 1, axis=1)  # No copy is last, so none comes round.
    # Position 0 gets most of many heads' weight, whatever its token, so only `sink` counts it.
    wanted = np.stack([sources == tokens - 1, follows_copy, is_copy]) & (sources > 0)
    sums = weights.reshape(len(weights), -1) @ wanted.reshape(3, -1).T.astype(np.float32)
    later = weights[:, int(first == 0) :]
    # What is on no later token is on position 0, or on a sink that the model has learned.
    sink = (1 - later[:, :, 1:].sum(2)).clip(0).sum(1)
    return np.column_stack([sums, sink]), np.append(wanted.any(2).sum(1), later.shape[1])


def head_scores(selection: Selection, blocks: Sequence[int], reporter: Reporter) -> pd.DataFrame:
    """Return the mean score of each head of `blocks`, over the tokens of the selected runs."""
    heads = np.arange(selection.folder.manifest.shape.n_heads)
    sums, counts = np.zeros((len(blocks), len(heads), len(BEHAVIOURS))), np.zeros(len(BEHAVIOURS))

    def of_block(runs: list[Any], block: int) -> tuple[Sums, Indices]:
        patterns, parts = Patterns(selection.activations, block, runs), []
        for number, run in enumerate(runs):
            for first in range(0, run.n_tokens, STRIP_TOKENS):
                weights = patterns.read(number, heads, slice(first, first + STRIP_TOKENS))
                parts.append(strip_sums(weights, run.token_ids, first))
        own_sums, own_counts = zip(*parts, strict=True)
        return np.sum(own_sums, 0, np.float64), np.sum(own_counts, 0)

    with (
        reporter.progress("Scoring heads", int(selection.runs["n_tokens"].sum())) as advance,
        threadpool_limits(1, "blas"),
        ThreadPoolExecutor(CPU_COUNT) as pool,
    ):
        for runs in _groups(selection):
            by_block = list(pool.map(partial(of_block, runs), blocks))
            sums += [own for own, _ in by_block]
            counts += by_block[0][1]
            advance(sum(run.n_tokens for run in runs))
    means = (sums / np.where(counts > 0, counts, np.nan)).reshape(-1, len(BEHAVIOURS))
    rows = pd.MultiIndex.from_product([blocks, heads], names=["layer", "head"]).to_frame(False)
    rows[list(BEHAVIOURS)] = means
    return rows.assign(n_tokens=int(counts[-1]), n_repeats=int(counts[1]))


def _groups(selection: Selection) -> Iterator[list[Any]]:
    """Yield the rows of consecutive runs, with `token_ids`, about `GROUP_TOKENS` at a time."""
    for piece in selection.pieces(1024):
        runs = piece().tokens(["token_ids"])
        for _, group in runs.groupby(runs["n_tokens"].cumsum() // GROUP_TOKENS):
            yield list(group.itertuples())
