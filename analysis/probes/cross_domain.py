"""Training a probe on one domain and testing it on another."""

import numpy as np
import pandas as pd
import xarray as xr
from scipy import stats

from fcdb.analysis.groups import independent_groups
from fcdb.analysis.labels import probed_runs, row_labels
from fcdb.analysis.probes.fitting import Rows, fit_logistic, per_layer, state_rows
from fcdb.analysis.probes.folds import HELD_ASIDE, folds_of, make_folds
from fcdb.analysis.statistics import (
    CONFIDENCE,
    MIN_QUERIES,
    Array,
    auroc,
    resampling_weights,
    weighted_auroc,
)
from fcdb.errors import NotApplicableError, UsageError

# Each query also trains the probes that score the others, which resampling fixed scores cannot
# see. On noise, that doubles the variance.
VARIANCE_INFLATION = 2.0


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

    def at_layer(layer: xr.DataArray) -> xr.Dataset:
        rows = state_rows(layer, folds)
        scores = np.full((len(domains), len(rows.folds)), np.nan)
        aurocs = np.empty((len(domains), len(domains), len(rows.fold_numbers)))
        converged = np.empty((len(domains), len(rows.fold_numbers)), bool)
        for source, place in np.ndindex(converged.shape):
            fold = rows.fold_numbers[place]
            train, test = rows.training(fold) & in_domain[source], rows.folds == fold
            fit = fit_logistic(rows.features[train], rows.is_correct[train])
            scores[source, test], converged[source, place] = (
                fit.score(rows.features[test]),
                fit.converged,
            )
            for target, members in enumerate(in_domain):
                aurocs[source, target, place] = _auroc(scores[source], rows, test & members)
        pooled, gap = _compare(scores, rows, in_domain & (rows.folds != HELD_ASIDE), groups)
        n_test = [
            [np.sum(members & (rows.folds == f)) for f in rows.fold_numbers]
            for members in in_domain
        ]
        variables = {
            "auroc": (("train_domain", "test_domain", "fold"), aurocs),
            "pooled_auroc": (("train_domain", "test_domain"), pooled),
            "n_test": (("test_domain", "fold"), n_test),
            "converged": (("train_domain", "fold"), converged),
        }
        coords = {"train_domain": domains, "test_domain": domains, "fold": rows.fold_numbers}
        return xr.Dataset(variables | gap, coords)

    return per_layer(at_layer, states)


def _auroc(scores: Array, rows: Rows, among: Array) -> float:
    return auroc(scores[among & rows.is_correct], scores[among & ~rows.is_correct])


def _compare(
    scores: Array, rows: Rows, scored: Array, groups: Array
) -> tuple[Array, dict[str, float]]:
    """Pooled AUROCs, and within against across.

    `scores` is (train domain, row), and `scored` (test domain, row) picks each domain's rows.
    `groups` numbers the rows that are picked.
    """
    n_domains = len(scores)
    pooled = np.array([[_auroc(s, rows, members) for members in scored] for s in scores])
    contrast = np.where(np.eye(n_domains), 1, -1 / (n_domains - 1)) / n_domains
    numbers, sizes = np.zeros(scored.shape[1], np.int64), np.bincount(groups)
    numbers[scored.any(0)] = groups

    def aurocs(counts: Array) -> Array:
        """(resample, train domain, test domain), with each group drawn `counts` times."""
        weights, matrix = counts / sizes, np.empty((len(counts), n_domains, n_domains))
        for target, members in enumerate(scored):
            drawn, truth = weights[:, numbers[members]], rows.is_correct[members]
            for source, of_source in enumerate(scores):
                matrix[:, source, target] = weighted_auroc(of_source[members], truth, drawn)
        return matrix

    [observed] = aurocs(np.ones((1, len(sizes))))
    within, gap = np.diag(observed).mean(), (contrast * observed).sum()
    batches = ((contrast * aurocs(counts)).sum((1, 2)) for counts in resampling_weights(len(sizes)))
    resampled = [gaps[np.isfinite(gaps)] for gaps in batches]  # A resample can miss a domain.
    error = np.sqrt(VARIANCE_INFLATION * np.var(np.concatenate(resampled), ddof=1))
    # A domain with few groups shows too little of its spread.
    fewest = min(len(np.unique(numbers[members])) for members in scored)
    is_testable = error > 1e-12 and fewest >= MIN_QUERIES
    spread = stats.t(len(sizes) - 1, scale=error if is_testable else np.nan)
    reach = spread.ppf((1 + CONFIDENCE) / 2)
    interval = {"low": gap - reach, "high": gap + reach, "p": 2 * spread.sf(abs(gap))}
    return pooled, {"within": within, "across": within - gap, "gap": gap} | interval
