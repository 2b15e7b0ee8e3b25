"""One layer at every token of every run, end to end, without holding the corpus."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import xarray as xr
from numpy.typing import NDArray

from fcdb.store.arrays import Activations
from fcdb.store.captures import Capture
from fcdb.store.folder import ExperimentFolder
from fcdb.store.labelled import coordinate_name, unit_sizes
from fcdb.store.layout import Floats, Indices, ranges
from fcdb.store.lazy import entries_per_chunk, lazy_array
from fcdb.store.selection import coordinate_columns
from fcdb.store.tables import TOKEN_LISTS, read_batches
from fcdb.store.token_scan import stored_layer, token_capture

# With more tokens than this, the labels are as lazy as the states.
MAX_EAGER_LABELS = 2**21
BLOCK_QUERIES = 4096


def token_states(
    folder: ExperimentFolder,
    layer: int | None,
    site: str,
    ids: Collection[str] | None,
    reserved: Collection[str],
) -> xr.DataArray:
    """Return (token, unit), lazily, in the order of the query set."""
    manifest = folder.manifest
    capture = token_capture(manifest, site)
    layer = stored_layer(manifest, capture, layer)
    index, sizes = _TokenIndex.of(folder, ids), unit_sizes(manifest, capture)
    n_tokens, chunk = int(index.stops[-1]), min(entries_per_chunk(capture.width), 2**18)
    read = partial(_read_states, folder.activations(), capture, layer, index)
    values = lazy_array(read, (n_tokens, capture.width), (chunk,))

    names = {"query_id": "query_id", "run": "run", "position": "position"}
    names |= {name: name for name in TOKEN_LISTS.values()}
    dtypes: dict[str, Any] = {"position": np.int64, "token_id": np.int64}
    for column in coordinate_columns(folder):
        is_own = column in manifest.coordinates
        names[f"queries.{column}"] = column if is_own else coordinate_name(column, reserved)
        is_number = pa.types.is_integer(kind := folder.query_columns()[column])
        dtypes[f"queries.{column}"] = float if is_number or pa.types.is_floating(kind) else object
    coords: dict[str, Any] = {"layer": layer}
    if n_tokens <= MAX_EAGER_LABELS:
        labels = index.read(list(names), slice(None))
        coords |= {names[label]: ("token", cells) for label, cells in labels.items()}
    else:
        for label, name in names.items():
            read_label = partial(_read_label, index, label, dtype := dtypes.get(label, object))
            coords[name] = ("token", lazy_array(read_label, (n_tokens,), (chunk,), dtype))
    if "head" in sizes:
        coords["head"] = np.arange(sizes["head"])
    values = values.reshape(n_tokens, *sizes.values())
    return xr.DataArray(values, coords, ("token", *sizes), name="states")


@dataclass(frozen=True, eq=False)
class _Block:
    """Some neighbouring queries, by their ordinals, and the partitions that hold them."""

    folder: ExperimentFolder
    ordinals: Indices
    partitions: list[int]

    def queries(self, columns: list[str]) -> pd.DataFrame:
        ordinal = pc.field("ordinal")
        wanted = (ordinal >= self.ordinals[0]) & (ordinal <= self.ordinals[-1])
        return self.folder.queries(["query_id", *columns], wanted & ordinal.isin(self.ordinals))

    def runs(self, columns: list[str]) -> tuple[pa.Table, Indices]:
        """Return the runs in the order of their queries, and which query each belongs to."""
        self.folder.require_unchanged()
        ids = pa.array(self.queries([])["query_id"], pa.string())
        runs = self.folder.runs(self.partitions, ["query_id", *columns], ids)
        owners = pc.index_in(runs["query_id"], ids).to_numpy()
        order = np.argsort(owners, kind="stable")
        return runs.take(order), owners[order]

    def read(self, labels: list[str]) -> dict[str, NDArray[Any]]:
        """Return some labels, or the `place` on the token axis, of each of the block's tokens."""
        lists = {label: name for name, label in TOKEN_LISTS.items() if label in labels}
        runs, owners = self.runs(
            ["run", "n_tokens", "path_starts", "path_lengths", *lists.values()]
        )
        columns = [label.partition(".")[2] for label in labels if "." in label]
        lengths, queries = runs["n_tokens"].to_numpy(), self.queries(columns) if columns else {}

        def flat(name: str) -> NDArray[Any]:
            values = pc.list_flatten(runs[name])
            values = values.cast(pa.int64()) if name == "token_ids" else values
            is_text = pa.types.is_string(values.type)
            return _shared(values.fill_null("")) if is_text else np.asarray(values)

        def cells(label: str) -> NDArray[Any]:
            if label == "place":
                return ranges(flat("path_starts"), flat("path_lengths"))
            if label == "position":
                return ranges(0 * lengths, lengths)
            if label in lists:
                return flat(lists[label])
            if "." in label:
                return np.repeat(queries[label.partition(".")[2]].to_numpy()[owners], lengths)
            return np.repeat(_shared(runs[label]), lengths)

        return {label: cells(label) for label in labels}


