"""Cached access to one experiment's result tables, for the report and the figures."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from fcdb.errors import NotFoundError
from fcdb.store.catalog import session
from fcdb.store.folder import ExperimentFolder
from fcdb.store.results import is_saved, result_file, result_tables
from fcdb.store.selection import Selection
from fcdb.store.sql_views import survey
from fcdb.store.staleness import is_stale, renewal_commands
from fcdb.store.tables import TABLES

MAX_SAMPLED_QUERIES = 300


class MissingResultError(NotFoundError):
    """A result that the report needs is absent, because it does not apply or is not computed."""


class NotComputedError(MissingResultError):
    """A result is absent or out of date. The message names the command that computes it."""


class Results:
    """A reader of one experiment's result tables, which caches each SQL statement's rows."""

    def __init__(self, folder: ExperimentFolder, beside: Sequence[ExperimentFolder] = ()) -> None:
        """Read the experiment in `folder`. `beside` lists all the experiments on the same page."""
        self.folder, self.name, self.beside = folder, folder.name, beside
        self._frames: dict[str, pd.DataFrame] = {}
        self._usable: set[tuple[str, ...]] = set()

    @cached_property
    def tables(self) -> list[str]:
        """The names of the experiment's result tables."""
        return result_tables(self.folder)

    @cached_property
    def facts(self) -> dict[str, Any]:
        """The experiment's row of the SQL table `experiments`."""
        return dict(self.sql("FROM experiments").to_dict("records")[0])

    @cached_property
    def sampled_ids(self) -> list[str]:
        """The ids of a pseudo-random sample of the stored queries, which is the same every time."""
        order = "SELECT query_id FROM queries WHERE status = 'ok' ORDER BY md5(query_id)"
        return list(self.sql(f"{order} LIMIT {MAX_SAMPLED_QUERIES}")["query_id"])

    @cached_property
    def sample(self) -> Selection:
        """The selection of the queries in `sampled_ids`."""
        return Selection.of(self.folder, self.sampled_ids, columns=[])

    def has(self, table: str) -> bool:
        """Return whether fcdb has computed a table. A user's table of that name does not count."""
        return table in self.tables and not is_saved(self.folder, table)

    def require_usable(self, table: str, *others: str) -> None:
        """Raise `NotComputedError` if `table` is stale, or if it or one of `others` is damaged."""
        if (names := (table, *others)) in self._usable:
            return
        readable = survey(self.folder.root, self.name, names).tables.get(self.folder, {})
        if any(self.has(name) and name not in readable for name in names):
            raise NotComputedError(f"These results cannot be read. Run `fcdb verify {self.name}`.")
        if is_stale(self.folder, table):
            raise self.not_computed(table)
        self._usable.add(names)

    def _is_outdated(self, table: str) -> bool:
        """Return whether a stored table was computed by a method that is now known to be wrong."""
        check, file = TABLES[table].is_outdated, result_file(self.folder, table)
        return bool(check and file.exists() and check(self.folder, file))

    def sql(self, statement: str, *needs: str) -> pd.DataFrame:
        """Run SQL and return its rows, which are cached by statement.

        Raise `NotComputedError` if one of the result tables `needs` is missing, or was computed by
        a method that is now known to be wrong.
        """
        for table in needs:
            if not self.has(table) or self._is_outdated(table):
                raise self.not_computed(table)
        if statement not in self._frames:
            self._frames[statement] = session(self.folder.root, self.name).sql(statement).df()
        return self._frames[statement]

    def rows(self, table: str, **equal_to: Any) -> pd.DataFrame:
        """Return a result table's rows that have these column values. Raise if there are none."""
        rows = self.matching(self.sql(f"FROM {table} ORDER BY ALL", table), **equal_to)
        # Tables that an earlier release wrote may lack some columns.
        names = TABLES[table].schema.names
        return rows.assign(**{name: np.nan for name in names if name not in rows})

    def current_rows(self, table: str) -> pd.DataFrame:
        """Return all rows of a result table, or raise `NotComputedError` if it is missing or stale.

        Use this for a table that names another experiment, which may since have been removed.
        """
        if not self.has(table) or is_stale(self.folder, table):
            raise self.not_computed(table)
        return self.rows(table)

    def matching(self, rows: pd.DataFrame, **equal_to: Any) -> pd.DataFrame:
        """Return the rows that have these column values. Raise an error if none do."""
        for column, value in equal_to.items():
            rows = rows[(rows[column] == value).fillna(False)]
        if rows.empty:
            raise self.inapplicable()
        return rows

    def inapplicable(self) -> MissingResultError:
        """Return the error for a result that does not apply to this experiment."""
        return MissingResultError(
            f"These data cannot support it. `fcdb analyze {self.name}` says why."
        )

    def not_computed(self, table: str) -> NotComputedError:
        """Return the error for a table that is absent, or too far out of date to be shown."""
        if self.has(table):
            return NotComputedError(
                f"This is out of date. {renewal_commands(self.folder, [table])}"
            )
        command = TABLES[table].made_by
        if TABLES[table].needs_other:
            command += " OTHER"
        elif command == "fcdb patch" and self.has("patching"):
            command = "fcdb analyze"  # The patches are stored, and only their summary is missing.
        return NotComputedError(f"Run `{command} {self.name}` to fill this in.")
