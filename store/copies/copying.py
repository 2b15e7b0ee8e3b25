"""Copying an experiment's lens, plan, partitions and results, skipping what the copy has."""

import json
import warnings
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import compress

from fcdb.errors import FcdbError, StoreError, UsageError
from fcdb.store.arrays import GROUP, Activations
from fcdb.store.catalog_file import refresh_catalog
from fcdb.store.checked_json import dump_checked
from fcdb.store.copies.destination import (
    Destination,
    begin_hidden,
    publish,
)
from fcdb.store.copies.results import checked_table, files_in_order, update_results
from fcdb.store.files import LENSES, free_bytes, reading
from fcdb.store.folder import (
    ANNOTATIONS,
    PLAN_FILES,
    CallLog,
    ExperimentFolder,
    require_outside_experiments,
    stamped,
)
from fcdb.store.layout import Extent, Partition
from fcdb.store.lens import lens_files, read_lens
from fcdb.store.locations import Location
from fcdb.store.manifest import FORMAT_VERSION, Manifest
from fcdb.store.model_record import ModelRecord
from fcdb.store.plan import partitions_in, plan_digest, shards_digest
from fcdb.store.projections import projected_widths, projection_files
from fcdb.store.remote.outages import N_REQUESTS, RequestPool, in_parallel
from fcdb.store.remote.snapshot import MANIFEST
from fcdb.store.results import result_tables
from fcdb.store.sites import Capture
from fcdb.store.staleness import Staleness
from fcdb.store.storage import blocks_of, storage_at
from fcdb.store.subsets import (
    BySite,
    ShardCutter,
    array_metadata,
    capture_of,
    commit_record,
    describe_choice,
    extended,
    keeping,
    with_shards,
)
from fcdb.terminal import Reporter, human_size

# Shards are uploaded from memory, so this limits the bytes that are in flight.
BYTES_UNDER_WAY = 2**29


def copy_experiment(
    source: ExperimentFolder, target: ExperimentFolder, kept: BySite, reporter: Reporter
) -> None:
    """Copy the experiment `source` to `target`, or bring an existing copy up to date.

    `kept` gives the layers to copy for each site. Raise `StoreError` if `target` exists but is
    another experiment, or a copy that has diverged from `source`.
    """
    _require_elsewhere(source, target)
    copy = _Copy.of(source, kept, reporter)
    with target.lock():
        storage_at(target.root).wait_until_unlocked(LENSES)  # `clean` may be removing lenses.
        (copy.update if target.exists() else copy.create)(target)
    refresh_catalog(target.root)
    with suppress(FcdbError):  # The copy is whole, whatever has become of its source.
        _report_stale(source, ExperimentFolder(target.root, target.name), reporter)


