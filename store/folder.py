"""One experiment's folder: its manifest, plan, commits and writer lock."""

import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal, NamedTuple
from urllib.parse import quote

import numpy as np
import pandas as pd
import pyarrow as pa

from fcdb.errors import DamagedError, NotApplicableError, NotFoundError, StoreError, UsageError
from fcdb.store.arrays import Activations, HalfDropped, Written
from fcdb.store.checked_json import digest, dump_checked
from fcdb.store.files import (
    LENSES,
    LinkError,
    atomic_write,
    cached_by_file,
    is_listed,
    lexists,
    local_folder,
    names_in,
    reading,
    require_inside,
    subfolders,
    writing,
)
from fcdb.store.int8 import Calibration, read_calibration, summarise_errors
from fcdb.store.layout import Extent, Partition
from fcdb.store.locations import Location, read_ahead
from fcdb.store.manifest import FORMAT_VERSION, Manifest, needs_causal_model
from fcdb.store.parquet import (
    CHARACTER_OFFSETS,
    QUERIES,
    RESPONSE_PREFIX,
    RUNS,
    TOKEN_PREFIX,
    Among,
    Footer,
    read_footer,
    read_matching,
    read_table,
)
from fcdb.store.plan import (
    columns_of,
    common_types,
    offset_columns,
    partitions_in,
    plan_digest,
    read_commit,
    read_runs,
    rows_in,
    with_columns,
)
from fcdb.store.sites import Capture
from fcdb.store.storage import DiskStorage, RemoteStorage, Storage, storage_at

REPORT, CATALOG = "report", "catalog.duckdb"
ANNOTATIONS, REPLACED_LABELS = "annotations", "replaced.parquet"
# Among a result's inputs, a column of labels is listed as if it were a file of this table.
LABELS = "queries"
PLAN_FILES = ("queries.parquet", "runs.parquet", "partitions.parquet")
_COPY_IT = (
    "It can still be read. To add to it, get write access, or work in a copy of the database."
)
_PARTS = ("manifest.json", "plan", "commits", "activations.zarr")
_OWN_FILES = ("plan/0000/partitions.parquet", "activations.zarr/readout/zarr.json")
_NAME = re.compile(r"\w[\w.+-]{0,99}", re.ASCII)
# A number is padded with zeros to a fixed width, and no further.
_PLAN_PART = re.compile(r"\d{4}|[1-9]\d{4}", re.ASCII)
_COMMIT = re.compile(r"(\d{6}|[1-9]\d{6,})\.json", re.ASCII)


def is_valid_name(name: str) -> bool:
    return bool(_NAME.fullmatch(name)) and not (
        name.lower() in (LENSES, REPORT) or name.startswith(CATALOG)
    )


def is_experiment(path: Location) -> bool:
    """Return whether a folder is an fcdb experiment, even one that has lost some files."""
    if sum(is_listed(path, part) for part in _PARTS) < 2:
        return False
    if any(lexists(path / file) for file in _OWN_FILES):
        return True
    with suppress(OSError, ValueError, TypeError):
        keys = set(json.loads((path / "manifest.json").read_bytes()))
        return keys >= {"format_version", "settings", "lens"}
    return False


def require_outside_experiments(root: Location) -> None:
    """Raise UsageError if the database `root` is an experiment's folder, or is inside one.

    `fcdb rm` deletes such a folder as a whole.
    """
    for folder in (root, *root.parents):
        if is_experiment(folder):
            raise UsageError(
                f"{folder} is an experiment. Name a database, such as the one it is in."
            )


def experiment_folders(root: Location) -> list[Location]:
    """List a database's experiment folders in order, including any with invalid names."""
    # Looking into fcdb's own folders would cost a bucket requests.
    paths = [p for p in subfolders(root) if p.name not in (LENSES, REPORT) or local_folder(p)]
    read_ahead(is_experiment, paths)
    return [path for path in paths if is_experiment(path)]


def experiment_names(root: Location) -> list[str]:
    return [folder.name for folder in experiment_folders(root) if is_valid_name(folder.name)]


class Coverage(NamedTuple):
    """The numbers of an experiment's stored and planned queries, excluding unrunnable ones."""

    n_stored: int
    n_planned: int

    @property
    def summary(self) -> str:
        return f"{self.n_stored:,} of {self.n_planned:,} queries"

    @property
    def note(self) -> str | None:
        """A warning that only some queries are covered, or None if every query is stored."""
        if self.n_stored == self.n_planned:
            return None
        return f"This covers only {self.summary}. Run the ingest again to store the rest."


