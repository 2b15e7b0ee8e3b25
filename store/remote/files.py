"""Reading and changing the files of one remote database.

A writer that has lost its lease may still have a request on its way, so no put is unconditional.
It creates what is absent, or it replaces a version that it saw before it confirmed its lease.
Either fails once the next writer has stored that file. A write that is sent again after an outage
checks the lease again first.
"""

import errno
import uuid
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import cache
from itertools import compress
from pathlib import Path
from threading import Lock
from weakref import WeakSet

from fcdb.errors import StoreError, UnreadableError
from fcdb.store.locks import LOCKS
from fcdb.store.remote.cache import Cache
from fcdb.store.remote.client import MAX_CONDITIONAL_BYTES, Client, Content, Entry, Guard, size_of
from fcdb.store.remote.failures import NoRangesError, read_only
from fcdb.store.remote.lease import Lease
from fcdb.store.remote.outages import in_parallel
from fcdb.store.remote.providers import environment
from fcdb.store.remote.snapshot import MANIFEST, UNTIL, Parts, Snapshot, is_unfinished

Range = tuple[int, int]

# Neighbouring ranges are fetched in one request of up to this size, and a few of those at once.
REQUEST_BYTES, REQUESTS_AHEAD = 2**23, 4
# A file that is read as a whole, or by DuckDB or Arrow, is fetched and cached in such blocks.
BLOCK_BYTES = 2**18
_CONFLICTS = 8


class Connection:
    """The client, cache and leases that all calls in this process share for one URL."""

    def __init__(self, url: str) -> None:
        self.url, self.leases = url, dict[str, Lease]()
        self.changed: set[str] = set()
        """The top-level folders that have been written to since the index was."""
        self.fetching: dict[tuple[Parts, Entry, Range], Future[dict[Range, bytes]]] = {}
        self.n_writes = 0
        self._client: Client | None = None
        self._snapshots, self._lock = WeakSet[Snapshot](), Lock()

    def new_snapshot(self) -> Snapshot:
        with self._lock:
            if self._client is None or self._client.environment != environment():
                self._client, self._cache = Client(self.url), Cache()
            self._client.retrier.allow_waiting()
            snapshot = Snapshot(self._client, self._cache, self.leases)
            self._snapshots.add(snapshot)
            return snapshot

    def note(self, file: Parts, entry: Entry | None) -> None:
        """Record in every live snapshot that this process wrote or deleted `file`.

        `entry` is the file's new size and version, or None if it was deleted.
        """
        with self._lock:
            snapshots = list(self._snapshots)
            self.changed.add(file[0])
            self.n_writes += 1
        for snapshot in snapshots:
            snapshot.note(file, entry)


connection_to = cache(Connection)


