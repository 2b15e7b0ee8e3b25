"""Bringing an experiment's result tables up to date."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from fcdb.analysis import controls, groups, statistics
from fcdb.analysis.jobs.job import Context, Frames
from fcdb.analysis.jobs.scheduling import Workers, workers
from fcdb.analysis.probes import cross_domain, folds, label_swaps
from fcdb.analysis.probes import fitting as probes
from fcdb.errors import NotFoundError, UsageError
from fcdb.store.catalog import refresh_catalog
from fcdb.store.folder import ExperimentFolder
from fcdb.store.results import (
    METHOD_VERSION,
    Provenance,
    input_version,
    read_provenance,
    result_tables,
    writing_result,
)
from fcdb.store.selection import Selection
from fcdb.store.tables import PATCH_SUMMARIES
from fcdb.studies.forced_completion.comparisons import tests_job
from fcdb.studies.forced_completion.findings.questions import findings_job
from fcdb.studies.forced_completion.patch_summaries import patch_summaries_job
from fcdb.studies.forced_completion.per_layer import probes_job, transfer_job
from fcdb.studies.forced_completion.per_query import PER_QUERY_TABLES, per_query_job
from fcdb.studies.forced_completion.summaries import (
    CURVE_TABLES,
    curves_job,
    knowledge_job,
    verdicts_job,
)
from fcdb.studies.forced_completion.tables import BATTERY, SCHEMAS
from fcdb.terminal import Reporter


@dataclass(frozen=True)
class Job:
    run: Callable[[Context, Sequence[str]], Iterator[Frames]]
    tables: tuple[str, ...]
    parameters: dict[str, Any] = field(default_factory=dict)
    needs: tuple[str, ...] = ()
    """Tables of earlier jobs that it reads."""
    separable: bool = False
    """Whether it can fill some of its tables without the rest."""


_RESAMPLING = {
    "seed": statistics.SEED,
    "resamples": statistics.N_RESAMPLES,
    "confidence": statistics.CONFIDENCE,
    "max_hidden_variance": groups.MAX_HIDDEN_VARIANCE,
    "min_queries": statistics.MIN_QUERIES,
}
_PROBING = _RESAMPLING | {
    "folds": folds.N_FOLDS,
    "max_group_share": folds.MAX_GROUP_SHARE,
    "C": probes.C,
    "max_iterations": probes.MAX_ITERATIONS,
}
_TRANSFER = _PROBING | {"variance_inflation": cross_domain.VARIANCE_INFLATION}
_VERDICT = _RESAMPLING | {
    "min_depth": controls.MIN_DEPTH,
    "margin": controls.EQUIVALENCE_MARGIN,
    "max_imbalance": controls.MAX_IMBALANCE,
}
JOBS = (
    Job(per_query_job, tuple(PER_QUERY_TABLES), separable=True),
    Job(
        probes_job,
        ("probes", "probe_scores", "probe_directions", "probe_null", "probe_baseline"),
        _PROBING | {"swaps": label_swaps.N_SWAPS},
    ),
    Job(transfer_job, ("transfer", "transfer_gap"), _TRANSFER),
    Job(knowledge_job, ("knowledge",), needs=("behaviour",)),
    Job(curves_job, ("curves",), _RESAMPLING, needs=(*CURVE_TABLES, "knowledge")),
    Job(tests_job, ("tests",), _TRANSFER, needs=(*CURVE_TABLES, "transfer", "transfer_gap")),
    Job(verdicts_job, ("verdicts",), _VERDICT, needs=("behaviour", "controls", "knowledge")),
    Job(patch_summaries_job, PATCH_SUMMARIES, _RESAMPLING),
    Job(
        findings_job,
        ("findings",),
        _RESAMPLING | {"alpha": statistics.ALPHA},
        needs=(
            *("behaviour", "attention", "controls", "curves", "verdicts"),
            *("probe_null", "probe_scores", "transfer_gap", "patch_tests"),
        ),
    ),
)


def analyze(
    folder: ExperimentFolder,
    only: Sequence[str] | None,
    scheduler: str | None,
    reporter: Reporter,
) -> list[str]:
    """Compute the tables that are missing or stale, and return their names."""
    known = (*BATTERY, *PATCH_SUMMARIES)
    if unknown := [table for table in only or () if table not in known]:
        raise UsageError(f"There is no analysis {unknown[0]!r}. Choose from {', '.join(known)}.")
    wanted = set(only or known)
    if not _has_patches(folder):
        if only and wanted.intersection(PATCH_SUMMARIES):
            raise NotFoundError(f"Experiment {folder.name!r} has no patches yet. Run `fcdb patch`.")
        wanted -= set(PATCH_SUMMARIES)
    with folder.lock():
        if not folder.committed():
            raise NotFoundError(
                f"Experiment {folder.name!r} holds no activations yet. Run its ingest again."
            )
        due = _due(folder, wanted)
        if due:
            selection = Selection.of(folder)
            with workers(scheduler) as pool:
                for job, tables in due:
                    _run(job, tables, selection, pool, reporter)
                    refresh_catalog(folder.root)
    for table in (table for table in SCHEMAS if table in wanted):
        provenance = read_provenance(folder, table)
        for note in provenance.notes if provenance else ():
            reporter.say(f"{folder.name}: {note}")
    return [table for _, tables in due for table in tables]


def _provenance(folder: ExperimentFolder, job: Job) -> Provenance:
    version = input_version(folder, job.tables[0])
    return Provenance(version, {"method_version": METHOD_VERSION} | job.parameters)


def _due(folder: ExperimentFolder, wanted: set[str]) -> list[tuple[Job, Sequence[str]]]:
    """The jobs to run, in order, each with the tables that it is to fill."""
    jobs = [job for job in JOBS if job.tables != PATCH_SUMMARIES or _has_patches(folder)]
    for job in reversed(jobs):
        if not wanted.isdisjoint(job.tables):
            # Tables that are made together are read together, so they are renewed together.
            wanted = wanted.union(job.needs, () if job.separable else job.tables)
    due: list[tuple[Job, Sequence[str]]] = []
    for job in jobs:
        current = _provenance(folder, job)
        has_new_input = any(table in job.needs for _, tables in due for table in tables)
        tables = [table for table in job.tables if table in wanted]
        stale = [t for t in tables if has_new_input or read_provenance(folder, t) != current]
        if stale:
            due.append((job, stale if job.separable else tables))
    return due


def _has_patches(folder: ExperimentFolder) -> bool:
    return "patching" in result_tables(folder)


def _run(
    job: Job, tables: Sequence[str], selection: Selection, pool: Workers, reporter: Reporter
) -> None:
    folder = selection.folder
    records = {table: _provenance(folder, job) for table in tables}
    context = Context(selection, pool, reporter, lambda t, line: records[t].notes.append(line))
    with ExitStack() as stack:
        append = {
            table: stack.enter_context(writing_result(folder, table, SCHEMAS[table], record))
            for table, record in records.items()
        }
        for frames in job.run(context, tables):
            for table, frame in frames.items():
                append[table](frame)
