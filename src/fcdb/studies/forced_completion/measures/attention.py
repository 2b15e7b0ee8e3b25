"""The attention that a prompt's keywords receive: the paper's M5."""

from collections.abc import Iterable, Sequence

import numpy as np
import xarray as xr

from fcdb.analysis.statistics import Array
from fcdb.analysis.vectors import require
from fcdb.queries.schema import find_keyword


def attention_allocation(attention: xr.DataArray) -> xr.Dataset:
    """Measure the attention on a prompt's deep and surface keywords (the paper's M5).

    Parameters
    ----------
    attention
        Attention weights such as ``exp.run(...).attention``, with the dimensions `head` and
        `source`, and the coordinate `source_span` that marks the keywords' tokens.

    Returns
    -------
    A Dataset of means over heads. `deep_mass` and `surface_mass` are the total weights on each kind
    of keyword, or NaN if the prompt has none of that kind. `deep_share` is `deep_mass` divided by
    the sum of both.

    Examples
    --------
    >>> spans = {"source_span": ("source", ["", "deep", "surface"])}
    >>> weights = xr.DataArray([[0.5, 0.375, 0.125]], spans, ("head", "source"))
    >>> float(attention_allocation(weights).deep_share)
    0.75
    """
    require(attention, dims=["head", "source"])
    weights = attention.mean("head", skipna=False, dtype=np.float64)

    def mass(span: str) -> xr.DataArray:
        marked = attention["source_span"] == span
        return weights.where(marked, 0).sum("source", skipna=False).where(marked.any("source"))

    return _with_share(mass("deep"), mass("surface"))


def paper_attention_allocation(
    attention: xr.DataArray, keywords: Iterable[tuple[Sequence[str], Sequence[str]]]
) -> xr.Dataset:
    """Return the measures of `attention_allocation`, counting keywords in the answer too.

    This is the paper's rule, so the variables' names begin with `paper_`. `keywords` gives each
    query's deep keywords and its surface keywords. A run without a keyword of one kind has a mass
    of 0 if another run of its query has such a keyword, and otherwise NaN.
    """
    dims = ("query", "run", "source")
    require(attention, dims=["head", *dims])
    texts, spans = (attention[f"source_{n}"].transpose(*dims).values for n in ("text", "span"))
    # The stored spans cover characters that take several tokens, which the tokens' texts lose.
    deep, surface = spans == "deep", spans == "surface"
    for query, lists in enumerate(keywords):
        for marked, words in zip((deep, surface), lists, strict=True):
            marked[query] |= [_is_keyword(run, words) for run in texts[query]]
    weights = attention.reset_coords(drop=True).mean("head", skipna=False, dtype=np.float64)

    def mass(is_marked: Array) -> xr.DataArray:
        marked = xr.DataArray(is_marked, dims=dims)
        # A token after the read position has no weight.
        return weights.where(marked).sum("source").where(marked.any(["run", "source"]))

    measures = _with_share(mass(deep), mass(surface & ~deep))
    return measures.rename({name: f"paper_{name}" for name in measures})


def _is_keyword(tokens: Array, keywords: Sequence[str]) -> Array:
    """Return which of a run's tokens overlap a keyword.

    >>> _is_keyword(np.array(["A", " car", "t", " or", " c", "ar"]), ["car"]).astype(int)
    array([0, 0, 0, 0, 1, 1])
    """
    lengths, text = np.array([len(token) for token in tokens]), "".join(tokens)
    stops, marked = lengths.cumsum(), np.full(len(tokens), False)
    for start, stop in (found for word in keywords for found in find_keyword(word, text)):
        marked |= (stops - lengths < stop) & (start < stops)
    return marked


def _with_share(deep: xr.DataArray, surface: xr.DataArray) -> xr.Dataset:
    """Return the two attention masses, and the deep keywords' share of their sum."""
    total = deep + surface
    share = deep / total.where(total > 0)
    return xr.Dataset({"deep_mass": deep, "surface_mass": surface, "deep_share": share})
