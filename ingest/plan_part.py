"""A plan part: the Parquet tables of the queries, runs and partitions that one ingest adds."""

import pickle
import re
import tempfile
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow as pa

from fcdb.ingest.encoded import EncodedQuery
from fcdb.ingest.placement import PlacedPartition
from fcdb.queries.column_types import Kind, column_type, kind_of, stored_value
from fcdb.store.layout import Partition
from fcdb.store.manifest import Manifest
from fcdb.store.parquet import (
    CHARACTER_OFFSETS,
    PARTITIONS,
    QUERIES,
    RUNS,
    TOKEN_LISTS,
    TOKEN_PREFIX,
    schema,
    table_writer,
    write_table,
)
from fcdb.store.plan import readout_columns

# Beyond this, the tokenised queries wait in a temporary file.
MAX_BYTES_IN_MEMORY = 2**24
_ADDED_BY_VIEWS = ("experiment", "_file", "_stored")

_OF_TOKENS = {"run", "position", "stored_run", *TOKEN_LISTS.values(), *CHARACTER_OFFSETS}
_OF_READOUTS = re.compile(r"(last|mean)_(row|pair_start)")


def stored_name(column: str, study_columns: pa.Schema) -> str:
    """Return a user column's name in `queries`, with the prefix `user_` if fcdb uses the name."""
    is_taken = column.lower() in (*QUERIES.names, *study_columns.names, *_ADDED_BY_VIEWS)
    return f"user_{column}" if is_taken or not column else column


def stored_list_name(label: str, study_columns: pa.Schema) -> str:
    """Return the column of `runs.parquet` that holds one of the user's labels of tokens."""
    of_runs = {*RUNS.names} - {*TOKEN_LISTS}
    if label.lower() in _OF_TOKENS | of_runs or _OF_READOUTS.fullmatch(label.lower()):
        label = f"user_{label}"
    return TOKEN_PREFIX + stored_name(label, study_columns)


