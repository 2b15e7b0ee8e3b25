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
from fcdb.patching.loaded_runs import (
    Columns,
    LoadedRuns,
    as_frame,
    grid_of,
    patch_rows,
    split_by_input,
)
from fcdb.patching.sweeps import MODEL_SITES, Cell, Task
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
    sweeps = {task.sweep for tasks in queries for task in tasks}
    sources, targets = ([loaded[tasks[0].run_keys[n]] for tasks in queries] for n in (0, 1))
    firsts = [target.first_difference(run) for run, target in zip(sources, targets, strict=True)]
    read = loaded.site_layers({site for sweep in sweeps for site in sweep.needed_sites})
    observed = list(loaded.observe(dict(zip(sources, firsts, strict=True)), read).values())
    given = {sweep: [source.values for source in observed] for sweep in sweeps}
    for sweep in (sweep for sweep in sweeps if sweep.sites == ("pattern",)):
        given[sweep] = outputs_with_source_patterns(loaded, targets, observed)

    inputs, ids = [run.as_input() for run in targets], [tasks[0].query_id for tasks in queries]
    site_layers = loaded.site_layers({MODEL_SITES[sweep.sites[0]] for sweep in sweeps})
    source_states = torch.stack([source.last_state for source in observed]).numpy()
    for name in dict.fromkeys(name for tasks in queries for task in tasks for name in task.metrics):
        metric = loaded.metric(name, ids, source_states)
        found = loaded.backend.differentiate(
            inputs, firsts, site_layers, metric.slope, loaded.stored
        )
        loaded.require_stored(found.last_states, targets)
        ends = metric.values(np.stack([source_states, found.last_states.numpy()])).T
        own, gradients = (split_by_input(part, inputs, firsts) for part in found[1:])
        for n, tasks in enumerate(queries):
            for task in (task for task in tasks if name in task.metrics):
                grid, site = grid_of(task, loaded), MODEL_SITES[task.sweep.sites[0]]
                products = {
                    site_layer: (given[task.sweep][n][site_layer] - own[n][site_layer])
                    * gradients[n][site_layer]
                    for site_layer in loaded.site_layers([site])
                }
                patched = ends[n, 1] + _summed(loaded, products, grid, firsts[n])
                yield patch_rows(task, grid, {name: np.concatenate([ends[n], patched])})


def _summed(
    loaded: LoadedRuns, products: Mapping[SiteLayer, Tensor], grid: Sequence[Cell], first: int
) -> Values:
    """Return the estimated effect of patching each cell of `grid`, by summing its `products`.

    A cell is a layer with one head or one position. `products` holds, for each layer, (source value
    minus target value) times gradient, as (token, unit) from position `first` on.
    """
    if grid[0].head is None:
        by_position = torch.stack([of_layer.sum(1) for of_layer in products.values()])
        return np.pad(by_position.cpu().numpy(), ((0, 0), (first, 0))).ravel()
    by_head = [
        of_block.sum(0).view(-1, loaded.model.head_size(block)).sum(1)
        for (_, block), of_block in products.items()
    ]
    return torch.cat(by_head).cpu().numpy()
