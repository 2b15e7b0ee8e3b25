"""A patching session from start to finish: choose, check, run, commit."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fcdb.errors import ModelError, UsageError
from fcdb.model.anatomy import Anatomy
from fcdb.model.check import choose_runner, state_is_sufficient
from fcdb.model.identity import open_same_model, require_same_source
from fcdb.model.options import device_for
from fcdb.model.tree_runner import TreeRunner
from fcdb.patching.batch import Batch, Task
from fcdb.patching.directions import Directions, seeded
from fcdb.patching.options import PatchOptions
from fcdb.patching.recorded_model import recorded_source
from fcdb.patching.sweeps import MODEL_SITES, Sweep, cells, choose_sweeps
from fcdb.store.catalog import refresh_catalog
from fcdb.store.layout import Indices
from fcdb.store.patches import add_patches, current_patches, drop_outdated
from fcdb.store.selection import Selection
from fcdb.terminal import Reporter

# A commit holds about this much work, counted in tokens that pass through every block.
COMMIT_TOKENS = 4096
# A batch takes no further query once it holds the states of this many tokens.
MAX_LOADED_TOKENS = 2048


def patch(
    everything: Selection,
    query_ids: Sequence[str] | None,
    model: Any,
    options: PatchOptions,
    reporter: Reporter,
) -> int:
    """Run what is not stored yet, and return the number of new rows."""
    folder = everything.folder
    chosen = everything if query_ids is None else everything.only(query_ids)
    if chosen.queries.empty:
        raise UsageError(
            "No stored query is selected, so there is nothing to patch. Check --where."
        )
    directions = Directions(folder, options.direction)
    if options.sweep == "direction":
        directions.require_probes()
    sweeps = choose_sweeps(
        options,
        chosen.runs,
        folder.manifest.shape,
        directions.name,
        reporter.say,
        traces_by_default=folder.manifest.query_set != "builtin:constraints",
    )
    device = device_for(options.device, options.device_map)
    source = partial(recorded_source, folder, model, options.trust_remote_code)
    with folder.lock_for(lambda: _tasks_to_do(everything, sweeps)) as costs:
        if not costs:
            if model is not None:
                require_same_source(folder, source(), device)
            reporter.say("These patches are stored already.")
            return 0
        reporter.say(_describe(costs))
        with open_same_model(folder, source(), device) as anatomy:
            dtype, longest = folder.manifest.settings.dtype, _longest_target(everything, costs)
            is_sufficient = state_is_sufficient(anatomy, dtype)
            runner, _ = choose_runner(anatomy, longest, dtype, from_stored=is_sufficient)
            if not (is_sufficient and isinstance(runner, TreeRunner)):
                reporter.say("This model needs a whole pass for each patch, which is slower.")
            costs = _possible(costs, anatomy, bool(options.sweep), reporter)
            drop_outdated(folder, {(*task.sweep.key, task.query_id) for task in costs})
            n_rows, n_self_tests, total = 0, 0, sum(cost.n_tokens for cost in costs.values())
            with reporter.progress("Patching", total) as advance:
                for tasks in _batches(everything, costs):
                    batch = Batch(everything, tasks, runner, from_stored=is_sufficient)
                    rows = batch.rows(tasks, directions)
                    rows["self_test"] &= is_sufficient
                    n_self_tests += rows["self_test"].sum()
                    add_patches(folder, rows)
                    if not n_rows:
                        refresh_catalog(folder.root)
                    n_rows += len(rows)
                    advance(sum(costs[task].n_tokens for task in tasks))
    if n_self_tests:
        reporter.say(
            "At the first token after the stem, the residual sweep gives 1 by construction. "
            "Such rows are a self-test, and are left out of the summaries."
        )
    return n_rows


class Cost(NamedTuple):
    n_patches: int
    n_tokens: int
    """About as much work as this many tokens through every block."""
    n_stored: int


def _tasks_to_do(everything: Selection, sweeps: dict[Sweep, list[str]]) -> dict[Task, Cost]:
    """In storage order, with each query's tasks together."""
    folder, shape = everything.folder, everything.folder.manifest.shape
    done = current_patches(folder)
    runs = everything.runs.set_index(["query_id", "run"])
    lengths = {"answer": (runs["answer_position"] + 1).to_dict(), "end": runs["n_tokens"].to_dict()}
    wanted, costs = {sweep: set(ids) for sweep, ids in sweeps.items()}, {}
    for query_id in everything.runs["query_id"].unique():
        for sweep in (sweep for sweep, ids in wanted.items() if query_id in ids):
            if (*sweep.key, query_id) in done:
                continue
            donor = _donor(everything, query_id) if sweep.sweep == "resample" else query_id
            n = lengths[sweep.readout][query_id, sweep.runs[1]]
            grid = cells(sweep, shape, n)
            work = sum((n - (cell.position or 0)) * (shape.n_layers - cell.layer) for cell in grid)
            costs[Task(sweep, query_id, donor)] = Cost(len(grid), work // shape.n_layers + 1, n)
    return costs


def _donor(everything: Selection, query_id: str) -> str:
    """Another query, drawn from the experiment's seed and this one's id."""
    ids = everything.queries.index
    if len(ids) < 2:
        raise UsageError("resample needs another query to draw from. Ingest at least two.")
    step = 1 + seeded(everything.folder.manifest.settings.seed, query_id) % (len(ids) - 1)
    return str(ids[(ids.get_loc(query_id) + step) % len(ids)])


def _describe(costs: dict[Task, Cost]) -> str:
    table = pd.DataFrame(costs.values(), index=[str(task.sweep) for task in costs])
    lines = [
        f"{name}: {part['n_patches'].sum():,} patches on {len(part):,} queries"
        for name, part in table.groupby(level=0, sort=False)
    ]
    total = f"That is at most the work of ingesting about {table['n_tokens'].sum():,} tokens."
    return "\n".join([*lines, total])


def _longest_target(everything: Selection, costs: dict[Task, Cost]) -> Indices:
    query_id, run, _ = max(costs, key=lambda task: costs[task].n_stored).ends[1]
    [token_ids] = everything.only([query_id]).with_runs(run).tokens(["token_ids"])["token_ids"]
    return np.asarray(token_ids, np.int64)


def _batches(everything: Selection, costs: dict[Task, Cost]) -> Iterator[list[Task]]:
    """Yield the tasks of one commit at a time. A prefix that their queries share counts once."""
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
    costs: dict[Task, Cost], anatomy: Anatomy, required: bool, reporter: Reporter
) -> dict[Task, Cost]:
    """Leave out the sweeps that need a site which this model lacks."""
    blocks = {site: anatomy.attention if site == "head" else anatomy.blocks for site in MODEL_SITES}
    sites = {
        site for site, name in MODEL_SITES.items() if len(anatomy.sites[name]) >= len(blocks[site])
    }
    possible = {task: cost for task, cost in costs.items() if set(task.sweep.sites) <= sites}
    if refused := sorted({task.sweep.sweep for task in costs.keys() - possible.keys()}):
        message = (
            f"The {' and '.join(refused)} sweep cannot run: this {anatomy.model.config.model_type} "
            "model's blocks do not simply add an attention and an MLP output to their input. "
            "The residual and direction sweeps work on any model."
        )
        if required and not possible:
            raise ModelError(message)
        reporter.say(message)
    return possible
