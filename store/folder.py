"""One experiment's folder: its manifest, plan, commits and writer lock."""

import hashlib
import json
import re
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from filelock import FileLock, Timeout

from fcdb.errors import DamagedError, NotFoundError, StoreError, UsageError
from fcdb.store.arrays import Activations, Written
from fcdb.store.files import published, reading, remove_abandoned_drafts
from fcdb.store.layout import Extent, Partition, Variable
from fcdb.store.manifest import Manifest
from fcdb.store.tables import RUN_SCALARS, read_table

LENSES, REPORT, CATALOG = "lenses", "report", "catalog.duckdb"
_PARTS = ("manifest.json", "plan", "commits", "activations.zarr")
_NAME = re.compile(r"\w[\w.+-]{0,99}", re.ASCII)


def is_valid_name(name: str) -> bool:
    return bool(_NAME.fullmatch(name)) and not (
        name.lower() in (LENSES, REPORT) or name.startswith(CATALOG)
    )


def experiment_folders(root: Path) -> list[Path]:
    """They are in order. Some may have lost a part, or been given names that are not valid."""
    found = Counter(path.parent for part in _PARTS for path in root.glob(f"*/{part}"))
    return sorted(folder for folder, n_parts in found.items() if n_parts > 1)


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
        return (self.path / "manifest.json").exists()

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
        found = set((self.path / "plan").glob("[0-9]*"))
        parts = [self._plan_part(number) for number in range(len(found) or self.exists())]
        if strays := [part for part in found if not part.name.isdecimal()]:
            raise DamagedError(f"fcdb did not write {strays[0]}. Move it elsewhere.")
        if missing := [part for part in parts if part not in found]:
            raise DamagedError(f"{missing[0]} is missing. Restore it from a copy.")
        return parts

    def _plan_part(self, number: int) -> Path:
        return self.path / "plan" / f"{number:04d}"

    def partitions(self) -> list[Partition]:
        """Every planned partition, committed or not."""
        tables = (read_table(part / "partitions.parquet") for part in self.plan_parts())
        return [Partition.from_row(row) for table in tables for row in table.to_pylist()]

    def committed(self) -> list[int]:
        names = (file.stem for file in (self.path / "commits").glob("*.json"))
        return sorted(int(name) for name in names if name.isdecimal())

    def data_version(self) -> str:
        """Changes whenever the committed data does, which makes older results stale."""
        contents = [self.manifest.settings.revision, self.manifest.lens, self.committed()]
        return hashlib.sha256(json.dumps(contents).encode()).hexdigest()[:16]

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
    def lock(self) -> Iterator[None]:
        """Be the experiment's only writer. The system frees the lock if this process dies."""
        lock = FileLock(self.root / ".locks" / self.name, blocking=False)
        try:
            lock.acquire()
        except Timeout as error:
            raise StoreError(
                f"Another process is writing to experiment {self.name!r}. "
                "Wait for it to finish, or stop it."
            ) from error
        try:
            own = (self.path / "plan", self.path / "commits", *self.path.glob("results/*"))
            for folder in (self.root, self.root / LENSES, *own):
                remove_abandoned_drafts(folder)
            shutil.rmtree(self.staging, ignore_errors=True)
            yield
        finally:
            lock.release()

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
        with published(self._plan_part(len(self.plan_parts()))) as draft:
            draft.mkdir()
            yield draft

    def commit(self, partition: Partition, record: dict[str, Any]) -> None:
        """Make a partition visible. Its shards must be on disk already."""
        with published(self.commit_file(partition.number)) as draft:
            draft.write_text(json.dumps({"partition": partition.number} | record) + "\n")
