"""The logit lens on labelled arrays, and the choice of two tokens for a logit difference."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from fcdb.analysis.vectors import require
from fcdb.errors import NotFoundError, UsageError
from fcdb.store.folder import ExperimentFolder
from fcdb.store.gather import LAZY_CHUNK_BYTES
from fcdb.store.layout import VALUE_BYTES, Floats, Indices
from fcdb.store.lens import Lens, Values, load_lens
from fcdb.store.selection import Selection
from fcdb.validation import short_list

Tokens = int | str | Iterable[int | str]
MAX_LOGITS_AT_ONCE = 2**24
TOKEN_COLUMNS = ["correct_token_id", "incorrect_token_id"]
NAME_TOKENS = "Name two tokens, as in `--token ' Yes' --token ' No'`"


def apply_lens(states: xr.DataArray, lens: Lens, *, tokens: Tokens | None = None) -> xr.DataArray:
    """Compute the logits that the model would give if these states were its last layer's.

    Parameters
    ----------
    states
        States of the residual stream, with the dimension `unit`.
    lens
        The model's final norm and unembedding, from ``exp.load_lens()``.
    tokens
        The tokens whose logits are wanted, each by its id or its exact text. The default is all.

    Returns
    -------
    The logits. The dimension `unit` is replaced by `vocab`, which is labelled with the token ids
    and has the tokens' texts as `vocab_text`. Lazy states give lazy logits.
    """
    states = whole_states(states, lens)
    ids = None if tokens is None else token_ids_of(tokens, lens)
    labels = np.arange(len(lens.vocabulary)) if ids is None else ids
    if states.chunks is not None:
        # A chunk of logits is larger than its chunk of states.
        limit = LAZY_CHUNK_BYTES * len(lens.gain) // max(len(labels), 1)
        if np.prod(states.data.chunksize) * VALUE_BYTES > limit:
            chunks = (*("auto",) * (states.ndim - 1), -1)
            states = states.copy(data=states.data.rechunk(chunks, block_size_limit=limit))
    logits: xr.DataArray = xr.apply_ufunc(
        partial(lens.logits, token_ids=ids),
        states,
        input_core_dims=[["unit"]],
        output_core_dims=[["vocab"]],
        dask="parallelized",
        dask_gufunc_kwargs={"output_sizes": {"vocab": len(labels)}},
        output_dtypes=[np.float32],
    )
    texts = np.array(lens.vocabulary, object)[labels]
    return logits.assign_coords(vocab=labels, vocab_text=("vocab", texts)).rename("logits")


def likeliest_tokens(states: xr.DataArray, lens: Lens, k: int) -> pd.DataFrame:
    """Return the `k` most likely tokens of each state (..., unit), as `exp.lens_tokens` does."""
    values, k = states.values.reshape(-1, len(lens.gain)), min(k, len(lens.vocabulary))
    present = np.flatnonzero(np.isfinite(values).all(1))
    ids, probabilities = np.empty((len(present), k), np.int64), np.empty((len(present), k))
    step = max(MAX_LOGITS_AT_ONCE // len(lens.vocabulary), 1)
    for start in range(0, len(present), step):
        for row, logits in enumerate(lens.logits(values[present[start : start + step]]), start):
            ids[row] = _highest(logits, k)
            weights = np.exp(logits - logits[ids[row, 0]])
            probabilities[row] = weights[ids[row]] / weights.sum()
    cells = np.unravel_index(np.repeat(present, k), states.shape[:-1] or 1)
    labels = {
        str(dim): states[dim].values[at] for dim, at in zip(states.dims[:-1], cells, strict=False)
    }
    ranks = np.tile(np.arange(1, k + 1), len(present))
    tokens = _named(ids.ravel(), lens)
    return pd.DataFrame({**labels, "rank": ranks, **tokens, "probability": probabilities.ravel()})


def promoted_by(direction: Values, lens: Lens, k: int, *, lowest: bool) -> pd.DataFrame:
    """Return the `k` tokens whose logits a direction of the residual stream raises most, or least.

    The final norm's divisor and any softcap are left out. The mean change of all logits is
    subtracted, since adding one number to each of them changes no probability.
    """
    centred = direction - direction.mean() if lens.centred else direction
    changes = lens.scale * (lens.unembedding @ (lens.gain * centred).astype(np.float32))
    changes -= changes.mean()
    ids = _highest(-changes if lowest else changes, min(k, len(changes)))
    return pd.DataFrame({**_named(ids, lens), "logit": changes[ids].astype(float)})


def _highest(values: Values, k: int) -> Indices:
    """Return the indices of the `k` highest values, highest first. A tie keeps its order."""
    candidates = np.flatnonzero(values >= np.partition(values, -k)[-k])
    return candidates[np.argsort(-values[candidates], kind="stable")[:k]]


def _named(ids: Indices, lens: Lens) -> dict[str, Any]:
    return {"token_id": ids, "text": [lens.vocabulary[token] for token in ids]}


def token_logit(states: xr.DataArray, lens: Lens, token_ids: xr.DataArray) -> xr.DataArray:
    """Return each state's logit for one token. `token_ids` is broadcast against the states."""
    logit: xr.DataArray = xr.apply_ufunc(
        lens.logits_at,
        whole_states(states, lens),
        token_ids,
        input_core_dims=[["unit"], []],
        dask="parallelized",
        output_dtypes=[np.float64],
    )
    return logit


