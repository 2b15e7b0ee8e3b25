"""A small corpus with shared prefixes, in uneven chunks, and its states from plain transformers."""

from functools import cache
from unittest import mock

import numpy as np
import pandas as pd
import tiny
import torch

import fcdb

WORDS = ["the", "dose", "loan", "car", "is", "safe", "with", "north", "answer", "$5", "<b>", "é"]
OPTIONS = dict(sites=["resid", "mlp_act"], attention="all", partition_tokens=96, quiet=True)


def rows():
    """Forty texts. A third have one header, and some of those go on alike for longer."""
    rng = np.random.default_rng(0)
    bodies = [f"{n} " + " ".join(rng.choice(WORDS, rng.integers(1, 14))) for n in range(40)]
    openings = [tiny.HEADER, "", "", tiny.HEADER + tiny.HEADER[::-1], "", ""]
    return [
        dict(id=f"t{n}", text=openings[n % 6] + body, topic="abc"[n % 3], size=n / 2)
        for n, body in enumerate(bodies)
    ]


def ingest(database, name, family="llama", queries=None, seed=0, **options):
    model, tokenizer = tiny.make_model(family, seed)
    with mock.patch("fcdb.store.layout.MIN_CHUNK_BYTES", 2**12):  # Three chunks in a shard
        options = OPTIONS | dict(name=name, tokenizer=tokenizer) | options
        return database.ingest(model, queries or rows(), **options)


@cache
def database(base):
    made = fcdb.open(base / "scanned")
    ingest(made, "texts")
    return made


def tokens(exp):
    """Every token of every run, with its place in the store, from SQL alone."""
    runs = exp.sql("FROM runs").df().set_index(["query_id", "run"])
    table = exp.sql("FROM tokens").df().sort_values(["query_id", "run", "position"])
    paths = [
        np.concatenate(list(map(np.arange, run.path_starts, run.path_starts + run.path_lengths)))
        for run in runs.sort_index().itertuples()
    ]
    return table.assign(place=np.concatenate(paths)).reset_index(drop=True)


@cache
def reference(exp_path, layer):
    """The result of `tokens`, and the residual stream at each of its rows."""
    table = tokens(fcdb.open(exp_path.parent)[exp_path.name])
    model, _ = tiny.make_model("llama")
    with torch.no_grad():
        states = [
            model(torch.tensor([ids.tolist()]), output_hidden_states=True).hidden_states[layer][0]
            for _, ids in table.groupby(["query_id", "run"])["token_id"]
        ]
    return table, torch.cat(states).numpy()


def assert_projects(exp, direction, layer, weights, intercept=0, atol=1e-4, **options):
    """The scores along `direction` are those of `weights`, for every token but the first."""
    scores = exp.project(direction, layer, name="checked", save=False, **options).df()
    assert len(scores) > len(weights)  # So that the scores determine the direction.
    expected = np.concatenate(
        [
            exp.run(*run).hidden.sel(layer=layer).values[rows.position] @ weights + intercept
            for run, rows in scores.groupby(["query_id", "run"])
        ]
    )
    found = scores.sort_values(["query_id", "run"], kind="stable").score
    np.testing.assert_allclose(found, expected, atol=atol * np.abs(expected).max())


def rows_of(table, labels):
    keys = ["query_id", "run", "position"]
    found = pd.MultiIndex.from_frame(table[keys]).get_indexer(
        pd.MultiIndex.from_frame(labels[keys])
    )
    assert (found >= 0).all()
    return found


def vectors(exp, layer, readout):
    """Each text's `last` or `mean` from `reference`, as a frame (query_id, unit)."""
    table, states = reference(exp.path, layer)
    by_query = pd.DataFrame(states, table["query_id"])[table["position"].to_numpy() > 0]
    return by_query.astype(float).groupby("query_id").agg(readout)
