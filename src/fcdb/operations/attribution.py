"""Direct logit attribution, which needs no model."""

from functools import partial
from typing import TYPE_CHECKING, Any

from fcdb.errors import UsageError
from fcdb.operation import command, operation
from fcdb.parameters import Name, PromptRun, Replace, Save, SiteName, TextFormat, TokenPair, Where
from fcdb.printing import basis_of, intervals, print_json, print_records, print_text
from fcdb.store.tables import Table
from fcdb.terminal import Reporter

if TYPE_CHECKING:
    import pandas as pd

    from fcdb.handles import ExperimentHandle

ATTRIBUTION = Table(
    "attribution",
    """query_id:text run:text component:text block:int head:int logit_diff
    readout:text token_id:int other_token_id:int name:text""",
    "fcdb attribute",
)
N_PARTS_SHOWN = 15


@operation(stores_results=True)
def attribution(
    exp: "ExperimentHandle",
    tokens: TokenPair = None,
    *,
    site: SiteName | None = None,
    run: PromptRun = None,
    readout: str | None = None,
    where: Where = None,
    name: Name = None,
    save: Save = True,
    replace: Replace = False,
    quiet: bool = False,
) -> "pd.DataFrame":
    """Split a logit difference among the embedding, the heads and the MLPs, without the model.

    The final norm's scale is held at its actual value, so the parts sum to the model's logit
    difference. Each query's parts are stored in the table `attribution`. The experiment needs the
    sites resid and head_out.

    Parameters
    ----------
    site
        Return only the parts that this site adds: head_out for the heads, attn_out for each block's
        whole attention, or mlp_out for the MLPs. The default, resid, gives every part. The table
        gets every part in any case.
    readout
        The token at which the logits are read. The default is the run's last.

    Returns
    -------
    One row for each part, with its mean `logit_diff` over the queries and a 95% interval.

    Notes
    -----
    These are direct effects. A head that acts only through later heads gets no credit here, and
    `patch` finds such heads. Each norm on the way to the logits is held at the divisor that it had
    for that query, including a norm on attention's output, as in Gemma 2 and OLMo 2.

    Each part has one of these values of `component`:

    - `embedding`: layer 0 of `resid`, with any position embedding.
    - `head`: what one head adds through its block's output projection. This includes the head's
      value bias, which TransformerLens moves elsewhere.
    - `mlp`: what one block's MLP adds.
    - `bias`: with a block, the bias of that block's attention output projection. Without a block,
      the biases of the final norm and the unembedding.
    - `attention`: what all of a block's heads add together, if `head_out` is not stored.
    - `softcap`: the change that capping the logits makes, in a model such as Gemma 2. The other
      parts then sum to the difference before the cap.
    - `other`: everything that is not stored or cannot be separated.

    The stored sites decide how fine the split is:

    - `resid` and `head_out` give every head. An MLP's part is what its block adds besides
      attention.
    - With `mlp_out` as well, each MLP is measured directly. If the parts then do not sum to the
      logit difference, the call is refused.
    - `resid` with `attn_out` or `mlp_out` gives each block's `attention` and `mlp`.
    - If only some layers are stored, they must include the last. The rest count as `other`.

    A block counts as `other` if it does more than add an attention output and an MLP output to its
    input. Unless `mlp_out` is stored, so does the MLP of a hybrid model's block that has no
    attention, and the MLPs of a model with your own hooks.

    An ingest of `head_out` also stores each block's output projection, once for all experiments of
    a model, and checks it against what the block really adds. That takes 28 MB for GPT-2, and about
    2 GB for a 7B model.
    """
    from fcdb.analysis.attribution import SITE_COMPONENTS, Attribution, attribution_key
    from fcdb.frames import PrintableFrame
    from fcdb.store.materialize import Output, Part, materialize

    exp.folder.require_causal_model()
    if site is not None and site not in SITE_COMPONENTS:
        raise UsageError(
            f"{site} is not added to the residual stream, so it has no direct part in the logits. "
            f"Give `--site` one of {', '.join(SITE_COMPONENTS)}."
        )
    view, reporter, attrs = exp._view(where=where), Reporter(quiet), exp._coverage()
    split = Attribution.of(view, tokens, run, readout)

    def compute(output: Output) -> None:
        for rows in split.rows(reporter):
            output.append(ATTRIBUTION, rows.assign(name=name))

    parameters = {"tokens": split.tokens, "readout": split.readout, "queries": view.fingerprint}
    part = Part(ATTRIBUTION, attribution_key(split.run, name), parameters)
    result = materialize(view.folder, [part], compute, replace=replace, save=save)
    return PrintableFrame.of(split.summary(result.read(ATTRIBUTION), site, reporter), attrs)


@command(attribution, "attribute")
def _attribute(exp: "ExperimentHandle", call: "partial[Any]", output: TextFormat = "table") -> None:
    parts = call(exp)
    if output == "json":
        return print_json(parts.to_dict("records"))
    shown = parts.loc[parts["logit_diff"].abs().nlargest(N_PARTS_SHOWN).index]
    labels = shown[["component", "block", "head"]].astype(object).where(shown.notna(), "")
    print_records(labels.assign(logit_diff=intervals(shown, "logit_diff", "")).to_dict("records"))
    totals = parts.groupby("component", sort=False)["logit_diff"].sum()
    is_whole = call.keywords.get("site") in (None, "resid", "residual")
    whole = "the mean logit difference, " if is_whole else ""
    print_text(
        f"\nThose are the largest of {len(parts):,} parts, {basis_of(parts)}. "
        "The table attribution has them all.\n"
        f"They sum to {whole}{totals.sum():.3f}: "
        f"{', '.join(f'{name} {total:.3f}' for name, total in totals.items())}."
    )
