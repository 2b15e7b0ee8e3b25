"""Options that several commands share."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from fcdb.errors import UsageError
from fcdb.queries.roles import LISTING_ROLES

Db = Annotated[
    str | None,
    typer.Option(
        "--db",
        metavar="PATH",
        help="The database's folder or URL. Default: $FCDB_DB, or ./fcdb-data.",
    ),
]
Quiet = Annotated[bool, typer.Option("--quiet", help="Show no plan or progress.")]
ModelFolder = Annotated[str | None, typer.Option(help="The model's folder, if it has moved.")]
Device = Annotated[
    str | None, typer.Option(help="cpu, cuda, cuda:N or mps. Default: a GPU if there is one.")
]
DeviceMap = Annotated[
    Literal["auto"] | None, typer.Option(help="Spread a model that is too large over every GPU.")
]
Trust = Annotated[
    bool, typer.Option("--trust-remote-code", help="Run code that comes with the model.")
]
Scheduler = Annotated[
    str | None,
    typer.Option(metavar="ADDRESS", help="A dask.distributed scheduler. Default: this machine."),
]
RowFormat = Literal["table", "csv", "json", "parquet"]
TextFormat = Annotated[Literal["table", "json"], typer.Option("--format", help="How to print.")]
Model = Annotated[str, typer.Option(help="An alias, a Hugging Face id or a folder.")]
Queries = Annotated[
    Path | None,
    typer.Option(
        help="A CSV, TSV, JSON, JSONL, Parquet, xlsx or txt file, or a folder or glob of JSONL "
        "or Parquet files, or builtin:facts. Default: builtin:constraints."
    ),
]


def unescape(text: str | None) -> str | None:
    """A shell makes newlines and tabs hard to type."""
    return None if text is None else text.replace("\\n", "\n").replace("\\t", "\t")


def parse_map(entries: list[str] | None) -> dict[str, str]:
    """Each entry is ROLE=COLUMN, or several of them separated by commas."""
    mapping: dict[str, str] = {}
    for entry in (part for text in entries or () for part in re.split(r",(?=\s*\w+=)", text)):
        role, _, column = entry.partition("=")
        if role.strip() in LISTING_ROLES and role.strip() in mapping:
            column = f"{mapping.pop(role.strip())},{column}"
        if not column.strip() or mapping.setdefault(role.strip(), column) != column:
            raise UsageError(f"--map takes each role once, as ROLE=COLUMN, not {entry!r}.")
    return mapping


def given(**options: Any) -> dict[str, Any]:
    """The options that were set, so that the API's defaults apply to the rest."""
    return {name: value for name, value in options.items() if value is not None}
