"""Tables that are filled a part at a time, such as one probe's rows or one SAE's features.

A part has a key, which is any text. Writing it again replaces it, and leaves the others alone.
A writer holds the experiment's lock, and refreshes the catalog when it has finished.
"""

import json
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import pandas as pd
import pyarrow as pa

from fcdb.store.files import require_inside
from fcdb.store.folder import ExperimentFolder
from fcdb.store.result_files import Provenance, part_name, provenance_of, result_file, result_files
from fcdb.store.results import METHOD_VERSION, is_current, writing_result
from fcdb.store.tables import read_table


def provenance_now(folder: ExperimentFolder, parameters: dict[str, Any]) -> Provenance:
    """Return the record of a part that is made from today's data. Take it before reading any."""
    if (coverage := folder.coverage()).note:
        parameters = parameters | {"coverage": coverage}
    as_stored = json.loads(json.dumps(parameters))
    return Provenance(folder.data_version(), {"method_version": METHOD_VERSION} | as_stored)


def writing_part(
    folder: ExperimentFolder, table: str, key: str, schema: pa.Schema, provenance: Provenance
) -> AbstractContextManager[Callable[[pd.DataFrame], None]]:
    """Yield a function that appends rows. They replace the part together, at the end."""
    return writing_result(folder, table, schema, _keyed(provenance, key), part_name(key))


def has_part(folder: ExperimentFolder, table: str, key: str, provenance: Provenance) -> bool:
    """Return whether this very part is stored and current, so that it need not be computed."""
    record = provenance_of(result_file(folder, table, part_name(key)))
    return record == _keyed(provenance, key) and record is not None and is_current(folder, record)


def parts_of(folder: ExperimentFolder, table: str) -> dict[str, Provenance]:
    """Return how each of a table's parts was made, by its key."""
    records = filter(None, map(provenance_of, result_files(folder, table)))
    return {record.parameters["part"]: record for record in records if "part" in record.parameters}


def read_part(folder: ExperimentFolder, table: str, key: str, **selection: Any) -> pa.Table:
    """Return one part's rows. `selection` is Arrow's `columns` and `filters`."""
    return read_table(result_file(folder, table, part_name(key)), **selection)


def drop_part(folder: ExperimentFolder, table: str, key: str) -> None:
    require_inside(file := result_file(folder, table, part_name(key)), folder.path)
    file.unlink(missing_ok=True)


def _keyed(provenance: Provenance, key: str) -> Provenance:
    return replace(provenance, parameters=provenance.parameters | {"part": key})
