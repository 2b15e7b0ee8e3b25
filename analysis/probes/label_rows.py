"""Finding the runs or tokens that a column labels, and reading their states."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from typing import Any

import pandas as pd
import pyarrow as pa

from fcdb.analysis.hints import StudyHints, hints_for
from fcdb.errors import NotApplicableError, NotFoundError, UsageError
from fcdb.store.catalog import Condition, session
from fcdb.store.folder import ExperimentFolder
from fcdb.store.labelled import readout_capture
from fcdb.store.results import is_saved, result_tables
from fcdb.store.selection import TokenRanges
from fcdb.store.sites import Capture
from fcdb.store.token_scan import token_capture
from fcdb.store.view import View

EVERY_TOKEN = "all"
NO_SPAN = "none"
# The columns of a probe's rows that hold the values of its baseline columns begin with this.
BASELINE_PREFIX = "baseline:"
# Likewise for those that hold the first tokens of a query's answers.
ANSWER_PREFIX = "answer:"
_PLAN_TABLES = ("queries", "runs", "tokens")
_KEYS = ("query_id", "run", "position")
# If the SQL said "label", every probe would seem to have read a user's column of that name.
_LABEL = "_label"
_RUN = ["query_id", "run"]


@dataclass(frozen=True, eq=False)
class LabelledRows:
    """The runs or tokens that a probe uses, with their labels and how to read their states.

    `readout` chooses each run's state, or is "all" if each token is a row. `over` has the tokens to
    pool, and `notes` tells the user which rows were left out.
    """

    frame: pd.DataFrame
    """`query_id`, `run`, the `position` that is read, a `label` that is a number or a text, and
    columns whose names begin with `link_`. Rows that share a link are not independent."""
    view: View
    readout: str
    over: TokenRanges | None
    notes: list[str]

    @property
    def capture(self) -> Capture:
        """The description of the stored array that holds the rows' states."""
        manifest, site = self.view.folder.manifest, self.view.site
        if self.readout == EVERY_TOKEN:
            return token_capture(manifest, site)
        return readout_capture(manifest, self.readout, site, is_pooled=self.over is not None)


@dataclass(frozen=True)
class _Column:
    """A column of one of an experiment's tables, which can label or group a probe's rows."""

    table: str
    name: str
    keys: dict[str, str]
    """The SQL for each of `_KEYS` that the column's table has."""
    is_number: bool
    is_verbatim: bool = False
    """Whether `value` gives the cells as they are stored."""

    def value(self, row: str) -> str:
        """Return SQL for the column's value in the table alias `row`. Empty cells are NULL."""
        cell = f"{row}.{_quoted(self.name)}"
        if self.is_verbatim:
            return cell
        if (self.table, self.name) == ("tokens", "span"):
            cell = f"coalesce({cell}, '{NO_SPAN}')"
        if self.is_number:
            return f"CASE WHEN isfinite({cell}::DOUBLE) THEN {cell} END"
        return f"nullif({cell}::VARCHAR, '')"


class _Tables:
    """An experiment's SQL tables. Queries on them are recorded as inputs of the result."""

    def __init__(self, folder: ExperimentFolder) -> None:
        self.name, self.session = folder.name, session(folder.root, folder.name)
        self._log = folder.log

    def fetch(self, statement: str, params: object = None) -> pd.DataFrame:
        """Run a SQL statement, and return its rows."""
        with self.session.explaining():
            return self.session.sql(statement, params, self._log).df()

    def find(self, name: str) -> _Column:
        """Look up a column by its `name`, which may be written as TABLE.COLUMN.

        Raise `NotFoundError` if no table has it, and `UsageError` if the name is ambiguous or the
        column holds lists or structs.
        """
        usable = {t: own for t, own in self.session.columns(name).items() if "query_id" in own}
        tables = [table for table in _PLAN_TABLES if name in usable[table]][:1]
        if tables == ["queries"]:
            self.session.require_one_meaning(name)
        tables = tables or [table for table, columns in usable.items() if name in columns]
        table, _, column = (tables[0], "", name) if tables else name.partition(".")
        if len(tables) > 1:
            raise UsageError(
                f"Column {name!r} is in several tables: {', '.join(tables)}. Name one, as in "
                f"{table}.{name}."
            )
        if column not in usable.get(table, ()):
            names = {column for columns in usable.values() for column in columns}
            choices = get_close_matches(name, names) or list(usable["queries"])[1:]
            raise NotFoundError(
                f"Experiment {self.name!r} has no column {name!r}. Choose from "
                f"{', '.join(choices)}, or add labels with `annotate`."
            )
        kind, is_number = usable[table][column]
        if kind.startswith(("STRUCT", "MAP")) or kind.endswith("]"):
            raise UsageError(f"Column {name!r} holds {kind}. Choose one with a single value a row.")
        has = _KEYS[:1] if table == "queries" else usable[table]
        keys = {key: f'"{key}"' for key in _KEYS if key in has} | {"query_id": "query_id::VARCHAR"}
        if table == "choices" and "choice" in has:
            keys["run"] = "'choice_' || choice"
        return _Column(table, column, keys, is_number)


