"""Linear probes whose states are read in blocks."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from planted import held_out, imported, logistic, predictions
from scipy.special import logit

import fcdb

MODULE = "fcdb.analysis.probes.column_probe"
EVERY_ROW = dict(max_rows=None, quiet=True)


def planted(db, n_runs, n_tokens, width, name="e", seed=0):
    """Return an experiment with labelled tokens, whose units are correlated and far from zero."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n_runs * n_tokens, width))
    labels = {
        "rare": (x[:, 0] + 0.3 * rng.normal(size=len(x)) > 1).astype(int),
        "top": (x[:, :3] + rng.normal(size=(len(x), 3))).argmax(1),
        "size": x[:, 1] + 4 * rng.normal(size=len(x)),
    }
    x = (x + x[:, [2]]) * np.geomspace(0.1, 30, width) + 50
    x[:, -1] = 0.3
    x = x.astype(np.float32)
    exp = imported(db, list(x.reshape(n_runs, 1, n_tokens, width)), name, odd=np.arange(n_runs) % 2)
    tokens = exp.sql("SELECT query_id, run, position FROM tokens ORDER BY ALL").df()
    exp.save("tags", tokens.assign(**labels))
    return exp, x.astype(float), labels


def test_every_token_gives_scikit_learns_fit_without_holding_the_states(tmp_path):
    exp, x, labels = planted(fcdb.open(tmp_path), 300, 100, 256)
    options = dict(where="position > 0", permutations=0)
    exp.probe("rare", max_rows=100, quiet=True, save=False, **options)  # It imports the modules.
    tracemalloc.start()
    try:
        result = exp.probe("rare", **EVERY_ROW, **options)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    is_used = np.arange(len(x)) % 100 > 0
    x, y, rows = x[is_used], labels["rare"][is_used], predictions(exp)
    assert result.n == len(y) == 29_700 and result.converged
    # The oldest supported libraries take more for the same fit. Float32 states would add 0.5.
    assert peak < (0.7 if pd.__version__.startswith("2.") else 0.5) * x.nbytes

    def scores(x, y, tested):
        return logistic().fit(x, y).decision_function(tested) - logit(y.mean())

    np.testing.assert_allclose(rows.score, held_out(scores, x, y, rows.fold), atol=5e-3)
    row = exp.sql("FROM directions WHERE class = '1'").df().iloc[0]
    np.testing.assert_allclose(x @ row.weights + row.intercept, scores(x, y, x), atol=5e-3)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    db = fcdb.open(tmp_path_factory.mktemp("streamed"))
    planted(db, 10, 20, 8, "other", seed=1)
    return planted(db, 70, 20, 8)[0]


@pytest.mark.parametrize(
    ("column", "options"),
    [
        ("top", dict(method="logistic")),
        ("top", dict(method="mass_mean")),
        ("top", dict(method="ridge", where="position < 9")),
        ("size", {}),
        ("rare", dict(test="other", allow_other_model=True)),
        ("odd", dict(readout="mean")),
        ("odd", dict(readout="all")),
    ],
)
def test_streaming_changes_no_figure(small, monkeypatch, column, options):
    def fitted(name):
        result = small.probe(column, name=name, permutations=39, **EVERY_ROW, **options)
        weights = small.sql("SELECT weights FROM directions WHERE probe = ?", [name]).df().weights
        return result, predictions(small, probe=name), np.stack(weights)

    expected, rows, weights = fitted(f"{column} {options}")
    monkeypatch.setattr(f"{MODULE}.MAX_ROWS", 10)
    monkeypatch.setattr(f"{MODULE}.BLOCK_ROWS", 33 if options.get("readout") == "mean" else 500)
    monkeypatch.setattr(f"{MODULE}.evaluate", None)
    result, streamed, streamed_weights = fitted(f"streamed {column} {options}")
    np.testing.assert_allclose(streamed.score, rows.score, atol=5e-3)
    np.testing.assert_allclose(streamed_weights, weights, atol=2e-3 * abs(weights).max())
    for name, values in expected.items():
        np.testing.assert_allclose(result[name], values, atol=0.026 if name == "p" else 3e-3)


def test_the_default_permutations_fall_as_the_rows_grow(small, monkeypatch):
    monkeypatch.setattr(f"{MODULE}.USUAL_PERMUTED_LABELS", 40 * 1400)
    options = dict(method="ridge", save=False, **EVERY_ROW)
    result = small.probe("rare", **options)
    assert result.p == 1 / 40 and "default number of permutations is 39" in result.notes[-1]
    assert small.probe("rare", permutations=99, **options).p == 0.01
    monkeypatch.setattr(f"{MODULE}.MAX_PERMUTED_LABELS", 40 * 1400)
    with pytest.raises(fcdb.FcdbError, match="Lower `permutations`"):
        small.probe("rare", permutations=99, **options)
