"""Reading fcdb's own exports back as examples, in each format that `export` writes."""

import json
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from fcdb.errors import UsageError
from fcdb.ingest.encoded import EncodedRun
from fcdb.ingest.importing.arrays import BLOCK_VALUES, release_pages
from fcdb.ingest.importing.files import Tensors, readable
from fcdb.ingest.importing.source import Example, Source, new_run
from fcdb.store.exports.formats import PROVENANCE, is_as_sealed, zarr_names
from fcdb.store.exports.rows import RUN_LABELS, TOKEN_LABELS, Batch
from fcdb.store.manifest import describe_layers

MAX_BATCH_ROWS = 2**14
# Zarr format 2 can name any codec, including one that unpickles.
_SAFE_CODECS = {"blosc", "zstd", "vlen-utf8"}
# An export renames the queries' `text`, since tokens have a column of that name.
_STORED_NAMES = {"query_text": "text"}


def from_export(path: Path, layers: list[int] | None) -> Source | None:
    """Read the export at `path`, or some of its `layers`. Return None if it is not an export."""
    with readable(path):
        if (export := _open(path)) is None:
            return None
        provenance = json.loads(export.provenance)
        held, readout = [int(layer) for layer in provenance["layers"]], provenance["readout"]
        description = f"an export of {provenance['experiment']!r}"
        own = [_Label.read(**label) for label in provenance.get("labels", ())]
    if absent := [layer for layer in layers or () if layer not in held]:
        raise UsageError(
            f"{path} has the layers {describe_layers(held)}, and not {absent[0]}. An export "
            "records its layers, so `--layers` can be left out."
        )

    def parts() -> Iterator[_Part]:
        n_rows = 0
        with readable(path):
            for batch in export.batches(layers or held):
                found = list(_parts(batch, own, is_readout=readout is not None))
                n_rows += sum(part.values.shape[1] for part in found)
                yield from found
            expected = provenance["n_rows"] - provenance.get("n_empty_runs", 0)
        if path.is_dir() and n_rows != expected:
            raise UsageError(
                f"{path} has {n_rows:,} of its {expected:,} rows, so some of its files are "
                "missing or changed. Copy or export it again."
            )

    examples = (_joined(list(same)) for _, same in groupby(parts(), lambda part: part.query_id))
    fields = [pa.field(label.name, label.type) for label in own if not label.is_of_tokens]
    return Source(
        "export", examples, layers or held, not readout, description, None, provenance, fields
    )


class _Label(NamedTuple):
    """A user's column of `runs` or `tokens` in an export."""

    name: str
    type: pa.DataType
    is_of_tokens: bool

    @classmethod
    def read(cls, name: str, table: str, type: str) -> "_Label":
        return cls(name, pa.type_for_alias(type), table == "tokens")


def _open(path: Path) -> "_Parquet | _Safetensors | _Zarr | None":
    if (path / ".zattrs").is_file():
        return _Zarr(path)
    if files := sorted(path.glob("data/train-*.parquet")):
        return _Parquet(files)
    if not path.is_file():
        return None
    with path.open("rb") as opened:  # With `--format`, an export may have any suffix.
        start = opened.read(9)
    if start.startswith(b"PAR1"):
        return _Parquet([path])
    if start[8:] == b"{" and PROVENANCE in (tensors := Tensors(path)).metadata:
        return _Safetensors(path, tensors)
    return None


def _not_an_export(path: Path) -> UsageError:
    return UsageError(
        f"{path} was not written by `fcdb export`. Load its activations in Python, and give them "
        "as an array."
    )


