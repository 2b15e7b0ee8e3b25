"""How often each test behind a verdict fires, when only words have effects and with a real one.

`python tests/simulations.py 200` prints the table in docs/study/statistics.md.
"""

import sys

import numpy as np
import xarray as xr
from synthetic import make_states

from fcdb import analysis
from fcdb.analysis.statistics import auroc_interval
from fcdb.errors import NotApplicableError
from fcdb.studies.forced_completion.measures import answers, baselines, controls, probes
from fcdb.studies.forced_completion.measures import transfer as corridors
from fcdb.studies.forced_completion.measures.labels import answer_tokens, has_one_run, row_labels

N, UNITS, LAYERS = 120, 16, 2
ROWS = np.arange(N)


def pairs_of_words(rng, n_pairs, share):
    """In each pair, one word is right in `share` of the queries."""
    pair = rng.permutation(ROWS) % n_pairs
    is_other = np.argsort(np.lexsort((rng.random(N), pair))) % (N // n_pairs) >= share * N / n_pairs
    return {"correct_token_id": 2 * pair + is_other, "incorrect_token_id": 2 * pair + ~is_other}


def recurring(rng, n_words):
    return {"correct_token_id": rng.permutation(ROWS) % n_words, "incorrect_token_id": N + ROWS}


def long_tailed(rng):
    """As in CounterFact: both answers come from one Zipf distribution."""
    odds = 1 / np.arange(1, 81)
    words = np.array([rng.choice(80, 2, replace=False, p=odds / odds.sum()) for _ in ROWS])
    return {"correct_token_id": words[:, 0], "incorrect_token_id": words[:, 1]}


def paraphrases():
    group = ROWS // 5
    return {"query_group": group, "domain": np.array([*"abc"])[group % 3]}


def grouped_statements(rng):
    return paraphrases() | {"label": (rng.permutation(24) < 15)[ROWS // 5], "word": ROWS}


def statements_with_a_telltale_word(rng):
    """Each ends in one of two words, and that word gives its label in 80% of them."""
    label = rng.permutation(N) < N / 2
    return {"label": label, "word": (label ^ (rng.random(N) < 0.2)).astype(int)}


DESIGNS = {
    "no signal": lambda rng: {},
    "balanced words": lambda rng: pairs_of_words(rng, 10, 0.5),
    "yes/no, 80% skewed": lambda rng: pairs_of_words(rng, 1, 0.8),
    "12 pairs, 80% skewed": lambda rng: pairs_of_words(rng, 12, 0.8),
    "3 recurring words": lambda rng: recurring(rng, 3),
    "8 recurring words": lambda rng: recurring(rng, 8),
    "long-tailed words": long_tailed,
    "grouped paraphrases": lambda rng: paraphrases(),
    "grouped statements": grouped_statements,
    "statements, 80% skewed": statements_with_a_telltale_word,
}


def word_only_states(design, seed):
    """Each run's state is its word's vector, its group's and noise. Truth adds nothing."""
    rng = np.random.default_rng(seed)
    states = make_states(N, LAYERS, UNITS, seed=seed + 10**6, **DESIGNS[design](rng))
    if has_one_run(states):
        states = states.isel(run=[0]).assign_coords(run=["statement"])
    if design != "no signal":
        states = 0.5 * states + rng.normal(size=(2 * N, LAYERS, UNITS))[words_of(states)]
    if "query_group" in states.coords:
        states = 0.5 * states + rng.normal(size=states.shape)[states.query_group]
    return states


def words_of(states):
    return states.word.values[:, None] if has_one_run(states) else answer_tokens(states)


def word_scores(states, folds):
    return baselines.bag_of_words(folds.copy(data=words_of(states).astype(str)), folds=folds).score


def planted(states, size, by_domain=False):
    """Move the correct rows apart from the others, along unit 0 or one unit for each domain."""
    signs = np.where(row_labels(states), size, -size).reshape(N, -1)
    units = np.unique(states.domain, return_inverse=True)[1] if by_domain else np.zeros(N, int)
    return states + (signs[..., None] * np.eye(UNITS)[units, None])[:, :, None]


def lead(states):
    """A measure that changes sign when a query's labels are swapped: (query, layer)."""
    first = states.isel(unit=0, drop=True)
    return first.sel(run="correct", drop=True) - first.sel(run="incorrect", drop=True)


def knowledge(states):
    return analysis.knowledge(lead(states).isel(layer=0)).is_seen


def rejection(states):
    gap = lead(states)
    names = ("control_cos_correct", "control_cos_incorrect", "cos_asymmetry")
    controls = xr.Dataset(dict(zip(names, (0 * gap, gap, gap), strict=True)))
    return analysis.control_verdict(controls).verdict == "rejects"


def attention(states):
    gap = lead(states).mean("layer")
    return bool(analysis.grouped_t_test(gap, analysis.independent_groups(gap)).low > 0)


def patching(states):
    difference, gap = lead(states), xr.ones_like(states["query"], float)
    groups = analysis.independent_groups(states)
    p = analysis.direction_difference(gap + difference, -gap + 0 * difference, gap, groups=groups).p
    return bool((analysis.corrected(p).p_fdr < 0.05).any())


def probe_tests(states):
    """Whether the peak beats the label swaps, and whether it beats the baseline too."""
    folds = analysis.make_folds(states)
    result = probes.probe_with_swaps(states, folds, probes.swapped_labels(states, folds))
    rivals = [word_scores(states, folds)]
    null = analysis.null_band(result.swaps)
    null = null.assign(baselines.lead_over_baselines(result.score, rivals, folds=folds))
    peak = null.isel(layer=int(null.accuracy.values.argmax()))
    beats_swaps = bool(peak.p_fwer <= 0.05)
    return beats_swaps, beats_swaps and bool(peak.p_baseline <= 0.05)


def transfer(states):
    return bool(analysis.transfer(states.isel(layer=0)).low > 0)


def cross_transfer(states):
    """Whether a fixed direction, unit 0, beats the words, and has its interval above 0.5 too."""
    folds = analysis.make_folds(states)
    probe, chance, words = (
        baselines.Ranking(np.ravel(scores), np.ravel(numbers))
        for scores, numbers in (
            (states.isel(layer=0, unit=0), 0 * folds),
            (0 * folds, 0 * folds),
            (word_scores(states, folds), folds),
        )
    )
    beats_words = baselines.ranking_lead_p(probe, [chance, words], states["query"]) <= 0.05
    groups = analysis.independent_groups(states).repeat(len(probe.scores) // N)
    is_seen = beats_words and auroc_interval(probe.scores, row_labels(states), groups)["low"] > 0.5
    return beats_words, is_seen


def query_lens(states):
    """Whether the first of two layers starts a lasting lead, when the last is always right."""
    margins = lead(states)
    margins[:, -1] = 1
    return bool(answers.knowledge_curve(margins).lasting[0])


def corridor_tests(states):
    """Whether any pair of domains leads the others, and whether `a` and `b` would if planned."""
    try:
        folds = corridors.corridor_folds(states)
    except NotApplicableError:  # A domain of few groups can lack a label.
        return False, False
    pairs = corridors.corridors(corridors.domain_scores(states.isel(layer=0), folds))
    return bool((pairs.low > 0).any()), bool(pairs.p[0] < 0.05 and pairs.gap[0] > 0)


def with_a_corridor(states, size):
    """All domains share a small effect. One of `size` is along one unit in `a` and `b` only."""
    merged = planted(states, 0.5).assign_coords(domain=("query", states.domain.values == "c"))
    return planted(merged, size, by_domain=True).assign_coords(domain=states.domain)


def deep_neutral(states, size):
    """Words and groups lean to one category. The effect adds `size` to each deep query."""
    values = states.isel(layer=0, unit=1, drop=True).sum("run")
    shared = states.query_group if "query_group" in states.coords else states.correct_token_id
    rng = np.random.default_rng(abs(int(values[0] * 1e6)))
    is_deep = rng.random(N) < np.where(shared % 2, 0.8, 0.3)
    values = values.assign_coords(category=("query", np.where(is_deep, "deep", "neutral")))
    return controls.matched_difference(values + size * is_deep, "deep", "neutral")["p"] < 0.05


OF_PAIRS = (knowledge, query_lens, rejection, attention, patching, deep_neutral)


def fires(design, seed, size=0.0, tests=None):
    """Which tests fire on one simulated set, with an effect of `size` for each correct row."""
    states = word_only_states(design, seed)
    shared, found = planted(states, size), {}
    for test in tests or (*OF_PAIRS, probe_tests, transfer, corridor_tests, cross_transfer):
        if test is probe_tests:
            found["swaps"], found["probe"] = probe_tests(shared)
        elif test is cross_transfer:
            found["lead"], found["cross_transfer"] = cross_transfer(shared)
        elif test is corridor_tests:
            found["corridor"], found["planned"] = corridor_tests(with_a_corridor(states, size))
        elif test in OF_PAIRS and has_one_run(states):
            continue
        elif test is deep_neutral:
            found["deep_neutral"] = deep_neutral(states, size)
        else:
            found[test.__name__] = test(planted(states, size, True) if test is transfer else shared)
    return found


def rates(design, n_trials, size=0.0, tests=None):
    trials = [fires(design, seed, size, tests) for seed in range(n_trials)]
    return {name: np.mean([trial[name] for trial in trials]) for name in trials[0]}


if __name__ == "__main__":
    n_trials, names = int(sys.argv[1]), list(fires("no signal", 0))
    print("| Set |", " | ".join(names), "|\n|---" + "|---" * len(names) + "|")
    for design in sys.argv[2:] or DESIGNS:
        null, real = rates(design, n_trials), rates(design, n_trials // 4, size=2.0)
        cells = [f"{100 * null[n]:g} / {100 * real[n]:.0f}" if n in null else "" for n in names]
        print("|", design, "|", " | ".join(cells), "|", flush=True)
