"""How likely the model finds each continuation."""

from functools import partial

import numpy as np
import xarray as xr

from fcdb.analysis.labels import answer_tokens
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
        partial(_target_logprobs, lens=lens),
        hidden,
        targets.reset_coords(drop=True),
        input_core_dims=[["unit"], []],
        dask="parallelized",
        output_dtypes=[np.float64],
    )
    return logprobs.sum("token", skipna=False).rename("logprob")


def option_probability(states: xr.DataArray, lens: Lens) -> xr.DataArray:
    """The probability of t+ and t− together, from the `query` run's last states (query, unit)."""
    require(states, dims=["query", "unit"])
    values = states.transpose("query", "unit").values
    logprobs = token_logprobs(values, answer_tokens(states), lens)
    return xr.DataArray(np.exp(logprobs).sum(axis=1), {"query": states["query"].values})


def _target_logprobs(states: Floats, targets: Indices, lens: Lens) -> Values:
    """Each state's log-probability for its target, or 0 where the target is -1."""
    targets = np.broadcast_to(targets, states.shape[:-1])
    logprobs, is_scored = np.zeros(targets.shape), targets >= 0
    logprobs[is_scored] = token_logprobs(states[is_scored], targets[is_scored, None], lens)[:, 0]
    return logprobs


def token_logprobs(states: Floats, token_ids: Indices, lens: Lens) -> Values:
    """The log-probabilities of `token_ids` (row, k) after `states` (row, unit)."""
    logprobs = np.empty(token_ids.shape)
    step = max(MAX_LOGITS_AT_ONCE // len(lens.vocabulary), 1)
    for start in range(0, len(states), step):
        rows = slice(start, start + step)
        logits = lens.logits(states[rows])
        logits -= logits.max(-1, keepdims=True)
        chosen = np.take_along_axis(logits, token_ids[rows], axis=1)
        total = np.exp(logits, out=logits).sum(-1, dtype=np.float64, keepdims=True)
        logprobs[rows] = chosen - np.log(total)
    return logprobs
