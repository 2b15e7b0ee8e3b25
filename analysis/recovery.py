"""Summarising patches: how much of the gap between source and target each recovers."""

import numpy as np
import xarray as xr

from fcdb.analysis.statistics import (
    Array,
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
    defined = effect.notnull() & gap.notnull()
    effect, gap = (part.where(defined).transpose("query", ...) for part in (effect, gap))
    effects, gaps = (resampled_means(part.values.reshape(len(part), -1)) for part in (effect, gap))
    n, ratio = defined.sum("query"), effect.mean("query") / gap.mean("query")
    with np.errstate(divide="ignore", invalid="ignore"):
        bounds = [*percentile_interval(effects / gaps, n.values.ravel())]
    bounds += [*percentile_interval(gaps, n.values.ravel())]
    low, high, gap_low, gap_high = (ratio.copy(data=b.reshape(ratio.shape)) for b in bounds)
    return xr.Dataset({"recovery": ratio, "low": low, "high": high}).where(gap_low * gap_high > 0)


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
