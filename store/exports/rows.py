"""A selection as labelled rows, a batch at a time: one row for each token, or for each run."""

from collections.abc import Collection, Iterator
from dataclasses import asdict, dataclass
from functools import cached_property
from importlib.metadata import version
from pathlib import PurePosixPath
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fcdb.store.folder import ExperimentFolder
from fcdb.store.gather import Gather
from fcdb.store.labelled import coordinate_name, unit_sizes
from fcdb.store.layout import LAST, VALUE_BYTES, Floats, Indices, ranges
from fcdb.store.locations import Location
from fcdb.store.parquet import read_batches, read_footer, schema
from fcdb.store.plan import columns_of, common_types
from fcdb.store.pooling import pooled_ranges
from fcdb.store.selection import TokenRanges, coordinate_columns
from fcdb.store.sites import Capture
from fcdb.store.token_scan import token_labels, token_lists

BATCH_BYTES = 2**25
BLOCK_QUERIES = 2048
# The tokens' labels are read for about this many tokens at a time.
GROUP_TOKENS = 2**18
RUN_LABELS = schema("query_id:text run:text")
TOKEN_LABELS = schema("position:int token_id:int text:text segment:text span:text")
_FROM_LISTS = TOKEN_LABELS.names[1:]


class Batch(NamedTuple):
    """Consecutive rows of an export, with their labels and activations."""

    labels: pa.Table
    values: NDArray[np.floating[Any]]
    """The activations (layer, row, unit)."""


