"""Writing and committing partitions in the background, while the next one is computed."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from threading import Event
from typing import Any

from fcdb.ingest.capturer import PendingArrays
from fcdb.ingest.costs import held_bytes
from fcdb.store.arrays import Written
from fcdb.store.folder import ExperimentFolder
from fcdb.store.layout import Partition
from fcdb.store.remote.outages import N_REQUESTS, RequestPool
from fcdb.store.sites import Capture

# The partitions that may wait in memory, besides the one being computed.
MAX_PENDING = 2
# The share of spare memory that may hold further partitions, to upload more in parallel.
SPARE_MEMORY_SHARE = 0.25
# A partition that only waits for its commit takes no memory, so this many more may be under way.
EXTRA_COMMITS = 6


@contextmanager
def background_writer(
    folder: ExperimentFolder,
    captures: Sequence[Capture],
    commit: Callable[[Partition, Written], None],
    first: Callable[[], None],
    *,
    wait_for_compression: bool,
    spare_bytes: float,
) -> Iterator[Callable[[Partition, PendingArrays], None]]:
    """Yield a function that queues a partition for writing, and blocks if the queue is full.

    It writes the arrays `captures`, and then calls `commit`. `first` runs while the first partition
    is computed, and nothing is written until it returns. With `wait_for_compression`, the yielded
    function also blocks while its partition is compressed and copied, so that only the wait for the
    storage overlaps the next pass. `spare_bytes` is the memory that the ingest does not otherwise
    need, some of which may hold a longer queue. Leaving the block waits for every commit.
    """
    activations = folder.activations().only(captures)
    writes: deque[Future[Written]] = deque()
    commits: deque[Future[None]] = deque()

    def write(partition: Partition, values: PendingArrays, handed_over: Event) -> Written:
        try:
            ready.result()
            arrays, measured = values()
            written = activations.write(partition, arrays, folder.shard_storage, handed_over.set)
            return measured | written
        finally:
            handed_over.set()

    def finish(partition: Partition, written: Future[Written], earlier: list[Future[None]]) -> None:
        for future in earlier if partition.needs else ():
            future.result()  # A prefix is committed before the runs that share it.
        commit(partition, written.result())

    def max_pending(partition: Partition) -> int:
        if folder.storage.n_parallel_requests == 1:
            return MAX_PENDING
        # One connection cannot fill a fast link, and a conditional put cannot be split. So a
        # partition with few shards is uploaded beside as many others as memory allows.
        n_shards = max(len(list(activations.shard_names(partition))), 1)
        n_bytes = 2 * held_bytes(captures, partition.size)  # Also compressed.
        affordable = MAX_PENDING + int(SPARE_MEMORY_SHARE * spare_bytes / max(n_bytes, 1))
        return max(MAX_PENDING, min(-(-N_REQUESTS // n_shards), affordable))

    def submit(partition: Partition, values: PendingArrays) -> None:
        limit = max_pending(partition)
        _make_room(writes, limit)
        _make_room(commits, limit + EXTRA_COMMITS)
        handed_over = Event()
        writes.append(writers.submit(write, partition, values, handed_over))
        commits.append(committers.submit(finish, partition, writes[-1], list(commits)))
        if wait_for_compression:
            handed_over.wait()

    # On an error, leaving the pools still commits what has been computed.
    with (
        RequestPool(N_REQUESTS + EXTRA_COMMITS) as committers,
        RequestPool(N_REQUESTS) as writers,
    ):
        ready = writers.submit(first)
        yield submit
    for future in (ready, *commits):
        future.result()


def _make_room(queue: deque[Future[Any]], limit: int) -> None:
    """Wait until `queue` has fewer than `limit` futures, raising the error of any that failed."""
    while queue and (queue[0].done() or len(queue) >= limit):
        queue.popleft().result()