class PlanPart:
    """The tokenised queries that one ingest adds to an experiment, with their partitions.

    The queries wait in a temporary file until `write` stores them as tables. `first_ordinal` is the
    number of queries that the experiment has already, and `stored_types` has their columns' types.
    """

    def __init__(
        self, study_columns: pa.Schema, first_ordinal: int, stored_types: Mapping[str, pa.DataType]
    ) -> None:
        self._study_columns, self._first_ordinal = study_columns, first_ordinal
        self._stored_types = stored_types
        self._spool = tempfile.SpooledTemporaryFile(MAX_BYTES_IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self._spool.close)
        self._n_windows = 0
        self._kinds: dict[str, set[Kind]] = {}
        self._label_kinds: dict[str, set[Kind]] = {}
        self._listed_labels: set[str] = set()
        self.n_queries = self.n_runs = 0
        self.adds_runs = False
        """Whether any of the runs belong to a query of an earlier part."""
        self.partitions: list[Partition] = []

    def add(self, queries: Sequence[EncodedQuery], placed: Sequence[PlacedPartition]) -> None:
        """Add a batch of new queries, with the partitions to which their runs were assigned."""
        pickle.dump((queries, [run for entry in placed for run in entry.runs]), self._spool)
        self._n_windows += 1
        self.n_queries += sum(not query.stored for query in queries)
        self.n_runs += sum(len(query.runs) for query in queries)
        self.adds_runs |= any(query.stored for query in queries)
        self.partitions += [entry.partition for entry in placed]
        for name, value in (cell for query in queries for cell in query.columns.items()):
            kinds = self._kinds.setdefault(name, set())
            if value is not None:
                kinds.add(kind_of(value))
        for run in (run for query in queries for run in query.runs.values()):
            for name, cells in run.columns.items():
                if name not in CHARACTER_OFFSETS:
                    self._note_label(name, cells)

    def _note_label(self, name: str, cells: list[Any]) -> None:
        if isinstance(cells[0], list):
            self._listed_labels.add(name)
            cells = list(chain.from_iterable(cells))
        kinds = self._label_kinds.setdefault(name, set())
        if "text" not in kinds:
            kinds.update(kind_of(cell) for cell in cells if cell is not None)

    def token_labels(self) -> dict[str, pa.Field]:
        """Return the stored name and type of each label of tokens that has a value."""
        fields = {}
        for name, kinds in self._label_kinds.items():
            if (kind := column_type(kinds, None)) is not None:
                kind = pa.list_(kind) if name in self._listed_labels else kind
                fields[name] = pa.field(stored_list_name(name, self._study_columns), pa.list_(kind))
        return fields

    def windows(self) -> Iterator[tuple[list[EncodedQuery], list[dict[str, Any]]]]:
        """Yield each batch that was passed to `add`: its queries, and their rows of `runs`."""
        self._spool.seek(0)
        for _ in range(self._n_windows):
            yield pickle.load(self._spool)  # Safe: no one else can write this file.

    def user_columns(self) -> dict[str, pa.Field]:
        """Return the stored name and type of each of the user's columns that has a value."""
        fields: dict[str, pa.Field] = {}
        taken: set[str] = set()
        for name, kinds in self._kinds.items():
            unique = stored_name(name, self._study_columns)
            while unique.lower() in taken:
                unique += "_"
            if (kind := column_type(kinds, self._stored_types.get(unique))) is not None:
                fields[name] = pa.field(unique, kind)
                taken.add(unique.lower())
        return fields

    def numbers_kept_as_text(self) -> list[str]:
        """Return the numeric columns that stay text because the experiment stores them as text."""
        return [
            name
            for name, field in self.user_columns().items()
            if field.type != column_type(self._kinds[name], None) and field.type == pa.string()
        ]

    def write(
        self,
        folder: Path,
        manifest: Manifest,
        vocabulary: list[str],
        complete: Callable[[EncodedQuery], None],
        run_columns: Sequence[pa.Field] = (),
    ) -> None:
        """Write the tables `queries`, `runs` and `partitions` to `folder`, as Parquet files.

        `complete` is first called on each query, to fill in its provisional tokens. `vocabulary`
        has the text of each token id, and `run_columns` are those of the runs' `cells`.
        """
        users, (query_id, *others) = self.user_columns(), QUERIES
        of_queries = pa.schema([query_id, *self._study_columns, *others, *users.values()])
        offsets = readout_columns(manifest.readouts, manifest.row_readouts)
        of_runs = pa.schema([*RUNS, *schema(" ".join(f"{name}:int" for name in offsets))])
        characters = [pa.field(TOKEN_PREFIX + n, pa.list_(pa.int32())) for n in CHARACTER_OFFSETS]
        labels = self.token_labels()
        of_runs = pa.schema([*of_runs, *characters, *labels.values(), *run_columns])
        if not self.n_queries:  # Two parts with equal files of queries would look like copies.
            of_queries = of_queries.with_metadata({"partition": str(self.partitions[0].number)})
        ordinal = self._first_ordinal
        with (
            table_writer(folder / "queries.parquet", of_queries) as query_writer,
            table_writer(folder / "runs.parquet", of_runs) as run_writer,
        ):
            for queries, runs in self.windows():
                partition_of, rows = {run["query_id"]: run["partition"] for run in runs}, []
                for query in (query for query in queries if not query.stored):
                    complete(query)
                    places = {"ordinal": ordinal, "partition": partition_of.get(query.id)}
                    rows.append(_query_row(query, users) | places)
                    ordinal += 1
                query_writer.write_table(pa.Table.from_pylist(rows, of_queries))
                _add_tokens(runs, {query.id: query for query in queries}, vocabulary, labels)
                if runs:
                    run_writer.write_table(pa.Table.from_pylist(runs, of_runs))
        partitions = [partition.to_row() for partition in self.partitions]
        write_table(folder / "partitions.parquet", pa.Table.from_pylist(partitions, PARTITIONS))


def _query_row(query: EncodedQuery, users: dict[str, pa.Field]) -> dict[str, Any]:
    row = {"query_id": query.id, "status": query.status, "query_hash": query.digest}
    own = {
        users[name].name: stored_value(value, users[name].type)
        for name, value in query.columns.items()
        if value is not None and name in users
    }
    return row | {"n_truncated": query.n_truncated} | query.cells | query.derived | own


def _add_tokens(
    runs: list[dict[str, Any]],
    queries: dict[str, EncodedQuery],
    vocabulary: list[str],
    labels: dict[str, pa.Field],
) -> None:
    for row in runs:
        run = queries[row["query_id"]].runs[row["run"]]
        row |= {"token_ids": run.token_ids, "segments": run.segments, "spans": run.spans}
        row["texts"] = run.texts or [vocabulary[token_id] for token_id in run.token_ids]
        row |= run.cells or {}
        gap = [None] * len(run.token_ids)
        for name in CHARACTER_OFFSETS:
            row[TOKEN_PREFIX + name] = run.columns.get(name, gap)
        for name, field in labels.items():
            row[field.name] = _stored_cells(run.columns.get(name, gap), field.type.value_type)


def _stored_cells(cells: list[Any], kind: pa.DataType) -> list[Any]:
    if pa.types.is_list(kind):
        inner = kind.value_type
        return [cell and _stored_cells(cell, inner) for cell in cells]
    # Converting a cell takes much longer than finding that none needs it.
    plain = {pa.string(): str, pa.int64(): int, pa.bool_(): bool}.get(kind, float)
    if {*map(type, cells)} <= {plain, type(None)}:
        return cells
    return [None if cell is None else stored_value(cell, kind) for cell in cells]
