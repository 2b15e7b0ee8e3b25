"""The in-memory DuckDB through which fcdb itself runs SQL.

One open DuckDB file blocks every other process that wants to write it, so fcdb holds none open.
"""

import json
import re
import threading
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any, NamedTuple

import duckdb
import pyarrow as pa

from fcdb.errors import NotFoundError, SqlError, UsageError
from fcdb.store import sandbox
from fcdb.store.folder import CallLog, ExperimentFolder
from fcdb.store.locations import Location
from fcdb.store.results import made_by, note_input
from fcdb.store.sql_views import (
    LABELLED_VIEWS,
    NO_DOWNLOADS,
    RESPONSES_VIEW,
    Survey,
    Views,
    are_saved,
    create_views,
    sql_name,
    sql_text,
    survey,
)
from fcdb.store.staleness import Staleness, warn_unless_current
from fcdb.store.storage import storage_at
from fcdb.store.tables import TABLES

_WORD = re.compile(r"\w+")
_PARSE = "SELECT json_serialize_sql(?::VARCHAR, skip_null := true, skip_empty := true)"
_COLUMNS = """
    SELECT table_name, column_name, data_type, numeric_precision IS NOT NULL
    FROM information_schema.columns ORDER BY table_name, ordinal_position"""
# Before 1.5, a relation stops working when nothing else refers to its connection.
_RELATIONS_OWN_CONNECTIONS = tuple(map(int, duckdb.__version__.split(".")[:2])) >= (1, 5)
_CONNECTION_STATEMENTS = ("SET", "VARIABLE_SET", "PREPARE", "EXECUTE", "TRANSACTION")
# A seed belongs to one connection, so these must then run there too.
_RANDOM_WORDS = ("random", "uuid", "gen_random_uuid", "sample")
_TEMPORARY_NAMES = """
    SELECT table_name FROM information_schema.tables WHERE table_catalog = 'temp'
    UNION SELECT function_name FROM duckdb_functions() WHERE database_name = 'temp'"""


def no_experiments(root: Location) -> NotFoundError:
    return NotFoundError(
        f"There are no experiments in {root}. Name another database with `--db`, or "
        "create one with `fcdb ingest --model MODEL`."
    )


def readable(root: Location, experiment: str | None = None, in_use: Collection[str] = ()) -> Survey:
    """Return the readable tables of a database, or of one experiment in it.

    Warn of each experiment or table that cannot be read, and raise an error if no experiment can.
    The files of the views named in `in_use` also have their checksums verified.
    """
    found = survey(root, experiment, in_use)
    if not found.tables:
        if experiment and not found.faults:
            raise NotFoundError(f"Experiment {experiment!r} is no longer in {root}.")
        raise found.faults[0] if found.faults else no_experiments(root)
    for fault in found.faults:
        warnings.warn(f"Left out: {fault}", stacklevel=2)
    return found


class Condition(NamedTuple):
    """A user's SQL condition as FROM and WHERE clauses, with the tables whose columns it uses."""

    source: str
    """The FROM and WHERE clauses that select the rows which meet the condition."""
    selects_tokens: bool
    tables: Sequence[str]
    """The tables that are joined to `queries`."""
    selects_runs: bool = False
    """Whether it uses a table with a row for each run, and so selects individual runs."""

    @property
    def keys(self) -> list[str]:
        """The columns that identify what it selects: queries, runs or tokens."""
        n_keys = 3 if self.selects_tokens else 2 if self.selects_runs else 1
        return ["query_id", "run", "position"][:n_keys]

    @property
    def key_columns(self) -> str:
        """`keys` as SQL. `queries` may have a user's `run` or `position`, which is not meant."""
        others = (f"{sql_name(self.tables[0])}.{key}" for key in self.keys[1:])
        return ", ".join(["query_id", *others])


