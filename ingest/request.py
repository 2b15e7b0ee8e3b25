"""Resolve the options `sites`, `layers`, `tokens` and `attention` into the arrays to store."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

from fcdb.errors import ModelError, UsageError
from fcdb.ingest.encoded import QueryEncoder
from fcdb.ingest.options import IngestOptions, listed
from fcdb.model.anatomy import Anatomy
from fcdb.model.sites import why_absent
from fcdb.model.source import ModelSource
from fcdb.store.layer_choice import every_layer, layer_parts, picked_layers
from fcdb.store.layout import FIRST, LAST, MEAN
from fcdb.store.manifest import Shape, describe_layers
from fcdb.store.sites import ATTENTION, Axis, Capture, Layers, site_name, site_of, with_companions

ALL = "all"


@dataclass(frozen=True)
class CaptureRequest:
    """The sites, layers, tokens and attention to store, in a canonical form."""

    sites: list[str]
    layers: dict[str, list[int]] | None
    """The layers of each site, or None for all layers."""
    tokens: list[str]
    attention: str
    readouts: list[str]
    """The study's named positions."""

    @classmethod
    def of(cls, options: IngestOptions, encoder: QueryEncoder, source: ModelSource) -> Self:
        readouts, shape = encoder.readouts, source.expected_shape
        asked = [site_name("sites", name) for name in listed("sites", options.sites)]
        attention = options.attention or encoder.attention
        if source.is_encoder:  # Its weights are rebuilt from the queries and keys.
            asked += ["q", "k"] if options.attention in ("all", "readout") else []
            attention = "none"
        sites, tokens = with_companions(asked), listed("tokens", options.tokens)
        known = list(dict.fromkeys([ALL, *readouts, LAST, MEAN, FIRST]))
        for name in (name for name in tokens if name not in known):
            raise UsageError(f"`--tokens` has no {name!r}. Choose from {', '.join(known)}.")
        # With every token, the study's readouts are stored anyway.
        kept = [n for n in known if n in tokens and not (ALL in tokens and n in readouts)]
        with_attention = sites if attention == "none" else [*sites, ATTENTION]
        layers = _by_site(options.layers, with_attention, source)
        if layers and not layers.get(ATTENTION, True):
            if options.attention:
                raise UsageError(
                    f"`--layers` {options.layers} picks no block with attention. Add one of "
                    f"{describe_layers(shape.attention_blocks)}, or leave out `--attention`."
                )
            attention, layers = "none", {site: layers[site] for site in sites}
        return cls(sites, layers, kept, attention, list(readouts))

    @property
    def row_readouts(self) -> list[str]:
        """The readouts whose states get an array of their own, for fast reading."""
        others = [name for name in self.tokens if name != ALL]
        return self.readouts + others if ALL in self.tokens else others

    def expected_captures(self, source: ModelSource) -> tuple[Capture, ...]:
        """Return the arrays to store, with sizes estimated from the model's configuration."""
        shape = source.expected_shape
        return self._captures(
            lambda site: SiteArray(self._wanted(site, shape), source.expected_width(site))
        )

    def captures(self, anatomy: Anatomy) -> tuple[Capture, ...]:
        """Return the arrays to store, or raise if the loaded model lacks a requested site."""
        return self._captures(
            lambda site: site_in_model(site, self._wanted(site, anatomy.shape), anatomy)
        )

    def _captures(self, find: Callable[[str], "SiteArray"]) -> tuple[Capture, ...]:
        axes: list[Axis] = ["token"] if ALL in self.tokens else []
        axes += ["row"] if self.row_readouts else []
        arrays = [(site, axis) for site in self.sites for axis in axes]
        arrays += [] if self.attention == "none" else [(ATTENTION, "pair")]
        return tuple(find(site).capture(site, axis) for site, axis in arrays)

    def _wanted(self, site: str, shape: Shape) -> list[int]:
        return every_layer(site, shape) if self.layers is None else self.layers[site]


class SiteArray(NamedTuple):
    """The layers of a site to store, with the fields of `Capture` that give its size."""

    layers: list[int]
    width: int
    n_heads: int = 0

    def capture(self, site: str, axis: Axis) -> Capture:
        return Capture(site, axis, (*self.layers,), self.width, n_heads=self.n_heads)


def site_in_model(site: str, layers: list[int], anatomy: Anatomy) -> SiteArray:
    """Return the layers to store of a site and its size, or raise if the model lacks it there."""
    kind = anatomy.model.config.model_type
    if site == ATTENTION:
        return SiteArray([n for n in layers if n in anatomy.attention], anatomy.shape.n_heads)
    taps = anatomy.sites[site]
    if absent := [layer for layer in layers if layer not in taps]:
        remedy = "Leave it out of `--sites`"
        if taps:
            remedy = f"Choose `--layers` among {describe_layers(list(taps))}"
        raise ModelError(
            f"{site} cannot be stored: block {absent[0]} of this {kind} model "
            f"{why_absent(site)}. {remedy}."
        )
    width, n_heads = taps[layers[0]].width, taps[layers[0]].n_heads
    if others := [n for n in layers if (taps[n].width, taps[n].n_heads) != (width, n_heads)]:
        alike = describe_layers([layer for layer in layers if layer not in others])
        first, other = (
            f"{taps[n].width} units{f' in {taps[n].n_heads} heads' if n_heads else ''} in block {n}"
            for n in (layers[0], others[0])
        )
        raise ModelError(
            f"{site} cannot be stored as one array: in this {kind} model it has {first} and "
            f"{other}. Choose `--layers` of one width, such as {alike}."
        )
    if site_of(site).has_heads and width % (n_heads or anatomy.shape.n_heads):
        raise ModelError(f"{site} does not split into heads in this {kind} model. Leave it out.")
    return SiteArray(layers, width, 0 if n_heads == anatomy.shape.n_heads else n_heads)


def _by_site(
    asked: Layers | None, sites: list[str], source: ModelSource
) -> dict[str, list[int]] | None:
    """Resolve the option `layers`, given as `asked`, into a list of layers for each of `sites`.

    Return None if every layer is chosen. Negative numbers count from the last layer. Blocks that
    lack a site's module are left out.
    """
    shape, found = source.expected_shape, {}
    parts = [slice(None)] if asked is None else layer_parts(asked, sites, shape)
    for site in sites:
        every = source.blocks_with(site) or every_layer(site, shape)
        found[site] = sorted(picked_layers(parts, site, shape).intersection(every))
        if not found[site] and site != ATTENTION and asked is not None:
            raise UsageError(
                f"`--layers` {asked} picks no layer of {site}, which has {describe_layers(every)}."
            )
    return None if all(found[site] == every_layer(site, shape) for site in sites) else found
