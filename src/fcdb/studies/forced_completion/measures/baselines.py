"""Classifiers that need no model, and tests of whether a probe beats them."""

import re
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from scipy import stats
from scipy.sparse import csr_array
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import OneHotEncoder

from fcdb.analysis.probes.cross_validation import NO_FOLD, Split, cross_validate
from fcdb.analysis.probes.estimators import BaselineEstimator, word_counts
from fcdb.analysis.probes.permutations import sign_flip_p
from fcdb.analysis.statistics import Array
from fcdb.studies.forced_completion.measures.labels import (
    answer_tokens,
    has_one_run,
    independent_groups,
    probed_runs,
    row_labels,
)
from fcdb.studies.forced_completion.measures.probes import ProbeRows, folds_of

# The default penalty equals the probe's, C = 1. Its keyword differs between scikit-learn versions.
_UNSCALED_LOGISTIC = partial(
    BaselineEstimator, LogisticRegression(solver="newton-cg"), "decision_function"
)


class Ranking(NamedTuple):
    """A classifier's held-out score for each row, and the fold that held that row out.

    Only scores within one fold are comparable, because each fold has its own classifier.
    """

    scores: Array
    folds: Array

    def auroc_by_row(self, truth: Array) -> Array:
        """Return a term for each row, such that the mean of a fold's terms is the fold's AUROC.

        The terms come from centred ranks. Without an effect they are symmetric about 0.5, as a
        sign-flip test needs. DeLong's terms are not, and give false positives with few groups.
        """
        terms = np.full(len(truth), 0.5)
        for fold in np.unique(self.folds):
            members = self.folds == fold
            ranks, share = stats.rankdata(self.scores[members]), truth[members].mean()
            if 0 < share < 1:
                weights = (truth[members] - share) / (share * (1 - share))
                terms[members] += weights * (ranks - ranks.mean()) / len(ranks)
        return terms


def bag_of_words(
    answers: xr.DataArray, *, folds: xr.DataArray, by_position: bool = False
) -> xr.Dataset:
    """Cross-validate a classifier of the answers' word counts, to show what wording alone reveals.

    It is the probe's logistic regression, without the standardisation.

    Parameters
    ----------
    answers
        The text of each answer, by query and run.
    folds
        The result of `make_folds`.
    by_position
        Whether the classifier also sees each word's distance from the text's start and end.

    Returns
    -------
    A Dataset with `accuracy` and `auroc` by fold, and the held-out `score` by query and run.
    """
    return _baseline(word_counts(_in_row_order(answers, folds), by_position), folds)


def first_token(*, folds: xr.DataArray) -> xr.Dataset:
    """Cross-validate a classifier that sees only the identity of each answer's first token.

    `folds` is the result of `make_folds`, whose coordinates supply the tokens and the labels. The
    result is a Dataset like that of `bag_of_words`.
    """
    tokens = OneHotEncoder().fit_transform(answer_tokens(folds).reshape(-1, 1))
    return _baseline(csr_array(tokens), folds)


def keyword_overlap(
    answers: xr.DataArray, keywords: Iterable[Sequence[Sequence[str]]], *, folds: xr.DataArray
) -> xr.Dataset:
    """Cross-validate a classifier of how many words each answer shares with its query's keywords.

    `answers` has the texts by query and run, and `folds` is the result of `make_folds`. The result
    is a Dataset like that of `bag_of_words`.

    `keywords` has several lists of keywords for each query, and each list gives one feature.
    """
    texts = _in_row_order(answers, folds).reshape(folds.sizes["query"], -1)
    counts = [
        [len(_words(text) & _words(" ".join(phrases))) for phrases in lists]
        for of_query, lists in zip(texts, keywords, strict=True)
        for text in of_query
    ]
    return _baseline(csr_array(np.array(counts, float)), folds)


