"""DuckDB over a database: in memory for fcdb itself, and as a file for other clients.

One open DuckDB file blocks every other process that wants to write it, so fcdb holds none open.
"""

import hashlib
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import duckdb

from fcdb.errors import NotFoundError, SqlError, StoreError
from fcdb.store.files import published
from fcdb.store.folder import CATALOG, ExperimentFolder, experiment_names
from fcdb.store.views import define_views

_NO_DOWNLOADS: dict[str, str | bool | int | float | list[str]] = {
    "autoinstall_known_extensions": False
}


def readable_experiments(root: Path) -> tuple[list[ExperimentFolder], list[StoreError]]:
    """The experiments that this fcdb can open, and why it cannot open the others."""
    folders, faults = [], []
    for name in experiment_names(root):
        folder = ExperimentFolder(root, name)
        try:
            _ = folder.manifest
            folders.append(folder)
        except StoreError as fault:
            faults.append(fault)
    return folders, faults


def no_experiments(root: Path) -> NotFoundError:
    return NotFoundError(
        f"There are no experiments in {root}. Name another database with --db, or "
        "create one with `fcdb ingest --model MODEL`."
    )


class Session:
    """An in-memory DuckDB whose views follow a database, or one experiment in it."""

    def __init__(self, root: Path, experiment: str | None) -> None:
        self._root, self._experiment = root, experiment
        self._connection = duckdb.connect(config=_NO_DOWNLOADS)
        self._views: dict[str, str] = {}

    def sql(self, statement: str, params: object = None) -> duckdb.DuckDBPyRelation:
        with self.explaining():
            self._refresh()
            return self._connection.sql(statement, params=params)

    def query_ids(self, where: str) -> list[str]:
        """The queries that meet a condition."""
        with self.explaining():
            rows = self.sql(f"SELECT query_id FROM queries WHERE (\n{where}\n)").fetchall()
        return [query_id for (query_id,) in rows]

    @contextmanager
    def explaining(self) -> Iterator[None]:
        """Turn DuckDB's errors into fcdb's. A relation raises some only when it is read."""
        try:
            yield
        except duckdb.CatalogException as error:
            raise SqlError(
                f"{str(error).splitlines()[0]}\nThe tables are {', '.join(self._views)}. "
                "`fcdb analyze` adds the result tables."
            ) from error
        except duckdb.Error as error:
            raise SqlError(str(error)) from error

    def _refresh(self) -> None:
        views = define_views(self._folders())
        for name in self._views.keys() - views.keys():
            self._connection.execute(f'DROP VIEW IF EXISTS "{name}"')
        _create_views(self._connection, {n: v for n, v in views.items() if self._views.get(n) != v})
        self._views = views

    def _folders(self) -> list[ExperimentFolder]:
        if self._experiment is not None:
            return [ExperimentFolder(self._root, self._experiment)]
        folders, faults = readable_experiments(self._root)
        if not folders:
            raise faults[0] if faults else no_experiments(self._root)
        for fault in faults:
            warnings.warn(f"One experiment is left out: {fault}", stacklevel=5)
        return folders


@cache
def session(root: Path, experiment: str | None) -> Session:
    """Kept for the life of the process, because a lazy relation needs its connection."""
    return Session(root, experiment)


def refresh_catalog(root: Path) -> None:
    """Replace `catalog.duckdb` if its views have changed or the database has moved."""
    folders, faults = readable_experiments(root)
    if not folders:
        return
    views = define_views(folders, open_ended=not faults)
    # A new plan part can add users' columns, which changes a view but not its text.
    parts = [str(part) for folder in folders for part in folder.plan_parts()]
    digest = hashlib.sha256(repr((views, parts)).encode()).hexdigest()
    stamp = root / ".catalog-digest"
    # The catalog only mirrors the files, so a read-only or damaged database still opens.
    with suppress(OSError, duckdb.Error):
        if (root / CATALOG).exists() and stamp.exists() and stamp.read_text() == digest:
            return
        with (
            published(root / CATALOG) as draft,
            duckdb.connect(draft, config=_NO_DOWNLOADS) as connection,
        ):
            _create_views(connection, views)
        stamp.write_text(digest)


def _create_views(connection: duckdb.DuckDBPyConnection, views: dict[str, str]) -> None:
    for name, select in views.items():
        connection.execute(f'CREATE OR REPLACE VIEW "{name}" AS {select}')
