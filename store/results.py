"""Result tables. An analysis is one Parquet file that carries the record of how it was made."""

import hashlib
import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from fcdb.store.files import published
from fcdb.store.folder import ExperimentFolder
from fcdb.store.tables import PATCH_SUMMARIES, read_table, table_writer, write_table


@dataclass(frozen=True)
class Provenance:
    data_version: str
    parameters: dict[str, Any]
    notes: list[str] = field(default_factory=list, compare=False)
    """What did not apply, or went wrong."""


def result_file(folder: ExperimentFolder, table: str, name: str = "all") -> Path:
    return folder.path / "results" / table / f"{name}.parquet"


def result_files(folder: ExperimentFolder, table: str) -> list[Path]:
    return sorted(result_file(folder, table).parent.glob("*.parquet"))


def input_version(folder: ExperimentFolder, table: str) -> str:
    """Changes whenever the data that `table` is computed from does."""
    if table not in PATCH_SUMMARIES:
        return folder.data_version()
    names = [file.name for file in result_files(folder, "patching")]
    return hashlib.sha256(repr(names).encode()).hexdigest()[:16]


def result_tables(folder: ExperimentFolder) -> list[str]:
    tables = {file.parent.name for file in folder.path.glob("results/*/*.parquet")}
    return sorted(name for name in tables if name.isidentifier())


def read_provenance(folder: ExperimentFolder, table: str, name: str = "all") -> Provenance | None:
    """How a table was made, or None if there is no readable one."""
    try:
        metadata = pq.read_metadata(result_file(folder, table, name)).metadata
        return Provenance(**json.loads(metadata[b"fcdb"]))
    except (OSError, ValueError, KeyError, TypeError):
        return None


def is_stale(folder: ExperimentFolder, table: str) -> bool:
    """Whether the experiment, or one that trained its probes, has grown since."""
    for file in result_files(folder, table) if table != "patching" else ():
        if (record := read_provenance(folder, table, file.stem)) is None:
            continue
        if record.data_version != input_version(folder, table):
            return True
        if name_and_version := record.parameters.get("trained_on"):
            trained = ExperimentFolder(folder.root, name_and_version[0])
            if trained.exists() and trained.data_version() != name_and_version[1]:
                return True
    return False


def read_result(
    folder: ExperimentFolder, table: str, columns: list[str] | None = None, **equal_to: Any
) -> pd.DataFrame:
    filters = [(column, "=", value) for column, value in equal_to.items()] or None
    parts = (read_table(f, columns=columns, filters=filters) for f in result_files(folder, table))
    return pa.concat_tables(parts).to_pandas()


def add_result_rows(
    folder: ExperimentFolder,
    table: str,
    schema: pa.Schema,
    rows: pd.DataFrame,
    name: str | None = None,
) -> None:
    """Commit a further file of a table that grows, or replace the one of this `name`."""
    with published(result_file(folder, table, name or str(time.time_ns()))) as draft:
        write_table(
            draft,
            pa.Table.from_pandas(rows, schema, preserve_index=False).replace_schema_metadata(),
        )


@contextmanager
def writing_result(
    folder: ExperimentFolder,
    table: str,
    schema: pa.Schema,
    provenance: Provenance,
    name: str = "all",
) -> Iterator[Callable[[pd.DataFrame], None]]:
    """Yield a function that appends rows. They replace the old table together, at the end.

    NaN and absent columns become NULL. Notes may be added to `provenance` until then.
    """
    with (
        published(result_file(folder, table, name)) as draft,
        table_writer(draft, schema) as writer,
    ):

        def append(frame: pd.DataFrame) -> None:
            if len(frame):
                absent = dict.fromkeys(name for name in schema.names if name not in frame)
                rows = pa.Table.from_pandas(frame.assign(**absent), schema, preserve_index=False)
                writer.write_table(rows)

        yield append
        writer.add_key_value_metadata({"fcdb": json.dumps(asdict(provenance))})
