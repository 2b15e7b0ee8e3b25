"""The logit lens: a model's final norm and unembedding, kept so that logits need no model."""

import hashlib
import json
from dataclasses import dataclass, fields
from functools import cached_property, lru_cache
from pathlib import Path
from threading import Lock
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import zarr
from numpy.typing import NDArray

from fcdb.memo import remembered
from fcdb.store.files import atomic_write, reading, require_inside
from fcdb.store.layout import Floats
from fcdb.store.locations import Location
from fcdb.store.parquet import read_table
from fcdb.store.shards import checksum, codec_of, create_array, encoded, open_from_bytes

ARRAY_DIMS = {
    "gain": ("unit",),
    "shift": ("unit",),
    "unembedding": ("vocab", "unit"),
    "bias": ("vocab",),
}
CHUNK_ROWS = 8192

Values = NDArray[np.floating[Any]]
Array = TypeVar("Array", bound=Any)


@dataclass(frozen=True, eq=False)
class Lens:
    """A model's final norm and unembedding, which turn residual states into logits.

    logits = softcap(scale * (unembedding @ (gain * normalised + shift) + bias)).
    """

    gain: Floats
    shift: Floats
    unembedding: Floats
    bias: Floats
    vocabulary: list[str]
    centred: bool
    """True for LayerNorm, which subtracts the mean, and false for RMSNorm."""
    epsilon: float
    scale: float
    softcap: float | None

    def logits(self, states: Values, token_ids: NDArray[np.integer[Any]] | None = None) -> Values:
        """Logits of `states` (..., unit) for the whole vocabulary, or for a list of tokens."""
        rows = slice(None) if token_ids is None else token_ids
        normed = self.norm(states).astype(np.float32).reshape(-1, states.shape[-1])
        logits = self.finish(normed @ self.unembedding[rows].T, self.bias[rows])
        return logits.reshape(*states.shape[:-1], logits.shape[-1])

    def logits_at(self, states: Values, token_ids: NDArray[np.integer[Any]]) -> Values:
        """Return each state's logit for its own token, in float64. The arguments broadcast."""
        products = np.einsum("...u,...u->...", self.norm(states), self.unembedding[token_ids])
        return self.finish(np.asarray(products), self.bias[token_ids])

    def norm(self, states: Values) -> Values:
        """Apply the model's final norm to states (..., unit), in float64."""
        values = states.astype(np.float64)
        if self.centred:
            values -= values.mean(-1, keepdims=True)
        mean_square = np.einsum("...u,...u->...", values, values) / values.shape[-1]
        values /= np.sqrt(mean_square + self.epsilon)[..., None]
        values *= self.gain
        values += self.shift
        return values

    def finish(self, products: Array, bias: Any, xp: Any = np) -> Array:
        """Turn products with rows of the unembedding into logits, in place, given those rows' bias.

        `xp` is the module of the arrays, NumPy or torch.
        """
        products += bias
        if self.scale != 1:
            products *= self.scale
        if self.softcap is not None:
            products /= self.softcap
            xp.tanh(products, out=products)
            products *= self.softcap
        return products

    @property
    def _scalars(self) -> dict[str, Any]:
        names = {field.name for field in fields(self)} - {*ARRAY_DIMS, "vocabulary"}
        return {name: getattr(self, name) for name in sorted(names)}

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the lens's weights, settings and vocabulary, which names its folder."""
        description = json.dumps([self._scalars, self.vocabulary]).encode()
        return _digest(description, [np.ascontiguousarray(getattr(self, n)) for n in ARRAY_DIMS])

    def save(self, folder: Location) -> None:
        """Write the lens to `folder`, or do nothing if that folder exists already."""
        if folder.exists():
            return
        require_inside(folder, folder.parents[1])
        try:
            with atomic_write(folder) as draft:
                self._write(draft)
        except OSError:
            if not folder.exists():  # If it does, a parallel ingest stored the same lens first.
                raise

    def _write(self, folder: Path) -> None:
        group = zarr.create_group(folder / "lens.zarr", attributes=self._scalars)
        for name, dims in ARRAY_DIMS.items():
            values = getattr(self, name)
            shape = (min(CHUNK_ROWS, len(values)), *values.shape[1:])
            # Weights that were saved in half precision end in zeros, and compress well.
            widened = not (np.ascontiguousarray(values[:64]).view(np.uint32) & 0x1FFF).any()
            array = create_array(
                group, name, widened=widened, shape=values.shape, chunks=shape, dimension_names=dims
            )
            chunks = (values[row : row + CHUNK_ROWS] for row in range(0, len(values), CHUNK_ROWS))
            for number, (data, crc) in enumerate(encoded(chunks, shape, codec_of(array))):
                file = folder / "lens.zarr" / name / _chunk_key(number, len(dims))
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(data + crc)
        words = {"token_id": np.arange(len(self.vocabulary)), "text": self.vocabulary}
        pq.write_table(pa.table(words), folder / "vocabulary.parquet", write_page_checksum=True)


# A checksum takes a fraction of the digest's time.
@remembered(lambda description, arrays: (description, *map(checksum, arrays)))
def _digest(description: bytes, arrays: list[Floats]) -> str:
    digest = hashlib.sha256(description)
    for values in arrays:
        digest.update(values.data)
    return digest.hexdigest()[:16]


_loading = Lock()


def load_lens(folder: Location) -> Lens:
    """Return a stored lens, from a cache if possible. A lens's folder never changes."""
    with _loading:
        return _kept_lens(folder)


def read_lens_scalars(folder: Location) -> dict[str, Any]:
    """Return the fields of a stored lens that are not arrays, without reading its weights."""
    file = folder / "lens.zarr" / "zarr.json"
    with reading(file, "Run the experiment's ingest again to restore the lens."):
        return dict(json.loads(file.read_bytes())["attributes"])


def read_lens(folder: Location) -> Lens:
    """Read a stored lens from its files, bypassing the cache of `load_lens`."""
    group, words = folder / "lens.zarr", folder / "vocabulary.parquet"
    parts = read_lens_scalars(folder)
    parts["vocabulary"] = read_table(words, columns=["text"])["text"].to_pylist()
    parts |= {name: _read_whole(group / name) for name in ARRAY_DIMS}
    return Lens(**parts)


def lens_files(folder: Location) -> list[str]:
    """Return the relative path of each file of the lens that is stored in `folder`."""
    names = ["vocabulary.parquet", "lens.zarr/zarr.json"]
    for name in ARRAY_DIMS:
        file = folder / "lens.zarr" / name / "zarr.json"
        with reading(file):
            array = open_from_bytes({"zarr.json": file.read_bytes()})
        keys = (_chunk_key(n, array.ndim) for n in range(-(-array.shape[0] // array.chunks[0])))
        names += [f"lens.zarr/{name}/{key}" for key in ("zarr.json", *keys)]
    return names


_kept_lens = lru_cache(maxsize=2)(read_lens)


def _chunk_key(number: int, n_dims: int) -> str:
    return "/".join(["c", str(number), *["0"] * (n_dims - 1)])


def _read_whole(path: Location) -> Floats:
    file = path / "zarr.json"
    with reading(file):
        metadata = {"zarr.json": file.read_bytes()}
        array = open_from_bytes(metadata)
    values = np.empty(array.shape, np.float32)
    for chunk, start in enumerate(range(0, array.shape[0], array.chunks[0])):
        rows = slice(start, start + array.chunks[0])
        key = _chunk_key(chunk, array.ndim)
        file = path / key
        with reading(file):
            values[rows] = open_from_bytes(metadata | {key: file.read_bytes()})[rows]
    return values
