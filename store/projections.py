"""Each block's output projection, kept so that what a head adds can be found without the model.

The files lie in the lens's folder, one for each block, and the experiments of a model share them.
"""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from fcdb.errors import NotStoredError
from fcdb.store.checked_json import digest
from fcdb.store.files import LENSES, atomic_write, require_inside
from fcdb.store.folder import ExperimentFolder
from fcdb.store.layout import Floats
from fcdb.store.lens import Values
from fcdb.store.locations import Location
from fcdb.store.model_record import ModelRecord
from fcdb.store.parquet import read_table, schema, write_table

# One row for each unit of the residual stream.
_SCHEMA = schema("weights:vector bias gain shift epsilon centred:bool")


@dataclass(frozen=True, eq=False)
class Projection:
    """The output projection of one block's attention, with any norm that follows it.

    The attention adds gain * normalised(weights @ head_out + bias) + shift to the residual stream.
    """

    weights: Floats
    """The projection's matrix (unit, head_unit)."""
    bias: Values
    gain: Values
    shift: Values
    epsilon: float | None = None
    """None unless the block norms its attention's output, as Gemma 2 does."""
    centred: bool = False

    def output(self, head_out: Values) -> Values:
        """Return what the block's attention adds to the residual stream (token, unit).

        `head_out` (token, head_unit) has the heads' outputs side by side. The result includes the
        projection's bias, and any norm that follows the projection.
        """
        projected = self._projected(head_out)
        return self.gain * projected / self._divisor(projected) + self.shift

    def along(self, directions: Values, head_out: Values) -> tuple[Values, Values]:
        """Split the dot product of `output(head_out)` with `directions` (token, unit) into terms.

        Returns the contribution of each head's units (token, head_unit), and that of the bias and
        the norm's shift (token,). A norm's divisor is treated as a constant.
        """
        before = directions * self.gain
        if self.centred:
            before -= before.mean(-1, keepdims=True)
        if self.epsilon is not None:
            before /= self._divisor(self._projected(head_out))
        return before @ self.weights * head_out, before @ self.bias + directions @ self.shift

    def _projected(self, head_out: Values) -> Values:
        projected = head_out @ self.weights.T + self.bias
        return projected - projected.mean(-1, keepdims=True) if self.centred else projected

    def _divisor(self, projected: Values) -> Values:
        if self.epsilon is None:
            return np.ones(1)
        return np.asarray(np.sqrt(np.square(projected).mean(-1, keepdims=True) + self.epsilon))


def projection_files(folder: ExperimentFolder) -> dict[int, Location]:
    """Return the projection's path, by block, for each block whose `head_out` is captured.

    The files need not exist.
    """
    manifest = folder.manifest
    captures = (capture for capture in manifest.captures if capture.site == "head_out")
    blocks = sorted({block for capture in captures for block in capture.layers})
    if not blocks or manifest.lens is None:
        return {}
    # A lens does not identify them: an adapter changes the projections and leaves the lens alone.
    identity = [manifest.settings.revision, manifest.settings.dtype, manifest.model]
    # Two hooks can have one name, so the experiments of a hooked model share nothing.
    model = digest([*identity, manifest.created] if is_hooked(folder) else identity)
    return {block: folder.lens_folder / f"heads-{model}-{block:04d}.parquet" for block in blocks}


def is_hooked(folder: ExperimentFolder) -> bool:
    """Return whether the experiment's model had edits, or hooks of the user's, when captured."""
    record = ModelRecord.read(folder)
    return bool(folder.manifest.settings.edits or (record and record.hooks))


def missing_projections(folder: ExperimentFolder) -> list[int]:
    """Return the blocks whose projections are still to be stored."""
    return [block for block, file in projection_files(folder).items() if not file.exists()]


def save_projection(folder: ExperimentFolder, block: int, projection: Projection | None) -> None:
    """Store a block's projection. None records that its output cannot be split by head."""
    table = _SCHEMA.empty_table()
    if projection is not None:
        n_units, width = projection.weights.shape
        weights = pa.FixedSizeListArray.from_arrays(projection.weights.ravel(), width)
        vectors = [projection.bias, projection.gain, projection.shift]
        scalars = [[projection.epsilon] * n_units, [projection.centred] * n_units]
        table = pa.table([weights, *vectors, *scalars], names=_SCHEMA.names).cast(_SCHEMA)
    file = projection_files(folder)[block]
    require_inside(file, folder.root)
    lenses = folder.root / LENSES  # That is where the draft of a killed writer is looked for.
    with atomic_write(file, lenses) as draft:
        write_table(draft, table)


def load_projection(folder: ExperimentFolder, block: int) -> Projection | None:
    """Read a block's projection, or return None if its output cannot be split by head.

    Raise NotStoredError if it has not been stored.
    """
    if not (file := projection_files(folder)[block]).exists():
        raise NotStoredError(
            f"The weights that turn head_out into what each head adds are not stored for "
            f"{folder.name!r}. Run its ingest again, which adds them and computes nothing else."
        )
    table = read_table(file)
    if not len(table):
        return None
    return Projection(
        weights=table["weights"].combine_chunks().flatten().to_numpy().reshape(len(table), -1),
        **{name: table[name].to_numpy() for name in ("bias", "gain", "shift")},
        **{name: table[name][0].as_py() for name in ("epsilon", "centred")},
    )
