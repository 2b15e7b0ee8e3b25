"""Bringing an experiment's result tables up to date."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cache, partial
from typing import Any

import pandas as pd
import pyarrow as pa

from fcdb.analysis.jobs.job import Context, Job
from fcdb.analysis.jobs.scheduling import Workers, workers
from fcdb.errors import NotApplicableError, NotFoundError
from fcdb.store.catalog import refresh_catalog
from fcdb.store.folder import ExperimentFolder
from fcdb.store.results import (
    METHOD_VERSION,
    Provenance,
    is_stale,
    pools_prompt_lengths,
    read_provenance,
    result_tables,
    table_version,
    writing_result,
)
from fcdb.store.user_tables import schema_of
from fcdb.terminal import Reporter


def analyze(
    folder: ExperimentFolder,
    jobs: Sequence[Job],
    only: Sequence[str] | None,
    scheduler: str | None,
    reporter: Reporter,
) -> list[str]:
    """Compute the tables that are missing or stale, and return their names."""
    known = [table for job in jobs for table in job.tables]
    if unknown := [table for table in only or () if table not in known]:
        choices = f"Choose from {', '.join(known)}" if known else "Its study has none"
        raise NotApplicableError(
            f"There is no analysis {unknown[0]!r} for experiment {folder.name!r}. {choices}."
        )
    present = set(result_tables(folder))
    idle = [job for job in jobs if job.summarises and present.isdisjoint(job.needs)]
    if any(table in job.tables for job in idle for table in only or ()):
        raise NotFoundError(f"Experiment {folder.name!r} has no patches yet. Run `fcdb patch`.")
    jobs, wanted = [job for job in jobs if job not in idle], set(only or known)
    with folder.lock_for(partial(_due, folder, jobs, wanted)) as due:
        if not folder.committed():
            raise NotFoundError(
                f"Experiment {folder.name!r} holds no activations yet. Run its ingest again."
            )
        if due:
            selection_by = cache(lambda select: select(folder))
            with workers(scheduler) as pool:
                for job, tables in due:
                    _run(job, tables, folder, partial(selection_by, job.select), pool, reporter)
            refresh_catalog(folder.root)
    for table in (table for table in known if table in wanted):
        provenance = read_provenance(folder, table)
        for note in provenance.notes if provenance else ():
            reporter.say(f"{folder.name}: {note}")
    return [table for _, tables in due for table in tables]


def _provenance(folder: ExperimentFolder, job: Job) -> Provenance:
    parameters = {"method_version": METHOD_VERSION} | job.parameters
    # A table can go stale through another experiment, which changes no file here.
    if stale := [table for table in job.needs if is_stale(folder, table)]:
        parameters["stale_inputs"] = stale
    return Provenance(
        "" if job.summarises else folder.data_version(),
        parameters,
        inputs={table: table_version(folder, table) for table in job.needs},
    )


def _due(
    folder: ExperimentFolder, jobs: Sequence[Job], wanted: set[str]
) -> list[tuple[Job, Sequence[str]]]:
    """Return the jobs to run, in order, each with the tables that it is to fill."""
    for job in reversed(jobs):
        if not wanted.isdisjoint(job.tables):
            # Tables that are made together are read together, so they are renewed together.
            wanted = wanted.union(job.needs, () if job.separable else job.tables)
    due: list[tuple[Job, Sequence[str]]] = []
    for job in jobs:
        if not (tables := [table for table in job.tables if table in wanted]):
            continue
        current = _provenance(folder, job)
        has_new_input = any(table in job.needs for _, earlier in due for table in earlier)
        stale = [
            table
            for table in tables
            if has_new_input
            or read_provenance(folder, table) != current
            or pools_prompt_lengths(folder, table)
        ]
        if stale:
            due.append((job, stale if job.separable else tables))
    return due


def _run(
    job: Job,
    tables: Sequence[str],
    folder: ExperimentFolder,
    select: Callable[[], Any],
    pool: Workers,
    reporter: Reporter,
) -> None:
    records = {table: _provenance(folder, job) for table in tables}
    context = Context(folder, select, pool, reporter, lambda t, line: records[t].notes.append(line))
    with ExitStack() as stack:

        def start(table: str, schema: pa.Schema) -> Callable[[pd.DataFrame], None]:
            return stack.enter_context(writing_result(folder, table, schema, records[table]))

        append = {table: start(table, job.tables[table]) for table in tables if job.tables[table]}
        for frames in job.run(context, tables):
            for table, frame in frames.items():
                if table not in append:
                    append[table] = start(table, schema_of(frame))
                append[table](frame)
