"""Keeping up the index, by which a database opens from a web server, and quickly from a bucket."""

from contextlib import suppress
from functools import partial
from pathlib import Path

from fcdb.errors import StoreError
from fcdb.store.files import files_under, names_in, replace_file, writing
from fcdb.store.folder import LENSES, REPORT, experiment_names, is_experiment
from fcdb.store.locations import Location
from fcdb.store.remote.client import Entry
from fcdb.store.remote.files import in_parallel
from fcdb.store.remote.index import COMMIT_KEY, INDEX, Indexed, decode_index, encode_index
from fcdb.store.remote.path import RemotePath
from fcdb.store.remote.snapshot import UNTIL

_ATTEMPTS = 8


def write_index(root: Location) -> Location:
    """Index every experiment and lens, and return the file. fcdb keeps it current from then on."""
    names = [*experiment_names(root), LENSES]
    if isinstance(root, RemotePath):
        _update_in_bucket(root, set(names), keep_others=False)
        return root / INDEX
    files = (file for name in names for file in _on_disk(root, name).items())
    content = encode_index(dict(files))
    if not (root / INDEX).exists() or (root / INDEX).read_bytes() != content:
        with writing(root, "Index a copy of the database."):
            replace_file(root / INDEX, content)
    return root / INDEX


def refresh_index(root: Location) -> None:
    """Bring the index up to date. A disk has one only if it was asked for."""
    with suppress(StoreError, OSError):  # It only mirrors the files.
        if isinstance(root, Path):
            if (root / INDEX).exists():
                write_index(root)
        elif changed := set(root.files.changed):
            _update_in_bucket(root, changed, keep_others=True)
            root.files.changed -= changed


def _on_disk(root: Path, name: str) -> dict[str, Indexed]:
    files = {}
    for key in (f"{name}/{within}" for within in files_under(root / name)):
        found = (root / key).stat()
        content = (root / key).read_bytes() if COMMIT_KEY.fullmatch(key) else None
        files[key] = Indexed(Entry(found.st_size, str(found.st_mtime_ns)), content)
    return files


def _update_in_bucket(root: RemotePath, names: set[str], keep_others: bool) -> None:
    """Index these folders again. Writers of other experiments may be doing the same."""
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
            return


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
