"""Training a probe on one domain and testing it on another: the paper's §4.5."""

from collections.abc import Callable

import numpy as np
import pandas as pd
import xarray as xr
from scipy import stats

from fcdb.analysis.probes.cross_validation import NO_FOLD, VARIANCE_INFLATION, Split, cross_validate
from fcdb.analysis.probes.logistic import Logistic
from fcdb.analysis.statistics import (
    ALPHA,
    CONFIDENCE,
    MIN_QUERIES,
    Array,
    auroc,
    resampling_weights,
)
from fcdb.errors import NotApplicableError, UsageError
from fcdb.studies.forced_completion.measures.labels import (
    independent_groups,
    probed_runs,
    row_labels,
)
from fcdb.studies.forced_completion.measures.probes import (
    ProbeRows,
    Variables,
    folds_of,
    make_folds,
    map_layers,
)

# Up to this many pairs of rows in a domain, comparing them all is quicker than ranking the rows.
MAX_PAIRS = 2**20
PAPER_PAIR = ("financial", "medical")
# Comparing pairs needs three domains, and takes time in the square of the number of domains.
MIN_DOMAINS, MAX_DOMAINS = 3, 40


def transfer_folds(states: xr.DataArray) -> xr.DataArray:
    """Return the headline scheme's folds, or `by_query` folds if a domain would be in one fold."""
    folds = make_folds(states)
    counts = _domain_counts(states, folds)
    is_unsplit = (counts["size"] >= MIN_QUERIES) & (counts["nunique"] == 1)
    return make_folds(states, scheme="by_query") if is_unsplit.any() else folds


def transfer_domains(states: xr.DataArray, folds: xr.DataArray) -> tuple[list[str], list[str]]:
    """Return two lists: the domains that can be cross-validated, and those that are left out.

    A domain is left out if it is too small or lies in a single fold. Raise `NotApplicableError` if
    fewer than two domains remain.
    """
    counts = _domain_counts(states, folds)
    usable = counts.index[(counts["size"] >= MIN_QUERIES) & (counts["nunique"] > 1)].tolist()
    if len(usable) < 2:
        raise NotApplicableError(
            f"it needs two domains, each with at least {MIN_QUERIES} queries that are not neutral"
        )
    return usable, sorted(set(pd.Series(states["domain"].values).dropna()) - set(usable))


def _domain_counts(states: xr.DataArray, folds: xr.DataArray) -> pd.DataFrame:
    """Count each domain's runs (`size`) and the distinct folds that they are in (`nunique`).

    Correct and incorrect runs are counted separately, and the smaller count is returned. A domain
    with only one label is left out. Raise `UsageError` if a query's two runs are in different
    folds.
    """
    numbers = folds_of(states, folds)
    if (numbers != numbers[:, :1]).any():
        raise UsageError("Transfer needs folds that keep pairs together: by_query or by_answer.")
    domains = np.repeat(states["domain"].values, numbers.shape[1])
    table = pd.DataFrame({"domain": domains, "label": row_labels(states), "fold": numbers.ravel()})
    counts = table[table["fold"] != NO_FOLD].groupby(["domain", "label"])["fold"]
    by_domain = counts.agg(["size", "nunique"]).groupby("domain")
    return by_domain.min()[by_domain.size() == 2]


