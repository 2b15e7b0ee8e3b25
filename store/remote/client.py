"""Requests to a bucket or a web server."""

import mimetypes
import os
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast

from fcdb.errors import UsageError
from fcdb.store.remote import providers
from fcdb.store.remote.failures import PANIC, Failure, read_only
from fcdb.store.remote.outages import Retrier, in_parallel
from fcdb.store.remote.providers import timeout_seconds

if TYPE_CHECKING:
    from obstore import ObjectMeta, PutMode
    from obstore.store import ObjectStore

Value = TypeVar("Value")
# Parts are sent end to end as they are, since joining them costs more CPU than sending them.
Content = Sequence[bytes] | Path
# Called before each attempt at a write, to raise if the writer has lost its lease by then.
Guard = Callable[[], None] | None

# An upload is given the time that it needs at this many bytes a second. Many share one link.
SLOWEST_UPLOAD = 2**15
# S3 takes up to 5 GB in one request, and obstore cannot put a condition on several.
MAX_CONDITIONAL_BYTES = 5 * 10**9
_OWNER = "fcdb"


class Entry(NamedTuple):
    """The size in bytes and the version of a stored object. The version changes with its bytes."""

    size: int
    version: str


class Head(NamedTuple):
    """An object's size, version, owner and modification time, as the server reported them."""

    entry: Entry
    condition: "PutMode"
    """The put mode that succeeds only if the object still has this version."""
    owner: str | None
    """The owner label that the object was stored with, if any."""
    modified: float


