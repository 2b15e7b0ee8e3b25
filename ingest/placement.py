"""Assign storage offsets to tokens, readouts and attention weights before they are computed.

Runs that begin with the same tokens share the stored activations of that prefix.
"""

from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from fcdb.ingest.encoded import EncodedQuery, EncodedRun, StoredPrompt
from fcdb.store.layout import (
    FIRST,
    LAST,
    MEAN,
    PAIRS_PER_TOKEN,
    Extent,
    Indices,
    Partition,
    common_length,
    mean_positions,
    n_pairs,
)
from fcdb.store.manifest import Tiling
from fcdb.store.parquet import PATH_LISTS
from fcdb.store.plan import attention_readouts

# Sharing fewer tokens saves little, scatters a run on disk and ties partitions together.
MIN_SHARED_TOKENS = 16
# The least recently used segments are forgotten beyond this, so memory does not grow with a corpus.
MAX_REMEMBERED_TOKENS = 2**21
_TOKENS_OF_OVERHEAD = 64

MAX_PARTITION_RUNS = 1024
_Stem = tuple[int, ...]


class Segment(NamedTuple):
    """The storage offset and length of a contiguous range of a run's tokens.

    A run's path is the list of its segments, in order.
    """

    start: int
    length: int
    pair_start: int
    """The offset of its attention weights, or -1 unless all weights are stored."""


_ROOT = Segment(-1, 0, -1)
# The parent segment's start, how many of its tokens are used, and the next few token ids.
_Key = tuple[int, int, bytes]


class PrefixTree:
    """An index of stored token sequences, for finding a new run's longest stored prefix.

    Segments are never split. Instead, a run may use the start of a segment and branch off there.
    """

    def __init__(self) -> None:
        self._segments = OrderedDict[_Key, tuple[Segment, Indices]]()
        self._size = 0

    def longest_prefix(self, token_ids: Sequence[int]) -> list[Segment]:
        """Return the segments that store the longest known prefix of `token_ids`."""
        if len(token_ids) < MIN_SHARED_TOKENS:
            return []
        path, rest = [_ROOT], np.array(token_ids, np.int64)
        while found := self._segments.get(_key(path[-1], rest)):
            segment, its_ids = found
            path.append(segment._replace(length=common_length(rest, its_ids)))
            rest = rest[path[-1].length :]
        return path[1:]

    def remember(self, token_ids: Sequence[int], path: Sequence[Segment]) -> None:
        """Record that `token_ids` are stored in the segments of `path`."""
        if len(token_ids) < MIN_SHARED_TOKENS:
            return
        keys, parent, rest = [], _ROOT, np.array(token_ids, np.int64)
        for segment in path:
            if min(segment.length, len(rest)) < MIN_SHARED_TOKENS:
                break
            key = _key(parent, rest)
            keys.append(key)
            if key not in self._segments:
                self._segments[key] = segment, rest[: segment.length].copy()
                self._size += segment.length + _TOKENS_OF_OVERHEAD
            parent, rest = segment, rest[segment.length :]
        for key in reversed(keys):  # So that a parent outlives its children.
            self._segments.move_to_end(key)
        while self._size > MAX_REMEMBERED_TOKENS:
            _, (forgotten, _) = self._segments.popitem(last=False)
            self._size -= forgotten.length + _TOKENS_OF_OVERHEAD


def _key(parent: Segment, rest: Indices) -> _Key:
    return parent.start, parent.length, rest[:MIN_SHARED_TOKENS].tobytes()


@dataclass
class PlacedPartition:
    """A partition's storage range, and a row of the table `runs` for each run placed in it."""

    partition: Partition
    runs: list[dict[str, Any]] = field(default_factory=list)


