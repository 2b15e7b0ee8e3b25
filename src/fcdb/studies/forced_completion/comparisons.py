"""The jobs that compare runs or groups of queries: statistical tests, and results by subset."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from fcdb.analysis.jobs import Context, Frames
from fcdb.analysis.statistics import (
    ALPHA,
    MIN_QUERIES,
    Array,
    adjusted,
    auroc,
    mann_whitney,
    percentile_interval,
    resampled_means,
    t_test,
    wilcoxon,
)
from fcdb.store.labelled import Labelled
from fcdb.store.results import read_result
from fcdb.store.selection import Selection
from fcdb.studies.forced_completion.measures.answers import knowledge_curve
from fcdb.studies.forced_completion.measures.controls import matched_difference
from fcdb.studies.forced_completion.measures.labels import (
    PAIR,
    has_one_run,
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
from fcdb.studies.forced_completion.summaries import ResultReader
from fcdb.studies.forced_completion.tables import READOUTS

CHANCE_KAPPA = 0.5
# The table of each measure on which deep queries are compared with neutral ones.
_TABLES = {
    "displacement_cos": "geometry",
    "norm_ratio": "geometry",
    "kappa": "commitment",
    "deep_share": "attention",
}
_COMPARED_RUNS = {"deep_vs_neutral": "correct", "deep_vs_neutral_in_incorrect": "incorrect"}


class LayerTests(NamedTuple):
    """The outcome of one statistical test of one measure, at every layer.

    `comparison` names what is compared, such as "deep_vs_neutral", and `test` names the method,
    such as "wilcoxon". The p-values in `outcome` are corrected together, across layers.
    """

    measure: str
    comparison: str
    test: str
    outcome: xr.Dataset


TestSeries = Iterator[LayerTests]


def tests_job(context: Context, _: Sequence[str]) -> Iterator[Frames]:
    """Fill the table `tests` with each measure's statistical tests at every layer."""
    reader = ResultReader(context.folder, context.labels)
    if reader.labels.size < MIN_QUERIES:
        context.note("tests", f"Tests and intervals do not apply: they need {MIN_QUERIES} queries.")
        return
    if not has_one_run(reader.labels) and min(sizes := _group_sizes(reader)) < MIN_QUERIES:
        context.note(
            "tests",
            f"Deep against neutral does not apply, because it needs {MIN_QUERIES} queries of each "
            f"category, and there are {sizes[0]} and {sizes[1]}.",
        )
    kinds = (_geometry_tests, _kappa_tests, _attention_tests, _control_tests, _transfer_tests)
    tasks = [partial(_test_rows, kind, reader, readout) for kind in kinds for readout in READOUTS]
    if frames := [frame for part in context.run("tests", tasks) for frame in part]:
        yield {"tests": pd.concat(frames)}


def _test_rows(
    families: Callable[[ResultReader, str], TestSeries], reader: ResultReader, readout: str
) -> list[pd.DataFrame]:
    frames = []
    for measure, comparison, test, outcome in families(reader, readout):
        names = {"readout": readout, "measure": measure, "comparison": comparison, "test": test}
        figures = {k: v.values for k, v in outcome.variables.items() if v.dims == ("layer",)}
        frames.append(pd.DataFrame(names | figures | adjusted(outcome["p"].values)))
    return frames


def _group_sizes(reader: ResultReader) -> list[int]:
    return [int((reader.labels["category"].values == name).sum()) for name in ("deep", "neutral")]


def _deep_against_neutral(
    reader: ResultReader, values: xr.DataArray, suffix: str = ""
) -> TestSeries:
    if min(_group_sizes(reader)) >= MIN_QUERIES:
        deep, neutral = (values.isel(query=reader.subsets()[name]) for name in ("deep", "neutral"))
        outcome = mann_whitney(deep, neutral)
        yield LayerTests(str(values.name), f"deep_vs_neutral{suffix}", "mann_whitney", outcome)


def _paired(measure: str, correct: xr.DataArray, incorrect: xr.DataArray) -> TestSeries:
    yield LayerTests(
        measure, "correct_vs_incorrect", "mann_whitney", mann_whitney(correct, incorrect)
    )
    yield LayerTests(measure, "correct_vs_incorrect", "wilcoxon", wilcoxon(correct - incorrect))


