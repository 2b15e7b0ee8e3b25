"""The rows and files of the table `predictions`, which has one file for each partition.

Everything that fills the table builds its rows with `prediction_rows`, and calls `store_partition`.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fcdb.analysis.predictions.distributions import Records
from fcdb.analysis.predictions.tables import PREDICTIONS
from fcdb.analysis.predictions.tokens import RunTokens, as_frame
from fcdb.store.folder import ExperimentFolder
from fcdb.store.layout import Indices
from fcdb.store.partition_tables import coverage_without, stored_parameter, write_partition
from fcdb.store.tables import QueryCoverage

_LISTS = ("top_token_ids", "top_texts", "top_logprobs")


def prediction_rows(
    tokens: RunTokens, rows: Indices, records: Records, sources: Indices, vocabulary: pa.Array
) -> pa.Table:
    """Return the table's rows for the tokens `rows`, from records of `prediction_type`.

    `sources` has the index in `records` for each of `rows`, or -1 at position 0. `vocabulary` has
    the text of each token id.
    """
    top_ids = records["top_token_ids"]
    offsets = pa.array(np.arange(len(records) + 1) * top_ids.shape[1], pa.int32())
    entries = top_ids.ravel(), vocabulary.take(top_ids.ravel()), records["top_logprobs"].ravel()
    values = {name: pa.array(records[name]) for name in ("logprob", "rank", "entropy")}
    for name, flat in zip(_LISTS, entries, strict=True):
        values[name] = pa.ListArray.from_arrays(offsets, flat)
    return tokens.table(rows, values, sources).cast(PREDICTIONS.schema)


def store_partition(folder: ExperimentFolder, partition: int, rows: pa.Table, top_k: int) -> None:
    """Commit the rows of all a partition's tokens. The caller must hold the lock."""
    write_partition(folder, PREDICTIONS, partition, as_frame(rows), {"top_k": top_k})


def with_top_k(rows: pa.Table, top_k: int) -> pa.Table:
    """Return the rows with only the first `top_k` entries of each list."""
    for name in _LISTS:
        cut = pc.list_slice(rows[name], 0, top_k)
        rows = rows.set_column(rows.column_names.index(name), name, cut)
    return rows


def missing_partitions(
    folder: ExperimentFolder, partitions: Sequence[int], top_k: int = 1
) -> list[int]:
    """Return those of `partitions` that have no current file with at least `top_k` top tokens."""
    stored = stored_parameter(folder, PREDICTIONS, "top_k")
    return [number for number in partitions if stored.get(number, 0) < top_k]


def top_k_to_store(folder: ExperimentFolder, top_k: int) -> int:
    """Return `top_k`, or the largest that a stored file has, so that the table's lists agree."""
    stored: dict[int, int] = stored_parameter(folder, PREDICTIONS, "top_k")
    return min(max([top_k, *stored.values()]), folder.manifest.shape.n_vocab)


def coverage(folder: ExperimentFolder) -> QueryCoverage | None:
    """Return how many of the stored queries have predictions, or None if all do."""
    return coverage_without(folder, missing_partitions(folder, folder.committed()))
