"""Training a probe on one domain and testing it on another."""

import numpy as np
import pandas as pd
import xarray as xr
from scipy import stats

from fcdb.analysis.folds import HELD_ASIDE, PAIR, make_folds
from fcdb.analysis.probes import fit_logistic, pair_rows, per_layer
from fcdb.analysis.statistics import (
    CONFIDENCE,
    MIN_QUERIES,
    N_RESAMPLES,
    SEED,
    Array,
    auroc,
    resampling_weights,
)
from fcdb.errors import NotApplicableError, UsageError

# Each query also trains the probes that score the others, which resampling fixed scores cannot
# see. On noise, that doubles the variance.
VARIANCE_INFLATION = 2.0


def transfer_domains(states: xr.DataArray, folds: xr.DataArray) -> tuple[list[str], list[str]]:
    """The domains that can be cross-validated, and those that are too small or lie in one fold."""
    numbers = folds.sel(query=states["query"].values)
    if (numbers.sel(run="correct") != numbers.sel(run="incorrect")).any():
        raise UsageError("Transfer needs folds that keep pairs together: by_query or by_answer.")
    table = pd.DataFrame({"domain": states["domain"].values, "fold": numbers.sel(run="correct")})
    counts = table[table["fold"] != HELD_ASIDE].groupby("domain")["fold"].agg(["size", "nunique"])
    usable = counts.index[(counts["size"] >= MIN_QUERIES) & (counts["nunique"] > 1)].tolist()
    if len(usable) < 2:
        raise NotApplicableError(
            f"it needs two domains, each with at least {MIN_QUERIES} queries that are not neutral"
            " and that lie in several folds"
        )
    return usable, sorted(set(table["domain"].dropna()) - set(usable))


def transfer(states: xr.DataArray, *, folds: xr.DataArray | None = None) -> xr.Dataset:
    """`auroc` for every ordered pair of domains, at each layer and for each fold.

    A probe trains on one domain outside a fold, and is tested on every domain inside it. So no
    tested query shares a group with a training one, within a domain or across. `within`, `across`
    and their `gap` average the pairs, with an interval and a p-value from resampling queries.
    """
    folds = make_folds(states) if folds is None else folds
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
        by_target = [scores[:, members & (rows.folds != HELD_ASIDE)] for members in in_domain]
        variables = {
            "auroc": (("train_domain", "test_domain", "fold"), aurocs),
            "converged": (("train_domain", "fold"), converged),
        }
        coords = {"train_domain": domains, "test_domain": domains, "fold": rows.fold_numbers}
        return xr.Dataset(variables | _gap(by_target), coords)

    return per_layer(at_layer, states)


def _gap(by_target: list[Array]) -> dict[str, float]:
    """Within against across, from each test domain's held-out scores (train domain, row)."""
    rng, n_domains = np.random.default_rng(SEED), len(by_target)
    observed, resampled = np.empty((n_domains, n_domains)), np.zeros(N_RESAMPLES)
    contrast = np.where(np.eye(n_domains), 1, -1 / (n_domains - 1)) / n_domains
    for target, scores in enumerate(by_target):
        pairs = scores.reshape(n_domains, -1, len(PAIR))
        observed[:, target] = [auroc(*of_source.T) for of_source in pairs]
        batches = resampling_weights(pairs.shape[1], rng)
        resampled += np.concatenate(
            [
                contrast[:, target] @ [_weighted_auroc(p, weights) for p in pairs]
                for weights in batches
            ]
        )
    within, gap = np.diag(observed).mean(), (contrast * observed).sum()
    error = np.sqrt(VARIANCE_INFLATION * np.var(resampled, ddof=1))
    reach = error * stats.norm.ppf((1 + CONFIDENCE) / 2)
    p = 2 * stats.norm.sf(abs(gap) / error) if error > 1e-12 else np.nan
    interval = {"low": gap - reach, "high": gap + reach, "p": p}
    return {"within": within, "across": within - gap, "gap": gap} | interval


def _weighted_auroc(pairs: Array, weights: Array) -> Array:
    """The AUROC of `pairs` (query, run) under each row of `weights` (resample, query)."""
    positive, negative = pairs.T
    order = np.argsort(negative)
    below = np.pad(np.cumsum(weights[:, order], axis=1), ((0, 0), (1, 0)))
    beaten = sum(below[:, np.searchsorted(negative[order], positive, s)] for s in ("left", "right"))
    return np.asarray((weights * beaten).sum(1) / (2 * len(positive) ** 2))
