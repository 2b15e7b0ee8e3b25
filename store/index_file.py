"""Maintaining the index file, which lists a database's files for web servers and buckets."""

import warnings
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path

from fcdb.errors import StoreError, spelled
from fcdb.store.files import LENSES, files_under, names_in, replace_file, writing
from fcdb.store.folder import REPORT, experiment_names, is_experiment
from fcdb.store.locations import Location
from fcdb.store.remote.client import Entry
from fcdb.store.remote.outages import in_parallel
from fcdb.store.remote.path import RemotePath
from fcdb.store.remote.snapshot import COMMIT_KEY, INDEX, UNTIL, Indexed, decode_index, encode_index

_ATTEMPTS = 8
# The Hugging Face hub refuses a commit that puts more files and folders than this in one folder.
HUB_FOLDER_ENTRIES = 10_000


def write_index(root: Location) -> Location:
    """Write the index that lists the files of every experiment and lens, and return its path.

    fcdb keeps it current from then on.
    """
    if isinstance(root, RemotePath):
        keys = _update_in_bucket(root, {*experiment_names(root), LENSES}, keep_others=False)
    else:
        keys = _update_on_disk(root)
    _warn_of_hub_limit(_crowded_folders(keys))
    return root / INDEX


def refresh_index(root: Location) -> None:
    """Update a database's index file, ignoring any failure to read or write.

    A local database is indexed only if it has an index already.
    """
    with suppress(StoreError, OSError):  # It only mirrors the files.
        if isinstance(root, Path):
            if (root / INDEX).exists():
                before = _indexed_keys(root)
                crowded = _crowded_folders(_update_on_disk(root))
                if crowded and not _crowded_folders(before):
                    _warn_of_hub_limit(crowded)
        elif changed := set(root.files.changed):
            _update_in_bucket(root, changed, keep_others=True)
            root.files.changed -= changed


def _indexed_keys(root: Path) -> list[str]:
    with suppress(FileNotFoundError, ValueError):
        return list(decode_index((root / INDEX).read_bytes()))
    return []


def _crowded_folders(keys: Iterable[str]) -> dict[str, int]:
    """Return the number of entries in each folder that has more than the hub allows.

    >>> _crowded_folders(f"hidden/c/{shard}/0" for shard in range(10_001))
    {'hidden/c': 10001}
    """
    entries: set[str] = set()
    for key in keys:
        while key and key not in entries:
            entries.add(key)
            key = key.rpartition("/")[0]
    counts = Counter(entry.rpartition("/")[0] for entry in entries)
    return {folder: n for folder, n in sorted(counts.items()) if n > HUB_FOLDER_ENTRIES}


def _warn_of_hub_limit(crowded: dict[str, int]) -> None:
    if not crowded:
        return
    folder, n_entries = max(crowded.items(), key=lambda item: item[1])
    if folder.split("/")[1:2] == ["results"]:
        remedy = "index a copy that lacks this folder"
    else:
        factor = -(-n_entries // HUB_FOLDER_ENTRIES)
        remedy = f"ingest it again with at least {factor} times the `--partition-tokens`"
        remedy = spelled(remedy)
    warnings.warn(
        f"The Hugging Face hub will refuse this database: {folder} has {n_entries:,} entries, and "
        f"the hub allows {HUB_FOLDER_ENTRIES:,} in a folder. To publish it there, {remedy}. "
        "Buckets and other web servers have no such limit.",
        stacklevel=2,
    )


def _update_on_disk(root: Path) -> list[str]:
    """Write a local database's index if it has changed, and return the indexed files' paths."""
    names = [*experiment_names(root), LENSES]
    files = dict(file for name in names for file in _on_disk(root, name).items())
    content = encode_index(files)
    if not (root / INDEX).exists() or (root / INDEX).read_bytes() != content:
        with writing(root, "Index a copy of the database."):
            replace_file(root / INDEX, content)
    return list(files)


def _on_disk(root: Path, name: str) -> dict[str, Indexed]:
    files = {}
    for key in (f"{name}/{within}" for within in files_under(root / name)):
        found = (root / key).stat()
        content = (root / key).read_bytes() if COMMIT_KEY.fullmatch(key) else None
        files[key] = Indexed(Entry(found.st_size, str(found.st_mtime_ns)), content)
    return files


def _update_in_bucket(root: RemotePath, names: set[str], keep_others: bool) -> list[str]:
    """Re-index the top-level folders `names`, and return the keys of all indexed files.

    The entries of other folders stay only with `keep_others`. The update is retried if another
    writer interferes.
    """
    files = root.files
    for _ in range(_ATTEMPTS):
        old, head = {}, None
        with suppress(FileNotFoundError, ValueError):
            data, head = files.client.get(INDEX)
            old = decode_index(data)
        if keep_others:  # Some may have been uploaded by another tool.
            names = names | (_folders_in(root) - {key.partition("/")[0] for key in old})
        indexed = [name for name in names if name == LENSES or is_experiment(root / name)]
        new = {k: file for k, file in old.items() if keep_others and k.split("/")[0] not in names}
        for of_folder in in_parallel(partial(_in_bucket, root, old), indexed):
            new |= of_folder
        with suppress(FileExistsError):
            if new != old:
                mode = head.condition if head else "create"
                stored = files.client.put(INDEX, [encode_index(new)], mode)
                files.snapshot.note((INDEX,), stored.entry)
            return list(new)
    raise StoreError(f"Other writers kept changing {root / INDEX}. Run `fcdb index` again.")


def _folders_in(root: RemotePath) -> set[str]:
    return {name for name in names_in(root) if name != REPORT and not (root / name).is_file()}


def _in_bucket(root: RemotePath, old: dict[str, Indexed], name: str) -> dict[str, Indexed]:
    listed = {
        "/".join((name, *parts)): entry
        for parts, entry in root.files.walk((name,)).items()
        if not any(part[0] == "." and not part.startswith(UNTIL) for part in parts)
    }

    def with_content(key: str) -> Indexed:
        whole = [(0, listed[key].size)]
        [content] = root.files.read_ranges((root / key).parts, listed[key], whole)
        return Indexed(listed[key], content)

    kept = {key: file for key, file in old.items() if listed.get(key) == file.entry}
    commits = [
        key for key in listed.keys() - kept if COMMIT_KEY.fullmatch(key) and listed[key].size
    ]
    read = dict(zip(commits, in_parallel(with_content, commits), strict=True))
    return {key: Indexed(entry, None) for key, entry in listed.items()} | kept | read
