"""A user's scikit-learn estimator as a probe: preparing it, recording it and fitting it."""

import inspect
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from dask.base import tokenize
from sklearn.base import clone, is_classifier, is_regressor
from sklearn.dummy import DummyClassifier
from sklearn.pipeline import Pipeline

from fcdb.analysis.probe_options import Task
from fcdb.analysis.probes.logistic import LinearProbe
from fcdb.analysis.probes.targets import Target
from fcdb.analysis.statistics import Array
from fcdb.errors import UsageError

# Scores count as linear if a linear function matches them to this share of their spread.
LINEAR_TOLERANCE = 1e-4
_UNITS_AT_ONCE = 256


@dataclass(frozen=True, eq=False)
class UserEstimator:
    """An unfitted, seeded copy of a user's estimator, with the texts that record it."""

    model: Any
    name: str
    """Its class's name, or those of a pipeline's steps joined by "+"."""
    parameters: str
    """Its class and all its parameters, as JSON."""
    code: str | None
    """A digest of what `parameters` can only name, such as the user's own classes and functions."""

    @classmethod
    def of(cls, estimator: Any, seed: int) -> Self:
        """Copy `estimator`, and give `seed` to each part of it whose `random_state` is None."""
        with _explained(type(estimator).__name__):
            model, seed = clone(estimator), seed % 2**32
            for name, value in model.get_params().items():
                if name.rpartition("__")[2] == "random_state" and value is None:
                    model.set_params(**{name: seed})
                elif hasattr(value, "get_n_splits") and getattr(value, "random_state", 0) is None:
                    value.random_state = seed  # A splitter has no `set_params`.
        named: list[Any] = []
        parameters = json.dumps(_described(model, named))
        return cls(model, _name(model), parameters, tokenize(*named) if named else None)

    @property
    def task(self) -> Task | None:
        """What the estimator says that it is for, if it says."""
        with suppress(AttributeError):
            if is_classifier(self.model):
                return "classification"
            if is_regressor(self.model):
                return "regression"
        return None


def _name(model: Any) -> str:
    if isinstance(model, Pipeline):
        return "+".join(_name(step) for _, step in model.steps if hasattr(step, "fit"))
    return type(model).__name__


def _described(value: Any, named: list[Any]) -> Any:
    """Return `value` as JSON data, and append to `named` whatever those data only name."""
    if isinstance(value, np.ndarray | np.generic) and value.size <= 100:
        value = value.tolist()
    if value is None or isinstance(value, bool | int | float | str):
        return value if not isinstance(value, float) or np.isfinite(value) else str(value)
    if isinstance(value, list | tuple):
        return [_described(entry, named) for entry in value]
    if isinstance(value, dict):
        return {str(key): _described(entry, named) for key, entry in value.items()}
    kind = value if hasattr(value, "__qualname__") else type(value)
    name = f"{getattr(kind, '__module__', None)}.{kind.__qualname__}"
    is_estimator = hasattr(value, "get_params") and not isinstance(value, type)
    if not (is_estimator and name.startswith("sklearn.")):
        named.append(kind if is_estimator else value)
        with suppress(OSError, TypeError):  # What a module defines is otherwise known by its name.
            named.append(inspect.getsource(kind))
    return {name: _described(value.get_params(deep=False), named)} if is_estimator else name


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, AttributeError, RuntimeError) as error:
        raise UsageError(
            f"The estimator {name} failed: {str(error).strip():.500} Change its parameters, or "
            "choose another `--method`."
        ) from error


