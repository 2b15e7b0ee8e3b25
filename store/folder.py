"""One experiment's folder: its manifest, plan, commits and writer lock."""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fcdb.errors import DamagedError, NotFoundError, StoreError, UsageError
from fcdb.store.arrays import Activations, Written
from fcdb.store.files import (
    cached_by_file,
    names_in,
    published,
    reading,
    remove_abandoned_drafts,
    require_inside,
)
from fcdb.store.layout import Extent, Partition, Variable
from fcdb.store.locks import LOCKS, locked, named_lock
from fcdb.store.manifest import Manifest
from fcdb.store.tables import RUN_SCALARS, read_table

LENSES, REPORT, CATALOG = "lenses", "report", "catalog.duckdb"
PLAN_FILES = ("queries.parquet", "runs.parquet", "partitions.parquet")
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


def is_experiment(path: Path) -> bool:
    """Return whether fcdb made this folder, which may have lost a part since."""
    if sum(os.path.lexists(path / part) for part in _PARTS) < 2:
        return False
    if any(os.path.lexists(path / file) for file in _OWN_FILES):
        return True
    with suppress(OSError, ValueError, TypeError):
        keys = set(json.loads((path / "manifest.json").read_bytes()))
        return keys >= {"format_version", "settings", "lens"}
    return False


def experiment_folders(root: Path) -> list[Path]:
    """List the experiments in order, with those that have been given names that are not valid."""
    return sorted(path for path in root.glob("[!.]*") if is_experiment(path))


def experiment_names(root: Path) -> list[str]:
    return [folder.name for folder in experiment_folders(root) if is_valid_name(folder.name)]


