"""Finding the queries, runs or tokens that rows of labels refer to.

A cell is one query, run or token. The cells of a level are numbered in the order of the plan's
files, committed or not.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fcdb.errors import NotFoundError, NotStoredError, UsageError
from fcdb.store.folder import ExperimentFolder
from fcdb.store.layout import TEMPLATE, Indices
from fcdb.store.locations import Location
from fcdb.store.parquet import CHARACTER_OFFSETS, TOKEN_LISTS, TOKEN_PREFIX, read_table
from fcdb.store.plan import columns_of, common_types, with_columns
from fcdb.store.spans import Characters, best_spans
from fcdb.store.token_scan import row_numbers

Level = Literal["queries", "runs", "tokens"]
KEYS = ("query_id", "run", "position", "start", "end")
NOTHING_CHANGED = "Nothing was changed."
_LISTS = {column: name for name, column in TOKEN_LISTS.items()}


@dataclass(frozen=True)
class Cells:
    """All the queries, runs or tokens of an experiment, and their stored values."""

    folder: ExperimentFolder
    level: Level

    @classmethod
    def keyed_by(cls, folder: ExperimentFolder, keys: list[str]) -> Self:
        if "position" in keys or "start" in keys:
            return cls(folder, "tokens")
        # Grades need no `run` if each query has one response.
        of_runs = {"run", *folder.run_labels()}.intersection(keys)
        return cls(folder, "runs" if of_runs else "queries")

    @property
    def table(self) -> Literal["queries", "runs"]:
        """The table of the plan that holds this level's columns."""
        return "queries" if self.level == "queries" else "runs"

    @cached_property
    def files(self) -> list[Location]:
        return self.folder.table_files(self.table)

    @cached_property
    def types(self) -> dict[str, pa.DataType]:
        """The type of each of this level's columns, by its name in SQL."""
        types = common_types(self.files)
        lists = {
            TOKEN_LISTS.get(name) or name.removeprefix(TOKEN_PREFIX): kind.value_type
            for name, kind in types.items()
            if name in TOKEN_LISTS or name.startswith(TOKEN_PREFIX)
        }
        if self.level == "tokens":
            return lists
        return {name: kind for name, kind in types.items() if name not in map(self._list, lists)}

    def stored_name(self, column: str) -> str:
        """Return the name in the plan's files of a column of this level."""
        return self._list(column) if self.level == "tokens" else column

    @staticmethod
    def _list(column: str) -> str:
        return _LISTS.get(column, TOKEN_PREFIX + column)

    @cached_property
    def keys_by_file(self) -> list[pa.Table]:
        keys = ["query_id"] if self.level == "queries" else ["query_id", "run", "n_tokens"]
        return [read_table(file, columns=keys) for file in self.files]

    @cached_property
    def keys(self) -> pa.Table:
        """The keys of each row of the plan's files."""
        return pa.concat_tables(self.keys_by_file)

    @cached_property
    def firsts(self) -> Indices:
        """The first cell of each row of the plan's files, and then the number of cells."""
        if self.level != "tokens":
            return np.arange(len(self.keys) + 1)
        return np.append(0, np.cumsum(self.keys["n_tokens"].to_numpy()))

    def values(self, column: str, kind: pa.DataType) -> pa.Array:
        """Return every cell's value in a column, as this type. A new column is all NULL."""
        name, is_listed = self.stored_name(column), self.level == "tokens"
        parts = []
        for file, keys in zip(self.files, self.keys_by_file, strict=True):
            rows = read_table(file, columns=[name]) if name in columns_of(file) else keys
            parts += with_columns(rows, {name: pa.list_(kind) if is_listed else kind})[name].chunks
        flat = [part.flatten() for part in parts] if is_listed else parts
        return pa.chunked_array(flat, kind).combine_chunks()

    def keys_of(self, cells: Indices) -> pa.Table:
        """Return the `query_id` of some cells, and their `run` and `position` if they have them."""
        rows = np.searchsorted(self.firsts, cells, "right") - 1
        keys = self.keys.select(KEYS[: 1 if self.level == "queries" else 2]).take(rows)
        if self.level == "tokens":
            return keys.append_column("position", pa.array(cells - self.firsts[rows]))
        return keys

    def describe(self, cell: int) -> str:
        [keys] = self.keys_of(np.array([cell])).to_pylist()
        return ", ".join(f"{name.removesuffix('_id')} {value!r}" for name, value in keys.items())

    def find(self, labels: pa.Table) -> tuple[Indices, Indices]:
        """Return the cells that rows of `labels` refer to, and the row for each.

        Raise if a row names a query, a run or a token that the experiment lacks.
        """
        rows = self.rows_of(labels)
        if self.level != "tokens":
            return rows, np.arange(len(labels))
        if "start" in labels.column_names:
            return self._covered(labels, rows)
        positions, lengths = labels["position"].to_numpy(), np.diff(self.firsts)[rows]
        if (is_beyond := positions >= lengths).any():
            row = int(is_beyond.argmax())
            raise NotFoundError(
                f"Query {labels['query_id'][row].as_py()!r} has no token at position "
                f"{positions[row]:,}, only {lengths[row]:,} tokens from position 0 "
                f"({is_beyond.sum():,} such rows). Take positions from the table `tokens`, or give "
                f"characters as `start` and `end`. {NOTHING_CHANGED}"
            )
        return self.firsts[rows] + positions, np.arange(len(labels))

    def rows_of(self, labels: pa.Table) -> Indices:
        """Return the row of the plan's files for each row of `labels`."""
        ids, known = labels["query_id"], self.keys["query_id"]
        if "run" in labels.column_names:
            rows = row_numbers(labels, self.keys)
        else:
            rows = np.asarray(pc.index_in(ids, known).fill_null(-1), np.int64)
        if (rows < 0).any():
            raise self._unknown(labels.filter(rows < 0))
        if self.level != "queries" and "run" not in labels.column_names:
            counts = np.bincount(np.asarray(pc.index_in(known, known)))
            if (has_several := counts[rows] > 1).any():
                query_id = ids[int(has_several.argmax())]
                raise UsageError(
                    f"Query {query_id.as_py()!r} has several runs: {self._runs_of(query_id)}. Add "
                    f"a column `run` that says which is labelled. {NOTHING_CHANGED}"
                )
        return rows

    def _runs_of(self, query_id: pa.Scalar) -> str:
        return ", ".join(self.keys.filter(pc.field("query_id") == query_id)["run"].to_pylist())

    def _unknown(self, labels: pa.Table) -> NotFoundError:
        name, planned = self.folder.name, Cells(self.folder, "queries").keys["query_id"]
        ids = labels["query_id"]
        if len(absent := pc.unique(ids.filter(pc.invert(pc.is_in(ids, planned))))):
            fault = (
                f"Experiment {name!r} has no query {absent[0].as_py()!r} ({len(absent):,} unknown "
                f"ids in all). Its ids begin {', '.join(planned[:3].to_pylist())}."
            )
        elif runs := self._runs_of(ids[0]):
            fault = (
                f"Query {ids[0].as_py()!r} has no run {labels['run'][0].as_py()!r}, only {runs}."
            )
        else:
            fault = f"Query {ids[0].as_py()!r} was skipped, so it has no runs or tokens."
        return NotFoundError(f"{fault} Correct or remove those rows. {NOTHING_CHANGED}")

    def _covered(self, labels: pa.Table, rows: Indices) -> tuple[Indices, Indices]:
        """Return the tokens that the labels' spans of characters cover, and each one's span."""
        starts, ends = self._character_offsets(np.unique(rows))
        tokens = np.flatnonzero(starts >= 0)
        owners = np.searchsorted(self.firsts, tokens, "right") - 1
        lengths = np.zeros(len(self.keys), np.int64)
        np.maximum.at(lengths, owners, ends[tokens])
        spans = Characters(labels["start"].to_numpy(), labels["end"].to_numpy())
        is_faulty = (spans.ends <= spans.starts) | (spans.ends > lengths[rows]) & ~self._is_cut[
            rows
        ]
        if is_faulty.any():
            row = int(is_faulty.argmax())
            raise UsageError(
                f"Query {labels['query_id'][row].as_py()!r} has {lengths[rows[row]]:,} characters, "
                f"so it has no span from {spans.starts[row]:,} to {spans.ends[row]:,} "
                f"({is_faulty.sum():,} such rows). Count characters, not bytes, as in "
                f"text[start:end]. {NOTHING_CHANGED}"
            )
        origins = np.cumsum(lengths + 1) - lengths - 1
        token, span = best_spans(
            Characters(*(origins[owners] + offsets[tokens] for offsets in (starts, ends))),
            Characters(*(origins[rows] + offsets.clip(max=lengths[rows]) for offsets in spans)),
        )
        return tokens[token], span

    @cached_property
    def _is_cut(self) -> np.ndarray:
        """For each run, whether `max_tokens` may have cut off the end of its text."""
        limit = self.folder.manifest.settings.max_tokens or np.inf
        return np.asarray(np.diff(self.firsts) >= limit)

    def _character_offsets(self, rows: Indices) -> tuple[Indices, Indices]:
        """Return where every token starts and ends in its text, or -1. `rows` are runs to check."""
        starts, ends = self._stored_offsets
        n_located = np.append(0, np.cumsum(starts >= 0))
        if len(lacking := rows[n_located[self.firsts[rows + 1]] == n_located[self.firsts[rows]]]):
            self._count_characters(lacking, starts, ends)
        return starts, ends

    @cached_property
    def _stored_offsets(self) -> list[Indices]:
        columns = (self.values(name, pa.int64()) for name in CHARACTER_OFFSETS)
        return [np.array(cells.fill_null(-1)) for cells in columns]

    def _count_characters(self, rows: Indices, starts: Indices, ends: Indices) -> None:
        """Fill in the offsets of runs from an earlier release, if their tokens spell their text."""
        pieces, segments = (self.values(name, pa.string()) for name in ("text", "segment"))
        manifest, types = self.folder.manifest, self.folder.query_columns()
        own = [n for n in (*manifest.coordinates, *manifest.sql_only) if types[n] == pa.string()]
        texts = self.folder.queries(["query_id", *own]).set_index("query_id")
        for row in rows.tolist():
            run, query_id = slice(*self.firsts[row : row + 2]), self.keys["query_id"][row].as_py()
            is_own = np.asarray(pc.not_equal(segments[run], TEMPLATE))
            words = pieces[run].filter(is_own).to_pylist()
            spelled = "".join(words)
            # A tokenizer may put a space before the text.
            shifts = [
                shift
                for text in texts.loc[query_id].dropna()
                for shift in (0, int(spelled.startswith(" ")))
                if text and (spelled[shift:].startswith(text) or text.startswith(spelled[shift:]))
            ]
            if not (shifts and spelled) or "\N{REPLACEMENT CHARACTER}" in spelled:
                raise NotStoredError(
                    f"The tokens of query {query_id!r} have no character offsets, and do not spell "
                    f"its text. Label them by `position`. {NOTHING_CHANGED}"
                )
            edges = (np.cumsum([0, *map(len, words)]) - shifts[0]).clip(0)
            starts[run][is_own], ends[run][is_own] = edges[:-1], edges[1:]