def _geometry_tests(reader: ResultReader, readout: str) -> TestSeries:
    columns = ["displacement_cos", "norm_ratio", "norm_correct", "norm_incorrect"]
    if (values := reader.read("geometry", columns, readout=readout)) is not None:
        yield from _deep_against_neutral(reader, values["displacement_cos"])
        yield from _deep_against_neutral(reader, values["norm_ratio"])
        yield from _paired("displacement_norm", values["norm_correct"], values["norm_incorrect"])


def _forced_runs(
    reader: ResultReader, table: str, measure: str, readout: str
) -> list[xr.DataArray]:
    by_run = (reader.read(table, [measure], readout=readout, run=run) for run in PAIR)
    return [values[measure] for values in by_run if values is not None]


def _between_and_within_runs(
    reader: ResultReader, correct: xr.DataArray, incorrect: xr.DataArray
) -> TestSeries:
    yield from _paired(str(correct.name), correct, incorrect)
    yield from _deep_against_neutral(reader, correct)
    yield from _deep_against_neutral(reader, incorrect, "_in_incorrect")


def _kappa_tests(reader: ResultReader, readout: str) -> TestSeries:
    forced = _forced_runs(reader, "commitment", "kappa", readout)
    if not forced:
        return
    yield from _between_and_within_runs(reader, *forced)
    for run, kappa in zip(PAIR, forced, strict=True):
        yield LayerTests("kappa", f"{run}_vs_half", "t", t_test(kappa, against=CHANCE_KAPPA))
    if (unforced := reader.read("commitment", ["kappa"], readout=readout, run="query")) is not None:
        labelled = unforced["kappa"].isel(query=is_labelled(reader.labels))
        yield LayerTests("kappa", "query_vs_half", "t", t_test(labelled, against=CHANCE_KAPPA))


def _attention_tests(reader: ResultReader, readout: str) -> TestSeries:
    if shares := _forced_runs(reader, "attention", "deep_share", readout):
        yield from _between_and_within_runs(reader, *shares)
        yield from _paired("deep_mass", *_forced_runs(reader, "attention", "deep_mass", readout))
    if shares := _forced_runs(reader, "paper_attention", "paper_deep_share", readout):
        yield from _paired("paper_deep_share", *shares)


def _control_tests(reader: ResultReader, readout: str) -> TestSeries:
    columns = ["asymmetry", "cos_asymmetry"]
    if readout == "answer" and (values := reader.read("controls", columns)) is not None:
        for name in columns:
            labelled = values[name].isel(query=is_labelled(reader.labels))
            yield LayerTests(name, "labelled_vs_zero", "wilcoxon", wilcoxon(labelled))


def _transfer_tests(reader: ResultReader, readout: str) -> TestSeries:
    gaps = read_result(reader.folder, "transfer_gap", ["layer", "gap", "p"], readout=readout)
    if gaps.empty:
        return
    outcome = gaps.set_index("layer").rename(columns={"gap": "statistic"}).to_xarray()
    yield LayerTests("auroc", "within_vs_across", "bootstrap", outcome)
    folds = read_result(reader.folder, "transfer", readout=readout)
    folds["cell"] = folds.groupby("layer").cumcount()
    within, across = (
        folds[(folds["train_domain"] == folds["test_domain"]) == same]
        .set_index(["layer", "cell"])["auroc"]
        .to_xarray()
        for same in (True, False)
    )
    outcome = mann_whitney(within, across, dim="cell")
    yield LayerTests("auroc", "within_vs_across", "paper_mann_whitney", outcome)


