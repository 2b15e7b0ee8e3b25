"""Letting DuckDB read a database through fcdb's own code, and write nothing.

A remote database is always read so, since that needs no extension and uses fcdb's cache.
"""

from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
from threading import Lock, get_ident
from typing import Any

import duckdb
from fsspec import AbstractFileSystem

from fcdb.store.files import refuse_links_out
from fcdb.store.folder import is_experiment
from fcdb.store.locations import Location

_PROTOCOL = "fcdb"
_FOLDER = f"{_PROTOCOL}://db/"


class _SharedFile:
    """An open file that several of DuckDB's threads can read at once.

    A thread seeks and then reads, in two calls, and another may run between them. So each read
    starts where its own thread sought.
    """

    def __init__(self, file: Any) -> None:
        self._file, self._lock = file, Lock()
        self._sought: dict[int, int] = {}

    def seek(self, position: int) -> None:
        with self._lock:
            self._sought[get_ident()] = position
            self._file.seek(position)

    def read(self, size: int = -1) -> bytes:
        with self._lock:
            self._file.seek(self._sought.pop(get_ident(), self._file.tell()))
            data: bytes = self._file.read(size)
        return data

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)


class _Files(AbstractFileSystem):  # type: ignore[misc]
    protocol, cachable = _PROTOCOL, False

    def __init__(self, root: Callable[[], Location]) -> None:
        super().__init__()
        self._root = root

    def glob(self, path: str, *_: Any, **__: Any) -> list[str]:
        return [path]  # The views name each file.

    def info(self, path: str, **_: Any) -> dict[str, Any]:
        return {"name": path, "type": "file", "size": self._path(path).stat().st_size}

    def modified(self, path: str) -> datetime:
        return datetime.now(UTC)

    def _open(self, path: str, *_: Any, **__: Any) -> _SharedFile:
        return _SharedFile(self._path(path).open("rb"))

    def _path(self, path: str) -> Location:
        relative = str(self._strip_protocol(path)).partition("/")[2]
        steps, root = relative.split("/"), self._root()
        # Only an experiment may be a link, so nothing beside the experiments is served.
        is_elsewhere = isinstance(root, Path) and not is_experiment(root / steps[0])
        if is_elsewhere or not {"", ".."}.isdisjoint(steps):
            raise PermissionError(f"{path} is not a file of an experiment")
        refuse_links_out(found := root / relative)
        return found


def mount(connection: duckdb.DuckDBPyConnection, root: Callable[[], Location]) -> str:
    """Let DuckDB read a database's files, and return the prefix of their paths in SQL.

    `root` is called on each access, to get the database's location with its current listings.
    """
    connection.register_filesystem(_Files(root))
    connection.execute("SET enable_external_file_cache = false")  # It cannot see their versions.
    return _FOLDER
