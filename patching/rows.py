"""One task's patches, and their rows of `patching`."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from fcdb.patching.loaded_runs import LoadedRuns
from fcdb.patching.sweeps import MODEL_SITES, Cell, Task
from fcdb.store.lens import Values


def grid_of(task: Task, loaded: LoadedRuns) -> list[Cell]:
    """Return a task's patches. Where heads share their keys and values, those have fewer."""
    anatomy, site = loaded.anatomy, MODEL_SITES[task.sweep.sites[0]]
    grid = task.cells(anatomy.shape, len(loaded[task.ends[1]]))
    return [c for c in grid if c.head is None or c.head < anatomy.n_heads_at(site, c.layer)]


def patch_rows(
    task: Task, grid: Sequence[Cell], measured: Mapping[str, Values], **others: object
) -> pd.DataFrame:
    """Return the rows. By metric, `measured` has the source's value, the target's and each cell's.

    `others` are further columns, each with one value or with one for each cell.
    """
    values = np.stack(list(measured.values()))
    source, target, patched = values[:, :1], values[:, 1:2], values[:, 2:]
    if not task.has_source:
        source = source * np.nan
    with np.errstate(divide="ignore", invalid="ignore"):
        recovery = np.where(source == target, np.nan, (patched - target) / (source - target))
    columns: dict[str, object] = dict(zip(Cell._fields, np.array(grid, float).T, strict=True))
    columns |= {
        "metric": np.array(list(measured))[:, None],
        "source": source,
        "target": target,
        "patched": patched,
        "recovery": recovery,
        "self_test": False,
        **others,
    }
    labels = dict(zip(("sweep", "variant", "readout", "reverse"), task.sweep.key, strict=True))
    donor = task.donor if task.donor != task.query_id else None
    spread = {name: np.broadcast_to(v, patched.shape).ravel() for name, v in columns.items()}  # type: ignore[call-overload]
    return pd.DataFrame(spread | labels | {"query_id": task.query_id, "donor": donor})
