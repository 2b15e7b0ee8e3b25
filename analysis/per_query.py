"""The result tables that have rows for each query. A task fills them for a few partitions."""

from collections.abc import Callable, Sequence
from functools import cached_property

import pandas as pd
import xarray as xr

from fcdb.analysis.behaviour import continuation_logprob
from fcdb.analysis.commitment import commitment
from fcdb.analysis.geometry import geometry
from fcdb.store.lens import Lens, load_lens
from fcdb.store.selection import Selection


class Piece:
    """A task's queries. What several tables need is read once."""

    def __init__(self, selection: Selection) -> None:
        self.selection = selection

    @cached_property
    def states(self) -> xr.DataArray:
        return self.selection.load_states()

    @property
    def lens(self) -> Lens:
        return load_lens(self.selection.folder.lens_folder)


def to_rows(measures: xr.Dataset, dims: Sequence[str]) -> pd.DataFrame:
    """One row for each combination of `dims`, with `depth` beside a layer."""
    columns = ["depth"] * ("depth" in measures.coords) + list(measures.data_vars)
    frame = measures.reset_coords()[columns].to_dataframe(dims).reset_index()
    return frame.rename(columns={"query": "query_id"})


def geometry_rows(piece: Piece) -> pd.DataFrame:
    return to_rows(geometry(piece.states), ["query", "readout", "layer"])


def commitment_rows(piece: Piece) -> pd.DataFrame:
    rows = to_rows(commitment(piece.states, piece.lens), ["query", "run", "readout", "layer"])
    # Only some queries have a contrast run.
    return rows.merge(piece.selection.runs[["query_id", "run"]])


def behaviour_rows(piece: Piece) -> pd.DataFrame:
    forced = piece.selection.with_runs("correct", "incorrect")
    last_layer = forced.load_hidden(slice(-1, None)).isel(layer=0, drop=True)
    logprob = continuation_logprob(last_layer, piece.lens).reset_coords(drop=True)
    correct, incorrect = (logprob.sel(run=run, drop=True) for run in forced.run_names)
    measures = {
        "logprob_correct": correct,
        "logprob_incorrect": incorrect,
        "prefers_correct": correct > incorrect,
    }
    return to_rows(xr.Dataset(measures), ["query"])


PER_QUERY_TABLES: dict[str, Callable[[Piece], pd.DataFrame]] = {
    "behaviour": behaviour_rows,
    "geometry": geometry_rows,
    "commitment": commitment_rows,
}


def compute_piece(selection: Selection, tables: Sequence[str]) -> dict[str, pd.DataFrame]:
    piece = Piece(selection)
    return {table: PER_QUERY_TABLES[table](piece) for table in tables}
