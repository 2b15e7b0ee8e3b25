"""Adding layers or sites to an experiment as new arrays, without rewriting any shard.

The manifest first lists the arrays under `extending`, where readers do not look. Each partition's
new shards are then added to its commit. When all have them, the arrays move to `captures`.
"""

from collections.abc import Sequence
from dataclasses import replace

from fcdb.errors import UsageError
from fcdb.store.arrays import GROUP, Written
from fcdb.store.files import all_files_under, discard, lexists, require_inside
from fcdb.store.folder import ExperimentFolder
from fcdb.store.int8 import Calibration
from fcdb.store.layer_choice import every_layer, layer_parts, picked_layers
from fcdb.store.layout import Partition
from fcdb.store.manifest import Manifest, describe_layers, not_stored
from fcdb.store.pattern_rule import PatternRule
from fcdb.store.remote.snapshot import MANIFEST
from fcdb.store.sites import ATTENTION, Capture, Layers, with_companions
from fcdb.store.subsets import (
    BySite,
    Sites,
    array_metadata,
    commit_record,
    extended,
    site_names,
    with_arrays,
)


def layers_to_add(manifest: Manifest, layers: Layers | None, sites: Sites | None) -> BySite:
    """Return, by site, the layers that `layers` and `sites` select and that are not stored.

    `sites` defaults to those that are stored, and `layers` to those that any site has stored.
    """
    if layers is None and sites is None:
        raise UsageError("Say what to add, with `--layers`, `--sites` or both.")
    stored, shape = manifest.layers_by_site, manifest.shape
    named = list(stored) if sites is None else with_companions(site_names(sites))
    if ATTENTION in named and ATTENTION not in stored:
        raise not_stored(
            "The experiment has no place for attention weights, so they cannot be added",
            "`--attention all`",
        )
    if layers is None:
        has_all = manifest.settings.layers is None
        lists = [every_layer("resid", shape)] if has_all else stored.values()
        asked = {site: set[int]().union(*lists) for site in named}
    else:
        parts = layer_parts(layers, named, shape)
        asked = {site: picked_layers(parts, site, shape) for site in named}
    chosen = {site: asked[site].intersection(every_layer(site, shape)) for site in named}
    for site in named:
        if not chosen[site] and (sites is not None or not any(chosen.values())):
            which = "The stored layers include" if layers is None else f"`--layers` {layers} picks"
            every = describe_layers(every_layer(site, shape))
            raise UsageError(f"{which} no layer of {site}. Choose `--layers` among {every}.")
    lacking = {site: sorted(chosen[site].difference(stored.get(site, ()))) for site in named}
    return {site: numbers for site, numbers in lacking.items() if numbers}


def begin(
    folder: ExperimentFolder,
    captures: Sequence[Capture],
    calibration: Calibration | None,
    pattern_rules: tuple[PatternRule, ...],
) -> ExperimentFolder:
    """Announce new arrays in the manifest, and return the experiment reopened.

    The arrays of an unfinished extension are deleted. An int8 experiment needs a `calibration` that
    covers its old and new layers. The caller must hold the lock.
    """
    manifest, number = folder.manifest, folder.manifest.n_extensions + 1
    abandoned = {name for c in manifest.extending for name in (c.name, c.dims[0])}
    begun = replace(
        manifest,
        n_extensions=number,
        extending=tuple(replace(capture, extension=number) for capture in captures),
        calibration=calibration.digest if calibration else None,
        pattern_rules=pattern_rules,
    )
    if abandoned:
        # First, so that an interruption cannot leave them announced and half deleted.
        _withdraw(folder)
    for array in (folder.path / GROUP / name for name in abandoned):
        require_inside(array, folder.path)
        if lexists(array) or all_files_under(array):
            discard(array)
    if calibration:
        folder.storage.put(begun.calibration_file, [calibration.contents])
    folder.storage.put(MANIFEST, [begun.to_json()])
    return folder.sibling(folder.name)


def _withdraw(folder: ExperimentFolder) -> None:
    """Remove the shards of an unfinished extension from the commits that have them."""
    arrays = folder.activations().only(folder.manifest.extending)
    for partition in _written(folder):
        record, names = commit_record(folder, partition.number), {*arrays.shard_names(partition)}
        if not names.isdisjoint(record["files"]):
            for field in ("files", "fingerprints"):
                record[field] = {n: value for n, value in record[field].items() if n not in names}
            folder.commit(partition, record)


def unfinished_partitions(folder: ExperimentFolder) -> list[Partition]:
    """Return the partitions that have a commit, but not yet the shards of the new arrays."""
    arrays = folder.activations().only(folder.manifest.extending)
    return [
        partition
        for partition in _written(folder)
        if not commit_record(folder, partition.number)["files"].keys()
        >= {*arrays.shard_names(partition)}
    ]


def _written(folder: ExperimentFolder) -> list[Partition]:
    written = set(folder.written())
    return [partition for partition in folder.partitions() if partition.number in written]


def create_arrays(folder: ExperimentFolder) -> None:
    """Write the Zarr metadata of the new arrays, long enough for every planned partition."""
    manifest = replace(folder.manifest, captures=folder.manifest.extending)
    for key, content in array_metadata(manifest, folder.partitions()[-1].stop).items():
        if key != f"{GROUP}/zarr.json":
            folder.storage.put(key, [content])


def commit(folder: ExperimentFolder, partition: Partition, written: Written) -> None:
    """Add the shards that have been `written` for the new arrays to a partition's commit."""
    folder.commit(partition, extended(commit_record(folder, partition.number), written))


def finish(folder: ExperimentFolder) -> ExperimentFolder:
    """Make the new arrays readable, and return the experiment reopened."""
    manifest = folder.manifest
    whole = with_arrays(replace(manifest, extending=()), manifest.captures + manifest.extending)
    folder.storage.put(MANIFEST, [whole.to_json()])
    return folder.sibling(folder.name)
