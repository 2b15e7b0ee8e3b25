"""Splitting arrays and tensors into examples, after deciding what their dimensions mean."""

import mmap
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fcdb.errors import UsageError
from fcdb.ingest.importing.source import RUN, Example, Source, new_run
from fcdb.store.bfloat16 import BITS

DIMS = ("query", "layer", "token", "unit")
# The type of a mapped file's bfloat16 values, which tells them from true 16-bit integers.
BFLOAT16 = np.dtype([("bfloat16", "<u2")])
BLOCK_VALUES = 2**22
_OF_ALL_QUERIES = {2: ("query", "unit"), 3: ("query", "layer", "unit"), 4: DIMS}
_OF_ONE_QUERY = {1: ("unit",), 2: ("token", "unit"), 3: ("layer", "token", "unit")}
_NAME_DIMS = "If its dimensions are others, name them with `--dims`"


class Piece(NamedTuple):
    """An array that has not been read yet, which holds one query or several."""

    array: Any
    name: str
    """What messages call it."""
    id: str | None = None
    token_ids: list[int] | None = None
    dims: Sequence[str] | None = None
    """Its dimensions, if its format fixes them."""


def from_python(source: Any, layers: list[int] | None, dims: Sequence[str] | None) -> Source:
    """Read an array of all the queries, or an iterable that has an array for each."""
    if isinstance(source, Mapping) or hasattr(source, "data_vars"):
        raise UsageError(
            "The activations are a dict, or a dataset of several. Give one array. To join layers, "
            "use np.stack(arrays, axis=1), and give their numbers as `--layers`."
        )
    if isinstance(source, set | frozenset) or not (
        hasattr(source, "shape") or isinstance(source, Iterable)
    ):
        raise UsageError(
            f"The activations cannot be a {type(source).__name__}. Give an array, a list or a "
            "generator of arrays, or a path."
        )
    if hasattr(source, "coords") and dims is None:  # An xarray names its own dimensions and layers.
        source = source.squeeze("run") if source.sizes.get("run") == 1 else source
        dims = None if set(source.dims).isdisjoint({"run", *DIMS}) else parse_dims(source.dims)
        if layers is None and "layer" in source.coords:
            layers = np.atleast_1d(source["layer"]).tolist()
    if hasattr(source, "shape"):
        return read_pieces("arrays", [Piece(source, "The array")], layers, dims, is_whole=True)
    pieces = (Piece(array, f"Array {number}") for number, array in enumerate(source))
    n_pieces = len(source) if isinstance(source, Sequence) else None
    return read_pieces("arrays", pieces, layers, dims, n_pieces=n_pieces)


def parse_dims(given: str | Sequence[Any]) -> tuple[str, ...]:
    """Check the option `dims`.

    >>> parse_dims("token, layer, unit")
    ('token', 'layer', 'unit')
    """
    names = [str(name).strip() for name in (given.split(",") if isinstance(given, str) else given)]
    if "unit" not in names or len(set(names) & set(DIMS)) != len(names):
        raise UsageError(
            f"The dimensions cannot be ({', '.join(names):.80}). Give `--dims` as unit and any of "
            "query, layer and token, each once and in the array's order."
        )
    return tuple(names)


def read_pieces(
    kind: str,
    pieces: Iterable[Piece],
    layers: list[int] | None,
    dims: Sequence[str] | None,
    *,
    is_whole: bool = False,
    n_pieces: int | None = None,
) -> Source:
    """Return the source that some arrays form. The first decides the dimensions of all.

    `is_whole` means that there is one array, which by default holds all the queries.
    """
    shaped = map(_with_shape, pieces)
    if (first := next(shaped, None)) is None:
        raise UsageError(
            "There are no activations to import. If they come from a generator, it "
            "may have been used already."
        )
    order = dims or first.dims or _default_dims(first, layers, is_whole)
    sizes = _sizes(first, order)
    n_layers = sizes.get("layer", 1)
    if layers is not None and len(layers) != n_layers:
        raise UsageError(
            f"{_described(first, order)}, which has {n_layers:,} layer(s), but `--layers` names "
            f"{len(layers):,}. Give one number for each layer. {_NAME_DIMS}, as in "
            f"`--dims {'query,token,unit' if is_whole else 'token,layer,unit'}`."
        )

    def examples() -> Iterator[Example]:
        for piece in chain([first], shaped):
            own = _sizes(piece, order)
            if differing := [d for d in ("layer", "unit") if own.get(d) != sizes.get(d)]:
                dim = differing[0]
                raise UsageError(
                    f"{_described(piece, order)}, but the first has {sizes[dim]:,} {dim}s. Every "
                    f"query needs the same layers and units. {_NAME_DIMS}."
                )
            if piece.dims != first.dims:
                raise UsageError(f"{piece.name} is not of the first file's kind. Import it apart.")
            yield from _split(piece, order)

    n_queries = sizes.get("query", 1) if is_whole else None if "query" in order else n_pieces
    description = f"({', '.join(order)})" + ("" if "query" in order else " for each query")
    numbers = layers or list(range(n_layers))
    return Source(kind, examples(), numbers, "token" in order, description, n_queries)


