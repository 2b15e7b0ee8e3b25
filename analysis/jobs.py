"""The jobs that fill a study's result tables, and running those whose inputs have changed."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from operator import length_hint
from typing import Any, TypeVar

import pandas as pd
import xarray as xr

from fcdb.analysis.scheduling import Workers, workers
from fcdb.errors import NotApplicableError, NotFoundError
from fcdb.store.folder import ExperimentFolder
from fcdb.store.labelled import Labelled
from fcdb.store.materialize import Output, Part, due_parts, materialize, writing
from fcdb.store.results import made_by, note_input, read_provenance, result_tables
from fcdb.store.selection import Selection
from fcdb.store.staleness import Staleness
from fcdb.store.tables import Table
from fcdb.terminal import Reporter

Result = TypeVar("Result")
# Rows, by the name of their table.
Frames = dict[str, pd.DataFrame]


@dataclass(frozen=True)
class Context:
    """What a running job is given: its experiment, selected runs, workers and reporter."""

    folder: ExperimentFolder
    select: Callable[[], Selection]
    pool: Workers
    reporter: Reporter
    note: Callable[[str, str], None]
    """A function of a table's name and a message for the user, which is stored with that table."""

    @property
    def selection(self) -> Selection:
        """The queries and runs that the job works on."""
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
        """Run `tasks` on the workers, and yield their results in order, with a progress bar.

        `n_tasks` gives the total if `tasks` is a generator. `in_processes` uses processes instead
        of threads, for tasks that hold the GIL.
        """
        total = length_hint(tasks, n_tasks)
        with self.reporter.progress(f"{self.folder.name}: {label}", total) as advance:
            waves = self.pool.waves_in_processes if in_processes else self.pool.waves
            for results in waves(tasks):
                yield from results
                advance(len(results))

    @contextmanager
    def if_applicable(self, table: str, what: str) -> Iterator[None]:
        """Suppress a `NotApplicableError` in the block, and store its reason as a message.

        The message says that `what` does not apply. It is kept in the provenance of `table`.
        """
        try:
            yield
        except NotApplicableError as reason:
            self.note(table, f"{what} does not apply, because {reason}.")


@dataclass(frozen=True, eq=False)
class Job:
    """A function that computes some result tables, with its parameters and the tables it reads.

    `run` takes a `Context` and the names of the tables to fill, and yields rows by table name.
    """

    run: Callable[[Context, Sequence[str]], Iterator[Frames]]
    tables: Sequence[Table]
    parameters: dict[str, Any] = field(default_factory=dict)
    needs: tuple[str, ...] = ()
    """The tables that the job reads. It runs after they are filled, and again if they change."""
    separable: bool = False
    """Whether the job can fill some of its tables without the rest."""
    summarises: bool = False
    """Whether the job reads only `needs`, and so has no work until one of those tables exists."""
    select: Callable[[ExperimentFolder], Selection] = Selection.of

    @property
    def names(self) -> list[str]:
        """The names of the tables that the job fills."""
        return [table.name for table in self.tables]


def run_jobs(
    folder: ExperimentFolder,
    jobs: Sequence[Job],
    only: Sequence[str] | None,
    scheduler: str | None,
    reporter: Reporter,
) -> list[str]:
    """Run the `jobs` whose tables are missing or stale, and return those tables' names.

    The tables are stored in `folder`. `only` limits the work to some tables and the tables that
    they need. `scheduler` chooses the workers.
    """
    known = [name for job in jobs for name in job.names]
    if unknown := [table for table in only or () if table not in known]:
        choices = f"Choose from {', '.join(known)}" if known else "Its study has none"
        raise NotApplicableError(
            f"There is no analysis {unknown[0]!r} for experiment {folder.name!r}. {choices}."
        )
    present = set(result_tables(folder))
    idle = [job for job in jobs if job.summarises and present.isdisjoint(job.needs)]
    for job in (job for job in idle if not set(only or ()).isdisjoint(job.names)):
        table = job.needs[0]
        raise NotFoundError(
            f"Experiment {folder.name!r} has no {table} yet. Run `{made_by(table)}`."
        )
    if not folder.committed():
        raise NotFoundError(
            f"Experiment {folder.name!r} holds no activations yet. Run its ingest again."
        )
    steps, computed = _steps([job for job in jobs if job not in idle], set(only or known)), []

    def has_work() -> bool:
        staleness = Staleness()
        return any(due_parts(*_parts(folder, *step, staleness), staleness) for step in steps)

    with writing(folder, has_work) as is_due:
        if is_due:
            selection_by = cache(lambda select: select(folder))
            with workers(scheduler) as pool:
                for job, wanted in steps:
                    staleness = Staleness()
                    own, parts = _parts(folder, job, wanted, staleness)
                    if due := due_parts(own, parts, staleness):
                        run = partial(
                            _run, job, own, partial(selection_by, job.select), pool, reporter
                        )
                        materialize(own, due, run, replace=True)
                        computed += [part.table.name for part in due]
    for table in (table for table in known if table in (only or known)):
        provenance = read_provenance(folder, table)
        for note in provenance.notes if provenance else ():
            reporter.say(f"{folder.name}: {note}")
    return computed


def _steps(jobs: Sequence[Job], wanted: set[str]) -> list[tuple[Job, set[str]]]:
    """Return the jobs that the `wanted` tables need, in order, each with its tables to fill."""
    for job in reversed(jobs):
        if not wanted.isdisjoint(job.names):
            # Tables that are made together are read together, so they are renewed together.
            wanted = wanted.union(job.needs, () if job.separable else job.names)
    return [(job, own) for job in jobs if (own := wanted.intersection(job.names))]


def _parts(
    folder: ExperimentFolder, job: Job, wanted: set[str], staleness: Staleness
) -> tuple[ExperimentFolder, list[Part]]:
    """Return a copy of `folder` that logs this job's reads, and a `Part` for each table to fill.

    Those are the job's tables that are in `wanted`, whether or not they are up to date. A `Part`
    describes a table's output and parameters. `staleness` gives the state of its inputs.
    """
    own = folder.with_new_log()
    for table in job.needs:
        note_input(own, table, version=staleness.version(own, table))
    # A table can go stale through another experiment, which changes no file here.
    stale = [table for table in job.needs if staleness.is_stale(own, table)]
    parameters = job.parameters | {"stale_inputs": stale or None}
    tables = (table for table in job.tables if table.name in wanted)
    return own, [Part(t, None, parameters, uses_activations=not job.summarises) for t in tables]


def _run(
    job: Job,
    folder: ExperimentFolder,
    select: Callable[[], Any],
    pool: Workers,
    reporter: Reporter,
    output: Output,
) -> None:
    """Run one job, and append the rows and notes that it produces to `output`.

    `select` returns the `Selection` of queries and runs that the job works on.
    """

    def note(table: str, line: str) -> None:
        output.notes.get(table, []).append(line)

    def selected() -> Any:
        selection = select()  # Jobs share it, so each must record that it reads these columns.
        folder.note_labels(selection.queries.columns)
        return selection

    tables = [name for name in job.names if name in output.due or not job.separable]
    for frames in job.run(Context(folder, selected, pool, reporter, note), tables):
        for table, frame in frames.items():
            output.append(table, frame)
