"""A column's value at every token of a scan, held compactly so that batches can look it up."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fcdb.errors import UsageError
from fcdb.store.layout import Indices
from fcdb.store.token_scan import TokenScan, row_numbers


@dataclass(frozen=True, eq=False)
class Label:
    """The values of one column, for each run of a scan or for each of its tokens."""

    values: NDArray[Any]
    """Numbers, or for a column of text, indices into `texts`."""
    texts: NDArray[Any] | None
    """The distinct texts, of which the last is None."""
    origins: Indices
    """For each run, the index in `values` of its one value, or of its position 0."""
    is_of_tokens: bool

    @classmethod
    def read(cls, scan: TokenScan, name: str, cells: pa.RecordBatchReader) -> Self:
        """Collect `cells`, which has `query_id`, `run`, `value` and perhaps `position`."""
        segments, n_runs, kind = scan.segments, len(scan.runs), cells.schema.field("value").type
        is_of_tokens = "position" in cells.schema.names
        # Each run has the slots for its positions from `firsts` up to `stops`.
        firsts, stops = np.zeros(n_runs, np.int64), np.zeros(n_runs, np.int64)
        if is_of_tokens:
            np.maximum.at(stops, segments.owners, segments.positions + segments.lengths)
            firsts += stops
            np.minimum.at(firsts, segments.owners, segments.positions)
        else:
            stops[segments.owners] = 1
        origins, n_slots = np.cumsum(stops - firsts) - stops, (stops - firsts).sum()
        dtype = _number_type(kind)
        values, is_set = np.zeros(n_slots, dtype or np.int32), np.zeros(n_slots, bool)
        known, n_rows = pa.array([], pa.string()), 0
        for batch in cells:
            rows = pa.table(batch)
            owners = row_numbers(rows, scan.runs)
            positions = rows["position"].to_numpy() if is_of_tokens else np.zeros_like(owners)
            is_used = (owners >= 0) & (firsts[owners] <= positions) & (positions < stops[owners])
            slots, column = (origins[owners] + positions)[is_used], rows["value"].filter(is_used)
            if dtype is None:
                column = column.cast(pa.string())
                new = pc.unique(column.filter(pc.invert(pc.is_in(column, known)))).drop_null()
                known = pa.concat_arrays([known, new])
                column = pc.index_in(column, known).fill_null(-1)
            elif column.null_count or values.dtype == np.float64:
                values = values.astype(np.float64, copy=False)
                column = column.cast(pa.float64(), safe=False)
            values[slots], is_set[slots], n_rows = column.to_numpy(), True, n_rows + len(slots)
        if n_rows > is_set.sum():
            raise UsageError(
                f"Column {name!r} has several values for one {'token' if is_of_tokens else 'run'}, "
                "as for several layers. Save a table that has one."
            )
        texts = None if dtype else np.array([*known.to_pylist(), None], object)
        return cls(values, texts, origins, is_of_tokens)

    def at(self, owners: Indices, positions: Indices) -> NDArray[Any]:
        """Return the values of the tokens at `positions` in the runs whose indices are `owners`."""
        found = self.values[self.origins[owners] + (positions if self.is_of_tokens else 0)]
        return np.asarray(found if self.texts is None else self.texts[found])


def _number_type(kind: pa.DataType) -> type | None:
    """Return the NumPy type for a column that has no gaps, or None if it is read as text."""
    if pa.types.is_boolean(kind):
        return np.bool_
    if pa.types.is_integer(kind):
        return np.int64
    return np.float64 if pa.types.is_floating(kind) or pa.types.is_decimal(kind) else None
