"""The commands that take activations elsewhere."""

from typing import Annotated

import typer

import fcdb
from fcdb.cli.options import Db, Quiet
from fcdb.cli.output import print_text
from fcdb.store.captures import Site
from fcdb.store.exports import Format

Layers = Annotated[
    str | None, typer.Option(help="As in 6,9 or 8:16 (which stops before 16). Default: all.")
]


def export(
    experiment: str,
    path: Annotated[str, typer.Argument(help="A new file, or for zarr and hf a new folder.")],
    output: Annotated[
        Format | None,
        typer.Option("--format", help="hf is a Hugging Face dataset. Default: the path's suffix."),
    ] = None,
    layers: Layers = None,
    site: Annotated[Site | None, typer.Option(help="Default: the first that is stored.")] = None,
    readout: Annotated[
        str | None, typer.Option(help="One row a run, at last or mean, say. Default: every token.")
    ] = None,
    where: Annotated[str | None, typer.Option(help="A SQL condition on the queries.")] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace a file, or an earlier export.")
    ] = False,
    quiet: Quiet = False,
    db: Db = None,
) -> None:
    """Write activations with their labels, for other libraries to read."""
    written = fcdb.open(db)[experiment].export(
        path,
        output,
        layers=layers,
        site=site,
        readout=readout,
        where=where,
        overwrite=overwrite,
        quiet=quiet,
    )
    print_text(str(written))


def copy(
    experiment: str,
    to: Annotated[
        str, typer.Argument(help="A database's folder, or a URL such as s3://bucket/db.")
    ],
    name: Annotated[str | None, typer.Option(help="The copy's name. Default: the same.")] = None,
    layers: Layers = None,
    sites: Annotated[
        str | None,
        typer.Option(metavar="SITE,...", help="The sites to copy, or attention. Default: all."),
    ] = None,
    quiet: Quiet = False,
    db: Db = None,
) -> None:
    """Copy an experiment with its lens and results to another database, or update a copy."""
    exp = fcdb.open(db)[experiment]
    print_text(str(exp.copy_to(to, name=name, layers=layers, sites=sites, quiet=quiet).path))


COMMANDS = (export, copy)