class Session:
    """An in-memory DuckDB whose views follow a database, or one experiment in it.

    A DuckDB connection has one result open at a time, and a second statement cuts the first one's
    stream short. So each query gets a connection of its own, and threads may share a session.
    """

    def __init__(self, root: Location, experiment: str | None) -> None:
        self.root, self._experiment = root, experiment
        self._connection = duckdb.connect(config=NO_DOWNLOADS)
        mount = sandbox.confine if sandbox.is_on() else storage_at(root).mount
        self._folder = mount(self._connection, lambda: self.root)
        # The SELECT statement of each view, as it should be and as it was created.
        self._views: dict[str, str] = {}
        self._created: dict[str, str] = {}
        self._surveyed: Survey | None = None
        self._split_columns: dict[str, list[str]] = {}
        self._saved: list[str] = []
        self._lock = threading.RLock()
        # What the user's statements have left on `_connection`, where no other connection sees it.
        self._settings: list[str] = []
        self._temporary_names: set[str] = {"getvariable", "setseed"}
        self._in_transaction = False
        self._kept_open: list[duckdb.DuckDBPyConnection] = []
        self._syntax_tree = lru_cache(64)(self._parse)

    def sql(
        self,
        statement: str,
        params: object = None,
        log: CallLog | None = None,
        *,
        is_final: bool = False,
    ) -> duckdb.DuckDBPyRelation:
        """Run a SQL statement on the database's current tables, and return its DuckDB relation.

        `params` fills the statement's placeholders. Warn of each result table in the statement that
        is stale or incomplete. Every table that it reads, stale or not, is recorded in `log` as an
        input of the current call. DuckDB's errors are raised as `SqlError`.

        `is_final` promises that no further SQL is built on the relation. Only the views that the
        statement names then have to be created.
        """
        words = set(_WORD.findall(statement.lower()))
        with self.explaining():
            with self._lock:
                found, cursor = self._refresh(words, is_final), self._cursor()
                parsed = cursor.extract_statements(statement)
                if sandbox.is_on():
                    sandbox.require_query(parsed, self._nodes(statement, "TABLE_FUNCTION"))
                    sandbox.recent_connections.append(cursor)
                if not words.isdisjoint(found.table_names):
                    _note_tables(found, self._tables_in(statement) or words, log or CallLog())
                if log and log.call and not words.isdisjoint(LABELLED_VIEWS):
                    _note_labels(found, None if self._reads_all(statement) else words, log)
                makes_temporary = not words.isdisjoint({"temp", "temporary"}) and "create" in words
                stays = any(each.type.name in _CONNECTION_STATEMENTS for each in parsed)
                uses_temporary = self._in_transaction or bool(words & self._temporary_names)
                if stays or makes_temporary or uses_temporary:
                    return self._on_own_connection(statement, params, parsed)
            return cursor.sql(statement, params=params)

    def relation_of(self, rows: pa.Table) -> duckdb.DuckDBPyRelation:
        """Return rows that are in memory as a relation, whose connection stays open."""
        with self._lock:
            return self._cursor().from_arrow(rows)

    def _cursor(self) -> duckdb.DuckDBPyConnection:
        cursor = self._connection.cursor()
        for setting in self._settings:
            cursor.execute(setting)
        if not _RELATIONS_OWN_CONNECTIONS:
            self._kept_open.append(cursor)
        return cursor

    def _on_own_connection(
        self, statement: str, params: object, parsed: list[duckdb.Statement]
    ) -> duckdb.DuckDBPyRelation:
        """Run a statement on the session's shared connection, and read its rows into memory.

        This is for statements that make or use a setting, a transaction or a temporary table, which
        other connections would not see.
        """
        connection = self._connection
        for each in (each for each in parsed if each.type.name == "TRANSACTION"):
            self._in_transaction = bool(re.search(r"(?i)\b(begin|start)\b", each.query))
            self._created = dict.fromkeys(self._created, "")  # A rollback undoes their renewal too.
            self._surveyed = None
        if "setseed" in statement.lower():
            self._temporary_names.update(_RANDOM_WORDS)
        relation = connection.sql(statement, params=params)
        # The rows are read now, since the next such statement would cut a stream of them short.
        rows = None if relation is None else pa.table(relation)
        settings = (each.query for each in parsed if each.type.name == "SET")
        self._settings += [text for text in settings if "variable" not in text.lower()]
        if any(each.type.name == "CREATE" for each in parsed):
            for (name,) in connection.sql(_TEMPORARY_NAMES).fetchall():
                self._temporary_names.update(_WORD.findall(name.lower()))
        if rows is None:
            return relation
        copy = self._cursor().from_arrow(rows)
        if copy.types == relation.types:
            return copy
        # Arrow has no type for some of DuckDB's, such as the HUGEINT of a sum.
        columns = enumerate(zip(relation.types, copy.columns, strict=True), 1)
        return copy.project(", ".join(f"#{n}::{kind} AS {sql_name(c)}" for n, (kind, c) in columns))

    def _nodes(self, statement: str, kind: str, skip: str = "") -> Iterator[dict[str, Any]]:
        """Yield the nodes of type `kind` in a SELECT's syntax tree, except under the key `skip`.

        A statement that is not a SELECT yields nothing.
        """
        waiting = [self._syntax_tree(statement)]
        for node in waiting:
            if isinstance(node, list):
                waiting += node
            elif isinstance(node, dict):
                waiting += [child for key, child in node.items() if key != skip]
                if node.get("type") == kind:
                    yield node

    def _parse(self, statement: str) -> Any:
        with self._lock:
            [(tree,)] = self._connection.execute(_PARSE, [statement]).fetchall()
        return json.loads(tree)

    def _reads_all(self, statement: str) -> bool:
        """Return whether a statement may read columns of labels that it does not name."""

        def has_labels(source: dict[str, Any]) -> bool:
            if source["type"] == "JOIN":
                return has_labels(source["left"]) or has_labels(source["right"])
            return source.get("table_name", "").lower() in LABELLED_VIEWS

        def has_star(node: Any) -> bool:
            if isinstance(node, dict):
                return node.get("type") == "STAR" or has_star(list(node.values()))
            return isinstance(node, list) and any(map(has_star, node))

        selects = list(self._nodes(statement, "SELECT_NODE"))
        return not selects or any(
            has_star(select["select_list"]) and has_labels(select["from_table"])
            for select in selects
        )

    def _tables_in(self, statement: str) -> set[str]:
        return {node["table_name"].lower() for node in self._nodes(statement, "BASE_TABLE")}

    def condition(self, text: str, log: CallLog, *, of_tokens: bool = False) -> "Condition":
        """Find the tables that a user's SQL condition needs, and return its FROM and WHERE clauses.

        The condition can use `queries`, joined with one other table, or with `tokens` and one other
        table of tokens. With `of_tokens`, it selects tokens even if it uses no column of theirs.
        Raise `SqlError` if it fits no table or several.
        """

        def source(tables: Sequence[str]) -> str:
            keys = ("experiment, query_id", "experiment, query_id, run, position")
            joins = (
                f'JOIN "{table}" USING ({key})' for table, key in zip(tables, keys, strict=False)
            )
            return f"FROM queries {' '.join(joins)} WHERE (\n{text}\n)"

        def fits(tables: Sequence[str]) -> bool:
            with self._lock, suppress(duckdb.Error):
                self._connection.execute(f"DESCRIBE SELECT 1 {source(tables)}").fetchall()
                return True
            return False

        def checked(tables: Sequence[str], selects_tokens: bool) -> Condition:
            # A subquery's columns are usually those of its own table.
            for node in self._nodes(f"SELECT 1 WHERE (\n{text}\n)", "COLUMN_REF", "subquery"):
                self.require_one_meaning(".".join(node["column_names"]))
            # The study of pairs has a table of this name too, with a row for each query.
            of_responses = RESPONSES_VIEW in tables and "run" in self.columns(text)[RESPONSES_VIEW]
            return Condition(
                source(tables), selects_tokens, tables, "runs" in tables or of_responses
            )

        first = ["tokens"] if of_tokens else []
        try:
            self.sql(f"SELECT 1 {source(first)}", log=log, is_final=True)
        except SqlError as error:
            if self._about_split_column(str(error.__cause__)):
                raise  # Another table's column of that name is not what was meant.
            fault = error
        else:
            return checked(first, of_tokens)
        columns = self.columns(text)
        per_token = [table for table in columns if {"run", "position"} <= columns[table].keys()]
        fitting = [
            [t] for t in (per_token if of_tokens else columns) if t != "queries" and fits([t])
        ]
        # Every table of tokens has `run` and `position`, which mean the same in all of them.
        fitting = [[table] for table in ("runs", "tokens") if [table] in fitting][:1] or fitting
        fitting = fitting or [
            ["tokens", t] for t in per_token if t != "tokens" and fits(["tokens", t])
        ]
        if len(fitting) > 1 and "Binder" in str(fault):
            names = [tables[-1] for tables in fitting]
            raise SqlError(
                f"The condition fits several tables: {', '.join(names)}. Name one, as in "
                f"{names[0]}.COLUMN."
            )
        if len(fitting) != 1:
            raise fault
        return checked(fitting[0], fitting[0][0] in per_token)

    def columns(self, text: str) -> dict[str, dict[str, tuple[str, bool]]]:
        """Return the columns of each table that `text` may refer to, with their types.

        Each type comes with whether it is numeric. `text` is a condition or a column's name.
        """
        found: dict[str, dict[str, tuple[str, bool]]] = {}
        rows = self.sql(_COLUMNS).fetchall()
        unnamed = {
            t.name for t in TABLES.values() if t.must_be_named and t.name not in text.lower()
        }
        unnamed -= set(self._saved)
        for table, column, kind, is_number in rows:
            if table in self._views and table not in unnamed:
                found.setdefault(table, {})[column] = kind, is_number
        return found

    def require_one_meaning(self, column: str) -> None:
        """Raise `UsageError` if a column's name is ambiguous.

        That is so if `queries` and a table that the user saved both have the column, with different
        values for some query.
        """
        if not self._saved or column.lower() in ("experiment", "query_id"):
            return
        name = sql_name(column)
        for table in self._saved:
            differing = f"""
                SELECT 1 FROM queries JOIN "{table}" AS saved ON queries.query_id = saved.query_id
                WHERE coalesce(
                    TRY_CAST(queries.{name} AS DOUBLE) <> TRY_CAST(saved.{name} AS DOUBLE),
                    queries.{name}::VARCHAR IS DISTINCT FROM saved.{name}::VARCHAR) LIMIT 1"""
            rows = []
            with self._lock, suppress(duckdb.Error):  # One of the two lacks the column.
                rows = self._connection.execute(differing).fetchall()
            if rows:
                raise UsageError(
                    f"Column {column!r} has other values in your table {table} than in queries. "
                    f"Name one, as in {table}.{column} or queries.{column}."
                )

    @contextmanager
    def explaining(self) -> Iterator[None]:
        """Re-raise any DuckDB error inside the block as a `SqlError`, with advice where possible.

        Use this around reading a relation too, since a lazy one raises some errors only then.
        """
        try:
            yield
        except duckdb.Error as error:
            message = str(error)
            if missing := re.search(r"Table with name (\S+)", message):
                tables = f"The tables are {', '.join(self._views)}"
                remedy = f"`{made_by(missing[1].lower())}` adds the results"
                message = f"{message.splitlines()[0]}\n{tables}. {remedy}."
            raise SqlError(self._about_split_column(message) or message) from error
        except RuntimeError as error:
            if "Query interrupted" in str(error):  # How DuckDB passes on Ctrl-C.
                raise KeyboardInterrupt from error
            raise

    def _refresh(self, words: set[str], only_named: bool) -> Survey:
        """Bring the views up to date with the files, for a statement that has these `words`.

        With `only_named`, a view that does not exist yet is created only if it is among `words`, or
        is a saved table, which `require_one_meaning` reads.
        """
        found = readable(self.root, self._experiment, in_use=words)
        if found != self._surveyed:
            views = Views(found, self.root, sql_text(self._folder))
            self._views, self._split_columns = views.selects(), views.split_columns
            tables = (table for of in found.tables.values() for table in of.items())
            self._saved = [view for view, files in tables if are_saved(files)]
            self._surveyed = found
        for name in self._created.keys() - self._views.keys():
            self._connection.execute(f'DROP VIEW IF EXISTS "{name}"')
            del self._created[name]
        needed = {*words, *self._saved, *self._created} if only_named else self._views
        due = {n: s for n, s in self._views.items() if n in needed and self._created.get(n) != s}
        create_views(self._connection, due)
        self._created |= due
        return found

    def _about_split_column(self, message: str) -> str | None:
        """Return a clearer version of a SQL error `message` about a split column, or else None.

        A column whose type differs between experiments or ingests is split into one column per
        type.
        """
        first_line = message.partition("\n")[0].lower()
        for column, parts in self._split_columns.items():
            if first_line.startswith("binder") and f'"{column}"' in first_line:
                return (
                    f"Column {column!r} has different types in different experiments or ingests, "
                    f"which would not compare as you mean. Use {' or '.join(parts)}. Through "
                    "`exp.sql`, an experiment that has one type has the column as it is."
                )
        return None


