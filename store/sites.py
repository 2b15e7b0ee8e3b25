"""The places in a model whose values fcdb reads, and the arrays in which it stores them."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import prod
from typing import Literal

from fcdb.errors import UsageError, flag

Axis = Literal["token", "pair", "row"]
# A number, some numbers, a slice, or a text such as "6,9" or "8:16".
Layers = int | str | slice | Iterable[int]
MAX_LAYERS = 10_000
ATTENTION, ROUTER, EXPERT_WEIGHTS = "attention", "router", "expert_weights"
# What attention receives: the queries, the keys and the values.
ATTENTION_INPUTS = ("q", "k", "v")
# The start of the name of a site that is a module's output, as in module:mlp.gate_proj.
MODULE = "module:"
_MODULE_SITE = re.compile(rf"{MODULE}(?=.{{1,150}}$)\w+(\.\w+)*", re.ASCII)
_ATTENTION_DOC = (
    "Each token's attention weights on itself and on every earlier token, row after row."
)


@dataclass(frozen=True)
class Site:
    """The names and properties of one kind of activation, such as `resid` or `mlp_out`.

    A site has one vector for each token at each layer. `model/sites.py` locates it in a model.
    """

    name: str
    description: str
    short_name: str | None = None
    """Another name that works everywhere, and after which patching names its sweeps."""
    unit_dim: str = "unit"
    """The name of the last stored dimension. It is `unit` if as wide as the residual stream."""
    has_heads: bool = False
    """Whether its values split into heads, so that only blocks with attention have it."""
    is_between_blocks: bool = False
    """Whether layer ℓ enters block ℓ, so that there is one more layer than there are blocks."""

    def n_layers(self, n_blocks: int) -> int:
        return n_blocks + self.is_between_blocks


def _array_name(site: str) -> str:
    """Return the name after which a site's Zarr arrays and their dimensions are called."""
    # A colon does not suit every file system. The ending keeps a path such as ln_1 apart from the
    # suffixes that arrays' names get.
    return f"module-{site.removeprefix(MODULE)}-output" if site.startswith(MODULE) else site


SITES = {
    site.name: site
    for site in (
        Site(
            "resid",
            "The residual stream entering each block, then leaving the last, before the final "
            "norm.",
            short_name="residual",
            is_between_blocks=True,
        ),
        Site("attn_out", "What each block's attention adds to the residual stream.", "attn"),
        Site("mlp_out", "What each block's MLP adds to the residual stream.", "mlp"),
        Site("mlp_act", "The MLP's neurons: the input of its last projection.", unit_dim="neuron"),
        Site(
            "head_out",
            "The heads' outputs side by side: the input of attention's last projection.",
            short_name="head",
            unit_dim="head_unit",
            has_heads=True,
        ),
        Site("mlp_in", "What each block's MLP or mixture of experts reads, after any norm."),
        Site("resid_mid", "The residual stream between each block's attention and its MLP."),
        *(
            Site(
                name,
                f"The {what} that attention receives, after any norm and rotation.",
                unit_dim=f"{name}_unit",
                has_heads=True,
            )
            for name, what in zip(ATTENTION_INPUTS, ("queries", "keys", "values"), strict=True)
        ),
        Site(ROUTER, "The logits over the experts of a mixture of experts.", unit_dim="expert"),
        Site(
            EXPERT_WEIGHTS,
            "The weight of each expert's output, which is 0 unless the expert is chosen.",
            unit_dim="expert",
        ),
    )
}
# The sites that format 2 knows.
FORMAT_2_SITES = ("resid", "attn_out", "mlp_out", "mlp_act", "head_out")


def is_site(name: str) -> bool:
    """Return whether `name` is the full name of one of `SITES`, or has the form module:PATH."""
    return name in SITES or bool(_MODULE_SITE.fullmatch(name))


