"""File operations for the store: atomic writes, listings, and errors that name damaged files.

A rename replaces a link and not its target, so no file is ever changed in place. A function that
takes a `Location` works both on a disk and in a bucket.
"""

import errno
import fcntl
import math
import os
import re
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import lru_cache, wraps
from pathlib import Path
from typing import Any, TypeVar

from fcdb.errors import DamagedError, ReadOnlyError, StoreError, UnreadableError
from fcdb.store.locations import OPENED_ROOTS, Location
from fcdb.store.locks import locked
from fcdb.store.remote.outages import in_parallel
from fcdb.store.remote.path import RemotePath

Value = TypeVar("Value")

LENSES = "lenses"
_IN_USE = "lock"
_DRAFT = re.compile(r"\.draft-[0-9a-f]+")
_SET_ASIDE = ".set-aside-"
_RESTORE = "Restore it from a copy, or run `fcdb verify --repair` to see what can be recomputed."
_UNSUPPORTED = (errno.EINVAL, errno.ENOTSUP, errno.ENOTTY)
_READ_ONLY = (errno.EROFS, errno.EACCES, errno.EPERM)


def sync(*paths: Path) -> None:
    """Flush files and directories to their disk."""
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
    """Flush `path` and each folder above it as far as `top`, so that the path survives a crash."""
    sync(path, *(folder for folder in path.parents if folder.is_relative_to(top)))


@contextmanager
def writing(folder: Location, if_read_only: str) -> Iterator[None]:
    """Turn an OSError from writing in a local `folder` into a StoreError that gives the remedy.

    If write access is lacking, it is a ReadOnlyError that ends with the sentence `if_read_only`.
    """
    try:
        yield
    except OSError as error:
        if isinstance(folder, RemotePath):  # A bucket's refusals are StoreErrors already.
            raise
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
def atomic_write(
    target: Location, top: Location | None = None, *, replaces_folder: bool = False
) -> Iterator[Path]:
    """Yield a local path at which to build a file or folder. On success it becomes `target`.

    On a disk, the draft is made in `top`, a folder above `target` that defaults to its parent. A
    folder that is not empty is replaced only with `replaces_folder`.
    """
    if isinstance(target, RemotePath):
        with tempfile.TemporaryDirectory(prefix="fcdb-") as local:
            yield (draft := Path(local, "unpublished"))
            (target.files.put_folder if draft.is_dir() else target.files.put)(target.parts, draft)
        return
    assert not isinstance(top, RemotePath)
    # The extra level keeps the draft out of reach of the catalog's glob patterns.
    workshop = (top or target.parent) / f".draft-{uuid.uuid4().hex}"
    draft = workshop / "unpublished"
    workshop.mkdir(parents=True)
    try:
        with locked(workshop / _IN_USE):
            yield draft
            sync(*draft.rglob("*"), draft)
            (_swap if replaces_folder and target.exists() else Path.replace)(draft, target)
        sync_up(target.parent, top or target.parent.parent)
    finally:
        shutil.rmtree(workshop, ignore_errors=True)


def _swap(draft: Path, target: Path) -> None:
    """Replace `target` with `draft`, using two renames if either is a folder.

    A crash between the renames leaves the old version next to `target`, under a visible name.
    """
    if not (draft.is_dir() or target.is_dir()):
        draft.replace(target)
        return
    earlier = target.rename(target.with_name(f"{target.name[:200]}{_SET_ASIDE}{time.time_ns()}"))
    try:
        draft.replace(target)
    except BaseException:
        earlier.rename(target)
        raise
    sync(target.parent)
    discard(earlier)


def replace_file(target: Location, content: bytes) -> None:
    with atomic_write(target) as draft:
        draft.write_bytes(content)


