"""Connecting to a dask.distributed cluster."""

from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from typing import Any

from fcdb.errors import ClusterError, UsageError

CONNECT_SECONDS = 10
_RESUME = "then run the same command to resume. What was committed is safe."


@contextmanager
def connect(address: str) -> Iterator[Any]:
    """Yield a client of the dask scheduler at `address`, and close it afterwards.

    Raise UsageError if no scheduler answers, and ClusterError if the scheduler is lost or workers
    keep dying inside the block.
    """
    from distributed import Client, KilledWorker
    from distributed.comm.core import CommClosedError

    try:
        client = Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, TypeError, ValueError) as error:
        raise UsageError(
            f"No dask scheduler answers at {address}. Start one with `dask scheduler`, "
            "or leave out `--scheduler` to work on this machine."
        ) from error
    with client:
        try:
            yield client
        except KilledWorker as error:
            cause = "Workers keep dying on one task, most likely for lack of memory. Add some"
            raise ClusterError(f"{cause}, {_RESUME}") from error
        except Exception as error:
            # A lost scheduler has no exception of its own: the next call fails in any way.
            if client.status == "running" and not isinstance(
                error, CancelledError | CommClosedError
            ):
                raise
            cause = f"The scheduler at {address} has gone. Start it"
            raise ClusterError(f"{cause}, {_RESUME}") from error
