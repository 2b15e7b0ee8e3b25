"""Keeping only some of an experiment's layers and sites, for `copy` and `drop`.

A shard holds every layer, so it is cut: the chunks that are kept are copied without being decoded.
"""

import json
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fcdb.errors import UsageError
from fcdb.store.arrays import GROUP, Activations
from fcdb.store.checked_json import verified
from fcdb.store.files import reading
from fcdb.store.folder import ExperimentFolder
from fcdb.store.layer_choice import every_layer, stored_layers
from fcdb.store.layout import Extent
from fcdb.store.manifest import FORMAT_VERSION, Manifest, describe_layers, not_stored
from fcdb.store.plan import read_commit, shards_digest
from fcdb.store.shards import ShardReader, checked, checksum
from fcdb.store.sites import ATTENTION, Capture, Layers, site_name
from fcdb.store.storage import DiskStorage

Sites = str | Sequence[str]
BySite = Mapping[str, Sequence[int]]


def site_names(sites: Sites) -> list[str]:
    """Return the full names in a list or a comma-separated text, where `attention` counts too."""
    names = sites.split(",") if isinstance(sites, str) else sites
    if not (named := [str(name).strip() for name in names]):
        raise UsageError(f"sites needs at least one name, not {sites!r}.")
    return [name if name == ATTENTION else site_name("sites", name) for name in named]


def chosen_layers(manifest: Manifest, layers: Layers | None, sites: Sites | None) -> BySite:
    """Return the stored layers that `layers` and `sites` select, by site.

    None selects all that are stored. `attention` counts as a site.
    """
    stored = manifest.layers_by_site
    named = list(stored) if sites is None else site_names(sites)
    for site in named:
        if site != ATTENTION:
            manifest.require_site(site)
        elif site not in stored:
            raise not_stored("No attention is stored", "`--attention all`")
    found = stored_layers(manifest, layers, [site for site in stored if site in named])
    for site in () if sites is None else named:
        if not found[site]:
            only = describe_layers(stored[site])
            raise UsageError(f"`--layers` {layers} picks no layer of {site}, which has {only}.")
    return {site: numbers for site, numbers in found.items() if numbers}


def describe_choice(chosen: BySite) -> str:
    return "; ".join(f"{site} at {describe_layers(layers)}" for site, layers in chosen.items())


def keeping(manifest: Manifest, kept: BySite) -> Manifest:
    """Return the manifest that an ingest of only the layers in `kept` would have written.

    `kept` has the layer numbers to keep, by site. A site that it lacks is left out.
    """
    if kept == manifest.layers_by_site:
        return manifest
    if kept.keys() <= {ATTENTION}:
        raise UsageError(
            "An experiment needs at least one layer of a site other than attention. Keep one, or "
            "delete the whole experiment with `fcdb rm`."
        )
    cut = (
        replace(capture, layers=tuple(n for n in capture.layers if n in kept.get(capture.site, ())))
        for capture in manifest.captures
    )
    return with_arrays(manifest, [capture for capture in cut if capture.layers])


def with_arrays(manifest: Manifest, captures: Sequence[Capture]) -> Manifest:
    """Return a manifest with these arrays, and the settings of an ingest of their layers."""
    layers = replace(manifest, captures=(*captures,)).layers_by_site
    has_all = all(layers[site] == every_layer(site, manifest.shape) for site in layers)
    settings = replace(
        manifest.settings,
        sites=[site for site in layers if site != ATTENTION],
        layers=None if has_all else layers,
        attention=manifest.settings.attention if ATTENTION in layers else "none",
    )
    version = max(manifest.format_version, FORMAT_VERSION)
    return replace(manifest, settings=settings, captures=(*captures,), format_version=version)


def capture_of(shard_name: str, manifest: Manifest) -> Capture:
    """Return the array to which the shard with this name belongs."""
    return next(c for c in manifest.captures if c.name == shard_name.partition("/")[0])


