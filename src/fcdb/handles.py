"""The database and the experiment as operations see them. `fcdb.database` adds the operations."""

import os
import warnings
from collections.abc import Iterator, Sequence
from copy import copy
from typing import TYPE_CHECKING, Any, ClassVar, Self

import duckdb
import pyarrow.compute as pc

from fcdb.errors import NotFoundError, UsageError
from fcdb.store.catalog import no_experiments, readable, session
from fcdb.store.catalog_file import refresh_catalog
from fcdb.store.folder import (
    CallLog,
    ExperimentFolder,
    experiment_names,
    is_experiment,
    is_valid_name,
)
from fcdb.store.locations import Location, database_location, with_new_snapshot
from fcdb.store.manifest import Manifest
from fcdb.store.parquet import OK
from fcdb.store.results import note_input
from fcdb.studies.built_in import BUILT_IN, saved_statement
from fcdb.studies.study import Study
from fcdb.validation import validated

if TYPE_CHECKING:
    from fcdb.store.selection import Selection
    from fcdb.store.view import View

DEFAULT_PATH = "fcdb-data"


def chosen_database(path: str | os.PathLike[str] | Location | None) -> Location:
    """Return the location of the database at `path`, or else of the default one, unread."""
    return database_location(path or os.environ.get("FCDB_DB") or DEFAULT_PATH)


class Handle:
    """The base class of databases and experiments, which holds the database's location.

    Each operation works on a copy of the handle, whose call log records what the operation reads.
    """

    _log: CallLog | None = None
    """What the current call has read and locked. It is None in the handle that a user holds."""
    _location: Location
    _scope: str | None = None
    """The one experiment whose rows its SQL sees."""

    @property
    def _root(self) -> Location:
        """The database's location, with the current call's snapshot, or else with a new one."""
        return self._location if self._log else with_new_snapshot(self._location)

    @validated
    def sql(self, statement: str, params: object = None) -> duckdb.DuckDBPyRelation:
        """Run SQL over an experiment's tables, or over those of every experiment in a database.

        Each table has the column `experiment`. Each call has its own connection, so threads can
        share a database. To join two results, write the join in one statement.

        Parameters
        ----------
        statement
            DuckDB SQL. `SHOW TABLES` lists the tables.
        params
            A list of values for the statement's `?` marks, or a dict for its `$names`.

        Returns
        -------
        A lazy DuckDB relation. Finish it with `.df()` or `.fetchall()`.
        """
        return session(self._root, self._scope).sql(statement, params, self._log)

    @validated
    def saved(self, name: str) -> duckdb.DuckDBPyRelation:
        """Run one of fcdb's ready-made SQL statements.

        Parameters
        ----------
        name
            The name of a statement that `fcdb sql --list` shows.
        """
        return self.sql(saved_statement(name).sql)

    def _for_call(self, call: dict[str, Any] | None = None) -> Self:
        """Return a copy of this handle that keeps one snapshot and log during an operation.

        `call` holds the operation's name and arguments. If it is given, all that the copy reads is
        recorded as the result's inputs. If not, a handle that is already in a call is returned as
        it is.
        """
        if self._log and call is None:
            return self
        locked = self._log.locked if self._log else set()
        twin = self._logging_to(CallLog(call, locked=locked, outer=self._log))
        twin._location = self._root
        return twin

    def _returning(self, result: Any) -> Any:
        """Return `result`. If it is a handle, return a copy that uses this handle's call log.

        So an experiment that an operation returns does not keep the finished call's log.
        """
        return result._logging_to(self._log) if isinstance(result, Handle) else result

    def _logging_to(self, log: CallLog | None) -> Self:
        twin = copy(self)
        twin._log = log
        return twin

    if TYPE_CHECKING:  # One operation can call another, as a method.

        def __getattr__(self, name: str) -> Any: ...