def linked_folder(path: Location, top: Location) -> Path | None:
    """Return a link among the folders that lie between `top` and `path`, if there is one."""
    if isinstance(path, RemotePath) or isinstance(top, RemotePath):
        return None
    between = (top / parent for parent in path.relative_to(top).parents[:-1])
    return next((folder for folder in between if folder.is_symlink()), None)


def require_inside(path: Location, top: Location) -> None:
    """Raise StoreError if a folder between `top` and `path` is a symbolic link."""
    if link := linked_folder(path, top):
        raise StoreError(
            f"{link} is a link, and fcdb does not write through one. Put the folder itself in its "
            "place. To keep data on another disk, link a whole experiment or database."
        )


class LinkError(PermissionError):
    """A link that leads out of a database. Readers treat it as a file that they may not read."""


def refuse_links_out(path: Location) -> None:
    """Raise LinkError if `path` is reached by a link that leaves its experiment or its database.

    In a database that someone else made, such a link could name the reader's own files, which a
    copy or a report would then publish. A whole experiment or database may be a link.
    """
    if not isinstance(path, Path):
        return
    step = str(path)
    # Every read comes here, so it works on strings, and stops at a database that has been opened.
    while step not in OPENED_ROOTS and (parent := os.path.dirname(step)) != step:  # noqa: PTH120
        if os.path.islink(step) and _leads_out(Path(step)):  # noqa: PTH114
            raise LinkError(errno.EPERM, "it is a link that leads out of the database", step)
        step = parent


def _leads_out(link: Path) -> bool:
    if not link.is_symlink():
        return False
    for folder in (link, *link.parents):
        is_in_experiment = folder != link and _holds_an_experiment(folder)
        beside = folder.parent.glob("*") if folder.name == LENSES else ()
        is_in_lenses = any(map(_holds_an_experiment, beside))
        if is_in_experiment or is_in_lenses:
            homes = [folder.parent, folder] if is_in_experiment else [folder.parent]
            target = Path(os.path.realpath(link))
            return not any(target.is_relative_to(os.path.realpath(home)) for home in homes)
    return False


def _holds_an_experiment(folder: Path) -> bool:
    return all(os.path.lexists(folder / name) for name in ("manifest.json", "plan"))


def set_aside(path: Location, *, keep: bool = False) -> Location:
    """Rename a file or folder so that nothing reads it, and return its new path.

    With `keep`, a file is copied there instead, so that a commit can replace it later.
    """
    name = f"{path.name}{_SET_ASIDE}{time.time_ns()}"
    if keep:
        replace_file(path.with_name(name), path.read_bytes())
        return path.with_name(name)
    if isinstance(path, Path):
        return path.rename(path.with_name(name))
    kept, within = path.with_name(name), [""] if path.is_file() else files_under(path)
    in_parallel(lambda file: replace_file(kept / file, (path / file).read_bytes()), within)
    discard(path)
    return kept


def move(file: Location, target: Location) -> None:
    """Rename a file over `target`. In a bucket, both exist for a moment."""
    if isinstance(file, Path) and isinstance(target, Path):
        target.parent.mkdir(exist_ok=True)
        file.replace(target)
        sync(target.parent)
    else:
        replace_file(target, file.read_bytes())
        file.unlink()


def seconds_since_written(file: Location) -> float:
    """Return the seconds since a local file was modified, or infinity for a remote file."""
    return time.time() - file.stat().st_mtime if isinstance(file, Path) else math.inf


def all_files_under(folder: Location) -> dict[str, int]:
    """Return each file's size in bytes, by its path within `folder`, at any depth.

    Hidden files are included, and links are not followed.
    """
    if isinstance(folder, RemotePath):
        return {"/".join(k): entry.size for k, entry in folder.files.walk(folder.parts).items()}
    sizes = {}
    for parent, _, names in os.walk(folder):
        for file in (Path(parent, name) for name in names):
            with suppress(FileNotFoundError):  # A writer's draft has gone.
                sizes[file.relative_to(folder).as_posix()] = file.lstat().st_size
    return sizes