def _with_shape(piece: Piece) -> Piece:
    """Make an array of nested lists, or of a tuple with a tensor for each layer."""
    if hasattr(piece.array, "shape"):
        return piece
    parts = piece.array if isinstance(piece.array, list | tuple) else ()
    try:
        if parts and all(hasattr(part, "detach") for part in parts):
            return piece._replace(array=sys.modules["torch"].stack(parts))
        return piece._replace(array=np.asarray(piece.array))
    except (ValueError, TypeError, RuntimeError) as error:
        raise UsageError(
            f"{piece.name} has parts of different shapes or types. Give one array for each query."
        ) from error


def _default_dims(piece: Piece, layers: list[int] | None, is_whole: bool) -> Sequence[str]:
    shape, forms = tuple(piece.array.shape), _OF_ALL_QUERIES if is_whole else _OF_ONE_QUERY
    _require_floats(piece, piece.array)
    if not is_whole and len(shape) == 2 and layers and 1 < len(layers) == shape[0]:
        return "layer", "unit"  # Several layers rule out (token, unit).
    if len(shape) not in forms:
        *others, last = (f"({', '.join(form)})" for form in forms.values())
        whose = "An array of all the queries" if is_whole else "One query's array"
        raise UsageError(
            f"{piece.name} has the shape {shape}. {whose} is {', '.join(others)} or {last}. "
            f"{_NAME_DIMS}."
        )
    return forms[len(shape)]


def _sizes(piece: Piece, dims: Sequence[str]) -> dict[str, int]:
    shape = piece.array.shape
    if len(shape) != len(dims):
        raise UsageError(
            f"{piece.name} has the shape {tuple(shape)}, which cannot be ({', '.join(dims)}). "
            "Give every array those dimensions, or name others with `--dims`."
        )
    if 0 in shape:
        raise UsageError(f"{_described(piece, dims)}, so it is empty. Leave it out.")
    return dict(zip(dims, shape, strict=True))


def _described(piece: Piece, dims: Sequence[str]) -> str:
    return f"{piece.name} has the shape {tuple(piece.array.shape)}, read as ({', '.join(dims)})"


def _split(piece: Piece, dims: Sequence[str]) -> Iterator[Example]:
    """Yield a piece's examples, reading only a block of queries at a time."""
    array, blocks = piece.array, list[Any]([...])
    if "query" in dims:
        axis = dims.index("query")
        step = max(BLOCK_VALUES * array.shape[axis] // prod(array.shape), 1)
        before = (slice(None),) * axis
        blocks = [(*before, slice(n, n + step)) for n in range(0, array.shape[axis], step)]
    added = [dim for dim in DIMS if dim not in dims]
    axes = [[*dims, *added].index(dim) for dim in DIMS]
    for block in blocks:
        values = _as_numpy(
            piece, array if len(blocks) == 1 else getattr(array, "iloc", array)[block]
        )
        for of_query in values.reshape(values.shape + (1,) * len(added)).transpose(axes):
            run = new_run(of_query.shape[1], piece.token_ids)
            yield Example(of_query, {RUN: run}, None if "query" in dims else piece.id)
        release_pages(array)


def _as_numpy(piece: Piece, array: Any) -> NDArray[Any]:
    """Return floats as a NumPy array, or bfloat16 as its bits, without a copy where possible."""
    _require_floats(piece, array)
    if hasattr(array, "detach"):
        torch, tensor = sys.modules["torch"], array.detach().cpu()
        if tensor.dtype == torch.bfloat16:
            return np.asarray(tensor.view(torch.int16).numpy().view(BITS))
        return np.asarray((tensor.float() if tensor.itemsize == 1 else tensor).numpy())
    values = np.ma.filled(array, np.nan) if np.ma.isMaskedArray(array) else np.asarray(array)
    _require_floats(piece, values)
    return values if values.dtype.kind == "f" else values.view(BITS)


def _require_floats(piece: Piece, array: Any) -> None:
    if hasattr(array, "detach"):
        is_float = array.is_floating_point()
    elif isinstance(dtype := getattr(array, "dtype", None), np.dtype):
        # The last is the type of ml_dtypes, which JAX uses.
        is_float = dtype.kind == "f" or dtype == BFLOAT16 or dtype.name == "bfloat16"
    else:
        return  # Its type shows once it is converted.
    if not is_float:
        remedy = "Give activations as floats."
        if array.dtype == object:
            remedy = "If it holds an array for each query, give list(array)."
        raise UsageError(f"{piece.name} holds {array.dtype}, and not real numbers. {remedy}")


def release_pages(array: Any) -> None:
    """Unmap the pages that have been read from a mapped file, so that memory use stays flat."""
    # A copy-on-write map would lose its changes.
    if isinstance(array, np.memmap) and array.mode != "c":
        while isinstance(array, np.ndarray):
            array = array.base
        if isinstance(array, mmap.mmap):
            array.madvise(mmap.MADV_DONTNEED)