def transfer(states: xr.DataArray, *, folds: xr.DataArray | None = None) -> xr.Dataset:
    """Train a probe on each domain, and test it on every domain, at each layer.

    A probe is trained on one domain's queries outside a fold, and tested on each domain's queries
    inside that fold. So no tested query shares a group with a training query. Domains with fewer
    than five queries, or with all their queries in one fold, are left out.

    Parameters
    ----------
    states
        States from ``exp.states()`` at one readout, for pairs of answers or labelled statements.
    folds
        The result of `make_folds`, with the scheme "by_query" or "by_answer". The default is the
        headline scheme, or "by_query" if the headline scheme puts a whole domain in one fold.

    Returns
    -------
    A Dataset by layer. `auroc` is by `train_domain`, `test_domain` and `fold`, and `pooled_auroc`
    takes all folds' scores together. `within` and `across` are the mean AUROCs within and across
    domains, with each independent group of queries counted once. Their difference `gap` has a 95%
    interval from `low` to `high` and a p-value `p`, from a bootstrap of the groups. It also has
    `n_test` and `converged`.
    """
    folds = transfer_folds(states) if folds is None else folds
    domains, _ = transfer_domains(states, folds)
    n_runs = len(probed_runs(states))
    is_tested = (folds_of(states, folds)[:, 0] != NO_FOLD) & np.isin(
        states["domain"].values, domains
    )
    groups = np.repeat(independent_groups(states["query"].isel(query=is_tested)), n_runs)
    in_domain = _domain_masks(states, domains)

    def at_layer(features: Array, rows: ProbeRows) -> Variables:
        scores, converged = _fit_domains(features, rows, in_domain)
        numbers = rows.split.fold_numbers
        in_fold = [in_domain & (rows.split.folds == fold) for fold in numbers]
        aurocs = np.dstack([_auroc_table(scores, rows.is_correct, tested) for tested in in_fold])
        scored = in_domain & (rows.split.folds != NO_FOLD)
        pooled = _auroc_table(scores, rows.is_correct, scored)
        n_test = [tested.sum(axis=1) for tested in in_fold]
        gap = _test_gap(scores, rows, scored, groups)
        return {
            "auroc": (("train_domain", "test_domain", "fold"), aurocs),
            "pooled_auroc": (("train_domain", "test_domain"), pooled),
            "n_test": (("test_domain", "fold"), np.transpose(n_test)),
            "converged": (("train_domain", "fold"), converged),
            "fold": (("fold",), numbers),
        } | {name: ((), value) for name, value in gap.items()}

    result = map_layers(at_layer, states, folds)
    return result.assign_coords(train_domain=domains, test_domain=domains)


def _domain_masks(states: xr.DataArray, domains: list[str]) -> Array:
    """Return a mask (domain, row) of each domain's rows, with a row for each probed run."""
    n_runs = len(probed_runs(states))
    return np.array([np.repeat(states["domain"].values == name, n_runs) for name in domains])


def _fit_domains(features: Array, rows: ProbeRows, in_domain: Array) -> tuple[Array, Array]:
    """Cross-validate a probe on each domain's rows, and let it score the rows of all domains.

    `in_domain` is a mask (domain, row). The results are the held-out scores (domain, row), and
    whether each fit converged (domain, fold).
    """
    scores, converged = [], []
    for members in in_domain:
        split = Split(rows.split.folds, rows.split.may_train & members)
        result = cross_validate(Logistic, features, rows.is_correct, split)
        scores.append(result.scores)
        converged.append(list(result.converged.values()))
    return np.array(scores), np.array(converged)


def _auroc_table(scores: Array, is_correct: Array, tested: Array) -> Array:
    """Return the AUROC of each of `scores` (probe, row) on each mask in `tested` (domain, row)."""
    return np.column_stack([auroc(scores[:, members], is_correct[members]) for members in tested])


