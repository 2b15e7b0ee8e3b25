"""Which queries are not independent evidence, because they share a prompt or an answer word."""

from collections import Counter

import numpy as np
import pandas as pd
import xarray as xr
from scipy.sparse import coo_array, csr_array
from scipy.sparse.csgraph import connected_components

from fcdb.analysis.labels import answer_tokens, has_one_run
from fcdb.analysis.statistics import Array
from fcdb.analysis.vectors import study_label
from fcdb.queries.responses import without_options

# How much variance a word may add beyond what its groups show, where one query's share is 1.
MAX_HIDDEN_VARIANCE = 0.25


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


def prompt_groups(labels: xr.DataArray) -> Array:
    """Each query's group, where a group shares a prompt or a value of the user's `group`."""
    # One question that is asked with several sets of options is still one question.
    prompts = study_label(labels, "prompt").values
    links = [np.array([without_options(str(text)) for text in prompts], object)]
    if "query_group" in labels.coords:
        links.append(labels["query_group"].values)
    return connected_groups(*links)


def independent_groups(labels: xr.DataArray) -> Array:
    """Each query's group, such that a test which counts each group once is not fooled by words.

    Queries with one prompt are a group. So are twins, which have the same two answers with the
    labels reversed, because the words cancel between them. Where a word is still more often on
    one side than coins would put it, its surplus queries become one group.
    """
    groups = prompt_groups(labels)
    if has_one_run(labels) or not len(groups):
        return groups
    tokens = answer_tokens(labels)
    return join_one_sided(_join_twins(groups, tokens), tokens)


def word_pairs(tokens: Array) -> tuple[Array, Array]:
    """Each query's pair of answer words as a number, and ±1 for which of the two is correct."""
    pairs = np.unique(np.sort(tokens, axis=1), axis=0, return_inverse=True)[1]
    return pairs, np.where(tokens[:, 0] < tokens[:, 1], 1, -1)


def _join_twins(groups: Array, tokens: Array) -> Array:
    """Join the nth group that has a pair of words on one side with the nth on the other."""
    pairs, sides = word_pairs(tokens)
    cells = Counter(zip(groups.tolist(), pairs.tolist(), sides.tolist(), strict=True))
    n_cells = Counter(group for group, _, _ in cells)
    n_earlier: Counter[tuple[int, int, int]] = Counter()
    numbers: dict[tuple[int, int, int], int] = {}
    twins = np.full(groups.max() + 1, np.nan)
    for (group, pair, side), size in sorted(cells.items()):
        # Joining groups that have several pairs could chain the whole set into one.
        if n_cells[group] == 1:
            nth = n_earlier[pair, size, side]
            n_earlier[pair, size, side] += 1
            twins[group] = numbers.setdefault((pair, size, nth), len(numbers))
    return connected_groups(groups, twins[groups])


def join_one_sided(groups: Array, tokens: Array) -> Array:
    """Merge groups until no word, or pair of words, pushes many of them the same way.

    A word's effect enters the mean over groups with the sum of its weights in them, but shows in
    their spread only with each weight squared. The difference is variance that a test would miss.
    """
    effects = _signed_effects(tokens)
    queries = np.arange(len(groups))
    while True:
        averaging = csr_array((1 / np.bincount(groups)[groups], (groups, queries)))
        weights = (averaging @ effects).tocsc()
        net = weights.sum(axis=0)
        hidden = net**2 - weights.power(2).sum(axis=0)
        worst_first = np.argsort(-hidden, kind="stable")[: np.sum(hidden > MAX_HIDDEN_VARIANCE)]
        if not len(worst_first):
            return groups
        merged, is_changed = np.arange(weights.shape[0]), np.full(weights.shape[0], False)
        for effect in worst_first:
            column = slice(*weights.indptr[effect : effect + 2])
            members, pushes = weights.indices[column], weights.data[column] * np.sign(net[effect])
            if is_changed[members].any():
                continue  # Its weights are out of date until the next round.
            order = np.lexsort((members, -pushes))
            n_surplus = 1 + np.argmax(np.cumsum(pushes[order]) >= abs(net[effect]) - 1e-9)
            surplus = members[order[: max(n_surplus, 2)]]
            merged[surplus], is_changed[surplus] = surplus[0], True
        groups = pd.factorize(merged[groups])[0]


def _signed_effects(tokens: Array) -> csr_array:
    """(query, effect): +1 for the correct word, −1 for the incorrect one, and ±1 for their pair."""
    words = np.unique(tokens, return_inverse=True)[1].reshape(tokens.shape)
    pairs, sides = word_pairs(tokens)
    columns = np.column_stack([words, words.max() + 1 + pairs])
    signs = np.column_stack([np.ones(len(sides)), -np.ones(len(sides)), sides])
    return csr_array((signs.ravel(), (np.arange(len(tokens)).repeat(3), columns.ravel())))