@dataclass(frozen=True)
class ExperimentFolder:
    root: Path
    name: str

    def __post_init__(self) -> None:
        if not is_valid_name(self.name):
            raise UsageError(
                f"{self.name!r} cannot name an experiment. Use up to 100 letters, digits and "
                f"'_.+-', starting with a letter or digit, and not {LENSES}, {REPORT} or {CATALOG}."
            )

    @property
    def path(self) -> Path:
        return self.root / self.name

    def exists(self) -> bool:
        return (self.path / "manifest.json").exists() and is_experiment(self.path)

    @cached_property
    def manifest(self) -> Manifest:
        return Manifest.read(self.path / "manifest.json")

    @property
    def lens_folder(self) -> Path:
        return self.root / LENSES / self.manifest.lens

    def activations(self) -> Activations:
        return Activations(self.path / "activations.zarr", self.manifest, self._commit_of)

    def _commit_of(self, variable: Variable, place: int) -> Written:
        # A lazy array can outlive its experiment, and its offsets would fit another badly.
        if not self.exists() or Manifest.read(self.path / "manifest.json") != self.manifest:
            raise NotFoundError(
                f"Experiment {self.name!r} has been removed or made again since this array was "
                "selected. Select it again."
            )
        number = int(np.searchsorted(self._starts[variable.ragged], place, "right")) - 1
        with reading(file := self.commit_file(number)):
            record = json.loads(file.read_bytes())
            return {"files": dict(record["files"]), "fingerprints": record.get("fingerprints", {})}

    @cached_property
    def _starts(self) -> dict[str, Any]:
        parts = (read_table(part / "partitions.parquet") for part in self.plan_parts())
        table = pa.concat_tables(part for part in parts if part.num_rows)
        return {axis: table[f"{axis}_start"].to_numpy() for axis in Extent._fields}

    def commit_file(self, number: int) -> Path:
        return self.path / "commits" / f"{number:06d}.json"

    @property
    def staging(self) -> Path:
        """Where a cluster's workers write."""
        return self.path / ".staging"

    def plan_parts(self) -> list[Path]:
        found = set(filter(_PLAN_PART.fullmatch, names_in(self.path / "plan")))
        parts = [self._plan_part(number) for number in range(len(found) or self.exists())]
        if missing := [part for part in parts if part.name not in found]:
            last = f", or move {max(found)} elsewhere if it is a copy" if found else ""
            raise DamagedError(f"{missing[0]} is missing. Restore it from a copy{last}.")
        first_with: dict[str, Path] = {}
        for part in parts if len(parts) > 1 else ():
            if (first := first_with.setdefault(_plan_digest(part), part)) != part:
                raise DamagedError(f"{part} is a copy of {first.name}. Move it elsewhere.")
        return parts

    def _plan_part(self, number: int) -> Path:
        return self.path / "plan" / f"{number:04d}"

    def partitions(self) -> list[Partition]:
        """Every planned partition, committed or not."""
        tables = (read_table(part / "partitions.parquet") for part in self.plan_parts())
        return [Partition.from_row(row) for table in tables for row in table.to_pylist()]

    def committed(self) -> list[int]:
        return sorted(self._commit_digests())

    def _commit_digests(self) -> dict[int, str | None]:
        """Return a digest of each committed partition's shards, or None if its commit is faulty."""
        digests: dict[int, str | None] = {}
        commits = self.path / "commits"
        for name in filter(_COMMIT.fullmatch, names_in(commits)):
            number = int(name.removesuffix(".json"))
            try:
                recorded, shards = _read_commit(commits / name)
            except (OSError, ValueError, LookupError, TypeError):
                recorded, shards = number, None  # Reading the partition says what is wrong.
            if recorded == number:  # Otherwise it is a copy of another partition's commit.
                digests[number] = shards
        return digests

    def data_version(self) -> str:
        """Return a digest of the committed queries and shards. Results of another are stale."""
        commits = self._commit_digests()
        stored = (p for p in self.plan_parts() if not commits.keys().isdisjoint(_numbers_in(p)))
        identity = [self.manifest.created, self.manifest.settings.revision, self.manifest.lens]
        return digest([identity, list(map(_plan_digest, stored)), commits])

    def queries(self, columns: list[str] | None = None) -> pd.DataFrame:
        """Every planned query, committed or not, in the order in which they were given."""
        parts = (read_table(p / "queries.parquet", columns=columns) for p in self.plan_parts())
        # Through pandas, because a user's column can have another type in a later part.
        return pd.concat([part.to_pandas() for part in parts], ignore_index=True)

    def runs(self, partitions: Sequence[int], columns: list[str] = RUN_SCALARS) -> pa.Table:
        """The runs in these partitions, in storage order."""
        number = pc.field("partition")
        # The bounds let Parquet skip row groups.
        wanted = (number >= min(partitions, default=0)) & (number <= max(partitions, default=0))
        wanted &= number.isin(pa.array(partitions, pa.int64()))
        files = (part / "runs.parquet" for part in self.plan_parts())
        return pa.concat_tables(read_table(f, columns=columns, filters=wanted) for f in files)

    @contextmanager
    def lock(self, *, name_only: bool = False) -> Iterator[None]:
        """Be the experiment's only writer. The system frees the lock if this process dies.

        With `name_only`, only its name in this database is held, and its folder is left alone.
        """
        with ExitStack() as held:
            try:
                held.enter_context(locked(named_lock(self.root, self.name)))
                for file in () if name_only else self._folder_locks():
                    held.enter_context(locked(file))
            except BlockingIOError as error:
                raise StoreError(
                    f"Another process is writing to experiment {self.name!r}. "
                    "Wait for it to finish, or stop it."
                ) from error
            if not name_only:
                self._clear_unfinished_work()
            yield

    def _folder_locks(self) -> Iterator[Path]:
        if not is_experiment(self.path):
            return
        # Links can give an experiment other names, in any database, so it has a lock of its own.
        real = self.path.resolve()
        yield real / ".lock"
        # The ingest that made the folder has only the lock of its name.
        if self.path.is_symlink() and (creator := real.parent / LOCKS / real.name).exists():
            yield creator

    def _clear_unfinished_work(self) -> None:
        folders = [self.root, self.root / LENSES]
        if is_experiment(self.path):
            folders += [self.path / "plan", self.path / "commits"]
            if not (self.path / "results").is_symlink():
                folders += self.path.glob("results/*")
            if self.staging.is_symlink():
                self.staging.unlink()
            shutil.rmtree(self.staging, ignore_errors=True)
        for folder in folders:
            remove_abandoned_drafts(folder)

    @contextmanager
    def creating(self, manifest: Manifest) -> Iterator[Path]:
        """Yield a folder for the first plan part. The experiment then appears whole."""
        with published(self.path) as draft:
            part = draft / "plan" / "0000"
            part.mkdir(parents=True)
            (draft / "commits").mkdir()
            (draft / "manifest.json").write_text(manifest.to_json())
            Activations(draft / "activations.zarr", manifest).create()
            yield part

    @contextmanager
    def appending(self) -> Iterator[Path]:
        """Yield a folder for a further plan part."""
        part = self._plan_part(len(self.plan_parts()))
        for path in (part, self.commit_file(0), self.path / "activations.zarr" / "zarr.json"):
            require_inside(path, self.path)
        with published(part) as draft:
            draft.mkdir()
            yield draft

    def commit(self, partition: Partition, record: dict[str, Any]) -> None:
        """Make a partition visible. Its shards must be on disk already."""
        require_inside(file := self.commit_file(partition.number), self.path)
        with published(file) as draft:
            draft.write_text(json.dumps({"partition": partition.number} | record) + "\n")


def digest(value: object) -> str:
    """Return a short digest of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


@cached_by_file(2**16)
def _read_commit(file: Path) -> tuple[int, str]:
    record = json.loads(file.read_bytes())
    return record["partition"], digest([record["files"], record.get("fingerprints")])


def _plan_digest(part: Path) -> str:
    with reading(file := part / "queries.parquet"):
        return _file_digest(file)


@cached_by_file(2**12)
def _file_digest(file: Path) -> str:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()


def _numbers_in(part: Path) -> list[int]:
    with reading(file := part / "partitions.parquet"):
        return _partition_numbers(file)


@cached_by_file(2**12)
def _partition_numbers(file: Path) -> list[int]:
    return [row["partition"] for row in read_table(file).to_pylist()]
