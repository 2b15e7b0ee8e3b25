"""The writers of an export. Each takes the rows' description, their batches and a new path."""

import json
import mmap
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial, reduce
from itertools import groupby
from math import prod
from pathlib import Path
from typing import Any

import google_crc32c
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import xarray as xr
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from fcdb.store.exports.rows import TOKEN_LABELS, Batch, Rows

# The key of the provenance, in each format's own metadata.
PROVENANCE = "fcdb_export"
DATASET_FILE_BYTES = 5 * 10**8
ZARR_CHUNK_BYTES = 2**22
_CARD = """\
---
configs:
- config_name: default
  data_files:
  - split: train
    path: data/train-*.parquet
tags:
- activations
- {key}
---

# Activations exported by fcdb

There is one row for each {row}. Each column `layer_N` holds the activations at that layer, and the
other columns label the row.

```json
{provenance}
```

<!-- {seal} -->
"""


def write_parquet(rows: Rows, batches: Iterable[Batch], file: Path) -> None:
    """Write a Parquet file with the label columns, and a column of vectors for each layer.

    `rows` describes the export, and `batches` supplies its labels and activations.
    """
    vector = pa.list_(pa.from_numpy_dtype(rows.dtype), rows.capture.width)
    labels = rows.label_schema
    schema = pa.schema([*labels, *((name, vector) for name in rows.layer_names)])
    with pq.ParquetWriter(
        file,
        schema.with_metadata({PROVENANCE: json.dumps(rows.provenance())}),
        compression="zstd",
        use_dictionary=labels.names,
        write_statistics=labels.names,
        write_page_checksum=True,
    ) as writer:
        for batch in batches:
            layers = [pa.FixedSizeListArray.from_arrays(v.ravel(), type=vector) for v in batch[1]]
            writer.write_table(pa.table([*batch.labels.columns, *layers], schema=schema))
        writer.add_key_value_metadata({KEY: BLANK})


def write_dataset(rows: Rows, batches: Iterable[Batch], folder: Path) -> None:
    """Write Parquet files and a card, as a Hugging Face dataset repository has them."""

    def numbered() -> Iterator[tuple[int, Batch]]:
        n_bytes = 0
        for batch in batches:
            yield n_bytes // DATASET_FILE_BYTES, batch
            n_bytes += batch.values.nbytes

    (folder / "data").mkdir(parents=True)
    for number, (_, some) in enumerate(groupby(numbered(), lambda pair: pair[0])):
        file = folder / "data" / f"train-{number:05d}.parquet"
        write_parquet(rows, (batch for _, batch in some), file)
    provenance = json.dumps(rows.provenance(), indent=2)
    row = "run" if rows.readout else "token"
    card = _CARD.format(key=PROVENANCE, row=row, provenance=provenance, seal=BLANK)
    (folder / "README.md").write_text(card)


def write_safetensors(rows: Rows, batches: Iterable[Batch], file: Path) -> None:
    """Write a tensor for each layer, and the labels as the bytes of a Parquet file.

    The library's own writer needs every tensor in memory. The format has no tensors of text, and
    its header, which could hold some, is limited to 100 MB.
    """
    shape, kind = [rows.n_rows, *rows.unit_sizes.values()], f"F{rows.dtype.itemsize * 8}"
    layer_bytes = prod(shape) * rows.dtype.itemsize
    all_bytes = len(rows.layers) * layer_bytes

    def header(label_bytes: int) -> bytes:
        tensors = {
            name: _tensor(kind, shape, number * layer_bytes, layer_bytes)
            for number, name in enumerate(rows.layer_names)
        }
        tensors["labels"] = _tensor("U8", [label_bytes], all_bytes, label_bytes)
        metadata = {KEY: BLANK, PROVENANCE: json.dumps(rows.provenance())}
        return json.dumps({"__metadata__": metadata} | tensors).encode()

    header_bytes = -(-len(header(2**63)) // 8) * 8  # Spaces fill what the true one leaves.
    start = place = 8 + header_bytes
    with file.open("xb") as out, tempfile.TemporaryFile(dir=file.parent) as labels:
        with pq.ParquetWriter(labels, rows.label_schema, compression="zstd") as writer:
            for batch in batches:
                writer.write_table(batch.labels)
                for number, values in enumerate(batch.values):
                    out.seek(place + number * layer_bytes)
                    out.write(values.data)
                place += batch.values[0].nbytes
        out.seek(0)
        out.write(header_bytes.to_bytes(8, "little") + header(labels.tell()).ljust(header_bytes))
        out.seek(start + all_bytes)
        labels.seek(0)
        shutil.copyfileobj(labels, out)


def _tensor(dtype: str, shape: list[int], start: int, n_bytes: int) -> dict[str, Any]:
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, start + n_bytes]}


