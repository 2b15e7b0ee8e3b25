"""The command that stores a sparse autoencoder's features."""

from typing import Annotated

from typer import Argument, Option

import fcdb
from fcdb.cli.options import Db, Quiet, Scheduler, TextFormat
from fcdb.cli.output import print_json, print_records
from fcdb.errors import UsageError
from fcdb.store.captures import Site

_SHOWN = ("sae", "site", "layer", "centred", "n_tokens", "n_features", "fvu", "l0", "n_dead")


def encode(
    arguments: Annotated[
        list[str] | None,
        Argument(
            metavar="[EXPERIMENT] SAE",
            help="The experiment, unless there is only one. Then the SAE's folder or file, or "
            "OWNER/REPO/FOLDER on the hub.",
        ),
    ] = None,
    sae: Annotated[str | None, Option(help="The SAE, in place of the last argument.")] = None,
    name: Annotated[
        str | None, Option(help="Its name in the tables. Default: its folder's.")
    ] = None,
    site: Annotated[Site | None, Option(help="The site it reads, if its files do not say.")] = None,
    layer: Annotated[int | None, Option(help="The layer it reads, likewise.")] = None,
    where: Annotated[str | None, Option(metavar="SQL", help="A condition on queries.")] = None,
    readout: Annotated[
        str | None, Option(help="Encode only this readout. Default: every token.")
    ] = None,
    centre: Annotated[
        bool | None,
        Option(help="Subtract each state's mean over units. Default: as the SAE was trained."),
    ] = None,
    input_scale: Annotated[float | None, Option(help="Multiply the states by this first.")] = None,
    force: Annotated[
        bool, Option("--force", help="Go ahead against what the SAE's config says.")
    ] = False,
    scheduler: Scheduler = None,
    output: TextFormat = "table",
    quiet: Quiet = False,
    db: Db = None,
) -> None:
    """Store the features that a sparse autoencoder finds in each token."""
    words = [*(arguments or ()), *([] if sae is None else [sae])]
    if len(words) not in (1, 2):
        raise UsageError("Name one SAE, as in `fcdb encode EXPERIMENT FOLDER`.")
    experiment = fcdb.open(db).one(words[0] if len(words) == 2 else None)
    row = experiment.encode(
        words[-1],
        name=name,
        site=site,
        layer=layer,
        where=where,
        readout=readout,
        centre=centre,
        input_scale=input_scale,
        force=force,
        scheduler=scheduler,
        quiet=quiet,
    )
    if output == "json":
        print_json(row)
        return
    print_records([row], _SHOWN)
    if quiet and row["mismatch"]:  # Otherwise `encode` has already said it.
        print(row["mismatch"])


COMMANDS = (encode,)