# A lazy relation needs its session to last as long as the process.
_session = cache(Session)


def session(root: Location, experiment: str | None) -> Session:
    """Return the process's SQL session for the database `root`, or for one experiment in it.

    The session is created on first use. It then reads through the latest `root` that was passed,
    which for a remote database carries the latest listing of the files.
    """
    found = _session(root, experiment)
    found.root = root
    return found


def _note_labels(found: Survey, words: set[str] | None, log: CallLog) -> None:
    """Record in `log` each column of labels whose name is made of `words`, or all for None."""
    for folder in found.tables:
        columns = [*folder.query_columns(), *folder.run_labels(), *folder.token_labels()]
        if words is not None:
            columns = [name for name in columns if words.issuperset(_WORD.findall(name.lower()))]
        replace(folder, log=log).note_labels(columns)


def _note_tables(found: Survey, used: Collection[str], log: CallLog) -> None:
    """Record each table named in `used` in `log`, and warn of any that is stale or incomplete."""
    staleness = Staleness()
    for folder, tables in found.tables.items():
        for view, files in tables.items():
            table = files[0].parent.name if files else view
            if view in used:
                note_input(ExperimentFolder(folder.root, folder.name, log), table)
                warn_unless_current(folder, table, staleness)
            elif table != view and table in used:
                warnings.warn(
                    f"Across experiments, {table} is fcdb's own table. The one that you saved "
                    f"in {folder.name!r} is {view}.",
                    stacklevel=5,
                )
