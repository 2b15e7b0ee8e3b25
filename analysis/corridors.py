"""Whether a probe transfers better between two domains than between others: the paper's §4.5."""

import numpy as np
import pandas as pd
import xarray as xr
from scipy import stats

from fcdb.analysis.groups import independent_groups
from fcdb.analysis.labels import probed_runs, row_labels
from fcdb.analysis.probes.cross_domain import VARIANCE_INFLATION, transfer_domains, transfer_folds
from fcdb.analysis.probes.fitting import probe
from fcdb.analysis.probes.folds import HELD_ASIDE, folds_of
from fcdb.analysis.statistics import ALPHA, MIN_QUERIES, Array, resampling_weights, weighted_auroc
from fcdb.errors import NotApplicableError

PAPER_PAIR = ("financial", "medical")
# The work grows with the square of their number.
MIN_DOMAINS, MAX_DOMAINS = 3, 40


def corridor_folds(labels: xr.DataArray) -> xr.DataArray:
    """Return transfer's folds, if the number of domains allows their pairs to be compared."""
    folds = transfer_folds(labels)
    if not MIN_DOMAINS <= (n := len(transfer_domains(labels, folds)[0])) <= MAX_DOMAINS:
        raise NotApplicableError(f"it needs {MIN_DOMAINS} to {MAX_DOMAINS} domains, and has {n}")
    return folds


def domain_scores(states: xr.DataArray, folds: xr.DataArray) -> xr.DataArray:
    """Return one layer's held-out scores by each domain's probes, as (train_domain, query, run).

    These are the probes of `transfer`. Queries that it does not test are left out.
    """
    domains, runs = transfer_domains(states, folds)[0], probed_runs(states)
    numbers = folds_of(states, folds)[:, 0]
    is_tested = (numbers != HELD_ASIDE) & pd.Index(states["domain"].values).isin(domains)
    tested = states.isel(query=is_tested).sel(run=runs).transpose("query", "run", "unit").compute()
    numbers, scores = numbers[is_tested], []
    for domain in domains:
        fits = probe(tested.isel(query=tested["domain"].values == domain), folds=folds)
        # Where the domain has no query in a fold, its probe for that fold holds out nothing.
        fits = fits.sel(fold=np.where(np.isin(numbers, fits["fold"]), numbers, HELD_ASIDE))
        products = np.einsum("qru,qu->qr", tested.values, fits["weights"].values)
        scores.append(products + fits["intercept"].values[:, None])
    coords = {**tested["query"].coords, "train_domain": domains, "run": runs}
    return xr.DataArray(np.array(scores), coords, ("train_domain", "query", "run"))


def corridors(scores: xr.DataArray) -> pd.DataFrame:
    """Compare each pair of domains with the other pairs, given `domain_scores`.

    A pair's `auroc` is the mean of its two directions, and `gap` is its lead over the mean of the
    `others`. Each independent group of queries counts once, and whole groups are resampled. The
    paper's pair is `planned`. Any other would be chosen after looking, so its interval is widened
    by Bonferroni's rule, as `p_fwer` is.
    """
    names = scores["train_domain"].values
    first, second = np.triu_indices(len(names), 1)
    groups, n_pairs = independent_groups(scores["query"]), len(first)
    n_groups = groups.max() + 1

    def of_pairs(matrices: Array) -> tuple[Array, Array]:
        own = (matrices[:, first, second] + matrices[:, second, first]) / 2
        return own, (own.sum(axis=1, keepdims=True) - own) / (n_pairs - 1)

    observed = _auroc_matrices(scores, groups, np.ones((1, n_groups)))
    [own], [others] = of_pairs(observed)
    draws = (_auroc_matrices(scores, groups, counts) for counts in resampling_weights(n_groups))
    gaps = pd.DataFrame(np.concatenate([np.subtract(*of_pairs(draw)) for draw in draws]))
    error = np.sqrt(VARIANCE_INFLATION * gaps.var().to_numpy())  # A resample can miss a domain.
    fewest = min(len(set(groups[scores["domain"].values == name])) for name in names)
    error[(error < 1e-12) | (fewest < MIN_QUERIES)] = np.nan

    is_papers = np.isin([str(name).lower() for name in names], PAPER_PAIR)
    planned = is_papers[first] & is_papers[second] & (is_papers.sum() == len(PAPER_PAIR))
    n_choices, gap, within = np.where(planned, 1, n_pairs), own - others, np.diag(observed[0])
    reach = error * stats.t.isf(ALPHA / 2 / n_choices, n_groups - 1)
    p = 2 * stats.t.sf(abs(gap) / error, n_groups - 1)
    return pd.DataFrame(
        {
            "first_domain": names[first],
            "second_domain": names[second],
            "auroc": own,
            "others": others,
            "within": (within[first] + within[second]) / 2,
            "gap": gap,
            "low": gap - reach,
            "high": gap + reach,
            "p": p,
            "p_fwer": (p * n_pairs).clip(max=1),
            "planned": planned,
            "n_groups": n_groups,
        }
    )


def tested_corridor(pairs: pd.DataFrame) -> pd.Series:
    """Return the row of `corridors` that decides: the planned pair, or else the clearest."""
    return pairs.sort_values(["planned", "low", "gap"], ascending=False).iloc[0]


def _auroc_matrices(scores: xr.DataArray, groups: Array, counts: Array) -> Array:
    """Return (resample, train domain, test domain), with each group drawn `counts` times."""
    names, n_runs = scores["train_domain"].values, scores.sizes["run"]
    values, truth = scores.values.reshape(len(names), -1), row_labels(scores)
    shares, group_of = counts / np.bincount(groups), groups.repeat(n_runs)
    by_target = []
    for name in names:
        rows = (scores["domain"].values == name).repeat(n_runs)
        weights = shares[:, group_of[rows]]
        by_target.append([weighted_auroc(v[rows], truth[rows], weights) for v in values])
    return np.array(by_target).T
