"""How much attention the keywords get: the paper's M5."""

import numpy as np
import xarray as xr

from fcdb.analysis.vectors import require


def attention_allocation(attention: xr.DataArray) -> xr.Dataset:
    """The attention on the prompt's deep and surface keywords, as a mean over heads.

    A mass is NaN where the prompt has no such keyword, and `deep_share` where it lacks either kind.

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

    deep, surface = mass("deep"), mass("surface")
    total = deep + surface
    share = deep / total.where(total > 0)
    return xr.Dataset({"deep_mass": deep, "surface_mass": surface, "deep_share": share})
