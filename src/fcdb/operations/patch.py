"""Activation patching and circuits, which run the model again."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from fcdb.operation import Flag, command, operation
from fcdb.parameters import Condition, Where
from fcdb.patching import tables  # noqa: F401 (Importing it declares the tables.)
from fcdb.patching.options import DRAWN_EDGES, CircuitOptions, PatchOptions, SweepName, short_name
from fcdb.printing import print_records, print_relation, print_text
from fcdb.terminal import Reporter

if TYPE_CHECKING:
    from fcdb.handles import ExperimentHandle
    from fcdb.patching.circuit_tables import Circuit


_LARGEST_EFFECTS = """
    SELECT sweep, variant, readout, reverse, metric, layer, head, position,
           avg(patched - target) AS effect, count(*) AS n
    FROM patching WHERE contains(variant, '>') AND NOT self_test
    GROUP BY ALL ORDER BY abs(effect) DESC NULLS LAST LIMIT 10"""


@operation(stores_results=True, options=PatchOptions)
def patch(
    exp: "ExperimentHandle",
    sweep: SweepName | None = None,
    *,
    where: Where = None,
    quiet: bool = False,
    **options: Any,
) -> int:
    """Run activation patching, or resume it. This loads the model.

    Each patch replaces one activation of a run with that of another run, and measures the change in
    the logits. The rows go to the table `patching`. Patches that are stored already are not run
    again. Pairs and multiple choice have runs to patch between, and get summaries in
    `patch_curves`. For any other study, give `source` and `target`, or set its `contrast`.

    Returns
    -------
    The number of new rows.

    Examples
    --------
    >>> exp.patch("contrast", source="clean", target="corrupt", metric="kl")  # doctest: +SKIP
    """
    from fcdb.studies.study import study_or_base

    checked, reporter = PatchOptions(sweep=sweep, **options), Reporter(quiet)
    study, query_ids = study_or_base(exp.manifest.settings.kind)(), exp._view(where=where).query_ids
    setup = study.patch_setup(exp, checked, reporter)
    from fcdb.patching import pipeline

    n_rows = pipeline.patch(setup, query_ids, checked, reporter)
    study.summarise_patches(exp, reporter)
    return n_rows


@command(patch, "patch")
def _patch(exp: "ExperimentHandle", call: "partial[Any]") -> None:
    n_rows, sweep = call(exp), call.keywords.get("sweep")
    if not exp.is_forced_completion or call.keywords.keys() & {"source", "target", "tokens"}:
        print_text("The largest mean effects:")
        print_relation(exp.sql(_LARGEST_EFFECTS), "table")
        return print_text(f"\n{exp.name}: {n_rows:,} new rows in patching.")
    summary = "`fcdb sql --saved table6` and `--saved patch_sites` summarise them."
    if sweep in ("contrast", "attribution", "path", "zero", "mean"):
        _print_top_sites(exp, sweep, call.keywords.get("site"), call.keywords.get("to"))
        summary = "`fcdb sql --saved patch_top` lists every sweep's strongest sites."
    print_text(f"{exp.name}: {n_rows:,} new rows in patching. {summary}")


def _print_top_sites(exp: "ExperimentHandle", sweep: str, site: str | None, to: str | None) -> None:
    from fcdb.patching.sweeps import path_variant

    rows = exp.saved("patch_top").df()
    rows = rows[rows["sweep"].str.startswith(f"{sweep}_{short_name('site', site) or ''}")]
    if sweep == "path":
        rows = rows[rows["variant"] == path_variant(to, exp.manifest.shape)]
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


@operation(stores_results=True, options=CircuitOptions)
def circuit(
    exp: "ExperimentHandle",
    *,
    where: Where = None,
    test: Condition = None,
    quiet: bool = False,
    **options: Any,
) -> "Circuit":
    """Score every edge between heads and MLPs, and test the best on held-out prompts.

    Edges are scored by attribution patching and by integrated gradients, between the source and the
    target run. For pairs, those are each prompt and its contrast prompt. The rows go to the tables
    `edges` and `faithfulness`. This loads the model, unless the circuit is stored already.

    Parameters
    ----------
    test
        A SQL condition that selects the queries to hold out. The default is a seeded half.

    Returns
    -------
    The circuit. It has the DataFrames `edges` and `faithfulness`, the query ids `scored` and
    `held_out`, the method `top(n_edges, method)`, and `completeness`.

    Notes
    -----
    The time grows with the number of queries, and 50 to 200 are often enough. In the default split,
    queries that share a prompt or a contrast prompt stay on one side. With your own `test`, other
    queries that share a prompt with a held-out one are not scored. The empty and the complete
    circuit are always tested.

    Changing only `sizes` keeps the edges' scores. Any other change needs a new `name`, or
    `replace=True`. The manual's page "Circuits" defines edges, scores and faithfulness, and lists
    the supported models.
    """
    from fcdb.studies.study import study_or_base

    checked, reporter = CircuitOptions(**options), Reporter(quiet)
    setup = study_or_base(exp.manifest.settings.kind)().patch_setup(exp, checked, reporter)
    query_ids, test_ids = (exp._view(where=condition).query_ids for condition in (where, test))
    from fcdb.patching.circuits import find_circuit

    return find_circuit(setup, query_ids, test_ids, checked, reporter)


@command(circuit, "circuit")
def _circuit(
    exp: "ExperimentHandle",
    call: "partial[Any]",
    figure: Annotated[Path | None, Flag(kind=Path)] = None,
    edges: int = DRAWN_EDGES,
) -> None:
    """Score every edge between heads and MLPs, test the best on held-out prompts, and draw them.

    Parameters
    ----------
    figure
        The png, svg or pdf file to draw in. The default is EXPERIMENT-circuit.png.
    edges
        The number of edges that the figure shows.
    """
    from fcdb.report.circuit_charts import require_drawable, save_figure

    require_drawable(figure := figure or Path(f"{exp.name}-circuit.png"), edges)
    found = call(exp)
    print_text(str(found))
    save_figure(found, figure, edges)
    print_text(f"\nThe graph is in {figure}, and the numbers in the tables edges and faithfulness.")
