"""Confidence intervals, tests, corrections and AUROCs. All of them ignore NaN."""

import math
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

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
    """Yield seeded bootstrap resamples of `n` items, as batches of counts (resample, item)."""
    batch, rng = max(_MAX_WEIGHTS_AT_ONCE // n, 1), np.random.default_rng(SEED)
    for start in range(0, N_RESAMPLES, batch):
        size = min(batch, N_RESAMPLES - start)
        draws = rng.integers(n, size=(size, n)) + n * np.arange(size)[:, None]
        yield np.bincount(draws.ravel(), minlength=size * n).reshape(size, n).astype(np.float64)


@lru_cache(maxsize=8)
def _cached_weights(n: int) -> list[Array]:
    """Return all the batches of `resampling_weights`, cached."""
    return list(resampling_weights(n))


def resampled_means(values: Array, groups: Array | None = None) -> Array:
    """Return bootstrap means (resample, column) of `values` (query, column), ignoring NaN.

    With `groups`, whole groups of queries are drawn. A mean is NaN if every drawn value is.
    """
    defined = np.isfinite(values)
    filled, counted = np.where(defined, values, 0.0), defined.astype(np.float64)
    if groups is not None:
        filled, counted = (pd.DataFrame(v).groupby(groups).sum().values for v in (filled, counted))
    n = len(filled)
    is_small = n * N_RESAMPLES <= _MAX_WEIGHTS_AT_ONCE
    batches = _cached_weights(n) if is_small else resampling_weights(n)
    with np.errstate(invalid="ignore"):
        return np.concatenate([(weights @ filled) / (weights @ counted) for weights in batches])


def percentile_interval(resampled: Array, n: Array) -> Array:
    """Return 95% intervals (2, column) from bootstrap statistics (resample, column).

    `n` is each column's number of independent observations. The plain 2.5% and 97.5% quantiles
    cover too rarely when `n` is small, so the interval is widened as Student's t widens a normal
    one. It is NaN if `n` is below `MIN_QUERIES`.
    """
    bounds = np.full((2, resampled.shape[1]), np.nan)
    for size in np.unique(n[n >= MIN_QUERIES]):
        half_width = np.sqrt(size / (size - 1)) * stats.t.ppf((1 + CONFIDENCE) / 2, size - 1)
        columns = resampled[:, n == size]
        quantile = np.nanquantile if np.isnan(columns).any() else np.quantile
        bounds[:, n == size] = quantile(columns, stats.norm.cdf([-half_width, half_width]), axis=0)
    return bounds


def bootstrap_mean(values: xr.DataArray) -> xr.Dataset:
    """Compute the mean over queries, with a 95% bootstrap interval.

    Parameters
    ----------
    values
        An array with the dimension `query`. NaN values are ignored.

    Returns
    -------
    A Dataset with the other dimensions of `values`. It has the `mean`, the standard deviation `sd`,
    the interval from `low` to `high`, the number `n` of values used and the number `n_undefined` of
    NaN values. The interval is NaN for fewer than five values.

    Notes
    -----
    The interval comes from the percentiles of 2,000 seeded resamples. It is widened for small
    samples, as Student's t widens a normal interval.
    """
    require(values, dims=["query"])
    if not values.sizes["query"]:
        raise UsageError("The array holds no queries. Select some.")
    return along_queries(mean_summary, values)


def mean_summary(columns: Array) -> dict[str, Array]:
    """Return the variables of `bootstrap_mean` for each column of `columns` (query, column)."""
    mean, sd, n = _moments(columns)
    low, high = percentile_interval(resampled_means(columns), n)
    counts = {"n": n, "n_undefined": len(columns) - n}
    return {"mean": mean, "sd": sd, "low": low, "high": high} | counts


def _moments(columns: Array) -> tuple[Array, Array, Array]:
    """Return each column's mean, standard deviation and number of values, ignoring NaN."""
    n = (~np.isnan(columns)).sum(axis=0)
    mean = np.nansum(columns, axis=0) / np.where(n, n, np.nan)
    squares = np.nansum((columns - mean) ** 2, axis=0)
    return mean, np.sqrt(squares / np.where(n > 1, n - 1, np.nan)), n


def along_queries(summary: Callable[[Array], dict[str, Array]], values: xr.DataArray) -> xr.Dataset:
    """Reduce the `query` dimension of `values` with `summary`, and keep the other dimensions.

    `summary` takes an array (query, column), and returns named arrays with a value for each column.
    """
    ordered = values.variable.transpose("query", ...)
    dims, shape = ordered.dims[1:], ordered.shape[1:]
    figures = summary(ordered.values.astype(np.float64).reshape(len(ordered), math.prod(shape)))
    coords = {name: c for name, c in values.coords.variables.items() if "query" not in c.dims}
    return xr.Dataset({name: (dims, v.reshape(shape)) for name, v in figures.items()}, coords)


def group_means(values: Array, groups: Array) -> Array:
    """Return each group's mean (group, column) of `values` (query, column), ignoring NaN."""
    return np.asarray(pd.DataFrame(values).groupby(groups).mean())


def grouped_t_test(values: xr.DataArray, groups: Array) -> xr.Dataset:
    """Test whether a mean differs from zero, counting each group of queries once.

    This is a two-sided t-test of the groups' means, so it keeps its false-positive rate when the
    groups differ in size and variance.

    Parameters
    ----------
    values
        An array with the dimension `query`. NaN values are ignored.
    groups
        The number of each query's group, such as the result of `independent_groups`.

    Returns
    -------
    A Dataset with the `mean` of the groups' means, its 95% interval from `low` to `high`, `p`, and
    the number `n` of groups. The interval and `p` are NaN for fewer than three groups or five
    queries, or if the groups' means are all equal.

    Examples
    --------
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
        half_width = error * stats.t.ppf((1 + CONFIDENCE) / 2, n - 1)
        p = 2 * stats.t.sf(abs(mean) / error, n - 1)
        return {"mean": mean, "low": mean - half_width, "high": mean + half_width, "p": p, "n": n}

    return along_queries(test, values)


def mann_whitney(first: xr.DataArray, second: xr.DataArray, *, dim: str = "query") -> xr.Dataset:
    """Compare two independent samples with the two-sided Mann-Whitney U test.

    Parameters
    ----------
    first
        The first sample. Values that are not finite are ignored.
    second
        The second sample.
    dim
        The dimension along which both samples lie. Their other dimensions are kept.

    Returns
    -------
    A Dataset with the `statistic` U, `p`, the sample sizes `n1` and `n2`, and two effect sizes.
    `superiority` is U / (n1 n2), the probability that a value of `first` exceeds one of `second`.
    `rank_biserial` is ``2 * superiority - 1``. All but the sizes are NaN if a sample has fewer than
    five values, or if all values are equal.

    Notes
    -----
    What the forced-completion paper calls the rank-biserial r is `superiority` here.

    Examples
    --------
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

    return _apply_test(test, dim, first, second)


def wilcoxon(differences: xr.DataArray) -> xr.Dataset:
    """Test paired differences against zero with the two-sided Wilcoxon signed-rank test.

    Parameters
    ----------
    differences
        An array with the dimension `query`. Values that are not finite are ignored, and zeros are
        not ranked.

    Returns
    -------
    A Dataset with the `statistic`, `p`, the sample size `n1`, and two effect sizes. `superiority`
    is the positive differences' share of the rank sum, and `rank_biserial` is
    ``2 * superiority - 1``. All but the size are NaN for fewer than five values, or if all are
    zero.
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

    return _apply_test(test, "query", differences)


def t_test(values: xr.DataArray, *, against: float) -> xr.Dataset:
    """Test whether the mean over queries differs from a given value, with a two-sided t-test.

    Parameters
    ----------
    values
        An array with the dimension `query`. Values that are not finite are ignored.
    against
        The mean under the null hypothesis.

    Returns
    -------
    A Dataset with the t `statistic`, `p` and the sample size `n1`. The first two are NaN for fewer
    than five values, or if all are equal. The other variables of `mann_whitney` are present as NaN.
    """

    def test(x: Array) -> tuple[float, ...]:
        x = x[np.isfinite(x)]
        if len(x) < MIN_QUERIES or np.ptp(x) == 0:
            return np.nan, np.nan, np.nan, len(x), np.nan
        # From the moments, because ttest_1samp warns about values that saturate near 0 or 1.
        t = (x.mean() - against) / stats.sem(x)
        return t, 2 * stats.t.sf(abs(t), len(x) - 1), np.nan, len(x), np.nan

    return _apply_test(test, "query", values)


def _apply_test(
    test: Callable[..., tuple[float, ...]], dim: str, *groups: xr.DataArray
) -> xr.Dataset:
    """Apply `test` to the samples in `groups` along `dim`, at each index of other dimensions."""
    for group in groups:
        require(group, dims=[dim])
    results = xr.apply_ufunc(
        test,
        *(_without_coords(group, dim) for group in groups),
        input_core_dims=[[dim]] * len(groups),
        output_core_dims=[[]] * len(_TEST_RESULTS),
        exclude_dims={dim},
        vectorize=True,
        output_dtypes=[np.float64] * len(_TEST_RESULTS),
    )
    outcome = {name: part.variable for name, part in zip(_TEST_RESULTS, results, strict=True)}
    outcome["rank_biserial"] = 2 * outcome["superiority"] - 1
    return xr.Dataset(outcome, results[0].coords)


def _without_coords(values: xr.DataArray, dim: str) -> xr.DataArray:
    """Return the values in float64, without the coordinates along `dim`, which slow xarray."""
    along = [name for name, coord in values.coords.variables.items() if dim in coord.dims]
    return values.drop_vars(along).compute().astype(np.float64)


def corrected(p: xr.DataArray, *, across: str = "layer") -> xr.Dataset:
    """Correct p-values for multiple comparisons.

    Parameters
    ----------
    p
        The p-values. NaN values stay NaN, and do not count as comparisons.
    across
        The dimension along which the p-values form one family.

    Returns
    -------
    A Dataset with `p_fdr`, by the Benjamini-Hochberg method, and `p_fwer`, by Bonferroni's.

    Examples
    --------
    >>> corrected(xr.DataArray([0.01, 0.02, np.nan], dims="layer")).p_fdr.values
    array([0.02, 0.02,  nan])
    """
    require(p, dims=[across])
    core = {"input_core_dims": [[across]], "output_core_dims": [[across], [across]]}
    fdr, fwer = xr.apply_ufunc(lambda v: (*adjusted(v).values(),), p, vectorize=True, **core)  # type: ignore[arg-type]
    return xr.Dataset({"p_fdr": fdr, "p_fwer": fwer.transpose(*p.dims)})


def adjusted(p: Array) -> dict[str, Array]:
    """Return `p_fdr` and `p_fwer`, as `corrected` does, for a 1-D array of p-values."""
    fdr, defined = p.astype(np.float64), np.isfinite(p)
    fdr[defined] = stats.false_discovery_control(p[defined])
    return {"p_fdr": fdr, "p_fwer": (p * defined.sum()).clip(max=1)}


def max_statistic_p(observed: Array, null: Array) -> Array:
    """Return permutation p-values that are corrected across a family of tests, such as layers.

    Each of the statistics in `observed` (..., test) is compared with the largest statistic of
    every permutation in `null` (..., test, permutation). This is Westfall and Young's method.

    >>> max_statistic_p(np.array([0.9, 0.6]), np.array([[0.5, 0.4, 0.5], [0.5, 0.7, 0.5]]))
    array([0.25, 0.5 ])

    An undefined statistic is no evidence:

    >>> max_statistic_p(np.array([np.nan]), np.array([[0.5, 0.4, 0.5]]))
    array([1.])
    """
    largest = np.fmax.reduce(null, axis=-2, keepdims=True)
    n_as_large = ((largest >= observed[..., None]) | np.isnan(observed)[..., None]).sum(axis=-1)
    return np.asarray((1 + n_as_large) / (1 + null.shape[-1]))


def auroc(scores: Array, is_positive: Array, weights: Array | None = None) -> Any:
    """Return the probability that a positive row outscores a negative one, counting ties as half.

    `scores` (..., row) gives an AUROC for each leading index. With `weights` (resample, row),
    `scores` must be 1-D, and there is a weighted AUROC for each resample. The result is NaN if
    either class has no rows, or no weight.

    >>> float(auroc(np.array([2, 3, 1, 2]), np.array([True, True, False, False])))
    0.875
    """
    positive, negative = scores[..., is_positive], scores[..., ~is_positive]
    n_lower = _n_lower(negative, positive)
    n_not_higher = negative.shape[-1] - _n_lower(-negative, -positive)
    if weights is None:
        wins = (n_lower + n_not_higher).sum(axis=-1)
        n_pairs = positive.shape[-1] * negative.shape[-1]
    else:
        # Column n is the total weight of the n lowest negative rows.
        ordered = weights[:, ~is_positive][:, negative.argsort()]
        cumulative = np.pad(np.cumsum(ordered, axis=1), ((0, 0), (1, 0)))
        positive_weights = weights[:, is_positive]
        beaten = cumulative[:, n_lower] + cumulative[:, n_not_higher]
        wins = (positive_weights * beaten).sum(axis=1)
        n_pairs = positive_weights.sum(axis=1) * cumulative[:, -1]
    with np.errstate(invalid="ignore"):
        return wins / (2 * n_pairs)


def _n_lower(others: Array, values: Array) -> Array:
    """Count the `others` that are strictly lower than each of `values`, along the last axis."""
    # A stable sort puts each value before the others that equal it.
    ranks = np.concatenate([values, others], axis=-1).argsort(kind="stable").argsort()
    return np.asarray(ranks[..., : values.shape[-1]] - values.argsort(kind="stable").argsort())


def auroc_interval(scores: Array, is_positive: Array, groups: Array) -> dict[str, float]:
    """Return the `auroc` with a 95% interval (`low`, `high`), from a bootstrap of `groups`."""
    n_groups = groups.max() + 1
    batches = resampling_weights(n_groups)
    resampled = np.concatenate([auroc(scores, is_positive, w[:, groups]) for w in batches])
    low, high = percentile_interval(resampled[:, None], np.array([n_groups]))[:, 0].tolist()
    return {"auroc": float(auroc(scores, is_positive)), "low": low, "high": high}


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
