"""Numeric columns as a probe's baselines."""

import json

import numpy as np
import pandas as pd
import pytest
from planted import held_out, imported, predictions
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score, r2_score, roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import fcdb

OPTIONS = dict(permutations=0, layers=0, quiet=True)


@pytest.fixture
def data(tmp_path):
    rng = np.random.default_rng(0)
    y, x = rng.integers(2, size=300), rng.normal(size=(300, 1, 4, 3)).astype(np.float32)
    x[:, 0, -1, 0] += 1.5 * y
    columns = {
        "y": y,
        "strong": 1e-4 * (rng.normal(size=300) - 4 * y),
        "noise": rng.normal(size=300),
        "same": x[:, 0, -1, 0].astype(float),
        "holes": np.where(np.arange(300) < 20, np.nan, rng.normal(size=300)),
        "word": np.array([*"ab"])[y],
    }
    return imported(fcdb.open(tmp_path), list(x), **columns), columns


def margins(values, y, folds):
    model = make_pipeline(StandardScaler(), LogisticRegression(class_weight="balanced", tol=1e-8))
    values = np.reshape(values, (len(y), -1))
    return held_out(lambda x, y, new: model.fit(x, y).decision_function(new), values, y, folds)


def test_columns_are_scored_on_the_probes_folds_with_paired_intervals(data):
    exp, columns = data
    names, y = ["strong", "noise", "same"], columns["y"]
    result, rows = exp.probe("y", baseline=names, **OPTIONS).isel(layer=0), predictions(exp)
    for own in [[name] for name in names] + [names]:
        expected = margins(np.column_stack([columns[name] for name in own]), y, rows.fold)
        got = result.sel(against=" + ".join(own))
        assert got.baseline_score == pytest.approx(balanced_accuracy_score(y, expected > 0))
        assert got.baseline_auroc == pytest.approx(roc_auc_score(y, expected), abs=1e-3)
        assert got.difference == pytest.approx(result.score - got.baseline_score)
        assert got.auroc_difference == pytest.approx(result.auroc - got.baseline_auroc)
    assert result.baseline == result.baseline_score.max() and result.p_baseline > 0.5
    strong, noise, same = (result.sel(against=name) for name in names)
    assert strong.difference_high < 0 < noise.difference_low
    assert strong.auroc_difference_high < 0 < noise.auroc_difference_low
    # The column is the unit that the probe reads, so pairing cancels most of the noise.
    assert same.difference_low < 0 < same.difference_high
    assert same.difference_high - same.difference_low < 0.6 * (result.high - result.low)

    scores, other = rows.score.to_numpy(), margins(columns["strong"], y, rows.fold)
    draws = np.random.default_rng(1).integers(300, size=(400, 300))
    drawn = [roc_auc_score(y[d], scores[d]) - roc_auc_score(y[d], other[d]) for d in draws]
    width = float(strong.auroc_difference_high - strong.auroc_difference_low)
    assert width == pytest.approx(2**0.5 * 2 * 1.96 * np.std(drawn), rel=0.12)


def test_a_column_of_tokens_is_read_where_the_probe_reads(data):
    exp, columns = data
    tokens = exp.sql("SELECT query_id, run, position FROM tokens ORDER BY ALL").df()
    y = columns["y"]
    values = np.random.default_rng(2).normal(size=(300, 4)) + np.outer(y, [0, 1, 1, 0.3])
    exp.save("mine", tokens.assign(value=values.ravel()))
    for name, options, read in [
        ("last", {}, values[:, -1]),
        ("mean", dict(over="position IN (1, 2)"), values[:, 1:3].mean(1)),
        ("tokens", dict(where="position = 2"), values[:, 2]),
    ]:
        result = exp.probe("y", baseline="mine.value", name=name, **OPTIONS | options)
        expected = roc_auc_score(y, margins(read, y, predictions(exp, probe=name).fold))
        assert result.baseline_auroc.sel(against="mine.value") == pytest.approx(expected, abs=1e-3)
    exp.save("mine", tokens.assign(value=-values.ravel()), replace=True)
    states = exp.info()["results"]
    assert (states["probe_baselines"], states["directions"]) == ("stale", "current")


def test_a_quantity_is_compared_by_r2(data):
    exp, columns = data
    result = exp.probe("strong", baseline="y", **OPTIONS)
    y, folds = columns["strong"], predictions(exp).fold
    line = held_out(lambda x, y, new: np.polyval(np.polyfit(x, y, 1), new), columns["y"], y, folds)
    assert result.baseline == pytest.approx(r2_score(y, line), abs=1e-3)
    assert result.baseline_kind == "y" and "baseline_auroc" not in result


def test_missing_values_leave_rows_out_and_the_table_follows_its_probe(data, cli):
    exp, _ = data
    result = exp.probe("y", baseline="holes", **OPTIONS)
    assert result.n == 280 and "20 rows with no value of 'holes' are left out." in result.notes
    command = ["probe", "e", "y", "--baseline", "holes", "--permutations", "0", "--max-rows", "all"]
    [row] = json.loads(cli(*command, "--db", exp.path.parent, "--format", "json")[1])
    assert list(pd.DataFrame(row["baselines"]).against) == list(result.against.values)
    assert "against" not in exp.probe("y", replace=True, **OPTIONS).dims
    assert "probe_baselines" not in exp.info()["results"]
    for baseline, message in [("word", "needs numbers"), ("y", "own baseline"), ("z", "no column")]:
        with pytest.raises(fcdb.FcdbError, match=message):
            exp.probe("y", baseline=baseline, **OPTIONS)
