"""Lock files, which the system frees if their holder dies.

A lock file is never written to or followed as a link, and lasts only while it is held. So a copy
of a database that is made of links neither shares its locks nor changes the original through them.
"""

import errno
import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

from fcdb.errors import ReadOnlyError

LOCKS = ".locks"
# As from Lustre without its flock option, NFS without its lock service, and some FUSE mounts.
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EOPNOTSUPP)


class NoLocksError(ReadOnlyError, OSError):
    """Raised if a file system does not support `flock`.

    It is also an OSError, so that code which ignores a failed optional write ignores it too.
    """


@contextmanager
def locked(file: Path, *, wait: bool = False) -> Iterator[None]:
    """Hold the lock `file`. Unless `wait`, raise BlockingIOError if another holds it."""
    if file.is_symlink():
        file.unlink(missing_ok=True)
    while True:
        with os.fdopen(os.open(file, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)) as opened:
            _flock(opened.fileno(), file, wait)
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


def _flock(descriptor: int, file: Path, wait: bool) -> None:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
        raise NoLocksError(
            f"The file system of {file.parent.parent} does not support file locks (flock), which "
            "keep two writers apart. fcdb can read there, but not write. Use another disk or a "
            "bucket, or have it mounted with locks (on Lustre, with -o flock)."
        ) from error


def _is_at(file: Path, descriptor: int) -> bool:
    try:
        return os.path.samestat(file.lstat(), os.fstat(descriptor))
    except FileNotFoundError:
        return False


def is_locked(file: Path) -> bool:
    """Return whether a lock file is held. A lock that cannot be tested counts as held."""
    try:
        with locked(file) if file.exists() else nullcontext():
            return False
    except OSError:
        return True
