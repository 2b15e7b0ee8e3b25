"""Waiting for a server that is down or busy, in any number of threads, until Ctrl-C or a limit."""

import math
import random
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Event, Lock
from typing import TypeVar
from weakref import WeakSet

from fcdb.store.remote import providers
from fcdb.store.remote.failures import Failure
from fcdb.store.remote.providers import outage_seconds
from fcdb.terminal import Reporter

Item = TypeVar("Item")
Value = TypeVar("Value")

N_REQUESTS = 16
# The longest pause is one renewal of a default lease, so a writer is seen alive soon afterwards.
FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 0.05, 5.0
# The user is told of a wait once it is this long, and is reminded at this interval.
NOTICE_SECONDS, REMINDER_SECONDS = 3.0, 60.0
# An address that has never answered is probably wrong, so it gets only this much.
FIRST_CONTACT_ATTEMPTS, FIRST_CONTACT_SECONDS = 3, 10.0
# The time that a stopped command gets to clean up, before an answer lets requests wait again.
CLEANUP_SECONDS = 60.0

_all_retriers = WeakSet["Retrier"]()


class Retrier:
    """Repeats the requests to one URL that fail for a transient reason."""

    def __init__(self, url: str) -> None:
        self._url, self._lock = url, Lock()
        self.recovered_at = -math.inf
        """When the last outage that the user was told of ended, on the monotonic clock."""
        self._has_answered = False
        self._waiting: set[object] = set()
        self._noticed_at: float | None = None
        self._rate_limit_ends = -math.inf
        self._stopped, self._stopped_at = Event(), -math.inf
        _all_retriers.add(self)

    def run(self, attempt: Callable[[], Value | Failure], key: str) -> Value | Failure:
        """Call `attempt` until it succeeds or fails for good, and return its last outcome.

        A transient `Failure` is retried for up to FCDB_OUTAGE_SECONDS, or only briefly if the
        server has never answered. `key` is the requested object, used to ask about a rate limit.
        """
        stopped, request = self._stopped, object()
        started, deadline, n_failures = time.monotonic(), math.inf, 0
        try:
            while True:
                outcome = attempt()
                if not (isinstance(outcome, Failure) and self._may_pass(outcome)):
                    break
                now, n_failures = time.monotonic(), n_failures + 1
                deadline = min(deadline, now + outage_seconds())
                pause = min(_backoff(n_failures), deadline - now)
                if not (self._has_answered or outcome.is_busy_server):
                    is_last = n_failures >= FIRST_CONTACT_ATTEMPTS
                    if is_last or now - started > FIRST_CONTACT_SECONDS or stopped.wait(pause):
                        return outcome
                    continue
                if outcome.status == "429":
                    pause = max(pause, self._rate_limit_seconds(key))
                if now >= deadline or pause > deadline - now or stopped.is_set():
                    self.stop_waiting()
                    return outcome
                if now + pause - started >= NOTICE_SECONDS:
                    self._give_notice(request, outcome, pause, deadline - now)
                if stopped.wait(pause):
                    return outcome
            self._note_answer(request)
            return outcome
        except KeyboardInterrupt:
            stop_all_waiting()
            raise
        finally:
            self._waiting.discard(request)

    def stop_waiting(self) -> None:
        """Stop retrying failed requests, until the user's next call or the server's recovery.

        Otherwise each request that is queued, or that cleans up, would wait in its turn.
        """
        self._stopped_at = time.monotonic()
        self._stopped.set()

    def _may_pass(self, failure: Failure) -> bool:
        # Keys that could not be renewed during an outage are renewed a minute or two after it.
        return failure.is_transient or (failure.code == "ExpiredToken" and bool(self._waiting))

    def allow_waiting(self) -> None:
        """Undo `stop_waiting` for the requests that start from now on."""
        if self._stopped.is_set():
            self._stopped = Event()  # The requests that were stopped keep the old one.

    def _rate_limit_seconds(self, key: str) -> float:
        """Return how long the server wants no requests. One thread asks it for all of them."""
        with self._lock:
            if self._rate_limit_ends <= time.monotonic():
                seconds = providers.rate_limit_seconds(self._url, key)
                self._rate_limit_ends = time.monotonic() + seconds
            return self._rate_limit_ends - time.monotonic()

    def _give_notice(self, request: object, failure: Failure, pause: float, left: float) -> None:
        with self._lock:
            self._waiting.add(request)
            now = time.monotonic()
            if self._noticed_at is not None and now < self._noticed_at + REMINDER_SECONDS:
                return
            self._noticed_at = now
        if now < self._rate_limit_ends:
            notice = f"limits the rate of requests. Waiting {_duration(pause)}, as it asks."
        else:
            notice = f"is unavailable ({failure.cause}). Waiting for up to {_duration(left)}."
        Reporter().say(f"{self._url} {notice}")

    def _note_answer(self, request: object) -> None:
        self._has_answered = True
        if time.monotonic() > self._stopped_at + CLEANUP_SECONDS:
            self.allow_waiting()
        if request not in self._waiting:
            return
        with self._lock:
            self._waiting.discard(request)
            self.recovered_at = time.monotonic()
            if not self._waiting:
                self._noticed_at = None
                Reporter().say(f"{self._url} is answering again.")


def stop_all_waiting() -> None:
    for retrier in list(_all_retriers):
        retrier.stop_waiting()


@contextmanager
def interruptible() -> Iterator[None]:
    """Wrap a wait for other threads, so that Ctrl-C, before or during it, ends their retries.

    Only the main thread gets a KeyboardInterrupt, and it would wait for them through an outage.
    """
    if isinstance(sys.exception(), KeyboardInterrupt):
        stop_all_waiting()
    try:
        yield
    except KeyboardInterrupt:
        stop_all_waiting()
        raise


class RequestPool(ThreadPoolExecutor):
    """A thread pool for tasks that may make requests. Ctrl-C ends their wait for the server."""

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        with interruptible():
            super().shutdown(wait, cancel_futures=cancel_futures)


def in_parallel(function: Callable[[Item], Value], items: Iterable[Item]) -> list[Value]:
    """Apply `function` to each item in a pool of threads, and return the results in order."""
    items = list(items)
    if len(items) < 2:
        return list(map(function, items))
    with RequestPool(N_REQUESTS) as pool:
        return list(pool.map(function, items))


def _backoff(n_failures: int) -> float:
    """Return a pause that doubles with each failure, with jitter so that threads spread out."""
    longest = min(FIRST_PAUSE_SECONDS * 2.0 ** min(n_failures, 16), LONGEST_PAUSE_SECONDS)
    return random.uniform(longest / 2, longest)


def _duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:.0f} minutes"
