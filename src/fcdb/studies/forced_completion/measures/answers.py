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


@dataclass(frozen=True)
class Knowledge:
    share: float
    """Of the queries on which the model prefers t+, with each independent group counted once."""
    low: float
    high: float
    chance: float
    """What always picking the word that is more often right would score, and at least 0.5."""
    n_groups: int
    by_query: xr.Dataset
    """`net_margin`, `known`, and the `basis` that nets the words out: contrast, twin or none."""

    @property
    def is_seen(self) -> bool:
        return self.low > self.chance


def knowledge(margin: xr.DataArray, contrast_margin: xr.DataArray | None = None) -> Knowledge:
    """Test whether the unforced model prefers the correct answers. Neutral queries are left out.

    `margin` is the last layer's `logit_diff` in the `query` run, and `contrast_margin` that in the
    `contrast` run, or NaN without one. The model's taste for a pair of words is measured on the
    contrast prompt, or else on twin queries that have the labels reversed, and is subtracted.
    """
    require(margin, dims=["query"])
    [known] = _by_column(margin, contrast_margin)
    return known


def knowledge_curve(
    margins: xr.DataArray, contrast_margins: xr.DataArray | None = None
) -> pd.DataFrame:
    """Return the figures of `knowledge` for each layer of the margins (query, layer).

    `lasting` says that knowledge is seen at this layer and at every later one. That tests the
    layers in a fixed order, from the last, and so needs no correction for their number.
    """
    require(margins, dims=["query", "layer"])
    layers = _by_column(margins, contrast_margins)
    names = ("share", "low", "high", "chance", "n_groups")
    figures = {name: [getattr(known, name) for known in layers] for name in names}
    lasting = np.logical_and.accumulate([known.is_seen for known in reversed(layers)])[::-1]
    places = {name: margins[name].values for name in ("layer", "depth")}
    return pd.DataFrame(places | figures | {"lasting": lasting})


def _by_column(margins: xr.DataArray, contrast_margins: xr.DataArray | None) -> list[Knowledge]:
    """Test each layer of the margins, or the only one. They share their groups and their chance."""
    labelled = is_labelled(margins)
    labels = margins["query"].isel(query=labelled)

    def columns(values: xr.DataArray) -> Array:
        ordered = values.variable.transpose("query", ...).values.astype(float)
        return ordered.reshape(len(labelled), math.prod(ordered.shape[1:]))[labelled]

    nets, tokens, prompts = columns(margins), answer_tokens(labels), prompt_groups(labels)
    contrast = nets * np.nan if contrast_margins is None else columns(contrast_margins)
    has_contrast = np.isfinite(contrast).all(axis=1)
    twins = np.full(len(nets), np.nan)
    twins[~has_contrast] = _twin_blocks(prompts[~has_contrast], tokens[~has_contrast])
    has_twin = np.isfinite(twins)
    nets[has_contrast] = (nets - contrast)[has_contrast] / 2
    nets[has_twin] -= _taste(nets[has_twin], twins[has_twin], tokens[has_twin])
    basis = np.select([has_contrast, has_twin], ["contrast", "twin"], "none").astype(object)

    def by_query(net: Array) -> xr.Dataset:
        values = {"net_margin": net, "known": net > 0, "basis": basis}
        return xr.Dataset({k: ("query", v) for k, v in values.items()}, {"query": labels})

    if not len(nets):
        return [Knowledge(np.nan, np.nan, np.nan, 0.5, 0, by_query(net)) for net in nets.T]

    is_raw = basis == "none"
    texts = [labels[name].values for name in ("prompt", "contrast_prompt") if name in labels.coords]
    groups = connected_groups(prompts, twins, np.column_stack(texts))
    # Words that have cancelled link nothing, so each such query gets two of its own.
    own_words = -1 - np.arange(tokens.size).reshape(tokens.shape)
    groups = join_one_sided(groups, np.where(is_raw[:, None], tokens, own_words))
    guesses = np.where(is_raw, _usual_word_is_right(prompts, tokens), 0.5)
    by_group = group_means(np.column_stack([(np.sign(nets) + 1) / 2, guesses]), groups)
    *shares, chance = by_group.mean(axis=0).tolist()
    n = len(by_group)
    return [
        Knowledge(share, *_wilson_interval(share, n), max(chance, 0.5), n, by_query(net))
        for share, net in zip(shares, nets.T, strict=True)
    ]


def _twin_blocks(prompts: Array, tokens: Array) -> Array:
    """Split each pair's queries into as many blocks as can have both labellings. NaN if none."""
    pairs, sides = word_pairs(tokens)
    rows = pd.DataFrame({"pair": pairs, "side": sides, "prompt": prompts})
    on_side = rows.groupby(["pair", "side"])["prompt"]
    nth, n_prompts = on_side.rank(method="dense") - 1, on_side.transform("nunique")
    rows["block"] = nth * n_prompts.groupby(pairs).transform("min") // n_prompts
    is_two_sided = rows.groupby("pair")["side"].transform("nunique") == 2
    return np.asarray(rows.groupby(["pair", "block"]).ngroup().where(is_two_sided), float)


def _taste(margins: Array, blocks: Array, tokens: Array) -> Array:
    """Half the difference between the mean margins on a query's side of its block and the other."""
    sides = word_pairs(tokens)[1]
    means = pd.DataFrame(margins).groupby([blocks, sides]).mean()
    own, other = (means.reindex(pd.MultiIndex.from_arrays([blocks, s])) for s in (sides, -sides))
    return np.asarray((own.to_numpy() - other.to_numpy()) / 2)


def _usual_word_is_right(prompts: Array, tokens: Array) -> Array:
    """1 if t+ is right more often than t− under the other prompts, 0 if less often, else 0.5."""
    uses = pd.DataFrame({"prompt": prompts.repeat(2), "word": tokens.ravel()})
    uses["sign"] = np.tile([1, -1], len(prompts))
    overall, own = (uses.groupby(k)["sign"].transform("sum") for k in ("word", ["word", "prompt"]))
    records = (overall - own).to_numpy().reshape(-1, 2)
    return np.asarray((np.sign(records[:, 0] - records[:, 1]) + 1) / 2)


def _wilson_interval(share: float, n: int) -> tuple[float, float]:
    """Unlike a bootstrap, it has a width when every answer is right."""
    if n < MIN_QUERIES:
        return np.nan, np.nan
    z = stats.norm.ppf((1 + CONFIDENCE) / 2)
    centre, reach = share + z**2 / (2 * n), z * np.sqrt(share * (1 - share) / n + (z / n) ** 2 / 4)
    return float((centre - reach) / (1 + z**2 / n)), float((centre + reach) / (1 + z**2 / n))