def write_zarr(rows: Rows, batches: Iterable[Batch], folder: Path) -> None:
    """Write the activations to a Zarr store, as the variable `states` with its coordinates.

    It is (query, run, layer, unit) if `rows` has a readout, and (token, layer, unit) otherwise.
    """
    along, n_written = "query" if rows.readout else "token", 0
    attributes = {PROVENANCE: json.dumps(rows.provenance()), KEY: BLANK}
    # Format 3 has no standard for the consolidated metadata without which xarray warns.
    options: dict[str, Any] = {"zarr_format": 2, "consolidated": True}
    for batch in batches:
        labelled = _by_query(rows, batch) if rows.readout else _by_token(rows, batch, n_written)
        labelled = labelled.assign_coords(layer=rows.layers).assign_attrs(attributes)
        if n_written:
            labelled.to_zarr(folder, append_dim=along, **options)
        else:
            labelled.to_zarr(folder, mode="w-", encoding=_chunks(labelled, along), **options)
        n_written += labelled.sizes[along]


def _by_token(rows: Rows, batch: Batch, first: int) -> xr.Dataset:
    values = _with_units(rows, batch.values.swapaxes(0, 1))
    coords = {name: ("token", cells) for name, cells in _coordinates(rows, batch.labels).items()}
    return xr.Dataset(
        {"states": (("token", "layer", *rows.unit_sizes), values)},
        coords | {"token": first + np.arange(len(values))},
    )


def _by_query(rows: Rows, batch: Batch) -> xr.Dataset:
    labels = _coordinates(rows, batch.labels)
    queries, ids = pd.factorize(labels.pop("query_id"))
    runs = pd.Index(rows.run_names).get_indexer(labels.pop("run"))
    firsts = np.unique(queries, return_index=True)[1]

    def by_run(cells: NDArray[Any], padding: Any) -> NDArray[Any]:
        grid = np.full((len(ids), len(rows.run_names), *cells.shape[1:]), padding, cells.dtype)
        grid[queries, runs] = cells
        return grid

    coords: dict[str, Any] = {"query": ids, "run": np.array(rows.run_names, object)}
    n_before = len(labels) - len(rows.query_labels)
    of_runs = range(n_before - len(rows.own_labels), n_before)
    for number, (name, cells) in enumerate(labels.items()):
        if name in TOKEN_LABELS.names:
            coords[name] = ("query", "run"), by_run(cells, "" if cells.dtype == object else -1)
        elif number in of_runs:
            coords[name] = ("query", "run"), by_run(cells, "" if cells.dtype == object else np.nan)
        else:
            coords[name] = "query", cells[firsts]
    values = by_run(_with_units(rows, batch.values.swapaxes(0, 1)), np.nan)
    return xr.Dataset({"states": (("query", "run", "layer", *rows.unit_sizes), values)}, coords)


def _with_units(rows: Rows, values: NDArray[Any]) -> NDArray[Any]:
    return values.reshape(*values.shape[:-1], *rows.unit_sizes.values())


def _coordinates(rows: Rows, labels: pa.Table) -> dict[str, NDArray[Any]]:
    """Return the labels as Zarr coordinates with safe names. A NULL becomes NaN or ""."""
    coordinates: dict[str, NDArray[Any]] = {}
    safe_names = zarr_names(labels.column_names, rows.unit_sizes)
    for name, cells in zip(labels.column_names, labels.columns, strict=True):
        if pa.types.is_nested(cells.type):
            cells = pa.array([json.dumps(cell) for cell in cells.to_pylist()])
        elif pa.types.is_string(cells.type):
            cells = cells.fill_null("")
        elif name in rows.labels_with_gaps:
            cells = cells.cast(pa.float64())
        coordinates[safe_names[name]] = cells.to_numpy(zero_copy_only=False)
    return coordinates


