"""Steering, which runs the model again with a direction added or projected out."""

from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

from fcdb.errors import UsageError
from fcdb.operation import Flag, command, operation
from fcdb.parameters import Direction, Layers, TextFormat, Where
from fcdb.patching.options import Scales, SteerOptions
from fcdb.printing import basis_of, intervals, print_json, print_records, print_relation, print_text
from fcdb.terminal import Reporter

if TYPE_CHECKING:
    import pandas as pd

    from fcdb.handles import ExperimentHandle

_RESPONSES = """
    SELECT query_id, steer, scale, response FROM steering
    WHERE steer IN ($steer, $steer || '-random') AND list_contains($scales, scale)
    QUALIFY query_id = min(query_id) OVER () ORDER BY ALL"""


@operation(stores_results=True, options=SteerOptions)
def steer(
    exp: "ExperimentHandle",
    direction: Direction,
    layer: Annotated[Layers, Flag("--layer --layers")] = None,
    scale: Scales = 1,
    *,
    where: Where = None,
    quiet: bool = False,
    **options: Any,
) -> "pd.DataFrame":
    """Run the queries with a direction added or projected out. This loads the model.

    A random direction of the same length always runs too, as a control. The rows go to the table
    `steering` and a description of the edit to `steers`. Stored rows are not computed again.

    Parameters
    ----------
    layer
        The layers to edit, as in 8, 6,9 or 8:16. They need not be stored. Layer 8 of resid is the
        output of block 7. The default is the layer of an SAE feature or a loaded probe, or else the
        only stored one.

    Returns
    -------
    One row for each measure and scale. `effect` is the mean change from scale 0, `random` is that
    of the control, and `difference` is the first minus the second. Each has a 95% interval.

    Notes
    -----
    The direction is not normalised. For a mean difference, scale 1 moves a state by the distance
    between the two means. A logistic probe's weights have no such meaning, and are often far
    shorter than a state. The plan prints both lengths, and `length=1` makes `scale` a distance. For
    an SAE feature, `scale` is usually in the units of the feature's values, so start near its
    largest value in `features`. A named direction is looked up for each layer, and an array is used
    at every layer. With `project_out`, scale 1 removes the component and scale 2 reverses it.

    In `positions`, `last` is the prompt's last token and every generated one. A number such as 3 or
    -2, or the name of a span or segment, leaves generated tokens unedited. A forced answer counts
    as part of its run's prompt. If a run ends with the model's own text or with an assistant's
    turn, the prompt stops before that response, and `generate` writes a new one.

    These are measured for each query:

    - `logit_diff`: at the prompt's last token, the logit of the right answer's first token minus
      the wrong one's, or the difference of the two `tokens`.
    - `response`: with `generate`, the greedy continuation. The edit applies to its tokens too,
      unless `positions` leaves them out.
    - `probe_score`: with `probe`, the probe's score at its own readout, which is above 0 for its
      class. With `generate`, a probe that was fitted on responses is read on the new response.

    The result's measures are the two numbers, the share of queries in which each is above 0, and
    the share whose response changed. `mean` is the measure under the edit. The intervals, such as
    `effect_low` to `effect_high`, need five queries. They hold for the one random direction that
    was drawn, which is the same for every query and layer, so try another `seed` before you rely on
    a small difference.

    The control has the edit's name followed by `-random`. Rows are committed as they are computed,
    so the same call resumes after an interruption, and computes only new scales or queries. The
    model must be the one that was captured. If you pass a loaded model, no hook stays on it, and
    `generate` needs its `tokenizer` too.

    Examples
    --------
    >>> exp.steer("probe:sentiment", layer=8, scale=[-4, 4], generate=20)  # doctest: +SKIP
    """
    from fcdb.frames import PrintableFrame

    exp.folder.require_causal_model()
    checked, query_ids = SteerOptions(scale=scale, **options), exp._view(where=where).query_ids
    layers, attrs = _steered_layers(exp, direction, layer, checked.site), exp._coverage()
    from fcdb.patching.steering import run_steering

    effects = run_steering(exp.folder, query_ids, direction, layers, checked, Reporter(quiet))
    return PrintableFrame.of(effects, attrs)


def _steered_layers(exp: "ExperimentHandle", direction: Any, layer: Layers, site: str) -> list[int]:
    from fcdb.analysis.directions import find_feature, names_feature, saved_probe
    from fcdb.store.layer_choice import layer_parts, picked_layers

    manifest = exp.manifest
    if layer is None and names_feature(direction):
        layer = find_feature(exp.folder, direction)[0]["output_layer"]
    elif layer is None and (probe := saved_probe(direction)):
        layer = probe.layer
    if layer is not None:
        layers = picked_layers(layer_parts(layer, [site], manifest.shape), site, manifest.shape)
    else:
        layers = {n for c in manifest.captures if c.site == site for n in c.layers}
    if not layers or (layer is None and len(layers) > 1):
        raise UsageError("Say where to steer, as in `--layer 8`. It need not be a stored layer.")
    return sorted(layers)


@command(steer, "steer")
def _steer(exp: "ExperimentHandle", call: "partial[Any]", output: TextFormat = "table") -> None:
    effects = call(exp)
    if output == "json":
        return print_json(effects.to_dict("records"))
    changes = {c: intervals(effects, c, f"{c}_") for c in ("effect", "random", "difference")}
    shown = effects[["measure", "scale", "mean"]].round({"mean": 3}).assign(**changes)
    print_records(shown.to_dict("records"))
    print_text(f"\nEffects are changes from scale 0, {basis_of(effects)}.")
    if not call.keywords.get("save", True):
        return
    print_text(f"In the table steering, this edit is {effects['steer'][0]!r}.")
    if call.keywords.get("generate"):
        asked = {"steer": effects["steer"][0], "scales": effects["scale"].tolist()}
        print_text("\nThe responses to one query:")
        print_relation(exp.sql(_RESPONSES, asked), "table")
