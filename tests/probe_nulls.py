"""Simulated states and labels for probes on any column.

Run as a script, this prints each case's false positives in 200 seeded runs.
"""

import numpy as np
import pandas as pd

from fcdb.analysis.probes.baselines import Baseline
from fcdb.analysis.probes.design import Design
from fcdb.analysis.probes.evaluation import evaluate, summarise

N_LAYERS, N_UNITS = 3, 12


def simulate(case, seed, effect=0.0):
    """Return rows, and states (layer, row, unit) that follow the label only by `effect`."""
    rng = np.random.default_rng(seed)

    def states_of(units):
        return rng.normal(size=(N_LAYERS, units.max() + 1, N_UNITS))[:, units]

    def labels_of(units, shares=(0.5, 0.5)):
        if case.endswith("quantity"):
            return rng.normal(size=units.max() + 1)[units]
        return rng.choice(len(shares), units.max() + 1, p=shares)[units]

    query = text = np.arange(90)
    states, label, more = states_of(query), labels_of(query), {}
    if case == "imbalance":
        label = rng.permutation(query < 10).astype(int)
    elif case == "three classes":
        label = labels_of(query, (0.5, 0.3, 0.2))
    elif case == "duplicates":
        text = np.sort(rng.integers(40, size=90))
        states, label = states_of(text), labels_of(text)
    elif "groups" in case:
        more["link_author"] = author = np.sort(rng.choice(20, 90, p=np.arange(5, 25) / 290))
        states = 0.5 * states + states_of(author)
        label = label if case == "mixed groups" else labels_of(author)
    elif "tokens" in case:
        query = text = np.repeat(np.arange(24), rng.integers(3, 16, 24))
        spans = np.cumsum((rng.random(len(query)) < 0.25) | (np.diff(query, prepend=0) > 0))
        states = 0.5 * states_of(np.arange(len(query))) + states_of(query) + states_of(spans)
        label = labels_of(spans if case == "spans of tokens" else query)
    states[1, :, 0] += effect * label
    position = pd.Series(query).groupby(query).cumcount()
    cells = dict(query_id=query, run="text", position=position, label=label, whole=text, **more)
    rows = pd.DataFrame(cells).assign(context=lambda r: r["whole"] * 100 + r["position"])
    return rows, states


def figures(case, seed, method="logistic", effect=0.0, permutations=199):
    rows, states = simulate(case, seed, effect)
    task = "regression" if case.endswith("quantity") else "classification"
    design = Design.of(rows, None, task, of_tokens="tokens" in case, seed=seed)
    labelings = design.labelings(permutations, seed)
    results = [evaluate(layer, design, labelings, method) for layer in states]
    return summarise(results, Baseline("none", 0, np.zeros_like(design.labels)), design)


CASES = [
    *(("plain", method) for method in ("logistic", "ridge", "mass_mean")),
    *((case, "logistic") for case in ("imbalance", "three classes", "duplicates", "groups")),
    *((case, "logistic") for case in ("mixed groups", "tokens of texts", "spans of tokens")),
    *((case, "ridge") for case in ("quantity", "groups with a quantity")),
]

if __name__ == "__main__":
    for case, method in CASES:
        runs = [figures(case, seed, method) for seed in range(200)]
        rate, rows = np.mean([run.p.min() <= 0.05 for run in runs]), pd.concat(runs)
        covered = ((rows.low <= rows.chance) & (rows.chance <= rows.high)).mean()
        print(
            f"{case}, {method}: {rate:.1%} false positives, mean score {rows.score.mean():.3f}, "
            f"chance within {covered:.0%} of intervals",
            flush=True,
        )