def _batch_rows(n_layers: int, width: int) -> int:
    return min(max(BLOCK_VALUES // (n_layers * width), 1), MAX_BATCH_ROWS)


class _Parquet:
    """One Parquet file, or the several of a Hugging Face dataset."""

    def __init__(self, files: Sequence[Path]) -> None:
        self._files, self._schema = files, pq.read_schema(files[0])
        if (provenance := (self._schema.metadata or {}).get(PROVENANCE.encode())) is None:
            raise _not_an_export(files[0])
        self.provenance = provenance.decode()

    def batches(self, layers: list[int]) -> Iterator[Batch]:
        names = [f"layer_{layer}" for layer in layers]
        every = [f"layer_{layer}" for layer in json.loads(self.provenance)["layers"]]
        labels = [name for name in self._schema.names if name not in every]
        for file in self._files:
            with pq.ParquetFile(file, page_checksum_verification=True) as opened:
                for group in range(opened.num_row_groups):
                    rows = opened.read_row_group(group, [*labels, *names])
                    flat = np.stack([pc.list_flatten(rows[name]).to_numpy() for name in names])
                    yield Batch(rows.select(labels), flat.reshape(len(names), len(rows), -1))


class _Safetensors:
    def __init__(self, file: Path, tensors: Tensors) -> None:
        if not is_as_sealed(file):  # The format has no checksum of its own.
            raise UsageError(f"{file} has changed since it was exported. Copy or export it again.")
        self._tensors, self.provenance = tensors, tensors.metadata[PROVENANCE]

    def batches(self, layers: list[int]) -> Iterator[Batch]:
        arrays = [self._tensors[f"layer_{layer}"] for layer in layers]
        labels = pq.ParquetFile(pa.BufferReader(self._tensors["labels"].tobytes()))
        start = 0
        for rows in labels.iter_batches(_batch_rows(len(arrays), arrays[0][0].size)):
            values = np.stack([array[start : start + len(rows)] for array in arrays])
            start += len(rows)
            for array in arrays:
                release_pages(array)
            yield Batch(pa.table(rows), np.asarray(values).reshape(len(arrays), len(rows), -1))


class _Zarr:
    def __init__(self, folder: Path) -> None:
        import xarray as xr  # Slow to import, and needed only here.

        self.provenance = json.loads((folder / ".zattrs").read_bytes()).get(PROVENANCE)
        if self.provenance is None or (folder / ".zarray").exists():
            raise _not_an_export(folder)
        for child in (child for child in folder.iterdir() if (child / ".zarray").exists()):
            array = json.loads((child / ".zarray").read_bytes())
            codecs = filter(None, [array["compressor"], *(array["filters"] or ())])
            if unknown := [codec["id"] for codec in codecs if codec["id"] not in _SAFE_CODECS]:
                raise UsageError(
                    f"{child} asks for the codec {unknown[0]!r:.40}, which no export has, and "
                    "which could run code. Export it again."
                )
        self._dataset = xr.open_zarr(
            folder,
            chunks=None,
            consolidated=False,
            zarr_format=2,
            decode_times=False,
            mask_and_scale=False,
        )

    def batches(self, layers: list[int]) -> Iterator[Batch]:
        dataset = self._dataset.sel(layer=layers)
        along, states = dataset["states"].dims[0], dataset["states"]
        step = states.encoding["chunks"][0]  # So that each chunk is read once.
        names = [
            name for name in (*RUN_LABELS.names, *TOKEN_LABELS.names) if name in dataset.coords
        ]
        names += [label["name"] for label in json.loads(self.provenance).get("labels", ())]
        safe_names = zarr_names(["query_id", *(n for n in names if n != "query_id")], states.dims)
        given = {safe: name for name, safe in safe_names.items()} | {"query": "query_id"}
        for start in range(0, dataset.sizes[along], step):
            some = dataset.isel({along: slice(start, start + step)})
            grid = {dim: some.sizes[dim] for dim in states.dims[: states.dims.index("layer")]}
            labels = {
                given.get(str(name), name): _label(cells.variable.set_dims(grid).values)
                for name, cells in some.coords.items()
                if name not in ("layer", "token")
            }
            table = pa.table(labels)
            yield Batch(
                table, some["states"].values.reshape(len(table), len(layers), -1).swapaxes(0, 1)
            )


def _label(cells: NDArray[Any]) -> pa.Array:
    """Return a Zarr coordinate as a column, with NULL for the NaN or "" that stood for it."""
    if cells.dtype.kind in "biuf":
        return pa.array(cells.ravel(), from_pandas=True)
    return pa.array([text or None for text in cells.ravel().tolist()], pa.string())


class _Part(NamedTuple):
    """Consecutive rows of one run. A batch can end in the middle of a run."""

    query_id: str
    run: str
    columns: dict[str, Any]
    tokens: dict[str, list[Any]]
    """The rows' cells in `TOKEN_LABELS` and the user's labels. A pooled export has none."""
    of_run: dict[str, Any]
    values: NDArray[Any]


def _parts(batch: Batch, own: list[_Label], *, is_readout: bool) -> Iterator[_Part]:
    labels, values = batch
    if values.dtype.kind != "f":
        raise TypeError(f"its activations are {values.dtype}")
    ids, runs = (labels[name].to_numpy() for name in RUN_LABELS.names)
    is_first = np.append(True, (ids[1:] != ids[:-1]) | (runs[1:] != runs[:-1]))
    firsts = np.flatnonzero(is_first).tolist()
    of_tokens = [name for name in TOKEN_LABELS.names if name in labels.column_names]
    tokens = labels.select(of_tokens).to_pydict()
    of_runs = {}
    for label in own:
        cells = labels[label.name].cast(label.type)  # Zarr holds any number as a float.
        if label.is_of_tokens:
            tokens[label.name] = cells.to_pylist()
        else:
            of_runs[label.name] = cells.to_pylist()
    rest = labels.drop_columns([*of_tokens, *(label.name for label in own)]).take(firsts)
    of_queries = rest.rename_columns([_STORED_NAMES.get(name, name) for name in rest.column_names])
    # Such a row is a run that a query lacks, or that had no token to pool.
    is_absent = np.isnan(values).all((0, 2)) if is_readout else np.zeros(len(labels), bool)
    bounds = pairwise([*firsts, len(labels)])
    for row, (start, stop) in zip(of_queries.to_pylist(), bounds, strict=True):
        rows = slice(start, start if is_absent[start] else stop)
        cells = {name: column[rows] for name, column in tokens.items()}
        of_run = {name: column[start] for name, column in of_runs.items()}
        query_id, run = str(row.pop("query_id")), str(row.pop("run"))
        yield _Part(query_id, run, row, cells, of_run, values[:, rows])


def _joined(parts: list[_Part]) -> Example:
    """Return the example that all the parts of one query form."""
    first, runs, has_gaps = parts[0], dict[str, EncodedRun](), False
    for name, same in groupby((part for part in parts if part.values.size), lambda part: part.run):
        if name in runs:
            raise UsageError(
                f"The rows of query {first.query_id!r} are not in the order in which they were "
                "exported. Import the export as it was written."
            )
        own = list(same)
        tokens = {key: [cell for part in own for cell in part.tokens[key]] for key in first.tokens}
        n_tokens = sum(part.values.shape[1] for part in own)
        runs[name] = run = new_run(n_tokens, tokens.get("token_id"))
        run.columns = {key: cells for key, cells in tokens.items() if key not in TOKEN_LABELS.names}
        run.cells = own[0].of_run
        if tokens:
            run.texts = [text or "" for text in tokens["text"]]
            run.segments, run.spans = tokens["segment"], tokens["span"]
            has_gaps |= tokens["position"] != list(range(n_tokens))
    values = np.concatenate([part.values for part in parts], 1) if parts[1:] else first.values
    return Example(values, runs, first.query_id, first.columns, has_gaps)
