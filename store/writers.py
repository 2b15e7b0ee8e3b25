"""Who is writing to a database, and how writers keep clear of the removal of unused lenses.

A new experiment's lens is stored before the manifest that names it. So a writer takes its own lock
and then waits for any cleaning, while a cleaning takes its lock and then looks for writers.
"""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from fcdb.errors import StoreError
from fcdb.store.files import LENSES, names_in
from fcdb.store.folder import is_valid_name
from fcdb.store.locations import Location
from fcdb.store.locks import LOCKS, locked, named_lock
from fcdb.store.remote.lease import Lease

_POLL_SECONDS = 0.5


def names_being_written(root: Location) -> set[str]:
    """Return the names of the experiments that have a living writer, whether they exist or not."""
    if not isinstance(root, Path):
        return set(filter(is_valid_name, root.files.leased_names()))
    names = filter(is_valid_name, names_in(root / LOCKS))
    return {name for name in names if is_locked(root / LOCKS / name)}


def is_locked(file: Path) -> bool:
    """Return whether a lock file has a holder, or may have one."""
    try:
        with locked(file) if file.exists() else ExitStack():
            return False
    except OSError:
        return True


@contextmanager
def cleaning_lenses(root: Location) -> Iterator[None]:
    """Keep new writers waiting."""
    with ExitStack() as held:
        if isinstance(root, Path):
            held.enter_context(locked(named_lock(root, LENSES), wait=True))
        else:
            try:
                held.enter_context(root.files.leasing(LENSES))
            except BlockingIOError as error:
                raise StoreError(f"Another process is cleaning {root}. Wait for it.") from error
        yield


def wait_for_cleaning(root: Location) -> None:
    """Return once no lens is being removed. Call it with an experiment's lock held."""
    if isinstance(root, Path):
        with cleaning_lenses(root):
            return
    while Lease(root.files.client, LENSES).is_held():
        time.sleep(_POLL_SECONDS)
    root.files.snapshot.forget(LENSES)
