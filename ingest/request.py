"""Resolve the options `sites`, `layers`, `tokens` and `attention` into the arrays to store."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from fcdb.errors import ModelError, UsageError
from fcdb.ingest.encoded import QueryEncoder
from fcdb.ingest.options import IngestOptions, listed
from fcdb.model.anatomy import Anatomy
from fcdb.model.sites import WHY_ABSENT
from fcdb.model.source import ModelSource
from fcdb.store.layer_choice import every_layer, layer_parts, picked_layers
from fcdb.store.layout import LAST, MEAN
from fcdb.store.manifest import Shape, describe_layers
from fcdb.store.sites import ATTENTION, SITES, Axis, Capture, Layers, site_name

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
    def of(cls, options: IngestOptions, encoder: QueryEncoder, shape: Shape) -> Self:
        readouts = encoder.readouts
        asked = [site_name("sites", name) for name in listed("sites", options.sites)]
        sites = [site for site in SITES if site in asked]
        tokens, known = listed("tokens", options.tokens), [ALL, *readouts, LAST, MEAN]
        for name in (name for name in tokens if name not in known):
            raise UsageError(f"`--tokens` has no {name!r}. Choose from {', '.join(known)}.")
        # With every token, the study's readouts are stored anyway.
        kept = [n for n in known if n in tokens and not (ALL in tokens and n in readouts)]
        attention = options.attention or encoder.attention
        with_attention = sites if attention == "none" else [*sites, ATTENTION]
        layers = _by_site(options.layers, with_attention, shape)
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
        return self._captures(lambda site: (self._wanted(site, shape), source.expected_width(site)))

    def captures(self, anatomy: Anatomy) -> tuple[Capture, ...]:
        """Return the arrays to store, or raise if the loaded model lacks a requested site."""
        return self._captures(
            lambda site: site_in_model(site, self._wanted(site, anatomy.shape), anatomy)
        )

    def _captures(self, find: Callable[[str], tuple[list[int], int]]) -> tuple[Capture, ...]:
        axes: list[Axis] = ["token"] if ALL in self.tokens else []
        axes += ["row"] if self.row_readouts else []
        arrays = [(site, axis) for site in self.sites for axis in axes]
        arrays += [] if self.attention == "none" else [(ATTENTION, "pair")]
        return tuple(Capture(s, axis, (*find(s)[0],), find(s)[1]) for s, axis in arrays)

    def _wanted(self, site: str, shape: Shape) -> list[int]:
        return every_layer(site, shape) if self.layers is None else self.layers[site]


def site_in_model(site: str, layers: list[int], anatomy: Anatomy) -> tuple[list[int], int]:
    """Return the layers to store of a site and its width, or raise if the model lacks it there."""
    kind = anatomy.model.config.model_type
    if site == ATTENTION:
        return [n for n in layers if n in anatomy.attention], anatomy.shape.n_heads
    taps = anatomy.sites[site]
    if absent := [layer for layer in layers if layer not in taps]:
        remedy = "Leave it out of `--sites`"
        if taps:
            remedy = f"Choose `--layers` among {describe_layers(list(taps))}"
        raise ModelError(
            f"{site} cannot be stored: block {absent[0]} of this {kind} model "
            f"{WHY_ABSENT[site]}. {remedy}."
        )
    width = taps[layers[0]].width
    if others := [layer for layer in layers if taps[layer].width != width]:
        alike = describe_layers([layer for layer in layers if layer not in others])
        raise ModelError(
            f"{site} cannot be stored as one array: in this {kind} model it has {width} units "
            f"in block {layers[0]} and {taps[others[0]].width} in block {others[0]}. Choose "
            f"`--layers` of one width, such as {alike}."
        )
    if SITES[site].has_heads and width % anatomy.shape.n_heads:
        raise ModelError(f"{site} does not split into heads in this {kind} model. Leave it out.")
    return layers, width


def _by_site(asked: Layers | None, sites: list[str], shape: Shape) -> dict[str, list[int]] | None:
    """Resolve the option `layers`, given as `asked`, into a list of layers for each of `sites`.

    Return None if every layer is chosen. Negative numbers count from the last layer.
    """
    if asked is None:
        return None
    parts, found = layer_parts(asked, sites, shape), {}
    for site in sites:
        every = every_layer(site, shape)
        found[site] = sorted(picked_layers(parts, site, shape).intersection(every))
        if not found[site] and site != ATTENTION:
            raise UsageError(
                f"`--layers` {asked} picks no layer of {site}, which has {describe_layers(every)}."
            )
    return None if all(found[site] == every_layer(site, shape) for site in sites) else found
