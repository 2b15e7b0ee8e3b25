"""Running `patch`: choose the sweeps, check the model, and commit the results in batches."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fcdb.errors import ModelError, UsageError
from fcdb.model.backend import GradientBackend, ModelDescription
from fcdb.model.sites import why_absent
from fcdb.patching.batch import PatchBatch, site_means
from fcdb.patching.contrast import PatchSetup
from fcdb.patching.directions import Directions
from fcdb.patching.estimates import estimated_rows
from fcdb.patching.loaded_runs import LoadedRuns, prepare_backend
from fcdb.patching.options import DEFAULT_CHECKED, PatchOptions
from fcdb.patching.patches import Patches
from fcdb.patching.session import reopened, require_same_model
from fcdb.patching.setup import check_metrics
from fcdb.patching.sweeps import MODEL_SITES, Sweep, Task, choose_sweeps
from fcdb.patching.tables import PATCHING, USES_PROBES
from fcdb.patching.tasks import Cost, checks_to_do, current_patches, describe, tasks_to_do
from fcdb.patching.tracing import embedding_spread, require_positions, traced_rows
from fcdb.store.catalog_file import refresh_catalog
from fcdb.store.folder import ExperimentFolder
from fcdb.store.materialize import add_batch, remove_rows, writing
from fcdb.store.results import read_result, result_files, result_tables
from fcdb.store.selection import Selection
from fcdb.store.staleness import Staleness
from fcdb.terminal import Reporter

# A commit holds about this much work, counted in tokens that pass through every block.
COMMIT_TOKENS = 4096
# A batch takes no further query once it holds the states of this many tokens.
MAX_LOADED_TOKENS = 2048


class _StoredRows:
    """The table `patching` of an experiment, as the destination of a call's rows."""

    def __init__(self, folder: ExperimentFolder) -> None:
        self._folder, self._n_batches = folder, 0

    def done(self) -> set[Any]:
        """Return the key and the metric of each patch that need not be run."""
        return current_patches(self._folder)

    def make_room(self, tasks: Iterable[Task]) -> None:
        """Delete the stale rows that these tasks will replace."""
        staleness, keys = Staleness(), {(*task.sweep.key, task.query_id) for task in tasks}
        for file in result_files(self._folder, PATCHING.name):
            if staleness.is_stale_file(self._folder, file):
                remove_rows(self._folder, PATCHING, file, keys)

    def add(self, rows: pd.DataFrame) -> None:
        # Let users query a long run while it goes on. The catalog is refreshed again at the end.
        if self._n_batches == 1:
            refresh_catalog(self._folder.root)
        suffix = USES_PROBES if (rows["sweep"] == "direction").any() else ""
        add_batch(self._folder, PATCHING, rows, {}, {}, suffix)
        self._n_batches += 1

    def read(self, columns: list[str] | None = None, **equal_to: Any) -> pd.DataFrame:
        if PATCHING.name not in result_tables(self._folder):
            return _UnsavedRows().read(columns)
        return read_result(self._folder, PATCHING.name, columns, **equal_to)


class _UnsavedRows:
    """A stand-in for `_StoredRows` that starts empty, and holds a call's rows in memory."""

    def __init__(self) -> None:
        self._batches = [PATCHING.schema.empty_table()]

    def done(self) -> set[Any]:
        return set()

    def make_room(self, tasks: Iterable[Task]) -> None:
        """Do nothing, since no rows are replaced."""

    def add(self, rows: pd.DataFrame) -> None:
        rows = rows.reindex(columns=PATCHING.schema.names)
        self._batches.append(pa.Table.from_pandas(rows, PATCHING.schema, preserve_index=False))

    def read(self, columns: list[str] | None = None, **equal_to: Any) -> pd.DataFrame:
        rows = pa.concat_tables(self._batches)
        for column, value in equal_to.items():
            rows = rows.filter(pc.field(column) == value)
        return rows.select(columns or rows.column_names).to_pandas()


