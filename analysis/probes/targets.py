"""The target of a probe, which is either classes or a quantity, and how predictions are scored."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fcdb.analysis.probe_options import Task
from fcdb.errors import NotApplicableError

# Whole numbers with more values than this are taken for a quantity.
MAX_NUMBERED_CLASSES = 10
# Rounding to this many digits makes equal values tie, even if they were summed in another order.
ROUNDING_DIGITS = 12
_TRUTH = {"true": "1", "correct": "1", "false": "0", "incorrect": "0"}


def class_names(labels: pd.Series) -> pd.Series:
    """Convert labels to strings. Whole floats lose their decimals, so 1.0 becomes "1"."""
    if not pd.api.types.is_float_dtype(labels):
        return labels.astype(str)
    return labels.map(lambda number: f"{number:.15g}")


def match_class(name: str, classes: Iterable[str]) -> str | None:
    """Return the one of `classes` that `name` refers to, or None if there is not exactly one.

    Case is ignored. "true" and "correct" match "1", and "false" and "incorrect" match "0".

    >>> match_class("Correct", ["0", "1"])
    '1'
    """
    matches = [other for other in classes if _canonical(other) == _canonical(name)]
    return name if name in matches else matches[0] if len(matches) == 1 else None


def _canonical(name: str) -> str:
    """Return a class name in the form in which names are compared."""
    return _TRUTH.get(name.casefold(), name.casefold())


def listing(names: Iterable[str], limit: int = 8) -> str:
    """Return the first `limit` names, quoted and joined by commas, for use in a message."""
    shown = [repr(name[:40]) for name in names]
    if len(shown) <= limit:
        return ", ".join(shown)
    return f"{', '.join(shown[:limit])} and {len(shown) - limit:,} more"


def infer_task(labels: pd.Series) -> Task:
    """Choose classification or regression from the values in `labels`.

    It is classification for text, for at most two distinct numbers, and for at most
    `MAX_NUMBERED_CLASSES` distinct whole numbers.
    """
    if not pd.api.types.is_numeric_dtype(labels):
        return "classification"
    limit = MAX_NUMBERED_CLASSES if (labels % 1 == 0).all() else 2
    return "classification" if labels.nunique() <= limit else "regression"


@dataclass(frozen=True)
class Target:
    """The class names that a probe predicts, with methods to encode labels and score predictions.

    A target with no classes is a quantity. Encoded labels are arrays (..., row) of class numbers or
    of values.
    """

    classes: tuple[str, ...] = ()
    """The class names, sorted. Of two, the second is the positive class. Empty for regression."""

    @classmethod
    def of(cls, labels: pd.Series, task: Task) -> Self:
        """Return the target with the classes that occur in `labels`, or none for regression."""
        if task == "regression":
            return cls()
        if pd.api.types.is_numeric_dtype(labels):
            return cls(tuple(class_names(labels.sort_values()).unique()))
        return cls(tuple(sorted(labels.unique(), key=lambda name: (_canonical(name), name))))

    @property
    def task(self) -> str:
        return {0: "regression", 2: "binary"}.get(len(self.classes), "multiclass")

    @property
    def metric(self) -> str:
        return "balanced_accuracy" if self.classes else "r2"

    def encode(self, labels: pd.Series) -> NDArray[Any]:
        """Return each label as a float, or as its class number, with -1 for an unknown class."""
        if self.classes:
            names = class_names(labels)
            matched = names.map({name: match_class(name, self.classes) for name in names.unique()})
            return np.asarray(pd.Index(self.classes).get_indexer(matched), np.int16)
        numbers = pd.to_numeric(labels, errors="coerce").to_numpy(np.float64)
        if len(others := labels[~np.isfinite(numbers)]):
            raise NotApplicableError(
                f"Regression needs numbers, but the column holds {listing(others.unique(), 3)}."
            )
        return np.asarray(numbers)

    def outputs(self, labels: NDArray[Any]) -> NDArray[Any]:
        """Return the values to fit, as (..., output, row): one-hot classes, or the quantity."""
        labels = labels[..., None, :]
        return labels == np.arange(len(self.classes))[:, None] if self.classes else labels

    def predictions(self, scores: NDArray[Any]) -> NDArray[Any]:
        """Return the predictions from a probe's `scores` (..., output, row)."""
        if not self.classes:
            return scores[..., 0, :]
        return np.asarray(scores.round(ROUNDING_DIGITS).argmax(axis=-2))

    def credits(self, predicted: NDArray[Any], labels: NDArray[Any]) -> NDArray[Any]:
        """Return each row's contribution to `score`, scaled so that their mean is the score."""
        if not self.classes:
            return np.asarray(1 - (predicted - labels) ** 2 / labels.var())
        counts = np.bincount(labels)
        return np.asarray(
            (predicted == labels) * len(labels) / (counts[labels] * np.count_nonzero(counts))
        )

    def score(self, predicted: NDArray[Any], labels: NDArray[Any]) -> float:
        """Return the balanced accuracy for classes, or R² for a quantity."""
        return round(float(self.credits(predicted, labels).mean()), ROUNDING_DIGITS)

    def chance(self, labels: NDArray[Any]) -> float:
        """Return the score of always giving the commonest class, or the mean."""
        return 1 / len(np.unique(labels)) if self.classes else 0.0

    def resampled(
        self, predicted: NDArray[Any], labels: NDArray[Any], groups: NDArray[Any]
    ) -> NDArray[Any]:
        """Return the score of each seeded resample of whole groups."""
        # Imported here because it loads SciPy, and a search along a probe must start quickly.
        from fcdb.analysis.statistics import resampled_means

        if self.classes:
            recalls = np.where(self.outputs(labels), predicted == labels, np.nan).T
            scores = np.nanmean(resampled_means(recalls, groups), axis=1)
        else:
            centred = labels - labels.mean()
            terms = np.column_stack([(predicted - labels) ** 2, centred, centred**2])
            error, mean, square = resampled_means(terms, groups).T
            variance = square - mean**2
            scores = 1 - error / np.where(variance > 1e-12 * square, variance, np.nan)
        return np.asarray(scores)
