"""Separating the effect of a word's falsehood from that of its log-probability.

The functions take `words`, a DataFrame with a row for each answer of each prompt and the columns
`query_id`, `token_id`, `is_true`, `logprob`, `prompt_group` and `family`, and `values`, an array
(row, column) of measures. Intervals come from a jackknife that leaves out one group of prompts.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import linalg, stats
from scipy.optimize import linear_sum_assignment

from fcdb.analysis.probes.cross_validation import Split, cross_validate, grouped_folds
from fcdb.analysis.probes.logistic import Logistic
from fcdb.analysis.statistics import CONFIDENCE, MIN_QUERIES, Array

CALIPER = 0.5
N_SEGMENTS = 8
_RANK_TOLERANCE = 1e-9


class Estimate(NamedTuple):
    """An estimate for each column of `values`, and its value with each group left out."""

    mean: Array
    left_out: Array
    """(group, column), for the groups that have data."""


def match(words: pd.DataFrame) -> tuple[Array, Array]:
    """Pair false words with true ones of the same prompt, and return the two arrays of rows.

    No word is used twice. The matching has as many pairs within `CALIPER` of each other in
    log-probability as possible, and among such matchings the smallest total gap.
    """
    logprob, is_true = words["logprob"].to_numpy(), words["is_true"].to_numpy()
    pairs = [np.empty((2, 0), int)]
    for rows in words.groupby("query_id", sort=False).indices.values():
        true, false = rows[is_true[rows]], rows[~is_true[rows]]
        gaps = abs(logprob[true, None] - logprob[false])
        first, second = linear_sum_assignment(np.where(gaps <= CALIPER, gaps, len(rows)))
        pairs.append(np.stack([true[first], false[second]])[:, gaps[first, second] <= CALIPER])
    true, false = np.concatenate(pairs, axis=1)
    return true, false


def held_out_scores(words: pd.DataFrame, states: Array) -> tuple[Array, bool]:
    """Score `states` (row, unit) by probes of falsehood, and say whether the fits converged.

    Whole families are held out, so a probe has seen neither the word nor the prompt that it scores.
    """
    families = words["family"].to_numpy()
    split = Split.of(grouped_folds(families, np.zeros_like(families)))
    result = cross_validate(Logistic, states, ~words["is_true"].to_numpy(), split)
    return result.scores, all(result.converged.values())


class _Fit:
    """A least-squares fit of `values` on `terms`, with an intercept for each prompt and word.

    The columns of `design` and the rows of `coefficients` are the terms, and then the words.
    """

    def __init__(self, words: pd.DataFrame, terms: Array, values: Array) -> None:
        self.design = _within_prompts(words, np.column_stack([terms, _dummies(words["token_id"])]))
        values = _within_prompts(words, values)
        self._gram = self.design.T @ self.design
        self._inverse = linalg.pinvh(self._gram, rtol=_RANK_TOLERANCE)
        self.coefficients = self._inverse @ (self.design.T @ values)
        self.residuals = values - self.design @ self.coefficients
        # Leaving a group out changes the coefficients by an amount that needs no new fit.
        self.left_out: dict[int, Array] = {}
        for group, rows in words.groupby("prompt_group").indices.items():
            reach = self._inverse @ self.design[rows].T
            unexplained = np.eye(len(rows)) - self.design[rows] @ reach
            errors = linalg.pinvh(unexplained, atol=1e-7) @ self.residuals[rows]
            self.left_out[group] = self.coefficients - reach @ errors

    def estimate(self, weights: Array) -> Estimate:
        """Return a weighted sum of the coefficients, or NaN if the data do not determine it."""
        is_determined = np.allclose(self._gram @ (self._inverse @ weights), weights, atol=1e-5)
        weights = weights if is_determined else weights * np.nan
        left_out = np.array([weights @ coefficients for coefficients in self.left_out.values()])
        return Estimate(weights @ self.coefficients, left_out)

    def first_term(self) -> Estimate:
        return self.estimate(np.eye(1, self.design.shape[1])[0])


def _dummies(labels: pd.Series) -> Array:
    return np.asarray(pd.get_dummies(labels), np.float64)


def _within_prompts(words: pd.DataFrame, columns: Array) -> Array:
    """Subtract each prompt's mean from `columns` (row, column)."""
    prompts = words["query_id"].to_numpy()
    return np.asarray(columns - pd.DataFrame(columns).groupby(prompts).transform("mean").to_numpy())


