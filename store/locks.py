"""Lock files, which the system frees if their holder dies.

A lock file is never written to or followed as a link, and lasts only while it is held. So a copy
of a database that is made of links neither shares its locks nor changes the original through them.
"""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

LOCKS = ".locks"


@contextmanager
def locked(file: Path, *, wait: bool = False) -> Iterator[None]:
    """Hold the lock `file`. Unless `wait`, raise BlockingIOError if another holds it."""
    if file.is_symlink():
        file.unlink(missing_ok=True)
    while True:
        with os.fdopen(os.open(file, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)) as opened:
            fcntl.flock(opened, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not _is_at(file, opened.fileno()):
                continue  # Its last holder deleted it after we had opened it.
            try:
                yield
            finally:
                with suppress(OSError):  # It may have gone with its folder.
                    file.unlink()
            return


def named_lock(root: Path, name: str) -> Path:
    """Return the lock file for a name in the database at `root`, and make its folder."""
    if (root / LOCKS).is_symlink():
        (root / LOCKS).unlink(missing_ok=True)
    (root / LOCKS).mkdir(parents=True, exist_ok=True)
    return root / LOCKS / name


def _is_at(file: Path, descriptor: int) -> bool:
    try:
        return os.path.samestat(file.lstat(), os.fstat(descriptor))
    except FileNotFoundError:
        return False
