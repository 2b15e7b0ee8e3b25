"""Taking activations elsewhere: to files for other libraries, or to another database."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from fcdb.errors import UsageError
from fcdb.operation import Flag, command, operation
from fcdb.parameters import FilePath, Layers, OneRun, Over, Site, WhereTokens
from fcdb.printing import print_text
from fcdb.terminal import Reporter

if TYPE_CHECKING:
    from fcdb.handles import DatabaseHandle, ExperimentHandle
    from fcdb.store.locations import Location


@operation(command="export", arguments=["experiment", "path"])
def export(
    exp: "ExperimentHandle",
    path: FilePath,
    format: Literal["parquet", "safetensors", "hf", "zarr"] | None = None,
    *,
    layers: Layers = None,
    site: Site = None,
    readout: str | None = None,
    where: WhereTokens = None,
    run: OneRun = None,
    over: Over = None,
    overwrite: bool = False,
    quiet: bool = False,
) -> Path:
    """Write activations with their labels and provenance, for other libraries to read.

    Parameters
    ----------
    path
        A new file, or for zarr and hf a new folder.
    format
        The format, where hf is a Hugging Face dataset. The default follows the path's suffix.
    readout
        Write one row for each run, at this readout, such as last or mean. The default is one row
        for each token.
    overwrite
        Replace a file, or an earlier export that has not been edited.

    Returns
    -------
    The path that was written.

    Examples
    --------
    >>> exp.export("layer-6.safetensors", layers=6, where="topic = 'sport'")  # doctest: +SKIP
    """
    from fcdb.store.exports import exporting
    from fcdb.store.locations import local_path

    target = local_path(path, "the place for an export")
    rows = exporting.rows_to_export(exp._view(site, where, run), layers, readout, over)
    exp._coverage()
    return exporting.export(rows, target, format, overwrite=overwrite, reporter=Reporter(quiet))


@operation()
def copy_to(
    exp: "ExperimentHandle",
    database: Any,
    *,
    name: str | None = None,
    layers: Layers = None,
    sites: Annotated[str | Sequence[str] | None, Flag(metavar="SITE,...")] = None,
    quiet: bool = False,
) -> Any:
    """Copy an experiment with its lens and results to another database, or update a copy.

    The same call again resumes an interrupted copy, or brings a finished one up to date.

    Parameters
    ----------
    database
        A database's folder, or a bucket's URL such as s3://bucket/db. In Python, also an open one.
    name
        The copy's name. The default is the same name.
    sites
        The sites to copy, where attention counts as one. The default is all.

    Returns
    -------
    The copy, as an experiment.
    """
    from fcdb.store.copies.copying import copy_experiment
    from fcdb.store.folder import ExperimentFolder
    from fcdb.store.locations import database_location
    from fcdb.store.subsets import chosen_layers

    if not (given := getattr(database, "path", database)):
        raise UsageError("Name the database to copy into: a folder, or a bucket's URL.")
    source = exp.folder
    target = ExperimentFolder(database_location(given), exp.name if name is None else name)
    copy_experiment(source, target, chosen_layers(source.manifest, layers, sites), Reporter(quiet))
    return type(exp)(target)


@command(copy_to, "copy", ["experiment", "database"])
def _copy(exp: "ExperimentHandle", call: Callable[..., Any]) -> None:
    print_text(str(call(exp).path))


@operation(command="index")
def write_index(db: "DatabaseHandle") -> "Location":
    """Write an index of the database's files, so that it can be opened from a web server.

    fcdb keeps the index current from then on. In a bucket, it always keeps one.

    Returns
    -------
    The index's path.
    """
    from fcdb.store import index_file
    from fcdb.store.catalog import no_experiments

    if not db.experiments:
        raise no_experiments(db.path)
    return index_file.write_index(db.path)
