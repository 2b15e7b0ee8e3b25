"""The stored probes of the headline scheme, arranged so that no query meets one that saw it."""

from dataclasses import dataclass
from typing import ClassVar, Self

import pandas as pd

from fcdb.store.folder import ExperimentFolder
from fcdb.store.results import read_provenance, read_result


@dataclass(frozen=True)
class HeldOutProbes:
    NO_FOLD: ClassVar[int] = -1
    """The probe that held nothing out, which suits any query that it was not trained on."""

    folds: pd.Series
    """By query id."""
    directions: pd.DataFrame
    """Rows of `probe_directions`, indexed by readout, fold and layer."""

    @classmethod
    def read(cls, folder: ExperimentFolder) -> Self | None:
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
        """By layer."""
        return self.directions.loc[readout, self.folds[query_id]]

    def at_layer(self, layer: int) -> pd.DataFrame:
        """By readout and fold."""
        return self.directions.xs(layer, level="layer")
