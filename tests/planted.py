"""Experiments of given arrays, in which tests plant effects for probes to find."""

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

QUICK = dict(permutations=19, quiet=True)


def imported(db, states, name="e", **columns):
    """Import `states`, which are (query, layer, unit) or a (layer, token, unit) for each query."""
    queries = pd.DataFrame({"id": [f"q{n:05d}" for n in range(len(states))], **columns})
    layers = list(range(len(states[0])))
    return db.import_activations(states, queries, name=name, layers=layers, quiet=True)


def predictions(exp, **equal_to):
    """Return the rows of `probe_predictions` that have these values, in the order of the states."""
    conditions = " AND ".join(["true", *(f"{name} = ${name}" for name in equal_to)])
    statement = f"FROM probe_predictions WHERE {conditions} ORDER BY layer, query_id, position"
    return exp.sql(statement, equal_to or None).df()


def held_out(scores, x, y, folds):
    """Return `scores(training x, training y, tested x)` for the rows of each fold."""
    found = np.empty(len(y))
    for is_tested in np.asarray(folds) == np.arange(5)[:, None]:
        found[is_tested] = scores(x[~is_tested], y[~is_tested], x[is_tested])
    return found


def logistic():
    return make_pipeline(StandardScaler(), LogisticRegression(solver="newton-cholesky", tol=1e-8))
