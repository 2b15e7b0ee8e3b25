"""One experiment's result tables, as the report reads them."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from fcdb.errors import NotFoundError
from fcdb.queries.saved import saved_statement
from fcdb.store.catalog import session
from fcdb.store.folder import ExperimentFolder
from fcdb.store.results import is_saved, is_stale, renewal_commands, result_file, result_tables
from fcdb.store.selection import Selection
from fcdb.store.tables import TABLES
from fcdb.studies import BUILT_IN, Study
from fcdb.studies.forced_completion.findings.finding import INAPPLICABLE, NOT_COMPUTED
from fcdb.studies.forced_completion.tables import SCHEMAS

MAX_SAMPLED_QUERIES = 300


class MissingResultError(NotFoundError):
    """A result that has not been computed, or that does not apply."""

    def __init__(self, message: str, status: str) -> None:
        super().__init__(message)
        self.status = status


class Results:
    def __init__(self, folder: ExperimentFolder, beside: Sequence[ExperimentFolder] = ()) -> None:
        """`beside` holds all the experiments of its page."""
        self.folder, self.name, self.beside = folder, folder.name, beside
        self._frames: dict[str, pd.DataFrame] = {}

    @property
    def study(self) -> type[Study]:
        """A user's own class may not be imported, so the base class stands for it."""
        return BUILT_IN.get(self.folder.manifest.settings.kind, Study)

    @cached_property
    def tables(self) -> list[str]:
        return result_tables(self.folder)

    @cached_property
    def facts(self) -> dict[str, Any]:
        """Its row of `experiments`."""
        return dict(self.sql("FROM experiments").to_dict("records")[0])

    @cached_property
    def sampled_ids(self) -> list[str]:
        """Some stored queries, shuffled in the same way every time."""
        order = "SELECT query_id FROM queries WHERE status = 'ok' ORDER BY md5(query_id)"
        return list(self.sql(f"{order} LIMIT {MAX_SAMPLED_QUERIES}")["query_id"])

    @cached_property
    def sample(self) -> Selection:
        return Selection.of(self.folder, self.sampled_ids, columns=[])

    def has(self, table: str) -> bool:
        """Return whether fcdb has computed a table. One that the user saved may have its name."""
        return table in self.tables and not is_saved(self.folder, table)

    def _is_outdated(self, table: str) -> bool:
        """Return whether a table of one file was made by a method that is known to be wrong."""
        check, file = table in TABLES and TABLES[table].is_outdated, result_file(self.folder, table)
        return bool(check and file.exists() and check(self.folder, file))

    def sql(self, statement: str, *needs: str) -> pd.DataFrame:
        """Return a statement's rows. It `needs` some result tables, which may be missing."""
        for table in needs:
            if not self.has(table) or self._is_outdated(table):
                raise self.not_computed(table)
        if statement not in self._frames:
            self._frames[statement] = session(self.folder.root, self.name).sql(statement).df()
        return self._frames[statement]

    def rows(self, table: str, **equal_to: Any) -> pd.DataFrame:
        """Return rows of a small table. There is at least one."""
        rows = self.matching(self.sql(f"FROM {table} ORDER BY ALL", table), **equal_to)
        # Results of an older method lack some columns.
        names = SCHEMAS[table].names if table in SCHEMAS else ()
        return rows.assign(**{name: np.nan for name in names if name not in rows})

    def current_rows(self, table: str) -> pd.DataFrame:
        """Return a table that rests on another experiment. If stale, it may name a removed one."""
        if not self.has(table) or is_stale(self.folder, table):
            raise self.not_computed(table)
        return self.rows(table)

    def saved(self, name: str, *needs: str, **equal_to: Any) -> pd.DataFrame:
        return self.matching(self.sql(saved_statement(name).sql, *needs), **equal_to)

    def curve(self, measure: str, readout: str, subset: str = "all", **run: str) -> pd.DataFrame:
        rows = self.rows("curves", measure=measure, readout=readout, subset=subset, **run)
        return self.matching(rows.dropna(subset="mean").sort_values("layer"))

    def matching(self, rows: pd.DataFrame, **equal_to: Any) -> pd.DataFrame:
        """Return the rows that have these values. Without any, the result does not apply."""
        for column, value in equal_to.items():
            rows = rows[(rows[column] == value).fillna(False)]
        if rows.empty:
            raise self.inapplicable()
        return rows

    def inapplicable(self) -> MissingResultError:
        return MissingResultError(
            f"These data cannot support it. `fcdb analyze {self.name}` says why.", INAPPLICABLE
        )

    def not_computed(self, table: str) -> MissingResultError:
        """Return the error for a table that is absent, or too far out of date to be shown."""
        if self.has(table):
            advice = renewal_commands(self.folder, [table])
            return MissingResultError(f"This is out of date. {advice}", NOT_COMPUTED)
        command = f"analyze {self.name}"
        if table in ("cross_transfer", "generation_curves"):
            command = f"transfer OTHER {self.name}"
        elif table.startswith("patch") and not self.has("patching"):
            if "patching" not in self.study.report_sections:
                return self.inapplicable()
            command = f"patch {self.name}"
        return MissingResultError(f"Run `fcdb {command}` to fill this in.", NOT_COMPUTED)
