"""What a remote database holds, as one call of the API sees it.

The store asks about files thousands of times in a call, so each part of the database is listed
once, when it is first needed. This process's own writes are added to the listings.
"""

import hashlib
import re
import time
from collections import defaultdict
from collections.abc import Collection, Mapping
from contextlib import suppress
from threading import Lock, RLock
from typing import NamedTuple, TypeAlias

import pyarrow as pa
import pyarrow.parquet as pq

from fcdb.errors import DamagedError, NotFoundError
from fcdb.store.remote.cache import Cache
from fcdb.store.remote.client import Client, Entry

INDEX = "catalog.duckdb.index"
COMMIT_KEY = re.compile(r"[^/]+/commits/\d+\.json")
_MAX_DEPTH = 32
_SCHEMA = pa.schema(
    {"key": pa.string(), "size": pa.int64(), "version": pa.string(), "content": pa.binary()}
)


class Indexed(NamedTuple):
    """A file's size and version in the index file, and its contents if it is a commit."""

    entry: Entry
    content: bytes | None


def encode_index(files: Mapping[str, Indexed]) -> bytes:
    rows = [
        {"key": key, **entry._asdict(), "content": content}
        for key, (entry, content) in sorted(files.items())
    ]
    table, sink = pa.Table.from_pylist(rows, _SCHEMA), pa.BufferOutputStream()
    pq.write_table(table, sink, compression="zstd", use_dictionary=False, write_page_checksum=True)
    return bytes(sink.getvalue())


def decode_index(data: bytes) -> dict[str, Indexed]:
    """Parse the bytes of the index file into a dict by each file's path in the database.

    Unsafe paths are left out. Raise ValueError if the index is damaged.
    """
    try:
        file = pq.ParquetFile(pa.BufferReader(data), page_checksum_verification=True)
        table = file.read(_SCHEMA.names, use_threads=False).cast(_SCHEMA)
    except (OSError, pa.ArrowException) as error:
        raise ValueError(str(error)) from error
    if any(table[name].null_count for name in ("key", "size", "version")):
        raise ValueError("a row lacks its key, size or version")
    return {
        key: Indexed(Entry(size, version), content)
        for key, size, version, content in zip(*table.to_pydict().values(), strict=True)
        if _is_safe(key)
    }


def _is_safe(key: str) -> bool:
    """Return whether a path from an untrusted index is valid and stays inside the database."""
    parts = key.split("/")
    return key.isprintable() and len(parts) <= _MAX_DEPTH and not {"", ".", ".."} & {*parts}


Parts = tuple[str, ...]
Tree: TypeAlias = "dict[str, Entry | Tree]"

# A folder that holds `.until-NAME` does not exist until it holds NAME too.
UNTIL = ".until-"
MANIFEST, ARRAYS = "manifest.json", "activations.zarr"
# For how long an experiment is trusted to be the same one. Making another takes longer.
TRUSTED_SECONDS = 2.0


