"""The commands that check and delete."""

from typing import Annotated

import typer

import fcdb
from fcdb.cli.options import Db, Quiet
from fcdb.cli.output import print_records, print_text
from fcdb.terminal import human_size

Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")]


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
    yes: Yes = False,
    db: Db = None,
) -> None:
    """Delete an experiment for good."""
    database = fcdb.open(db)
    if experiment in database.experiments and not yes:
        typer.confirm(f"Delete {database.path / experiment} for good?", abort=True, err=True)
    database.remove(experiment)
    print_text(f"Deleted {experiment}.")


def drop(
    experiment: str,
    layers: Annotated[
        str | None, typer.Option(help="The layers to delete, as in 6,9 or 8:16. Default: all.")
    ] = None,
    sites: Annotated[
        str | None,
        typer.Option(metavar="SITE,...", help="The sites to delete, or attention. Default: all."),
    ] = None,
    yes: Yes = False,
    quiet: Quiet = False,
    db: Db = None,
) -> None:
    """Delete some layers or sites of an experiment for good. Its results stay."""
    from fcdb.store.dropping import layers_to_drop
    from fcdb.store.subsets import describe_choice

    exp = fcdb.open(db)[experiment]
    if (dropped := layers_to_drop(exp.manifest, layers, sites)) and not yes:
        question = f"Delete {describe_choice(dropped)} from {exp.path} for good?"
        typer.confirm(question, abort=True, err=True)
    freed = exp.drop(layers=layers, sites=sites, quiet=quiet)
    kept = describe_choice(exp.manifest.layers_by_site)
    print_text(f"Freed {human_size(freed)}. {experiment} now holds {kept}.")


def clean(
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list them.")] = False,
    yes: Yes = False,
    db: Db = None,
) -> None:
    """Delete unused lenses, and what stopped commands have left behind."""
    database, only_lists = fcdb.open(db), dry_run or not yes
    if not (found := database.clean(dry_run=only_lists)):
        print_text("There is nothing to clean.")
        return
    print_records([{"what": f.kind, "size": human_size(f.bytes), "path": f.path} for f in found])
    if dry_run:
        print_text(f"Deleting them would free {human_size(sum(f.bytes for f in found))}.")
        return
    if only_lists:
        typer.confirm("Delete them for good?", abort=True, err=True)
        found = database.clean(quiet=True)
    print_text(f"Freed {human_size(sum(f.bytes for f in found))}.")


COMMANDS = (verify, rm, drop, clean)
