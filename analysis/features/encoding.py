"""Running an SAE over a scan of tokens, in memory that does not grow with their number."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray
from scipy import sparse

from fcdb.analysis.features.sae import Sae
from fcdb.analysis.scheduling import Workers
from fcdb.store.layout import ranges
from fcdb.store.token_scan import Piece, TokenScan

# A task's result holds about this many features at most, even if every one is active.
TASK_VALUES = 2**21
ROWS_AT_ONCE = 2**19

Append = Callable[[pd.DataFrame], None]
Doubles = NDArray[np.float64]


@dataclass(frozen=True)
class _Encoded:
    piece: Piece
    features: sparse.csr_array
    n_uses: NDArray[np.int64]
    """How many runs have each token."""
    n_later_uses: NDArray[np.int64]
    """The same, but 0 at position 0."""
    sums: Doubles | None
    """By unit, over the later uses: the targets, their squares and the squared errors."""


class Totals:
    """Sums over every run's tokens, from which an SAE's statistics follow."""

    def __init__(self, sae: Sae) -> None:
        self.n_tokens = self._n_later = self._n_active_later = 0
        self._sums = np.zeros((3, sae.width))
        self._n_active, self._sum, self._max = np.zeros((3, sae.n_features))
        self._max -= np.inf

    def add(self, encoded: _Encoded) -> None:
        features, counts = encoded.features, np.diff(encoded.features.indptr)
        self.n_tokens += int(encoded.n_uses.sum())
        self._n_later += int(encoded.n_later_uses.sum())
        self._n_active_later += int(counts @ encoded.n_later_uses)
        if encoded.sums is not None:
            self._sums += encoded.sums
        uses, values = np.repeat(encoded.n_uses, counts), features.data.astype(np.float64)
        self._n_active += np.bincount(features.indices, uses, len(self._n_active))
        self._sum += np.bincount(features.indices, uses * values, len(self._sum))
        np.maximum.at(self._max, features.indices, values)

    def summary(self) -> dict[str, Any]:
        """Return the figures of `saes`. The FVU and L0 leave out position 0."""
        total, squares, errors = self._sums
        variance = (squares - total**2 / max(self._n_later, 1)).sum()
        varies = variance > 1e-12 * squares.sum()
        return {
            "n_tokens": self.n_tokens,
            "fvu": errors.sum() / variance if varies else None,
            "l0": self._n_active_later / self._n_later if self._n_later else None,
            "n_dead": int((self._n_active == 0).sum()),
        }

    def by_feature(self, sae: Sae) -> Iterator[pd.DataFrame]:
        """Yield the rows of `sae_features`, a few at a time."""
        step = max(ROWS_AT_ONCE // sae.width, 1)
        for start in range(0, sae.n_features, step):
            some = slice(start, start + step)
            n_active, decoder = self._n_active[some], sae.decoder[some] / sae.input_scale
            if_alive = np.where(n_active > 0, 1, np.nan)
            yield pd.DataFrame(
                {
                    "feature": start + np.arange(len(decoder)),
                    "n_active": n_active.astype(np.int64),
                    "mean_value": self._sum[some] / (n_active * if_alive),
                    "max_value": self._max[some] * if_alive,
                    "direction": list(decoder),
                }
            )


def write_features(
    sae: Sae,
    name: str,
    scan: TokenScan,
    target_layer: int | None,
    pool: Workers,
    append: Append,
    advance: Callable[[int], None],
) -> Totals:
    """Append a row for each active feature at each run's tokens. A shared token is encoded once.

    The SAE's output is compared with the states at `target_layer`, unless that is None.
    """
    totals, waiting = Totals(sae), list[pa.Table]()

    def flush() -> None:
        if waiting:
            append(pa.concat_tables(waiting).to_pandas(types_mapper=pd.ArrowDtype))
            waiting.clear()

    max_tokens = max(TASK_VALUES // max(sae.k or sae.n_features, sae.width), sae.step)
    tasks = (partial(_encode, piece, target_layer) for piece in _pieces(scan, max_tokens))
    for wave in pool.waves_sharing(sae, tasks):
        for encoded in wave:
            totals.add(encoded)
            for rows in _rows(encoded, name):
                waiting.append(rows)
                if sum(map(len, waiting)) >= ROWS_AT_ONCE:
                    flush()
            advance(len(encoded.piece))
        del wave, encoded  # They would stay in memory beside the next wave.
    flush()
    return totals


def _pieces(scan: TokenScan, max_tokens: int) -> Iterator[Piece]:
    """Yield the scan's pieces, cut below the size of a chunk if a wide SAE needs that."""
    for piece in scan.pieces(max_tokens):
        places = piece.places
        for start in range(0, len(places), max_tokens):
            some = places[start : start + max_tokens]
            yield replace(piece, segments=piece.segments.cut(some[0], some[-1] + 1))


def _encode(piece: Piece, target_layer: int | None, sae: Sae) -> _Encoded:
    states = piece.read()
    features, output = sae.run(states)
    n_uses, n_later = np.zeros((2, len(states)), np.int64)
    for uses in piece.uses():
        n_uses += np.bincount(uses["row"], minlength=len(states))
        n_later += np.bincount(uses["row"][uses["position"] > 0], minlength=len(states))
    if target_layer is None:
        return _Encoded(piece, features, n_uses, n_later, None)
    if target_layer != piece.layer:
        states = replace(piece, layer=target_layer).read()
    target = sae.as_trained(states).astype(np.float64)
    sums = np.stack([n_later @ target, n_later @ target**2, n_later @ (output - target) ** 2])
    return _Encoded(piece, features, n_uses, n_later, sums)


def _rows(encoded: _Encoded, name: str) -> Iterator[pa.Table]:
    """Yield the rows of `features` in bounded batches, however many runs share a token."""
    features = encoded.features
    for uses in encoded.piece.uses():
        rows = uses.pop("row").to_numpy()
        labels = pa.Table.from_pandas(uses, preserve_index=False, nthreads=1)
        starts, counts = features.indptr[rows], np.diff(features.indptr)[rows]
        ends = np.flatnonzero(np.diff(np.cumsum(counts) // ROWS_AT_ONCE)) + 1
        for batch in np.split(np.arange(len(rows)), ends):
            entries = ranges(starts[batch], counts[batch])
            yield (
                labels.take(np.repeat(batch, counts[batch]))
                .append_column("sae", pa.repeat(name, len(entries)))
                .append_column("feature", pa.array(features.indices[entries], pa.int64()))
                .append_column("value", pa.array(features.data[entries]))
            )