@dataclass(frozen=True, eq=False)
class Rows:
    """The rows to export, one for each token or run, in the order of the query set.

    It holds only the selection, and `batches` reads the data. `ids` and `runs` are the query ids
    and run names to include, or None for all.
    """

    folder: ExperimentFolder
    capture: Capture
    layers: list[int]
    readout: str | None
    """The readout that gives one row for each run, or None for one row for each token."""
    ids: Collection[str] | None
    runs: Collection[str] | None
    tokens: TokenRanges | None
    """The tokens to write, or with a readout those to pool."""
    reserved: Collection[str]
    """Names that the user's columns must not take."""

    @property
    def is_pooled(self) -> bool:
        """Whether each row pools several tokens, and so has no token columns such as `position`."""
        is_named = self.tokens is None and self.readout in (LAST, *self.folder.manifest.readouts)
        return self.readout is not None and not is_named

    @property
    def layer_names(self) -> list[str]:
        return [f"layer_{layer}" for layer in self.layers]

    @property
    def unit_sizes(self) -> dict[str, int]:
        return unit_sizes(self.folder.manifest, self.capture)

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of the exported values: as stored, or float32 if pooled or decoded now."""
        stored = self.folder.manifest.dtype_of(self.capture)
        is_computed = stored == "int8" or (self.is_pooled and self.capture.axis == "token")
        return np.dtype("float32" if is_computed else stored).newbyteorder("<")

    @cached_property
    def query_labels(self) -> dict[str, pa.Field]:
        """The name and type in the export of each exported column of `queries`, by stored name."""
        folder, manifest = self.folder, self.folder.manifest
        columns = coordinate_columns(folder)
        if self.readout:  # A query's whole text would be too much at each of its tokens.
            footers = [read_footer(file) for file in self._files]
            filled = {name for f in footers for name in f.columns if name not in f.empty}
            columns += [name for name in manifest.sql_only if name in filled]
        taken = {*RUN_LABELS.names, *TOKEN_LABELS.names, *self.layer_names}
        taken.update(field.name.lower() for field in self.own_labels.values())
        fields, types = {}, common_types(self._files)
        for column in columns:
            is_own = column in (*manifest.coordinates, *manifest.sql_only)
            name = column if is_own else coordinate_name(column, self.reserved)
            while name.lower() in taken:
                name = f"query_{name}" if is_own else f"user_{name}"
            taken.add(name.lower())
            fields[column] = pa.field(name, types[column])
        return fields

    @cached_property
    def own_labels(self) -> dict[str, pa.Field]:
        """The name and type in the export of each user's column of `runs` or `tokens`."""
        types = self.folder.run_labels() | ({} if self.is_pooled else self.folder.token_labels())
        reserved = {*self.reserved, *self.layer_names}
        return {c: pa.field(coordinate_name(c, reserved), kind) for c, kind in types.items()}

    @property
    def label_schema(self) -> pa.Schema:
        of_tokens = [] if self.is_pooled else TOKEN_LABELS
        labels = [*self.own_labels.values(), *self.query_labels.values()]
        return pa.schema([*RUN_LABELS, *of_tokens, *labels])

    @property
    def n_rows(self) -> int:
        return self._census[0]

    @property
    def run_names(self) -> list[str]:
        return self._census[1]

    @property
    def labels_with_gaps(self) -> set[str]:
        """The names of the labels that may be NULL in some row."""
        return self._census[2] | {field.name for field in self.own_labels.values()}

    @cached_property
    def n_empty_runs(self) -> int:
        """The number of rows that are NaN because their runs have none of the tokens to pool."""
        if self.readout is None or self.tokens is None:
            return 0
        keys = (runs.select(RUN_LABELS.names).to_pandas() for _, runs in self._blocks())
        return sum(len(runs) - len(np.unique(self.tokens.of_runs(runs)[0])) for runs in keys)

    def provenance(self) -> dict[str, Any]:
        """Return metadata on the export's model, settings and selection, without local paths."""
        manifest = self.folder.manifest
        model = PurePosixPath(manifest.model)  # Format 1 recorded a local model's whole path.
        return {
            "fcdb_version": version("fcdb"),
            "experiment": self.folder.name,
            "model": f"./{model.name}" if model.is_absolute() else manifest.model,
            "revision": manifest.settings.revision,
            "site": self.capture.site,
            "layers": self.layers,
            "readout": self.readout,
            "labels": self._described_labels(),
            "n_rows": self.n_rows,
            "n_empty_runs": self.n_empty_runs,
            "coverage": self.folder.coverage()._asdict(),
            "settings": asdict(manifest.settings),
            "shape": asdict(manifest.shape),
            "created": manifest.created,
            "captured_with": manifest.versions,
        } | ({"origin": asdict(manifest.origin)} if manifest.origin else {})

    def _described_labels(self) -> list[dict[str, str]]:
        """Describe the user's labels that are not of queries, which the rows alone do not show."""
        of_runs = self.folder.run_labels()
        return [
            {
                "name": f.name,
                "table": "runs" if column in of_runs else "tokens",
                "type": str(f.type),
            }
            for column, f in self.own_labels.items()
        ]

    def batches(self) -> Iterator[Batch]:
        """Yield every row once. With a readout, a query's runs are all in one batch."""
        activations = self.folder.activations()
        for queries, runs in self._blocks():
            texts = (cells for cells in queries.columns if pa.types.is_string(cells.type))
            label_bytes = sum(pc.max(pc.binary_length(cells)).as_py() or 0 for cells in texts)
            row_bytes = len(self.layers) * self.capture.width * VALUE_BYTES + label_bytes
            step = max(BATCH_BYTES // row_bytes, 1)
            for group in _whole_queries(runs, step if self.readout else None):
                owners, positions = self._rows_of(group)
                of_tokens = self._token_labels(group, owners, positions)
                if self.readout:
                    grid = np.arange(len(group))[:, None]
                    gather = Gather(activations, self.capture, group.to_pandas(), grid, self.layers)
                    values = self._read_out(gather, group)
                    yield self._batch(queries, group, owners, of_tokens, values)
                    continue
                places = ranges(*(pc.list_flatten(group[f"path_{n}"]) for n in _PATH))
                places = places[_flat(group, owners, positions)]
                for rows in (slice(n, n + step) for n in range(0, len(places), step)):
                    values = activations.take(self.capture, places[rows], self.layers)
                    labels = [cells[rows] for cells in of_tokens]
                    yield self._batch(queries, group, owners[rows], labels, values)

    def _batch(
        self,
        queries: pa.Table,
        runs: pa.Table,
        owners: Indices,
        of_tokens: list[Any],
        values: Floats,
    ) -> Batch:
        runs = runs.select([*RUN_LABELS.names, "query"]).take(owners)
        columns = [*runs.columns[:-1], *of_tokens, *queries.take(runs["query"]).columns[1:]]
        labels = pa.table(columns, names=self.label_schema.names).cast(self.label_schema)
        return Batch(labels, values.astype(self.dtype, order="C", copy=False))

    def _rows_of(self, runs: pa.Table) -> tuple[Indices, Indices]:
        """Return, for each exported row, the index of its run in `runs` and its token position."""
        numbers, lengths = np.arange(len(runs)), runs["n_tokens"].to_numpy()
        if self.readout is None and self.tokens is not None:
            owners, starts, stops = self.tokens.of_runs(runs.select(RUN_LABELS.names).to_pandas())
            return np.repeat(owners, stops - starts), ranges(starts, stops - starts)
        if self.readout is None:
            return np.repeat(numbers, lengths), ranges(0 * lengths, lengths)
        if self.readout == LAST or self.is_pooled:
            return numbers, lengths - 1
        return numbers, runs[f"{self.readout}_position"].to_numpy()

    def _token_labels(self, runs: pa.Table, owners: Indices, positions: Indices) -> list[Any]:
        columns = [*(() if self.is_pooled else _FROM_LISTS), *self.own_labels]
        cells = token_labels(self.folder, runs, owners, positions, columns).values()
        return [*cells] if self.is_pooled else [pa.array(positions), *cells]

    def _read_out(self, gather: Gather, runs: pa.Table) -> Floats:
        readout = str(self.readout)
        if self.capture.axis == "row":
            values = gather.rows(readout)
        elif self.is_pooled:

            def segments() -> Any:
                return token_lists(self.folder, runs, ["segment"])[0]

            skip = self.folder.manifest.skips_first()
            chosen = pooled_ranges(gather.runs, readout, self.tokens, segments, skip_first=skip)
            values = gather.pooled(readout, gather.locate(chosen))
        else:
            values = gather.at_position(readout)
        return values[:, 0].swapaxes(0, 1)

    @cached_property
    def _committed(self) -> pa.Array:
        """The committed partitions, read once so that a concurrent ingest has no effect."""
        return pa.array(self.folder.committed(), pa.int64())

    @cached_property
    def _files(self) -> list[Location]:
        _ = self._committed  # First, so that every committed partition is in these files.
        return self.folder.table_files("queries")

    @cached_property
    def _census(self) -> tuple[int, list[str], set[str]]:
        n_rows, run_names, with_gaps = 0, dict[str, None](), set[str]()
        for queries, runs in self._blocks():
            n_rows += len(self._rows_of(runs)[0])
            run_names |= dict.fromkeys(pc.unique(runs["run"]).to_pylist())
            with_gaps.update(name for name in queries.column_names if queries[name].null_count)
        return n_rows, list(run_names), with_gaps

    def _blocks(self) -> Iterator[tuple[pa.Table, pa.Table]]:
        """Yield (queries, runs) tables in blocks. A run's column `query` is its query's row."""
        wanted = None if self.ids is None else set(self.ids)
        for file in self._files:
            present = [name for name in self.query_labels if name in columns_of(file)]
            columns = ["query_id", "partition", *present]
            for batch in read_batches(file, columns, BLOCK_QUERIES):
                batch = batch.filter(pc.is_in(batch["partition"], self._committed))
                if wanted is not None:
                    is_wanted = [each in wanted for each in batch["query_id"].to_pylist()]
                    batch = batch.filter(pa.array(is_wanted, pa.bool_()))
                if not len(batch):
                    continue
                runs = self._runs_of(batch)
                if len(runs):
                    labels = {
                        field.name: batch[name].cast(field.type)
                        if name in present
                        else pa.nulls(len(batch), field.type)
                        for name, field in self.query_labels.items()
                    }
                    yield pa.table({"query_id": batch["query_id"]} | labels), runs

    def _runs_of(self, queries: pa.RecordBatch) -> pa.Table:
        columns = ["query_id", "run", "partition", "n_tokens", *(f"path_{n}" for n in _PATH)]
        columns += [f"{self.readout}_row"] if self.capture.axis == "row" else []
        if is_named := self.readout not in (None, LAST) and not self.is_pooled:
            columns.append(f"{self.readout}_position")
        partitions = self.folder.partitions_with(pc.unique(queries["partition"]).to_pylist())
        runs = self.folder.runs(partitions, columns, queries["query_id"])
        if is_named:  # A run need not have the span that a study reads.
            runs = runs.filter(pc.field(columns[-1]) >= 0)
        if self.runs is not None:
            runs = runs.filter(pc.field("run").isin(list(self.runs)))
        owners = pc.index_in(runs["query_id"], queries["query_id"])
        return runs.append_column("query", owners).sort_by("query")


_PATH = ("starts", "lengths")


def _flat(runs: pa.Table, owners: Indices, positions: Indices) -> Indices:
    """Return the indices of some tokens in the concatenation of all the tokens of `runs`.

    Each token is given by its run's row number in `owners`, and its position in that run.
    """
    lengths = runs["n_tokens"].to_numpy()
    return np.asarray((np.cumsum(lengths) - lengths)[owners] + positions)


def _whole_queries(runs: pa.Table, max_runs: int | None) -> Iterator[pa.Table]:
    """Yield slices of `runs` with about `GROUP_TOKENS` tokens or `max_runs` runs at most.

    A query's runs are never split between slices.
    """
    lengths = runs["n_tokens"].to_numpy()
    firsts = np.flatnonzero(np.diff(runs["query"].to_numpy(), prepend=-1))
    groups = (np.cumsum(lengths) - lengths)[firsts] // GROUP_TOKENS
    groups += firsts // (max_runs or len(runs))
    starts = firsts[np.flatnonzero(np.diff(groups, prepend=-1))].tolist()
    for start, stop in zip(starts, [*starts[1:], len(runs)], strict=True):
        yield runs[start:stop]