class ShardCutter(ShardReader):
    """A reader of one shard that produces a copy with fewer layers, without decoding its chunks.

    `name` is the shard's name in the Zarr group. `held` describes its array as it is stored, and
    `kept` the same array with only the layers to keep.
    """

    def __init__(self, activations: Activations, name: str, held: Capture, kept: Capture) -> None:
        tiling = activations.manifest.tilings[held.axis]
        per_layer = tiling.shard // tiling.chunk
        super().__init__(activations.storage, f"{GROUP}/{name}", len(held.layers) * per_layer)
        firsts = np.array([held.layers.index(layer) * per_layer for layer in kept.layers])
        self._name, self._numbers = name, np.add.outer(firsts, np.arange(per_layer)).ravel()
        self.cut_size, self.cut_fingerprint = 0, ""
        """The size and fingerprint of the cut shard, which are set once `parts` is exhausted."""

    def is_recorded_in(self, commit: dict[str, Any]) -> bool:
        """Return whether the uncut shard has the size and fingerprint that `commit` records.

        `commit` holds the fields of the commit file of the shard's partition.
        """
        fingerprint = commit.get("fingerprints", {}).get(self._name, self.fingerprint)
        return (commit["files"].get(self._name), fingerprint) == (self.size, self.fingerprint)

    def parts(self, *, in_place: bool = False) -> Iterator[bytes]:
        """Yield the bytes of the cut shard, in consecutive blocks.

        With `in_place`, no chunk gets the offset and length of one in the original, so a reader
        that still has the old index cannot read the wrong layer. Otherwise each chunk's checksum is
        verified.
        """
        index = self._index[self._numbers]
        is_present = index[:, 1] != np.iinfo(index.dtype).max
        old, lengths = index[is_present].tolist(), index[is_present, 1]
        offsets, padding = np.cumsum(lengths) - lengths, 0
        # A reader that has the old index must meet a bad checksum, and never another layer.
        known = set(map(tuple, self._index.tolist())) if in_place else set()
        while not known.isdisjoint(
            zip((offsets + padding).tolist(), lengths.tolist(), strict=True)
        ):
            padding += 1
        index[is_present, 0] = offsets + padding
        yield bytes(padding)
        for data in self._ranges(old):
            if not in_place:
                checked(data)
            self.cut_fingerprint = data[-len(checksum(b"")) :].hex()
            yield data
        yield (ending := index.tobytes() + checksum(index.tobytes()))
        self.cut_size = padding + int(lengths.sum()) + len(ending)


def commit_record(folder: ExperimentFolder, number: int) -> dict[str, Any]:
    """Return all the fields of a partition's commit file, after verifying its checksum."""
    file = folder.commit_file(number)
    with reading(file):
        read_commit(file)
        return verified(json.loads(file.read_bytes()), required=False)


def with_shards(record: dict[str, Any], shards: Mapping[str, tuple[int, str]]) -> dict[str, Any]:
    """Return a commit's fields, with its shards replaced by `shards`: (size, fingerprint) by name.

    `record` is the result of `commit_record`. The digest of the original shards is kept as
    `first_digest`, so that results which were current stay so.
    """
    changed = record | {"files": {name: size for name, (size, _) in shards.items()}}
    if "fingerprints" in record:
        changed["fingerprints"] = {name: mark for name, (_, mark) in shards.items()}
    return record if changed == record else changed | {"first_digest": shards_digest(record)}


def extended(record: dict[str, Any], added: Mapping[str, Any]) -> dict[str, Any]:
    """Return a commit's fields with further shards, and their int8 errors, from those of `added`.

    As in `with_shards`, the results that were current stay so.
    """
    changed = record | {"first_digest": shards_digest(record)}
    for field in ("files", "fingerprints"):
        changed[field] = record.get(field, {}) | added.get(field, {})
    errors = dict(record.get("errors", {}))
    for site, new in added.get("errors", {}).items():
        old = errors.get(site) or {name: [] for name in new}
        kept = [n for n, layer in enumerate(old["layers"]) if layer not in new["layers"]]
        errors[site] = {name: [old[name][n] for n in kept] + new[name] for name in new}
    return changed | {"errors": errors} if errors else changed


def array_metadata(manifest: Manifest, end: Extent) -> dict[str, bytes]:
    """Return the contents of the Zarr metadata files, by key, for arrays of length `end`.

    `end` has the length of each ragged axis, and the keys are paths within an experiment.
    """
    with tempfile.TemporaryDirectory(prefix="fcdb-") as folder:
        storage = DiskStorage(Path(folder))
        activations = Activations(storage, manifest)
        activations.create()
        activations.grow(end)
        keys = (f"{GROUP}/{name}" for name in activations.metadata_names())
        return {key: storage.get(key) for key in keys}