class Client:
    """Makes requests to one database's bucket or web server, and retries transient failures.

    A missing object raises FileNotFoundError, and a failed condition FileExistsError.
    """

    def __init__(self, url: str) -> None:
        self.url, self.environment = url, providers.environment()
        self.is_on_web = providers.is_on_web(url)
        self.retrier = Retrier(url)
        self._stores: dict[float | None, ObjectStore] = {}

    def list_folder(self, folder: str) -> tuple[dict[str, Entry], list[str]]:
        """Return the objects directly in a folder by key, and the keys of its folders."""
        found = self._request(lambda store: store.list_with_delimiter(folder or None))
        return self._entries(found["objects"], folder), list(found["common_prefixes"])

    def list_all(self, folder: str) -> dict[str, Entry]:
        objects = self._request(lambda store: store.list(folder or None).collect())
        return self._entries(objects, folder)

    def head(self, key: str) -> Head | None:
        try:
            return self._head(self._request(lambda s: s.get(key, options={"head": True}), key))
        except FileNotFoundError:
            return None

    def get(self, key: str, start: int = 0, stop: int | None = None) -> tuple[bytes, Head]:
        options: Any = {} if stop is None else {"range": (start, stop)}

        def fetch(store: "ObjectStore") -> tuple[bytes, Head]:
            result = store.get(key, options=options)
            head = self._head(result)
            return result.bytes().to_bytes(), head

        return self._request(fetch, key)

    def put(
        self,
        key: str,
        data: Content,
        mode: "PutMode",
        owner: str | None = None,
        guard: Guard = None,
    ) -> Head:
        """Upload `data` as the object `key`, and return the stored object's metadata.

        `mode` is "create", "overwrite" or the version that the object must still have. It is
        ignored above `MAX_CONDITIONAL_BYTES`. `owner` is a label to store with the object. `guard`
        is called before each attempt, and can raise to prevent it.

        After a retry, FileExistsError may mean that this call's own first attempt succeeded.
        """
        size, labels = size_of(data), {_OWNER: owner} if owner else {}
        if kind := mimetypes.guess_type(key)[0]:
            labels["Content-Type"] = kind
        mode = mode if size <= MAX_CONDITIONAL_BYTES else "overwrite"

        def send(store: "ObjectStore") -> Any:
            source = data if isinstance(data, Path) else iter(data)
            return store.put(key, source, attributes=labels, mode=mode)

        stored = self._request(send, key, upload=size, guard=guard)
        return Head(Entry(size, _tag(stored)), _condition(stored), owner, 0.0)

    def delete(self, keys: Sequence[str], guard: Guard = None) -> None:
        try:
            self._request(lambda store: store.delete(list(keys)), keys[0], upload=0, guard=guard)
        except FileNotFoundError:  # Only some providers mind, and they may stop there.
            for key in keys if len(keys) > 1 else ():
                self.delete([key], guard)

    def _entries(self, objects: Sequence["ObjectMeta"], folder: str) -> dict[str, Entry]:
        """Return the listed files by key, without the objects that only stand for folders.

        Consoles and mounts store a folder as an empty object whose key ends in a slash. obstore
        drops that slash, so only a request for the key without it can tell this from a file.
        """
        entries = {meta["path"]: Entry(meta["size"], _tag(meta)) for meta in objects}
        folders = {folder} | {key.rpartition("/")[0] for key in entries}
        empty = {key for key, entry in entries.items() if not entry.size}
        unclear = [key for key in empty - folders if not key.rpartition("/")[2].startswith(".")]
        heads = zip(unclear, in_parallel(self.head, unclear), strict=True)
        markers = (empty & folders) | {key for key, head in heads if head is None}
        return {key: entry for key, entry in entries.items() if key not in markers}

    def _head(self, result: Any) -> Head:
        meta = result.meta
        # Some web servers send no ETag, and others make it of the size and the time.
        version = _tag(meta) or meta["last_modified"].isoformat()
        owner, modified = result.attributes.get(_OWNER), meta["last_modified"].timestamp()
        return Head(Entry(meta["size"], version), _condition(meta), owner, modified)

    def _store(self, upload: int | None) -> "ObjectStore":
        # Sizes are rounded up to a power of 16, so that there are few clients to keep connected.
        rounded = 16 ** -(-((upload or 0) // SLOWEST_UPLOAD).bit_length() // 4)
        extra = None if upload is None else rounded
        if extra not in self._stores:
            seconds = timeout_seconds() + (extra or 1) - 1
            self._stores[extra] = providers.connect(self.url, seconds, uploads=extra is not None)
        return self._stores[extra]

    def _request(
        self,
        send: Callable[["ObjectStore"], Value],
        key: str = "",
        upload: int | None = None,
        guard: Guard = None,
    ) -> Value:
        """Call `send` with retries. `upload` is a write's size in bytes, or None for a read.

        `guard` is called before each attempt, and can raise to prevent it.
        """
        from obstore.exceptions import BaseError

        if _first_user() != os.getpid():  # obstore's threads stayed behind, so it would hang.
            raise UsageError(
                f"This process was forked from one that had used a remote database, so it cannot "
                f"reach {self.url}. Start it by 'spawn', as with multiprocessing_context='spawn'."
            )
        if upload is not None and self.is_on_web:
            raise read_only(self.url, "it is on a web server")

        def attempt() -> Value | Failure:
            if guard:
                guard()
            try:
                return send(self._store(upload))
            except UsageError:
                raise
            except BaseException as error:
                failure = Failure(type(error).__name__, str(error))
                expected = (BaseError, OSError, ValueError, NotImplementedError)
                if isinstance(error, expected) or failure.kind == PANIC:
                    return failure
                raise

        outcome = self.retrier.run(attempt, key)
        if isinstance(outcome, Failure):
            raise outcome.error(self.url, key, is_write=upload is not None)
        return outcome


def size_of(data: Content) -> int:
    return data.stat().st_size if isinstance(data, Path) else sum(map(len, data))


@cache
def _first_user() -> int:
    """Return the id of the process that made the first request."""
    return os.getpid()


def _tag(meta: Any) -> str:
    return str(meta["e_tag"] or "").strip('"')  # Azure quotes it in a header, but not in a list.


def _condition(meta: Any) -> "PutMode":
    known: Any = {name: meta[name] for name in ("e_tag", "version") if meta[name]}
    return cast("PutMode", known)
