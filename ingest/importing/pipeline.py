"""Run an import from start to finish. The experiment stays hidden until it is whole."""

import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence, Sized
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow as pa

from fcdb.errors import FcdbError, SettingsMismatchError, StoreError, UsageError
from fcdb.ingest.importing.arrays import from_python, parse_dims
from fcdb.ingest.importing.exports import from_export
from fcdb.ingest.importing.files import files_in, from_files
from fcdb.ingest.importing.manifests import Declared, final_manifest, first_manifest
from fcdb.ingest.importing.packing import Pack, Packer
from fcdb.ingest.importing.rows import count_mismatch, in_order_of_rows, with_rows
from fcdb.ingest.importing.source import Source
from fcdb.ingest.placement import Placer
from fcdb.ingest.plan_part import PlanPart
from fcdb.queries import Map, Record, load_records
from fcdb.store.arrays import Activations
from fcdb.store.catalog_file import refresh_catalog
from fcdb.store.copies.destination import begin_hidden, publish
from fcdb.store.files import discard, require_inside
from fcdb.store.folder import PLAN_FILES, ExperimentFolder, require_outside_experiments
from fcdb.store.layout import Partition
from fcdb.store.locations import Location
from fcdb.store.manifest import Manifest, describe_layers
from fcdb.store.shards import map_ahead
from fcdb.store.storage import MARKER, DiskStorage, blocks_of, storage_at
from fcdb.store.subsets import array_metadata
from fcdb.terminal import Reporter

# The partitions that are checked and written while the next one is read.
N_PENDING = 3


def open_source(
    source: Any,
    queries: Any,
    map: Map | None,
    layers: list[int] | None,
    dims: str | Sequence[str] | None,
    tensor: str | None,
) -> Source:
    """Open the activations and the rows of `import_activations`, and pair them."""
    rows: Iterable[Record] | None = None if queries is None else load_records(queries, map).queries
    order = None if dims is None else parse_dims(dims)
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        if tensor is None and (export := from_export(path, layers)):
            if order:
                raise UsageError(
                    f"{path} is an export, whose dimensions are known. Leave out `--dims`."
                )
            return with_rows(export, rows)
        files, is_listed = [path] if path.is_file() else files_in(path), False
        is_whole = path.is_file()
    elif _is_list_of_paths(source):
        files, is_listed, is_whole = [Path(file).expanduser() for file in source], True, False
    else:
        files = []
    if files and rows is not None and not is_whole:
        rows = list(rows)
        files = in_order_of_rows(files, rows, is_listed=is_listed)
    if files:
        opened = from_files(files, layers, order, tensor, is_whole=is_whole)
    else:
        opened = from_python(source, layers, order)
    # Where both counts are known, a mistake shows before anything is written.
    counted = queries if isinstance(queries, list) and not map else rows
    if isinstance(counted, Sized) and opened.n_queries not in (None, len(counted)):
        raise count_mismatch(opened, opened.n_queries or 0, len(counted))
    return with_rows(opened, rows)


def _is_list_of_paths(source: Any) -> bool:
    is_list = isinstance(source, list | tuple) and bool(source)
    return is_list and all(isinstance(entry, str | os.PathLike) for entry in source)


def run_import(
    folder: ExperimentFolder, source: Source, declared: Declared, reporter: Reporter
) -> None:
    """Store `source` as a new experiment, or check that the experiment holds just that already."""
    first = next(source.examples)
    source = replace(source, examples=chain([first], source.examples))
    manifest = first_manifest(source, first, declared)
    [capture], store_dtype = manifest.captures, manifest.settings.store_dtype
    packer = Packer(first, source.layers, store_dtype, manifest.tilings["token"].shard)
    reporter.say(
        f"Reading {source.description}: {capture.site} at layer(s) "
        f"{describe_layers(capture.layers)}, with {capture.width:,} units, stored as {store_dtype}."
    )
    job = _Import(source, declared, manifest, packer, reporter)
    if folder.exists():
        job.require_stored_in(folder)
        reporter.say("Everything is stored already.")
        return
    require_outside_experiments(folder.root)
    with folder.lock():
        if storage_at(folder.root).is_taken(folder.name):
            raise StoreError(f"{folder.path} exists already. Choose another `--name`.")
        job.create(folder)
    refresh_catalog(folder.root)
    if packer.has_gaps and source.has_token_axis:
        reporter.say("The export has only some tokens, so `position` now counts those, from 0.")


