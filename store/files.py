"""Files appear whole, with one rename, or not at all. One that cannot be read is named."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from fcdb.errors import DamagedError

_IN_USE = "lock"
_RESTORE = "Restore it from a copy, or run `fcdb verify --repair` to see what can be recomputed."


def sync(path: Path) -> None:
    """Flush a file, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sync_up(path: Path, top: Path) -> None:
    """Flush `path` and each folder above it as far as `top`, so that it can be found again."""
    for step in (path, *path.parents):
        sync(step)
        if step == top:
            return


@contextmanager
def published(target: Path) -> Iterator[Path]:
    """Yield a path at which to build a file or folder. On success it becomes `target`."""
    # The extra level keeps the draft out of reach of the catalog's glob patterns.
    workshop = target.parent / f".draft-{uuid.uuid4().hex}"
    draft = workshop / "unpublished"
    workshop.mkdir(parents=True)
    try:
        with FileLock(workshop / _IN_USE):
            yield draft
            for path in (*draft.rglob("*"), draft):
                sync(path)
            draft.replace(target)
        sync_up(target.parent, target.parent.parent)
    finally:
        shutil.rmtree(workshop, ignore_errors=True)


@contextmanager
def reading(file: Path, remedy: str = _RESTORE) -> Iterator[None]:
    """Blame `file` for a failed read. Zarr itself would take a missing file for the fill value."""
    try:
        if file.stat().st_size == 0:
            raise ValueError("it is empty")
        yield
    except (OSError, ValueError, RuntimeError, LookupError, TypeError) as error:
        cause = "it is missing" if isinstance(error, FileNotFoundError) else error
        raise DamagedError(f"{file} is damaged ({cause}). {remedy}") from error


def remove_abandoned_drafts(folder: Path) -> None:
    """Delete what killed writers left in `folder`. A live writer holds its draft's lock."""
    for draft in folder.glob(".draft-*/unpublished"):
        with suppress(Timeout, OSError), FileLock(draft.parent / _IN_USE, blocking=False):
            shutil.rmtree(draft.parent)


def folder_bytes(folder: Path) -> int:
    published_files = (path for path in folder.rglob("*") if ".draft-" not in str(path))
    return sum(path.stat().st_size for path in published_files if path.is_file())


def free_bytes(path: Path) -> int:
    """Free space on the disk that holds `path`, or that would."""
    return shutil.disk_usage(next(p for p in (path, *path.parents) if p.exists())).free
