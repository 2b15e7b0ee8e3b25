"""Deleting layers or sites of an experiment in place, a shard at a time.

The manifest changes first, and records what it was before. Until the last shard has been cut,
readers accept both kinds, and any drop begins by finishing the one before it.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from fcdb.errors import DamagedError, UsageError
from fcdb.store.arrays import GROUP
from fcdb.store.catalog_file import refresh_catalog
from fcdb.store.files import all_files_under, discard, folder_bytes, lexists, require_inside
from fcdb.store.folder import ExperimentFolder
from fcdb.store.layout import Extent, Partition
from fcdb.store.manifest import Manifest
from fcdb.store.remote.snapshot import MANIFEST
from fcdb.store.sites import Capture, Layers
from fcdb.store.subsets import (
    BySite,
    ShardCutter,
    Sites,
    array_metadata,
    capture_of,
    chosen_layers,
    commit_record,
    keeping,
    with_shards,
)
from fcdb.terminal import Reporter


def layers_to_drop(manifest: Manifest, layers: Layers | None, sites: Sites | None) -> BySite:
    """Return the stored layers to delete, by site. This is empty when only resuming a drop."""
    if layers is None and sites is None:
        if manifest.before_drop:
            return {}
        raise UsageError("Say what to drop, with `--layers`, `--sites` or both.")
    stored = manifest.layers_by_site
    # Repeating an interrupted command must finish it, so the options are resolved against the
    # manifest from before the drop.
    chosen = chosen_layers(_before_drop(manifest), layers, sites)
    dropped = {site: sorted({*chosen[site]} & {*stored.get(site, ())}) for site in chosen}
    _without(manifest, dropped)  # It refuses to leave nothing.
    return {site: numbers for site, numbers in dropped.items() if numbers}


def drop(
    folder: ExperimentFolder, layers: Layers | None, sites: Sites | None, reporter: Reporter
) -> int:
    """Delete the activations of some layers or sites, and return the number of bytes freed."""
    with folder.lock():
        folder = _reopened(folder)
        manifest = folder.manifest
        dropped = layers_to_drop(manifest, layers, sites)
        activations = folder.activations()
        names = [name for p in folder.partitions() for name in activations.shard_names(p)]
        for name in (*activations.metadata_names(), *names):
            require_inside(folder.path / GROUP / name, folder.path)
        require_inside(folder.commit_file(0), folder.path)
        n_bytes = folder_bytes(folder.path / GROUP)
        if manifest.before_drop:
            manifest = _finish(folder, reporter)
        if dropped:
            begun = replace(_without(manifest, dropped), before_drop=manifest.captures)
            folder.storage.put(MANIFEST, [begun.to_json()])
            _finish(_reopened(folder), reporter)
        n_bytes -= folder_bytes(folder.path / GROUP)
    refresh_catalog(folder.root)
    return n_bytes


def _reopened(folder: ExperimentFolder) -> ExperimentFolder:
    return ExperimentFolder(folder.root, folder.name)


def _before_drop(manifest: Manifest) -> Manifest:
    """Return the manifest as it was before any unfinished drop."""
    if not manifest.before_drop:
        return manifest
    sites = list(dict.fromkeys(capture.site for capture in manifest.before_drop))
    settings = replace(manifest.settings, sites=sites, attention="all")
    return replace(manifest, captures=manifest.before_drop, settings=settings)


def _without(manifest: Manifest, dropped: BySite) -> Manifest:
    kept = {
        site: [layer for layer in layers if layer not in dropped.get(site, ())]
        for site, layers in manifest.layers_by_site.items()
    }
    gone = {site: sorted({*manifest.dropped.get(site, ()), *dropped[site]}) for site in dropped}
    cut = keeping(manifest, {site: layers for site, layers in kept.items() if layers})
    return replace(cut, dropped=manifest.dropped | gone)


def _finish(folder: ExperimentFolder, reporter: Reporter) -> Manifest:
    """Finish a drop by deleting the stored data that the manifest no longer lists.

    Return the updated manifest. This is safe to repeat after a crash.
    """
    manifest, written = folder.manifest, set(folder.written())
    # Whole arrays go first, which makes room for the shards that are cut.
    for name in _array_names(manifest.before_drop) - _array_names(manifest.captures):
        array = folder.path / GROUP / name
        if lexists(array) or all_files_under(array):  # A half-deleted array may be hidden.
            discard(array)
    partitions = [partition for partition in folder.partitions() if partition.number in written]
    with reporter.progress(f"Dropping from {folder.name}", len(partitions)) as advance:
        for partition in partitions:
            with suppress(DamagedError):  # It stays as damaged as it was, for `verify` to find.
                _cut_partition(folder, partition)
            advance(1)
    finished = replace(manifest, before_drop=())
    end = partitions[-1].stop if partitions else Extent()
    for key, content in array_metadata(finished, end).items():
        folder.storage.put(key, [content])
    folder.storage.put(MANIFEST, [finished.to_json()])
    return finished


def _array_names(captures: tuple[Capture, ...]) -> set[str]:
    return {name for capture in captures for name in (capture.name, capture.dims[0])}


def _cut_partition(folder: ExperimentFolder, partition: Partition) -> None:
    record, manifest = commit_record(folder, partition.number), folder.manifest
    shards = {}
    for name in folder.activations().shard_names(partition):
        shards[name] = record["files"].get(name), record.get("fingerprints", {}).get(name)
        held, kept = capture_of(name, _before_drop(manifest)), capture_of(name, manifest)
        if held != kept:
            with suppress(DamagedError):
                shards[name] = _cut_shard(folder, name, held, kept, record)
    if (changed := with_shards(record, shards)) != record:
        folder.commit(partition, changed)


def _cut_shard(
    folder: ExperimentFolder, name: str, held: Capture, kept: Capture, record: dict[str, Any]
) -> tuple[int, str]:
    """Rewrite a shard with only the layers of `kept`, and return its size and fingerprint.

    `name` is the shard's path in the Zarr group, and `held` describes the array before the drop.
    `record` is the partition's commit, which the shard must match. A shard that has been cut
    already is left as it is.
    """
    activations, key = folder.activations(), f"{GROUP}/{name}"
    with folder.storage.reading(key):
        with suppress(ValueError):  # An index's checksum tells how many chunks it has.
            cut = ShardCutter(activations, name, kept, kept)
            return cut.size, cut.fingerprint
        shard = ShardCutter(activations, name, held, kept)
        if not shard.is_recorded_in(record):
            raise ValueError("it is not the file that was committed")

    def parts() -> Iterator[bytes]:
        with folder.storage.reading(key):
            yield from shard.parts(in_place=True)

    folder.storage.put(key, parts())
    return shard.cut_size, shard.cut_fingerprint
