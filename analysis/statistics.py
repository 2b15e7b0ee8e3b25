"""Confidence intervals, tests, corrections and AUROCs. All of them ignore NaN."""

import math
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import overload

import numpy as np
import pandas as pd
import xarray as xr
from scipy import stats
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from fcdb.analysis.vectors import Array as Array
from fcdb.analysis.vectors import require
from fcdb.errors import UsageError

SEED = 0
N_RESAMPLES = 2000
CONFIDENCE = 0.95
ALPHA = 0.05
MIN_QUERIES = 5
MIN_GROUPS = 3
_MAX_WEIGHTS_AT_ONCE = 2**21
_TEST_RESULTS = ("statistic", "p", "superiority", "n1", "n2")


def resampling_weights(n: int) -> Iterator[Array]:
    """Batches (resample, query) of how often each query is drawn into each resample."""
    batch, rng = max(_MAX_WEIGHTS_AT_ONCE // n, 1), np.random.default_rng(SEED)
    for start in range(0, N_RESAMPLES, batch):
        size = min(batch, N_RESAMPLES - start)
        draws = rng.integers(n, size=(size, n)) + n * np.arange(size)[:, None]
        yield np.bincount(draws.ravel(), minlength=size * n).reshape(size, n).astype(np.float64)


@lru_cache(maxsize=8)
def _kept_weights(n: int) -> list[Array]:
    return list(resampling_weights(n))


def resampled_means(values: Array, groups: Array | None = None) -> Array:
    """(resample, column) for `values` (query, column). NaN where no drawn value is defined.

    With `groups`, whole groups of queries are drawn.
    """
    defined = np.isfinite(values)
    filled, counted = np.where(defined, values, 0.0), defined.astype(np.float64)
    if groups is not None:
        filled, counted = (pd.DataFrame(v).groupby(groups).sum().values for v in (filled, counted))
    n = len(filled)
    is_small = n * N_RESAMPLES <= _MAX_WEIGHTS_AT_ONCE
    batches = _kept_weights(n) if is_small else resampling_weights(n)
    with np.errstate(invalid="ignore"):
        return np.concatenate([(weights @ filled) / (weights @ counted) for weights in batches])


def percentile_interval(resampled: Array, n: Array) -> Array:
    """(2, column): a percentile interval, widened as Student's t widens a normal one.

    The plain 2.5% and 97.5% points cover too rarely when the number of queries `n` is small.
    """
    bounds = np.full((2, resampled.shape[1]), np.nan)
    for size in np.unique(n[n >= MIN_QUERIES]):
        reach = np.sqrt(size / (size - 1)) * stats.t.ppf((1 + CONFIDENCE) / 2, size - 1)
        columns = resampled[:, n == size]
        quantile = np.nanquantile if np.isnan(columns).any() else np.quantile
        bounds[:, n == size] = quantile(columns, stats.norm.cdf([-reach, reach]), axis=0)
    return bounds


def bootstrap_mean(values: xr.DataArray) -> xr.Dataset:
    """The mean over queries, with its SD, its 95% bootstrap interval and the counts behind it."""
    require(values, dims=["query"])
    if not values.sizes["query"]:
        raise UsageError("The array holds no queries. Select some.")
    return along_queries(mean_summary, values)


def mean_summary(columns: Array) -> dict[str, Array]:
    """Return the figures of `bootstrap_mean` for each of the `columns` (query, column)."""
    mean, sd, n = _moments(columns)
    low, high = percentile_interval(resampled_means(columns), n)
    counts = {"n": n, "n_undefined": len(columns) - n}
    return {"mean": mean, "sd": sd, "low": low, "high": high} | counts


def _moments(columns: Array) -> tuple[Array, Array, Array]:
    """Return each column's mean, SD and count, without NaN."""
    n = (~np.isnan(columns)).sum(axis=0)
    mean = np.nansum(columns, axis=0) / np.where(n, n, np.nan)
    squares = np.nansum((columns - mean) ** 2, axis=0)
    return mean, np.sqrt(squares / np.where(n > 1, n - 1, np.nan)), n


def along_queries(summary: Callable[[Array], dict[str, Array]], values: xr.DataArray) -> xr.Dataset:
    """Apply `summary` to `values` as (query, column), and give its results the other dimensions."""
    ordered = values.variable.transpose("query", ...)
    dims, shape = ordered.dims[1:], ordered.shape[1:]
    figures = summary(ordered.values.astype(np.float64).reshape(len(ordered), math.prod(shape)))
    coords = {name: c for name, c in values.coords.variables.items() if "query" not in c.dims}
    return xr.Dataset({name: (dims, v.reshape(shape)) for name, v in figures.items()}, coords)


def group_means(values: Array, groups: Array) -> Array:
    """(group, column): each group's mean of `values` (query, column), without NaN."""
    return np.asarray(pd.DataFrame(values).groupby(groups).mean())


def grouped_t_test(values: xr.DataArray, groups: Array) -> xr.Dataset:
    """The `mean` of the groups' means, its 95% interval and `p` against zero, on `n` groups.

    Each group counts once, so the test keeps its level when they differ in size and spread.

    >>> values = xr.DataArray([1.0, 1, 1, 2, 6], dims="query")
    >>> float(grouped_t_test(values, np.array([0, 0, 0, 1, 2]))["mean"])
    3.0
    """
    require(values, dims=["query"])

    def test(columns: Array) -> dict[str, Array]:
        mean, sd, n = _moments(group_means(columns, groups))
        error, n_queries = sd / np.sqrt(n.clip(1)), (~np.isnan(columns)).sum(axis=0)
        is_testable = (n >= MIN_GROUPS) & (n_queries >= MIN_QUERIES) & (error > 1e-12 * abs(mean))
        error = np.where(is_testable, error, np.nan)
        reach = error * stats.t.ppf((1 + CONFIDENCE) / 2, n - 1)
        p = 2 * stats.t.sf(abs(mean) / error, n - 1)
        return {"mean": mean, "low": mean - reach, "high": mean + reach, "p": p, "n": n}

    return along_queries(test, values)


def mann_whitney(first: xr.DataArray, second: xr.DataArray, *, dim: str = "query") -> xr.Dataset:
    """The two-sided Mann-Whitney test of two groups.

    `superiority` is U/(n1 n2), the chance that a value of the first exceeds one of the second.
    The paper calls that the rank-biserial r, which is properly 2 * superiority - 1.

    >>> values = xr.DataArray([0, 1, 2, 3, 4], dims="query")
    >>> float(mann_whitney(values + 3, values).superiority)
    0.92
    """

    def test(x: Array, y: Array) -> tuple[float, ...]:
        x, y = x[np.isfinite(x)], y[np.isfinite(y)]
        if min(len(x), len(y)) < MIN_QUERIES or np.ptp(np.concatenate([x, y])) == 0:
            return np.nan, np.nan, np.nan, len(x), len(y)
        u, p = stats.mannwhitneyu(x, y)
        return u, p, u / (len(x) * len(y)), len(x), len(y)

    return _each(test, dim, first, second)


def wilcoxon(differences: xr.DataArray) -> xr.Dataset:
    """The two-sided signed-rank test of paired differences against zero.

    `superiority` is the share of the rank sum that belongs to positive differences.
    """

    def test(x: Array) -> tuple[float, ...]:
        x = x[np.isfinite(x)]
        if len(x) < MIN_QUERIES or not x.any():
            return np.nan, np.nan, np.nan, len(x), np.nan
        nonzero = x[x != 0]
        ranks, result = stats.rankdata(np.abs(nonzero)), stats.wilcoxon(nonzero)
        return (
            result.statistic,
            result.pvalue,
            ranks[nonzero > 0].sum() / ranks.sum(),
            len(x),
            np.nan,
        )

    return _each(test, "query", differences)


def t_test(values: xr.DataArray, *, against: float) -> xr.Dataset:
    """The two-sided t-test of a mean."""

    def test(x: Array) -> tuple[float, ...]:
        x = x[np.isfinite(x)]
        if len(x) < MIN_QUERIES or np.ptp(x) == 0:
            return np.nan, np.nan, np.nan, len(x), np.nan
        # From the moments, because ttest_1samp warns about values that saturate near 0 or 1.
        t = (x.mean() - against) / stats.sem(x)
        return t, 2 * stats.t.sf(abs(t), len(x) - 1), np.nan, len(x), np.nan

    return _each(test, "query", values)


def _each(test: Callable[..., tuple[float, ...]], dim: str, *groups: xr.DataArray) -> xr.Dataset:
    for group in groups:
        require(group, dims=[dim])
    results = xr.apply_ufunc(
        test,
        *(_bare(group, dim) for group in groups),
        input_core_dims=[[dim]] * len(groups),
        output_core_dims=[[]] * len(_TEST_RESULTS),
        exclude_dims={dim},
        vectorize=True,
        output_dtypes=[np.float64] * len(_TEST_RESULTS),
    )
    outcome = {name: part.variable for name, part in zip(_TEST_RESULTS, results, strict=True)}
    outcome["rank_biserial"] = 2 * outcome["superiority"] - 1
    return xr.Dataset(outcome, results[0].coords)


def _bare(values: xr.DataArray, dim: str) -> xr.DataArray:
    """Return the values in float64, without the coordinates along `dim`, which slow xarray."""
    along = [name for name, coord in values.coords.variables.items() if dim in coord.dims]
    return values.drop_vars(along).compute().astype(np.float64)


def corrected(p: xr.DataArray, *, across: str = "layer") -> xr.Dataset:
    """`p_fdr` by Benjamini-Hochberg and `p_fwer` by Bonferroni, over the defined p-values.

    >>> corrected(xr.DataArray([0.01, 0.02, np.nan], dims="layer")).p_fdr.values
    array([0.02, 0.02,  nan])
    """
    require(p, dims=[across])
    core = {"input_core_dims": [[across]], "output_core_dims": [[across], [across]]}
    fdr, fwer = xr.apply_ufunc(lambda v: (*adjusted(v).values(),), p, vectorize=True, **core)  # type: ignore[arg-type]
    return xr.Dataset({"p_fdr": fdr, "p_fwer": fwer.transpose(*p.dims)})


def adjusted(p: Array) -> dict[str, Array]:
    """Return the figures of `corrected` for one family of p-values."""
    fdr, defined = p.astype(np.float64), np.isfinite(p)
    fdr[defined] = stats.false_discovery_control(p[defined])
    return {"p_fdr": fdr, "p_fwer": (p * defined.sum()).clip(max=1)}


def max_statistic_p(observed: Array, null: Array) -> Array:
    """Return permutation p-values that are corrected across a family of tests, such as layers.

    Each of the statistics in `observed` (..., test) is compared with the largest statistic of
    every permutation in `null` (..., test, permutation). This is Westfall and Young's method.

    >>> max_statistic_p(np.array([0.9, 0.6]), np.array([[0.5, 0.4, 0.5], [0.5, 0.7, 0.5]]))
    array([0.25, 0.5 ])
    """
    largest = np.fmax.reduce(null, axis=-2, keepdims=True)
    n_as_large = (largest >= observed[..., None]).sum(axis=-1)
    return np.asarray((1 + n_as_large) / (1 + null.shape[-1]))


@overload
def auroc(scores: Array, is_positive: Array) -> float: ...
@overload
def auroc(scores: Array, is_positive: Array, weights: Array) -> Array: ...
def auroc(scores: Array, is_positive: Array, weights: Array | None = None) -> float | Array:
    """Return the probability that a positive row outscores a negative one, counting ties as half.

    With `weights` (resample, row), return one weighted AUROC for each resample. The result is NaN
    if either class has no rows, or no weight.

    >>> auroc(np.array([2, 3, 1, 2]), np.array([True, True, False, False]))
    0.875
    """
    positive, negative = scores[is_positive], scores[~is_positive]
    order = negative.argsort()
    negative = negative[order]
    n_lower = negative.searchsorted(positive, "left")
    n_not_higher = negative.searchsorted(positive, "right")
    if weights is None:
        n_pairs = len(positive) * len(negative)
        return float((n_lower + n_not_higher).sum() / (2 * n_pairs)) if n_pairs else math.nan
    # Column n is the total weight of the n lowest negative rows.
    cumulative = np.pad(np.cumsum(weights[:, ~is_positive][:, order], axis=1), ((0, 0), (1, 0)))
    positive_weights = weights[:, is_positive]
    wins = (positive_weights * (cumulative[:, n_lower] + cumulative[:, n_not_higher])).sum(axis=1)
    with np.errstate(invalid="ignore"):
        return np.asarray(wins / (2 * positive_weights.sum(axis=1) * cumulative[:, -1]))


def auroc_interval(scores: Array, is_positive: Array, groups: Array) -> dict[str, float]:
    """An AUROC with its 95% interval, from resampling the rows' groups."""
    n_groups = groups.max() + 1
    batches = resampling_weights(n_groups)
    resampled = np.concatenate([auroc(scores, is_positive, w[:, groups]) for w in batches])
    low, high = percentile_interval(resampled[:, None], np.array([n_groups]))[:, 0].tolist()
    return {"auroc": auroc(scores, is_positive), "low": low, "high": high}


def connected_groups(*links: Array) -> Array:
    """Number the groups of queries that are joined by a shared value, directly or through others.

    Each link is (query,) or (query, k), and a missing value joins nothing.

    >>> connected_groups(np.array([[1, 2], [3, 4], [2, 5]]))
    array([0, 1, 0])
    """
    # A graph of the queries, and of each distinct value that links some of them.
    n_queries = n_nodes = len(links[0])
    if not n_queries:
        return np.empty(0, int)
    edges = []
    for values in links:
        codes, distinct = pd.factorize(values.ravel())
        queries = np.arange(n_queries).repeat(len(codes) // n_queries)
        edges.append(np.stack([queries, n_nodes + codes])[:, codes >= 0])
        n_nodes += len(distinct)
    ends = np.concatenate(edges, axis=1)
    graph = coo_array((np.ones(ends.shape[1]), tuple(ends)), (n_nodes, n_nodes))
    return np.asarray(pd.factorize(connected_components(graph, directed=False)[1][:n_queries])[0])
