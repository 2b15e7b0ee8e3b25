"""The directions that the `direction` sweep acts along, and the probes that score its result."""

import hashlib
from functools import cached_property
from os import PathLike
from typing import Any

import numpy as np

from fcdb.analysis.directions import find_direction, is_stored_direction
from fcdb.errors import NotFoundError, StaleError, UsageError
from fcdb.model.edits import seeded
from fcdb.patching.contrast import PatchSetup
from fcdb.patching.sweeps import RANDOM
from fcdb.store.lens import Values

STORED = {"probe": "weights", "mean_difference": "mean_difference"}


class Directions:
    """The vectors, one for each layer, along which a `direction` sweep patches.

    `asked` is the user's `direction` option: "probe" (the default), "mean_difference", "random", a
    name such as "probe:NAME", an array or a .npy file. It is resolved on first use.
    """

    def __init__(self, setup: PatchSetup, asked: Any) -> None:
        self._setup, self._folder = setup, setup.selection.folder
        self._shape, self._asked = self._folder.manifest.shape, "probe" if asked is None else asked

    @cached_property
    def name(self) -> str:
        """The direction's name in the table `patching`. A fixed vector's name ends in its hash."""
        if self._vector is not None:
            kind = self._asked if is_stored_direction(self._asked) else "vector"
            return f"{kind}_{hashlib.sha256(self._vector.tobytes()).hexdigest()[:8]}"
        if (name := str(self._asked).replace("-", "_")) in STORED and self._probes is None:
            raise UsageError(
                "This experiment has no held-out probes of right against wrong answers, which need "
                "several pairs. Give `--direction` as probe:NAME, or as a vector of your own."
            )
        return name

    @cached_property
    def _vector(self) -> Values | None:
        asked = self._asked
        if isinstance(asked, str) and asked.replace("-", "_") in (*STORED, RANDOM):
            return None
        return self._by_layer(asked) if is_stored_direction(asked) else self._checked(asked)

    def _by_layer(self, spec: str) -> Values:
        """Return a named direction (layer, unit), with zeros at layers where it is not stored."""
        vectors, faults = np.zeros((self._shape.n_layers, self._shape.n_units)), []
        for layer in range(self._shape.n_layers):
            try:
                vectors[layer] = find_direction(self._folder, spec, "resid", layer)
            except StaleError:
                raise
            except (NotFoundError, UsageError) as fault:
                faults.append(fault)
        if not vectors.any():
            raise faults[-1]
        return vectors

    def unit_vectors(self, kind: str, query_id: str, readout: str) -> Values:
        """Return a query's unit directions (layer, unit), with NaN where a direction is zero.

        If `kind` is "random", they are drawn with a seed from `query_id`. Otherwise they are the
        user's vectors if any were given, or else the "probe" or "mean_difference" directions that
        were fitted at `readout` without this query.
        """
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
        """Return the weights of the last layer's probe that was fitted without this query.

        Returns None if the study has no held-out probes.
        """
        if self._probes is None:
            return None
        return np.asarray(self._probes.for_query(query_id, readout)["weights"].iloc[-1], np.float64)

    @cached_property
    def _probes(self) -> Any:
        return self._setup.probes()

    def _checked(self, asked: Any) -> Values:
        """Return the user's array or .npy file as (layer, unit), after validating it."""
        n_layers, n_units = self._shape.n_layers, self._shape.n_units
        try:
            loaded = (
                np.load(asked, allow_pickle=False) if isinstance(asked, str | PathLike) else asked
            )
            vector = np.asarray(loaded, np.float64)
        except (OSError, ValueError, TypeError, EOFError) as error:
            raise UsageError(
                f"The direction cannot be read ({error}). Give probe:NAME, "
                "or an array of numbers that numpy.save wrote."
            ) from error
        shapes = ((n_units,), (n_layers, n_units), (n_layers + 1, n_units))
        if vector.shape not in shapes or not np.isfinite(vector).all() or not vector.any():
            raise UsageError(
                f"A direction must be finite, not zero, and of shape {shapes[0]} or {shapes[1]} "
                f"for this model. This one has the shape {vector.shape}."
            )
        return np.broadcast_to(vector, shapes[1]) if vector.ndim == 1 else vector[:n_layers]
