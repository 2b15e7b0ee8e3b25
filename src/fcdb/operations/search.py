"""Searching the stored states: tokens along a direction, and the runs that lie near each other."""

import json
import os
import sys
from collections.abc import Callable
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from fcdb.errors import UsageError
from fcdb.operation import Doc, Flag, command, operation
from fcdb.parameters import (
    Count,
    Direction,
    Layer,
    Name,
    OneRun,
    Over,
    Readout,
    Replace,
    RowFormat,
    Save,
    Scheduler,
    SeveralLayers,
    Site,
    SkipFirst,
    Where,
    WhereTokens,
)
from fcdb.printing import print_rows, table_lines
from fcdb.store.tables import Table
from fcdb.validation import Between

if TYPE_CHECKING:
    import duckdb
    import pandas as pd

    from fcdb.analysis.token_search import Axis
    from fcdb.handles import ExperimentHandle
    from fcdb.store.folder import ExperimentFolder
    from fcdb.store.locations import Location
    from fcdb.store.materialize import Result
    from fcdb.store.sites import Capture


def _may_lack_intercept(folder: "ExperimentFolder", file: "Location") -> bool:
    """Return whether a file of `projections` may hold a probe's scores without its intercept.

    fcdb 0.2.0 left the intercept out, and recorded the projection's name but not its direction. So
    one that the user named counts if any experiment has a probe of the same site and layer.
    """
    from fcdb.store.folder import ExperimentFolder, experiment_names
    from fcdb.store.results import parts_of, provenance_of

    record = provenance_of(file)
    if record is None or record.call is not None:
        return False
    labels = json.loads(record.parameters["part"])
    name: str = labels["projection"]
    if name.startswith(("probe:", "unit:", "feature:", "mean_difference:")):
        return name.startswith("probe:")
    return not name.endswith((".npy", ".safetensors")) and any(
        probe.parameters["site"] == labels["site"] and labels["layer"] in probe.parameters["layers"]
        for experiment in experiment_names(folder.root)
        for probe in parts_of(ExperimentFolder(folder.root, experiment), "directions").values()
    )


PROJECTIONS = Table(
    "projections",
    "projection:text site:text layer:int query_id:text run:text position:int score",
    "fcdb project",
    is_outdated=_may_lack_intercept,
)
Unit = Annotated[
    int | None, Between(0), Doc("The index of one unit or neuron, in place of a direction.")
]
K = Annotated[Count, Flag("--k -k"), Doc("The number of rows to return.")]


@operation()
def top(
    exp: "ExperimentHandle",
    direction: Direction = None,
    layer: Layer = None,
    k: K = 20,
    *,
    unit: Unit = None,
    site: Site = None,
    where: WhereTokens = None,
    run: OneRun = None,
    lowest: bool = False,
    one_per_query: bool = False,
    skip_first: SkipFirst = None,
    context: Annotated[int, Between(0)] = 8,
    scheduler: Scheduler = None,
) -> "pd.DataFrame":
    """Find the tokens that score highest on a direction, a unit or an SAE feature.

    A score is the state's dot product with the direction. A probe's score adds its intercept, and a
    feature's is the value that `encode` stored. A token that several runs share is listed once.

    Parameters
    ----------
    lowest
        Find the lowest scores instead.
    one_per_query
        List only each query's best token.
    context
        The number of tokens to show on each side of a listed token.

    Returns
    -------
    One row for each token, best first, with `query_id`, `run`, `position`, `score` and `context`.

    Notes
    -----
    The scan uses bounded memory. The direction is not normalised, so a longer one gives larger
    scores in the same order. For an SAE feature, no layer is needed, and only tokens on which the
    feature is active are listed.

    In `context`, the token stands between ⟦ and ⟧, which a notebook or a terminal shows as a
    highlight. The context is made of the tokens' own texts, so a character that the tokenizer
    splits into bytes appears as U+FFFD or as those bytes.

    Examples
    --------
    >>> exp.top("probe:topic", layer=6, where="span = 'assistant_1'")  # doctest: +SKIP
    """
    from fcdb.analysis import token_search as search
    from fcdb.analysis.directions import names_feature
    from fcdb.display import TopTokens

    skip_first = exp.manifest.skips_first(skip_first)
    ranking, attrs = search.TopK(k, lowest, one_per_query), {}
    if names_feature(direction) and unit is None:
        view = exp._view(site, where, run)
        sae, feature = search.encoded_feature(view.folder, direction, site, layer)
        attrs = search.feature_coverage(view, sae)
        rows = search.top_of_feature(view, sae["sae"], feature, ranking, skip_first=skip_first)
    else:
        site, layer = _place(exp, direction, unit, site, layer)
        scan = exp._view(site, where, run).scan(layer)
        axis = _axis(scan.folder, direction, unit, scan.capture, scan.layer)
        scan = scan.without_first() if skip_first else scan
        rows = search.top_tokens(scan, axis, ranking, scheduler)
    return TopTokens.of(search.with_contexts(exp.folder, rows, context), exp._coverage() | attrs)