def _shared(texts: Any) -> NDArray[Any]:
    """Return Python strings, with one object for each distinct text."""
    coded = pc.dictionary_encode(texts.combine_chunks())
    return np.asarray(coded.dictionary.to_numpy(zero_copy_only=False)[np.asarray(coded.indices)])


@lru_cache(maxsize=4)
def _cached_read(block: _Block, *labels: str) -> dict[str, NDArray[Any]]:
    return block.read(list(labels))


@dataclass(frozen=True, eq=False)
class _TokenIndex:
    blocks: list[_Block]
    stops: Indices
    """0, and then the number of tokens up to the end of each block."""

    @classmethod
    def of(cls, folder: ExperimentFolder, ids: Collection[str] | None) -> "_TokenIndex":
        committed, blocks = np.array(folder.committed()), []
        wanted = None if ids is None else set(ids)
        for part in folder.plan_parts():
            columns = ["query_id", "ordinal", "partition"]
            for batch in read_batches(part / "queries.parquet", columns, BLOCK_QUERIES):
                partitions = batch["partition"].fill_null(-1).to_numpy()
                kept = np.isin(partitions, committed)
                if wanted is not None:
                    kept &= [query_id in wanted for query_id in batch["query_id"].to_pylist()]
                if kept.any():
                    ordinals = batch["ordinal"].to_numpy()[kept]
                    blocks.append(_Block(folder, ordinals, np.unique(partitions[kept]).tolist()))
        sizes = [pc.sum(block.runs(["n_tokens"])[0]["n_tokens"]).as_py() for block in blocks]
        return cls(blocks, np.cumsum([0, *sizes]))

    def read(self, labels: list[str], tokens: slice) -> dict[str, NDArray[Any]]:
        wanted = np.arange(*tokens.indices(int(self.stops[-1])))
        numbers = np.searchsorted(self.stops, wanted, "right") - 1
        parts = []
        for same in np.split(np.arange(len(wanted)), np.flatnonzero(np.diff(numbers)) + 1):
            if len(same):
                number = numbers[same[0]]
                cells = _cached_read(self.blocks[number], *labels)
                parts.append({k: v[wanted[same] - self.stops[number]] for k, v in cells.items()})
        empty = [np.empty(0, np.int64)]
        return {name: np.concatenate([part[name] for part in parts] or empty) for name in labels}


def _read_states(
    activations: Activations, capture: Capture, layer: int, index: _TokenIndex, tokens: slice
) -> Floats:
    values: Floats = activations.take(capture, index.read(["place"], tokens)["place"], [layer])[0]
    return values


def _read_label(index: _TokenIndex, label: str, dtype: Any, tokens: slice) -> NDArray[Any]:
    return index.read([label], tokens)[label].astype(dtype)
