"""Linear centred kernel alignment (CKA), with the unbiased estimator of HSIC.

CKA is from Kornblith et al. (2019), and the estimator from Song et al. (2012). The usual, biased
one is near 1 for unrelated states whenever there are fewer rows than units.
"""

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations_with_replacement, product
from math import isqrt
from typing import IO

import numpy as np
from numpy.typing import NDArray

from fcdb.store.layout import VALUE_BYTES, Floats
from fcdb.terminal import Reporter

Doubles = NDArray[np.float64]
MIN_ROWS = 4
# The most values that one array of intermediate results holds.
MAX_VALUES = 2**24
# Rows that differ by less than this share of their length differ by rounding alone.
_ROUNDING = 1e-6


@dataclass(frozen=True, eq=False)
class Layer:
    """One layer's (row, unit), in a temporary file, since every pair of layers needs them."""

    file: IO[bytes]
    offset: int
    n_rows: int
    mean: Doubles

    @classmethod
    def write(cls, file: IO[bytes], blocks: Iterable[Floats]) -> "Layer":
        offset, n_rows, total = file.seek(0, 2), 0, np.zeros(1)
        for block in blocks:
            file.write(np.ascontiguousarray(block, np.float32).data)
            n_rows, total = n_rows + len(block), total + block.sum(0, dtype=np.float64)
        return cls(file, offset, n_rows, total / n_rows)

    @property
    def width(self) -> int:
        return len(self.mean)

    def centred(self, start: int, n_rows: int) -> Doubles:
        """Return up to `n_rows` rows, less the mean of all."""
        self.file.seek(self.offset + start * self.width * VALUE_BYTES)
        data = self.file.read(min(n_rows, self.n_rows - start) * self.width * VALUE_BYTES)
        return np.frombuffer(data, np.float32).reshape(-1, self.width) - self.mean

    def blocks(self, n_rows: int) -> Iterator[Doubles]:
        return (self.centred(start, n_rows) for start in range(0, self.n_rows, n_rows))


def linear_cka(
    layers: Iterable[Iterable[Floats]],
    first: Sequence[int],
    second: Sequence[int],
    reporter: Reporter,
) -> Doubles:
    """Return the CKA of each of the `first` layers with each of the `second`, by their numbers.

    A layer is given as blocks of (row, unit), and all have the same rows. The result is NaN for a
    layer whose rows are all alike.
    """
    with tempfile.TemporaryFile() as file:
        kept = [Layer.write(file, blocks) for blocks in layers]
        n, step = kept[0].n_rows, max(MAX_VALUES // 4 // max(x.width for x in kept), 1)
        squares = np.array([np.concatenate([(b * b).sum(1) for b in x.blocks(step)]) for x in kept])
        pairs = {(min(pair), max(pair)) for pair in product(first, second)}
        pairs |= {(i, i) for i in (*first, *second)}
        widths = [kept[i].width * kept[j].width for i, j in pairs]
        cost_by_rows = n * (sum(x.width for x in kept) + len(kept) ** 2) / 2
        if sum(widths) < cost_by_rows and max(widths) <= MAX_VALUES:
            products = _by_units(kept, pairs, step, reporter)
        else:
            products = _by_rows(kept, step, reporter)
    totals = squares.sum(1)
    hsic = (
        products - squares @ squares.T * n / (n - 2) + np.outer(totals, totals) / (n - 1) / (n - 2)
    )
    varies = totals > n * _ROUNDING**2 * np.array([x.mean @ x.mean for x in kept])
    varies &= hsic.diagonal() > 1e-9 * products.diagonal()  # Or else one row alone differs.
    lengths = np.sqrt(np.where(varies, hsic.diagonal(), np.nan))
    return np.asarray((hsic / np.outer(lengths, lengths))[np.ix_(first, second)])


# Both of these return |XᵀY|² for pairs of layers X and Y. Few rows suit one, and many the other.


def _by_rows(layers: list[Layer], step: int, reporter: Reporter) -> Doubles:
    """Sum the products of the layers' Gram matrices, a tile at a time."""
    step = min(step, isqrt(MAX_VALUES // len(layers)))
    tiles = list(combinations_with_replacement(range(0, layers[0].n_rows, step), 2))
    products = np.zeros((len(layers), len(layers)))
    with reporter.progress("Comparing", len(tiles)) as advance:
        for i, j in tiles:
            grams = np.array([(x.centred(i, step) @ x.centred(j, step).T).ravel() for x in layers])
            products += grams @ grams.T * (1 if i == j else 2)
            advance(1)
    return products


def _by_units(
    layers: list[Layer], pairs: set[tuple[int, int]], step: int, reporter: Reporter
) -> Doubles:
    """Sum each pair's cross-covariance over blocks of rows."""
    products = np.zeros((len(layers), len(layers)))
    with reporter.progress("Comparing", len(pairs)) as advance:
        for i, j in pairs:
            blocks = zip(layers[i].blocks(step), layers[j].blocks(step), strict=True)
            cross = sum(x.T @ y for x, y in blocks)
            products[i, j] = products[j, i] = np.vdot(cross, cross)
            advance(1)
    return products
