"""Summarising patches: how much of the gap between source and target each recovers."""

import numpy as np
import xarray as xr

from fcdb.analysis.statistics import (
    Array,
    along_queries,
    bootstrap_mean,
    group_means,
    grouped_t_test,
    percentile_interval,
    resampled_means,
)
from fcdb.analysis.vectors import require

# Differences under this share of the gap between the runs are rounding.
ROUNDING = 1e-4


def ratio_of_means(effect: xr.DataArray, gap: xr.DataArray) -> xr.Dataset:
    """The mean of patched − target over the mean of source − target, with a bootstrap interval.

    Per-query ratios explode near a zero gap. This one is NaN if the gap's interval includes zero.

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
    """`ratio_of_means`, and the mean effect itself with its interval."""
    names = {"mean": "effect", "low": "effect_low", "high": "effect_high", "n": "n"}
    return ratio_of_means(effect, gap).assign(bootstrap_mean(effect)[list(names)].rename(names))


def direction_difference(
    forward: xr.DataArray, reverse: xr.DataArray, gap: xr.DataArray, *, groups: Array | None = None
) -> xr.Dataset:
    """Whether patching correct into incorrect recovers more of `logit_diff` than the reverse.

    Both take patched − target, and `gap` is the correct run's value less the incorrect run's.
    Swapping a query's labels flips the sign of its difference, so a t-test against zero asks
    whether the site depends on which answer is true. Queries that share a number in `groups` count
    as one.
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
    values = values.transpose("query", ...)
    means = group_means(values.values.reshape(len(values), -1), groups)
    like = values.isel(query=slice(len(means))).drop_vars("query", errors="ignore")
    return like.copy(data=means.reshape(like.shape))
