"""The SQL sessions of the API, which warn when a statement uses a table that is out of date."""

import warnings
from functools import cache

from fcdb.renewal import renewal_advice
from fcdb.result_states import result_state, stated_coverage
from fcdb.store.catalog import Session
from fcdb.store.folder import ExperimentFolder
from fcdb.store.locations import Location
from fcdb.store.survey import Survey


class _WarningSession(Session):
    def check(self, found: Survey, words: set[str]) -> None:
        for folder, tables in found.tables.items():
            for view, files in tables.items():
                table = files[0].parent.name if files else view
                if view in words and (message := _warning(folder, table)):
                    warnings.warn(message, stacklevel=5)
                elif table != view and table in words and view not in words:
                    warnings.warn(
                        f"Across experiments, {table} is fcdb's own table. The one that you saved "
                        f"in {folder.name!r} is {view}.",
                        stacklevel=5,
                    )


def _warning(folder: ExperimentFolder, table: str) -> str | None:
    state = result_state(folder, table)
    if state == "stale":
        return (
            f"Table {table} of experiment {folder.name!r} is stale: the data, another result or "
            f"the method that it was computed from has changed. {renewal_advice(folder, [table])}"
        )
    if state == "partial" and (counts := stated_coverage(folder, table)):
        return (
            f"Experiment {folder.name!r} has grown since table {table} was made, so it "
            f"covers {counts[0]:,} of {counts[1]:,} queries. {renewal_advice(folder, [table])}"
        )
    return None


@cache
def session(root: Location, experiment: str | None) -> Session:
    """Return a session that lasts as long as the process, as a lazy relation needs it to."""
    return _WarningSession(root, experiment)