def _spline(x: Array) -> Array:
    """Return a basis of the piecewise-linear functions of `x`, with knots at its quantiles."""
    knots = np.quantile(x, np.linspace(0, 1, N_SEGMENTS + 1))
    return np.asarray(x[:, None].clip(knots[:-1], knots[1:]))


def _surprise_terms(words: pd.DataFrame) -> Array:
    """Return flexible terms in the log-probability, so that no curve is mistaken for falsehood.

    They are a spline of it, a spline of its excess over the levels of the word and the prompt, and
    a slope for each family. Each family's probe scores have their own scale.
    """
    logprob, is_true = words["logprob"].to_numpy(), words["is_true"].to_numpy()
    # Without a term for truth, a word that is often true would get too high a level.
    levels = _Fit(words, is_true, logprob[:, None])
    excess = levels.residuals[:, 0] + levels.coefficients[0, 0] * is_true
    slopes = _dummies(words["family"]) * logprob[:, None]
    return np.column_stack([_spline(logprob), _spline(excess), slopes])


def _mean_difference(
    groups: Array, differences: Array, fit: _Fit | None = None, terms: Array | None = None
) -> Estimate:
    """Average `differences` (pair, column), whose pairs are in the prompt groups `groups`.

    With a `fit`, subtract what it predicts from `terms`, the pairs' differences in its design.
    """

    def mean(kept: Array, group: int | None = None) -> Array:
        if not kept.any():
            return np.full(differences.shape[1], np.nan)
        if fit is None or terms is None:
            return np.asarray(differences[kept].mean(axis=0))
        coefficients = fit.coefficients if group is None else fit.left_out[group]
        return np.asarray((kept @ differences - (kept @ terms) @ coefficients) / kept.sum())

    left_out = [mean(groups != group, group) for group in np.unique(groups)]
    return Estimate(
        mean(np.ones(len(groups), bool)), np.reshape(left_out, (-1, differences.shape[1]))
    )


def _unlikely_minus_likely(words: pd.DataFrame, values: Array) -> Estimate:
    """Compare the less likely half of each prompt's words with the more likely half."""
    logprob, groups, differences = words["logprob"].to_numpy(), [], []
    for rows in words.groupby("query_id").indices.values():
        if half := len(rows) // 2:
            ordered = values[rows[np.argsort(logprob[rows])]]
            differences.append(ordered[:half].mean(axis=0) - ordered[-half:].mean(axis=0))
            groups.append(words["prompt_group"].iloc[rows[0]])
    return _mean_difference(np.array(groups), np.reshape(differences, (-1, values.shape[1])))


def _surprise_slope(words: pd.DataFrame, joint: _Fit) -> Estimate:
    """Return the slope of the joint fit's curve, with the prompt and the word held fixed."""
    surprisal = -words[["logprob"]].to_numpy()
    levels = _Fit(words, np.empty((len(words), 0)), surprisal)
    centred, groups = _within_prompts(words, surprisal), words["prompt_group"].to_numpy()

    def weights(group: int | None = None) -> Array:
        coefficients = levels.coefficients if group is None else levels.left_out[group]
        variation = (centred - levels.design @ coefficients)[:, 0] * (groups != group)
        size = variation @ variation
        result = variation @ joint.design / (size if size > _RANK_TOLERANCE else np.nan)
        result[0] = 0
        return np.asarray(result)

    # The weights leave the group out too. A group may be a whole family, with a slope of its own.
    left_out = [weights(group) @ coefficients for group, coefficients in joint.left_out.items()]
    return Estimate(joint.estimate(weights()).mean, np.array(left_out))


