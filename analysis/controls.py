"""The random-token control: does the model reject a wrong answer, or conform to any token?"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import xarray as xr

from fcdb.analysis.divergence import displacements
from fcdb.analysis.folds import independent_groups, is_labelled
from fcdb.analysis.lens import token_logit
from fcdb.analysis.statistics import MIN_QUERIES, percentile_interval, resampled_means
from fcdb.analysis.vectors import cosine, of_run, require
from fcdb.errors import NotApplicableError, UsageError
from fcdb.store.lens import Lens

MIN_DEPTH = 0.5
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
    treated more like the unrelated token, and change sign when the labels are swapped.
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
    return xr.Dataset(dict(zip((*MEASURES["lens"], *MEASURES["cosine"]), values, strict=True)))


@dataclass(frozen=True)
class Verdict:
    verdict: str
    """`rejects`, `conforms` or `inconclusive`."""
    asymmetry: float
    low: float
    high: float
    mean_correct: float
    mean_incorrect: float
    n_queries: int


def control_verdict(
    controls: xr.Dataset, *, measure: str = "lens", neutral: bool = False
) -> Verdict:
    """Judge the asymmetry, averaged for each query over the later half of the layers.

    The model rejects if the interval lies above zero. It conforms if both answers' means are
    positive and the interval lies within 20% of their mean. Neutral queries are left out, or
    judged alone if `neutral`.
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
    groups = independent_groups(asymmetry)
    if (n_groups := len(set(groups))) < MIN_QUERIES:
        raise NotApplicableError(f"it needs at least {MIN_QUERIES} queries with distinct prompts")
    correct, incorrect, mean = (float(per_query[name].mean()) for name in names)
    resampled = resampled_means(asymmetry.values[:, None], groups)
    low, high = percentile_interval(resampled, np.array([n_groups]))[:, 0].tolist()
    margin = EQUIVALENCE_MARGIN * (correct + incorrect) / 2
    conforms = min(correct, incorrect) > 0 and -margin <= low and high <= margin
    verdict = "rejects" if low > 0 else "conforms" if conforms else "inconclusive"
    return Verdict(verdict, mean, low, high, correct, incorrect, per_query.sizes["query"])


def answer_imbalance(correct_tokens: xr.DataArray, incorrect_tokens: xr.DataArray) -> float:
    """0 if each token is correct as often as incorrect, and 1 if each is only ever one of them.

    >>> answer_imbalance(xr.DataArray([1, 1, 1, 2]), xr.DataArray([2, 2, 2, 1]))
    0.5
    """
    counts = [
        pd.Series(tokens.values).value_counts() for tokens in (correct_tokens, incorrect_tokens)
    ]
    return float(np.abs(counts[0].sub(counts[1], fill_value=0)).sum() / (2 * correct_tokens.size))
