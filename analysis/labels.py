"""What the coordinates of a selection say about its rows: their runs and their labels."""

import numpy as np
import pandas as pd
import xarray as xr

from fcdb.analysis.statistics import Array
from fcdb.analysis.vectors import study_label
from fcdb.errors import UsageError

PAIR = ["correct", "incorrect"]


def has_one_run(labels: xr.DataArray) -> bool:
    """Statements and responses have one run and a label, where other queries have a pair."""
    return "label" in labels.coords


def probed_runs(labels: xr.DataArray) -> list[str]:
    return ["statement"] if has_one_run(labels) else PAIR


def has_label(labels: xr.DataArray) -> Array:
    """Which queries have a label. A response that gives neither answer has none."""
    everyone = np.full(labels.sizes["query"], True)
    return np.asarray(labels["label"].notnull()) if has_one_run(labels) else everyone


def is_labelled(labels: xr.DataArray) -> Array:
    """Which queries have a label that means something. A neutral query's is arbitrary."""
    return np.asarray((study_label(labels, "category").values != "neutral") & has_label(labels))


def row_labels(labels: xr.DataArray) -> Array:
    """Whether each row is correct, with a query's runs side by side."""
    if not has_one_run(labels):
        return np.tile([True, False], labels.sizes["query"])
    values = labels["label"].values
    if others := set(pd.Series(values).dropna().tolist()) - {0, 1}:
        raise UsageError(
            f"A probe tells two classes apart, but `label` holds {min(map(repr, others))}. "
            "Give each query a label of 1 or 0, as for one class against the rest."
        )
    return np.asarray(values == 1)


def answer_tokens(labels: xr.DataArray) -> Array:
    """The ids of t+ and t−, as (query, 2)."""
    return np.stack([study_label(labels, f"{run}_token_id").values for run in PAIR], axis=1)
