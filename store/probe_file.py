"""One layer of a probe with the identity of its model, and the safetensors file that holds it."""

import hashlib
import json
from dataclasses import asdict, dataclass, fields
from pathlib import Path, PurePath
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from fcdb.errors import DamagedError, NotFoundError, StoreError, UsageError
from fcdb.store.checked_json import dump_checked, verified
from fcdb.store.files import atomic_write
from fcdb.store.folder import ExperimentFolder
from fcdb.store.model_record import Fingerprint, ModelRecord

Record = TypeVar("Record", bound="ProbeRecord")
VERSION = 1
# The entry of the file's metadata that holds everything but the arrays, as JSON.
_KEY = "fcdb_probe"


@dataclass(frozen=True)
class ProbedModel:
    """The model on whose states a probe was fitted."""

    name: str
    revision: str
    dtype: str
    n_blocks: int
    hooks: list[str]
    adapters: list[str]
    fingerprint: Fingerprint | None
    """Imported experiments and those of fcdb 0.1.0 have none."""

    @classmethod
    def of(cls, folder: ExperimentFolder) -> Self:
        manifest, record = folder.manifest, ModelRecord.read(folder)
        path = PurePath(manifest.model)  # fcdb 0.1.0 recorded a model's whole path.
        name = f"./{path.name}" if path.is_absolute() else manifest.model
        checks = (record.hooks, record.adapters, record.fingerprint) if record else ([], [], None)
        settings = manifest.settings
        return cls(name, settings.revision, settings.dtype, manifest.shape.n_layers, *checks)

    def difference(self, other: Self) -> str | None:
        """Describe how another experiment's model differs, or return None if it does not."""
        is_alike = (self.name, self.revision) == (other.name, other.revision)
        if is_alike and not self.hooks and not other.hooks:
            return None
        if self.fingerprint and other.fingerprint:
            return self.fingerprint.difference(other.fingerprint)
        return "their names or revisions differ"


@dataclass(frozen=True, eq=False)
class ProbeRecord:
    """One layer of a probe, apart from its database."""

    name: str
    site: str
    layer: int
    readout: str
    over: str | None
    classes: list[str]
    scored_class: str | None
    model: ProbedModel
    arrays: dict[str, NDArray[Any]]
    """`weights` (unit) and `intercept`, and any `calibration_scale` and `calibration_offset`.

    If each of more than two classes is scored, these have a last dimension for the classes. An
    attention probe also has `attention_query` (unit).
    """

    @property
    def weights(self) -> NDArray[np.float32]:
        """The weights for the raw states: (unit), or (unit, class) if every class is scored."""
        return self.arrays["weights"]

    @property
    def intercept(self) -> Any:
        """The number that is added to a score, or an array with one for each class."""
        values = self.arrays["intercept"]
        return values if values.ndim else float(values)

    @property
    def attention_query(self) -> NDArray[np.float32] | None:
        """The vector (unit) that gives an attention probe's logit for each token, or None."""
        return self.arrays.get("attention_query")


def write_probe(probe: ProbeRecord, path: Path, *, overwrite: bool) -> None:
    """Write a probe's file atomically. Only another probe is replaced, and only if asked."""
    described = {k: v for k, v in asdict(probe).items() if k != "arrays"}
    described |= {"version": VERSION, "arrays": _digest(probe.arrays)}
    contents = save(probe.arrays, {_KEY: dump_checked(described).decode()})
    try:
        if path.exists() and not is_probe_file(path):
            raise UsageError(
                f"{path} exists and is not a saved probe, so it may hold other work. Choose "
                "another path, or delete it yourself."
            )
        if path.exists() and not overwrite and path.read_bytes() != contents:
            raise UsageError(
                f"{path} holds another probe. Choose another path, or use `--overwrite`."
            )
        with atomic_write(path, top=path.parent) as draft:
            draft.write_bytes(contents)
    except OSError as error:
        raise StoreError(
            f"Writing to {path} failed: {error.strerror or error}. Put that right, or choose "
            "another path."
        ) from error


def is_probe_file(path: Path) -> bool:
    """Return whether `path` is a safetensors file whose header says that it holds a probe."""
    try:
        with safe_open(path, "numpy") as file:
            return _KEY in (file.metadata() or {})
    except (OSError, SafetensorError):
        return False


def read_probe(path: Path, kind: type[Record]) -> Record:
    """Read a probe's file as a `kind`, and check it against its checksums."""
    if not path.is_file():
        raise NotFoundError(f"There is no file {path}. Give one that `probe.save` wrote.")
    try:
        with safe_open(path, "numpy") as file:
            if _KEY not in (metadata := file.metadata() or {}):
                raise UsageError(
                    f"{path} holds tensors, but no probe. Give a file that `probe.save` wrote."
                )
            described = verified(json.loads(metadata[_KEY]), required=True)
            if described["version"] > VERSION:
                raise UsageError(f"{path} was saved by a later fcdb. Upgrade fcdb to load it.")
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if described["arrays"] != _digest(arrays):
            raise ValueError("its weights do not match their checksum")
        model = described["model"]
        fingerprint = model["fingerprint"] and Fingerprint(**model["fingerprint"])
        described["model"] = ProbedModel(**model | {"fingerprint": fingerprint})
        described["arrays"] = arrays
        return kind(**{field.name: described[field.name] for field in fields(kind)})
    except UsageError:
        raise
    except (OSError, SafetensorError, ValueError, TypeError, KeyError, AttributeError) as error:
        raise DamagedError(
            f"{path} is damaged, or is not a saved probe ({error}). Restore it from a copy, or "
            "save the probe again to a new path."
        ) from error


def _digest(arrays: dict[str, NDArray[Any]]) -> str:
    hashed = hashlib.sha256()
    for name, values in sorted(arrays.items()):
        hashed.update(f"{name} {values.dtype} {values.shape}".encode() + values.tobytes())
    return hashed.hexdigest()[:16]
