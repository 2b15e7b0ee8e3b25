"""The directions that the `direction` sweep acts along, and the probes that score its result."""

import hashlib
from functools import cached_property
from os import PathLike
from typing import Any

import numpy as np

from fcdb.analysis.probes.held_out import HeldOutProbes
from fcdb.errors import UsageError
from fcdb.patching.sweeps import RANDOM
from fcdb.store.folder import ExperimentFolder
from fcdb.store.lens import Values

STORED = {"probe": "weights", "mean_difference": "mean_difference"}


def seeded(*words: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(words).encode()).digest()[:8])


class Directions:
    def __init__(self, folder: ExperimentFolder, asked: Any) -> None:
        self._folder, self._shape = folder, folder.manifest.shape
        asked = "probe" if asked is None else asked
        name = asked.replace("-", "_") if isinstance(asked, str) else None
        self._vector = None if name in (*STORED, RANDOM) else self._checked(asked)
        self.name = (
            str(name)
            if self._vector is None
            else f"vector_{hashlib.sha256(self._vector.tobytes()).hexdigest()[:8]}"
        )

    def require_probes(self) -> None:
        if self.name in STORED and self._probes is None:
            raise UsageError(
                "This experiment has too few queries for a held-out probe. "
                "Ingest more, or give --direction a .npy file of your own."
            )

    def unit_vectors(self, kind: str, query_id: str, readout: str) -> Values:
        """(layer, unit). A layer whose direction has no length is NaN."""
        vectors: Values
        if kind == RANDOM:
            rng = np.random.default_rng(seeded(self._folder.manifest.settings.seed, query_id))
            vectors = rng.normal(size=(self._shape.n_layers, self._shape.n_units))
        elif self._vector is not None:
            vectors = self._vector
        else:
            assert self._probes is not None
            vectors = np.stack(self._probes.for_query(query_id, readout)[STORED[kind]].to_list())
        lengths = np.linalg.norm(vectors.astype(np.float64), axis=-1, keepdims=True)
        return np.asarray(vectors / np.where(lengths > 0, lengths, np.nan))

    def last_probe(self, query_id: str, readout: str) -> Values | None:
        """The weights of the last layer's probe that never saw this query."""
        if self._probes is None:
            return None
        return np.asarray(self._probes.for_query(query_id, readout)["weights"].iloc[-1], np.float64)

    @cached_property
    def _probes(self) -> HeldOutProbes | None:
        return HeldOutProbes.read(self._folder)

    def _checked(self, asked: Any) -> Values:
        n_layers, n_units = self._shape.n_layers, self._shape.n_units
        try:
            loaded = (
                np.load(asked, allow_pickle=False) if isinstance(asked, str | PathLike) else asked
            )
            vector = np.asarray(loaded, np.float64)
        except (OSError, ValueError, TypeError, EOFError) as error:
            raise UsageError(
                f"The direction cannot be read ({error}). Give probe, mean_difference, "
                "or an array of numbers that numpy.save wrote."
            ) from error
        shapes = ((n_units,), (n_layers, n_units), (n_layers + 1, n_units))
        if vector.shape not in shapes or not np.isfinite(vector).all() or not vector.any():
            raise UsageError(
                f"A direction must be finite, not zero, and of shape {shapes[0]} or {shapes[1]} "
                f"for this model. This one has the shape {vector.shape}."
            )
        return np.broadcast_to(vector, shapes[1]) if vector.ndim == 1 else vector[:n_layers]
