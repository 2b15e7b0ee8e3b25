"""The study's stored probes, arranged so that each query is scored by one that never saw it."""

from dataclasses import dataclass
from typing import ClassVar, Self

import pandas as pd

from fcdb.store.folder import ExperimentFolder
from fcdb.store.results import read_provenance, read_result


@dataclass(frozen=True)
class HeldOutProbes:
    """The stored probes of the headline fold scheme, with the fold that holds out each query."""

    NO_FOLD: ClassVar[int] = -1
    """The fold number of the probe of all training queries, which is used for any other query."""

    folds: pd.Series
    """The fold that holds each query out, by query id."""
    directions: pd.DataFrame
    """Rows of `probe_directions`, indexed by readout, fold and layer."""

    @classmethod
    def read(cls, folder: ExperimentFolder) -> Self | None:
        """Read an experiment's probes, or return None if it has none."""
        if read_provenance(folder, "probes") is None:
            return None
        schemes = read_result(folder, "probes", ["scheme"], headline=True)["scheme"]
        if schemes.empty:
            return None
        once = {"readout": "answer", "layer": 0, "scheme": schemes.iloc[0]}
        scores = read_result(folder, "probe_scores", ["query_id", "fold"], **once)
        directions = read_result(folder, "probe_directions", scheme=schemes.iloc[0])
        scores, directions = (
            rows.fillna({"fold": cls.NO_FOLD}).astype({"fold": int})
            for rows in (scores, directions)
        )
        folds = scores.groupby("query_id")["fold"].first()
        return cls(folds, directions.set_index(["readout", "fold", "layer"]).sort_index())

    def for_query(self, query_id: str, readout: str) -> pd.DataFrame:
        """Return the probes that were not trained on a query, with a row for each layer."""
        return self.directions.loc[readout, self.folds[query_id]]

    def at_layer(self, layer: int) -> pd.DataFrame:
        """Return all the probes of one layer, indexed by readout and fold."""
        return self.directions.xs(layer, level="layer")
