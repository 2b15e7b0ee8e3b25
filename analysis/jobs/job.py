"""A job fills some result tables. This is what it declares, is given and yields."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from operator import length_hint
from typing import Any, TypeVar

import pandas as pd
import xarray as xr

from fcdb.analysis.jobs.scheduling import Workers
from fcdb.errors import NotApplicableError
from fcdb.store.folder import ExperimentFolder
from fcdb.store.labelled import Labelled
from fcdb.store.selection import Selection
from fcdb.store.tables import Table
from fcdb.terminal import Reporter

Result = TypeVar("Result")
# Rows, by the name of their table.
Frames = dict[str, pd.DataFrame]


@dataclass(frozen=True)
class Context:
    folder: ExperimentFolder
    select: Callable[[], Selection]
    pool: Workers
    reporter: Reporter
    note: Callable[[str, str], None]
    """Record a line about a table."""

    @property
    def selection(self) -> Selection:
        return self.select()

    @cached_property
    def labels(self) -> xr.DataArray:
        """The query ids, with every per-query coordinate."""
        return Labelled(self.selection).labels()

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
        with self.reporter.progress(f"{self.folder.name}: {label}", total) as advance:
            waves = self.pool.waves_in_processes if in_processes else self.pool.waves
            for results in waves(tasks):
                yield from results
                advance(len(results))

    @contextmanager
    def if_applicable(self, table: str, what: str) -> Iterator[None]:
        """Skip the rest of the block, with a note, if the data cannot support it."""
        try:
            yield
        except NotApplicableError as obstacle:
            self.note(table, f"{what} does not apply, because {obstacle}.")


@dataclass(frozen=True, eq=False)
class Job:
    run: Callable[[Context, Sequence[str]], Iterator[Frames]]
    tables: Sequence[Table]
    parameters: dict[str, Any] = field(default_factory=dict)
    needs: tuple[str, ...] = ()
    """The tables that it reads. It runs after the jobs that fill them, and again if they change."""
    separable: bool = False
    """Whether it can fill some of its tables without the rest."""
    summarises: bool = False
    """Whether it reads those tables alone, and so has no work until one of them exists."""
    select: Callable[[ExperimentFolder], Selection] = Selection.of

    @property
    def names(self) -> list[str]:
        return [table.name for table in self.tables]