class Snapshot:
    """Cached listings of a remote database, each made when one API call first needs it."""

    def __init__(self, client: Client, cache: Cache, leased: Collection[str]) -> None:
        self.client, self.cache, self._leased = client, cache, leased
        self._trees: dict[Parts, Tree] = {}
        self._listed_at: dict[Parts, float] = {}
        self._heads: dict[Parts, Entry | None] = {}
        self._locks = defaultdict[Parts, RLock](RLock)
        self._index: dict[str, Indexed] | None = None
        self._index_lock = Lock()

    def children(self, folder: Parts, *, with_unfinished: bool = False) -> Tree:
        """Return a folder's files and subfolders by name. Some subfolders may be empty.

        A folder that is half written or half deleted appears empty, unless `with_unfinished`.
        """
        scope = self._scope(folder)
        tree = self._tree(scope)
        for name in folder[len(scope) :]:
            child = None if _is_unfinished(tree) else tree.get(name)
            tree = child if isinstance(child, dict) else {}
        return {} if _is_unfinished(tree) and not with_unfinished else tree

    def has_files(self, folder: Parts, *, with_unfinished: bool = False) -> bool:
        """Return whether a folder exists. An empty one does not, though ADLS Gen2 lists it."""
        children = dict(self.children(folder, with_unfinished=with_unfinished))
        return any(isinstance(child, Entry) for child in children.values()) or any(
            self.has_files((*folder, name), with_unfinished=True) for name in children
        )

    def names(self, folder: Parts) -> list[str]:
        children = list(self.children(folder).items())
        return [name for name, c in children if isinstance(c, Entry) or not _is_unfinished(c)]

    def listed(self, file: Parts) -> Entry | None:
        """Return a file's size and version as its folder's listing gives them, or None."""
        found = self.children(file[:-1]).get("".join(file[-1:]))
        return found if isinstance(found, Entry) else None

    def knows(self, file: Parts) -> bool:
        """Return whether a file is in a listing that has been made already."""
        return self._scope(file[:-1]) in self._trees and self.listed(file) is not None

    def entry(self, file: Parts) -> Entry | None:
        """Return a file's size and version, or None if there is no such file."""
        if not self.client.is_on_web and (known := self._heads.get(file)):
            return known
        listed = self.listed(file)
        if self.client.is_on_web and listed:
            # The server and the index can each be behind, and a server's tags can be coarse.
            served = listed if self.indexed_content(file, listed) else self._head(file)
            return served and Entry(served.size, f"{listed.version} {served.version}")
        if listed is None and ARRAYS in file[1:2] and "c" in file:
            return self._head(file)  # Its commit may be newer than the listing of its array.
        return listed

    def indexed_content(self, file: Parts, listed: Entry | None) -> bytes | None:
        """Return a commit file's contents from the index, or None if the index lacks that version.

        `listed` is the file's size and version in its folder's listing.
        """
        if file[1:2] != ("commits",) or not listed:
            return None
        entry, content = self.index().get("/".join(file), (None, None))
        # An index that was made on a disk knows no ETag, but on S3 that is the MD5.
        is_same = content and hashlib.md5(content, usedforsecurity=False).hexdigest() == listed[1]
        return content if entry == listed or is_same else None

    def index(self) -> dict[str, Indexed]:
        with self._index_lock:
            if self._index is None:
                self._index = self._fetch_index()
            return self._index

    def note(self, file: Parts, entry: Entry | None) -> None:
        """Update the cached listings after this process has stored or deleted `file`.

        `entry` is the file's new size and version, or None if it was deleted.
        """
        self._heads[file] = entry
        for depth in range(len(self._scope(file[:-1])) + 1):
            scope = file[:depth]
            with self._locks[scope]:  # A listing that is under way may have missed it.
                if (tree := self._trees.get(scope)) is None:
                    continue
                if scope == self._scope(file[:-1]):
                    _set_entry(tree, file[depth:], entry)
                elif entry:
                    tree.setdefault(file[depth], {})

    def forget(self, *folder: str) -> None:
        """Discard the cached listings at and below a folder, such as an experiment."""
        for known in (self._trees, self._heads):
            for parts in [parts for parts in list(known) if parts[: len(folder)] == folder]:
                known.pop(parts, None)

    def notice_replacement(self, name: str) -> bool:
        """Drop an experiment's cached listings if its manifest has changed, and return whether so.

        The server is asked at most once in `TRUSTED_SECONDS`, and not while this process holds the
        experiment's lease.
        """
        with self._locks[name,]:
            known, now = self._trees.get((name,), {}).get(MANIFEST), time.monotonic()
            if not known or name in self._leased or now < self._listed_at[name,] + TRUSTED_SECONDS:
                return False
            head = self.client.head(f"{name}/{MANIFEST}")
            self._listed_at[name,] = now
            if is_replaced := not head or head.entry != known:
                self.forget(name)
            return is_replaced

    def _scope(self, folder: Parts) -> Parts:
        """Return the ancestor of `folder`, or `folder` itself, whose cached listing includes it."""
        return () if self.client.is_on_web else folder[: 3 if ARRAYS in folder[1:2] else 2]

    def _tree(self, scope: Parts) -> Tree:
        if (tree := self._trees.get(scope)) is not None:
            return tree
        exists = len(scope) < 2 or scope[1] in self.children(scope[:1])
        with self._locks[scope]:
            if (tree := self._trees.get(scope)) is None:
                self._listed_at[scope] = time.monotonic()
                tree = self._trees[scope] = self._list(scope) if exists else {}
        # Another experiment's commits must not be joined to this one's plan.
        if len(scope) > 1 and exists and self.notice_replacement(scope[0]):
            raise NotFoundError(
                f"Experiment {scope[0]!r} has been removed or made again while it was being read. "
                "Select it again."
            )
        return tree

    def _list(self, scope: Parts) -> Tree:
        if self.client.is_on_web:
            return _as_tree({key: file.entry for key, file in self.index().items()}, 0)
        if len(scope) > 1 and scope[-1] != ARRAYS:
            return _as_tree(self.client.list_all("/".join(scope)), len(scope))
        files, folders = self.client.list_folder("/".join(scope))
        return _as_tree(files, len(scope)) | {key.rpartition("/")[2]: {} for key in folders}

    def _head(self, file: Parts) -> Entry | None:
        if (entry := self._heads.get(file)) is None:
            head = self.client.head("/".join(file))
            entry = self._heads[file] = head and head.entry
        return entry

    def _fetch_index(self) -> dict[str, Indexed]:
        url = f"{self.client.url}/{INDEX}"
        if not self.client.is_on_web:
            with suppress(FileNotFoundError, ValueError):
                listed = self.listed((INDEX,))
                if listed and (data := self.cache.get(url, listed)) is None:
                    data, head = self.client.get(INDEX)
                    self.cache.put(url, head.entry, data)
                return decode_index(data) if listed and data else {}
            return {}
        remedy = "Run `fcdb index` on the database, and upload that file with the others."
        try:
            return decode_index(self.client.get(INDEX)[0])
        except FileNotFoundError:
            raise NotFoundError(
                f"There is no {url}, and a web server cannot be listed. Check the URL. {remedy}"
            ) from None
        except ValueError as error:
            raise DamagedError(f"{url} is damaged ({error}). {remedy}") from error


