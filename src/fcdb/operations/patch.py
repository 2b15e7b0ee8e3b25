"""Activation patching and circuits, which run the model again."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from fcdb.errors import UsageError
from fcdb.operation import Flag, command, operation
from fcdb.parameters import Condition, Where
from fcdb.patching import tables  # noqa: F401 (Importing it declares the tables.)
from fcdb.patching.options import DRAWN_EDGES, CircuitOptions, PatchOptions, SweepName
from fcdb.printing import print_records, print_text
from fcdb.terminal import Reporter

if TYPE_CHECKING:
    from fcdb.handles import ExperimentHandle
    from fcdb.patching.circuit_tables import Circuit
    from fcdb.patching.patches import Patches


@operation(stores_results=True, options=PatchOptions)
def patch(
    exp: "ExperimentHandle",
    sweep: SweepName | None = None,
    *,
    where: Where = None,
    quiet: bool = False,
    **options: Any,
) -> "Patches":
    """Run activation patching, or resume it. This loads the model.

    Each patch replaces one activation of a run with that of another run, and measures the change in
    the logits. The rows go to the table `patching`. Patches that are stored already are not run
    again. Pairs and multiple choice have runs to patch between, and their study also stores
    summaries. For any other study, give `source` and `target`, or set its `contrast`. For
    plain texts, those are the ids of two queries.

    Returns
    -------
    The number of new rows, as an int that also has the attribute `rows`. That is a DataFrame of
    the call's sweeps on the selected queries, including any rows that were stored already.

    Examples
    --------
    >>> exp.patch("contrast", source="clean", target="corrupt", metric="kl")  # doctest: +SKIP
    """
    from fcdb.studies.study import study_or_base

    exp.folder.require_causal_model()
    checked, reporter = PatchOptions(sweep=sweep, **options), Reporter(quiet)
    study, query_ids = study_or_base(exp.manifest.settings.kind)(), exp._view(where=where).query_ids
    setup = study.patch_setup(exp, checked, reporter)
    from fcdb.patching import pipeline

    patches = pipeline.patch(setup, query_ids, checked, reporter)
    if patches.is_stored:
        study.summarise_patches(exp, reporter)
    return patches


@command(patch, "patch")
def _patch(exp: "ExperimentHandle", call: "partial[Any]") -> None:
    from fcdb.studies.study import study_or_base

    patches = call(exp)
    overview = study_or_base(exp.manifest.settings.kind)().patch_overview(exp, patches)
    for title, rows in overview.tables.items():
        if len(rows):
            print_text(f"{title}:")
            shown = rows.dropna(axis=1, how="all")
            print_records(shown.astype(object).where(shown.notna(), "").to_dict("records"))
            print()
    outcome = "new rows in patching" if patches.is_stored else "rows, which were not stored"
    print_text(f"{exp.name}: {patches:,} {outcome}. {overview.advice}".strip())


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

    exp.folder.require_causal_model()
    checked, reporter = CircuitOptions(**options), Reporter(quiet)
    setup = study_or_base(exp.manifest.settings.kind)().patch_setup(exp, checked, reporter)
    if (checked.metric or setup.by_position.metric) == "loss":
        raise UsageError("A circuit is measured at one token, so not by loss. Use `--metric kl`.")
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
