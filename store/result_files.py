"""Which files hold an experiment's result tables, and the record that each carries.

Sync clients and users leave copies beside them, so a file counts only under the name that fcdb
gave it. Most tables are one `all.parquet`. `patching` has a file for each batch, and
`cross_transfer` one for each training experiment, and those record their own names. A table in
`IN_PARTS` has a file for each thing that was asked for, such as one probe.
"""

import hashlib
import json
import re
from dataclasses import dataclass, field
from typing import Any

from fcdb.errors import UnreadableError
from fcdb.store.files import names_in
from fcdb.store.folder import ExperimentFolder, is_experiment
from fcdb.store.locations import Location, read_ahead
from fcdb.store.tables import read_footer

TABLE_NAME = re.compile(r"[a-z][a-z0-9_]{0,62}")
# How the name of a file in `patching` ends if its rows depend on the stored probes.
USES_PROBES = "-direction"
BATCH_FILE = re.compile(rf"[0-9]{{19}}({USES_PROBES})?\.parquet")
# Parquet metadata keys: of an analysis's provenance, and of a saved table's data version.
PROVENANCE, SAVED_AT = b"fcdb", b"fcdb_saved_at"
# The tables that are filled a part at a time, each with the command that does so.
IN_PARTS = {
    "column_probes": "fcdb probe",
    "directions": "fcdb probe",
    "projections": "exp.project",
    "comparisons": "fcdb compare",
    "features": "fcdb encode",
    "saes": "fcdb encode",
    "sae_features": "fcdb encode",
    "fitted_lenses": "exp.fit_lens",
    "lens_maps": "exp.fit_lens",
    "attribution": "fcdb attribute",
    "edges": "fcdb circuit",
    "faithfulness": "fcdb circuit",
    "steering": "fcdb steer",
    "steers": "fcdb steer",
}
PART_DIGITS = 16
_PART_FILE = re.compile(rf"[0-9a-f]{{{PART_DIGITS}}}\.parquet")


@dataclass(frozen=True)
class Provenance:
    data_version: str
    """Empty if the table was made from other tables alone."""
    parameters: dict[str, Any]
    notes: list[str] = field(default_factory=list, compare=False)
    """What did not apply, or went wrong."""
    inputs: dict[str, str] = field(default_factory=dict)
    """The tables that it was made from, each with its digest at the time."""


def command_for(table: str) -> str:
    """Return the command that makes a result table."""
    if table in IN_PARTS:
        return IN_PARTS[table]
    if table == "patching" or table.startswith("patch_"):
        return "fcdb patch"
    if table == "cross_transfer" or table.startswith("generation_"):
        return "fcdb transfer"
    return "fcdb analyze"


def result_file(folder: ExperimentFolder, table: str, name: str = "all") -> Location:
    return folder.path.joinpath("results", table, f"{name}.parquet")


def part_name(key: str) -> str:
    """Return the name of a part's file. It is a digest, because a key can be any text."""
    return hashlib.sha256(key.encode()).hexdigest()[:PART_DIGITS]


def result_files(folder: ExperimentFolder, table: str) -> list[Location]:
    """List the files that fcdb committed to a table, whether or not they can be read."""
    directory = folder.path.joinpath("results", table)
    files = [directory / name for name in names_in(directory)]
    if len(files) > 1:
        read_ahead(read_footer, files)
    return [file for file in files if _is_committed(folder, table, file)]


def _is_committed(folder: ExperimentFolder, table: str, file: Location) -> bool:
    if table == "patching" and BATCH_FILE.fullmatch(file.name):
        record = provenance_of(file)
        return record is None or record.parameters.get("batch", file.stem) == file.stem
    if table in IN_PARTS and _PART_FILE.fullmatch(file.name):
        record = provenance_of(file)
        return record is None or part_name(record.parameters.get("part", "")) == file.stem
    if table == "cross_transfer" and file.suffix == ".parquet":
        if record := provenance_of(file):
            return bool(record.parameters.get("trained_on", [None])[0] == file.stem)
        return is_experiment(folder.root / file.stem)
    return table != "patching" and file.name == "all.parquet"


def result_tables(folder: ExperimentFolder) -> list[str]:
    def is_stored(table: str) -> bool:
        try:
            return bool(result_files(folder, table))
        except UnreadableError:
            return True  # Reading it says what is wrong.

    names = filter(TABLE_NAME.fullmatch, names_in(folder.path / "results"))
    return list(filter(is_stored, names))


def provenance_of(file: Location) -> Provenance | None:
    try:
        return Provenance(**json.loads(read_footer(file).metadata[PROVENANCE]))
    except (OSError, ValueError, KeyError, TypeError):
        return None


def read_provenance(folder: ExperimentFolder, table: str, name: str = "all") -> Provenance | None:
    """Return how a table was made, or None if there is no readable record of that."""
    return provenance_of(result_file(folder, table, name))


def saved_metadata(file: Location) -> dict[bytes, bytes] | None:
    """Return the metadata of a table that the user saved, or None for any other file."""
    try:
        metadata = read_footer(file).metadata
    except (OSError, ValueError):
        return None
    return None if PROVENANCE in metadata else metadata