def logprob_effects(words: pd.DataFrame) -> dict[str, Estimate]:
    """Return the false words' log-probability minus the true ones', before and after matching."""
    logprob, (true, false) = words[["logprob"]].to_numpy(), match(words)
    groups = words["prompt_group"].to_numpy()[true]
    return {
        "total": _Fit(words, ~words["is_true"].to_numpy(), logprob).first_term(),
        "matched": _mean_difference(groups, logprob[false] - logprob[true]),
    }


def effects(words: pd.DataFrame, values: Array) -> dict[str, Estimate]:
    """Estimate the effects of falsehood and of surprise on `values`, by the name of each contrast.

    Those of falsehood are false minus true. Those of surprise are for each nat less of
    log-probability, except `unlikely_true`. The page on this study defines them all.
    """
    is_true, surprisal = words["is_true"].to_numpy(), -words[["logprob"]].to_numpy()
    plain = _Fit(words, ~is_true, values)
    joint = _Fit(words, np.column_stack([~is_true, _surprise_terms(words)]), values)

    true, false = match(words)
    groups, differences = words["prompt_group"].to_numpy()[true], values[false] - values[true]
    # A matched true word tends to be rarer than its partner, and slightly more likely.
    nuisance = joint.design[false] - joint.design[true]
    nuisance[:, 0] = 0
    adjusted = _mean_difference(groups, differences, joint, nuisance)
    if np.isnan(joint.first_term().mean).any():
        adjusted = adjusted._replace(mean=adjusted.mean * np.nan)
    return {
        "total": plain.first_term(),
        "matched": _mean_difference(groups, differences),
        "matched_adjusted": adjusted,
        "falsehood": joint.first_term(),
        "unlikely_true": _unlikely_minus_likely(words[is_true], values[is_true]),
        "surprise_true": _Fit(words[is_true], surprisal[is_true], values[is_true]).first_term(),
        "surprise": _surprise_slope(words, joint),
    }


def summary(estimates: Mapping[str, Estimate], inflation: Array | float = 1.0) -> pd.DataFrame:
    """Return a row for each contrast and `column`, with `mean`, `low`, `high`, `p` and `n` groups.

    `inflation` multiplies the jackknife's variance, and may have a value for each column.
    """
    rows = []
    for contrast, (mean, left_out) in estimates.items():
        n, error = len(left_out), np.full(len(mean), np.nan)
        if n >= MIN_QUERIES:
            # The floor keeps rounding error from being significant where nothing else varies.
            error = np.sqrt(inflation * (n - 1) * left_out.var(axis=0)).clip(_RANK_TOLERANCE)
        half_width = error * stats.t.ppf((1 + CONFIDENCE) / 2, n - 1)
        interval = {"mean": mean, "low": mean - half_width, "high": mean + half_width}
        p = 2 * stats.t.sf(abs(mean) / error, n - 1)
        labels = {"contrast": contrast, "column": range(len(mean))}
        rows.append(pd.DataFrame(labels | interval | {"p": p, "n": n}))
    return pd.concat(rows, ignore_index=True)


# An effect is claimed if the joint fit and a direct comparison both show it.
EVIDENCE = {
    "falsehood": ("falsehood", "matched_adjusted"),
    "surprise": ("surprise", "surprise_true"),
}


def verdict(rows: pd.DataFrame) -> str:
    """Return "falsehood", "surprise", "both" or "inconclusive", from one column's `summary`."""
    low = rows.set_index("contrast")["low"]
    seen = [effect for effect, contrasts in EVIDENCE.items() if (low[[*contrasts]] > 0).all()]
    return "both" if len(seen) == len(EVIDENCE) else next(iter(seen), "inconclusive")
