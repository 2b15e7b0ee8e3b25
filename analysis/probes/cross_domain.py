"""Training a probe on one domain and testing it on another."""

from collections.abc import Callable

import numpy as np
import pandas as pd
import xarray as xr
from scipy import stats

from fcdb.analysis.groups import independent_groups
from fcdb.analysis.labels import probed_runs, row_labels
from fcdb.analysis.probes.fitting import Rows, TrainingSet, Variables, per_layer
from fcdb.analysis.probes.folds import HELD_ASIDE, folds_of, make_folds
from fcdb.analysis.statistics import (
    CONFIDENCE,
    MIN_QUERIES,
    Array,
    resampling_weights,
    weighted_auroc,
)
from fcdb.errors import NotApplicableError, UsageError

# Each query also trains the probes that score the others, which resampling fixed scores cannot
# see. On noise, that doubles the variance.
VARIANCE_INFLATION = 2.0
# Up to this many pairs of rows in a domain, comparing them all is quicker than ranking the rows.
MAX_PAIRS = 2**20


def transfer_folds(states: xr.DataArray) -> xr.DataArray:
    """The headline scheme's folds, or `by_query` if those put a whole domain in one fold."""
    folds = make_folds(states)
    counts = _domain_counts(states, folds)
    is_unsplit = (counts["size"] >= MIN_QUERIES) & (counts["nunique"] == 1)
    return make_folds(states, scheme="by_query") if is_unsplit.any() else folds


def transfer_domains(states: xr.DataArray, folds: xr.DataArray) -> tuple[list[str], list[str]]:
    """The domains that can be cross-validated, and those that are too small or lie in one fold."""
    counts = _domain_counts(states, folds)
    usable = counts.index[(counts["size"] >= MIN_QUERIES) & (counts["nunique"] > 1)].tolist()
    if len(usable) < 2:
        raise NotApplicableError(
            f"it needs two domains, each with at least {MIN_QUERIES} queries that are not neutral"
        )
    return usable, sorted(set(pd.Series(states["domain"].values).dropna()) - set(usable))


def _domain_counts(states: xr.DataArray, folds: xr.DataArray) -> pd.DataFrame:
    """By domain, the rarer label's number of rows and of folds."""
    numbers = folds_of(states, folds)
    if (numbers != numbers[:, :1]).any():
        raise UsageError("Transfer needs folds that keep pairs together: by_query or by_answer.")
    domains = np.repeat(states["domain"].values, numbers.shape[1])
    table = pd.DataFrame({"domain": domains, "label": row_labels(states), "fold": numbers.ravel()})
    counts = table[table["fold"] != HELD_ASIDE].groupby(["domain", "label"])["fold"]
    by_domain = counts.agg(["size", "nunique"]).groupby("domain")
    return by_domain.min()[by_domain.size() == 2]


def transfer(states: xr.DataArray, *, folds: xr.DataArray | None = None) -> xr.Dataset:
    """`auroc` for every ordered pair of domains, at each layer and for each fold.

    A probe trains on one domain outside a fold, and is tested on every domain inside it. So no
    tested query shares a group with a training one, within a domain or across. `pooled_auroc`
    takes all folds' scores together. `within`, `across` and their `gap` average that over pairs,
    counting each independent group of queries once, with an interval and a p-value from
    resampling the groups.
    """
    folds = transfer_folds(states) if folds is None else folds
    domains, _ = transfer_domains(states, folds)
    n_runs = len(probed_runs(states))
    is_tested = (folds_of(states, folds)[:, 0] != HELD_ASIDE) & np.isin(
        states["domain"].values, domains
    )
    groups = np.repeat(independent_groups(states["query"].isel(query=is_tested)), n_runs)
    in_domain = np.array([np.repeat(states["domain"].values == name, n_runs) for name in domains])

    def at_layer(rows: Rows) -> Variables:
        numbers = rows.fold_numbers
        scores = np.full((len(domains), len(rows.folds)), np.nan)
        aurocs = np.empty((len(domains), len(domains), len(numbers)))
        converged = np.empty((len(domains), len(numbers)), bool)
        for place, fold in enumerate(numbers):
            training, test = rows.training(fold), rows.folds == fold
            tested = rows.features[test]
            for source, train in enumerate(in_domain & training):
                fit = TrainingSet(rows.features[train]).fit(rows.is_correct[train])
                scores[source, test], converged[source, place] = fit.score(tested), fit.converged
            for target, members in enumerate(in_domain & test):
                aurocs[:, target, place] = _aurocs(scores[:, members], rows.is_correct[members])
        scored = in_domain & (rows.folds != HELD_ASIDE)
        pooled = [_aurocs(scores[:, members], rows.is_correct[members]) for members in scored]
        n_test = [(in_domain & (rows.folds == fold)).sum(axis=1) for fold in numbers]
        gap = _compare(scores, rows, scored, groups)
        return {
            "auroc": (("train_domain", "test_domain", "fold"), aurocs),
            "pooled_auroc": (("train_domain", "test_domain"), np.transpose(pooled)),
            "n_test": (("test_domain", "fold"), np.transpose(n_test)),
            "converged": (("train_domain", "fold"), converged),
            "fold": (("fold",), numbers),
        } | {name: ((), value) for name, value in gap.items()}

    result = per_layer(at_layer, states, folds)
    return result.assign_coords(train_domain=domains, test_domain=domains)


