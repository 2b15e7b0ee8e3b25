"""Finding and mapping `.npy` and safetensors files, including those that vLLM writes."""

import glob
import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from fcdb.errors import NotFoundError, UsageError
from fcdb.ingest.importing.arrays import BFLOAT16, Piece, read_pieces
from fcdb.ingest.importing.source import Source
from fcdb.store.exports.formats import PROVENANCE

SUFFIXES = (".npy", ".safetensors")
_PICKLES = (".pt", ".pth", ".pkl", ".pickle", ".bin", ".ckpt", ".joblib")
_NO_PICKLES = (
    "Loading a pickle can run any code, so fcdb never does. If you trust the file, load it "
    "yourself, and give the arrays to `import_activations`, or save them as .npy or safetensors."
)
_TYPES: dict[str, Any] = {
    "F64": "<f8",
    "F32": "<f4",
    "F16": "<f2",
    "BF16": BFLOAT16,
    "I64": "<i8",
    "I32": "<i4",
    "U8": "u1",
}
# vLLM writes one file for each request.
_VLLM_STATES, _VLLM_IDS, _VLLM_DIMS = "hidden_states", "token_ids", ("token", "layer", "unit")


def natural_key(path: Path) -> list[Any]:
    """Return a key that sorts numbers in names by their value.

    >>> [path.name for path in sorted(map(Path, ["a10", "a9"]), key=natural_key)]
    ['a9', 'a10']
    """
    parts = re.split(r"([0-9]+)", str(path))
    return [(int(part), part) if number % 2 else part for number, part in enumerate(parts)]


def files_in(path: Path) -> list[Path]:
    """Return the arrays' files in a folder, or those that match a glob, in natural order."""
    pattern = os.path.join(glob.escape(str(path)), "*") if path.is_dir() else str(path)  # noqa: PTH118
    found = [Path(name) for name in glob.glob(pattern, recursive=True)]  # noqa: PTH207
    if files := [file for file in found if file.suffix.lower() in SUFFIXES]:
        return sorted(files, key=natural_key)
    for file in found:
        _refuse_pickle(file)
    if path.is_dir() or found:
        raise NotFoundError(f"{path} has no .npy or .safetensors file. Check the path.")
    raise NotFoundError(f"There is no file or folder {path}. Check the path.")


def from_files(
    files: Sequence[Path],
    layers: list[int] | None,
    dims: Sequence[str] | None,
    tensor: str | None,
    *,
    is_whole: bool,
) -> Source:
    """Read a file that holds all the queries if `is_whole`, and otherwise a file for each."""
    first = _piece(files[0], tensor)
    kind = "vllm" if first.dims else files[0].suffix.lower()[1:]
    if first.dims and (layers is None or layers != sorted(layers)):
        raise UsageError(
            f"{files[0]} is from vLLM, which does not record the layers' numbers. Give its "
            "eagle_aux_hidden_state_layer_ids as `--layers`, in ascending order."
        )
    pieces = (_piece(file, tensor) for file in files)
    if len({file.stem for file in files}) < len(files):
        pieces = (piece._replace(id=None) for piece in pieces)
    return read_pieces(kind, pieces, layers, dims, is_whole=is_whole, n_pieces=len(files))


def _piece(file: Path, tensor: str | None) -> Piece:
    _refuse_pickle(file)
    if file.suffix.lower() not in SUFFIXES:
        raise UsageError(
            f"{file} is not a .npy file, a .safetensors file or an export of fcdb's. Save it as "
            "one of those, or load it in Python and give the array."
        )
    if file.suffix.lower() == ".npy":
        with readable(file):
            return Piece(np.lib.format.open_memmap(file, "r"), str(file), file.stem)
    tensors = Tensors(file)
    if PROVENANCE in tensors.metadata and tensor is None:
        raise UsageError(f"{file} is an export. Import it by itself, under its own `--name`.")
    if tensor in (None, _VLLM_STATES) and {_VLLM_STATES, _VLLM_IDS} <= set(tensors.names):
        states, ids = tensors[_VLLM_STATES], tensors[_VLLM_IDS]
        if states.ndim == 3 and ids.ndim == 1 and ids.dtype.kind == "i":
            if len(states) != len(ids):
                raise UsageError(
                    f"{file} has {len(ids):,} token ids, but states of the shape {states.shape}, "
                    "where vLLM writes (token, layer, unit). Extract them again."
                )
            return Piece(states, str(file), file.stem, ids.tolist(), _VLLM_DIMS)
    name = tensors.names[0] if tensor is None and len(tensors.names) == 1 else tensor
    if name is None or name not in tensors.names:
        raise UsageError(
            f"{file} has the tensors {', '.join(tensors.names) or 'none':.300}. Name the one to "
            "import with `--tensor`."
        )
    return Piece(tensors[name], str(file), file.stem)


def _refuse_pickle(file: Path) -> None:
    if file.suffix.lower() in _PICKLES:
        raise UsageError(f"{file} is a pickle. {_NO_PICKLES}")


@contextmanager
def readable(file: Path) -> Iterator[None]:
    """Turn a failure to read or parse a file into a UsageError that names it."""
    try:
        yield
    except UsageError:
        raise
    except (OSError, ValueError, LookupError, TypeError, RuntimeError, SafetensorError) as error:
        if "Python objects" in str(error):  # NumPy's refusal to map them.
            raise UsageError(f"{file} holds pickled Python objects. {_NO_PICKLES}") from error
        cause = getattr(error, "strerror", None) or error
        raise UsageError(
            f"{file} cannot be read ({cause!s:.200}). Check the path, or save the file again."
        ) from error


class Tensors:
    """The tensors of a safetensors file, as mapped arrays.

    The library would read each tensor whole, and needs torch for bfloat16.
    """

    def __init__(self, file: Path) -> None:
        self._file = file
        # The library checks the header, and that the file is as long as the header says.
        with readable(file), safe_open(file, "numpy"), file.open("rb") as opened:
            self._header = json.loads(opened.read(int.from_bytes(opened.read(8), "little")))
            self._start = opened.tell()
        self.metadata: dict[str, str] = self._header.pop("__metadata__", None) or {}
        self.names = list(self._header)

    def __getitem__(self, name: str) -> Any:
        entry = self._header[name]
        if (dtype := _TYPES.get(entry["dtype"])) is None:
            raise UsageError(
                f"The tensor {name!r} of {self._file} holds {entry['dtype']}. Save it as float32, "
                "float16 or bfloat16."
            )
        offset = self._start + entry["data_offsets"][0]
        with readable(self._file):
            return np.memmap(self._file, np.dtype(dtype), "r", offset, tuple(entry["shape"]))
