"""Tests, intervals and verdicts, against scipy and on known data."""

import numpy as np
import pytest
import xarray as xr
from scipy import stats
from synthetic import make_states

from fcdb import analysis


def noise(n, layers, seed=0):
    values = np.random.default_rng(seed).normal(size=(n, layers))
    depth = ("layer", np.linspace(0, 1, layers))
    return xr.DataArray(values, {"layer": np.arange(layers), "depth": depth}, ("query", "layer"))


def test_tests_match_scipy_with_ties_and_undefined_values():
    first, second = (noise(40, 4, seed).round(1) + 0.3 * seed for seed in (0, 1))
    first[:7, 2] = np.nan
    unpaired = analysis.mann_whitney(first.chunk(query=13), second[:25])
    paired, shifted = analysis.wilcoxon(first - second), analysis.t_test(first, against=0.5)
    for layer in range(4):
        kept = first[:, layer].notnull().values
        x, y = first.values[kept, layer], second.values[:, layer]
        for got, expected in (
            (unpaired, stats.mannwhitneyu(x, y[:25])),
            (paired, stats.wilcoxon(x, y[kept])),
            (shifted, stats.ttest_1samp(x, 0.5)),
        ):
            np.testing.assert_allclose([got.statistic[layer], got.p[layer]], expected[:2])
            assert got.n1[layer] == len(x)
        signs = np.sign(x[:, None] - y[:25])
        assert unpaired.rank_biserial[layer] == pytest.approx(signs.mean())
        assert unpaired.superiority[layer] == pytest.approx(
            (signs > 0).mean() + (signs == 0).mean() / 2
        )
        differences = (x - y[kept])[x != y[kept]]
        ranks = stats.rankdata(abs(differences))
        assert paired.rank_biserial[layer] == pytest.approx(
            ranks @ np.sign(differences) / ranks.sum()
        )


def test_constant_or_few_values_give_no_p_value():
    for values in (noise(30, 1) * 0, noise(3, 1)):
        outcomes = (
            analysis.mann_whitney(values, values),
            analysis.wilcoxon(values),
            analysis.t_test(values, against=0.5),
        )
        assert all(outcome.p.isnull() for outcome in outcomes)


def test_corrections_count_only_defined_p_values():
    result = analysis.corrected(xr.DataArray([0.01, np.nan, 0.04, 0.03, 0.5], dims="layer"))
    np.testing.assert_allclose(result.p_fdr, [0.04, np.nan, 0.16 / 3, 0.16 / 3, 0.5])
    np.testing.assert_allclose(result.p_fwer, [0.04, np.nan, 0.16, 0.12, 1])


@pytest.mark.slow
def test_the_false_discovery_rate_is_held_and_a_planted_layer_is_found():
    values = np.random.default_rng(0).normal(size=(2, 30, 200, 10))
    first, second = (xr.DataArray(v, dims=("query", "trial", "layer")) for v in values)
    p = analysis.mann_whitney(first, second).p
    assert (p < 0.05).any("layer").mean() > 0.3
    assert (analysis.corrected(p).p_fdr < 0.05).any("layer").mean() < 0.08
    first[..., 4] += 1.5
    assert (
        analysis.corrected(analysis.mann_whitney(first, second).p).p_fdr[:, 4] < 0.05
    ).mean() > 0.95


def test_the_bootstrap_matches_scipys_and_counts_undefined_values():
    values = np.exp(noise(400, 2))
    values[:100, 1] = np.nan
    result = analysis.bootstrap_mean(values.chunk(query=77))
    for layer in range(2):
        x = values[:, layer].dropna("query").values
        expected = stats.bootstrap([x], np.mean, method="percentile", rng=0).confidence_interval
        got = result.sel(layer=layer)
        np.testing.assert_allclose([got.low, got.high], expected, atol=0.15 * stats.sem(x))
        np.testing.assert_allclose([got["mean"], got.sd], [x.mean(), x.std(ddof=1)])
        assert (got.n, got.n_undefined) == (len(x), 400 - len(x))


@pytest.mark.parametrize("n", [6, 12, 100])
def test_intervals_cover_the_true_mean(n):
    result = analysis.bootstrap_mean(noise(n, 1500))
    assert 0.925 < ((result.low < 0) & (result.high > 0)).mean() < 0.97


def cosines(correct, incorrect, **coords):
    values = {
        "control_cos_correct": correct,
        "control_cos_incorrect": incorrect,
        "cos_asymmetry": incorrect - correct,
    }
    return xr.Dataset(values, make_states(correct.sizes["query"], **coords)["query"].coords)


@pytest.mark.parametrize(
    ("n", "shift", "verdict"),
    [(50, 1, "rejects"), (400, 0, "conforms"), (50, 0, "inconclusive"), (400, -1, "inconclusive")],
)
def test_verdicts_follow_the_rule(n, shift, verdict):
    gaps = noise(n, 5, 1)
    values = cosines(noise(n, 5), noise(n, 5) + gaps - gaps.mean("query") + shift)
    values["cos_asymmetry"][:, :2] = 100  # Early layers do not count.
    result = analysis.control_verdict(values)
    late = values.cos_asymmetry.values[:, 2:].mean(axis=1)
    assert result.verdict == verdict
    expected = stats.ttest_1samp(late, 0).confidence_interval()
    np.testing.assert_allclose([result.low, result.high], expected)


@pytest.mark.parametrize(("margin", "verdict"), [(2, "rejects"), (0, "not testable")])
def test_a_verdict_needs_a_model_that_knows_the_answers(margin, verdict):
    values = cosines(noise(50, 5), noise(50, 5, 1) + 1).assign(margin=noise(50, 5, 2) + margin)
    assert analysis.control_verdict(values).verdict == verdict


@pytest.mark.slow
@pytest.mark.parametrize("n", [8, 100])
def test_shuffled_labels_reject_no_more_often_than_chance(n):
    correct, incorrect = 4 + noise(n, 3, 1), 7 + 3 * noise(n, 3, 0)
    assert analysis.control_verdict(cosines(correct, incorrect)).verdict == "rejects"
    coins = xr.DataArray(np.random.default_rng(0).random((100, n)) < 0.5, dims=("trial", "query"))
    shuffled = cosines(correct.where(coins, incorrect), incorrect.where(coins, correct))
    verdicts = [analysis.control_verdict(shuffled.isel(trial=t)).verdict for t in range(100)]
    assert verdicts.count("rejects") <= 6  # Chance is 2.5.


def test_a_grouped_test_is_a_t_test_of_the_groups_means():
    values, groups = noise(30, 1) + 0.3, np.arange(30) ** 2 // 100
    result = analysis.grouped_t_test(values, np.unique(groups, return_inverse=True)[1])
    means = [values.values[groups == group].mean() for group in np.unique(groups)]
    assert result.p.item() == pytest.approx(stats.ttest_1samp(means, 0).pvalue)
