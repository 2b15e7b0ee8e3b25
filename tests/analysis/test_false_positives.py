"""A few trials of `simulations`, and the grouping and netting that its rates depend on."""

import numpy as np
import pytest
import simulations
import xarray as xr
from scipy import stats
from synthetic import balanced_words, make_states

from fcdb import analysis
from fcdb.studies.forced_completion.measures import answers, transfer

pytestmark = pytest.mark.slow

QUICK = simulations.OF_PAIRS
# Deep against neutral needs several pairs of words that recur.
UNDERPOWERED = {
    "yes/no, 80% skewed": {"deep_neutral", "corridor", "planned"},
    "grouped paraphrases": {"deep_neutral"},
}
PAIRED_DESIGNS = [name for name in simulations.DESIGNS if "statements" not in name]


@pytest.mark.parametrize("design", PAIRED_DESIGNS)
def test_words_alone_rarely_fire_a_test(design):
    # At a true 5%, more than 4 of 24 has a chance of 0.6%.
    assert max(simulations.rates(design, 24, tests=QUICK).values()) <= 4 / 24


@pytest.mark.parametrize(
    "design", ["yes/no, 80% skewed", "8 recurring words", "grouped statements"]
)
def test_words_or_groups_alone_rarely_pass_for_a_probes_finding(design):
    assert max(simulations.rates(design, 15, tests=[simulations.probe_tests]).values()) <= 3 / 15


def test_a_transferred_probe_gains_nothing_from_a_baseline_below_chance():
    # At a true 5%, more than 7 of 60 has a chance of 1%.
    rates = simulations.rates("long-tailed words", 60, tests=[simulations.cross_transfer])
    assert rates["lead"] <= 7 / 60


@pytest.mark.parametrize(
    "design",
    ["balanced words", "yes/no, 80% skewed", "grouped paraphrases", "statements, 80% skewed"],
)
def test_every_test_finds_a_planted_effect(design):
    found = simulations.fires(design, seed=0, size=2.0)
    assert {name for name in found if not found[name]} <= UNDERPOWERED.get(design, set())


def test_a_direction_that_all_domains_share_rarely_passes_for_a_corridor():
    rates = simulations.rates("balanced words", 12, tests=[simulations.corridor_tests])
    assert max(rates.values()) <= 2 / 12


@pytest.mark.parametrize(
    ("names", "expected"),
    [("financial medical transport", ("financial", "medical")), ("x y z", ("y", "z"))],
)
def test_the_papers_pair_is_tested_where_it_exists_and_otherwise_the_clearest(names, expected):
    states = simulations.with_a_corridor(make_states(120, 1, 16), 2.0).isel(layer=0)
    renamed = dict(zip("cab", names.split(), strict=True))
    states = states.assign_coords(domain=("query", [renamed[d] for d in states.domain.values]))
    pairs = transfer.corridors(transfer.domain_scores(states, transfer.corridor_folds(states)))
    row = transfer.tested_corridor(pairs)
    assert (row.first_domain, row.second_domain) == expected and (row.low > 0) != row.planned
    error = abs(row.gap) / stats.t.isf(row.p / 2, 119)
    n_choices = 1 if row.planned else 3
    assert row.high - row.gap == pytest.approx(error * stats.t.isf(0.025 / n_choices, 119))


def test_a_lead_lasts_only_from_the_layer_after_its_last_lapse():
    by_layer = make_states(30, layers=4).isel(run=0, unit=0, drop=True)
    curve = answers.knowledge_curve(0 * by_layer + [1, -1, 1, 1])
    assert curve.share.tolist() == [1, 0, 1, 1] and curve.lasting.tolist() == [0, 0, 1, 1]


def test_twins_are_one_group_and_so_is_a_words_surplus():
    twins = make_states(8, **balanced_words(8, 2))
    assert analysis.independent_groups(twins).tolist() == [0, 0, 1, 1, 2, 2, 3, 3]
    recurring = make_states(9, correct_token_id=100 + np.arange(9) % 3)
    assert analysis.independent_groups(recurring).tolist() == [0, 1, 2] * 3
    assert analysis.independent_groups(make_states(9)).tolist() == list(range(9))


def margins(values, **coords):
    return xr.DataArray(values, make_states(len(values), **coords)["query"].coords)


def test_knowledge_is_net_of_the_taste_for_words():
    words = balanced_words(40, 4)
    taste = np.where(words["correct_token_id"] % 2, 5.0, -5.0)
    knows = analysis.knowledge(margins(taste + 1, **words))
    assert knows.is_seen and (knows.share, knows.n_groups) == (1, 20)
    np.testing.assert_allclose(knows.by_query.net_margin, 1)
    assert not analysis.knowledge(margins(taste - 1, **words)).is_seen


def test_a_contrast_prompt_shows_a_taste_for_the_correct_words():
    liked = margins(np.full(30, 3.0))
    assert analysis.knowledge(liked).is_seen
    assert not analysis.knowledge(liked, liked).is_seen
    assert analysis.knowledge(liked, liked - 1).is_seen