def corridors_job(context: Context, _: Sequence[str]) -> Iterator[Frames]:
    """Fill the table `corridors`, which has a test for each pair of domains.

    It tests whether last-layer probes transfer better within that pair than within the others.
    """
    require_every_state(context.folder)
    reader = ResultReader(context.folder, context.labels)
    with context.if_applicable("corridors", "The comparison of pairs of domains"):
        folds = corridor_folds(reader.labels)
        masks = {"labelled": is_labelled(reader.labels)} | reader.by_knowledge()
        subsets = {name: reader.labels.values[mask] for name, mask in masks.items()}
        forced = context.selection.with_runs(*probed_runs(reader.labels))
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
    """Fill the table `knowledge_curve` with the share of answers known at each layer.

    Whether an answer is known is judged from the logit lens's difference between the right and the
    wrong answer, before either is forced.
    """
    reader = ResultReader(context.folder, context.labels)
    unforced, contrast = (
        reader.read("commitment", ["logit_diff"], readout="answer", run=run)
        for run in ("query", "contrast")
    )
    if unforced is not None and is_labelled(reader.labels).any():
        contrast_margins = None if contrast is None else contrast["logit_diff"]
        yield {"knowledge_curve": knowledge_curve(unforced["logit_diff"], contrast_margins)}


def probe_curves_job(context: Context, _: Sequence[str]) -> Iterator[Frames]:
    """Fill the table `probe_curves` with the headline probe's scores on each subset of queries."""
    reader = ResultReader(context.folder, context.labels)
    schemes = read_result(reader.folder, "probes", ["scheme"], headline=True)["scheme"]
    if schemes.empty:
        return
    runs, labelled = probed_runs(reader.labels), is_labelled(reader.labels)
    truth = row_labels(reader.labels).reshape(-1, len(runs))
    masks = {name: mask & labelled for name, mask in reader.subsets().items() if name != "all"}
    masks = {name: mask for name, mask in (masks | reader.by_knowledge()).items() if mask.any()}
    groups = {name: independent_groups(reader.labels.isel(query=m)) for name, m in masks.items()}
    parts = []
    for readout in READOUTS:
        where = {"readout": readout, "scheme": schemes.iloc[0]}
        read = (reader.read("probe_scores", ["score"], run=run, **where) for run in runs)
        by_run = [values["score"] for values in read if values is not None]
        scores = np.stack(by_run, axis=1)
        places = {"readout": readout} | {k: by_run[0][k].values for k in ("layer", "depth")}
        for subset, mask in masks.items():
            figures = _probe_figures(scores[mask], truth[mask], groups[subset])
            parts.append(pd.DataFrame(places | figures | {"subset": subset}))
    yield {"probe_curves": pd.concat(parts)}


def _probe_figures(scores: Array, truth: Array, groups: Array) -> dict[str, Any]:
    """Return a probe's accuracy, its interval and the AUROC at each layer.

    `scores` has dimensions (query, run, layer), and `truth` has (query, run).
    """
    right = ((scores > 0) == truth[..., None]).mean(axis=1)
    n_groups = np.full(right.shape[1], groups.max() + 1)
    low, high = percentile_interval(resampled_means(right, groups), n_groups)
    aurocs = [auroc(layer.ravel(), truth.ravel()) for layer in np.moveaxis(scores, -1, 0)]
    return {"accuracy": right.mean(0), "low": low, "high": high, "auroc": aurocs, "n": len(right)}


def deep_neutral_job(context: Context, _: Sequence[str]) -> Iterator[Frames]:
    """Fill the table `deep_neutral`, which summarises the tests of deep against neutral queries."""
    reader = ResultReader(context.folder, context.labels)
    tests = read_result(reader.folder, "tests")
    families = tests[tests["comparison"].isin(_COMPARED_RUNS)]
    rows = [
        _deep_neutral_summary(reader, family)
        for _, family in families.groupby(["readout", "measure", "comparison"])
        if family["p"].notna().any()
    ]
    yield {"deep_neutral": pd.DataFrame(rows)}


def _deep_neutral_summary(reader: ResultReader, family: pd.DataFrame) -> dict[str, Any]:
    """Return one row of `deep_neutral`, given one measure's rows of `tests`."""
    readout, measure, comparison = family.iloc[0][["readout", "measure", "comparison"]]
    table = _TABLES[measure]
    run = {} if table == "geometry" else {"run": _COMPARED_RUNS[comparison]}
    values = reader.read(table, [measure], readout=readout, **run)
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
