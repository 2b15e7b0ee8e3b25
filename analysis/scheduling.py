"""Running tasks on dask: local threads, or a dask.distributed cluster."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypeVar

from dask.base import compute
from dask.delayed import delayed
from dask.system import CPU_COUNT
from threadpoolctl import threadpool_limits

from fcdb.errors import UsageError

Result = TypeVar("Result")
TASKS_PER_THREAD = 4
CONNECT_SECONDS = 10


@dataclass(frozen=True)
class Workers:
    scheduler: Any
    n_threads: int

    def waves(self, tasks: Iterable[Callable[[], Result]]) -> Iterator[tuple[Result, ...]]:
        """The tasks' results, in order. A few at a time keeps memory flat for any number."""
        remaining = iter(tasks)
        while wave := list(islice(remaining, self.n_threads * TASKS_PER_THREAD)):
            graph = [delayed(task, pure=False, traverse=False)() for task in wave]
            yield compute(*graph, scheduler=self.scheduler)


@contextmanager
def workers(address: str | None) -> Iterator[Workers]:
    if address is None:
        # Each thread has a core of its own, so BLAS must not start more.
        with threadpool_limits(1):
            yield Workers("threads", CPU_COUNT)
        return
    from distributed import Client

    try:
        client = Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise UsageError(
            f"No dask scheduler answers at {address}. Start one with `dask scheduler`, "
            "or leave out --scheduler to work on this machine."
        ) from error
    with client:
        yield Workers(client, max(sum(client.nthreads().values()), 1))