@dataclass(frozen=True, eq=False)
class FittedEstimator:
    """A user's estimator that has been fitted to a `target`'s encoded labels."""

    name: str
    model: Any
    target: Target
    classes: Array
    """The labels that it was trained on, which can be fewer than the target's."""

    @property
    def converged(self) -> bool:
        """Whether its last step stopped before `max_iter`, if it reports its iterations."""
        last = self.model[-1] if isinstance(self.model, Pipeline) else self.model
        done, limit = getattr(last, "n_iter_", None), getattr(last, "max_iter", None)
        # For boosting, `max_iter` is the number of trees.
        if done is None or limit is None or limit < 0 or hasattr(last, "n_trees_per_iteration_"):
            return True
        return bool(np.max(done) < limit)

    def predict(self, features: Array) -> Array:
        """Return the estimator's own prediction for each row."""
        if not len(features):
            return np.empty(0)
        with _explained(self.name):
            predicted = np.asarray(self.model.predict(features.copy())).reshape(len(features))
            is_valid = np.isin(predicted, self.classes) if self.target.classes else None
            if not (np.isfinite(predicted) if is_valid is None else is_valid).all():
                raise ValueError("it predicted something that is not a value of the column.")
        return predicted

    def scores(self, features: Array) -> Array:
        """Return (output, row): its decision function, or else its probabilities or predictions."""
        if not self.target.classes:
            return self.predict(features)[None]
        scores = np.full((len(self.target.classes), len(features)), -np.inf)
        if len(features):
            with _explained(self.name):
                scores[self.classes] = self._class_scores(features)
        return scores

    def _class_scores(self, features: Array) -> Array:
        model = self.model
        # One-against-one decisions belong to pairs of classes.
        is_by_pair = any(isinstance(v, str) and v == "ovo" for v in model.get_params().values())
        if hasattr(model, "decision_function") and (len(self.classes) == 2 or not is_by_pair):
            values = np.asarray(model.decision_function(features.copy()), np.float64).T
            return values if values.ndim == 2 else np.outer([-0.5, 0.5], values)
        if hasattr(model, "predict_proba"):
            return np.asarray(model.predict_proba(features.copy())).T
        return np.asarray(self.predict(features) == self.classes[:, None])

    def as_linear(self, features: Array) -> LinearProbe | None:
        """Return the weights that give its scores and predictions for `features`, if any do.

        They are measured by moving one unit at a time, so that they include a pipeline's scaling
        and projections.
        """
        origin, spread = features.mean(axis=0, dtype=np.float64), features.std(axis=0)
        steps, slopes = np.where(spread > 0, spread, 1).astype(np.float64), []
        try:
            at_origin = self.scores(origin[None])
            for start in range(0, len(origin), _UNITS_AT_ONCE):
                moves = np.eye(min(_UNITS_AT_ONCE, len(origin) - start), len(origin), start) * steps
                slopes.append(self.scores(origin + moves) - at_origin)
        except UsageError:  # It may accept only some states, such as positive ones.
            return None
        weights = np.hstack(slopes) / steps
        linear = LinearProbe(weights, at_origin[:, 0] - weights @ origin, self.converged)
        features = features.astype(np.float64)
        own, got = self.scores(features), linear.scores(features)
        is_same = abs(got - own).max() < LINEAR_TOLERANCE * own.std(axis=1).max()
        if is_same and self.target.classes:  # It may have a threshold of its own.
            is_same = (self.target.predictions(own) == self.predict(features)).all()
        return linear if is_same else None


class ScikitEstimator:
    """Fits copies of a user's estimator to the training rows' `features`."""

    def __init__(self, user: UserEstimator, target: Target, features: Array, folds: Array) -> None:
        self._user, self._target, self._features = user, target, features

    def fit(self, labels: Array) -> FittedEstimator:
        """Fit a new copy. If there is only one class, that is always predicted."""
        classes, name = np.unique(labels), self._user.name
        is_constant = self._target.classes and len(classes) == 1
        model = DummyClassifier() if is_constant else clone(self._user.model)
        with _explained(name):
            # A step with `copy=False` would otherwise change the rows for later fits.
            model.fit(self._features.copy(), labels.copy())
        return FittedEstimator(name, model, self._target, classes)

    def fit_predict(self, labelings: Array, features: Array) -> tuple[Array, bool]:
        """Fit each of `labelings` (labeling, row), and predict the labels of `features`.

        The second result says whether every fit converged.
        """
        fits = ((fit.predict(features), fit.converged) for fit in map(self.fit, labelings))
        predictions, converged = zip(*fits, strict=True)
        return np.array(predictions), all(converged)
