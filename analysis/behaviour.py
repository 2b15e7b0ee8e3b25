"""How likely the model finds each continuation."""

from functools import partial

import numpy as np
import xarray as xr

from fcdb.analysis.vectors import require
from fcdb.store.layout import Floats, Indices
from fcdb.store.lens import Lens, Values

MAX_LOGITS_AT_ONCE = 2**24


def continuation_logprob(hidden: xr.DataArray, lens: Lens) -> xr.DataArray:
    """The summed log-probability, in nats, of the tokens after the stem, or of a response's answer.

    `hidden` is the last layer of `Experiment.run(...).hidden` or `Experiment.dataset().hidden`.
    """
    require(hidden, dims=["token", "unit"])
    following = hidden["token_id"].shift(token=-1, fill_value=-1)
    is_answer = hidden["segment"].shift(token=-1, fill_value="") == "answer"
    is_scored = xr.where(
        hidden["run"] == "statement", is_answer, hidden["token"] + 1 >= hidden["n_stem"]
    )  # type: ignore[no-untyped-call]
    targets = following.where(is_scored, -1)
    logprobs: xr.DataArray = xr.apply_ufunc(
        partial(_token_logprobs, lens=lens),
        hidden,
        targets.reset_coords(drop=True),
        input_core_dims=[["unit"], []],
        dask="parallelized",
        output_dtypes=[np.float64],
    )
    return logprobs.sum("token", skipna=False).rename("logprob")


def _token_logprobs(states: Floats, targets: Indices, lens: Lens) -> Values:
    """Each state's log-probability for its target, or 0 where the target is -1."""
    targets = np.broadcast_to(targets, states.shape[:-1])
    scored, wanted = states[targets >= 0], targets[targets >= 0]
    values = np.empty(len(wanted))
    step = max(MAX_LOGITS_AT_ONCE // len(lens.vocabulary), 1)
    for start in range(0, len(wanted), step):
        rows = slice(start, start + step)
        logits = lens.logits(scored[rows])
        logits -= logits.max(-1, keepdims=True)
        chosen = logits[np.arange(len(logits)), wanted[rows]]
        values[rows] = chosen - np.log(np.exp(logits, out=logits).sum(-1, dtype=np.float64))
    logprobs = np.zeros(targets.shape)
    logprobs[targets >= 0] = values
    return logprobs
