"""The command that fits a probe on any column."""

from typing import Annotated, Literal

from typer import Argument, Option

import fcdb
from fcdb.cli.options import Db, Quiet, Scheduler, TextFormat, given
from fcdb.cli.output import print_json, print_records, print_text
from fcdb.errors import UsageError
from fcdb.probe_options import Task
from fcdb.store.captures import Site


def probe(
    names: Annotated[
        list[str],
        Argument(
            metavar="[EXPERIMENT] COLUMN",
            help="The experiment, unless there is only one, and the column to predict.",
        ),
    ],
    method: Annotated[
        Literal["logistic", "ridge", "mass_mean", "mass-mean"] | None,
        Option(help="Default: logistic for classes, and ridge for a quantity."),
    ] = None,
    task: Annotated[Task | None, Option(help="Default: judged by the column's values.")] = None,
    groups: Annotated[
        list[str] | None,
        Option(metavar="COLUMN", help="Rows that share its value stay in one fold. Repeatable."),
    ] = None,
    site: Annotated[Site | None, Option(help="Default: the first that is stored.")] = None,
    readout: Annotated[
        str | None, Option(help="last, mean, one of the study's, or all for every token.")
    ] = None,
    run: Annotated[list[str] | None, Option(help="The run to read. Repeatable.")] = None,
    layers: Annotated[str | None, Option(help="6,9 or 8:16 or -1. Default: all.")] = None,
    where: Annotated[str | None, Option(metavar="SQL", help="A condition on queries.")] = None,
    test: Annotated[
        str | None, Option(metavar="EXP", help="Score the probe on this experiment.")
    ] = None,
    test_column: Annotated[
        str | None, Option(metavar="COLUMN", help="The column's name there, if it differs.")
    ] = None,
    test_where: Annotated[
        str | None, Option(metavar="SQL", help="A condition on the queries there.")
    ] = None,
    name: Annotated[str | None, Option(help="The probe's name. Default: the column's.")] = None,
    permutations: Annotated[int | None, Option(help="For the p-value. Default: 199.")] = None,
    max_rows: Annotated[
        int | None, Option(help="With more runs or tokens, a sample is used. Default: 10,000.")
    ] = None,
    seed: Annotated[
        int | None, Option(help="For the sample, folds and permutations. Default: 0.")
    ] = None,
    save: Annotated[bool, Option(help="Store the figures and the directions.")] = True,
    scheduler: Scheduler = None,
    output: TextFormat = "table",
    quiet: Quiet = False,
    db: Db = None,
) -> None:
    """Fit a linear probe of any column at each layer, with a p-value and a baseline."""
    if len(names) > 2:
        raise UsageError("Give one column, as in `fcdb probe EXPERIMENT COLUMN`.")
    options = given(
        method=method,
        task=task,
        groups=groups,
        site=site,
        readout=readout,
        run=run,
        layers=layers,
        where=where,
        test=test,
        test_column=test_column,
        test_where=test_where,
        name=name,
        permutations=permutations,
        max_rows=max_rows,
        seed=seed,
        scheduler=scheduler,
    )
    experiment = fcdb.open(db).one(names[0] if len(names) == 2 else None)
    result = experiment.probe(names[-1], save=save, quiet=quiet, **options)
    rows = result.to_dataframe().reset_index()
    if output == "json":
        print_json(rows.to_dict("records"))
        return
    print_records(rows.drop(columns=["depth", "chance", "converged"]).round(3).to_dict("records"))
    print_text(
        f"\nThe score is {result.metric}, and chance is {rows['chance'].iloc[0]:.3g}. The best "
        f"baseline is {result.baseline_kind}. p is corrected across layers."
    )


COMMANDS = (probe,)
