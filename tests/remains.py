"""What a kill would leave on disk, at each moment of one call."""

import os
import shutil
import threading
from contextlib import contextmanager, suppress

import pytest


@contextmanager
def copies_before_changes(folder, changes=("replace", "rename"), is_watched=lambda path: True):
    """Yield a list that gains a copy of `folder` before each call of these functions of `os`.

    Partitions are written and committed in parallel, so the order of the changes differs from one
    run to the next. Only within a single run does each copy have all the earlier changes.
    """
    copies, lock = [], threading.Lock()

    def copying_first(change):
        def copy_and_change(*paths, **options):
            with lock:
                if is_watched(str(paths[-1])) and os.path.lexists(paths[0]):
                    copies.append(folder.with_name(f"remains-{len(copies)}"))
                    with suppress(shutil.Error):  # Another thread may delete its draft meanwhile.
                        shutil.copytree(folder, copies[-1])
                return change(*paths, **options)

        return copy_and_change

    with pytest.MonkeyPatch.context() as patch:
        for name in changes:
            patch.setattr(os, name, copying_first(getattr(os, name)))
        yield copies
    for copy in copies:
        for journal in copy.glob("*/results/commit.json"):
            os.utime(journal, (0, 0))  # Readers would wait a second for its writer.
