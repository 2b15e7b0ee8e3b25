"""Options that several commands share."""

from pathlib import Path
from typing import Annotated, Literal

import typer

Db = Annotated[
    Path | None,
    typer.Option("--db", help="The database's folder. Default: $FCDB_DB, or ./fcdb-data."),
]
Quiet = Annotated[bool, typer.Option("--quiet", help="Show no plan or progress.")]
Device = Annotated[
    str | None, typer.Option(help="cpu, cuda, cuda:N or mps. Default: a GPU if there is one.")
]
Trust = Annotated[
    bool, typer.Option("--trust-remote-code", help="Run code that comes with the model.")
]
Scheduler = Annotated[
    str | None,
    typer.Option(metavar="ADDRESS", help="A dask.distributed scheduler. Default: local workers."),
]
RowFormat = Literal["table", "csv", "json", "parquet"]
TextFormat = Annotated[Literal["table", "json"], typer.Option("--format", help="How to print.")]
