"""The rows and files of the table `predictions`, which has one file for each partition.

A partition's rows depend only on its own tokens, so its file stays current as the experiment grows.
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
from fcdb.store.locations import Location
from fcdb.store.materialize import Part, write_part
from fcdb.store.parquet import read_table
from fcdb.store.results import provenance_of, records_of, result_file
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


def _stem(partition: int) -> str:
    return f"{partition:019d}"


def store_partition(folder: ExperimentFolder, partition: int, rows: pa.Table, top_k: int) -> None:
    """Commit the rows of all a partition's tokens. The caller must hold the lock."""
    parameters = {
        "batch": _stem(partition),
        "top_k": top_k,
        # In a bucket, a paused writer's file can arrive after its experiment has been replaced.
        "experiment_created": folder.manifest.created,
    }
    part = Part(PREDICTIONS, None, parameters, {}, _stem(partition), uses_activations=False)
    write_part(folder, part, as_frame(rows))


def read_partition(folder: ExperimentFolder, partition: int) -> pa.Table:
    """Return a partition's stored rows, which are in the order of its `RunTokens`."""
    rows = read_table(result_file(folder, PREDICTIONS.name, _stem(partition)))
    return rows.cast(PREDICTIONS.schema)


def with_top_k(rows: pa.Table, top_k: int) -> pa.Table:
    """Return the rows with only the first `top_k` entries of each list."""
    for name in _LISTS:
        cut = pc.list_slice(rows[name], 0, top_k)
        rows = rows.set_column(rows.column_names.index(name), name, cut)
    return rows


def is_outdated(folder: ExperimentFolder, file: Location) -> bool:
    """Return whether a file was made by another method, or for an experiment that was replaced."""
    record = provenance_of(file)
    expected = {
        "method_version": PREDICTIONS.version,
        "experiment_created": folder.manifest.created,
    }
    return record is None or any(record.parameters.get(n) != v for n, v in expected.items())


def _stored(folder: ExperimentFolder, parameter: str) -> dict[int, int]:
    """Return a recorded parameter of each current file, by its partition's number."""
    return {
        int(record.parameters["batch"]): record.parameters[parameter]
        for file, record in records_of(folder, PREDICTIONS.name).items()
        if not is_outdated(folder, file)
    }


def missing_partitions(
    folder: ExperimentFolder, partitions: Sequence[int], top_k: int = 1
) -> list[int]:
    """Return those of `partitions` that have no current file with at least `top_k` top tokens."""
    stored = _stored(folder, "top_k")
    return [number for number in partitions if stored.get(number, 0) < top_k]


def top_k_to_store(folder: ExperimentFolder, top_k: int) -> int:
    """Return `top_k`, or the largest that a stored file has, so that the table's lists agree."""
    return min(max([top_k, *_stored(folder, "top_k").values()]), folder.manifest.shape.n_vocab)


def coverage(folder: ExperimentFolder) -> QueryCoverage | None:
    """Return how many of the stored queries have predictions, or None if all do."""
    if not (missing := missing_partitions(folder, folder.committed())):
        return None
    n_lacking = len(pc.unique(folder.runs(missing, ["query_id"])["query_id"]))
    n_stored = folder.coverage().n_stored
    return QueryCoverage(n_stored - n_lacking, n_stored, is_outgrown=True)
