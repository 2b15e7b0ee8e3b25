"""Predictions and divergences from one plain transformers pass for each run."""

from functools import cache

import numpy as np
import pandas as pd
import torch

KEYS = ["query_id", "run", "position"]
TOLERANCE = 1e-4


@cache
def _logprobs(model, token_ids):
    with torch.no_grad():
        logits = model(torch.tensor([token_ids], device=model.device)).logits[0]
    return logits.double().log_softmax(-1).cpu().numpy()


def predicted(exp, rows, model):
    """Return the rows after position 0, their token ids, and the distribution before each."""
    runs = exp.sql(
        "SELECT query_id, run, list(token_id ORDER BY position) FROM tokens GROUP BY ALL"
    )
    ids = {(query_id, run): tuple(tokens) for query_id, run, tokens in runs.fetchall()}
    rows = rows[rows.position > 0]
    keys = list(rows[KEYS].itertuples(index=False))
    logprobs = np.stack([_logprobs(model, ids[q, run])[at - 1] for q, run, at in keys])
    return rows, np.array([ids[q, run][at] for q, run, at in keys]), logprobs


def assert_has_tokens(exp, rows, condition="true"):
    statement = f"SELECT query_id, run, position FROM tokens WHERE {condition}"
    assert sorted(rows[KEYS].itertuples(False, None)) == sorted(exp.sql(statement).fetchall())


def assert_near(got, expected):
    np.testing.assert_allclose(np.array(list(got), float), expected, atol=TOLERANCE, rtol=0)


def assert_predictions(exp, rows, model, top_k=5):
    values = ["logprob", "rank", "entropy", "top_token_ids", "top_texts", "top_logprobs"]
    assert pd.isna(rows[rows.position == 0][values]).all(axis=None)
    rows, ids, logprobs = predicted(exp, rows, model)
    own = logprobs[np.arange(len(ids)), ids]
    assert_near(rows.logprob, own)
    assert_near(rows.entropy, -(np.exp(logprobs) * logprobs).sum(1))
    # Rounding can change the order of tokens that are almost equally likely.
    best, worst = ((logprobs > own[:, None] + margin).sum(1) for margin in (TOLERANCE, -TOLERANCE))
    ranks = rows["rank"].to_numpy(int)
    assert ((best < ranks) & (ranks <= worst)).all()
    top_ids, top = np.array(list(rows.top_token_ids)), -np.sort(-logprobs)[:, :top_k]
    assert_near(rows.top_logprobs, top)
    assert_near(np.take_along_axis(logprobs, top_ids, 1), top)
    assert np.diff(np.sort(top_ids)).all()


def assert_divergences(exp, rows, model, other_model):
    assert rows[rows.position == 0][["kl", "kl_reverse", "logprob_change"]].isna().all(axis=None)
    (rows, ids, p), (_, _, q) = (predicted(exp, rows, m) for m in (model, other_model))
    assert_near(rows.kl, (np.exp(p) * (p - q)).sum(1))
    assert_near(rows.kl_reverse, (np.exp(q) * (q - p)).sum(1))
    assert_near(rows.logprob_change, (q - p)[np.arange(len(ids)), ids])
