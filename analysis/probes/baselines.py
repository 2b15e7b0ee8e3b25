"""The baselines of a probe on any column, and the probe's paired differences from them."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import stats
from scipy.sparse import csr_array
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from fcdb.analysis.probes.cross_validation import cross_validate
from fcdb.analysis.probes.design import Design
from fcdb.analysis.probes.estimators import BaselineEstimator, word_counts
from fcdb.analysis.probes.label_rows import BASELINE_PREFIX
from fcdb.analysis.probes.targets import ROUNDING_DIGITS
from fcdb.analysis.statistics import Array, resampled_means
from fcdb.store.layout import UNKNOWN_TOKEN

# The baseline of words by position has a feature for nearly every word, so long texts skip it.
MAX_CHARACTERS_BY_POSITION = 10**6
BASELINE_PENALTIES = (0.1, 1.0, 10.0)


class Baseline(NamedTuple):
    """A predictor that uses no activations, with its held-out results on the scored rows."""

    name: str
    score: float
    predicted: Array
    margins: Array | None = None
    """Of two classes, how strongly each row is taken for the second."""


def all_baselines(design: Design) -> list[Baseline]:
    """Return each baseline that applies, cross-validated on the probe's folds.

    They are a constant, linear models of the token's id and of the text's words, and linear models
    of each column that the user named and of all those together.
    """
    target, truth = design.target, design.labels[design.scored]
    constant = np.full(len(truth), np.bincount(truth).argmax() if target.classes else truth.mean())
    name, margins = "majority" if target.classes else "mean", np.zeros(len(truth))
    found = [Baseline(name, target.score(constant, truth), constant, margins)]
    models = [Ridge(penalty) for penalty in BASELINE_PENALTIES]
    if target.classes:
        models = [LogisticRegression(solver="newton-cg", class_weight="balanced")]
    for name, features in _text_features(design.rows):
        fits = (_cross_validated(name, model, features, design) for model in models)
        found.append(best_baseline(list(fits)))
    columns = design.rows.filter(regex=f"^{BASELINE_PREFIX}")
    for names in [[name] for name in columns] + ([list(columns)] if columns.shape[1] > 1 else []):
        name = " + ".join(name.removeprefix(BASELINE_PREFIX) for name in names)
        if name in (other.name for other in found):
            name += " (column)"
        model = make_pipeline(StandardScaler(), models[0])
        found.append(_cross_validated(name, model, columns[names].to_numpy(np.float64), design))
    return found


def best_baseline(baselines: Sequence[Baseline]) -> Baseline:
    """Return the baseline with the highest score, or the first of several."""
    return max(baselines, key=lambda baseline: baseline.score)


def _text_features(rows: pd.DataFrame) -> Iterator[tuple[str, csr_array]]:
    """Yield the name and sparse features of each baseline: the token, and the text's words."""
    if (rows["token"] != UNKNOWN_TOKEN).any():
        yield "token", csr_array(OneHotEncoder().fit_transform(rows[["token"]].to_numpy()))
    if rows["words"].str.strip().any():
        yield "words", word_counts(rows["words"], by_position=False)
        if rows["words"].str.len().sum() <= MAX_CHARACTERS_BY_POSITION:
            yield "words_by_position", word_counts(rows["words"], by_position=True)


def _cross_validated(name: str, model: Any, features: Any, design: Design) -> Baseline:
    is_binary, scored = design.target.task == "binary", design.scored
    estimator = partial(BaselineEstimator, model, "decision_function" if is_binary else "predict")
    folds = np.unique(design.folds).tolist()
    result = cross_validate(estimator, features, design.labels, design.split, folds=folds)
    values = result.scores[scored]
    predicted = (values > 0 if is_binary else values).astype(design.labels.dtype)
    score = design.target.score(predicted, design.labels[scored])
    return Baseline(name, score, predicted, values if is_binary else None)


class BaselineComparison:
    """Compares probes with each baseline on the same rows, resampling the same groups for both."""

    def __init__(self, baselines: Sequence[Baseline], design: Design) -> None:
        self._design, self._truth = design, design.labels[design.scored]
        self._baselines = {b.name: self._figures(b.predicted, b.margins) for b in baselines}

    def rows(self, predicted: Array, scores: Array) -> pd.DataFrame:
        """Return the rows of `probe_baselines` for a probe's held-out predictions and scores."""
        own, rows = self._figures(predicted, scores[-1] - scores[0]), []
        for name, figures in self._baselines.items():
            row: dict[str, Any] = {"against": name}
            for metric, (value, resampled) in figures.items():
                prefix = "auroc_" if metric == "auroc" else ""
                difference = own[metric][0] - value
                low, high = self._design.interval(difference, own[metric][1] - resampled)
                row |= {f"baseline_{metric}": value, f"{prefix}difference": difference}
                row |= {f"{prefix}difference_low": low, f"{prefix}difference_high": high}
            rows.append(row)
        return pd.DataFrame(rows)

    def _figures(
        self, predicted: Array, margins: Array | None
    ) -> Mapping[str, tuple[float, Array]]:
        """Return the score, and of two classes the AUROC, each with its seeded resamples."""
        design, truth = self._design, self._truth
        target, groups = design.target, design.groups[design.scored]
        figures = {
            "score": (target.score(predicted, truth), target.resampled(predicted, truth, groups))
        }
        if target.task == "binary" and margins is not None:
            placements = _placements(margins.round(ROUNDING_DIGITS), truth == 1)
            area = float(np.nanmean(placements[:, 0]))
            figures["auroc"] = area, resampled_means(placements, groups).sum(axis=1) - area
        return figures


def _placements(margins: Array, is_positive: Array) -> Array:
    """Return (row, class): the share of the other class with which a row is in the right order.

    A row has NaN in the other class's column. Each column's mean is the AUROC. Resampling these
    values, as in DeLong's method, spares ranking the rows again for each resample.
    """
    ranks, placements = stats.rankdata(margins), np.full((len(margins), 2), np.nan)
    for column, is_own in enumerate((~is_positive, is_positive)):
        lower = (ranks[is_own] - stats.rankdata(margins[is_own])) / np.count_nonzero(~is_own)
        placements[is_own, column] = lower if column else 1 - lower
    return placements
