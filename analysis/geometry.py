"""How the correct and incorrect runs part: the paper's M1 and M2."""

import xarray as xr

from fcdb.analysis.vectors import cosine, length, of_run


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
    one's length over the incorrect one's. Both are NaN where either has no length.

    >>> runs = {"run": ["query", "correct", "incorrect"]}
    >>> measures = geometry(xr.DataArray([[1, 1], [3, 1], [1, 2]], runs, ("run", "unit")))
    >>> float(measures.displacement_cos), float(measures.norm_ratio)
    (0.0, 2.0)
    """
    correct, incorrect = displacements(states, "correct"), displacements(states, "incorrect")
    return xr.Dataset(
        {
            "trajectory_cos": trajectory_cos(states),
            "displacement_cos": cosine(correct, incorrect),
            "norm_ratio": length(correct) / length(incorrect),
        }
    )
