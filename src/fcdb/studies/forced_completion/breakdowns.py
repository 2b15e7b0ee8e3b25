"""The jobs that break a result down: by pair of domains, by category, by knowledge or by layer."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from fcdb.analysis.jobs import Context, Frames
from fcdb.analysis.statistics import ALPHA, Array, auroc, percentile_interval, resampled_means
from fcdb.store.labelled import Labelled
from fcdb.store.results import read_result
from fcdb.store.selection import Selection
from fcdb.studies.forced_completion.measures.answers import knowledge_curve
from fcdb.studies.forced_completion.measures.controls import matched_difference
from fcdb.studies.forced_completion.measures.labels import (
    independent_groups,
    is_labelled,
    probed_runs,
    row_labels,
)
from fcdb.studies.forced_completion.measures.transfer import (
    corridor_folds,
    corridors,
    domain_scores,
)
from fcdb.studies.forced_completion.selection import require_every_state
from fcdb.studies.forced_completion.summaries import Source
from fcdb.studies.forced_completion.tables import READOUTS

# The table of each measure on which deep queries are compared with neutral ones.
_TABLES = {
    "displacement_cos": "geometry",
    "norm_ratio": "geometry",
    "kappa": "commitment",
    "deep_share": "attention",
}
_COMPARED_RUNS = {"deep_vs_neutral": "correct", "deep_vs_neutral_in_incorrect": "incorrect"}


def corridors_job(context: Context, _: Sequence[str]) -> Iterator[Frames]:
    require_every_state(context.folder)
    source = Source(context.folder, context.labels)
    with context.if_applicable("corridors", "The comparison of pairs of domains"):
        folds = corridor_folds(source.labels)
        masks = {"labelled": is_labelled(source.labels)} | source.by_knowledge()
        subsets = {name: source.labels.values[mask] for name, mask in masks.items()}
        forced = context.selection.with_runs(*probed_runs(source.labels))
        tasks = [partial(_corridors, forced, readout, folds, subsets) for readout in READOUTS]
        yield from context.run("corridors", tasks)


def _corridors(
    selection: Selection, readout: str, folds: xr.DataArray, subsets: dict[str, Array]
) -> Frames:
    states = Labelled(selection).load_states([selection.folder.manifest.shape.n_layers])
    scores = domain_scores(states.isel(layer=0, drop=True).sel(readout=readout, drop=True), folds)
    parts = [
        corridors(scores.isel(query=mask)).assign(readout=readout, subset=subset)
        for subset, ids in subsets.items()
        if (mask := scores["query"].to_index().isin(ids)).any()
    ]
    return {"corridors": pd.concat(parts)}


def knowledge_curve_job(context: Context, _: Sequence[str]) -> Iterator[Frames]:
    source = Source(context.folder, context.labels)
    unforced, contrast = (
        source.read("commitment", ["logit_diff"], readout="answer", run=run)
        for run in ("query", "contrast")
    )
    if unforced is not None and is_labelled(source.labels).any():
        contrast_margins = None if contrast is None else contrast["logit_diff"]
        yield {"knowledge_curve": knowledge_curve(unforced["logit_diff"], contrast_margins)}


def probe_curves_job(context: Context, _: Sequence[str]) -> Iterator[Frames]:
    source = Source(context.folder, context.labels)
    schemes = read_result(source.folder, "probes", ["scheme"], headline=True)["scheme"]
    if schemes.empty:
        return
    runs, labelled = probed_runs(source.labels), is_labelled(source.labels)
    truth = row_labels(source.labels).reshape(-1, len(runs))
    masks = {name: mask & labelled for name, mask in source.subsets().items() if name != "all"}
    masks = {name: mask for name, mask in (masks | source.by_knowledge()).items() if mask.any()}
    groups = {name: independent_groups(source.labels.isel(query=m)) for name, m in masks.items()}
    parts = []
    for readout in READOUTS:
        where = {"readout": readout, "scheme": schemes.iloc[0]}
        read = (source.read("probe_scores", ["score"], run=run, **where) for run in runs)
        by_run = [values["score"] for values in read if values is not None]
        scores = np.stack(by_run, axis=1)
        places = {"readout": readout} | {k: by_run[0][k].values for k in ("layer", "depth")}
        for subset, mask in masks.items():
            figures = _probe_figures(scores[mask], truth[mask], groups[subset])
            parts.append(pd.DataFrame(places | figures | {"subset": subset}))
    yield {"probe_curves": pd.concat(parts)}


def _probe_figures(scores: Array, truth: Array, groups: Array) -> dict[str, Any]:
    """Return each layer's figures, for `scores` (query, run, layer) and `truth` (query, run)."""
    right = ((scores > 0) == truth[..., None]).mean(axis=1)
    n_groups = np.full(right.shape[1], groups.max() + 1)
    low, high = percentile_interval(resampled_means(right, groups), n_groups)
    aurocs = [auroc(layer.ravel(), truth.ravel()) for layer in np.moveaxis(scores, -1, 0)]
    return {"accuracy": right.mean(0), "low": low, "high": high, "auroc": aurocs, "n": len(right)}


def deep_neutral_job(context: Context, _: Sequence[str]) -> Iterator[Frames]:
    source = Source(context.folder, context.labels)
    tests = read_result(source.folder, "tests")
    families = tests[tests["comparison"].isin(_COMPARED_RUNS)]
    rows = [
        _deep_against_neutral(source, family)
        for _, family in families.groupby(["readout", "measure", "comparison"])
        if family["p"].notna().any()
    ]
    yield {"deep_neutral": pd.DataFrame(rows)}


def _deep_against_neutral(source: Source, family: pd.DataFrame) -> dict[str, Any]:
    """Return the summary of one measure's tests at every layer."""
    readout, measure, comparison = family.iloc[0][["readout", "measure", "comparison"]]
    table = _TABLES[measure]
    run = {} if table == "geometry" else {"run": _COMPARED_RUNS[comparison]}
    values = source.read(table, [measure], readout=readout, **run)
    assert values is not None
    # Layer 0 holds nothing but the token. Block 0 already sees the prompt.
    is_attention = table == "attention"
    by_query = values[measure].isel(layer=slice(0 if is_attention else 1, None)).mean("layer")
    means = pd.Series(by_query.values).groupby(by_query["category"].values).mean()
    tested = family.dropna(subset="p")
    differing = tested.loc[tested["p_fdr"] < ALPHA, "layer"]
    matched = matched_difference(by_query, "deep", "neutral")
    return run | {
        "readout": readout,
        "measure": measure,
        "deep": means["deep"],
        "neutral": means["neutral"],
        "n_layers": len(tested),
        "n_significant": len(differing),
        "peak_superiority": tested.at[tested["rank_biserial"].abs().idxmax(), "superiority"],
        "differs_at_layer0": None if is_attention else bool((differing == 0).any()),
        "difference": matched.pop("mean"),
        "n_word_pairs": matched.pop("n"),
        **matched,
    }
