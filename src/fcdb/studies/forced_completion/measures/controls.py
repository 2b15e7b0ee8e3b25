"""The study's two controls: an unrelated forced token, and neutral queries."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import xarray as xr

from fcdb.analysis.lens import token_logit
from fcdb.analysis.statistics import MIN_QUERIES, connected_groups, grouped_t_test
from fcdb.analysis.vectors import cosine, of_run, require
from fcdb.errors import NotApplicableError, UsageError
from fcdb.store.lens import Lens
from fcdb.studies.forced_completion.measures.answers import knowledge, logit_diff
from fcdb.studies.forced_completion.measures.geometry import displacements
from fcdb.studies.forced_completion.measures.labels import (
    answer_tokens,
    independent_groups,
    is_labelled,
    prompt_groups,
    word_pairs,
)

MIN_DEPTH = 0.5
# In standard deviations of the queries' asymmetries.
EQUIVALENCE_MARGIN = 0.2
MAX_IMBALANCE = 0.2
# For each measure: the columns of the correct answer, of the incorrect one, and of the asymmetry.
MEASURES = {
    "lens": ("pull_correct", "pull_incorrect", "asymmetry"),
    "cosine": ("control_cos_correct", "control_cos_incorrect", "cos_asymmetry"),
}


def random_token_control(states: xr.DataArray, lens: Lens) -> xr.Dataset:
    """Each forced answer against the unrelated token, for states at the `answer` readout.

    An answer's pull is its lens logit less the unrelated token's in its own run, minus the same
    difference in the control run. Both asymmetries are positive where the incorrect answer is
    treated more like the unrelated token, and change sign when the labels are swapped. `margin`,
    and `contrast_margin` if there is such a run, are the `logit_diff` before anything is forced.
    """
    if "readout" in states.coords and (states["readout"] != "answer").any():
        raise UsageError("The random-token control needs states at the `answer` readout.")
    control, unrelated = of_run(states, "control"), states["control_token_id"]

    def pull(run: str) -> xr.DataArray:
        def lead(of: xr.DataArray) -> xr.DataArray:
            return token_logit(of, lens, states[f"{run}_token_id"]) - token_logit(
                of, lens, unrelated
            )

        return lead(of_run(states, run)) - lead(control)

    drift = displacements(states, "control")
    pulls = [pull(run) for run in ("correct", "incorrect")]
    cosines = [cosine(displacements(states, run), drift) for run in ("correct", "incorrect")]
    values = (*pulls, pulls[0] - pulls[1], *cosines, cosines[1] - cosines[0])
    measures = dict(zip((*MEASURES["lens"], *MEASURES["cosine"]), values, strict=True))
    for name, run in (("margin", "query"), ("contrast_margin", "contrast")):
        if run in states["run"]:
            measures[name] = logit_diff(of_run(states, run), lens)
    return xr.Dataset(measures)


@dataclass(frozen=True)
class Verdict:
    verdict: str
    """`rejects`, `conforms`, `inconclusive`, `not testable`, or for the lens `descriptive`."""
    asymmetry: float
    low: float
    high: float
    mean_correct: float
    mean_incorrect: float
    n_queries: int
    n_groups: int
    sd: float
    p: float


def control_verdict(
    controls: xr.Dataset, *, measure: str = "cosine", neutral: bool = False
) -> Verdict:
    """Judge the asymmetry, averaged for each query over the later half of the layers.

    The model rejects if the interval lies above zero. It conforms if the interval holds zero and
    lies within 0.2 standard deviations of it. Neither is testable unless `margin`, where `controls`
    has it, shows that the model knows the answers. The lens measure gives no verdict, because it
    subtracts that knowledge. Neutral queries are left out, or judged alone if `neutral`.
    """
    if measure not in MEASURES:
        raise UsageError(f"measure must be {' or '.join(MEASURES)}, not {measure!r}.")
    names = MEASURES[measure]
    require(controls[names[0]], dims=["query", "layer"])
    is_late = controls["depth"].values >= MIN_DEPTH
    if not is_late.any():
        raise UsageError(f"The verdict needs layers at depth {MIN_DEPTH} or more. Select some.")
    chosen = is_labelled(controls["query"]) != neutral
    late = controls[list(names)].isel(layer=is_late, query=chosen).compute()
    per_query = late.where(late[names[2]].notnull()).mean("layer").dropna("query")
    asymmetry = per_query[names[2]]
    if asymmetry.size < MIN_QUERIES:
        raise NotApplicableError(f"it needs at least {MIN_QUERIES} queries")
    test = grouped_t_test(asymmetry, independent_groups(asymmetry))
    mean, low, high, p = (float(test[name]) for name in ("mean", "low", "high", "p"))
    correct, incorrect = (float(per_query[name].mean()) for name in names[:2])
    sd = float(asymmetry.std(ddof=1))
    if measure == "lens":
        verdict = "descriptive"
    elif not _knows_the_answers(controls):
        verdict = "not testable"
    elif low > 0:
        verdict = "rejects"
    elif -EQUIVALENCE_MARGIN * sd <= low and 0 <= high <= EQUIVALENCE_MARGIN * sd:
        verdict = "conforms"
    else:
        verdict = "inconclusive"
    counts = (asymmetry.size, int(test["n"]))
    return Verdict(verdict, mean, low, high, correct, incorrect, *counts, sd, p)


def _knows_the_answers(controls: xr.Dataset) -> bool:
    if "margin" not in controls:
        return True
    deepest = controls.isel(layer=int(controls["depth"].values.argmax()))
    return knowledge(deepest["margin"], deepest.get("contrast_margin")).is_seen


def answer_imbalance(correct_tokens: xr.DataArray, incorrect_tokens: xr.DataArray) -> float:
    """0 if each token is correct as often as incorrect, and 1 if each is only ever one of them.

    >>> answer_imbalance(xr.DataArray([1, 1, 1, 2]), xr.DataArray([2, 2, 2, 1]))
    0.5
    """
    counts = [
        pd.Series(tokens.values).value_counts() for tokens in (correct_tokens, incorrect_tokens)
    ]
    return float(np.abs(counts[0].sub(counts[1], fill_value=0)).sum() / (2 * correct_tokens.size))


def matched_difference(values: xr.DataArray, first: str, second: str) -> dict[str, float]:
    """Return the `mean` of one category less another's, with `low`, `high` and `p`.

    Only queries with the same t+ and the same t− are compared, so the words cancel. The t-test is
    over `n` pairs of words, and pairs that share a prompt count as one.
    """
    tokens = answer_tokens(values)
    pairs, sides = word_pairs(tokens)
    rows = pd.DataFrame({"value": values.values, "category": values["category"].values})
    rows = rows.assign(group=connected_groups(prompt_groups(values), pairs), pair=pairs, side=sides)
    means = rows.groupby(["group", "pair", "side", "category"])["value"].mean().unstack()
    means = means.reindex(columns=[first, second]).dropna()
    if means.empty:
        return dict.fromkeys(("mean", "low", "high", "p"), np.nan) | {"n": 0}
    differences = xr.DataArray((means[first] - means[second]).to_numpy(), dims="query")
    test = grouped_t_test(differences, means.index.get_level_values("group").to_numpy())
    return {str(name): figure.item() for name, figure in test.items()}
