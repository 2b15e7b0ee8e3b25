"""What a model predicted at each token, and how two models' predictions differ."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

from fcdb.analysis.predictions.tables import DIVERGENCES, TOP_K
from fcdb.operation import command, operation
from fcdb.parameters import OneRun, RowFormat, Save, WhereTokens
from fcdb.printing import print_rows, print_text
from fcdb.terminal import Reporter
from fcdb.validation import Between

if TYPE_CHECKING:
    import pandas as pd

    from fcdb.handles import DatabaseHandle, ExperimentHandle

MAX_TOP_K = 1000
N_ROWS_SHOWN = 20


@operation(stores_results=True)
def predictions(
    exp: "ExperimentHandle",
    *,
    top_k: Annotated[int, Between(1, MAX_TOP_K)] = TOP_K,
    where: WhereTokens = None,
    run: OneRun = None,
    save: Save = True,
    quiet: bool = False,
) -> "pd.DataFrame":
    """Give each token's log-probability and rank, with the entropy and the top alternatives.

    They are computed from the stored last layer, without the model, and stored in the table
    `predictions`. Its columns then work in conditions and probes, as in `where="logprob < -8"`.

    Parameters
    ----------
    top_k
        The number of most likely tokens to list at each position.

    Returns
    -------
    One row for each `query_id`, `run` and `position`, with the token's `token_id` and `text`.
    `logprob` and `rank` are those of that token, given the tokens before it, and the most likely
    token has rank 1. `entropy`, `top_token_ids`, `top_texts` and `top_logprobs` describe the same
    distribution. Logarithms are natural, and all six values are missing at position 0.

    Notes
    -----
    No shift is needed: a row's values come from the state at the previous position. So no row
    describes what would follow a run's last token, for which `lens` gives the logits.

    Stored rows are read back, including those of an ingest with `predictions=True`, and only the
    missing partitions are computed. A larger `top_k` than the stored one computes all again, and a
    smaller one leaves the table as it is. A call with `where` or `run` stores nothing, so the table
    never holds only a selection. If the experiment grows, the table is partial until the next call.

    The states' rounding carries over, so in an int8 or float16 experiment, the rows of an ingest
    with `predictions=True` are more exact. The logits are held for a few hundred tokens at a time.
    The returned rows take about 200 bytes for each token.

    Examples
    --------
    >>> exp.predictions().nsmallest(10, "logprob")  # doctest: +SKIP
    """
    from fcdb.analysis.predictions.from_states import predictions_of
    from fcdb.analysis.predictions.tokens import for_display

    exp.folder.require_causal_model()
    attrs, view = exp._coverage(), exp._view("resid", where, run)
    rows = for_display(view.folder, predictions_of(view, top_k, save, Reporter(quiet)))
    rows.attrs = attrs
    return rows


@command(predictions, "predictions")
def _predictions(
    exp: "ExperimentHandle", call: Callable[..., Any], output: RowFormat = "table"
) -> None:
    rows = call(exp)
    if output != "table":
        return print_rows(rows, output)
    print_rows(rows.head(N_ROWS_SHOWN).drop(columns=["top_token_ids", "top_logprobs"]), output)
    _print_summary(rows, "first", "logprob")


@operation(stores_results=True)
def divergence(
    db: "DatabaseHandle",
    first: Any,
    second: Any,
    *,
    where: WhereTokens = None,
    run: OneRun = None,
    save: Save = True,
    quiet: bool = False,
) -> "pd.DataFrame":
    """Give the KL divergence between two experiments' predictions of each token.

    Both must store their last layer at every token, which goes through each one's own lens. The
    rows are stored in the first experiment's table `divergences`.

    Parameters
    ----------
    first
        An experiment or its name, such as a base model's. `where` is a condition on its tables.
    second
        An experiment with the same vocabulary and the same tokens, such as a fine-tune's.

    Returns
    -------
    One row for each `query_id`, `run` and `position`, with the token's `token_id` and `text`. `kl`
    is KL(first ‖ second) and `kl_reverse` is KL(second ‖ first), in nats, between the distributions
    that predict that token. `logprob_change` is the token's log-probability in the second minus
    that in the first. All three are missing at position 0. The `attrs` count the shared queries as
    `n_queries`, and the others as `n_only_in_first` and `n_only_in_second`.

    Notes
    -----
    Runs are matched by query id and run name, and those that only one experiment has are left out.
    The call is refused if a matched run has different tokens in the two, or if their vocabularies
    differ. The models may differ in width and depth.

    The stored rows become stale when either experiment grows, and are removed with either. A call
    with `where` or `run` stores nothing, so the table never holds only a selection.

    Examples
    --------
    >>> db.divergence("base", "tuned").nlargest(10, "kl")  # doctest: +SKIP
    """
    import pyarrow as pa

    from fcdb.analysis.predictions.divergence import Divergence
    from fcdb.analysis.predictions.tokens import as_frame, for_display
    from fcdb.store.materialize import Output, Part, due_parts, materialize

    one, other, reporter = db[first], db[second], Reporter(quiet)
    one.folder.require_causal_model()
    other.folder.require_causal_model()
    attrs, view = other._coverage() | one._coverage(), one._view("resid", where, run)
    # The tables that `where` reads are no inputs, since a selection is never stored.
    versions = {"trained_on": [other.name, other.folder.data_version()]}
    part = Part(DIVERGENCES, other.name, versions, inputs={})
    pair = Divergence(view, other.folder)
    for note in pair.notes:
        reporter.say(note)

    def compute(output: Output) -> None:
        for rows in pair.computed(reporter):
            output.append(DIVERGENCES, as_frame(rows))
        output.notes[DIVERGENCES.name] = pair.notes

    if where is None and run is None:
        table = materialize(view.folder, [part], compute, replace=True, save=save).read(DIVERGENCES)
    elif due_parts(view.folder, [part]):
        table = pa.concat_tables([DIVERGENCES.schema.empty_table(), *pair.computed(reporter)])
        if save:
            reporter.say(f"{one.name}: The divergences of a selection are not stored.")
    else:
        table = pair.selected(
            materialize(view.folder, [part], compute, save=False).read(DIVERGENCES)
        )
    rows = for_display(view.folder, table.drop_columns("other_experiment"))
    rows.attrs = attrs | pair.counts
    return rows


@command(divergence, "divergence", ["first", "second"])
def _divergence(
    db: "DatabaseHandle", call: Callable[..., Any], output: RowFormat = "table"
) -> None:
    rows = call(db)
    if output != "table":
        return print_rows(rows, output)
    print_rows(rows.dropna(subset="kl").nlargest(N_ROWS_SHOWN, "kl"), output)
    _print_summary(rows, "most divergent", "kl")


def _print_summary(rows: "pd.DataFrame", which: str, column: str) -> None:
    if rows[column].count():
        print_text(
            f"\nThese are the {which} of {len(rows):,} tokens, whose mean {column} is "
            f"{rows[column].mean():.4g}. --format csv gives them all."
        )
