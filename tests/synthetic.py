"""Random states with the coordinates that the measures read, and effects to plant in them."""

import numpy as np
import xarray as xr


def make_states(n=60, layers=3, units=12, seed=0, shift=0.0, n_neutral=0, **coords):
    """Noise. `shift` moves the two runs apart along unit 0, except in neutral queries."""
    values = np.random.default_rng(seed).normal(size=(n, 2, layers, units))
    values[n_neutral:, :, :, 0] += np.multiply.outer([1, -1], np.broadcast_to(shift, layers))
    ids = np.arange(n)
    by_query = {
        "prompt": ids.astype(str),
        "domain": np.array(["a", "b", "c"])[ids % 3],
        "category": np.where(ids < n_neutral, "neutral", "deep"),
        "correct_token_id": 2 * ids,
        "incorrect_token_id": 2 * ids + 1,
    } | coords
    labels = {name: ("query", np.asarray(column)) for name, column in by_query.items()} | {
        "query": [f"q{i}" for i in ids],
        "run": ["correct", "incorrect"],
        "layer": np.arange(layers),
        "depth": ("layer", np.linspace(0, 1, layers)),
    }
    return xr.DataArray(values, labels, ("query", "run", "layer", "unit"))


def balanced_words(n, n_pairs):
    """Token ids under which each word is correct as often as it is incorrect."""
    pair, flip = np.arange(n) // 2 % n_pairs, np.arange(n) % 2
    return {"correct_token_id": 2 * pair + flip, "incorrect_token_id": 2 * pair + 1 - flip}
