"""Bringing an experiment's result tables up to date."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

from fcdb.analysis.per_query import PER_QUERY_TABLES, compute_piece
from fcdb.analysis.scheduling import Workers, workers
from fcdb.errors import NotFoundError, UsageError
from fcdb.store.catalog import refresh_catalog
from fcdb.store.folder import ExperimentFolder
from fcdb.store.layout import HIDDEN, READOUTS
from fcdb.store.results import Provenance, read_provenance, writing_result
from fcdb.store.selection import Selection
from fcdb.terminal import Reporter

# The float32 states that one task holds. Its float64 working copies take a few times as much.
TASK_BYTES = 2**25
# Raise it when a definition changes, so that older results are computed again.
METHOD_VERSION = 1


def analyze(
    folder: ExperimentFolder,
    only: Sequence[str] | None,
    scheduler: str | None,
    reporter: Reporter,
) -> list[str]:
    """Compute the tables that are missing or stale, and return their names."""
    if unknown := [table for table in only or () if table not in PER_QUERY_TABLES]:
        raise UsageError(
            f"There is no analysis {unknown[0]!r}. Choose from {', '.join(PER_QUERY_TABLES)}."
        )
    with folder.lock():
        if not folder.committed():
            raise NotFoundError(
                f"Experiment {folder.name!r} holds no activations yet. Run its ingest again."
            )
        provenance = Provenance(folder.data_version(), {"method_version": METHOD_VERSION})
        wanted = [table for table in PER_QUERY_TABLES if not only or table in only]
        due = [table for table in wanted if read_provenance(folder, table) != provenance]
        if due:
            with workers(scheduler) as pool:
                _compute_per_query(Selection.of(folder), due, provenance, pool, reporter)
        else:
            reporter.say(f"{folder.name}: the results are up to date.")
    refresh_catalog(folder.root)
    return due


def _compute_per_query(
    selection: Selection,
    tables: list[str],
    provenance: Provenance,
    pool: Workers,
    reporter: Reporter,
) -> None:
    folder = selection.folder
    per_query = HIDDEN.n_bytes(folder.manifest.shape, len(READOUTS) * len(selection.run_names))
    pieces = selection.pieces(max_queries=TASK_BYTES // per_query)
    label = f"{folder.name}: {', '.join(tables)}"
    with ExitStack() as stack:
        advance = stack.enter_context(reporter.progress(label, len(selection.queries)))
        appenders = {t: stack.enter_context(writing_result(folder, t, provenance)) for t in tables}
        for frames in pool.run(partial(compute_piece, piece, tables) for piece in pieces):
            for table, frame in frames.items():
                appenders[table](frame)
            advance(frames[tables[0]]["query_id"].nunique())
