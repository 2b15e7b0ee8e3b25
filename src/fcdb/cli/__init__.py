"""The `fcdb` command. Each command parses, calls the API and prints."""

import atexit
import gc
import io
import os
import sys
import warnings
from typing import Annotated

import typer

import fcdb
from fcdb.cli import (
    circuits,
    computing,
    features,
    probing,
    query_sets,
    reading,
    searching,
    sharing,
    steering,
    upkeep,
)
from fcdb.errors import FcdbError
from fcdb.terminal import Reporter

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    # Rich would double the start-up time, and read brackets in users' text as markup.
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for module in (
    computing,
    probing,
    searching,
    features,
    circuits,
    steering,
    reading,
    sharing,
    upkeep,
):
    for command in module.COMMANDS:
        app.command()(command)
app.add_typer(query_sets.app, name="queries")


def _print_version(asked: bool) -> None:
    if asked:
        print(fcdb.__version__)
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version.")
    ] = False,
) -> None:
    """Capture a language model's activations once, then query them without the model."""


def main() -> None:
    # Otherwise the collector goes through all that the imports make, many times and again at exit.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    warnings.formatwarning = lambda message, *_: f"Warning: {message}\n"
    try:
        app(prog_name="fcdb")
    except (FcdbError, OSError) as error:
        Reporter().say(f"Error: {error}")
        sys.exit(1)
