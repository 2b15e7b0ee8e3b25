"""The job that summarises the `patching` table."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from fcdb.analysis.groups import independent_groups
from fcdb.analysis.jobs.job import Context, Frames
from fcdb.analysis.labels import is_labelled
from fcdb.analysis.recovery import direction_difference, summarise_patches
from fcdb.analysis.statistics import corrected
from fcdb.store.results import read_result
from fcdb.studies.forced_completion.summaries import Source

BANDS = ("early", "mid", "late")
_SWEEP = ["sweep", "variant", "readout"]
_CELL = ["layer", "head", "position"]
_ABSENT = -1


def patch_summaries_job(context: Context, _: Sequence[str]) -> Iterator[Frames]:
    source = Source(context.folder, context.labels)
    sweeps = read_result(source.folder, "patching", _SWEEP, self_test=False).drop_duplicates()
    tasks = [partial(_summarise, source, sweep) for sweep in sweeps.to_dict("records")]
    for parts in context.run("patch summaries", tasks):
        yield from parts


def _summarise(source: Source, sweep: dict[str, Any]) -> list[Frames]:
    rows = read_result(source.folder, "patching", self_test=False, **sweep)
    if not sweep["sweep"].startswith("contrast"):
        rows["position"] = np.nan  # The read position differs from query to query.
    rows = rows.fillna(dict.fromkeys(_CELL, _ABSENT))
    rows = rows.assign(effect=rows["patched"] - rows["target"], gap=rows["source"] - rows["target"])
    n_layers = source.folder.manifest.shape.n_layers
    rows["band"] = np.array(BANDS)[rows["layer"] * len(BANDS) // n_layers]
    parts: list[Frames] = []
    for subset, mask in source.subsets().items():
        chosen = rows[rows["query_id"].isin(source.labels.values[mask])]
        for (reverse, metric), of_metric in chosen.groupby(["reverse", "metric"]):
            labels = sweep | {"reverse": reverse, "metric": metric, "subset": subset}
            curves = _without_absent(_summary(of_metric, _CELL))
            parts.append(
                {"patch_curves": curves.assign(depth=curves["layer"] / n_layers, **labels)}
            )
            for banded in (of_metric, of_metric.assign(band="all")):
                parts.append({"patch_bands": _summary(banded, ["band"]).assign(**labels)})
    labelled = source.labels.values[is_labelled(source.labels)]
    both = rows[(rows["metric"] == "logit_diff") & rows["query_id"].isin(labelled)]
    if both["reverse"].nunique() == 2:
        tests = _without_absent(_direction_tests(both, source.labels))
        parts.append({"patch_tests": tests.assign(depth=tests["layer"] / n_layers, **sweep)})
    return parts


def _by_query(rows: pd.DataFrame, keys: list[str], columns: list[str]) -> tuple[xr.Dataset, Any]:
    """Each query's mean in each cell, as (query, cell) arrays, and the cells' keys."""
    grouped = rows.groupby(keys)
    means = rows.assign(cell=grouped.ngroup()).groupby(["query_id", "cell"])[columns].mean()
    return means.to_xarray().rename(query_id="query"), grouped.size().index.to_frame(index=False)


def _summary(rows: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    values, cells = _by_query(rows, keys, ["effect", "gap"])
    summary = summarise_patches(values["effect"], values["gap"]).to_dataframe()
    grouped = rows.groupby(keys)
    papers = grouped.agg(
        ratio_mean=("recovery", "mean"),
        ratio_sd=("recovery", "std"),
        probe_change=("probe_change", "mean"),
    )
    return cells.join(summary).join(papers.reset_index(drop=True))


def _direction_tests(rows: pd.DataFrame, labels: xr.DataArray) -> pd.DataFrame:
    is_forward = ~rows["reverse"]
    rows = rows.assign(
        forward=rows["effect"].where(is_forward),
        backward=rows["effect"].mask(is_forward),
        gap=rows["gap"].where(is_forward),
    )
    values, cells = _by_query(rows, _CELL, ["forward", "backward", "gap"])
    values = values.where(values["forward"].notnull() & values["backward"].notnull())
    groups = independent_groups(labels.sel(query=values["query"].values))
    outcome = direction_difference(
        values["forward"], values["backward"], values["gap"], groups=groups
    )
    return cells.join(outcome.assign(corrected(outcome["p"], across="cell")).to_dataframe())


def _without_absent(rows: pd.DataFrame) -> pd.DataFrame:
    return rows.assign(**{key: rows[key].where(rows[key] != _ABSENT) for key in _CELL})
