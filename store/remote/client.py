"""Single requests to a bucket or a web server, and what to tell the user when one fails.

obstore's messages can quote keys, tokens and signed URLs, so none is ever shown or chained.
"""

import errno
import mimetypes
import os
import re
import time
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast

from fcdb.errors import FcdbError, ReadOnlyError, UnreadableError, UsageError
from fcdb.store.remote import providers
from fcdb.store.remote.settings import timeout_seconds

if TYPE_CHECKING:
    from obstore import ObjectMeta, PutMode
    from obstore.store import ObjectStore

Value = TypeVar("Value")
# Parts are sent end to end as they are, since joining them costs more CPU than sending them.
Content = Sequence[bytes] | Path

# An upload is given the time that it needs at this many bytes a second.
SLOWEST_UPLOAD = 2**17
# obstore repeats many failures itself, but not a cut listing, nor a conditional put's timeout.
ATTEMPTS = 6
# S3 takes up to 5 GB in one request, and obstore cannot put a condition on several.
MAX_CONDITIONAL_BYTES = 5 * 10**9
_OWNER = "fcdb"
_BAD_CREDENTIALS = re.compile(r"InvalidAccessKeyId|SignatureDoesNotMatch|\w*Token\w*|Authentic\w+")
_NO_CREDENTIALS = re.compile(r"/token\b|must be specified|[Cc]redential")
_CAUSES = {
    "connection ?refused": "the connection was refused",
    "dns error": "its host was not found",
    "certificate": "its certificate is not trusted",
    "timed ?out": "it timed out",
}
_NO_BUCKET = ("NoSuchBucket", "ContainerNotFound", "InvalidBucketName")


class Entry(NamedTuple):
    """A stored object. `version` changes whenever its bytes do."""

    size: int
    version: str


class Head(NamedTuple):
    entry: Entry
    condition: "PutMode"
    """What makes a put replace this very version, or nothing."""
    owner: str | None
    """The label that it was stored with."""
    modified: float


class NoRangesError(UnreadableError):
    """A web server that sends only whole files."""