def zarr_names(labels: Iterable[str], unit_dims: Iterable[str]) -> dict[str, str]:
    """Return a distinct name for each label, in order, that is safe as the name of a folder."""
    names, taken = {}, {"states", "query", "token", "layer", *unit_dims}
    for name in labels:
        safe = re.sub(r"[^\w-]", "_", name)[:60]
        while safe.lower() in taken:
            safe += "_"
        taken.add(safe.lower())
        names[name] = safe
    return names


def _chunks(labelled: xr.Dataset, along: str) -> dict[str, dict[str, Any]]:
    """Return the Zarr chunk sizes of each variable that has the dimension `along`.

    `along` is "query" or "token". A chunk holds one layer, and the states and their labels have the
    same chunk length in that dimension.
    """
    entry = labelled["states"].isel({along: 0, "layer": 0})
    lengths = {along: min(max(ZARR_CHUNK_BYTES // entry.nbytes, 1), 2**12), "layer": 1}
    return {
        str(name): {"chunks": tuple(lengths.get(str(dim), n) for dim, n in each.sizes.items())}
        for name, each in labelled.variables.items()
        if along in each.dims
    }


def has_exported_layers(file: Path) -> bool:
    """Return whether a Parquet or safetensors file has a column or tensor named `layer_N`."""
    names: list[str] = []
    # With --format, the file may have any suffix.
    with suppress(SafetensorError), safe_open(file, "numpy") as tensors:
        names += tensors.keys()
    with suppress(pa.ArrowException):
        names += pq.read_schema(file).names
    return any(re.fullmatch(r"layer_\d+", name) for name in names)


KEY = "fcdb_checksum"
_TAG = "fcdb-crc32c:"
BLANK = _TAG + "0" * 8
_BLOCK_BYTES = 2**23
# The files of a folder that hold the checksum: a dataset's card, or Zarr's attributes.
_HOLDERS = ("README.md", ".zattrs", ".zmetadata")


def seal(export: Path) -> None:
    """Write a finished export's checksum into it, so that later edits can be detected."""
    places = _checksum_offsets(export)
    digits = _checksum(export, places)
    for file, offset in places.items():
        with file.open("r+b") as opened:
            opened.seek(offset)
            opened.write(digits)


def is_as_sealed(export: Path) -> bool:
    """Return whether a file or folder is an export in which nothing has been added or edited."""
    if not (places := _checksum_offsets(export)):
        return False
    file, offset = next(iter(places.items()))
    with file.open("rb") as opened:
        opened.seek(offset)
        return opened.read(8) == _checksum(export, places)


def _checksum_offsets(export: Path) -> dict[Path, int]:
    """Return the export's files that contain its checksum, each with the checksum's offset."""
    places = {}
    for file in [export / name for name in _HOLDERS] if export.is_dir() else [export]:
        if file.is_file() and file.stat().st_size:
            with (
                file.open("rb") as opened,
                mmap.mmap(opened.fileno(), 0, prot=mmap.PROT_READ) as data,
            ):
                # Safetensors has it first, and the other formats after any text of the user's.
                start = data.find(_TAG.encode(), 0, 64)
                start = start if start >= 0 else data.rfind(_TAG.encode())
            if start >= 0:
                places[file] = start + len(_TAG)
    return places


def _checksum(export: Path, places: dict[Path, int]) -> bytes:
    return b"%08x" % reduce(google_crc32c.extend, _blocks(export, places), 0)


def _blocks(export: Path, places: dict[Path, int]) -> Iterator[bytes]:
    """Yield the names and contents of an export's files, without the checksum's own digits.

    `places` maps each file that contains the checksum to the byte offset of its digits.
    """
    for path in sorted(export.rglob("*")) if export.is_dir() else [export]:
        yield bytes(path.relative_to(export))
        if not path.is_file():
            continue
        with path.open("rb") as opened:
            if path in places:
                while size := min(places[path] - opened.tell(), _BLOCK_BYTES):
                    yield opened.read(size)
                opened.seek(8, 1)
            yield from iter(partial(opened.read, _BLOCK_BYTES), b"")
