"""Running tasks on local threads, local processes or a dask.distributed cluster."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from itertools import islice
from typing import Any, TypeVar

from dask.base import compute
from dask.delayed import delayed
from dask.system import CPU_COUNT
from threadpoolctl import threadpool_limits

from fcdb.cluster import connect
from fcdb.store.shards import results_in_order

Result = TypeVar("Result")
Shared = TypeVar("Shared")
TASKS_PER_THREAD = 4
# Each worker has a core of its own, so BLAS must not start more threads.
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


@dataclass(frozen=True)
class Workers:
    """A pool that runs tasks on local threads, or on a dask.distributed cluster."""

    n_threads: int
    scheduler: Any
    local_processes: Callable[[], Executor] | None = None
    """Returns the local process pool, starting it on first use. It is None on a cluster."""

    def waves(self, tasks: Iterable[Callable[[], Result]]) -> Iterator[tuple[Result, ...]]:
        """Run `tasks` in small batches, to bound memory, and yield each batch's results."""
        remaining = iter(tasks)
        while wave := list(islice(remaining, self.n_threads * TASKS_PER_THREAD)):
            graph = [delayed(task, pure=False, traverse=False)() for task in wave]
            yield compute(*graph, scheduler=self.scheduler)

    def waves_in_processes(
        self, tasks: Iterable[Callable[[], Result]]
    ) -> Iterator[tuple[Result, ...]]:
        """Run `tasks` as `waves` does, but in processes, for work that holds the GIL.

        On this machine, each batch that is yielded holds one result. On a cluster, this is `waves`.
        """
        if self.local_processes is None:
            yield from self.waves(tasks)
            return
        futures = (self.local_processes().submit(task) for task in tasks)
        for result in results_in_order(futures, self.n_threads * TASKS_PER_THREAD - 1):
            yield (result,)

    def waves_sharing(
        self, shared: Shared, tasks: Iterable[Callable[[Shared], Result]]
    ) -> Iterator[tuple[Result, ...]]:
        """Run `tasks` as `waves` does, passing each the large argument `shared`.

        On a cluster, `shared` is sent to each worker only once.
        """
        if isinstance(self.scheduler, str):
            yield from self.waves(partial(task, shared) for task in tasks)
            return
        [sent] = self.scheduler.scatter([shared], broadcast=True, hash=False)
        remaining = iter(tasks)
        while wave := list(islice(remaining, self.n_threads * TASKS_PER_THREAD)):
            futures = [self.scheduler.submit(task, sent, pure=False) for task in wave]
            yield tuple(self.scheduler.gather(futures))


@contextmanager
def workers(address: str | None) -> Iterator[Workers]:
    """Open a pool on the cluster whose scheduler is at `address`, or on this machine if None."""
    with ExitStack() as stack:
        if address is not None:
            client = stack.enter_context(connect(address))
            yield Workers(max(sum(client.nthreads().values()), 1), client)
            return

        @cache
        def processes() -> Any:
            # Unlike multiprocessing, loky does not run the user's script again in each worker.
            from loky import ProcessPoolExecutor

            pool = ProcessPoolExecutor(CPU_COUNT, env=_ONE_THREAD)
            # Killing leaks a worker's semaphore, so only a failure does it.
            stack.push(lambda failure, *_: pool.shutdown(kill_workers=failure is not None))
            return pool

        stack.enter_context(threadpool_limits(1))
        yield Workers(CPU_COUNT, "threads", processes)
