"""Writing and committing partitions in the background, while the next one is computed."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from fcdb.ingest.capturer import PendingArrays
from fcdb.store.folder import ExperimentFolder
from fcdb.store.layout import Partition

# With the one being computed, this bounds how many partitions are in memory.
MAX_PENDING = 2


@contextmanager
def background_writer(
    folder: ExperimentFolder, record: dict[str, Any]
) -> Iterator[Callable[[Partition, PendingArrays], None]]:
    """Yield a function that queues a partition. It waits while the storage is behind."""
    activations = folder.activations()
    pending: deque[Future[None]] = deque()

    def write(partition: Partition, values: PendingArrays, earlier: list[Future[None]]) -> None:
        written = activations.write(partition, values(), folder.shard_storage)
        for future in earlier if partition.needs else ():
            future.result()  # A prefix is committed before the runs that share it.
        folder.commit(partition, record | written)

    def submit(partition: Partition, values: PendingArrays) -> None:
        while pending and (pending[0].done() or len(pending) >= MAX_PENDING):
            pending.popleft().result()
        pending.append(pool.submit(write, partition, values, list(pending)))

    # On an error, leaving the pool still commits what has been computed.
    with ThreadPoolExecutor(MAX_PENDING) as pool:
        yield submit
    for future in pending:
        future.result()