def require_one_meaning(folder: ExperimentFolder, column: str) -> None:
    """Raise `UsageError` if a saved table has other values for this column of `queries`."""
    if any(is_saved(folder, table) for table in result_tables(folder)):  # SQL is slow to start.
        tables = session(folder.root, folder.name)
        tables.columns(column)  # This brings its views up to date.
        tables.require_one_meaning(column)


def run_values(folder: ExperimentFolder, column: str) -> pd.DataFrame:
    """Return the `query_id` and `run` of every run, with its `value` of a column of any table.

    The column is found as a probe's is, so its name may be written as TABLE.COLUMN.
    """
    tables = _Tables(folder)
    source = tables.find(column)
    cells, joins = _joined({"value": source}, "runs")
    if "position" not in source.keys:
        rows = tables.fetch(
            f"""SELECT base.query_id, base.run, {cells["value"]} AS value
                FROM runs AS base JOIN queries USING (query_id) {" ".join(joins)}"""
        )
        if not rows.duplicated(_RUN).any():
            return rows
    raise UsageError(
        f"Column {column!r} has several values for one run, as for its tokens or for several "
        "layers. Save a table that has one."
    )


def column_cells(view: View, column: str) -> pa.RecordBatchReader:
    """Stream a column's `value` for each selected run, with its `query_id` and `run`.

    The column is found as a probe's is. If it has a value for each token, so has the result, which
    then also has `position`.
    """
    tables = _Tables(view.folder)
    source = replace(tables.find(column), is_verbatim=True)
    base, keys = ("tokens", _KEYS) if "position" in source.keys else ("runs", _RUN)
    cells, joins = _joined({"value": source}, base)
    # A condition on tokens cannot be applied to rows of `runs`.
    selected = view if base == "tokens" else replace(view, where=None)
    statement = f"""
        SELECT {", ".join(f"base.{key}" for key in keys)}, {cells["value"]} AS value
        FROM {base} AS base JOIN queries USING (query_id) {" ".join(joins)}
        WHERE {selected.as_sql("base")}"""
    with tables.session.explaining():
        return pa.RecordBatchReader.from_stream(tables.session.sql(statement, is_final=True))


