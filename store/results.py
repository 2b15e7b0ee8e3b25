"""Result tables. Each is one Parquet file that carries the record of how it was made."""

import json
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
from fcdb.store.tables import read_table, table_writer


@dataclass(frozen=True)
class Provenance:
    data_version: str
    parameters: dict[str, Any]
    notes: list[str] = field(default_factory=list, compare=False)
    """What did not apply, or went wrong."""


def result_file(folder: ExperimentFolder, table: str) -> Path:
    return folder.path / "results" / table / "all.parquet"


def result_tables(folder: ExperimentFolder) -> list[str]:
    tables = {file.parent.name for file in folder.path.glob("results/*/*.parquet")}
    return sorted(name for name in tables if name.isidentifier())


def read_provenance(folder: ExperimentFolder, table: str) -> Provenance | None:
    """How a table was made, or None if there is no readable one."""
    try:
        metadata = pq.read_metadata(result_file(folder, table)).metadata
        return Provenance(**json.loads(metadata[b"fcdb"]))
    except (OSError, ValueError, KeyError, TypeError):
        return None


def is_stale(folder: ExperimentFolder, table: str) -> bool:
    """Whether the experiment has grown since the table was computed."""
    provenance = read_provenance(folder, table)
    return provenance is not None and provenance.data_version != folder.data_version()


def read_result(
    folder: ExperimentFolder, table: str, columns: list[str] | None = None, **equal_to: Any
) -> pd.DataFrame:
    filters = [(column, "=", value) for column, value in equal_to.items()] or None
    return read_table(result_file(folder, table), columns=columns, filters=filters).to_pandas()


@contextmanager
def writing_result(
    folder: ExperimentFolder, table: str, schema: pa.Schema, provenance: Provenance
) -> Iterator[Callable[[pd.DataFrame], None]]:
    """Yield a function that appends rows. They replace the old table together, at the end.

    NaN and absent columns become NULL. Notes may be added to `provenance` until then.
    """
    with published(result_file(folder, table)) as draft, table_writer(draft, schema) as writer:

        def append(frame: pd.DataFrame) -> None:
            if len(frame):
                absent = dict.fromkeys(name for name in schema.names if name not in frame)
                rows = pa.Table.from_pandas(frame.assign(**absent), schema, preserve_index=False)
                writer.write_table(rows)

        yield append
        writer.add_key_value_metadata({"fcdb": json.dumps(asdict(provenance))})