def as_own_database(folder: Location) -> Location:
    """Return a remote folder as the root of a separate database. A local path is unchanged."""
    return RemotePath(str(folder)) if isinstance(folder, RemotePath) else folder


def subfolders(folder: Location) -> list[Location]:
    """List the folders in a folder, in order, without hidden ones."""
    if isinstance(folder, Path):
        return sorted(folder.glob("[!.]*/"))
    return [folder / name for name in names_in(folder) if not (folder / name).is_file()]


def is_listed(folder: Location, name: str) -> bool:
    """Return whether `name` is in the listing of `folder`, even as a broken link.

    Unlike `lexists`, this makes no request to check that a bucket's subfolder has files.
    """
    if isinstance(folder, RemotePath):
        return name in folder.names()
    return os.access(f"{folder}/{name}", os.F_OK, follow_symlinks=False)


def broken_links(folder: Location, pattern: str) -> list[Path]:
    """Return the links in `folder` that match the glob `pattern` and whose targets are missing."""
    paths = folder.glob(pattern) if isinstance(folder, Path) else ()
    return [path for path in paths if path.is_symlink() and not os.path.exists(path)]  # noqa: PTH110


def is_out_of_reach(path: Location) -> bool:
    """Return whether a local path is missing or is a folder that this user cannot list.

    Either may be a folder that still exists, as on an unmounted disk. `lost+found` never counts.
    """
    if not isinstance(path, Path) or path.name == "lost+found":
        return False
    return not os.path.exists(path) or (path.is_dir() and not os.access(path, os.R_OK | os.X_OK))  # noqa: PTH110


def local_folder(folder: Location) -> Path | None:
    """Return `folder` itself if it is a local path, or None if it is remote."""
    return folder if isinstance(folder, Path) else None


def for_arrow(file: Location) -> Any:
    """Return what pyarrow can read a file from: a local path, or an open remote file."""
    return file if isinstance(file, Path) else file.open()


def discard(path: Location) -> None:
    """Hide a file or folder atomically, then delete it. A link's target is left alone."""
    if isinstance(path, RemotePath):
        return path.unlink() if path.is_file() else path.files.delete_folder(path.parts)
    workshop = path.parent / f".draft-{uuid.uuid4().hex}"
    workshop.mkdir()
    path.rename(workshop / "unpublished")
    shutil.rmtree(workshop, ignore_errors=True)


def lexists(path: Location) -> bool:
    """Return whether a name is taken, even by a link that leads nowhere."""
    return os.path.lexists(path) if isinstance(path, Path) else path.exists()


@contextmanager
def reading(file: Location, remedy: str = _RESTORE) -> Iterator[None]:
    """Turn a failure to read `file` into a DamagedError or an UnreadableError that names it.

    A missing or empty file is an error too, because Zarr would read it as the fill value.

    `remedy` is the sentence that ends the DamagedError's message.
    """
    try:
        refuse_links_out(file)
        if file.stat().st_size == 0:
            raise ValueError("it is empty")
        yield
    except (OSError, ValueError, RuntimeError, LookupError, TypeError) as error:
        if isinstance(file, Path):
            _raise_if_unreadable(file, error)
        else:
            file.files.evict(file.parts)  # The fault may be in this copy only.
        cause = "it is missing" if isinstance(error, FileNotFoundError) else error
        raise DamagedError(f"{file} is damaged ({cause}). {remedy}") from error


def _raise_if_unreadable(path: Path, error: Exception) -> None:
    """Raise UnreadableError if `error` is a failure of access, and not damaged contents."""
    if isinstance(error, LinkError):
        raise UnreadableError(
            f"{error.filename} is a link that leads out of the database, and fcdb does not follow "
            "one. If you made it, put the file or folder itself in its place; a whole experiment "
            "may be a link. If it came with the database, delete it."
        ) from error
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


