"""The in-memory DuckDB through which fcdb itself runs SQL.

One open DuckDB file blocks every other process that wants to write it, so fcdb holds none open.
"""

import re
import threading
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import duckdb
import pyarrow as pa

from fcdb.calls import api_call
from fcdb.errors import NotFoundError, SqlError, UsageError
from fcdb.store.catalog_file import refresh_catalog
from fcdb.store.locations import Location
from fcdb.store.result_files import command_for
from fcdb.store.survey import Survey, survey
from fcdb.store.views import NO_DOWNLOADS, Views, create_views, sql_name, sql_text

__all__ = ["Session", "no_experiments", "readable", "refresh_catalog"]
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
        f"There are no experiments in {root}. Name another database with --db, or "
        "create one with `fcdb ingest --model MODEL`."
    )


def readable(root: Location, experiment: str | None = None, in_use: Collection[str] = ()) -> Survey:
    """At least one experiment, with a warning for whatever is left out."""
    found = survey(root, experiment, in_use)
    if not found.tables:
        if experiment and not found.faults:
            raise NotFoundError(f"Experiment {experiment!r} is no longer in {root}.")
        raise found.faults[0] if found.faults else no_experiments(root)
    for fault in found.faults:
        warnings.warn(f"Left out: {fault}", stacklevel=2)
    return found


