"""Connecting to a dask.distributed cluster."""

from typing import Any

from fcdb.errors import UsageError

CONNECT_SECONDS = 10


def connect(address: str) -> Any:
    from distributed import Client

    try:
        return Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise UsageError(
            f"No dask scheduler answers at {address}. Start one with `dask scheduler`, "
            "or leave out --scheduler to work on this machine."
        ) from error
