"""Giving every token its place on disk, before anything is computed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from fcdb.store.layout import (
    ATTENTION,
    HIDDEN,
    PAIRS_PER_TOKEN,
    READOUT,
    Extent,
    Partition,
    n_pairs,
)
from fcdb.store.manifest import Shape, Tiling
from fcdb.studies.forced_completion.encoding import EncodedQuery

# Sorting within windows keeps padding low, and keeps neighbours in the set close on disk.
SORT_WINDOW = 1024
MAX_PARTITION_QUERIES = 256
MIN_PARTITION_TOKENS = 2048
MIN_PARTITION_BYTES = 2**26
_PAIR_STARTS = ("stem_pair_start", "tail_pair_start", "answer_pair_start", "end_pair_start")


@dataclass(frozen=True)
class PlannedPartition:
    partition: Partition
    queries: list[EncodedQuery]
    attention: str


def default_partition_tokens(shape: Shape) -> int:
    """Enough tokens to keep a GPU busy, and enough bytes to keep the files few."""
    per_token = HIDDEN.n_bytes(shape, 1) + ATTENTION.n_bytes(shape, PAIRS_PER_TOKEN // 2)
    return max(MIN_PARTITION_TOKENS, 1 << (MIN_PARTITION_BYTES // per_token).bit_length())


def planned_bytes(shape: Shape, size: Extent, dtype: str) -> int:
    """An upper estimate. Widened half-precision states compress to under 3 bytes a value."""
    states = HIDDEN.n_bytes(shape, size.token) + READOUT.n_bytes(shape, size.row)
    return (states if dtype == "float32" else states * 3 // 4) + ATTENTION.n_bytes(shape, size.pair)


def place_runs(
    queries: Sequence[EncodedQuery], start: Extent, attention: str = "all"
) -> tuple[list[dict[str, Any]], Extent]:
    """Lay the queries out from `start`. Returns each run's offsets, and the space taken."""
    (token, pair, row), runs = start, []
    for encoded in queries:
        for branching in encoded.branchings:
            n_stem, stem_start, stem_pair_start = len(branching.stem), token, pair
            token, pair = token + n_stem, pair + n_pairs(n_stem) * (attention == "all")
            for name, tail in branching.tails.items():
                n_tokens = n_stem + len(tail)
                read = min(n_stem, n_tokens - 1) if branching.read_at is None else branching.read_at
                end_row = row + (read != n_tokens - 1)
                run = {
                    "query_id": encoded.query.id,
                    "run": name,
                    "n_tokens": n_tokens,
                    "n_stem": n_stem,
                    "answer_position": read,
                    "stem_start": stem_start,
                    "tail_start": token,
                    "answer_row": row,
                    "end_row": end_row,
                    "token_ids": [*branching.stem[:, 0].tolist(), *tail[:, 0].tolist()],
                }
                starts, pair = _place_attention(run, stem_pair_start, pair, attention)
                runs.append(run | dict(zip(_PAIR_STARTS, starts, strict=True)))
                token, row = token + len(tail), end_row + 1
    return runs, Extent(token - start.token, pair - start.pair, row - start.row)


def _place_attention(
    run: dict[str, Any], stem: int, free: int, attention: str
) -> tuple[tuple[int, ...], int]:
    """The run's `_PAIR_STARTS`, with -1 for what is not kept, and the next free place."""
    read, last, n_stem = run["answer_position"], run["n_tokens"] - 1, run["n_stem"]
    if attention == "none":
        return (-1, -1, -1, -1), free
    if attention == "readout":
        end = free if read == last else free + read + 1
        return (-1, -1, free, end), end + last + 1
    tail = free - n_pairs(n_stem)
    rows = ((stem if position < n_stem else tail) + n_pairs(position) for position in (read, last))
    return (stem, free, *rows), tail + n_pairs(last + 1)


def plan_partitions(
    queries: Sequence[EncodedQuery],
    tilings: dict[str, Tiling],
    after: Partition | None,
    attention: str = "all",
) -> list[PlannedPartition]:
    """Group queries of like length into partitions, each starting on a shard boundary."""
    planned = []
    for members, size in _groups(
        [q for q in queries if q.branchings], tilings["token"].shard, attention
    ):
        number, start = (after.number + 1, after.stop) if after else (0, Extent())
        after = Partition(number, start.next_shard(tilings), size)
        planned.append(PlannedPartition(after, members, attention))
    return planned


def _groups(
    queries: list[EncodedQuery], max_tokens: int, attention: str
) -> Iterator[tuple[list[EncodedQuery], Extent]]:
    for first in range(0, len(queries), SORT_WINDOW):
        members: list[EncodedQuery] = []
        filled = Extent()
        window = queries[first : first + SORT_WINDOW]
        # Longest first, so that a lack of memory shows at once.
        for encoded in sorted(window, key=lambda q: -len(q.branchings[0].stem)):
            _, size = place_runs([encoded], Extent(), attention)
            total = filled.plus(size)
            is_over = total.token > max_tokens or total.pair > max_tokens * PAIRS_PER_TOKEN
            if members and (is_over or len(members) == MAX_PARTITION_QUERIES):
                yield members, filled
                members, total = [], size
            members.append(encoded)
            filled = total
        yield members, filled
