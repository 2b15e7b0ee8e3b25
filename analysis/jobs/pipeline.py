"""Bringing the tables of an experiment's study up to date."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

from fcdb.analysis.jobs.job import Context, Job
from fcdb.analysis.jobs.scheduling import Workers, workers
from fcdb.errors import NotApplicableError, NotFoundError
from fcdb.store.folder import ExperimentFolder
from fcdb.store.materialize import Output, Part, due_parts, materialize, writing
from fcdb.store.results import Staleness, made_by, note_input, read_provenance, result_tables
from fcdb.terminal import Reporter


def run_jobs(
    folder: ExperimentFolder,
    jobs: Sequence[Job],
    only: Sequence[str] | None,
    scheduler: str | None,
    reporter: Reporter,
) -> list[str]:
    """Compute the tables that are missing or stale, and return their names."""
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
        judge = Staleness()
        return any(due_parts(*_parts(folder, *step, judge), judge) for step in steps)

    with writing(folder, has_work) as is_due:
        if is_due:
            selection_by = cache(lambda select: select(folder))
            with workers(scheduler) as pool:
                for job, wanted in steps:
                    judge = Staleness()
                    own, parts = _parts(folder, job, wanted, judge)
                    if due := due_parts(own, parts, judge):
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
    """Return the jobs that the wanted tables rest on, in order, each with its tables to fill."""
    for job in reversed(jobs):
        if not wanted.isdisjoint(job.names):
            # Tables that are made together are read together, so they are renewed together.
            wanted = wanted.union(job.needs, () if job.separable else job.names)
    return [(job, own) for job in jobs if (own := wanted.intersection(job.names))]


def _parts(
    folder: ExperimentFolder, job: Job, wanted: set[str], judge: Staleness
) -> tuple[ExperimentFolder, list[Part]]:
    """Return the experiment with a log of this job's own reads, and the files that it writes."""
    own = folder.with_new_log()
    for table in job.needs:
        note_input(own, table, version=judge.version(own, table))
    # A table can go stale through another experiment, which changes no file here.
    stale = [table for table in job.needs if judge.is_stale(own, table)]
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
    def note(table: str, line: str) -> None:
        output.notes.get(table, []).append(line)

    tables = [name for name in job.names if name in output.due or not job.separable]
    for frames in job.run(Context(folder, select, pool, reporter, note), tables):
        for table, frame in frames.items():
            output.append(table, frame)
