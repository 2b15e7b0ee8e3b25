"""Exact patches: each is a trial of its own, on a few queries that are loaded together."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from fcdb.model.backend import Backend
from fcdb.model.gradients import tokens_from
from fcdb.model.hardware import upload
from fcdb.model.inputs import Edit, ModelInput, Read, SiteLayer
from fcdb.patching.directions import Directions
from fcdb.patching.heads import head_edit, outputs_with_source_patterns, path_trials
from fcdb.patching.loaded_runs import LoadedRuns, Observed, Run, grid_of, patch_rows
from fcdb.patching.sweeps import MAX_AVERAGED, MODEL_SITES, Cell, Task
from fcdb.store.lens import Values
from fcdb.store.selection import Selection

# For a cell: a trial, or else 1 if it changes nothing and NaN if it is undefined.
Plan = list[ModelInput | float]


class Batch:
    def __init__(
        self, loaded: LoadedRuns, directions: Directions, means: Mapping[SiteLayer, Tensor]
    ) -> None:
        self._loaded, self._directions, self._means = loaded, directions, means

    def rows(self, tasks: Sequence[Task]) -> pd.DataFrame:
        """Return the rows of `patching` for these tasks."""
        loaded, unpatched = self._loaded, self._unpatched(tasks)
        grids = [grid_of(task, loaded) for task in tasks]
        plans = [self._plan(task, grid, unpatched) for task, grid in zip(tasks, grids, strict=True)]
        trials = [trial for plan in plans for trial in plan if isinstance(trial, ModelInput)]
        results, frames = iter(loaded.last_states(trials) if trials else ()), []
        for task, grid, plan in zip(tasks, grids, plans, strict=True):
            source, target = (unpatched[loaded[end]].last_state for end in task.ends)
            patched = [next(results) if isinstance(t, ModelInput) else target * t for t in plan]
            frames.append(
                self._measure(task, grid, torch.stack([source, target, *patched]).numpy())
            )
        return pd.concat(frames, ignore_index=True)

    def _first_change(self, task: Task) -> int:
        """The first position of the target that the sweep can alter."""
        source, target = (self._loaded[end] for end in task.ends)
        return target.first_difference(source) if task.sweep.is_contrast else len(target) - 1

    def _unpatched(self, tasks: Sequence[Task]) -> dict[Run, Observed]:
        loaded, firsts = self._loaded, dict[Run, int]()
        sites = set[str]()
        for task in tasks:
            source, target = (loaded[end] for end in task.ends)
            for run in (source, target):
                first = self._first_change(task) if task.sweep.is_contrast else len(run) - 1
                is_needed = run is source or task.sweep.family == "path"
                firsts[run] = min(first if is_needed else len(run) - 1, firsts.get(run, len(run)))
            sites |= set() if task.sweep.is_ablation else task.sweep.needed_sites
        return loaded.observe(firsts, loaded.places(sites - {"resid"}))

    def _plan(self, task: Task, grid: list[Cell], unpatched: Mapping[Run, Observed]) -> Plan:
        loaded, sweep = self._loaded, task.sweep
        source, target = (loaded[end] for end in task.ends)
        given = unpatched[source]
        if sweep.is_ablation:
            return [target.trial([self._ablation(task, cell, len(target))]) for cell in grid]
        if sweep.family == "path":
            observed, first = (given, unpatched[target]), self._first_change(task)
            trials = path_trials(loaded, target, observed, first, grid, sweep.receivers)
            return [trials.get(cell, 1.0) for cell in grid]
        if sweep.sites == ("pattern",):
            [outputs] = outputs_with_source_patterns(loaded, [target], [given])
            given = Observed(given.first, given.last_state, outputs)
        return self._replacements(task, grid, given)

    def _ablation(self, task: Task, cell: Cell, n_tokens: int) -> Edit:
        place = (MODEL_SITES[task.sweep.sites[0]], cell.layer)
        if task.sweep.family == "mean":
            first, value = first_averaged(n_tokens), self._means[place]
        else:
            width = self._loaded.model.widths[place[0]][cell.layer]
            first, value = 0, self._loaded.states.new_zeros(1, width)
        return self._edit(place, cell.head, first, value.expand(n_tokens - first, -1))

    def _edit(self, place: SiteLayer, head: int | None, position: int, values: Tensor) -> Edit:
        if head is None:
            return Edit(*place, position, values)
        return head_edit(self._loaded.model, place, head, position, values)

    def _replacements(self, task: Task, grid: list[Cell], given: Observed) -> Plan:
        sweep, states, first_change = task.sweep, self._loaded.states, self._first_change(task)
        source, target = (self._loaded[end] for end in task.ends)
        if sweep.direction:
            units = self._directions.unit_vectors(sweep.direction, task.query_id, sweep.readout)
        trials: Plan = []
        for layer, head, position in grid:
            first = first_change if position is None else position
            if first < first_change or (sweep.direction and np.isnan(units[layer]).any()):
                trials.append(1.0 if first < first_change else np.nan)
                continue
            # Runs are lined up at their read positions, which are their last.
            start = first + len(source) - len(target)
            stop = len(source) if position is None else start + 1
            edits = []
            for site, block in ((s, layer + n) for s in sweep.sites for n in range(sweep.width)):
                place = (MODEL_SITES[site], block)
                if site == "residual":
                    values = states[block, source.places[start:stop]]
                else:
                    values = given.since(start, place)[: stop - start]
                if sweep.direction:
                    own = states[block, target.places[first]]
                    values = _along(units[layer], own, values if sweep.mode == "swap" else None)
                edits.append(self._edit(place, head, first, values))
            trials.append(target.trial(edits))
        return trials

    def _measure(self, task: Task, grid: list[Cell], states: Values) -> pd.DataFrame:
        """`states` are the last ones of the source, of the target, and of each patch."""
        loaded, sweep, query_id = self._loaded, task.sweep, task.query_id
        reference = states[:1] if task.has_source else states[1:2]
        measured = {
            name: loaded.metric(name, [query_id], reference).values(states[:, None])[:, 0]
            for name in task.metrics
        }
        probe = self._directions.last_probe(query_id, sweep.readout) if sweep.direction else None
        source, target = (loaded[end].token_ids for end in task.ends)
        differ_only_there = np.array_equal(source[:-1], target[:-1])
        return patch_rows(
            task,
            grid,
            measured,
            probe_change=np.nan if probe is None else (states[2:] - states[1]) @ probe,
            self_test=sweep.sweep == "residual" and differ_only_there,
        )


def _along(direction: Values, own: Tensor, source: Tensor | None) -> Tensor:
    """`own` with its component along `direction` taken from `source`, or else removed."""
    unit = torch.as_tensor(direction, dtype=torch.float32, device=own.device)
    change = -own.float() if source is None else source[0].float() - own.float()
    return (own.float() + (change @ unit) * unit)[None].to(own.dtype)


def first_averaged(n_tokens: int) -> int:
    """Return where a mean starts. Position 0 is left out, as its values are often far larger."""
    return min(1, n_tokens - 1)


def site_means(
    everything: Selection, run: str, backend: Backend, sites: Iterable[str]
) -> dict[SiteLayer, Tensor]:
    """Return each site's mean (1, unit) in each block, over one run of the first queries."""
    prompts = everything.only(everything.queries.index[:MAX_AVERAGED]).with_runs(run)
    trials = [
        ModelInput(ids.astype(np.int64)) for ids in prompts.tokens(["token_ids"])["token_ids"]
    ]
    numbers, positions = tokens_from(trials, [first_averaged(len(t.token_ids)) for t in trials])
    places = [(site, block) for site in sites for block in backend.describe().widths[site]]
    reads = [Read(site, [block], numbers, positions, rows=numbers) for site, block in places]
    shares = (np.bincount(numbers)[None] / len(numbers)).astype(np.float32)
    weights = upload(shares, backend.describe().device)
    by_prompt = backend.run(trials, reads)
    return {place: weights @ means[0] for place, means in zip(places, by_prompt, strict=True)}
