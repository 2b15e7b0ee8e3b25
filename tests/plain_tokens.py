"""Small experiments whose runs share prefixes, and their states from plain transformers passes."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
import saes
import tiny
from reference import plain_pass

KEYS = ["query_id", "run", "position"]
_WORDS = [
    "dose",
    "loan",
    "car",
    "bank",
    "river",
    "north",
    "capital",
    "answer",
    "word",
    "question",
    "sun",
    "the",
]


@pytest.fixture(scope="module", autouse=True)
def no_catalog():
    """Writing catalog.duckdb is most of the work of storing a tiny result."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fcdb.store.catalog_file._write", lambda *_: None)
        yield


def chats(n=24):
    """Chats with one system prompt. Two in three have a second reply, the span `assistant_4`."""
    rng = np.random.default_rng(0)

    def turn(role):
        return {"role": role, "content": " ".join(rng.choice(_WORDS, rng.integers(2, 5)))}

    system = {"role": "system", "content": "Answer with one word."}
    return [
        {
            "id": f"c{i:02}",
            "topic": "ab"[i % 2],
            "messages": [system, *map(turn, ["user", "assistant"] * (2 if i % 3 else 1))],
        }
        for i in range(n)
    ]


def pairs():
    """Pairs, whose runs share their prompt, and whose prompts share a header."""
    return [
        query | {"prompt": tiny.HEADER + query["prompt"], "topic": "ab"[i % 2]}
        for i, query in enumerate(tiny.RUNNABLE)
    ]


def texts(n):
    """Texts that begin alike. A longer list starts with each shorter one."""
    rng = np.random.default_rng(1)
    return [
        {"id": f"t{i:02}", "text": f"It is {' '.join(rng.choice(_WORDS, 3))}", "topic": "ab"[i % 2]}
        for i in range(n)
    ]


def sae(seed=0, n_features=24):
    """An SAE as a dict of arrays. `saes.standard` is its formula."""
    return saes.weights(seed, n_features=n_features) | {"apply_b_dec_to_input": True}


@cache
def hidden_states(model, token_ids):
    return plain_pass(model, token_ids)[0]


def plain_tokens(exp, model):
    """Return a row for each token of each run, with the columns that conditions here use.

    `state` is its (layer, unit) array from a plain pass, and `prefix` the token ids up to it.
    """
    rows = exp.sql(
        """SELECT query_id, run, position, token_id, segment, coalesce(span, '') AS span, topic
        FROM tokens JOIN queries USING (query_id) ORDER BY ordinal, run, position"""
    ).df()
    states, prefixes = [], []
    for _, run in rows.groupby(["query_id", "run"], sort=False):
        ids = tuple(run.token_id)
        states += list(hidden_states(model, ids).swapaxes(0, 1))
        prefixes += [ids[: n + 1] for n in range(len(ids))]
    return rows.assign(state=pd.Series(states, dtype=object), prefix=prefixes)


def at(tokens, layer):
    """Return (token, unit) for some rows of `plain_tokens`."""
    return np.stack(tokens.state)[:, layer]


def keys_of(rows):
    return sorted(zip(*(np.asarray(rows[key]).tolist() for key in KEYS), strict=True))


def matching(tokens, rows):
    """Return the rows of `tokens` that have the keys of `rows`, in that order."""
    keys = pd.DataFrame({key: np.asarray(rows[key]).tolist() for key in KEYS})
    found = keys.merge(tokens, on=KEYS)
    assert len(found) == len(keys), "Some tokens lie outside the selection."
    return found


def assert_close(got, expected):
    assert np.shape(got) == np.shape(expected)
    np.testing.assert_allclose(got, expected, atol=1e-4 * np.nanmax(np.abs(expected)))
