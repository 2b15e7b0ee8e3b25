"""Cross-validation folds. How rows are split decides what a probe can cheat on."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from sklearn.model_selection import StratifiedKFold

from fcdb.analysis.groups import connected_groups, prompt_groups
from fcdb.analysis.labels import (
    answer_tokens,
    has_label,
    has_one_run,
    is_labelled,
    probed_runs,
    row_labels,
)
from fcdb.analysis.statistics import MIN_QUERIES, SEED, Array
from fcdb.errors import NotApplicableError, UsageError

SCHEMES = ("stratified", "by_query", "by_answer")
N_FOLDS = 5
MAX_GROUP_SHARE = 0.4
HELD_ASIDE = -1


class Headline(NamedTuple):
    scheme: str
    reason: str


def make_folds(states: xr.DataArray, *, scheme: str | None = None) -> xr.DataArray:
    """Each row's fold, by query and run. Only the coordinates of `states` are read.

    `stratified` is the paper's scheme: rows at random, so that a pair can straddle folds.
    `by_query` keeps queries with the same prompt together, and `by_answer` also those that are
    linked by an answer token. These two give neutral queries the fold -1. The default is the
    headline scheme.
    """
    scheme = scheme or headline_scheme(states).scheme
    if scheme not in SCHEMES:
        raise UsageError(f"There is no scheme {scheme!r}. Choose from {', '.join(SCHEMES)}.")
    runs = probed_runs(states)
    folds = np.full((states.sizes["query"], len(runs)), HELD_ASIDE)
    used = has_label(states) if scheme == "stratified" else is_labelled(states)
    truth = row_labels(states).reshape(folds.shape)[used]
    if min(truth.sum(), (~truth).sum()) < MIN_QUERIES:
        kind = "queries of each label" if has_one_run(states) else "queries"
        neutral = "" if scheme == "stratified" else " that are not neutral"
        raise NotApplicableError(f"it needs at least {MIN_QUERIES} {kind}{neutral}")
    if scheme == "by_answer" and has_one_run(states):
        raise NotApplicableError("these queries have one run each, and no pair of answers")
    if scheme == "stratified":
        numbers = np.empty(truth.size, int)
        splitter = StratifiedKFold(N_FOLDS, shuffle=True, random_state=SEED)
        for fold, (_, held_out) in enumerate(splitter.split(numbers, truth.ravel())):
            numbers[held_out] = fold
        folds[used] = numbers.reshape(truth.shape)
    else:
        groups = _groups(states, scheme, used)
        if groups.max() == 0:
            link = "a prompt" if scheme == "by_query" else "answer tokens or prompts"
            raise NotApplicableError(f"all its queries are linked by {link}")
        domains = pd.factorize(states["domain"].values[used], use_na_sentinel=False)[0]
        folds[used] = deal(groups, 2 * domains + truth[:, 0])[:, None]
        if any(len(set(truth[folds[used] != fold])) < 2 for fold in np.unique(folds[used])):
            raise NotApplicableError("one group holds every query of a label")
    coords = dict(
        states["query"].drop_vars(["layer", "depth", "run", "readout"], errors="ignore").coords
    )
    return xr.DataArray(
        folds, coords | {"run": runs, "scheme": scheme}, ("query", "run"), name="fold"
    )


def folds_of(states: xr.DataArray, folds: xr.DataArray) -> Array:
    """The fold numbers (query, run) of the queries in `states`."""
    wanted = {"query": states["query"].values, "run": np.array(probed_runs(states))}
    if not all(np.array_equal(folds[dim].values, labels) for dim, labels in wanted.items()):
        folds = folds.reset_coords(drop=True).reindex(wanted)
    numbers = folds.variable.transpose("query", "run").values
    if np.isnan(numbers).any() or len(set(numbers.ravel()) - {HELD_ASIDE}) < 2:
        raise UsageError("The folds do not split these queries. Call make_folds on this selection.")
    return np.asarray(numbers)


def headline_scheme(states: xr.DataArray) -> Headline:
    """`by_answer` if it has at least five groups and none holds over 40%, or else `by_query`."""
    if has_one_run(states):
        return Headline("by_query", "these queries have no pair of answers")
    sizes = np.bincount(_groups(states, "by_answer", is_labelled(states)))
    share = sizes.max(initial=0) / max(sizes.sum(), 1)
    facts = (
        f"answer tokens link the queries into {len(sizes)} group(s), the largest with {share:.0%}"
    )
    suits = len(sizes) >= N_FOLDS and share <= MAX_GROUP_SHARE
    return Headline("by_answer" if suits else "by_query", facts)


def _groups(states: xr.DataArray, scheme: str, used: Array) -> Array:
    """For each of the queries that are `used`, the number of the group that stays in one fold."""
    labels = states["query"].isel(query=used)
    groups = prompt_groups(labels)
    return connected_groups(groups, answer_tokens(labels)) if scheme == "by_answer" else groups


def deal(groups: Array, domains: Array, seed: int = SEED) -> Array:
    """Largest first, put each group in the fold that has least of its kinds of query so far."""
    contents = np.zeros((groups.max() + 1, domains.max() + 1), np.int32)
    np.add.at(contents, (groups, domains), 1)
    filled = np.zeros((N_FOLDS, contents.shape[1]), np.int64)
    fold_of = np.empty(len(contents), np.int64)
    shuffled = np.random.default_rng(seed).permutation(len(contents))
    for group in shuffled[np.argsort(-contents[shuffled].sum(1), kind="stable")]:
        fold_of[group] = fold = np.lexsort((filled.sum(1), filled @ contents[group]))[0]
        filled[fold] += contents[group]
    return fold_of[groups]
