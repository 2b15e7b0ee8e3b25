"""Summarising the effects of patches and of steering."""

from collections.abc import Callable

import numpy as np
import pandas as pd
import xarray as xr

from fcdb.analysis.statistics import (
    Array,
    along_queries,
    bootstrap_mean,
    group_means,
    grouped_t_test,
    mean_summary,
    percentile_interval,
    resampled_means,
)
from fcdb.analysis.vectors import require

# A difference below this share of the gap between the runs is rounding error.
ROUNDING = 1e-4
# For each measure of steering: the column that it reads, and a function from that column's values
# (query, scale) to the measure's.
MEASURES: dict[str, tuple[str, Callable[[pd.DataFrame], pd.DataFrame]]] = {
    "logit_diff": ("logit_diff", lambda values: values),
    "logit_diff_above_0": ("logit_diff", lambda values: values > 0),
    "probe_score": ("probe_score", lambda values: values),
    "probe_score_above_0": ("probe_score", lambda values: values > 0),
    "response_changed": ("response", lambda texts: texts.ne(texts[0.0], axis="index")),
}


def ratio_of_means(effect: xr.DataArray, gap: xr.DataArray) -> xr.Dataset:
    """Compute the share of the gap between two runs that a patch recovers.

    The means are taken before dividing, because a single query's ratio is unstable when its gap is
    near zero.

    Parameters
    ----------
    effect
        Each query's metric in the patched run minus that in the target run.
    gap
        Each query's metric in the source run minus that in the target run.

    Returns
    -------
    A Dataset with `recovery`, the mean effect divided by the mean gap, and its 95% bootstrap
    interval from `low` to `high`. All three are NaN unless the mean gap's interval excludes zero.

    Examples
    --------
    >>> gap = xr.DataArray([1.0, 2, 3, 4, 5], dims="query")
    >>> float(ratio_of_means(gap * 0 + 1.5, gap).recovery)
    0.5
    """
    require(effect, dims=["query"])
    effect, gap = xr.align(effect, gap, copy=False)
    both = (effect + gap).transpose("query", ...)

    def summary(sums: Array) -> dict[str, Array]:
        is_defined = ~np.isnan(sums)
        columns = (p.variable.set_dims(both.sizes).values for p in (effect, gap))  # type: ignore[no-untyped-call]
        effects, gaps = (np.where(is_defined, c.reshape(sums.shape), np.nan) for c in columns)
        n, resampled_gaps = is_defined.sum(axis=0), resampled_means(gaps)
        with np.errstate(divide="ignore", invalid="ignore"):
            ratio = np.nansum(effects, axis=0) / np.nansum(gaps, axis=0)
            low, high = percentile_interval(resampled_means(effects) / resampled_gaps, n)
        has_gap = percentile_interval(resampled_gaps, n).prod(axis=0) > 0
        figures = {"recovery": ratio, "low": low, "high": high}
        return {name: np.where(has_gap, values, np.nan) for name, values in figures.items()}

    return along_queries(summary, both)


def summarise_patches(effect: xr.DataArray, gap: xr.DataArray) -> xr.Dataset:
    """Return `ratio_of_means`, with the mean `effect`, its bootstrap interval and `n`."""
    names = {"mean": "effect", "low": "effect_low", "high": "effect_high", "n": "n"}
    return ratio_of_means(effect, gap).assign(bootstrap_mean(effect)[list(names)].rename(names))


def direction_difference(
    forward: xr.DataArray, reverse: xr.DataArray, gap: xr.DataArray, *, groups: Array | None = None
) -> xr.Dataset:
    """Test whether a patch recovers more of the logit difference in one direction than the other.

    Swapping a query's labels flips the sign of the difference between the directions. So a t-test
    against zero asks whether the patched site depends on which answer is true.

    Parameters
    ----------
    forward
        Each query's change in `logit_diff` when the correct run is patched into the incorrect run.
    reverse
        Each query's change when the incorrect run is patched into the correct run.
    gap
        Each query's `logit_diff` in the correct run minus that in the incorrect run.
    groups
        The number of each query's group. A group counts once. By default every query does.

    Returns
    -------
    A Dataset with the recoveries `forward` and `backward`, their `difference` with a 95% interval
    from `low` to `high`, `p`, and the number `n` of groups.
    """
    groups = np.arange(forward.sizes["query"]) if groups is None else groups
    difference = forward + reverse
    is_real = abs(difference).max("query") > ROUNDING * abs(gap).mean("query")
    test = grouped_t_test(difference.where(is_real), groups)
    forward, reverse, gap, difference = (
        _by_group(part, groups) for part in (forward, reverse, gap, difference)
    )
    ratios = {
        "forward": ratio_of_means(forward, gap)["recovery"],
        "backward": ratio_of_means(-reverse, gap)["recovery"],
    }
    interval = ratio_of_means(difference, gap).rename(recovery="difference")
    return interval.assign(ratios | {"p": test["p"], "n": difference.count("query")})


def _by_group(values: xr.DataArray, groups: Array) -> xr.DataArray:
    """Return the mean of `values` in each group, with one group at each index of `query`.

    `groups` gives each query's group number.
    """
    values = values.transpose("query", ...)
    means = group_means(values.values.reshape(len(values), -1), groups)
    like = values.isel(query=slice(len(means))).drop_vars("query", errors="ignore")
    return like.copy(data=means.reshape(like.shape))


def steering_effects(steered: pd.DataFrame, random: pd.DataFrame) -> pd.DataFrame:
    """Summarise the rows of `steering` for an edit and for its control, a random direction.

    The result has a row for each measure and scale. `mean` is the measure under the edit, `effect`
    is its change from scale 0, `random` is the same change under the control, and `difference` is
    `effect` minus `random`. Each change is paired by query, and has a 95% bootstrap interval.
    """
    summaries = []
    for measure, (column, of) in MEASURES.items():
        if steered[column].isna().all():
            continue
        values, control = (
            of(rows.pivot(index="query_id", columns="scale", values=column).dropna()).astype(float)
            for rows in (steered, random)
        )
        effect, of_random = (v.sub(v[0.0], axis="index") for v in (values, control))
        figures = {"measure": measure, "scale": values.columns, "mean": values.mean().to_numpy()}
        changes = {"effect": effect, "random": of_random, "difference": effect - of_random}
        for name, change in changes.items():
            found = mean_summary(change.to_numpy())
            figures |= {name: found["mean"]} | {f"{name}_{e}": found[e] for e in ("low", "high")}
        summaries.append(pd.DataFrame(figures | {"n": len(values)}))
    return pd.concat(summaries, ignore_index=True)
