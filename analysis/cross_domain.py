"""Training a probe on one domain and testing it on another."""

import numpy as np
import pandas as pd
import xarray as xr
from scipy import stats

from fcdb.analysis.folds import HELD_ASIDE, PAIR, folds_of, independent_groups, make_folds
from fcdb.analysis.probes import fit_logistic, pair_rows, per_layer
from fcdb.analysis.statistics import (
    CONFIDENCE,
    MIN_QUERIES,
    Array,
    auroc,
    resampling_weights,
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
    correct, incorrect = folds_of(states, folds).T
    if (correct != incorrect).any():
        raise UsageError("Transfer needs folds that keep pairs together: by_query or by_answer.")
    table = pd.DataFrame({"domain": states["domain"].values, "fold": correct})
    return table[table["fold"] != HELD_ASIDE].groupby("domain")["fold"].agg(["size", "nunique"])


def transfer(states: xr.DataArray, *, folds: xr.DataArray | None = None) -> xr.Dataset:
    """`auroc` for every ordered pair of domains, at each layer and for each fold.

    A probe trains on one domain outside a fold, and is tested on every domain inside it. So no
    tested query shares a group with a training one, within a domain or across. `pooled_auroc`
    takes all folds' scores together. `within`, `across` and their `gap` average that over pairs,
    with an interval and a p-value from resampling.
    """
    folds = transfer_folds(states) if folds is None else folds
    groups = independent_groups(states)
    domains, _ = transfer_domains(states, folds)
    in_domain = np.array(
        [np.repeat(states["domain"].values == name, len(PAIR)) for name in domains]
    )

    def at_layer(layer: xr.DataArray) -> xr.Dataset:
        rows = pair_rows(layer, folds)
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
                pairs = scores[source, test & members].reshape(-1, len(PAIR))
                aurocs[source, target, place] = auroc(*pairs.T)
        scored = in_domain[:, ::2] & (rows.folds[::2] != HELD_ASIDE)
        pooled, gap = _compare(scores.reshape(len(domains), -1, len(PAIR)), scored, groups)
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


def _compare(scores: Array, scored: Array, groups: Array) -> tuple[Array, dict[str, float]]:
    """Pooled AUROCs, and within against across.

    `scores` is (train domain, query, run), and `scored` (test domain, query) picks its queries.
    """
    n_domains, used = len(scores), scored.any(0)
    pooled = np.array([[auroc(*pairs[members].T) for members in scored] for pairs in scores])
    contrast = np.where(np.eye(n_domains), 1, -1 / (n_domains - 1)) / n_domains
    numbers = np.zeros(len(groups), int)
    distinct, numbers[used] = np.unique(groups[used], return_inverse=True)
    resampled = []
    for weights in resampling_weights(len(distinct)):
        gaps = np.zeros(len(weights))
        for target, members in enumerate(scored):
            drawn = weights[:, numbers[members]]
            gaps += contrast[:, target] @ [
                _weighted_auroc(pairs[members], drawn) for pairs in scores
            ]
        resampled.append(gaps[np.isfinite(gaps)])  # A resample can miss a small domain.
    within, gap = np.diag(pooled).mean(), (contrast * pooled).sum()
    error = np.sqrt(VARIANCE_INFLATION * np.var(np.concatenate(resampled), ddof=1))
    spread = stats.t(len(distinct) - 1, scale=error if error > 1e-12 else np.nan)
    reach = spread.ppf((1 + CONFIDENCE) / 2)
    interval = {"low": gap - reach, "high": gap + reach, "p": 2 * spread.sf(abs(gap))}
    return pooled, {"within": within, "across": within - gap, "gap": gap} | interval


def _weighted_auroc(pairs: Array, weights: Array) -> Array:
    """The AUROC of `pairs` (query, run) under each row of `weights` (resample, query)."""
    positive, negative = pairs.T
    order = np.argsort(negative)
    below = np.pad(np.cumsum(weights[:, order], axis=1), ((0, 0), (1, 0)))
    beaten = sum(below[:, np.searchsorted(negative[order], positive, s)] for s in ("left", "right"))
    with np.errstate(invalid="ignore"):
        return np.asarray((weights * beaten).sum(1) / (2 * weights.sum(1) ** 2))