def whole_states(states: Any, lens: Lens) -> xr.DataArray:
    """Return the states with `unit` last and in one chunk, after checking the lens's width."""
    if not isinstance(states, xr.DataArray):
        raise UsageError("The lens takes a DataArray, such as exp.states() or exp.run(...).hidden.")
    require(states, dims=["unit"])
    if states.sizes["unit"] != len(lens.gain):
        raise UsageError(
            f"These states have {states.sizes['unit']} units, but the lens takes {len(lens.gain)}. "
            "Give it whole states from the same model."
        )
    ordered: xr.DataArray = states.transpose(..., "unit")
    return ordered if ordered.chunks is None else ordered.chunk(unit=-1)


def token_ids_of(tokens: Tokens, lens: Lens) -> Indices:
    """Return the ids of tokens that are given by id or by exact text."""
    ids = []
    if np.iterable(tokens) and not isinstance(tokens, str):
        tokens = short_list("tokens", tokens, 10 * len(lens.vocabulary))
    for token in np.atleast_1d(np.array(tokens, object)).tolist():
        if isinstance(token, str) and lens.vocabulary.count(token) > 1:
            raise UsageError(f"Several tokens have the text {token!r}. Give the one's id instead.")
        if isinstance(token, str) and token in lens.vocabulary:
            ids.append(lens.vocabulary.index(token))
        elif isinstance(token, int | np.integer) and 0 <= token < len(lens.vocabulary):
            ids.append(int(token))
        else:
            raise NotFoundError(
                f"{token!r} is not one token of this model. Give a token's id, or its exact text "
                "with any leading space, as in ' Paris'."
            )
    return np.array(ids, np.int64)


def token_logprobs(states: Floats, token_ids: Indices, lens: Lens) -> Values:
    """Return the log-probabilities of `token_ids` (row, k), given last states (row, unit)."""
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


def has_answers(folder: ExperimentFolder) -> bool:
    """Return whether the experiment's queries have a correct and an incorrect answer token."""
    return set(TOKEN_COLUMNS) <= set(folder.manifest.coordinates)


def named_tokens(folder: ExperimentFolder, tokens: Tokens | None) -> list[int] | None:
    """Return the ids of the two `tokens` of a logit difference, or None if `tokens` is None.

    Raise `UsageError` unless there are exactly two, and they differ.
    """
    if tokens is None:
        return None
    ids: list[int] = token_ids_of(tokens, load_lens(folder.lens_folder)).tolist()
    if len(ids) != 2 or ids[0] == ids[1]:
        raise UsageError(f"A logit difference needs two different tokens. {NAME_TOKENS}.")
    return ids


def select_run(
    folder: ExperimentFolder, ids: Collection[str] | None, run: str | None, tokens: list[int] | None
) -> Selection:
    """Select one run of each query in `ids`. The default is `query`, or else the only run.

    In the selection's queries, `TOKEN_COLUMNS` hold the two tokens to compare. These are `tokens`
    if given, or else the first tokens in which the query's answers differ, or else NaN.
    """
    selection = Selection.of(folder, ids, TOKEN_COLUMNS if has_answers(folder) else [])
    names = selection.run_names
    if run is None and len(names) > 1 and "query" not in names:
        raise UsageError(f"The queries have several runs. Give `--run` one of {', '.join(names)}.")
    if run is not None and run not in names:
        raise NotFoundError(f"There is no run {run!r}. Choose from {', '.join(names)}.")
    selection = selection.with_runs(*[run] if run else ["query"] if len(names) > 1 else names)
    selection = selection.only(selection.runs["query_id"])
    if selection.queries.empty:
        raise UsageError("No stored query is selected. Check `--where` and `--run`.")
    queries = selection.queries.reindex(columns=["partition", *TOKEN_COLUMNS])
    if tokens:
        queries[TOKEN_COLUMNS] = tokens
    return replace(selection, queries=queries)
