"""Comparing two experiments' layers on the queries that both have."""

from collections.abc import Collection
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.compute as pc
import xarray as xr

from fcdb.analysis.cka import MIN_ROWS, linear_cka
from fcdb.errors import NotApplicableError, SettingsMismatchError
from fcdb.store.folder import ExperimentFolder
from fcdb.store.parquet import QUERIES
from fcdb.store.view import Readouts
from fcdb.terminal import Reporter

# The columns in which the built-in studies keep what the model reads.
_TEXTS = [
    *("text", "messages", "prompt", "statement", "response"),
    *("correct", "incorrect", "choices", "contrast_prompt"),
]


def compare_layers(
    first: Readouts, second: Readouts, *, skip_first: bool, reporter: Reporter
) -> xr.DataArray:
    """Return CKA (layer, other_layer) over the queries that both have. Each has one run."""
    folders = [side.selection.folder for side in (first, second)]
    names = f"{folders[0].name!r} and {folders[1].name!r}"
    ids, others = (side.ids[side.positions[:, 0] >= skip_first] for side in (first, second))
    ids = ids[ids.isin(others)]
    [run], is_one = first.selection.run_names, folders[0] == folders[1]
    if len(ids) < MIN_ROWS:
        raise NotApplicableError(
            f"CKA needs {MIN_ROWS} queries or more, but {names} have {len(ids)} with the same id "
            f"and a state at {first.readout}{' after position 0' * skip_first}. Ingest the same "
            "queries in both."
        )
    if not is_one:
        _require_same_texts(folders[0], folders[1], ids, run)
    if n_left_out := len(first.ids.union(second.ids)) - len(ids):
        reporter.say(
            f"{n_left_out:,} queries are left out: only one experiment has them, or they have no "
            f"state at {first.readout}{' after position 0' * skip_first}."
        )
    sides = [side.of_queries(ids) for side in ([first] if is_one else [first, second])]
    arrays = [side.at(layer) for side in sides for layer in side.layers]
    numbers = range(len(arrays))
    values = linear_cka(
        ((block.compute() for block in array.blocks) for array in arrays),
        numbers[: len(first.layers)],
        numbers[-len(second.layers) :],
        reporter,
    )
    about = dict(experiment=folders[0].name, other_experiment=folders[1].name, n_queries=len(ids))
    about |= dict(site=first.site, readout=first.readout, run=run)
    coords = {"layer": first.layers, "other_layer": second.layers}
    return xr.DataArray(values, coords, name="cka", attrs=about)


def _require_same_texts(
    first: ExperimentFolder, second: ExperimentFolder, ids: "pd.Index[str]", run: str
) -> None:
    """Ids are often just row numbers, so equal ones prove nothing."""
    names = f"{first.name!r} and {second.name!r}"
    one, other = first.manifest.settings, second.manifest.settings
    common = [name for name in first.query_columns() if name in second.query_columns()]
    own = {*first.manifest.coordinates, *first.manifest.sql_only}
    # A user's study makes its texts from any of the user's columns.
    columns = [name for name in common if name in own and name in _TEXTS]
    columns = columns or [name for name in common if name not in QUERIES.names]
    columns += ["control_token"] if run == "control" and "control_token" in common else []
    rows, other_rows = (
        _cells(folder, ids, [*columns, "n_truncated"]) for folder in (first, second)
    )
    differs = (rows[columns] != other_rows[columns]).to_numpy()
    if differs.any():
        row, column = np.argwhere(differs)[0]
        raise SettingsMismatchError(
            f"{names} have different texts under {differs.any(1).sum():,} of their ids, such as "
            f"the {columns[column]} of {ids[row]!r}. Ingest the same queries in both, or choose "
            "those that agree with `where`."
        )
    # Format 1 has no such column, because it never cut a text.
    lost, other_lost = (c["n_truncated"].map(lambda n: n or 0) for c in (rows, other_rows))
    is_cut_apart = lost != other_lost if one.tokenizer == other.tokenizer else lost + other_lost > 0
    if is_cut_apart.any():
        raise SettingsMismatchError(
            f"max_tokens cut {is_cut_apart.sum():,} texts at different places in {names}. Shorten "
            'the texts before the ingest, or leave those out with where="n_truncated = 0".'
        )


def _cells(folder: ExperimentFolder, ids: Collection[str], columns: list[str]) -> pd.DataFrame:
    """Return some queries' cells in a form that can be compared."""

    def comparable(cell: Any) -> Any:
        return (
            repr(cell.tolist()) if isinstance(cell, np.ndarray) else "" if pd.isna(cell) else cell
        )

    rows = folder.queries(["query_id", *columns], pc.field("query_id").isin(list(ids)))
    return rows.set_index("query_id").loc[ids].astype(object).map(comparable)
