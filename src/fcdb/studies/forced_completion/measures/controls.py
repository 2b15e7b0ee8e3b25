"""The study's two controls: an unrelated forced token, and neutral queries."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import xarray as xr

from fcdb.analysis.lens import token_logit
from fcdb.analysis.statistics import MIN_QUERIES, connected_groups, grouped_t_test
from fcdb.analysis.vectors import cosine, require
from fcdb.errors import NotApplicableError, UsageError
from fcdb.store.lens import Lens
from fcdb.studies.forced_completion.measures.answers import knowledge, logit_diff
from fcdb.studies.forced_completion.measures.geometry import displacements, of_run
from fcdb.studies.forced_completion.measures.labels import (
    answer_tokens,
    independent_groups,
    is_labelled,
    prompt_groups,
    word_pairs,
)

MIN_DEPTH = 0.5
# A smaller asymmetry counts as none. The unit is the standard deviation across queries.
EQUIVALENCE_MARGIN = 0.2
MAX_IMBALANCE = 0.2
# For each measure: the columns of the correct answer, of the incorrect one, and of the asymmetry.
MEASURES = {
    "lens": ("pull_correct", "pull_incorrect", "asymmetry"),
    "cosine": ("control_cos_correct", "control_cos_incorrect", "cos_asymmetry"),
}


def random_token_control(states: xr.DataArray, lens: Lens) -> xr.Dataset:
    """Compare each forced answer with a forced token that is unrelated to the question.

    If the model rejects a wrong answer, it should treat that answer more like the unrelated token
    than it treats the right one. Both asymmetries are positive in that case, and change sign if the
    labels are swapped.

    Parameters
    ----------
    states
        States from ``exp.states("answer")``, with the runs `query`, `correct`, `incorrect` and
        `control`.
    lens
        The model's final norm and unembedding, from ``exp.load_lens()``.

    Returns
    -------
    A Dataset with these variables:

    - `pull_correct` and `pull_incorrect`: the answer's logit minus the unrelated token's in the
      answer's own run, minus the same difference in the control run.
    - `asymmetry`: `pull_correct` minus `pull_incorrect`.
    - `control_cos_correct` and `control_cos_incorrect`: the cosine between the answer's
      displacement and the unrelated token's.
    - `cos_asymmetry`: `control_cos_incorrect` minus `control_cos_correct`.
    - `margin`, and `contrast_margin` if there is a contrast run: the `logit_diff` before any answer
      is forced.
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
    """The result of `control_verdict`: the verdict, and the mean asymmetry with its t-test.

    `low` and `high` bound the mean's 95% interval, and `sd` is the standard deviation over queries.
    `mean_correct` and `mean_incorrect` are the means of the two measures that the asymmetry
    compares.
    """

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
    """Decide whether the model rejects wrong answers, or conforms to any forced token.

    The asymmetry is how much more the wrong answer resembles an unrelated forced token than the
    right answer does, so it is positive if the model rejects wrong answers. Each query's asymmetry
    is averaged over the later half of the layers, and the mean is tested with each independent
    group of queries counted once.

    Parameters
    ----------
    controls
        The result of `random_token_control`, with the dimensions `query` and `layer`.
    measure
        Which asymmetry to test. "cosine" is `cos_asymmetry`, which compares the directions in which
        the tokens move the state. "lens" is `asymmetry`, which compares their logits.
    neutral
        Whether to test the neutral queries alone. By default they are left out.

    Returns
    -------
    A record with the `verdict`, the mean `asymmetry`, its 95% interval from `low` to `high`, `p`,
    `sd`, `mean_correct`, `mean_incorrect`, `n_queries` and `n_groups`.

    Notes
    -----
    The verdict is "rejects" if the interval lies above zero, "conforms" if it contains zero and
    lies within 0.2 standard deviations of zero, and otherwise "inconclusive". It is "not testable"
    if `controls` has a `margin` that does not show that the model knows the answers. The lens
    measure subtracts that knowledge, so its verdict is always "descriptive".
    """
    if measure not in MEASURES:
        raise UsageError(f"`--measure` must be {' or '.join(MEASURES)}, not {measure!r}.")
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
    """Return whether the unforced model prefers the correct answers significantly above chance.

    This applies `knowledge` to the deepest layer's `margin`. If `controls` has no `margin`, return
    True.
    """
    if "margin" not in controls:
        return True
    deepest = controls.isel(layer=int(controls["depth"].values.argmax()))
    return knowledge(deepest["margin"], deepest.get("contrast_margin")).is_seen


def answer_imbalance(correct_tokens: xr.DataArray, incorrect_tokens: xr.DataArray) -> float:
    """Measure how strongly the answer words themselves predict the label.

    Parameters
    ----------
    correct_tokens
        The id of the first token of each query's correct answer.
    incorrect_tokens
        The id of the first token of each query's incorrect answer.

    Returns
    -------
    A number from 0, if every token is correct as often as it is incorrect, to 1, if no token is
    ever both.

    Examples
    --------
    >>> answer_imbalance(xr.DataArray([1, 1, 1, 2]), xr.DataArray([2, 2, 2, 1]))
    0.5
    """
    counts = [
        pd.Series(tokens.values).value_counts() for tokens in (correct_tokens, incorrect_tokens)
    ]
    return float(np.abs(counts[0].sub(counts[1], fill_value=0)).sum() / (2 * correct_tokens.size))


def matched_difference(values: xr.DataArray, first: str, second: str) -> dict[str, float]:
    """Return the `mean` of category `first` minus that of `second`, with `low`, `high` and `p`.

    Only queries with the same correct token and the same incorrect token are compared, so the
    effects of the words cancel. The t-test is over `n` pairs of words, where pairs that share a
    prompt count as one.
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
