"""The processes in which the explorer's views are computed.

A process can be ended whatever it is doing, which is what makes cancelling and the limits on SQL
certain. It also keeps the confined DuckDB, the warnings and matplotlib apart from a notebook's own.
"""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from multiprocessing import Pipe
from queue import Empty, SimpleQueue
from threading import Semaphore, Timer
from typing import Any

import psutil

from fcdb.errors import FcdbError, StoreError
from fcdb.terminal import human_size

# A worker holds hundreds of megabytes, so those beyond the first are kept only for a while.
MAX_WORKERS, SPARE_SECONDS = 3, 120
# The limits on a view that runs a user's SQL. The memory is beyond what the process held before.
SQL_ARGUMENTS, SQL_SECONDS, SQL_BYTES = ("statement", "where"), 30, 10**9
POLL_SECONDS = 0.05
# How long interrupted work gets to stop by itself, which spares the start of a new process.
GRACE_SECONDS = 1.0
# After a product, OpenBLAS's threads would go on spinning, on cores that the browser needs.
_DEFAULT_VARIABLES = {"OPENBLAS_THREAD_TIMEOUT": "4"}
CANCEL, DONE = b"cancel", b'{"done": true}'


class LimitError(FcdbError):
    """A statement took more time or memory than the explorer allows."""


class Worker:
    """One process, which computes one view at a time. Messages to and from it are JSON."""

    def __init__(self, location: str, token: str) -> None:
        self._pipe, theirs = Pipe()
        import_path = os.pathsep.join(filter(os.path.isabs, sys.path))
        with theirs:
            self.process = subprocess.Popen(
                # -P keeps the working folder, which may be someone else's, out of the imports.
                [sys.executable, "-P", "-m", "fcdb.explorer.worker", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env={**_DEFAULT_VARIABLES, **os.environ, "PYTHONPATH": import_path},
                start_new_session=True,  # Ctrl-C is meant for this process.
            )
        self._pipe.send_bytes(json.dumps([location, token]).encode())
        self._site: dict[str, Any] | None = None
        self._is_busy = False

    def site(self) -> dict[str, Any]:
        """Wait until the process is ready, and return the page, its script and the views' names."""
        if self._site is None:
            self._site = json.loads(self._pipe.recv_bytes())
        return self._site

    def run(self, view: str, arguments: Mapping[str, list[str]]) -> Iterator[bytes]:
        """Yield a view's messages, and an empty one whenever there has been none for a moment."""
        while self._site is None and not self._pipe.poll(POLL_SECONDS):
            yield b""
        if error := self.site().get("error"):
            raise StoreError(error)
        memory = psutil.Process(self.process.pid).memory_info
        started, held = time.monotonic(), memory().rss
        self._pipe.send_bytes(json.dumps([view, arguments]).encode())
        self._is_busy = True
        while self._is_busy:
            yield self._receive()
            if self._is_busy and not arguments.keys().isdisjoint(SQL_ARGUMENTS):
                _require_within_limits(time.monotonic() - started, memory().rss - held)

    def _receive(self) -> bytes:
        message = self._pipe.recv_bytes() if self._pipe.poll(POLL_SECONDS) else b""
        self._is_busy = message != DONE
        return message

    def settle(self) -> bool:
        """Interrupt any work, and return whether the process is then fit for more."""
        if self._is_busy:
            deadline = time.monotonic() + GRACE_SECONDS
            with suppress(EOFError, OSError):
                self._pipe.send_bytes(CANCEL)
                while self._is_busy and time.monotonic() < deadline:
                    self._receive()
        return not self._is_busy and self.process.poll() is None

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()


def _require_within_limits(seconds: float, n_bytes: int) -> None:
    if seconds > SQL_SECONDS or n_bytes > SQL_BYTES:
        limit = f"{SQL_SECONDS} seconds" if seconds > SQL_SECONDS else human_size(SQL_BYTES)
        raise LimitError(
            f"The SQL was stopped, since it took more than {limit}. Narrow it, or run it with "
            "fcdb sql, which has no limit."
        )


class WorkerPool:
    """A few workers for one database. One is kept ready, and more start while it is busy."""

    def __init__(self, location: str, token: str) -> None:
        self._settings, self._is_stopped = (location, token), False
        self._all: set[Worker] = set()
        self._idle: SimpleQueue[Worker] = SimpleQueue()
        self._turns = Semaphore(MAX_WORKERS)
        self._idle.put(first := self._start())
        try:
            self.site = first.site()
        except EOFError:
            self.site = {"error": "The explorer's process ended as it started. Its error is above."}
        if error := self.site.get("error"):
            self.stop()
            raise StoreError(error)

    def run(self, view: str, arguments: Mapping[str, list[str]]) -> Iterator[bytes]:
        """Yield a view's messages as lines. Closing the iterator cancels the work.

        Empty lines come between, because only a write shows that the browser has stopped reading.
        """
        while not self._turns.acquire(timeout=POLL_SECONDS):
            yield b"\n"
        try:
            worker = self._idle.get(timeout=GRACE_SECONDS)
        except Empty:
            worker = self._start()
        try:
            yield from (message + b"\n" for message in worker.run(view, arguments))
        except FcdbError as error:
            if isinstance(error, LimitError):
                worker.stop()
            yield _error_line(str(error))
        except (EOFError, OSError, psutil.Error):
            worker.stop()
            yield _error_line(
                "The process that computed this has ended. It may have lacked memory."
            )
        finally:
            self._release(worker)

    def _start(self) -> Worker:
        self._all.add(worker := Worker(*self._settings))
        return worker

    def _release(self, worker: Worker) -> None:
        if worker.settle():
            self._idle.put(worker)
        else:
            self._end(worker)
        if not self._all and not self._is_stopped:
            self._idle.put(self._start())
        if self._idle.qsize() > 1:
            timer = Timer(SPARE_SECONDS, self._end_spare)
            timer.daemon = True
            timer.start()
        self._turns.release()

    def _end_spare(self) -> None:
        with suppress(Empty):
            if self._idle.qsize() > 1:
                self._end(self._idle.get_nowait())

    def _end(self, worker: Worker) -> None:
        worker.stop()
        self._all.discard(worker)

    def stop(self) -> None:
        self._is_stopped = True
        for worker in list(self._all):
            worker.stop()


def _error_line(text: str) -> bytes:
    return json.dumps({"error": text}).encode() + b"\n"
