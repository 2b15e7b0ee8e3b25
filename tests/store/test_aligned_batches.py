"""Batches with labels, layers and sites, row by row against plain passes and plain tables."""

import pickle

import numpy as np
import pandas as pd
import pytest
import scanned
import tiny
import torch
from plain_tokens import KEYS
from reference import plain_sites
from torch.utils.data import DataLoader

import fcdb
from fcdb import errors
from fcdb.store import batches


@pytest.fixture(scope="module")
def exp(tmp_path_factory):
    exp = scanned.ingest(fcdb.open(tmp_path_factory.mktemp("aligned")), "e", attention="none")
    exp.annotate(
        [{"id": f"t{n}", "run": "text", "rank": n, "is_odd": n % 2 == 1} for n in range(40)]
    )
    exp.annotate([{"id": f"t{n}", "position": 1, "tag": "xy"[n % 2], "n": n} for n in range(9)])
    exp.save(
        "halves", exp.sql("SELECT query_id, run, position, position / 2 AS half FROM tokens").df()
    )
    exp.save("twice", pd.DataFrame({"query_id": "t0", "layer": [1, 2], "loss": [0.1, 0.2]}))
    return exp


@pytest.fixture(autouse=True)
def _small_windows_and_reads(monkeypatch):
    monkeypatch.setattr(batches, "_INDEX_BYTES", 4000)
    monkeypatch.setattr(batches, "READ_AHEAD_BYTES", 80_000)


def joined(parts):
    if isinstance(parts[0], tuple):
        return tuple(joined(column) for column in zip(*parts, strict=True))
    if isinstance(parts[0], dict):
        return {name: joined([part[name] for part in parts]) for name in parts[0]}
    return np.concatenate(parts)


def assert_states(exp, states, labels, layer):
    """Each row is the state of the token that its labels name. Return those rows' numbers."""
    table, expected = scanned.reference(exp.path, layer)
    rows = scanned.rows_of(table, pd.DataFrame(labels))
    np.testing.assert_allclose(states, expected[rows], atol=1e-4)
    return rows


@pytest.mark.parametrize("shuffle", [True, False])
def test_each_token_of_each_run_comes_once_with_its_own_labels(exp, shuffle):
    columns = [*KEYS, "text", "topic", "size", "rank", "is_odd", "tag", "n", "half"]
    source = exp.batches(2, 50, labels=columns, shuffle=shuffle, buffer_mb=1)
    states, labels = joined(list(pickle.loads(pickle.dumps(source))))
    table, rows = scanned.tokens(exp), assert_states(exp, states, labels, 2)
    assert sorted(rows) == list(range(len(table))) and table.place.duplicated().any()
    numbers = np.array([int(query_id[1:]) for query_id in labels["query_id"]])
    is_tagged = (labels["position"] == 1) & (numbers < 9)
    expected = {
        "text": table.text.to_numpy(object)[rows],
        "topic": np.array([*"abc"], object)[numbers % 3],
        "size": numbers / 2,
        "rank": numbers,
        "is_odd": numbers % 2 == 1,
        "tag": np.where(is_tagged, np.array([*"xy"], object)[numbers % 2], None),
        "n": np.where(is_tagged, numbers, np.nan),
        "half": labels["position"] / 2,
    }
    for name, values in expected.items():
        np.testing.assert_array_equal(labels[name], values, strict=True)
    assert source.classes["tag"].tolist() == ["x", "y"] and source.classes["n"] is None


def test_a_condition_selects_the_labels_too(exp):
    source = exp.batches(2, 4, labels=[*KEYS, "n", "rank"], where="tag = 'y'")
    states, labels = joined(list(source))
    assert_states(exp, states, labels, 2)
    assert labels["n"].dtype == np.int64 and labels["n"].tolist() == labels["rank"].tolist()
    assert sorted(labels["n"]) == [1, 3, 5, 7]
    source = exp.batches(2, labels="topic", where="size < 1", skip_first=True)
    n_tokens = len(scanned.tokens(exp).query("query_id in ['t0', 't1'] and position > 0"))
    assert next(source)[1].shape == (n_tokens,) and source.classes.tolist() == ["a", "b"]