@command(top, "top", ["experiment", "direction"])
def _top(exp: "ExperimentHandle", call: Callable[..., Any], output: RowFormat = "table") -> None:
    from fcdb.display import in_reverse_video

    rows = call(exp)
    if output == "table" and sys.stdout.isatty() and not os.environ.get("NO_COLOR"):
        print(*map(in_reverse_video, table_lines(rows.to_dict("records"), list(rows))), sep="\n")
    else:
        print_rows(rows, output)


@operation(stores_results=True, command="project", arguments=["experiment", "direction"])
def project(
    exp: "ExperimentHandle",
    direction: Direction = None,
    layer: Layer = None,
    *,
    layers: SeveralLayers = None,
    readout: Readout = None,
    over: Over = None,
    name: Name = None,
    unit: Unit = None,
    site: Site = None,
    where: WhereTokens = None,
    run: OneRun = None,
    skip_first: SkipFirst = None,
    save: Save = True,
    replace: Replace = False,
    scheduler: Scheduler = None,
) -> "duckdb.DuckDBPyRelation":
    """Score every token or run along a direction, and store the scores in the table `projections`.

    A score is the state's dot product with the direction. A probe's score adds its intercept.

    Parameters
    ----------
    readout
        Score one state for each run, as `states` gives it: last, first, mean, max, or one of the
        study's. The default is to score every token, or with `over` their mean.
    name
        The projection's name. An array needs one. The default is `direction` as it is written, or
        unit:N, followed by any readout, as in unit:3/mean.

    Returns
    -------
    A relation with one row for each layer and each token of each run. With `readout` or `over`, it
    has one for each layer and run.

    Notes
    -----
    With `layers`, a probe or a mean difference has its own direction at each layer, and a vector is
    the same at all. Each layer is stored on its own, so those that are current are not read again.

    A readout pools the states before they are scored, so `max` is the score of each unit's maximum,
    and not the highest token's score. `skip_first` does not affect it. A run of which `over`
    selects no token has a NULL score.

    Here `feature:SAE:N` means the feature's decoder direction, since its values are already in
    `features`. The site and the layer then default to the SAE's. A different projection with the
    same name, site and layer replaces the stored one, with a warning.
    """
    import pyarrow as pa

    from fcdb.analysis.token_search import run_scores, token_scores
    from fcdb.store.catalog import session
    from fcdb.store.layer_choice import stored_layers_in_order
    from fcdb.store.materialize import Output, Part, materialize
    from fcdb.store.sql_views import sql_text
    from fcdb.store.token_scan import stored_layer

    skip_first = exp.manifest.skips_first(skip_first)
    if layer is not None and layers is not None:
        raise UsageError("Give either `--layer` or `--layers`.")
    site, layer = _place(exp, direction, unit, site, layer)
    view = exp._view(site, where, run)
    readouts = None if readout is None and over is None else view.readouts(readout, over)
    capture = readouts.capture if readouts else view.every_token()
    if layers is None:
        numbers = [stored_layer(exp.manifest, capture, layer)]
    else:
        numbers = stored_layers_in_order(exp.manifest, layers, view.site)
    parameters: dict[str, Any] = {"where": where, "run": run, "over": over}
    if readouts:
        parameters |= {"readout": readouts.readout, "skip": None}
    else:
        scan = view.scan(numbers[0])
        scan = scan.without_first() if skip_first else scan
        parameters |= {"readout": None, "skip": skip_first}
    # A direction that one layer lacks must stop the call before any layer is stored.
    axes = {n: _axis(view.folder, direction, unit, capture, n) for n in numbers}
    if name is None and not isinstance(direction, str | os.PathLike | None):
        raise UsageError('Give the projection a name, as in name="sentiment".')
    is_file = str(direction).endswith((".npy", ".safetensors"))
    # A default name such as unit:3 or probe:NAME already says which direction this is.
    is_self_named = name is None and not is_file
    if name is None:
        name = f"unit:{unit}" if direction is None else str(direction)
        name += f"/{readouts.readout}" if readouts else ""
    given = [] if isinstance(direction, str) and not is_file else ["direction"]

    def store(layer: int, axis: "Axis") -> "Result":
        labels = {"projection": name, "site": view.site, "layer": layer}

        def compute(output: Output) -> None:
            if readouts:
                batches = run_scores(readouts, layer, axis, scheduler)
            else:
                batches = token_scores(scan.at_layer(layer), axis, scheduler)
            for rows in batches:
                output.append(PROJECTIONS, rows.assign(**labels))

        own = parameters | {"direction": None if is_self_named else axis.digest()}
        part = Part(PROJECTIONS, json.dumps(labels), own, given=given)
        return materialize(view.folder, [part], compute, replace=replace, save=save)

    exp._coverage()
    results = [store(*each) for each in axes.items()]
    if not save:
        table = pa.concat_tables(result.read(PROJECTIONS) for result in results)
        rows = session(view.folder.root, exp.name).relation_of(table)
        return rows.project(f"{sql_text(exp.name)} AS experiment, *")
    own = f"projection = {sql_text(name)} AND site = '{view.site}'"
    return exp.sql(f"FROM projections WHERE {own} AND layer IN ({', '.join(map(str, numbers))})")


