"""Result tables. Each is one Parquet file that carries the record of how it was made."""

import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from fcdb.store.files import published
from fcdb.store.folder import ExperimentFolder
from fcdb.store.tables import table_writer


@dataclass(frozen=True)
class Provenance:
    data_version: str
    parameters: dict[str, Any]


def result_file(folder: ExperimentFolder, table: str) -> Path:
    return folder.path / "results" / table / "all.parquet"


def result_tables(folder: ExperimentFolder) -> list[str]:
    tables = {file.parent.name for file in folder.path.glob("results/*/*.parquet")}
    return sorted(name for name in tables if name.isidentifier())


def read_provenance(folder: ExperimentFolder, table: str) -> Provenance | None:
    """How a table was made, or None if there is no readable one."""
    try:
        metadata = pq.read_schema(result_file(folder, table)).metadata
        return Provenance(**json.loads(metadata[b"fcdb"]))
    except (OSError, ValueError, KeyError, TypeError):
        return None


@contextmanager
def writing_result(
    folder: ExperimentFolder, table: str, provenance: Provenance
) -> Iterator[Callable[[pd.DataFrame], None]]:
    """Yield a function that appends rows. They replace the old table together, at the end."""
    with published(result_file(folder, table)) as draft, ExitStack() as stack:
        writer = None

        def append(frame: pd.DataFrame) -> None:
            nonlocal writer
            rows = pa.Table.from_pandas(frame, preserve_index=False)  # NaN becomes NULL.
            if writer is None:
                schema = rows.schema.with_metadata({"fcdb": json.dumps(asdict(provenance))})
                writer = stack.enter_context(table_writer(draft, schema))
            writer.write_table(rows)

        yield append