def site_of(name: str) -> Site:
    """Return the site with this full name."""
    if name in SITES:
        return SITES[name]
    description = f"The output of the module {name.removeprefix(MODULE)} in each block."
    return Site(name, description, unit_dim=f"{_array_name(name)}_unit")


def site_name(option: str, name: object) -> str:
    """Return the full name of a site that is given by either of its names.

    `option` names the option in the UsageError that an unknown site raises.
    """
    short_names = {site.short_name: site.name for site in SITES.values()}
    if isinstance(name, str) and (is_site(name) or name in short_names):
        return short_names.get(name, name)
    raise UsageError(
        f"There is no site {name!r:.80} for {flag(option)}. Choose from {', '.join(SITES)}, or "
        "give a module's path inside a block, as in module:mlp.gate_proj."
    )


def in_site_order(names: Iterable[str]) -> list[str]:
    """Sort sites as `SITES` lists them, followed by modules' outputs, and then by attention."""
    ranks = {name: rank for rank, name in enumerate([*SITES, MODULE, ATTENTION])}
    return sorted(set(names), key=lambda name: (ranks.get(name, ranks[MODULE]), name))


def with_companions(sites: Iterable[str]) -> list[str]:
    """Return the sites to store, in order, when these are asked for.

    A router comes with the experts' weights, because its logits do not show which were chosen.
    """
    sites = list(sites)
    return in_site_order([*sites, EXPERT_WEIGHTS] if ROUTER in sites else sites)


def n_layers_of(site: str, n_blocks: int) -> int:
    """Return how many layer numbers a site, or attention, has in a model."""
    return SITES[site].n_layers(n_blocks) if site in SITES else n_blocks


def blocks_needed(site: str, layers: Sequence[int]) -> int:
    """Return how many blocks a pass must go through to reach these layers of a site."""
    return max(layers, default=0) + 1 - n_layers_of(site, 0)


@dataclass(frozen=True)
class Capture:
    """A description of one stored array of activations: its site, axis, layers and width.

    It holds no values. Along `axis`, the entries of all runs are stored end to end.
    """

    site: str
    """The name of a site, or `attention`."""
    axis: Axis
    """`token` for every token, `row` for the readouts, and `pair` for attention weights."""
    layers: tuple[int, ...]
    width: int
    """The number of units, or for attention the number of heads."""
    extension: int = 0
    """The number of the extension that added the array, or 0 if the first ingest did."""
    n_heads: int = 0
    """The number of heads, if it is not the model's, as for keys that several heads share."""

    @property
    def name(self) -> str:
        """The array's name in `activations.zarr`."""
        if self.site == "resid":
            name = "hidden" if self.axis == "token" else "readout"
        else:
            name = _array_name(self.site) + ("_readout" if self.axis == "row" else "")
        return name + self._suffix

    @property
    def variable(self) -> str:
        """The array's name in the datasets that readers return."""
        return self.site if self.site.startswith(MODULE) else self.name

    @property
    def dims(self) -> tuple[str, str, str]:
        if self.site == ATTENTION:
            return f"block{self._suffix}", "head", "pair"
        # In one Zarr group, dimensions of one name must have one length.
        layer = "layer" if self.site == "resid" else f"{_array_name(self.site)}_layer"
        return layer + self._suffix, self.axis, site_of(self.site).unit_dim

    @property
    def _suffix(self) -> str:
        return f"_{self.extension}" if self.extension else ""

    @property
    def description(self) -> str:
        if self.site == ATTENTION:
            return _ATTENTION_DOC
        only = " At the readouts only." if self.axis == "row" else ""
        return site_of(self.site).description + only

    @property
    def ragged_dim(self) -> int:
        return self.dims.index(self.axis)

    def shape(self, length: int) -> tuple[int, int, int]:
        """Return the array's shape, given the `length` of its `token`, `row` or `pair` axis."""
        if self.axis == "pair":
            return len(self.layers), self.width, length
        return len(self.layers), length, self.width

    def n_values(self, length: int) -> int:
        return prod(self.shape(length))
