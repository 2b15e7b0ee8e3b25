"""Giving a probe's rows their values of the columns that a user names as baselines."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from fcdb.analysis.probes.label_rows import BASELINE_PREFIX, LabelledRows, numeric_cells
from fcdb.analysis.probes.samples import Samples
from fcdb.errors import NotApplicableError
from fcdb.store.layout import MEAN

_RUN = ["query_id", "run"]


def with_baseline_columns(rows: LabelledRows, columns: Sequence[str]) -> LabelledRows:
    """Add the values of `columns` to `rows`, and leave out the rows that lack any.

    Filling a missing value in would weaken the baseline, and so flatter the probe.
    """
    for column in dict.fromkeys(columns):
        values = _values(rows, numeric_cells(rows, column))
        is_known, notes = ~np.isnan(values), [*rows.notes]
        if not is_known.any():
            raise NotApplicableError(
                f"Experiment {rows.view.folder.name!r} has no value of {column!r} in the probe's "
                "rows. Choose another `--baseline`, or other rows."
            )
        if n_unknown := np.count_nonzero(~is_known):
            notes.append(f"{n_unknown:,} rows with no value of {column!r} are left out.")
        frame = rows.frame.assign(**{BASELINE_PREFIX + column: values})[is_known]
        rows = replace(rows, frame=frame.reset_index(drop=True), notes=notes)
    return rows


def _values(rows: LabelledRows, cells: pd.DataFrame) -> np.ndarray:
    """Return each row's value. One of tokens is averaged over the tokens that the probe reads."""
    keys = rows.frame[[*_RUN, "position"]].assign(row=np.arange(len(rows.frame)))
    if "position" in cells and rows.readout in (MEAN, "max"):
        positions = Samples.of(rows, rows.frame).pooled_positions
        keys = keys.iloc[keys["row"].repeat(list(map(len, positions)))]
        keys = keys.assign(position=np.concatenate(positions))
    means = keys.merge(cells, "left").groupby("row")["value"].mean()
    return np.asarray(means.reindex(range(len(rows.frame))), np.float64)