def patch(
    setup: PatchSetup,
    query_ids: Sequence[str] | None,
    options: PatchOptions,
    reporter: Reporter,
) -> Patches:
    """Run the patches that are not stored yet, and store them unless `options.save` is false.

    `setup` says which runs are patched into which. `query_ids` restricts the queries, and None
    means all. The model is run only if some patch is missing.
    """
    if options.name is not None:
        setup = setup.with_contrasts(label=options.name)
    everything, folder = setup.selection, setup.selection.folder
    chosen = everything if query_ids is None else everything.only(query_ids)
    if chosen.queries.empty:
        raise UsageError(
            "No stored query is selected, so there is nothing to patch. Check `--where`."
        )
    check_metrics(setup, chosen, options.metric, reporter.say)
    directions = Directions(setup, options.direction)
    direction = directions.name if options.sweep == "direction" else ""
    sweeps = choose_sweeps(setup, chosen.runs, options, direction, reporter.say)
    if trace := next((sweep for sweep in sweeps if sweep.noising), None):
        require_positions(chosen, trace)  # Wrong positions fail before the model is loaded.
    table = _StoredRows(folder) if options.save else _UnsavedRows()
    n_checked = DEFAULT_CHECKED if options.check is None else options.check
    checks = partial(checks_to_do, everything, sweeps, options.metric, n_checked, table.read)
    result = partial(
        Patches.of,
        sweeps=list(sweeps),
        read=partial(_rows_of, sweeps, table),
        is_stored=options.save,
    )

    def find_work() -> dict[Task, Cost]:
        return tasks_to_do(everything, sweeps, options.metric, table.done()) or checks()

    with writing(folder, find_work) if options.save else nullcontext(find_work()) as due:
        if not due:
            require_same_model(folder, options)
            reporter.say("These patches are stored already.")
            return result(0)
        reporter.say(describe(due))
        with reopened(folder, options) as backend:
            due = _possible(due, backend.describe(), bool(options.sweep), reporter)
            if not due:
                return result(0)
            longest = max(due, key=lambda task: due[task].n_stored).run_keys[1]
            prepare_backend(backend, everything, longest, reporter)
            run = partial(_run, backend, everything, directions, table, reporter)
            table.make_room(due)
            n_rows = run(due, "Patching")
            if due := checks():
                n_rows += run(due, "Checking the largest estimates")
    return result(n_rows)


def _rows_of(sweeps: Mapping[Sweep, list[str]], table: _StoredRows | _UnsavedRows) -> pd.DataFrame:
    """Return the rows in `table` of each sweep's queries, with any checks of its estimates."""
    found = []
    for sweep, ids in sweeps.items():
        key = dict(zip(PATCHING.key, sweep.key, strict=False))
        for name in dict.fromkeys([sweep.sweep, sweep.sweep.replace("attribution", "checked")]):
            rows = table.read(None, **key | {"sweep": name})
            found.append(rows[rows["query_id"].isin(ids)])
    return pd.concat(found, ignore_index=True)