def labelled_rows(
    view: View,
    column: str,
    *,
    readout: str | None = None,
    over: str | None = None,
    runs: Sequence[str] = (),
    groups: Sequence[str] = (),
    is_test: bool = False,
    max_rows: int | None,
    seed: int,
) -> LabelledRows:
    """Select the runs or tokens of a view that have a value of `column`.

    If there are more than `max_rows`, a seeded sample is returned. `is_test` marks the experiment
    on which a probe is tested. That may lack the columns in `groups`, and if it has only one run,
    `runs` is ignored. The other options are those of `ProbeOptions`.
    """
    folder, where = view.folder, view.where
    tables, manifest = _Tables(folder), folder.manifest
    label = tables.find(column)
    is_of_tokens = "position" in label.keys
    selects_tokens = view.condition is not None and view.condition.selects_tokens
    wants_tokens = (is_of_tokens or selects_tokens) and over is None
    readout = readout or (EVERY_TOKEN if wants_tokens else view.default_readout(over))
    if is_of_tokens and readout != EVERY_TOKEN:
        raise UsageError(
            f"Column {column!r} has a value for each token, so leave out `--readout` and `--over`, "
            "and use a `--method` that does not pool tokens."
        )
    if readout != EVERY_TOKEN:
        view.require_whole_runs()
        readout_capture(manifest, readout, view.site, is_pooled=over is not None)
    elif over is not None:
        raise UsageError("`--over` pools tokens. To probe each of them, give it as `--where`.")
    links = {name: _group_column(tables, name, may_be_absent=is_test) for name in groups}
    sources = {_LABEL: label} | {f"link_by_{n}": link for n, link in links.items() if link}

    base = "tokens" if readout == EVERY_TOKEN else "runs"
    position = "base.position" if base == "tokens" else "base.n_tokens - 1"
    cells, joins = _joined(sources, base, view.condition)
    if over is not None:
        end = "min" if readout == "first" else "max"
        pooling = view.pooling(over)
        pooled = f"SELECT {pooling.key_columns} {pooling.source}"
        ends = f"SELECT query_id, run, {end}(position) AS edge FROM ({pooled}) GROUP BY ALL"
        joins.append(
            f"LEFT JOIN ({ends}) pool ON (pool.query_id, pool.run) = (base.query_id, base.run)"
        )
        position = "pool.edge"
    elif readout in manifest.readouts:
        position = f"base.{_quoted(f'{readout}_position')}"
    elif readout == "first":
        position = "0"
    cells |= {
        f"link_{n}": f"queries.{n}"
        for n in ("prompt", "query_group")
        if _is_study_column(folder, n)
    }
    hints = hints_for(manifest.settings.kind)
    if "run" in label.keys and not is_of_tokens:
        answers = (name for name in hints.answer_columns if _is_study_column(folder, name))
        cells |= {ANSWER_PREFIX + name: f"queries.{name}" for name in answers}
    params: dict[str, Any] = {"runs": _chosen_runs(tables, label, runs, hints, is_test)}
    conditions = ["list_contains($runs, base.run)", view.as_sql("base")]
    notes = []
    if base == "tokens" and not is_of_tokens and not selects_tokens:
        conditions.append("base.segment <> 'template'")
    if (label.table, label.name) == ("runs", "run"):
        conditions.append(hints.run_condition)
        if hints.run_label and not runs:
            cells[_LABEL] = hints.run_label
            conditions.append(f"{hints.run_label} IS NOT NULL")
    rows = f"""
        SELECT base.query_id, base.run, {position} AS position, queries.ordinal,
               {", ".join(f"{value} AS {_quoted(name)}" for name, value in cells.items())}
        FROM {base} AS base JOIN queries USING (query_id) {" ".join(joins)}
        WHERE {" AND ".join(conditions)}"""

    if over is not None:
        empty = tables.fetch(f"SELECT count(*) FROM ({rows}) WHERE position IS NULL", params)
        if n_empty := int(empty.iloc[0, 0]):
            notes.append(f"{n_empty:,} runs with no token that `--over` selects are left out.")
    # The first token's state is often tens of times as long as the others, and would swamp them.
    rows += f" AND {position} >= {int(base == 'tokens' and manifest.skips_first())}"
    noun = "tokens" if base == "tokens" else "runs"
    counts = f"count(*), count({_LABEL}), count({_LABEL}) FILTER (position = 0)"
    n_rows, n_labelled, n_first = tables.fetch(f"SELECT {counts} FROM ({rows})", params).iloc[0]
    if not n_labelled:
        among = "" if where is None else f" where {where}"
        raise NotApplicableError(
            f"Experiment {folder.name!r} has no stored {noun} with a value of {column!r}{among}."
        )
    if n_rows > n_labelled:
        notes.append(f"{n_rows - n_labelled:,} {noun} with no value of {column!r} are left out.")
    # If most rows are at position 0, that is intended.
    if 0 < n_first < n_labelled / 2 and manifest.skips_first():
        notes.append(f"{n_first:,} runs that are read at position 0 are left out.")
        rows, n_labelled = f"{rows} AND {position} > 0", n_labelled - n_first
    sample = ""
    if max_rows is not None and n_labelled > max_rows:
        notes.append(f"A seeded sample of {max_rows:,} of the {n_labelled:,} {noun} is used.")
        # Runs are drawn a query at a time, so that pairs stay whole.
        drawn = "query_id, run, position" if base == "tokens" else "query_id"
        sample = f"ORDER BY md5_number(concat_ws(' ', {seed:d}, {drawn})), run LIMIT {max_rows:d}"
    frame = tables.fetch(f"SELECT * FROM ({rows}) WHERE {_LABEL} IS NOT NULL {sample}", params)
    saved = sorted({source.table for source in sources.values()} - set(_PLAN_TABLES))
    if frame.duplicated(list(_KEYS)).any():
        raise UsageError(
            f"Table {' or '.join(saved)} has several values for one of the {noun}, as for several "
            "layers. Save a table that has one, or choose among a token's rows with `--where`."
        )
    frame = frame.sort_values(["ordinal", "run", "position"], ignore_index=True)
    frame = frame.drop(columns="ordinal").rename(columns={_LABEL: "label"})
    frame = frame.dropna(axis="columns", how="all")
    return LabelledRows(frame, view, readout, view.over(over), notes)


