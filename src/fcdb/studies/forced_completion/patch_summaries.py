"""The job that summarises the `patching` table."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from fcdb.analysis.jobs import Context, Frames
from fcdb.analysis.recovery import direction_difference, summarise_patches
from fcdb.analysis.statistics import Array, corrected
from fcdb.patching.contrast import is_labelled as is_other_contrast
from fcdb.patching.patches import Patches, PatchOverview, largest_effects
from fcdb.patching.sweeps import (
    BETWEEN_PROMPTS,
    WHOLE_SITES,
    commonest_length_ids,
    family_of,
    site_of,
)
from fcdb.store.results import read_result
from fcdb.studies.forced_completion.measures.labels import independent_groups, is_labelled
from fcdb.studies.forced_completion.summaries import ResultReader

BANDS = ("early", "mid", "late")
_SWEEP = ["sweep", "variant", "readout"]
_CELL = ["layer", "head", "position"]
_WAY = ["reverse", "metric"]
_ABSENT = -1


def patch_summaries_job(context: Context, _: Sequence[str]) -> Iterator[Frames]:
    reader = ResultReader(context.folder, context.labels)
    sweeps = read_result(reader.folder, "patching", _SWEEP, self_test=False).drop_duplicates()
    sweeps = sweeps[~sweeps["variant"].map(is_other_contrast).astype(bool)]
    tasks = [partial(_summarise, reader, sweep) for sweep in sweeps.to_dict("records")]
    yield from context.run("patch summaries", tasks)


def overview(experiment: Any, patches: Patches) -> PatchOverview:
    """Return what `fcdb patch` prints: the strongest sites, for summarised sweeps of prompts."""
    if not patches.is_stored or is_other_contrast(patches.sweeps[0].variant):
        return largest_effects(patches)
    if not all(sweep.is_contrast or sweep.is_ablation for sweep in patches.sweeps):
        advice = "`fcdb sql --saved table6` and `--saved patch_sites` summarise them."
        return PatchOverview({}, advice)
    rows, tables = experiment.saved("patch_top").df(), {}
    for sweep in sorted(patches.sweeps, key=str):
        top = rows[(rows["sweep"] == sweep.sweep) & (rows["variant"] == sweep.variant)]
        top = top.loc[:, "layer":].round(3)
        if top["recovery"].notna().any():
            top = top.drop(columns=["effect_low", "effect_high", "exact_effect"])
        title = f"The strongest sites for logit_diff in {sweep}"
        if sweep.family == "attribution":
            title += " (estimates; `exact` is a real patch)"
        tables[title] = top
    advice = "`fcdb sql --saved patch_top` lists every sweep's strongest sites."
    return PatchOverview(tables, advice)


def _summarise(reader: ResultReader, sweep: dict[str, Any]) -> Frames:
    rows = read_result(reader.folder, "patching", self_test=False, **sweep)
    if family_of(sweep["sweep"]) not in BETWEEN_PROMPTS:
        rows["position"] = np.nan  # The read position differs from query to query.
    rows = rows.fillna(dict.fromkeys(_CELL, _ABSENT))
    rows = rows.assign(effect=rows["patched"] - rows["target"], gap=rows["source"] - rows["target"])
    n_layers = reader.folder.manifest.shape.n_layers
    rows["band"] = np.array(BANDS)[rows["layer"] * len(BANDS) // n_layers]
    subsets = {name: reader.labels.values[mask] for name, mask in reader.subsets().items()}
    frames = {"patch_curves": _summaries(_lined_up(reader, sweep["sweep"], rows), subsets, _CELL)}
    family, site = family_of(sweep["sweep"]), site_of(sweep["sweep"])
    if not site or (family == "contrast" and site in WHOLE_SITES):  # The others find circuits.
        by_band = pd.concat([rows, rows.assign(band="all")], ignore_index=True)
        frames["patch_bands"] = _summaries(by_band, subsets, ["band"])
    labelled = reader.labels.values[is_labelled(reader.labels)]
    both = rows[(rows["metric"] == "logit_diff") & rows["query_id"].isin(labelled)]
    if both["reverse"].nunique() == 2:
        frames["patch_tests"] = _direction_tests(both, reader.labels)
    return {table: _placed(frame, n_layers).assign(**sweep) for table, frame in frames.items()}


def _lined_up(reader: ResultReader, sweep: str, rows: pd.DataFrame) -> pd.DataFrame:
    """Keep only the rows of the prompts that have the commonest length, for each metric.

    A position can be averaged only over prompts of one length. If the sweep does not patch by
    position, all the rows are returned. `rows` are the rows of `patching` for the sweep named
    `sweep`.
    """
    if (rows["position"] == _ABSENT).all():
        return rows
    # The checks of estimates have only a few positions, so the estimates say which queries count.
    whole = sweep.replace("checked", "attribution")
    places = read_result(
        reader.folder,
        "patching",
        ["query_id", "metric", "position"],
        sweep=whole,
        variant=rows["variant"].iloc[0],
    )
    return pd.concat(
        rows[(rows["metric"] == metric) & rows["query_id"].isin(commonest_length_ids(own))]
        for metric, own in places.groupby("metric")
    )


def _summaries(rows: pd.DataFrame, subsets: dict[str, Array], by: list[str]) -> pd.DataFrame:
    """Return the mean effect and recovery by subset, `reverse`, metric and the columns `by`.

    `rows` are rows of the table `patching`, and `subsets` maps each subset's name to its query ids.
    """
    queries, ids = pd.factorize(rows["query_id"], sort=True)
    cells = rows.groupby([*_WAY, *by])
    keys = cells.size().index.to_frame(index=False)
    values = rows[["effect", "gap", "recovery", "probe_change"]]
    values = values.assign(query=queries, cell=cells.ngroup())
    parts, by_members = [], dict[bytes, pd.DataFrame]()
    for subset, members in subsets.items():
        if (is_member := ids.isin(members)).any():
            if (mask := is_member.tobytes()) not in by_members:
                by_members[mask] = _summary(values[is_member[queries]])
            parts.append(by_members[mask].assign(subset=subset))
    return pd.concat(parts or [pd.DataFrame()]).join(keys).reset_index(drop=True)


def _summary(rows: pd.DataFrame) -> pd.DataFrame:
    """Return a row for each `cell` of `rows`, with its mean effect and recovery.

    A cell is the number of one of the groups that `_summaries` forms. `recovery` is a ratio of
    means over queries, and `ratio_mean` is the mean of their own ratios.
    """
    summary = summarise_patches(*_by_query(rows, ["effect", "gap"]))
    grouped = rows.groupby("cell")
    papers = {
        "ratio_mean": grouped["recovery"].mean(),
        "ratio_sd": grouped["recovery"].std(),
        "probe_change": grouped["probe_change"].mean(),
    }
    return pd.DataFrame({name: v.values for name, v in summary.variables.items()} | papers)


def _by_query(rows: pd.DataFrame, columns: list[str]) -> list[xr.DataArray]:
    """Average each of `columns` by the rows' `query` and `cell`, into an array (query, cell).

    Both dimensions are sorted, and a pair that has no row gets NaN.
    """
    means = rows.groupby(["query", "cell"])[columns].mean()
    grid = np.full((len(columns), *means.index.levshape), np.nan)
    grid[:, *means.index.codes] = means.to_numpy().T
    return [xr.DataArray(values, dims=("query", "cell")) for values in grid]


def _direction_tests(rows: pd.DataFrame, labels: xr.DataArray) -> pd.DataFrame:
    is_forward, grouped = ~rows["reverse"], rows.groupby(_CELL)
    queries, ids = pd.factorize(rows["query_id"], sort=True)
    rows = rows.assign(
        query=queries,
        cell=grouped.ngroup(),
        forward=rows["effect"].where(is_forward),
        backward=rows["effect"].mask(is_forward),
        gap=rows["gap"].where(is_forward),
    )
    forward, backward, gap = _by_query(rows, ["forward", "backward", "gap"])
    has_both = forward.notnull() & backward.notnull()
    groups = independent_groups(labels.sel(query=ids.to_numpy(object)))
    outcome = direction_difference(
        *(values.where(has_both) for values in (forward, backward, gap)), groups=groups
    )
    cells = grouped.size().index.to_frame(index=False)
    return cells.join(outcome.assign(corrected(outcome["p"], across="cell")).to_dataframe())


def _placed(rows: pd.DataFrame, n_layers: int) -> pd.DataFrame:
    """Add the column `depth`, which is layer / `n_layers`, and replace `_ABSENT` with NaN."""
    places = rows.reindex(columns=_CELL)
    return rows.assign(**places.where(places != _ABSENT), depth=places["layer"] / n_layers)
