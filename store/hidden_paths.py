"""Remembering a local folder without writing down its path, which a shared database would leak."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path


def hide_path(path: Path) -> list[str]:
    """Return a digest of each folder on the way down to the absolute `path`."""
    return [_digest(step) for step in (*reversed(path.parents), path)]


def find_path(digests: list[str], nearby: Path) -> Path | None:
    """Return the path that `hide_path` hid, if this machine has it.

    A shared /home often cannot be listed, so the ways to the home directory, the working directory
    and `nearby` are tried too.
    """
    places = (Path.home().resolve(), Path.cwd(), nearby)
    known = {_digest(step): step for place in places for step in (place, *place.parents)}
    found = None
    for digest in digests:
        if found and digest not in known:
            with suppress(OSError):
                known |= {_digest(child): child for child in found.iterdir()}
        found = known.get(digest)
    return found


def _digest(path: Path) -> str:
    return hashlib.sha256(os.fsencode(path)).hexdigest()[:16]
