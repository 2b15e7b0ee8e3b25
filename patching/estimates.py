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

from fcdb.model.inputs import SiteLayer
from fcdb.patching.heads import outputs_with_source_patterns
from fcdb.patching.loaded_runs import LoadedRuns, by_trial, grid_of, patch_rows
from fcdb.patching.sweeps import MODEL_SITES, Cell, Task
from fcdb.store.lens import Values


def estimated_rows(loaded: LoadedRuns, tasks: Sequence[Task]) -> pd.DataFrame:
    """Return the rows of `patching` for these tasks. A query's sweeps share their passes."""
    by_query = defaultdict[str, list[Task]](list)
    for task in tasks:
        by_query[task.query_id].append(task)
    queries = list(by_query.values())
    sizes = [loaded.n_computed(*(loaded[end] for end in task.ends)) for task, *_ in queries]
    groups = loaded.backend.budget.in_groups(
        sizes, lambda some: [*_estimate(loaded, queries[some])]
    )
    return pd.concat([rows for group in groups for rows in group], ignore_index=True)


def _estimate(loaded: LoadedRuns, queries: Sequence[list[Task]]) -> Iterator[pd.DataFrame]:
    sweeps = {task.sweep for tasks in queries for task in tasks}
    sources, targets = ([loaded[tasks[0].ends[n]] for tasks in queries] for n in (0, 1))
    firsts = [target.first_difference(run) for run, target in zip(sources, targets, strict=True)]
    read = loaded.places({site for sweep in sweeps for site in sweep.needed_sites})
    observed = list(loaded.observe(dict(zip(sources, firsts, strict=True)), read).values())
    given = {sweep: [source.values for source in observed] for sweep in sweeps}
    for sweep in (sweep for sweep in sweeps if sweep.sites == ("pattern",)):
        given[sweep] = outputs_with_source_patterns(loaded, targets, observed)

    trials, ids = [run.trial() for run in targets], [tasks[0].query_id for tasks in queries]
    places = loaded.places({MODEL_SITES[sweep.sites[0]] for sweep in sweeps})
    source_states = torch.stack([source.last_state for source in observed]).numpy()
    for name in dict.fromkeys(name for tasks in queries for task in tasks for name in task.metrics):
        metric = loaded.metric(name, ids, source_states)
        found = loaded.backend.differentiate(trials, firsts, places, metric.slope, loaded.stored)
        loaded.require_stored(found.last_states, targets)
        ends = metric.values(np.stack([source_states, found.last_states.numpy()])).T
        own, gradients = (by_trial(part, trials, firsts) for part in found[1:])
        for n, tasks in enumerate(queries):
            for task in (task for task in tasks if name in task.metrics):
                grid, site = grid_of(task, loaded), MODEL_SITES[task.sweep.sites[0]]
                products = {
                    place: (given[task.sweep][n][place] - own[n][place]) * gradients[n][place]
                    for place in loaded.places([site])
                }
                patched = ends[n, 1] + _summed(loaded, products, grid, firsts[n])
                yield patch_rows(task, grid, {name: np.concatenate([ends[n], patched])})


def _summed(
    loaded: LoadedRuns, products: Mapping[SiteLayer, Tensor], grid: Sequence[Cell], first: int
) -> Values:
    """Return each cell's part of a site's `products` (token, unit), which start at `first`."""
    if grid[0].head is None:
        by_position = torch.stack([of_layer.sum(1) for of_layer in products.values()])
        return np.pad(by_position.cpu().numpy(), ((0, 0), (first, 0))).ravel()
    by_head = [
        of_block.sum(0).view(-1, loaded.model.head_size(block)).sum(1)
        for (_, block), of_block in products.items()
    ]
    return torch.cat(by_head).cpu().numpy()
