"""Which of the chosen patches are not stored yet, and what each would cost."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fcdb.errors import UsageError
from fcdb.model.edits import seeded
from fcdb.patching.setup import read_lengths
from fcdb.patching.sweeps import Cell, Sweep, Task, commonest_length_ids
from fcdb.patching.tables import PATCHING
from fcdb.store.folder import ExperimentFolder
from fcdb.store.materialize import keys_in
from fcdb.store.results import result_files
from fcdb.store.selection import Selection
from fcdb.store.staleness import Staleness


class Cost(NamedTuple):
    """The numbers of patches and of tokens in one task, which is one sweep on one query.

    They are computed without the model, and are used to report progress and to form batches.
    """

    n_patches: int
    n_tokens: int
    """The estimated work, as a number of tokens that pass through every block."""
    n_stored: int
    """The number of tokens in the target run, up to its readout."""


def tasks_to_do(
    everything: Selection, sweeps: Mapping[Sweep, list[str]], metric: str | None, done: set[Any]
) -> dict[Task, Cost]:
    """Return the tasks that are not stored yet, with their costs, in the queries' storage order.

    A task is one sweep on one query. `everything` selects all the experiment's stored queries, and
    `sweeps` maps each sweep to the ids of its queries. `metric` is an extra metric to store, and a
    stored patch that lacks it is due again for that metric alone. `done` holds the stored patches,
    as `current_patches` returns them.
    """
    lengths = _lengths(everything, sweeps)
    wanted, costs = {sweep: set(ids) for sweep, ids in sweeps.items()}, {}
    for query_id in everything.runs["query_id"].unique():
        for sweep in (sweep for sweep, ids in wanted.items() if query_id in ids):
            metrics = _with(sweep.metrics, metric)
            if not (due := tuple(m for m in metrics if (*sweep.key, query_id, m) not in done)):
                continue
            donor = _donor(everything, query_id) if sweep.sweep == "resample" else query_id
            task = Task(sweep, query_id, donor, due)
            costs[task] = _cost(everything, task, lengths)
    return costs


def checks_to_do(
    everything: Selection,
    sweeps: Iterable[Sweep],
    extra: str | None,
    n_sites: int,
    read: Callable[..., pd.DataFrame],
) -> dict[Task, Cost]:
    """Return the exact patches, not stored yet, that check each attribution sweep's estimates.

    `everything` selects all the experiment's stored queries. `read(columns, **equal_to)` returns
    the rows of `patching` so far.

    They cover the `n_sites` cells with the largest absolute mean effect. `extra` is a metric that
    was estimated besides the usual one, and the cells are chosen separately for each metric.
    """
    tasks = defaultdict[str, list[Task]](list)
    estimated = [sweep for sweep in sweeps if sweep.family == "attribution" and n_sites]
    for sweep, metric in ((s, name) for s in estimated for name in _with(s.metrics, extra)):
        columns = ["query_id", *Cell._fields, "patched", "target"]
        of_sweep = {"variant": sweep.variant, "readout": sweep.readout, "metric": metric}
        estimates = read(columns, sweep=sweep.sweep, **of_sweep)
        estimates = estimates[estimates["query_id"].isin(commonest_length_ids(estimates))]
        effects = estimates["patched"] - estimates["target"]
        by_cell = effects.groupby([estimates[name] for name in Cell._fields], dropna=False)
        largest = np.argsort(-by_cell.sum().abs().to_numpy(), kind="stable")[:n_sites]
        checked = replace(sweep, sweep=f"checked_{sweep.sites[0]}")
        done = set(_tuples(read(columns[:4], sweep=checked.sweep, **of_sweep)))
        due = defaultdict[str, list[Cell]](list)
        for row in _tuples(estimates.loc[by_cell.ngroup().isin(largest), columns[:4]]):
            if row not in done:
                due[row[0]].append(Cell(*row[1:]))
        for query_id, cells in due.items():
            tasks[query_id].append(Task(checked, query_id, query_id, (metric,), tuple(cells)))
    lengths = _lengths(everything, estimated) if tasks else {}
    in_order = (task for id in everything.runs["query_id"].unique() for task in tasks[id])
    return {task: _cost(everything, task, lengths) for task in in_order}


def _with(metrics: tuple[str, ...], metric: str | None) -> tuple[str, ...]:
    return metrics if metric is None or metric in metrics else (*metrics, metric)


def _tuples(rows: pd.DataFrame) -> Iterator[tuple[Any, ...]]:
    """Yield rows whose NULLs are None, and whose heads and positions are whole numbers."""
    rows = rows.convert_dtypes().astype(object)
    yield from rows.where(rows.notna(), None).itertuples(False, None)


def _lengths(
    everything: Selection, sweeps: Iterable[Sweep]
) -> dict[str, dict[tuple[str, str], int]]:
    """Return each run's number of tokens up to each readout of these sweeps.

    The result is keyed by readout, and then by (query id, run name).
    """
    runs = everything.runs.set_index(["query_id", "run"])
    return {name: read_lengths(runs, name).to_dict() for name in {s.readout for s in sweeps}}


def _cost(
    everything: Selection, task: Task, lengths: Mapping[str, Mapping[tuple[str, str], int]]
) -> Cost:
    shape, sweep = everything.folder.manifest.shape, task.sweep
    n = lengths[sweep.readout][task.query_id, sweep.runs[1]]
    grid = task.cells(shape, n)
    # One pass of the source, and a forward and a backward pass of the target for each metric.
    if sweep.family == "attribution":
        return Cost(len(grid), n * (1 + 2 * len(task.metrics)), n)
    work = sum((n - (cell.position or 0)) * (shape.n_layers - cell.layer) for cell in grid)
    work *= sweep.noising.n_samples if sweep.noising else 1
    return Cost(len(grid), work // shape.n_layers + 1, n)


def _donor(everything: Selection, query_id: str) -> str:
    """Return the id of the other query whose activations the resample sweep patches into this one.

    It is drawn from the queries of `everything`, using the experiment's seed and `query_id`.
    """
    ids = everything.queries.index
    if len(ids) < 2:
        raise UsageError("resample needs another query to draw from. Ingest at least two.")
    step = 1 + seeded(everything.folder.manifest.settings.seed, query_id) % (len(ids) - 1)
    return str(ids[(ids.get_loc(query_id) + step) % len(ids)])


def describe(costs: Mapping[Task, Cost]) -> str:
    """Return a message with the number of patches in each sweep, and the total work in tokens."""
    by_sweep, lines = defaultdict[Sweep, list[int]](list), []
    for task, cost in costs.items():
        by_sweep[task.sweep].append(cost.n_patches)
    for sweep, counts in by_sweep.items():
        noun = "estimates" if sweep.family == "attribution" else "patches"
        # Heads may share keys and values, which leaves fewer patches.
        bound = "up to " if sweep.sites[0] in ("k", "v") else ""
        lines.append(f"{sweep}: {bound}{sum(counts):,} {noun} on {len(counts):,} queries")
    total = sum(cost.n_tokens for cost in costs.values())
    return "\n".join([*lines, f"That is at most the work of ingesting about {total:,} tokens."])


def current_patches(folder: ExperimentFolder) -> set[Any]:
    """Return the key and the metric of each stored patch that is not stale."""
    staleness, files = Staleness(), result_files(folder, PATCHING.name)
    current = (file for file in files if not staleness.is_stale_file(folder, file))
    return keys_in(replace(PATCHING, key=(*PATCHING.key, "metric")), current)