class Client:
    """A missing object raises FileNotFoundError, and a failed condition FileExistsError."""

    def __init__(self, url: str) -> None:
        self.url, self.environment = url, providers.environment()
        self.is_on_web = providers.is_on_web(url)
        self._stores: dict[float | None, ObjectStore] = {}

    def list_folder(self, folder: str) -> tuple[dict[str, Entry], list[str]]:
        """Return the objects directly in a folder by key, and the keys of its folders."""
        found = self._request(lambda store: store.list_with_delimiter(folder or None))
        return self._entries(found["objects"]), list(found["common_prefixes"])

    def list_all(self, folder: str) -> dict[str, Entry]:
        return self._entries(self._request(lambda store: store.list(folder or None).collect()))

    def head(self, key: str) -> Head | None:
        try:
            return self._head(self._request(lambda s: s.get(key, options={"head": True}), key))
        except FileNotFoundError:
            return None

    def get(self, key: str, start: int = 0, stop: int | None = None) -> tuple[bytes, Head]:
        options: Any = {} if stop is None else {"range": (start, stop)}

        def fetch(store: "ObjectStore") -> tuple[bytes, Head]:
            head = self._head(result := store.get(key, options=options))
            return result.bytes().to_bytes(), head

        return self._request(fetch, key)

    def put(self, key: str, data: Content, mode: "PutMode", owner: str | None = None) -> Head:
        """Store an object. A failed condition may be the work of this call's own first attempt."""
        size, labels = size_of(data), {_OWNER: owner} if owner else {}
        if kind := mimetypes.guess_type(key)[0]:
            labels["Content-Type"] = kind
        mode = mode if size <= MAX_CONDITIONAL_BYTES else "overwrite"

        def send(store: "ObjectStore") -> Any:
            source = data if isinstance(data, Path) else iter(data)
            return store.put(key, source, attributes=labels, mode=mode)

        stored = self._request(send, key, upload=size)
        return Head(Entry(size, _tag(stored)), _condition(stored), owner, 0.0)

    def delete(self, keys: Sequence[str]) -> None:
        try:
            self._request(lambda store: store.delete(list(keys)), keys[0], upload=0)
        except FileNotFoundError:  # Only some providers mind, and they may stop there.
            for key in keys if len(keys) > 1 else ():
                self.delete([key])

    def read_only(self, reason: str) -> ReadOnlyError:
        return ReadOnlyError(
            f"{self.url} is read-only: {reason}. It can still be read. To add to it, get write "
            "access, or work in a copy of the database. For a report, give --out."
        )

    def _entries(self, objects: Sequence["ObjectMeta"]) -> dict[str, Entry]:
        return {meta["path"]: Entry(meta["size"], _tag(meta)) for meta in objects}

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
        self, send: Callable[["ObjectStore"], Value], key: str = "", upload: int | None = None
    ) -> Value:
        """Call `send`. `upload` is the size of a write, and None for a read."""
        from obstore.exceptions import BaseError

        if _first_user() != os.getpid():  # obstore's threads stayed behind, so it would hang.
            raise UsageError(
                f"This process was forked from one that had used a remote database, so it cannot "
                f"reach {self.url}. Start it by 'spawn', as with multiprocessing_context='spawn'."
            )
        if upload is not None and self.is_on_web:
            raise self.read_only("it is on a web server")
        for attempt in range(ATTEMPTS):
            try:
                return send(self._store(upload))
            except FcdbError:
                raise
            except (BaseError, OSError, ValueError, NotImplementedError) as error:
                kind, text = type(error).__name__, str(error)
            if fault := self._refusal(kind, text, key, is_write=upload is not None):
                raise fault
            if int(_find(r"after (\d+) retries", text) or 0) >= providers.MAX_RETRIES:
                break
            time.sleep(0.02 * 2**attempt)
        raise UnreadableError(
            f"{self.url} cannot be reached ({_cause(text)}). Check the network, and any endpoint "
            "that you have set, then run the same command again. What was committed is safe."
        )

    def _refusal(self, kind: str, text: str, key: str, is_write: bool) -> Exception | None:
        """Return the error for a failure that another attempt would not cure."""
        code, status, url = _find(r"<Code>(\w+)</Code>", text), _status(text), self.url
        if code in _NO_BUCKET or (not key and status == "404"):
            return UnreadableError(
                f"The bucket of {url} does not exist. Check its name and the endpoint, or create "
                "it: fcdb makes no buckets."
            )
        if kind in ("AlreadyExistsError", "PreconditionError"):
            return FileExistsError(errno.EEXIST, "It has been written by another", f"{url}/{key}")
        if name := _find(r'(?s)Path "(.*?)"(?: contained|:)', text):
            return UnreadableError(
                f"{url} cannot be listed, because of the object {name!r}. Its name has a control "
                "character, or a part that is empty, . or .., so rename it with another tool."
            )
        if kind == "FileNotFoundError":
            return FileNotFoundError(errno.ENOENT, "No such file", f"{url}/{key}")
        if re.search(r"Range request not supported|non-partial", text):
            return NoRangesError(f"The server of {url} does not answer range requests.")
        if status in ("401", "403") or _BAD_CREDENTIALS.fullmatch(code):
            if is_write and status == "403" and not _BAD_CREDENTIALS.fullmatch(code):
                return self.read_only("these credentials may not write to it")
            return UnreadableError(
                f"Access to {url} was refused ({code or f'HTTP {status}'}). "
                f"Check {providers.credentials_help(url)}."
            )
        if "redirect without LOCATION" in text or code == "AuthorizationHeaderMalformed":
            return UnreadableError(f"The bucket of {url} is in another region. Set AWS_REGION.")
        if kind == "ValueError" or _NO_CREDENTIALS.search(text.replace(key, "")):
            return UnreadableError(
                f"No usable credentials were found for {url}. "
                f"Check the URL, and {providers.credentials_help(url)}."
            )
        if status == "501":
            return self.read_only("its server lacks the conditional writes that keep data safe")
        return None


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


def _find(pattern: str, text: str) -> str:
    return found[1] if (found := re.search(pattern, text)) else ""


def _status(text: str) -> str:
    return _find(r"status(?: code)?: (\d{3})", text)


def _cause(text: str) -> str:
    if status := _status(text):
        return f"HTTP {status} {_find(r'<Code>([A-Za-z]+)</Code>', text)}".strip()
    causes = (cause for sign, cause in _CAUSES.items() if re.search(sign, text, re.IGNORECASE))
    return next(causes, "the connection failed")
