"""An experiment's optional `model.json`: what its model computes, and where to find the model."""

import hashlib
import json
import os
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np

from fcdb.store.files import local_folder, reading
from fcdb.store.folder import ExperimentFolder

_FILE = "model.json"


@dataclass(frozen=True)
class Fingerprint:
    """Projections of a model's states and logits on fixed tokens, by which it is recognised."""

    projections: list[list[list[float]]]
    """Each layer's states, then the logits, along fixed directions: (layer, token, direction)."""
    rounding: list[float]
    """For each of those layers, the largest relative error that rounding explains."""
    edits: list[str]
    """The hooks that changed a value. They count even if the change is smaller than rounding."""

    def difference(self, other: Self) -> str | None:
        """Describe how `other` differs by more than rounding, or return None if it does not."""
        if changed := sorted({*self.edits} ^ {*other.edits}):
            return f"only one of them is changed by a {changed[0]}"
        mine, theirs = np.array(self.projections), np.array(other.projections)
        if mine.shape != theirs.shape:
            return "their sizes differ"
        errors = np.linalg.norm(theirs - mine, axis=-1) / np.linalg.norm(mine, axis=-1).clip(1e-30)
        # The median, because rounding can send a single token to another expert.
        typical = np.median(errors, axis=1)
        layers = np.flatnonzero(typical > np.maximum(self.rounding, other.rounding))
        if not len(layers):
            return None
        where = "logits" if layers[0] == len(mine) - 1 else f"states at layer {layers[0]}"
        return f"their {where} differ by {typical[layers[0]]:.2%}"


@dataclass(frozen=True)
class ModelRecord:
    """The identity of an experiment's model: its name, hooks, adapters and fingerprint."""

    name: str
    """A hub id, or `./` and the name of the model's folder."""
    path_digests: list[str]
    """The model's folder as `hide_path` encodes it, or an empty list for a hub model."""
    hooks: list[str]
    adapters: list[str]
    fingerprint: Fingerprint
    edits: list[dict[str, Any]] = field(default_factory=list)
    """The fields of each edit under which the model runs. A mean appears as a replacement."""

    def write(self, experiment: Path) -> None:
        """Add the record to an experiment's folder that is not yet published."""
        fields = {name: value for name, value in asdict(self).items() if value or name != "edits"}
        (experiment / _FILE).write_text(json.dumps(fields) + "\n")

    @classmethod
    def read(cls, folder: ExperimentFolder) -> Self | None:
        if not (file := folder.path / _FILE).exists():
            return None
        with reading(file, "Restore it from a copy, or delete it: the stored states can stand in."):
            fields = json.loads(file.read_bytes())
            return cls(**fields | {"fingerprint": Fingerprint(**fields["fingerprint"])})


def model_location(folder: ExperimentFolder) -> str:
    """Return the hub id or the folder of the experiment's model.

    A folder that cannot be found on this machine is returned as `./NAME`.
    """
    if (record := ModelRecord.read(folder)) is None:
        return folder.manifest.model
    nearby = local_folder(folder.root) or Path.cwd()
    return str(find_path(record.path_digests, nearby) or record.name)


def hide_path(path: Path) -> list[str]:
    """Encode an absolute path without revealing it, as digests of each ancestor and of itself."""
    return [_digest(step) for step in (*reversed(path.parents), path)]


def find_path(digests: list[str], nearby: Path) -> Path | None:
    """Return the path that `hide_path` encoded as `digests`, if it exists on this machine.

    A shared /home often cannot be listed, so the ancestors of the home directory, the working
    directory and `nearby` are tried too.
    """
    places = (Path.home().resolve(), Path.cwd(), nearby)
    known = {_digest(step): step for place in places for step in (place, *place.parents)}
    found = None
    for digest in digests:
        if found and digest not in known:
            with suppress(OSError):
                known |= {_digest(child): child for child in found.iterdir()}
        found = known.get(digest)
    return found


def _digest(path: Path) -> str:
    return hashlib.sha256(os.fsencode(path)).hexdigest()[:16]
