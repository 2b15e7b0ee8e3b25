"""Options that several commands share."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from fcdb.errors import UsageError
from fcdb.ingest.options import Attention, StoreDtype
from fcdb.model.options import Bos, Dtype, SpecialTokens

Db = Annotated[
    Path | None,
    typer.Option("--db", help="The database's folder. Default: $FCDB_DB, or ./fcdb-data."),
]
Quiet = Annotated[bool, typer.Option("--quiet", help="Show no plan or progress.")]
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
        "or Parquet files. Default: the built-in set."
    ),
]
Map = Annotated[
    list[str] | None,
    typer.Option("--map", metavar="ROLE=COLUMN", help="Name a column, as in prompt=Question."),
]
Name = Annotated[
    str | None, typer.Option(help="The experiment. Default: from the model and the file.")
]
Limit = Annotated[int | None, typer.Option(help="Take only the first N queries.")]
DtypeOption = Annotated[Dtype, typer.Option(help="The precision to compute in.")]
BosOption = Annotated[
    Bos, typer.Option(help="Start with the BOS token? auto follows the tokenizer.")
]
Template = Annotated[
    str | None, typer.Option(help="raw, chat, or a text that holds {prompt}. \\n is a newline.")
]
Join = Annotated[
    str | None, typer.Option(help="What goes before an answer. Default: a space, if none is there.")
]
SpecialTokensOption = Annotated[
    SpecialTokens | None,
    typer.Option(help="How to read a special token's name in a query. Default: stop and ask."),
]
AttentionOption = Annotated[
    Attention | None,
    typer.Option(
        help="Keep all attention, the read positions' rows, or none. "
        "Default: all, but none for plain texts."
    ),
]
Sites = Annotated[
    str, typer.Option(metavar="SITE,...", help="resid, attn_out, mlp_out, mlp_act or head_out.")
]
LayersOption = Annotated[
    str | None, typer.Option(help="As in 6,9 or 8:16 (which stops before 16) or -1. Default: all.")
]
Tokens = Annotated[
    str, typer.Option(metavar="NAME,...", help="all, or readouts such as last, mean and answer.")
]
StoreDtypeOption = Annotated[
    StoreDtype, typer.Option(help="float16 halves the disk, and keeps three digits.")
]
MaxTokens = Annotated[int | None, typer.Option(help="Keep only the first N tokens of a text.")]
Revision = Annotated[str | None, typer.Option(help="A branch, tag or commit on the hub.")]


def unescape(text: str | None) -> str | None:
    """A shell makes newlines and tabs hard to type."""
    return None if text is None else text.replace("\\n", "\n").replace("\\t", "\t")


def parse_map(entries: list[str] | None) -> dict[str, str]:
    """Each entry is ROLE=COLUMN, or several of them separated by commas."""
    mapping: dict[str, str] = {}
    for entry in (part for text in entries or () for part in re.split(r",(?=\s*\w+=)", text)):
        role, _, column = entry.partition("=")
        if not column.strip() or mapping.setdefault(role.strip(), column) != column:
            raise UsageError(f"--map takes each role once, as ROLE=COLUMN, not {entry!r}.")
    return mapping


def given(**options: Any) -> dict[str, Any]:
    """The options that were set, so that the API's defaults apply to the rest."""
    return {name: value for name, value in options.items() if value is not None}
