"""Properties of the offsets, the batching and the ragged arrays."""

from unittest import mock

import numpy as np
import pandas as pd
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

from fcdb.ingest.planning import place_runs, plan_partitions
from fcdb.ingest.stretches import Batching, Stretch
from fcdb.queries import LabelledQuery
from fcdb.store import bulk
from fcdb.store.arrays import Activations
from fcdb.store.layout import VARIABLES, Extent, Partition, pair_indices, token_indices
from fcdb.store.manifest import Manifest, Settings, Shape, Tiling
from fcdb.studies.forced_completion.encoding import Branching, EncodedQuery

LENGTHS = st.lists(st.tuples(*[st.integers(1, 12)] * 3), min_size=1, max_size=12)
TILING = st.builds(lambda n, k: Tiling(n, n * k), st.integers(1, 9), st.integers(1, 4))
TILINGS = st.fixed_dictionaries(dict.fromkeys(Extent._fields, TILING))


def fake_query(number, lengths):
    stem, correct, incorrect = (np.zeros((n, 3), np.int32) for n in lengths)
    tails = {"query": stem[:0], "correct": correct, "incorrect": incorrect}
    return EncodedQuery(
        LabelledQuery(str(number), "", "", ""), "ok", (Branching(stem, tails),), (), ""
    )


@given(LENGTHS, LENGTHS, TILINGS)
def test_every_place_has_one_owner_and_partitions_share_no_shard(first, appended, tilings):
    queries = [fake_query(*entry) for entry in enumerate(first + appended)]
    planned = plan_partitions(queries[: len(first)], tilings, None)
    planned += plan_partitions(queries[len(first) :], tilings, planned[-1].partition)
    assert sorted(int(q.query.id) for p in planned for q in p.queries) == [*range(len(queries))]
    assert [entry.partition.number for entry in planned] == [*range(len(planned))]
    shard_owners = {}
    for entry in planned:
        partition, owners = entry.partition, {axis: {} for axis in Extent._fields}
        for run in pd.DataFrame(place_runs(entry.queries, partition.start)[0]).itertuples():
            names = [(run.query_id, "stem" if p < run.n_stem else run.run, p) for p in range(24)]
            pairs = zip(*np.tril_indices(run.n_tokens), strict=True)
            reads = {run.answer_row: run.answer_position, run.end_row: run.n_tokens - 1}
            for axis, places, meanings in (
                ("token", token_indices(run), names[: run.n_tokens]),
                ("pair", pair_indices(run), [(names[token], source) for token, source in pairs]),
                ("row", reads, [names[position] for position in reads.values()]),
            ):
                for place, meaning in zip(places, meanings, strict=True):
                    assert owners[axis].setdefault(place, meaning) == meaning
                    shard = (axis, place // tilings[axis].shard)
                    assert shard_owners.setdefault(shard, partition) == partition
        for axis, start, stop in zip(Extent._fields, partition.start, partition.stop, strict=True):
            assert sorted(owners[axis]) == [*range(start, stop)]
            assert len(set(owners[axis].values())) == stop - start


@given(LENGTHS, st.integers(1, 60), st.integers(0, 10))
def test_batches_hold_each_stem_once_within_their_limits(lengths, max_tokens, max_padding):
    stems = [
        Stretch([0] * n, 0, 0, None, [Stretch([0] * (n + t), n, 0, None)]) for n, t, _ in lengths
    ]
    batches = list(Batching(max_tokens, max_padding, context_length=16).padded(stems))
    assert sorted(place for batch in batches for place in batch) == [*range(len(stems))]
    for batch in (batch for batch in batches if len(batch) > 1):
        widths, tails, _ = np.array(lengths)[batch].T
        assert widths.max() * len(batch) <= max_tokens
        assert (widths.max() - widths).sum() <= max_padding
        assert widths.max() + tails.max() <= 16


@given(LENGTHS, st.integers(1, 60), st.integers(0, 10))
def test_packed_passes_keep_the_stems_in_order_and_within_their_limits(lengths, max_tokens, slack):
    stems = [
        Stretch([0] * n, 0, place, None, [Stretch([0] * (n + t), n, 0, None)])
        for place, (n, t, _) in enumerate(lengths)
    ]
    batches = list(Batching(max_tokens, slack, context_length=None).packed(stems))
    places = [[stem.token_start for stem in batch] for batch in batches]
    assert np.concatenate(places).tolist() == [*range(len(stems))]
    for sizes in (np.array(lengths)[batch, :2].sum(1) for batch in places if len(batch) > 1):
        assert sizes.sum() <= max_tokens
        assert len(sizes) * sizes.max() ** 2 <= 2 * (sizes**2).sum() + slack**2


@settings(max_examples=15)
@given(TILINGS, st.lists(st.integers(1, 25), min_size=1, max_size=3), st.randoms())
def test_what_is_written_is_read_back_in_any_order_and_by_plain_zarr(
    tmp_path_factory, tilings, sizes, random
):
    shape, recorded = Shape(2, 3, 2, 9, (0, 1)), Settings("", "", "float32", 0, "", "", 0, 0)
    manifest = Manifest("m", recorded, shape, tilings, ("", ""), "lens", "", {})
    arrays = Activations(tmp_path_factory.mktemp("arrays") / "a.zarr", manifest)
    arrays.create()
    start, written = Extent(), {variable: {} for variable in VARIABLES}
    for number, size in enumerate(sizes):
        partition = Partition(number, start, Extent(size, size, size))
        rng = np.random.default_rng(number)
        values = {v: rng.random(v.shape(shape, size), np.float32) for v in VARIABLES}
        arrays.grow(partition.stop)
        arrays.write(partition, values)
        for variable, array in values.items():
            entries = np.moveaxis(array, variable.axis, 0)
            written[variable] |= dict(enumerate(entries, start.along(variable)))
            written[variable][-1] = entries[0] * np.nan
        start = partition.stop.next_shard(tilings)
    for variable, entries in written.items():
        places = random.choices(list(entries), k=20)
        expected = np.stack([entries[place] for place in places], variable.axis)
        np.testing.assert_array_equal(
            arrays.take(variable, np.array(places), slice(1, 3)), expected[1:]
        )
        plain = np.moveaxis(zarr.open_array(arrays.path / variable.name)[:], variable.axis, 0)
        np.testing.assert_array_equal(
            plain, [entries.get(n, entries[-1]) for n in range(len(plain))]
        )


@settings(max_examples=20)
@given(st.lists(st.integers(0, 3 * 4096) | st.sampled_from([4096, 8192]), max_size=6))
def test_a_bulk_file_holds_what_was_written_across_its_buffers(tmp_path_factory, sizes):
    pieces = [np.random.default_rng(n).bytes(size) for n, size in enumerate(sizes)]
    path = tmp_path_factory.mktemp("bulk") / "file"
    with mock.patch.object(bulk, "BUFFER_BYTES", 4096), bulk.bulk_file(path) as file:
        for piece in pieces:
            file.write(piece)
    assert path.read_bytes() == b"".join(pieces) and file.n_bytes == sum(sizes)
