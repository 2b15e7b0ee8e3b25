"""Running `patch`: choose the sweeps, check the model, and commit the results in batches."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import pandas as pd

from fcdb.errors import ModelError, UsageError
from fcdb.model.backend import GradientBackend, ModelDescription
from fcdb.model.sites import WHY_ABSENT
from fcdb.patching.batch import PatchBatch, site_means
from fcdb.patching.contrast import PatchSetup
from fcdb.patching.directions import Directions
from fcdb.patching.estimates import estimated_rows
from fcdb.patching.loaded_runs import LoadedRuns, prepare_backend
from fcdb.patching.options import DEFAULT_CHECKED, PatchOptions
from fcdb.patching.session import reopened, require_same_model
from fcdb.patching.setup import check_metrics
from fcdb.patching.sweeps import MODEL_SITES, Sweep, Task, choose_sweeps
from fcdb.patching.tables import PATCHING, USES_PROBES
from fcdb.patching.tasks import Cost, checks_to_do, describe, tasks_to_do
from fcdb.store.catalog_file import refresh_catalog
from fcdb.store.materialize import add_batch, remove_rows, writing
from fcdb.store.results import result_files
from fcdb.store.selection import Selection
from fcdb.store.staleness import Staleness
from fcdb.terminal import Reporter

# A commit holds about this much work, counted in tokens that pass through every block.
COMMIT_TOKENS = 4096
# A batch takes no further query once it holds the states of this many tokens.
MAX_LOADED_TOKENS = 2048


def patch(
    setup: PatchSetup,
    query_ids: Sequence[str] | None,
    options: PatchOptions,
    reporter: Reporter,
) -> int:
    """Run the patches that are not stored yet, store them, and return the number of new rows.

    `setup` says which runs are patched into which. `query_ids` restricts the queries, and None
    means all. The model is run only if some patch is missing.
    """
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
    n_checked = DEFAULT_CHECKED if options.check is None else options.check
    checks = partial(checks_to_do, everything, sweeps, options.metric, n_checked)
    with writing(
        folder, lambda: tasks_to_do(everything, sweeps, options.metric) or checks()
    ) as due:
        if not due:
            require_same_model(folder, options)
            reporter.say("These patches are stored already.")
            return 0
        reporter.say(describe(due))
        with reopened(folder, options) as backend:
            due = _possible(due, backend.describe(), bool(options.sweep), reporter)
            if not due:
                return 0
            longest = max(due, key=lambda task: due[task].n_stored).run_keys[1]
            prepare_backend(backend, everything, longest, reporter)
            run = partial(_run, backend, everything, directions, reporter)
            staleness, keys = Staleness(), {(*task.sweep.key, task.query_id) for task in due}
            for file in result_files(folder, PATCHING.name):
                if staleness.is_stale_file(folder, file):
                    remove_rows(folder, PATCHING, file, keys)
            n_rows = run(due, "Patching")
            if due := checks():
                n_rows += run(due, "Checking the largest estimates")
    return n_rows


def _run(
    backend: GradientBackend,
    everything: Selection,
    directions: Directions,
    reporter: Reporter,
    costs: Mapping[Task, Cost],
    label: str,
) -> int:
    """Run the tasks in `costs` on the model, commit them in batches, and count the new rows.

    `everything` selects all the experiment's stored queries. `label` names the progress bar.
    """
    n_rows, n_self_tests = 0, 0
    averaged = {s for task in costs if task.sweep.family == "mean" for s in task.sweep.needed_sites}
    _, ablated, readout = next(iter(costs)).run_keys[0]
    means = site_means(everything, ablated, readout, backend, averaged) if averaged else {}

    def rows_of(tasks: Sequence[Task]) -> pd.DataFrame:
        loaded = LoadedRuns(everything, (key for task in tasks for key in task.run_keys), backend)
        if tasks[0].sweep.family == "attribution":
            return estimated_rows(loaded, tasks)
        return PatchBatch(loaded, directions, means).rows(tasks)

    with reporter.progress(label, sum(cost.n_tokens for cost in costs.values())) as advance:
        for number, tasks in enumerate(_batches(everything, costs)):
            # Let users query a long run while it goes on. The summaries refresh the catalog again
            # at the end.
            if number == 1:
                refresh_catalog(everything.folder.root)
            rows = pd.concat(backend.budget.in_parts(tasks, rows_of), ignore_index=True)
            rows["self_test"] &= backend.starts_from_stored
            n_self_tests += rows["self_test"].sum()
            suffix = USES_PROBES if (rows["sweep"] == "direction").any() else ""
            add_batch(everything.folder, PATCHING, rows, {}, {}, suffix)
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
                return f"block {block} {WHY_ABSENT[site]}"
    for receiver in sweep.receivers:
        n_heads = model.n_heads_at(MODEL_SITES[receiver.site], receiver.block)
        if receiver.head >= n_heads:
            group = receiver.head // (model.shape.n_heads // n_heads)
            raise UsageError(
                f"There is no {receiver}, because this model's heads share {n_heads} keys and "
                f"values. Head {receiver.head} reads {receiver._replace(head=group)}."
            )
    return None
