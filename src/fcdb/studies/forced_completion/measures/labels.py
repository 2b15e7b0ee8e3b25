"""The labels of the study's queries, and the groups of queries that are not independent.

In this package, an argument called `labels` is any array with the per-query coordinates that
`Experiment.states` attaches, such as `prompt` and `category`. Its values are not read.
"""

from collections import Counter

import numpy as np
import pandas as pd
import xarray as xr
from scipy.sparse import csr_array

from fcdb.analysis.statistics import Array, connected_groups
from fcdb.errors import NotApplicableError, UsageError
from fcdb.queries.responses import without_options

PAIR = ["correct", "incorrect"]
# The variance that a shared word may add without a test seeing it, relative to one query's.
MAX_HIDDEN_VARIANCE = 0.25


def study_label(array: xr.DataArray, name: str) -> xr.DataArray:
    """Return the coordinate `name` of `array`, or raise `NotApplicableError` if it is absent."""
    if name not in array.coords:
        raise NotApplicableError(
            f"The array has no coordinate {name!r}. This analysis takes the states of prompts "
            "with two answers, or of labelled statements. To probe a column of plain texts or "
            "chats, use exp.probe(COLUMN)."
        )
    return array[name]


def has_one_run(labels: xr.DataArray) -> bool:
    """Return whether each query is one labelled statement or response, and not a pair of runs."""
    return "label" in labels.coords


def probed_runs(labels: xr.DataArray) -> list[str]:
    """Return the names of the runs that a probe classifies as correct or incorrect."""
    return ["statement"] if has_one_run(labels) else PAIR


def has_label(labels: xr.DataArray) -> Array:
    """Return a mask of the queries with a label. A response that gives neither answer has none."""
    everyone = np.full(labels.sizes["query"], True)
    return np.asarray(labels["label"].notnull()) if has_one_run(labels) else everyone


def is_labelled(labels: xr.DataArray) -> Array:
    """Return a mask of the queries that have a label and are not in the neutral category."""
    return np.asarray((study_label(labels, "category").values != "neutral") & has_label(labels))


def row_labels(labels: xr.DataArray) -> Array:
    """Return whether each probed run is correct, ordered by query and then by run."""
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
    """Return the ids of the correct and incorrect answers' first tokens, as (query, 2)."""
    return np.stack([study_label(labels, f"{run}_token_id").values for run in PAIR], axis=1)


def prompt_groups(labels: xr.DataArray) -> Array:
    """Return each query's group number. A group shares a prompt or a value of `group`."""
    # One question that is asked with several sets of options is still one question.
    prompts = study_label(labels, "prompt").values
    links = [np.array([without_options(str(text)) for text in prompts], object)]
    if "query_group" in labels.coords:
        links.append(labels["query_group"].values)
    return connected_groups(*links)


def independent_groups(labels: xr.DataArray) -> Array:
    """Group the queries that are not independent evidence, because they share a prompt or words.

    A test that counts each group once is not misled by the effects of the answer words.

    Parameters
    ----------
    labels
        Any array with the per-query coordinates of ``exp.states()``. Its values are not read.

    Returns
    -------
    A NumPy array with the number of each query's group, counted from 0.

    Notes
    -----
    Queries with the same prompt, or the same value of the column `group`, are one group. So are
    twins, which have the same two answers with the labels reversed, because the words' effects
    cancel between them. If a word is still correct, or incorrect, more often than chance would make
    it, its surplus queries become one group too.
    """
    groups = prompt_groups(labels)
    if has_one_run(labels) or not len(groups):
        return groups
    tokens = answer_tokens(labels)
    return join_one_sided(_join_twins(groups, tokens), tokens)


def word_pairs(tokens: Array) -> tuple[Array, Array]:
    """Return a number for each query's unordered pair of answer tokens, and the query's side.

    The side is 1 if the token with the lower id is the correct one, and otherwise -1.
    """
    pairs = np.unique(np.sort(tokens, axis=1), axis=0, return_inverse=True)[1]
    return pairs, np.where(tokens[:, 0] < tokens[:, 1], 1, -1)


def _join_twins(groups: Array, tokens: Array) -> Array:
    """Merge groups that have the same pair of answer words with opposite labels, two at a time.

    `groups` has each query's group number, and `tokens` (query, 2) its correct and incorrect token.
    Return each query's new group number. Only groups of equal size are merged, and only if all
    their queries have the same two answers.
    """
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
    """Merge groups until no answer word, or pair of words, biases many groups in one direction.

    `groups` has each query's group number, and `tokens` (query, 2) its correct and incorrect token.
    Return each query's new group number.

    A word's effect enters the mean over groups with the sum of its weights in the groups, but
    enters their variance only with the sum of the squared weights. A test would miss the
    difference, so groups are merged until it is at most `MAX_HIDDEN_VARIANCE`.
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
                continue  # These groups' weights are out of date until the next round.
            order = np.lexsort((members, -pushes))
            n_surplus = 1 + np.argmax(np.cumsum(pushes[order]) >= abs(net[effect]) - 1e-9)
            surplus = members[order[: max(n_surplus, 2)]]
            merged[surplus], is_changed[surplus] = surplus[0], True
        groups = pd.factorize(merged[groups])[0]


def _signed_effects(tokens: Array) -> csr_array:
    """Return a design matrix (query, effect), with a column for each word and each pair of words.

    A query has 1 for its correct word and -1 for its incorrect word. For their pair, it has 1 if
    the word with the lower token id is the correct one, and otherwise -1.
    """
    words = np.unique(tokens, return_inverse=True)[1].reshape(tokens.shape)
    pairs, sides = word_pairs(tokens)
    columns = np.column_stack([words, words.max() + 1 + pairs])
    signs = np.column_stack([np.ones(len(sides)), -np.ones(len(sides)), sides])
    return csr_array((signs.ravel(), (np.arange(len(tokens)).repeat(3), columns.ravel())))
