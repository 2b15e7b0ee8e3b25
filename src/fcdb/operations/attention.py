"""Attention patterns on demand, and scores of what each head attends to."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from fcdb.errors import NotFoundError, UsageError
from fcdb.model.edits import listed_words
from fcdb.operation import command, operation
from fcdb.parameters import Layers, Name, OneRun, Replace, RowFormat, Save, Where
from fcdb.printing import print_rows, print_text
from fcdb.store.tables import Table
from fcdb.terminal import Reporter, human_size

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr

    from fcdb.handles import ExperimentHandle

HEAD_SCORES = Table(
    "head_scores",
    """name:text layer:int head:int previous_token induction duplicate_token sink
    n_tokens:int n_repeats:int""",
    "fcdb head-scores",
)
MAX_PATTERN_BYTES = 2**32
N_HEADS_SHOWN = 5


@operation()
def attention(
    exp: "ExperimentHandle",
    query_id: str | int,
    run: str | None = None,
    *,
    layers: Layers = None,
    heads: int | Sequence[int] | None = None,
) -> "xr.DataArray":
    """Return one run's attention weights. Those that are not stored are rebuilt from q and k.

    Parameters
    ----------
    query_id
        The query's id.
    run
        The run's name. It can be left out if the query has only one.
    heads
        The number of a head, or several. The default is all.

    Returns
    -------
    An array (block, head, token, source) in memory, where `token` attends to `source`. Both have
    their `text` and `source_text` as coordinates.

    Notes
    -----
    The sites q and k take disk in proportion to a text's length, and weights to its square. The
    rebuilt weights follow the model's own scale, window, softcap, learned sinks and bias by
    distance, which the ingest measured and tested. They carry the rounding of the stored values, so
    keep q and k in float32 if the patterns matter. More than 4 GiB of weights are refused.

    Examples
    --------
    >>> exp.attention("q001", layers=5, heads=5).squeeze().plot()  # doctest: +SKIP
    """
    import numpy as np
    import xarray as xr

    from fcdb.store.patterns import Patterns, pattern_blocks

    blocks, every = pattern_blocks(exp.manifest, layers), np.arange(exp.manifest.shape.n_heads)
    words = listed_words("heads", every if heads is None else heads)
    if not set(words) <= set(map(str, every)):
        raise UsageError(f"heads must be numbers from 0 to {every[-1]}, not {heads!r:.80}.")
    chosen = np.array(words, np.int64)
    selection = exp._one_run(query_id, run, columns=[])
    [row] = selection.tokens(["texts"]).itertuples()
    shape = (len(blocks), len(chosen), row.n_tokens, row.n_tokens)
    if (n_bytes := 4 * int(np.prod(shape))) > MAX_PATTERN_BYTES:
        raise UsageError(f"These weights take {human_size(n_bytes)}. Give fewer layers or heads.")
    weights = np.empty(shape, np.float32)
    for block, of_block in zip(blocks, weights, strict=True):
        of_block[:] = Patterns(selection.activations, block, [row]).read(0, chosen)
    positions, texts = np.arange(row.n_tokens), np.asarray(row.texts, object)
    dims = {"block": blocks, "head": chosen, "token": positions, "source": positions}
    labels = {"text": ("token", texts), "source_text": ("source", texts)}
    return xr.DataArray(weights, dims | labels, list(dims), "attention")


@operation(stores_results=True)
def head_scores(
    exp: "ExperimentHandle",
    *,
    layers: Layers = None,
    where: Where = None,
    run: OneRun = None,
    name: Name = None,
    save: Save = True,
    replace: Replace = False,
    quiet: bool = False,
) -> "pd.DataFrame":
    """Score every head for previous-token, induction, duplicate-token and sink behaviour.

    It needs the sites q and k, or all attention weights, and no model. The rows go to the table
    `head_scores`.

    Returns
    -------
    One row for each `layer` and `head`. Each score is a mean share of a token's attention, from 0
    to 1. `previous_token` is the share on the token before it. `duplicate_token` is that on earlier
    copies of itself, and `induction` that on the tokens which followed those copies. Both are means
    over the tokens that have a copy, of which there are about `n_repeats`. `sink` is the share on
    position 0, together with any sink that the model has learned.

    Notes
    -----
    Only `sink` counts the weight on position 0, and no score counts that token's own attention.
    Without repeated tokens, `induction` and `duplicate_token` are NaN. Induction heads stand out
    most on random tokens that are given twice, since a head has then no other use for them.

    Examples
    --------
    >>> exp.head_scores().nlargest(5, "induction")  # doctest: +SKIP
    """
    from fcdb.analysis import head_scores as scoring
    from fcdb.frames import PrintableFrame
    from fcdb.store.materialize import Output, Part, materialize
    from fcdb.store.patterns import pattern_blocks

    blocks, view = pattern_blocks(exp.manifest, layers), exp._view(None, where, run)
    attrs, name, selection = exp._coverage(), name or "heads", view.selection([])
    if selection.runs.empty:
        raise NotFoundError("No stored query is selected. Check `--where`, or finish the ingest.")
    part = Part(HEAD_SCORES, name, {"layers": blocks, "queries": view.fingerprint, "run": run})

    def compute(output: Output) -> None:
        rows = scoring.head_scores(selection, blocks, Reporter(quiet))
        output.append(HEAD_SCORES, rows.assign(name=name))

    result = materialize(view.folder, [part], compute, replace=replace, save=save)
    return PrintableFrame.of(result.read(HEAD_SCORES).drop_columns("name").to_pandas(), attrs)


@command(head_scores, "head-scores")
def _head_scores(
    exp: "ExperimentHandle", call: Callable[..., Any], output: RowFormat = "table"
) -> None:
    import pandas as pd

    from fcdb.analysis.head_scores import BEHAVIOURS

    rows = call(exp)
    if output != "table":
        return print_rows(rows, output)

    def best(behaviour: str) -> "pd.Series[str]":
        top = rows.dropna(subset=behaviour).nlargest(N_HEADS_SHOWN, behaviour)
        cells = top[["layer", "head", behaviour]].itertuples(index=False)
        return pd.Series([f"{layer}.{head} ({score:.2f})" for layer, head, score in cells])

    print_rows(pd.DataFrame({name: best(name) for name in BEHAVIOURS}).fillna(""), output)
    print_text(f"\nThese are the best of {len(rows):,} heads. --format csv gives them all.")
