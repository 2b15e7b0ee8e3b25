"""Batches hold each stored token once, however they are split, and part neighbouring tokens."""

import pickle

import numpy as np
import pytest
import scanned
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, IterableDataset

from fcdb.errors import NotApplicableError, NotFoundError, NotStoredError, UsageError
from fcdb.store import batches

# PyTorch and Python advise against workers on few cores, and against forking beside threads.
FORKS = pytest.mark.filterwarnings("ignore:.*(worker processes|multi-threaded)")


@pytest.fixture(scope="module")
def exp(tmp_path_factory):
    return scanned.database(tmp_path_factory.getbasetemp())["texts"]


@pytest.fixture(autouse=True)
def _small_windows_and_reads(monkeypatch):
    """With `buffer_mb=1`, the corpus then takes several windows."""
    monkeypatch.setattr(batches, "_INDEX_BYTES", 4000)
    monkeypatch.setattr(batches, "READ_AHEAD_BYTES", 40_000)


def stored(exp, condition="position >= 0"):
    """The selected tokens in storage order, and their states from plain transformers."""
    table, states = scanned.reference(exp.path, 2)
    table = table.query(condition).drop_duplicates("place").sort_values("place")
    return table, states[table.index]


def assert_same_rows(got, expected):
    """Rows are matched through a projection. Equal beginnings of texts give equal rows."""
    got, probe = np.concatenate(list(got)), np.random.default_rng(0).normal(size=(32, 3))
    np.testing.assert_allclose(np.sort(got @ probe, 0), np.sort(expected @ probe, 0), atol=2e-3)


def test_unshuffled_batches_are_the_store_in_order(exp):
    got = list(exp.batches(2, 50, shuffle=False))
    np.testing.assert_allclose(np.concatenate(got), stored(exp)[1], atol=1e-4)
    assert {len(batch) for batch in got[:-1]} == {50}


@pytest.mark.parametrize("size", [7, 64, 4096])
def test_each_token_comes_once_in_a_seeded_order(exp, size):
    def run(**options):
        return np.concatenate(list(exp.batches(2, size, buffer_mb=1, **options)))

    first, second = np.split(run(epochs=2), 2)
    for epoch in (first, second):
        assert_same_rows([epoch], stored(exp)[1])
    assert first.dtype == np.float32 and np.array_equal(first, run())
    assert not np.array_equal(first, second) and not np.array_equal(first, run(seed=1))


def test_where_and_skip_first_choose_the_tokens(exp):
    got = exp.batches(2, 16, where="topic = 'a' AND size > 3", skip_first=True, buffer_mb=1)
    ids = [row["id"] for row in scanned.rows() if row["topic"] == "a" and row["size"] > 3]
    assert_same_rows(got, stored(exp, f"position > 0 and query_id in {ids}")[1])
    assert next(exp.batches(0, 5, site="mlp_act")).shape == (5, 48)


def test_neighbours_are_parted_and_a_batch_comes_from_all_over_the_store(exp):
    in_order = np.concatenate(list(exp.batches(2, shuffle=False)))
    number_of = {row.tobytes(): number for number, row in enumerate(in_order)}

    def figures(**options):
        batch_of = np.full(len(in_order), np.nan)
        for n, batch in enumerate(exp.batches(2, 32, buffer_mb=1, **options)):
            batch_of[[number_of[row.tobytes()] for row in batch]] = n
        known = np.flatnonzero(np.isfinite(batch_of))
        spreads = [known[batch_of[known] == n].std() for n in np.unique(batch_of[known])]
        return np.mean(np.diff(batch_of) == 0), np.median(spreads) / known.std()

    together, spread = figures()
    assert together < 0.02 and spread > 0.7
    together, spread = figures(shuffle=False)
    assert together > 0.8 and spread < 0.1


def test_ranks_share_no_token(exp):
    ranks = [exp.batches(2, 20, rank=rank, world_size=3, buffer_mb=1) for rank in range(3)]
    got = [list(pickle.loads(pickle.dumps(each))) for each in ranks]
    assert {*map(len, got), *map(len, ranks)} == {-(-len(stored(exp)[1]) // 60)}
    assert_same_rows((batch for of_rank in got for batch in of_rank), stored(exp)[1])


@given(st.integers(12, 200), st.integers(2, 9), st.integers(1, 4), st.booleans())
def test_every_rank_gets_as_many_batches(extra, size, n_ranks, drop_last):
    n_tokens = size * n_ranks + extra
    options = (
        batches.BatchOptions(size, True, 0, 1, drop_last, rank, n_ranks, 1)
        for rank in range(n_ranks)
    )
    bounds = np.stack([batches._batch_bounds(n_tokens, each) for each in options])
    sizes = np.diff(bounds)
    assert bounds[:, 0].tolist() == [0, *bounds[:-1, -1]]
    assert sizes.min() >= (size if drop_last else 1) and sizes.max() <= size
    assert 0 <= n_tokens - bounds[-1, -1] < (size * n_ranks if drop_last else 1)
    assert (np.diff(sizes) <= 0).all()


def test_a_loop_goes_on_after_next_and_then_starts_again(exp):
    source = exp.batches(2, 100)
    first, rest, whole = next(source), list(source), list(source)
    assert np.array_equal(np.concatenate([first, *rest]), np.concatenate(whole))


class Wrapped(IterableDataset):
    def __init__(self, make):
        self.make = make

    def __iter__(self):
        return iter(self.make())


@FORKS
def test_a_dataloaders_workers_share_no_token(exp):
    def load(dataset):
        return [batch.numpy() for batch in DataLoader(dataset, batch_size=None, num_workers=2)]

    ranks = [exp.batches(2, 90, rank=rank, world_size=2) for rank in (0, 1)]
    next(ranks[0])
    assert_same_rows(load(ranks[0]) + load(ranks[1]), stored(exp)[1])
    assert_same_rows(load(Wrapped(lambda: exp.batches(2, 4096))), stored(exp)[1])


def test_a_worker_cannot_split_the_tokens_twice(exp, monkeypatch):
    monkeypatch.setattr(batches, "_loader_worker", lambda: (1, 2))
    with pytest.raises(UsageError, match="split themselves"):
        exp.batches(2, rank=1, world_size=2)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (dict(size=0), UsageError, "size must be"),
        (dict(seed=None), UsageError, "seed must be"),
        (dict(rank=1), UsageError, "no rank 1"),
        (dict(layer=None), UsageError, "Give one layer"),
        (dict(site="attn_out"), NotStoredError, "sites='attn_out'"),
        (dict(where="false"), NotApplicableError, "0 tokens"),
        (dict(drop_last=True), NotApplicableError, "drop_last"),
    ],
)
def test_bad_options_are_refused_at_the_call(exp, options, error, message):
    with pytest.raises(error, match=message):
        exp.batches(**dict(layer=2) | options)


def test_batches_of_a_removed_experiment_are_refused(copy):
    source = copy["tiny"].batches(1, 8)
    copy.remove("tiny")
    with pytest.raises(NotFoundError, match="removed"):
        next(source)
