"""Seeded properties of the prefix tree and of the offsets that it gives."""

from os.path import commonprefix
from types import SimpleNamespace
from unittest import mock

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from fcdb.ingest import placement
from fcdb.ingest.encoded import EncodedQuery, EncodedRun
from fcdb.ingest.placement import MIN_SHARED_TOKENS, Placer
from fcdb.store.layout import Extent, pair_places, token_places
from fcdb.store.manifest import Tiling

# Stems made of a few phrases, so that they share openings of every length, at several depths.
PHRASE = st.sampled_from([[1] * 16, [2] * 21, [1] * 9 + [3] * 9, [4], [5, 6]])
STEM = st.lists(PHRASE, min_size=1, max_size=4).map(lambda phrases: sum(phrases, []))  # noqa: RUF017
QUERY = st.tuples(STEM, st.lists(st.integers(0, 3), min_size=1, max_size=3))
QUERIES = st.lists(QUERY, min_size=1, max_size=8)
TILING = st.builds(lambda n, k: Tiling(n, n * k), st.integers(1, 20), st.integers(1, 4))
TILINGS = st.fixed_dictionaries(dict.fromkeys(Extent._fields, TILING))
ROWS = ["first", "last", "mean"]


def encoded(number, stem, tail_lengths):
    runs = {}
    for n, length in enumerate(tail_lengths):
        ids = stem + [100 * number + 10 + n] * length
        runs[f"r{n}"] = EncodedRun(ids, ["prompt"] * len(ids), [], len(stem), {"first": 0})
    return EncodedQuery(str(number), runs, "", {}, {})


def place_in_two_ingests(first, appended, tilings, attention):
    """Each partition, with its runs and their tokens."""
    queries = {str(n): encoded(n, *query) for n, query in enumerate(first + appended)}
    placed = []
    for some in ([*queries.values()][: len(first)], [*queries.values()][len(first) :]):
        placer = Placer(tilings, ["first"], ROWS, attention, [entry.partition for entry in placed])
        for run in (run for entry in placed for run in entry.runs):
            placer.remember(run)
        placed += placer.place(some)
        for run in (run for entry in placed for run in entry.runs):
            run["token_ids"] = queries[run["query_id"]].runs[run["run"]].token_ids
    assert sum(len(entry.runs) for entry in placed) == sum(len(q.runs) for q in queries.values())
    return [(entry.partition, [SimpleNamespace(**run) for run in entry.runs]) for entry in placed]


def meanings(run, attention):
    """What each of a run's places must hold: a state is fixed by the tokens up to it."""
    states = [tuple(run.token_ids[: n + 1]) for n in range(run.n_tokens)]
    own = (run.query_id, run.run)
    yield "token", token_places(run), states
    rows = [(*own, states[0]), (*own, states[-1]), (*own, "mean")]
    yield "row", [run.first_row, run.last_row, run.mean_row], rows
    if attention == "all":
        pairs = zip(*np.tril_indices(run.n_tokens), strict=True)
        yield "pair", pair_places(run), [(states[token], source) for token, source in pairs]
    yield "pair", [run.first_pair_start], [(states[0], 0)]


@given(
    QUERIES, QUERIES, TILINGS, st.sampled_from(["all", "readout"]), st.sampled_from([200, 10**6])
)
def test_a_place_has_one_meaning_and_one_partition(first, appended, tilings, attention, memory):
    with mock.patch.object(placement, "MAX_REMEMBERED_TOKENS", memory):
        placed = place_in_two_ingests(first, appended, tilings, attention)
    assert [partition.number for partition, _ in placed] == [*range(len(placed))]
    held, owners = {axis: {} for axis in Extent._fields}, {}
    for partition, runs in placed:
        assert partition.start == partition.start.next_shard(tilings)
        for axis, start, stop in zip(Extent._fields, partition.start, partition.stop, strict=True):
            for place in range(start, stop):
                assert owners.setdefault((axis, place), partition.number) == partition.number
        used = set()
        for axis, places, values in (entry for run in runs for entry in meanings(run, attention)):
            for place, value in zip(places, values, strict=True):
                assert held[axis].setdefault(place, value) == value
                used.add(owners[axis, place])
        assert used == {partition.number, *partition.needs}
    assert {(axis, place) for axis in held for place in held[axis]} == owners.keys()


@given(QUERIES, QUERIES, TILINGS)
def test_no_long_prefix_is_stored_twice(first, appended, tilings):
    runs = [r for _, some in place_in_two_ingests(first, appended, tilings, "none") for r in some]
    stems, seen = [], set()
    for run in runs:
        stem, places = run.token_ids[: run.n_stem], token_places(run)[: run.n_stem].tolist()
        n_shareable = max((len(commonprefix([stem, other])) for other in stems), default=0)
        assert n_shareable - MIN_SHARED_TOKENS < len(seen.intersection(places)) <= n_shareable
        stems.append(stem)
        seen.update(places)


@given(QUERIES, QUERIES, TILINGS)
def test_a_run_in_two_pieces_has_format_1s_offsets_too(first, appended, tilings):
    for _, runs in place_in_two_ingests(first, appended, tilings, "all"):
        for run in (run for run in runs if run.stem_start is not None):
            s, n = run.n_stem, run.n_tokens
            for places, stem, tail, in_stem, in_all in (
                (token_places(run), run.stem_start, run.tail_start, s, n),
                (
                    pair_places(run),
                    run.stem_pair_start,
                    run.tail_pair_start,
                    s * (s + 1) // 2,
                    n * (n + 1) // 2,
                ),
            ):
                expected = np.r_[stem : stem + in_stem, tail : tail + in_all - in_stem]
                np.testing.assert_array_equal(places, expected)
