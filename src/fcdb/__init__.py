"""An activation database for language models: capture once, then ask anything without the model."""

from importlib import import_module
from os import PathLike
from typing import TYPE_CHECKING, Any

from fcdb.errors import FcdbError
from fcdb.validation import validated

if TYPE_CHECKING:
    from fcdb.database import Database, Experiment
    from fcdb.model.edits import Edit
    from fcdb.monitor import Probe, load_probe
    from fcdb.patching.contrast import Contrast
    from fcdb.queries.schema import Run
    from fcdb.store.locations import Location
    from fcdb.studies.study import Study, table

__all__ = [
    "Contrast",
    "Database",
    "Edit",
    "Experiment",
    "FcdbError",
    "Probe",
    "Run",
    "Study",
    "load_probe",
    "open",
    "table",
]
_MODULES = {
    "Contrast": "patching.contrast",
    "Database": "database",
    "Edit": "model.edits",
    "Experiment": "database",
    "Probe": "monitor",
    "Run": "queries.schema",
    "Study": "studies.study",
    "load_probe": "monitor",
    "table": "studies.study",
}


@validated
def open(path: "str | PathLike[str] | Location | None" = None) -> "Database":
    """Open the database at `path`, else at $FCDB_DB, else at ./fcdb-data.

    `path` is a folder, or a URL such as s3://bucket/db or hf://datasets/owner/name.
    The returned database holds no lock and sees later commits. The first ingest creates the folder.
    """
    from fcdb.database import Database

    return Database(path)


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that the command line starts quickly.
    if name in _MODULES:
        return getattr(import_module(f"fcdb.{_MODULES[name]}"), name)
    if name == "analysis":
        return import_module("fcdb.analysis")
    if name == "__version__":
        return import_module("importlib.metadata").version("fcdb")
    raise AttributeError(f"module 'fcdb' has no attribute {name!r}")
