"""The geometry of the correct and incorrect runs' states: the paper's M1 and M2."""

import numpy as np
import xarray as xr

from fcdb.analysis.vectors import cosine, length, of_run, require


def trajectory_cos(states: xr.DataArray) -> xr.DataArray:
    """The cosine between the correct and incorrect runs' states (M1).

    >>> runs = {"run": ["correct", "incorrect"]}
    >>> float(trajectory_cos(xr.DataArray([[3, 4], [3, 0]], runs, ("run", "unit"))))
    0.6
    """
    return cosine(of_run(states, "correct"), of_run(states, "incorrect")).rename("trajectory_cos")


def displacements(states: xr.DataArray, run: str) -> xr.DataArray:
    """A run's states less those of the stem's last token."""
    return of_run(states, run) - of_run(states, "query")


def geometry(states: xr.DataArray) -> xr.Dataset:
    """M1 and M2, for states with the runs `query`, `correct` and `incorrect`.

    `displacement_cos` is the cosine between the two displacements, and `norm_ratio` is the correct
    one's length over the incorrect one's. `radial` and `angular` sum to their squared distance.
    These four are NaN where either displacement has no length.

    >>> runs = {"run": ["query", "correct", "incorrect"]}
    >>> measures = geometry(xr.DataArray([[1, 1], [3, 1], [1, 2]], runs, ("run", "unit")))
    >>> [float(measures[name]) for name in ("displacement_cos", "norm_ratio", "radial", "angular")]
    [0.0, 2.0, 1.0, 4.0]
    """
    *forced, stem = (of_run(states, run) for run in ("correct", "incorrect", "query"))
    correct, incorrect = (run - stem for run in forced)
    norms, cos = (length(correct), length(incorrect)), cosine(correct, incorrect)
    plus, minus = (norm.where(cos.notnull()) for norm in norms)
    return xr.Dataset(
        {
            "trajectory_cos": cosine(*forced),
            "displacement_cos": cos,
            "norm_ratio": plus / minus,
            "norm_correct": norms[0],
            "norm_incorrect": norms[1],
            "radial": (plus - minus) ** 2,
            "angular": 2 * plus * minus * (1 - cos),
        }
    )


def own_answer_geometry(
    own: xr.DataArray, forced: xr.DataArray, is_right: xr.DataArray
) -> xr.Dataset:
    """Compare the states at a model's own answers with the `forced` runs on the same stems.

    All three displacements start at the stem's last token. `cos_correct` and `cos_incorrect` are
    the own one's cosines with the forced two, and `forced_cos` is theirs with each other.
    `norm_ratio` is its length over that of the forced run with the same answer.
    """
    moved = own.astype(np.float64) - of_run(forced, "query")
    correct, incorrect = (displacements(forced, run) for run in ("correct", "incorrect"))
    same_answer = length(correct).where(is_right, length(incorrect))
    return xr.Dataset(
        {
            "cos_correct": cosine(moved, correct),
            "cos_incorrect": cosine(moved, incorrect),
            "forced_cos": cosine(correct, incorrect),
            "norm_ratio": length(moved) / same_answer.where(same_answer > 0),
        }
    )


def isometry_tolerance(norm_ratio: xr.DataArray) -> xr.DataArray:
    """The paper's δ: the largest distance from 1, over layers, of the mean norm ratio.

    >>> float(isometry_tolerance(xr.DataArray([[1.5, 0.5], [1.0, 0.5]], dims=("query", "layer"))))
    0.5
    """
    require(norm_ratio, dims=["query", "layer"])
    return abs(norm_ratio.mean("query") - 1).max("layer").rename("delta")
