"""Writing and committing partitions in the background, while the next one is computed."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from threading import Event
from typing import Any

from fcdb.ingest.capturer import PendingArrays
from fcdb.store.arrays import Written
from fcdb.store.folder import ExperimentFolder
from fcdb.store.layout import Partition

# With the one being computed, this bounds how many partitions are in memory.
MAX_PENDING = 2
# A partition that only waits for its commit takes no memory, so more of those may be under way.
MAX_UNCOMMITTED = 8


@contextmanager
def background_writer(
    folder: ExperimentFolder,
    record: dict[str, Any],
    first: Callable[[], None],
    *,
    taking_turns: bool,
) -> Iterator[Callable[[Partition, PendingArrays], None]]:
    """Yield a function that queues a partition. It waits while the storage is behind.

    `first` runs while the first partition is computed, and nothing is written until it returns.
    With `taking_turns`, the function also waits while its partition is compressed and copied, so
    that only the wait for the storage overlaps the next pass.
    """
    activations = folder.activations()
    writes: deque[Future[Written]] = deque()
    commits: deque[Future[None]] = deque()

    def write(partition: Partition, values: PendingArrays, handed_over: Event) -> Written:
        try:
            ready.result()
            return activations.write(partition, values(), folder.shard_storage, handed_over.set)
        finally:
            handed_over.set()

    def commit(partition: Partition, written: Future[Written], earlier: list[Future[None]]) -> None:
        for future in earlier if partition.needs else ():
            future.result()  # A prefix is committed before the runs that share it.
        folder.commit(partition, record | written.result())

    def submit(partition: Partition, values: PendingArrays) -> None:
        _make_room(writes, MAX_PENDING)
        _make_room(commits, MAX_UNCOMMITTED)
        writes.append(writers.submit(write, partition, values, handed_over := Event()))
        commits.append(committers.submit(commit, partition, writes[-1], list(commits)))
        if taking_turns:
            handed_over.wait()

    # On an error, leaving the pools still commits what has been computed.
    with (
        ThreadPoolExecutor(MAX_UNCOMMITTED) as committers,
        ThreadPoolExecutor(MAX_PENDING) as writers,
    ):
        ready = writers.submit(first)
        yield submit
    for future in (ready, *commits):
        future.result()


def _make_room(queue: deque[Future[Any]], limit: int) -> None:
    """Wait until fewer than `limit` are under way, and raise the error of one that has failed."""
    while queue and (queue[0].done() or len(queue) >= limit):
        queue.popleft().result()
