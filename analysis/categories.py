"""Comparing two categories of queries, without comparing their words."""

import numpy as np
import pandas as pd
import xarray as xr

from fcdb.analysis.groups import connected_groups, prompt_groups, word_pairs
from fcdb.analysis.labels import answer_tokens
from fcdb.analysis.statistics import grouped_t_test


def matched_difference(values: xr.DataArray, first: str, second: str) -> dict[str, float]:
    """Return the `mean` of one category less another's, with `low`, `high` and `p`.

    Only queries with the same t+ and the same t− are compared, so the words cancel. The t-test is
    over `n` pairs of words, and pairs that share a prompt count as one.
    """
    tokens = answer_tokens(values)
    pairs, sides = word_pairs(tokens)
    rows = pd.DataFrame({"value": values.values, "category": values["category"].values})
    rows = rows.assign(group=connected_groups(prompt_groups(values), pairs), pair=pairs, side=sides)
    means = rows.groupby(["group", "pair", "side", "category"])["value"].mean().unstack()
    means = means.reindex(columns=[first, second]).dropna()
    if means.empty:
        return dict.fromkeys(("mean", "low", "high", "p"), np.nan) | {"n": 0}
    differences = xr.DataArray((means[first] - means[second]).to_numpy(), dims="query")
    test = grouped_t_test(differences, means.index.get_level_values("group").to_numpy())
    return {str(name): figure.item() for name, figure in test.items()}
