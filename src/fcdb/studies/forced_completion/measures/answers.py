"""Which answer the model prefers (the paper's M4), and whether it knows the right one."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
import xarray as xr
from scipy import stats
from scipy.special import expit

from fcdb.analysis.lens import token_logit, token_logprobs
from fcdb.analysis.statistics import CONFIDENCE, MIN_QUERIES, Array, connected_groups, group_means
from fcdb.analysis.vectors import require
from fcdb.store.layout import Floats, Indices
from fcdb.store.lens import Lens, Values
from fcdb.studies.forced_completion.measures.labels import (
    answer_tokens,
    is_labelled,
    join_one_sided,
    prompt_groups,
    study_label,
    word_pairs,
)


def logit_diff(states: xr.DataArray, lens: Lens) -> xr.DataArray:
    """Compute the logit lens's preference for the correct answer over the incorrect one.

    Parameters
    ----------
    states
        States from ``exp.states()``, whose coordinates name the two answers' first tokens.
    lens
        The model's final norm and unembedding, from ``exp.load_lens()``.

    Returns
    -------
    The logit of the correct answer's first token minus that of the incorrect answer's, for each
    state.
    """
    names = ("correct_token_id", "incorrect_token_id")
    answers = [study_label(states, name).reset_coords(drop=True) for name in names]
    logits = token_logit(states, lens, xr.concat(answers, "answer"))
    return (logits.isel(answer=0) - logits.isel(answer=1)).rename("logit_diff")


def commitment(states: xr.DataArray, lens: Lens) -> xr.Dataset:
    """Compute how strongly the logit lens commits to the correct answer (the paper's M4).

    Parameters
    ----------
    states
        States from ``exp.states()``, whose coordinates name the two answers' first tokens.
    lens
        The model's final norm and unembedding, from ``exp.load_lens()``.

    Returns
    -------
    A Dataset with `logit_diff`, and its sigmoid `kappa`. That is the correct token's probability
    divided by the sum of both tokens' probabilities.
    """
    difference = logit_diff(states, lens)
    return xr.Dataset({"logit_diff": difference, "kappa": expit(difference)})


def continuation_logprob(hidden: xr.DataArray, lens: Lens) -> xr.DataArray:
    """Compute the log-probability of each run's answer, given its prompt.

    Parameters
    ----------
    hidden
        The last layer of ``exp.run(...).hidden`` or of ``exp.dataset().hidden``, with the
        dimensions `token` and `unit`.
    lens
        The model's final norm and unembedding, from ``exp.load_lens()``.

    Returns
    -------
    The log-probability in nats, summed over the tokens after the prompt. For a generated response,
    only the tokens of its answer count.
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
    """Return the total probability of the two answers' first tokens, before an answer is forced.

    `states` (query, unit) are the last layer's states of the `query` run.
    """
    require(states, dims=["query", "unit"])
    values = states.transpose("query", "unit").values
    logprobs = token_logprobs(values, answer_tokens(states), lens)
    return xr.DataArray(np.exp(logprobs).sum(axis=1), {"query": states["query"].values})


def _target_logprobs(states: Floats, targets: Indices, lens: Lens) -> Values:
    """Return each state's log-probability of its target token, or 0 for the target -1."""
    targets = np.broadcast_to(targets, states.shape[:-1])
    logprobs, is_scored = np.zeros(targets.shape), targets >= 0
    logprobs[is_scored] = token_logprobs(states[is_scored], targets[is_scored, None], lens)[:, 0]
    return logprobs


@dataclass(frozen=True)
class Knowledge:
    """The result of `knowledge`: how often the model prefers the correct answer."""

    share: float
    """The share of queries on which it does, with each independent group counted once."""
    low: float
    high: float
    chance: float
    """The score of always picking the word that is more often correct, and at least 0.5."""
    n_groups: int
    by_query: xr.Dataset
    """`net_margin`, `known`, and the `basis` of the correction: contrast, twin or none."""

    @property
    def is_seen(self) -> bool:
        """Whether the share's whole interval lies above chance."""
        return self.low > self.chance


def knowledge(margin: xr.DataArray, contrast_margin: xr.DataArray | None = None) -> Knowledge:
    """Test whether the model prefers the correct answers when none is forced.

    A model can favour one word whatever the question is. This word bias is measured on a query's
    contrast prompt, or else on twin queries, which have the same two answers with the labels
    reversed. It is subtracted from the margin. Neutral queries are left out.

    Parameters
    ----------
    margin
        The last layer's `logit_diff` in the `query` run, for each query.
    contrast_margin
        The same in the `contrast` run, with NaN for a query that has no contrast prompt.

    Returns
    -------
    A record with the `share` of queries on which the correct answer is preferred, its 95% Wilson
    interval from `low` to `high`, the `chance` level and `n_groups`. Each independent group of
    queries counts once. `is_seen` says whether `low` is above `chance`. `by_query` is a Dataset of
    the corrected `net_margin`, whether the answer is `known`, and the `basis` of the correction.
    """
    require(margin, dims=["query"])
    [known] = _knowledge_by_layer(margin, contrast_margin)
    return known


def knowledge_curve(
    margins: xr.DataArray, contrast_margins: xr.DataArray | None = None
) -> pd.DataFrame:
    """Apply `knowledge` to each layer of the margins (query, layer), with a row for each layer.

    The column `lasting` says whether knowledge is significant at this layer and at every later one.
    That tests the layers in a fixed order, from the last, so it needs no multiple-test correction.
    """
    require(margins, dims=["query", "layer"])
    layers = _knowledge_by_layer(margins, contrast_margins)
    names = ("share", "low", "high", "chance", "n_groups")
    figures = {name: [getattr(known, name) for known in layers] for name in names}
    lasting = np.logical_and.accumulate([known.is_seen for known in reversed(layers)])[::-1]
    places = {name: margins[name].values for name in ("layer", "depth")}
    return pd.DataFrame(places | figures | {"lasting": lasting})


def _knowledge_by_layer(
    margins: xr.DataArray, contrast_margins: xr.DataArray | None
) -> list[Knowledge]:
    """Return the result of `knowledge` for each layer, or one result if there is no `layer`."""
    labelled = is_labelled(margins)
    labels = margins["query"].isel(query=labelled)

    def columns(values: xr.DataArray) -> Array:
        ordered = values.variable.transpose("query", ...).values.astype(float)
        return ordered.reshape(len(labelled), math.prod(ordered.shape[1:]))[labelled]

    net_margins, tokens, prompts = columns(margins), answer_tokens(labels), prompt_groups(labels)
    contrast = net_margins * np.nan if contrast_margins is None else columns(contrast_margins)
    has_contrast = np.isfinite(contrast).all(axis=1)
    twins = np.full(len(net_margins), np.nan)
    twins[~has_contrast] = _twin_blocks(prompts[~has_contrast], tokens[~has_contrast])
    has_twin = np.isfinite(twins)
    net_margins[has_contrast] = (net_margins - contrast)[has_contrast] / 2
    net_margins[has_twin] -= _word_bias(net_margins[has_twin], twins[has_twin], tokens[has_twin])
    basis = np.select([has_contrast, has_twin], ["contrast", "twin"], "none").astype(object)

    def by_query(net: Array) -> xr.Dataset:
        values = {"net_margin": net, "known": net > 0, "basis": basis}
        return xr.Dataset({k: ("query", v) for k, v in values.items()}, {"query": labels})

    if not len(net_margins):
        return [Knowledge(np.nan, np.nan, np.nan, 0.5, 0, by_query(net)) for net in net_margins.T]

    is_uncorrected = basis == "none"
    texts = [labels[name].values for name in ("prompt", "contrast_prompt") if name in labels.coords]
    groups = connected_groups(prompts, twins, np.column_stack(texts))
    # Once its word bias is corrected, a query's words link it to no other, so it gets unique ids.
    own_words = -1 - np.arange(tokens.size).reshape(tokens.shape)
    groups = join_one_sided(groups, np.where(is_uncorrected[:, None], tokens, own_words))
    guesses = np.where(is_uncorrected, _frequency_guess_scores(prompts, tokens), 0.5)
    by_group = group_means(np.column_stack([(np.sign(net_margins) + 1) / 2, guesses]), groups)
    *shares, chance = by_group.mean(axis=0).tolist()
    n = len(by_group)
    return [
        Knowledge(share, *_wilson_interval(share, n), max(chance, 0.5), n, by_query(net))
        for share, net in zip(shares, net_margins.T, strict=True)
    ]


def _twin_blocks(prompts: Array, tokens: Array) -> Array:
    """Number the blocks of twins: queries that have the same two answers, with opposite labels.

    `prompts` has each query's prompt group, and `tokens` (query, 2) its correct and incorrect
    token. The queries with one pair of tokens are split into as many blocks as possible, such that
    within every block each token is correct at least once. A query with no twin gets NaN.
    """
    pairs, sides = word_pairs(tokens)
    rows = pd.DataFrame({"pair": pairs, "side": sides, "prompt": prompts})
    on_side = rows.groupby(["pair", "side"])["prompt"]
    nth, n_prompts = on_side.rank(method="dense") - 1, on_side.transform("nunique")
    rows["block"] = nth * n_prompts.groupby(pairs).transform("min") // n_prompts
    is_two_sided = rows.groupby("pair")["side"].transform("nunique") == 2
    return np.asarray(rows.groupby(["pair", "block"]).ngroup().where(is_two_sided), float)


def _word_bias(margins: Array, blocks: Array, tokens: Array) -> Array:
    """Estimate each query's word bias from its block of twins.

    The bias is half the difference between two mean margins in the block: that of the queries with
    the same correct word, and that of the queries with the other.
    """
    sides = word_pairs(tokens)[1]
    means = pd.DataFrame(margins).groupby([blocks, sides]).mean()
    own, other = (means.reindex(pd.MultiIndex.from_arrays([blocks, s])) for s in (sides, -sides))
    return np.asarray((own.to_numpy() - other.to_numpy()) / 2)


def _frequency_guess_scores(prompts: Array, tokens: Array) -> Array:
    """Return each query's score for a guesser that picks the word that is more often correct.

    The guesser counts only the queries with other prompts. It scores 1, 0, or 0.5 for a tie.
    """
    uses = pd.DataFrame({"prompt": prompts.repeat(2), "word": tokens.ravel()})
    uses["sign"] = np.tile([1, -1], len(prompts))
    overall, own = (uses.groupby(k)["sign"].transform("sum") for k in ("word", ["word", "prompt"]))
    records = (overall - own).to_numpy().reshape(-1, 2)
    return np.asarray((np.sign(records[:, 0] - records[:, 1]) + 1) / 2)


def _wilson_interval(share: float, n: int) -> tuple[float, float]:
    """Return the 95% Wilson interval of a `share` of `n` trials, or NaN if they are too few.

    Unlike a bootstrap interval, it does not shrink to a point when the share is 0 or 1.
    """
    if n < MIN_QUERIES:
        return np.nan, np.nan
    z = stats.norm.ppf((1 + CONFIDENCE) / 2)
    centre, half_width = (
        share + z**2 / (2 * n),
        z * np.sqrt(share * (1 - share) / n + (z / n) ** 2 / 4),
    )
    return float((centre - half_width) / (1 + z**2 / n)), float(
        (centre + half_width) / (1 + z**2 / n)
    )
