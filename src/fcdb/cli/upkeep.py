"""The commands that check and delete."""

from typing import Annotated

import typer

import fcdb
from fcdb.cli.options import Db, Quiet
from fcdb.cli.output import print_text


def verify(
    experiments: Annotated[list[str] | None, typer.Argument(help="Default: all.")] = None,
    repair: Annotated[
        bool,
        typer.Option("--repair", help="Set aside what is damaged, so that it is computed again."),
    ] = False,
    quiet: Quiet = False,
    db: Db = None,
) -> None:
    """Read every stored byte. Exit with status 1 if any damage remains."""
    found = fcdb.open(db).verify(experiments, repair=repair, quiet=quiet)
    for damage in found:
        cause = damage.message.partition(" Restore it")[0] if damage.repaired else damage.message
        kept = f" Set aside: {damage.kept_as}" if damage.kept_as else ""
        print_text(f"{damage.experiment}: {cause}{kept}")
    if any(damage.repaired for damage in found):
        print_text(
            "Run the ingest, analysis or patching again, which computes only what was damaged. "
            "Save a table of your own again, or restore it from a copy."
        )
    if not found:
        print_text("No damage was found.")
    if not all(damage.repaired for damage in found):
        raise typer.Exit(1)


def rm(
    experiment: str,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")] = False,
    db: Db = None,
) -> None:
    """Delete an experiment for good."""
    database = fcdb.open(db)
    if experiment in database.experiments and not yes:
        typer.confirm(f"Delete {database.path / experiment} for good?", abort=True, err=True)
    database.remove(experiment)
    print_text(f"Deleted {experiment}.")


COMMANDS = (verify, rm)