@dataclass(frozen=True)
class _HiddenFolder(ExperimentFolder):
    """An experiment that is being built, and has no manifest in its folder yet."""

    planned: Manifest = field(kw_only=True)

    @cached_property
    def path(self) -> Location:
        return storage_at(self.root).hidden_folder(self.name)

    @cached_property
    def manifest(self) -> Manifest:
        return self.planned


@dataclass(frozen=True)
class _Import:
    source: Source
    declared: Declared
    manifest: Manifest
    """The manifest as far as the first example shows it."""
    packer: Packer
    reporter: Reporter

    def create(self, folder: ExperimentFolder) -> None:
        # What a killed import left is not reused, since a source's values may differ each time.
        remains = storage_at(folder.root).hidden_folder(folder.name)
        require_inside(remains / MARKER, folder.root)
        if remains.exists():
            discard(remains)
        hidden, _ = begin_hidden(folder, self.manifest.to_json())
        try:
            with tempfile.TemporaryDirectory(prefix="fcdb-") as local:
                draft = _HiddenFolder(folder.root, folder.name, planned=self.manifest)
                part = self._write_partitions(draft, Path(local))
                columns = [column.name for column in part.user_columns().values()]
                manifest = self._final_manifest(columns)
                part.write(Path(local), manifest, [], lambda _: None, self.source.run_columns)
                for name in PLAN_FILES:
                    hidden.put(f"plan/0000/{name}", blocks_of(Path(local, name)))
            for key, content in array_metadata(manifest, part.partitions[-1].stop).items():
                hidden.put(key, [content])
        except BaseException:
            with suppress(FcdbError, OSError):  # `clean` removes whatever stays.
                discard(hidden.folder)
            raise
        publish(hidden, folder, manifest.to_json())

    def _write_partitions(self, draft: _HiddenFolder, local: Path) -> PlanPart:
        """Write and commit every partition, and return their plan. `local` is a scratch folder."""
        manifest, part = self.manifest, PlanPart(pa.schema([]), 0, {})
        [capture], placer = manifest.captures, Placer(manifest.tilings, [], [], "none")
        # The arrays' length is not known yet, so their metadata is stored last.
        activations = Activations(DiskStorage(local), manifest, n_readers=1)
        activations.create()

        def placed() -> Iterator[tuple[Partition, Pack]]:
            for pack in self.packer.packs(self.source.examples):
                entries = list(placer.place(pack.queries))
                part.add(pack.queries, entries)
                assert len(entries) <= 1  # A pack keeps within the limits of a partition.
                yield from ((entry.partition, pack) for entry in entries)

        def write(entry: tuple[Partition, Pack]) -> int:
            partition, pack = entry
            pack.require_finite(list(capture.layers))
            written = activations.write(partition, {capture: pack.values}, draft.storage)
            draft.commit(partition, {"method": "import"} | written)
            return len(pack.queries)

        total = self.source.n_queries
        with self.reporter.progress("Importing", total) if total else nullcontext(int) as advance:
            for n_queries in map_ahead(write, placed(), N_PENDING, N_PENDING - 1):
                advance(n_queries)
        if not part.partitions:
            raise UsageError("No query of the export has a state, so there is nothing to import.")
        return part

    def _final_manifest(self, columns: list[str]) -> Manifest:
        return final_manifest(self.manifest, self.source, self.packer, columns, self.declared)

    def require_stored_in(self, folder: ExperimentFolder) -> None:
        """Raise SettingsMismatchError unless this very import made the existing experiment."""
        stored, fault = folder.manifest, None
        if stored.origin is None:
            fault = "was captured from a model"
        elif (stored.model, stored.settings) != (self.manifest.model, self.manifest.settings):
            fault = "has another model, site, layers or type"
        elif folder.coverage().note:
            fault = "has lost some of its queries"
        else:
            for _ in self.packer.packs(self.source.examples):
                pass
            origin = self._final_manifest([]).origin
            assert origin is not None
            if replace(origin, source=stored.origin.source) != stored.origin:
                fault = "holds other activations, rows or options"
        if fault:
            raise SettingsMismatchError(
                f"Experiment {folder.name!r} exists and {fault}. An import never changes an "
                f"experiment. Choose another `--name`, or first run `fcdb rm {folder.name}`."
            )
