"""The job that fills `tests`: which measures are compared, and how."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import pandas as pd
import xarray as xr

from fcdb.analysis.jobs import Context, Frames
from fcdb.analysis.statistics import MIN_QUERIES, adjusted, mann_whitney, t_test, wilcoxon
from fcdb.store.results import read_result
from fcdb.studies.forced_completion.measures.labels import PAIR, has_one_run, is_labelled
from fcdb.studies.forced_completion.summaries import Source
from fcdb.studies.forced_completion.tables import READOUTS

CHANCE_KAPPA = 0.5


class Family(NamedTuple):
    """One test at every layer. Its p-values are corrected together."""

    measure: str
    comparison: str
    test: str
    outcome: xr.Dataset


Families = Iterator[Family]


def tests_job(context: Context, _: Sequence[str]) -> Iterator[Frames]:
    source = Source(context.folder, context.labels)
    if source.labels.size < MIN_QUERIES:
        context.note("tests", f"Tests and intervals do not apply: they need {MIN_QUERIES} queries.")
        return
    if not has_one_run(source.labels) and min(sizes := _group_sizes(source)) < MIN_QUERIES:
        context.note(
            "tests",
            f"Deep against neutral does not apply, because it needs {MIN_QUERIES} queries of each "
            f"category, and there are {sizes[0]} and {sizes[1]}.",
        )
    kinds = (_geometry_tests, _kappa_tests, _attention_tests, _control_tests, _transfer_tests)
    tasks = [partial(_rows, kind, source, readout) for kind in kinds for readout in READOUTS]
    if frames := [frame for part in context.run("tests", tasks) for frame in part]:
        yield {"tests": pd.concat(frames)}


def _rows(
    families: Callable[[Source, str], Families], source: Source, readout: str
) -> list[pd.DataFrame]:
    frames = []
    for measure, comparison, test, outcome in families(source, readout):
        names = {"readout": readout, "measure": measure, "comparison": comparison, "test": test}
        figures = {k: v.values for k, v in outcome.variables.items() if v.dims == ("layer",)}
        frames.append(pd.DataFrame(names | figures | adjusted(outcome["p"].values)))
    return frames


def _group_sizes(source: Source) -> list[int]:
    return [int((source.labels["category"].values == name).sum()) for name in ("deep", "neutral")]


def _deep_against_neutral(source: Source, values: xr.DataArray, suffix: str = "") -> Families:
    if min(_group_sizes(source)) >= MIN_QUERIES:
        deep, neutral = (values.isel(query=source.subsets()[name]) for name in ("deep", "neutral"))
        outcome = mann_whitney(deep, neutral)
        yield Family(str(values.name), f"deep_vs_neutral{suffix}", "mann_whitney", outcome)


def _paired(measure: str, correct: xr.DataArray, incorrect: xr.DataArray) -> Families:
    yield Family(measure, "correct_vs_incorrect", "mann_whitney", mann_whitney(correct, incorrect))
    yield Family(measure, "correct_vs_incorrect", "wilcoxon", wilcoxon(correct - incorrect))


def _geometry_tests(source: Source, readout: str) -> Families:
    columns = ["displacement_cos", "norm_ratio", "norm_correct", "norm_incorrect"]
    if (values := source.read("geometry", columns, readout=readout)) is not None:
        yield from _deep_against_neutral(source, values["displacement_cos"])
        yield from _deep_against_neutral(source, values["norm_ratio"])
        yield from _paired("displacement_norm", values["norm_correct"], values["norm_incorrect"])


def _forced_runs(source: Source, table: str, measure: str, readout: str) -> list[xr.DataArray]:
    by_run = (source.read(table, [measure], readout=readout, run=run) for run in PAIR)
    return [values[measure] for values in by_run if values is not None]


def _between_and_within_runs(
    source: Source, correct: xr.DataArray, incorrect: xr.DataArray
) -> Families:
    yield from _paired(str(correct.name), correct, incorrect)
    yield from _deep_against_neutral(source, correct)
    yield from _deep_against_neutral(source, incorrect, "_in_incorrect")


def _kappa_tests(source: Source, readout: str) -> Families:
    forced = _forced_runs(source, "commitment", "kappa", readout)
    if not forced:
        return
    yield from _between_and_within_runs(source, *forced)
    for run, kappa in zip(PAIR, forced, strict=True):
        yield Family("kappa", f"{run}_vs_half", "t", t_test(kappa, against=CHANCE_KAPPA))
    if (unforced := source.read("commitment", ["kappa"], readout=readout, run="query")) is not None:
        labelled = unforced["kappa"].isel(query=is_labelled(source.labels))
        yield Family("kappa", "query_vs_half", "t", t_test(labelled, against=CHANCE_KAPPA))


def _attention_tests(source: Source, readout: str) -> Families:
    if shares := _forced_runs(source, "attention", "deep_share", readout):
        yield from _between_and_within_runs(source, *shares)
        yield from _paired("deep_mass", *_forced_runs(source, "attention", "deep_mass", readout))
    if shares := _forced_runs(source, "paper_attention", "paper_deep_share", readout):
        yield from _paired("paper_deep_share", *shares)


def _control_tests(source: Source, readout: str) -> Families:
    columns = ["asymmetry", "cos_asymmetry"]
    if readout == "answer" and (values := source.read("controls", columns)) is not None:
        for name in columns:
            labelled = values[name].isel(query=is_labelled(source.labels))
            yield Family(name, "labelled_vs_zero", "wilcoxon", wilcoxon(labelled))


def _transfer_tests(source: Source, readout: str) -> Families:
    gaps = read_result(source.folder, "transfer_gap", ["layer", "gap", "p"], readout=readout)
    if gaps.empty:
        return
    outcome = gaps.set_index("layer").rename(columns={"gap": "statistic"}).to_xarray()
    yield Family("auroc", "within_vs_across", "bootstrap", outcome)
    folds = read_result(source.folder, "transfer", readout=readout)
    folds["cell"] = folds.groupby("layer").cumcount()
    within, across = (
        folds[(folds["train_domain"] == folds["test_domain"]) == same]
        .set_index(["layer", "cell"])["auroc"]
        .to_xarray()
        for same in (True, False)
    )
    outcome = mann_whitney(within, across, dim="cell")
    yield Family("auroc", "within_vs_across", "paper_mann_whitney", outcome)