def transferred_words(
    train: xr.DataArray,
    train_truth: Array,
    train_folds: Array,
    test: xr.DataArray,
    folds: Array,
    *,
    by_position: bool,
) -> Ranking:
    """Score the texts in `test` with bag-of-words classifiers that are fitted to those in `train`.

    `train_truth` and `train_folds` give each training text's label and fold. `by_position` is as in
    `bag_of_words`.

    `folds` gives each test text a fold. Its classifier omits the training texts in that fold.
    """
    counts = word_counts([*train.values.ravel(), *test.values.ravel()], by_position)
    is_test = np.arange(train.size + test.size) >= train.size
    all_folds = np.concatenate([train_folds, folds])
    labels = np.concatenate([train_truth, np.zeros(test.size, bool)])
    split = Split(all_folds, ~is_test & (all_folds != NO_FOLD))
    needed = np.unique(folds).tolist()
    scores = cross_validate(_UNSCALED_LOGISTIC, counts, labels, split, folds=needed).scores[is_test]
    return Ranking(scores, folds)


def lead_over_baselines(
    scores: xr.DataArray, baselines: Sequence[xr.DataArray], *, folds: xr.DataArray
) -> xr.Dataset:
    """Test whether a probe's held-out `scores` (layer, query, run) beat the best of `baselines`.

    In the result, `baseline` is the best baseline's accuracy, where always predicting the commoner
    label counts as a baseline too. `p_baseline` is the one-sided p-value of the probe's lead, from
    a sign-flip test over independent groups. It is corrected across layers.
    """
    numbers = folds_of(folds, folds)
    used = numbers[:, 0] != NO_FOLD
    truth, numbers = row_labels(folds).reshape(numbers.shape)[used], numbers[used]

    def is_right(of: xr.DataArray) -> Array:
        return np.asarray((of.transpose(..., "query", "run").values[..., used, :] > 0) == truth)

    def accuracy(right: Array) -> float:
        return float(pd.Series(right.ravel()).groupby(numbers.ravel()).mean().mean())

    best = max([truth == (truth.mean() >= 0.5), *map(is_right, baselines)], key=accuracy)
    lead = is_right(scores).mean(axis=-1) - best.mean(axis=-1)
    p = sign_flip_p(lead.T, independent_groups(folds["query"].isel(query=used)))
    variables = {"baseline": accuracy(best), "p_baseline": ("layer", p)}
    return xr.Dataset(variables, {"layer": scores["layer"].values})


def ranking_lead_p(probe: Ranking, baselines: Sequence[Ranking], labels: xr.DataArray) -> float:
    """Return the one-sided p-value for the probe ranking the runs better than every baseline does.

    `labels` has the query ids, with the coordinates that give their labels and groups.

    A good ranking puts correct runs above incorrect ones. The result is the largest of the p-values
    against each baseline. Testing only the best baseline would not do, because the best over
    queries can be worse than chance when each group counts once.
    """

    def credit(ranking: Ranking) -> Array:
        if has_one_run(labels):
            return ranking.auroc_by_row(row_labels(labels))
        return np.asarray(np.sign(ranking.scores[::2] - ranking.scores[1::2]))

    groups, own = independent_groups(labels), credit(probe)
    leads = (own - credit(baseline) for baseline in baselines)
    return max(float(sign_flip_p(lead[:, None], groups)[0]) for lead in leads)


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.lower()))


def _in_row_order(answers: xr.DataArray, folds: xr.DataArray) -> Array:
    """Return the answers' texts as a flat array, in the order of the probe's rows."""
    wanted = {"query": folds["query"].values, "run": probed_runs(folds)}
    return answers.sel(wanted).transpose("query", "run").values.ravel()


def _baseline(features: csr_array, folds: xr.DataArray) -> xr.Dataset:
    """Cross-validate a classifier of `features`, and return a Dataset as `bag_of_words` does."""
    rows = ProbeRows.of(folds, folds)
    scores = cross_validate(_UNSCALED_LOGISTIC, features, rows.is_correct, rows.split).scores
    numbers = rows.split.fold_numbers
    masks = [rows.split.folds == fold for fold in numbers]
    by_fold = [rows.metrics(scores[is_held_out], is_held_out) for is_held_out in masks]
    variables: dict[str, Any] = {
        name: ("fold", [metrics[name] for metrics in by_fold]) for name in ("accuracy", "auroc")
    }
    variables["score"] = (("query", "run"), scores.reshape(folds.sizes["query"], -1))
    return xr.Dataset(variables, {"fold": numbers, "query": folds["query"].values})
