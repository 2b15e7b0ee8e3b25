"""Reading the states and the texts of the runs or tokens that a probe uses."""

import hashlib
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from fcdb.analysis.probes.label_rows import EVERY_TOKEN, LabelledRows
from fcdb.analysis.statistics import Array
from fcdb.errors import UsageError
from fcdb.store.folder import ExperimentFolder
from fcdb.store.labelled import Labelled
from fcdb.store.layout import token_places
from fcdb.store.selection import Selection, TokenRanges
from fcdb.store.sites import Capture

_RUN = ["query_id", "run"]


@dataclass(frozen=True, eq=False)
class Samples:
    """The rows of a probe. A worker can be sent this, and read its own layer."""

    selection: Selection
    capture: Capture
    readout: str
    over: TokenRanges | None
    keys: pd.DataFrame
    """Each row's `query_id`, `run` and `position`."""

    @classmethod
    def of(cls, source: LabelledRows, rows: pd.DataFrame) -> Self:
        """`rows` are some of those in `source`."""
        selection = Selection.of(source.view.folder, rows["query_id"].unique(), [])
        selection, keys = selection.with_runs(*rows["run"].unique()), rows[[*_RUN, "position"]]
        return cls(selection, source.capture, source.readout, source.over, keys)

    def states(self, layer: int) -> Array:
        """Return (row, unit) in float32, with any heads side by side."""
        selection = self.selection
        queries = selection.queries.index.get_indexer(self.keys["query_id"])
        runs = pd.Index(selection.run_names).get_indexer(self.keys["run"])
        if self.readout == EVERY_TOKEN:
            owners = selection.runs.take(selection.grid[queries, runs]).itertuples()
            places = [
                token_places(r)[p] for r, p in zip(owners, self.keys["position"], strict=True)
            ]
            values = selection.activations.take(self.capture, np.array(places), [layer])[0]
        else:
            lazy = (
                Labelled(selection)
                .states(self.readout, self.capture.site, self.over)
                .sel(layer=layer)
            )
            values = lazy.compute(scheduler="synchronous").values[queries, runs]
        if not np.isfinite(values).all():
            raise UsageError(f"Layer {layer} holds NaN or infinity. Select queries that have none.")
        return np.asarray(values.reshape(len(values), -1))


def described(folder: ExperimentFolder, rows: pd.DataFrame, readout: str) -> pd.DataFrame:
    """Return `rows` with what needs no model.

    That is the `token` that is read, the `words` up to it (for readouts only), and digests of the
    tokens up to it (`context`) and of the `whole` run.
    """
    lists = ["token_ids"] if readout == EVERY_TOKEN else ["token_ids", "texts"]
    table = folder.runs(folder.committed(), [*_RUN, *lists], rows["query_id"].unique())
    stored = pd.MultiIndex.from_frame(table.select(_RUN).to_pandas())
    numbers = stored.get_indexer(pd.MultiIndex.from_frame(rows[_RUN]))
    found = []
    for number, position in zip(numbers, rows["position"], strict=True):
        ids, words = table["token_ids"][number].values.to_numpy(), ""
        if "texts" in lists:
            words = "".join(table["texts"][number].values[: position + 1].to_pylist())
        found.append((ids[position], words, _digest(ids[: position + 1]), _digest(ids)))
    return rows.join(pd.DataFrame(found, rows.index, ["token", "words", "context", "whole"]))


def _digest(ids: Array) -> str:
    return hashlib.blake2b(ids.tobytes(), digest_size=12).hexdigest()
