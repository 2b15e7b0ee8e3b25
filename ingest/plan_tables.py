"""Writing a plan part: the Parquet tables of its queries, runs and partitions."""

import re
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from fcdb.ingest.planning import PlannedPartition, place_runs
from fcdb.queries import LabelledQuery
from fcdb.queries.cells import as_text
from fcdb.queries.mapping import ANSWER_ROLES
from fcdb.store.tables import QUERIES, RUNS, table_writer, write_table
from fcdb.studies.forced_completion.encoding import SEGMENTS, SPANS, EncodedQuery

ROWS_AT_ONCE = 2048
_JOINING_SPACE = re.compile(r"^ (?=\S)")
_RESERVED = {*QUERIES.names, "experiment", "_file", "_stored"}


def stored_name(column: str) -> str:
    """A user's column keeps its name, unless fcdb has a column of that name."""
    return f"user_{column}" if column.lower() in _RESERVED or not column else column


def write_plan_part(
    folder: Path,
    queries: Sequence[EncodedQuery],
    planned: Sequence[PlannedPartition],
    vocabulary: list[str],
    first_ordinal: int,
) -> None:
    partition_of = {q.query.id: p.partition.number for p in planned for q in p.queries}
    rows = (
        _query_row(encoded, vocabulary)
        | {"ordinal": ordinal, "partition": partition_of.get(encoded.query.id)}
        for ordinal, encoded in enumerate(queries, start=first_ordinal)
    )
    batches = iter(lambda: list(islice(rows, ROWS_AT_ONCE)), [])
    table = pa.concat_tables(pa.Table.from_pylist(batch, QUERIES) for batch in batches)
    for name, column in _user_columns(queries).items():
        table = table.append_column(name, column)
    write_table(folder / "queries.parquet", table)
    partitions = pa.Table.from_pylist([p.partition.to_row() for p in planned])
    write_table(folder / "partitions.parquet", partitions)
    with table_writer(folder / "runs.parquet", RUNS) as writer:
        pending: list[dict[str, Any]] = []
        for entry in planned:
            pending += _run_rows(entry, vocabulary)
            if len(pending) >= ROWS_AT_ONCE or entry is planned[-1]:
                writer.write_table(pa.Table.from_pylist(pending, RUNS))
                pending = []


def query_cells(query: LabelledQuery) -> dict[str, Any]:
    """The cells of `queries` that come from the query alone, without the user's own columns."""
    row = {name: getattr(query, name) for name in query.__slots__ if name in QUERIES.names}
    # The space that joins an answer to its prompt shows in the tokens, and is no part of the word.
    row |= {name: _JOINING_SPACE.sub("", row[name]) for name in ANSWER_ROLES if row[name]}
    return row | {
        "query_id": query.id,
        "query_group": query.group,
        "statement": query.prompt if query.kind == "statements" else None,
    }


def _query_row(encoded: EncodedQuery, vocabulary: list[str]) -> dict[str, Any]:
    query = encoded.query
    row = query_cells(query)
    for run in ("correct", "incorrect", "control"):
        row[f"{run}_token_id"] = token_id = encoded.first_token(run)
        row[f"{run}_token"] = None if token_id is None else vocabulary[token_id]
    return row | {
        "status": encoded.status,
        "missing_keywords": encoded.missing_keywords,
        "query_hash": encoded.digest,
    }


def _run_rows(entry: PlannedPartition, vocabulary: list[str]) -> list[dict[str, Any]]:
    rows, _ = place_runs(entry.queries, entry.partition.start, entry.attention)
    marks = (
        np.concatenate([branching.stem, tail]).T.tolist()
        for encoded in entry.queries
        for branching in encoded.branchings
        for tail in branching.tails.values()
    )
    for row, (token_ids, segments, spans) in zip(rows, marks, strict=True):
        row["partition"] = entry.partition.number
        row["texts"] = [vocabulary[token_id] for token_id in token_ids]
        row["segments"] = [SEGMENTS[segment] for segment in segments]
        row["spans"] = [SPANS[span] for span in spans]
    return rows


def _user_columns(queries: Sequence[EncodedQuery]) -> dict[str, pa.Array]:
    columns: dict[str, pa.Array] = {}
    for name in dict.fromkeys(name for encoded in queries for name in encoded.query.extras):
        values = [encoded.query.extras.get(name) for encoded in queries]
        unique = stored_name(name)
        while unique.lower() in map(str.lower, columns):
            unique += "_"
        if any(value is not None for value in values):
            columns[unique] = _column(values)
    return columns


def _column(values: list[Any]) -> pa.Array:
    """Numbers and truth values keep their type. The rest is text, which joins with any type."""
    kinds = {type(value) for value in values if value is not None}
    fits = all(abs(value) < 2**53 for value in values if type(value) is int)
    if kinds == {bool} or (kinds <= {int, float} and fits):
        return pa.array(values)
    return pa.array([None if value is None else as_text(value) for value in values], pa.string())
