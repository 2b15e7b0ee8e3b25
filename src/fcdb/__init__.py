"""An activation database for language models: capture once, then ask anything without the model."""

from importlib import import_module
from os import PathLike
from typing import TYPE_CHECKING, Any

from fcdb.errors import FcdbError

if TYPE_CHECKING:
    from fcdb.database import Database
    from fcdb.experiment import Experiment

__all__ = ["Database", "Experiment", "FcdbError", "open"]


def open(path: str | PathLike[str] | None = None) -> "Database":
    """Open the database at `path`, else at $FCDB_DB, else at ./fcdb-data.

    It holds no lock and sees later commits. The first ingest creates the folder.
    """
    from fcdb.database import Database

    return Database(path)


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that the command line starts quickly.
    if name in ("Database", "Experiment"):
        return getattr(import_module(f"fcdb.{name.lower()}"), name)
    if name == "analysis":
        return import_module("fcdb.analysis")
    if name == "__version__":
        return import_module("importlib.metadata").version("fcdb")
    raise AttributeError(f"module 'fcdb' has no attribute {name!r}")