@dataclass(eq=False)
class CallLog:
    """The versions of the inputs that one API call has read, and the locks that it holds.

    Every `ExperimentFolder` of that call shares it.
    """

    call: dict[str, Any] | None = None
    """The call, if it stores results. Otherwise its reads are not recorded."""
    versions: dict[tuple[str, ...], str] = field(default_factory=dict)
    """The version of each input when it was first read, by (experiment, [table, [file]])."""
    locked: set[str] = field(default_factory=set)
    """The experiments whose locks the call holds."""
    outer: "CallLog | None" = None
    """The log of the call that made this call, whose results depend on the same inputs."""

    def note(self, key: tuple[str, ...], find_version: Callable[[], str]) -> None:
        """Record an input's version, if this call stores results and has not read it before."""
        log: CallLog | None = self
        version = None
        while log and log.call is not None and key not in log.versions:
            version = log.versions[key] = version or find_version()
            log = log.outer


@dataclass(frozen=True)
class ExperimentFolder:
    """Access to one experiment's stored manifest, plan, commits and activations."""

    root: Location
    name: str
    log: CallLog = field(default_factory=CallLog, compare=False, repr=False)

    def __post_init__(self) -> None:
        if not is_valid_name(self.name):
            raise UsageError(
                f"{self.name!r} cannot name an experiment. Use up to 100 letters, digits and "
                f"'_.+-', starting with a letter or digit, and not {LENSES}, {REPORT} or {CATALOG}."
            )

    @cached_property
    def path(self) -> Location:
        return self.root / self.name

    @cached_property
    def results_path(self) -> Location:
        return self.path / "results"

    def sibling(self, name: str) -> "ExperimentFolder":
        """Return another experiment of the same database, which shares this one's `CallLog`."""
        return ExperimentFolder(self.root, name, self.log)

    def with_new_log(self) -> "ExperimentFolder":
        """Return this experiment with an empty log of reads, for a step that has its own inputs."""
        return ExperimentFolder(self.root, self.name, CallLog(self.log.call, {}, self.log.locked))

    def exists(self) -> bool:
        return (self.path / "manifest.json").exists() and is_experiment(self.path)

    @cached_property
    def manifest(self) -> Manifest:
        file = self.path / "manifest.json"
        try:
            return _read_manifest(file)
        except LinkError:
            with reading(file):  # It names the link.
                raise
        except OSError:
            return Manifest.read(file)  # It names the fault.

    @property
    def storage(self) -> DiskStorage | RemoteStorage:
        return storage_at(self.path)

    @property
    def shard_storage(self) -> DiskStorage | RemoteStorage:
        """The storage to which an ingest writes shards.

        In a bucket, its `put` raises FileExistsError for a shard that an earlier attempt stored.
        """
        return storage_at(self.path, owner=digest([self.manifest.id, repr(self.manifest.captures)]))

    def require_model(self) -> None:
        """Raise NotApplicableError if the experiment was imported, and so has no model or lens."""
        if self.exists() and self.manifest.origin:
            raise NotApplicableError(
                f"Experiment {self.name!r} was imported, so it has no model and no lens, which "
                "this call needs. Capture the activations with `fcdb ingest`, under another "
                "`--name`."
            )

    def require_causal_model(self) -> None:
        """Raise NotApplicableError unless the experiment's model predicts next tokens."""
        self.require_model()
        if self.manifest.is_encoder:
            raise needs_causal_model(f"The model of {self.name!r}")

    @property
    def lens_folder(self) -> Location:
        if self.manifest.lens is None:
            self.require_causal_model()
        return self.root / LENSES / str(self.manifest.lens)

    def activations(self) -> Activations:
        kind = HalfDropped if self.manifest.before_drop else Activations
        n_readers = self.storage.n_parallel_requests
        return kind(self.storage, self.manifest, self._commit_of, n_readers, self.calibration)

    def calibration(self) -> Calibration:
        """Return an int8 experiment's calibration, after checking it against the manifest."""
        with reading(file := self.path / self.manifest.calibration_file, "Restore it from a copy."):
            return read_calibration(file, self.manifest.calibration)

    def int8_errors(self) -> dict[str, dict[int, dict[str, float]]]:
        """Return the `median` and `largest` error that the commits record, by site and layer."""
        recorded = []
        for file in map(self.commit_file, self.committed() if self.manifest.calibration else ()):
            with reading(file):
                recorded.append(read_commit(file).errors)
        return summarise_errors(recorded, self.manifest.layers_by_site)

    def _commit_of(self, capture: Capture, place: int) -> Written:
        self.require_unchanged()
        number = int(np.searchsorted(self._starts[capture.axis], place, "right")) - 1
        with reading(file := self.commit_file(number)):
            return read_commit(file).shards

    def require_unchanged(self) -> "ExperimentFolder":
        """Return the experiment as it is now, or raise NotFoundError if it has lost anything.

        It has if it was removed or replaced, or if layers or sites were dropped, since its manifest
        was read. Added queries, layers and labels do not count.
        """
        self.storage.refresh_if_replaced()
        now = self.sibling(self.name)
        if not now.exists() or now.manifest.id != self.manifest.id:
            raise NotFoundError(
                f"Experiment {self.name!r} has been removed or made again since this array was "
                "selected. Select it again."
            )
        if not {*now.manifest.captures}.issuperset(self.manifest.captures):
            raise NotFoundError(
                f"Layers or sites have been dropped from experiment {self.name!r} since this array "
                "was selected. Select it again."
            )
        return now

    @cached_property
    def _starts(self) -> dict[str, Any]:
        starts = np.array([partition.start for partition in self.partitions()])
        return dict(zip(Extent._fields, starts.T, strict=True))

    def commit_file(self, number: int) -> Location:
        return self.path / "commits" / f"{number:06d}.json"

    def plan_parts(self) -> list[Location]:
        """Return the folders of the plan in order, one for each ingest that added queries."""
        found = set(filter(_PLAN_PART.fullmatch, names_in(self.path / "plan")))
        parts = [self._plan_part(number) for number in range(len(found) or self.exists())]
        if missing := [part for part in parts if part.name not in found]:
            last = f", or move {max(found)} elsewhere if it is a copy" if found else ""
            raise DamagedError(f"{missing[0]} is missing. Restore it from a copy{last}.")
        first_with: dict[str, Location] = {}
        for part in parts if len(parts) > 1 else ():
            if (first := first_with.setdefault(plan_digest(part), part)) != part:
                raise DamagedError(f"{part} is a copy of {first.name}. Move it elsewhere.")
        return parts

    def _plan_part(self, number: int) -> Location:
        return self.path / "plan" / f"{number:04d}"

    def partitions(self) -> list[Partition]:
        """Return every planned partition, committed or not."""
        return [partition for part in self.plan_parts() for partition in partitions_in(part)]

    def written(self) -> list[int]:
        """Return the numbers of all partitions that have a commit, whether readable or not."""
        return sorted(self._commit_digests())

    def committed(self) -> list[int]:
        """Return the numbers of the readable partitions.

        A partition is readable if it has a commit, as do all those that store its shared prefixes.
        """
        visible = set(self.written())
        for partition in self.partitions():
            if not visible.issuperset(partition.needs):
                visible.discard(partition.number)
        return sorted(visible)

    def n_queries(self) -> int:
        """Return the number of planned queries, including those that cannot be run."""
        return sum(read_footer(part / "queries.parquet").n_rows for part in self.plan_parts())

    def partitions_with(self, own: Sequence[int]) -> Sequence[int]:
        """Return the partitions that may hold runs of the queries whose partitions are `own`."""
        if not self.manifest.n_run_additions:
            return own
        first, planned = set(own), self.partitions()
        return [n for n in self.committed() if n in first or first.intersection(planned[n].needs)]

    def coverage(self) -> Coverage:
        counts: dict[int, int] = {}
        for part in self.plan_parts():
            counts |= _queries_by_partition(part / "queries.parquet")
        return Coverage(sum(counts.get(n, 0) for n in self.committed()), sum(counts.values()))

    def _commit_digests(self) -> dict[int, str | None]:
        """Return a digest of each written partition's shards, or None if its commit is faulty."""
        digests: dict[int, str | None] = {}
        commits = self.path / "commits"
        files = [commits / name for name in filter(_COMMIT.fullmatch, names_in(commits))]
        read_ahead(read_commit, files)
        for file in files:
            number, created = int(file.name.removesuffix(".json")), None
            try:
                recorded, _, shards, created, _ = read_commit(file)
            except (OSError, ValueError, LookupError, TypeError, AttributeError):
                recorded, shards = number, None  # Reading the partition says what is wrong.
            # Otherwise it is another partition's commit, or another experiment's.
            if recorded == number and (created is None or created == self.manifest.created):
                digests[number] = shards
        return digests

    def data_version(self) -> str:
        """Return a digest of the committed queries and shards, used to detect stale results."""
        commits = self._commit_digests()
        stored = [
            plan_digest(part)
            for part in self.plan_parts()
            if any(partition.number in commits for partition in partitions_in(part))
        ]
        identity = [self.manifest.created, self.manifest.settings.revision, self.manifest.lens]
        return digest([identity, stored, commits])

    def table_files(self, table: Literal["queries", "runs"]) -> list[Location]:
        """Return the file of a table for each part of the plan, with any annotations applied."""
        return [self.table_file(part, table) for part in self.plan_parts()]

    def table_file(self, part: Location, table: str) -> Location:
        name = f"{part.name}-{table}"
        for annotation in reversed(self.manifest.annotations):
            if name in annotation.tables:
                return self.path / ANNOTATIONS / annotation.id / f"{name}.parquet"
        return part / f"{table}.parquet"

    def history_files(self) -> list[Location]:
        """Return, for each annotation, the file of the values that it replaced."""
        return [self.path / ANNOTATIONS / a.id / REPLACED_LABELS for a in self.manifest.annotations]

    def annotation_files(self) -> list[Location]:
        """Return the files under `annotations/` that are in use."""
        tables = [*self.table_files("queries"), *self.table_files("runs")]
        return [f for f in tables if f.parent.parent.name == ANNOTATIONS] + self.history_files()

    def query_columns(self) -> dict[str, pa.DataType]:
        """Return the Arrow type of each column of `queries`, or a wider one if parts differ."""
        return common_types(self.table_files("queries"))

    def run_labels(self) -> dict[str, pa.DataType]:
        """Return the type of each of the user's columns of `runs`."""
        types = common_types(self.table_files("runs"))
        own = {*RUNS.names, *offset_columns(self.manifest)}
        prefixes = (TOKEN_PREFIX, RESPONSE_PREFIX)
        return {n: kind for n, kind in types.items() if n not in own and not n.startswith(prefixes)}

    def token_labels(self) -> dict[str, pa.DataType]:
        """Return the type of each of the user's columns of `tokens` that has single values."""
        return {
            label: kind.value_type
            for name, kind in common_types(self.table_files("runs")).items()
            if (label := name.removeprefix(TOKEN_PREFIX)) not in (name, *CHARACTER_OFFSETS)
            and not pa.types.is_nested(kind.value_type)
        }

    def note_labels(self, columns: Iterable[str]) -> None:
        """Record columns of queries, runs or tokens as inputs of the current call's results.

        The columns that no annotation can change are left out.
        """
        fixed = {*QUERIES.names, *self.manifest.sql_only}
        for name in (name.lower() for name in columns if self.log.call and name not in fixed):
            key = self.name, LABELS, quote(name, safe="")
            self.log.note(key, partial(self.manifest.label_version, name))

    def query_footers(self) -> list[Footer]:
        """Return the footers of the files of `queries`, except for parts that only add runs."""
        return [f for f in map(read_footer, self.table_files("queries")) if f.n_rows]

    def query_dtype(self, column: str) -> Any:
        """Return the NumPy type of a column of `queries`. Integers with gaps become floats."""
        footers = self.query_footers()
        kinds = {footer.columns.get(column) for footer in footers}
        is_whole = None not in kinds and not any(column in f.with_gaps for f in footers)
        if is_whole and kinds in ({pa.bool_()}, {pa.int64()}):
            return kinds.pop().to_pandas_dtype()
        return np.float64 if kinds <= {pa.int64(), pa.float64(), None} else object

    def queries(self, columns: list[str] | None = None, where: Any = None) -> pd.DataFrame:
        """Return the planned queries, committed or not, in the order in which they were given.

        `where` is an Arrow expression. With `columns`, it can also be a filter from `rows_in`.
        """
        frames = []
        for file in self.table_files("queries"):
            present = columns and [name for name in columns if name in columns_of(file)]
            self.note_labels(present or columns_of(file))
            if present and isinstance(where, dict):
                frames.append(read_matching(file, present, where))
            else:
                frames.append(read_table(file, columns=present, filters=where))
        # Through pandas, because a user's column can have another type in a later part.
        frames = [table.to_pandas() for table in [t for t in frames if len(t)] or frames[:1]]
        return pd.concat(frames, ignore_index=True).reindex(columns=columns)

    def runs(
        self, partitions: Sequence[int], columns: list[str], ids: Collection[str] | None = None
    ) -> pa.Table:
        """Return the rows of the `runs` table in these partitions, in storage order.

        If `ids` is given, only the runs of the queries with those ids are returned. `columns` can
        include the runs' labels, and with `TOKEN_PREFIX` the lists of their tokens' labels.
        """
        among = rows_in(partitions, ids)
        if {*RUNS.names, *offset_columns(self.manifest)}.issuperset(columns):
            # No annotation changes these, and the ingest's own files are never deleted.
            parts, wanted = self.plan_parts(), set(partitions)
            used = [p for p in parts if any(each.number in wanted for each in partitions_in(p))]
            files = (part / "runs.parquet" for part in used or parts[:1])
            return pa.concat_tables(read_runs(file, columns, among) for file in files)
        return self._labelled_runs(columns, among)

    def _labelled_runs(self, columns: list[str], among: Among) -> pa.Table:
        files, own = self.table_files("runs"), {*RUNS.names, *offset_columns(self.manifest)}
        self.note_labels(name.removeprefix(TOKEN_PREFIX) for name in columns if name not in own)
        types, tables = common_types(files), []
        for file in files:
            present = [name for name in columns if name in own or name in columns_of(file)]
            rows = read_runs(file, list(dict.fromkeys(["n_tokens", *present])), among)
            wanted = {name: rows[name].type if name in own else types[name] for name in columns}
            tables.append(with_columns(rows, wanted))
        return pa.concat_tables(tables)

    @contextmanager
    def lock(self, *, name_only: bool = False) -> Iterator[None]:
        """Hold the experiment's writer lock, or raise StoreError if another process has it.

        The lock is released if this process dies. With `name_only`, only the experiment's name in
        this database is locked, and its folder is neither locked nor cleared of unfinished writes.
        """
        with (
            writing(self.root, _COPY_IT),
            writing(self.path.resolve(), _COPY_IT) if self.path.is_symlink() else nullcontext(),
            ExitStack() as held,
        ):
            try:
                with_folder = not name_only and is_experiment(self.path)
                held.enter_context(storage_at(self.root).lock(self.name, with_folder=with_folder))
            except BlockingIOError as error:
                raise StoreError(
                    f"Another process is writing to experiment {self.name!r}. "
                    "Wait for it to finish, or stop it."
                ) from error
            yield

    @contextmanager
    def creating(self, manifest: Manifest) -> Iterator[Path]:
        """Yield a folder for the first plan part, then publish the new experiment atomically."""
        with atomic_write(self.path) as draft:
            part = draft / "plan" / "0000"
            part.mkdir(parents=True)
            (draft / "commits").mkdir()
            (draft / "manifest.json").write_bytes(manifest.to_json())
            Activations(DiskStorage(draft), manifest).create()
            yield part

    @contextmanager
    def appending(self, *, adds_runs: bool = False) -> Iterator[Path]:
        """Yield an empty folder in which to write the next plan part, and publish it on success.

        `adds_runs` says that the part has runs of queries that are in earlier parts.
        """
        part = self._plan_part(len(self.plan_parts()))
        for path in (part, self.commit_file(0), self.path / "activations.zarr" / "zarr.json"):
            require_inside(path, self.path)
        with atomic_write(part) as draft:
            draft.mkdir()
            yield draft
            # Before the part appears, so that no older fcdb can meet a run that it would misread.
            manifest = self.sibling(self.name).manifest
            if adds_runs or manifest.format_version < FORMAT_VERSION:
                manifest = replace(manifest, n_run_additions=manifest.n_run_additions + adds_runs)
                self.storage.put("manifest.json", [manifest.to_json()])

    def commit(self, partition: Partition, record: dict[str, Any]) -> None:
        """Write a partition's commit file with the fields of `record`, which makes it readable.

        Its shards must be stored already.
        """
        fields = stamped({"partition": partition.number} | record, self.manifest, self.storage)
        self.storage.put(
            f"commits/{self.commit_file(partition.number).name}", [dump_checked(fields)]
        )


def stamped(commit: dict[str, Any], manifest: Manifest, storage: Storage) -> dict[str, Any]:
    """Return a copy of a commit record that is ready to be written to `storage`.

    In a bucket, it gets the manifest's creation time as `experiment_created`, so that a late commit
    for a replaced experiment can be recognised. On a disk, that field is removed.
    """
    fields = {name: value for name, value in commit.items() if name != "experiment_created"}
    return (
        fields | {"experiment_created": manifest.created} if storage.allows_late_writes else fields
    )


@cached_by_file(2**10)
def _queries_by_partition(file: Location) -> dict[int, int]:
    counts = read_table(file, columns=["partition"])["partition"].drop_null().value_counts()
    return {entry["values"]: entry["counts"] for entry in counts.to_pylist()}


_read_manifest = cached_by_file(2**10)(Manifest.read)
