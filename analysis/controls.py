"""The random-token control: does the model reject a wrong answer, or conform to any token?"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import xarray as xr

from fcdb.analysis.divergence import displacements
from fcdb.analysis.lens import token_logit
from fcdb.analysis.statistics import MIN_QUERIES, bootstrap_mean
from fcdb.analysis.vectors import cosine, of_run, require
from fcdb.errors import NotApplicableError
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


def control_verdict(controls: xr.Dataset, *, measure: str = "lens") -> Verdict:
    """Judge the asymmetry, averaged for each query over the later half of the layers.

    The model rejects if the interval lies above zero. It conforms if both answers' means are
    positive and the interval lies within 20% of their mean. Every query given is used.
    """
    names = MEASURES[measure]
    require(controls[names[0]], dims=["query", "layer"])
    late = controls[list(names)].isel(layer=controls["depth"].values >= MIN_DEPTH).compute()
    per_query = late.where(late[names[2]].notnull()).mean("layer").dropna("query")
    if per_query.sizes["query"] < MIN_QUERIES:
        raise NotApplicableError(f"it needs at least {MIN_QUERIES} queries")
    correct, incorrect = (float(per_query[name].mean()) for name in names[:2])
    interval = bootstrap_mean(per_query[names[2]])
    mean, low, high = (float(interval[name]) for name in ("mean", "low", "high"))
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