@operation()
def promoted_tokens(
    exp: "ExperimentHandle",
    direction: Direction = None,
    layer: Layer = None,
    k: K = 10,
    *,
    unit: Unit = None,
    site: Site = None,
    lowest: bool = False,
) -> "pd.DataFrame":
    """Find the tokens whose logits a direction, a neuron or an SAE feature raises most.

    This is the direct effect, through the final norm and the unembedding. It leaves out what later
    blocks do with the direction, so it says most about late layers.

    Parameters
    ----------
    lowest
        Find the tokens whose logits it lowers most instead.

    Returns
    -------
    One row for each token, best first, with `token_id`, `text` and `logit`. That is the change in
    the token's logit when the direction is added, minus the mean change of all tokens.

    Notes
    -----
    The norms' divisors depend on the state and are left out, as is any softcap. So compare the
    values with each other, and not with a model's logits. A feature stands for its decoder
    direction. `mlp_act` and `head_out` first pass through their block's output projection. A site
    that is not added to the residual stream, such as `q`, is refused.

    Examples
    --------
    >>> exp.promoted_tokens(unit=892, site="mlp_act", layer=11)  # doctest: +SKIP
    """
    import numpy as np

    from fcdb.analysis.directions import find_direction, names_feature, residual_direction
    from fcdb.analysis.lens import promoted_by
    from fcdb.frames import PrintableFrame
    from fcdb.store.token_scan import stored_layer

    exp.folder.require_causal_model()
    site, layer = _place(exp, direction, unit, site, layer)
    view = exp._view(site)
    if names_feature(direction) and layer is not None:  # A transcoder's output need not be stored.
        vector = find_direction(view.folder, direction, view.site, layer)
    else:
        exp.manifest.require_site(view.site)
        capture = next(each for each in exp.manifest.stored if each.site == view.site)
        layer = stored_layer(exp.manifest, capture, layer)
        along = _axis(view.folder, direction, unit, capture, layer).along
        vector = np.eye(1, capture.width, along, np.float32)[0] if isinstance(along, int) else along
    moved = residual_direction(view.folder, vector, view.site, layer)
    return PrintableFrame.of(promoted_by(moved, exp.load_lens(), k, lowest=lowest))


def _place(
    exp: "ExperimentHandle", direction: Any, unit: int | None, site: str | None, layer: int | None
) -> tuple[str | None, int | None]:
    """Return the site and the layer to score, for which a feature or a saved probe has defaults.

    Exactly one of `direction` and `unit` must be given.
    """
    from fcdb.analysis.directions import find_feature, names_feature, output_site, saved_probe

    if (direction is None) == (unit is None):
        raise UsageError("Give either a direction or a unit.")
    if probe := saved_probe(direction):
        return site or probe.site, probe.layer if layer is None else layer
    if not names_feature(direction):
        return site, layer
    sae, _ = find_feature(exp.folder, direction)
    return site or output_site(sae), sae["output_layer"] if layer is None else layer


def _axis(
    folder: "ExperimentFolder", direction: Any, unit: int | None, capture: "Capture", layer: int
) -> "Axis":
    """Return the direction or the unit on which to score one layer of a site."""
    from fcdb.analysis.directions import find_direction, probe_intercept
    from fcdb.analysis.token_search import Axis

    if unit is None:
        place = folder, direction, capture.site, layer
        return Axis(find_direction(*place), probe_intercept(*place))
    if unit >= capture.width:
        raise UsageError(
            f"{capture.site} has no unit {unit}. Choose from 0 to {capture.width - 1}."
        )
    return Axis(unit)