def test_runs_without_a_selected_token_do_not_shift_the_labels(stored):
    exp, where = stored["tiny"], "run = 'incorrect' AND tokens.position > 2"
    states, labels = next(exp.batches(1, labels=KEYS, where=where))
    expected = exp.token_states(1, where=where)
    rows = scanned.rows_of(pd.DataFrame({key: expected[key] for key in KEYS}), pd.DataFrame(labels))
    assert sorted(rows) == list(range(len(expected))) and "query" not in labels["run"]
    np.testing.assert_array_equal(states, expected.values[rows])


def test_layers_and_sites_are_aligned_in_the_order_given(exp):
    sites = {"residual": [2, 0], "mlp_act": -1}
    states, labels = joined(list(exp.batches(size=64, sites=sites, labels=KEYS, buffer_mb=1)))
    assert_states(exp, states["resid"][:, 0], labels, 2)
    assert_states(exp, states["resid"][:, 1], labels, 0)
    (model, _), tokens = tiny.make_model("llama"), scanned.tokens(exp)
    for query_id in ("t0", "t3", "t7"):
        own = labels["query_id"] == query_id
        neurons = plain_sites(model, tokens[tokens.query_id == query_id].token_id.tolist())
        expected = neurons["mlp_act"][2][labels["position"][own]]
        np.testing.assert_allclose(states["mlp_act"][own], expected, atol=1e-4)


def test_without_labels_a_shared_token_comes_once(exp):
    alone = [joined(list(exp.batches(layer, shuffle=False))) for layer in (1, 2)]
    both = joined(list(exp.batches(layers="1:3", size=70, shuffle=False)))
    np.testing.assert_array_equal(both, np.stack(alone, 1), strict=True)
    mixed = joined(list(exp.batches(layers="1:3", size=70, buffer_mb=1)))
    assert sorted(row.tobytes() for row in mixed) == sorted(row.tobytes() for row in both)
    shapes = {site: x.shape for site, x in next(exp.batches(1, 5, sites="resid,mlp_act")).items()}
    assert shapes == {"resid": (5, 32), "mlp_act": (5, 48)}
    assert next(exp.batches(layers=1, size=5)).shape == (5, 1, 32)


@pytest.mark.filterwarnings("ignore:.*(worker processes|multi-threaded)")
def test_ranks_and_workers_split_the_labelled_tokens(exp):
    parts = []
    for rank in (0, 1):
        source = exp.batches(2, 90, labels=KEYS, rank=rank, world_size=2, buffer_mb=1)
        parts += DataLoader(source, batch_size=None, num_workers=2)
    assert isinstance(parts[0][0], torch.Tensor) and isinstance(
        parts[0][1]["position"], torch.Tensor
    )
    rows = assert_states(exp, *joined([tuple(part) for part in parts]), 2)
    assert sorted(rows) == list(range(len(scanned.tokens(exp))))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(layer=1, labels="topics"), "no column 'topics'. Choose from topic"),
        (dict(layer=1, labels=[0, 1]), "a column's name or a list of names"),
        (dict(layer=1, labels=[]), "a column's name or a list of names"),
        (dict(layer=1, labels="loss"), "several values for one run"),
        (dict(layer=1, labels="tag", where="false"), "0 tokens"),
        (dict(layer=1, layers=[1]), "in one way"),
        (dict(layer=1, sites={"resid": 1}), "in one way"),
        (dict(layer=1, site="resid", sites=["resid"]), "either site or sites"),
        (dict(layer=1, sites=[]), "at least one name"),
        (dict(layer=1, sites=["resid", "residual"]), "resid twice"),
        (dict(layer=1, sites=["resid", "attn_out"]), "sites='attn_out'"),
        (dict(layers=[1, 3], sites=["resid", "mlp_act"]), "out of range"),
        (dict(layers=[]), "at least one number"),
    ],
)
def test_bad_options_are_refused_at_the_call(exp, options, message):
    with pytest.raises(errors.FcdbError, match=message):
        exp.batches(**options)
