"""The commands that add to a database."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

import fcdb
from fcdb.cli.ingest_options import with_ingest_options
from fcdb.cli.options import (
    Db,
    Device,
    DeviceMap,
    Model,
    ModelFolder,
    Queries,
    Quiet,
    Scheduler,
    TextFormat,
    Trust,
    given,
)
from fcdb.cli.output import print_json, print_records, print_text
from fcdb.errors import NotApplicableError, NotStoredError
from fcdb.patching.options import MetricName, Mode, Readout, Site, SweepName

if TYPE_CHECKING:
    from fcdb.experiment import Experiment


def _ingest_command(finish: Callable[["Experiment", bool], None]) -> Callable[..., None]:
    """A command that takes the ingest options, and is named and described by `finish`."""

    def command(
        model: Model,
        queries: Queries = None,
        *,
        options: dict[str, Any],
        dry_run: Annotated[
            bool, Option("--dry-run", help="Print the plan. Load no weights and write nothing.")
        ] = False,
        quiet: Quiet = False,
        db: Db = None,
    ) -> None:
        database = fcdb.open(db)
        if dry_run:
            plan = database.plan(model, queries, **options)
            print_text(str(plan))
            plan.require_room()
        else:
            finish(database.ingest(model, queries, quiet=quiet, **options), quiet)

    command.__name__, command.__doc__ = finish.__name__, finish.__doc__
    return with_ingest_options()(command)


@_ingest_command
def run(experiment: "Experiment", quiet: bool) -> None:
    """Ingest, analyze, write the report and print the headline figures."""
    headline = repr(experiment)
    if experiment.is_forced_completion:  # Others have nothing to analyse.
        try:
            experiment.analyze(quiet=quiet)
            headline = experiment.headline()
        except NotStoredError as lack:
            headline += f"\n\n{lack}"
    page = fcdb.open(experiment.path.parent).report(experiment.name, quiet=quiet)
    print_text(f"{headline}\n\nThe report is {page}")


@_ingest_command
def ingest(experiment: "Experiment", quiet: bool) -> None:
    """Capture a model's activations, or resume doing so."""
    info = experiment.info()
    print_text(f"{experiment.name}: {info['n_stored']:,} of {info['n_queries']:,} queries stored")


def analyze(
    experiments: Annotated[list[str] | None, typer.Argument(help="Default: all.")] = None,
    only: Annotated[
        str | None, Option(metavar="TABLE,...", help="Compute only these tables.")
    ] = None,
    scheduler: Scheduler = None,
    quiet: Quiet = False,
    db: Db = None,
) -> None:
    """Compute the result tables that are missing or stale."""
    for experiment in (chosen := fcdb.open(db).select(experiments)):
        try:
            computed = experiment.analyze(only, scheduler=scheduler, quiet=quiet)
        except NotApplicableError as obstacle:
            if len(chosen) == 1 or experiments:
                raise
            print_text(f"{experiment.name}: passed over. {obstacle}")
            continue
        print_text(f"{experiment.name}: computed {', '.join(computed) or 'nothing new'}")


