"""The commands that split a logit difference into its parts, and that steer it."""

from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import fcdb
from fcdb.cli.options import Db, Device, DeviceMap, ModelFolder, Quiet, TextFormat, Trust
from fcdb.cli.output import print_json, print_records, print_relation, print_text
from fcdb.patching.steering_options import SteerMode
from fcdb.store.captures import Site

if TYPE_CHECKING:
    import pandas as pd

N_PARTS_SHOWN = 15
_RESPONSES = """
    SELECT query_id, steer, scale, response FROM steering
    WHERE steer IN ($steer, $steer || '-random') AND list_contains($scales, scale)
    QUALIFY query_id = min(query_id) OVER () ORDER BY ALL"""
Experiment = Annotated[str | None, Argument(help="Default: the only one.")]
Run = Annotated[str | None, Option(help="Default: query, or the only run.")]
Where = Annotated[str | None, Option(metavar="SQL", help="A condition on queries.")]
Token = Annotated[
    list[str] | None,
    Option(
        metavar="TEXT",
        help="Give it twice, to compare two tokens such as ' Yes' and ' No'. Default: each "
        "query's right and wrong answer.",
    ),
]


def attribute(
    experiment: Experiment = None,
    token: Token = None,
    run: Run = None,
    readout: Annotated[str | None, Option(help="Default: the run's last token.")] = None,
    where: Where = None,
    output: TextFormat = "table",
    quiet: Quiet = False,
    db: Db = None,
) -> None:
    """Split a logit difference among the embedding, the heads and the MLPs, without the model."""
    chosen = fcdb.open(db).one(experiment)
    parts = chosen.attribution(token or None, run=run, readout=readout, where=where, quiet=quiet)
    if output == "json":
        return print_json(parts.to_dict("records"))
    shown = parts.loc[parts["logit_diff"].abs().nlargest(N_PARTS_SHOWN).index]
    labels = shown[["component", "block", "head"]].astype(object).where(shown.notna(), "")
    print_records(labels.assign(logit_diff=_intervals(shown, "logit_diff", "")).to_dict("records"))
    totals = parts.groupby("component", sort=False)["logit_diff"].sum()
    print_text(
        f"\nThose are the largest of {len(parts):,} parts, {_basis(parts)}. "
        "The table attribution has them all.\n"
        f"They sum to the mean logit difference, {totals.sum():.3f}: "
        f"{', '.join(f'{name} {total:.3f}' for name, total in totals.items())}."
    )


def steer(
    experiment: Experiment = None,
    *,
    direction: Annotated[
        str,
        Option(help="probe:NAME, mean_difference:COLUMN, feature:SAE:N, a .npy or .safetensors."),
    ],
    layer: Annotated[
        str | None,
        Option(
            "--layer",
            "--layers",
            help="As in 8, 6,9 or 8:16. Default: the SAE's, or the only stored one.",
        ),
    ] = None,
    scale: Annotated[
        str, Option(help="h becomes h + scale * direction, as in -4,4. Scale 0 always runs too.")
    ] = "1",
    generate: Annotated[int, Option(help="Also write up to this many tokens.")] = 0,
    mode: Annotated[
        SteerMode, Option(help="project_out removes the share `scale` of h's part along it.")
    ] = "add",
    site: Annotated[Site, Option(help="What to edit. It need not be stored.")] = "resid",
    positions: Annotated[
        str, Option(help="all, last (and what follows), generated, numbers, spans or segments.")
    ] = "all",
    length: Annotated[float | None, Option(help="First make the direction this long.")] = None,
    token: Token = None,
    probe: Annotated[str | None, Option(help="Also read this stored probe under the edit.")] = None,
    probe_layer: Annotated[int | None, Option(help="Default: the probe's last.")] = None,
    run: Run = None,
    where: Where = None,
    seed: Annotated[int, Option(help="It draws the random direction.")] = 0,
    name: Annotated[str | None, Option(help="Default: the direction's, with a digest.")] = None,
    replace: Annotated[
        bool, Option("--replace", help="Delete the rows of another edit that has this name.")
    ] = False,
    model: ModelFolder = None,
    device: Device = None,
    device_map: DeviceMap = None,
    trust_remote_code: Trust = False,
    output: TextFormat = "table",
    quiet: Quiet = False,
    db: Db = None,
) -> None:
    """Add or project out a direction, beside a random one, or resume that. This loads the model."""
    chosen = fcdb.open(db).one(experiment)
    effects = chosen.steer(
        direction,
        layer,
        scale,
        generate=generate,
        mode=mode,
        site=site,
        positions=positions,
        length=length,
        tokens=token or None,
        probe=probe,
        probe_layer=probe_layer,
        run=run,
        where=where,
        seed=seed,
        name=name,
        replace=replace,
        model=model,
        device=device,
        device_map=device_map,
        trust_remote_code=trust_remote_code,
        quiet=quiet,
    )
    if output == "json":
        return print_json(effects.to_dict("records"))
    changes = {c: _intervals(effects, c, f"{c}_") for c in ("effect", "random", "difference")}
    shown = effects[["measure", "scale", "mean"]].round({"mean": 3}).assign(**changes)
    print_records(shown.to_dict("records"))
    print_text(
        f"\nEffects are changes from scale 0, {_basis(effects)}. "
        f"In the table steering, this edit is {effects['steer'][0]!r}."
    )
    if generate:
        asked = {"steer": effects["steer"][0], "scales": effects["scale"].tolist()}
        print_text("\nThe responses to one query:")
        print_relation(chosen.sql(_RESPONSES, asked), "table")


def _basis(rows: "pd.DataFrame") -> str:
    from fcdb.analysis.statistics import MIN_QUERIES

    if (n_queries := rows["n"].max()) < MIN_QUERIES:
        return f"without intervals, which need {MIN_QUERIES} queries"
    return f"with 95% intervals over {n_queries:,} queries"


def _intervals(rows: "pd.DataFrame", column: str, prefix: str) -> list[str]:
    """Return each estimate as text, with its interval if there were enough queries for one."""
    figures = rows[[column, f"{prefix}low", f"{prefix}high"]].itertuples(index=False)
    return [
        f"{mean:+.3f} ({low:+.3f} to {high:+.3f})" if low < high else f"{mean:+.3f}"
        for mean, low, high in figures
    ]


COMMANDS = (attribute, steer)
