"""Summaries of patches, against pandas and scipy, and on planted effects."""

import numpy as np
import pytest
import xarray as xr
from scipy import stats

import fcdb
from fcdb import analysis

pytestmark = pytest.mark.slow


def noise(seed, n=80, cells=1):
    return xr.DataArray(np.random.default_rng(seed).normal(size=(n, cells)), dims=("query", "cell"))


def test_the_ratio_of_means_matches_scipys_bootstrap_and_is_not_clipped():
    gap = 2 + noise(0, 300)
    effect = 1.4 * gap + noise(1, 300)
    result = analysis.ratio_of_means(effect, gap).isel(cell=0)
    data = (effect.values[:, 0], gap.values[:, 0])
    expected = stats.bootstrap(
        data,
        lambda e, g, axis: e.mean(axis) / g.mean(axis),
        paired=True,
        method="percentile",
        rng=0,
    )
    assert result.recovery == pytest.approx(data[0].mean() / data[1].mean())
    np.testing.assert_allclose([result.low, result.high], expected.confidence_interval, atol=0.005)


def test_a_gap_that_may_be_zero_gives_no_ratio():
    gap = noise(0) - noise(0).mean() + 0.05
    assert analysis.ratio_of_means(noise(1), gap).to_dataarray().isnull().all()


def test_only_a_site_that_depends_on_the_direction_is_found():
    gap = 3 + noise(0).isel(cell=0)
    forward, reverse = 0.9 * gap + noise(1, cells=40), -0.9 * gap + noise(2, cells=40)
    forward[:, 7] += 1
    forward[:, 8], reverse[:, 8] = gap + 1e-7, -gap  # Rounding, however consistent.
    result = analysis.direction_difference(forward, reverse, gap)
    assert np.flatnonzero(analysis.corrected(result.p, across="cell").p_fdr < 0.05).tolist() == [7]
    np.testing.assert_allclose(result.forward - result.backward, result.difference, atol=1e-9)


@pytest.fixture(scope="module")
def exp(tmp_path_factory, llama_folder):
    experiment = fcdb.open(tmp_path_factory.mktemp("patched")).ingest(
        llama_folder, limit=150, template="raw"
    )
    experiment.patch("residual", readout="answer", where="ordinal < 9")
    experiment.patch("mlp", where="ordinal < 20")
    experiment.patch("mlp")
    return experiment


@pytest.fixture(scope="module")
def rows(exp):
    frame = exp.sql(
        """from patching join queries using (query_id)
           where sweep = 'mlp' and metric = 'logit_diff' order by query_id"""
    ).df()
    return frame.assign(effect=frame.patched - frame.target, gap=frame.source - frame.target)


def test_table6_by_band_and_category(exp, rows):
    table = exp.saved("table6").df()
    assert set(table.sweep) == {"mlp"}  # The self-test is no finding.
    table, forward = table.query("metric == 'logit_diff' and not reverse"), rows[~rows.reverse]
    assert len(table) == 4 + 3 and table.recovery.notna().any()
    for row in table.itertuples():
        chosen = forward[forward.category == row.category] if row.category != "all" else forward
        if row.band != "all":
            chosen = chosen[chosen.layer == ["early", "mid", "late"].index(row.band)]
        np.testing.assert_allclose(
            [row.ratio_mean, row.ratio_sd], chosen.recovery.agg(["mean", "std"])
        )
        assert row.n == chosen.query_id.nunique()
        gaps = chosen.groupby("query_id").gap.mean()
        is_clear = abs(gaps.mean()) / gaps.sem()
        assert is_clear > 1.7 or np.isnan(row.recovery)
        if is_clear > 2.5:
            assert row.low < row.recovery == pytest.approx(chosen.effect.mean() / chosen.gap.mean())


def test_the_two_directions_are_compared_on_independent_groups(exp, rows):
    rows, labels = rows[rows.category != "neutral"], exp.states(where="category <> 'neutral'")
    groups = dict(zip(labels["query"].values, analysis.independent_groups(labels), strict=True))
    assert len(set(groups.values())) < 0.6 * len(groups)
    effects = rows.groupby(["layer", "reverse", rows.query_id.map(groups)]).effect.mean()
    expected = [
        stats.ttest_rel(effects[layer, False], -effects[layer, True]).pvalue for layer in range(3)
    ]
    tests = exp.sql("from patch_tests order by layer").df()
    np.testing.assert_allclose(tests.p, expected)
    np.testing.assert_allclose(tests.p_fdr, stats.false_discovery_control(expected))
    assert exp.saved("patch_sites").df().layer.tolist() == tests.layer[tests.p_fdr < 0.05].tolist()
