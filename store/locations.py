"""Where a database or one of its files is: on a disk, or behind a URL."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fcdb.errors import UsageError
from fcdb.store.remote.outages import N_REQUESTS, in_parallel
from fcdb.store.remote.path import RemotePath
from fcdb.store.remote.providers import checked_url

Location = Path | RemotePath
# The local databases that the user has named. These paths are resolved, and so hold no link.
OPENED_ROOTS: set[str] = set()

# One slash is enough, because a Path collapses two. One letter would be a Windows drive.
_URL = re.compile(r"[a-z][a-z0-9+._-]+(::[a-z0-9+._-]+)*:(/|$)", re.IGNORECASE)


def database_location(given: str | os.PathLike[str] | RemotePath) -> Location:
    """Return the absolute path or the URL of a database. Nothing is read."""
    if isinstance(given, RemotePath) or _URL.match(os.fspath(given).lstrip()):
        return RemotePath(checked_url(str(given)))
    root = Path(given).expanduser().resolve()
    OPENED_ROOTS.add(str(root))
    return root


def with_new_snapshot(root: Location) -> Location:
    """Return `root` without its cached remote listings, so that others' new writes are seen.

    A local path is returned unchanged.
    """
    return RemotePath(root.url, root.parts) if isinstance(root, RemotePath) else root


def local_path(given: str | os.PathLike[str], what: str) -> Path:
    """Return `given` as a local path, and refuse a URL. `what` names it in the error message."""
    text = os.fspath(given)
    if _URL.match(text.lstrip()):
        raise UsageError(
            f"{text.partition(':')[0].strip()}:// starts a URL, but {what} is a folder on a local "
            "or mounted disk. Give the folder's path, in full if its name has a colon."
        )
    return Path(text).expanduser()


@contextmanager
def uncached(root: Location) -> Iterator[None]:
    """Bypass the local cache for all reads of a remote database within the context."""
    if isinstance(root, Path):
        yield
        return
    before, root.files.is_cached = root.files.is_cached, False
    try:
        yield
    finally:
        root.files.is_cached = before


def read_ahead(read: Callable[[Location], object], files: Iterable[Location]) -> None:
    """Warm the cache of `read` by calling it on the remote files in parallel.

    Errors are ignored here, and surface when the caller reads the file.
    """

    def attempt(share: list[RemotePath]) -> None:
        for file in share:
            with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
                read(file)

    if remote := [file for file in files if isinstance(file, RemotePath)]:
        in_parallel(attempt, filter(None, (remote[n::N_REQUESTS] for n in range(N_REQUESTS))))
