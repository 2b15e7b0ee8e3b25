"""The geometry of the correct and incorrect runs' states: the paper's measures M1 and M2."""

import numpy as np
import xarray as xr

from fcdb.analysis.vectors import cosine, length, require


def trajectory_cos(states: xr.DataArray) -> xr.DataArray:
    """Compute the cosine between the states of the correct and incorrect runs (the paper's M1).

    Parameters
    ----------
    states
        States from ``exp.states()``, with the dimension `unit` and the runs `correct` and
        `incorrect`.

    Returns
    -------
    The cosines, with the dimensions of `states` other than `run` and `unit`. The cosine of a zero
    vector is NaN.

    Examples
    --------
    >>> runs = {"run": ["correct", "incorrect"]}
    >>> float(trajectory_cos(xr.DataArray([[3, 4], [3, 0]], runs, ("run", "unit"))))
    0.6
    """
    return cosine(of_run(states, "correct"), of_run(states, "incorrect")).rename("trajectory_cos")


def displacements(states: xr.DataArray, run: str) -> xr.DataArray:
    """Compute how far a run's states have moved from the state before the answer.

    Parameters
    ----------
    states
        States from ``exp.states()``. They must include the run `query`, whose state is that of the
        last token of the prompt, before any answer is forced.
    run
        The run whose displacement is wanted, such as "correct".

    Returns
    -------
    The states of `run` minus those of `query`, in float64.
    """
    return of_run(states, run) - of_run(states, "query")


def geometry(states: xr.DataArray) -> xr.Dataset:
    """Compare the directions and lengths of the two answers' displacements (the paper's M1 and M2).

    A displacement is a run's state minus the state of the `query` run.

    Parameters
    ----------
    states
        States from ``exp.states()``, with the runs `query`, `correct` and `incorrect`.

    Returns
    -------
    A Dataset with these variables:

    - `trajectory_cos`: the cosine between the correct and incorrect states.
    - `norm_correct` and `norm_incorrect`: the lengths of the two displacements.
    - `displacement_cos`: the cosine between the displacements.
    - `norm_ratio`: the correct displacement's length divided by the incorrect one's.
    - `radial` and `angular`: the parts of the squared distance between the displacements that come
      from their lengths and from their angle.

    The last four are NaN where either displacement has length zero.

    Examples
    --------
    >>> runs = {"run": ["query", "correct", "incorrect"]}
    >>> measures = geometry(xr.DataArray([[1, 1], [3, 1], [1, 2]], runs, ("run", "unit")))
    >>> [float(measures[name]) for name in ("displacement_cos", "norm_ratio", "radial", "angular")]
    [0.0, 2.0, 1.0, 4.0]
    """
    *forced, stem = (of_run(states, run) for run in ("correct", "incorrect", "query"))
    correct, incorrect = (run - stem for run in forced)
    norms, cos = (length(correct), length(incorrect)), cosine(correct, incorrect)
    correct_norm, incorrect_norm = (norm.where(cos.notnull()) for norm in norms)
    return xr.Dataset(
        {
            "trajectory_cos": cosine(*forced),
            "displacement_cos": cos,
            "norm_ratio": correct_norm / incorrect_norm,
            "norm_correct": norms[0],
            "norm_incorrect": norms[1],
            "radial": (correct_norm - incorrect_norm) ** 2,
            "angular": 2 * correct_norm * incorrect_norm * (1 - cos),
        }
    )


def own_answer_geometry(
    own: xr.DataArray, forced: xr.DataArray, is_right: xr.DataArray
) -> xr.Dataset:
    """Compare the states at a model's `own` answers with those at the `forced` answers.

    `is_right` says whether each own answer is correct. Every displacement is measured from the
    state of the `query` run. In the result, `cos_correct` and `cos_incorrect` are the cosines of
    the own displacement with the two forced ones, and `forced_cos` is the cosine between those two.
    `norm_ratio` is the own displacement's length divided by that of the same answer when forced.
    """
    own_displacement = own.astype(np.float64) - of_run(forced, "query")
    correct, incorrect = (displacements(forced, run) for run in ("correct", "incorrect"))
    same_answer = length(correct).where(is_right, length(incorrect))
    return xr.Dataset(
        {
            "cos_correct": cosine(own_displacement, correct),
            "cos_incorrect": cosine(own_displacement, incorrect),
            "forced_cos": cosine(correct, incorrect),
            "norm_ratio": length(own_displacement) / same_answer.where(same_answer > 0),
        }
    )


def isometry_tolerance(norm_ratio: xr.DataArray) -> xr.DataArray:
    """Compute the paper's δ: how far the mean ratio of displacement lengths ever is from 1.

    Parameters
    ----------
    norm_ratio
        The variable `norm_ratio` of `geometry`, with the dimensions `query` and `layer`.

    Returns
    -------
    The largest value over layers of ``abs(mean over queries - 1)``.

    Examples
    --------
    >>> float(isometry_tolerance(xr.DataArray([[1.5, 0.5], [1.0, 0.5]], dims=("query", "layer"))))
    0.5
    """
    require(norm_ratio, dims=["query", "layer"])
    return abs(norm_ratio.mean("query") - 1).max("layer").rename("delta")


def of_run(states: xr.DataArray, run: str) -> xr.DataArray:
    """Return the states of one run in float64, without the `run` dimension."""
    require(states, dims=["unit"], runs=[run])
    return states.sel(run=run, drop=True).astype(np.float64)
