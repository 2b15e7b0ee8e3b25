"""The command that finds circuits."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

import fcdb
from fcdb.cli.options import Db, Device, DeviceMap, ModelFolder, Quiet, Trust
from fcdb.cli.output import print_text
from fcdb.errors import UsageError
from fcdb.patching.options import DRAWN_EDGES, MetricName


def circuit(
    experiment: Annotated[str | None, typer.Argument(help="Default: the only one.")] = None,
    where: Annotated[str | None, Option(metavar="SQL", help="A condition on queries.")] = None,
    test: Annotated[
        str | None, Option(metavar="SQL", help="Which of them to hold out. Default: a seeded half.")
    ] = None,
    metric: Annotated[MetricName, Option(help="What the circuit is to keep.")] = "logit_diff",
    steps: Annotated[
        int | None, Option(help="Of the integrated gradients. Default: as many as they need.")
    ] = None,
    sizes: Annotated[
        str | None, Option(metavar="N,...", help="The circuits to try. Default: 10, 20, 50 and up.")
    ] = None,
    seed: Annotated[int, Option(help="Of the held-out half and the random circuits.")] = 0,
    figure: Annotated[
        Path | None, Option(help="A png, svg or pdf file. Default: EXPERIMENT-circuit.png.")
    ] = None,
    edges: Annotated[int, Option(help="How many edges the figure shows.")] = DRAWN_EDGES,
    model: ModelFolder = None,
    device: Device = None,
    device_map: DeviceMap = None,
    trust_remote_code: Trust = False,
    quiet: Quiet = False,
    db: Db = None,
) -> None:
    """Score every edge between heads and MLPs, try the best on held-out prompts, and draw them."""
    from fcdb.report.circuit_charts import require_drawable, save_figure

    chosen = fcdb.open(db).one(experiment)
    require_drawable(figure := figure or Path(f"{chosen.name}-circuit.png"), edges)
    found = chosen.circuit(
        where=where,
        test=test,
        metric=metric,
        steps=steps,
        sizes=None if sizes is None else _numbers(sizes),
        seed=seed,
        model=model,
        device=device,
        device_map=device_map,
        trust_remote_code=trust_remote_code,
        quiet=quiet,
    )
    print_text(str(found))
    save_figure(found, figure, edges)
    print_text(f"\nThe graph is in {figure}, and the numbers in the tables edges and faithfulness.")


def _numbers(sizes: str) -> list[int]:
    try:
        return [int(size) for size in sizes.split(",")]
    except ValueError:
        raise UsageError(f"--sizes takes numbers of edges, as in 50,200, not {sizes!r}.") from None


COMMANDS = (circuit,)