class Session:
    """An in-memory DuckDB whose views follow a database, or one experiment in it.

    A DuckDB connection has one result open at a time, and a second statement cuts the first one's
    stream short. So each query gets a connection of its own, and threads may share a session.
    """

    def __init__(self, root: Location, experiment: str | None) -> None:
        self._root, self._experiment = root, experiment
        self._connection = duckdb.connect(config=NO_DOWNLOADS)
        self._folder = f"{root}/"
        if not isinstance(root, Path):
            from fcdb.store.remote.for_duckdb import mount

            self._folder = mount(self._connection, root)
        self._views: dict[str, str] = {}
        self._split_columns: dict[str, list[str]] = {}
        self._lock = threading.RLock()
        # What the user's statements have left on `_connection`, where no other connection sees it.
        self._settings: list[str] = []
        self._temporary_names: set[str] = {"getvariable", "setseed"}
        self._in_transaction = False
        self._kept_open: list[duckdb.DuckDBPyConnection] = []

    def sql(self, statement: str, params: object = None) -> duckdb.DuckDBPyRelation:
        if not isinstance(statement, str):
            raise UsageError(f"A SQL statement must be text, not {statement!r:.80}.")
        words = set(re.findall(r"\w+", statement.lower()))
        with api_call(), self.explaining():
            with self._lock:
                self.check(self._refresh(words), words)
                cursor = self._cursor()
                parsed = cursor.extract_statements(statement)
                makes_temporary = not words.isdisjoint({"temp", "temporary"}) and "create" in words
                stays = any(each.type.name in _CONNECTION_STATEMENTS for each in parsed)
                if (
                    stays
                    or self._in_transaction
                    or makes_temporary
                    or words & self._temporary_names
                ):
                    return self._on_own_connection(statement, params, parsed)
            return cursor.sql(statement, params=params)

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
        """Run a statement that makes or uses a setting, a transaction or a temporary table."""
        connection = self._connection
        for each in (each for each in parsed if each.type.name == "TRANSACTION"):
            self._in_transaction = bool(re.search(r"(?i)\b(begin|start)\b", each.query))
            self._views = dict.fromkeys(self._views, "")  # A rollback undoes their renewal too.
        if "setseed" in statement.lower():
            self._temporary_names.update(_RANDOM_WORDS)
        relation = connection.sql(statement, params=params)
        # The rows are read now, since the next such statement would cut a stream of them short.
        rows = None if relation is None else pa.table(relation)
        settings = (each.query for each in parsed if each.type.name == "SET")
        self._settings += [text for text in settings if "variable" not in text.lower()]
        if any(each.type.name == "CREATE" for each in parsed):
            for (name,) in connection.sql(_TEMPORARY_NAMES).fetchall():
                self._temporary_names.update(re.findall(r"\w+", name.lower()))
        if rows is None:
            return relation
        copy = self._cursor().from_arrow(rows)
        if copy.types == relation.types:
            return copy
        # Arrow has no type for some of DuckDB's, such as the HUGEINT of a sum.
        columns = enumerate(zip(relation.types, copy.columns, strict=True), 1)
        return copy.project(", ".join(f"#{n}::{kind} AS {sql_name(c)}" for n, (kind, c) in columns))

    def check(self, found: Survey, words: set[str]) -> None:
        """Look at the tables that a statement with these words may use. Here it does nothing."""

    def query_ids(self, where: str) -> list[str]:
        """The queries that meet a condition, on `queries` alone or joined with one other table."""
        if not isinstance(where, str):
            raise UsageError("where must be a SQL condition, such as \"topic = 'sport'\".")

        def matching(join: str) -> list[str]:
            rows = self.sql(f"SELECT DISTINCT query_id FROM queries {join} WHERE (\n{where}\n)")
            with self.explaining():
                return [query_id for (query_id,) in rows.fetchall()]

        try:
            return matching("")
        except SqlError as error:
            if self._about_split_column(str(error.__cause__)):
                raise  # Another table's column of that name is not what was meant.
            fault = error
        joins = {
            t: f'JOIN "{t}" USING (experiment, query_id)' for t in self._views if t != "queries"
        }
        fitting = []
        for table, join in joins.items():
            with self._lock, suppress(duckdb.Error):
                self._connection.execute(
                    f"DESCRIBE SELECT 1 FROM queries {join} WHERE (\n{where}\n)"
                ).fetchall()
                fitting.append(table)
        if len(fitting) > 1 and "Binder" in str(fault):
            raise SqlError(
                f"The condition fits several tables: {', '.join(fitting)}. Name one, as in "
                f"{fitting[0]}.COLUMN."
            )
        if len(fitting) != 1:
            raise fault
        return matching(joins[fitting[0]])

    @contextmanager
    def explaining(self) -> Iterator[None]:
        """Turn DuckDB's errors into fcdb's. A relation raises some only when it is read."""
        try:
            yield
        except duckdb.Error as error:
            message = str(error)
            if missing := re.search(r"Table with name (\S+)", message):
                tables = f"The tables are {', '.join(self._views)}"
                remedy = f"`{command_for(missing[1].lower())}` adds the results"
                message = f"{message.splitlines()[0]}\n{tables}. {remedy}."
            raise SqlError(self._about_split_column(message) or message) from error
        except RuntimeError as error:
            if "Query interrupted" in str(error):  # How DuckDB passes on Ctrl-C.
                raise KeyboardInterrupt from error
            raise

    def _refresh(self, words: set[str]) -> Survey:
        found = readable(self._root, self._experiment, in_use=words)
        views = Views(found, self._root, sql_text(self._folder))
        selects = views.selects()
        for name in self._views.keys() - selects.keys():
            self._connection.execute(f'DROP VIEW IF EXISTS "{name}"')
        changed = {name: text for name, text in selects.items() if self._views.get(name) != text}
        create_views(self._connection, changed)
        self._views, self._split_columns = selects, views.split_columns
        return found

    def _about_split_column(self, message: str) -> str | None:
        """Explain an error that is about a column with a part for each of its types."""
        first_line = message.partition("\n")[0].lower()
        for column, parts in self._split_columns.items():
            if first_line.startswith("binder") and f'"{column}"' in first_line:
                return (
                    f"Column {column!r} has different types in different experiments or ingests, "
                    f"which would not compare as you mean. Use {' or '.join(parts)}. Through "
                    "`exp.sql`, an experiment that has one type has the column as it is."
                )
        return None