def numeric_cells(rows: LabelledRows, column: str) -> pd.DataFrame:
    """Return a numeric column's `value` for the queries of `rows`, with `query_id` and `run`.

    If the column has a value for each token, so has the result, which then also has `position`.
    """
    tables = _Tables(rows.view.folder)
    source = tables.find(column)
    if not source.is_number:
        raise UsageError(
            f"A baseline needs numbers, but column {column!r} holds others. Save a table that has "
            "it as numbers, such as 0 and 1."
        )
    base, keys = ("tokens", _KEYS) if "position" in source.keys else ("runs", _RUN)
    cells, joins = _joined({"value": source}, base, rows.view.condition)
    found = tables.fetch(
        f"""SELECT {", ".join(f"base.{key}" for key in keys)}, ({cells["value"]})::DOUBLE AS value
            FROM {base} AS base JOIN queries USING (query_id) {" ".join(joins)}
            WHERE base.query_id IN (SELECT unnest($ids))""",
        {"ids": rows.frame["query_id"].unique().tolist()},
    )
    if found.duplicated(list(keys)).any():
        raise UsageError(
            f"Column {column!r} has several values for one of the {base}, as for several layers. "
            "Save a table that has one."
        )
    return found


def _group_column(tables: _Tables, name: str, *, may_be_absent: bool) -> _Column | None:
    """Look up a column by which rows are grouped.

    If there is no such column, return None with `may_be_absent`, and otherwise raise
    `NotFoundError`. Raise `UsageError` if the column has a value for each token.
    """
    try:
        column = tables.find(name)
    except NotFoundError:
        if may_be_absent:
            return None
        raise
    if "position" in column.keys:
        raise UsageError(
            f"A query's tokens stay in one fold, so the token column {name!r} cannot group them."
        )
    return column


def _joined(
    sources: dict[str, _Column], base: str, condition: Condition | None = None
) -> tuple[dict[str, str], list[str]]:
    """Return the SQL expression of each column in `sources`, and the JOIN clauses that they need.

    `sources` is keyed by output name. `base` is the table that they join to: "runs" or "tokens".
    If `condition` uses a source's table of tokens, only that table's rows which meet it count. So
    it can choose among several values for a token, such as its divergences from several models.
    """
    cells, joins = {}, []
    for number, (name, source) in enumerate(sources.items()):
        if source.table in ("queries", base):
            cells[name] = source.value("base" if source.table == base else "queries")
            continue
        keys = ", ".join(f'{sql} AS "{key}"' for key, sql in source.keys.items())
        matches = " AND ".join(f'base."{key}" = t{number}."{key}"' for key in source.keys)
        values = f"SELECT DISTINCT {keys}, {source.value('t')} AS cell"
        table = _quoted(source.table)
        if condition and condition.selects_tokens and source.table in condition.tables:
            table = f"(SELECT {table}.* {condition.source})"
        joins.append(f"LEFT JOIN ({values} FROM {table} t) t{number} ON {matches}")
        cells[name] = f"t{number}.cell"
    return cells, joins


def _chosen_runs(
    tables: _Tables, label: _Column, asked: Sequence[str], hints: StudyHints, is_test: bool
) -> list[str]:
    """Return the names of the runs to probe: those `asked` for, or a default for the label.

    If `label` has a value for each run or token, the default is all runs, or `hints.compared_runs`
    for the column `run`. Otherwise it is the only run or the first stored of `hints.usual_runs`,
    and failing that `UsageError` is raised. A test experiment (`is_test`) with one run ignores
    `asked`.
    """
    stored: list[str] = tables.fetch("SELECT DISTINCT run FROM runs ORDER BY run")["run"].tolist()
    if is_test and len(stored) == 1:
        return stored
    if unknown := [run for run in asked if run not in stored]:
        raise NotFoundError(
            f"Experiment {tables.name!r} has no run {unknown[0]!r}. "
            f"Choose from {', '.join(stored)}."
        )
    if asked:
        return list(asked)
    compared = list(hints.compared_runs)
    if (label.table, label.name) == ("runs", "run") and compared and set(compared) <= set(stored):
        return compared
    if "run" in label.keys or len(stored) <= 1:
        return stored
    for usual in hints.usual_runs:
        if usual in stored:
            return [usual]
    raise UsageError(f"Say which run to read, with `--run`. Choose from {', '.join(stored)}.")


def _is_study_column(folder: ExperimentFolder, column: str) -> bool:
    """Return whether the experiment's study, and not the user, added `column` to `queries`."""
    manifest = folder.manifest
    return (
        column in (*manifest.coordinates, *manifest.sql_only) and column in folder.query_columns()
    )


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'