def patch(
    experiment: Annotated[str | None, typer.Argument(help="Default: the only one.")] = None,
    sweep: Annotated[
        SweepName | None,
        Option(help="Default: residual, attn, mlp and contrast, where they apply."),
    ] = None,
    readout: Annotated[
        Readout | None, Option(help="Default: end for residual, and answer for the others.")
    ] = None,
    where: Annotated[str | None, Option(metavar="SQL", help="A condition on queries.")] = None,
    reverse: Annotated[
        bool | None,
        Option(help="Also patch the incorrect run into the correct. Default: where it applies."),
    ] = None,
    width: Annotated[int | None, Option(help="span: blocks in the window. Default: 3.")] = None,
    direction: Annotated[
        str | None, Option(help="direction: probe (the default), mean_difference or a .npy file.")
    ] = None,
    mode: Annotated[Mode | None, Option(help="direction: what to do. Default: both.")] = None,
    site: Annotated[
        Site | None, Option(help="resample, contrast, attribution, zero, mean: only this site.")
    ] = None,
    to: Annotated[
        str | None, Option(help="path: logits (the default), or heads' inputs, as in 9.9:q,9.6:q.")
    ] = None,
    metric: Annotated[MetricName | None, Option(help="Store this metric too.")] = None,
    check: Annotated[
        int | None, Option(help="attribution: how many top sites to patch exactly. Default: 5.")
    ] = None,
    model: ModelFolder = None,
    device: Device = None,
    device_map: DeviceMap = None,
    trust_remote_code: Trust = False,
    quiet: Quiet = False,
    db: Db = None,
) -> None:
    """Run activation patching, or resume it. This loads the model."""
    chosen = fcdb.open(db).one(experiment)
    n_rows = chosen.patch(
        sweep,
        readout=readout,
        where=where,
        reverse=reverse,
        width=width,
        direction=direction,
        mode=mode,
        site=site,
        to=to,
        metric=metric,
        check=check,
        model=model,
        device=device,
        device_map=device_map,
        trust_remote_code=trust_remote_code,
        quiet=quiet,
    )
    summary = "`fcdb sql --saved table6` and `--saved patch_sites` summarise them."
    if sweep in ("contrast", "attribution", "path", "zero", "mean"):
        _print_top_sites(chosen, sweep, site, to)
        summary = "`fcdb sql --saved patch_top` lists every sweep's strongest sites."
    print_text(f"{chosen.name}: {n_rows:,} new rows in patching. {summary}")


def _print_top_sites(
    experiment: "Experiment", sweep: str, site: str | None, to: str | None
) -> None:
    from fcdb.patching.sweeps import path_variant

    rows = experiment.saved("patch_top").df()
    rows = rows[rows["sweep"].str.startswith(f"{sweep}_{site or ''}")]
    if sweep == "path":
        rows = rows[rows["variant"] == path_variant(to, experiment.manifest.shape)]
    for (name, variant), top in rows.groupby(["sweep", "variant"]):
        remark = " (estimates; `exact` is a real patch)" * (sweep == "attribution")
        print_text(f"The strongest sites for logit_diff in {f'{name} {variant}'.strip()}{remark}:")
        shown = top.loc[:, "layer":].dropna(axis=1, how="all").round(3)
        if "recovery" in shown:
            shown = shown.drop(
                columns=["effect_low", "effect_high", "exact_effect"], errors="ignore"
            )
        print_records(shown.astype(object).where(shown.notna(), "").to_dict("records"))
        print()


def transfer(
    train: Annotated[str, typer.Argument(help="The experiment whose probes are used.")],
    test: Annotated[str, typer.Argument(help="An experiment of the same model.")],
    output: TextFormat = "table",
    quiet: Quiet = False,
    db: Db = None,
) -> None:
    """Train a probe on one experiment and test it on another."""
    rows = fcdb.open(db).transfer(train, test, quiet=quiet).sort_values(["readout", "layer"])
    records = rows.dropna(axis=1, how="all").to_dict("records")
    print_json(records) if output == "json" else print_records(records)


@with_ingest_options(without=["max_tokens", "join", "control", "seed"])
def generate(
    model: Model,
    queries: Queries = None,
    *,
    options: dict[str, Any],
    ask_options: Annotated[
        bool, Option("--ask-options", help="Name both answers in the prompt, and ask for one.")
    ] = False,
    max_new_tokens: Annotated[int | None, Option(help="A response's length. Default: 16.")] = None,
    forced: Annotated[
        str | None, Option(metavar="EXP", help="Whose probe to test. Default: a new NAME-forced.")
    ] = None,
    quiet: Quiet = False,
    db: Db = None,
) -> None:
    """Let the model answer, and ingest what it writes. With pairs, test their probe on it."""
    options |= given(ask_options=ask_options, max_new_tokens=max_new_tokens, forced=forced)
    print_text(str(fcdb.open(db).generate(model, queries, quiet=quiet, **options)))


COMMANDS = (run, ingest, analyze, patch, transfer, generate)
