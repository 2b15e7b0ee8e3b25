"""DuckDB over a database: in memory for fcdb itself, and as a file for other clients.

One open DuckDB file blocks every other process that wants to write it, so fcdb holds none open.
"""

import hashlib
import re
import time
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import duckdb
from filelock import FileLock

from fcdb.errors import NotFoundError, SqlError
from fcdb.store.files import published
from fcdb.store.folder import CATALOG
from fcdb.store.results import is_stale
from fcdb.store.survey import Survey, survey
from fcdb.store.views import define_views

_NO_DOWNLOADS: dict[str, str | bool | int | float | list[str]] = {
    "autoinstall_known_extensions": False
}


def no_experiments(root: Path) -> NotFoundError:
    return NotFoundError(
        f"There are no experiments in {root}. Name another database with --db, or "
        "create one with `fcdb ingest --model MODEL`."
    )


def readable(root: Path, experiment: str | None = None, in_use: Collection[str] = ()) -> Survey:
    """At least one experiment, with a warning for whatever is left out."""
    found = survey(root, experiment, in_use)
    if not found.tables:
        raise found.faults[0] if found.faults else no_experiments(root)
    for fault in found.faults:
        warnings.warn(f"Left out: {fault}", stacklevel=2)
    return found


class Session:
    """An in-memory DuckDB whose views follow a database, or one experiment in it."""

    def __init__(self, root: Path, experiment: str | None) -> None:
        self._root, self._experiment = root, experiment
        self._connection = duckdb.connect(config=_NO_DOWNLOADS)
        self._views: dict[str, str] = {}

    def sql(self, statement: str, params: object = None) -> duckdb.DuckDBPyRelation:
        with self.explaining():
            words = set(re.findall(r"\w+", statement.lower()))
            _warn_if_stale(self._refresh(words), words)
            return self._connection.sql(statement, params=params)

    def query_ids(self, where: str) -> list[str]:
        """The queries that meet a condition, on `queries` alone or joined with one other table."""

        def matching(join: str) -> list[str]:
            rows = self.sql(f"SELECT DISTINCT query_id FROM queries {join} WHERE (\n{where}\n)")
            with self.explaining():
                return [query_id for (query_id,) in rows.fetchall()]

        try:
            return matching("")
        except SqlError as error:
            fault = error
        joins = {
            t: f'JOIN "{t}" USING (experiment, query_id)' for t in self._views if t != "queries"
        }
        fitting = []
        for table, join in joins.items():
            with suppress(duckdb.Error):
                self._connection.execute(
                    f"DESCRIBE SELECT 1 FROM queries {join} WHERE (\n{where}\n)"
                )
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
            if "Table with name" in message:
                tables = f"The tables are {', '.join(self._views)}"
                message = f"{message.splitlines()[0]}\n{tables}. `fcdb analyze` adds the results."
            raise SqlError(message) from error
        except RuntimeError as error:
            if "Query interrupted" in str(error):  # How DuckDB passes on Ctrl-C.
                raise KeyboardInterrupt from error
            raise

    def _refresh(self, words: set[str]) -> Survey:
        found = readable(self._root, self._experiment, in_use=words)
        views = define_views(found.tables)
        for name in self._views.keys() - views.keys():
            self._connection.execute(f'DROP VIEW IF EXISTS "{name}"')
        _create_views(self._connection, {n: v for n, v in views.items() if self._views.get(n) != v})
        self._views = views
        return found


def _warn_if_stale(found: Survey, words: set[str]) -> None:
    for folder, tables in found.tables.items():
        if any(is_stale(folder, table) for table in tables if table in words):
            warnings.warn(
                f"Experiment {folder.name!r} has grown since these results were computed, so they "
                "cover only some of its queries. Run `fcdb analyze` again, or the `fcdb transfer` "
                "or `fcdb patch --sweep direction` that made them.",
                stacklevel=4,
            )


@cache
def session(root: Path, experiment: str | None) -> Session:
    """Kept for the life of the process, because a lazy relation needs its connection."""
    return Session(root, experiment)


def refresh_catalog(root: Path) -> None:
    """Replace `catalog.duckdb` if its views have changed or the database has moved."""
    found = survey(root)
    if not found.tables:
        return
    views = define_views(found.tables, open_ended=not found.faults)
    # A new plan part can add users' columns, which changes a view but not its text.
    parts = [str(part) for folder in found.tables for part in folder.plan_parts()]
    wanted = _digest(repr((views, parts)).encode())
    catalog, stamp = root / CATALOG, root / ".catalog-digest"
    # The catalog only mirrors the files, so a read-only database still opens.
    with suppress(OSError, duckdb.Error):
        if catalog.exists() and stamp.exists() and stamp.read_text().startswith(wanted):
            return
        with FileLock(root / ".locks" / CATALOG):
            with published(catalog) as draft:
                with duckdb.connect(draft, config=_NO_DOWNLOADS) as connection:
                    _create_views(connection, views)
                written = _digest(draft.read_bytes())
                _set_aside_if_edited(catalog, stamp.read_text().split() if stamp.exists() else [])
                # A crash here leaves either file, and both are fcdb's own.
                ours = f"{written} {_digest(catalog.read_bytes()) if catalog.exists() else ''}"
                stamp.write_text(ours)
            stamp.write_text(f"{wanted} {written}")


def _set_aside_if_edited(catalog: Path, own_digests: list[str]) -> None:
    """Keep the tables that a user has made in the catalog."""
    log = catalog.with_name(f"{CATALOG}.wal")
    if catalog.exists() and (log.exists() or _digest(catalog.read_bytes()) not in own_digests):
        kept = catalog.with_name(f"{CATALOG}.edited-{time.time_ns()}.duckdb")
        catalog.rename(kept)
        if log.exists():
            log.rename(f"{kept}.wal")
        warnings.warn(f"{CATALOG} had been edited, and is kept as {kept}.", stacklevel=2)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _create_views(connection: duckdb.DuckDBPyConnection, views: dict[str, str]) -> None:
    for name, select in views.items():
        connection.execute(f'CREATE OR REPLACE VIEW "{name}" AS {select}')
