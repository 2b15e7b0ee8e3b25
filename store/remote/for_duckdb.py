"""Letting DuckDB read a remote database through fcdb's own client and cache, with no extension."""

from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

import duckdb
from fsspec import AbstractFileSystem

from fcdb.store.remote.path import RemoteFile, RemotePath

_PROTOCOL = "fcdb"
_FOLDER = f"{_PROTOCOL}://db/"


class _Files(AbstractFileSystem):  # type: ignore[misc]
    protocol, cachable = _PROTOCOL, False

    def __init__(self, root: Callable[[], RemotePath]) -> None:
        super().__init__()
        self._root = root

    def glob(self, path: str, *_: Any, **__: Any) -> list[str]:
        return [path]  # The views name each file.

    def info(self, path: str, **_: Any) -> dict[str, Any]:
        return {"name": path, "type": "file", "size": self._path(path).stat().st_size}

    def modified(self, path: str) -> datetime:
        return datetime.now(UTC)

    def _open(self, path: str, *_: Any, **__: Any) -> RemoteFile:
        return self._path(path).open()

    def _path(self, path: str) -> RemotePath:
        return self._root() / str(self._strip_protocol(path)).partition("/")[2]


def mount(connection: duckdb.DuckDBPyConnection, root: Callable[[], RemotePath]) -> str:
    """Let DuckDB read a remote database's files, and return the prefix of their paths in SQL.

    `root` is called on each access, to get the database's location with its current listings.
    """
    connection.register_filesystem(_Files(root))
    connection.execute("SET enable_external_file_cache = false")  # It cannot see their versions.
    return _FOLDER