class RemoteFiles:
    """Reads and writes a remote database's files, through the snapshot of one API call.

    The snapshot caches the folder listings that the call has seen. A file or folder is given as the
    components of its path within the database.
    """

    def __init__(self, url: str) -> None:
        self.url, self._connection = url, connection_to(url)
        self.leases, self.changed = self._connection.leases, self._connection.changed
        self.is_cached = True
        """Whether reads may come from the local cache."""
        self._fetching, self._id = self._connection.fetching, uuid.uuid4().hex
        self._snapshot: Snapshot | None = None
        self._lock = Lock()

    @property
    def snapshot(self) -> Snapshot:
        if self._snapshot is None:
            with self._lock:
                self._snapshot = self._snapshot or self._connection.new_snapshot()
        return self._snapshot

    @property
    def client(self) -> Client:
        return self.snapshot.client

    @property
    def version(self) -> tuple[str, int]:
        """A token that differs between API calls and changes with each write by this process.

        A worker discards its cached listings when the token changes.
        """
        return self._id, self._connection.n_writes

    def require(self, file: Parts) -> Entry:
        """Return a file's size and version, or raise FileNotFoundError."""
        if (entry := self.snapshot.entry(file)) is None:
            raise FileNotFoundError(errno.ENOENT, "No such file", self._url_of(file))
        return entry

    def read(self, file: Parts) -> bytes:
        entry, snapshot = self.require(file), self.snapshot
        uses_index = self.is_cached or self.client.is_on_web
        if uses_index and (content := snapshot.indexed_content(file, snapshot.listed(file))):
            return content
        return b"".join(self.read_blocks(file, entry, range(-(-entry.size // BLOCK_BYTES))))

    def read_blocks(self, file: Parts, entry: Entry, numbers: Iterable[int]) -> Iterator[bytes]:
        """Yield the blocks of `BLOCK_BYTES` bytes with these numbers, from the version `entry`.

        Blocks are aligned to the file's end, where Parquet's footer is, so block 0 may be shorter.
        """
        shift = -entry.size % BLOCK_BYTES
        starts = (number * BLOCK_BYTES - shift for number in numbers)
        return self.read_ranges(file, entry, [(max(s, 0), BLOCK_BYTES + min(s, 0)) for s in starts])

    def read_ranges(self, file: Parts, entry: Entry, ranges: Sequence[Range]) -> Iterator[bytes]:
        """Yield the bytes of each (offset, length) of the version `entry`, using the cache."""
        for batch in _batched(ranges, REQUEST_BYTES * REQUESTS_AHEAD, neighbours=False):
            # Threads often want the same chunk at once. The first fetches it, and the others wait.
            mine = Future[dict[Range, bytes]]()
            sources = {r: self._fetching.setdefault((file, entry, r), mine) for r in batch}
            claimed = [part for part, source in sources.items() if source is mine]
            try:
                mine.set_result(self._read_now(file, entry, claimed))
            except BaseException as error:
                mine.set_exception(error)
                raise
            finally:
                for part in claimed:
                    del self._fetching[file, entry, part]
            yield from (sources[part].result()[part] for part in batch)

    def _read_now(self, file: Parts, entry: Entry, parts: list[Range]) -> dict[Range, bytes]:
        url, cache = self._url_of(file), self.snapshot.cache
        cached = ((part, cache.get(url, (entry, part))) for part in parts if self.is_cached)
        found = {part: data for part, data in cached if data is not None}
        requests = _batched(sorted(set(parts) - found.keys()), REQUEST_BYTES, neighbours=True)
        for fetched in in_parallel(lambda request: self._fetch(file, entry, request), requests):
            found |= fetched
        return found

    def evict(self, file: Parts) -> None:
        self.snapshot.cache.evict(self._url_of(file))

    def _fetch(self, file: Parts, entry: Entry, parts: list[Range]) -> dict[Range, bytes]:
        key, url, start, stop = "/".join(file), self._url_of(file), parts[0][0], sum(parts[-1])
        head, data = None, b""
        with suppress(FileNotFoundError):
            try:
                data, head = self.client.get(
                    key, start, stop if stop - start < entry.size else None
                )
            except NoRangesError:
                (data, head), start = self.client.get(key), 0
        if not head or head.entry.size != entry.size or not entry.version.endswith(head.entry[1]):
            raise UnreadableError(
                f"{url} has been replaced or removed while it was being read. Try again."
            )
        found = {(at, n): data[at - start : at - start + n] for at, n in parts}
        for part, piece in found.items():
            self.snapshot.cache.put(url, (entry, part), piece)
        return found

    @contextmanager
    def leasing(self, name: str) -> Iterator[None]:
        """Hold the exclusive write lease on the top-level folder `name`, such as an experiment.

        Raise BlockingIOError if another writer has it.
        """
        if self.client.is_on_web:
            raise read_only(self.url, "it is on a web server")
        if name in self.leases:
            raise BlockingIOError(errno.EAGAIN, "This process holds the lease")
        with (lease := Lease(self.client, name)).held():
            self.leases[name] = lease
            self.snapshot.forget(name)
            try:
                yield
            finally:
                del self.leases[name]

    def leased_names(self) -> set[str]:
        """Return the top-level folders that running writers have leased. This can take seconds."""
        names = [file[0] for file in self.walk((LOCKS,))]
        are_held = in_parallel(lambda name: Lease(self.client, name).is_held(), names)
        return set(compress(names, are_held))

    def put(
        self, file: Parts, data: Content, owner: str | None = None, lease: Lease | None = None
    ) -> None:
        """Create or replace a file atomically, under `lease` or else this process's own lease.

        `owner` is a label to store with the file. If the existing file has the same label, it is
        kept and FileExistsError is raised.
        """
        key, client, lease = "/".join(file), self.client, lease or self.leases.get(file[0])
        size = size_of(data)
        must_look = size > MAX_CONDITIONAL_BYTES or self.snapshot.knows(file)
        for _ in range(_CONFLICTS):
            old = client.head(key) if must_look else None
            if old and owner and old.owner == owner:
                self._connection.note(file, old.entry)
                raise FileExistsError(errno.EEXIST, "It is stored already", self._url_of(file))
            mode = old.condition if old else "create"
            # A put that is too large for a condition may replace what appears during an outage.
            may_replace = old is not None or size > MAX_CONDITIONAL_BYTES
            guard = _guard(lease, every_time=may_replace)
            with suppress(FileExistsError):
                entry = client.put(key, data, mode, owner, guard).entry
                if 0 < size <= BLOCK_BYTES and not owner:
                    content = data.read_bytes() if isinstance(data, Path) else b"".join(data)
                    self.snapshot.cache.put(self._url_of(file), (entry, (0, size)), content)
                return self._connection.note(file, entry)
            must_look = True
        raise StoreError(f"Others keep replacing {self._url_of(file)}. Try again later.")

    def put_folder(self, folder: Parts, source: Path) -> None:
        """Upload the local folder `source` as `folder`, which stays hidden until it is complete.

        Raise FileExistsError if `folder` exists.
        """
        if self.snapshot.has_files(folder):
            raise FileExistsError(errno.EEXIST, "The folder exists", self._url_of(folder))
        files = {f.relative_to(source).parts: f for f in source.rglob("*") if f.is_file()}
        last = _last_of(name for name, *deeper in files if not deeper)
        marker = (f"{UNTIL}{last}",)
        found = self.walk(folder) if self.snapshot.children(folder, with_unfinished=True) else {}
        if (last,) in found and not is_unfinished(["/".join(file) for file in found]):
            # Another writer of this lens has finished it since, and may have added to it.
            self.snapshot.forget(folder[0])
            raise FileExistsError(errno.EEXIST, "The folder exists", self._url_of(folder))
        self.put(folder + marker, [])
        self.delete([folder + f for f in found if f not in files and f != marker])
        in_parallel(lambda f: self.put(folder + f, files[f]), files.keys() - {(last,)})
        self.put((*folder, last), files[last,])
        self.delete([folder + marker], just_confirmed=True)

    def delete(self, files: Sequence[Parts], *, just_confirmed: bool = False) -> None:
        for first in range(0, len(files), 1000):
            guard = _guard(self.leases.get(files[0][0]), every_time=not just_confirmed)
            self.client.delete(["/".join(file) for file in files[first : first + 1000]], guard)
            for file in files[first : first + 1000]:
                self._connection.note(file, None)

    def delete_folder(self, folder: Parts) -> None:
        """Hide a folder from readers atomically, then delete its files."""
        if not (files := self.walk(folder)):
            return
        last = _last_of(name for name, *deeper in files if not deeper and name[0] != ".")
        marker = (f"{UNTIL}{last}",)
        self.put(folder + marker, [])
        for stage in ([(last,)], files.keys() - {(last,), marker}, [marker]):
            self.delete([folder + file for file in stage])
        self.snapshot.forget(folder[0])

    def walk(self, folder: Parts) -> dict[Parts, Entry]:
        """List every file under a folder afresh, by its relative path."""
        if self.client.is_on_web:
            listed = {key: file.entry for key, file in self.snapshot.index().items()}
        else:
            listed = self.client.list_all("/".join(folder))
        paths, depth = ((tuple(key.split("/")), e) for key, e in listed.items()), len(folder)
        return {p[depth:]: entry for p, entry in paths if p[:depth] == folder and p[depth:]}

    def _url_of(self, file: Parts) -> str:
        return "/".join((self.url, *file))


def _guard(lease: Lease | None, *, every_time: bool) -> Guard:
    """Return a function that raises if `lease` has been lost, or None if there is no lease.

    Unless `every_time` is set, it skips the check when the lease was recently renewed.
    """
    if lease is None:
        return None
    return lease.confirm if every_time else lease.confirm_if_old


def _last_of(names: Iterable[str]) -> str:
    """Return the file that is written last and deleted first, and so marks a folder as whole.

    It is the manifest if that is among `names` or there are none, and otherwise the last name in
    sorted order.
    """
    return max(names, key=lambda name: (name == MANIFEST, name), default=MANIFEST)


def _batched(ranges: Iterable[Range], n_bytes: int, *, neighbours: bool) -> Iterator[list[Range]]:
    """Group (offset, length) ranges in order into lists of at most `n_bytes` bytes in total.

    A longer range gets a list of its own. With `neighbours`, a gap also starts a new list.
    """
    batch: list[Range] = []
    size = 0
    for offset, length in ranges:
        if batch and (size + length > n_bytes or (neighbours and offset != sum(batch[-1]))):
            yield batch
            batch, size = [], 0
        batch.append((offset, length))
        size += length
    if batch:
        yield batch
