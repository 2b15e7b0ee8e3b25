"""Attribution patching, which estimates every patch of a sweep from one backward pass.

An estimate is (source's value − target's value) · the metric's gradient in the target's run
(Nanda, 2023). It is exact only where the rest of the model is linear.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from fcdb.model.backend import Gradients
from fcdb.model.inputs import SiteLayer
from fcdb.patching.heads import outputs_with_source_patterns
from fcdb.patching.loaded_runs import Columns, LoadedRuns, as_frame, grid_of, patch_rows
from fcdb.patching.sweeps import MODEL_SITES, Sweep, Task
from fcdb.store.lens import Values


def estimated_rows(loaded: LoadedRuns, tasks: Sequence[Task]) -> pd.DataFrame:
    """Estimate the tasks' patches from gradients, and return their rows for the table `patching`.

    `loaded` holds the model and the tasks' runs. Each task is one sweep on one query.

    The sweeps of one query share their forward and backward passes.
    """
    by_query = defaultdict[str, list[Task]](list)
    for task in tasks:
        by_query[task.query_id].append(task)
    queries = list(by_query.values())
    sizes = [loaded.n_computed(*(loaded[key] for key in task.run_keys)) for task, *_ in queries]
    groups = loaded.backend.budget.in_groups(
        sizes, lambda some: [*_estimate(loaded, queries[some])]
    )
    return as_frame([rows for group in groups for rows in group])


def _estimate(loaded: LoadedRuns, queries: Sequence[list[Task]]) -> Iterator[Columns]:
    """Run the model forward and backward, and yield the estimated rows of the table `patching`.

    `queries` has one list of tasks for each query. Each task and metric is yielded on its own.
    """
    sweeps = list(dict.fromkeys(task.sweep for tasks in queries for task in tasks))
    sources, targets = ([loaded[tasks[0].run_keys[n]] for tasks in queries] for n in (0, 1))
    firsts = [target.first_difference(run) for run, target in zip(sources, targets, strict=True)]
    read = loaded.site_layers({site for sweep in sweeps for site in sweep.needed_sites})
    observed = list(loaded.observe(dict(zip(sources, firsts, strict=True)), read).values())
    given = {sweep: [source.values for source in observed] for sweep in sweeps}
    for sweep in (sweep for sweep in sweeps if sweep.sites == ("pattern",)):
        given[sweep] = outputs_with_source_patterns(loaded, targets, observed)

    inputs, ids = [run.as_input() for run in targets], [tasks[0].query_id for tasks in queries]
    site_layers = loaded.site_layers({MODEL_SITES[sweep.sites[0]] for sweep in sweeps})
    starts = np.cumsum([len(run) - first for run, first in zip(targets, firsts, strict=True)])[:-1]
    source_states = torch.stack([source.last_state for source in observed]).numpy()
    for name in dict.fromkeys(name for tasks in queries for task in tasks for name in task.metrics):
        metric = loaded.metric(name, ids, source_states)
        found = loaded.backend.differentiate(
            inputs, firsts, site_layers, metric.slope, loaded.stored
        )
        loaded.require_stored(found.last_states, targets)
        ends = metric.values(np.stack([source_states, found.last_states.numpy()])).T
        effects = _download([_effects(loaded, sweep, given[sweep], found) for sweep in sweeps])
        by_query = {s: np.split(e, starts) for s, e in zip(sweeps, effects, strict=True)}
        for n, tasks in enumerate(queries):
            for task in (task for task in tasks if name in task.metrics):
                patched = ends[n, 1] + _by_cell(task.sweep, by_query[task.sweep][n], firsts[n])
                measured = {name: np.concatenate([ends[n], patched])}
                yield patch_rows(task, grid_of(task, loaded), measured)


def _effects(
    loaded: LoadedRuns, sweep: Sweep, given: Sequence[Mapping[SiteLayer, Tensor]], found: Gradients
) -> Tensor:
    """Return the estimated effect (token, part) of patching each token in each part of the model.

    The parts are the sweep's layers, or their heads. `given` has each query's source values, and
    `found` has the targets' values and gradients. The tokens are those of all the queries in turn.
    """
    effects = []
    for site, block in loaded.site_layers([MODEL_SITES[sweep.sites[0]]]):
        source = torch.cat([values[site, block] for values in given])
        products = (source - found.values[site, block]) * found.gradients[site, block]
        n_parts = loaded.model.n_heads_at(site, block) if sweep.has_heads else 1
        effects.append(products.unflatten(1, (n_parts, -1)).sum(2))
    return torch.cat(effects, 1)


def _download(tables: list[Tensor]) -> list[Values]:
    """Copy tensors that have equally many rows to the host, waiting for the device only once."""
    widths = [table.shape[1] for table in tables]
    return [table.numpy() for table in torch.cat(tables, 1).cpu().split(widths, 1)]


def _by_cell(sweep: Sweep, effects: Values, first: int) -> Values:
    """Return the effect in each of a sweep's cells, which are a layer with a head or a position.

    `effects` (token, part) are one query's, from position `first` on.
    """
    if sweep.has_heads:
        return np.asarray(effects.sum(0, np.float64))
    return np.pad(effects.T, ((0, 0), (first, 0))).ravel()