class ExperimentHandle(Handle):
    def __init__(self, folder: ExperimentFolder) -> None:
        _ = folder.manifest  # A newer format is refused at once.
        self._location, self.name, self._scope = folder.root, folder.name, folder.name

    @property
    def folder(self) -> ExperimentFolder:
        """The experiment's current files, for authors of operations. This is not a stable API."""
        folder = ExperimentFolder(self._root, self.name, self._log or CallLog())
        if not folder.exists():
            raise NotFoundError(f"Experiment {self.name!r} is no longer in {folder.root}.")
        note_input(folder)
        return folder

    @property
    def manifest(self) -> Manifest:
        """The record of its model and settings, with the keys of `manifest.json` as attributes."""
        return self.folder.manifest

    @property
    def path(self) -> Location:
        """The experiment's folder, or a path-like URL if the database is remote."""
        return self.folder.path

    @property
    def study(self) -> type[Study]:
        """The built-in study that made its queries, or else the base class `Study`."""
        return BUILT_IN.get(self.manifest.settings.kind, Study)

    # What operations build on

    def _view(
        self,
        site: str | None = None,
        where: str | None = None,
        run: str | Sequence[str] | None = None,
    ) -> "View":
        """Return a lazy view of one site, limited by the SQL condition `where` and by `run`."""
        from fcdb.store.view import View

        return View.of(self.folder, site, where, run, self.study.reserved_names)

    def _coverage(self) -> dict[str, Any]:
        """Warn if the ingest is unfinished, and return `{"coverage": summary}`, or else `{}`.

        The dict is meant for a result's `attrs`.
        """
        if not (coverage := self.folder.coverage()).note:
            return {}
        warnings.warn(f"Experiment {self.name!r} is unfinished. {coverage.note}", stacklevel=4)
        return {"coverage": coverage.summary}

    def _one_run(
        self, query_id: str | int, run: str | None, columns: Sequence[str] | None = None
    ) -> "Selection":
        """Select one run of a stored query. `run` may be None if the query has only one."""
        selection = self._query(query_id, columns)
        present = selection.runs["run"].tolist()
        name = present[0] if run is None and len(present) == 1 else run
        if name not in present:
            raise NotFoundError(
                f"Query {query_id!r} has no run {run!r}. Choose from {', '.join(present)}."
            )
        return selection.with_runs(str(name))

    def _query(self, query_id: str | int, columns: Sequence[str] | None = None) -> "Selection":
        """Return one query's runs, or raise an error that says why it has none.

        `columns` are the columns of `queries` to load. The default is all that can label an array.
        """
        from fcdb.store.selection import Selection

        query_id, folder = str(query_id), self.folder
        if not (selection := Selection.of(folder, [query_id], columns)).queries.empty:
            return selection
        wanted = (pc.field("query_id") == query_id) | (pc.field("ordinal") < 3)
        statuses = folder.queries(["query_id", "status"], wanted).set_index("query_id")["status"]
        if query_id not in statuses:
            examples = ", ".join(statuses.index)
            fault = f"Experiment {self.name!r} has no query {query_id!r}. Its ids begin {examples}."
        elif statuses[query_id] == OK:
            fault = f"Query {query_id!r} is not stored yet. Run the ingest again to finish it."
        else:
            fault = f"Query {query_id!r} was not run, because {statuses[query_id]}."
        raise NotFoundError(fault)

    def _sibling(self, given: "ExperimentHandle | str") -> Self:
        """Return another experiment of this database, which shares this handle's call log.

        `given` is the experiment or its name. One from another database is refused.
        """
        return type(self)(_folder_in(self._root, given))._logging_to(self._log)


def _folder_in(root: Location, given: ExperimentHandle | str) -> ExperimentFolder:
    if isinstance(given, ExperimentHandle) and given._root == root:
        given = given.name
    if not isinstance(given, str):
        raise UsageError(
            "Give an experiment of the same database, or its name. `copy_to` brings one here."
        )
    # Listing every experiment would cost a bucket a few requests for each.
    if is_valid_name(given) and is_experiment(root / given):
        return ExperimentFolder(root, given)
    if not (names := experiment_names(root)):
        raise no_experiments(root)
    raise NotFoundError(
        f"There is no experiment {given!r} in {root}. Choose from {', '.join(names)}."
    )


class DatabaseHandle(Handle):
    _experiment_type: ClassVar[type[ExperimentHandle]] = ExperimentHandle
    _generated_type: ClassVar[type[ExperimentHandle]] = ExperimentHandle

    @validated
    def __init__(self, path: str | os.PathLike[str] | Location | None = None) -> None:
        self._location = root = chosen_database(path)
        # For a URL this is the first request, so a wrong address or wrong credentials show at once.
        if root.is_file():
            raise UsageError(f"{root} is a file, but a database is a folder. Name the folder.")
        refresh_catalog(root, after_writing=False)

    @property
    def path(self) -> Location:
        """Its folder. For a remote database, this is a path-like object whose `str` is the URL."""
        return self._root

    @property
    def experiments(self) -> list[str]:
        """The names of its experiments."""
        return experiment_names(self.path)

    def __iter__(self) -> Iterator[str]:
        return iter(self.experiments)

    def __getitem__(self, name: Any) -> Any:
        return self._experiment_type(_folder_in(self.path, name))._logging_to(self._log)

    def _folder(self, name: str) -> ExperimentFolder:
        """Return an experiment's folder without reading it, so that a damaged one can be named."""
        return _folder_in(self.path, name)

    @validated
    def select(self, names: Sequence[str] | None = None) -> list[Any]:
        """Return several experiments.

        Parameters
        ----------
        names
            Their names. By default, all experiments that can be read.
        """
        db = self._for_call()
        return [self._returning(db[n]) for n in names or (f.name for f in readable(db.path).tables)]

    @validated
    def one(self, name: str | None = None) -> Any:
        """Return one experiment.

        Parameters
        ----------
        name
            Its name, which can be left out if the database has only one.
        """
        if not name and len(self.experiments) > 1:
            raise UsageError(f"Name one of the experiments: {', '.join(self.experiments)}.")
        return self.select([name] if name else None)[0]