def names_in(folder: Location) -> list[str]:
    """List a folder in order, without hidden or set-aside names. A missing folder is empty."""
    try:
        refuse_links_out(folder)
        # Every SQL call lists, and Path.iterdir is slow.
        names = os.listdir(folder) if isinstance(folder, Path) else folder.names()  # noqa: PTH208
    except NotADirectoryError:
        return []
    except OSError as error:
        _raise_if_unreadable(Path(str(folder)), error)
        return []
    return sorted(name for name in names if name[0] != "." and _SET_ASIDE not in name)


def cached_by_file(size: int) -> Callable[[Callable[[Any], Value]], Callable[[Location], Value]]:
    """Return a decorator that caches up to `size` results by file, until each file changes."""

    def decorate(read: Callable[[Any], Value]) -> Callable[[Location], Value]:
        # A remote path holds its call's listings, so only its name is kept as the key.
        @lru_cache(size)
        def slot(name: object, *version: object) -> list[Value]:
            return []

        @wraps(read)
        def read_current(file: Location) -> Value:
            if isinstance(file, RemotePath):
                kept = slot(str(file), file.entry)
            else:
                now = file.stat()
                kept = slot(file, now.st_ino, now.st_size, now.st_mtime_ns, now.st_ctime_ns)
            if not kept:
                refuse_links_out(file)
                kept.append(read(file))
            return kept[0]

        return read_current

    return decorate


def drafts_in(folder: Location) -> dict[Path, Path]:
    """Map each temporary folder of `atomic_write` in `folder` to the path of its lock file."""
    if isinstance(folder, RemotePath) or folder.is_symlink():
        return {}
    drafts = (file.parent for file in folder.glob(".draft-*/unpublished"))
    return {d: d / _IN_USE for d in drafts if _DRAFT.fullmatch(d.name) and not d.is_symlink()}


def remove_abandoned_drafts(folder: Location) -> None:
    """Delete the temporary folders in `folder` whose writers are no longer running."""
    for draft, lock in drafts_in(folder).items():
        with suppress(OSError), locked(lock):
            shutil.rmtree(draft, ignore_errors=True)


def files_under(folder: Location) -> dict[str, int]:
    """Return each file's size in bytes, by its path within `folder`, at any depth.

    Hidden files and folders, such as locks and drafts, are left out. So are links that lead out of
    the database.
    """
    if isinstance(folder, RemotePath):
        sizes = {parts: entry.size for parts, entry in folder.files.walk(folder.parts).items()}
        return {"/".join(parts): size for parts, size in sizes.items() if _is_visible(parts)}
    if _leads_out(folder):
        return {}
    return dict(_visible_files(str(folder), ""))


def _visible_files(folder: str, prefix: str) -> Iterator[tuple[str, int]]:
    """Yield each visible file's size, with its path within a local `folder` after `prefix`."""
    entries = []
    with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
        entries = [entry for entry in os.scandir(folder) if not entry.name.startswith(".")]
    for entry in entries:
        if entry.is_dir(follow_symlinks=False):
            yield from _visible_files(entry.path, f"{prefix}{entry.name}/")
        elif entry.is_file(follow_symlinks=False) or _is_own_file(Path(entry.path)):
            with suppress(FileNotFoundError):  # A writer has moved it since the listing.
                yield prefix + entry.name, entry.stat().st_size


def _is_own_file(link: Path) -> bool:
    """Return whether a link leads to a file without leaving its database."""
    return not _leads_out(link) and link.is_file()


def _is_visible(parts: tuple[str, ...]) -> bool:
    return not any(part.startswith(".") for part in parts)


def folder_bytes(folder: Location) -> int:
    return sum(files_under(folder).values())


def free_bytes(path: Location) -> float:
    """Return the free bytes on the disk where `path` is or would be, or infinity for a bucket."""
    if isinstance(path, RemotePath):
        return math.inf
    return shutil.disk_usage(next(p for p in (path, *path.parents) if p.exists())).free