@operation()
def neighbours(
    exp: "ExperimentHandle",
    query: Any,
    layer: Layer = None,
    k: K = 10,
    *,
    readout: Readout = None,
    site: Site = None,
    where: Where = None,
    run: OneRun = None,
    over: Over = None,
    centred: bool = False,
) -> "pd.DataFrame":
    """Find the runs whose states are most similar to a query's, or to a vector.

    Parameters
    ----------
    query
        The id of a stored query, or a vector with one value for each unit. A query is represented
        by `run`, or else by its first run, and is not its own neighbour.
    centred
        Subtract the mean of the runs' states before computing the cosines.

    Returns
    -------
    One row for each neighbour, best first, with `query_id`, `run` and the cosine `similarity`.
    With `over`, runs that have no such token are left out, and `attrs["n_empty_runs"]` counts them.

    Notes
    -----
    A model's states share a large common component, so plain cosines tend to lie near 1, and
    `centred=True` separates them better. For plain texts the default readout is `last`, which is
    often a full stop, whereas `mean` reflects the whole text. With `run`, only runs of that name
    are searched.
    """
    from fcdb.analysis.directions import find_direction
    from fcdb.analysis.similarity import nearest
    from fcdb.frames import PrintableFrame

    candidates = exp._view(site, where, run).readouts(readout, over)
    layer = candidates.stored_layer(layer)
    if query_id := str(query) if isinstance(query, str | Integral) else None:
        own = replace(candidates, selection=candidates.selection.only([query_id]))
        if own.selection.runs.empty:
            own = replace(candidates, selection=exp._query(query_id))
        own = own if run is None else own.of_run(run)
        [vector] = own.of_run(own.first_run).read(layer)
    else:
        vector = find_direction(exp.folder, query, candidates.site, layer)
    rows = nearest(candidates, layer, vector, k, centred=centred, excluded=query_id)
    counts = {} if over is None else {"n_empty_runs": candidates.n_empty_runs}
    return PrintableFrame.of(rows, exp._coverage() | counts)


@command(neighbours, "neighbours", ["experiment", "query"])
def _neighbours(
    exp: "ExperimentHandle",
    call: Callable[..., Any],
    query: Annotated[str | None, Doc("The id of a stored query.")] = None,
    vector: Annotated[
        Path | None,
        Flag(kind=Path, metavar="FILE"),
        Doc("A .npy or .safetensors file with a vector, in place of a query."),
    ] = None,
    output: RowFormat = "table",
) -> None:
    if (start := query or vector) is None or (query and vector):
        raise UsageError("Give either a query's id or --vector FILE.")
    print_rows(call(exp, start), output)


@operation()
def pca(
    exp: "ExperimentHandle",
    layer: Layer = None,
    n_components: Count = 2,
    *,
    readout: Readout = None,
    site: Site = None,
    where: Where = None,
    run: OneRun = None,
    over: Over = None,
    skip_first: SkipFirst = None,
    max_rows: Count = 5000,
) -> "pd.DataFrame":
    """Give each run's coordinates on the principal components of the runs' states.

    Parameters
    ----------
    n_components
        The number of components.
    max_rows
        The most runs to use. With more, a seeded sample of the queries is used.

    Returns
    -------
    One row for each run, with `query_id`, `run`, `pc1`, `pc2` and so on. In its `attrs`,
    `explained` has each component's share of the variance, and `site`, `layer` and `readout` say
    what was read. With `over`, `n_empty_runs` counts the runs that have no such token.

    Examples
    --------
    >>> exp.pca(layer=6, readout="mean").plot.scatter("pc1", "pc2")  # doctest: +SKIP
    """
    from fcdb.analysis.similarity import principal_components
    from fcdb.frames import PrintableFrame

    readouts = exp._view(site, where, run).readouts(readout, over)
    layer, skip_first = readouts.stored_layer(layer), exp.manifest.skips_first(skip_first)
    rows, scores, shares = principal_components(
        readouts, layer, n_components, max_rows=max_rows, skip_first=skip_first
    )
    rows = rows.assign(**{f"pc{n}": column for n, column in enumerate(scores.T, 1)})
    attrs = {"site": readouts.site, "layer": layer, "readout": readouts.readout}
    counts = {} if over is None else {"n_empty_runs": readouts.n_empty_runs}
    return PrintableFrame.of(
        rows, attrs | {"explained": shares.tolist()} | counts | exp._coverage()
    )
