"""Storing an annotation: new versions of the plan's tables, and the values that it replaced.

The files go in a new folder, and replacing the manifest commits them all at once.
"""

import secrets
import tempfile
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fcdb.store.annotations.cells import Cells
from fcdb.store.annotations.changes import Change, find_changes
from fcdb.store.catalog_file import refresh_catalog
from fcdb.store.files import all_files_under
from fcdb.store.folder import ANNOTATIONS, REPLACED_LABELS, ExperimentFolder
from fcdb.store.locations import Location
from fcdb.store.manifest import ANNOTATION_ID, Annotation
from fcdb.store.parquet import read_row_groups, schema, table_writer, write_table
from fcdb.store.plan import as_lists, columns_of
from fcdb.store.remote.snapshot import MANIFEST
from fcdb.store.storage import blocks_of

HISTORY = schema("""
    annotation:int replaced_at:text query_id:text run:text position:int
    column_name:text old_value:text new_value:text
""")


def annotate(
    folder: ExperimentFolder, labels: pa.Table, correctable: Collection[str], *, replace: bool
) -> tuple[Cells, list[Change]]:
    """Store the labels that are new, and return the cells that they are for and what changed.

    The arguments are those of `find_changes`.
    """
    with folder.lock():
        folder = folder.sibling(folder.name)  # Its manifest may have changed before the lock.
        cells = Cells.keyed_by(folder, labels.column_names)
        changes = find_changes(cells, labels, correctable, replace=replace)
        if due := [change for change in changes if len(change.cells)]:
            # What this annotation supersedes stays until the next, for those who are reading it.
            folder.storage.delete(list(unused_files(folder)))
            _commit(cells, due)
    refresh_catalog(folder.root)
    return cells, changes


def unused_files(folder: ExperimentFolder) -> dict[str, int]:
    """Return the sizes of the annotations' superseded and uncommitted files, by their keys."""
    in_use = {f"{file.parent.name}/{file.name}" for file in folder.annotation_files()}
    return {
        f"{ANNOTATIONS}/{key}": size
        for key, size in all_files_under(folder.path / ANNOTATIONS).items()
        if key not in in_use and _is_ours(*key.partition("/")[::2])
    }


def _is_ours(annotation: str, name: str) -> bool:
    is_table = name.lstrip("0123456789") in ("-queries.parquet", "-runs.parquet")
    return bool(ANNOTATION_ID.fullmatch(annotation)) and (is_table or name == REPLACED_LABELS)


def _commit(cells: Cells, changes: Sequence[Change]) -> None:
    folder, manifest = cells.folder, cells.folder.manifest
    number = len(manifest.annotations) + 1
    # In a bucket, a paused writer's files can then never be taken for its successor's.
    annotation_id, tables = f"{number:04d}-{secrets.token_hex(4)}", []
    with tempfile.TemporaryDirectory(prefix="fcdb-") as local:
        draft = Path(local, "table.parquet")
        for name in _write_tables(cells, changes, draft):
            folder.storage.put(f"{ANNOTATIONS}/{annotation_id}/{name}.parquet", blocks_of(draft))
            tables.append(name)
        write_table(draft, pa.concat_tables(_history(cells, c, number) for c in changes))
        folder.storage.put(f"{ANNOTATIONS}/{annotation_id}/{REPLACED_LABELS}", blocks_of(draft))
    annotation = Annotation(annotation_id, tables, [change.column.lower() for change in changes])
    annotated = replace(manifest, annotations=(*manifest.annotations, annotation))
    folder.storage.put(MANIFEST, [annotated.to_json()])


def _write_tables(cells: Cells, changes: Sequence[Change], draft: Path) -> Iterator[str]:
    """Write each table of the plan that changes to `draft` in turn, and yield its name."""
    columns = {}
    for change in changes:
        is_changed = np.zeros(cells.firsts[-1], bool)
        is_changed[change.cells] = True
        stored = cells.values(change.column, change.new.type)
        columns[change] = pc.replace_with_mask(stored, is_changed, change.new)
    stop = 0
    parts = cells.folder.plan_parts()
    for part, file, keys in zip(parts, cells.files, cells.keys_by_file, strict=True):
        start, stop = stop, stop + len(keys)
        firsts = cells.firsts[start : stop + 1]
        own = {}
        for change, values in columns.items():
            if np.ptp(np.searchsorted(change.cells, firsts[[0, -1]])):
                flat = values[firsts[0] : firsts[-1]]
                is_listed = cells.level == "tokens"
                name = cells.stored_name(change.column)
                own[name] = as_lists(flat, np.diff(firsts)) if is_listed else flat
        if own:
            _write_with(file, own, draft)
            yield f"{part.name}-{cells.table}"


def _write_with(file: Location, columns: dict[str, pa.Array], draft: Path) -> None:
    """Copy a table with these columns replaced or added. Readers rely on its row groups."""
    types = columns_of(file) | {name: cells.type for name, cells in columns.items()}
    first = 0
    with table_writer(draft, pa.schema(types)) as writer:
        for rows in read_row_groups(file):
            own = {name: cells[first : first + len(rows)] for name, cells in columns.items()}
            cells = [own[name] if name in own else rows[name] for name in types]
            writer.write_table(pa.table(cells, schema=writer.schema))
            first += len(rows)


def _history(cells: Cells, change: Change, number: int) -> pa.Table:
    is_replaced = change.old.is_valid()
    keys = cells.keys_of(change.cells[np.asarray(is_replaced)])
    same = {
        "annotation": number,
        "replaced_at": datetime.now(UTC).isoformat(timespec="seconds"),
        "column_name": change.column,
    }
    columns = {name: keys[name] for name in keys.column_names} | {
        "old_value": change.old.filter(is_replaced).cast(pa.string()),
        "new_value": change.new.filter(is_replaced).cast(pa.string()),
    }
    for field in (field for field in HISTORY if field.name not in columns):
        columns[field.name] = pa.repeat(pa.scalar(same.get(field.name), field.type), len(keys))
    return pa.table(columns, HISTORY)
