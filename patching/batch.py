"""Exact activation patching, with one edited model input for each patch."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import groupby

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from fcdb.model.backend import Backend
from fcdb.model.edit_hooks import mean_values
from fcdb.model.edits import MAX_AVERAGED
from fcdb.model.hardware import upload
from fcdb.model.inputs import InputEdit, ModelInput, SiteLayer
from fcdb.patching.directions import Directions
from fcdb.patching.heads import (
    head_edit,
    outputs_with_source_patterns,
    path_inputs,
    receiver_inputs,
)
from fcdb.patching.loaded_runs import (
    Columns,
    LoadedRun,
    LoadedRuns,
    Observed,
    as_frame,
    grid_of,
    patch_rows,
)
from fcdb.patching.setup import read_lengths
from fcdb.patching.sweeps import MODEL_SITES, Cell, Task
from fcdb.store.lens import Values
from fcdb.store.selection import Selection

# For each cell: the edited input to run, or else 1 if the patch changes nothing and NaN if it is
# undefined. That number multiplies the target's unpatched state.
Plan = list[ModelInput | float]


class PatchBatch:
    """Runs exact patches on a few queries whose unpatched states are loaded together.

    `loaded` holds the runs and the model, `directions` the vectors of a `direction` sweep, and
    `means` the mean activations for mean ablation.
    """

    def __init__(
        self, loaded: LoadedRuns, directions: Directions, means: Mapping[SiteLayer, Tensor]
    ) -> None:
        self._loaded, self._directions, self._means = loaded, directions, means
        self._zero = loaded.states.new_zeros(())

    def rows(self, tasks: Sequence[Task]) -> pd.DataFrame:
        """Run the tasks' patches, and return their rows for the table `patching`.

        A task is one sweep for one query, from a source run into a target run.
        """
        loaded, unpatched = self._loaded, self._unpatched(tasks)
        grids = {task: grid_of(task, loaded) for task in tasks}
        plans = self._direction_plans([task for task in tasks if task.sweep.direction])
        for task, given in self._source_values(tasks, unpatched).items():
            if task not in plans:
                own = unpatched[loaded[task.run_keys[1]]]
                plans[task] = self._plan(task, grids[task], given, own)
        inputs = self._final_inputs(plans)
        results, parts = iter(loaded.last_states(inputs) if inputs else ()), []
        for task, plan in plans.items():
            source, target = (unpatched[loaded[key]].last_state for key in task.run_keys)
            patched = [next(results) if isinstance(t, ModelInput) else target * t for t in plan]
            states = torch.stack([source, target, *patched]).numpy()
            parts.append(self._measure(task, grids[task], plan, states))
        return as_frame(parts)

    def _final_inputs(self, plans: Mapping[Task, Plan]) -> list[ModelInput]:
        """Return the plans' inputs in order. For paths that end at heads, run the first pass."""
        inputs = []
        for receivers, tasks in groupby(plans, lambda task: task.sweep.receivers):
            planned = [x for task in tasks for x in plans[task] if isinstance(x, ModelInput)]
            inputs += receiver_inputs(self._loaded, planned, receivers) if receivers else planned
        return inputs

    def _first_change(self, task: Task) -> int:
        """Return the first position of the target run that the task's sweep can alter."""
        source, target = (self._loaded[key] for key in task.run_keys)
        return target.first_difference(source) if task.sweep.is_contrast else len(target) - 1

    def _unpatched(self, tasks: Sequence[Task]) -> dict[LoadedRun, Observed]:
        """Run the tasks' sources and targets unedited, and keep the values that patches need."""
        loaded, firsts = self._loaded, dict[LoadedRun, int]()
        sites = set[str]()
        for task in tasks:
            source, target = (loaded[key] for key in task.run_keys)
            for run in (source, target):
                first = self._first_change(task) if task.sweep.is_contrast else len(run) - 1
                is_needed = run is source or task.sweep.family == "path"
                firsts[run] = min(first if is_needed else len(run) - 1, firsts.get(run, len(run)))
            sites |= set() if task.sweep.is_ablation else task.sweep.needed_sites
        return loaded.observe(firsts, loaded.site_layers(sites - {"resid"}))

    def _source_values(
        self, tasks: Sequence[Task], unpatched: Mapping[LoadedRun, Observed]
    ) -> dict[Task, Observed]:
        """Return the activations that each task copies. For patterns, this runs the model."""
        loaded = self._loaded
        given = {task: unpatched[loaded[task.run_keys[0]]] for task in tasks}
        if patterns := [task for task in tasks if task.sweep.sites == ("pattern",)]:
            targets = [loaded[task.run_keys[1]] for task in patterns]
            outputs = outputs_with_source_patterns(loaded, targets, [given[t] for t in patterns])
            for task, values in zip(patterns, outputs, strict=True):
                given[task] = replace(given[task], values=values)
        return given

    def _plan(self, task: Task, grid: list[Cell], given: Observed, own: Observed) -> Plan:
        """Plan a task's cells, from the source's activations `given` and the target's `own`."""
        loaded, sweep, target = self._loaded, task.sweep, self._loaded[task.run_keys[1]]
        if sweep.is_ablation:
            return [target.as_input([self._ablation(task, cell, len(target))]) for cell in grid]
        if sweep.family == "path":
            first = self._first_change(task)
            inputs = path_inputs(loaded, target, (given, own), first, grid, sweep.receivers)
            return [inputs.get(cell, 1.0) for cell in grid]
        return self._replacements(task, grid, given)

    def _ablation(self, task: Task, cell: Cell, n_tokens: int) -> InputEdit:
        site_layer = (MODEL_SITES[task.sweep.sites[0]], cell.layer)
        if task.sweep.family == "mean":
            first, value = first_averaged(n_tokens), self._means[site_layer]
        else:
            width = self._loaded.model.widths[site_layer[0]][cell.layer]
            first, value = 0, self._zero.expand(1, width)
        return self._edit(site_layer, cell.head, first, value.expand(n_tokens - first, -1))

    def _edit(
        self, site_layer: SiteLayer, head: int | None, position: int, values: Tensor
    ) -> InputEdit:
        if head is None:
            return InputEdit(*site_layer, position, values)
        return head_edit(self._loaded.model, site_layer, head, position, values)

    def _replacements(self, task: Task, grid: list[Cell], given: Observed) -> Plan:
        """Return the edited input for each cell of `grid`, with the source's values in the target.

        `given` holds the source run's activations. A cell gets 1 instead if its patch would change
        nothing. The model is not run.
        """
        sweep, states, first_change = task.sweep, self._loaded.states, self._first_change(task)
        source, target = (self._loaded[key] for key in task.run_keys)
        inputs: Plan = []
        for layer, head, position in grid:
            first = first_change if position is None else position
            if first < first_change:
                inputs.append(1.0)
                continue
            # Runs are lined up at their read positions, which are their last.
            start = first + len(source) - len(target)
            stop = len(source) if position is None else start + 1
            edits = []
            for site, block in ((s, layer + n) for s in sweep.sites for n in range(sweep.width)):
                site_layer = (MODEL_SITES[site], block)
                if site == "residual":  # These cells have one position, so a view will do.
                    values = states[block, int(source.stored_rows[start]), None]
                else:
                    values = given.since(start, site_layer)[: stop - start]
                edits.append(self._edit(site_layer, head, first, values))
            inputs.append(target.as_input(edits))
        return inputs

    def _direction_plans(self, tasks: Sequence[Task]) -> dict[Task, Plan]:
        """Plan direction sweeps, which change the last token's state in one layer at a time.

        Its component along the direction is swapped for the source's, or removed. A layer whose
        direction is undefined gets NaN.
        """
        if not tasks:
            return {}
        loaded, n_layers = self._loaded, self._loaded.model.shape.n_layers
        vectors = np.empty((n_layers, len(tasks), loaded.model.shape.n_units), np.float32)
        for n, (sweep, query_id, *_) in enumerate(tasks):
            found = self._directions.unit_vectors(str(sweep.direction), query_id, sweep.readout)
            vectors[:, n] = found[:n_layers]
        ends = np.array([[loaded[key].stored_rows[-1] for key in task.run_keys] for task in tasks])
        is_swap = np.array([[task.sweep.mode == "swap"] for task in tasks])
        units, rows, swaps = (upload(x, loaded.model.device) for x in (vectors, ends, is_swap))
        source, own = loaded.states[:n_layers, rows].float().unbind(2)
        patched = own + ((source * swaps - own) * units).sum(2, keepdim=True) * units
        plans: dict[Task, Plan] = {}
        for n, task in enumerate(tasks):
            target = loaded[task.run_keys[1]]
            plans[task] = [
                np.nan
                if np.isnan(vectors[layer, n]).any()
                else target.as_input([InputEdit("resid", layer, len(target) - 1, values[n, None])])
                for layer, values in enumerate(patched)
            ]
        return plans

    def _measure(self, task: Task, grid: list[Cell], plan: Plan, states: Values) -> Columns:
        """Compute a task's metrics, and return its rows for the table `patching`.

        `states` (row, unit) holds the final state at the read position: of the source run, of the
        target run, and then of the patched run for each cell of `grid`.
        """
        loaded, sweep, query_id = self._loaded, task.sweep, task.query_id
        reference = states[:1] if task.has_source else states[1:2]
        measured = {
            name: self._losses(task, plan)
            if name == "loss"
            else loaded.metric(name, [query_id], reference).values(states[:, None])[:, 0]
            for name in task.metrics
        }
        probe = self._directions.last_probe(query_id, sweep.readout) if sweep.direction else None
        source, target = (loaded[key].token_ids for key in task.run_keys)
        differ_only_there = np.array_equal(source[:-1], target[:-1])
        return patch_rows(
            task,
            grid,
            measured,
            probe_change=np.nan if probe is None else (states[2:] - states[1]) @ probe,
            self_test=sweep.sweep == "residual" and differ_only_there,
        )

    def _losses(self, task: Task, plan: Plan) -> Values:
        """Return the loss on the source's tokens: in that run, in the target, and in each cell."""
        source, target = (self._loaded[key] for key in task.run_keys)
        if len(source) < 2:
            return np.full(len(plan) + 2, np.nan)
        unedited = [source.as_input(), target.as_input()]
        of_source, of_target = self._loaded.token_losses(unedited, [0, 0], source.token_ids)
        edited = [cell for cell in plan if isinstance(cell, ModelInput)]
        firsts = [model_input.n_unedited for model_input in edited]
        changed = self._loaded.token_losses(edited, firsts, source.token_ids)
        patched = (
            np.append(of_target[: cell.n_unedited], next(changed))
            if isinstance(cell, ModelInput)
            else of_target
            for cell in plan
        )
        return np.array([own.mean(dtype=np.float64) for own in (of_source, of_target, *patched)])


def first_averaged(n_tokens: int) -> int:
    """Return the first position that a mean ablation averages and replaces.

    Position 0 is left out, because its values are often far larger than the others.
    """
    return min(1, n_tokens - 1)


def site_means(
    everything: Selection, run: str, readout: str, backend: Backend, sites: Iterable[str]
) -> dict[SiteLayer, Tensor]:
    """Run the model, and return each site's mean activation (1, unit) in each block.

    These are for mean ablation. The mean is over the tokens after position 0, in the run named
    `run` of the first `MAX_AVERAGED` queries of `everything`.
    """
    prompts = everything.only(everything.queries.index[:MAX_AVERAGED]).with_runs(run)
    runs = prompts.tokens(["token_ids"])
    # The tokens after the readout, such as an answer's, are not among those that are replaced.
    cut = zip(runs["token_ids"], read_lengths(runs, readout), strict=True)
    inputs = [ModelInput(ids[:length].astype(np.int64)) for ids, length in cut]
    site_layers = [(site, block) for site in sites for block in backend.describe().widths[site]]
    return mean_values(backend.run, inputs, site_layers, first=1)
