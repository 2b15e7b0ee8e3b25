"""The labels of the study's queries, and the groups of queries that are not independent."""

from collections import Counter

import numpy as np
import pandas as pd
import xarray as xr
from scipy.sparse import csr_array

from fcdb.analysis.statistics import Array, connected_groups
from fcdb.errors import NotApplicableError, UsageError
from fcdb.queries.responses import without_options

PAIR = ["correct", "incorrect"]
# How much variance a word may add beyond what its groups show, where one query's share is 1.
MAX_HIDDEN_VARIANCE = 0.25


def study_label(array: xr.DataArray, name: str) -> xr.DataArray:
    """Return a coordinate that only the forced-completion study's arrays have."""
    if name not in array.coords:
        raise NotApplicableError(
            f"The array has no coordinate {name!r}. This analysis takes the states of prompts "
            "with two answers, or of labelled statements. To probe a column of plain texts or "
            "chats, use exp.probe(COLUMN)."
        )
    return array[name]


def has_one_run(labels: xr.DataArray) -> bool:
    """Statements and responses have one run and a label, where other queries have a pair."""
    return "label" in labels.coords


def probed_runs(labels: xr.DataArray) -> list[str]:
    return ["statement"] if has_one_run(labels) else PAIR


def has_label(labels: xr.DataArray) -> Array:
    """Which queries have a label. A response that gives neither answer has none."""
    everyone = np.full(labels.sizes["query"], True)
    return np.asarray(labels["label"].notnull()) if has_one_run(labels) else everyone


def is_labelled(labels: xr.DataArray) -> Array:
    """Which queries have a label that means something. A neutral query's is arbitrary."""
    return np.asarray((study_label(labels, "category").values != "neutral") & has_label(labels))


def row_labels(labels: xr.DataArray) -> Array:
    """Whether each row is correct, with a query's runs side by side."""
    if not has_one_run(labels):
        return np.tile([True, False], labels.sizes["query"])
    values = labels["label"].values
    if others := set(pd.Series(values).dropna().tolist()) - {0, 1}:
        raise UsageError(
            f"A probe tells two classes apart, but `label` holds {min(map(repr, others))}. "
            "Give each query a label of 1 or 0, as for one class against the rest."
        )
    return np.asarray(values == 1)


def answer_tokens(labels: xr.DataArray) -> Array:
    """The ids of t+ and t−, as (query, 2)."""
    return np.stack([study_label(labels, f"{run}_token_id").values for run in PAIR], axis=1)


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
