"""Files appear whole, with one rename, or not at all. One that cannot be read is named.

A rename replaces a link and leaves what it leads to, so no file is ever changed in place.
"""

import errno
import fcntl
import os
import shutil
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import lru_cache, wraps
from pathlib import Path
from typing import TypeVar

from fcdb.errors import DamagedError, StoreError, UnreadableError
from fcdb.store.locks import locked

Value = TypeVar("Value")

_IN_USE = "lock"
_SET_ASIDE = ".set-aside-"
_RESTORE = "Restore it from a copy, or run `fcdb verify --repair` to see what can be recomputed."
_UNSUPPORTED = (errno.EINVAL, errno.ENOTSUP, errno.ENOTTY)
_READ_ONLY = (errno.EROFS, errno.EACCES, errno.EPERM)


class ReadOnlyError(StoreError):
    """A folder that this user can read but not change."""


def sync(*paths: Path) -> None:
    """Flush files, and folders' lists of names, to their disk."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            # Some network and container file systems cannot flush a folder.
            with _if_supported() if path.is_dir() else nullcontext():
                os.fsync(descriptor)
            # On macOS, fsync stops at the drive's cache. This empties all of it, so once is enough.
            if path == paths[-1] and (full_sync := getattr(fcntl, "F_FULLFSYNC", None)):
                with _if_supported():
                    fcntl.fcntl(descriptor, full_sync)
        finally:
            os.close(descriptor)


@contextmanager
def _if_supported() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise


def sync_up(path: Path, top: Path) -> None:
    """Flush `path` and each folder above it as far as `top`, so that it can be found again."""
    sync(path, *(folder for folder in path.parents if folder.is_relative_to(top)))


@contextmanager
def writing(folder: Path, if_read_only: str) -> Iterator[None]:
    """Turn the system's refusal to write in `folder` into a StoreError that gives the remedy."""
    try:
        yield
    except OSError as error:
        path = Path(error.filename) if isinstance(error.filename, str | Path) else folder
        # A study's own code runs here too, and its files are its own affair.
        if not error.errno or not (path.is_relative_to(folder) or folder.is_relative_to(path)):
            raise
        cause = f"Writing to {folder} failed: {os.strerror(error.errno)}."
        if error.errno in _READ_ONLY:
            raise ReadOnlyError(f"{cause} {if_read_only}") from error
        raise StoreError(
            f"{cause} What was committed is safe. Put that right, then run the same command to "
            "resume."
        ) from error


@contextmanager
def atomic_write(target: Path, top: Path | None = None) -> Iterator[Path]:
    """Yield a path at which to build a file or folder. On success it becomes `target`.

    The draft is made in `top`, a folder above `target` that defaults to its parent.
    """
    # The extra level keeps the draft out of reach of the catalog's glob patterns.
    workshop = (top or target.parent) / f".draft-{uuid.uuid4().hex}"
    draft = workshop / "unpublished"
    workshop.mkdir(parents=True)
    try:
        with locked(workshop / _IN_USE):
            yield draft
            sync(*draft.rglob("*"), draft)
            draft.replace(target)
        sync_up(target.parent, top or target.parent.parent)
    finally:
        shutil.rmtree(workshop, ignore_errors=True)


def replace_file(target: Path, content: bytes) -> None:
    with atomic_write(target) as draft:
        draft.write_bytes(content)


def linked_folder(path: Path, top: Path) -> Path | None:
    """Return a link among the folders that lie between `top` and `path`, if there is one."""
    between = (top / parent for parent in path.relative_to(top).parents[:-1])
    return next((folder for folder in between if folder.is_symlink()), None)


def require_inside(path: Path, top: Path) -> None:
    """Refuse to change `path` if a linked folder takes it out of `top`."""
    if link := linked_folder(path, top):
        raise StoreError(
            f"{link} is a link, and fcdb does not write through one. Put the folder itself in its "
            "place. To keep data on another disk, link a whole experiment or database."
        )


def set_aside(path: Path) -> Path:
    """Rename a file or folder so that nothing reads it, and return its new path."""
    return path.rename(path.with_name(f"{path.name}{_SET_ASIDE}{time.time_ns()}"))


@contextmanager
def reading(file: Path, remedy: str = _RESTORE) -> Iterator[None]:
    """Blame `file` for a failed read. Zarr itself would take a missing file for the fill value."""
    try:
        if file.stat().st_size == 0:
            raise ValueError("it is empty")
        yield
    except (OSError, ValueError, RuntimeError, LookupError, TypeError) as error:
        _raise_if_unreadable(file, error)
        cause = "it is missing" if isinstance(error, FileNotFoundError) else error
        raise DamagedError(f"{file} is damaged ({cause}). {remedy}") from error


def _raise_if_unreadable(path: Path, error: Exception) -> None:
    """Tell the system's failure to give a file's bytes from a fault in those bytes."""
    if isinstance(error, FileNotFoundError):
        broken = [step for step in (path, *path.parents) if step.is_symlink() and not step.exists()]
        cause = f"the link {broken[0]} leads nowhere" if broken else None
    else:
        # Arrow raises OSError for bad bytes too, but with no error number.
        cause = os.strerror(error.errno) if isinstance(error, OSError) and error.errno else None
    if cause:
        raise UnreadableError(
            f"{path} cannot be read ({cause}), though it may be whole. Check its permissions, "
            "and that its disk is mounted and working."
        ) from error


def names_in(folder: Path) -> list[str]:
    """List a folder in order, without hidden or set-aside names. A missing folder is empty."""
    try:
        names = os.listdir(folder)  # noqa: PTH208 (Every SQL call lists, and paths are slow.)
    except NotADirectoryError:
        return []
    except OSError as error:
        _raise_if_unreadable(folder, error)
        return []
    return sorted(name for name in names if name[0] != "." and _SET_ASIDE not in name)


def cached_by_file(size: int) -> Callable[[Callable[[Path], Value]], Callable[[Path], Value]]:
    """Keep up to `size` results of a function of a file, each until its file changes."""

    def decorate(read: Callable[[Path], Value]) -> Callable[[Path], Value]:
        @lru_cache(size)
        def read_version(file: Path, *_: int) -> Value:
            return read(file)

        @wraps(read)
        def read_current(file: Path) -> Value:
            now = file.stat()
            return read_version(file, now.st_ino, now.st_size, now.st_mtime_ns, now.st_ctime_ns)

        return read_current

    return decorate


def remove_abandoned_drafts(folder: Path) -> None:
    """Delete what killed writers left in `folder`. A live writer holds its draft's lock."""
    if folder.is_symlink():
        return
    for draft in folder.glob(".draft-*/unpublished"):
        if not draft.parent.is_symlink():
            with suppress(OSError), locked(draft.parent / _IN_USE):
                shutil.rmtree(draft.parent, ignore_errors=True)


def folder_bytes(folder: Path) -> int:
    published_files = (path for path in folder.rglob("*") if ".draft-" not in str(path))
    return sum(path.stat().st_size for path in published_files if path.is_file())


def free_bytes(path: Path) -> int:
    """Free space on the disk that holds `path`, or that would."""
    return shutil.disk_usage(next(p for p in (path, *path.parents) if p.exists())).free
