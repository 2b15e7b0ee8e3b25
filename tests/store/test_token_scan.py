"""Reading tokens gives each stored token once, and scoring them gives every run's own."""

import numpy as np
import pytest
import scanned

from fcdb.errors import NotFoundError


@pytest.fixture(scope="module")
def exp(tmp_path_factory):
    return scanned.database(tmp_path_factory.getbasetemp())["texts"]


@pytest.mark.parametrize(
    ("ids", "skip_first"), [(None, False), (None, True), (["t39", "t6", "t7"], True)]
)
def test_a_shared_token_is_read_once_and_scored_for_each_run(exp, ids, skip_first, monkeypatch):
    monkeypatch.setattr("fcdb.store.token_scan.MAX_USES_AT_ONCE", 100)
    table, states = scanned.reference(exp.path, 2)
    wanted = table[table["position"] >= skip_first]
    wanted = wanted if ids is None else wanted[wanted["query_id"].isin(ids)]
    where = None if ids is None else f"list_contains({ids}::TEXT[], query_id)"

    once = wanted.drop_duplicates("place").sort_values("place").index
    batches = exp.batches(2, 70, shuffle=False, where=where, skip_first=skip_first)
    np.testing.assert_allclose(np.concatenate(list(batches)), states[once], atol=1e-4)

    scores = exp.project(unit=3, layer=2, where=where, skip_first=skip_first, save=False).df()
    used = scanned.rows_of(table, scores)
    np.testing.assert_allclose(scores["score"], states[used, 3], atol=1e-4)
    assert sorted(used) == wanted.index.tolist() and len(once) < len(used)


def test_a_condition_that_nothing_meets_gives_no_tokens(exp):
    assert exp.project(unit=3, layer=2, where="false", save=False).df().empty


def test_one_run_can_be_chosen(stored):
    exp = stored["tiny"]
    labels = exp.project(unit=0, layer=-1, run="incorrect", skip_first=False, save=False).df()
    table = scanned.tokens(exp).query("run == 'incorrect'")
    assert sorted(scanned.rows_of(table, labels)) == list(range(len(table)))
    with pytest.raises(NotFoundError, match="no run 'wrong'"):
        exp.project(unit=0, layer=-1, run="wrong", save=False)
