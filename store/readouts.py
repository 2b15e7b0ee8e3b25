"""One vector for each run, at one site and readout, a layer at a time."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
import xarray as xr

from fcdb.errors import NotApplicableError
from fcdb.store.folder import ExperimentFolder
from fcdb.store.gather import column_by_grid
from fcdb.store.labelled import Labelled
from fcdb.store.layout import LAST, MEAN, Indices
from fcdb.store.selection import Selection
from fcdb.store.token_scan import require_runs, stored_layer


@dataclass(frozen=True, eq=False)
class Readouts:
    selection: Selection
    site: str
    readout: str

    @classmethod
    def of(
        cls,
        folder: ExperimentFolder,
        site: str,
        readout: str,
        ids: Collection[str] | None = None,
        run: str | None = None,
    ) -> Self:
        """Select the committed queries, or those of `ids`, and every run or one."""
        selected = cls(Selection.of(folder, ids, columns=[]), site, readout)
        _ = selected._states  # It refuses a site or a readout that is not stored.
        return selected if run is None else selected.of_run(run)

    def of_run(self, run: str) -> Self:
        require_runs([run], self.selection.run_names)
        return replace(self, selection=self.selection.with_runs(run))

    def of_queries(self, ids: "pd.Index[str]") -> Self:
        """Return these queries alone, in this order."""
        some = self.selection.only(ids)
        return replace(self, selection=replace(some, queries=some.queries.loc[ids]))

    @property
    def ids(self) -> "pd.Index[str]":
        return self.selection.queries.index

    @property
    def layers(self) -> list[int]:
        return list(self._states["layer"].values.tolist())

    @property
    def positions(self) -> Indices:
        """Where each (query, run) is read, or -1 if it is not. `mean` counts as its last token."""
        runs, grid = self.selection.runs, self.selection.grid
        if self.readout in (LAST, MEAN):
            return np.maximum(column_by_grid(runs, "n_tokens", grid) - 1, -1)
        return column_by_grid(runs, f"{self.readout}_position", grid)

    @property
    def first_run(self) -> str:
        """The first run that has the readout."""
        if not (has_it := (self.positions >= 0).any(0)).any():
            runs = ", ".join(self.selection.run_names)
            raise NotApplicableError(
                f"No selected query has a state at {self.readout} in the runs {runs}. "
                "Choose other queries, another run or another readout."
            )
        return self.selection.run_names[has_it.argmax()]

    def labels(self, cells: Indices) -> pd.DataFrame:
        """Return the `query_id` and `run` of some cells of (query, run), by their flat numbers."""
        queries, runs = np.divmod(cells, len(names := np.array(self.selection.run_names, object)))
        return pd.DataFrame({"query_id": self.ids[queries], "run": names[runs]})

    def stored_layer(self, layer: int | None) -> int:
        manifest = self.selection.folder.manifest
        capture = next(capture for capture in manifest.captures if capture.site == self.site)
        return stored_layer(manifest, capture, layer)

    def at(self, layer: int) -> Any:
        """Return a dask array (query × run, unit). An absent vector is NaN."""
        values = self._states.sel(layer=layer).data
        return values.reshape(self.selection.grid.size, int(np.prod(values.shape[2:])))

    @cached_property
    def _states(self) -> xr.DataArray:
        return Labelled(self.selection).states(self.readout, self.site)
