"""Running an experiment's model under edits, and measuring how its predictions change."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Annotated, Any

from fcdb.errors import UsageError
from fcdb.model.edits import EDIT_FLAG, edit_list
from fcdb.operation import command, operation
from fcdb.parameters import Name, OneRun, TextFormat, Where
from fcdb.patching.options import InterveneOptions
from fcdb.printing import basis_of, intervals, print_json, print_records, print_text
from fcdb.terminal import Reporter
from fcdb.validation import printable_name

if TYPE_CHECKING:
    import pandas as pd

    from fcdb.handles import ExperimentHandle

MAX_INTERVENTIONS = 10_000


@operation(stores_results=True, options=InterveneOptions)
def intervene(
    exp: "ExperimentHandle",
    edits: Annotated[Any, EDIT_FLAG],
    *,
    name: Name = None,
    where: Where = None,
    run: OneRun = None,
    quiet: bool = False,
    **options: Any,
) -> "pd.DataFrame":
    """Apply some edits together, and measure the change in every token's prediction.

    This loads the model. Each token's log-probability and KL divergence go to the table
    `interventions`, beside those under a matched random control.

    Parameters
    ----------
    edits
        One or more of `fcdb.Edit`, or of texts such as 'head_out 9 zero heads=6,9'. In a shell,
        repeat the option. In Python, a dict of such lists by name runs several interventions, which
        is much faster than a call for each.

    Returns
    -------
    For each intervention, a row for the measure `logprob` and one for `kl`. `mean` is the measure
    under the edits, `effect` is its change from the unedited model, `random` is that of the
    control, and `difference` is `effect` minus `random`. They are means over `n_tokens` tokens.
    Their 95% intervals, such as `effect_low` to `effect_high`, come from resampling the `n`
    queries, and need at least five.

    Notes
    -----
    As in `predictions`, a token's row is about the prediction of that token, so an edit at one
    position first shows at the next. `kl` is KL(unedited ‖ edited) over the vocabulary, in nats.

    Each edit's control acts at the same site, layer and tokens. If the edit names some heads or
    units and has no vector as its value, the control does the same to as many others, provided that
    the layer has enough. The control of noise is another draw of it. Any other control moves each
    token as far as the edit does, in one random direction. The intervals hold for the control that
    was drawn, so try another `seed` before you rely on a difference.

    Only the blocks from the first edited one on are run under the edits. The unedited pass starts
    from the deepest stored layer of `resid` at or below that block, if every token is stored
    exactly. A repeated call reads the stored rows, so another `over` costs nothing. The rows become
    stale when the experiment grows. They are held in memory until all are computed, at about 50
    bytes for each token and intervention.

    Examples
    --------
    >>> edits = [fcdb.Edit("head_out", 9, "zero", heads=[6, 9])]  # doctest: +SKIP
    >>> exp.intervene(edits, name="no_movers")  # doctest: +SKIP
    """
    from fcdb.frames import PrintableFrame

    exp.folder.require_causal_model()
    named: dict[str | None, Any] = {name: edits}
    if isinstance(edits, Mapping):
        if name is not None or not 0 < len(edits) <= MAX_INTERVENTIONS:
            raise UsageError(
                f"A dict of edits names 1 to {MAX_INTERVENTIONS:,} interventions, and goes without "
                "`--name`."
            )
        named = {printable_name("name", key): own for key, own in edits.items()}
    lists = {key: edit_list("edits", own) for key, own in named.items()}
    checked, attrs = InterveneOptions(**options), exp._coverage()
    from fcdb.patching import interventions

    effects = interventions.intervene(exp._view(None, where, run), lists, checked, Reporter(quiet))
    return PrintableFrame.of(effects, attrs)


@command(intervene, "intervene")
def _intervene(
    exp: "ExperimentHandle", call: Callable[..., Any], output: TextFormat = "table"
) -> None:
    effects = call(exp)
    if output == "json":
        return print_json(effects.to_dict("records"))
    measured = [c for c in ("effect", "random", "difference") if effects[c].notna().any()]
    changes = {column: intervals(effects, column, f"{column}_") for column in measured}
    shown = effects[["intervention", "measure", "mean"]].round({"mean": 3}).assign(**changes)
    print_records(shown.to_dict("records"))
    print_text(f"\nEffects are mean changes for each token, {basis_of(effects)}.")