def is_unfinished(keys: Collection[str]) -> bool:
    """Return whether a folder is half written or half deleted, given its files' names in `keys`.

    That is so if it has a marker `.until-NAME` but no file NAME.
    """
    return any(key.startswith(UNTIL) and key.removeprefix(UNTIL) not in keys for key in keys)


def _is_unfinished(tree: Tree) -> bool:
    marker = tree.get(UNTIL)
    return isinstance(marker, Entry) and marker.version not in tree


def _as_tree(files: Mapping[str, Entry], depth: int) -> Tree:
    tree: Tree = {}
    for key, entry in sorted(files.items()):
        if parts := tuple(key.split("/")[depth:]):  # Some tools store a folder as an object.
            _set_entry(tree, parts, entry)
    return tree


def _set_entry(tree: Tree, parts: Parts, entry: Entry | None) -> None:
    if len(parts) == 1 and parts[0].startswith(UNTIL):  # Under one name, it is quick to find.
        parts, entry = (UNTIL,), entry and Entry(0, parts[0].removeprefix(UNTIL))
    child = entry if len(parts) == 1 else tree.get(parts[0])
    if len(parts) > 1:
        child = child if isinstance(child, dict) else {}
        _set_entry(child, parts[1:], entry)
    if child:
        tree[parts[0]] = child
    else:
        tree.pop(parts[0], None)
