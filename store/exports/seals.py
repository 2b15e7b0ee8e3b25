"""The checksum that an export carries of itself, which shows whether anyone has changed it since.

A writer puts `BLANK` in the export's metadata. Once all is written, the checksum takes its place.
"""

import mmap
from collections.abc import Iterator
from functools import partial, reduce
from pathlib import Path

import google_crc32c

KEY = "fcdb_checksum"
_TAG = "fcdb-crc32c:"
BLANK = _TAG + "0" * 8
_BLOCK_BYTES = 2**23
# The files of a folder that hold the checksum: a dataset's card, or Zarr's attributes.
_HOLDERS = ("README.md", ".zattrs", ".zmetadata")


def seal(export: Path) -> None:
    """Write the checksum of a finished file or folder into it."""
    places = _places(export)
    digits = _checksum(export, places)
    for file, offset in places.items():
        with file.open("r+b") as opened:
            opened.seek(offset)
            opened.write(digits)


def is_as_sealed(export: Path) -> bool:
    """Return whether a file or folder is an export in which nothing has been added or edited."""
    if not (places := _places(export)):
        return False
    file, offset = next(iter(places.items()))
    with file.open("rb") as opened:
        opened.seek(offset)
        return opened.read(8) == _checksum(export, places)


def _places(export: Path) -> dict[Path, int]:
    """Return the files that hold the checksum's digits, each with their offset."""
    places = {}
    for file in [export / name for name in _HOLDERS] if export.is_dir() else [export]:
        if file.is_file() and file.stat().st_size:
            with (
                file.open("rb") as opened,
                mmap.mmap(opened.fileno(), 0, prot=mmap.PROT_READ) as data,
            ):
                # Safetensors has it first, and the other formats after any text of the user's.
                start = data.find(_TAG.encode(), 0, 64)
                start = start if start >= 0 else data.rfind(_TAG.encode())
            if start >= 0:
                places[file] = start + len(_TAG)
    return places


def _checksum(export: Path, places: dict[Path, int]) -> bytes:
    return b"%08x" % reduce(google_crc32c.extend, _blocks(export, places), 0)


def _blocks(export: Path, places: dict[Path, int]) -> Iterator[bytes]:
    """Yield the names and contents of all files, without the checksum's own digits."""
    for path in sorted(export.rglob("*")) if export.is_dir() else [export]:
        yield bytes(path.relative_to(export))
        if not path.is_file():
            continue
        with path.open("rb") as opened:
            if path in places:
                while size := min(places[path] - opened.tell(), _BLOCK_BYTES):
                    yield opened.read(size)
                opened.seek(8, 1)
            yield from iter(partial(opened.read, _BLOCK_BYTES), b"")
