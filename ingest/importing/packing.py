"""Copying imported examples into partitions in the stored type, and checking their values."""

import hashlib
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import reduce
from typing import Any

import google_crc32c
import numpy as np
from numpy.typing import NDArray

from fcdb.errors import UsageError
from fcdb.ingest.encoded import EncodedQuery
from fcdb.ingest.importing.source import Example
from fcdb.ingest.placement import MAX_PARTITION_RUNS
from fcdb.queries.cells import comparable
from fcdb.store.bfloat16 import BITS
from fcdb.store.layout import UNKNOWN_TOKEN
from fcdb.store.parquet import OK

NO_STATE_STATUS = "the export has no state for it"
# The bits of infinity in each type. With or without a sign, anything above them is NaN.
_INFINITY = {BITS: 0x7F80, np.dtype("float16"): 0x7C00, np.dtype("float32"): 0x7F80_0000}


def precision_of(values: NDArray[Any]) -> str:
    """Return the name of an example's type. Anything wider than float32 is stored as that."""
    if values.dtype == BITS:
        return "bfloat16"
    return "float16" if values.itemsize == 2 else "float32"


@dataclass
class Pack:
    """The queries of one partition, and their values (layer, token, unit) in the same order."""

    queries: list[EncodedQuery]
    values: NDArray[Any]

    def require_finite(self, layers: list[int]) -> None:
        """Raise UsageError if a value is NaN or infinite, naming its query and layer."""
        values, infinity = self.values, _INFINITY[self.values.dtype]
        signed, unsigned = (values.view(f"{kind}{values.itemsize}") for kind in "iu")
        # Comparing bits needs no temporary array, and is as fast for half precision.
        sign = 1 << (8 * values.itemsize - 1)
        if signed.max(initial=0) < infinity and unsigned.max(initial=0) < (sign | infinity):
            return
        place, layer, unit = np.argwhere(~np.isfinite(_widened(values)).swapaxes(0, 1))[0].tolist()
        for query in self.queries:
            for run in query.runs.values():
                if place < len(run.token_ids):
                    raise UsageError(
                        f"Query {query.id!r} has NaN or infinity at layer {layers[layer]} "
                        f"(position {place}, unit {unit}). Correct it or leave it out. If that is "
                        "padding, give each query an array of its own length."
                    )
                place -= len(run.token_ids)


class Packer:
    """Packs examples into partitions of at most `n_tokens`, and notes what they all have in common.

    `first` is the first example, and `layers` numbers the layers in the examples' order.
    """

    def __init__(self, first: Example, layers: list[int], store_dtype: str, n_tokens: int) -> None:
        self._layers, self._n_tokens = layers, n_tokens
        self._order = None if layers == sorted(layers) else np.argsort(layers)
        self._precision, self._width = precision_of(first.values), first.values.shape[2]
        # bfloat16 stays narrow until it is compressed.
        is_narrow = self._precision == "bfloat16" and store_dtype == "float32"
        self._dtype = BITS if is_narrow else np.dtype(store_dtype)
        self._digest = hashlib.sha256()
        self.has_gaps = False
        """Whether any run lacks some of its tokens."""
        self.has_tokens = True
        """Whether every run has its tokens' ids or texts."""

    @property
    def digest(self) -> str:
        """A digest of the ids, labels, tokens and values that have been packed."""
        return self._digest.hexdigest()[:16]

    def packs(self, examples: Iterable[Example]) -> Iterator[Pack]:
        """Yield partitions. Each example is copied at once, since a generator may reuse memory."""
        queries: list[EncodedQuery] = []
        buffer, used, n_runs = self._buffer(0), 0, 0
        for example in examples:
            length = example.values.shape[1]
            is_full = used + length > buffer.shape[1]
            if is_full or n_runs + len(example.runs) > MAX_PARTITION_RUNS:
                if queries:
                    yield Pack(queries, buffer[:, :used])
                queries, used, n_runs = [], 0, 0
                buffer = self._buffer(max(length, self._n_tokens))
            queries.append(self._add(example, buffer[:, used : used + length]))
            used, n_runs = used + length, n_runs + len(example.runs)
        yield Pack(queries, buffer[:, :used])

    def _buffer(self, n_tokens: int) -> NDArray[Any]:
        return np.empty((len(self._layers), n_tokens, self._width), self._dtype)

    def _add(self, example: Example, target: NDArray[Any]) -> EncodedQuery:
        self._copy(example, target)
        # Equal inputs give equal values, by which a probe keeps duplicates in one fold.
        digest = (
            f"{reduce(google_crc32c.extend, target, 0):08x}{zlib.crc32(target[-1, -1:].data):08x}"
        )
        cells = {name: comparable(cell) for name, cell in example.columns.items()}
        described: list[Any] = [example.id, digest, cells]
        for name, run in example.runs.items():
            is_known = run.token_ids[0] != UNKNOWN_TOKEN or any(run.texts or ())
            self.has_tokens &= is_known
            described += [
                name,
                len(run.token_ids),
                is_known and (run.token_ids, run.texts, run.spans),
                run.columns,
                run.cells,
            ]
        self.has_gaps |= example.has_gaps
        self._digest.update(ascii(described).encode())
        status = OK if example.runs else NO_STATE_STATUS
        return EncodedQuery(str(example.id), example.runs, digest, {}, example.columns, status)

    def _copy(self, example: Example, target: NDArray[Any]) -> None:
        values = example.values if self._order is None else example.values[self._order]
        if (precision := precision_of(values)) != self._precision:
            raise UsageError(
                f"Query {example.id!r} is in {precision}, but the first is in {self._precision}. "
                "Convert them all to one type."
            )
        if values.dtype == self._dtype:
            target[...] = values
            return
        values = _widened(values)
        try:
            with np.errstate(over="raise", under="ignore", invalid="ignore"):
                target[...] = values
        except FloatingPointError:
            largest = np.abs(np.where(np.isfinite(values), values, 0)).max((1, 2))
            remedy = "Use `--store-dtype float32`" if target.itemsize == 2 else "Scale the values"
            layer = sorted(self._layers)[largest.argmax()]
            raise UsageError(
                f"Query {example.id!r} has a value of size {largest.max():.3g} at layer {layer}, "
                f"which overflows {self._dtype}. {remedy}."
            ) from None


def _widened(values: NDArray[Any]) -> NDArray[Any]:
    """Return the bits of bfloat16 as float32, and any other values as they are."""
    return (values.astype(np.uint32) << 16).view(np.float32) if values.dtype == BITS else values