def _aurocs(scores: Array, is_positive: Array) -> Array:
    """Return the AUROC of each of `scores` (probe, row), or NaN if the rows have one label."""
    n_positive, n_negative = is_positive.sum(), (~is_positive).sum()
    if not n_positive or not n_negative:
        return np.full(len(scores), np.nan)
    ranks = stats.rankdata(scores, axis=1)[:, is_positive]
    return np.asarray((ranks.mean(axis=1) - (n_positive + 1) / 2) / n_negative)


def _combined_auroc(scores: Array, is_positive: Array, shares: Array) -> Callable[[Array], Array]:
    """Return a function from weights (resample, row) to a sum of the probes' weighted AUROCs.

    `scores` is (probe, row), and each probe's AUROC is multiplied by its one of `shares`.
    """
    probes = [(share, row) for share, row in zip(shares, scores, strict=True) if share]
    if is_positive.sum() * (~is_positive).sum() > MAX_PAIRS:
        return lambda weights: np.sum(
            [share * weighted_auroc(row, is_positive, weights) for share, row in probes], axis=0
        )
    # An AUROC is linear in which row of each pair wins, so all the probes need one product.
    wins = sum(
        share * (1 + np.sign(row[is_positive, None] - row[~is_positive])) / 2
        for share, row in probes
    )

    def combined(weights: Array) -> Array:
        positive, negative = weights[:, is_positive], weights[:, ~is_positive]
        with np.errstate(invalid="ignore"):
            pairs = positive.sum(axis=1) * negative.sum(axis=1)
            return np.asarray(np.vecdot(positive @ wins, negative) / pairs)

    return combined


def _compare(scores: Array, rows: Rows, scored: Array, groups: Array) -> dict[str, float]:
    """Return the mean AUROC within domains and across them, and a test of the gap.

    `scores` is (train domain, row), and `scored` (test domain, row) picks each domain's rows.
    `groups` numbers the rows that are picked.
    """
    n_domains = len(scores)
    contrast = np.where(np.eye(n_domains), 1, -1 / (n_domains - 1)) / n_domains
    numbers, sizes = np.zeros(scored.shape[1], np.int64), np.bincount(groups)
    numbers[scored.any(0)] = groups

    def summed(shares: Array) -> Callable[[Array], Array]:
        """From how often each group is drawn (resample, group), to the sum of shares × AUROCs."""
        parts = [
            (_combined_auroc(scores[:, members], rows.is_correct[members], of), numbers[members])
            for members, of in zip(scored, shares, strict=True)
        ]
        return lambda counts: np.sum([f(counts[:, of] / sizes[of]) for f, of in parts], axis=0)

    gap_of, once = summed(contrast), np.ones((1, len(sizes)))
    [within], [gap] = summed(np.eye(n_domains) / n_domains)(once), gap_of(once)
    batches = map(gap_of, resampling_weights(len(sizes)))
    resampled = [gaps[np.isfinite(gaps)] for gaps in batches]  # A resample can miss a domain.
    error = np.sqrt(VARIANCE_INFLATION * np.var(np.concatenate(resampled), ddof=1))
    # A domain with few groups shows too little of its spread.
    fewest = min(len(np.unique(numbers[members])) for members in scored)
    is_testable = error > 1e-12 and fewest >= MIN_QUERIES
    spread = stats.t(len(sizes) - 1, scale=error if is_testable else np.nan)
    reach = spread.ppf((1 + CONFIDENCE) / 2)
    interval = {"low": gap - reach, "high": gap + reach, "p": 2 * spread.sf(abs(gap))}
    return {"within": within, "across": within - gap, "gap": gap} | interval
