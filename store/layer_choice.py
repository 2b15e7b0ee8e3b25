"""Resolving an option such as `--layers 6,9` or `--layers 8:16` to a site's layer numbers."""

import re
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np

from fcdb.errors import UsageError
from fcdb.store.manifest import Manifest, Shape, describe_layers
from fcdb.store.sites import ATTENTION, MAX_LAYERS, Layers, n_layers_of, site_of
from fcdb.validation import short_list

LayerPart = int | slice

_RANGE = re.compile(r"(-?\d{1,40})?:(-?\d{1,40})?(?::([1-9]\d{0,40}))?", re.ASCII)


def every_layer(site: str, shape: Shape) -> list[int]:
    """Return the layers at which a model has a site."""
    if site == ATTENTION or site_of(site).has_heads:  # Only some of a hybrid's blocks attend.
        return list(shape.attention_blocks)
    return list(range(n_layers_of(site, shape.n_layers)))


def stored_layers(
    manifest: Manifest, asked: Layers | None, sites: Sequence[str]
) -> dict[str, list[int]]:
    """Return which of each stored site's layers were asked for. None asks for all of them.

    Each number or range must name a layer that one of the sites has stored.
    """
    stored, shape = {site: manifest.layers_by_site[site] for site in sites}, manifest.shape
    if asked is None:
        return stored
    found: dict[str, set[int]] = {site: set() for site in sites}
    if not (parts := layer_parts(asked, sites, shape)):
        raise UsageError(f"layers needs at least one number, not {asked!r}.")
    for part in parts:
        picked = {s: picked_layers([part], s, shape).intersection(stored[s]) for s in sites}
        if not any(picked.values()):
            if isinstance(part, int):
                raise manifest.layer_not_stored(part, sites)
            only = describe_layers(sorted(set().union(*stored.values())))
            raise UsageError(f"A range in `--layers` {asked} has no stored layer. They are {only}.")
        found = {site: found[site] | picked[site] for site in sites}
    return {site: sorted(layers) for site, layers in found.items()}


def stored_layers_in_order(manifest: Manifest, asked: Layers, site: str) -> list[int]:
    """Return the stored layers of one site that were asked for, in the order of the request."""
    manifest.require_site(site)
    if not (parts := layer_parts(asked, [site], manifest.shape)):
        raise UsageError(f"layers needs at least one number, not {asked!r}.")
    picked = (stored_layers(manifest, part, [site])[site] for part in parts)
    return list(dict.fromkeys(layer for layers in picked for layer in layers))


def layer_parts(asked: Layers, sites: Sequence[str], shape: Shape) -> list[LayerPart]:
    """Parse a layer option such as "6,8:16" into numbers and slices.

    Raise `UsageError` unless each is in range for one of `sites` in a model of this `shape`.
    """
    parts, n_layers = _parts(asked), max(n_layers_of(s, shape.n_layers) for s in sites)
    for part in parts:
        bounds = [part] if isinstance(part, int) else [part.start or 0, (part.stop or 1) - 1]
        if not all(-n_layers - isinstance(part, slice) <= bound < n_layers for bound in bounds):
            raise UsageError(
                f"`--layers` {asked} is out of range. This model has {shape.n_layers} blocks: "
                f"resid has the layers 0 to {shape.n_layers}, and other sites 0 to "
                f"{shape.n_layers - 1}."
            )
    return parts


def picked_layers(parts: Sequence[LayerPart], site: str, shape: Shape) -> set[int]:
    """Return the layers of a site that `parts` name, ignoring numbers that are out of range.

    A negative number counts back from the site's last layer in the model, stored or not.

    `parts` are the numbers and slices that `layer_parts` returns.
    """
    numbers = range(n_layers_of(site, shape.n_layers))
    picked = {n for p in parts if isinstance(p, slice) for n in numbers[p]}
    return picked | {
        numbers[p] for p in parts if isinstance(p, int) and -len(numbers) <= p < len(numbers)
    }


def named_layers(asked: Layers) -> list[int]:
    """Return the layers that an option lists, in its order, where no model limits their range.

    >>> named_layers("8,0:3")
    [8, 0, 1, 2]
    """
    layers: list[int] = []
    for part in _parts(asked):
        span = part if isinstance(part, slice) else slice(part, part + 1)
        if span.stop is None or not 0 <= (span.start or 0) < span.stop <= MAX_LAYERS:
            layers = []
            break
        layers += range(span.stop)[span]
    if not layers or len(set(layers)) < len(layers):
        raise UsageError(
            f"`--layers` cannot be {asked!r:.80} here. Give each layer's own number once, counted "
            "from 0, as in 4,8 or 0:12."
        )
    return layers


def _parts(asked: Any) -> list[LayerPart]:
    entries = asked.split(",") if isinstance(asked, str) else asked
    entries = short_list("layers", entries, MAX_LAYERS) if np.iterable(entries) else [entries]
    parts: list[LayerPart] = []
    for entry in entries:
        text = str(entry).strip()
        if isinstance(entry, slice):
            text = ":".join("" if n is None else str(n) for n in (entry.start, entry.stop))
            text += f":{entry.step}" if entry.step else ""
        if match := _RANGE.fullmatch(text):
            parts.append(slice(*(number and int(number) for number in match.groups())))
        elif isinstance(entry, str | Integral) and re.fullmatch(r"-?\d+", text, re.ASCII):
            parts.append(int(text))
        else:
            raise UsageError(
                f"layers cannot be {asked!r}. Give numbers as in 6,9, a range as in 8:16, which "
                "stops before 16, or -1 for the last."
            )
    return parts