class Placer:
    """Assigns storage offsets to queries' runs, so that a shared prefix is stored once.

    The offsets start after the `earlier` partitions. `tilings` gives the chunk and shard sizes of
    each axis. `readouts` names the study's read positions, and `row_readouts` those whose states
    get a stored row. `attention` says which weights are stored: "none", "readout" or "all".
    `skip_first` says whether a mean leaves out position 0.
    """

    def __init__(
        self,
        tilings: dict[str, Tiling],
        readouts: Sequence[str],
        row_readouts: Sequence[str],
        attention: str,
        earlier: Sequence[Partition] = (),
        *,
        skip_first: bool = True,
    ) -> None:
        self._tilings, self._attention, self._skip_first = tilings, attention, skip_first
        self._readouts, self._row_readouts = readouts, row_readouts
        self._prefixes = PrefixTree()
        self._token_starts = [partition.start.token for partition in earlier]
        self._token, self._pair, self._row = earlier[-1].stop if earlier else Extent()

    def remember(self, run: dict[str, Any]) -> None:
        """Register a stored run (a row of `runs`), so that new runs can share its prefix."""
        path = [Segment(*fields) for fields in zip(*(run[n] for n in PATH_LISTS), strict=True)]
        self._prefixes.remember(run["token_ids"][: run["n_stem"]], path)

    def place(self, queries: Sequence[EncodedQuery]) -> Iterator[PlacedPartition]:
        """Assign storage offsets to the queries' runs, and yield the new partitions that hold them.

        Each partition starts on a shard boundary. Queries that share a prefix are placed together,
        and queries with no runs are skipped.
        """
        limit, runs, start = self._tilings["token"].shard, list[dict[str, Any]](), Extent()
        stored = {query.id: query.stored.partition for query in queries if query.stored}
        for query in _with_shared_prefixes_together(queries):
            if runs:
                n_tokens, n_weights = self._needs(query)
                is_over = self._token - start.token + n_tokens > limit
                is_over |= self._pair - start.pair + n_weights > limit * PAIRS_PER_TOKEN
                if is_over or len(runs) + len(query.runs) > MAX_PARTITION_RUNS:
                    yield self._finish(start, runs, stored)
                    runs = []
            if not runs:
                start = self._token, self._pair, self._row = self._free.next_shard(self._tilings)
                self._token_starts.append(start.token)
            stems = _stored_stems(query)
            runs += [self._place_run(query.id, *named, stems) for named in query.runs.items()]
        if runs:
            yield self._finish(start, runs, stored)

    @property
    def _free(self) -> Extent:
        return Extent(self._token, self._pair, self._row)

    def _finish(
        self, start: Extent, runs: list[dict[str, Any]], stored: dict[str, int]
    ) -> PlacedPartition:
        """Close a partition. `stored` has the partition of each query that only gains runs."""
        places = {place for run in runs for place in run["path_starts"] if place < start.token}
        owners = {stored[run["query_id"]] for run in runs if run["query_id"] in stored}
        needs = sorted(owners | {bisect_right(self._token_starts, place) - 1 for place in places})
        number = len(self._token_starts) - 1
        return PlacedPartition(Partition(number, start, self._free.minus(start), (*needs,)), runs)

    def _needs(self, query: EncodedQuery) -> tuple[int, int]:
        """Return about how many tokens and attention weights a query would add."""
        n_tokens, n_weights, seen = 0, 0, set(_stored_stems(query))
        for run in query.runs.values():
            stem, length = (*run.token_ids[: run.n_stem],), len(run.token_ids)
            shared = self._prefixes.longest_prefix(stem) if stem not in seen else None
            n_shared = len(stem) if shared is None else sum(segment.length for segment in shared)
            seen.add(stem)
            n_tokens += length - n_shared
            if self._attention != "none":
                n_weights += (
                    n_pairs(length) - n_pairs(n_shared) if self._attention == "all" else length
                )
        return n_tokens, n_weights

    def _place_run(
        self, query_id: str, name: str, run: EncodedRun, stems: dict[_Stem, list[Segment]]
    ) -> dict[str, Any]:
        stem, n_tokens = (*run.token_ids[: run.n_stem],), len(run.token_ids)
        if stem not in stems:
            shared = self._prefixes.longest_prefix(stem)
            own = self._new_segment(sum(segment.length for segment in shared), len(stem))
            stems[stem] = [*shared, own] if own.length or not shared else shared
            self._prefixes.remember(stem, stems[stem])
        tail = self._new_segment(len(stem), n_tokens)
        path = [segment for segment in (*stems[stem], tail) if segment.length]
        is_in_one_piece = len(stems[stem]) == 1
        return {
            "query_id": query_id,
            "run": name,
            "n_tokens": n_tokens,
            "n_stem": len(stem),
            "partition": len(self._token_starts) - 1,
            "stem_start": stems[stem][0].start if is_in_one_piece else None,
            "stem_pair_start": stems[stem][0].pair_start if is_in_one_piece else None,
            "tail_start": tail.start,
            "tail_pair_start": tail.pair_start,
            **dict(zip(PATH_LISTS, zip(*path, strict=True), strict=True)),
            **self._place_readouts(run, path),
        }

    def _new_segment(self, first: int, stop: int) -> Segment:
        """Allocate storage for a run's positions from `first` up to `stop`."""
        segment = Segment(self._token, stop - first, self._pair if self._attention == "all" else -1)
        self._token += segment.length
        if self._attention == "all":
            self._pair += n_pairs(stop) - n_pairs(first)
        return segment

    def _place_readouts(self, run: EncodedRun, path: list[Segment]) -> dict[str, int]:
        """Allocate storage for a run's readouts, and return their cells in its row of `runs`.

        `path` lists the run's segments. A readout that the run lacks gets -1.
        """
        positions = {name: run.readouts.get(name, -1) for name in self._readouts}
        cells = {f"{name}_position": position for name, position in positions.items()}
        positions = {FIRST: 0, LAST: len(run.token_ids) - 1} | positions
        if MEAN in self._row_readouts:  # It gets a row of its own, as if it were another position.
            averaged = mean_positions(run.segments, skip_first=self._skip_first)
            positions[MEAN] = len(run.token_ids) if len(averaged) else -1
        rows, pair_starts = {-1: -1}, {-1: -1}
        for name in self._row_readouts:
            if positions[name] not in rows:
                rows[positions[name]], self._row = self._row, self._row + 1
            cells[f"{name}_row"] = rows[positions[name]]
        for name in attention_readouts(self._readouts):
            if positions[name] not in pair_starts:
                pair_starts[positions[name]] = self._attention_row(positions[name], path)
            cells[f"{name}_pair_start"] = pair_starts[positions[name]]
        return cells

    def _attention_row(self, position: int, path: list[Segment]) -> int:
        if self._attention == "readout":
            self._pair += position + 1
            return self._pair - position - 1
        first = 0
        for segment in path if self._attention == "all" else ():
            if position < first + segment.length:
                return int(segment.pair_start + n_pairs(position) - n_pairs(first))
            first += segment.length
        return -1


def stored_prompt(run: dict[str, Any]) -> StoredPrompt:
    """Return where the prompt of a generated run is stored, given the run's row of `runs`."""
    # The response is the run's last segment, which is its own.
    return StoredPrompt(run["partition"], [*zip(*(run[n] for n in PATH_LISTS), strict=True)][:-1])


def _stored_stems(query: EncodedQuery) -> dict[_Stem, list[Segment]]:
    return {(*query.prompt,): [Segment(*s) for s in query.stored.path]} if query.stored else {}


def _with_shared_prefixes_together(queries: Sequence[EncodedQuery]) -> list[EncodedQuery]:
    """Return the runnable queries, with those that share a prefix next to each other.

    Each such group is sorted by its tokens, and takes the place of its first member.
    """
    groups: dict[object, list[tuple[list[int], int]]] = {}
    for number, query in enumerate(queries):
        if query.runs:
            run = next(iter(query.runs.values()))
            opening = (*run.token_ids[:MIN_SHARED_TOKENS],)
            key = opening if run.n_stem >= MIN_SHARED_TOKENS else number
            groups.setdefault(key, []).append((run.token_ids, number))
    return [queries[number] for group in groups.values() for _, number in sorted(group)]
