"""The commands that only read."""

from pathlib import Path
from typing import Annotated

import typer

import fcdb
from fcdb.cli.options import Db, Quiet, RowFormat, TextFormat
from fcdb.cli.output import print_json, print_records, print_relation, print_text
from fcdb.errors import UsageError
from fcdb.model.aliases import ALIASES
from fcdb.terminal import human_size, printable

_LISTED = "experiment, model, dtype, n_layers, n_queries, n_stored, status"


def sql(
    statement: Annotated[
        str | None, typer.Argument(help="DuckDB SQL. SHOW TABLES lists the tables.")
    ] = None,
    saved: Annotated[
        str | None, typer.Option(metavar="NAME", help="Run a saved statement.")
    ] = None,
    listing: Annotated[bool, typer.Option("--list", help="List the saved statements.")] = False,
    output: Annotated[RowFormat, typer.Option("--format", help="How to print.")] = "table",
    verbatim: Annotated[
        bool, typer.Option("--verbatim", help="In CSV, leave text that looks like a formula as is.")
    ] = False,
    db: Db = None,
) -> None:
    """Run SQL over every experiment."""
    from fcdb.queries.saved import saved_statement, saved_statements

    if [statement is not None, saved is not None, listing].count(True) != 1:
        raise UsageError("Give one of a statement, --saved NAME and --list.")
    if listing:
        records = [{"name": s.name, "description": s.description} for s in saved_statements()]
        print_json(records) if output == "json" else print_records(records)
        return
    from fcdb.sql import session

    text = (statement or "") if saved is None else saved_statement(saved).sql
    database = fcdb.open(db)
    with session(database.path, None).explaining():
        if (relation := database.sql(text)) is not None:
            print_relation(relation, output, verbatim=verbatim)


def ls(output: TextFormat = "table", db: Db = None) -> None:
    """List the experiments."""
    database = fcdb.open(db)
    if database.experiments:
        print_relation(database.sql(f"SELECT {_LISTED} FROM experiments"), output)
    elif output == "json":
        print_json([])
    else:
        print_text(f"There are no experiments in {database.path}. `fcdb ingest` makes one.")


def info(
    experiment: Annotated[str | None, typer.Argument(help="Default: all.")] = None,
    output: TextFormat = "table",
    db: Db = None,
) -> None:
    """Describe an experiment: its model, settings, size and results."""
    described = [each.info() for each in fcdb.open(db).select([experiment] if experiment else None)]
    if output == "json":
        print_json(described[0] if experiment else described)
        return
    pages = []
    for facts in described:
        results, facts["size"] = facts.pop("results"), human_size(facts.pop("bytes"))
        labels = {table: table for table in results}
        for table, (covered, stored) in facts.pop("coverage").items():
            if covered < stored:
                labels[table] += f" ({covered:,} of {stored:,} queries)"
        for state in ("current", "partial", "stale"):
            listed = ", ".join(labels[table] for table in results if results[table] == state)
            facts[f"{state} results"] = listed or "none"
        shown = {name: value for name, value in facts.items() if value is not None}
        pages.append("\n".join(f"{name:<15} {printable(str(v))}" for name, v in shown.items()))
    print_text("\n\n".join(pages))


def models(output: TextFormat = "table", db: Db = None) -> None:
    """List the model aliases. Any other causal language model works by its id."""
    records = [alias._asdict() for alias in ALIASES.values()]
    print_json(records) if output == "json" else print_records(records)


def report(
    experiments: Annotated[list[str] | None, typer.Argument(help="Default: all.")] = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Default: DB/report.")] = None,
    quiet: Quiet = False,
    db: Db = None,
) -> None:
    """Write one HTML page, with its figures and tables beside it."""
    print_text(str(fcdb.open(db).report(experiments, out=out, quiet=quiet)))


def show(
    experiment: str,
    query: str,
    readout: Annotated[
        str | None, typer.Option(help="Where the lens reads. Default: answer, or last.")
    ] = None,
    db: Db = None,
) -> None:
    """Show one query's tokens, and the lens at each layer."""
    print_text(fcdb.open(db)[experiment].show(query, readout))


def index(db: Db = None) -> None:
    """List the database's files, so that it opens from a web server."""
    print_text(str(fcdb.open(db).write_index()))


def shell(db: Db = None) -> None:
    """Open IPython with the database as `db`."""
    from IPython import start_ipython

    database = fcdb.open(db)
    print_text(repr(database))
    start_ipython(["--no-banner"], user_ns={"db": database, "fcdb": fcdb})


COMMANDS = (report, sql, ls, info, show, index, shell, models)
