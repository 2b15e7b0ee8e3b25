"""A peer is a process in the peers' environment that keeps its model loaded and times its tasks."""

import json
import subprocess
import sys
import time
from pathlib import Path

import torch

DEFAULT_PYTHON = ".venv-peers/bin/python"


def start_peer(python, script, *arguments):
    """Returns a function from a task to the seconds that it took and its result."""
    command = [python, Path(__file__).with_name(script), *arguments]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def ask(*task):
        print(json.dumps(task), file=process.stdin, flush=True)
        line = next(line for line in process.stdout if line.startswith("result "))
        return json.loads(line.removeprefix("result "))

    return ask


def timed(work, *arguments):
    started = time.perf_counter()
    with torch.no_grad():
        result = work(*arguments)
    return time.perf_counter() - started, result


def serve(work):
    for line in sys.stdin:
        print("result", json.dumps(timed(work, *json.loads(line))), flush=True)
