"""Result tables. An analysis is one Parquet file that carries the record of how it was made."""

import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from fcdb.errors import DamagedError, NotFoundError
from fcdb.store.files import published
from fcdb.store.folder import ExperimentFolder, is_valid_name
from fcdb.store.tables import PATCH_SUMMARIES, read_table, table_writer

# How the name of a file in `patching` ends if its rows depend on the stored probes.
USES_PROBES = "-direction"


@dataclass(frozen=True)
class Provenance:
    data_version: str
    parameters: dict[str, Any]
    notes: list[str] = field(default_factory=list, compare=False)
    """What did not apply, or went wrong."""


def result_file(folder: ExperimentFolder, table: str, name: str = "all") -> Path:
    return folder.path / "results" / table / f"{name}.parquet"


def result_files(folder: ExperimentFolder, table: str) -> list[Path]:
    files = result_file(folder, table).parent.glob("*.parquet")
    return sorted(file for file in files if is_valid_name(file.stem))


def require_no_strays(folder: ExperimentFolder, table: str) -> None:
    """SQL would count the rows of a copy such as `all (1).parquet` twice."""
    for file in result_file(folder, table).parent.glob("[!.]*.parquet"):
        if not is_valid_name(file.stem):
            raise DamagedError(f"fcdb did not write {file}. Move it elsewhere.")


def input_version(folder: ExperimentFolder, table: str) -> str:
    """Changes whenever the data that `table` is computed from does."""
    if table not in PATCH_SUMMARIES:
        return folder.data_version()
    names = [file.name for file in result_files(folder, "patching")]
    return hashlib.sha256(repr(names).encode()).hexdigest()[:16]


def result_tables(folder: ExperimentFolder) -> list[str]:
    tables = {file.parent.name for file in folder.path.glob("results/*/[!.]*.parquet")}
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
    if table in ("patching", *PATCH_SUMMARIES) and outdated_patch_files(folder):
        return True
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


def outdated_patch_files(folder: ExperimentFolder) -> dict[Path, Provenance]:
    """Those that used probes which have been fitted again since, or are due to be."""
    files = [f for f in result_files(folder, "patching") if f.stem.endswith(USES_PROBES)]
    version = folder.data_version() if files else None
    records = {file: read_provenance(folder, "patching", file.stem) for file in files}
    return {file: r for file, r in records.items() if r and r.data_version != version}


def read_result(
    folder: ExperimentFolder, table: str, columns: list[str] | None = None, **equal_to: Any
) -> pd.DataFrame:
    filters = [(column, "=", value) for column, value in equal_to.items()] or None
    if not (files := result_files(folder, table)):
        raise NotFoundError(f"Experiment {folder.name!r} has no {table}. Run `fcdb analyze`.")
    parts = (read_table(file, columns=columns, filters=filters) for file in files)
    return pa.concat_tables(parts).to_pandas()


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
                filled = frame.assign(**absent)
                writer.write_table(
                    pa.Table.from_pandas(filled, schema, preserve_index=False, nthreads=1)
                )

        yield append
        writer.add_key_value_metadata({"fcdb": json.dumps(asdict(provenance))})
