"""Keeping a user's saved table apart from a table of fcdb's that has the same name.

The user's keeps its name until fcdb's is beside it, and is then `user_NAME`, as a column would be.
"""

import warnings
from collections.abc import Collection, Iterator
from itertools import count
from pathlib import Path

from fcdb.store.files import replace_file, require_inside
from fcdb.store.folder import ExperimentFolder
from fcdb.store.locations import Location
from fcdb.store.result_files import result_file, saved_metadata

PREFIX = "user_"


def move_saved_table(folder: ExperimentFolder, table: str) -> None:
    """Rename the user's table of this name, if there is one. The caller holds the lock."""
    if saved_metadata(saved := result_file(folder, table)) is None:
        return
    for name in _other_names(table):
        moved = result_file(folder, name)
        # An equal file is left by an interrupted move in a bucket, or by an earlier copy.
        if not moved.exists() or moved.read_bytes() == saved.read_bytes():
            break
    require_inside(moved, folder.path)
    if isinstance(saved, Path) and isinstance(moved, Path):
        moved.parent.mkdir(exist_ok=True)
        saved.replace(moved)
    else:
        replace_file(moved, saved.read_bytes())
        saved.unlink()
    warnings.warn(
        f"fcdb now has a table {table!r} of its own in {folder.name!r}. Yours is kept as the "
        f"table {name!r}.",
        stacklevel=1,
    )


def rename_saved_views(experiments: Collection[dict[str, list[Location]]]) -> None:
    """Change the keys of each experiment's files by table, so that no view has both kinds."""
    computed = {table for of in experiments for table, files in of.items() if not _is_saved(files)}
    for tables in experiments:
        for table in [t for t, files in tables.items() if t in computed and _is_saved(files)]:
            name = next(name for name in _other_names(table) if name not in {*tables, *computed})
            tables[name] = tables.pop(table)


def _other_names(table: str) -> Iterator[str]:
    return (PREFIX + table + "_" * n for n in count())


def _is_saved(files: list[Location]) -> bool:
    return all(file.name == "all.parquet" and saved_metadata(file) is not None for file in files)
