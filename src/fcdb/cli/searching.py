"""The commands that search the store, and the one that compares experiments."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import fcdb
from fcdb.cli.options import Db, Quiet, RowFormat, Scheduler
from fcdb.cli.output import print_records, print_relation, print_text, table_lines
from fcdb.errors import UsageError
from fcdb.store.captures import Site

if TYPE_CHECKING:
    import pandas as pd

Layer = Annotated[int | None, Option(help="It can be left out if only one is stored.")]
Count = Annotated[int, Option("--k", "-k", help="How many to list.")]
OneSite = Annotated[Site | None, Option(help="Default: the first that is stored.")]
Where = Annotated[str | None, Option(metavar="SQL", help="A condition on queries.")]
Readout = Annotated[
    str | None, Option(help="last, mean or one of the study's. Default: as for `exp.states`.")
]
SkipFirst = Annotated[
    bool, Option("--skip-first/--keep-first", help="Leave out the states at position 0.")
]
Format = Annotated[RowFormat, Option("--format", help="How to print.")]


def top(
    experiment: str,
    direction: Annotated[
        str | None,
        Argument(
            help="A .npy or .safetensors file, probe:NAME, mean_difference:COLUMN or feature:SAE:N."
        ),
    ] = None,
    unit: Annotated[int | None, Option(help="One unit or neuron, in place of a direction.")] = None,
    layer: Layer = None,
    k: Count = 20,
    site: OneSite = None,
    where: Where = None,
    run: Annotated[str | None, Option(help="Search only the runs of this name.")] = None,
    lowest: Annotated[bool, Option("--lowest", help="List the lowest scores.")] = False,
    one_per_query: Annotated[
        bool, Option("--one-per-query", help="List only each query's best token.")
    ] = False,
    skip_first: SkipFirst = True,
    context: Annotated[int, Option(help="The tokens to show on each side.")] = 8,
    scheduler: Scheduler = None,
    output: Format = "table",
    db: Db = None,
) -> None:
    """List the tokens that score highest on a direction, a unit or an SAE feature, in context."""
    from fcdb.report.highlights import in_reverse_video

    rows = fcdb.open(db)[experiment].top(
        direction,
        layer,
        k,
        unit=unit,
        site=site,
        where=where,
        run=run,
        lowest=lowest,
        one_per_query=one_per_query,
        skip_first=skip_first,
        context=context,
        scheduler=scheduler,
    )
    if output == "table" and sys.stdout.isatty() and not os.environ.get("NO_COLOR"):
        lines = table_lines(rows.to_dict("records"), list(rows))
        print(*map(in_reverse_video, lines), sep="\n")
    else:
        _print_rows(rows, output)


def neighbours(
    experiment: str,
    query: Annotated[str | None, Argument(help="A query's id.")] = None,
    vector: Annotated[
        Path | None,
        Option(metavar="FILE", help="A .npy or .safetensors file, in place of a query."),
    ] = None,
    layer: Layer = None,
    k: Count = 10,
    readout: Readout = None,
    site: OneSite = None,
    where: Where = None,
    run: Annotated[str | None, Option(help="Use only the runs of this name.")] = None,
    centred: Annotated[bool, Option("--centred", help="Subtract the runs' mean first.")] = False,
    output: Format = "table",
    db: Db = None,
) -> None:
    """List the runs whose states have the highest cosine with a query's, or with a vector."""
    if (start := query or vector) is None or (query and vector):
        raise UsageError("Give either a query's id or --vector FILE.")
    rows = fcdb.open(db)[experiment].neighbours(
        start, layer, k, readout=readout, site=site, where=where, run=run, centred=centred
    )
    _print_rows(rows, output)


def compare(
    first: str,
    second: Annotated[str | None, Argument(help="Default: the first, with itself.")] = None,
    readout: Readout = None,
    site: OneSite = None,
    run: Annotated[str | None, Option(help="The run to read. Default: the first.")] = None,
    where: Where = None,
    skip_first: SkipFirst = True,
    save: Annotated[bool, Option(help="Store the values in `comparisons`.")] = True,
    output: Format = "table",
    quiet: Quiet = False,
    db: Db = None,
) -> None:
    """Compare two experiments' layers on the same texts, by unbiased linear CKA."""
    result = fcdb.open(db).compare(
        first,
        second,
        readout=readout,
        site=site,
        run=run,
        where=where,
        skip_first=skip_first,
        save=save,
        quiet=quiet,
    )
    if output != "table":
        _print_rows(result.to_dataframe().reset_index().assign(**result.attrs), output)
        return
    heading = "CKA over {n_queries:,} queries, of {site} at {readout}. Rows are layers of "
    print_text(
        (heading + "{experiment}, and columns of {other_experiment}.").format(**result.attrs)
    )
    cells = result.to_pandas().map(lambda value: f"{value:5.2f}".replace("nan", "  -"))
    print_records(cells.rename(columns="{:5}".format).reset_index().to_dict("records"))


def _print_rows(rows: "pd.DataFrame", output: RowFormat) -> None:
    import duckdb
    import pyarrow as pa

    with duckdb.connect() as connection:
        table = pa.Table.from_pandas(rows, preserve_index=False)
        print_relation(connection.from_arrow(table), output)


COMMANDS = (top, neighbours, compare)
