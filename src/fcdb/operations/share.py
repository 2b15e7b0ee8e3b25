"""Taking activations elsewhere: to files for other libraries, or to another database."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from fcdb.errors import UsageError
from fcdb.operation import command, operation
from fcdb.parameters import FilePath, Layers, OneRun, Over, Site, SiteNames, WhereTokens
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
        The file to write, or for zarr and hf the folder.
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

    Notes
    -----
    An export has one site. Its rows are in the order of the query set, and there is one for each
    run if only readouts are stored. Values keep their stored precision, and are read 32 MB at a
    time, so an export can be larger than memory. Attention weights and result tables are not
    exported. For a table, use `fcdb sql --format parquet`.

    The labels are `query_id` and `run`; the token's `position`, `token_id`, `text`, `segment` and
    `span`, unless tokens are pooled; and your own columns, which get the prefix `user_` if their
    name is one of these. A readout's rows also have the query's texts, such as `query_text`. The
    model, its revision, the ingest's settings and fcdb's version are stored as JSON under the key
    `fcdb_export`. That record names no folder or bucket, but does hold your template, system prompt
    and prefix.

    - parquet has the labels, and a column of vectors for each layer, such as `layer_6`.
    - safetensors has a tensor for each layer. The tensor `labels` holds the bytes of a Parquet file
      with the labels, because the format cannot store text.
    - zarr has `states` (token, layer, unit), or for a readout (query, run, layer, unit) with NaN
      where a query lacks a run. The labels are coordinates, in whose names spaces and punctuation
      become underscores.
    - hf is a folder of Parquet files with a dataset card that holds the provenance. It can be
      uploaded to the Hugging Face hub as it is.

    The heads of `head_out` are a dimension in safetensors and zarr, and are concatenated in the
    others.

    The path must be on a local disk, outside any database. The export appears whole or not at all.
    Each export carries a checksum, so `overwrite` refuses one that was edited, and any folder that
    is not an export. The earlier export stays until the new one is complete. If the process is
    killed while two folders are being exchanged, the earlier one is beside the path, with
    `.set-aside-` in its name.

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
    sites: SiteNames = None,
    quiet: bool = False,
) -> Any:
    """Copy an experiment with its lens and results to another database, or update a copy.

    The same call again resumes an interrupted copy, or brings a finished one up to date.

    Parameters
    ----------
    database
        The destination database: a folder, or a bucket's URL such as s3://bucket/db. In Python, it
        can also be an open database.
    name
        The copy's name. The default is the source experiment's name.
    sites
        The sites to copy, where attention counts as one. The default is all.

    Returns
    -------
    The copy, as an experiment.

    Notes
    -----
    Every chunk and table is checked against its checksum, and every file is read back from the
    destination. Damage in the source stops the copy, with an error that names the file. A new copy
    is hidden until it is complete, and holds what was committed when it began. It never replaces
    another experiment. A full copy can be resumed, grown and patched as its source can.

    All results are copied, even those computed from layers that the copy lacks. Results that are
    current in the source are current in the copy, except that one which used a second experiment is
    stale until that experiment is copied under its own name.

    An update adds the queries and results that the copy lacks, a partition at a time. It works in
    both directions, so you can copy one layer to a laptop, analyse it, and copy the results back.

    - Results and patches that only the copy has are kept.
    - If the copy has another version of a saved table or a named result, the source's is taken. The
      copy's version is moved out of all its tables, to files whose names are printed.
    - If each was ingested into separately, the update is refused and changes nothing.
    - If the copy has other layers or sites than you ask for, the update is refused, unless the copy
      has all of those and lacks only results.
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
