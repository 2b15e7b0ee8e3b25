"""A scan gives each stored token once, and knows every run that has it."""

import pickle

import numpy as np
import pandas as pd
import pytest
import scanned

from fcdb.errors import NotFoundError
from fcdb.store import token_scan
from fcdb.store.view import View


@pytest.fixture(scope="module")
def exp(tmp_path_factory):
    return scanned.database(tmp_path_factory.getbasetemp())["texts"]


@pytest.mark.parametrize(
    ("ids", "skip_first", "max_tokens"),
    [(None, False, None), (None, True, 1), (["t39", "t6", "t7"], True, 70), ([], False, None)],
)
def test_a_scan_holds_each_token_once(exp, ids, skip_first, max_tokens, monkeypatch):
    monkeypatch.setattr(token_scan, "MAX_USES_AT_ONCE", 100)
    table, states = scanned.reference(exp.path, 2)
    wanted = table[table["position"] >= skip_first]
    wanted = wanted if ids is None else wanted[wanted["query_id"].isin(ids)]
    where = None if ids is None else f"list_contains({ids}::TEXT[], query_id)"
    scan = View.of(exp.folder, where=where).scan(2)
    scan = scan.without_first() if skip_first else scan
    places, used = [], []
    for piece in map(pickle.loads, map(pickle.dumps, scan.pieces(max_tokens))):
        values, rows = piece.read(), scanned.rows_of(table, piece.labels())
        np.testing.assert_allclose(values, states[rows], atol=1e-4)
        assert table["place"][rows].tolist() == piece.places.tolist()
        places += piece.places.tolist()
        for uses in piece.uses(["text"] if ids else []):
            used += list(rows := scanned.rows_of(table, uses))
            assert table["place"][rows].tolist() == piece.places[uses["row"]].tolist()
            assert not ids or uses["text"].tolist() == table["text"][rows].tolist()
    assert places == sorted(set(wanted["place"]))
    assert sorted(used) == wanted.index.tolist()
    assert scan.n_tokens == len(places) and (len(places) < len(used) or ids == [])


def test_a_scan_can_take_some_runs(stored):
    exp = stored["tiny"]
    scan = View.of(exp.folder, run="incorrect").scan(-1)
    labels = pd.concat(piece.labels() for piece in scan.pieces())
    table = scanned.tokens(exp).query("run == 'incorrect'")
    assert sorted(scanned.rows_of(table, labels)) == list(range(len(table)))
    with pytest.raises(NotFoundError, match="no run 'wrong'"):
        View.of(exp.folder, run="wrong").scan(-1)
