"""What every analysis job is given, and what it yields."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from operator import length_hint
from typing import TypeVar

import pandas as pd
import xarray as xr

from fcdb.analysis.jobs.scheduling import Workers
from fcdb.errors import NotApplicableError
from fcdb.store.selection import Selection
from fcdb.terminal import Reporter

Result = TypeVar("Result")
# Rows, by the name of their table.
Frames = dict[str, pd.DataFrame]


@dataclass(frozen=True)
class Context:
    selection: Selection
    pool: Workers
    reporter: Reporter
    note: Callable[[str, str], None]
    """Record a line about a table."""

    @cached_property
    def labels(self) -> xr.DataArray:
        """The query ids, with every per-query coordinate."""
        return self.selection.labels()

    def run(
        self,
        label: str,
        tasks: Iterable[Callable[[], Result]],
        *,
        n_tasks: int = 0,
        in_processes: bool = False,
    ) -> Iterator[Result]:
        """`n_tasks` is for tasks that are made as they are needed."""
        total = length_hint(tasks, n_tasks)
        with self.reporter.progress(f"{self.selection.folder.name}: {label}", total) as advance:
            for results in self.pool.waves(tasks, in_processes=in_processes):
                yield from results
                advance(len(results))

    @contextmanager
    def if_applicable(self, table: str, what: str) -> Iterator[None]:
        """Skip the rest of the block, with a note, if the data cannot support it."""
        try:
            yield
        except NotApplicableError as obstacle:
            self.note(table, f"{what} does not apply, because {obstacle}.")
