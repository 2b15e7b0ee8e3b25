"""Running fcdb in a process of its own, whose peak memory is then its alone."""

import os
import subprocess
import sys
import time
from pathlib import Path


def run_python(*arguments):
    """One command's seconds, processor seconds and peak megabytes."""
    started = time.perf_counter()
    process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    megabytes = usage.ru_maxrss * 1024 / 1e6
    return time.perf_counter() - started, usage.ru_utime + usage.ru_stime, megabytes


def run_fcdb(*arguments):
    return run_python("-m", "fcdb", *arguments, "--quiet")


def save_tiny_model(folder, **changes):
    code = f"import sys, tiny; tiny.save(sys.argv[1], *tiny.make_model('qwen2', **{changes}))"
    subprocess.run(
        [sys.executable, "-c", code, folder], cwd=Path(__file__).parents[1] / "tests", check=True
    )
