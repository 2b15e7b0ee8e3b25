"""The runs whose vectors point most nearly the way that one vector does."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fcdb.store.layout import Floats
from fcdb.store.view import Readouts


def nearest(
    readouts: Readouts, layer: int, vector: Floats, k: int, *, centred: bool, but: str | None
) -> pd.DataFrame:
    """Return the `query_id`, `run` and cosine `similarity` of the nearest runs, `but` one query's.

    `centred` first subtracts the runs' mean. A state at position 0 would swamp it, and is left out.
    """
    values, centre = readouts.at(layer), np.zeros(len(vector))
    if centred and (is_later := readouts.positions.ravel() > 0).any():
        centre = values[is_later].mean(0, dtype=np.float64).compute()
    cosines = values.map_blocks(_cosines, vector - centre, centre, drop_axis=1, dtype=float)
    similarity = cosines.compute().reshape(readouts.selection.grid.shape)
    similarity[readouts.ids == but] = np.nan
    similarity = similarity.ravel()
    best = np.argsort(-similarity, kind="stable")[: min(k, np.isfinite(similarity).sum())]
    return readouts.labels(best).assign(similarity=similarity[best])


def _cosines(values: Floats, vector: NDArray[Any], centre: NDArray[Any]) -> NDArray[Any]:
    """NaN for a zero vector."""
    shifted = values - centre
    lengths = np.sqrt(np.einsum("ru,ru->r", shifted, shifted) * (vector @ vector))
    return np.asarray((shifted @ vector / np.where(lengths > 0, lengths, np.nan)).clip(-1, 1))
