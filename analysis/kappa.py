"""Which answer the lens prefers at each layer: the paper's M4."""

import xarray as xr
from scipy.special import expit

from fcdb.analysis.lens import token_logit
from fcdb.analysis.vectors import study_label
from fcdb.store.lens import Lens


def logit_diff(states: xr.DataArray, lens: Lens) -> xr.DataArray:
    """The lens's logit for the correct answer's first token less that for the incorrect one's.

    The tokens come from the coordinates that `Experiment.states` attaches.
    """
    names = ("correct_token_id", "incorrect_token_id")
    answers = [study_label(states, name).reset_coords(drop=True) for name in names]
    logits = token_logit(states, lens, xr.concat(answers, "answer"))
    return (logits.isel(answer=0) - logits.isel(answer=1)).rename("logit_diff")


def commitment(states: xr.DataArray, lens: Lens) -> xr.Dataset:
    """`logit_diff`, and its sigmoid `kappa`: the correct token's share of the two."""
    difference = logit_diff(states, lens)
    return xr.Dataset({"logit_diff": difference, "kappa": expit(difference)})
