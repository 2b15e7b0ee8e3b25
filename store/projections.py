"""Output projections, kept so that what a head or a neuron adds can be found without the model.

The files lie in the lens's folder, one for each site and block, and the experiments of a model
share them.
"""

from collections.abc import Iterable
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
from fcdb.store.manifest import not_stored
from fcdb.store.model_record import ModelRecord
from fcdb.store.parquet import read_table, schema, write_table
from fcdb.store.sites import Capture

# One row for each unit of the residual stream.
_SCHEMA = schema("weights:vector bias gain shift epsilon centred:bool")
# Each site that a projection reads, with the site that the projection writes.
OUTPUT_SITES = {"head_out": "attn_out", "mlp_act": "mlp_out"}
_FILE_NAMES = {"head_out": "heads", "mlp_act": "neurons"}


@dataclass(frozen=True, eq=False)
class Projection:
    """The output projection of one block's attention or MLP, with any norm that follows it.

    It adds gain * normalised(weights @ values + bias) + shift to the residual stream, where the
    values are those of `head_out` or `mlp_act`.
    """

    weights: Floats
    """The projection's matrix (unit, head_unit or neuron)."""
    bias: Values
    gain: Values
    shift: Values
    epsilon: float | None = None
    """None unless the block norms the projection's output, as Gemma 2 does."""
    centred: bool = False

    def output(self, values: Values) -> Values:
        """Return what is added to the residual stream (token, unit), given each token's `values`.

        The result includes the projection's bias, and any norm that follows the projection.
        """
        projected = self._projected(values)
        return self.gain * projected / self._divisor(projected) + self.shift

    def direction_of(self, values: Values) -> Values:
        """Return the direction in which a change of `values` moves the residual stream.

        A norm's divisor is left out, since it changes only the length.
        """
        moved = self.weights @ values
        return np.asarray(self.gain * (moved - moved.mean() if self.centred else moved))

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

    def _projected(self, values: Values) -> Values:
        projected = values @ self.weights.T + self.bias
        return projected - projected.mean(-1, keepdims=True) if self.centred else projected

    def _divisor(self, projected: Values) -> Values:
        if self.epsilon is None:
            return np.ones(1)
        return np.asarray(np.sqrt(np.square(projected).mean(-1, keepdims=True) + self.epsilon))


def projected_widths(captures: Iterable[Capture]) -> dict[tuple[str, int], int]:
    """Return the input's width by (site, block), for each projection that these arrays need.

    An MLP's projection takes as much disk as its neurons' values at some thousands of tokens, so it
    is stored only if `mlp_act` is stored at every token.
    """
    return {
        (capture.site, block): capture.width
        for capture in captures
        if capture.site == "head_out" or (capture.site, capture.axis) == ("mlp_act", "token")
        for block in capture.layers
    }


def projection_files(folder: ExperimentFolder) -> dict[tuple[str, int], Location]:
    """Return the path of each projection that an experiment needs, by (site, block).

    The files need not exist.
    """
    manifest = folder.manifest
    places = sorted(projected_widths(manifest.captures))
    if not places or manifest.lens is None:
        return {}
    # A lens does not identify them: an adapter changes the projections and leaves the lens alone.
    identity = [manifest.settings.revision, manifest.settings.dtype, manifest.model]
    # Two hooks can have one name, so the experiments of a hooked model share nothing.
    model = digest([*identity, manifest.created] if is_hooked(folder) else identity)
    return {
        (site, block): folder.lens_folder / f"{_FILE_NAMES[site]}-{model}-{block:04d}.parquet"
        for site, block in places
    }


def is_hooked(folder: ExperimentFolder) -> bool:
    """Return whether the experiment's model had edits, or hooks of the user's, when captured."""
    record = ModelRecord.read(folder)
    return bool(folder.manifest.settings.edits or (record and record.hooks))


def missing_projections(folder: ExperimentFolder) -> list[tuple[str, int]]:
    """Return the (site, block) of each projection that is still to be stored."""
    return [place for place, file in projection_files(folder).items() if not file.exists()]


def save_projection(
    folder: ExperimentFolder, site: str, block: int, projection: Projection | None
) -> None:
    """Store a projection. None records that the block's output is no projection of `site`."""
    table = _SCHEMA.empty_table()
    if projection is not None:
        n_units, width = projection.weights.shape
        weights = pa.FixedSizeListArray.from_arrays(projection.weights.ravel(), width)
        vectors = [projection.bias, projection.gain, projection.shift]
        scalars = [[projection.epsilon] * n_units, [projection.centred] * n_units]
        table = pa.table([weights, *vectors, *scalars], names=_SCHEMA.names).cast(_SCHEMA)
    file = projection_files(folder)[site, block]
    require_inside(file, folder.root)
    lenses = folder.root / LENSES  # That is where the draft of a killed writer is looked for.
    with atomic_write(file, lenses) as draft:
        write_table(draft, table)


def load_projection(folder: ExperimentFolder, site: str, block: int) -> Projection | None:
    """Read a block's projection of `site`, or return None if its output is no such projection.

    Raise NotStoredError if it has not been stored.
    """
    weights = f"The weights that turn {site} into what the block adds"
    if (file := projection_files(folder).get((site, block))) is None:
        raise not_stored(f"{weights} come only with every token", "`--tokens all`")
    if not file.exists():
        raise NotStoredError(
            f"{weights} are not stored for {folder.name!r}. Run its ingest again, which adds them "
            "and computes nothing else."
        )
    table = read_table(file)
    if not len(table):
        return None
    return Projection(
        weights=table["weights"].combine_chunks().flatten().to_numpy().reshape(len(table), -1),
        **{name: table[name].to_numpy() for name in ("bias", "gain", "shift")},
        **{name: table[name][0].as_py() for name in ("epsilon", "centred")},
    )
