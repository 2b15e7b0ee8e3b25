"""Cross-validation folds. How rows are split decides what a probe can cheat on."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from sklearn.model_selection import StratifiedKFold

from fcdb.analysis.statistics import MIN_QUERIES, SEED, Array
from fcdb.errors import NotApplicableError, UsageError
from fcdb.queries.responses import without_options

SCHEMES = ("stratified", "by_query", "by_answer")
PAIR = ["correct", "incorrect"]
N_FOLDS = 5
MAX_GROUP_SHARE = 0.4
# With fewer groups, swapping them could not reach a small p-value.
MIN_ANSWER_GROUPS = 20
HELD_ASIDE = -1


class Headline(NamedTuple):
    scheme: str
    reason: str


def has_one_run(labels: xr.DataArray) -> bool:
    """Statements and responses have one run and a label, where other queries have a pair."""
    return "label" in labels.coords


def probed_runs(labels: xr.DataArray) -> list[str]:
    return ["statement"] if has_one_run(labels) else PAIR


def has_label(labels: xr.DataArray) -> Array:
    """A response that gives neither answer has none."""
    everyone = np.full(labels.sizes["query"], True)
    return np.asarray(labels["label"].notnull()) if has_one_run(labels) else everyone


def is_labelled(labels: xr.DataArray) -> Array:
    """Which queries have a label that means something. A neutral query's is arbitrary."""
    return np.asarray((labels["category"].values != "neutral") & has_label(labels))


def row_labels(labels: xr.DataArray) -> Array:
    """Whether each row is correct, with a query's runs side by side."""
    if has_one_run(labels):
        return np.asarray(labels["label"].values == 1)
    return np.tile([True, False], labels.sizes["query"])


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
        folds[used] = _deal(groups, 2 * domains + truth[:, 0])[:, None]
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
    wanted = {"query": states["query"].values, "run": probed_runs(states)}
    numbers = folds.reset_coords(drop=True).reindex(wanted).transpose("query", "run").values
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


def independent_groups(states: xr.DataArray) -> Array:
    """Each query's group, for swapping and resampling. Queries in one group are not independent.

    They share a prompt, or an answer token where that still leaves enough groups.
    """
    everyone = np.full(states.sizes["query"], True)
    groups = _groups(states, "by_answer", everyone)
    sizes = np.bincount(groups)
    suits = len(sizes) >= MIN_ANSWER_GROUPS and sizes.max() <= MAX_GROUP_SHARE * sizes.sum()
    return groups if suits else _groups(states, "by_query", everyone)


def _groups(states: xr.DataArray, scheme: str, used: Array) -> Array:
    """For each of the queries that are `used`, the number of its group."""
    # One question that is asked with several sets of options is still one question.
    links = [
        np.array([without_options(str(text)) for text in states["prompt"].values[used]], object)
    ]
    if "query_group" in states.coords:
        links.append(states["query_group"].values[used])
    if scheme == "by_answer" and not has_one_run(states):
        links.append(np.concatenate([states[f"{run}_token_id"].values[used] for run in PAIR]))
    # A graph of the queries, and of each distinct value that links some of them.
    n_queries = n_nodes = int(used.sum())
    edges = []
    for values in links:
        codes, distinct = pd.factorize(values)
        queries = np.resize(np.arange(n_queries), len(codes))
        edges.append(np.stack([queries, n_nodes + codes])[:, codes >= 0])
        n_nodes += len(distinct)
    if not n_queries:
        return np.empty(0, int)
    ends = np.concatenate(edges, axis=1)
    graph = coo_array((np.ones(ends.shape[1]), tuple(ends)), (n_nodes, n_nodes))
    return np.asarray(pd.factorize(connected_components(graph, directed=False)[1][:n_queries])[0])


def _deal(groups: Array, domains: Array) -> Array:
    """Largest first, put each group in the fold that has least of its kinds of query so far."""
    contents = np.zeros((groups.max() + 1, domains.max() + 1), np.int32)
    np.add.at(contents, (groups, domains), 1)
    filled = np.zeros((N_FOLDS, contents.shape[1]), np.int64)
    fold_of = np.empty(len(contents), np.int64)
    shuffled = np.random.default_rng(SEED).permutation(len(contents))
    for group in shuffled[np.argsort(-contents[shuffled].sum(1), kind="stable")]:
        fold_of[group] = fold = np.lexsort((filled.sum(1), filled @ contents[group]))[0]
        filled[fold] += contents[group]
    return fold_of[groups]