def _combined_auroc(scores: Array, is_positive: Array, shares: Array) -> Callable[[Array], Array]:
    """Return a function that computes a linear combination of several probes' weighted AUROCs.

    `scores` is (probe, row), and `shares` has each probe's coefficient. The function takes the
    rows' weights (resample, row), and returns a value for each resample.
    """
    probes = [(share, row) for share, row in zip(shares, scores, strict=True) if share]
    if is_positive.sum() * (~is_positive).sum() > MAX_PAIRS:
        return lambda weights: np.sum(
            [share * auroc(row, is_positive, weights) for share, row in probes], axis=0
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


def _test_gap(scores: Array, rows: ProbeRows, scored: Array, groups: Array) -> dict[str, float]:
    """Return the mean AUROCs within and across domains, and a bootstrap test of their gap.

    `scores` is (train domain, row), and the mask `scored` (test domain, row) selects each domain's
    rows. `groups` gives the independent group of each row that any domain selects.
    """
    n_domains = len(scores)
    contrast = np.where(np.eye(n_domains), 1, -1 / (n_domains - 1)) / n_domains
    numbers, sizes = np.zeros(scored.shape[1], np.int64), np.bincount(groups)
    numbers[scored.any(0)] = groups

    def summed(shares: Array) -> Callable[[Array], Array]:
        """Return a function from group counts (resample, group) to the sum of shares × AUROCs."""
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
    # The bootstrap underestimates the variance of a domain that has few groups.
    fewest_groups = min(len(np.unique(numbers[members])) for members in scored)
    is_testable = error > 1e-12 and fewest_groups >= MIN_QUERIES
    distribution = stats.t(len(sizes) - 1, scale=error if is_testable else np.nan)
    half_width = distribution.ppf((1 + CONFIDENCE) / 2)
    interval = {
        "low": gap - half_width,
        "high": gap + half_width,
        "p": 2 * distribution.sf(abs(gap)),
    }
    return {"within": within, "across": within - gap, "gap": gap} | interval


def corridor_folds(labels: xr.DataArray) -> xr.DataArray:
    """Return `transfer_folds`, or raise `NotApplicableError` unless 3 to 40 domains are usable.

    `labels` is an array, such as the states, whose coordinates give the queries' domains and
    labels.
    """
    folds = transfer_folds(labels)
    if not MIN_DOMAINS <= (n := len(transfer_domains(labels, folds)[0])) <= MAX_DOMAINS:
        raise NotApplicableError(f"it needs {MIN_DOMAINS} to {MAX_DOMAINS} domains, and has {n}")
    return folds


def domain_scores(states: xr.DataArray, folds: xr.DataArray) -> xr.DataArray:
    """Return held-out scores of one layer by each domain's probes, as (train_domain, query, run).

    These are the probes of `transfer`, and queries that `transfer` does not test are left out.
    """
    domains, runs = transfer_domains(states, folds)[0], probed_runs(states)
    numbers = folds_of(states, folds)[:, 0]
    is_tested = (numbers != NO_FOLD) & pd.Index(states["domain"].values).isin(domains)
    tested = states.isel(query=is_tested).sel(run=runs).transpose("query", "run", "unit").compute()
    features = tested.values.astype(np.float64).reshape(-1, tested.sizes["unit"])
    scores, _ = _fit_domains(features, ProbeRows.of(tested, folds), _domain_masks(tested, domains))
    scores = scores.reshape(len(domains), -1, len(runs))
    coords = {**tested["query"].coords, "train_domain": domains, "run": runs}
    return xr.DataArray(scores, coords, ("train_domain", "query", "run"))


def corridors(scores: xr.DataArray) -> pd.DataFrame:
    """Test whether probes transfer better between each pair of domains than between other pairs.

    The paper calls such a pair a corridor. `scores` is the result of `domain_scores`. A pair's
    `auroc` is the mean of both directions, `others` is the mean of the other pairs, and `gap` is
    their difference. Each independent group of queries counts once, and whole groups are resampled.

    The pair that the paper names is marked `planned`. Any other would be chosen after seeing the
    results, so its interval has a Bonferroni correction, as `p_fwer` does.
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
    fewest_groups = min(len(set(groups[scores["domain"].values == name])) for name in names)
    error[(error < 1e-12) | (fewest_groups < MIN_QUERIES)] = np.nan

    is_papers = np.isin([str(name).lower() for name in names], PAPER_PAIR)
    planned = is_papers[first] & is_papers[second] & (is_papers.sum() == len(PAPER_PAIR))
    n_choices, gap, within = np.where(planned, 1, n_pairs), own - others, np.diag(observed[0])
    half_width = error * stats.t.isf(ALPHA / 2 / n_choices, n_groups - 1)
    p = 2 * stats.t.sf(abs(gap) / error, n_groups - 1)
    return pd.DataFrame(
        {
            "first_domain": names[first],
            "second_domain": names[second],
            "auroc": own,
            "others": others,
            "within": (within[first] + within[second]) / 2,
            "gap": gap,
            "low": gap - half_width,
            "high": gap + half_width,
            "p": p,
            "p_fwer": (p * n_pairs).clip(max=1),
            "planned": planned,
            "n_groups": n_groups,
        }
    )


def tested_corridor(pairs: pd.DataFrame) -> pd.Series:
    """Return the row of `corridors` to report: the planned pair, or that with the highest `low`."""
    return pairs.sort_values(["planned", "low", "gap"], ascending=False).iloc[0]


def _auroc_matrices(scores: xr.DataArray, groups: Array, counts: Array) -> Array:
    """Return AUROCs (resample, train domain, test domain), for group `counts` (resample, group)."""
    names, n_runs = scores["train_domain"].values, scores.sizes["run"]
    values, truth = scores.values.reshape(len(names), -1), row_labels(scores)
    shares, group_of = counts / np.bincount(groups), groups.repeat(n_runs)
    by_target = []
    for name in names:
        rows = (scores["domain"].values == name).repeat(n_runs)
        weights = shares[:, group_of[rows]]
        by_target.append([auroc(v[rows], truth[rows], weights) for v in values])
    return np.array(by_target).T
