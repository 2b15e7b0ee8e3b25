"""A writer's lease: an object in `.locks/` that its holder keeps rewriting, each time by its ETag.

Another writer watches it. If it changes, the holder is alive. If it does not, the other takes it
over by the same conditional put, so that only one can, and the old holder's next renewal fails.
No safety rests on a clock: `remote.files` makes every write conditional too.
"""

import errno
import hashlib
import json
import socket
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from threading import Event, Thread
from typing import Any

from fcdb.errors import StoreError
from fcdb.store.locks import LOCKS, locked
from fcdb.store.remote.client import Client, Head
from fcdb.store.remote.outages import interruptible
from fcdb.store.remote.providers import cache_folder, lease_seconds

RENEWALS_PER_LEASE = 6
_NEVER = (-float("inf"), -float("inf"))


class Lease:
    """An expiring write lock on the experiment or other resource `name` in a bucket.

    `holder` identifies this writer. The default is a random, anonymous id.
    """

    def __init__(self, client: Client, name: str, holder: str | None = None) -> None:
        self._client, self._name, self.holder = client, name, holder or uuid.uuid4().hex
        self._key, self._seconds = f"{LOCKS}/{name}", lease_seconds()
        self._confirmed_at = _NEVER

    @contextmanager
    def held(self) -> Iterator[None]:
        """Hold the lease for the duration of the context, renewing it in a background thread.

        Raise BlockingIOError if a living writer has it.
        """
        with ExitStack() as stack:
            with suppress(OSError):
                _sign_of_life(self.holder).parent.mkdir(parents=True, exist_ok=True)
                stack.enter_context(locked(_sign_of_life(self.holder)))
            self._acquire()
            stop = Event()
            heart = Thread(target=self._keep, args=(stop,), daemon=True)
            heart.start()
            try:
                yield
            finally:
                stop.set()
                with interruptible(), suppress(StoreError):  # It then runs out by itself.
                    heart.join()
                    self._write(self._head, None)  # No provider can delete on a condition.

    def confirm(self) -> None:
        """Check with the bucket that this writer still holds the lease, or raise StoreError."""
        now = _clocks()
        if self._read()[0].get("holder") != self.holder:
            raise StoreError(
                f"Another process has taken over experiment {self._name!r}, because this one was "
                "paused or cut off. What was committed is safe. Run the command again later."
            )
        self._confirmed_at = now

    def confirm_if_old(self) -> None:
        """Call `confirm`, unless the lease was renewed or confirmed recently."""
        age = max(now - then for now, then in zip(_clocks(), self._confirmed_at, strict=True))
        if age > 1.5 * self._seconds / RENEWALS_PER_LEASE:
            self.confirm()

    def is_held(self) -> bool:
        return self._is_alive(*self._read())

    def _acquire(self) -> None:
        record, head = self._read()
        if self._is_alive(record, head) or not self._write(head, self.holder):
            raise BlockingIOError(errno.EAGAIN, "Another writer has the lease")

    def _is_alive(self, record: dict[str, Any], head: Head | None) -> bool:
        """Watch a lease, and return whether its holder renews it before it expires.

        `record` and `head` are the lease object's contents and metadata. This can block for the
        whole duration of the lease.
        """
        if not head or not record.get("holder") or _has_died_here(str(record["holder"])):
            return False
        seconds = float(record.get("seconds", self._seconds))
        beat = seconds / RENEWALS_PER_LEASE
        # A wrong clock can shorten the watch, but never to less than two renewals.
        left = min(max(head.modified + 1 + seconds - time.time(), 2 * beat), seconds)
        end = time.monotonic() + left
        # A holder that was cut off by the same outage needs time to renew after it.
        while time.monotonic() < max(end, self._client.retrier.recovered_at + 2 * beat):
            time.sleep(beat / 4)
            if (now := self._client.head(self._key)) and now.entry != head.entry:
                return True
        return False

    def _keep(self, stop: Event) -> None:
        while not stop.wait(self._seconds / RENEWALS_PER_LEASE):
            with suppress(StoreError):  # The network may come back.
                if not self._write(self._head, self.holder):
                    self._confirmed_at = _NEVER
                    return

    def _write(self, replacing: Head | None, holder: str | None) -> bool:
        """Write `holder` to the lease, if it still has the version `replacing`.

        A `holder` of None releases the lease, and a `replacing` of None creates it. Return True on
        success, or False if another writer has taken it.
        """
        # The nonce changes the ETag, which S3 makes of the contents.
        record = {"holder": holder, "seconds": self._seconds, "nonce": uuid.uuid4().hex}
        while True:
            now, mode = _clocks(), replacing.condition if replacing else "create"
            try:
                self._head = self._client.put(self._key, [json.dumps(record).encode()], mode)
            except FileExistsError:
                found, replacing = self._read()
                if found.get("holder") != self.holder:
                    return False
                # Otherwise an earlier attempt went through, and its answer was lost.
            else:
                self._confirmed_at = now
                return True

    def _read(self) -> tuple[dict[str, Any], Head | None]:
        try:
            data, head = self._client.get(self._key)
        except FileNotFoundError:
            return {}, None
        try:
            return dict(json.loads(data)), head
        except (ValueError, TypeError):  # A disk's lock file that was uploaded is empty.
            return {}, head


def _clocks() -> tuple[float, float]:
    # The first stops while a laptop sleeps, and the second can be set back.
    return time.monotonic(), time.time()


def _sign_of_life(holder: str) -> Path:
    """Return a file that a holder on this machine keeps locked, and leaves behind if killed."""
    name = hashlib.sha256(f"{socket.gethostname()} {holder}".encode()).hexdigest()
    return cache_folder() / "writers" / name


def _has_died_here(holder: str) -> bool:
    if (file := _sign_of_life(holder)).exists():
        with suppress(OSError), locked(file):
            return True
    return False
