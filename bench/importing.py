"""Time `import_activations` beside flushed copies to a file and to Zarr, and measure its memory.

    python bench/importing.py FOLDER

FOLDER is on the disk to measure. Each time is the least of three runs, from the page cache.
"""

import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import zarr

import fcdb

CASES = {
    "5,000 queries of 13 layers": (5000, 13, 768),
    "400 queries of 4 layers and 197 tokens": (400, 4, 197, 768),
    "50,000 queries of one vector": (50_000, 768),
}


def copy(source, folder):
    with source.open("rb") as old, (folder / "copy").open("wb") as new:
        shutil.copyfileobj(old, new, 2**23)
        new.flush()
        os.fsync(new.fileno())


def copy_to_zarr(source, folder):
    """Write uncompressed chunks of about 32 MB, which is the least that Zarr can do."""
    values = np.load(source, mmap_mode="r")
    chunks = (max(2**25 // values[0].nbytes, 1), *values.shape[1:])
    zarr.create_array(folder / "copy.zarr", data=values, chunks=chunks, compressors=None)
    for file in filter(Path.is_file, folder.rglob("*")):
        with file.open("rb") as written:
            os.fsync(written.fileno())


def import_array(source, folder):
    fcdb.open(folder).import_activations(source, quiet=True)


def resident_mb(name):
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status[name].split()[0]) / 1000


def measure(action, source):
    """Return the seconds that an action takes, and the megabytes that it adds at its peak."""
    with tempfile.TemporaryDirectory(dir=source.parent) as folder:
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        before, started = resident_mb("VmRSS"), time.perf_counter()
        action(source, Path(folder))
        return time.perf_counter() - started, resident_mb("VmHWM") - before


def main(parent):
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        source = Path(folder, "states.npy")
        for name, shape in CASES.items():
            np.save(source, np.random.default_rng(0).standard_normal(shape, "float32"))
            os.sync()
            print(f"{name}, {source.stat().st_size / 1e6:.0f} MB")
            for action in (import_array, copy, copy_to_zarr):
                seconds, peaks = zip(*(measure(action, source) for _ in range(3)), strict=True)
                print(f"  {action.__name__}: {min(seconds):.2f} s, {max(peaks):.0f} MB more memory")


if __name__ == "__main__":
    main(sys.argv[1])
