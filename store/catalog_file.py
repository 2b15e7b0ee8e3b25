"""Writing `catalog.duckdb`, which gives other DuckDB clients the views without any local path."""

import hashlib
import time
import uuid
import warnings
from contextlib import suppress
from pathlib import Path

import duckdb

from fcdb.store import sandbox
from fcdb.store.files import atomic_write, local_folder, replace_file
from fcdb.store.folder import CATALOG, experiment_folders
from fcdb.store.index_file import refresh_index
from fcdb.store.locations import Location
from fcdb.store.locks import locked, named_lock
from fcdb.store.sql_views import NO_DOWNLOADS, Views, create_views, sql_text, survey

_STAMP = ".catalog-digest"
# In the stamp, this begins the digest of a single view.
_VIEW = "view:"
# It stands for the name of the catalog's own schema, until that is known.
_NO_IDENTITY = "fcdb_" + "0" * 32
_IDENTITY = "SELECT schema_name FROM duckdb_schemas() WHERE starts_with(schema_name, 'fcdb_')"
# DuckDB otherwise writes a file that only its own release and later ones can open.
_OLDEST_READER = {"storage_compatibility_version": "v1.3.0"}
_NAME_THE_FOLDER = (
    "This catalog cannot tell where its files are. Open it directly, or run "
    "SET VARIABLE fcdb_folder = ''/the/folder/that/holds/it''."
)
# A view cannot ask for the path of the file that holds it. But DuckDB spills to a folder that is
# named after the file that it opened, so that setting gives the path, unless the file is attached.
# Its `.tmp` goes before the path's first question mark, if there is one.
_OPENED = r"regexp_replace(current_setting('temp_directory'), '^([^?]*)[.]tmp[?]', '\1?')"
_FOLDER = rf"""coalesce(
    rtrim(getvariable('fcdb_folder')::VARCHAR, '/') || '/',
    CASE WHEN parse_filename({_OPENED}) LIKE '{CATALOG}%'
         THEN regexp_replace({_OPENED}, '[^/\\]*$', '') END,
    error('{_NAME_THE_FOLDER}'))"""


def refresh_catalog(database: Location, *, after_writing: bool = True) -> None:
    """Rewrite `catalog.duckdb` if its views have changed, or delete it if no experiment is left.

    If `after_writing` is true, also refresh the database's index file. A remote database has only
    the index, since the catalog's views read local files. A failure to write the catalog is
    ignored.
    """
    if sandbox.is_on():
        return
    if after_writing:  # It looks at every file, which is too slow for each opening.
        refresh_index(database)
    # DuckDB would read a backslash as a slash, and so open another path.
    if (root := local_folder(database)) is None or "\\" in str(root):
        return
    found = survey(root)
    catalog, stamp = root / CATALOG, root / _STAMP
    # The catalog only mirrors the files, so a read-only database still opens.
    with suppress(OSError, duckdb.Error):
        if found.tables:
            guard = _reads_own_folder(_NO_IDENTITY)
            selects = Views(found, root, _FOLDER, open_ended=True, guard=guard).selects()
            wanted = _digest(repr(selects).encode())
            if not catalog.exists() or wanted not in _stamped(stamp):
                with locked(named_lock(root, CATALOG), wait=True):
                    _write(selects, root, wanted)
        elif _stamped(stamp) and not experiment_folders(root):
            with locked(named_lock(root, CATALOG), wait=True):
                _set_aside_if_edited(catalog, _stamped(stamp))
                catalog.unlink(missing_ok=True)
                stamp.unlink()


def _write(selects: dict[str, str], root: Path, wanted: str) -> None:
    catalog, stamp = root / CATALOG, root / _STAMP
    # A copy of the database must get an identity of its own, so the digests include the path.
    digests = {
        name: _VIEW + _digest(repr([root, duckdb.__version__, name, select]).encode())
        for name, select in selects.items()
    }
    with atomic_write(catalog) as draft:
        kept = _copy_if_extensible(catalog, _stamped(stamp), set(digests.values()), draft)
        with duckdb.connect(draft, config=NO_DOWNLOADS | _OLDEST_READER) as connection:
            connection.execute(f"SET VARIABLE fcdb_folder = {sql_text(str(root))}")
            if kept:
                [(identity,)] = connection.execute(_IDENTITY).fetchall()
            else:
                identity = f"fcdb_{uuid.uuid4().hex}"
                connection.execute(f"CREATE SCHEMA {identity}")
            due = {
                name: select.replace(_NO_IDENTITY, identity)
                for name, select in selects.items()
                if digests[name] not in kept
            }
            create_views(connection, due)
        written = _digest(draft.read_bytes())
        _set_aside_if_edited(catalog, _stamped(stamp))
        # A crash here leaves either file, and both are fcdb's own.
        earlier = _digest(catalog.read_bytes()) if catalog.exists() else ""
        replace_file(stamp, f"{written} {earlier}".encode())
    replace_file(stamp, " ".join([wanted, written, *digests.values()]).encode())


def _copy_if_extensible(
    catalog: Path, own_digests: list[str], wanted: set[str], draft: Path
) -> set[str]:
    """Copy the catalog to `draft` if it is as fcdb wrote it, and all of its views are `wanted`.

    Return the digests of the views in the copy, or none if it was not copied. Creating a view takes
    DuckDB a few milliseconds, and most rewrites only add one or two.
    """
    held = {digest for digest in own_digests if digest.startswith(_VIEW)}
    if not held or not held <= wanted or not catalog.is_file():
        return set()
    if _digest(contents := catalog.read_bytes()) not in own_digests:
        return set()
    draft.write_bytes(contents)
    return held


def _reads_own_folder(identity: str) -> str:
    """Return a SQL condition that raises an error if this catalog would read another's files.

    That can happen when several fcdb catalogs are attached, since they share the variable
    `fcdb_folder`. `identity` is the name of an empty schema that identifies this catalog among
    them.
    """
    return f"""(
        SELECT CASE
            WHEN count(*) = 1
              OR bool_and(path = {_FOLDER} || parse_filename(path))
                 FILTER (schema_name = '{identity}')
            THEN true
            ELSE error('Several fcdb catalogs are open, and fcdb_folder is not this one''s. Run '
                       || 'SET VARIABLE fcdb_folder = ''/the/full/path/of/its/folder''.')
        END
        FROM duckdb_databases() JOIN duckdb_schemas() USING (database_name)
        WHERE regexp_full_match(schema_name, 'fcdb_[0-9a-f]{{32}}')
    )"""


def _stamped(stamp: Path) -> list[str]:
    """Return the digests in the file `stamp`, or an empty list if it does not exist.

    They identify the views and the catalog file that fcdb last wrote.
    """
    return stamp.read_text("ascii", "replace").split() if stamp.is_file() else []


def _set_aside_if_edited(catalog: Path, own_digests: list[str]) -> None:
    """Rename the catalog, with a warning, if a user has changed it, so that it is not overwritten.

    It counts as changed if it has a write-ahead log, or if its digest is not in `own_digests`.
    """
    log = catalog.with_name(f"{CATALOG}.wal")
    if catalog.exists() and (log.exists() or _digest(catalog.read_bytes()) not in own_digests):
        kept = catalog.with_name(f"{CATALOG}.edited-{time.time_ns()}.duckdb")
        catalog.rename(kept)
        if log.exists():
            log.rename(f"{kept}.wal")
        warnings.warn(f"{CATALOG} had been edited, and is kept as {kept}.", stacklevel=2)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
