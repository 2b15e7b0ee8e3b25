"""One experiment's result tables, as the report reads them."""

from functools import cached_property
from typing import Any

import pandas as pd

from fcdb.errors import NotFoundError
from fcdb.queries.saved import saved_statement
from fcdb.sql import session
from fcdb.store.folder import ExperimentFolder
from fcdb.store.results import result_tables


class MissingResultError(NotFoundError):
    """A result that has not been computed, or that does not apply."""

    def __init__(self, message: str, status: str) -> None:
        super().__init__(message)
        self.status = status


class Results:
    def __init__(self, folder: ExperimentFolder) -> None:
        self.folder, self.name = folder, folder.name
        self._frames: dict[str, pd.DataFrame] = {}

    @cached_property
    def _tables(self) -> list[str]:
        return result_tables(self.folder)

    def has(self, table: str) -> bool:
        return table in self._tables

    def sql(self, statement: str, *needs: str) -> pd.DataFrame:
        for table in needs:
            if not self.has(table):
                commands = {"patch": f"patch {self.name}", "cross": f"transfer OTHER {self.name}"}
                command = commands.get(table[:5], f"analyze {self.name}")
                if table.startswith("patch") and self.folder.manifest.settings.kind != "pairs":
                    raise self.inapplicable()
                raise MissingResultError(f"Run `fcdb {command}` to fill this in.", "not computed")
        if statement not in self._frames:
            self._frames[statement] = session(self.folder.root, self.name).sql(statement).df()
        return self._frames[statement]

    def rows(self, table: str, **equal_to: Any) -> pd.DataFrame:
        """Rows of a small table. There is at least one."""
        return self._some(self.sql(f"FROM {table} ORDER BY ALL", table), equal_to)

    def saved(self, name: str, *needs: str, **equal_to: Any) -> pd.DataFrame:
        return self._some(self.sql(saved_statement(name).sql, *needs), equal_to)

    def curve(self, measure: str, readout: str, subset: str = "all", **run: str) -> pd.DataFrame:
        rows = self.rows("curves", measure=measure, readout=readout, subset=subset, **run)
        return self._some(rows.dropna(subset="mean").sort_values("layer"), {})

    def inapplicable(self) -> MissingResultError:
        return MissingResultError(
            f"This set cannot support it. `fcdb analyze {self.name}` says why.", "does not apply"
        )

    def _some(self, rows: pd.DataFrame, equal_to: dict[str, Any]) -> pd.DataFrame:
        for column, value in equal_to.items():
            rows = rows[(rows[column] == value).fillna(False)]
        if rows.empty:
            raise self.inapplicable()
        return rows