@dataclass(frozen=True)
class _Copy:
    """A snapshot of what an experiment has committed, with the methods that copy it.

    The snapshot lets the experiment be copied while another process is still writing to it.
    """

    source: ExperimentFolder
    results: dict[str, Location]
    partitions: list[Partition]
    parts: list[Location]
    manifest: Manifest
    """The manifest of the copy, which may have fewer layers than the source."""
    reporter: Reporter

    @classmethod
    def of(cls, source: ExperimentFolder, kept: BySite, reporter: Reporter) -> "_Copy":
        # In the reverse of the order in which they are written, so that each finds all it needs.
        results, committed = files_in_order(source), set(source.committed())
        parts = source.plan_parts()
        source.require_unchanged()
        source = ExperimentFolder(source.root, source.name)  # Growth can upgrade the manifest.
        source.manifest.require_no_drop()
        partitions = [p for part in parts for p in partitions_in(part) if p.number in committed]
        manifest = replace(keeping(source.manifest, kept), extending=())
        return cls(source, results, partitions, parts, manifest, reporter)

    def create(self, target: ExperimentFolder) -> None:
        if storage_at(target.root).is_taken(target.name):
            raise StoreError(
                f"{target.path} exists, but is not an experiment. Choose another `--name`."
            )
        manifest = self.manifest.to_json()
        if self.manifest.format_version < FORMAT_VERSION:  # So that its own release can read it.
            manifest = b"".join(blocks_of(self.source.path / MANIFEST))
        hidden, present = begin_hidden(target, manifest)
        arrived = in_parallel(partial(self._has_arrived, hidden, present), self.partitions)
        done = {partition.number for partition in compress(self.partitions, arrived)}
        self._copy_partitions(hidden, target, done)
        self._copy_lens(target.root)
        written = {key for partition in self.partitions for key in self._keys_of(partition)}
        for key, parts in self._other_files():
            hidden.put(key, parts)
            written.add(key)
        hidden.storage.delete(present - written)
        self.source.require_unchanged()
        publish(hidden, target, manifest)

    def update(self, target: ExperimentFolder) -> None:
        done, n_parts = set(target.written()), len(target.plan_parts())
        self._require_same_experiment(target, done)
        self._copy_lens(target.root)
        destination = Destination(target.path)
        if len(self.parts) > n_parts and target.manifest.format_version < FORMAT_VERSION:
            destination.put(MANIFEST, [target.manifest.to_json()])  # As a growing ingest does.
        for part in self.parts[n_parts:]:
            for name in PLAN_FILES:
                checked_table(part / name)
            destination.put_folder(f"plan/{part.name}", {name: part / name for name in PLAN_FILES})
        if self._new_arrays(target):
            target = self._add_arrays(destination, target, done)
        if len(self.manifest.annotations) > len(target.manifest.annotations):
            for key, parts in self._annotations():
                if not (target.path / key).exists():
                    destination.put(key, parts)
            annotated = replace(target.manifest, annotations=self.manifest.annotations)
            destination.put(MANIFEST, [annotated.to_json()])
        if not done.issuperset(partition.number for partition in self.partitions):
            target.activations().grow(self._end)
        self._copy_partitions(destination, target, done)
        afresh = ExperimentFolder(target.root, target.name, CallLog(locked={target.name}))
        for file in update_results(self.source, self.results, afresh):
            message = f"The copy had another version of a result. It is kept as {file}."
            warnings.warn(message, stacklevel=1)

    def _require_same_experiment(self, target: ExperimentFolder, done: set[int]) -> None:
        remedy = f"Choose another `--name`, or remove it there with `fcdb rm {target.name}`."
        if target.manifest.id != self.manifest.id:
            raise StoreError(f"{target.path} is another experiment. {remedy}")
        target.manifest.require_no_drop()
        parts = zip(self.parts, target.plan_parts(), strict=False)
        if any(plan_digest(ours) != plan_digest(theirs) for ours, theirs in parts) or any(
            shards_digest(commit_record(self.source, n)) != shards_digest(commit_record(target, n))
            for n in done.intersection(partition.number for partition in self.partitions)
        ):
            raise StoreError(
                f"{target.path} is a copy of this experiment, but the two have since been "
                f"ingested into separately. {remedy}"
            )
        annotations = zip(self.manifest.annotations, target.manifest.annotations, strict=False)
        if any(ours != theirs for ours, theirs in annotations):
            raise StoreError(
                f"{target.path} is a copy of this experiment, but the two have since been "
                f"annotated separately. {remedy}"
            )
        held, wanted = target.manifest.layers_by_site, self.manifest.layers_by_site
        has_them = all({*layers} <= {*held.get(site, ())} for site, layers in wanted.items())
        numbers = {partition.number for partition in self.partitions}
        has_every_query = len(self.parts) <= len(target.plan_parts()) and done >= numbers
        is_alike = target.manifest.stored == self.manifest.stored and {*self.manifest.captures} <= {
            *target.manifest.captures
        }
        can_extend = self._new_arrays(target) and done <= numbers
        if not (is_alike or can_extend or (has_them and has_every_query)):
            difference = f"holds {describe_choice(held)}, not {describe_choice(wanted)}"
            raise StoreError(
                f"{target.path} is a copy that "
                f"{'was extended separately' if held == wanted else difference}. "
                f"Give the same `--layers` and `--sites`. Or: {remedy}"
            )

    def _new_arrays(self, target: ExperimentFolder) -> list[Capture]:
        """Return the arrays that the copy lacks, if extensions since it was made added them all."""
        ours, theirs = self.manifest, target.manifest
        held = [capture for capture in ours.captures if capture.extension <= theirs.n_extensions]
        is_same = not theirs.extending and all(map(theirs.captures.__contains__, held))
        is_same &= replace(ours, captures=(*held,)).layers_by_site == theirs.layers_by_site
        return [capture for capture in ours.captures if is_same and capture not in held]

    def _add_arrays(
        self, destination: Destination, target: ExperimentFolder, done: set[int]
    ) -> ExperimentFolder:
        """Copy the `_new_arrays` of the partitions that the copy has, and return it reopened."""
        added = replace(
            self, manifest=replace(self.manifest, captures=(*self._new_arrays(target),))
        )
        for key, content in array_metadata(added.manifest, self._end).items():
            destination.put(key, [content])
        for partition in (partition for partition in self.partitions if partition.number in done):
            record = commit_record(target, partition.number)
            if not record["files"].keys() >= {*added._shard_names(partition)}:
                target.commit(
                    partition, extended(record, added._copy_partition(destination, partition))
                )
        for key, parts in self._calibration():
            destination.put(key, parts)
        manifest = replace(self.manifest, annotations=target.manifest.annotations)
        destination.put(MANIFEST, [manifest.to_json()])
        return target.sibling(target.name)

    @property
    def _end(self) -> Extent:
        return self.partitions[-1].stop if self.partitions else Extent()

    def _other_files(self) -> Iterator[tuple[str, Iterator[bytes]]]:
        for key, content in array_metadata(self.manifest, self._end).items():
            yield key, iter([content])
        for part in self.parts:
            yield from ((f"plan/{part.name}/{n}", checked_table(part / n)) for n in PLAN_FILES)
        yield from self._calibration()
        yield from self._annotations()
        if ModelRecord.read(self.source):
            yield "model.json", blocks_of(self.source.path / "model.json")
        # A writer in the source may have deleted a result since.
        yield from ((k, checked_table(file)) for k, file in self.results.items() if file.exists())

    def _calibration(self) -> Iterator[tuple[str, Iterator[bytes]]]:
        if self.manifest.calibration:
            self.source.calibration()  # It raises if the file is damaged.
            name = self.manifest.calibration_file
            yield name, blocks_of(self.source.path / name)

    def _annotations(self) -> Iterator[tuple[str, Iterator[bytes]]]:
        for file in self.source.annotation_files():
            yield f"{ANNOTATIONS}/{file.parent.name}/{file.name}", checked_table(file)

    def _copy_lens(self, root: Location) -> None:
        if self.manifest.lens is None:
            return
        lens, lenses = self.source.lens_folder, Destination(root / LENSES)
        if not (root / LENSES / lens.name).exists():
            read_lens(lens)
            files = {name: lens / name for name in lens_files(lens)}
            try:
                Destination(root).put_folder(f"{LENSES}/{lens.name}", files)
            except OSError:
                if not (root / LENSES / lens.name).exists():  # Or another writer was first.
                    raise
        needed = projected_widths(self.manifest.captures)
        for place, file in projection_files(self.source).items():
            key = f"{lens.name}/{file.name}"
            if place in needed and file.exists() and not (lenses.folder / key).exists():
                lenses.put(key, checked_table(file))

    @cached_property
    def _activations(self) -> Activations:
        return self.source.activations()

    def _shard_names(self, partition: Partition) -> list[str]:
        return list(replace(self._activations, manifest=self.manifest).shard_names(partition))

    def _keys_of(self, partition: Partition) -> list[str]:
        commit = f"commits/{self.source.commit_file(partition.number).name}"
        return [commit, *(f"{GROUP}/{name}" for name in self._shard_names(partition))]

    def _has_arrived(self, hidden: Destination, present: set[str], partition: Partition) -> bool:
        keys = self._keys_of(partition)
        if not present.issuperset(keys):
            return False
        record = commit_record(self.source, partition.number)
        arrived = json.loads(b"".join(hidden.storage.get_uncached(keys[0])))
        return shards_digest(arrived) == shards_digest(record)

    def _n_bytes(self, partition: Partition) -> int:
        """Estimate the number of bytes to copy for a partition."""
        sizes, n_bytes = commit_record(self.source, partition.number)["files"], 0
        for name in self._shard_names(partition):
            held, kept = (capture_of(name, m) for m in (self.source.manifest, self.manifest))
            n_bytes += sizes.get(name, 0) * len(kept.layers) // len(held.layers)
        return n_bytes

    def _copy_partitions(
        self, destination: Destination, target: ExperimentFolder, done: Collection[int]
    ) -> None:
        if not (due := [p for p in self.partitions if p.number not in done]):
            self.reporter.say("The copy has every stored query already.")
            return
        sizes = [self._n_bytes(partition) for partition in due]
        if sum(sizes) > (free := free_bytes(target.root)):
            raise StoreError(
                f"The copy needs about {human_size(sum(sizes))}, but {human_size(free)} is free "
                f"at {target.root}. Free some space, or choose fewer `--layers` or `--sites`."
            )
        n_threads = min(max(BYTES_UNDER_WAY // max(*sizes, 1), 2), N_REQUESTS)
        copy_one = partial(self._copy_partition, destination)
        pool = RequestPool(n_threads)
        try:
            with self.reporter.progress(f"Copying {human_size(sum(sizes))}", sum(sizes)) as advance:
                # In order, as an ingest commits them.
                for partition, size, record in zip(
                    due, sizes, pool.map(copy_one, due), strict=True
                ):
                    record = stamped(record, self.manifest, target.storage)
                    destination.put(self._keys_of(partition)[0], [dump_checked(record)])
                    advance(size)
        finally:
            pool.shutdown(cancel_futures=True)

    def _copy_partition(self, destination: Destination, partition: Partition) -> dict[str, object]:
        """Copy a partition's shards, and return the commit record for the caller to write."""
        record, shards = commit_record(self.source, partition.number), {}

        def checked(name: str) -> Iterator[bytes]:
            held, kept = (capture_of(name, m) for m in (self.source.manifest, self.manifest))
            try:
                with reading(self.source.path / GROUP / name):
                    shard = ShardCutter(self._activations, name, held, kept)
                    if not shard.is_recorded_in(record):
                        raise ValueError("it is not the file that was committed")
                    yield from shard.parts()
            except StoreError:
                self.source.require_unchanged()  # That may be the true cause.
                raise
            shards[name] = shard.cut_size, shard.cut_fingerprint

        for name in self._shard_names(partition):
            destination.put(f"{GROUP}/{name}", checked(name))
        return with_shards(record, shards)


def _require_elsewhere(source: ExperimentFolder, target: ExperimentFolder) -> None:
    if source.path.resolve() == target.path.resolve():
        raise UsageError(
            f"{target.path} is the experiment itself. Give another database or `--name`."
        )
    if target.root.is_file():
        raise UsageError(f"{target.root} is a file, but a database is a folder. Name the folder.")
    require_outside_experiments(target.root)


def _report_stale(source: ExperimentFolder, copy: ExperimentFolder, reporter: Reporter) -> None:
    is_stale = Staleness().is_stale
    tables = [t for t in result_tables(source) if is_stale(copy, t) and not is_stale(source, t)]
    if tables:
        reporter.say(
            f"These results are stale in the copy: {', '.join(tables)}. If they use another "
            "experiment, copy that too, under its own name. If the source has grown, copy again."
        )
