"""Probes on any column."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any

from fcdb.analysis.probe_options import ProbeOptions
from fcdb.errors import UsageError
from fcdb.operation import Flag, command, operation
from fcdb.parameters import TextFormat
from fcdb.printing import print_json, print_records, print_text
from fcdb.store.tables import Table
from fcdb.terminal import Reporter

if TYPE_CHECKING:
    import xarray as xr

    from fcdb.handles import ExperimentHandle

_PROBE = "probe:text target:text task:text method:text site:text readout:text"
_OPTIONS = "condition:text pooled_over:text groups:texts max_rows:int seed:int estimator:text"
COLUMN_PROBES = Table(
    "column_probes",
    f"""{_PROBE} test_experiment:text layer:int depth metric:text score low high chance baseline
    baseline_kind:text p p_baseline accuracy auroc train_score n:int n_groups:int converged:bool
    {_OPTIONS} permutations:int test_model:text""",
    "fcdb probe",
)
DIRECTIONS = Table(
    "directions",
    f"""{_PROBE} layer:int class:text weights:vector intercept {_OPTIONS} calibration_scale
    calibration_offset attention_query:vector""",
    "fcdb probe",
)
PROBE_PREDICTIONS = Table(
    "probe_predictions",
    """probe:text layer:int query_id:text run:text position:int fold:int score probability label
    predicted label_class:text predicted_class:text method:text site:text readout:text
    pooled_over:text test_experiment:text""",
    "fcdb probe",
    must_be_named=True,
)
PROBE_BASELINES = Table(
    "probe_baselines",
    """probe:text layer:int against:text baseline_score difference difference_low difference_high
    baseline_auroc auroc_difference auroc_difference_low auroc_difference_high method:text site:text
    readout:text pooled_over:text test_experiment:text""",
    "fcdb probe",
    must_be_named=True,
)
# This parameter marks the probes that have held-out predictions and a calibration.
_HELD_OUT = {"held_out": True}
# The digest of a class that is defined in a script can differ between runs of that script.
_ADDITIONS = (*_HELD_OUT, "estimator_code")


def _column_name(option: str, column: Any) -> Any:
    if not isinstance(column, str):
        raise UsageError("Give a column's name. Add labels of your own with exp.annotate.")
    return column


@operation(stores_results=True, options=ProbeOptions)
def probe(
    exp: "ExperimentHandle",
    column: Annotated[str, _column_name],
    *,
    test: Annotated[Any, Flag(metavar="EXP")] = None,
    quiet: bool = False,
    **options: Any,
) -> "xr.Dataset":
    """Fit a probe of a column at each layer, with a p-value and a baseline.

    Scores are cross-validated, and related rows stay in one fold. The scores are stored in
    `column_probes`, each row's held-out prediction in `probe_predictions`, and the weights in
    `directions`, where "probe:NAME" then finds them. A probe's score for a state is
    `state @ weights + intercept`. An estimator that is not linear stores no weights.

    Parameters
    ----------
    column
        The column to predict: of `queries`, `runs` or `tokens`, or of a table that has `query_id`.
        If several tables have it, write TABLE.COLUMN.
    test
        Another experiment of the same model, or its name, on which to score the probe. One of a
        related model needs `allow_other_model`.

    Returns
    -------
    A Dataset by layer. `score` is the balanced accuracy, or R² for a quantity, with a 95% interval
    from `low` to `high`. `baseline` is the best score that needs no model. `p` tests the score
    against permuted labels, and `p_baseline` against the baseline. Both are corrected across
    layers. With the option `baseline`, the dimension `against` lists every baseline, with its
    `baseline_score` and the probe's `difference` from it, in a paired 95% interval from
    `difference_low` to `difference_high`. Two classes also have `baseline_auroc` and
    `auroc_difference`, with its interval. These are stored in `probe_baselines`.

    Notes
    -----
    Every prediction comes from a probe that was not trained on that row. The result also has
    `chance`, the score of always predicting the commonest class or the mean; the plain `accuracy`;
    `auroc`, for two classes; and `converged`. Its attributes are `task`, `classes`,
    `baseline_kind`, the number of rows `n`, `n_groups`, and `notes` on every row that was left out.

    A column of texts, of any two values, or of up to ten whole numbers is treated as classes, of
    which there can be at most 100. Other numbers are a quantity, fitted by regression. Rows with an
    empty label are left out, and so are classes with fewer than five rows or only one group. A
    saved table can supply the column if it has `query_id`, and optionally `run` and `position`.

    For pairs and multiple choice, a query's column is read from the run `query`, which has no
    answer, unless `run` names others. The column `run` itself tells the right answer from the wrong
    one, and leaves out neutral queries. A run that is read at position 0, such as a text of one
    token, has a far longer state than the others. It is left out, unless at least half of the runs
    are like it.

    A probe of tokens leaves out position 0. Tokens that have the same text up to them count once,
    since they have the same state. A query's label is not given to its template's tokens. In the
    column `span`, tokens outside every span have the class `none`. The heads of `head_out` are
    concatenated.

    A repeated call reads the stored result while it is current. A different probe with the same
    name, method, site, readout and test experiment replaces it, with a warning. `directions` holds
    the latest probe of each name and site, fitted to all its training rows.

    The manual's page "How probes are fitted and tested" defines the methods, folds, baselines and
    p-values, and testing on another experiment.

    Examples
    --------
    >>> exp.probe("correct", readout="max", over="segment = 'response'")  # doctest: +SKIP
    """
    from fcdb.analysis.probes.column_probe import ColumnProbe
    from fcdb.store.materialize import Output, Part, due_parts, materialize
    from fcdb.store.results import inputs_read, result_file

    checked, reporter, attrs = ProbeOptions(**options), Reporter(quiet), exp._coverage()
    folder = exp.folder
    # The direction does not depend on the test experiment, so that is looked at only afterwards.
    train = ColumnProbe.training_rows(folder, column, checked)
    fit_inputs, tested = inputs_read(folder), None if test is None else exp._sibling(test)
    if tested is not None and (of_test := tested._coverage()):
        attrs["test_coverage"] = of_test["coverage"]
    fitted = ColumnProbe.of(
        folder, column, train, None if tested is None else tested.folder, checked
    )
    for line in (fitted.description, *fitted.notes):
        reporter.say(f"{exp.name}: {line}")

    def compute(output: Output) -> None:
        fitted.fit(reporter, output.append)
        output.notes[COLUMN_PROBES.name] = fitted.notes

    earlier = [
        Part(DIRECTIONS, fitted.direction_key, fitted.fit_parameters, fit_inputs),
        Part(COLUMN_PROBES, fitted.score_key, fitted.score_parameters),
    ]
    directions, scores = (
        replace(part, parameters={**part.parameters, **_HELD_OUT}, additions=_ADDITIONS)
        for part in earlier
    )
    parts = [directions, scores, replace(scores, table=PROBE_PREDICTIONS)]
    # Fitting it again would take time, and make the results that used its direction stale.
    if not checked.replace and due_parts(folder, [scores]) and not due_parts(folder, earlier):
        parts = earlier
        reporter.say(
            f"{exp.name}: An earlier release stored this probe. `--replace` fits it again, with "
            "held-out predictions and a calibration."
        )
    compared, has_baselines = (
        replace(scores, table=PROBE_BASELINES),
        bool(checked.names("baseline")),
    )
    file, deleting = result_file(folder, PROBE_BASELINES.name, compared.file_stem), []
    if has_baselines:
        parts = [*parts, compared]
    elif file.exists():  # It belongs to the probe that this one replaces.
        deleting = [file]
    result = materialize(
        folder, parts, compute, replace=checked.replace, save=checked.save, deleting=deleting
    )
    rows = result.read(COLUMN_PROBES).to_pandas()
    if not rows["converged"].all():
        reporter.say(f"{exp.name}: Some fits did not converge. `converged` says where.")
    differences = result.read(PROBE_BASELINES).to_pandas() if has_baselines else None
    return fitted.dataset(rows, differences).assign_attrs(attrs)


@command(probe, "probe", ["column"])
def _probe(exp: "ExperimentHandle", call: Callable[..., Any], output: TextFormat = "table") -> None:
    result = call(exp)
    rows = result.drop_dims("against", errors="ignore").to_dataframe().reset_index()
    compared = [name for name, values in result.items() if "against" in values.dims]
    if compared:
        differences = result[compared].drop_vars("depth").to_dataframe(["layer", "against"])
        differences = differences.reset_index()
    if output == "json":
        if compared:
            by_layer = differences.groupby("layer", sort=False)
            rows["baselines"] = [
                own.drop(columns="layer").to_dict("records") for _, own in by_layer
            ]
        return print_json(rows.to_dict("records"))
    print_records(rows.drop(columns=["depth", "chance", "converged"]).round(3).to_dict("records"))
    print_text(
        f"\nThe score is {result.metric}, and chance is {rows['chance'].iloc[0]:.3g}. The best "
        f"baseline is {result.baseline_kind}. p is corrected across layers."
    )
    if compared:
        print_text("\nThe probe's score minus each baseline's, with paired 95% intervals:\n")
        print_records(differences.round(3).to_dict("records"))
