"""Linear probes that tell correct runs from incorrect ones: the paper's M3."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import xarray as xr

from fcdb.analysis.probes.cross_validation import (
    NO_FOLD,
    CrossValidation,
    Split,
    are_enough_groups,
    cross_validate,
    grouped_folds,
    stratified_folds,
)
from fcdb.analysis.probes.logistic import LinearProbe, Logistic
from fcdb.analysis.probes.permutations import random_signs
from fcdb.analysis.statistics import (
    CONFIDENCE,
    MIN_QUERIES,
    SEED,
    Array,
    auroc,
    connected_groups,
    max_statistic_p,
)
from fcdb.analysis.vectors import require
from fcdb.errors import NotApplicableError, UsageError
from fcdb.studies.forced_completion.measures.labels import (
    answer_tokens,
    has_label,
    has_one_run,
    independent_groups,
    is_labelled,
    probed_runs,
    prompt_groups,
    row_labels,
)

SCHEMES = ("stratified", "by_query", "by_answer")
# The variables of a Dataset: the dimensions and values of each, by name.
Variables = dict[str, tuple[tuple[str, ...], Any]]
N_SWAPS = 199


class Headline(NamedTuple):
    """The fold scheme whose results should be quoted, and the reason for choosing it."""

    scheme: str
    reason: str


def make_folds(states: xr.DataArray, *, scheme: str | None = None) -> xr.DataArray:
    """Assign the runs to five cross-validation folds.

    Parameters
    ----------
    states
        States from ``exp.states()``. Only their coordinates are read.
    scheme
        "stratified" is the paper's scheme, which assigns runs at random, so a query's two runs can
        be in different folds. "by_query" keeps queries with the same prompt in one fold.
        "by_answer" also keeps together the queries that share an answer token. The default is
        chosen by `headline_scheme`.

    Returns
    -------
    The fold numbers, by query and run. Queries that no probe trains on have the fold -1: those with
    no label and, except under "stratified", the neutral ones.
    """
    scheme = scheme or headline_scheme(states).scheme
    if scheme not in SCHEMES:
        raise UsageError(f"There is no scheme {scheme!r}. Choose from {', '.join(SCHEMES)}.")
    runs = probed_runs(states)
    folds = np.full((states.sizes["query"], len(runs)), NO_FOLD)
    used = has_label(states) if scheme == "stratified" else is_labelled(states)
    truth = row_labels(states).reshape(folds.shape)[used]
    if min(truth.sum(), (~truth).sum()) < MIN_QUERIES:
        kind = "queries of each label" if has_one_run(states) else "queries"
        neutral = "" if scheme == "stratified" else " that are not neutral"
        raise NotApplicableError(f"it needs at least {MIN_QUERIES} {kind}{neutral}")
    if scheme == "by_answer" and has_one_run(states):
        raise NotApplicableError("these queries have one run each, and no pair of answers")
    if scheme == "stratified":
        folds[used] = stratified_folds(truth.ravel()).reshape(truth.shape)
    else:
        groups = _groups(states, scheme, used)
        if groups.max() == 0:
            link = "a prompt" if scheme == "by_query" else "answer tokens or prompts"
            raise NotApplicableError(f"all its queries are linked by {link}")
        domains = pd.factorize(states["domain"].values[used], use_na_sentinel=False)[0]
        folds[used] = grouped_folds(groups, 2 * domains + truth[:, 0])[:, None]
        if any(len(set(truth[folds[used] != fold])) < 2 for fold in np.unique(folds[used])):
            raise NotApplicableError("one group holds every query of a label")
    coords = dict(
        states["query"].drop_vars(["layer", "depth", "run", "readout"], errors="ignore").coords
    )
    return xr.DataArray(
        folds, coords | {"run": runs, "scheme": scheme}, ("query", "run"), name="fold"
    )


def folds_of(states: xr.DataArray, folds: xr.DataArray) -> Array:
    """Return the fold numbers (query, run) that `folds` gives to the queries in `states`.

    Raise `UsageError` if `folds` lacks one of the queries, or puts them in fewer than two folds.
    """
    wanted = {"query": states["query"].values, "run": np.array(probed_runs(states))}
    if not all(np.array_equal(folds[dim].values, labels) for dim, labels in wanted.items()):
        folds = folds.reset_coords(drop=True).reindex(wanted)
    numbers = folds.variable.transpose("query", "run").values
    if np.isnan(numbers).any() or len(set(numbers.ravel()) - {NO_FOLD}) < 2:
        raise UsageError("The folds do not split these queries. Call make_folds on this selection.")
    return np.asarray(numbers)


def headline_scheme(states: xr.DataArray) -> Headline:
    """Choose the strictest fold scheme that the queries allow, whose results should be quoted.

    Parameters
    ----------
    states
        States from ``exp.states()``. Only their coordinates are read.

    Returns
    -------
    A named tuple of the `scheme` and the `reason` for it. The scheme is "by_answer" if that gives
    at least five groups and none has over 40% of the queries, and otherwise "by_query".
    """
    if has_one_run(states):
        return Headline("by_query", "these queries have no pair of answers")
    groups = _groups(states, "by_answer", is_labelled(states))
    sizes = np.bincount(groups)
    share = sizes.max(initial=0) / max(sizes.sum(), 1)
    facts = (
        f"answer tokens link the queries into {len(sizes)} group(s), the largest with {share:.0%}"
    )
    return Headline("by_answer" if are_enough_groups(groups) else "by_query", facts)


def _groups(states: xr.DataArray, scheme: str, used: Array) -> Array:
    """Return a group number for each query in the mask `used`. A group stays in one fold."""
    labels = states["query"].isel(query=used)
    groups = prompt_groups(labels)
    return connected_groups(groups, answer_tokens(labels)) if scheme == "by_answer" else groups


@dataclass(frozen=True)
class ProbeRows:
    """The fold and label of each row of a probe's data, without the states.

    A row is one run of a query, and a query's runs are adjacent.
    """

    split: Split
    is_correct: Array
    has_label: Array

    @classmethod
    def of(cls, labels: xr.DataArray, folds: xr.DataArray) -> Self:
        """Return the fold and label of each probed run of the queries in `labels`.

        `labels` is any array with the queries' coordinates, such as the states. A pair of answers
        gives two rows, correct and then incorrect, and a statement or a response gives one. `folds`
        is the result of `make_folds`.
        """
        known = np.repeat(has_label(labels), len(probed_runs(labels)))
        return cls(Split.of(folds_of(labels, folds).ravel()), row_labels(labels), known)

    def metrics(self, scores: Array, is_tested: Array) -> dict[str, float]:
        """Return the accuracy and AUROC of `scores`, which belong to the rows in `is_tested`."""
        truth = self.is_correct[is_tested]
        accuracy = float(np.mean((scores > 0) == truth)) if len(truth) else np.nan
        return {"accuracy": accuracy, "auroc": auroc(scores, truth)}


def map_layers(
    measure: Callable[[Array, ProbeRows], Variables], states: xr.DataArray, folds: xr.DataArray
) -> xr.Dataset:
    """Apply `measure` to each layer of `states`, and stack its results by layer.

    `measure` takes the layer's states (row, unit) and the rows' folds and labels, and returns the
    variables of a Dataset. `folds` is the result of `make_folds`. Only one layer's states are in
    memory at a time.
    """
    runs = probed_runs(states)
    require(states, dims=["query", "unit"], runs=runs)
    if extra := set(states.dims) - {"query", "run", "layer", "unit"}:
        raise UsageError(f"A probe takes one {extra.pop()} at a time. Select it first.")
    rows = ProbeRows.of(states, folds)
    values = states.sel(run=runs).variable.transpose(..., "query", "run", "unit")

    def at(layer: xr.Variable) -> Variables:
        features = layer.values.astype(np.float64).reshape(len(rows.is_correct), -1)
        return measure(features, rows)

    if "layer" not in states.dims:
        return xr.Dataset(at(values))
    results = [at(layer) for layer in values]
    variables = {
        name: (dims, first)
        if dims == (name,)
        else (("layer", *dims), np.array([result[name][1] for result in results]))
        for name, (dims, first) in results[0].items()
    }
    coords = states["layer"].coords
    return xr.Dataset(variables, {k: c.variable for k, c in coords.items() if c.dims == ("layer",)})


def probe(states: xr.DataArray, *, folds: xr.DataArray | None = None) -> xr.Dataset:
    """Cross-validate a linear probe of correct against incorrect at each layer (the paper's M3).

    The probe is an L2 logistic regression with C = 1. The states are standardised with the mean and
    variance of the training folds.

    Parameters
    ----------
    states
        States from ``exp.states()`` at one readout, for pairs of answers or labelled statements.
    folds
        The result of `make_folds`. The default is the folds of the headline scheme.

    Returns
    -------
    A Dataset by layer. For each fold, it has `accuracy` and `auroc` on the held-out runs,
    `neutral_accuracy` and `neutral_auroc` on the neutral queries, `n_train`, `n_test`, `converged`,
    the probe's `weights` and `intercept` for raw states, and the classes' `mean_difference`. Fold
    -1 is the probe of all training runs. For each query and run, `score` is the score from the
    probe that was not trained on that run.
    """
    return probe_with_swaps(states, make_folds(states) if folds is None else folds, None)


def probe_with_swaps(
    states: xr.DataArray, folds: xr.DataArray, swapped: Array | None
) -> xr.Dataset:
    """Return the result of `probe`, and the accuracies of probes of `swapped` labels.

    `swapped` is (row, swap), with 1 for correct and -1 for incorrect. The extra variable `swaps`
    has the mean accuracy over folds for the true labels, followed by that for each swap.
    """
    runs = probed_runs(states)
    null_labels = None if swapped is None else swapped.T > 0

    def at_layer(features: Array, rows: ProbeRows) -> Variables:
        split = rows.split
        numbers = [*split.fold_numbers, NO_FOLD]
        result = cross_validate(
            Logistic, features, rows.is_correct, split, folds=numbers, null_labels=null_labels
        )
        by_fold = [_fold_summary(result, fold, features, rows) for fold in numbers]
        variables: Variables = {
            name: (("fold", "unit")[: 1 + np.ndim(first)], np.array([f[name] for f in by_fold]))
            for name, first in by_fold[0].items()
        }
        variables["score"] = (("query", "run"), result.scores.reshape(-1, len(runs)))
        if null_labels is not None:
            true_hits = (result.scores > 0) == rows.is_correct
            hits = np.vstack([true_hits, result.null_predictions == null_labels])
            accuracies = [hits[:, split.folds == fold].mean(axis=1) for fold in split.fold_numbers]
            variables["swaps"] = (("labeling",), np.mean(accuracies, axis=0))
        return variables | {"fold": (("fold",), numbers)}

    result = map_layers(at_layer, states, folds)
    return result.assign_coords(query=states["query"].values, run=runs)


def _fold_summary(
    result: CrossValidation[LinearProbe], fold: int, features: Array, rows: ProbeRows
) -> dict[str, Any]:
    """Return the metrics and weights that `probe` reports for the probe that holds out `fold`."""
    fitted, folds, train = result.probes[fold], rows.split.folds, rows.split.training(fold)
    is_held_out = (folds == fold) & (fold != NO_FOLD)
    is_neutral = (folds == NO_FOLD) & rows.has_label
    neutral = rows.metrics(fitted.scores(features[is_neutral]), is_neutral)
    correct, incorrect = features[train & rows.is_correct], features[train & ~rows.is_correct]
    return {
        **rows.metrics(result.scores[is_held_out], is_held_out),
        **{f"neutral_{name}": value for name, value in neutral.items()},
        "n_train": int(train.sum()),
        "n_test": int(is_held_out.sum()),
        "converged": result.converged[fold],
        "weights": fitted.weights,
        "mean_difference": correct.mean(axis=0) - incorrect.mean(axis=0),
        "intercept": float(fitted.intercepts),
    }


def label_swap_accuracy(states: xr.DataArray, *, folds: xr.DataArray | None = None) -> xr.DataArray:
    """Compute the probe's accuracy under the true labels, and under 199 random swaps of them.

    A swap exchanges "correct" and "incorrect" in a random half of the independent groups of
    queries. Every layer gets the same swaps.

    Parameters
    ----------
    states
        States from ``exp.states()`` at one readout, for pairs of answers or labelled statements.
    folds
        The result of `make_folds`. The default is the folds of the headline scheme.

    Returns
    -------
    The mean accuracy over folds, by layer and `labeling`. Labeling 0 has the true labels. Pass the
    result to `null_band`.
    """
    folds = make_folds(states) if folds is None else folds
    return probe_with_swaps(states, folds, swapped_labels(states, folds))["swaps"].rename(
        "accuracy"
    )


def swapped_labels(states: xr.DataArray, folds: xr.DataArray) -> Array:
    """Return `N_SWAPS` random relabelings of the probed runs, for a null distribution.

    The result is (row, swap), with the rows of `ProbeRows`, and holds 1 for correct and -1 for
    incorrect. For pairs, a swap exchanges the two answers' labels in a random half of the
    independent groups, which keeps the dependence between queries. For queries with one run, the
    labels are shuffled by `_shuffled_statements`. Queries that are in none of the `folds` keep
    their true labels. Only the coordinates of `states` are read.
    """
    numbers = folds_of(states, folds)
    used = numbers[:, 0] != NO_FOLD
    groups = independent_groups(states["query"].isel(query=used))
    truth = np.where(row_labels(states), 1, -1).astype(np.int8).reshape(numbers.shape)
    swapped = np.repeat(truth[..., None], N_SWAPS, axis=-1)
    if has_one_run(states):
        swapped[used, 0] = _shuffled_statements(truth[used, 0], groups, numbers[used, 0])
    else:
        swapped[used] *= random_signs(groups.max() + 1, N_SWAPS)[groups, None]
    return swapped.reshape(-1, N_SWAPS)


def _shuffled_statements(truth: Array, groups: Array, folds: Array) -> Array:
    """Return random labels (statement, swap) that keep the share of each label.

    The share must be kept because a probe can score from it alone. Groups with a single label
    exchange labels with other such groups in their fold. A group with equally many of each label
    has all of them reversed or none. Any other group's labels are shuffled within the group.
    """
    rows = pd.DataFrame({"label": truth, "fold": folds}).groupby(groups)
    balance, fold_of = rows["label"].mean().to_numpy(), rows["fold"].first().to_numpy()
    has_one_label, rng = abs(balance) == 1, np.random.default_rng(SEED + 1)
    exchanged = np.repeat(balance[:, None], N_SWAPS, axis=1)
    for fold in np.unique(fold_of):
        members = has_one_label & (fold_of == fold)
        exchanged[members] = rng.permuted(exchanged[members], axis=0)
    reversed_ = truth[:, None] * random_signs(len(balance), N_SWAPS)[groups]
    swapped = np.where(has_one_label[groups, None], exchanged[groups], reversed_)
    for group, places in rows.indices.items():
        if not has_one_label[group] and balance[group]:
            swapped[places] = rng.permuted(np.repeat(truth[places, None], N_SWAPS, axis=1), axis=0)
    return swapped


def null_band(accuracy: xr.DataArray) -> xr.Dataset:
    """Compare a probe's accuracy with its accuracies under swapped labels.

    Parameters
    ----------
    accuracy
        The result of `label_swap_accuracy`, with the dimensions `layer` and `labeling`.

    Returns
    -------
    A Dataset by layer, with the true `accuracy`, the central 95% of the swaps' accuracies from
    `null_low` to `null_high`, and two p-values. `p` compares a layer with its own swaps. `p_fwer`
    compares it with each swap's best layer, so it is valid for a peak that was chosen afterwards.
    """
    require(accuracy, dims=["layer", "labeling"])
    # Rounding makes equal accuracies tie, even if they were summed in another order.
    accuracy = accuracy.round(12).compute()
    true, swapped = accuracy.isel(labeling=0), accuracy.isel(labeling=slice(1, None))
    tail = (1 - CONFIDENCE) / 2
    by_layer = true.transpose(..., "layer")
    observed, null = by_layer.values, swapped.transpose(*by_layer.dims, "labeling").values
    # Without a correction, each layer is a family of one test.
    p = max_statistic_p(observed[..., None], null[..., None, :])[..., 0]
    p_fwer = max_statistic_p(observed, null)
    return xr.Dataset(
        {
            "accuracy": true,
            "null_low": swapped.quantile(tail, "labeling").drop_vars("quantile"),
            "null_high": swapped.quantile(1 - tail, "labeling").drop_vars("quantile"),
            "p": by_layer.copy(data=p).transpose(*true.dims),
            "p_fwer": by_layer.copy(data=p_fwer).transpose(*true.dims),
        }
    )
