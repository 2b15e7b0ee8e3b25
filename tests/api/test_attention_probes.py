"""The probe that learns which tokens to pool."""

import numpy as np
import pytest
import torch
from planted import QUICK, imported, predictions
from scipy.special import softmax

import fcdb

ATTENTION = dict(method="attention", layers=1, permutations=0, quiet=True)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """At layer 1, unit 0 marks the one token of each run whose unit 1 gives the label."""
    rng = np.random.default_rng(0)
    level, runs = rng.integers(3, size=240), []
    for value in level:
        states = rng.normal(size=(2, rng.integers(12, 30), 6))
        states[1, rng.integers(6, 12), :2] = 5, 2 * (value - 1)
        runs.append((3 * states + 10).astype(np.float32))
    columns = {"level": level, "high": (level == 2).astype(int), "size": 7 + 2.5 * level}
    db = fcdb.open(tmp_path_factory.mktemp("attention"))
    return imported(db, runs, **columns), [run[1].astype(float) for run in runs], columns


def test_it_finds_one_token_that_the_mean_hides(data):
    exp, _, _ = data
    result = exp.probe("high", method="attention", name="found", **QUICK)
    mean = exp.probe("high", readout="mean", name="mean", **QUICK)
    assert result.converged.all() and result.readout == "attention"
    assert result.score[1] > 0.95 and mean.score[1] < 0.75
    assert result.p[1] == 0.05 and result.p_baseline[1] < 0.05 < result.p[0]
    assert predictions(exp, probe="found").fold.equals(predictions(exp, probe="mean").fold)
    assert exp.probe("high", over="position < 6", name="early", **ATTENTION).high < 0.7
    assert exp.probe("high", over="position >= 6", name="late", **ATTENTION).score > 0.95


@pytest.mark.parametrize("column", ["high", "level", "size"])
def test_the_stored_vectors_minimise_the_documented_loss(data, column):
    exp, runs, columns = data
    result, y = exp.probe(column, **ATTENTION), torch.tensor(columns[column])
    assert result.score > 0.85
    rows = exp.sql("FROM directions WHERE probe = ? ORDER BY class", [column]).df()
    rows = rows[1:] if column == "high" else rows
    first = int(exp.folder.manifest.skips_first())
    runs = [torch.tensor(run[first:]) for run in runs]
    scale = torch.cat(runs).std(0, correction=0)
    query, weights = (
        (torch.tensor(np.stack(values)) * scale).requires_grad_()
        for values in (rows.attention_query, rows.weights)
    )
    mean, raw = torch.cat(runs).mean(0), weights.detach() / scale
    runs = [(run - mean) / scale for run in runs]
    scores = torch.stack([(run @ query[0]).softmax(0) @ run for run in runs]) @ weights.T
    scores = scores + torch.tensor(rows.intercept.values) + raw @ mean
    spread = y.std(correction=0) if column == "size" else 1
    if column == "size":
        loss = (((scores[:, 0] - y) / spread) ** 2).sum() / 2
    else:
        logits = torch.hstack([0 * scores, scores]) if column == "high" else scores
        balance = len(y) / (logits.shape[1] * y.bincount().double())
        loss = torch.nn.functional.cross_entropy(logits, y, balance, reduction="sum")
    (loss + 15 * ((query[0] ** 2).sum() + ((weights / spread) ** 2).sum())).backward()
    assert query.grad.abs().max() < 0.5 and (weights.grad * spread).abs().max() < 0.5
    assert query[0, 0] > 0.5


def test_another_experiment_is_scored_by_the_stored_vectors(data):
    exp, runs, columns = data
    moved = [np.stack([run, run[::-1] + 0.1]).astype(np.float32) for run in runs[:40]]
    other = imported(fcdb.open(exp.path.parent), moved, "other", high=columns["high"][:40])
    over = "position > 0"
    exp.probe("high", test=other, name="moved", over=over, allow_other_model=True, **ATTENTION)
    row = exp.sql("FROM directions WHERE probe = 'moved' AND class = '1'").df().iloc[0]
    tokens = [run[1, 1:].astype(float) for run in moved]
    expected = [softmax(x @ row.attention_query) @ x @ row.weights + row.intercept for x in tokens]
    np.testing.assert_allclose(predictions(exp, probe="moved").score, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("column", "options", "message"),
    [
        ("high", dict(readout="last"), "pools each run's tokens itself"),
        ("high", dict(where="position > 3"), "over"),
        ("position", {}, "does not pool tokens"),
    ],
)
def test_it_needs_a_label_for_each_run(data, column, options, message):
    with pytest.raises(fcdb.FcdbError, match=message):
        data[0].probe(column, **ATTENTION, **options)