def _run(
    backend: GradientBackend,
    everything: Selection,
    directions: Directions,
    table: _StoredRows | _UnsavedRows,
    reporter: Reporter,
    costs: Mapping[Task, Cost],
    label: str,
) -> int:
    """Run the tasks in `costs` on the model, add their rows to `table`, and count those.

    `everything` selects all the experiment's stored queries. `label` names the progress bar.
    """
    n_rows, n_self_tests = 0, 0
    averaged = {s for task in costs if task.sweep.family == "mean" for s in task.sweep.needed_sites}
    _, ablated, readout = next(iter(costs)).run_keys[0]
    means = site_means(everything, ablated, readout, backend, averaged) if averaged else {}
    spread = embedding_spread(backend) if any(task.sweep.noising for task in costs) else 0.0

    def rows_of(tasks: Sequence[Task]) -> pd.DataFrame:
        loaded = LoadedRuns(everything, (key for task in tasks for key in task.run_keys), backend)
        if tasks[0].sweep.family == "attribution":
            return estimated_rows(loaded, tasks)
        if tasks[0].sweep.noising:
            return traced_rows(loaded, tasks, spread)
        return PatchBatch(loaded, directions, means).rows(tasks)

    with reporter.progress(label, sum(cost.n_tokens for cost in costs.values())) as advance:
        for tasks in _batches(everything, costs):
            rows = pd.concat(backend.budget.in_parts(tasks, rows_of), ignore_index=True)
            rows["self_test"] &= backend.starts_from_stored
            n_self_tests += rows["self_test"].sum()
            table.add(rows)
            n_rows += len(rows)
            advance(sum(costs[task].n_tokens for task in tasks))
    if n_self_tests:
        reporter.say(
            "Where the runs differ only in the token read, the residual sweep gives 1 by "
            "construction. Such rows are a self-test, and are left out of the summaries."
        )
    return n_rows


def _batches(everything: Selection, costs: Mapping[Task, Cost]) -> Iterator[list[Task]]:
    """Split the tasks into batches, each small enough to load at once and to commit together.

    `costs` has the tasks in order, and `everything` selects all the experiment's stored queries.
    """
    segments = defaultdict[str, dict[int, int]](dict)
    for run in everything.runs.itertuples():
        segments[run.query_id].update(zip(run.path_starts, run.path_lengths, strict=True))
    batch: list[Task] = []
    work, loaded = 0, dict[int, int]()
    for task, cost in costs.items():
        is_new = bool(batch) and task.query_id != batch[-1].query_id
        is_full = is_new and sum(loaded.values()) >= MAX_LOADED_TOKENS
        if batch and (is_full or work + cost.n_tokens > COMMIT_TOKENS):
            yield batch
            batch, work, loaded = [], 0, {}
        batch.append(task)
        work += cost.n_tokens
        loaded |= segments[task.query_id] | segments[task.donor]
    if batch:
        yield batch


def _possible(
    costs: dict[Task, Cost], model: ModelDescription, required: bool, reporter: Reporter
) -> dict[Task, Cost]:
    """Return `costs` without the tasks whose sweep needs a site that this model lacks.

    The skipped sweeps are reported. If `required` is set and no task is left, raise ModelError.
    """
    faults = {sweep: _fault(sweep, model) for sweep in {task.sweep for task in costs}}
    possible = {task: cost for task, cost in costs.items() if not faults[task.sweep]}
    for fault in filter(None, set(faults.values())):
        refused = sorted({sweep.sweep for sweep in faults if faults[sweep] == fault})
        message = (
            f"The {' and '.join(refused)} sweep cannot run: in this "
            f"{model.model_type} model, {fault}. "
            "The residual and direction sweeps work on any model."
        )
        if required and not possible:
            raise ModelError(message)
        reporter.say(message)
    return possible


def _fault(sweep: Sweep, model: ModelDescription) -> str | None:
    """Describe the first block that lacks a site which the sweep needs, or return None.

    Raises UsageError if a path's receiver is a key or value head that the model does not have.
    """
    for site in sorted(sweep.needed_sites):
        for block in (
            model.shape.attention_blocks if sweep.has_heads else range(model.shape.n_layers)
        ):
            if block not in model.widths[site]:
                return f"block {block} {why_absent(site)}"
    for receiver in sweep.receivers:
        n_heads = model.n_heads_at(MODEL_SITES[receiver.site], receiver.block)
        if receiver.head >= n_heads:
            group = receiver.head // (model.shape.n_heads // n_heads)
            raise UsageError(
                f"There is no {receiver}, because this model's heads share {n_heads} keys and "
                f"values. Head {receiver.head} reads {receiver._replace(head=group)}."
            )
    return None
